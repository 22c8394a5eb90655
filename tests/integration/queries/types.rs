//! Encoding and decoding of values, especially of types that need a catalog lookup.

use std::error::Error as StdError;

use bytes::BytesMut;
use millpond::postgres::types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};
use millpond::{Error, ErrorKind};

use super::fixture::{INSERT, for_each_executor, read_ids};
use crate::assertions::{assert_contains, assert_error_kind};

type ConversionResult<T> = Result<T, Box<dyn StdError + Send + Sync>>;

const CREATE_ENUM: &str = "CREATE TYPE mood AS ENUM ('calm', 'cross')";

/// A parameter of any SQL type, sent in text format.
#[derive(Debug)]
pub struct Text(pub &'static str);

impl ToSql for Text {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> ConversionResult<IsNull> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// An enum value. Like a derived `ToSql`, it accepts only the driver's cached labels.
#[derive(Debug, PartialEq)]
pub struct Label(pub String);

impl ToSql for Label {
    fn to_sql(&self, sql_type: &Type, out: &mut BytesMut) -> ConversionResult<IsNull> {
        match sql_type.kind() {
            Kind::Enum(labels) if labels.contains(&self.0) => self.0.to_sql(&Type::TEXT, out),
            _ => Err("no such label".into()),
        }
    }

    fn accepts(sql_type: &Type) -> bool {
        matches!(sql_type.kind(), Kind::Enum(_))
    }

    to_sql_checked!();
}

impl FromSql<'_> for Label {
    fn from_sql(_: &Type, raw: &[u8]) -> ConversionResult<Label> {
        String::from_sql(&Type::TEXT, raw).map(Label)
    }

    fn accepts(sql_type: &Type) -> bool {
        <Label as ToSql>::accepts(sql_type)
    }
}

#[test]
fn built_in_values_and_nulls_round_trip() {
    for_each_executor!(|db, _| {
        let (bytes, array) = (vec![0_u8, 255], vec![Some(1_i64), None]);
        let sql = "SELECT $1::text, $2::text, $3::text, $4::bytea, $5::int8[], $6::float8";
        let row = db.query_one(sql, &[&"çé'\\", &None::<&str>, &"", &bytes, &array, &0.5]).unwrap();
        let texts: [Option<&str>; 3] = [row.get(0), row.get(1), row.get(2)];
        assert_eq!(texts, [Some("çé'\\"), None, Some("")]);
        assert_eq!((row.get(3), row.get(4), row.get(5)), (bytes, array, 0.5));
    });
}

#[test]
fn value_larger_than_buffers_round_trips() {
    for_each_executor!(|db, _| {
        let large: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
        assert!(db.query_scalar::<Vec<u8>>("SELECT $1::bytea", &[&large]).unwrap() == large);
    });
}

#[test]
fn statement_accepts_mixed_text_and_binary_parameters() {
    for_each_executor!(|db, _| {
        let sql = "SELECT concat_ws(' ', $1::int, $2::numeric, $3::int, $4::interval)";
        let text: String = db.query_scalar(sql, &[&1, &Text("2.50"), &3, &Text("4 days")]).unwrap();
        assert_eq!(text, "1 2.50 3 4 days");

        assert_eq!(db.execute_many(INSERT, [(Text("1"), "a"), (Text("2"), "b")]).unwrap(), 2);
        assert_eq!(db.copy_rows("items", &["id"], [(Text("3"),)]).unwrap(), 1);
        assert_eq!(read_ids(db), [1, 2, 3]);
    });
}

#[test]
fn enums_and_enum_arrays_round_trip() {
    for_each_executor!(|db, fixture| {
        db.batch_execute(CREATE_ENUM).unwrap();
        let moods = vec![Label("cross".into()), Label("calm".into())];
        let round_trips = fixture.count_cached_round_trips(|| {
            let row = db.query_one("SELECT $1::mood, $2::mood[]", &[&moods[0], &moods]).unwrap();
            assert_eq!(row.get::<_, Label>(0), moods[0]);
            assert_eq!(row.get::<_, Vec<Label>>(1), moods);
        });
        assert_eq!(round_trips, 1);

        db.batch_execute("ALTER TABLE items ADD mood mood").unwrap();
        assert_eq!(db.copy_rows("items", &["id", "mood"], [(1, &moods[0])]).unwrap(), 1);
        assert_eq!(db.query_scalar::<Label>("SELECT mood FROM items", &[]).unwrap(), moods[0]);
    });
}

#[test]
fn large_result_of_uncached_enum_type_decodes_with_every_method() {
    for_each_executor!(|db, _| {
        let select = |name: &str| format!("SELECT 'a'::{name} FROM generate_series(1, 5000)");
        for name in ["queried", "visited", "piped"] {
            db.batch_execute(&format!("CREATE TYPE {name} AS ENUM ('a')")).unwrap();
        }
        let mut rows = db.query(&select("queried"), &[]).unwrap();
        db.for_each_row(&select("visited"), &[], |row| {
            rows.push(row);
            Ok::<_, Error>(())
        })
        .unwrap();
        rows.append(&mut db.pipeline(&[(&select("piped"), &[])]).unwrap()[0].rows);
        assert_eq!(rows.iter().filter(|row| row.get::<_, Label>(0).0 == "a").count(), 15_000);
    });
}

#[test]
fn domains_composites_and_ranges_have_full_type_information() {
    for_each_executor!(|db, _| {
        db.batch_execute(&format!(
            "{CREATE_ENUM}; CREATE DOMAIN age AS int CHECK (VALUE >= 0);
             CREATE TYPE person AS (age age, moods mood[]); CREATE TYPE span AS RANGE (subtype = mood)"
        ))
        .unwrap();
        let sql = "SELECT $1::age, $2::person, ($2).moods, $3::span";
        let row = db.query_one(sql, &[&Text("7"), &Text("(8,{calm})"), &Text("empty")]).unwrap();
        assert_eq!(row.get::<_, i32>(0), 7);
        assert_eq!(row.get::<_, Vec<Label>>(2), [Label("calm".into())]);

        let kind = |index: usize| row.columns()[index].type_().kind();
        let Kind::Composite(fields) = kind(1) else { panic!("{:?}", kind(1)) };
        assert_eq!(fields[0].type_().kind(), &Kind::Domain(Type::INT4));
        assert!(matches!(kind(3), Kind::Range(sql_type) if sql_type.name() == "mood"));
    });
}

#[test]
fn cached_statement_accepts_newly_added_enum_label() {
    for_each_executor!(|db, fixture| {
        fixture.server.execute(CREATE_ENUM);
        let mut echo = |label: &str| db.execute("SELECT $1::mood", &[&Label(label.into())]);
        echo("calm").unwrap();
        let error = assert_error_kind(echo("glad"), ErrorKind::Conversion);
        assert_contains(&error, &["no such label"]);
        echo("calm").unwrap();
        fixture.server.execute("ALTER TYPE mood ADD VALUE 'glad'");
        assert_eq!(echo("glad").unwrap(), 1);
    });
}
