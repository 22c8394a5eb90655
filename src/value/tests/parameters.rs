//! Parameters other than numbers, parameter lists, and error messages.

use std::time::SystemTime;

use bytes::{BufMut, BytesMut};
use postgres::types::{Format, IsNull, ToSql, Type, accepts, to_sql_checked};
use proptest::prelude::*;

use super::fixture::{
    Fixture, RawValue, UUID, assert_conversion_error, check_property, encode_parameters,
};
use crate::error::{BoxError, ErrorKind, Result};
use crate::value::{ParamList, write_parameters};

/// A type that accepts only a user-defined enum, and whose `Debug` output is that of `Option::None`.
#[derive(Debug)]
enum Mood {
    None,
}

impl ToSql for Mood {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        out.put_slice(b"ok");
        Ok(IsNull::No)
    }

    fn accepts(sql_type: &Type) -> bool {
        sql_type.name() == "mood"
    }

    to_sql_checked!();
}

/// A binary array of any shape, which accepts only the array type whose OID is `OID`.
#[derive(Debug)]
struct RawArray<const OID: u32>(RawValue);

impl<const OID: u32> ToSql for RawArray<OID> {
    fn to_sql(&self, sql_type: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        self.0.to_sql(sql_type, out)
    }

    fn accepts(sql_type: &Type) -> bool {
        sql_type.oid() == OID
    }

    to_sql_checked!();
}

#[test]
fn string_is_parsed_by_the_server_as_any_type() {
    let fixture = Fixture::new();
    for (text, target) in [
        (UUID, "uuid"),
        ("very happy", "mood"),
        ("{\"b\": 1,  \"a\": 2}", "jsonb"),
        ("2024-02-29 10:00", "timestamptz"),
        ("1 day", "interval"),
        ("12345678901234567890.000000000000000000010", "numeric"),
        ("42", "quantity"),
        ("a@example.org", "email"),
        ("[1,5)", "int4range"),
        ("{1, 2}", "int8[]"),
    ] {
        let expected = fixture.evaluate(&format!("'{text}'::{target}::text"));
        assert_eq!(fixture.bind(&text, target).unwrap(), expected);
        assert_eq!(fixture.bind(&Some(text.to_owned()), target).unwrap(), expected);
    }
    assert_eq!(fixture.bind(&"1.5", "int4").unwrap_err().kind(), ErrorKind::Database);
}

#[test]
fn none_of_any_type_is_null() {
    let fixture = Fixture::new();
    let values: [&dyn ToSql; 5] =
        [&None::<i32>, &None::<&str>, &&None::<SystemTime>, &None::<Mood>, &Box::new(None::<bool>)];
    for target in ["int8", "uuid", "text", "mood", "quantity", "numeric[]"] {
        for value in values {
            assert_eq!(fixture.bind(value, target).unwrap(), None, "{target}");
            assert_eq!(fixture.bind(&ParamList(&[value]), target).unwrap(), None, "{target}");
        }
    }
}

#[test]
fn enum_variant_named_none_is_not_null() {
    for value in [&Mood::None as &dyn ToSql, &Some(Mood::None), &ParamList(&[Mood::None])] {
        assert_conversion_error(encode_parameters(&[value], &[Type::INT4]), &["Mood", "int4"]);
    }
}

#[test]
fn bytes_bind_as_json_unchanged() {
    let fixture = Fixture::new();
    let json = &b"{\"a\":  1}"[..];
    assert_eq!(fixture.bind(&json, "json").unwrap().unwrap(), "{\"a\":  1}");
    assert_eq!(fixture.bind(&json, "jsonb").unwrap().unwrap(), "{\"a\": 1}");
    assert_eq!(fixture.bind(&vec![&b"1"[..], b"[]"], "jsonb[]").unwrap().unwrap(), "{1,[]}");
}

#[test]
fn domain_binds_as_its_base_type_and_keeps_its_constraint() {
    let fixture = Fixture::new();
    fixture.client().batch_execute("CREATE DOMAIN feeling AS mood").unwrap();
    for (value, target, expected) in [
        (&5_i64 as &dyn ToSql, "quantity", "5"),
        (&5_i16, "quantity", "5"),
        (&Mood::None, "feeling", "ok"),
        (&vec![Mood::None], "feeling[]", "{ok}"),
        (&vec![Some(1_i64), None], "quantity[]", "{1,NULL}"),
        (&vec![1_i32], "quantities", "{1}"),
        (&vec![vec![1_i64, 2]], "quantities[]", "{\"{1,2}\"}"),
        (&vec!["a b"], "email[]", "{\"a b\"}"),
    ] {
        assert_eq!(fixture.bind(value, target).unwrap().unwrap(), expected);
    }
    assert_eq!(fixture.bind(&-1, "quantity").unwrap_err().kind(), ErrorKind::Database);
}

