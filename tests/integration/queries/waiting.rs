//! How a handle's timeouts, deadline and cancel tokens limit the wait for a connection.

use std::thread;
use std::time::{Duration, Instant};

use millpond::{Cancel, Db, ErrorKind};

use super::fixture::{Fixture, INSERT_ID, SHORT_TIMEOUT};
use crate::assertions::{LONG_TIMEOUT, assert_contains, assert_error_kind};
use test_support::{TestDb, measure_duration, wait_until};

#[test]
fn earliest_timeout_or_deadline_ends_wait_with_wait_timeout() {
    let fixture = Fixture::new();
    let lease = fixture.db.conn().unwrap();
    let handle_builders: [fn(&Db) -> Db; 6] = [
        |db| db.with_timeout(SHORT_TIMEOUT),
        |db| db.with_deadline(Instant::now() + SHORT_TIMEOUT),
        |db| db.with_wait_timeout(SHORT_TIMEOUT),
        |db| db.with_timeout(SHORT_TIMEOUT).with_timeout(LONG_TIMEOUT),
        |db| {
            db.with_deadline(Instant::now() + SHORT_TIMEOUT)
                .with_deadline(Instant::now() + LONG_TIMEOUT)
        },
        |db| db.with_timeout(SHORT_TIMEOUT).with_wait_timeout(LONG_TIMEOUT),
    ];
    for build_handle in handle_builders {
        let (result, elapsed) =
            measure_duration(|| build_handle(&fixture.db).execute(INSERT_ID, &[&1]));
        let error = assert_error_kind(result, ErrorKind::WaitTimeout);
        assert_contains(&error, &[file!()]);
        assert!(!error.outcome_unknown());
        assert!((SHORT_TIMEOUT..LONG_TIMEOUT / 2).contains(&elapsed), "{elapsed:?}");
    }
    drop(lease);
    fixture.assert_pool_clean();
}

#[test]
fn handle_wait_timeout_overrides_pool_wait_timeout() {
    let Fixture { db, .. } = &Fixture::new();
    db.set_wait_timeout(Duration::from_millis(1));
    let _lease = db.conn().unwrap();
    let error = assert_error_kind(db.begin(), ErrorKind::WaitTimeout);
    assert_contains(&error, &["timed out"]);
    let (result, elapsed) = measure_duration(|| db.with_wait_timeout(SHORT_TIMEOUT).conn());
    let error = assert_error_kind(result, ErrorKind::WaitTimeout);
    assert_contains(&error, &["timed out"]);
    assert!(elapsed >= SHORT_TIMEOUT, "{elapsed:?}");
}

#[test]
fn zero_wait_timeout_connects_but_never_queues() {
    let Fixture { db, .. } = &Fixture::new();
    db.set_max_open_conns(2);
    let non_waiting_db = db.with_wait_timeout(Duration::ZERO);
    let _leases = [non_waiting_db.conn().unwrap(), non_waiting_db.conn().unwrap()];
    let error = assert_error_kind(non_waiting_db.ping(), ErrorKind::WaitTimeout);
    assert_contains(&error, &["no connection is available"]);
    assert_eq!(db.stats().wait_count, 0);
}

#[test]
fn expired_or_cancelled_handle_sends_nothing_and_leaves_parent_usable() {
    let fixture = Fixture::new();
    let (db, cancel) = (&fixture.db, Cancel::new());
    cancel.cancel();
    let round_trips = fixture.count_round_trips(|| {
        let error = assert_error_kind(db.with_timeout(Duration::ZERO).ping(), ErrorKind::Timeout);
        assert_contains(&error, &["deadline"]);
        let error = assert_error_kind(db.with_deadline(Instant::now()).begin(), ErrorKind::Timeout);
        assert_contains(&error, &["deadline"]);
        let with_two_tokens = db.with_cancel(&cancel).with_cancel(&Cancel::new());
        let error = assert_error_kind(with_two_tokens.conn(), ErrorKind::Cancelled);
        assert_contains(&error, &["cancelled"]);
    });
    assert_eq!(round_trips, 0);
    fixture.assert_pool_clean();
}

#[test]
fn max_duration_timeout_is_unlimited() {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    db.with_timeout(Duration::MAX).with_wait_timeout(Duration::MAX).ping().unwrap();
}

#[test]
fn cancel_or_close_from_another_thread_ends_wait() {
    let Fixture { db, .. } = &Fixture::new();
    let _lease = db.conn().unwrap();
    let cancel = Cancel::new();
    thread::scope(|scope| {
        let cancelled = scope.spawn(|| db.with_cancel(&cancel).ping());
        let closed = scope.spawn(|| db.ping());
        wait_until("two callers are queued", || db.metrics().waiting == 2);
        cancel.cancel();
        let error = assert_error_kind(cancelled.join().unwrap(), ErrorKind::Cancelled);
        assert_contains(&error, &["waiting"]);
        db.close();
        let error = assert_error_kind(closed.join().unwrap(), ErrorKind::Closed);
        assert_contains(&error, &["closed"]);
    });
}

#[test]
fn timeout_restarts_per_db_call_and_spans_conn_lifetime() {
    let Fixture { db, .. } = &Fixture::new();
    let db = db.with_timeout(5 * SHORT_TIMEOUT);
    let mut conn = db.conn().unwrap();
    wait_until("the Conn's deadline has passed", || conn.ping().is_err());
    let error = assert_error_kind(conn.ping(), ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    drop(conn);
    db.ping().unwrap();
}
