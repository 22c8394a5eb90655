//! Starting, resetting and closing a `Db`, also inside async code.

use std::thread;
use std::time::Duration;

use millpond::{Cancel, Db, Error, ErrorKind};

use super::{ExecutionPath, FaultFixture, INSERT, MEDIUM_TIMEOUT, SHORT_TIMEOUT, SLEEP_QUERY};
use super::{get_backend_pid, open_idle_connections};
use crate::assertions::{
    LONG_TIMEOUT, assert_completes_within, assert_contains, assert_error_contains,
    assert_error_kind,
};
use test_support::{Cluster, Role, TestDb, wait_until};

#[test]
fn wait_until_ready_succeeds_once_stopped_server_starts() {
    let cluster = Cluster::start();
    cluster.stop_immediately();
    let db = Db::open(&cluster.url()).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| db.wait_until_ready(LONG_TIMEOUT));
        wait_until("three connection attempts fail", || db.metrics().failed_dials >= 3);
        cluster.start_stopped();
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn wait_until_ready_fails_immediately_on_invalid_credentials() {
    let server = TestDb::new();
    let invalid = Role { password: "wrong".into(), ..server.create_role() };
    for (url, code) in
        [(server.url_for_role(&invalid), "28P01"), (server.url() + "_missing", "3D000")]
    {
        let db = Db::open(&url).unwrap();
        assert_error_contains(db.wait_until_ready(LONG_TIMEOUT), ErrorKind::Connect, &[code]);
        assert_eq!(db.metrics().failed_dials, 1);
    }
}

#[test]
fn wait_until_ready_times_out_with_last_connect_error() {
    let fixture = FaultFixture::new();
    fixture.proxy.reject_connections();
    let result =
        assert_completes_within(MEDIUM_TIMEOUT, || fixture.db.wait_until_ready(MEDIUM_TIMEOUT));
    assert_error_contains(result, ErrorKind::WaitTimeout, &["not ready", "refused"]);

    fixture.proxy.accept_connections();
    fixture.proxy.pause();
    assert_error_kind(
        assert_completes_within(SHORT_TIMEOUT, || fixture.db.wait_until_ready(SHORT_TIMEOUT)),
        ErrorKind::WaitTimeout,
    );
    let cancel = Cancel::new();
    cancel.cancel();
    assert_error_kind(
        fixture.db.with_cancel(&cancel).wait_until_ready(LONG_TIMEOUT),
        ErrorKind::Cancelled,
    );
}

#[test]
fn min_idle_is_restored_after_reset_and_outage() {
    let fixture = FaultFixture::new();
    let has_min_idle =
        |connect_count| fixture.db.stats().idle == 3 && fixture.db.metrics().dials == connect_count;
    fixture.db.set_min_idle_conns(3);
    wait_until("three connections are idle", || has_min_idle(3));

    fixture.proxy.reject_connections();
    fixture.db.reset();
    wait_until("a connection attempt fails", || fixture.db.metrics().failed_dials > 0);
    fixture.proxy.accept_connections();
    wait_until("three new connections are idle", || {
        has_min_idle(6) && fixture.server.count_backends() == 3
    });
}

#[test]
fn reset_closes_idle_connections_immediately_and_leased_ones_on_release() {
    let fixture = FaultFixture::new();
    open_idle_connections(&fixture.db, 3);
    let mut tx = fixture.db.begin().unwrap();
    let old: i32 = tx.query_scalar("SELECT pg_backend_pid()", &[]).unwrap();
    fixture.db.reset();
    wait_until("the idle backends exit", || fixture.server.count_backends() == 1);

    tx.execute(INSERT, &[&"finished"]).unwrap();
    tx.commit().unwrap();
    assert_eq!((fixture.db.stats().open_connections, fixture.count_notes("finished")), (0, 1));
    assert_ne!(get_backend_pid(&fixture.db), old);
}

