//! Checked conversions between the integer, float and `numeric` types.

use std::fmt::LowerExp;
use std::io::Write;
use std::str::FromStr;

use bytes::{BufMut, BytesMut};
use postgres::types::Type;

use super::numeric::{self, Numeric};
use super::{ConvertError, ConvertResult, write_formatted};

/// A decoded value of any number type.
#[derive(Clone, Copy)]
pub(super) enum Number<'a> {
    Integer(i64),
    Float4(f32),
    Float8(f64),
    Numeric(Numeric<'a>),
}

impl<'a> Number<'a> {
    /// Decodes the binary representation of `sql_type`.
    pub(super) fn parse(sql_type: &Type, raw: &'a [u8]) -> ConvertResult<Number<'a>> {
        fn to_array<const N: usize>(raw: &[u8]) -> ConvertResult<[u8; N]> {
            raw.try_into().map_err(|_| ConvertError::Malformed)
        }
        Ok(match *sql_type {
            Type::CHAR => Number::Integer(i8::from_be_bytes(to_array(raw)?).into()),
            Type::INT2 => Number::Integer(i16::from_be_bytes(to_array(raw)?).into()),
            Type::INT4 => Number::Integer(i32::from_be_bytes(to_array(raw)?).into()),
            Type::OID => Number::Integer(u32::from_be_bytes(to_array(raw)?).into()),
            Type::INT8 => Number::Integer(i64::from_be_bytes(to_array(raw)?)),
            Type::FLOAT4 => Number::Float4(f32::from_be_bytes(to_array(raw)?)),
            Type::FLOAT8 => Number::Float8(f64::from_be_bytes(to_array(raw)?)),
            Type::NUMERIC => Number::Numeric(Numeric::parse(raw)?),
            _ => return Err(ConvertError::Malformed),
        })
    }

    /// Appends the binary representation of the number as `target`.
    pub(super) fn write_binary(self, target: &Type, out: &mut BytesMut) -> ConvertResult {
        match *target {
            Type::CHAR => out.put_i8(self.to_integer()?),
            Type::INT2 => out.put_i16(self.to_integer()?),
            Type::INT4 => out.put_i32(self.to_integer()?),
            Type::OID => out.put_u32(self.to_integer()?),
            Type::INT8 => out.put_i64(self.to_integer()?),
            Type::FLOAT4 => {
                let value = self.to_float(out)?;
                out.put_f32(value);
            }
            Type::FLOAT8 => {
                let value = self.to_float(out)?;
                out.put_f64(value);
            }
            Type::NUMERIC => {
                let mut buffer = [0; SHORT_TEXT_CAPACITY];
                let text = match self {
                    Number::Integer(value) => format_short(format_args!("{value}"), &mut buffer),
                    Number::Float4(value) => format_scientific(value, &mut buffer),
                    Number::Float8(value) => format_scientific(value, &mut buffer),
                    Number::Numeric(_) => return Err(ConvertError::Malformed),
                };
                numeric::write_binary(text, out).ok_or(ConvertError::OutOfRange)?;
            }
            _ => return Err(ConvertError::Malformed),
        }
        Ok(())
    }

    /// Appends the number in the notation of the server's output function.
    pub(super) fn write_text(self, out: &mut BytesMut) {
        match self {
            Number::Integer(value) => write_formatted(out, value),
            Number::Float4(value) => write_float_text(value, out),
            Number::Float8(value) => write_float_text(value, out),
            Number::Numeric(value) => value.write_text(out),
        }
    }

    fn to_integer<I: TryFrom<i128>>(self) -> ConvertResult<I> {
        let convert_float = |value: f64| match value {
            _ if !value.is_finite() => Err(ConvertError::OutOfRange),
            _ if value.fract() != 0.0 => Err(ConvertError::HasFraction),
            // The cast saturates, and `i128::MAX` is out of range for every `I`.
            _ => Ok(value as i128),
        };
        let value = match self {
            Number::Integer(value) => value.into(),
            Number::Float4(value) => convert_float(value.into())?,
            Number::Float8(value) => convert_float(value)?,
            Number::Numeric(value) => value.to_integer()?,
        };
        I::try_from(value).map_err(|_| ConvertError::OutOfRange)
    }

    /// Uses the end of `scratch` as temporary space.
    fn to_float<F: Float>(self, scratch: &mut BytesMut) -> ConvertResult<F> {
        let mut buffer = [0; SHORT_TEXT_CAPACITY];
        let float = match self {
            Number::Integer(value) => {
                let float = F::from_integer(value);
                let is_exact = float.into() as i128 == i128::from(value);
                return is_exact.then_some(float).ok_or(ConvertError::Inexact);
            }
            Number::Float4(value) => parse_float(format_scientific(value, &mut buffer)),
            Number::Float8(value) => parse_float(format_scientific(value, &mut buffer)),
            Number::Numeric(value) => {
                let start = scratch.len();
                value.write_scientific(scratch);
                let float = str::from_utf8(&scratch[start..]).ok().and_then(parse_float);
                scratch.truncate(start);
                float
            }
        };
        float.ok_or(ConvertError::OutOfRange)
    }
}

/// `f32` or `f64`.
pub(super) trait Float: Copy + FromStr + LowerExp + std::fmt::Display + Into<f64> {
    /// The smallest decimal exponent that the server prints in scientific notation.
    const SCIENTIFIC_EXPONENT: i32;

