//! What the envelope adds to a batch, and which responses it hides.

use test_support::messages::build_message;

use super::fixture::Topology::{Direct, StatementPooler, TransactionPooler};
use super::fixture::{ProtocolFixture, Topology, receive_with_every_split};
use super::messages::*;
use crate::protocol::message::field;
use crate::protocol::{Batch, Command, ConnectionState, Trailer, TransactionStatus};

const SELECT: &str = "SELECT f()";
const SCRIPT: &str = "SELECT 1; DELETE FROM t -- comment";
const SCRIPT_RESPONSES: &str = "T=n D=1 C=SELECT_1 C=DELETE_0";
const END_MARKER_SQL: &str = "SELECT 1 AS \"millpond end of script\"";

/// Runs a batch under every split of `responses`, and asserts that the caller receives `expected`.
#[track_caller]
fn run_batch(
    topology: Topology,
    build_batch: impl Fn() -> Batch,
    responses: &str,
    expected: &str,
) -> ProtocolFixture {
    let start = || ProtocolFixture::start(topology, build_batch());
    let (fixture, error) = receive_with_every_split(start, &build_responses(responses));
    assert_eq!((fixture.protocol.state(), error), (ConnectionState::Ready, None));
    assert_eq!(fixture.delivered, build_responses(expected).concat());
    fixture
}

fn build_select_with_reset() -> Batch {
    add_reset(build_statement(SELECT))
}

#[test]
fn statement_without_trailer_gets_only_sync_and_needs_reset() {
    for topology in [Direct, TransactionPooler] {
        let responses = "1 2 D=1 C=SELECT_1 Z=I";
        let fixture = run_batch(topology, || build_statement(SELECT), responses, responses);
        assert_eq!(collect_tags(&fixture.written), "PBES");
        assert!(fixture.protocol.changes().needs_reset);
    }
}

#[test]
fn direct_statement_is_followed_by_hidden_commit_and_reset() {
    let responses = "1 2 D=1 C=SELECT_1 run=BEGIN run=COMMIT 3 1 2 D=x C=RESET Z=I";
    let fixture = run_batch(Direct, build_select_with_reset, responses, "1 2 D=1 C=SELECT_1 Z=I");
    assert_eq!(collect_sql(&fixture.written), [SELECT, "BEGIN", "COMMIT", "RESET ALL"]);
    assert_eq!(collect_tags(&fixture.written), "PBEPBEPBECPBES");
    assert!(!fixture.protocol.changes().needs_reset);
}

#[test]
fn trailer_command_is_parsed_until_one_batch_succeeds() {
    let trailer = build_select_with_reset().trailer;
    let mut fixture = ProtocolFixture::connect(Direct);
    for (responses, is_parsed) in [
        ("1 2 E=22012 Z=I", true),
        ("run=SELECT_0 run=BEGIN run=COMMIT 3 run=RESET Z=I", true),
        ("run=SELECT_0 run=BEGIN run=COMMIT 2 C=RESET Z=I", false),
        ("run=SELECT_0 run=BEGIN run=COMMIT E=26000 Z=I", false),
        ("run=SELECT_0 run=BEGIN run=COMMIT 3 run=RESET Z=I", true),
    ] {
        fixture.send(Batch { trailer: trailer.clone(), ..build_statement(SELECT) });
        assert_eq!(collect_sql(&fixture.written).contains(&"RESET ALL"), is_parsed, "{responses}");
        fixture.receive(&build_responses(responses).concat()).unwrap();
    }
}

#[test]
fn pinned_statement_is_enclosed_in_hidden_transaction_with_one_sync() {
    let responses = "run=BEGIN 1 2 D=1 C=SELECT_1 run=COMMIT run=RESET run=COMMIT Z=I";
    let fixture =
        run_batch(TransactionPooler, build_select_with_reset, responses, "1 2 D=1 C=SELECT_1 Z=I");
    let expected = ["BEGIN", SELECT, "COMMIT AND CHAIN", "RESET ALL", "COMMIT"];
    assert_eq!(collect_sql(&fixture.written), expected);
    assert_eq!(collect_tags(&fixture.written), "PBE".repeat(5) + "S");
    assert!(!fixture.protocol.changes().needs_reset && fixture.recovery.is_empty());
}

