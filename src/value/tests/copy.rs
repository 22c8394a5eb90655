//! Rows of a binary COPY, and the client-side parsers that they use.

use std::cell::Cell;
use std::io::Write;
use std::time::UNIX_EPOCH;

use bytes::{BufMut, BytesMut};
use postgres::types::{Format, Type};
use proptest::prelude::*;
use proptest::string::string_regex;

use super::fixture::{Fixture, RawValue, UUID, assert_conversion_error, check_property};
use super::numbers::generate_numerics;
use crate::value::{CopyRow, write_row};

const CASE_COUNT: u32 = 300;

/// Asserts that each string that `write_row` accepts as `type_name` means what it means to the server.
fn assert_parser_matches_server(
    fixture: &Fixture,
    type_name: &str,
    strings: impl Strategy<Value = String>,
) {
    let statement = fixture.prepare(&format!("SELECT $1::{type_name}::text"));
    let send = |format, bytes: &[u8]| {
        let row = fixture.client().query_one(&statement, &[&RawValue(format, Some(bytes.into()))]);
        row.ok().map(|row| row.get::<_, String>(0))
    };
    let written_count = Cell::new(0);
    check_property(CASE_COUNT, strings, |text| {
        let mut out = BytesMut::new();
        if write_row(&(&text,), statement.params(), &["c"], &mut out).unwrap() == CopyRow::Written {
            let value = &out[size_of::<i16>() + size_of::<i32>()..];
            assert_eq!(send(Format::Binary, value), send(Format::Text, text.as_bytes()), "{text}");
            written_count.update(|count| count + 1);
        }
    });
    assert!(written_count.get() >= CASE_COUNT / 10, "{type_name}: {written_count:?}");
}

#[test]
fn client_side_parsers_agree_with_the_server() {
    const DATE: &str =
        "(000[01]|1900|2000|2024|[0-9]{4})-(0[0-9]|02|1[0-3])-([0-2][0-9]|29|3[0-2])";
    const TIME: &str = "[ T][0-2][0-9]:[0-6][0-9]:[0-6][0-9](\\.[0-9]{0,7})?";
    let fixture = Fixture::new();
    fixture.client().batch_execute("SET DateStyle = 'ISO, DMY'").unwrap();
    assert_parser_matches_server(&fixture, "numeric", generate_numerics());
    for (type_name, pattern) in [
        ("numeric", "[-+]?[0-9_]{0,3}\\.?[0-9]{0,3}([eE][-+]?[0-9]{0,4})?"),
        ("int2", "[-+ ]?[0-9]{0,6}"),
        ("quantity", "[-+]?[0-9]{0,20}"),
        ("oid", "[-+]?[0-9]{0,11}"),
        ("float4", "[-+]?[0-9]{0,9}\\.?[0-9]{0,9}([eE]-?[0-9]{1,2})?|NaN|-?Infinity|inf"),
        ("float8", "[-+]?[0-9]{0,19}\\.?[0-9]{0,9}([eE]-?[0-3]?[0-9]{2})?|NaN|-?Infinity"),
        ("bool", "[tfTF01y]|(?i-u:true|false)"),
        ("uuid", "(urn:uuid:)?[0-9a-fA-F]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{11,12}"),
        ("bytea", "(\\\\x)?[0-9a-gA-F]{0,6}"),
        ("mood", "sad|ok|very happy|OK"),
        ("jsonb", "\\{\"a\": ?[0-9]?\\}"),
        ("date", DATE),
        ("timestamp", &format!("{DATE}{TIME}Z?")),
        ("timestamptz", &format!("{DATE}{TIME}(Z|[-+][01][0-9](:[0-6][0-9])?|)")),
        ("int4[]", "(\\[0:1\\]=)?\\{(1|NULL|\"2\"| 3|)(,(4|null|\"NULL\")){0,2}\\}"),
        ("int4[]", "\\{\\{1(,2)?\\}(,\\{3(,NULL)?\\}|,4)?\\}"),
        ("varchar[]", "\\{([ab\\\\ ]{0,2}|\"[a,\\\\\"}]{0,3}\")(,b)?\\}"),
    ] {
        assert_parser_matches_server(&fixture, type_name, string_regex(pattern).unwrap());
    }
}

#[test]
fn row_of_converted_and_binary_values_is_accepted_by_copy() {
    let fixture = Fixture::new();
    let sql = "CREATE TABLE t (a int8, b uuid, c mood[], d numeric, e timestamp, f point)";
    fixture.client().batch_execute(sql).unwrap();
    let statement = fixture.prepare("TABLE t");
    let types: Vec<Type> =
        statement.columns().iter().map(|column| column.type_().clone()).collect();
    let row = (1, UUID, vec!["ok", "very happy"], 0.1, UNIX_EPOCH, None::<&str>);
    let mut out = BytesMut::from(&b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0"[..]);
    let result = write_row(&row, &types, &["a", "b", "c", "d", "e", "f"], &mut out);
    assert_eq!(result.unwrap(), CopyRow::Written);
    out.put_i16(-1);
    {
        let mut client = fixture.client();
        let mut writer = client.copy_in("COPY t FROM STDIN (FORMAT binary)").unwrap();
        writer.write_all(&out).unwrap();
        writer.finish().unwrap();
    }
    assert_eq!(
        fixture.evaluate("concat_ws('|', a, b, c, d, e, f) FROM t").unwrap(),
        format!("1|{UUID}|{{ok,\"very happy\"}}|0.1|1970-01-01 00:00:00")
    );
}

#[test]
fn string_that_needs_the_server_appends_nothing() {
    let fixture = Fixture::new();
    for (text, type_name) in
        [("1 day", "interval"), ("2024-01-01 00:00:00", "timestamptz"), ("{1, 2}", "int4[]")]
    {
        let mut out = BytesMut::from("prefix");
        let types = [Type::INT4, fixture.resolve_type(type_name)];
        let result = write_row(&(1, text), &types, &["a", "b"], &mut out);
        assert_eq!((result.unwrap(), &out[..]), (CopyRow::NeedsTextFormat, &b"prefix"[..]));
    }
}

#[test]
fn copy_error_names_the_column() {
    let types = [Type::INTERVAL, Type::INT2];
    let result = write_row(&("1 day", 70_000), &types, &["age", "id"], &mut BytesMut::new());
    assert_conversion_error(result, &["column \"id\"", "`i32` to int2"]);
}