#[test]
fn string_array_is_parsed_element_by_element() {
    let fixture = Fixture::new();
    let element = prop::option::of("[\"\\\\{},; a\u{e9}\n]{0,5}|NULL");
    check_property(100, prop::collection::vec(element, 0..4), |texts| {
        let to_json =
            |text: &Option<String>| text.as_ref().map(|t| serde_json::json!(t).to_string());
        let documents: Vec<Option<String>> = texts.iter().map(to_json).collect();
        let expected = fixture.bind(&documents, "text[]").unwrap();
        assert_eq!(fixture.bind(&documents, "json[]").unwrap(), expected);
    });
    let boxes = fixture.bind(&vec!["(1,1),(0,0)", "(2,2),(0,0)"], "box[]");
    assert_eq!(boxes.unwrap().unwrap(), "{(1,1),(0,0);(2,2),(0,0)}");
}

#[test]
fn multidimensional_array_keeps_its_shape_and_bounds() {
    let fixture = Fixture::new();
    for literal in ["{{1,2,3},{4,NULL,6}}", "[0:1][-1:-1]={{1},{2}}", "{}"] {
        let fetch =
            |source| fixture.get(&format!("'{literal}'::{source}"), Format::Binary).unwrap();
        let integers = RawArray::<1007>(fetch("int4[]"));
        let strings = RawArray::<1009>(fetch("text[]"));
        assert_eq!(fixture.bind(&integers, "numeric[]").unwrap().unwrap(), literal);
        assert_eq!(fixture.bind(&strings, "int8[]").unwrap().unwrap(), literal);
    }
}

#[test]
fn conversion_error_names_parameter_types_and_fix_but_not_value() {
    for (value, target, parts) in [
        (&77_777 as &dyn ToSql, Type::INT2, ["`i32` to int2", "out of range", "wider SQL type"]),
        (&Some(777.5), Type::INT8, ["`Option<f64>` to int8", "fractional part", "round"]),
        (&77_777_777, Type::FLOAT4, ["`i32` to float4", "no exact", "numeric"]),
        (&vec![77_777], Type::INT2_ARRAY, ["`Vec<i32>` to int2[]", "out of range", "wider"]),
        (&777, Type::TEXT, ["`i32`", "`text`", "cast the placeholder"]),
    ] {
        let result = encode_parameters(&[&true, value], &[Type::BOOL, target]);
        let message = assert_conversion_error(result, &parts);
        assert!(message.starts_with("parameter $2: ") && !message.contains("777"), "{message}");
    }
}

#[test]
fn wrong_parameter_count_is_an_error_that_appends_nothing() {
    let mut out = BytesMut::from("prefix");
    let result = write_parameters(&(1, "a", 3), &[Type::INT4], &mut out);
    assert_conversion_error(result, &["expected 1 parameters but got 3"]);
    assert_eq!(out, "prefix");
}

#[test]
fn exact_type_takes_precedence_over_conversion() {
    /// Writes the OID of the type that it is given.
    #[derive(Debug)]
    struct TypeRecorder;

    impl ToSql for TypeRecorder {
        fn to_sql(&self, sql_type: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
            sql_type.oid().to_sql(sql_type, out)
        }

        accepts!(INT4, INT8, TEXT);
        to_sql_checked!();
    }

    let values = encode_parameters(&(TypeRecorder,), &[Type::INT8]).unwrap();
    assert_eq!(values[0].1.as_deref().unwrap(), Type::INT8.oid().to_be_bytes());
}

/// Has the shape of the query methods: one explicit type argument, and a slice of trait objects.
fn encode_as_query<T: From<String>>(types: &[Type], params: &[&(dyn ToSql + Sync)]) -> Result<T> {
    Ok(format!("{:?}", encode_parameters(params, types)?).into())
}

#[test]
fn param_list_encodes_as_its_elements_do() -> Result<()> {
    let types = [Type::INT8, Type::UUID, Type::BOOL];
    let expected = encode_as_query::<String>(&types, &[&1, &UUID, &true as &(dyn ToSql + Sync)])?;
    let boxes: Vec<Box<dyn ToSql + Sync>> = vec![Box::new(1), Box::new(UUID), Box::new(true)];
    let send_boxes: Vec<Box<dyn ToSql + Sync + Send>> = vec![Box::new(UUID)];
    let empty = ParamList(&boxes[..0]);
    assert_eq!(encode_as_query::<String>(&types, &[&ParamList(&boxes)])?, expected);
    assert_eq!(
        encode_as_query::<String>(&types, &[&1, &ParamList(&send_boxes), &true, &empty])?,
        expected
    );
    assert_eq!(encode_as_query::<String>(&types, &[&ParamList(&[ParamList(&boxes)])])?, expected);
    assert_eq!(encode_as_query::<String>(&[], &[&empty])?, encode_as_query::<String>(&[], &[])?);
    Ok(())
}

#[test]
fn param_list_error_counts_and_numbers_its_elements() {
    let list = ParamList(&[1, 70_000]);
    assert_conversion_error(encode_parameters(&(&list,), &[Type::INT4]), &["but got 2"]);
    assert_conversion_error(
        encode_parameters(&(true, &list), &[Type::BOOL, Type::INT2, Type::INT2]),
        &["parameter $3", "`i32` to int2"],
    );
}
