//! `RowRef`, tuples, and manual implementations of `FromRow`.

use postgres::types::Format;

use super::fixture::{Fixture, assert_conversion_error, build_data_row};
use crate::error::Result;
use crate::value::{ColumnResolver, FromRow, RowDecoder, RowMapper, RowRef};

#[test]
fn get_finds_column_by_index_exact_name_or_other_case() {
    let sql = "SELECT 1 AS id, 2 AS \"ID\", 3 AS total, 4 AS twin, 5 AS twin";
    Fixture::new().with_row(sql, Format::Binary, |row| {
        let values = [row.get::<i32>("id"), row.get("ID"), row.get("Total".to_owned()), row.get(4)];
        assert_eq!(values.map(Result::unwrap), [1, 2, 3, 5]);
        assert_conversion_error(row.get::<i32>("twin"), &["\"twin\" is ambiguous", "3 and 4"]);
        assert_conversion_error(row.get::<i32>("Id"), &["\"Id\" is ambiguous"]);
        assert_conversion_error(row.get::<i32>("name"), &["\"name\" is not in", "\"total\""]);
        assert_conversion_error(row.get::<i32>(5), &["column 5 is not in"]);
    });
}

#[test]
fn get_borrows_strings_and_bytes_from_the_message() {
    let fixture = Fixture::new();
    let sql = "SELECT 'a'::text, 'b'::bytea, '1'::jsonb, 'ok'::mood";
    let statement = fixture.prepare(sql);
    let mut decoder = RowDecoder::new(vec![Format::Binary; 4]);
    let body = fixture.fetch_data_row(sql, decoder.formats());
    let row = decoder.decode(statement.columns(), &body).unwrap();
    let get_text = |index| row.get::<&str>(index).unwrap().as_bytes();
    for bytes in [get_text(0), row.get(1).unwrap(), row.get(2).unwrap(), get_text(3)] {
        assert!(body.as_ptr_range().contains(&bytes.as_ptr()));
    }
}

#[test]
fn data_row_that_does_not_match_the_columns_is_an_error() {
    let statement = Fixture::new().prepare("SELECT 1");
    let valid = build_data_row(&[Some(vec![0; 4])]);
    let trailing = [&valid[..], &[0]].concat();
    let negative_length = [0, 1, 255, 255, 255, 254];
    let mut decoder = RowDecoder::new(vec![Format::Binary]);
    for body in [&[][..], &valid[..9], &trailing, &negative_length, &build_data_row(&[None, None])]
    {
        assert_conversion_error(decoder.decode(statement.columns(), body), &["protocol error"]);
    }
    assert_conversion_error(decoder.decode(&[], &valid), &["protocol error"]);
}

#[test]
fn tuple_maps_by_position_and_requests_text_only_for_strings() {
    type Row = (i64, String, Option<String>, f64);
    let fixture = Fixture::new();
    let sql = "SELECT 1, 'a', '1 day'::interval, 2.5";
    let mapper = RowMapper::<Row>::new(fixture.prepare(sql).columns()).unwrap();
    assert_eq!(format!("{:?}", mapper.formats()), "[Binary, Binary, Text, Binary]");
    let expected = (1, "a".into(), Some("1 day".into()), 2.5);
    assert_eq!(fixture.query_one_as::<Row>(sql).unwrap(), expected);
}

#[test]
fn tuple_resolution_rejects_wrong_count_and_impossible_type() {
    let fixture = Fixture::new();
    let result = fixture.resolve::<(i32,)>("SELECT 1 AS a, 2 AS b");
    assert_conversion_error(result, &["expected 1 column but got 2", "\"b\""]);
    let result = fixture.resolve::<(i32, Option<i32>)>("SELECT 1, now() AS created");
    assert_conversion_error(result, &["column \"created\"", "timestamptz", "i32"]);
}

#[test]
fn manual_implementation_is_checked_early_only_if_it_declares_columns() {
    #[derive(Debug, PartialEq)]
    struct Age<const IS_DECLARED: bool>(String);

    impl<const IS_DECLARED: bool> FromRow for Age<IS_DECLARED> {
        fn from_row(row: &RowRef<'_>) -> Result<Self> {
            Ok(Age(row.get("age")?))
        }

        fn resolve_columns(columns: &mut ColumnResolver<'_>) -> Result<()> {
            if IS_DECLARED {
                columns.require::<String>("age")?;
            }
            Ok(())
        }
    }

    let fixture = Fixture::new();
    assert_eq!(fixture.query_one_as::<Age<false>>("SELECT 7 AS age").unwrap().0, "7");
    assert_conversion_error(fixture.query_one_as::<Age<false>>("SELECT 1"), &["\"age\""]);
    assert_conversion_error(fixture.resolve::<Age<true>>("SELECT 1"), &["\"age\""]);
    let sql = "SELECT makeaclitem(0, 10, 'SELECT', false), '1 day'::interval AS age";
    assert_eq!(fixture.query_one_as::<Age<true>>(sql).unwrap().0, "1 day");
}
