//! The commit status of a batch, as a table of the responses that arrived.
//!
//! A row without a final ReadyForQuery ends with a lost connection.

use super::fixture::Topology::{Direct, TransactionPooler};
use super::fixture::{ProtocolFixture, Topology};
use super::messages::*;
use crate::error::{Error, ErrorKind, RetryPolicy};
use crate::protocol::CommitStatus::{Committed, NotCommitted, NotStarted, ReadOnly, Unknown};
use crate::protocol::{
    Batch, BatchEnd, CommitRisk, CommitStatus, ConnectionState, InternalFailure, classify,
};

const INSERT: &str = "INSERT INTO t VALUES (1)";

fn classify_responses(fixture: &mut ProtocolFixture, notation: &str) -> CommitStatus {
    let result = fixture.receive(&build_responses(notation).concat());
    let is_ready = result.is_ok() && fixture.protocol.state() == ConnectionState::Ready;
    assert_eq!(is_ready, notation.rsplit(' ').next().unwrap().starts_with("Z="), "{notation}");
    let end = if is_ready { BatchEnd::ReadyForQuery } else { BatchEnd::ConnectionLost };
    classify(fixture.protocol.evidence(), end)
}

/// Each row of `table` has the responses that follow `prefix`, and the expected status.
#[track_caller]
fn assert_statuses(
    topology: Topology,
    build_batch: impl Fn() -> Batch,
    prefix: &str,
    table: &[(&str, CommitStatus)],
) {
    let find_mismatch = |&(responses, expected): &(&str, CommitStatus)| {
        let mut fixture = ProtocolFixture::start(topology, build_batch());
        let actual = classify_responses(&mut fixture, &format!("{prefix} {responses}"));
        (actual != expected).then(|| format!("{responses:?}: {actual:?}, expected {expected:?}"))
    };
    let mismatches: Vec<String> = table.iter().filter_map(find_mismatch).collect();
    assert!(mismatches.is_empty(), "after {prefix:?}: {mismatches:#?}");
}

#[test]
fn unsent_batch_with_any_risk_is_not_started() {
    use CommitRisk::{Atomic, InTransaction, Partial};
    for risk in [CommitRisk::None, CommitRisk::ReadOnly, InTransaction, Atomic, Partial] {
        let fixture = ProtocolFixture::start(Direct, Batch { risk, ..build_statement(INSERT) });
        assert_eq!(
            classify(fixture.protocol.evidence(), BatchEnd::NotSent),
            NotStarted,
            "{risk:?}"
        );
    }
}

#[test]
fn batch_that_only_prepares_is_not_started_with_any_response() {
    let build_batch = || {
        let mut batch = Batch::default();
        batch.push_parse(None, INSERT, []).unwrap();
        batch
    };
    let table = ["1 Z=I", "E=42601 Z=I", "pooler=FATAL/08P01", ""].map(|row| (row, NotStarted));
    assert_statuses(Direct, build_batch, "", &table);
}

#[test]
fn verified_read_with_any_response_is_never_unknown() {
    let build_batch = || Batch { risk: CommitRisk::ReadOnly, ..build_statement("SELECT 1") };
    let table = [
        ("1 2 D=1 C=SELECT_1 Z=I", ReadOnly),
        ("1 2 E=57014 Z=I", ReadOnly),
        ("1 2 D=1", ReadOnly),
        ("", ReadOnly),
        ("FATAL=57P01", ReadOnly),
        ("1 2 terminate=57P01", ReadOnly),
        ("terminate=57P01", NotStarted),
    ];
    assert_statuses(Direct, build_batch, "", &table);
}

#[test]
fn statement_in_open_transaction_is_not_committed_without_commit_tag() {
    let table = [
        ("run=INSERT_0_1 Z=T", NotCommitted),
        ("1 2 E=23505 Z=E", NotCommitted),
        ("run=INSERT_0_1 E=57014 Z=E", NotCommitted),
        ("1 2 terminate=57P01", NotCommitted),
        ("pooler=FATAL/08P01", NotCommitted),
        ("", NotCommitted),
        ("terminate=57P01", NotStarted),
        // The command tag outranks the lexer.
        ("run=COMMIT Z=I", Committed),
    ];
    assert_statuses(Direct, || build_transaction_statement(INSERT), "", &table);
}

