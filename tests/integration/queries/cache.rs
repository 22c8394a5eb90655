//! The statement cache, observed through `pg_prepared_statements`.

use std::sync::mpsc;
use std::thread;

use millpond::postgres::Row;
use millpond::postgres::error::SqlState;
use millpond::{Db, Executor};

use super::fixture::{Fixture, INSERT_ID, for_each_executor, insert_id};
use crate::assertions::assert_sqlstate;

fn fixture_with_capacity(capacity: usize) -> Fixture {
    Fixture::with_config(|config| config.statement_cache_capacity(capacity))
}

#[track_caller]
fn select_constant(db: &mut impl Executor, n: i32) -> Row {
    let row = db.query_one(&format!("SELECT {n}"), &[]).unwrap();
    assert_eq!(row.get::<_, i32>(0), n);
    row
}

/// Returns the SQL of the caller's prepared statements, excluding this query.
fn list_prepared_statements(db: &Db) -> Vec<String> {
    let sql = "SELECT ARRAY(SELECT statement FROM pg_prepared_statements
               WHERE name ^@ 'millpond_' AND statement <> current_query() ORDER BY 1)";
    db.query_scalar(sql, &[]).unwrap()
}

#[test]
fn prepared_statement_count_never_exceeds_cache_capacity() {
    for capacity in [0, 1, 8] {
        let fixture = fixture_with_capacity(capacity);
        let mut db = &fixture.db;
        let round_trips =
            fixture.count_round_trips(|| (0..100).for_each(|n| _ = select_constant(&mut db, n)));
        assert_eq!(round_trips, 100, "closing a statement must not add a round trip");
        assert_eq!(list_prepared_statements(db).len(), capacity);
        fixture.assert_pool_clean();
    }
}

#[test]
fn full_cache_evicts_least_recently_used_statement() {
    let Fixture { db, .. } = &mut fixture_with_capacity(2);
    let before = db.metrics();
    [1, 2, 1, 3].into_iter().for_each(|n| _ = select_constant(db, n));
    let after = db.metrics();
    assert_eq!(after.cache_hits - before.cache_hits, 1);
    assert_eq!(after.cache_misses - before.cache_misses, 3);
    assert_eq!(list_prepared_statements(db), ["SELECT 1", "SELECT 3"]);
}

#[test]
fn pipeline_larger_than_cache_succeeds() {
    for capacity in [0, 1] {
        let fixture = fixture_with_capacity(capacity);
        for id in 0..2 {
            let results = fixture.db.transaction(|tx| {
                tx.pipeline(&[(INSERT_ID, &[&id]), ("SELECT 1", &[]), (INSERT_ID, &[&(id + 2)])])
            });
            assert_eq!(results.unwrap().len(), 3);
        }
        assert_eq!(fixture.read_committed_ids(), [0, 1, 2, 3]);
        assert_eq!(list_prepared_statements(&fixture.db).len(), capacity);
    }
}

#[test]
fn oversized_sql_is_limited_by_bytes_and_evicts_no_other_statement() {
    let Fixture { db, .. } = &mut Fixture::new();
    let build_padded_sql = |n: i32, length: usize| format!("SELECT {n} -- {}", "x".repeat(length));
    for n in 0..8 {
        db.execute(&build_padded_sql(n, 1 << 20), &[]).unwrap();
    }
    let count = "SELECT count(*) FROM pg_prepared_statements
                 WHERE name ^@ 'millpond_' AND length(statement) > 1000";
    assert_eq!(db.query_scalar::<i64>(count, &[]).unwrap(), 3);

    let mut conn = db.conn().unwrap();
    select_constant(&mut conn, 1);
    conn.execute(&build_padded_sql(0, 5 << 20), &[]).unwrap();
    let misses = db.metrics().cache_misses;
    select_constant(&mut conn, 1);
    assert_eq!(db.metrics().cache_misses, misses);
}

#[test]
fn failed_statements_are_closed_on_server_or_evicted() {
    let Fixture { db, .. } = &fixture_with_capacity(2);
    for n in 0..10 {
        db.execute(&format!("SELECT missing_{n}"), &[]).unwrap_err();
        db.execute(&format!("SELECT 1 / 0 + {n}"), &[]).unwrap_err();
    }
    assert_eq!(list_prepared_statements(db), [""; 0]);

    // An invalid parameter leaves its statement valid, so it stays cached until it is evicted.
    for n in 0..10 {
        db.execute(&format!("SELECT $1 + {n}"), &[&"text"]).unwrap_err();
    }
    assert_eq!(list_prepared_statements(db), ["SELECT $1 + 8", "SELECT $1 + 9"]);
}

#[test]
fn rows_stay_valid_after_eviction_on_any_thread() {
    let fixture = fixture_with_capacity(1);
    let (sender, receiver) = mpsc::channel::<(i32, Row)>();
    let reader = thread::spawn(|| receiver.into_iter().all(|(n, row)| row.get::<_, i32>(0) == n));
    let mut db = &fixture.db;
    let retained_row = select_constant(&mut db, -1);
    let round_trips = fixture.count_round_trips(|| {
        (0..200).for_each(|n| sender.send((n, select_constant(&mut db, n))).unwrap())
    });
    drop(sender);
    assert!(reader.join().unwrap());
    assert_eq!(round_trips, 200);
    assert_eq!(list_prepared_statements(db), ["SELECT 199"]);
    fixture.assert_pool_clean();
    drop(fixture);
    assert_eq!(retained_row.get::<_, i32>(0), -1);
}

#[test]
fn statement_is_reprepared_after_parameter_column_is_widened() {
    for_each_executor!(|db, _| {
        insert_id(db, 1);
        db.batch_execute("ALTER TABLE items ALTER id TYPE bigint").unwrap();
        assert_eq!(db.execute(INSERT_ID, &[&i64::MAX]).unwrap(), 1);
    });
}

#[test]
fn statement_fails_on_dropped_table_and_succeeds_on_recreated_table() {
    for_each_executor!(|db, fixture| {
        insert_id(db, 1);
        db.batch_execute("DROP TABLE items").unwrap();
        let result = fixture.run_with_savepoint(db, |db| db.execute(INSERT_ID, &[&1]));
        assert_sqlstate(result, SqlState::UNDEFINED_TABLE);
        db.batch_execute("CREATE TABLE items (id text)").unwrap();
        assert_eq!(db.execute(INSERT_ID, &[&"one"]).unwrap(), 1);
    });
}

#[test]
fn cached_statements_succeed_after_deallocate_all() {
    let Fixture { db, .. } = &Fixture::new();
    let mut tx = db.begin().unwrap();
    for _ in 0..2 {
        select_constant(&mut tx, 1);
        tx.execute("DEALLOCATE ALL", &[]).unwrap();
        tx.execute("DEALLOCATE ALL", &[]).unwrap();
        tx.pipeline(&[("SELECT 1", &[]), ("PREPARE mine AS SELECT 2", &[])]).unwrap();
        assert_eq!(tx.query_scalar::<i32>("EXECUTE mine", &[]).unwrap(), 2);
    }
    tx.commit().unwrap();
}
