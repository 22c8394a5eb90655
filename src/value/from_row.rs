//! Rows as tuples and structs.

use postgres::Column;
use postgres::types::{Format, FromSql, FromSqlOwned, Type};

use super::convert::format;
use super::decode;
use super::macro_support::FieldReader;
use super::row::{ColumnIndex, RowRef};
use crate::error::{Error, ErrorKind, Result};

/// A type that `query_as` and the other `_as` methods build from each row.
///
/// Tuples of up to 16 values take the columns by position. With the feature `derive`,
/// `#[derive(FromRow)]` takes a struct's columns by name. By hand:
///
/// ```
/// use millpond::{FromRow, Result, RowRef};
///
/// struct User { id: i64, name: String }
///
/// impl FromRow for User {
///     fn from_row(row: &RowRef<'_>) -> Result<User> {
///         Ok(User { id: row.get("id")?, name: row.get("name")? })
///     }
/// }
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let user = db.query_one_as::<User>("SELECT 7 AS id, 'Ada' AS name", &[])?;
/// assert_eq!((user.id, user.name.as_str()), (7, "Ada"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[diagnostic::on_unimplemented(
    note = "derive or implement `FromRow`; for one column, use the tuple `({Self},)`"
)]
pub trait FromRow: Sized {
    /// Builds the value from one row.
    fn from_row(row: &RowRef<'_>) -> Result<Self>;

    /// Declares the columns that [`from_row`](FromRow::from_row) reads. It is called once for each
    /// result, before the statement runs, and an error prevents the statement from running.
    ///
    /// The default declares nothing, so a mismatch is found only at the first row, and only the
    /// column types that [`RowRef::get`] can format are readable as `String`.
    fn resolve_columns(columns: &mut ColumnResolver<'_>) -> Result<()> {
        _ = columns;
        Ok(())
    }

    /// Whether `from_fields` consumes the indexes that `resolve_columns` records.
    #[doc(hidden)]
    const IS_DERIVED: bool = false;

    /// Builds the value with the indexes that a derived `resolve_columns` recorded.
    #[doc(hidden)]
    #[inline]
    fn from_fields(fields: &mut FieldReader<'_>) -> Result<Self> {
        Self::from_row(&fields.row)
    }
}

/// Checks the columns of a result for [`FromRow::resolve_columns`], and selects their wire formats.
#[derive(Debug)]
pub struct ColumnResolver<'a> {
    columns: &'a [Column],
    /// The format of each column, or `None` if the column has not been required.
    formats: Vec<Option<Format>>,
    /// The column index of each derived field, or `None` for a `default` field with no column.
    pub(super) field_indexes: Vec<Option<usize>>,
}

impl<'a> ColumnResolver<'a> {
    pub(super) fn resolve<T: FromRow>(columns: &'a [Column]) -> Result<ColumnResolver<'a>> {
        let formats = vec![None; columns.len()];
        let mut resolver = ColumnResolver { columns, formats, field_indexes: Vec::new() };
        T::resolve_columns(&mut resolver)?;
        Ok(resolver)
    }

    /// Returns the names and types of the columns.
    pub fn columns(&self) -> &'a [Column] {
        self.columns
    }

    /// Declares that `column` is read as `T`, and returns its index.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conversion`] if the column is missing or ambiguous, or if no value of its type
    /// converts to `T`.
    pub fn require<T: FromSql<'a>>(&mut self, column: impl ColumnIndex) -> Result<usize> {
        let index = column.find_index(self.columns)?;
        let column = &self.columns[index];
        self.formats[index] = match (self.formats[index], decode::select_format::<T>(column)?) {
            (Some(Format::Binary), Format::Text) | (Some(Format::Text), Format::Binary) => {
                if !format::is_supported(column.type_()) {
                    return Err(build_format_conflict_error(column));
                }
                Some(Format::Binary)
            }
            (_, format) => Some(format),
        };
        Ok(index)
    }

    /// Returns an error unless the result has exactly `expected` columns.
    pub(super) fn require_column_count(&self, expected: usize) -> Result<()> {
        if self.columns.len() == expected {
            return Ok(());
        }
        let names: Vec<&str> = self.columns.iter().map(Column::name).collect();
        let noun = if expected == 1 { "column" } else { "columns" };
        let message = format!("expected {expected} {noun} but got {}: {names:?}", names.len());
        Err(Error::new(ErrorKind::Conversion, message))
    }

    /// Returns the format to request for each column.
    pub(super) fn collect_formats(&self) -> Vec<Format> {
        let get_format = |(format, column): (&Option<Format>, &Column)| {
            format.unwrap_or_else(|| select_default_format(column.type_()))
        };
        self.formats.iter().zip(self.columns).map(get_format).collect()
    }
}

/// Returns the format for a column whose Rust type is unknown: binary, unless `sql_type` is a
/// built-in type that has no binary output function.
pub(crate) fn select_default_format(sql_type: &Type) -> Format {
    match *sql_type {
        Type::ACLITEM | Type::ACLITEM_ARRAY | Type::GTS_VECTOR | Type::GTS_VECTOR_ARRAY => {
            Format::Text
        }
        _ => Format::Binary,
    }
}

#[cold]
fn build_format_conflict_error(column: &Column) -> Error {
    let message = format!("column {:?} is read both as text and as its own type", column.name());
    Error::new(ErrorKind::Conversion, message).with_hint("select it twice, with different names")
}

/// Implements `FromRow` for the tuple of all the pairs, and for each of its prefixes.
macro_rules! tuples {
    ([$($type:ident $index:tt)*]) => {};
    ([$($type:ident $index:tt)*] $last:ident $last_index:tt $($remaining:tt)*) => {
        impl<$($type: FromSqlOwned,)* $last: FromSqlOwned> FromRow for ($($type,)* $last,) {
            #[inline]
            fn from_row(row: &RowRef<'_>) -> Result<Self> {
                Ok(($(row.get($index)?,)* row.get($last_index)?,))
            }

            fn resolve_columns(columns: &mut ColumnResolver<'_>) -> Result<()> {
                columns.require_column_count($last_index + 1)?;
                $(columns.require::<$type>($index)?;)*
                columns.require::<$last>($last_index).map(drop)
            }
        }
        tuples!([$($type $index)* $last $last_index] $($remaining)*);
    };
}

tuples!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11 M 12 N 13 O 14 P 15);