#[test]
fn statement_behind_pooler_is_not_preceded_by_begin_if_block_is_not_allowed() {
    let fixture = ProtocolFixture::start(TransactionPooler, add_reset(build_statement("VACUUM")));
    let expected = ["VACUUM", "BEGIN", "COMMIT AND CHAIN", "RESET ALL", "COMMIT"];
    assert_eq!(collect_sql(&fixture.written), expected);

    // A pooler in statement mode must never see an open transaction at a ReadyForQuery.
    let fixture = ProtocolFixture::start(StatementPooler, build_select_with_reset());
    assert_eq!(collect_sql(&fixture.written), [SELECT, "BEGIN", "COMMIT", "RESET ALL"]);
}

#[test]
fn commit_of_transaction_precedes_reset_and_is_hidden() {
    let build_batch = || add_reset(build_commit(&[]));
    let fixture = run_batch(Direct, build_batch, "run=COMMIT 3 run=RESET Z=I", "Z=I");
    assert_eq!(collect_sql(&fixture.written), ["COMMIT", "RESET ALL"]);
}

#[test]
fn prefix_and_trailer_rows_are_hidden_and_recorded_only_on_request() {
    let build_batch = || {
        let mut batch = Batch::default();
        batch.push_sql("SELECT 'a'").unwrap();
        batch.record_next_rows();
        batch.push_sql("SELECT 'b'").unwrap();
        batch.end_prefix();
        batch.push_sql(SELECT).unwrap();
        let commands = vec![Command::new("SELECT 'c'"), Command::new("SELECT 'd'")];
        add_trailer(batch, Trailer { commands, recorded_count: 1, ..build_reset() })
    };
    let responses = ["a", "b", "1", "c", "d"].map(|value| format!("2 D={value} C=SELECT"));
    let mut fixture =
        run_batch(Direct, build_batch, &(responses.join(" ") + " Z=I"), "2 D=1 C=SELECT Z=I");
    assert_eq!(fixture.protocol.take_recorded_rows(), build_responses("D=b").concat());
    assert_eq!(fixture.protocol.take_trailer_values(), ["c"]);
}

#[test]
fn direct_script_gets_hidden_suffix_after_line_break() {
    let responses = format!("{SCRIPT_RESPONSES} {END_MARKER} C=BEGIN C=COMMIT C=RESET Z=I");
    let expected = format!("{SCRIPT_RESPONSES} Z=I");
    let fixture = run_batch(Direct, || add_reset(build_script(SCRIPT)), &responses, &expected);
    let expected_sql = format!("{SCRIPT}\n;{END_MARKER_SQL};BEGIN;COMMIT;RESET ALL");
    assert_eq!(collect_sql(&fixture.written), [expected_sql]);
    assert_eq!(collect_tags(&fixture.written), "Q");
    assert!(!fixture.protocol.changes().needs_reset);
}

#[test]
fn pinned_script_is_enclosed_in_hidden_transaction() {
    let responses =
        format!("C=BEGIN {SCRIPT_RESPONSES} {END_MARKER} C=COMMIT C=RESET C=COMMIT Z=I");
    let expected = format!("{SCRIPT_RESPONSES} Z=I");
    let fixture =
        run_batch(TransactionPooler, || add_reset(build_script(SCRIPT)), &responses, &expected);
    let expected_sql =
        format!("BEGIN;{SCRIPT}\n;{END_MARKER_SQL};COMMIT AND CHAIN;RESET ALL;COMMIT");
    assert_eq!(collect_sql(&fixture.written), [expected_sql]);
}

#[test]
fn error_position_in_pinned_script_is_relative_to_original_text() {
    let mut fixture = ProtocolFixture::start(TransactionPooler, add_reset(build_script(SCRIPT)));
    let position = collect_sql(&fixture.written)[0].find("DELETE").unwrap() + 1;
    let fields = format!("SERROR\0VERROR\0C42601\0P{position}\0\0");
    fixture.receive(&build_message(b'E', fields.as_bytes())).unwrap();
    let expected = (SCRIPT.find("DELETE").unwrap() + 1).to_string();
    assert_eq!(fixture.protocol.evidence().error().unwrap().get(field::POSITION), expected);
}

