//! The advisory-lock guard.

use std::thread;
use std::time::Instant;

use millpond::{Cancel, Conn, ErrorKind};

use crate::assertions::{LONG_TIMEOUT, assert_contains, assert_error_kind};
use crate::queries::fixture::{
    Fixture, assert_panics, insert_id, panic_in_callback, short_deadline,
};
use test_support::wait_until;

const KEY: i64 = 7;

fn acquire_two_conns(fixture: &Fixture) -> (Conn, Conn) {
    fixture.db.set_max_open_conns(0);
    (fixture.db.conn().unwrap(), fixture.db.conn().unwrap())
}

fn is_lock_free(conn: &mut Conn, key: i64) -> bool {
    conn.try_advisory_lock(key).unwrap().is_some()
}

fn wait_until_lock_is_polled(fixture: &Fixture) {
    let polling = "query LIKE '%pg_try_advisory_lock%'";
    wait_until("the other session polls the lock", || {
        fixture.server.count_backends_where(polling) == 1
    });
}

#[test]
fn advisory_lock_excludes_other_sessions_until_unlocked() {
    let fixture = Fixture::new();
    let (mut owner, mut other_session) = acquire_two_conns(&fixture);
    for key in [0, -1, i64::MIN, i64::MAX] {
        let mut lock = owner.advisory_lock(key).unwrap();
        lock.transaction(|tx| tx.ping()).unwrap();
        assert!(is_lock_free(&mut lock, key), "an advisory lock must be reentrant");
        assert!(!is_lock_free(&mut other_session, key) && is_lock_free(&mut other_session, KEY));
        lock.unlock().unwrap();
        assert!(is_lock_free(&mut other_session, key));
    }
}

#[test]
fn advisory_lock_is_released_on_panic_after_deadline_and_with_conn() {
    let fixture = Fixture::new();
    let (mut owner, mut other_session) = acquire_two_conns(&fixture);
    assert_panics::<()>(|| {
        let _lock = owner.advisory_lock(KEY).unwrap();
        panic_in_callback()
    });
    assert!(is_lock_free(&mut other_session, KEY));

    owner.advisory_lock(KEY).unwrap().set_deadline(Some(Instant::now()));
    assert!(is_lock_free(&mut other_session, KEY));

    owner.set_deadline(None);
    std::mem::forget(owner.advisory_lock(KEY).unwrap());
    drop(owner);
    assert!(is_lock_free(&mut other_session, KEY));
    assert_eq!(fixture.db.stats().open_connections, 2);
}

#[test]
fn failed_unlock_closes_connection_and_releases_lock() {
    let fixture = Fixture::new();
    let (mut owner, mut other_session) = acquire_two_conns(&fixture);
    let mut lock = owner.advisory_lock(KEY).unwrap();
    lock.batch_execute("BEGIN; SELECT 1 / 0").unwrap_err();
    lock.unlock().unwrap_err();
    wait_until("the lock is free", || is_lock_free(&mut other_session, KEY));
    owner.ping().unwrap_err();
}

#[test]
fn calls_on_lock_guard_fail_after_connection_loss() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    let mut lock = conn.advisory_lock(KEY).unwrap();
    fixture.server.terminate_backends();
    let error = assert_error_kind(lock.ping(), ErrorKind::ConnectionLost);
    assert_contains(&error, &["terminating"]);
    let error = assert_error_kind(lock.transaction(|tx| tx.ping()), ErrorKind::ConnectionLost);
    assert_contains(&error, &["terminating"]);
    let error = assert_error_kind(lock.unlock(), ErrorKind::ConnectionLost);
    assert_contains(&error, &["terminating"]);
}

#[test]
fn lock_waiter_does_not_deadlock_with_create_index_concurrently() {
    let fixture = Fixture::new();
    let (mut owner, mut other_session) = acquire_two_conns(&fixture);
    owner.set_deadline(Some(Instant::now() + LONG_TIMEOUT));
    thread::scope(|scope| {
        let mut lock = owner.advisory_lock(KEY).unwrap();
        insert_id(&mut *lock, 1);
        scope.spawn(|| {
            let mut lock = other_session.advisory_lock(KEY).unwrap();
            lock.batch_execute("DROP INDEX by_name").unwrap();
        });
        wait_until_lock_is_polled(&fixture);
        lock.batch_execute("CREATE INDEX CONCURRENTLY by_name ON items (name)").unwrap();
    });
}

#[test]
fn deadline_or_cancel_ends_advisory_lock_wait() {
    let fixture = Fixture::new();
    let (mut owner, mut other_session) = acquire_two_conns(&fixture);
    let mut lock = owner.advisory_lock(KEY).unwrap();
    insert_id(&mut *lock, 1);
    for deadline in [Some(Instant::now()), short_deadline()] {
        other_session.set_deadline(deadline);
        let error = assert_error_kind(other_session.advisory_lock(KEY), ErrorKind::Timeout);
        assert_contains(&error, &["advisory lock 7"]);
    }
    drop(other_session);

    let cancel = Cancel::new();
    let mut other_session = fixture.db.with_cancel(&cancel).conn().unwrap();
    let waiter = thread::spawn(move || other_session.advisory_lock(KEY).map(drop));
    wait_until_lock_is_polled(&fixture);
    cancel.cancel();
    let error = assert_error_kind(waiter.join().unwrap(), ErrorKind::Cancelled);
    assert_contains(&error, &["advisory lock 7"]);
}
