//! Seeded corruption of the messages in each direction.

use fastrand::Rng;
use test_support::messages::{build_message, corrupt_messages};

use super::fixture::{Exchange, INT4_OID, ProtocolFixture, Topology};
use super::messages::*;
use crate::protocol::{Batch, BatchEnd, CommitStatus, ConnectionState, classify};

const SEED_COUNT: u64 = 4_000;

fn select_topology(seed: u64) -> Topology {
    if seed.is_multiple_of(2) { Topology::TransactionPooler } else { Topology::Direct }
}

fn build_exchanges(topology: Topology) -> Vec<Exchange> {
    let execution = Exchange::execute((topology != Topology::Direct).then_some(INT4_OID));
    let responses = [build_asynchronous_messages(), build_responses("Z=T")].concat();
    vec![
        Exchange::prepare(),
        execution.clone(),
        Exchange::query("", responses),
        Exchange::fail_transaction(),
        Exchange::commit_failed_transaction(),
        execution,
    ]
}

/// Receives `responses` in reads of the sizes that `get_read_size` returns, and asserts the
/// invariants of the output. Returns whether the connection is still usable.
fn receive_in_chunks(
    fixture: &mut ProtocolFixture,
    mut responses: &[u8],
    mut get_read_size: impl FnMut() -> usize,
) -> bool {
    while !responses.is_empty() {
        let chunk = responses.split_off(..get_read_size().min(responses.len())).unwrap();
        let result = fixture.receive(chunk);
        assert!(has_only_complete_messages(&fixture.delivered));
        assert!(has_only_complete_messages(&fixture.recovery));
        if result.is_err() {
            return false;
        }
    }
    // The layers above end a batch at a ReadyForQuery and at nothing else.
    let has_ended = collect_tags(&fixture.delivered).ends_with('Z');
    assert_eq!(has_ended, fixture.protocol.state() == ConnectionState::Ready);
    true
}

/// Returns the state after each of `exchanges`, and whether the connection is still usable.
fn replay_exchanges(
    topology: Topology,
    exchanges: &[(&str, Vec<u8>, Vec<u8>)],
    mut get_read_size: impl FnMut() -> usize,
) -> (Vec<String>, bool) {
    let (mut fixture, mut states) = (ProtocolFixture::connect(topology), Vec::new());
    for (sql, requests, responses) in exchanges {
        fixture.send_from_client(sql, requests);
        assert!(
            has_only_complete_messages(&fixture.written) || !has_only_complete_messages(requests)
        );
        let is_usable = receive_in_chunks(&mut fixture, responses, &mut get_read_size);
        states.push(fixture.format_state());
        if !is_usable || fixture.protocol.state() != ConnectionState::Ready {
            return (states, is_usable);
        }
    }
    (states, true)
}

/// `corrupt_exchange` returns the requests and the responses that replace those of one exchange.
fn fuzz_exchanges(corrupt_exchange: impl Fn(Exchange, &mut Rng) -> (Vec<u8>, Vec<u8>)) {
    let mut usable_count = 0;
    for seed in 0..SEED_COUNT {
        let (mut rng, topology) = (Rng::with_seed(seed), select_topology(seed));
        let originals = build_exchanges(topology);
        let mut exchanges: Vec<_> =
            originals.iter().map(|e| (e.sql, e.requests.concat(), e.responses.concat())).collect();
        let index = rng.usize(..exchanges.len());
        let (requests, responses) = corrupt_exchange(originals[index].clone(), &mut rng);
        exchanges[index] = (originals[index].sql, requests, responses);

        let expected = replay_exchanges(topology, &exchanges, || usize::MAX);
        let actual = replay_exchanges(topology, &exchanges, || rng.usize(1..20));
        assert_eq!(actual, expected, "seed {seed}");
        usable_count += u64::from(expected.1);
    }
    assert!(usable_count > SEED_COUNT / 4, "only {usable_count} inputs passed the header check");
}

#[test]
fn corrupt_responses_give_complete_messages_or_error_under_any_split() {
    fuzz_exchanges(|exchange, rng| {
        (exchange.requests.concat(), corrupt_messages(exchange.responses, rng))
    });
}

