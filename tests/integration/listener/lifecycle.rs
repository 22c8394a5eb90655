use std::thread;
use std::time::Duration;

use millpond::{Cancel, Db, ErrorKind};
use test_support::{FaultProxy, TestDb, logs, process, run_in_subprocess, wait_until};

use super::{assert_subscribed, start_listener};
use crate::assertions::{LONG_TIMEOUT, assert_completes_within, assert_error_kind};

#[derive(Clone, Copy, Debug)]
enum ConnectionState {
    Idle,
    AwaitingResponse,
    Reconnecting,
}

#[test]
fn cancel_close_and_drop_end_listener_immediately_in_every_state() {
    use ConnectionState::{AwaitingResponse, Idle, Reconnecting};

    let server = TestDb::new();
    for state in [Idle, AwaitingResponse, Reconnecting] {
        for expected in [Some(ErrorKind::Cancelled), Some(ErrorKind::Closed), None] {
            let (proxy, cancel) = (FaultProxy::start(server.port()), Cancel::new());
            let db = Db::open(&server.url_via_proxy(&proxy)).unwrap();
            let listener = db.with_cancel(&cancel).listen(&["jobs"]).unwrap();
            match state {
                Idle => {}
                AwaitingResponse => {
                    proxy.pause_after("LISTEN");
                    proxy.close_all();
                    let count =
                        || server.count_backends_where("query LIKE 'LISTEN%' AND state = 'idle'");
                    wait_until("LISTEN is sent again", || db.metrics().dials == 2 && count() > 0);
                }
                Reconnecting => {
                    proxy.reject_connections();
                    proxy.close_all();
                    wait_until("the connection is closed", || db.loans().is_empty());
                }
            }
            assert_completes_within(Duration::ZERO, || {
                let Some(expected) = expected else { return drop(listener) };
                thread::scope(|scope| {
                    let blocked = scope.spawn(|| listener.recv());
                    assert_eq!(listener.recv_timeout(Duration::from_millis(20)).unwrap(), None);
                    if expected == ErrorKind::Closed {
                        db.close()
                    } else {
                        cancel.cancel()
                    }
                    assert_error_kind(blocked.join().unwrap(), expected);
                });
                assert!(listener.receiver().recv().is_err(), "{state:?}");
                assert_error_kind(listener.listen("mail"), expected);
                db.close_and_wait(LONG_TIMEOUT).unwrap();
            });
            assert!(db.loans().is_empty(), "{state:?}");
            drop(proxy);
            wait_until("the backend exits", || server.count_backends() == 0);
        }
    }
}

#[test]
fn close_ends_sole_reader_and_close_and_wait_returns() {
    let (_server, db, listener) = start_listener();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| listener.recv());
        db.ping().unwrap();
        assert_completes_within(Duration::ZERO, || db.close_and_wait(LONG_TIMEOUT)).unwrap();
        assert_error_kind(blocked.join().unwrap(), ErrorKind::Closed);
    });
    assert_error_kind(db.listen(&["jobs"]), ErrorKind::Closed);
}

#[test]
fn listener_counts_towards_max_open_and_timeout_limits_its_wait() {
    let (_server, db, listener) = start_listener();
    db.set_max_open_conns(1);
    assert_eq!(db.stats().in_use, 1);
    let timeout = Duration::from_millis(50);
    let result = assert_completes_within(timeout, || db.with_timeout(timeout).listen(&["jobs"]));
    assert_error_kind(result, ErrorKind::WaitTimeout);
    drop(listener);
    assert_eq!(db.stats().in_use, 0);
}

#[test]
fn listener_and_leader_lock_outlive_timeout_lifetime_and_leak_threshold() {
    let (server, logs) = (TestDb::new(), logs::capture());
    let limit = Duration::from_secs(1);
    let db = Db::open(&server.url()).unwrap();
    db.set_conn_max_lifetime(limit);
    db.set_leak_threshold(limit);
    let listener = db.with_timeout(limit).listen(&["jobs"]).unwrap();
    let mut lock = db.with_timeout(limit).advisory_lock(1).unwrap();
    let (_conn, line) = (db.conn().unwrap(), line!());

    let find_warnings = || logs.find_lines(&format!("leak: held by {}", file!()));
    wait_until("the later lease is reported", || !find_warnings().is_empty());
    assert!(find_warnings().iter().all(|warning| warning.text.contains(&format!(":{line} "))));
    listener.listen("mail").unwrap();
    assert_subscribed(&server, &listener, "jobs");
    lock.batch_execute("SELECT pg_sleep(1.1)").unwrap();
}

#[test]
fn dropped_listeners_and_leader_locks_leak_no_descriptor() {
    run_in_subprocess(
        |_| {},
        || {
            let server = TestDb::new();
            let db = Db::open(&server.url()).unwrap();
            db.set_max_idle_conns(0);
            let run_cycle = || drop((db.listen(&["jobs"]).unwrap(), db.advisory_lock(1).unwrap()));
            run_cycle();
            let descriptor_count = process::descriptor_count();
            (0..10).for_each(|_| run_cycle());
            wait_until("the descriptors are closed", || {
                process::descriptor_count() <= descriptor_count
            });
        },
    );
}
