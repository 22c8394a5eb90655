//! `pipeline`: several statements executed atomically in one round trip.

use std::thread;

use millpond::postgres::error::SqlState;
use millpond::{ErrorKind, Executor, Outcome};

use super::PanickingValue;
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{
    Fixture, INSERT, INSERT_ID, assert_panics, for_each_executor, insert_id, read_ids,
};

#[test]
fn pipeline_runs_statements_in_order_and_returns_each_count_and_rows() {
    for_each_executor!(|db, _| {
        let results = db.pipeline(&[
            (INSERT, &[&1, &"one"]),
            ("INSERT INTO items SELECT generate_series(2, 9000)", &[]),
            ("SELECT id FROM items ORDER BY id", &[]),
            ("SELECT id FROM items WHERE false", &[]),
            ("DELETE FROM items WHERE id = $1 RETURNING name", &[&1]),
        ]);
        let results = results.unwrap();
        let sizes: Vec<_> =
            results.iter().map(|outcome| (outcome.count, outcome.rows.len())).collect();
        assert_eq!(sizes, [(1, 0), (8999, 0), (9000, 9000), (0, 0), (1, 1)]);
        assert!(results[2].rows.iter().map(|row| row.get::<_, i32>("id")).eq(1..=9000));
        assert_eq!(results[4].rows[0].get::<_, &str>("name"), "one");
        assert!(db.pipeline(&[]).unwrap().is_empty());
    });
}

#[test]
fn pipeline_takes_one_round_trip_when_cached_and_two_otherwise() {
    for_each_executor!(|db, fixture| {
        let mut round_trips = |statements: &[&str]| {
            let steps: Vec<(&str, &[_])> = statements.iter().map(|sql| (*sql, &[][..])).collect();
            fixture.count_round_trips(|| _ = db.pipeline(&steps).unwrap())
        };
        let reads = ["SELECT 1", "SELECT 2", "SELECT 1", "TABLE items"];
        assert_eq!([round_trips(&reads), round_trips(&reads)], [2, 1]);
        let writes = ["SELECT 1", "DELETE FROM items", "UPDATE items SET id = 1"];
        assert_eq!([round_trips(&writes), round_trips(&writes)], [2, 1]);
    });
}

#[test]
fn pipeline_with_failing_statement_reports_index_and_rolls_back() {
    for_each_executor!(|db, _| {
        insert_id(db, 1);
        let mut run_ending_with = |sql| {
            let error =
                db.pipeline(&[(INSERT_ID, &[&2]), ("SELECT 1", &[]), (sql, &[])]).unwrap_err();
            assert_eq!((error.index(), error.outcome_unknown()), (Some(2), false), "{error}");
            assert_eq!(read_ids(db), [1]);
            error.kind()
        };
        assert_eq!(run_ending_with("INSERT INTO items VALUES (1)"), ErrorKind::Conflict);
        assert_eq!(run_ending_with("SELECT $1::int"), ErrorKind::Conversion);
        assert_eq!(run_ending_with("COMMIT"), ErrorKind::Usage);
        assert_eq!(run_ending_with("COPY items FROM STDIN"), ErrorKind::Usage);
        assert_eq!(run_ending_with("SELECT '\0'"), ErrorKind::Usage);
        assert_eq!(run_ending_with("SELECT * FROM missing"), ErrorKind::Database);
    });
}

#[test]
fn syntax_error_in_bulk_call_leaves_transaction_usable() {
    for_each_executor!(|db, _| {
        insert_id(db, 1);
        assert_sqlstate(db.pipeline(&[("SELEKT", &[])]), SqlState::SYNTAX_ERROR);
        assert_sqlstate(db.execute_many("SELEKT", [()]), SqlState::SYNTAX_ERROR);
        assert_eq!(read_ids(db), [1]);
    });
}

#[test]
fn failed_pipeline_rolls_back_writes_made_by_functions() {
    for_each_executor!(|db, _| {
        let function = "CREATE FUNCTION add(int) RETURNS void
                        LANGUAGE sql AS 'INSERT INTO items VALUES ($1)'";
        db.batch_execute(function).unwrap();
        let results = db.pipeline(&[("SELECT add($1)", &[&1]), ("SELECT add($1)", &[&1])]);
        assert_eq!(assert_sqlstate(results, SqlState::UNIQUE_VIOLATION).index(), Some(1));
        assert_eq!(read_ids(db), [0; 0]);
    });
}

#[test]
fn pipeline_with_self_committing_statement_fails_without_partial_commit() {
    for_each_executor!(|db, _| {
        for committing in ["DO $$ BEGIN COMMIT; END $$", "VACUUM items"] {
            let results = db.pipeline(&[(INSERT_ID, &[&1]), (committing, &[]), (INSERT_ID, &[&1])]);
            assert_eq!(results.unwrap_err().index(), Some(1));
        }
        let error = assert_error_kind(db.execute_many("COMMIT", [()]), ErrorKind::Usage);
        assert_contains(&error, &["execute_many"]);
        assert_eq!(read_ids(db), [0; 0]);
    });
}

#[test]
fn pipeline_pending_at_panic_is_not_sent_with_next_statement() {
    for_each_executor!(|db, _| {
        assert_panics(|| db.pipeline(&[(INSERT_ID, &[&1]), (INSERT_ID, &[&PanickingValue])]));
        insert_id(db, 2);
        assert_eq!(read_ids(db), [2]);
    });
}

#[test]
fn pipeline_reprepares_stale_statements_without_duplicate_writes() {
    fn insert_and_select<T: millpond::postgres::types::ToSql + Sync>(
        db: &mut impl Executor,
        id: T,
    ) -> Vec<Outcome> {
        let find = "SELECT * FROM items WHERE id = $1";
        db.pipeline(&[(INSERT_ID, &[&id]), (find, &[&id])]).unwrap()
    }
    for_each_executor!(|db, _| {
        insert_and_select(db, 1);
        db.batch_execute("ALTER TABLE items ADD extra int").unwrap();
        assert_eq!(insert_and_select(db, 2)[1].rows[0].len(), 3);
        db.batch_execute("ALTER TABLE items ALTER id TYPE bigint").unwrap();
        assert_eq!(insert_and_select(db, i64::MAX)[1].count, 1);
    });
}

#[test]
fn pipeline_reports_error_while_another_thread_closes_statements() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    for _ in 0..50 {
        // Each row owns a `postgres::Statement`, so dropping the row sends a Close message.
        let rows: Vec<_> = (0..3).map(|_| conn.client().query("SELECT 1", &[]).unwrap()).collect();
        thread::scope(|scope| {
            scope.spawn(|| drop(rows));
            let results = conn.pipeline(&[(INSERT_ID, &[&1]), (INSERT_ID, &[&1])]);
            assert_eq!(assert_sqlstate(results, SqlState::UNIQUE_VIOLATION).index(), Some(1));
        });
    }
    drop(conn);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    fixture.assert_pool_clean();
}
