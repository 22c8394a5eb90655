//! Whether a failed call reports a known outcome, and that no statement executes twice.

use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Error, ErrorKind};

use super::{ExecutionPath, FaultFixture, INSERT, open_idle_connections};
use crate::assertions::{assert_contains, assert_error_contains, assert_error_kind};

#[test]
fn write_with_lost_response_has_unknown_outcome_and_is_not_retried() {
    let fixture = FaultFixture::new();
    for path in ExecutionPath::ALL {
        let note = format!("by {path:?}");
        open_idle_connections(&fixture.db, 2);
        fixture.proxy.close_on_response_to(if path.commits_separately() {
            "COMMIT"
        } else {
            &note
        });
        let error = assert_error_kind(
            path.execute(&fixture.db, INSERT, &[&note]),
            ErrorKind::ConnectionLost,
        );
        assert!(error.outcome_unknown(), "{path:?}: {error}");
        assert_eq!(fixture.count_notes(&note), 1, "{path:?}");
    }
    fixture.proxy.close_on_response_to("by script");
    let result = fixture.db.batch_execute("INSERT INTO notes VALUES ('by script')");
    assert!(assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown());
    assert_eq!((fixture.count_notes("by script"), fixture.db.metrics().retries), (1, 0));
}

#[test]
fn response_lost_before_commit_has_known_outcome() {
    let fixture = FaultFixture::with_idle_connection();
    fixture.proxy.close_on_response_to("in a Tx");
    let in_tx = ExecutionPath::Tx.execute(&fixture.db, INSERT, &[&"in a Tx"]);

    let mut conn = fixture.db.conn().unwrap();
    conn.batch_execute("BEGIN").unwrap();
    fixture.proxy.close_on_response_to("after BEGIN");
    let after_begin = conn.execute(INSERT, &[&"after BEGIN"]);

    for result in [in_tx, after_begin, conn.execute("COMMIT", &[])] {
        assert!(!assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown());
    }
    assert_eq!(fixture.server.query_scalar::<i64>("SELECT count(*) FROM notes"), 0);
}

#[test]
fn response_lost_during_prepare_is_retried() {
    for path in [ExecutionPath::Db, ExecutionPath::Tx] {
        // A pool describes a statement only once, so each path needs a new pool.
        let fixture = FaultFixture::new();
        fixture.proxy.close_on_response_to(INSERT);
        path.execute(&fixture.db, INSERT, &[&"once"]).unwrap();
        assert_eq!((fixture.count_notes("once"), fixture.db.metrics().retries), (1, 1), "{path:?}");
    }
}

#[test]
fn backend_terminated_after_commit_inside_statement_is_not_retried() {
    let fixture = FaultFixture::new();
    let sql =
        "DO $$ BEGIN INSERT INTO notes VALUES ('kept'); COMMIT; PERFORM pg_sleep(600); END $$";
    let kill = || _ = fixture.server.terminate_backends();
    for result in [
        fixture.run_during_sleep(kill, || fixture.db.execute(sql, &[]).map(drop)),
        fixture.run_during_sleep(kill, || fixture.db.batch_execute(sql)),
    ] {
        let error = assert_error_kind(result, ErrorKind::ConnectionLost);
        assert!(error.outcome_unknown());
        assert_contains(&error, &["57P01"]);
    }
    assert_eq!(fixture.count_notes("kept"), 2);
}

#[test]
fn server_error_has_known_outcome_unless_partial_commit_is_possible() {
    let fixture = FaultFixture::new();
    for path in ExecutionPath::ALL {
        let error = path.execute(&fixture.db, "INSERT INTO missing VALUES (1)", &[]).unwrap_err();
        assert_contains(&error, &["\"missing\" does not exist", "42P01"]);
        assert!(error.as_db_error().is_some() && !error.outcome_unknown(), "{path:?}");
    }
    let partial_commit_sql = "BEGIN; INSERT INTO notes VALUES ('half'); COMMIT; SELECT 1/0";
    assert!(
        assert_error_kind(fixture.db.batch_execute(partial_commit_sql), ErrorKind::Database)
            .outcome_unknown()
    );
    assert_eq!(fixture.count_notes("half"), 1);
}

#[test]
fn commit_of_aborted_transaction_returns_error() {
    let fixture = FaultFixture::new();
    let ignored_error = fixture.db.transaction(|tx| {
        tx.execute(INSERT, &[&"undone"])?;
        _ = tx.execute("SELECT 1/0", &[]);
        Ok(())
    });
    let unread_error = fixture.db.transaction(|tx| {
        tx.execute(INSERT, &[&"undone"])?;
        tx.client().query_raw("SELECT 1/(2-g) FROM generate_series(1, 2) g", [0; 0])?.next()?;
        Ok(())
    });
    for result in [ignored_error, unread_error] {
        assert_error_contains(result, ErrorKind::TransactionAborted, &["division by zero"]);
    }

    let mut conn = fixture.db.conn().unwrap();
    let mut raw = conn.client().transaction().unwrap();
    raw.execute(INSERT, &[&"undone"]).unwrap();
    raw.batch_execute("SELECT 1/0").unwrap_err();
    assert_error_kind(raw.commit().map_err(Error::from), ErrorKind::TransactionAborted);
    assert_eq!(fixture.count_notes("undone"), 0);
}

#[test]
fn deferred_constraint_violation_fails_call_with_known_outcome() {
    let fixture = FaultFixture::new();
    fixture.server.execute("ALTER TABLE notes ADD UNIQUE (note) DEFERRABLE INITIALLY DEFERRED");
    for path in ExecutionPath::ALL {
        let result = path.execute(&fixture.db, "INSERT INTO notes VALUES ('two'), ('two')", &[]);
        assert!(!assert_error_kind(result, ErrorKind::Conflict).outcome_unknown(), "{path:?}");
    }
}
