//! The lifetime of `Rows`: deadlines, early drops, leaks and panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use millpond::postgres::error::SqlState;
use millpond::{Db, ErrorKind, MappedRows, Rows};
use test_support::wait_until;

use super::fixture::{
    HUGE_QUERY, INSERT_ITEM, assert_connection_was_kept, count_rows, for_each_db, for_each_handle,
};
use crate::assertions::{
    TIMING_TOLERANCE, assert_completes_within, assert_error_kind, assert_sqlstate,
};

const INSERT_RETURNING: &str =
    "INSERT INTO items SELECT n, repeat('x', 200) FROM generate_series(1, 20000) n RETURNING *";

#[track_caller]
fn read_first_row(rows: millpond::Result<Rows<'_>>) -> Rows<'_> {
    let mut rows = rows.unwrap();
    assert_eq!(rows.next_row().unwrap().unwrap().get::<i64>(0).unwrap(), 1);
    rows
}

fn read_to_end(rows: &mut Rows<'_>) -> millpond::Result<()> {
    while rows.next_row()?.is_some() {}
    Ok(())
}

#[test]
fn rows_from_a_db_outlive_the_handle_and_move_to_another_thread() {
    fn open_rows(db: Db) -> Rows<'static> {
        db.query_iter("SELECT generate_series(1, 3)", &[]).unwrap()
    }
    for_each_db(|db, _| {
        let mut rows = open_rows(db.clone());
        assert_eq!(db.stats().in_use, 1);
        let rows = thread::spawn(move || read_to_end(&mut rows).map(|()| rows)).join().unwrap();
        assert_eq!(db.stats().in_use, 0, "the last row releases the connection");
        assert_eq!(rows.unwrap().columns()[0].name(), "generate_series");

        let mapped: MappedRows<'static, (i64,)> = db.query_iter_as("VALUES (1), (2)", &[]).unwrap();
        let sum = thread::spawn(|| mapped.map(|row| row.unwrap().0).sum::<i64>());
        assert_eq!(sum.join().unwrap(), 3);
    });
}

#[test]
fn deadline_while_reading_ends_the_rows_with_a_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    // The rows are wide, so that the socket buffers hold few of them when the deadline passes.
    let sql = "SELECT generate_series(1, 200000000), repeat('x', 4000)";
    for_each_db(|_, fixture| {
        // On a loaded machine, draining the socket buffers can exceed the default grace period.
        let db = &fixture.open_db_with(|config| config.cancel_grace(TIMING_TOLERANCE));
        db.ping().unwrap();
        let limited = db.with_timeout(TIMEOUT);
        let assert_timeout = |rows: millpond::Result<Rows<'_>>| {
            let mut rows = read_first_row(rows);
            let result = assert_completes_within(TIMEOUT, || read_to_end(&mut rows));
            assert!(!assert_error_kind(result, ErrorKind::Timeout).outcome_unknown());
            assert!(rows.next_row().unwrap().is_none());
        };
        assert_timeout(limited.query_iter(sql, &[]));
        assert_timeout(limited.conn().unwrap().query_iter(sql, &[]));
        assert_timeout(limited.begin().unwrap().query_iter(sql, &[]));
        assert_connection_was_kept(db, fixture);
    });
}

#[test]
fn dropping_a_huge_read_is_prompt_and_keeps_the_connection_and_transaction() {
    for_each_handle(|executor| {
        let backend_pid = executor.query_scalar::<i32>("SELECT pg_backend_pid()", &[]).unwrap();
        executor.execute(INSERT_ITEM, &[&1, &"a"]).unwrap();
        let rows = read_first_row(executor.query_iter(HUGE_QUERY, &[]));
        assert_completes_within(Duration::ZERO, || drop(rows));
        let mut mapped = executor.query_iter_as::<(i64,)>(HUGE_QUERY, &[]).unwrap();
        assert_eq!(mapped.next().unwrap().unwrap(), (1,));
        assert_completes_within(Duration::ZERO, || mapped.close()).unwrap();
        assert_eq!(count_rows(executor, "items"), 1);
        assert_eq!(
            executor.query_scalar::<i32>("SELECT pg_backend_pid()", &[]).unwrap(),
            backend_pid
        );
    });
}

