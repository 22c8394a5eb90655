//! Cursors: batches, round trips, and the transaction that owns each.

use std::time::{Duration, Instant};

use millpond::postgres::error::SqlState;
use millpond::{Cursor, ErrorKind, Result, Tx};

use super::fixture::{
    HUGE_QUERY, INSERT_ITEM, TOKEN, assert_connection_was_kept, count_rows, for_each_db,
};
use crate::assertions::{
    assert_completes_within, assert_contains, assert_error_contains, assert_error_kind,
    assert_sqlstate,
};

const OPEN_CURSORS: &str = "pg_cursors WHERE name <> ''";

#[track_caller]
fn open_series(tx: &mut Tx<'_>, row_count: i32) -> Cursor<(i64,)> {
    tx.open_cursor("SELECT generate_series(1, $1)", &[&row_count]).unwrap()
}

#[track_caller]
fn assert_not_open<T>(result: Result<T>) {
    assert_error_contains(result, ErrorKind::Usage, &["another transaction", "has ended"]);
}

#[test]
fn cursor_maps_batches_between_writes_that_it_does_not_see() {
    #[derive(millpond_derive::FromRow)]
    struct Item {
        id: i64,
        duration: String,
    }
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        for id in 1..=6 {
            tx.execute_deferred(INSERT_ITEM, &[&id, &"a"]).unwrap();
        }
        let sql = "SELECT interval '1 day' AS duration, id FROM items
                   WHERE id > $1 AND $2::uuid IS NOT NULL ORDER BY id; -- comment";
        let mut cursor = tx.open_cursor::<Item>(sql, &[&1_i64, &TOKEN]).unwrap();
        let mut batches = Vec::new();
        while let Some(items) = cursor.fetch(&mut tx, 2).unwrap() {
            let rows = items.iter().map(|item| (item.id + 100, &item.duration));
            tx.execute_many(INSERT_ITEM, rows).unwrap();
            batches.push(items.iter().map(|item| item.id).collect::<Vec<_>>());
        }
        assert_eq!(batches, [vec![2, 3], vec![4, 5], vec![6]]);
        tx.commit().unwrap();
        assert_eq!(count_rows(&mut &*db, "items WHERE name = '1 day'"), 5);
    });
}

#[test]
fn cursor_takes_one_round_trip_to_open_and_one_for_each_batch() {
    for_each_db(|db, fixture| {
        let round_trip_count = fixture.count_warm_round_trips(|| {
            let mut tx = db.begin().unwrap();
            let mut cursor = open_series(&mut tx, 25);
            while cursor.fetch(&mut tx, 10).unwrap().is_some() {}
            tx.commit().unwrap();
        });
        assert_eq!(round_trip_count, 1 + 3 + 1);
    });
}

#[test]
fn finished_cursors_leave_no_portals_or_cached_statements() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        for max_rows in (1..=20).chain([usize::MAX]) {
            let (mut exhausted, mut closed) = (open_series(&mut tx, 2), open_series(&mut tx, 99));
            assert_eq!(closed.fetch(&mut tx, 1).unwrap().unwrap(), [(1,)]);
            while exhausted.fetch(&mut tx, max_rows).unwrap().is_some() {}
            closed.close(&mut tx).unwrap();
            exhausted.close(&mut tx).unwrap();
        }
        // A transaction that is older than the schema check describes its statements once more.
        assert!(db.metrics().cache_misses <= 2, "{:?}", db.metrics());
        assert_eq!(count_rows(&mut tx, OPEN_CURSORS), 0);
        let prepared = "pg_prepared_statements WHERE statement ~ '^(DECLARE|FETCH|CLOSE)'";
        assert_eq!(count_rows(&mut tx, prepared), 0);
    });
}

#[test]
fn cursor_in_another_transaction_is_a_usage_error_that_fails_neither() {
    for_each_db(|db, fixture| {
        let mut tx = db.begin().unwrap();
        let mut cursor = open_series(&mut tx, 9);
        let mut other = millpond::Db::open(&fixture.server.url()).unwrap().begin().unwrap();
        let _other_cursor = open_series(&mut other, 9);
        assert_not_open(cursor.fetch(&mut other, 1));
        other.commit().unwrap();
        assert_eq!(cursor.fetch(&mut tx, 1).unwrap().unwrap(), [(1,)]);
        tx.commit().unwrap();

        let mut later = db.begin().unwrap();
        assert_not_open(cursor.fetch(&mut later, 1));
        assert_not_open(cursor.close(&mut later));
        assert_eq!(count_rows(&mut later, OPEN_CURSORS), 0);
    });
}

