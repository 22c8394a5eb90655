//! `Tx::execute_deferred`: round trips, order, errors and rollback.

use millpond::postgres::error::SqlState;
use millpond::{ErrorKind, Result, Tx};

use super::fixture::{INSERT_ITEM, assert_connection_was_kept, for_each_db, list_item_ids};
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::faults::calls::check_cases;

#[track_caller]
fn defer_insert(tx: &mut Tx<'_>, id: i32) {
    tx.execute_deferred(INSERT_ITEM, &[&id, &"a"]).unwrap();
}

#[test]
fn select_then_deferred_update_takes_two_round_trips() {
    for_each_db(|db, fixture| {
        db.execute(INSERT_ITEM, &[&1, &""]).unwrap();
        let round_trip_count = fixture.count_warm_round_trips(|| {
            let mut tx = db.begin().unwrap();
            let sql = "SELECT name FROM items WHERE id = $1 FOR UPDATE";
            let name = tx.query_scalar::<String>(sql, &[&1]).unwrap() + "x";
            tx.execute_deferred("UPDATE items SET name = $2 WHERE id = $1", &[&1, &name]).unwrap();
            tx.commit().unwrap();
        });
        assert_eq!(round_trip_count, 2);
        assert_eq!(fixture.server.query_scalar::<String>("SELECT name FROM items"), "xxx");
    });
}

#[test]
fn deferred_statements_keep_their_order_across_savepoints() {
    for_each_db(|db, _| {
        db.execute(INSERT_ITEM, &[&1, &""]).unwrap();
        let append = |tx: &mut Tx<'_>, suffix: &str| {
            tx.execute_deferred("UPDATE items SET name = name || $1", &[&suffix]).unwrap()
        };
        let read_name = "SELECT name FROM items";
        let mut tx = db.begin().unwrap();
        append(&mut tx, "a");
        append(&mut tx.begin().unwrap(), "-unsent");
        append(&mut tx, "b");
        let mut savepoint = tx.begin().unwrap();
        append(&mut savepoint, "-sent");
        assert_eq!(savepoint.query_scalar::<String>(read_name, &[]).unwrap(), "ab-sent");
        append(&mut savepoint, "-unsent");
        savepoint.rollback().unwrap();
        append(&mut tx, "c");
        let mut savepoint = tx.begin().unwrap();
        append(&mut savepoint, "d");
        savepoint.commit().unwrap();
        append(&mut tx, "e");
        tx.begin().unwrap().commit().unwrap();
        append(&mut tx, "f");
        tx.commit().unwrap();
        assert_eq!(db.query_scalar::<String>(read_name, &[]).unwrap(), "abcdef");
    });
}

#[derive(Clone, Copy, Debug)]
enum NextCall {
    CachedQuery,
    NewQuery,
    Script,
    Stream,
    ExecuteMany,
    CopyRows,
    Cursor,
    Savepoint,
}

impl NextCall {
    fn run(self, tx: &mut Tx<'_>) -> Result<()> {
        match self {
            NextCall::CachedQuery => tx.execute(INSERT_ITEM, &[&9, &"a"]).map(drop),
            NextCall::NewQuery => tx.execute("SELECT FROM events WHERE id = $1", &[&1]).map(drop),
            NextCall::Script => tx.batch_execute("SELECT 1"),
            NextCall::Stream => tx.query_iter("TABLE items", &[]).map(drop),
            NextCall::ExecuteMany => tx.execute_many(INSERT_ITEM, [(9, "a")]).map(drop),
            NextCall::CopyRows => tx.copy_rows("items", &["id"], [(9,)]).map(drop),
            NextCall::Cursor => tx.open_cursor::<(i32,)>("SELECT id FROM items", &[]).map(drop),
            NextCall::Savepoint => tx.transaction(|inner| NextCall::CachedQuery.run(inner)),
        }
    }
}

