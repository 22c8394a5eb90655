//! Resolves the columns of a result once, and maps each of its rows.

use std::marker::PhantomData;

use postgres::Column;
use postgres::types::Format;

use super::from_row::{ColumnResolver, FromRow};
use super::macro_support::FieldReader;
use super::row::RowDecoder;
use crate::error::Result;

/// Maps the DataRow messages of one result to `T`.
///
/// It does not borrow the columns, so that one struct can own both.
pub(crate) struct RowMapper<T> {
    decoder: RowDecoder,
    field_indexes: Vec<Option<usize>>,
    output: PhantomData<fn() -> T>,
}

impl<T: FromRow> RowMapper<T> {
    /// Returns an error if a column is missing or ambiguous, or if its type can never convert.
    pub(crate) fn new(columns: &[Column]) -> Result<RowMapper<T>> {
        let resolver = ColumnResolver::resolve::<T>(columns)?;
        let decoder = RowDecoder::new(resolver.collect_formats());
        Ok(RowMapper { decoder, field_indexes: resolver.field_indexes, output: PhantomData })
    }

    /// Returns the result format codes for the Bind, one for each column.
    pub(crate) fn formats(&self) -> &[Format] {
        self.decoder.formats()
    }

    /// Maps `body`, a DataRow message after its tag and length. `columns` are those given to `new`.
    #[inline]
    pub(crate) fn map(&mut self, columns: &[Column], body: &[u8]) -> Result<T> {
        let row = self.decoder.decode(columns, body)?;
        T::from_fields(&mut FieldReader::new(row, &self.field_indexes))
    }
}
