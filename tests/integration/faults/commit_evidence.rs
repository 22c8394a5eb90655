//! `Ok` means committed, and `outcome_unknown() == false` means that nothing was committed.

use std::thread;
use std::time::Duration;

use millpond::{Cancel, Error, ErrorKind, Result};

use super::calls::{WriteCall, check_cases};
use super::{FaultFixture, INSERT, MEDIUM_TIMEOUT};
use crate::assertions::{LONG_TIMEOUT, assert_error_kind};
use test_support::{Cluster, TestDb, wait_until};

#[track_caller]
fn assert_result_matches_row_count(result: &Result<()>, row_count: i64) {
    match result {
        Ok(()) => assert_eq!(row_count, 1, "the call returned Ok"),
        Err(error) if error.outcome_unknown() => assert!(row_count <= 1, "{row_count} rows"),
        Err(error) => assert_eq!(row_count, 0, "the outcome is reported as known: {error}"),
    }
}

#[test]
fn deadline_during_commit_returns_ok_or_unknown_outcome() {
    let cluster = Cluster::builder()
        .set("fsync", "on")
        .set("commit_siblings", "0")
        .set("log_min_duration_statement", "20")
        .start();
    let fixture = FaultFixture::on_server(TestDb::on(&cluster), |config| {
        config.setting("commit_delay", "100000").setting("synchronous_commit", "on")
    });
    let mut committed_count = 0;
    check_cases(WriteCall::list_all(), |call| {
        fixture.db.ping().unwrap();
        let result = call.insert_note(&fixture.db.with_timeout(Duration::from_millis(40)));
        wait_until("no backend is active", || {
            fixture.server.count_backends_where("state = 'active'") == 0
        });
        let row_count = fixture.count_notes(&call.format_note());
        committed_count += row_count;
        assert_result_matches_row_count(&result, row_count);
    });
    assert!(committed_count > 0, "every deadline expired before the commit");
}

#[test]
fn interrupted_wait_for_synchronous_standby_has_unknown_outcome() {
    let cluster = Cluster::builder()
        .set("synchronous_standby_names", "absent")
        .set("synchronous_commit", "local")
        .start();
    let fixture = FaultFixture::on_server(TestDb::on(&cluster), |config| {
        config.setting("synchronous_commit", "on").cancel_grace(LONG_TIMEOUT)
    });
    let cancelled_calls = WriteCall::list_all().into_iter().map(Some);
    // `None` is the case in which a deadline expires.
    check_cases(cancelled_calls.chain([None]), |call| {
        let Some(call) = call else {
            let result = fixture.db.with_timeout(MEDIUM_TIMEOUT).execute(INSERT, &[&"timeout"]);
            assert!(assert_error_kind(result, ErrorKind::Timeout).outcome_unknown());
            return;
        };
        let cancel = Cancel::new();
        let db = fixture.db.with_timeout(LONG_TIMEOUT).with_cancel(&cancel);
        let result = thread::scope(|scope| {
            let caller = scope.spawn(|| call.insert_note(&db));
            wait_until("the commit waits for the standby", || {
                fixture.server.count_backends_where("wait_event = 'SyncRep'") == 1
            });
            cancel.cancel();
            caller.join().unwrap()
        });
        assert!(assert_error_kind(result, ErrorKind::Cancelled).outcome_unknown());
    });
}