#[test]
fn close_and_wait_fails_waiters_immediately_and_names_lease_owners() {
    let fixture = FaultFixture::new();
    let db = &fixture.db;
    db.set_max_open_conns(1);
    let (mut tx, line) = (db.begin().unwrap(), line!());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| db.ping());
        wait_until("the caller queues", || db.metrics().waiting == 1);
        let error = assert_error_kind(
            assert_completes_within(SHORT_TIMEOUT, || db.close_and_wait(SHORT_TIMEOUT)),
            ErrorKind::Timeout,
        );
        assert_contains(&error, &[&format!("{}:{line} for ", file!())]);
        assert_error_kind(waiter.join().unwrap(), ErrorKind::Closed);

        let closer = scope.spawn(|| db.close_and_wait(LONG_TIMEOUT));
        tx.execute(INSERT, &[&"last"]).unwrap();
        tx.commit().unwrap();
        closer.join().unwrap().unwrap();
    });
    assert_eq!(fixture.count_notes("last"), 1);
    wait_until("the backend exits", || fixture.server.count_backends() == 0);
    for path in ExecutionPath::ALL {
        assert_error_kind(path.execute(db, "SELECT 1", &[]), ErrorKind::Closed);
    }
}

#[test]
fn dropping_last_handle_closes_idle_connections_and_keeps_lease_usable() {
    let FaultFixture { db, proxy: _relay, server } = FaultFixture::new();
    open_idle_connections(&db, 3);
    let mut conn = db.conn().unwrap();
    drop(db);
    wait_until("the idle backends exit", || server.count_backends() == 1);
    conn.ping().unwrap();
    drop(conn);
    wait_until("the last backend exits", || server.count_backends() == 0);
}

pub(super) fn run_in_async_runtime<T>(work: impl FnOnce() -> T) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async { work() })
}

#[test]
fn calls_succeed_inside_async_runtime() {
    let fixture = FaultFixture::with_config(|config| {
        config.after_connect(|client| Ok(client.batch_execute("")?))
    });
    fixture.server.execute("CREATE TYPE mood AS ENUM ('calm')");
    let db = &fixture.db;
    run_in_async_runtime(|| {
        for path in ExecutionPath::ALL.into_iter().filter(|path| !path.is_raw()) {
            assert_eq!(path.execute(db, INSERT, &[&"async"]).unwrap(), 1);
            assert_error_kind(path.execute(db, "SELECT 1/0", &[]), ErrorKind::Database);
        }
        let row = db.query_one("SELECT 'calm'::mood", &[]).unwrap();
        assert_eq!(row.columns()[0].type_().name(), "mood");
        db.for_each_row("SELECT generate_series(1, 9999)", &[], |_| Ok::<_, Error>(())).unwrap();
        assert_error_kind(
            db.with_timeout(SHORT_TIMEOUT).execute(SLEEP_QUERY, &[]),
            ErrorKind::Timeout,
        );
    });
    fixture.server.terminate_backends();
    run_in_async_runtime(|| {
        db.ping().unwrap();
        db.set_health_check_after(Duration::ZERO);
        db.conn().unwrap().discard();
    });
    assert_eq!(fixture.count_notes("async"), 3);
}

#[test]
fn leases_and_pool_can_be_dropped_inside_async_runtime() {
    let FaultFixture { db, proxy: _relay, server } = FaultFixture::new();
    open_idle_connections(&db, 3);
    let mut tx = db.begin().unwrap();
    tx.client().execute(INSERT, &[&"undone"]).unwrap();
    let mut conn = db.conn().unwrap();
    conn.client().batch_execute("LISTEN news; NOTIFY news").unwrap();
    conn.client().batch_execute("BEGIN").unwrap();

    run_in_async_runtime(|| {
        drop((tx, conn));
        assert_eq!(db.stats().idle, 3);
        drop(db);
    });
    wait_until("the backends exit", || server.count_backends() == 0);
}
