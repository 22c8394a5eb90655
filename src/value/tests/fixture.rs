//! A server connection that sends and receives the bytes that the value layer writes and reads.

use std::cell::{RefCell, RefMut};
use std::fmt::Debug;

use bytes::{BufMut, BytesMut};
use postgres::types::{Format, FromSql, FromSqlOwned, IsNull, ToSql, Type, to_sql_checked};
use postgres::{Client, Column, Statement};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use test_support::TestDb;

use crate::error::{BoxError, ErrorKind, Result};
use crate::value::convert::{read_bytes, read_nullable};
use crate::value::{FromRow, Params, RowDecoder, RowMapper, RowRef, write_parameters};

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'ok', 'very happy');
    CREATE DOMAIN positive AS int8 CHECK (VALUE > 0);
    CREATE DOMAIN quantity AS positive;
    CREATE DOMAIN email AS text;
    CREATE DOMAIN quantities AS quantity[];
    SET TimeZone = 'Asia/Tokyo'";

pub(super) const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

/// Runs `test` on `case_count` values of `strategy`, with a fixed seed.
pub(super) fn check_property<S: Strategy>(case_count: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    result.unwrap();
}

/// Asserts that `result` is a conversion error that contains each of `parts`, and returns its text.
#[track_caller]
pub(super) fn assert_conversion_error<T: Debug>(result: Result<T>, parts: &[&str]) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conversion, "{error}");
    let message = error.to_string();
    for part in parts {
        assert!(message.contains(part), "{message:?} does not contain {part:?}");
    }
    message
}

/// The bytes of a value of any type, or `None` for NULL.
#[derive(Debug)]
pub(super) struct RawValue(pub(super) Format, pub(super) Option<Vec<u8>>);

impl ToSql for RawValue {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        let Some(bytes) = &self.1 else { return Ok(IsNull::Yes) };
        out.put_slice(bytes);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        self.0
    }

    to_sql_checked!();
}

impl FromSql<'_> for RawValue {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<RawValue, BoxError> {
        Ok(RawValue(Format::Binary, Some(raw.to_vec())))
    }

    fn from_sql_null(_: &Type) -> Result<RawValue, BoxError> {
        Ok(RawValue(Format::Binary, None))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// Encodes `params` with `write_parameters`, and splits the output into its values.
pub(super) fn encode_parameters(
    params: &(impl Params + ?Sized),
    types: &[Type],
) -> Result<Vec<RawValue>> {
    let mut out = BytesMut::new();
    write_parameters(params, types, &mut out)?;
    let mut input = &out[..];
    let mut read_u16 = || usize::from(u16::from_be_bytes(read_bytes(&mut input).unwrap()));
    let formats: Vec<_> =
        (0..read_u16()).map(|_| [Format::Text, Format::Binary][read_u16()]).collect();
    assert_eq!((formats.len(), read_u16()), (types.len(), types.len()));
    let read_value = |format| RawValue(format, read_nullable(&mut input).unwrap().map(Vec::from));
    let values = formats.into_iter().map(read_value).collect();
    assert!(input.is_empty());
    Ok(values)
}

/// Returns the body of a DataRow message.
pub(super) fn build_data_row(values: &[Option<Vec<u8>>]) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u16(values.len() as u16);
    for value in values {
        body.put_i32(value.as_ref().map_or(-1, |bytes| bytes.len() as i32));
        body.put_slice(value.as_deref().unwrap_or_default());
    }
    body
}

pub(super) struct Fixture {
    client: RefCell<Client>,
    _database: TestDb,
}

impl Fixture {
    pub(super) fn new() -> Fixture {
        let database = TestDb::new();
        let mut client = database.connect_admin();
        client.batch_execute(SCHEMA).unwrap();
        Fixture { client: RefCell::new(client), _database: database }
    }

    pub(super) fn client(&self) -> RefMut<'_, Client> {
        self.client.borrow_mut()
    }

    pub(super) fn prepare(&self, sql: &str) -> Statement {
        self.client().prepare(sql).unwrap()
    }

    pub(super) fn resolve_type(&self, name: &str) -> Type {
        self.prepare(&format!("SELECT $1::{name}")).params()[0].clone()
    }

    /// Returns the server's text form of `expression`, or `None` if it is NULL or fails.
    pub(super) fn evaluate(&self, expression: &str) -> Option<String> {
        self.query_text_values(&format!("SELECT {expression}"))?.remove(0)
    }

    fn query_text_values(&self, sql: &str) -> Option<Vec<Option<String>>> {
        self.client().simple_query(sql).ok()?.iter().find_map(|message| match message {
            postgres::SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).map(String::from)).collect())
            }
            _ => None,
        })
    }

    /// Binds `value` as `type_name`, and returns the text of what the server received.
    pub(super) fn bind(&self, value: &dyn ToSql, type_name: &str) -> Result<Option<String>> {
        let statement = self.prepare(&format!("SELECT $1::{type_name}::text"));
        let values = encode_parameters(&[value], statement.params())?;
        Ok(self.client().query_one(&statement, &[&values[0]])?.get(0))
    }

    /// Returns the first DataRow of `sql`, with each column in its format.
    pub(super) fn fetch_data_row(&self, sql: &str, formats: &[Format]) -> Vec<u8> {
        let mut values = Vec::new();
        for (index, format) in formats.iter().enumerate() {
            values.push(match format {
                Format::Text => self.query_text_values(sql).unwrap().remove(index).map(Vec::from),
                Format::Binary => {
                    let names: Vec<_> = (0..formats.len()).map(|i| format!("c{i}")).collect();
                    let sql = format!("SELECT c{index} FROM ({sql}) t({})", names.join(", "));
                    self.client().query_typed(&sql, &[]).unwrap()[0].get::<_, RawValue>(0).1
                }
            });
        }
        build_data_row(&values)
    }

    /// Calls `read` with the first row of `sql`, whose columns all have `format`.
    pub(super) fn with_row<R>(
        &self,
        sql: &str,
        format: Format,
        read: impl FnOnce(RowRef<'_>) -> R,
    ) -> R {
        let statement = self.prepare(sql);
        let mut decoder = RowDecoder::new(vec![format; statement.columns().len()]);
        let body = self.fetch_data_row(sql, decoder.formats());
        read(decoder.decode(statement.columns(), &body).unwrap())
    }

    /// Reads `expression` in `format` with `RowRef::get`.
    pub(super) fn get<T: FromSqlOwned>(&self, expression: &str, format: Format) -> Result<T> {
        self.with_row(&format!("SELECT {expression} AS value"), format, |row| row.get(0))
    }

    /// Reads `expression` as a tuple of one element.
    pub(super) fn query_scalar<T: FromSqlOwned>(&self, expression: &str) -> Result<T> {
        self.query_one_as(&format!("SELECT {expression} AS value")).map(|(value,)| value)
    }

    /// Maps the first row of `sql` with a `RowMapper`.
    pub(super) fn query_one_as<T: FromRow>(&self, sql: &str) -> Result<T> {
        let statement = self.prepare(sql);
        let mut mapper = RowMapper::<T>::new(statement.columns())?;
        let body = self.fetch_data_row(sql, mapper.formats());
        mapper.map(statement.columns(), &body)
    }

    /// Resolves the columns of `sql` for `T`, without running it.
    pub(super) fn resolve<T: FromRow>(&self, sql: &str) -> Result<()> {
        let statement = self.prepare(sql);
        let columns: &[Column] = statement.columns();
        RowMapper::<T>::new(columns).map(drop)
    }
}