#[test]
fn script_is_unchanged_and_needs_reset_if_trailer_does_not_allow_scripts() {
    let build_batch =
        || add_trailer(build_script(SCRIPT), Trailer { allows_script: false, ..build_reset() });
    let responses = format!("{SCRIPT_RESPONSES} Z=I");
    let fixture = run_batch(Direct, build_batch, &responses, &responses);
    assert_eq!(collect_sql(&fixture.written), [SCRIPT]);
    assert!(fixture.protocol.changes().needs_reset);
}

#[test]
fn single_statement_script_is_sent_as_extended_and_answered_as_simple() {
    let responses = "1 2 n C=VACUUM run=BEGIN run=COMMIT 3 run=RESET Z=I";
    let fixture =
        run_batch(Direct, || add_reset(build_script("VACUUM")), responses, "C=VACUUM Z=I");
    assert_eq!(collect_sql(&fixture.written), ["VACUUM", "BEGIN", "COMMIT", "RESET ALL"]);
    assert!(collect_tags(&fixture.written).starts_with("PBDEP"));
}

#[test]
fn direct_error_skips_reset_and_leaves_it_needed() {
    for (responses, expected) in [
        ("1 2 E=22012 Z=I", "1 2 Z=I"),
        ("run=SELECT_0 run=BEGIN run=COMMIT E=57014 Z=I", "run=SELECT_0 Z=I"),
    ] {
        let fixture = run_batch(Direct, build_select_with_reset, responses, expected);
        assert!(fixture.protocol.changes().needs_reset && fixture.recovery.is_empty());
    }
}

#[test]
fn pinned_error_is_followed_by_hidden_rollback_and_reset() {
    let (statement, script) = (build_select_with_reset, || add_reset(build_script(SCRIPT)));
    let cases: [(&dyn Fn() -> Batch, _, _); 3] = [
        (&statement, "run=BEGIN 1 2 E=22012", "1 2 Z=I"),
        (&statement, "run=BEGIN run=SELECT_0 run=COMMIT E=57014", "run=SELECT_0 Z=I"),
        (&script, "C=BEGIN C=SELECT_0 E=22012", "C=SELECT_0 Z=I"),
    ];
    for (build_batch, failure, expected) in cases {
        let responses = format!("{failure} Z=E C=ROLLBACK D=x C=RESET Z=I");
        let fixture = run_batch(TransactionPooler, build_batch, &responses, expected);
        assert_eq!(collect_sql(&fixture.recovery), ["ROLLBACK;RESET ALL"]);
        assert!(!fixture.protocol.changes().needs_reset);
    }
}

#[test]
fn recovery_is_sent_only_after_ready_for_query() {
    let mut fixture = ProtocolFixture::start(TransactionPooler, build_select_with_reset());
    fixture.receive(&build_responses("run=BEGIN 1 2 E=22012").concat()).unwrap();
    assert!(fixture.recovery.is_empty());
    fixture.receive(&build_responses("Z=E").concat()).unwrap();
    assert_eq!(collect_tags(&fixture.recovery), "Q");
    assert_eq!(fixture.protocol.state(), ConnectionState::Busy);
}

#[test]
fn recovery_does_not_roll_back_transaction_that_caller_opened() {
    let build_batch = || add_reset(build_commit(&[SELECT]));
    let fixture = run_batch(TransactionPooler, build_batch, "1 2 E=22012 Z=E", "1 2 Z=E");
    assert_eq!(fixture.protocol.status(), TransactionStatus::Failed);
    assert!(fixture.protocol.changes().needs_reset && fixture.recovery.is_empty());
}

#[test]
fn error_during_recovery_ends_connection_and_keeps_first_error() {
    let start = || ProtocolFixture::start(TransactionPooler, build_select_with_reset());
    let responses = build_responses("run=BEGIN 1 2 E=22012 Z=E C=ROLLBACK E=57014 Z=I");
    let (fixture, error) = receive_with_every_split(start, &responses);
    assert!(error.unwrap().contains("the session reset failed"));
    assert_eq!(fixture.protocol.evidence().error().unwrap().code(), "22012");
}
