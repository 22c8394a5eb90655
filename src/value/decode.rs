//! Decodes one column as a Rust type.

use std::borrow::Cow;
use std::cell::RefCell;

use bumpalo::Bump;
use bytes::{BufMut, BytesMut};
use postgres::Column;
use postgres::types::{Format, FromSql, Kind, Type, WasNull, WrongType};

use super::convert::array::Array;
use super::convert::{
    self, BYTEA, CHAR, Candidate, Category, ConvertError, ConvertResult, FLOAT4, FLOAT8, INT2,
    INT4, INT8, NUMERIC, OID, TEXT, array_literal, format, parse,
};
use super::type_name::{format_rust_type, format_sql_type};
use crate::error::{BoxError, Error, ErrorKind, Result};

/// Holds the converted values of one row, because `FromSql<'a>` can borrow its input for `'a`.
#[derive(Default)]
pub(super) struct Arena {
    values: Bump,
    scratch: RefCell<BytesMut>,
}

impl Arena {
    /// Frees the values, and keeps the memory for the next row.
    #[inline]
    pub(super) fn reset(&mut self) {
        self.values.reset();
    }

    fn store_bytes(
        &self,
        write: impl FnOnce(&mut BytesMut) -> ConvertResult,
    ) -> ConvertResult<&[u8]> {
        let mut scratch = self.scratch.borrow_mut();
        scratch.clear();
        write(&mut scratch)?;
        Ok(self.values.alloc_slice_copy(&scratch))
    }
}

enum DecodeError {
    /// No value of the column's type converts to the Rust type.
    Mismatch,
    Convert(ConvertError),
    FromSql(BoxError),
}

impl From<ConvertError> for DecodeError {
    fn from(error: ConvertError) -> DecodeError {
        DecodeError::Convert(error)
    }
}

/// Decodes `raw`, which is a value of `column` in `format`, or `None` for NULL.
#[inline]
pub(super) fn decode_column<'a, T: FromSql<'a>>(
    column: &Column,
    format: Format,
    raw: Option<&'a [u8]>,
    arena: &'a Arena,
) -> Result<T> {
    let source = column.type_();
    let result = match format {
        Format::Binary if T::accepts(source) => decode_exact(source, raw),
        Format::Binary => decode_converted(source, raw, arena),
        Format::Text => decode_text(source, raw, arena),
    };
    result.map_err(|error| build_error::<T>(column, error))
}

/// Returns the format in which to request `column` for `T`, or an error if no value can convert.
#[inline]
pub(super) fn select_format<'a, T: FromSql<'a>>(column: &Column) -> Result<Format> {
    let source = column.type_();
    if T::accepts(source) {
        return Ok(Format::Binary);
    }
    let accepts_text = T::accepts(&Type::TEXT) || find_text_array_delimiter::<T>(source).is_some();
    match find_target::<T>(source).as_deref() {
        None | Some(&Type::TEXT | &Type::TEXT_ARRAY) if accepts_text => Ok(Format::Text),
        Some(_) => Ok(Format::Binary),
        None => Err(build_error::<T>(column, DecodeError::Mismatch)),
    }
}

#[inline]
fn decode_exact<'a, T: FromSql<'a>>(
    sql_type: &Type,
    raw: Option<&'a [u8]>,
) -> Result<T, DecodeError> {
    // The driver reserves memory for the element count in an array's header without checking it.
    if std::mem::needs_drop::<T>()
        && let (Kind::Array(_), Some(raw)) = (sql_type.kind(), raw)
    {
        Array::parse(raw)?;
    }
    T::from_sql_nullable(sql_type, raw).map_err(DecodeError::FromSql)
}

fn decode_converted<'a, T: FromSql<'a>>(
    source: &Type,
    raw: Option<&'a [u8]>,
    arena: &'a Arena,
) -> Result<T, DecodeError> {
    let target = find_target::<T>(source).ok_or(DecodeError::Mismatch)?;
    let converted = raw.map(|raw| match convert::reinterpret(source, &target, raw) {
        Some(bytes) => Ok(bytes),
        None => arena.store_bytes(|out| convert::transcode(source, &target, raw, out)),
    });
    decode_exact(&target, converted.transpose()?)
}

