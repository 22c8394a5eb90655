//! Feeds corrupted and random input to every decoder.

use std::time::SystemTime;

use bytes::BytesMut;
use postgres::types::{Format, Type};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::fixture::{Fixture, assert_conversion_error, build_data_row, check_property};
use crate::error::{ErrorKind, Result};
use crate::value::convert::{ConvertError, array_literal, transcode};
use crate::value::{RowDecoder, RowRef};

const CASE_COUNT: u32 = 3000;

/// The length of the longest valid `numeric`: a sign, the digits and a point.
const MAX_NUMERIC_TEXT_LENGTH: usize = 1 + 131_072 + 1 + 16_383;

const EXPRESSIONS: [&str; 15] = [
    "-12345.678",
    "7::int2",
    "7::int8",
    "1.5::float4",
    "1e-300::float8",
    "true",
    "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid",
    "'[1]'::jsonb",
    "'ok'::mood",
    "'ab'::bytea",
    "'2024-02-29'::date",
    "'2024-02-29 10:00:00.5Z'::timestamptz",
    "'{1.5,NULL,2}'::numeric[]",
    "'[0:1][1:1]={{1},{2}}'::quantity[]",
    "ARRAY['a \"b', NULL]",
];

/// An edit of a byte string: the operation, the index and the new byte.
type Mutation = (u8, Index, u8);

fn generate_mutations() -> impl Strategy<Value = Vec<Mutation>> {
    let byte = prop_oneof![any::<u8>(), select(&b"\x00\x01\x7F\xFF{}[]\",\\:-.e9"[..])];
    prop::collection::vec((0..6_u8, any::<Index>(), byte), 1..4)
}

fn apply_mutations(original: &[u8], mutations: &[Mutation]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for &(operation, index, byte) in mutations {
        match operation {
            0 => bytes.insert(index.index(bytes.len() + 1), byte),
            _ if bytes.is_empty() => {}
            1 => bytes.truncate(index.index(bytes.len())),
            _ => *index.get_mut(&mut bytes) = byte,
        }
    }
    bytes
}

/// Reads each column as each kind of Rust type. The only permitted failure is a conversion error.
fn read_as_every_type(row: RowRef<'_>) {
    fn assert_no_other_error<T>(result: Result<T>) {
        assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Conversion));
    }
    macro_rules! read_as {
        ($($type:ty),*) => { $(assert_no_other_error(row.get::<$type>(0));)* };
    }
    read_as!(i16, i64, f32, f64, bool, &str, &[u8], SystemTime, super::fixture::RawValue);
    read_as!(Vec<Option<i32>>, Vec<Option<i64>>, Vec<Option<f64>>, Vec<Option<String>>);
}

#[test]
fn corrupted_value_or_message_never_panics() {
    let fixture = Fixture::new();
    let mut samples = Vec::new();
    for sql in EXPRESSIONS.map(|expression| format!("SELECT {expression}")) {
        for format in [Format::Binary, Format::Text] {
            samples.push((fixture.prepare(&sql), format, fixture.fetch_data_row(&sql, &[format])));
        }
    }
    check_property(3 * CASE_COUNT, (any::<Index>(), generate_mutations()), |(index, mutations)| {
        let (statement, format, body) = index.get(&samples);
        let mut decoder = RowDecoder::new(vec![*format]);
        let value = apply_mutations(&body[size_of::<i16>() + size_of::<i32>()..], &mutations);
        read_as_every_type(
            decoder.decode(statement.columns(), &build_data_row(&[Some(value)])).unwrap(),
        );
        if let Ok(row) = decoder.decode(statement.columns(), &apply_mutations(body, &mutations)) {
            read_as_every_type(row);
        }
    });
}

#[test]
fn corrupted_text_array_yields_a_literal_of_proportional_size() {
    let sql = "SELECT '[0:1][1:1]={{a},{NULL}}'::text[]";
    let body = Fixture::new().fetch_data_row(sql, &[Format::Binary]);
    check_property(CASE_COUNT, generate_mutations(), |mutations| {
        let raw = apply_mutations(&body[size_of::<i16>() + size_of::<i32>()..], &mutations);
        let mut out = BytesMut::new();
        _ = array_literal::write_literal(&raw, b',', &mut out);
        assert!(out.len() <= 4 * raw.len());
    });
}

#[test]
fn any_numeric_header_has_bounded_output() {
    let extremes =
        prop_oneof![any::<u16>(), select(&[0, 1, 0x3FFF, 0x4000, 0x7FFF, 0x8000, 0xFFFF])];
    let digits = prop::collection::vec(0..10_001_u16, 0..3);
    let values = (extremes.clone(), select(&[0, 0x4000, 0xC000, 1]), extremes, digits);
    check_property(CASE_COUNT / 5, values, |(weight, sign, scale, digits)| {
        let fields = [digits.len() as u16, weight, sign, scale].into_iter().chain(digits);
        let raw: Vec<u8> = fields.flat_map(u16::to_be_bytes).collect();
        for (target, limit) in
            [(Type::INT8, 64), (Type::FLOAT8, 64), (Type::TEXT, 2 * MAX_NUMERIC_TEXT_LENGTH)]
        {
            let mut out = BytesMut::new();
            _ = transcode(&Type::NUMERIC, &target, &raw, &mut out);
            assert!(out.capacity() <= limit, "{target}: {}", out.capacity());
        }
    });
}

#[test]
fn count_in_a_header_that_exceeds_the_data_is_rejected() {
    let numeric = [0xFF, 0xFF, 0, 0, 0, 0, 0, 0];
    let result = transcode(&Type::NUMERIC, &Type::TEXT, &numeric, &mut BytesMut::new());
    assert_eq!(result, Err(ConvertError::Malformed));

    let statement = Fixture::new().prepare("SELECT '{}'::text[]");
    let array = [1, 0, 25, i32::MAX, 1].into_iter().flat_map(i32::to_be_bytes).collect();
    let body = build_data_row(&[Some(array)]);
    let mut decoder = RowDecoder::new(vec![Format::Binary]);
    let row = decoder.decode(statement.columns(), &body).unwrap();
    assert_conversion_error(row.get::<Vec<String>>(0), &["binary representation is invalid"]);
}
