//! A row that borrows its DataRow message.

use std::fmt;
use std::ops::Range;

use postgres::Column;
use postgres::types::{Format, FromSql};

use super::convert::{ConvertError, ConvertResult, read_bytes, read_nullable};
use super::decode::{self, Arena};
use crate::error::{Error, ErrorKind, Result};

/// Turns the DataRow messages of one result into [`RowRef`]s, and reuses its buffers for each.
pub(crate) struct RowDecoder {
    formats: Vec<Format>,
    /// The byte range of each value in the current message, or `None` for NULL.
    ranges: Vec<Option<Range<usize>>>,
    arena: Arena,
}

impl RowDecoder {
    /// `formats` has the wire format of each column.
    pub(crate) fn new(formats: Vec<Format>) -> RowDecoder {
        RowDecoder { ranges: vec![None; formats.len()], formats, arena: Arena::default() }
    }

    /// Returns the result format codes for the Bind, one for each column.
    pub(crate) fn formats(&self) -> &[Format] {
        &self.formats
    }

    /// Validates `body`, a DataRow message after its tag and length.
    #[inline]
    pub(crate) fn decode<'a>(
        &'a mut self,
        columns: &'a [Column],
        body: &'a [u8],
    ) -> Result<RowRef<'a>> {
        if columns.len() != self.formats.len() || self.find_ranges(body).is_err() {
            return Err(build_malformed_error(columns.len(), body.len()));
        }
        self.arena.reset();
        Ok(RowRef { columns, body, decoder: self })
    }

    #[inline]
    fn find_ranges(&mut self, body: &[u8]) -> ConvertResult {
        let mut remaining = body;
        if usize::from(u16::from_be_bytes(read_bytes(&mut remaining)?)) != self.ranges.len() {
            return Err(ConvertError::Malformed);
        }
        for range in &mut self.ranges {
            let value = read_nullable(&mut remaining)?;
            let end = body.len() - remaining.len();
            *range = value.map(|value| end - value.len()..end);
        }
        if remaining.is_empty() { Ok(()) } else { Err(ConvertError::Malformed) }
    }
}

#[cold]
fn build_malformed_error(column_count: usize, length: usize) -> Error {
    let message = format!(
        "protocol error: DataRow of {length} bytes does not match the {column_count} described \
         columns"
    );
    Error::new(ErrorKind::Conversion, message)
}

/// One row of a result. It borrows the read buffer, and so do `&str` and `&[u8]` values from it.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut rows = db.query_iter("SELECT 7 AS id, 'Ada' AS name", &[])?;
/// while let Some(row) = rows.next_row()? {
///     assert_eq!(row.get::<i64>(0)?, 7);
///     assert_eq!(row.get::<&str>("name")?, "Ada");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct RowRef<'a> {
    columns: &'a [Column],
    body: &'a [u8],
    decoder: &'a RowDecoder,
}

impl<'a> RowRef<'a> {
    /// Returns the names and types of the columns.
    pub fn columns(&self) -> &'a [Column] {
        self.columns
    }

    /// Returns the value of a column, by name or by zero-based index, converted to `T`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conversion`] if the column is missing or ambiguous, if it is NULL and `T` is not
    /// an `Option`, or if the value does not convert to `T` without loss.
    #[inline]
    pub fn get<T: FromSql<'a>>(&self, column: impl ColumnIndex) -> Result<T> {
        let index = column.find_index(self.columns)?;
        let RowDecoder { formats, ranges, arena } = self.decoder;
        let raw = ranges[index].clone().map(|range| &self.body[range]);
        decode::decode_column(&self.columns[index], formats[index], raw, arena)
    }
}

/// Omits the values, which may be secret.
impl fmt::Debug for RowRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RowRef").field("columns", &self.columns).finish_non_exhaustive()
    }
}

/// A column's zero-based index (`usize`) or name (`&str` or `String`).
///
/// A name that matches no column exactly is compared again without regard to ASCII case. A name
/// that matches several columns is an error.
pub trait ColumnIndex: sealed::FindIndex {}

impl<T: sealed::FindIndex + ?Sized> ColumnIndex for T {}

mod sealed {
    use super::{Column, Result};

    pub trait FindIndex {
        /// Returns an index that is less than `columns.len()`.
        fn find_index(&self, columns: &[Column]) -> Result<usize>;
    }
}

impl sealed::FindIndex for usize {
    #[inline]
    fn find_index(&self, columns: &[Column]) -> Result<usize> {
        if *self < columns.len() { Ok(*self) } else { Err(build_missing_error(self, columns)) }
    }
}

impl sealed::FindIndex for str {
    #[inline]
    fn find_index(&self, columns: &[Column]) -> Result<usize> {
        find_column(self, columns)?.ok_or_else(|| build_missing_error(&self, columns))
    }
}

impl sealed::FindIndex for String {
    fn find_index(&self, columns: &[Column]) -> Result<usize> {
        self.as_str().find_index(columns)
    }
}

impl<T: sealed::FindIndex + ?Sized> sealed::FindIndex for &T {
    #[inline]
    fn find_index(&self, columns: &[Column]) -> Result<usize> {
        (**self).find_index(columns)
    }
}

/// Returns the index of the column `name`, `None` if there is none, or an error if there are several.
#[inline]
pub(super) fn find_column(name: &str, columns: &[Column]) -> Result<Option<usize>> {
    match find_unique_match(name, columns, |left, right| left == right)? {
        None => find_unique_match(name, columns, str::eq_ignore_ascii_case),
        index => Ok(index),
    }
}

#[inline]
fn find_unique_match(
    name: &str,
    columns: &[Column],
    is_equal: impl Fn(&str, &str) -> bool,
) -> Result<Option<usize>> {
    let mut indexes = (0..columns.len()).filter(|&index| is_equal(columns[index].name(), name));
    match (indexes.next(), indexes.next()) {
        (Some(first), Some(second)) => Err(build_ambiguous_error(name, first, second)),
        (index, _) => Ok(index),
    }
}

#[cold]
fn build_ambiguous_error(name: &str, first: usize, second: usize) -> Error {
    let message = format!("column {name:?} is ambiguous: it matches indexes {first} and {second}");
    Error::new(ErrorKind::Conversion, message).with_hint("rename one of them with AS")
}

#[cold]
fn build_missing_error(column: &dyn fmt::Debug, columns: &[Column]) -> Error {
    let names: Vec<&str> = columns.iter().map(Column::name).collect();
    let message = format!("column {column:?} is not in the result, whose columns are {names:?}");
    Error::new(ErrorKind::Conversion, message)
}