fn decode_text<'a, T: FromSql<'a>>(
    source: &Type,
    text: Option<&'a [u8]>,
    arena: &'a Arena,
) -> Result<T, DecodeError> {
    if T::accepts(&Type::TEXT) {
        return decode_exact(&Type::TEXT, text);
    }
    if let Some(delimiter) = find_text_array_delimiter::<T>(source) {
        let copy_element = |element: &[u8], out: &mut BytesMut| {
            out.put_slice(element);
            Ok(())
        };
        let array = text.map(|text| {
            arena.store_bytes(|out| {
                array_literal::write_binary(text, delimiter, Type::TEXT.oid(), out, copy_element)
            })
        });
        return decode_exact(&Type::TEXT_ARRAY, array.transpose()?);
    }
    let is_exact = T::accepts(source);
    if !is_exact && find_target::<T>(source).is_none() {
        return Err(DecodeError::Mismatch);
    }
    let raw = text.map(|text| arena.store_bytes(|out| parse::write_binary(source, text, out)));
    let raw = raw.transpose()?;
    if is_exact { decode_exact(source, raw) } else { decode_converted(source, raw, arena) }
}

/// Returns the delimiter of `source` if `T` can hold the elements of its array literal as strings.
fn find_text_array_delimiter<'a, T: FromSql<'a>>(source: &Type) -> Option<u8> {
    T::accepts(&Type::TEXT_ARRAY).then(|| array_literal::find_delimiter(source))?
}

/// Returns a type that `T` accepts and to which a binary value of type `source` converts.
fn find_target<'a, 's, T: FromSql<'a>>(source: &'s Type) -> Option<Cow<'s, Type>> {
    // If `T` accepts several types, the first is the one that holds the most source values.
    static INTEGER: [&Candidate; 9] =
        [&INT8, &NUMERIC, &INT4, &FLOAT8, &OID, &INT2, &FLOAT4, &CHAR, &TEXT];
    static FRACTIONAL: [&Candidate; 9] =
        [&NUMERIC, &FLOAT8, &FLOAT4, &INT8, &INT4, &OID, &INT2, &CHAR, &TEXT];
    static JSON: [&Candidate; 2] = [&BYTEA, &TEXT];
    static FORMATTED: [&Candidate; 1] = [&TEXT];

    if let Some(target) = convert::strip_domains(source).filter(|target| T::accepts(target)) {
        return Some(target);
    }
    let candidates: &[&'static Candidate] = match Category::of(source) {
        Category::Integer => &INTEGER,
        Category::Fractional => &FRACTIONAL,
        Category::Json => &JSON,
        Category::Other if format::is_supported(source) => &FORMATTED,
        Category::Other => &[],
    };
    let is_array = convert::get_element_type(source).is_some();
    let mut targets = candidates.iter().map(|candidate| candidate.select_type(is_array));
    targets.find(|target| T::accepts(target)).map(Cow::Borrowed)
}

/// Returns the start of every message about a value of `column` that does not convert to `T`.
pub(super) fn describe_failure<T>(column: &Column) -> String {
    let (sql_type, rust_type) = (format_sql_type(column.type_()), format_rust_type::<T>());
    format!("column {:?}: cannot convert {sql_type} to `{rust_type}`", column.name())
}

#[cold]
fn build_error<'a, T: FromSql<'a>>(column: &Column, error: DecodeError) -> Error {
    let context = describe_failure::<T>(column);
    match error {
        DecodeError::Mismatch => {
            let cause = WrongType::new::<T>(column.type_().clone());
            Error::caused_by(ErrorKind::Conversion, cause)
                .context(format_args!("column {:?}", column.name()))
                .with_hint(if T::accepts(&Type::TEXT) {
                    "cast the column to text, or use query_text or query_iter_as"
                } else {
                    "cast the column in SQL, or read it as a matching type or as `String`"
                })
        }
        DecodeError::FromSql(cause) if cause.is::<WasNull>() => {
            Error::caused_by(ErrorKind::Conversion, cause)
                .context(context)
                .with_hint("read the value as an `Option`, or use coalesce in SQL")
        }
        DecodeError::FromSql(cause) => {
            Error::caused_by(ErrorKind::Conversion, cause).context(context)
        }
        DecodeError::Convert(reason) => {
            let error = Error::new(ErrorKind::Conversion, format!("{context}: {reason}"));
            error.with_hint(match reason {
                ConvertError::OutOfRange => "read it as a wider type or as `String`",
                ConvertError::HasFraction => "read it as `f64` or `String`, or round it in SQL",
                ConvertError::Inexact => "read it as `i64`, or cast it to a float in SQL",
                ConvertError::Malformed => "check the server and any proxy in front of it",
                ConvertError::UnsupportedText => "read it as `&str`, or use query_iter",
            })
        }
    }
}
