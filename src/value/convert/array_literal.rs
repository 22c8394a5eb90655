//! The text representation of arrays, such as `{a,"b c",NULL}` or `[0:1]={1,2}`.

use bytes::{BufMut, BytesMut};
use postgres::types::{Kind, Oid, Type};

use super::array::{self, Array, Dimension, MAX_DIMENSIONS};
use super::{
    ConvertError, ConvertResult, get_base_type, get_element_type, read_nullable, write_formatted,
};

/// Returns the element delimiter of the array type `sql_type`.
///
/// Returns `None` if the type has no array literal, or if its elements have an extension's base
/// type, which can declare any delimiter.
pub(in crate::value) fn find_delimiter(sql_type: &Type) -> Option<u8> {
    if matches!(*get_base_type(sql_type), Type::INT2_VECTOR | Type::OID_VECTOR) {
        return None;
    }
    let element = get_base_type(get_element_type(sql_type)?);
    match element.kind() {
        _ if *element == Type::BOX => Some(b';'),
        Kind::Array(_) => find_delimiter(element),
        Kind::Simple if Type::from_oid(element.oid()).is_none() => None,
        _ => Some(b','),
    }
}

/// Appends the literal for `raw`, a binary `text[]`. Every element is quoted, so the server rejects
/// a wrong `delimiter` instead of merging elements.
pub(in crate::value) fn write_literal(
    raw: &[u8],
    delimiter: u8,
    out: &mut BytesMut,
) -> ConvertResult {
    let array = Array::parse(raw)?;
    if array.element_count == 0 {
        out.put_slice(b"{}");
        return Ok(());
    }
    if array.dimensions().iter().any(|dimension| dimension.lower_bound != 1) {
        for &Dimension { length, lower_bound } in array.dimensions() {
            let upper_bound = i64::from(lower_bound) + i64::from(length) - 1;
            write_formatted(out, format_args!("[{lower_bound}:{upper_bound}]"));
        }
        out.put_u8(b'=');
    }
    write_level(array.dimensions(), &mut { array.elements }, delimiter, out)
}

fn write_level(
    dimensions: &[Dimension],
    elements: &mut &[u8],
    delimiter: u8,
    out: &mut BytesMut,
) -> ConvertResult {
    let Some((dimension, inner_dimensions)) = dimensions.split_first() else {
        match read_nullable(elements)? {
            Some(element) => write_quoted(element, out),
            None => out.put_slice(b"NULL"),
        }
        return Ok(());
    };
    for index in 0..dimension.length {
        out.put_u8(if index == 0 { b'{' } else { delimiter });
        write_level(inner_dimensions, elements, delimiter, out)?;
    }
    out.put_u8(b'}');
    Ok(())
}

fn write_quoted(element: &[u8], out: &mut BytesMut) {
    out.put_u8(b'"');
    for &byte in element {
        if matches!(byte, b'"' | b'\\') {
            out.put_u8(b'\\');
        }
        out.put_u8(byte);
    }
    out.put_u8(b'"');
}

/// Appends the binary array for `literal`, in which `convert` has written each non-NULL element.
///
/// Accepts the syntax that the server prints, which has no whitespace outside quotes.
pub(in crate::value) fn write_binary(
    literal: &[u8],
    delimiter: u8,
    element_oid: Oid,
    out: &mut BytesMut,
    convert: impl FnMut(&[u8], &mut BytesMut) -> ConvertResult,
) -> ConvertResult {
    if literal == b"{}" {
        array::write_header(&[], false, element_oid, out);
        return Ok(());
    }
    let mut parser =
        Parser { input: literal, delimiter, has_nulls: false, unescaped: Vec::new(), convert };
    let mut dimensions = parser.parse_dimensions().ok_or(ConvertError::UnsupportedText)?;
    let start = out.len();
    array::write_header(&dimensions, false, element_oid, out);
    parser.parse_level(&mut dimensions, out)?;
    if !parser.input.is_empty() {
        return Err(ConvertError::UnsupportedText);
    }
    array::write_header(&dimensions, parser.has_nulls, element_oid, &mut &mut out[start..]);
    Ok(())
}

struct Parser<'a, F> {
    input: &'a [u8],
    delimiter: u8,
    has_nulls: bool,
    unescaped: Vec<u8>,
    convert: F,
}

impl<F: FnMut(&[u8], &mut BytesMut) -> ConvertResult> Parser<'_, F> {
    /// Removes `byte` from the front of the input, and returns whether it was there.
    fn consume_byte(&mut self, byte: u8) -> bool {
        self.input.strip_prefix(&[byte]).map(|remaining| self.input = remaining).is_some()
    }

    fn expect_byte(&mut self, byte: u8) -> ConvertResult {
        self.consume_byte(byte).then_some(()).ok_or(ConvertError::UnsupportedText)
    }

    fn parse_bound(&mut self, terminator: u8) -> Option<i32> {
        let length = self.input.iter().position(|&byte| byte == terminator)?;
        let text = self.input.split_off(..=length)?;
        str::from_utf8(&text[..length]).ok()?.parse().ok()
    }

    /// Parses the optional bounds. Without them each length is zero, which means unknown.
    fn parse_dimensions(&mut self) -> Option<Vec<Dimension>> {
        let mut dimensions = Vec::new();
        while dimensions.len() < MAX_DIMENSIONS && self.consume_byte(b'[') {
            let (lower_bound, upper_bound) = (self.parse_bound(b':')?, self.parse_bound(b']')?);
            let length = upper_bound.checked_add(1)?.checked_sub(lower_bound)?;
            dimensions.push((length > 0).then_some(Dimension { length, lower_bound })?);
        }
        if !dimensions.is_empty() {
            return self.consume_byte(b'=').then_some(dimensions);
        }
        let depth = self.input.iter().take_while(|&&byte| byte == b'{').count();
        let unknown = Dimension { length: 0, lower_bound: 1 };
        (1..=MAX_DIMENSIONS).contains(&depth).then(|| vec![unknown; depth])
    }

    fn parse_level(&mut self, dimensions: &mut [Dimension], out: &mut BytesMut) -> ConvertResult {
        let Some((dimension, inner_dimensions)) = dimensions.split_first_mut() else {
            return self.parse_element(out);
        };
        self.expect_byte(b'{')?;
        let mut length = 0_i32;
        while length == 0 || self.consume_byte(self.delimiter) {
            self.parse_level(inner_dimensions, out)?;
            length = length.checked_add(1).ok_or(ConvertError::UnsupportedText)?;
        }
        if dimension.length != 0 && dimension.length != length {
            return Err(ConvertError::UnsupportedText);
        }
        dimension.length = length;
        self.expect_byte(b'}')
    }

    fn parse_element(&mut self, out: &mut BytesMut) -> ConvertResult {
        let element = if self.consume_byte(b'"') {
            self.unescaped.clear();
            while !self.consume_byte(b'"') {
                self.consume_byte(b'\\');
                let byte = self.input.split_off_first().ok_or(ConvertError::UnsupportedText)?;
                self.unescaped.push(*byte);
            }
            Some(&self.unescaped[..])
        } else {
            let is_plain =
                |byte: &&u8| **byte != self.delimiter && !b"{}\"\\ \t\n\r\x0B\x0C".contains(byte);
            let length = self.input.iter().take_while(is_plain).count();
            let text = self.input.split_off(..length).filter(|text| !text.is_empty());
            Some(text.ok_or(ConvertError::UnsupportedText)?)
                .filter(|text| !text.eq_ignore_ascii_case(b"NULL"))
        };
        self.has_nulls |= element.is_none();
        array::write_element(element, out, &mut self.convert)
    }
}
