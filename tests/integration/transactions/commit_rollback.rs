//! Commit and rollback. A transaction that was rolled back is never reported as committed.

use std::thread;
use std::time::Instant;

use millpond::postgres::error::SqlState;
use millpond::{Error, ErrorKind};

use super::DEFERRED_UNIQUE_NAME;
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{
    Fixture, INSERT, INSERT_ID, assert_panics, for_each_executor, insert_id, panic_in_callback,
    read_ids, short_deadline,
};
use test_support::wait_until;

#[test]
fn transaction_closure_commits_on_ok_and_rolls_back_on_error_or_panic() {
    for_each_executor!(|db, _| {
        assert_eq!(db.transaction(|tx| tx.execute(INSERT_ID, &[&1])).unwrap(), 1);
        let rejected: Result<(), Box<dyn std::error::Error>> = db.transaction(|tx| {
            insert_id(tx, 2);
            Err("out of stock".into())
        });
        assert_eq!(rejected.unwrap_err().to_string(), "out of stock");
        assert_panics(|| {
            db.transaction::<(), Error>(|tx| {
                insert_id(tx, 3);
                panic_in_callback()
            })
        });
        assert_eq!(read_ids(db), [1]);
    });
}

#[test]
fn writes_become_visible_after_commit_on_another_thread() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    insert_id(&mut tx, 1);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    thread::spawn(move || tx.commit()).join().unwrap().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1]);
    fixture.assert_pool_clean();
}

#[test]
fn dropped_transaction_rolls_back_before_drop_returns() {
    let fixture = Fixture::new();
    insert_id(&mut fixture.db.begin().unwrap(), 1);
    assert_eq!(fixture.server.count_backends_where("xact_start IS NOT NULL"), 0);

    let mut conn = fixture.db.conn().unwrap();
    insert_id(&mut conn.begin().unwrap(), 2);
    insert_id(&mut conn, 3);
    assert_eq!(fixture.read_committed_ids(), [3]);
}

#[test]
fn commit_of_aborted_transaction_returns_first_error() {
    let fixture = Fixture::new();
    fixture.db.prepare("SELECT 1").unwrap();
    let result = fixture.db.transaction(|tx| {
        insert_id(tx, 1);
        assert_sqlstate(tx.execute(INSERT_ID, &[&1]), SqlState::UNIQUE_VIOLATION);
        let later = [
            tx.execute(INSERT_ID, &[&2]).unwrap_err(),
            tx.execute_many(INSERT_ID, [(2,)]).unwrap_err(),
            tx.pipeline(&[(INSERT_ID, &[&2])]).unwrap_err(),
            tx.copy_rows("items", &["id"], [(2,)]).unwrap_err(),
            tx.copy_out("COPY items TO STDOUT", Vec::new()).unwrap_err(),
            tx.for_each_row("SELECT 1", &[], |_| Ok(())).unwrap_err(),
            tx.begin().unwrap_err(),
        ];
        assert_eq!(later.map(|error| error.kind()), [ErrorKind::TransactionAborted; 7]);
        Ok(())
    });
    let error = assert_sqlstate(result, SqlState::UNIQUE_VIOLATION);
    assert_eq!(error.kind(), ErrorKind::TransactionAborted);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    fixture.assert_pool_clean();
}

#[test]
fn transaction_aborted_by_streamed_query_stays_aborted_after_bulk_call() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    insert_id(&mut tx, 1);
    let streamed = tx.for_each_row("SELECT 1 / (id - 1) FROM items", &[], |_| Ok(()));
    assert_sqlstate(streamed, SqlState::DIVISION_BY_ZERO);
    tx.execute_many(INSERT_ID, [(2,)]).unwrap_err();
    assert_sqlstate(tx.commit(), SqlState::DIVISION_BY_ZERO);
}

#[test]
fn sql_commit_of_aborted_transaction_returns_error() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    for as_script in [true, false] {
        conn.batch_execute("BEGIN; INSERT INTO items VALUES (1); SELECT 1 / 0").unwrap_err();
        let result = match as_script {
            true => conn.batch_execute("COMMIT"),
            false => conn.execute("COMMIT", &[]).map(drop),
        };
        let error = assert_error_kind(result, ErrorKind::TransactionAborted);
        assert_contains(&error, &["rolled"]);
        assert!(!error.outcome_unknown());
        assert_eq!(read_ids(&mut conn), [0; 0]);
    }
}

