//! Schema changes, when statements are cached on the client but not prepared on any backend.

use std::ops::ControlFlow;

use millpond::postgres::Row;
use millpond::{Db, ErrorKind};

use super::PgBouncerFixture;
use super::encoded::Encoded;
use crate::assertions::assert_error_contains;

const READ: &str = "SELECT n FROM t";
const TO_REAL: &str = "ALTER TABLE t ALTER n TYPE real";

fn create_fixture() -> (PgBouncerFixture, Db) {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute("CREATE TABLE t AS SELECT 1 AS n");
    let db = fixture.open_db();
    (fixture, db)
}

#[test]
fn write_after_column_type_change_runs_once_and_returns_new_type() {
    let (fixture, db) = create_fixture();
    let (increment, other) = ("UPDATE t SET n = n + 1 RETURNING n", "SELECT max(n) FROM t");
    for sql in [increment, other] {
        assert_eq!(db.query_scalar::<i32>(sql, &[]).unwrap(), 2);
    }

    fixture.server.execute(TO_REAL);
    assert_eq!(db.query_one(increment, &[]).unwrap().get::<_, f32>(0), 3.0);
    assert_eq!(db.query_scalar::<f32>(other, &[]).unwrap(), 3.0);
    assert_eq!(db.query_scalar::<f32>(increment, &[]).unwrap(), 4.0);
}

#[test]
fn no_read_method_returns_row_with_stale_columns() {
    let (fixture, db) = create_fixture();
    let read_calls: [fn(&Db) -> millpond::Result<Row>; 5] = [
        |db| db.query_one(READ, &[]),
        |db| Ok(db.pipeline(&[("SELECT 1", &[]), (READ, &[])])?[1].rows.remove(0)),
        |db| db.transaction(|tx| tx.query_one(READ, &[])),
        |db| db.transaction(|tx| Ok(tx.pipeline(&[(READ, &[])])?[0].rows.remove(0))),
        |db| db.for_each_row_while(READ, &[], ControlFlow::Break).map(Option::unwrap),
    ];
    for (read, new_type) in read_calls.into_iter().zip(["float4", "int4"].into_iter().cycle()) {
        read(&db).unwrap();
        fixture.server.execute(&format!("ALTER TABLE t ALTER n TYPE {new_type}"));
        let row = read(&db).unwrap();
        match new_type {
            "float4" => assert_eq!(row.get::<_, f32>(0), 1.0),
            _ => assert_eq!(row.get::<_, i32>(0), 1),
        }
    }
    assert_eq!(db.metrics().dials, 1);
}

#[test]
fn added_or_renamed_column_is_detected() {
    let (fixture, db) = create_fixture();
    for (change, last) in [("ADD m int", "m"), ("RENAME m TO k", "k")] {
        db.query("TABLE t", &[]).unwrap();
        fixture.server.execute(&format!("ALTER TABLE t {change}"));
        assert_eq!(db.query_one("TABLE t", &[]).unwrap().columns()[1].name(), last);
    }
}

#[test]
fn parameter_value_is_preserved_after_column_type_change() {
    let (fixture, db) = create_fixture();
    let write = "UPDATE t SET n = $1";
    db.execute(write, &[&4]).unwrap();
    fixture.server.execute(TO_REAL);
    db.execute(write, &[&5]).unwrap();
    assert_eq!(fixture.server.query_scalar::<f32>(READ), 5.0);
    db.execute(write, &[&6.5_f32]).unwrap();
    assert_eq!(fixture.server.query_scalar::<f32>(READ), 6.5);
}

#[test]
fn stale_driver_statement_returns_error_instead_of_wrong_value() {
    let (fixture, db) = create_fixture();
    let mut conn = db.conn().unwrap();
    let statement = conn.client().prepare(READ).unwrap();
    fixture.server.execute(TO_REAL);
    let stale = conn.client().query(&statement, &[]).map_err(millpond::Error::from);
    assert_error_contains(stale, ErrorKind::Database, &["the statement ran"]);
    assert_eq!(conn.client().query_one(READ, &[]).unwrap().get::<_, f32>(0), 1.0);
}

#[test]
fn recreated_type_is_looked_up_again() {
    let (fixture, db) = create_fixture();
    let create = "CREATE TYPE mood AS ENUM ('calm')";
    let (sql, calm) = ("SELECT $1::mood = 'calm'", Encoded(b"calm".into()));
    fixture.server.execute(create);
    db.execute(sql, &[&calm]).unwrap();
    fixture.server.execute(&format!("DROP TYPE mood; {create}"));
    assert!(db.query_scalar::<bool>(sql, &[&calm]).unwrap());
}