#[test]
fn deferred_failure_is_reported_by_the_next_call_and_fails_the_transaction() {
    use NextCall::*;
    for_each_db(|db, fixture| {
        let calls =
            [CachedQuery, NewQuery, Script, Stream, ExecuteMany, CopyRows, Cursor, Savepoint];
        check_cases(calls, |call| {
            // The second pass finds the statements of `call` in the cache.
            for _ in 0..2 {
                let mut tx = db.begin().unwrap();
                tx.execute(INSERT_ITEM, &[&1, &"a"]).unwrap();
                defer_insert(&mut tx, 1);
                let error = assert_sqlstate(call.run(&mut tx), SqlState::UNIQUE_VIOLATION);
                assert_contains(&error, &["deferred statement", INSERT_ITEM]);
                assert_eq!(error.index(), None);
                let error = assert_error_kind(tx.commit(), ErrorKind::TransactionAborted);
                assert_contains(&error, &["items_pkey"]);
                call.run(&mut db.begin().unwrap()).unwrap();
            }
        });
        assert_eq!(list_item_ids(&mut &*db), [0; 0]);
        assert_connection_was_kept(db, fixture);
    });
}

#[test]
fn deferred_failure_at_commit_names_its_statement_and_commits_nothing() {
    for_each_db(|db, fixture| {
        let failing_sql = "UPDATE items SET id = id / $1, name = 'secret'";
        db.prepare(failing_sql).unwrap();
        let mut tx = db.begin().unwrap();
        defer_insert(&mut tx, 1);
        tx.execute_deferred(failing_sql, &[&0]).unwrap();
        defer_insert(&mut tx, 2);
        let error = assert_sqlstate(tx.commit(), SqlState::DIVISION_BY_ZERO);
        assert_contains(&error, &["deferred statement `UPDATE items"]);
        assert!(!error.to_string().contains("secret"), "{error}");
        assert_eq!(list_item_ids(&mut &*db), [0; 0]);
        assert_connection_was_kept(db, fixture);
    });
}

#[test]
fn failure_of_the_next_statement_is_not_attributed_to_a_deferred_one() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        defer_insert(&mut tx, 1);
        let error =
            assert_sqlstate(tx.execute(INSERT_ITEM, &[&1, &"a"]), SqlState::UNIQUE_VIOLATION);
        assert!(!error.to_string().contains("deferred"), "{error}");
    });
}

#[test]
fn deferred_failure_in_a_savepoint_leaves_the_transaction_usable() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        defer_insert(&mut tx, 1);
        let result = tx.transaction(|inner| inner.execute_deferred(INSERT_ITEM, &[&1, &"a"]));
        assert_sqlstate(result, SqlState::UNIQUE_VIOLATION);
        defer_insert(&mut tx, 2);
        tx.commit().unwrap();
        assert_eq!(list_item_ids(&mut &*db), [1, 2]);
    });
}

#[test]
fn invalid_parameter_of_a_later_call_does_not_lose_a_deferred_statement() {
    for_each_db(|db, _| {
        db.execute(INSERT_ITEM, &[&1, &"a"]).unwrap();
        let mut tx = db.begin().unwrap();
        defer_insert(&mut tx, 2);
        assert_error_kind(tx.execute_deferred(INSERT_ITEM, &[&0.5, &"a"]), ErrorKind::Conversion);
        defer_insert(&mut tx, 3);
        assert_error_kind(tx.execute_many(INSERT_ITEM, [(0.5, "a")]), ErrorKind::Conversion);
        tx.commit().unwrap();
        assert_eq!(list_item_ids(&mut &*db), [1, 2, 3]);
    });
}

#[test]
fn rollback_discards_a_deferred_statement_unsent() {
    for_each_db(|db, _| {
        let sql = "INSERT INTO items (name) VALUES ($1) RETURNING id";
        let mut conn = db.conn().unwrap();
        let mut tx = conn.begin().unwrap();
        assert_eq!(tx.query_scalar::<i32>(sql, &[&"a"]).unwrap(), 1);
        tx.execute_deferred(sql, &[&"b"]).unwrap();
        tx.rollback().unwrap();
        // A sequence ignores rollbacks, so its next value shows that the deferred INSERT never ran.
        assert_eq!(conn.transaction(|tx| tx.query_scalar::<i32>(sql, &[&"c"])).unwrap(), 2);
    });
}
