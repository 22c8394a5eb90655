//! The statement cache and the type cache never change a result, and cost no round trips.

mod fixture;
mod plans;
mod round_trips;
mod schema_changes;
mod session_changes;
