//! The `tracing` span of a call or transaction. Without that feature, [`Span`] is empty.

#[cfg(not(feature = "tracing"))]
mod disabled;
#[cfg(feature = "tracing")]
mod enabled;

#[cfg(not(feature = "tracing"))]
pub(super) use disabled::Span;
#[cfg(feature = "tracing")]
pub(super) use enabled::Span;

use crate::error::Error;
use crate::session::operations::Arguments;

/// What a call does.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "tracing"), expect(dead_code))]
pub(super) enum Subject<'a> {
    Sql(&'a str),
    Pipeline(&'a [(&'a str, Arguments<'a>)]),
    /// A call that does not run the caller's SQL, such as `PING`. It is no `Event::Statement`.
    Operation(&'static str),
    /// SQL that is described but not run. It is no `Event::Statement` either.
    Prepare(&'a str),
    Transaction,
    Savepoint,
}

impl<'a> Subject<'a> {
    /// Returns the SQL. For a pipeline, that is the statement that caused `error`, or the first.
    #[inline]
    pub(super) fn find_sql(self, error: Option<&Error>) -> Option<&'a str> {
        match self {
            Subject::Sql(sql) | Subject::Prepare(sql) => Some(sql),
            Subject::Pipeline(steps) => {
                let step = steps.get(error.and_then(Error::index).unwrap_or(0));
                Some(step.map_or("", |(sql, _)| sql))
            }
            Subject::Operation(_) | Subject::Transaction | Subject::Savepoint => None,
        }
    }
}
