//! Rust values as parameters, and rows as Rust values. No I/O.
//!
//! The driver's `ToSql` and `FromSql` are tried with the exact SQL type first. If the Rust type
//! rejects it, `encode` and `decode` probe for an SQL type that it accepts, and `convert`
//! transcodes between the two wire representations.

mod convert;
mod decode;
mod encode;
mod from_row;
#[doc(hidden)]
pub mod macro_support;
mod mapper;
mod param_list;
mod params;
mod row;
#[cfg(test)]
mod tests;
mod type_name;

pub(crate) use from_row::select_default_format;
pub use from_row::{ColumnResolver, FromRow};
pub(crate) use mapper::RowMapper;
pub use param_list::ParamList;
pub(crate) use params::{CopyRow, write_parameters, write_row};
pub use params::{Params, Values};
pub(crate) use row::RowDecoder;
pub use row::{ColumnIndex, RowRef};
