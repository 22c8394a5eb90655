//! `TxOptions::retries`, against real serialization failures and deadlocks.

use std::error::Error as StdError;
use std::sync::Barrier;
use std::thread;

use millpond::postgres::error::SqlState;
use millpond::{Error, ErrorKind, Isolation, Tx, TxOptions};

use crate::assertions::{LONG_TIMEOUT, assert_sqlstate};
use crate::queries::fixture::{Fixture, INSERT_ID, SHORT_TIMEOUT, insert_id, read_ids};
use test_support::measure_duration;

const APPEND: &str = "UPDATE items SET name = name || '+' WHERE id = $1";

/// An error type that discards its source.
#[derive(Debug, PartialEq)]
struct OpaqueError;

impl From<Error> for OpaqueError {
    fn from(_: Error) -> OpaqueError {
        OpaqueError
    }
}

type TxCallback<T> = fn(&mut Tx<'_>) -> Result<T, OpaqueError>;

fn fixture_with_two_rows() -> Fixture {
    let fixture = Fixture::new();
    fixture.server.execute("INSERT INTO items VALUES (1, ''), (2, '')");
    fixture
}

fn serializable(retries: u32) -> TxOptions {
    TxOptions::new().isolation(Isolation::Serializable).retries(retries)
}

/// Updates row 1 after `tx` takes its snapshot, so that a write to it in `tx` fails with 40001.
fn update_concurrently(tx: &mut Tx<'_>, fixture: &Fixture) -> millpond::Result<()> {
    tx.execute("SELECT FROM items", &[])?;
    fixture.server.execute("UPDATE items SET name = name WHERE id = 1");
    Ok(())
}

fn read_names(fixture: &Fixture) -> Vec<String> {
    fixture.server.query_scalar("SELECT ARRAY(SELECT name FROM items ORDER BY id)")
}

#[test]
fn serialization_failure_is_retried_however_closure_handles_it() {
    let attempts: [TxCallback<()>; 6] = [
        |tx| Ok(tx.execute(APPEND, &[&1]).map(drop)?),
        |tx| tx.client().execute(APPEND, &[&1]).map(drop).map_err(|_| OpaqueError),
        |tx| Ok(tx.execute_many(APPEND, [(1,)]).map(drop)?),
        |tx| Ok(tx.transaction(|inner| inner.execute(APPEND, &[&1]).map(drop))?),
        |tx| tx.execute(APPEND, &[&1]).map(drop).or(Ok(())),
        |tx| {
            _ = tx.execute(APPEND, &[&1]);
            Ok(tx.execute_many(APPEND, [(0,)]).map(drop)?)
        },
    ];
    let fixture = fixture_with_two_rows();
    for attempt in attempts {
        let mut attempt_count = 0;
        let options = serializable(5).set_local("app.tenant", "acme");
        let result = fixture.db.transaction_with(options, |tx| {
            attempt_count += 1;
            assert_eq!(tx.query_scalar::<String>("SHOW app.tenant", &[])?, "acme");
            tx.execute(APPEND, &[&2])?;
            if attempt_count < 3 {
                update_concurrently(tx, &fixture)?;
            }
            attempt(tx)
        });
        assert_eq!((result, attempt_count), (Ok(()), 3));
    }
    assert_eq!(read_names(&fixture), ["++++++", "++++++"]);
    assert_eq!(fixture.db.metrics().retries, 12);
    fixture.assert_pool_clean();
}

#[test]
fn serialization_failure_at_commit_is_retried() {
    let fixture = fixture_with_two_rows();
    let mut other_session = fixture.server.connect_admin();
    let (mut conn, mut attempt_count) = (fixture.db.conn().unwrap(), 0);
    let skewed_write = |tx: &mut Tx<'_>| {
        attempt_count += 1;
        read_ids(tx);
        tx.execute(APPEND, &[&1]).unwrap();
        if attempt_count == 1 {
            other_session.batch_execute(
                "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT * FROM items;
                 UPDATE items SET name = 'other' WHERE id = 2; COMMIT",
            )?;
        }
        Ok::<_, Box<dyn StdError>>(())
    };
    conn.transaction_with(serializable(1), skewed_write).unwrap();
    assert_eq!(attempt_count, 2);
    assert_eq!(read_names(&fixture), ["+", "other"]);
}

