//! `Db::advisory_lock`. Its pooler and lifetime tests are shared with the listener's.

use std::thread;
use std::time::{Duration, Instant};

use millpond::{Cancel, Db, ErrorKind, Executor, LeaderLock};
use test_support::{FaultProxy, TestDb, wait_until};

use crate::assertions::{
    LONG_TIMEOUT, assert_completes_within, assert_error_contains, assert_error_kind,
};

const KEY: i64 = 42;

fn acquire_lock() -> (TestDb, Db, LeaderLock) {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    let lock = db.advisory_lock(KEY).unwrap();
    (server, db, lock)
}

fn acquire_proxied_lock() -> (TestDb, FaultProxy, LeaderLock) {
    let server = TestDb::new();
    let proxy = FaultProxy::start(server.port());
    let lock = Db::open(&server.url_via_proxy(&proxy)).unwrap().advisory_lock(KEY).unwrap();
    (server, proxy, lock)
}

#[track_caller]
fn assert_lost_within(lock: &mut LeaderLock, timeout: Duration, cause: &str) {
    assert!(assert_completes_within(timeout, || lock.loss_token().wait_timeout(LONG_TIMEOUT)));
    let expected = ["advisory lock 42 is lost", cause];
    assert_error_contains(lock.execute("SELECT 1", &[]), ErrorKind::ConnectionLost, &expected);
}

#[test]
fn lock_excludes_other_sessions_until_dropped_on_another_thread() {
    let (_server, db, lock) = acquire_lock();
    assert!(db.try_advisory_lock(KEY).unwrap().is_none());
    assert!(db.conn().unwrap().try_advisory_lock(KEY).unwrap().is_none());
    assert_eq!(db.stats().in_use, 1);

    let loss_token = lock.loss_token().clone();
    let owner = thread::spawn(move || drop(lock));
    let successor = db.with_timeout(LONG_TIMEOUT).advisory_lock(KEY).unwrap();
    assert!(loss_token.is_cancelled());
    owner.join().unwrap();
    successor.unlock().unwrap();
    assert_eq!((db.stats().in_use, db.metrics().broken_connections), (0, 0));
}

#[test]
fn check_finds_lock_for_extreme_keys() {
    let (_server, db, _lock) = acquire_lock();
    for key in [i64::MIN, -1, 0, 1 << 31, 1 << 32, i64::MAX] {
        db.advisory_lock(key).unwrap().check().unwrap();
    }
}

#[test]
fn guard_runs_queries_and_transactions_on_locked_session() {
    fn count_own_locks(executor: &mut impl Executor) -> millpond::Result<i64> {
        let sql =
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
        executor.query_scalar(sql, &[])
    }

    let (_server, _db, mut lock) = acquire_lock();
    assert_eq!(count_own_locks(&mut lock).unwrap(), 1);
    assert_eq!(lock.transaction(|tx| count_own_locks(tx)).unwrap(), 1);
    lock.run_script("CREATE TEMP TABLE t (n int);".as_bytes()).unwrap();
    let mut tx = lock.begin().unwrap();
    tx.client().batch_execute("INSERT INTO t VALUES (1)").unwrap();
    drop(tx);
    assert!(lock.batch_execute("BEGIN; SELECT 1/0").is_err());
    lock.batch_execute("ROLLBACK").unwrap();
    assert_eq!(lock.query_iter_as::<(i32,)>("TABLE t", &[]).unwrap().count(), 0);
    assert!(!lock.loss_token().is_cancelled());
}