    fn from_integer(value: i64) -> Self;
}

impl Float for f32 {
    const SCIENTIFIC_EXPONENT: i32 = f32::DIGITS as i32;

    fn from_integer(value: i64) -> f32 {
        value as f32
    }
}

impl Float for f64 {
    const SCIENTIFIC_EXPONENT: i32 = f64::DIGITS as i32;

    fn from_integer(value: i64) -> f64 {
        value as f64
    }
}

/// Returns the nearest float. Returns `None` if `text` is invalid, overflows, or underflows to zero.
pub(super) fn parse_float<F: Float>(text: &str) -> Option<F> {
    let float: F = text.parse().ok()?;
    let is_valid = match float.into() {
        0.0 => !text.split(['e', 'E']).next()?.contains(|digit| matches!(digit, '1'..='9')),
        value => value.is_finite() || matches!(text, "NaN" | "Infinity" | "-Infinity"),
    };
    is_valid.then_some(float)
}

/// Holds any `i64`, and any `f64` in scientific notation.
const SHORT_TEXT_CAPACITY: usize = 32;

fn format_short<'a>(
    text: std::fmt::Arguments<'_>,
    buffer: &'a mut [u8; SHORT_TEXT_CAPACITY],
) -> &'a str {
    let mut remaining = &mut buffer[..];
    remaining.write_fmt(text).expect("SHORT_TEXT_CAPACITY holds any i64 or f64");
    let length = SHORT_TEXT_CAPACITY - remaining.len();
    str::from_utf8(&buffer[..length]).expect("formatted text is UTF-8")
}

/// Returns the shortest decimal form that parses back to `value`.
fn format_scientific(value: impl Float, buffer: &mut [u8; SHORT_TEXT_CAPACITY]) -> &str {
    match value.into() {
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => format_short(format_args!("{value:e}"), buffer),
    }
}

fn write_float_text<F: Float>(value: F, out: &mut BytesMut) {
    let mut buffer = [0; SHORT_TEXT_CAPACITY];
    let text = format_scientific(value, &mut buffer);
    let parts = text.split_once('e');
    match parts.and_then(|(mantissa, exponent)| Some((mantissa, exponent.parse::<i32>().ok()?))) {
        None => out.put_slice(text.as_bytes()),
        Some((_, exponent)) if (-4..F::SCIENTIFIC_EXPONENT).contains(&exponent) => {
            write_formatted(out, value);
        }
        Some((mantissa, exponent)) => {
            write_formatted(out, format_args!("{mantissa}e{exponent:+03}"));
        }
    }
}
