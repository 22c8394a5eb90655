//! Encodes one Rust value as an SQL type.

use bytes::BytesMut;
use postgres::types::{Format, IsNull, ToSql, Type, WrongType};

use super::convert::{
    self, BYTEA, CHAR, Candidate, Category, ConvertError, FLOAT4, FLOAT8, INT2, INT4, INT8,
    NUMERIC, OID, TEXT, array_literal,
};
use super::type_name::{format_sql_type, strip_module_paths};
use crate::error::{BoxError, Error, ErrorKind, Result};

/// The format of the bytes that were appended, or `None` for NULL, which appends nothing.
pub(super) type Encoding = Option<Format>;

/// Appends `value` as `sql_type` with no conversion. Appends nothing if it fails.
#[inline]
pub(super) fn write_exact(
    value: &dyn ToSql,
    sql_type: &Type,
    out: &mut BytesMut,
) -> Result<Encoding, BoxError> {
    let start = out.len();
    let result = value.to_sql_checked(sql_type, out);
    if let Ok(IsNull::No) = result {
        return Ok(Some(value.encode_format(sql_type)));
    }
    out.truncate(start);
    result.map(|_| None)
}

/// Appends `value` as `target` by the conversion rules, after [`write_exact`] returned `cause`.
pub(super) fn write_converted(
    value: &dyn ToSql,
    target: &Type,
    cause: BoxError,
    out: &mut BytesMut,
) -> Result<Encoding> {
    let Some(mismatch) = cause.downcast_ref::<WrongType>() else {
        return Err(Error::caused_by(ErrorKind::Conversion, cause));
    };
    let start = out.len();
    let without_domains = convert::strip_domains(target);
    let is_array = convert::get_element_type(target).is_some();
    let candidates =
        list_candidates(target).iter().map(|candidate| candidate.select_type(is_array));
    // A string can also be the literal of a whole array.
    let whole_literal = is_array.then_some(&Type::TEXT);

    for source in without_domains.as_deref().into_iter().chain(candidates).chain(whole_literal) {
        let format = match write_exact(value, source, out) {
            Ok(Some(format)) => format,
            Ok(None) => return Ok(None),
            Err(error) if error.is::<WrongType>() => continue,
            Err(error) => return Err(Error::caused_by(ErrorKind::Conversion, error)),
        };
        let is_same_type = without_domains.as_deref() == Some(source);
        let result = match format {
            _ if is_same_type && source == convert::get_base_type(target) => Ok(format),
            _ if *source == Type::TEXT => Ok(Format::Text),
            Format::Text if is_same_type => Ok(Format::Text),
            Format::Text => {
                // The server would parse this text as `target` without the checks for exactness.
                out.truncate(start);
                continue;
            }
            Format::Binary => transcode_in_place(source, target, start, out),
        };
        return result.map(Some).map_err(|reason| build_lossy_error(mismatch, target, reason));
    }
    if is_none(value, &cause) {
        return Ok(None);
    }
    let hint = format!(
        "pass a value of type {} or its text form as a string, or cast the placeholder to the \
         value's SQL type",
        format_sql_type(target)
    );
    Err(Error::caused_by(ErrorKind::Conversion, cause).with_hint(hint))
}

/// Returns the types from which `target` can be converted, the most common first.
fn list_candidates(target: &Type) -> &'static [&'static Candidate] {
    static NUMBER: [&Candidate; 9] =
        [&INT4, &INT8, &TEXT, &FLOAT8, &INT2, &FLOAT4, &OID, &CHAR, &NUMERIC];
    static JSON: [&Candidate; 2] = [&TEXT, &BYTEA];
    static OTHER: [&Candidate; 1] = [&TEXT];
    match Category::of(target) {
        Category::Integer | Category::Fractional => &NUMBER,
        Category::Json => &JSON,
        Category::Other => &OTHER,
    }
}

/// Replaces `out[start..]`, a binary value of type `source`, with its encoding as `target`.
fn transcode_in_place(
    source: &Type,
    target: &Type,
    start: usize,
    out: &mut BytesMut,
) -> Result<Format, ConvertError> {
    let raw = take_suffix(start, out);
    if *source == Type::TEXT_ARRAY {
        let delimiter = array_literal::find_delimiter(target).unwrap_or(b',');
        array_literal::write_literal(&raw, delimiter, out).map(|()| Format::Text)
    } else {
        convert::transcode(source, target, &raw, out).map(|()| Format::Binary)
    }
}

/// Removes and returns `out[start..]`. Unlike `split_off`, this leaves `out` its capacity.
pub(super) fn take_suffix(start: usize, out: &mut BytesMut) -> Vec<u8> {
    let suffix = out[start..].to_vec();
    out.truncate(start);
    suffix
}

/// Returns the Rust type that `mismatch` names. `dyn ToSql` offers no other access to it.
fn extract_rust_type(mismatch: &WrongType) -> String {
    mismatch.to_string().split('`').nth(1).unwrap_or_default().to_owned()
}

/// Returns whether `value`, whose encoding failed with `cause`, is `Option::None`.
///
/// `Option<T>` rejects a type that `T` rejects before it checks for `None`, and `T` may accept only
/// a user-defined type, which cannot be probed. The `Debug` output alone would also match a user's
/// enum variant named `None`, so the type name is checked first.
pub(super) fn is_none(value: &dyn ToSql, cause: &BoxError) -> bool {
    let Some(mismatch) = cause.downcast_ref() else { return false };
    let rust_type = extract_rust_type(mismatch);
    let mut name = rust_type.as_str();
    while let Some(inner) = name.strip_prefix('&').or(name.strip_prefix("alloc::boxed::Box<")) {
        name = inner;
    }
    name.starts_with("core::option::Option<") && format!("{value:?}") == "None"
}

#[cold]
fn build_lossy_error(mismatch: &WrongType, target: &Type, reason: ConvertError) -> Error {
    let (rust_type, sql_type) =
        (strip_module_paths(&extract_rust_type(mismatch)), format_sql_type(target));
    let message = format!("cannot convert `{rust_type}` to {sql_type}: {reason}");
    Error::new(ErrorKind::Conversion, message).with_hint(match reason {
        ConvertError::OutOfRange => "use a wider SQL type, such as numeric",
        ConvertError::HasFraction => "round the value, or use the SQL type numeric or float8",
        ConvertError::Inexact => "pass a float, or use the SQL type numeric",
        ConvertError::Malformed | ConvertError::UnsupportedText => {
            "check the type's ToSql implementation"
        }
    })
}
