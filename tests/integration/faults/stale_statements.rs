//! Cached statements whose tables have changed.

use millpond::{ErrorKind, Executor, Result, TxOptions};

use super::{FaultFixture, INSERT};
use crate::assertions::{assert_contains, assert_error_kind};

fn count_columns(db: &mut impl Executor) -> Result<usize> {
    Ok(db.query_one("SELECT * FROM notes", &[])?.len())
}

fn create_fixture_with_cached_select() -> FaultFixture {
    let fixture = FaultFixture::new();
    fixture.db.execute(INSERT, &[&"1"]).unwrap();
    assert_eq!(count_columns(&mut &fixture.db).unwrap(), 1);
    fixture
}

#[test]
fn stale_statement_is_reprepared_outside_transaction() {
    let fixture = create_fixture_with_cached_select();
    fixture.server.execute("ALTER TABLE notes ADD second int");
    assert_eq!(count_columns(&mut &fixture.db).unwrap(), 2);
    fixture.server.execute("ALTER TABLE notes ADD third int");
    assert_eq!(count_columns(&mut fixture.db.conn().unwrap()).unwrap(), 3);

    let metrics = fixture.db.metrics();
    assert_eq!((metrics.retries, metrics.dials), (2, 1));
}

#[test]
fn stale_statement_in_transaction_fails_once_then_is_reprepared() {
    let fixture = create_fixture_with_cached_select();
    fixture.server.execute("ALTER TABLE notes ADD second int");
    let attempt = || {
        fixture.db.transaction(|tx| {
            tx.execute("UPDATE notes SET note = note || '+'", &[])?;
            count_columns(tx)
        })
    };
    let error = assert_error_kind(attempt(), ErrorKind::Database);
    assert_contains(&error, &["0A000"]);
    assert!(!error.outcome_unknown());
    assert_eq!((attempt().unwrap(), fixture.count_notes("1+")), (2, 1));
}

#[test]
fn reprepared_write_executes_once() {
    let fixture = FaultFixture::new();
    let write =
        || fixture.db.query_one("INSERT INTO notes VALUES ('row') RETURNING *", &[]).unwrap();
    write();
    fixture.server.execute("ALTER TABLE notes ADD second int");
    assert_eq!((write().len(), fixture.count_notes("row")), (2, 2));
}

#[test]
fn statement_is_reprepared_after_parameter_type_change() {
    let fixture = create_fixture_with_cached_select();
    fixture.server.execute("ALTER TABLE notes ALTER note TYPE int8 USING note::int8");
    assert_eq!(fixture.db.execute(INSERT, &[&i64::MAX]).unwrap(), 1);
}

#[test]
fn statement_cache_is_bounded_and_counts_hits_and_misses() {
    let fixture = FaultFixture::new();
    for n in (0..400).chain(390..400) {
        assert_eq!(fixture.db.query_scalar::<i32>(&format!("SELECT {n}"), &[]).unwrap(), n);
    }
    let metrics = fixture.db.metrics();
    assert_eq!((metrics.cache_misses, metrics.cache_hits), (400, 10));
    let count = "SELECT count(*) FROM pg_prepared_statements WHERE name ^@ 'millpond_'";
    assert_eq!(fixture.db.query_scalar::<i64>(count, &[]).unwrap(), 257);
}

#[test]
fn stmt_executes_on_connection_that_did_not_prepare_it() {
    let fixture = FaultFixture::new();
    let insert = fixture.db.prepare(INSERT).unwrap();
    let _first = fixture.db.conn().unwrap();
    assert_eq!(fixture.db.execute(&insert, &[&"elsewhere"]).unwrap(), 1);
}

#[test]
fn statements_are_cached_per_search_path() {
    let fixture = FaultFixture::new();
    fixture.server.execute(
        "CREATE SCHEMA narrow; CREATE TABLE narrow.notes AS SELECT 1 a;
         CREATE SCHEMA wide; CREATE TABLE wide.notes AS SELECT 1 a, 2 b",
    );
    for (schema, columns) in [("narrow", 1), ("wide", 2)].repeat(3) {
        let options = TxOptions::new().set_local("search_path", schema);
        assert_eq!(fixture.db.transaction_with(options, |tx| count_columns(tx)).unwrap(), columns);
    }
    assert_eq!(fixture.db.metrics().cache_misses, 2);
}

#[test]
fn statement_on_temporary_table_is_not_reused_by_next_lease() {
    let fixture = FaultFixture::new();
    for on_commit in ["", "ON COMMIT DROP"] {
        for (values, columns) in [("1 a", 1), ("1 a, 2 b", 2)] {
            let mut tx = fixture.db.begin().unwrap();
            tx.batch_execute(&format!("CREATE TEMP TABLE notes {on_commit} AS SELECT {values}"))
                .unwrap();
            assert_eq!(count_columns(&mut tx).unwrap(), columns);
            tx.commit().unwrap();
        }
    }
    assert_eq!(fixture.db.metrics().dials, 1);
}

#[test]
fn temporary_table_shadows_permanent_table_for_cached_statement() {
    const MARK: &str = "UPDATE notes SET note = note || '+'";
    let fixture = FaultFixture::new();
    fixture.db.batch_execute("CREATE TEMP TABLE makes_the_temporary_schema ()").unwrap();
    fixture.db.execute(INSERT, &[&"real"]).unwrap();
    let create = "CREATE TEMP TABLE notes (note text) ON COMMIT DROP";
    for create in [create.to_owned(), format!("DO $$ BEGIN EXECUTE '{create}'; END $$")] {
        let mut conn = fixture.db.conn().unwrap();
        for _ in 0..2 {
            assert_eq!(conn.execute(MARK, &[]).unwrap(), 1);
            let mut tx = conn.begin().unwrap();
            tx.execute(&create, &[]).unwrap();
            assert_eq!(tx.execute(MARK, &[]).unwrap(), 0);
            tx.commit().unwrap();
        }
    }
    let error =
        assert_error_kind(fixture.db.pipeline(&[(create, &[]), (MARK, &[])]), ErrorKind::Usage);
    assert_contains(&error, &["temporary table"]);
    assert_eq!(fixture.count_notes("real++++"), 1);
}
