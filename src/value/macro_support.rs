//! Functions that the code from `millpond-derive` calls. They are not a stable API.

use std::slice;

use bytes::BytesMut;
use postgres::types::{FromSqlOwned, IsNull, ToSql, Type, to_sql_checked};

use super::decode::describe_failure;
use super::from_row::{ColumnResolver, FromRow};
use super::row::{self, ColumnIndex, RowRef};
use super::type_name::format_rust_type;
use crate::error::{self, Error, ErrorKind, Result};

/// The bound on the error of a `try_from` conversion.
pub type BoxError = error::BoxError;

/// Requires `column`, and records its index for the next field.
pub fn resolve_field<T: FromSqlOwned>(
    resolver: &mut ColumnResolver<'_>,
    column: impl ColumnIndex,
) -> Result<()> {
    let index = resolver.require::<T>(column)?;
    resolver.field_indexes.push(Some(index));
    Ok(())
}

/// As [`resolve_field`], but the column may be missing.
pub fn resolve_default_field<T: FromSqlOwned>(
    resolver: &mut ColumnResolver<'_>,
    name: &str,
) -> Result<()> {
    match row::find_column(name, resolver.columns())? {
        Some(index) => resolve_field::<T>(resolver, index),
        None => {
            resolver.field_indexes.push(None);
            Ok(())
        }
    }
}

/// Resolves the columns of a `flatten` field.
pub fn resolve_flattened_field<T: FromRow>(resolver: &mut ColumnResolver<'_>) -> Result<()> {
    let field_count = resolver.field_indexes.len();
    T::resolve_columns(resolver)?;
    if !T::IS_DERIVED {
        // A manual implementation can delegate to a derived one, but never consumes its indexes.
        resolver.field_indexes.truncate(field_count);
    }
    Ok(())
}

/// Returns an error unless the result has exactly `expected` columns.
pub fn require_column_count(resolver: &ColumnResolver<'_>, expected: usize) -> Result<()> {
    resolver.require_column_count(expected)
}

/// Implements `from_row` for a derived type, by resolving the columns for this row alone.
pub fn map_single_row<T: FromRow>(row: &RowRef<'_>) -> Result<T> {
    let resolver = ColumnResolver::resolve::<T>(row.columns())?;
    T::from_fields(&mut FieldReader::new(*row, &resolver.field_indexes))
}

/// Reads the fields of a derived type in the order in which they were resolved.
#[derive(Debug)]
pub struct FieldReader<'a> {
    pub(super) row: RowRef<'a>,
    indexes: slice::Iter<'a, Option<usize>>,
}

impl<'a> FieldReader<'a> {
    #[inline]
    pub(super) fn new(row: RowRef<'a>, indexes: &'a [Option<usize>]) -> FieldReader<'a> {
        FieldReader { row, indexes: indexes.iter() }
    }

    /// Skips the next field and returns `true` if it has no column.
    #[inline]
    pub fn skip_missing_field(&mut self) -> bool {
        matches!(self.indexes.as_slice(), [None, ..]) && self.indexes.next().is_some()
    }

    /// Reads the next field.
    #[inline]
    pub fn read_field<T: FromSqlOwned>(&mut self) -> Result<T> {
        let index = self.take_index();
        self.row.get(index)
    }

    /// Reads the next field as `S`, and converts it to `T`.
    pub fn read_converted_field<S: FromSqlOwned, T: TryFrom<S, Error: Into<BoxError>>>(
        &mut self,
    ) -> Result<T> {
        let index = self.take_index();
        T::try_from(self.row.get(index)?).map_err(|cause| {
            Error::caused_by(ErrorKind::Conversion, cause)
                .context(describe_failure::<T>(&self.row.columns()[index]))
        })
    }

    /// Returns the next index. `RowRef::get` rejects the `usize::MAX` of an unresolved field.
    #[inline]
    fn take_index(&mut self) -> usize {
        self.indexes.next().copied().flatten().unwrap_or(usize::MAX)
    }
}

/// Converts a `try_from` field back to `S`. The error is a value that fails when it is encoded.
pub fn convert_parameter<T: Clone, S: TryFrom<T>>(field: &T) -> Result<S, FailedParameter> {
    // The cause is dropped because it may contain the parameter's value.
    S::try_from(field.clone()).map_err(|_| {
        let (source, target) = (format_rust_type::<T>(), format_rust_type::<S>());
        FailedParameter(format!(
            "cannot convert `{source}` to `{target}`: TryFrom failed; pass a value that \
             `{target}` can hold"
        ))
    })
}

/// A parameter whose encoding fails with this message.
#[derive(Debug)]
pub struct FailedParameter(String);

impl ToSql for FailedParameter {
    fn to_sql(&self, _: &Type, _: &mut BytesMut) -> Result<IsNull, BoxError> {
        Err(self.0.as_str().into())
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
