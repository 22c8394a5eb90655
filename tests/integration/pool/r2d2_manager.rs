//! `Pool` with r2d2_postgres's unmodified manager, against a real server.

use std::thread;
use std::time::Duration;

use millpond::{ErrorKind, Pool};
use postgres::NoTls;
use postgres::error::SqlState;
use r2d2_postgres::PostgresConnectionManager;

use crate::assertions::LONG_TIMEOUT;
use test_support::{TestDb, wait_until};

type Manager = PostgresConnectionManager<NoTls>;

fn build_manager(url: &str) -> Manager {
    PostgresConnectionManager::new(url.parse().unwrap(), NoTls)
}

fn insert_from_eight_threads(pool: &Pool<Manager>) {
    let insert = "INSERT INTO t SELECT pg_backend_pid()";
    thread::scope(|scope| {
        for _ in 0..8 {
            scope
                .spawn(|| (0..10).for_each(|_| pool.get().unwrap().batch_execute(insert).unwrap()));
        }
    });
}

#[test]
fn r2d2_manager_supports_pool_setters_and_statistics() {
    let db = TestDb::new();
    db.execute("CREATE TABLE t (pid int)");
    let pool = Pool::new(build_manager(&db.url()));
    pool.set_max_open_conns(3);
    drop([(); 3].map(|()| pool.get().unwrap()));

    insert_from_eight_threads(&pool);
    assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM t"), 80);
    wait_until("three connections are idle", || pool.stats().idle == 3);
    assert_eq!((pool.metrics().dials, db.count_backends()), (3, 3));

    pool.set_max_idle_conns(1);
    assert_eq!(pool.stats().max_idle_closed, 2);
    wait_until("one backend remains", || db.count_backends() == 1);
    pool.close_and_wait(LONG_TIMEOUT).unwrap();
    wait_until("no backend remains", || db.count_backends() == 0);
}

#[test]
fn terminated_r2d2_connections_are_replaced_by_health_check() {
    let db = TestDb::new();
    let pool = Pool::new(build_manager(&db.url()));
    pool.set_health_check_after(Duration::ZERO);
    drop([(); 2].map(|()| pool.get().unwrap()));
    assert_eq!(db.terminate_backends(), 2);

    pool.get().unwrap().batch_execute("SELECT 1").unwrap();
    wait_until("two broken connections are counted", || pool.metrics().broken_connections == 2);
}

#[test]
fn r2d2_authentication_failure_returns_server_error() {
    let db = TestDb::new();
    let mut role = db.create_role();
    role.password = "wrong".to_owned();

    let error = Pool::new(build_manager(&db.url_for_role(&role))).get().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Connect);
    assert_eq!(error.code(), Some(&SqlState::INVALID_PASSWORD));
    assert!(error.to_string().contains("password authentication failed"), "{error}");
}

#[test]
fn r2d2_callers_share_open_connections_at_role_connection_limit() {
    let db = TestDb::new();
    let role = db.create_role();
    db.execute(&format!("ALTER ROLE {} CONNECTION LIMIT 2", role.name));
    let is_full = |error: &postgres::Error| error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS);
    let pool = Pool::with_server_full(build_manager(&db.url_for_role(&role)), is_full);
    let mut leases = [(); 2].map(|()| pool.get().unwrap());
    leases[0].batch_execute("CREATE TABLE t (pid int)").unwrap();

    thread::scope(|scope| {
        scope.spawn(|| insert_from_eight_threads(&pool));
        wait_until("eight callers are queued", || pool.metrics().waiting == 8);
        drop(leases);
    });
    assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM t"), 80);
    assert_eq!(pool.metrics().dials, 2);
}
