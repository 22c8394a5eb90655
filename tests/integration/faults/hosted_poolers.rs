//! Behavior of hosted poolers, imitated by `MockPooler`.

use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

use millpond::{Cancel, Config, Db, ErrorKind};

use super::calls::{Method, WriteCall, check_cases};
use super::{MEDIUM_TIMEOUT, UNBOUNDED_QUERY};
use crate::assertions::{LONG_TIMEOUT, TIMING_TOLERANCE, assert_error_kind};
use test_support::{MockPooler, TestDb, loopback_url, measure_duration, wait_until};

/// A pool of one connection, through `pooler`, to a database with the table `notes`.
pub(super) struct MockFixture {
    pub(super) db: Db,
    pub(super) pooler: MockPooler,
    pub(super) server: TestDb,
}

impl MockFixture {
    pub(super) fn new() -> MockFixture {
        MockFixture::with_config(|_, config| config)
    }

    fn with_config(configure: impl FnOnce(&MockPooler, Config) -> Config) -> MockFixture {
        let server = TestDb::new();
        server.execute("CREATE TABLE notes (note text)");
        let pooler = MockPooler::start(server.port());
        let config = loopback_url("postgres", pooler.port(), server.name()).parse().unwrap();
        let db = Db::open_with(configure(&pooler, config)).unwrap();
        db.set_max_open_conns(1);
        MockFixture { db: db.with_timeout(LONG_TIMEOUT), pooler, server }
    }

    fn without_backend_key() -> MockFixture {
        MockFixture::with_config(|pooler, config| {
            pooler.omit_backend_key();
            config
        })
    }
}

#[test]
fn fatal_error_from_pooler_has_unknown_outcome_without_retry() {
    let fixture = MockFixture::new();
    let methods = [Method::Execute, Method::Pipeline, Method::BatchOfOne];
    let calls = methods.into_iter().flat_map(|m| [WriteCall::Db(m), WriteCall::Conn(m)]);
    let cases = calls.flat_map(|call| ["57P01", "57P05"].map(|code| (call, code)));
    check_cases(cases, |(call, code)| {
        call.insert_note(&fixture.db).unwrap();
        fixture.server.execute("DELETE FROM notes");
        fixture.pooler.fail_requests(1, &call.format_note(), Some(code));
        let result = call.insert_note(&fixture.db);
        assert_eq!(fixture.server.query_scalar::<i64>("SELECT count(*) FROM notes"), 1);
        assert!(result.unwrap_err().outcome_unknown());
    });
}

#[test]
fn cancel_request_forwarded_late_does_not_affect_next_caller() {
    const ACQUIRE_LOCK: &str = "SELECT pg_advisory_xact_lock($1)";
    let fixture = MockFixture::with_config(|_, config| config.cancel_grace(LONG_TIMEOUT));
    let mut admin = fixture.server.connect_admin();
    admin.batch_execute("SELECT pg_advisory_lock(1), pg_advisory_lock(2)").unwrap();
    let wait_for_blocked_backend = || {
        wait_until("a backend waits for the lock", || {
            fixture.server.count_backends_where("wait_event = 'advisory'") == 1
        });
    };
    let cancel = Cancel::new();
    thread::scope(|scope| {
        let first = scope.spawn(|| fixture.db.with_cancel(&cancel).query(ACQUIRE_LOCK, &[&1_i64]));
        wait_for_blocked_backend();
        cancel.cancel();
        wait_until("the pooler has a cancel request", || {
            fixture.pooler.queued_cancel_request_count() > 0
        });
        admin.batch_execute("SELECT pg_advisory_unlock(1)").unwrap();
        // The statement completed after the cancellation, so either result is valid.
        _ = first.join().unwrap();

        let second = scope.spawn(|| fixture.db.query(ACQUIRE_LOCK, &[&2_i64]));
        wait_for_blocked_backend();
        fixture.pooler.forward_cancel_requests();
        admin.batch_execute("SELECT pg_advisory_unlock(2)").unwrap();
        assert_eq!(second.join().unwrap().unwrap().len(), 1);
    });
}

#[test]
fn timeout_without_backend_key_stops_statement_on_server() {
    const SLOW_INSERT: &str = "INSERT INTO notes SELECT 'a' FROM pg_sleep(4)";
    check_cases(["execute", "batch_execute", "transaction"], |method| {
        let fixture = MockFixture::without_backend_key();
        fixture.db.ping().unwrap();
        let db = fixture.db.with_timeout(MEDIUM_TIMEOUT / 2);
        let (result, elapsed) = measure_duration(|| {
            let result = match method {
                "execute" => db.execute(SLOW_INSERT, &[]).map(drop),
                "batch_execute" => db.batch_execute(SLOW_INSERT),
                _ => db.transaction(|tx| tx.execute(SLOW_INSERT, &[]).map(drop)),
            };
            wait_until("no backend is active", || {
                fixture.server.count_backends_where("state = 'active'") == 0
            });
            result
        });
        assert_error_kind(result, ErrorKind::Timeout);
        assert!(elapsed < Duration::from_secs(4), "the statement ran for {elapsed:?}");
        assert_eq!(fixture.server.query_scalar::<i64>("SELECT count(*) FROM notes"), 0);
    });
}

#[test]
fn break_without_backend_key_closes_connection_immediately() {
    let fixture = MockFixture::without_backend_key();
    fixture.db.ping().unwrap();
    let (result, elapsed) = measure_duration(|| {
        fixture.db.for_each_row_while(UNBOUNDED_QUERY, &[], |_| ControlFlow::Break(()))
    });
    assert_eq!(result.unwrap(), Some(()));
    assert!(elapsed < TIMING_TOLERANCE, "the break took {elapsed:?}");
    wait_until("no backend is active", || {
        fixture.server.count_backends_where("state = 'active'") == 0
    });
}

#[test]
fn client_limit_error_from_pooler_is_transient() {
    let errors = [
        ("53300", "sorry, too many clients already"),
        ("XX000", "max clients reached"),
        ("XX000", "Max client connections reached"),
    ];
    check_cases(errors, |(code, message)| {
        let fixture = MockFixture::with_config(|pooler, config| {
            pooler.reject_logins(2, code, message);
            config
        });
        fixture.db.wait_until_ready(LONG_TIMEOUT).unwrap();

        // At the limit, a caller waits for an open connection instead of failing.
        fixture.db.set_max_open_conns(2);
        let _conn = fixture.db.conn().unwrap();
        fixture.pooler.reject_logins(usize::MAX, code, message);
        let result = fixture.db.with_wait_timeout(MEDIUM_TIMEOUT / 4).ping();
        assert_error_kind(result, ErrorKind::WaitTimeout);
    });
}
