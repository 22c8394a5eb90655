//! The guarantees that must hold while queued reads share round trips.

mod eligibility;
mod faults;
mod fixture;
mod isolation;
mod pool_state;
mod results;