#[test]
fn autocommit_statement_is_unknown_without_evidence() {
    let table = [
        ("run=INSERT_0_1 Z=I", Committed),
        ("E=42601 Z=I", NotCommitted),
        ("1 2 E=23505 Z=I", NotCommitted),
        ("1 2 E=57014 Z=I", NotCommitted),
        // The commit happens at the Sync. A deferred constraint fails before it, but a cancel
        // request can take effect on either side of it.
        ("run=INSERT_0_1 E=23503 Z=I", NotCommitted),
        ("run=INSERT_0_1 E=40001 Z=I", NotCommitted),
        ("run=INSERT_0_1 E=57014 Z=I", Unknown),
        ("run=INSERT_0_1 E=08007 Z=I", Unknown),
        ("1 2 E=40003 Z=I", Unknown),
        ("pooler=ERROR/08P01 Z=I", Unknown),
        // BindComplete can still be in the server's output buffer at EOF.
        ("", Unknown),
        ("1 2", Unknown),
        ("run=INSERT_0_1", Unknown),
    ];
    assert_statuses(Direct, || build_statement(INSERT), "", &table);
}

#[test]
fn termination_is_not_started_only_from_postgresql_before_bind_complete() {
    let table = [
        ("terminate=57P01", NotStarted),
        ("terminate=57P05", NotStarted),
        ("1 terminate=57P01", NotStarted),
        ("terminate=57P01 pooler=FATAL/08P01", NotStarted),
        ("1 2 terminate=57P01", Unknown),
        ("run=INSERT_0_1 terminate=57P01", Unknown),
        ("terminate=25P03", Unknown),
        ("FATAL=57P01", Unknown),
        ("pooler=FATAL/57P01", Unknown),
        ("pooler=FATAL/08P01", Unknown),
        // An immediate shutdown sends only a warning.
        ("WARNING=quickdie", Unknown),
    ];
    assert_statuses(Direct, || build_statement(INSERT), "", &table);
}

#[test]
fn pipeline_that_fails_in_second_statement_has_started() {
    let table = [
        ("run=INSERT_0_1 Z=I", Committed),
        ("1 2 E=23505 Z=I", NotCommitted),
        ("terminate=57P01", Unknown),
    ];
    assert_statuses(Direct, || build_pipeline(&[INSERT; 2]), "run=INSERT_0_1", &table);
}

#[test]
fn statement_that_can_commit_partially_is_unknown_after_error_in_execution() {
    let table = [
        ("run=CALL Z=I", Committed),
        ("E=42883 Z=I", NotCommitted),
        ("terminate=57P01", NotStarted),
        ("1 2 E=23505 Z=I", Unknown),
        ("1 2 E=57014 Z=I", Unknown),
        ("1 2 terminate=57P01", Unknown),
        ("run=CALL E=23503 Z=I", Unknown),
        ("", Unknown),
    ];
    assert_statuses(Direct, || build_statement("CALL p()"), "", &table);
}

#[test]
fn statement_with_reset_is_committed_from_commit_tag_onward() {
    let table = [
        ("run=BEGIN run=COMMIT 3 run=RESET Z=I", Committed),
        ("run=BEGIN 1 2 E=23503 Z=I", NotCommitted),
        ("run=BEGIN 1 2 terminate=57P01", Unknown),
        ("run=BEGIN 1 2", Unknown),
        ("run=BEGIN run=COMMIT E=57014 Z=I", Committed),
        ("run=BEGIN run=COMMIT 3 1 2 E=42501 Z=I", Committed),
        ("run=BEGIN run=COMMIT terminate=57P01", Committed),
        ("run=BEGIN run=COMMIT", Committed),
    ];
    assert_statuses(Direct, || add_reset(build_statement(INSERT)), "run=INSERT_0_1", &table);
}

