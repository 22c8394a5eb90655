//! The handling of responses, which must not depend on how they are split into reads.

use test_support::messages::build_message;

use super::fixture::Topology::{Direct, TransactionPooler};
use super::fixture::{Exchange, INT4_OID, ProtocolFixture, Topology, receive_with_every_split};
use super::messages::{
    build_asynchronous_messages, build_responses, build_startup_responses, collect_tags,
};
use crate::protocol::message::ErrorResponse;
use crate::protocol::{BackendKey, ConnectionState, InternalFailure, TransactionStatus};

const FLOAT4_OID: u32 = 700;

/// Replays `exchanges`, and splits the responses of the last one.
fn replay_exchanges(
    topology: Topology,
    exchanges: &[Exchange],
) -> (ProtocolFixture, Option<String>) {
    let (last, earlier) = exchanges.split_last().unwrap();
    let start = || {
        let mut fixture = ProtocolFixture::connect(topology);
        for exchange in earlier {
            fixture.send_from_client(exchange.sql, &exchange.requests.concat());
            fixture.receive(&exchange.responses.concat()).unwrap();
        }
        fixture.send_from_client(last.sql, &last.requests.concat());
        fixture
    };
    receive_with_every_split(start, &last.responses)
}

#[test]
fn startup_records_backend_key_and_parameters() {
    let (ProtocolFixture { protocol, .. }, error) =
        receive_with_every_split(ProtocolFixture::new, &build_startup_responses());
    assert_eq!((protocol.state(), error), (ConnectionState::Ready, None));
    assert_eq!(protocol.backend_key(), Some(BackendKey { process_id: 1, secret: 2 }));
    assert_eq!(protocol.parameter("TimeZone"), Some("UTC"));
}

#[test]
fn startup_with_http_response_fails_without_waiting_for_more_input() {
    let responses = vec![b"HTTP/1.1 400 Bad Request".to_vec()];
    let (_, error) = receive_with_every_split(ProtocolFixture::new, &responses);
    assert!(error.unwrap().contains("protocol error: invalid message header"));
}

#[test]
fn asynchronous_messages_between_rows_are_recorded_and_not_delivered() {
    let mut exchange = Exchange::execute(None);
    let expected = exchange.responses.concat();
    exchange.responses.splice(2..2, build_asynchronous_messages());
    let (mut fixture, error) = replay_exchanges(Direct, &[exchange]);
    assert_eq!((&fixture.delivered[..], error), (&expected[..], None));
    assert_eq!(collect_tags(&fixture.protocol.take_notifications()), "A");
    assert!(fixture.protocol.changes().has_changed_parameters());
}

#[test]
fn parameter_restored_to_original_value_is_not_a_change() {
    let build_status = |zone: &str| build_message(b'S', format!("TimeZone\0{zone}\0").as_bytes());
    let responses = vec![build_status("CET"), build_status("UTC"), build_message(b'Z', b"I")];
    let (fixture, _) = replay_exchanges(Direct, &[Exchange::query("", responses)]);
    let changes = fixture.protocol.changes();
    assert!(!changes.has_changed_parameters() && !changes.needs_reset);
}

#[test]
fn failed_batch_stays_in_flight_until_ready_for_query() {
    let mut unfinished = Exchange::fail_transaction();
    unfinished.responses.pop();
    assert_eq!(replay_exchanges(Direct, &[unfinished]).0.protocol.state(), ConnectionState::Busy);

    let (ProtocolFixture { protocol, delivered, .. }, error) =
        replay_exchanges(Direct, &[Exchange::fail_transaction()]);
    assert_eq!(
        (protocol.state(), protocol.status(), error),
        (ConnectionState::Ready, TransactionStatus::Failed, None)
    );
    assert_eq!(protocol.evidence().error().map(ErrorResponse::code), Some("22012"));
    assert_eq!(collect_tags(&delivered), "Z");
}

#[test]
fn fatal_error_ends_connection_immediately_and_is_recorded() {
    let exchange = Exchange::query("", build_responses("FATAL=57P01 Z=I"));
    let (ProtocolFixture { protocol, delivered, .. }, error) =
        replay_exchanges(Direct, &[exchange]);
    assert_eq!(collect_tags(&delivered), "");
    assert_eq!(protocol.fatal_error().map(ErrorResponse::code), Some("57P01"));
    assert_eq!(protocol.evidence().error(), protocol.fatal_error());
    assert!(error.unwrap().contains("57P01"));
}

#[test]
fn commit_with_rollback_tag_is_an_internal_failure() {
    let exchanges = [Exchange::fail_transaction(), Exchange::commit_failed_transaction()];
    let (fixture, _) = replay_exchanges(Direct, &exchanges);
    let failure = fixture.protocol.evidence().failure().unwrap();
    assert_eq!((failure, failure.code()), (InternalFailure::CommitRolledBack, "25P02"));
    assert_eq!(collect_tags(&fixture.delivered), "Z");
}

#[test]
fn unsolicited_row_invalid_length_or_invalid_status_ends_connection() {
    let invalid_length = vec![b"D\0\0\0\x03".to_vec()];
    for responses in [build_responses("Z=I D=1"), invalid_length, build_responses("Z=?")] {
        let (fixture, error) = replay_exchanges(Direct, &[Exchange::query("", responses)]);
        assert!(error.is_some() && !collect_tags(&fixture.delivered).contains('D'));
    }
}

#[test]
fn copy_in_accepts_data_until_copy_done() {
    let exchange = Exchange::query("", vec![build_message(b'G', &[0; 3])]);
    let (ProtocolFixture { mut protocol, .. }, _) = replay_exchanges(Direct, &[exchange]);
    protocol.record_output(&build_message(b'd', b"1\n"));
    assert_eq!(protocol.state(), ConnectionState::CopyIn);
    protocol.record_output(&build_message(b'c', b""));
    assert_eq!(protocol.state(), ConnectionState::Busy);
}

#[test]
fn deferred_close_precedes_next_batch_and_its_response_is_hidden() {
    let mut exchange = Exchange::execute(None);
    exchange.responses.insert(0, build_message(b'3', b""));
    let start = || {
        let mut fixture = ProtocolFixture::connect(Direct);
        fixture.protocol.close_later(b'S', b"old");
        fixture.send_from_client("", &exchange.requests.concat());
        fixture
    };
    let (fixture, _) = receive_with_every_split(start, &exchange.responses);
    assert_eq!(collect_tags(&fixture.written), "CBES");
    assert_eq!(collect_tags(&fixture.delivered), "2DCZ");
}

#[test]
fn named_statement_behind_pooler_is_parsed_again_with_hidden_responses() {
    let exchanges = [Exchange::prepare(), Exchange::execute(Some(INT4_OID))];
    let (fixture, _) = replay_exchanges(TransactionPooler, &exchanges);
    assert_eq!(collect_tags(&fixture.written), "PBDES");
    assert!(fixture.written.starts_with(&build_message(b'P', b"\0SELECT n\0\0\0")));
    assert_eq!(fixture.delivered, Exchange::execute(None).responses.concat());
}

#[test]
fn changed_column_type_behind_pooler_is_an_internal_failure_without_rows() {
    let exchanges = [Exchange::prepare(), Exchange::execute(Some(FLOAT4_OID))];
    let (fixture, _) = replay_exchanges(TransactionPooler, &exchanges);
    let failure = fixture.protocol.evidence().failure().unwrap();
    assert_eq!((failure, failure.code()), (InternalFailure::ColumnsChanged, "0A000"));
    assert_eq!(collect_tags(&fixture.delivered), "2Z");
}
