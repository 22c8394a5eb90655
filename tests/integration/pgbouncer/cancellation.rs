//! Cancel requests, which must reach the correct backend and must not crash PgBouncer.

use std::thread;
use std::time::{Duration, Instant};

use millpond::postgres::error::SqlState;
use millpond::{Cancel, Db, ErrorKind};

use super::{
    ALL_MODES, PgBouncerFixture, assert_permanent_connect_error, config_with_long_grace_period,
};
use crate::assertions::assert_error_kind;
use test_support::{Certificates, PgBouncer, PoolMode, TestDb, measure_duration, wait_until};

fn assert_cancels(db: &Db, server: &TestDb) {
    let cancel = Cancel::new();
    thread::scope(|scope| {
        let call = scope.spawn(|| db.with_cancel(&cancel).execute("SELECT pg_sleep(60)", &[]));
        wait_until("a backend is in pg_sleep", || {
            server.count_backends_where("wait_event = 'PgSleep'") == 1
        });
        cancel.cancel();
        let error = assert_error_kind(call.join().unwrap(), ErrorKind::Cancelled);
        assert_eq!(error.code(), Some(&SqlState::QUERY_CANCELED));
    });
    // A pooler may deliver the request late, so the connection must not serve another caller.
    assert_eq!(db.stats().open_connections, 0);
    db.ping().unwrap();
    assert_eq!(db.metrics().dials, 2);
}

#[test]
fn cancel_stops_statement_and_replaces_connection() {
    for mode in ALL_MODES {
        let fixture = PgBouncerFixture::new(mode);
        assert_cancels(&fixture.open_db(), &fixture.server);
    }
}

#[test]
fn cancel_succeeds_when_pgbouncer_requires_tls() {
    let (server, certificates) = (TestDb::new(), Certificates::generate());
    let pgbouncer = PgBouncer::builder(server.port(), PoolMode::Transaction)
        .tls(&certificates.server.certificate_path, &certificates.server.key_path)
        .start();
    let open_with_sslmode = |mode: &str| {
        Db::open_with(config_with_long_grace_period(&format!(
            "{}?sslmode={mode}",
            pgbouncer.url(server.name())
        )))
        .unwrap()
    };
    assert_permanent_connect_error(&open_with_sslmode("disable"), &["SSL required"]);
    for mode in ["allow", "require"] {
        assert_cancels(&open_with_sslmode(mode), &server);
    }
}

/// Runs statements with short deadlines, half of which race with statement completion, and asserts
/// that another client of the same backends is unaffected.
fn run_concurrent_cancels(grace: Duration) {
    let fixture =
        PgBouncerFixture::with_settings(PoolMode::Transaction, &[("default_pool_size", "3")]);
    let (short_timeout_db, other_db) =
        (Db::open_with(fixture.build_config("").cancel_grace(grace)).unwrap(), fixture.open_db());
    let run_queries = || {
        for round in 0..50 {
            let mut conn = short_timeout_db.conn().unwrap();
            conn.set_deadline(Some(Instant::now() + Duration::from_micros(round * 150)));
            let seconds = if round % 2 == 0 { 0.005 } else { 5.0 };
            if let Err(error) = conn.batch_execute(&format!("SELECT pg_sleep({seconds})")) {
                assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
            }
        }
    };
    thread::scope(|scope| {
        let workers = [(); 3].map(|()| scope.spawn(run_queries));
        while !workers.iter().all(|worker| worker.is_finished()) {
            other_db.batch_execute("SELECT pg_sleep(0.005)").unwrap();
        }
    });
    assert!(short_timeout_db.metrics().statement_timeouts >= 75);
    other_db.ping().unwrap();
    assert_eq!(other_db.metrics().dials, 1);
}

#[test]
fn concurrent_cancels_do_not_affect_other_clients() {
    run_concurrent_cancels(Duration::from_secs(20));
}

#[test]
fn pgbouncer_stays_usable_after_cancels_with_zero_grace_period() {
    run_concurrent_cancels(Duration::ZERO);
}

#[test]
fn call_queued_in_pgbouncer_times_out_at_deadline() {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute("CREATE TABLE t ()");
    let db = Db::open(&fixture.url()).unwrap();
    let mut queued = db.conn().unwrap();
    let mut lease_owner = db.begin().unwrap();
    lease_owner.batch_execute("SELECT 1").unwrap();

    queued.set_deadline(Some(Instant::now() + Duration::from_millis(500)));
    let (result, elapsed) =
        measure_duration(|| queued.batch_execute("INSERT INTO t DEFAULT VALUES"));
    assert!(assert_error_kind(result, ErrorKind::Timeout).outcome_unknown());
    assert!(elapsed < Duration::from_secs(5), "{elapsed:?}");
    lease_owner.commit().unwrap();
    db.ping().unwrap();
}