#[test]
fn pinned_statement_is_classified_by_its_own_responses_and_not_by_recovery() {
    let table = [
        ("run=INSERT_0_1 run=COMMIT run=RESET run=COMMIT Z=I", Committed),
        ("terminate=57P01", NotStarted),
        ("pooler=FATAL/08P01", Unknown),
        ("1 2 E=23505 Z=E C=ROLLBACK C=RESET Z=I", NotCommitted),
        ("1 2 E=23505 Z=E terminate=57P01", NotCommitted),
        ("run=INSERT_0_1 1 2 E=23503 Z=I C=RESET Z=I", NotCommitted),
        ("run=INSERT_0_1 run=COMMIT E=57014 Z=E C=ROLLBACK C=RESET Z=I", Committed),
        ("run=INSERT_0_1 run=COMMIT E=57014 Z=E C=ROLLBACK", Committed),
    ];
    assert_statuses(TransactionPooler, || add_reset(build_statement(INSERT)), "run=BEGIN", &table);
}

#[test]
fn commit_of_transaction_is_committed_only_with_commit_tag() {
    let table = [
        ("run=COMMIT Z=I", Committed),
        ("run=COMMIT E=57014 Z=I", Committed),
        ("run=COMMIT", Committed),
        ("run=ROLLBACK Z=I", NotCommitted),
        ("1 2 E=40001 Z=I", NotCommitted),
        ("1 2 E=23503 Z=I", NotCommitted),
        ("1 2 E=08007 Z=I", Unknown),
        ("1 2 terminate=57P01", Unknown),
        ("terminate=57P01", NotStarted),
        ("FATAL=57P01", Unknown),
        ("", Unknown),
    ];
    assert_statuses(Direct, || build_commit(&[]), "", &table);
    assert_statuses(Direct, || build_transaction_statement("COMMIT"), "", &table);
}

#[test]
fn commit_after_failed_deferred_statement_is_not_committed() {
    let table = [("1 2 E=23505 Z=E", NotCommitted), ("run=INSERT_0_1 run=COMMIT Z=I", Committed)];
    assert_statuses(Direct, || build_commit(&[INSERT]), "", &table);
}

#[test]
fn error_after_commit_tag_is_not_reported_to_caller() {
    let mut fixture = ProtocolFixture::start(Direct, build_commit(&[]));
    classify_responses(&mut fixture, "run=COMMIT E=57014 Z=I");
    assert_eq!(fixture.protocol.evidence().error(), None);
}

#[test]
fn interrupted_wait_for_synchronous_standby_is_unknown() {
    let table = [("C=COMMIT Z=I", Unknown), ("C=COMMIT E=57014 Z=I", Unknown), ("", Unknown)];
    assert_statuses(Direct, || build_commit(&[]), "1 2 WARNING=SyncRepWaitForLSN", &table);
    let table = [
        ("WARNING=SyncRepWaitForLSN Z=I", Unknown),
        ("WARNING=SyncRepWaitForLSN", Unknown),
        ("WARNING=exec_stmt_raise Z=I", Committed),
    ];
    assert_statuses(Direct, || build_statement(INSERT), "run=INSERT_0_1", &table);
}

#[test]
fn success_after_cancel_request_is_unknown_only_with_synchronous_standby() {
    for (has_standby, is_cancelled, expected) in
        [(true, true, Unknown), (true, false, Committed), (false, true, Committed)]
    {
        let mut fixture = ProtocolFixture::start(Direct, build_statement(INSERT));
        fixture.protocol.set_synchronous_standby(has_standby);
        if is_cancelled {
            fixture.protocol.record_cancel_request();
        }
        assert_eq!(classify_responses(&mut fixture, "run=INSERT_0_1 Z=I"), expected);
        assert_eq!(
            fixture.protocol.evidence().failure(),
            (expected == Unknown).then_some(InternalFailure::ReplicationWaitCancelled)
        );
    }
}

