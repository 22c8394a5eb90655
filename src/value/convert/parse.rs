//! Text to binary, for strings in a binary COPY and for typed reads of text-format columns.
//!
//! Each parser accepts a subset of the server's input syntax, whose meaning depends on no session
//! setting and no server version. Any other text is [`ConvertError::UnsupportedText`].

use bytes::{BufMut, BytesMut};
use postgres::types::{Kind, Type};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::number::parse_float;
use super::{
    ConvertError, ConvertResult, array_literal, datetime, get_base_type, get_element_type, numeric,
    write_jsonb,
};

/// Appends the binary representation as `target` of `text`.
pub(in crate::value) fn write_binary(
    target: &Type,
    text: &[u8],
    out: &mut BytesMut,
) -> ConvertResult {
    if let Some(element) = get_element_type(target) {
        let delimiter =
            array_literal::find_delimiter(target).ok_or(ConvertError::UnsupportedText)?;
        return array_literal::write_binary(text, delimiter, element.oid(), out, |text, out| {
            write_binary(element, text, out)
        });
    }
    let text = str::from_utf8(text).ok();
    text.and_then(|text| write_scalar(get_base_type(target), text, out))
        .ok_or(ConvertError::UnsupportedText)
}

fn write_scalar(target: &Type, text: &str, out: &mut BytesMut) -> Option<()> {
    match *target {
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::JSON => out.put_slice(text.as_bytes()),
        Type::JSONB => write_jsonb(text.as_bytes(), out),
        Type::BOOL => out.put_u8(parse_bool(text)?.into()),
        Type::INT2 => out.put_i16(text.parse().ok()?),
        Type::INT4 => out.put_i32(text.parse().ok()?),
        Type::INT8 => out.put_i64(text.parse().ok()?),
        // From PostgreSQL 16, a leading zero makes an OID octal.
        Type::OID if text == "0" || !text.starts_with(['0', '+']) => {
            out.put_u32(text.parse().ok()?);
        }
        Type::FLOAT4 => out.put_f32(parse_float(text)?),
        Type::FLOAT8 => out.put_f64(parse_float(text)?),
        Type::NUMERIC => numeric::write_binary(text, out)?,
        Type::UUID => {
            out.put_slice(Uuid::from(text.parse::<Hyphenated>().ok()?).as_bytes());
        }
        Type::BYTEA => write_hex(text.strip_prefix("\\x")?, out)?,
        Type::DATE => out.put_i32(datetime::parse_date(text)?),
        Type::TIMESTAMP => out.put_i64(datetime::parse_timestamp(text)?),
        Type::TIMESTAMPTZ => out.put_i64(datetime::parse_timestamptz(text)?),
        _ if matches!(target.kind(), Kind::Enum(_)) => out.put_slice(text.as_bytes()),
        _ => return None,
    }
    Some(())
}

fn parse_bool(text: &str) -> Option<bool> {
    let is_any = |spellings: [&str; 3]| spellings.iter().any(|s| s.eq_ignore_ascii_case(text));
    is_any(["t", "true", "1"]).then_some(true).or(is_any(["f", "false", "0"]).then_some(false))
}

fn write_hex(text: &str, out: &mut BytesMut) -> Option<()> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    for pair in pairs {
        let [high, low] = pair.map(|digit| char::from(digit).to_digit(16));
        out.put_u8((high? * 16 + low?) as u8);
    }
    Some(())
}
