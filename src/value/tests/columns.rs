//! Columns other than numbers, and error messages.

use std::time::SystemTime;

use postgres::types::Format;
use proptest::prelude::*;

use super::fixture::{Fixture, UUID, assert_conversion_error, check_property};

#[test]
fn scalar_reads_any_column_as_the_server_text_form() {
    let fixture = Fixture::new();
    for expression in [
        "'2024-02-29 10:00Z'::timestamptz",
        "'1 day'::interval",
        "'\\x00ff'::bytea",
        "ROW(1, 'a b')",
        "'{{1,2},{3,4}}'::int[]",
        "makeaclitem(0, 10, 'SELECT', false)",
        "'pg_class'::regclass",
        "1e23::float8",
    ] {
        let expected = fixture.evaluate(expression).unwrap();
        assert_eq!(fixture.query_scalar::<String>(expression).unwrap(), expected);
        assert_eq!(fixture.query_scalar::<Option<String>>(expression).unwrap(), Some(expected));
    }
    assert_eq!(fixture.query_scalar::<Option<String>>("NULL::point").unwrap(), None);
}

#[test]
fn binary_column_of_a_common_type_reads_as_the_server_text_form() {
    let fixture = Fixture::new();
    let uuid = format!("'{UUID}'::uuid");
    for expression in [
        "true",
        "false",
        "-7::int2",
        "5::quantity",
        "'ok'::mood",
        "'{\"a\":  1}'::json",
        "'{\"a\":  1}'::jsonb",
        &uuid,
    ] {
        fixture.with_row(&format!("SELECT {expression}"), Format::Binary, |row| {
            assert_eq!(row.get::<&str>(0).unwrap(), fixture.evaluate(expression).unwrap());
        });
    }
    let result = fixture.get::<String>("now()", Format::Binary);
    assert_conversion_error(
        result,
        &["column \"value\"", "timestamptz", "cast the column to text"],
    );
}

#[test]
fn json_reads_as_bytes() {
    let fixture = Fixture::new();
    for format in [Format::Binary, Format::Text] {
        assert_eq!(fixture.get::<Vec<u8>>("'[1,2]'::json", format).unwrap(), b"[1,2]");
        assert_eq!(fixture.get::<Vec<u8>>("'[1,2]'::jsonb", format).unwrap(), b"[1, 2]");
        assert_eq!(fixture.get::<Vec<Vec<u8>>>("'{1}'::jsonb[]", format).unwrap(), [b"1"]);
    }
}

#[test]
fn array_of_domain_reads_as_its_base_type() {
    let fixture = Fixture::new();
    assert_eq!(fixture.query_scalar::<Vec<i64>>("'{1,2}'::quantity[]").unwrap(), [1, 2]);
    assert_eq!(fixture.query_scalar::<Vec<i16>>("'{1,2}'::quantities").unwrap(), [1, 2]);
    assert_eq!(fixture.get::<Vec<String>>("'{a}'::email[]", Format::Binary).unwrap(), ["a"]);
}

#[test]
fn array_of_any_type_reads_as_strings() {
    let fixture = Fixture::new();
    for (expression, expected) in [
        ("'{ok,very happy}'::mood[]", &["ok", "very happy"][..]),
        ("'[0:1]={1 day,02:00}'::interval[]", &["1 day", "02:00:00"]),
        ("'{(1,1),(0,0);(2,2),(0,0)}'::box[]", &["(1,1),(0,0)", "(2,2),(0,0)"]),
        ("'1 2'::int2vector", &["1", "2"]),
        ("'{}'::uuid[]", &[]),
    ] {
        assert_eq!(fixture.query_scalar::<Vec<String>>(expression).unwrap(), expected);
    }
    let result = fixture.query_scalar::<Vec<String>>("'{{1},{2}}'::int[]");
    assert_conversion_error(result, &["int4[]", "too many dimensions"]);
}

#[test]
fn array_literal_elements_are_unescaped() {
    let fixture = Fixture::new();
    let element = prop::option::of("[\"\\\\{},; a\u{e9}\u{a0}\n\x0B]{0,5}|NULL|null");
    check_property(150, prop::collection::vec(element, 0..4), |expected| {
        let literal = fixture.bind(&expected, "text[]").unwrap().unwrap();
        let actual =
            fixture.get::<Vec<Option<String>>>(&format!("'{literal}'::text[]"), Format::Text);
        assert_eq!(actual.unwrap(), expected);
    });
}

#[test]
fn text_format_column_reads_as_its_own_type() {
    let fixture = Fixture::new();
    let timestamp = "'2024-02-29 10:00:00.25Z'::timestamptz";
    assert_eq!(
        fixture.get::<SystemTime>(timestamp, Format::Text).unwrap(),
        fixture.get::<SystemTime>(timestamp, Format::Binary).unwrap()
    );
    assert!(fixture.get::<bool>("true", Format::Text).unwrap());
    assert_eq!(fixture.get::<Vec<u8>>("'\\x00ff'::bytea", Format::Text).unwrap(), [0, 255]);
    let result = fixture.get::<std::net::IpAddr>("'::1'::inet", Format::Text);
    assert_conversion_error(result, &["inet", "text format", "`&str`"]);
}

#[test]
fn conversion_error_names_column_types_and_fix() {
    let fixture = Fixture::new();
    for format in [Format::Binary, Format::Text] {
        for (expression, parts) in [
            ("5000000000", ["int8 to `i32`", "out of range", "wider type"]),
            ("1.5", ["numeric to `i32`", "fractional part", "round"]),
            ("NULL::int8", ["int8 to `i32`", "NULL", "`Option`"]),
            ("'42'::text", ["`i32`", "`text`", "cast the column"]),
        ] {
            let message = assert_conversion_error(fixture.get::<i32>(expression, format), &parts);
            assert!(message.starts_with("column \"value\": "), "{message}");
        }
        assert_eq!(fixture.get::<Option<i32>>("NULL::numeric", format).unwrap(), None);
    }
}
