//! The binary representation of arrays: the dimension count, a NULL flag, the element type's OID,
//! the length and lower bound of each dimension, then the length-prefixed elements.

use bytes::{BufMut, BytesMut};
use postgres::types::Oid;

use super::{ConvertError, ConvertResult, read_bytes, read_nullable};

/// The server's `MAXDIM`.
pub(super) const MAX_DIMENSIONS: usize = 6;

#[derive(Clone, Copy, Default)]
pub(super) struct Dimension {
    pub(super) length: i32,
    pub(super) lower_bound: i32,
}

/// An array whose header is valid, and whose element count is possible for its size.
pub(in crate::value) struct Array<'a> {
    dimensions: [Dimension; MAX_DIMENSIONS],
    dimension_count: usize,
    has_nulls: bool,
    pub(super) element_count: usize,
    pub(super) elements: &'a [u8],
}

impl<'a> Array<'a> {
    pub(in crate::value) fn parse(mut raw: &'a [u8]) -> ConvertResult<Array<'a>> {
        let mut read_i32 = || read_bytes(&mut raw).map(i32::from_be_bytes);
        let dimension_count = read_i32()?.cast_unsigned() as usize;
        let has_nulls = read_i32()? != 0;
        let _element_oid = read_i32()?;
        let mut dimensions = [Dimension::default(); MAX_DIMENSIONS];
        let mut element_count = usize::from(dimension_count > 0);
        for dimension in dimensions.get_mut(..dimension_count).ok_or(ConvertError::Malformed)? {
            *dimension = Dimension { length: read_i32()?, lower_bound: read_i32()? };
            let length = usize::try_from(dimension.length).map_err(|_| ConvertError::Malformed)?;
            element_count = element_count.saturating_mul(length);
        }
        if element_count > raw.len() / size_of::<i32>() {
            return Err(ConvertError::Malformed);
        }
        Ok(Array { dimensions, dimension_count, has_nulls, element_count, elements: raw })
    }

    pub(super) fn dimensions(&self) -> &[Dimension] {
        &self.dimensions[..self.dimension_count]
    }

    /// Appends an array of the same shape, in which `convert` has written each non-NULL element.
    pub(super) fn write_mapped(
        mut self,
        element_oid: Oid,
        out: &mut BytesMut,
        mut convert: impl FnMut(&[u8], &mut BytesMut) -> ConvertResult,
    ) -> ConvertResult {
        write_header(self.dimensions(), self.has_nulls, element_oid, out);
        for _ in 0..self.element_count {
            write_element(read_nullable(&mut self.elements)?, out, &mut convert)?;
        }
        if self.elements.is_empty() { Ok(()) } else { Err(ConvertError::Malformed) }
    }
}

pub(super) fn write_header(
    dimensions: &[Dimension],
    has_nulls: bool,
    element_oid: Oid,
    out: &mut impl BufMut,
) {
    out.put_i32(dimensions.len() as i32);
    out.put_i32(has_nulls.into());
    out.put_u32(element_oid);
    for dimension in dimensions {
        out.put_i32(dimension.length);
        out.put_i32(dimension.lower_bound);
    }
}

/// Appends NULL, or the length and the bytes that `convert` writes for `element`.
pub(super) fn write_element(
    element: Option<&[u8]>,
    out: &mut BytesMut,
    convert: impl FnOnce(&[u8], &mut BytesMut) -> ConvertResult,
) -> ConvertResult {
    out.put_i32(-1);
    let Some(element) = element else { return Ok(()) };
    let start = out.len();
    convert(element, out)?;
    patch_length(start, out)
}

/// Stores the length of `out[start..]` in the four bytes before `start`.
#[inline]
pub(in crate::value) fn patch_length(start: usize, out: &mut BytesMut) -> ConvertResult {
    let length = i32::try_from(out.len() - start).map_err(|_| ConvertError::OutOfRange)?;
    out[start - size_of::<i32>()..start].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