#[test]
fn script_is_never_classified_as_not_started() {
    let table = [
        ("C=INSERT_0_1 C=INSERT_0_1 Z=I", Committed),
        ("E=42601 Z=I", NotCommitted),
        ("C=INSERT_0_1 E=23505 Z=I", NotCommitted),
        // The simple protocol commits before the last CommandComplete.
        ("C=INSERT_0_1 C=INSERT_0_1 E=57014 Z=I", Unknown),
        ("terminate=57P01", Unknown),
        ("", Unknown),
    ];
    assert_statuses(Direct, || build_script(&[INSERT; 2].join(";")), "", &table);
}

#[test]
fn script_that_fails_after_commit_tag_is_unknown() {
    let build_batch = || build_script(&format!("BEGIN; {INSERT}; COMMIT; BEGIN; {INSERT}; COMMIT"));
    let table = [
        ("E=23503 Z=I", NotCommitted),
        ("C=COMMIT C=BEGIN E=23505 Z=E", Unknown),
        ("C=COMMIT C=BEGIN C=INSERT_0_1 E=23503 Z=I", Unknown),
        ("C=COMMIT", Unknown),
        ("C=COMMIT C=BEGIN C=INSERT_0_1 C=COMMIT Z=I", Committed),
        // Only the lexer says that this COMMIT was the last statement, which is not evidence.
        ("C=COMMIT C=BEGIN C=INSERT_0_1 C=COMMIT E=57014 Z=I", Unknown),
    ];
    assert_statuses(Direct, build_batch, "C=BEGIN C=INSERT_0_1", &table);
}

#[test]
fn commit_tag_in_script_outranks_risk_from_lexer() {
    let build_batch =
        || Batch { risk: CommitRisk::InTransaction, ..build_script(&[INSERT; 2].join(";")) };
    for tag in ["C=COMMIT", "C=COMMIT_PREPARED", "C=PREPARE_TRANSACTION"] {
        let table = [("C=INSERT_0_1 Z=I", Committed), ("E=23505 Z=I", Unknown), ("", Unknown)];
        assert_statuses(Direct, build_batch, tag, &table);
    }
}

#[test]
fn script_with_reset_is_committed_from_appended_commit_tag_onward() {
    let prefix = format!("C=INSERT_0_1 C=INSERT_0_1 {END_MARKER} C=BEGIN");
    let table = [
        ("C=COMMIT C=RESET Z=I", Committed),
        ("E=23503 Z=I", NotCommitted),
        ("terminate=57P01", Unknown),
        ("C=COMMIT E=57014 Z=I", Committed),
        ("C=COMMIT", Committed),
    ];
    assert_statuses(Direct, || add_reset(build_script(&[INSERT; 2].join(";"))), &prefix, &table);
}

#[test]
fn script_that_writes_after_rolled_back_commit_may_have_committed() {
    // The COMMIT ends the failed transaction, and the INSERT then commits by itself.
    let mut fixture = ProtocolFixture::start(Direct, build_transaction_statement("SELECT 1/0"));
    classify_responses(&mut fixture, "1 E=22012 Z=E");
    fixture.send(build_script(&format!("COMMIT; {INSERT}")));
    let status = classify_responses(&mut fixture, "C=ROLLBACK C=INSERT_0_1 Z=I");
    assert!(status.may_have_committed(), "{status:?}");
}

#[test]
fn apply_sets_outcome_unknown_and_allows_retry_only_after_lost_connection() {
    for (status, is_unknown, retry_after_loss) in [
        (NotStarted, false, RetryPolicy::NewConnection),
        (ReadOnly, false, RetryPolicy::NewConnectionOnce),
        (NotCommitted, false, RetryPolicy::Never),
        (Committed, true, RetryPolicy::Never),
        (Unknown, true, RetryPolicy::Never),
    ] {
        for (kind, retry) in [
            (ErrorKind::ConnectionLost, retry_after_loss),
            (ErrorKind::Timeout, RetryPolicy::Never),
            (ErrorKind::Database, RetryPolicy::Never),
        ] {
            let original = Error::new(kind, "it failed").with_outcome_unknown(!is_unknown);
            let error = status.apply(original.with_retry(RetryPolicy::Reprepare));
            let actual = (error.kind(), error.outcome_unknown(), error.retry());
            assert_eq!(actual, (kind, is_unknown, retry), "{status:?}");
        }
    }
}
