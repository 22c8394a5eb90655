//! Bulk operations, which detect a backend that is released too early or too late.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use millpond::{Db, ErrorKind};

use super::PgBouncerFixture;
use crate::assertions::{assert_error_contains, assert_error_kind};

pub const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, note text)";
pub const INSERT: &str = "INSERT INTO t VALUES ($1, $2)";
pub const COPY: &str = "COPY t (id) FROM STDIN";

/// Generates more rows than `execute_many` sends in one round trip.
pub fn generate_rows() -> impl Iterator<Item = (i32, String)> {
    (0..1000).map(|id| (id, "x".repeat(600)))
}

fn create_fixture() -> (PgBouncerFixture, Db) {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute(TABLE);
    let db = fixture.open_db();
    (fixture, db)
}

/// Asserts the row count through another client, which times out if `db` still holds the only
/// backend, and then through `db`.
#[track_caller]
fn assert_row_count(fixture: &PgBouncerFixture, db: &Db, expected: i64) {
    for db in [&fixture.open_db(), db] {
        let db = db.with_timeout(Duration::from_secs(20));
        assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM t", &[]).unwrap(), expected);
    }
}

#[test]
fn execute_many_is_atomic() {
    let (fixture, db) = create_fixture();
    let rows_with_duplicate = generate_rows().chain([(7, String::new())]);
    let error =
        assert_error_kind(db.execute_many(INSERT, rows_with_duplicate), ErrorKind::Conflict);
    assert_eq!(error.index(), Some(1000));
    assert_row_count(&fixture, &db, 0);

    assert_eq!(db.execute_many(INSERT, generate_rows()).unwrap(), 1000);
    assert_row_count(&fixture, &db, 1000);
}

#[test]
fn pipeline_is_atomic_and_returns_separate_results() {
    let (fixture, db) = create_fixture();
    let count = "SELECT count(*) FROM t WHERE id > $1";
    let outcomes = db
        .pipeline(&[
            (INSERT, &[&1, &"a"]),
            (count, &[&0]),
            (count, &[&1]),
            (INSERT, &[&2, &"b"]),
            (count, &[&0]),
        ])
        .unwrap();
    assert_eq!([1, 2, 4].map(|step| outcomes[step].rows[0].get::<_, i64>(0)), [1, 0, 2]);

    let repeated = db.pipeline(&[(INSERT, &[&3, &"c"]), (INSERT, &[&1, &"a"]), (count, &[&0])]);
    assert_eq!(assert_error_kind(repeated, ErrorKind::Conflict).index(), Some(1));
    assert_row_count(&fixture, &db, 2);
}

#[test]
fn copy_succeeds_in_both_directions_and_on_driver_client() {
    let (fixture, db) = create_fixture();
    assert_eq!(db.copy_rows("t", &["id", "note"], generate_rows()).unwrap(), 1000);
    assert_row_count(&fixture, &db, 1000);
    assert_eq!(db.copy_in(COPY, &b"-1\n"[..]).unwrap(), 1);
    assert_row_count(&fixture, &db, 1001);

    let mut conn = db.conn().unwrap();
    let mut writer = conn.client().copy_in(COPY).unwrap();
    writer.write_all(b"-2\n").unwrap();
    assert_eq!(writer.finish().unwrap(), 1);
    assert_row_count(&fixture, &db, 1002);

    let mut copied = Vec::new();
    db.copy_out("COPY (SELECT id FROM t WHERE id < 0 ORDER BY id) TO STDOUT", &mut copied).unwrap();
    assert_eq!(copied, b"-2\n-1\n");
}

struct FailingReader;

impl Read for FailingReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("simulated disk error"))
    }
}

#[test]
fn failed_copy_stores_nothing_and_releases_backend() {
    let (fixture, db) = create_fixture();
    let valid_rows: String = (0..50_000).map(|id| format!("{id}\n")).collect();
    // The error arrives either after all data is sent or while data is still being sent.
    for data in [
        "bad\n".to_owned(),
        format!("{valid_rows}bad\n"),
        format!("bad\n{}", valid_rows.repeat(20)),
    ] {
        assert_error_contains(db.copy_in(COPY, data.as_bytes()), ErrorKind::Database, &["bad"]);
        assert_row_count(&fixture, &db, 0);
    }
    assert_error_contains(
        db.copy_in(COPY, valid_rows.as_bytes().chain(FailingReader)),
        ErrorKind::Stream,
        &["disk"],
    );
    assert_row_count(&fixture, &db, 0);

    let twice = generate_rows().chain(generate_rows());
    assert_error_kind(db.copy_rows("t", &["id", "note"], twice), ErrorKind::Conflict);
    assert_row_count(&fixture, &db, 0);
    assert_eq!(db.metrics().dials, 1 + 5, "each failed COPY closes its connection");

    let mut conn = db.conn().unwrap();
    let mut writer = conn.client().copy_in(COPY).unwrap();
    writer.write_all(b"bad\n").unwrap();
    writer.finish().unwrap_err();
    assert_row_count(&fixture, &db, 0);
}

#[test]
fn break_from_result_releases_backend_and_keeps_transaction_usable() {
    let (fixture, db) = create_fixture();
    // Wide rows keep the number of buffered rows small, so that a debug build drains them quickly.
    let unbounded_query = "SELECT generate_series(1, 2000000000), repeat('x', 1000)";
    let first = |row: millpond::postgres::Row| ControlFlow::Break(row.get::<_, i32>(0));
    assert_eq!(db.for_each_row_while(unbounded_query, &[], first).unwrap(), Some(1));
    assert_row_count(&fixture, &db, 0);

    let mut tx = db.begin().unwrap();
    tx.execute(INSERT, &[&1, &"kept"]).unwrap();
    assert_eq!(tx.for_each_row_while(unbounded_query, &[], first).unwrap(), Some(1));
    tx.commit().unwrap();
    assert_row_count(&fixture, &db, 1);
    assert_eq!(db.metrics().dials, 1 + 2, "each cancel request closes its connection");
}