#[test]
fn corrupt_requests_are_rewritten_to_complete_messages() {
    fuzz_exchanges(|exchange, rng| {
        // `Batch::from_client` requires a terminated batch.
        let requests = [corrupt_messages(exchange.requests, rng), build_message(b'S', b"")];
        (requests.concat(), exchange.responses.concat())
    });
}

#[test]
fn corrupt_startup_gives_complete_messages_or_error() {
    for seed in 0..SEED_COUNT / 10 {
        let mut fixture = ProtocolFixture::new();
        let responses = corrupt_messages(build_startup_responses(), &mut Rng::with_seed(seed));
        _ = fixture.receive(&responses);
        assert!(has_only_complete_messages(&fixture.delivered), "seed {seed}");
    }
}

/// Returns one of six batches with a reset, and its responses in the notation of `build_responses`.
fn build_trailer_case(topology: Topology, index: u64) -> (Batch, String) {
    let (statement, script) = (build_statement("SELECT f()"), build_script("SELECT 1; SELECT f()"));
    let rows = "T=n D=1 C=SELECT_1 T=n D=2 C=SELECT_1";
    let (batch, responses) = match (topology, index % 3) {
        (Topology::Direct, 0) => {
            (statement, "1 2 D=1 C=SELECT_1 run=BEGIN run=COMMIT 3 run=RESET Z=I".into())
        }
        (Topology::Direct, 1) => {
            (script, format!("{rows} {END_MARKER} C=BEGIN C=COMMIT C=RESET Z=I"))
        }
        (Topology::Direct, _) => (statement, "1 2 D=1 E=22012 Z=I".into()),
        (_, 0) => {
            (statement, "run=BEGIN 1 2 D=1 C=SELECT_1 run=COMMIT run=RESET run=COMMIT Z=I".into())
        }
        (_, 1) => (script, format!("C=BEGIN {rows} {END_MARKER} C=COMMIT C=RESET C=COMMIT Z=I")),
        _ => (statement, "run=BEGIN 1 2 D=1 E=22012 Z=E C=ROLLBACK C=RESET Z=I".into()),
    };
    (add_reset(batch), responses)
}

#[test]
fn corrupt_responses_to_batch_with_trailer_give_same_state_under_any_split() {
    let mut usable_count = 0;
    for seed in 0..SEED_COUNT {
        let (mut rng, topology) = (Rng::with_seed(seed), select_topology(seed));
        let notation = build_trailer_case(topology, seed).1;
        let responses = corrupt_messages(build_responses(&notation), &mut rng);
        let receive_responses = |get_read_size: &mut dyn FnMut() -> usize| {
            let mut fixture =
                ProtocolFixture::start(topology, build_trailer_case(topology, seed).0);
            let is_usable = receive_in_chunks(&mut fixture, &responses, get_read_size);
            assert!(collect_tags(&fixture.recovery).len() <= 1, "seed {seed}");
            (fixture.format_state(), is_usable)
        };
        let expected = receive_responses(&mut || usize::MAX);
        assert_eq!(receive_responses(&mut || rng.usize(1..20)), expected, "seed {seed}");
        usable_count += u64::from(expected.1);
    }
    assert!(usable_count > SEED_COUNT / 4, "only {usable_count} inputs passed the header check");
}

#[test]
fn committing_batch_with_eof_at_any_offset_is_committed_only_after_commit_tag() {
    let commit_tag = build_responses("C=COMMIT").concat();
    for topology in [Topology::Direct, Topology::TransactionPooler] {
        for index in 0..2 {
            let responses = build_responses(&build_trailer_case(topology, index).1).concat();
            for length in 0..responses.len() {
                let batch = build_trailer_case(topology, index).0;
                let mut fixture = ProtocolFixture::start(topology, batch);
                fixture.receive(&responses[..length]).unwrap();
                let has_commit_tag =
                    responses[..length].windows(commit_tag.len()).any(|bytes| bytes == commit_tag);
                assert_eq!(
                    classify(fixture.protocol.evidence(), BatchEnd::ConnectionLost),
                    if has_commit_tag { CommitStatus::Committed } else { CommitStatus::Unknown },
                    "{topology:?}, case {index}, length {length}"
                );
            }
        }
    }
}
