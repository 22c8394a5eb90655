//! Reports a finished call to the metrics, the log, the event hook and its span.

use std::panic::Location;
use std::time::Instant;

use super::Db;
use super::lease::Lease;
use super::span::{Span, Subject};
use crate::error::{Error, ErrorKind, Result};
use crate::session::{LeaseKind, QueryResult, Shared};
use crate::sql;
use crate::telemetry::Event;

/// A call that is in progress.
pub(super) struct Call {
    pub(super) span: Span,
    pub(super) location: &'static Location<'static>,
    /// The end of the wait for a connection.
    pub(super) started_at: Instant,
}

impl Call {
    /// Reports the row count or the error, to which it attaches the SQL.
    #[inline]
    pub(super) fn finish(
        &self,
        shared: &Shared,
        host_index: usize,
        subject: Subject<'_>,
        mut result: Result<Option<u64>, &mut Error>,
    ) {
        let sql = subject.find_sql(result.as_ref().err().map(|error| &**error));
        if let (Err(error), Some(sql)) = (&mut result, sql)
            // An error of the COMMIT that ends a pipeline belongs to none of its statements.
            && (error.index().is_some() || !matches!(subject, Subject::Pipeline(_)))
        {
            error.attach_sql(sql);
        }
        let result = result.map_err(|error| &*error);
        self.span.record_host(&shared.config, host_index);
        self.span.record_result(result);
        let Some(sql) = sql.filter(|_| !matches!(subject, Subject::Prepare(_))) else { return };

        let (took, location, error) = (self.started_at.elapsed(), self.location, result.err());
        #[cfg(feature = "prometheus")]
        shared.counters.statement_time.record(took);
        if error.is_some_and(|error| error.kind() == ErrorKind::Timeout) {
            shared.counters.statement_timeouts.increment();
        }
        if took > shared.config.slow_statement && !shared.config.slow_statement.is_zero() {
            log::warn!("slow statement: {took:.1?} at {location}: {}", sql::redact_sql(sql));
        }
        let row_count = result.unwrap_or(None);
        shared.hook.emit(|| Event::Statement { sql, took, error, row_count, location });
    }
}

impl Db {
    /// Opens the span of a call that has yet to wait for a connection.
    #[track_caller]
    #[inline]
    pub(super) fn open_span(&self, subject: Subject<'_>) -> Span {
        let config = &self.pool.manager().shared.config;
        Span::open(config, &Span::default(), subject, Location::caller())
    }

    /// Acquires a lease whose next call or transaction is `subject`, and includes the wait in its
    /// span.
    #[track_caller]
    #[inline]
    pub(super) fn acquire_for(&self, kind: LeaseKind, subject: Subject<'_>) -> Result<Lease> {
        let span = self.open_span(subject);
        let _entered = span.enter();
        let result = self.lease(kind);
        span.record_wait(result.as_ref().err());
        let mut lease = result?;
        lease.next_span = span;
        Ok(lease)
    }
}

/// The result of a call, which may tell how many rows it returned or changed.
pub(super) trait CountRows {
    fn count_rows(&self) -> Option<u64> {
        None
    }
}

impl CountRows for () {}

impl CountRows for crate::session::operations::DeclaredCursor {}

impl CountRows for std::sync::Arc<crate::catalog::Description> {}

impl CountRows for u64 {
    fn count_rows(&self) -> Option<u64> {
        Some(*self)
    }
}

impl CountRows for QueryResult {
    /// The command tags of SHOW and EXPLAIN have no count.
    #[inline]
    fn count_rows(&self) -> Option<u64> {
        Some(if self.count == 0 { self.row_count() as u64 } else { self.count })
    }
}

impl CountRows for Vec<QueryResult> {
    fn count_rows(&self) -> Option<u64> {
        self.iter().map(CountRows::count_rows).sum()
    }
}
