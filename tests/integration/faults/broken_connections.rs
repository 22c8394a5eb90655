//! Connections that were closed while idle.

use std::time::Duration;

use millpond::{Db, ErrorKind};

use super::{ExecutionPath, FaultFixture, INSERT, get_backend_pid, open_idle_connections};
use crate::assertions::assert_error_kind;
use test_support::{Cluster, TestDb, logs, wait_until};

#[test]
fn terminated_idle_backends_are_replaced_and_logged() {
    let (fixture, logs) = (FaultFixture::new(), logs::capture());
    for path in ExecutionPath::ALL {
        open_idle_connections(&fixture.db, 3);
        assert_eq!(fixture.server.terminate_backends(), 3);
        path.execute(&fixture.db, INSERT, &[&"after"]).unwrap();
    }
    assert_eq!(fixture.count_notes("after"), 6);

    let lines = logs.find_lines(fixture.server.name());
    let warnings = lines.iter().filter(|line| line.level == log::Level::Warn);
    assert_eq!(warnings.filter(|line| line.text.contains("57P01")).count(), 18, "{lines:#?}");
    let metrics = fixture.db.metrics();
    assert_eq!((metrics.broken_connections, metrics.retries), (18, 18));
}

#[test]
fn call_succeeds_after_twenty_broken_connections() {
    let fixture = FaultFixture::new();
    fixture.db.set_max_open_conns(20);
    open_idle_connections(&fixture.db, 20);
    fixture.proxy.close_all();
    fixture.db.batch_execute("INSERT INTO notes VALUES ('once')").unwrap();
    assert_eq!((fixture.count_notes("once"), fixture.db.stats().open_connections), (1, 1));
}

#[test]
fn cached_statement_takes_one_round_trip_without_ping() {
    let fixture = FaultFixture::with_idle_connection();
    fixture.db.execute(INSERT, &[&"first"]).unwrap();
    let before = fixture.proxy.round_trip_count();
    for _ in 0..100 {
        fixture.db.execute(INSERT, &[&"cached"]).unwrap();
    }
    assert_eq!(fixture.proxy.round_trip_count() - before, 100);
}

#[test]
fn calls_succeed_after_server_restart_or_crash() {
    let cluster = Cluster::start();
    let server = TestDb::on(&cluster);
    server.execute("CREATE TABLE notes (note text)");
    for stop in [Cluster::stop, Cluster::stop_immediately] {
        let pools = ExecutionPath::ALL.map(|path| (path, Db::open(&server.url()).unwrap()));
        pools.iter().for_each(|(_, db)| open_idle_connections(db, 2));
        stop(&cluster);
        cluster.start_stopped();
        for (path, db) in pools {
            assert_eq!(path.execute(&db, INSERT, &[&"after"]).unwrap(), 1, "{path:?}");
        }
    }
}

#[test]
fn connection_closed_by_idle_session_timeout_is_replaced() {
    let fixture =
        FaultFixture::with_config(|config| config.setting("idle_session_timeout", "500ms"));
    let first = get_backend_pid(&fixture.db);
    wait_until("the server ends the session", || fixture.server.count_backends() == 0);
    assert_ne!(get_backend_pid(&fixture.db), first);
}

#[test]
fn backend_terminated_before_statement_arrives_is_replaced() {
    let fixture = FaultFixture::with_idle_connection();
    for path in [ExecutionPath::Db, ExecutionPath::Tx] {
        // The pause makes the fatal ErrorResponse arrive after the statement is sent.
        fixture.proxy.pause_existing();
        fixture.server.terminate_backends();
        std::thread::scope(|scope| {
            let call = scope.spawn(|| path.execute(&fixture.db, INSERT, &[&"once"]));
            wait_until("the call has a connection", || fixture.db.stats().in_use == 1);
            fixture.proxy.delay_responses(Duration::from_millis(20));
            fixture.proxy.resume();
            call.join().unwrap().unwrap();
        });
    }
    assert_eq!(fixture.count_notes("once"), 2);
}

#[test]
fn conn_and_started_transaction_never_switch_connection() {
    let fixture = FaultFixture::new();
    let (mut conn, mut tx) = (fixture.db.conn().unwrap(), fixture.db.begin().unwrap());
    tx.execute(INSERT, &[&"lost"]).unwrap();
    fixture.server.terminate_backends();

    for result in [
        conn.execute(INSERT, &[&"lost"]),
        conn.execute(INSERT, &[&"lost"]),
        tx.execute(INSERT, &[&"lost"]),
        tx.commit().map(|()| 0),
    ] {
        let error = assert_error_kind(result, ErrorKind::ConnectionLost);
        assert_eq!(error.code().map(|code| code.code()), Some("57P01"), "{error}");
        assert!(!error.outcome_unknown());
    }
    assert!(conn.client().execute(INSERT, &[&"lost"]).is_err());
    drop(conn);
    assert_eq!(fixture.count_notes("lost"), 0);
    fixture.assert_pool_usable();
}

#[test]
fn reconnect_gets_changed_password_from_hook() {
    let server = TestDb::new();
    let role = server.create_role();
    let token = std::sync::Arc::new(std::sync::Mutex::new(role.password.clone()));
    let hook_token = token.clone();
    let config = server.url_for_role(&role).parse::<millpond::Config>().unwrap();
    let db = Db::open_with(config.before_connect(move |login| {
        login.set_password(hook_token.lock().unwrap().as_str());
        Ok(())
    }))
    .unwrap();
    let first = get_backend_pid(&db);

    server.execute(&format!("ALTER ROLE {} PASSWORD 'renewed'", role.name));
    *token.lock().unwrap() = "renewed".into();
    server.terminate_backends();
    assert_ne!(get_backend_pid(&db), first);
}
