//! Deadlines and cancellation against a responsive server.

use std::thread;
use std::time::{Duration, Instant};

use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Cancel, Db, Error, ErrorKind, Result};

use super::{
    ExecutionPath, FaultFixture, INSERT, MEDIUM_TIMEOUT, SHORT_TIMEOUT, SLEEP_QUERY,
    UNBOUNDED_QUERY,
};
use super::{for_each_path, get_backend_pid, open_idle_connections};
use crate::assertions::{
    GRACE_PERIOD, LONG_TIMEOUT, assert_completes_within, assert_contains, assert_error_kind,
};
use test_support::wait_until;

/// Returns the result of `call`, and asserts that the pool's only connection stays open and idle.
///
/// On a loaded machine the server can exceed the grace period, so `call` has four attempts.
#[track_caller]
fn assert_connection_reused<T>(fixture: &FaultFixture, mut call: impl FnMut() -> T) -> T {
    for _ in 0..4 {
        let before = get_backend_pid(&fixture.db);
        let result = call();
        wait_until("no statement is running", || {
            fixture.server.count_backends_where("state <> 'idle'") == 0
        });
        if get_backend_pid(&fixture.db) == before {
            return result;
        }
    }
    panic!("the connection was replaced in all 4 attempts");
}

#[test]
fn expired_deadline_cancels_statement_and_keeps_connection() {
    let fixture = FaultFixture::new();
    let db_with_timeout = fixture.db.with_timeout(SHORT_TIMEOUT);
    for path in ExecutionPath::ALL {
        let slow = "INSERT INTO notes SELECT 'late' FROM pg_sleep(600)";
        let call =
            || assert_completes_within(SHORT_TIMEOUT, || path.execute(&db_with_timeout, slow, &[]));
        let error = assert_error_kind(assert_connection_reused(&fixture, call), ErrorKind::Timeout);
        assert!(!error.outcome_unknown(), "{path:?}: {error}");
    }
    assert_eq!(fixture.count_notes("late"), 0);
}

#[test]
fn cancel_from_another_thread_stops_statement_and_keeps_connection() {
    let fixture = FaultFixture::new();
    for path in ExecutionPath::ALL {
        let result = assert_connection_reused(&fixture, || {
            let cancel = Cancel::new();
            let db = fixture.db.with_cancel(&cancel);
            fixture.run_during_sleep(|| cancel.cancel(), || path.execute(&db, SLEEP_QUERY, &[]))
        });
        let error = result.unwrap_err();
        assert_contains(&error, &["the call was cancelled", "57014"]);
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{path:?}");
        assert!(!error.outcome_unknown(), "{path:?}: {error}");
    }
    assert_eq!(fixture.db.metrics().statement_timeouts, 0);
}

#[test]
fn slow_row_callback_times_out_and_keeps_connection() {
    fn consume_slowly<T>(_: T) -> Result<()> {
        thread::sleep(Duration::from_millis(5));
        Ok(())
    }
    let fixture = FaultFixture::new();
    let calls: [fn(&Db) -> Result<()>; 3] = [
        |db| db.for_each_row(UNBOUNDED_QUERY, &[], consume_slowly),
        |db| db.conn()?.for_each_row(UNBOUNDED_QUERY, &[], consume_slowly),
        |db| db.transaction(|tx| tx.for_each_row(UNBOUNDED_QUERY, &[], consume_slowly)),
    ];
    for call in calls {
        let call = || {
            assert_completes_within(SHORT_TIMEOUT, || call(&fixture.db.with_timeout(SHORT_TIMEOUT)))
        };
        let error = assert_error_kind(assert_connection_reused(&fixture, call), ErrorKind::Timeout);
        assert!(!error.outcome_unknown(), "{error}");
    }
}

#[test]
fn slow_row_consumer_on_driver_client_times_out() {
    let fixture = FaultFixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.set_deadline(Some(Instant::now() + SHORT_TIMEOUT));
    let result = assert_completes_within(SHORT_TIMEOUT, || {
        conn.client().query_raw(UNBOUNDED_QUERY, [0; 0])?.for_each(|_| {
            thread::sleep(Duration::from_millis(5));
            Ok(())
        })
    });
    assert_error_kind(result.map_err(Error::from), ErrorKind::Timeout);
    wait_until("no statement is running", || {
        fixture.server.count_backends_where("state <> 'idle'") == 0
    });
    drop(conn);
    fixture.assert_pool_usable();
}

