use millpond::postgres::error::SqlState;
use millpond::{Config, Db, ErrorKind, ListenerEvent};
use test_support::{FaultProxy, PgBouncer, PoolMode, TestDb, wait_until};

use super::{assert_subscribed, receive_event, send_notification, start_listener};
use crate::assertions::{assert_error_contains, assert_sqlstate};

/// Returns the URL of a new database with `encoding`, next to that of `server`.
fn create_database(server: &TestDb, encoding: &str) -> String {
    let name = format!("{}_encoded", server.name());
    server.execute(&format!(
        "CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    ));
    format!("{}_encoded", server.url())
}

#[test]
fn channel_names_are_quoted() {
    let (server, db, _listener) = start_listener();
    let longest = "x".repeat(63);
    let channels = ["MixedCase", "a b.c", r#"x"; SELECT 1/0; --"#, "*", r"é'\", &longest];
    let listener = db.listen(&channels).unwrap();
    send_notification(&server, "mixedcase", "");
    channels.iter().for_each(|channel| assert_subscribed(&server, &listener, channel));

    listener.unlisten("*").unwrap();
    assert_subscribed(&server, &listener, "MixedCase");
}

#[test]
fn invalid_channel_name_is_rejected() {
    let (server, db, listener) = start_listener();
    let cases = [
        ("x".repeat(64), "64 bytes"),
        ("é".repeat(32), "64 bytes"),
        (String::new(), "0 bytes"),
        ("a\0b".into(), "NUL"),
    ];
    for (channel, expected) in cases {
        assert_error_contains(db.listen(&["valid", &channel]), ErrorKind::Usage, &[expected]);
        assert_error_contains(listener.listen(&channel), ErrorKind::Usage, &[expected]);
    }
    assert_subscribed(&server, &listener, "jobs");
}

#[test]
fn channel_name_too_long_in_server_encoding_is_rejected() {
    let server = TestDb::new();
    let db = Db::open(&create_database(&server, "EUC_JP")).unwrap();
    // The character has 2 bytes in UTF-8 and 3 in EUC_JP.
    assert_error_contains(db.listen(&[&"é".repeat(22)]), ErrorKind::Usage, &["66 bytes"]);
}

#[test]
fn rejected_subscription_frees_its_connection() {
    let server = TestDb::new();
    let db = Db::open(&create_database(&server, "LATIN1")).unwrap();
    db.set_max_open_conns(1);
    assert_sqlstate(db.listen(&["日本"]), SqlState::UNTRANSLATABLE_CHARACTER);
    assert_eq!(db.stats().in_use, 0);
    db.listen(&["jobs"]).unwrap();
}

#[test]
fn invalid_channel_added_during_reconnect_ends_listener_with_cause() {
    let server = TestDb::new();
    create_database(&server, "LATIN1");
    let proxy = FaultProxy::start(server.port());
    let db = Db::open(&format!("{}_encoded", server.url_via_proxy(&proxy))).unwrap();
    let listener = db.listen(&[]).unwrap();
    proxy.reject_connections();
    proxy.close_all();
    wait_until("the connection is closed", || db.loans().is_empty());
    listener.listen("日本").unwrap();
    proxy.accept_connections();
    assert_error_contains(listener.recv(), ErrorKind::Usage, &["has ended", "LATIN1"]);
}

#[test]
fn added_and_removed_channels_survive_reconnect() {
    let (server, _db, listener) = start_listener();
    listener.listen("mail").unwrap();
    listener.unlisten("jobs").unwrap();
    for _ in 0..2 {
        send_notification(&server, "jobs", "");
        assert_subscribed(&server, &listener, "mail");
        server.terminate_backends();
        assert_eq!(receive_event(&listener), ListenerEvent::Reconnected);
    }
}

#[test]
fn listener_and_leader_lock_behind_transaction_pooler_are_rejected() {
    let server = TestDb::new();
    let pgbouncer = PgBouncer::start(server.port(), PoolMode::Transaction);
    let db = Db::open(&pgbouncer.url(server.name())).unwrap();
    assert_error_contains(db.listen(&["jobs"]), ErrorKind::Usage, &["LISTEN", "pool_mode=session"]);
    assert_error_contains(db.advisory_lock(1), ErrorKind::Usage, &["advisory lock", "pooler"]);
    assert_error_contains(db.try_advisory_lock(1), ErrorKind::Usage, &["advisory lock", "pooler"]);
    assert_eq!(db.stats().in_use, 0);
}

#[test]
fn listener_and_leader_lock_work_behind_session_pooler() {
    let server = TestDb::new();
    let pgbouncer = PgBouncer::start(server.port(), PoolMode::Session);
    let config: Config = pgbouncer.url(server.name()).parse().unwrap();
    let db = Db::open_with(config.pool_mode(millpond::PoolMode::Session)).unwrap();
    assert_subscribed(&server, &db.listen(&["jobs"]).unwrap(), "jobs");
    db.advisory_lock(1).unwrap().check().unwrap();
}
