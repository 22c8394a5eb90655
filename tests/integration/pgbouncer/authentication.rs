//! Connection errors that PgBouncer generates, which all have the same SQLSTATE.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use millpond::{Db, ErrorKind};

use super::{PgBouncerFixture, assert_permanent_connect_error, config_with_long_grace_period};
use crate::assertions::{LONG_TIMEOUT, assert_error_contains};
use test_support::{FaultProxy, PgBouncer, PoolMode, TestDb, wait_until};

#[test]
fn invalid_credentials_fail_immediately_and_refreshed_password_is_retried() {
    let server = TestDb::new();
    let role = server.create_role();
    for method in ["plain", "md5", "scram-sha-256"] {
        let pgbouncer = PgBouncer::builder(server.port(), PoolMode::Transaction)
            .set("auth_type", method)
            .user(&role.name, &role.password)
            .start();
        let invalid = config_with_long_grace_period(&pgbouncer.url(server.name()))
            .user(&role.name)
            .password("wrong");
        for config in [invalid.clone(), invalid.clone().user("unknown_user")] {
            assert_permanent_connect_error(
                &Db::open_with(config).unwrap(),
                &["authentication failed"],
            );
        }

        let (calls, valid) = (AtomicUsize::new(0), role.password.clone());
        let refreshed = invalid.before_connect(move |login| {
            login.set_password(["expired", &valid][calls.fetch_add(1, Ordering::SeqCst)]);
            Ok(())
        });
        Db::open_with(refreshed).unwrap().ping().expect(method);
    }
}

#[test]
fn missing_database_fails_immediately() {
    let fixture = PgBouncerFixture::new(PoolMode::Transaction);
    let db = Db::open(&fixture.pgbouncer.url("missing")).unwrap();
    assert_permanent_connect_error(&db, &["\"missing\" does not exist"]);
}

#[test]
fn unsupported_startup_options_return_error_with_hint() {
    let fixture = PgBouncerFixture::new(PoolMode::Transaction);
    let db = Db::open_with(fixture.build_config("options=-c%20work_mem%3D7MB")).unwrap();
    assert_permanent_connect_error(&db, &["unsupported startup parameter", "ALTER ROLE"]);
}

#[test]
fn callers_wait_for_open_connection_at_max_client_conn() {
    let fixture =
        PgBouncerFixture::with_settings(PoolMode::Transaction, &[("max_client_conn", "1")]);
    let db = fixture.open_db();
    let only = db.conn().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| db.ping());
        wait_until("a connection attempt is rejected", || db.metrics().failed_dials > 0);
        let short_timeout_db = db.with_wait_timeout(Duration::from_millis(100)).ping();
        assert_error_contains(short_timeout_db, ErrorKind::WaitTimeout, &["max_client_conn"]);
        drop(only);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn wait_until_ready_succeeds_once_server_behind_pgbouncer_is_reachable() {
    let server = TestDb::new();
    let proxy = FaultProxy::start(server.port());
    proxy.reject_connections();
    let pgbouncer = PgBouncer::builder(proxy.port(), PoolMode::Transaction)
        .set("server_login_retry", "0.2")
        .set("client_login_timeout", "0.2")
        .start();
    let db = Db::open(&pgbouncer.url(server.name())).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| db.wait_until_ready(LONG_TIMEOUT));
        wait_until("a connection attempt fails", || db.metrics().failed_dials > 0);
        proxy.accept_connections();
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn client_closed_by_idle_timeout_is_replaced() {
    let fixture =
        PgBouncerFixture::with_settings(PoolMode::Transaction, &[("client_idle_timeout", "1")]);
    let db = fixture.open_db();
    db.ping().unwrap();
    wait_until("PgBouncer closes the idle client", || {
        fixture.pgbouncer.log().contains("pooler error: client_idle_timeout")
    });
    db.execute("CREATE TABLE t ()", &[]).unwrap();
    assert!(db.metrics().dials > 1);
}