#[test]
fn dropping_rows_with_side_effects_runs_the_statement_to_its_end() {
    for_each_handle(|executor| {
        drop(read_first_row(executor.query_iter(INSERT_RETURNING, &[])));
        assert_eq!(count_rows(executor, "items"), 20_000);

        let sql =
            "SELECT nextval('items_id_seq'), repeat('x', 1000) FROM generate_series(1, 20000)";
        drop(read_first_row(executor.query_iter(sql, &[])));
        let last_value = executor.query_scalar::<i64>("SELECT last_value FROM items_id_seq", &[]);
        assert_eq!(last_value.unwrap(), 20_000);
    });
}

#[test]
fn server_error_after_the_first_rows_is_returned_by_next_row_and_by_close() {
    let sql = "INSERT INTO items SELECT n, (1 / (5000 - n))::text FROM generate_series(1, 5000) n RETURNING *";
    let read = "SELECT n, 1 / (5000 - n) FROM generate_series(1, 5000) n";
    for_each_db(|db, _| {
        assert_sqlstate(db.query_iter(sql, &[]).and_then(Rows::close), SqlState::DIVISION_BY_ZERO);
        let mut tx = db.begin().unwrap();
        let result = read_to_end(&mut read_first_row(tx.query_iter(read, &[])));
        assert_sqlstate(result, SqlState::DIVISION_BY_ZERO);
        assert_error_kind(tx.commit(), ErrorKind::TransactionAborted);
    });
}

#[test]
fn leaked_rows_end_at_the_next_call_or_release() {
    for_each_db(|db, fixture| {
        let mut conn = db.conn().unwrap();
        std::mem::forget(read_first_row(conn.query_iter(HUGE_QUERY, &[])));
        assert_eq!(count_rows(&mut conn, "items"), 0);
        std::mem::forget(read_first_row(conn.query_iter(HUGE_QUERY, &[])));
        assert_completes_within(Duration::ZERO, || drop(conn));

        let mut tx = db.begin().unwrap();
        std::mem::forget(read_first_row(tx.query_iter(HUGE_QUERY, &[])));
        tx.rollback().unwrap();

        let mut tx = db.begin().unwrap();
        std::mem::forget(read_first_row(tx.query_iter(INSERT_RETURNING, &[])));
        tx.execute_deferred(INSERT_ITEM, &[&0, &"a"]).unwrap();
        std::mem::forget(read_first_row(tx.query_iter(HUGE_QUERY, &[])));
        tx.commit().unwrap();
        assert_eq!(count_rows(&mut &*db, "items"), 20_001);
        assert_connection_was_kept(db, fixture);
    });
}

#[test]
fn panic_while_reading_stops_the_statement_and_keeps_the_connection() {
    let read_and_panic = |rows: millpond::Result<Rows<'_>>| {
        let _rows = read_first_row(rows);
        std::panic::resume_unwind(Box::new(()))
    };
    for_each_db(|db, fixture| {
        let calls: [&dyn Fn(); 3] = [
            &|| read_and_panic(db.query_iter(HUGE_QUERY, &[])),
            &|| read_and_panic(db.conn().unwrap().query_iter(HUGE_QUERY, &[])),
            &|| read_and_panic(db.begin().unwrap().query_iter(INSERT_RETURNING, &[])),
        ];
        for call in calls {
            assert!(catch_unwind(AssertUnwindSafe(call)).unwrap_err().is::<()>());
            wait_until("the backend is idle", || {
                fixture.server.count_backends_where("state <> 'idle'") == 0
            });
        }
        assert_eq!(count_rows(&mut &*db, "items"), 0);
        assert_connection_was_kept(db, fixture);
    });
}