#[test]
fn continuous_server_output_does_not_extend_deadline() {
    let fixture = FaultFixture::with_idle_connection();
    let notices = "DO $$ BEGIN LOOP RAISE NOTICE ''; PERFORM pg_sleep(0.001); END LOOP; END $$";
    for path in [ExecutionPath::Db, ExecutionPath::Raw] {
        for sql in [UNBOUNDED_QUERY, notices] {
            fixture.assert_pool_usable();
            let db_with_timeout = fixture.db.with_timeout(SHORT_TIMEOUT);
            assert_error_kind(
                assert_completes_within(SHORT_TIMEOUT, || path.execute(&db_with_timeout, sql, &[])),
                ErrorKind::Timeout,
            );
        }
    }
}

#[test]
fn ignored_cancel_closes_connection_with_unknown_outcome() {
    let fixture = FaultFixture::with_idle_connection();
    let uncancellable_sql = "DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(600);
        EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$";
    let result = assert_completes_within(MEDIUM_TIMEOUT, || {
        fixture.db.with_timeout(MEDIUM_TIMEOUT).execute(uncancellable_sql, &[])
    });
    assert!(assert_error_kind(result, ErrorKind::Timeout).outcome_unknown());
    assert_eq!(fixture.db.stats().open_connections, 0);
    fixture.server.terminate_backends();
}

#[test]
fn expired_deadline_sends_nothing_and_keeps_connection() {
    let fixture = FaultFixture::new();
    assert_connection_reused(&fixture, || {
        let mut conn = fixture.db.conn().unwrap();
        conn.set_deadline(Some(Instant::now()));
        assert_error_kind(conn.execute(INSERT, &[&"late"]), ErrorKind::Timeout);
        let client = conn.client();
        for pause in [Duration::ZERO, GRACE_PERIOD + SHORT_TIMEOUT] {
            thread::sleep(pause);
            let rejected = client.execute(INSERT, &[&"late"]).map_err(Error::from);
            assert!(!assert_error_kind(rejected, ErrorKind::Timeout).outcome_unknown());
        }
        conn.set_deadline(None);
        conn.ping().unwrap();

        let mut tx = conn.begin().unwrap();
        tx.execute(INSERT, &[&"late"]).unwrap();
        tx.set_deadline(Some(Instant::now()));
        assert!(!assert_error_kind(tx.commit(), ErrorKind::Timeout).outcome_unknown());
    });
    assert_eq!(fixture.count_notes("late"), 0);
}

#[test]
fn driver_commit_after_cancel_ends_transaction_without_committing() {
    let fixture = FaultFixture::new();
    let cancel = Cancel::new();
    let mut conn = fixture.db.with_cancel(&cancel).conn().unwrap();
    let mut raw = conn.client().transaction().unwrap();
    raw.execute(INSERT, &[&"late"]).unwrap();
    cancel.cancel();
    assert_error_kind(raw.commit().map_err(Error::from), ErrorKind::Cancelled);
    wait_until("the transaction is ended", || fixture.server.count_backends() == 0);
    assert_eq!(fixture.count_notes("late"), 0);
}

#[test]
fn delayed_cancel_request_never_cancels_next_statement() {
    for_each_path(|path| {
        let fixture = FaultFixture::new();
        fixture.db.set_max_open_conns(1);
        // The first delay ends within the grace period, and the second after it.
        for cancel_delay in [GRACE_PERIOD / 2, GRACE_PERIOD * 2] {
            fixture.proxy.delay_cancel_requests(cancel_delay);
            let before = fixture.proxy.cancel_request_count();
            wait_until("a cancel request is sent", || {
                fixture.db.ping().unwrap();
                _ = path.execute(
                    &fixture.db.with_timeout(SHORT_TIMEOUT),
                    "SELECT pg_sleep(0.15)",
                    &[],
                );
                fixture.proxy.cancel_request_count() > before
            });
            fixture.db.execute("SELECT pg_sleep($1)", &[&cancel_delay.as_secs_f64()]).unwrap();
        }
    });
}

