//! Compares each number conversion with the server's casts, in both directions.

use std::fmt::Debug;
use std::str::FromStr;

use postgres::types::{Format, FromSqlOwned, ToSql};
use proptest::prelude::*;
use proptest::sample::select;

use super::fixture::{Fixture, check_property};
use crate::error::{ErrorKind, Result};

const CASE_COUNT: u32 = 120;

/// Returns `None` for a conversion error, and panics on an error from the server.
fn accept_conversion_error<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Conversion, "{error}")).ok()
}

/// Integers at the limits of each type and of each float's precision, and of every magnitude.
fn generate_integers() -> impl Strategy<Value = i64> {
    let limits = (select(&[0, 7, 15, 24, 31, 32, 53, 63]), any::<bool>(), -1..=1_i128);
    prop_oneof![
        limits.prop_map(|(bits, is_negative, offset)| {
            let value = (if is_negative { -1_i128 } else { 1 } << bits) + offset;
            value.clamp(i64::MIN.into(), i64::MAX.into()) as i64
        }),
        (any::<i64>(), 0..64).prop_map(|(value, shift)| value >> shift),
    ]
}

fn generate_floats() -> impl Strategy<Value = f64> {
    const LIMITS: [f64; 14] = [
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::MAX,
        f64::MIN_POSITIVE,
        5e-324,
        -0.0,
        f32::MAX as f64,
        3.5e38,
        1e-45,
        1e-46,
        1e15,
        1e-5,
        1e-4,
    ];
    prop_oneof![
        select(&LIMITS),
        any::<u64>().prop_map(f64::from_bits),
        generate_integers().prop_map(|value| value as f64),
        (any::<i32>(), 0..12).prop_map(|(value, scale)| f64::from(value) / 10_f64.powi(scale)),
    ]
}

pub(super) fn generate_numerics() -> impl Strategy<Value = String> {
    const LIMITS: [&str; 10] = [
        "NaN",
        "Infinity",
        "-Infinity",
        "0",
        "0.000",
        "1e131071",
        "1e-16383",
        "1e309",
        "1e-325",
        "9223372036854775808",
    ];
    prop_oneof![
        select(&LIMITS).prop_map(String::from),
        "-?[0-9]{1,25}(\\.[0-9]{0,25})?",
        "-?[0-9]{1,5}\\.[01]{0,9}e-?[0-9]{1,3}",
        (generate_integers(), "(\\.0{1,9}1?)?")
            .prop_map(|(value, suffix)| format!("{value}{suffix}")),
    ]
}

impl Fixture {
    /// Returns the server's cast of `exact`, a `numeric` expression, if it changes no digit.
    fn cast_exactly(&self, exact: &str, target: &str) -> Option<String> {
        self.evaluate(&format!(
            "CASE WHEN {exact}::{target}::numeric = {exact} THEN {exact}::{target} END"
        ))
    }

    /// Asserts that `expression` reads as `expected`, or fails if that is `None`, in both formats.
    #[track_caller]
    fn assert_reads<T: FromSqlOwned + FromStr<Err: Debug> + Debug>(
        &self,
        expression: &str,
        expected: Option<String>,
    ) {
        // Debug output distinguishes the zeros, and makes NaN equal to itself.
        let expected = format!("{:?}", expected.map(|text| text.parse::<T>().unwrap()));
        for format in [Format::Binary, Format::Text] {
            let actual = accept_conversion_error(self.get::<T>(expression, format));
            assert_eq!(format!("{actual:?}"), expected, "{expression} in {format:?}");
        }
    }

    #[track_caller]
    fn assert_binds(&self, value: &dyn ToSql, target: &str, expected: Option<String>) {
        let actual = accept_conversion_error(self.bind(value, target)).flatten();
        assert_eq!(actual, expected, "{value:?} as {target}");
    }

    /// Asserts that `expression`, whose exact value is `exact`, reads as each signed integer type.
    fn assert_reads_as_integers(&self, expression: &str, exact: &str) {
        self.assert_reads::<i16>(expression, self.cast_exactly(exact, "int2"));
        self.assert_reads::<i32>(expression, self.cast_exactly(exact, "int4"));
        self.assert_reads::<i64>(expression, self.cast_exactly(exact, "int8"));
    }
}

#[test]
fn integer_converts_only_if_exact_and_in_range() {
    let fixture = Fixture::new();
    check_property(CASE_COUNT, generate_integers(), |value| {
        let (column, exact) = (format!("'{value}'::int8"), format!("'{value}'::numeric"));
        fixture.assert_reads_as_integers(&column, &exact);
        fixture.assert_reads::<u32>(&column, u32::try_from(value).ok().map(|v| v.to_string()));
        fixture.assert_reads::<i8>(&column, i8::try_from(value).ok().map(|v| v.to_string()));
        for target in ["int2", "int4", "numeric"] {
            fixture.assert_binds(&value, target, fixture.cast_exactly(&exact, target));
        }
        let cast_to_float = |target| {
            let cast = format!("{column}::{target}");
            fixture.evaluate(&format!("CASE WHEN {cast}::int8 = {column} THEN {cast} END"))
        };
        fixture.assert_binds(&value, "float4", cast_to_float("float4"));
        fixture.assert_binds(&value, "float8", cast_to_float("float8"));
        fixture.assert_reads::<f32>(&column, cast_to_float("float4"));
        fixture.assert_reads::<f64>(&column, cast_to_float("float8"));
    });
}

