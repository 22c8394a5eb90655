//! A `Protocol` with its buffers, and the exchanges of `postgres::Client` that tests replay.

use std::sync::Arc;

use bytes::BytesMut;
use test_support::messages::{build_message, build_row_description};

use super::messages::{Messages, build_responses, build_startup_responses};
use crate::config::Config;
use crate::error::Result;
use crate::protocol::{Batch, Protocol, TransactionStatus};

pub(super) const INT4_OID: u32 = 23;

/// Longer input is split at one offset at a time, because the number of pairs is quadratic.
const MAX_DOUBLE_SPLIT_LENGTH: usize = 110;

/// What lies between the client and the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topology {
    Direct,
    TransactionPooler,
    StatementPooler,
}

/// One batch that `postgres::Client` writes, and the server's responses to it.
#[derive(Clone)]
pub(super) struct Exchange {
    /// Empty if the batch carries no SQL to analyze.
    pub(super) sql: &'static str,
    pub(super) requests: Messages,
    pub(super) responses: Messages,
}

impl Exchange {
    pub(super) fn query(sql: &'static str, responses: Messages) -> Exchange {
        let requests = vec![build_message(b'Q', format!("{sql}\0").as_bytes())];
        Exchange { sql, requests, responses }
    }

    pub(super) fn prepare() -> Exchange {
        let requests = vec![
            build_message(b'P', b"s\0SELECT n\0\0\0"),
            build_message(b'D', b"Ss\0"),
            build_message(b'S', b""),
        ];
        let mut responses = build_responses("1 Z=I");
        responses.splice(1..1, [build_message(b't', &[0; 2]), build_row_description(INT4_OID)]);
        Exchange { sql: "SELECT n", requests, responses }
    }

    /// Executes the statement of [`prepare`](Self::prepare). Behind a pooler the server describes
    /// the column again, with the type `described_oid`.
    pub(super) fn execute(described_oid: Option<u32>) -> Exchange {
        let mut responses = match described_oid {
            Some(oid) => [build_responses("1 2"), vec![build_row_description(oid)]].concat(),
            None => build_responses("2"),
        };
        responses.extend(build_responses("D=1234 C=SELECT_1 Z=I"));
        let bind = build_message(b'B', b"\0s\0\0\0\0\0\0\0");
        let requests = vec![bind, build_message(b'E', &[0; 5]), build_message(b'S', b"")];
        Exchange { sql: "", requests, responses }
    }

    pub(super) fn fail_transaction() -> Exchange {
        Exchange::query("SELECT 1/0", build_responses("E=22012 Z=E"))
    }

    pub(super) fn commit_failed_transaction() -> Exchange {
        Exchange::query("COMMIT", build_responses("C=ROLLBACK Z=I"))
    }
}

/// A protocol with the buffers that a connection keeps around it.
pub(super) struct ProtocolFixture {
    pub(super) protocol: Protocol,
    read_buffer: Vec<u8>,
    /// The last batch.
    pub(super) written: Vec<u8>,
    /// What the protocol itself has sent since the last batch.
    pub(super) recovery: Vec<u8>,
    /// The responses for the owner of the last batch.
    pub(super) delivered: BytesMut,
}

impl ProtocolFixture {
    pub(super) fn new() -> ProtocolFixture {
        let config: Config = "host=unused user=unused".parse().unwrap();
        let protocol = Protocol::new(config.require_auth, Arc::default());
        let (read_buffer, written, recovery, delivered) = Default::default();
        ProtocolFixture { protocol, read_buffer, written, recovery, delivered }
    }

    /// Returns a fixture that has completed the startup.
    pub(super) fn connect(topology: Topology) -> ProtocolFixture {
        let mut fixture = ProtocolFixture::new();
        fixture.receive(&build_startup_responses().concat()).unwrap();
        fixture.protocol.changes = Default::default();
        if topology != Topology::Direct {
            fixture.protocol.expect_shared_backends(topology == Topology::TransactionPooler);
        }
        fixture
    }

    /// Returns a connected fixture with `batch` in flight.
    pub(super) fn start(topology: Topology, batch: Batch) -> ProtocolFixture {
        let mut fixture = ProtocolFixture::connect(topology);
        fixture.send(batch);
        fixture
    }

    pub(super) fn send(&mut self, mut batch: Batch) {
        self.protocol.start_batch(&mut batch);
        self.written = batch.bytes().to_vec();
        self.recovery.clear();
        self.delivered.clear();
    }

    /// Sends `requests` as a batch of `postgres::Client`.
    pub(super) fn send_from_client(&mut self, sql: &str, requests: &[u8]) {
        let mut batch = Batch::from_client(requests.into());
        if !sql.is_empty() {
            let info = self.protocol.inspect_sql(sql);
            self.protocol.validate_statement(&info).unwrap();
            batch.plan_transaction(&info, self.protocol.status() != TransactionStatus::Idle);
        }
        self.send(batch);
    }

    pub(super) fn receive(&mut self, bytes: &[u8]) -> Result<()> {
        self.read_buffer.extend_from_slice(bytes);
        loop {
            let (length, result) =
                self.protocol.process_input(&self.read_buffer, &mut self.delivered);
            self.read_buffer.drain(..length);
            self.recovery.extend(self.protocol.take_pending_output().unwrap_or_default());
            if result.is_err() || length == 0 {
                return result;
            }
        }
    }

    /// Formats everything that the layers above can observe.
    pub(super) fn format_state(&self) -> String {
        let Protocol { state, status, backend_key, fatal_error, notifications, .. } =
            &self.protocol;
        let Protocol { changes, evidence, envelope, .. } = &self.protocol;
        let flags = (changes.needs_reset, changes.saw_read_only_error, &changes.last_error);
        let connection = (state, status, backend_key, fatal_error, notifications);
        let output = (&self.delivered, &self.recovery, &envelope.recorded_values);
        let has_changed_parameters = changes.has_changed_parameters();
        format!("{:?}", (connection, flags, has_changed_parameters, evidence, output))
    }
}

/// Passes `responses` to fixtures from `start`: in one read, byte by byte, and split at every pair
/// of offsets. Asserts that all agree, and returns one of them with the connection error, if any.
pub(super) fn receive_with_every_split(
    start: impl Fn() -> ProtocolFixture,
    responses: &Messages,
) -> (ProtocolFixture, Option<String>) {
    let bytes = responses.concat();
    let receive_chunks = |chunks: &[&[u8]]| {
        let mut fixture = start();
        let result = chunks.iter().try_for_each(|chunk| fixture.receive(chunk));
        (fixture, result.err().map(|error| error.to_string()))
    };
    let (unsplit, error) = receive_chunks(&[&bytes]);
    let expected = (unsplit.format_state(), error.clone());
    let assert_same_result = |chunks: &[&[u8]]| {
        let (fixture, error) = receive_chunks(chunks);
        assert_eq!((fixture.format_state(), error), expected, "{chunks:?}");
    };
    assert_same_result(&bytes.chunks(1).collect::<Vec<_>>());
    for second in 0..bytes.len() {
        let max_first = if bytes.len() <= MAX_DOUBLE_SPLIT_LENGTH { second } else { 0 };
        for first in 0..=max_first {
            assert_same_result(&[&bytes[..first], &bytes[first..second], &bytes[second..]]);
        }
    }
    (unsplit, error)
}
