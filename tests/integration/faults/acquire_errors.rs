//! The errors returned when a connection cannot be acquired.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use millpond::{Cancel, Db, Error, ErrorKind};

use super::{ExecutionPath, FaultFixture, SHORT_TIMEOUT};
use crate::assertions::{
    LONG_TIMEOUT, assert_completes_within, assert_contains, assert_error_contains,
    assert_error_kind,
};
use test_support::{Cluster, FaultProxy, Role, TestDb, logs, wait_until};

#[test]
fn invalid_password_database_or_port_fails_immediately_without_exposing_password() {
    let (server, logs) = (TestDb::new(), logs::capture());
    let role = server.create_role();
    let invalid = Role { name: role.name.clone(), password: format!("{}_wrong", role.password) };
    let closed = FaultProxy::start(server.port());
    closed.reject_connections();
    let valid = server.url_for_role(&role);
    for (url, cause) in [
        (server.url_for_role(&invalid), "28P01"),
        (format!("{valid}_missing"), "3D000"),
        (format!("{valid}?port={}", closed.port()), "refused"),
    ] {
        let db = Db::open(&url).unwrap();
        for path in [ExecutionPath::Db, ExecutionPath::Conn, ExecutionPath::Tx] {
            let result =
                assert_completes_within(Duration::ZERO, || path.execute(&db, "SELECT 1", &[]));
            let error = assert_error_kind(result, ErrorKind::Connect);
            assert_contains(&error, &[cause]);
            assert!(!error.outcome_unknown());
            assert!(!format!("{error} {error:?} {db:?}").contains(&role.password));
        }
        assert_eq!((db.stats().open_connections, db.metrics().failed_dials), (0, 3));
    }
    assert_eq!(logs.find_lines(&role.password).len(), 0);
}

#[test]
fn callers_queue_for_open_connections_at_server_connection_limit() {
    let cluster = Cluster::builder().set("max_connections", "6").start();
    let db = Db::open(&cluster.url()).unwrap();
    thread::scope(|scope| {
        for path in ExecutionPath::ALL.into_iter().cycle().take(50) {
            let db = &db;
            scope.spawn(move || {
                for _ in 0..4 {
                    path.execute(db, "SELECT pg_sleep(0.01)", &[]).unwrap();
                }
            });
        }
    });
    let metrics = db.metrics();
    assert!(metrics.dials <= 6 && (1..60).contains(&metrics.failed_dials), "{metrics:?}");
}

#[test]
fn wait_error_lists_counts_connect_error_and_lease_owners() {
    let fixture = FaultFixture::new();
    let db = &fixture.db;
    db.set_max_open_conns(3);
    fixture.proxy.reject_connections();
    assert_error_kind(db.ping(), ErrorKind::Connect);
    fixture.proxy.accept_connections();

    let (_conn, conn_line) = (db.conn().unwrap(), line!());
    let (_tx, tx_line) = (db.begin().unwrap(), line!());
    let assert_wait_error =
        |kind: ErrorKind, wait: &str, call: &(dyn Fn() -> Result<(), Error> + Sync)| {
            let result = thread::scope(|scope| scope.spawn(call).join().unwrap());
            let error = assert_error_kind(result, kind);
            assert_contains(
                &error,
                &[wait, "3 of 3 open, 3 in use, 0 idle", "last connection error", "refused"],
            );
            assert!(
                !error.to_string().contains("possible deadlock") && !error.outcome_unknown(),
                "{error}"
            );
            error
        };
    let row_callback = |_| {
        let cancel = Cancel::new();
        let cancelled = || {
            thread::scope(|scope| {
                let call = scope.spawn(|| db.with_cancel(&cancel).ping());
                wait_until("the caller queues", || db.metrics().waiting == 1);
                cancel.cancel();
                call.join().unwrap()
            })
        };
        let (timeout_kind, waited) = (ErrorKind::WaitTimeout, "after waiting");
        let mut errors = vec![
            assert_wait_error(timeout_kind, waited, &|| db.with_timeout(SHORT_TIMEOUT).ping()),
            assert_wait_error(timeout_kind, waited, &|| {
                db.with_deadline(Instant::now() + SHORT_TIMEOUT).conn().map(drop)
            }),
            assert_wait_error(timeout_kind, waited, &|| {
                db.with_wait_timeout(SHORT_TIMEOUT).begin().map(drop)
            }),
            assert_wait_error(timeout_kind, "0s", &|| db.with_wait_timeout(Duration::ZERO).ping()),
            assert_wait_error(ErrorKind::Cancelled, waited, &cancelled),
        ];
        db.set_wait_timeout(SHORT_TIMEOUT);
        errors.push(assert_wait_error(timeout_kind, waited, &|| db.ping()));
        std::ops::ControlFlow::Break(errors)
    };
    let (errors, rows_line) = (db.for_each_row_while("SELECT 1", &[], row_callback), line!());

    for error in errors.unwrap().unwrap() {
        for line in [conn_line, tx_line, rows_line] {
            assert_contains(&error, &[&format!("{}:{line} for ", file!())]);
        }
    }
    assert_eq!(db.metrics().wait_timeouts, 5);
}

