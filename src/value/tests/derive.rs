//! The behavior of the code that `#[derive(FromRow)]` and `#[derive(Params)]` generate.

use std::marker::PhantomData;
use std::time::SystemTime;

use postgres::types::{Format, ToSql, Type};

use super::fixture::{Fixture, assert_conversion_error, encode_parameters};
use crate::error::Result;
use crate::value::{ColumnResolver, FromRow, RowRef};

/// The paths that the generated code uses.
mod millpond {
    pub(super) use millpond_derive::{FromRow, Params};

    pub(super) use crate::value::*;
    pub(super) use crate::{Result, postgres};
}

#[derive(Debug, PartialEq, millpond::FromRow, millpond::Params)]
#[millpond(rename_all = "camelCase")]
struct User {
    #[millpond(rename = "user_id", try_from = "i64")]
    id: u64,
    #[millpond(default)]
    login_count: i32,
    #[millpond(flatten)]
    address: Address<Option<String>>,
    #[millpond(skip)]
    cache: Vec<usize>,
    r#type: String,
}

#[derive(Debug, PartialEq, millpond::FromRow, millpond::Params)]
struct Address<T>
where
    T: PartialEq,
{
    city: T,
}

fn build_user(id: u64, login_count: i32) -> User {
    let address = Address { city: Some("Oslo".into()) };
    User { id, login_count, address, cache: Vec::new(), r#type: "1 day".into() }
}

const USER_COLUMNS: &str = "'1 day'::interval AS type, 0 AS unused, 'Oslo' AS city";

#[test]
fn struct_maps_by_name_with_every_attribute() {
    let fixture = Fixture::new();
    let sql = format!("SELECT {USER_COLUMNS}, 7 AS user_id");
    assert_eq!(fixture.query_one_as::<User>(&sql).unwrap(), build_user(7, 0));
    let sql = format!("{sql}, 3 AS \"loginCount\"");
    assert_eq!(fixture.query_one_as::<User>(&sql).unwrap(), build_user(7, 3));
    let user = fixture.with_row(&sql, Format::Text, |row| User::from_row(&row));
    assert_eq!(user.unwrap(), build_user(7, 3));
}

#[test]
fn missing_ambiguous_or_mismatched_column_fails_resolution() {
    let fixture = Fixture::new();
    for (columns, message) in [
        ("1 AS id", "column \"user_id\" is not in the result"),
        ("1 AS user_id, 'Rome' AS city", "column \"city\" is ambiguous"),
        ("1 AS user_id, now() AS \"loginCount\"", "column \"loginCount\": cannot convert"),
    ] {
        let sql = format!("SELECT {USER_COLUMNS}, {columns}");
        assert_conversion_error(fixture.resolve::<User>(&sql), &[message]);
    }
}

#[test]
fn failed_try_from_or_null_in_default_field_names_the_column() {
    let fixture = Fixture::new();
    for (columns, message) in [
        ("-1 AS user_id", "column \"user_id\": cannot convert int4 to `u64`"),
        ("1 AS user_id, NULL::int AS \"loginCount\"", "column \"loginCount\": cannot convert"),
    ] {
        let sql = format!("SELECT {USER_COLUMNS}, {columns}");
        assert_conversion_error(fixture.query_one_as::<User>(&sql), &[message]);
    }
}

#[test]
fn tuple_struct_maps_by_position() {
    #[derive(Debug, PartialEq, millpond::FromRow)]
    struct Pair<T, M>(T, #[millpond(skip)] PhantomData<M>, #[millpond(try_from = i16)] u8);

    let fixture = Fixture::new();
    let pair = fixture.query_one_as::<Pair<i64, ()>>("SELECT 1, 2");
    assert_eq!(pair.unwrap(), Pair(1, PhantomData, 2));
    let result = fixture.resolve::<Pair<i64, ()>>("SELECT 1, 2, 3");
    assert_conversion_error(result, &["expected 2 columns but got 3"]);
}

#[test]
fn flattened_manual_implementation_does_not_shift_later_fields() {
    struct City(String);

    impl FromRow for City {
        fn from_row(row: &RowRef<'_>) -> Result<City> {
            Address::from_row(row).map(|address| City(address.city))
        }

        fn resolve_columns(columns: &mut ColumnResolver<'_>) -> Result<()> {
            Address::<String>::resolve_columns(columns)
        }
    }

    #[derive(millpond::FromRow)]
    struct Office {
        #[millpond(flatten)]
        city: City,
        name: String,
    }

    let office: Office =
        Fixture::new().query_one_as("SELECT 'Oslo' AS city, 'HQ' AS name").unwrap();
    assert_eq!([office.city.0, office.name], ["Oslo", "HQ"]);
}

#[test]
fn column_read_as_text_and_as_its_own_type_needs_a_client_side_format() {
    #[derive(millpond::FromRow)]
    struct Both<T> {
        city: T,
        #[millpond(flatten)]
        address: Address<String>,
    }

    let fixture = Fixture::new();
    let both: Both<i64> = fixture.query_one_as("SELECT 7 AS city").unwrap();
    assert_eq!((both.city, both.address.city.as_str()), (7, "7"));
    let result = fixture.resolve::<Both<SystemTime>>("SELECT now() AS city");
    assert_conversion_error(result, &["column \"city\"", "select it twice"]);
}

#[test]
fn params_binds_fields_in_declaration_order() {
    #[derive(millpond::Params)]
    struct Borrowed<'a>(&'a str, Box<dyn ToSql + Sync>, #[millpond(try_from = i32)] usize);

    let types = [Type::INT4, Type::INT8, Type::TEXT, Type::INTERVAL];
    let expected = encode_parameters(&(7, 3, "Oslo", "1 day"), &types);
    assert_eq!(
        format!("{:?}", encode_parameters(&build_user(7, 3), &types)),
        format!("{expected:?}")
    );

    let types = [Type::TEXT, Type::BOOL, Type::INT4];
    let actual = encode_parameters(&Borrowed("a", Box::new(true), 1), &types).unwrap();
    let expected = encode_parameters(&("a", true, 1), &types).unwrap();
    assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
}

#[test]
fn failed_try_from_names_the_parameter_and_types() {
    let types = [Type::INT8, Type::INT8, Type::TEXT, Type::TEXT];
    let result = encode_parameters(&build_user(u64::MAX, 0), &types);
    assert_conversion_error(result, &["parameter $1: cannot convert `u64` to `i64`"]);
}