#[test]
fn error_after_commit_in_script_has_unknown_outcome() {
    let fixture = FaultFixture::new();
    let scripts = [
        "BEGIN; INSERT INTO notes VALUES ('a'); COMMIT; SELECT 1/0",
        "INSERT INTO notes VALUES ('a'); END; BEGIN; SELECT 1/0",
        "BEGIN; INSERT INTO notes VALUES ('a'); COMMIT AND CHAIN; SELECT 1/0",
        "DO $$ BEGIN INSERT INTO notes VALUES ('a'); COMMIT; PERFORM 1/0; END $$",
        "CALL commit_then_fail()",
    ];
    fixture.server.execute(
        "CREATE PROCEDURE commit_then_fail() LANGUAGE plpgsql
         AS $$ BEGIN INSERT INTO notes VALUES ('a'); COMMIT; PERFORM 1/0; END $$",
    );
    let db = &fixture.db;
    let cases = scripts.into_iter().flat_map(|script| {
        ["Db", "Conn", "client", "client.simple_query"].map(|handle| (handle, script))
    });
    check_cases(cases, |(handle, script)| {
        fixture.server.execute("DELETE FROM notes");
        let error: Error = match handle {
            "Db" => db.batch_execute(script).unwrap_err(),
            "Conn" => db.conn().unwrap().batch_execute(script).unwrap_err(),
            "client" => db.conn().unwrap().client().batch_execute(script).unwrap_err().into(),
            _ => db.conn().unwrap().client().simple_query(script).unwrap_err().into(),
        };
        assert_eq!(fixture.count_notes("a"), 1, "{error}");
        assert!(error.outcome_unknown(), "{error}");
    });
}

#[test]
fn commit_hidden_by_backslash_escape_is_rejected_or_has_unknown_outcome() {
    let fixture = FaultFixture::new();
    let settings = [
        "SET standard_conforming_strings = off",
        "SELECT set_config('standard_conforming_strings', 'off', true)",
    ];
    check_cases(settings, |setting| {
        fixture.server.execute("DELETE FROM notes");
        let result = fixture.db.transaction(|tx| {
            tx.batch_execute(setting)?;
            tx.batch_execute(r"INSERT INTO notes VALUES ('it\'s'); COMMIT")
        });
        assert!(result.is_err(), "a COMMIT inside a Tx was accepted");
        assert_result_matches_row_count(&result, fixture.count_notes("it''s"));
    });
}

#[test]
fn raw_commit_in_tx_is_not_reported_as_rolled_back() {
    let fixture = FaultFixture::new();
    let result = fixture.db.transaction(|tx| {
        tx.execute(INSERT, &[&"a"])?;
        tx.client().batch_execute("COMMIT")?;
        tx.batch_execute("SELECT 1/0")
    });
    assert!(result.is_err());
    assert_result_matches_row_count(&result, fixture.count_notes("a"));
}

#[test]
fn raw_transaction_in_tx_is_savepoint() {
    let fixture = FaultFixture::new();
    let cases = [(true, false), (true, true), (false, true), (false, false)];
    check_cases(cases, |(commits_inner, commits_outer)| {
        fixture.server.execute("DELETE FROM notes");
        let mut outer = fixture.db.begin().unwrap();
        outer.execute(INSERT, &[&"outer"]).unwrap();
        let mut inner = outer.client().transaction().unwrap();
        inner.execute(INSERT, &[&"inner"]).unwrap();
        if commits_inner { inner.commit() } else { inner.rollback() }.unwrap();
        assert_eq!(fixture.count_notes("outer"), 0, "the outer transaction was committed");
        outer.execute(INSERT, &[&"outer"]).unwrap();
        if commits_outer { outer.commit() } else { outer.rollback() }.unwrap();
        assert_eq!(fixture.count_notes("outer"), 2 * i64::from(commits_outer));
        assert_eq!(fixture.count_notes("inner"), i64::from(commits_inner && commits_outer));
    });
}

#[test]
fn row_count_error_after_function_write_matches_committed_rows() {
    let fixture = FaultFixture::new();
    fixture.server.execute(
        "CREATE FUNCTION insert_note() RETURNS SETOF int LANGUAGE plpgsql
         AS $$ BEGIN INSERT INTO notes VALUES ('a'); END $$;
         CREATE VIEW writing_view AS SELECT * FROM insert_note()",
    );
    check_cases(["SELECT * FROM insert_note()", "SELECT * FROM writing_view"], |sql| {
        fixture.server.execute("DELETE FROM notes");
        let error = assert_error_kind(fixture.db.query_one(sql, &[]), ErrorKind::NoRows);
        assert_result_matches_row_count(&Err(error), fixture.count_notes("a"));
    });
}