#[test]
fn cursor_survives_the_release_of_its_savepoint_but_not_the_rollback() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        let mut savepoint = tx.begin().unwrap();
        let mut released = open_series(&mut savepoint, 2);
        savepoint.commit().unwrap();

        let mut savepoint = tx.begin().unwrap();
        let mut rolled_back = open_series(&mut savepoint, 2);
        assert_eq!(released.fetch(&mut savepoint, 1).unwrap().unwrap(), [(1,)]);
        savepoint.rollback().unwrap();
        assert_not_open(rolled_back.fetch(&mut tx, 1));

        assert_eq!(released.fetch(&mut tx.begin().unwrap(), 5).unwrap().unwrap(), [(2,)]);
        assert_eq!(count_rows(&mut tx, OPEN_CURSORS), 0);
    });
}

#[test]
fn invalid_cursor_arguments_are_errors_that_name_the_cause() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        let result = tx.open_cursor::<(i64,)>("SELECT true AS flag", &[]);
        assert_error_contains(result, ErrorKind::Conversion, &["\"flag\""]);
        let result = tx.open_cursor::<(i64,)>("SELECT $1::int", &[&0.5]);
        assert_error_contains(result, ErrorKind::Conversion, &["$1"]);
        let result = tx.open_cursor::<(i64,)>("DELETE FROM items", &[]);
        assert_error_contains(result, ErrorKind::Usage, &["returns no rows"]);
        let result = open_series(&mut tx, 1).fetch(&mut tx, 0);
        assert_error_contains(result, ErrorKind::Usage, &["`max_rows` is 0"]);
        let result = tx.open_cursor::<(i64,)>("DELETE FROM items RETURNING id", &[]);
        assert_contains(&assert_sqlstate(result, SqlState::SYNTAX_ERROR), &["must be a SELECT"]);
    });
}

#[test]
fn fetch_after_a_failed_batch_is_an_error_instead_of_skipping_rows() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        let mut cursor = tx.open_cursor::<(i64,)>("VALUES (1), (NULL), (3)", &[]).unwrap();
        assert_error_kind(cursor.fetch(&mut tx, 2), ErrorKind::Conversion);
        assert_error_contains(cursor.fetch(&mut tx, 2), ErrorKind::Usage, &["failed fetch"]);
        cursor.close(&mut tx).unwrap();
        assert_eq!(count_rows(&mut tx, OPEN_CURSORS), 0);
    });
}

#[test]
fn cursor_after_an_unseen_column_change_decodes_the_new_type() {
    for_each_db(|db, fixture| {
        let sql = "SELECT id FROM items WHERE id > $1";
        db.execute(INSERT_ITEM, &[&7, &"a"]).unwrap();
        let mut tx = db.begin().unwrap();
        assert_eq!(tx.query_scalar::<i64>(sql, &[&0]).unwrap(), 7);
        tx.commit().unwrap();
        // float4 has the size of int4, so the old type would decode without an error.
        fixture.server.execute("ALTER TABLE items ALTER id TYPE float4");
        let mut tx = db.begin().unwrap();
        let mut cursor = tx.open_cursor::<(i64,)>(sql, &[&0]).unwrap();
        assert_eq!(cursor.fetch(&mut tx, 9).unwrap().unwrap(), [(7,)]);
    });
}

#[test]
fn deadline_cancels_a_running_fetch() {
    const TIMEOUT: Duration = Duration::from_millis(100);
    for_each_db(|db, fixture| {
        let mut tx = db.begin().unwrap();
        let mut cursor = tx.open_cursor::<(i64,)>(HUGE_QUERY, &[]).unwrap();
        assert_eq!(cursor.fetch(&mut tx, 1).unwrap().unwrap(), [(1,)]);
        tx.set_deadline(Some(Instant::now() + TIMEOUT));
        let result = assert_completes_within(TIMEOUT, || cursor.fetch(&mut tx, usize::MAX));
        assert_error_kind(result, ErrorKind::Timeout);
        drop(tx);
        assert_connection_was_kept(db, fixture);
    });
}