#[test]
fn deferred_constraint_violation_fails_every_committing_call() {
    let fixture = Fixture::new();
    fixture.server.execute(DEFERRED_UNIQUE_NAME);
    let (db, duplicates) = (&fixture.db, [(1, "twin"), (2, "twin")]);
    let both = "INSERT INTO items VALUES (1, 'twin'), (2, 'twin') RETURNING id";
    let results = [
        db.transaction(|tx| Ok(tx.execute(both, &[]).unwrap())),
        db.execute(both, &[]),
        db.for_each_row(both, &[], |_| Ok(())).map(|()| 0),
        db.execute_many(INSERT, duplicates),
        db.pipeline(&[(both, &[])]).map(|_| 0),
        db.copy_rows("items", &["id", "name"], duplicates),
        db.copy_in("COPY items FROM STDIN", &b"1\ttwin\n2\ttwin\n"[..]),
        db.copy_out(&format!("COPY ({both}) TO STDOUT"), Vec::new()),
    ];
    for result in results {
        assert_eq!(assert_sqlstate(result, SqlState::UNIQUE_VIOLATION).index(), None);
    }
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    fixture.assert_pool_clean();
}

#[test]
fn transaction_control_sql_is_rejected_inside_tx() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    insert_id(&mut tx, 1);
    for sql in ["COMMIT", "end", "/* */ ROLLBACK", "ABORT", "BEGIN", "COMMIT AND CHAIN"] {
        let error = assert_error_kind(tx.execute(sql, &[]), ErrorKind::Usage);
        assert_contains(&error, &["inside a Tx"]);
        let error =
            assert_error_kind(tx.batch_execute(&format!("SELECT 1; {sql}")), ErrorKind::Usage);
        assert_contains(&error, &["inside a Tx"]);
    }
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1]);
}

#[test]
fn begin_inside_sql_transaction_is_rejected() {
    let Fixture { db, .. } = &Fixture::new();
    let mut conn = db.conn().unwrap();
    conn.batch_execute("BEGIN").unwrap();
    let error = assert_error_kind(conn.begin(), ErrorKind::Usage);
    assert_contains(&error, &["already opened"]);
    conn.batch_execute("ROLLBACK").unwrap();
    conn.transaction(|tx| tx.ping()).unwrap();
}

#[test]
fn leaked_tx_is_rolled_back_before_next_call() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    let leak_transaction = |conn: &mut millpond::Conn| {
        let mut tx = conn.begin().unwrap();
        insert_id(&mut tx, 0);
        std::mem::forget(tx);
    };
    leak_transaction(&mut conn);
    insert_id(&mut conn, 1);
    leak_transaction(&mut conn);
    let mut tx = conn.begin().unwrap();
    insert_id(&mut tx, 2);
    let mut savepoint = tx.begin().unwrap();
    insert_id(&mut savepoint, 0);
    std::mem::forget(savepoint);
    insert_id(&mut tx, 3);
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1, 2, 3]);
}

#[test]
fn expired_transaction_can_roll_back_but_not_commit() {
    let fixture = Fixture::new();
    let expired = || {
        let mut tx = fixture.db.begin().unwrap();
        insert_id(&mut tx, 1);
        tx.set_deadline(Some(Instant::now()));
        tx
    };
    expired().rollback().unwrap();
    let error = assert_error_kind(expired().commit(), ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    assert!(!error.outcome_unknown());
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    fixture.assert_pool_clean();
}

#[test]
fn conn_is_usable_after_deadline_is_cleared() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.set_deadline(short_deadline());
    let error = assert_error_kind(conn.batch_execute("SELECT pg_sleep(60)"), ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    let error = assert_error_kind(conn.ping(), ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    conn.set_deadline(None);
    insert_id(&mut conn, 1);

    conn.set_deadline(Some(Instant::now()));
    drop(conn);
    fixture.assert_pool_clean();
}

#[test]
fn transaction_deadline_is_cleared_when_transaction_ends() {
    for_each_executor!(|db, _| {
        let result = db.transaction(|tx| {
            tx.set_deadline(None);
            tx.set_deadline(short_deadline());
            tx.batch_execute("INSERT INTO items VALUES (1); SELECT pg_sleep(60)")
        });
        let error = assert_error_kind(result, ErrorKind::Timeout);
        assert_contains(&error, &["deadline"]);
        assert!(!error.outcome_unknown());
        assert_eq!(read_ids(db), [0; 0]);
    });
}

#[test]
fn discarded_conn_is_closed_and_frees_slot() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.batch_execute("BEGIN; INSERT INTO items VALUES (1)").unwrap();
    conn.discard();
    assert_eq!(fixture.db.stats().open_connections, 0);
    wait_until("the backend exits", || fixture.server.count_backends() == 0);
    assert_eq!(read_ids(&mut &fixture.db), [0; 0]);
}
