//! Binary to text, for columns that arrived in binary format and are read as strings.

use bytes::{BufMut, BytesMut};
use postgres::types::{Kind, Type};
use uuid::Uuid;

use super::number::Number;
use super::{
    Category, ConvertError, ConvertResult, get_base_type, get_element_type, write_formatted,
};

/// Returns whether `transcode` converts `sql_type` to `text`, or to `text[]` if it is an array.
pub(in crate::value) fn is_supported(sql_type: &Type) -> bool {
    let scalar = get_base_type(get_element_type(sql_type).unwrap_or(sql_type));
    !matches!(Category::of(sql_type), Category::Other)
        || matches!(*scalar, Type::BOOL | Type::UUID)
        || matches!(scalar.kind(), Kind::Enum(_))
}

/// Appends the text form of a boolean, UUID or number.
pub(super) fn write_text(source: &Type, raw: &[u8], out: &mut BytesMut) -> ConvertResult {
    match (source, raw) {
        (&Type::BOOL, [0]) => out.put_u8(b'f'),
        (&Type::BOOL, [_]) => out.put_u8(b't'),
        (&Type::UUID, _) => {
            write_formatted(out, Uuid::from_slice(raw).map_err(|_| ConvertError::Malformed)?);
        }
        _ => Number::parse(source, raw)?.write_text(out),
    }
    Ok(())
}
