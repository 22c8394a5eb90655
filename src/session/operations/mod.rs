//! The operations that a caller can run on a session, inside [`Session::call`](super::Session::call).

mod bulk;
mod copy;
mod cursor;
mod query;
mod script;
mod shared;
mod stream;
mod table;

use postgres::Column;
use postgres::types::{Format, ToSql};

pub(crate) use bulk::{ReplayBuffer, execute_deferred, execute_many, run_pipeline};
pub(crate) use copy::{copy_in, copy_out, copy_rows};
pub(crate) use cursor::{DeclaredCursor, declare_cursor};
pub(crate) use query::{Query, RowLimit, ping, prepare, run_query, run_script};
pub(crate) use script::ScriptRun;
pub(crate) use shared::{BatchLimits, EncodedRead, run_shared};
pub(super) use stream::Stream;
pub(crate) use stream::{OnStop, start_stream};
pub use table::Table;

use crate::error::{BoxError, Error, ErrorKind, Result};

/// The values of a statement's `$1`, `$2` and so on.
pub(crate) type Arguments<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Inspects the result columns before the statement runs, and returns the format for each.
pub(crate) type FormatSelector<'a> = &'a mut dyn FnMut(&[Column]) -> Result<Vec<Format>>;

/// The amount of data that a bulk call sends in one round trip.
const CHUNK_SIZE: usize = 256 * 1024;

/// Wraps an error of the caller's own reader, writer or iterator.
fn build_stream_error(operation: &str, source: impl Into<BoxError>) -> Error {
    Error::with_source(ErrorKind::Stream, source).context(operation)
}