#[test]
fn statement_completed_before_cancel_request_succeeds() {
    let (fixture, cancel) = (FaultFixture::new(), Cancel::new());
    let mut blocker = fixture.server.connect_admin();
    blocker.batch_execute("SELECT pg_advisory_lock(1)").unwrap();
    // A long grace period lets the test control whether the statement or the cancel completes
    // first.
    let config = fixture.server.url_via_proxy(&fixture.proxy).parse::<millpond::Config>().unwrap();
    let db = Db::open_with(config.cancel_grace(LONG_TIMEOUT)).unwrap().with_cancel(&cancel);
    fixture.proxy.delay_cancel_requests(MEDIUM_TIMEOUT);
    thread::scope(|scope| {
        let blocked = "INSERT INTO notes SELECT 'committed' FROM pg_advisory_xact_lock(1)";
        let call = scope.spawn(|| db.execute(blocked, &[]));
        wait_until("the statement waits for the lock", || {
            fixture.server.count_backends_where("wait_event = 'advisory'") == 1
        });
        cancel.cancel();
        wait_until("the cancel request is sent", || fixture.proxy.cancel_request_count() == 1);
        drop(blocker);
        assert_eq!(call.join().unwrap().unwrap(), 1);
    });
    assert_eq!((fixture.count_notes("committed"), db.stats().idle), (1, 1));
}

#[test]
fn cancel_token_has_no_effect_after_release() {
    let (fixture, cancel) = (FaultFixture::new(), Cancel::new());
    fixture.db.with_cancel(&cancel).conn().unwrap().ping().unwrap();
    cancel.cancel();
    fixture.db.execute("SELECT pg_sleep(0.05)", &[]).unwrap();
    assert_eq!((fixture.proxy.connection_count(), fixture.proxy.cancel_request_count()), (1, 0));
}

#[test]
fn concurrent_timeouts_keep_backend_count_within_max_open() {
    let fixture = FaultFixture::new();
    fixture.db.set_max_open_conns(4);
    open_idle_connections(&fixture.db, 4);
    let short_timeout_db = fixture.db.with_timeout(Duration::from_millis(10));
    let is_finished = || fixture.db.metrics().statement_timeouts >= 100;
    let mut max_backend_count = 0;
    thread::scope(|scope| {
        for path in ExecutionPath::ALL.into_iter().cycle().take(20) {
            let short_timeout_db = &short_timeout_db;
            scope.spawn(move || {
                while !is_finished() {
                    let kind = path.execute(short_timeout_db, SLEEP_QUERY, &[]).unwrap_err().kind();
                    assert!(
                        matches!(kind, ErrorKind::Timeout | ErrorKind::WaitTimeout),
                        "{kind:?}"
                    );
                }
            });
        }
        while !is_finished() {
            max_backend_count = max_backend_count.max(fixture.server.count_backends());
        }
    });
    // A connection is closed only if machine load makes the server exceed the grace period.
    let closed_count = fixture.db.metrics().broken_connections as usize;
    assert!(
        closed_count <= 12 && max_backend_count <= 4 + closed_count,
        "{max_backend_count} backends, {closed_count} connections closed"
    );
    wait_until("no statement is running", || fixture.count_sleeping_backends() == 0);
}

#[test]
fn server_statement_timeout_returns_timeout_and_keeps_connection() {
    let fixture =
        FaultFixture::with_config(|config| config.statement_timeout(Duration::from_millis(300)));
    let before = get_backend_pid(&fixture.db);
    for path in [ExecutionPath::Db, ExecutionPath::Tx] {
        assert!(
            !assert_error_kind(path.execute(&fixture.db, SLEEP_QUERY, &[]), ErrorKind::Timeout)
                .outcome_unknown()
        );
    }
    assert_eq!(
        (get_backend_pid(&fixture.db), fixture.db.metrics().statement_timeouts),
        (before, 2)
    );
}
