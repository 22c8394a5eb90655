//! Results that are read row by row, in constant memory.

use std::fmt;

use postgres::Column;
use postgres::types::Format;

use super::lease::LeaseRef;
use super::row_stream::RowStream;
use crate::error::Result;
use crate::session::operations::{Arguments, OnStop, Query};
use crate::value::{FromRow, RowDecoder, RowMapper, RowRef, select_default_format};

/// The rows of a running statement, from [`Db::query_iter`](crate::Db::query_iter) or
/// [`Db::query_text`](crate::Db::query_text), like Go's `sql.Rows`.
///
/// It keeps its connection until the last row has been read or it is dropped. From a `Db` it is a
/// `Rows<'static>`, which can be returned from a function. The deadline covers the time between
/// rows too.
///
/// Dropping it early never changes what the statement does. A read that has no side effects is
/// cancelled; any other statement runs to its end.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut rows = db.query_iter("SELECT n, 'row ' || n AS label FROM generate_series(1, $1) n", &[&3])?;
/// let mut labels = String::new();
/// while let Some(row) = rows.next_row()? {
///     labels += row.get::<&str>("label")?;
/// }
/// assert_eq!(labels, "row 1row 2row 3");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping the rows ends the statement"]
pub struct Rows<'a> {
    stream: RowStream<'a>,
    decoder: RowDecoder,
}

impl<'a> Rows<'a> {
    #[track_caller]
    pub(super) fn start(lease: LeaseRef<'a>, sql: &str, params: Arguments<'_>) -> Result<Rows<'a>> {
        Rows::start_with(lease, sql, params, |column| select_default_format(column.type_()))
    }

    #[track_caller]
    pub(super) fn start_text(
        lease: LeaseRef<'a>,
        sql: &str,
        params: Arguments<'_>,
    ) -> Result<Rows<'a>> {
        Rows::start_with(lease, sql, params, |_| Format::Text)
    }

    #[track_caller]
    fn start_with(
        lease: LeaseRef<'a>,
        sql: &str,
        params: Arguments<'_>,
        select_format: fn(&Column) -> Format,
    ) -> Result<Rows<'a>> {
        let mut select_formats =
            |columns: &[Column]| Ok(columns.iter().map(select_format).collect());
        let query = Query { sql, params, select_formats: Some(&mut select_formats) };
        let stream = RowStream::start(lease, query, OnStop::Keep)?;
        let decoder = RowDecoder::new(stream.columns().iter().map(select_format).collect());
        Ok(Rows { stream, decoder })
    }

    /// The result columns. They are known even if there are no rows.
    pub fn columns(&self) -> &[Column] {
        self.stream.columns()
    }

    /// Returns the next row, or `None` once the statement has succeeded. After an error it returns
    /// `None` too.
    #[inline]
    pub fn next_row(&mut self) -> Result<Option<RowRef<'_>>> {
        let Some((columns, body)) = self.stream.next_row()? else { return Ok(None) };
        self.decoder.decode(columns, body).map(Some)
    }

    /// Skips the remaining rows, as dropping does, and returns whether the statement succeeded.
    pub fn close(mut self) -> Result<()> {
        self.stream.stop()
    }
}

/// An iterator that maps the rows of a running statement, from
/// [`Db::query_iter_as`](crate::Db::query_iter_as). It ends as [`Rows`] does.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let squares = db.query_iter_as::<(i32, i64)>("SELECT n, n * n FROM generate_series(1, 3) n", &[])?;
/// assert_eq!(squares.collect::<millpond::Result<Vec<_>>>()?, [(1, 1), (2, 4), (3, 9)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping the rows ends the statement"]
pub struct MappedRows<'a, T> {
    stream: RowStream<'a>,
    mapper: RowMapper<T>,
}

impl<'a, T: FromRow> MappedRows<'a, T> {
    #[track_caller]
    pub(super) fn start(
        lease: LeaseRef<'a>,
        sql: &str,
        params: Arguments<'_>,
    ) -> Result<MappedRows<'a, T>> {
        let mut mapper = None;
        let mut select_formats =
            |columns: &[Column]| Ok(mapper.insert(RowMapper::new(columns)?).formats().to_vec());
        let query = Query { sql, params, select_formats: Some(&mut select_formats) };
        let stream = RowStream::start(lease, query, OnStop::Keep)?;
        Ok(MappedRows {
            stream,
            mapper: mapper.expect("the columns are resolved before the statement runs"),
        })
    }

    /// See [`Rows::close`].
    pub fn close(mut self) -> Result<()> {
        self.stream.stop()
    }
}

impl<T: FromRow> Iterator for MappedRows<'_, T> {
    type Item = Result<T>;

    #[inline]
    fn next(&mut self) -> Option<Result<T>> {
        let row = self.stream.next_row().transpose()?;
        Some(row.and_then(|(columns, body)| self.mapper.map(columns, body)))
    }
}

impl<T: FromRow> std::iter::FusedIterator for MappedRows<'_, T> {}

impl fmt::Debug for Rows<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("columns", &self.columns()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for MappedRows<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MappedRows")
            .field("columns", &self.stream.columns())
            .finish_non_exhaustive()
    }
}
