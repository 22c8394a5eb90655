//! Conversions between the wire representations of SQL types.

pub(super) mod array;
pub(super) mod array_literal;
mod datetime;
pub(super) mod format;
mod number;
mod numeric;
pub(super) mod parse;

use std::borrow::Cow;
use std::fmt;

use bytes::{BufMut, BytesMut};
use postgres::types::{Kind, Type};

use self::array::Array;
use self::number::Number;

/// The first byte of a binary `jsonb` value. The JSON text follows it.
const JSONB_VERSION: u8 = 1;

/// Why a value cannot be converted. It never contains the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ConvertError {
    OutOfRange,
    HasFraction,
    /// An integer has no exact representation in the float type.
    Inexact,
    /// The bytes are not a valid value of the source type.
    Malformed,
    /// The text is outside the syntax that [`parse`] implements. It may be valid on the server.
    UnsupportedText,
}

pub(super) type ConvertResult<T = ()> = Result<T, ConvertError>;

impl fmt::Display for ConvertError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ConvertError::OutOfRange => "the value is out of range",
            ConvertError::HasFraction => "the value has a fractional part",
            ConvertError::Inexact => "the value has no exact floating-point representation",
            ConvertError::Malformed => "the binary representation is invalid",
            ConvertError::UnsupportedText => "the value is in text format",
        })
    }
}

/// An SQL type that a Rust type may accept, with its array type.
pub(super) struct Candidate {
    scalar: Type,
    array: Type,
}

impl Candidate {
    #[inline]
    pub(super) fn select_type(&self, is_array: bool) -> &Type {
        if is_array { &self.array } else { &self.scalar }
    }
}

macro_rules! candidates {
    ($($scalar:ident $array:ident),*) => {
        $(pub(super) static $scalar: Candidate =
            Candidate { scalar: Type::$scalar, array: Type::$array };)*
    };
}

// The driver maps `i8` to `"char"` and `u32` to `oid`.
candidates!(
    CHAR CHAR_ARRAY, INT2 INT2_ARRAY, INT4 INT4_ARRAY, INT8 INT8_ARRAY, OID OID_ARRAY,
    FLOAT4 FLOAT4_ARRAY, FLOAT8 FLOAT8_ARRAY, NUMERIC NUMERIC_ARRAY,
    BYTEA BYTEA_ARRAY, TEXT TEXT_ARRAY
);

/// The groups of SQL types that share conversion rules.
#[derive(Clone, Copy)]
pub(super) enum Category {
    Integer,
    Fractional,
    Json,
    Other,
}

impl Category {
    /// Returns the category of `sql_type`, or of its elements if it is an array.
    pub(super) fn of(sql_type: &Type) -> Category {
        match *get_base_type(get_element_type(sql_type).unwrap_or(sql_type)) {
            Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => Category::Integer,
            Type::FLOAT4 | Type::FLOAT8 | Type::NUMERIC => Category::Fractional,
            Type::JSON | Type::JSONB => Category::Json,
            _ => Category::Other,
        }
    }
}

/// Returns the type under any number of domains.
pub(super) fn get_base_type(mut sql_type: &Type) -> &Type {
    while let Kind::Domain(base) = sql_type.kind() {
        sql_type = base;
    }
    sql_type
}

/// Returns the element type of an array, or of a domain over an array.
pub(super) fn get_element_type(sql_type: &Type) -> Option<&Type> {
    match get_base_type(sql_type).kind() {
        Kind::Array(element) => Some(element),
        _ => None,
    }
}

/// Replaces domains with their base types, in array elements too. Returns `None` if there are none.
pub(super) fn strip_domains(sql_type: &Type) -> Option<Cow<'_, Type>> {
    match sql_type.kind() {
        Kind::Domain(base) => strip_domains(base).or(Some(Cow::Borrowed(base))),
        Kind::Array(element) => {
            let kind = Kind::Array(strip_domains(element)?.into_owned());
            let (name, schema) = (sql_type.name().into(), sql_type.schema().into());
            Some(Cow::Owned(Type::new(name, sql_type.oid(), kind, schema)))
        }
        _ => None,
    }
}

/// Returns the part of `raw` that is already its binary representation as `target`, if one is.
pub(super) fn reinterpret<'a>(source: &Type, target: &Type, raw: &'a [u8]) -> Option<&'a [u8]> {
    let (source, target) = (get_base_type(source), get_base_type(target));
    match (source, target) {
        (&Type::JSON, &Type::BYTEA | &Type::TEXT) | (&Type::BYTEA, &Type::JSON) => Some(raw),
        (&Type::JSONB, &Type::BYTEA | &Type::TEXT) => raw.strip_prefix(&[JSONB_VERSION]),
        (_, &Type::TEXT) if matches!(source.kind(), Kind::Enum(_)) => Some(raw),
        _ => (source == target).then_some(raw),
    }
}

/// Appends the binary representation as `target` of `raw`, a binary value of type `source`.
pub(super) fn transcode(
    source: &Type,
    target: &Type,
    raw: &[u8],
    out: &mut BytesMut,
) -> ConvertResult {
    if let Some(bytes) = reinterpret(source, target, raw) {
        out.put_slice(bytes);
        return Ok(());
    }
    if let (Some(source), Some(target)) = (get_element_type(source), get_element_type(target)) {
        return Array::parse(raw)?
            .write_mapped(target.oid(), out, |raw, out| transcode(source, target, raw, out));
    }
    match (get_base_type(source), get_base_type(target)) {
        (&Type::BYTEA, &Type::JSONB) => {
            write_jsonb(raw, out);
            Ok(())
        }
        (source, &Type::TEXT) => format::write_text(source, raw, out),
        (source, target) => Number::parse(source, raw)?.write_binary(target, out),
    }
}

fn write_jsonb(json: &[u8], out: &mut BytesMut) {
    out.put_u8(JSONB_VERSION);
    out.put_slice(json);
}

/// Removes a length-prefixed value from the front of `input`, as DataRow and arrays store them.
/// Returns `None` for NULL.
#[inline]
pub(super) fn read_nullable<'a>(input: &mut &'a [u8]) -> ConvertResult<Option<&'a [u8]>> {
    match i32::from_be_bytes(read_bytes(input)?) {
        -1 => Ok(None),
        length => {
            let length = usize::try_from(length).map_err(|_| ConvertError::Malformed)?;
            input.split_off(..length).map(Some).ok_or(ConvertError::Malformed)
        }
    }
}

/// Removes `N` bytes from the front of `input`.
#[inline]
pub(super) fn read_bytes<const N: usize>(input: &mut &[u8]) -> ConvertResult<[u8; N]> {
    let (bytes, remaining) = input.split_first_chunk().ok_or(ConvertError::Malformed)?;
    *input = remaining;
    Ok(*bytes)
}

/// Appends formatted text.
fn write_formatted(out: &mut BytesMut, text: impl fmt::Display) {
    // Writing to a `BytesMut` fails only beyond `usize::MAX` bytes.
    _ = fmt::Write::write_fmt(out, format_args!("{text}"));
}
