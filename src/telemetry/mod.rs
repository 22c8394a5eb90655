//! Statistics, events and histograms.
//!
//! This module defines the types. The pool reports connections and leases, and `Db` adds
//! statements and sessions.

#[cfg(feature = "prometheus")]
mod buckets;
mod counters;
mod event;
mod histogram;
mod stats;

#[cfg(feature = "prometheus")]
pub(crate) use buckets::Buckets;
pub(crate) use counters::StatementCounters;
pub(crate) use event::Hook;
pub use event::{CloseReason, Event};
pub(crate) use histogram::RollingHistogram;
pub use stats::{DbStats, Loan, Metrics, Percentiles};
