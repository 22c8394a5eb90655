//! TLS and Unix sockets support the same operations as plain TCP.

use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

use millpond::postgres::error::SqlState;
use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Cancel, Db, ErrorKind};

use super::parse_config;
use super::servers::{
    SECURE, tcp_connection_string, unix_connection_string, verify_full_parameters,
};
use crate::assertions::{LONG_TIMEOUT, assert_error_kind};
use test_support::{FaultProxy, TestDb, measure_duration, wait_until};

const SLEEP_QUERY: &str = "SELECT pg_sleep(60)";

/// Runs `test` on a pool with one open connection, over TLS and then over a Unix socket.
fn for_each_transport(test: impl Fn(&Db, &TestDb)) {
    let server = TestDb::on(&SECURE);
    let parameters = format!("dbname={} {} hostaddr=''", server.name(), verify_full_parameters());
    for connection_string in
        [tcp_connection_string(&SECURE, &parameters), unix_connection_string(&SECURE, &parameters)]
    {
        // The long grace period lets the cancel request end the call, even on a loaded machine.
        let db =
            Db::open_with(parse_config(&connection_string).cancel_grace(Duration::from_secs(20)))
                .unwrap();
        db.set_max_open_conns(1);
        db.ping().unwrap();
        test(&db, &server);
    }
}

#[track_caller]
fn assert_connection_reused(db: &Db) {
    assert_eq!(db.query_scalar::<i32>("SELECT 7 FROM pg_sleep(0.05)", &[]).unwrap(), 7);
    assert_eq!(db.metrics().dials, 1);
}

fn generate_bytes(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn values_of_any_size_round_trip() {
    for_each_transport(|db, _| {
        // Lengths near the TLS record size, near the read buffer size, and above the socket buffer
        // size.
        for length in (16_350..16_390).chain([0, 65_535, 65_537, 12 << 20]) {
            let value = generate_bytes(length);
            assert!(db.query_scalar::<Vec<u8>>("SELECT $1::bytea", &[&value]).unwrap() == value);
        }
    });
}

#[test]
fn responses_are_read_while_large_batch_is_written() {
    for_each_transport(|db, _| {
        let value = generate_bytes(1 << 20);
        let echo: (&str, &[&(dyn millpond::postgres::types::ToSql + Sync)]) =
            ("SELECT $1::bytea", &[&value]);
        let outcomes = db.pipeline(&[echo; 16]).unwrap();
        let echoed = outcomes.iter().filter(|outcome| outcome.rows[0].get::<_, &[u8]>(0) == value);
        assert_eq!(echoed.count(), 16);
    });
}

#[test]
fn driver_client_supports_query_copy_and_listen() {
    for_each_transport(|db, server| {
        let mut conn = db.conn().unwrap();
        let client = conn.client();
        let value = generate_bytes(2 << 20);
        assert!(
            client.query_one("SELECT $1::bytea", &[&value]).unwrap().get::<_, &[u8]>(0) == value
        );

        client.batch_execute("CREATE TEMP TABLE lines (line text); LISTEN news").unwrap();
        let lines = "a line of text\n".repeat(20_000);
        let mut writer = client.copy_in("COPY lines FROM STDIN").unwrap();
        writer.write_all(lines.as_bytes()).unwrap();
        assert_eq!(writer.finish().unwrap(), 20_000);
        let mut copied = String::new();
        client.copy_out("COPY lines TO STDOUT").unwrap().read_to_string(&mut copied).unwrap();
        assert!(copied == lines);

        server.execute("NOTIFY news, 'hello'");
        let notification = client.notifications().timeout_iter(LONG_TIMEOUT).next();
        assert_eq!(notification.unwrap().unwrap().payload(), "hello");
    });
}

#[test]
fn deadline_cancels_statement_and_keeps_connection() {
    for_each_transport(|db, _| {
        let short_timeout_db = db.with_timeout(Duration::from_millis(500));
        let error =
            assert_error_kind(short_timeout_db.batch_execute(SLEEP_QUERY), ErrorKind::Timeout);
        assert_eq!(error.code(), Some(&SqlState::QUERY_CANCELED));

        let error =
            short_timeout_db.conn().unwrap().client().batch_execute(SLEEP_QUERY).unwrap_err();
        assert_eq!(error.code(), Some(&SqlState::QUERY_CANCELED));
        assert_connection_reused(db);
    });
}

#[test]
fn cancel_token_cancels_statement_and_keeps_connection() {
    for_each_transport(|db, server| {
        let cancel = Cancel::new();
        thread::scope(|scope| {
            let call = scope.spawn(|| db.with_cancel(&cancel).execute(SLEEP_QUERY, &[]));
            wait_until("a backend is in pg_sleep", || {
                server.count_backends_where("wait_event = 'PgSleep'") == 1
            });
            cancel.cancel();
            assert!(
                !assert_error_kind(call.join().unwrap(), ErrorKind::Cancelled).outcome_unknown()
            );
        });
        assert_connection_reused(db);
    });
}

#[test]
fn break_from_unbounded_result_keeps_connection() {
    for_each_transport(|db, _| {
        // Wide rows keep the number of buffered rows small, so that a debug build drains them quickly.
        let unbounded_query = "SELECT generate_series(1, 2000000000), repeat('x', 1000)";
        let first =
            db.for_each_row_while(unbounded_query, &[], |row| ControlFlow::Break(row.get(0)));
        assert_eq!(first.unwrap(), Some(1));
        assert_connection_reused(db);
    });
}

#[test]
fn terminated_idle_connection_is_replaced() {
    for_each_transport(|db, server| {
        server.terminate_backends();
        db.ping().unwrap();
        assert_eq!(db.metrics().dials, 2);
    });
}

#[test]
fn stalled_tls_connection_times_out_at_deadline() {
    let proxy = FaultProxy::start(SECURE.port());
    let db = Db::open(&tcp_connection_string(
        &SECURE,
        &format!("{} port={}", verify_full_parameters(), proxy.port()),
    ))
    .unwrap();
    db.ping().unwrap();
    proxy.pause();
    let short_timeout_db = db.with_timeout(Duration::from_millis(500));
    let (result, elapsed) = measure_duration(|| short_timeout_db.batch_execute("SELECT 1"));
    assert!(assert_error_kind(result, ErrorKind::Timeout).outcome_unknown());
    assert!(elapsed < Duration::from_secs(4), "{elapsed:?}");
}