#[test]
fn deadlocked_nested_acquire_error_names_callers_own_lease() {
    let fixture = FaultFixture::new();
    fixture.db.set_max_open_conns(2);
    let barrier = Barrier::new(2);
    let acquire_nested = || {
        let (_tx, line) = (fixture.db.begin().unwrap(), line!());
        barrier.wait();
        let result = fixture.db.with_wait_timeout(SHORT_TIMEOUT).ping();
        barrier.wait();
        let own = format!("this thread already holds a connection ({}:{line} for ", file!());
        assert_error_contains(result, ErrorKind::WaitTimeout, &[&own]);
    };
    thread::scope(|scope| {
        scope.spawn(acquire_nested);
        acquire_nested();
    });
}

#[test]
fn acquire_beyond_max_waiters_fails_immediately_as_overloaded() {
    let fixture = FaultFixture::new();
    let db = fixture.db.with_timeout(LONG_TIMEOUT);
    db.set_max_open_conns(1);
    db.set_max_waiters(1);
    let held = db.conn().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| db.ping());
        wait_until("the caller queues", || db.metrics().waiting == 1);
        for path in ExecutionPath::ALL {
            let result =
                assert_completes_within(Duration::ZERO, || path.execute(&db, "SELECT 1", &[]));
            assert_error_kind(result, ErrorKind::Overloaded);
        }
        drop(held);
        waiter.join().unwrap().unwrap();
    });
    assert_eq!((db.metrics().overload_refusals, db.stats().wait_count), (6, 1));
}

#[test]
fn waiter_given_broken_connection_keeps_queue_position() {
    let fixture = FaultFixture::new();
    let db = &fixture.db;
    db.set_max_open_conns(1);
    let held = db.conn().unwrap();
    thread::scope(|scope| {
        for index in 0..3 {
            scope.spawn(move || db.execute(super::INSERT, &[&index.to_string()]).unwrap());
            wait_until("the caller queues", || db.metrics().waiting == index + 1);
        }
        fixture.server.terminate_backends();
        drop(held);
    });
    let order = "SELECT string_agg(note, '' ORDER BY ctid) FROM notes";
    assert_eq!(fixture.server.query_scalar::<String>(order), "012");
}

#[test]
fn metrics_separate_connect_time_from_wait_time() {
    let fixture = FaultFixture::new();
    fixture.db.set_max_open_conns(1);
    fixture.proxy.delay_responses(SHORT_TIMEOUT);
    let held = fixture.db.conn().unwrap();
    assert!(fixture.db.metrics().connect_time.p50 > SHORT_TIMEOUT);
    assert_eq!(
        (fixture.db.stats().wait_count, fixture.db.metrics().wait_time.p99),
        (0, Duration::ZERO)
    );

    assert_error_kind(fixture.db.with_wait_timeout(SHORT_TIMEOUT).ping(), ErrorKind::WaitTimeout);
    drop(held);
    assert!(fixture.db.stats().wait_duration >= SHORT_TIMEOUT);
    assert_eq!(fixture.db.metrics().connect_time.count, 1);
}