#[test]
fn wait_ends_on_timeout_cancel_and_close() {
    let (_server, db, mut lock) = acquire_lock();
    let (timeout, cancel) = (Duration::from_millis(500), Cancel::new());
    db.ping().unwrap();
    let result = assert_completes_within(timeout, || db.with_timeout(timeout).advisory_lock(KEY));
    assert_error_contains(result, ErrorKind::Timeout, &["advisory lock 42"]);

    for expected in [ErrorKind::Cancelled, ErrorKind::Closed] {
        let db = if expected == ErrorKind::Closed { db.clone() } else { db.with_cancel(&cancel) };
        thread::scope(|scope| {
            let waiter = scope.spawn(|| db.advisory_lock(KEY));
            wait_until("the waiter has a connection", || db.loans().len() == 2);
            if expected == ErrorKind::Closed {
                db.close()
            } else {
                cancel.cancel()
            }
            assert_error_kind(
                assert_completes_within(Duration::ZERO, || waiter.join().unwrap()),
                expected,
            );
        });
    }
    lock.check().unwrap();
}

#[test]
fn deadline_of_call_keeps_lock() {
    let server = TestDb::new();
    let config = server.url().parse::<millpond::Config>().unwrap().cancel_grace(LONG_TIMEOUT);
    let mut lock = Db::open_with(config).unwrap().advisory_lock(KEY).unwrap();
    lock.set_deadline(Some(Instant::now() + Duration::from_millis(100)));
    assert_error_kind(lock.execute("SELECT pg_sleep(60)", &[]), ErrorKind::Timeout);
    assert_error_kind(lock.check(), ErrorKind::Timeout);
    lock.set_deadline(None);
    lock.check().unwrap();
}

#[test]
fn terminated_backend_is_reported_and_frees_slot() {
    let (server, db, mut lock) = acquire_lock();
    server.terminate_backends();
    assert_lost_within(&mut lock, Duration::ZERO, "57P01");
    assert_eq!(db.stats().open_connections, 0);
    assert_error_kind(lock.unlock(), ErrorKind::ConnectionLost);
}

#[test]
fn terminated_backend_is_reported_during_open_transaction() {
    let (server, _db, mut lock) = acquire_lock();
    let loss_token = lock.loss_token().clone();
    let mut tx = lock.begin().unwrap();
    tx.execute("SELECT 1", &[]).unwrap();
    server.terminate_backends();
    assert!(assert_completes_within(Duration::ZERO, || loss_token.wait_timeout(LONG_TIMEOUT)));
    assert_error_kind(tx.commit(), ErrorKind::ConnectionLost);
}

#[test]
fn silent_network_is_reported() {
    let (_server, proxy, mut lock) = acquire_proxied_lock();
    proxy.pause();
    assert_lost_within(&mut lock, Duration::from_secs(6), "no response");
}

#[test]
fn call_during_stalled_check_ends_at_deadline() {
    let (_server, proxy, mut lock) = acquire_proxied_lock();
    proxy.drop_responses();
    proxy.start_recording();
    wait_until("a check is sent", || !proxy.recorded_bytes().is_empty());
    let timeout = Duration::from_millis(50);
    lock.set_deadline(Some(Instant::now() + timeout));
    assert_error_kind(assert_completes_within(timeout, || lock.ping()), ErrorKind::Timeout);
    assert_completes_within(Duration::ZERO, || drop(lock));
}

#[test]
fn unlock_by_own_sql_fails_next_call() {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    server.execute("CREATE TABLE t (); CREATE VIEW hidden AS SELECT pg_advisory_unlock(42)");
    for sql in ["SELECT pg_advisory_unlock_all()", "DISCARD ALL", "TABLE hidden"] {
        let mut lock = db.advisory_lock(KEY).unwrap();
        lock.batch_execute(sql).unwrap();
        let result = lock.execute("INSERT INTO t DEFAULT VALUES", &[]);
        assert_error_contains(result, ErrorKind::ConnectionLost, &["released it"]);
    }
    assert_eq!(server.query_scalar::<i64>("SELECT count(*) FROM t"), 0);
}

#[test]
fn unlock_by_own_sql_is_reported_without_further_call() {
    let (_server, _db, mut lock) = acquire_lock();
    lock.batch_execute("SELECT pg_advisory_unlock_all()").unwrap();
    assert_lost_within(&mut lock, Duration::from_secs(1), "released it");
}
