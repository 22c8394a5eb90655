//! The methods of `enabled::Span`, for a build without the `tracing` feature.

use std::panic::Location;
use std::time::Instant;

use super::Subject;
use crate::config::Config;
use crate::error::Error;

#[derive(Debug, Default)]
pub(in crate::db) struct Span(());

pub(in crate::db) struct Entered;

impl Span {
    #[inline]
    pub(in crate::db) fn open(_: &Config, _: &Span, _: Subject<'_>, _: &Location<'_>) -> Span {
        Span(())
    }

    #[inline]
    pub(in crate::db) fn is_enabled(&self) -> bool {
        false
    }

    #[inline]
    pub(in crate::db) fn enter(&self) -> Entered {
        Entered
    }

    #[inline]
    pub(in crate::db) fn record_wait(&self, _: Option<&Error>) {}

    #[inline]
    pub(in crate::db) fn record_shared_batch(&self, _: Instant) {}

    #[inline]
    pub(in crate::db) fn record_host(&self, _: &Config, _: usize) {}

    #[inline]
    pub(in crate::db) fn record_result(&self, _: Result<Option<u64>, &Error>) {}

    #[inline]
    pub(in crate::db) fn record_outcome(&self, _: &'static str) {}
}