#[test]
fn narrow_integers_widen_in_both_directions() {
    let fixture = Fixture::new();
    check_property(30, any::<(i8, i16, i32, u32)>(), |(char, int2, int4, oid)| {
        for value in [&char as &dyn ToSql, &int2, &int4, &oid] {
            for target in ["int8", "numeric", "float8"] {
                fixture.assert_binds(value, target, Some(format!("{value:?}")));
            }
        }
        for (text, source) in
            [(int2.to_string(), "int2"), (int4.to_string(), "int4"), (oid.to_string(), "oid")]
        {
            fixture.assert_reads::<i64>(&format!("'{text}'::{source}"), Some(text));
        }
    });
}

#[test]
fn float8_converts_by_its_shortest_decimal_form() {
    let fixture = Fixture::new();
    check_property(CASE_COUNT, generate_floats(), |value| {
        let (column, exact) = (format!("'{value:e}'::float8"), format!("'{value:.1074}'::numeric"));
        fixture.assert_reads_as_integers(&column, &exact);
        fixture.assert_binds(&value, "int8", fixture.cast_exactly(&exact, "int8"));
        fixture.assert_binds(&value, "numeric", fixture.evaluate(&format!("'{value}'::numeric")));
        let narrowed = fixture.evaluate(&format!("'{value:e}'::float4"));
        fixture.assert_binds(&value, "float4", narrowed.clone());
        fixture.assert_reads::<f32>(&column, narrowed);
    });
}

#[test]
fn float4_converts_by_its_shortest_decimal_form() {
    let fixture = Fixture::new();
    check_property(CASE_COUNT, generate_floats().prop_map(|value| value as f32), |value| {
        let (column, exact) = (format!("'{value:e}'::float4"), format!("'{value:.149}'::numeric"));
        fixture.assert_reads::<i64>(&column, fixture.cast_exactly(&exact, "int8"));
        fixture.assert_binds(&value, "numeric", fixture.evaluate(&format!("'{value}'::numeric")));
        let widened = fixture.evaluate(&format!("'{value:e}'::float8"));
        fixture.assert_binds(&value, "float8", widened.clone());
        fixture.assert_reads::<f64>(&column, widened);
    });
}

#[test]
fn numeric_reads_as_the_server_casts_it() {
    let fixture = Fixture::new();
    check_property(2 * CASE_COUNT, generate_numerics(), |text| {
        let column = format!("'{text}'::numeric");
        fixture.assert_reads_as_integers(&column, &column);
        fixture.assert_reads::<f32>(&column, fixture.evaluate(&format!("{column}::float4")));
        fixture.assert_reads::<f64>(&column, fixture.evaluate(&format!("{column}::float8")));
        fixture.assert_reads::<String>(&column, fixture.evaluate(&column));
    });
}

#[test]
fn binary_float_reads_as_text_in_the_server_notation() {
    let fixture = Fixture::new();
    check_property(2 * CASE_COUNT, generate_floats(), |value| {
        for (column, precision) in [
            (format!("'{value:e}'::float8"), f64::DIGITS),
            (format!("'{:e}'::float4", value as f32), f32::DIGITS),
        ] {
            let expected = fixture.evaluate(&column).unwrap();
            let actual: String = fixture.get(&column, Format::Binary).unwrap();
            // Beyond the guaranteed precision, several digit strings can identify the same float.
            let mantissa = expected.split('e').next().unwrap();
            if mantissa.bytes().filter(u8::is_ascii_digit).count() <= precision as usize {
                assert_eq!(actual, expected);
            }
            assert_eq!(actual.contains('e'), expected.contains('e'), "{actual} {expected}");
            assert_eq!(fixture.evaluate(&format!("'{actual}' = {column}")).unwrap(), "t");
        }
    });
}

#[test]
fn integer_array_converts_each_element() {
    let fixture = Fixture::new();
    let arrays = prop::collection::vec(prop::option::of(generate_integers()), 0..4);
    check_property(CASE_COUNT, arrays, |values| {
        let format_element = |value: &Option<i64>| value.map_or("NULL".into(), |v| v.to_string());
        let elements: Vec<String> = values.iter().map(format_element).collect();
        let literal = format!("'{{{}}}'", elements.join(","));
        for target in ["int4[]", "numeric[]"] {
            let expected = fixture.evaluate(&format!("{literal}::int8[]::{target}"));
            fixture.assert_binds(&values, target, expected);
        }
        for format in [Format::Binary, Format::Text] {
            let column = format!("{literal}::numeric[]");
            assert_eq!(fixture.get::<Vec<Option<i64>>>(&column, format).unwrap(), values);
        }
    });
}