#[test]
fn transaction_aborted_by_deadlock_is_retried() {
    let fixture = fixture_with_two_rows();
    fixture.db.set_max_open_conns(2);
    let options = TxOptions::new().retries(20).set_local("deadlock_timeout", "20ms");
    let first_locks_held = Barrier::new(2);
    let lock_in_order = |first: i32, second: i32| {
        let mut barrier = Some(&first_locks_held);
        let result = fixture.db.transaction_with(&options, |tx| {
            tx.execute(APPEND, &[&first])?;
            barrier.take().map(Barrier::wait);
            Ok::<_, OpaqueError>(tx.execute(APPEND, &[&second])?)
        });
        assert_eq!(result, Ok(1));
    };
    thread::scope(|scope| {
        scope.spawn(|| lock_in_order(1, 2));
        lock_in_order(2, 1);
    });
    assert_eq!(read_names(&fixture), ["++", "++"]);
    assert!(fixture.db.metrics().retries >= 1);
}

#[test]
fn exhausted_retries_return_last_error() {
    let fixture = fixture_with_two_rows();
    for retries in [0, 2] {
        let mut attempt_count = 0;
        let result = fixture.db.transaction_with(serializable(retries), |tx| {
            attempt_count += 1;
            update_concurrently(tx, &fixture)?;
            tx.execute(APPEND, &[&1])
        });
        let error = assert_sqlstate(result, SqlState::T_R_SERIALIZATION_FAILURE);
        assert_eq!((error.kind(), attempt_count), (ErrorKind::Conflict, retries + 1));
    }
}

#[test]
fn retries_stop_at_deadline() {
    let fixture = fixture_with_two_rows();
    let (result, elapsed) = measure_duration(|| {
        fixture.db.with_timeout(SHORT_TIMEOUT).transaction_with(serializable(u32::MAX), |tx| {
            update_concurrently(tx, &fixture)?;
            tx.execute(APPEND, &[&1])
        })
    });
    let error = result.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Timeout), "{error:?}");
    assert!((SHORT_TIMEOUT..LONG_TIMEOUT / 2).contains(&elapsed), "{elapsed:?}");
    fixture.assert_pool_clean();
}

#[test]
fn non_retryable_error_after_retry_is_returned() {
    let failures: [TxCallback<u64>; 2] =
        [|_| Err(OpaqueError), |tx| Ok(tx.execute(INSERT_ID, &[&1])?)];
    let fixture = fixture_with_two_rows();
    for fail in failures {
        let mut attempt_count = 0;
        let result = fixture.db.transaction_with(serializable(5), |tx| {
            attempt_count += 1;
            if attempt_count > 1 {
                return fail(tx);
            }
            update_concurrently(tx, &fixture)?;
            Ok(tx.execute(APPEND, &[&1])?)
        });
        assert_eq!((result, attempt_count), (Err(OpaqueError), 2));
    }
}

#[test]
fn closure_that_committed_through_client_is_not_retried() {
    let fixture = fixture_with_two_rows();
    let mut attempt_count = 0;
    let result = fixture.db.transaction_with(serializable(5), |tx| {
        attempt_count += 1;
        insert_id(tx, 2 + attempt_count);
        let script = "COMMIT; DO $$ BEGIN RAISE serialization_failure; END $$";
        tx.client().batch_execute(script).map_err(|_| OpaqueError)
    });
    assert_eq!((result, attempt_count), (Err(OpaqueError), 1));
}
