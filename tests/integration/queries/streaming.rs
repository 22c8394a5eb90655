//! Row streaming, and early termination by break, error, panic or deadline.

use std::ops::ControlFlow::{Break, Continue};

use millpond::postgres::error::SqlState;
use millpond::{Error, ErrorKind, Executor};

use super::fixture::{
    Fixture, SHORT_TIMEOUT, UNBOUNDED_QUERY, assert_panics, for_each_executor, insert_id,
    panic_in_callback, read_ids,
};
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};

/// Queries that complete before, close to and long after the callback stops the stream.
const QUERIES: [&str; 3] = [
    "SELECT generate_series(1, 3::int8)",
    "SELECT generate_series(1, 30000::int8)",
    UNBOUNDED_QUERY,
];

#[derive(Debug, PartialEq)]
enum CallbackError {
    Stop,
    Database(ErrorKind),
}

impl From<Error> for CallbackError {
    fn from(error: Error) -> CallbackError {
        CallbackError::Database(error.kind())
    }
}

fn count_rows(db: &mut impl Executor, sql: &str, row_count: &mut i64) -> millpond::Result<()> {
    db.for_each_row(sql, &[], |row| {
        *row_count += 1;
        assert_eq!(row.get::<_, i64>(0), *row_count);
        Ok(())
    })
}

#[test]
fn for_each_row_visits_each_row_once_in_order() {
    for_each_executor!(|db, _| {
        let mut row_count = 0;
        count_rows(db, QUERIES[1], &mut row_count).unwrap();
        assert_eq!(row_count, 30_000);
        assert_eq!(db.for_each_row_while(QUERIES[0], &[], |_| Continue::<()>(())).unwrap(), None);
    });
}

#[test]
fn break_stops_result_of_any_size_and_keeps_other_writes() {
    for_each_executor!(|db, _| {
        for (id, sql) in (0..).zip(QUERIES) {
            let found = db.for_each_row_while(sql, &[], |row| match row.get::<_, i64>(0) {
                2 => Break("two"),
                _ => Continue(()),
            });
            assert_eq!(found.unwrap(), Some("two"));
            insert_id(db, id);
        }
        assert_eq!(read_ids(db), [0, 1, 2]);
    });
}

#[test]
fn break_stops_query_with_write_keywords_as_identifiers() {
    for_each_executor!(|db, _| {
        let sql = format!("SELECT share, t.update FROM ({UNBOUNDED_QUERY}, 1) t (share, update)");
        assert_eq!(db.for_each_row_while(&sql, &[], |_| Break(1)).unwrap(), Some(1));
    });
}

#[test]
fn callback_error_stops_stream_and_is_returned_unchanged() {
    for_each_executor!(|db, _| {
        insert_id(db, 1);
        for sql in QUERIES {
            assert_eq!(
                db.for_each_row(sql, &[], |_| Err(CallbackError::Stop)),
                Err(CallbackError::Stop)
            );
        }
        let rejected = db.for_each_row(UNBOUNDED_QUERY, &[&1], |_| Err(CallbackError::Stop));
        assert_eq!(rejected, Err(CallbackError::Database(ErrorKind::Conversion)));
        assert_eq!(read_ids(db), [1]);
    });
}

#[test]
fn callback_panic_keeps_other_writes() {
    for_each_executor!(|db, _| {
        for (id, sql) in (0..).zip(QUERIES) {
            insert_id(db, id);
            assert_panics(|| db.for_each_row::<Error>(sql, &[], |_| panic_in_callback()));
        }
        assert_eq!(read_ids(db), [0, 1, 2]);
    });
}

#[test]
fn break_inside_sql_transaction_leaves_it_usable() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.batch_execute("BEGIN; INSERT INTO items VALUES (1)").unwrap();
    assert_eq!(conn.for_each_row_while(UNBOUNDED_QUERY, &[], |_| Break(1)).unwrap(), Some(1));
    conn.batch_execute("COMMIT").unwrap();
    assert_eq!(fixture.read_committed_ids(), [1]);
}

#[test]
fn streamed_write_completes_after_break() {
    for_each_executor!(|db, fixture| {
        let sql = "INSERT INTO items SELECT generate_series(1, 20000) RETURNING id";
        assert_eq!(db.for_each_row_while(sql, &[], |_| Break(1)).unwrap(), Some(1));
        assert_eq!(read_ids(db).len(), 20_000);
        assert_eq!(fixture.proxy.cancel_request_count(), 0);
    });
}

#[test]
fn mid_stream_error_is_returned_after_preceding_rows() {
    for_each_executor!(|db, fixture| {
        let sql = "SELECT n + 0 / (5000 - n) FROM generate_series(1, 9000::int8) n";
        let mut row_count = 0;
        let result = fixture.run_with_savepoint(db, |db| count_rows(db, sql, &mut row_count));
        assert_sqlstate(result, SqlState::DIVISION_BY_ZERO);
        assert_eq!(row_count, 4999);
    });
}

#[test]
fn stream_interrupted_by_deadline_returns_timeout() {
    let fixture = Fixture::new();
    let result = count_rows(&mut fixture.db.with_timeout(SHORT_TIMEOUT), UNBOUNDED_QUERY, &mut 0);
    let error = assert_error_kind(result, ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    assert!(!error.outcome_unknown());
    fixture.assert_pool_clean();
}

#[test]
fn connection_loss_after_break_does_not_repeat_rows() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    fixture.proxy.close_on_response_to("ROLLBACK TO");
    let mut visits = 0;
    let result = tx.for_each_row_while(UNBOUNDED_QUERY, &[], |_| {
        visits += 1;
        Break(())
    });
    let error = assert_error_kind(result, ErrorKind::ConnectionLost);
    assert_contains(&error, &["lost"]);
    assert_eq!(visits, 1);
}

#[test]
fn streamed_write_rolls_back_on_callback_error_or_panic() {
    for_each_executor!(|db, fixture| {
        insert_id(db, 0);
        let sql = "INSERT INTO items SELECT generate_series(1, $1::int) RETURNING id";
        for count in [1, 20_000] {
            assert_eq!(
                db.for_each_row(sql, &[&count], |_| Err(CallbackError::Stop)),
                Err(CallbackError::Stop)
            );
            assert_panics(|| db.for_each_row::<Error>(sql, &[&count], |_| panic_in_callback()));
            assert_eq!(read_ids(db), [0]);
        }
        let write = || db.for_each_row::<Error>(sql, &[&2], |_| Ok(())).unwrap();
        // In a `Tx`, the savepoint is released with the next batch. A COMMIT cannot be postponed.
        assert_eq!(fixture.count_round_trips(write), if fixture.is_in_tx { 1 } else { 2 });
        assert_eq!(read_ids(db), [0, 1, 2]);
    });
}

#[test]
fn streamed_write_rejected_by_server_aborts_transaction() {
    let fixture = Fixture::new();
    let sql = "INSERT INTO items VALUES (1), (1) RETURNING id";
    assert_sqlstate(fixture.db.for_each_row(sql, &[], |_| Ok(())), SqlState::UNIQUE_VIOLATION);
    let mut tx = fixture.db.begin().unwrap();
    assert_sqlstate(tx.for_each_row(sql, &[], |_| Ok(())), SqlState::UNIQUE_VIOLATION);
    let error = assert_error_kind(tx.commit(), ErrorKind::TransactionAborted);
    assert_contains(&error, &["duplicate key"]);
    fixture.assert_pool_clean();
}
