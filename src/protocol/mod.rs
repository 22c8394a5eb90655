//! Protocol messages and the state of one connection. This layer performs no I/O.
//!
//! Only one batch is in flight at a time. A batch ends with a Sync or is a single Query, and its
//! responses end with one ReadyForQuery, so every response has exactly one owner.

mod batch;
mod changes;
mod envelope;
pub(crate) mod message;
mod notices;
mod outcome;
mod rewriter;
mod statement;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::BytesMut;
use postgres::error::SqlState;

pub(crate) use batch::{Batch, Command, Ending, StatementName, finish_message};
pub(crate) use changes::{SchemaVersion, SessionChanges};
use envelope::Envelope;
pub(crate) use envelope::Trailer;
use message::{ErrorResponse, Message, backend, decode_text, field, frontend, split_string};
use notices::Notices;
pub(crate) use outcome::{BatchEnd, CommitRisk, CommitStatus, Evidence, InternalFailure, classify};
use rewriter::{FilterAction, StatementRewriter};
pub(crate) use statement::build_pooler_rejection;

use crate::config::{AuthMethod, AuthMethods};
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnectionState {
    Startup,
    Ready,
    /// A batch is in flight.
    Busy,
    /// A batch is in flight, and the server is waiting for COPY data.
    CopyIn,
}

/// The transaction status in the last ReadyForQuery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum TransactionStatus {
    Idle = b'I',
    InTransaction = b'T',
    Failed = b'E',
}

/// The contents of BackendKeyData, which identify the target of a CancelRequest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BackendKey {
    pub(crate) process_id: i32,
    pub(crate) secret: i32,
}

/// The state of one connection, derived from the messages sent and received.
pub(crate) struct Protocol {
    state: ConnectionState,
    status: TransactionStatus,
    backend_key: Option<BackendKey>,
    parameters: HashMap<String, String>,
    changes: SessionChanges,
    schema_version: Arc<SchemaVersion>,
    /// The error with which the server ended the connection.
    fatal_error: Option<ErrorResponse>,
    /// NotificationResponse messages that have not been taken.
    notifications: BytesMut,
    notices: Notices,
    allowed_auth_methods: AuthMethods,
    saw_auth_request: bool,
    /// Close messages to be pipelined with the next batch.
    pending_closes: BytesMut,
    /// A batch that the protocol itself needs sent. See [`Envelope::start_recovery`].
    pending_output: BytesMut,
    /// Present if each transaction may run on a different backend.
    rewriter: Option<StatementRewriter>,
    /// Whether a transaction block can be used to keep a shared backend after an error.
    pins_backend: bool,
    keeps_commands: bool,
    prepared_commands: Vec<StatementName>,
    /// The commands that the batch in flight prepares.
    parsed_commands: Vec<StatementName>,
    envelope: Envelope,
    evidence: Evidence,
    /// Whether the batch in flight starts with the caller's own COMMIT.
    expects_commit: bool,
    /// Whether the batch in flight already contains the data of its COPY.
    has_copy_data: bool,
    was_cancel_sent: bool,
    has_synchronous_standby: bool,
}

impl Protocol {
    pub(crate) fn new(
        allowed_auth_methods: AuthMethods,
        schema_version: Arc<SchemaVersion>,
    ) -> Protocol {
        Protocol {
            state: ConnectionState::Startup,
            status: TransactionStatus::Idle,
            backend_key: None,
            parameters: HashMap::new(),
            changes: SessionChanges::default(),
            schema_version,
            fatal_error: None,
            notifications: BytesMut::new(),
            notices: Notices::default(),
            allowed_auth_methods,
            saw_auth_request: false,
            pending_closes: BytesMut::new(),
            pending_output: BytesMut::new(),
            rewriter: None,
            pins_backend: false,
            keeps_commands: true,
            prepared_commands: Vec::new(),
            parsed_commands: Vec::new(),
            envelope: Envelope::default(),
            evidence: Evidence::default(),
            expects_commit: false,
            has_copy_data: false,
            was_cancel_sent: false,
            has_synchronous_standby: false,
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> ConnectionState {
        self.state
    }

    #[inline]
    pub(crate) fn status(&self) -> TransactionStatus {
        self.status
    }

    pub(crate) fn backend_key(&self) -> Option<BackendKey> {
        self.backend_key
    }

    /// The value of a parameter that the server reports, such as `client_encoding`.
    pub(crate) fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub(crate) fn fatal_error(&self) -> Option<&ErrorResponse> {
        self.fatal_error.as_ref()
    }

    /// What is known about the batch in flight, or the last batch.
    #[inline]
    pub(crate) fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// Replaces the commit risk of the batch in flight. A COPY cannot commit until its data ends.
    pub(crate) fn set_commit_risk(&mut self, risk: CommitRisk) {
        self.evidence.risk = risk;
    }

    /// Takes the values that the trailer of the last batch returned.
    pub(crate) fn take_trailer_values(&mut self) -> Vec<String> {
        std::mem::take(&mut self.envelope.recorded_values)
    }

    #[inline]
    pub(crate) fn changes(&self) -> &SessionChanges {
        &self.changes
    }

    #[inline]
    pub(crate) fn changes_mut(&mut self) -> &mut SessionChanges {
        &mut self.changes
    }

    /// Takes the DataRow messages of the prefix command that the last batch recorded.
    pub(crate) fn take_recorded_rows(&mut self) -> BytesMut {
        std::mem::take(&mut self.envelope.recorded_rows)
    }

    pub(crate) fn is_running_script(&self) -> bool {
        self.evidence.is_script
    }

    pub(crate) fn set_synchronous_standby(&mut self, has_synchronous_standby: bool) {
        self.has_synchronous_standby = has_synchronous_standby;
    }

    pub(crate) fn record_cancel_request(&mut self) {
        self.was_cancel_sent = true;
    }

    #[inline]
    pub(crate) fn has_notifications(&self) -> bool {
        !self.notifications.is_empty()
    }

    pub(crate) fn take_notifications(&mut self) -> BytesMut {
        std::mem::take(&mut self.notifications)
    }

    /// From now on, sends internal commands as the unnamed statement.
    pub(crate) fn stop_preparing_commands(&mut self) {
        self.keeps_commands = false;
    }

    /// From now on, assumes that each transaction may run on a different backend.
    pub(crate) fn expect_shared_backends(&mut self, allows_transaction_blocks: bool) {
        self.rewriter = Some(StatementRewriter::default());
        self.pins_backend = allows_transaction_blocks;
        self.stop_preparing_commands();
    }

    #[inline]
    pub(crate) fn has_shared_backends(&self) -> bool {
        self.rewriter.is_some()
    }

    /// Whether a pooler in statement mode closes the connection after BEGIN.
    pub(crate) fn rejects_transaction_blocks(&self) -> bool {
        self.has_shared_backends() && !self.pins_backend
    }

    /// Closes a statement (`b'S'`) or portal (`b'P'`) with the next batch.
    pub(crate) fn close_later(&mut self, kind: u8, name: &[u8]) {
        match &mut self.rewriter {
            Some(rewriter) if kind == b'S' => rewriter.remove_statement(name),
            // A portal ends with its transaction.
            Some(_) if self.status == TransactionStatus::Idle => {}
            _ => message::write(frontend::CLOSE, &[&[kind], name, b"\0"], &mut self.pending_closes),
        }
    }

    /// Completes `batch`, whose bytes must then be written.
    pub(crate) fn start_batch(&mut self, batch: &mut Batch) {
        if let Some(rewriter) = &mut self.rewriter {
            rewriter.start_batch(batch.is_from_client.then_some(&mut batch.bytes));
        }
        (self.envelope, self.evidence) = Envelope::wrap(batch, self);
        self.notices.start_batch(batch.mutes_notices);
        self.parsed_commands = std::mem::take(&mut batch.parsed_commands);
        if !self.pending_closes.is_empty() {
            self.pending_closes.extend_from_slice(&batch.bytes);
            batch.bytes = std::mem::take(&mut self.pending_closes);
        }
        (self.state, self.expects_commit) = (ConnectionState::Busy, batch.starts_with_commit);
        (self.has_copy_data, self.was_cancel_sent) = (batch.has_copy_data, false);
        self.changes.needs_reset |= !matches!(batch.risk, CommitRisk::None | CommitRisk::ReadOnly);
    }

    /// Records that `messages` are being sent during startup or a COPY.
    pub(crate) fn record_output(&mut self, messages: &[u8]) {
        if self.state == ConnectionState::CopyIn
            && Message::iter(messages).any(|message| message.tag() != frontend::COPY_DATA)
        {
            self.state = ConnectionState::Busy;
        }
    }

    /// Takes the batch that must be written before more responses can arrive, if there is one.
    #[inline]
    pub(crate) fn take_pending_output(&mut self) -> Option<BytesMut> {
        (!self.pending_output.is_empty()).then(|| std::mem::take(&mut self.pending_output))
    }

    /// Tells the pool's other connections about DDL that may have been committed.
    #[inline]
    pub(crate) fn publish_ddl(&mut self) {
        self.changes.publish_ddl(&self.schema_version);
    }

    /// Processes the complete messages in `input` up to the first ReadyForQuery, and appends the
    /// responses for the batch's owner to `out`. Returns the number of bytes consumed. After an
    /// error the connection is unusable.
    pub(crate) fn process_input(
        &mut self,
        input: &[u8],
        out: &mut BytesMut,
    ) -> (usize, Result<()>) {
        let mut consumed = 0;
        loop {
            let remaining = &input[consumed..];
            // A text greeting from another kind of server decodes as a length above 16 MB, which
            // no startup response has.
            let is_foreign = self.state == ConnectionState::Startup
                && remaining.get(1).is_some_and(|&high_byte| high_byte != 0);
            let message = match Message::parse(remaining) {
                Ok(Some(message)) => message,
                Ok(None) if !is_foreign => return (consumed, Ok(())),
                Ok(None) | Err(_) => {
                    let reason = format!("invalid message header (type {:#04x})", remaining[0]);
                    return (consumed, Err(protocol_error(reason)));
                }
            };
            consumed += message.bytes().len();
            let result = self.process_message(message, out);
            if result.is_err() || message.tag() == backend::READY_FOR_QUERY {
                return (consumed, result);
            }
        }
    }

    #[inline]
    fn process_message(&mut self, message: Message<'_>, out: &mut BytesMut) -> Result<()> {
        if message.tag() == backend::DATA_ROW
            && self.state == ConnectionState::Busy
            && self.envelope.is_in_caller_section()
            && self.evidence.failure.is_none()
        {
            out.extend_from_slice(message.bytes());
            return Ok(());
        }
        match message.tag() {
            backend::NOTICE_RESPONSE => self.record_notice(ErrorResponse::new(message)),
            backend::PARAMETER_STATUS => self.record_parameter(message),
            backend::NOTIFICATION_RESPONSE => {
                self.changes.needs_reset = true;
                self.notifications.extend_from_slice(message.bytes());
            }
            backend::ERROR_RESPONSE => return self.record_error(ErrorResponse::new(message)),
            tag if self.state == ConnectionState::Ready => {
                let tag = char::from(tag);
                return Err(protocol_error(format!("unexpected message {tag:?} while idle")));
            }
            backend::CLOSE_COMPLETE => {}
            backend::READY_FOR_QUERY => return self.finish_batch(message, out),
            _ => {
                if self.record_response(message)? {
                    out.extend_from_slice(message.bytes());
                }
            }
        }
        Ok(())
    }

    /// Returns whether `message` is to be delivered.
    fn record_response(&mut self, message: Message<'_>) -> Result<bool> {
        if !self.envelope.record_response(message, &mut self.evidence) {
            return Ok(false);
        }
        let read_i32 =
            |offset: usize| Some(i32::from_be_bytes(*message.body().get(offset..)?.first_chunk()?));
        match message.tag() {
            backend::AUTHENTICATION => self.check_auth_method(read_i32(0))?,
            backend::BACKEND_KEY_DATA => {
                let key = read_i32(0).zip(read_i32(4));
                self.backend_key =
                    key.map(|(process_id, secret)| BackendKey { process_id, secret });
            }
            backend::COPY_IN_RESPONSE if !self.has_copy_data => {
                self.state = ConnectionState::CopyIn
            }
            backend::COMMAND_COMPLETE => {
                let tag = message.command_tag();
                self.changes.record_command_tag(tag);
                if self.changes.has_removed_prepared_statements {
                    self.prepared_commands.clear();
                }
                if std::mem::take(&mut self.expects_commit) && tag == "ROLLBACK" {
                    self.evidence.failure = Some(InternalFailure::CommitRolledBack);
                }
            }
            _ => {}
        }
        let action = self.rewriter.as_mut().map(|rewriter| rewriter.filter_response(message));
        if action == Some(FilterAction::ColumnsChanged) {
            self.evidence.failure = Some(InternalFailure::ColumnsChanged);
        }
        Ok(self.evidence.failure.is_none() && action != Some(FilterAction::Hide))
    }

    /// Enforces `require_auth` before the driver can answer the request with a password.
    fn check_auth_method(&mut self, request: Option<i32>) -> Result<()> {
        let method = match request {
            Some(0) if !self.saw_auth_request => AuthMethod::None,
            Some(3) => AuthMethod::Password,
            Some(5) => AuthMethod::Md5,
            Some(10) => AuthMethod::ScramSha256,
            _ => return Ok(()),
        };
        self.saw_auth_request = true;
        if self.allowed_auth_methods.allows(method) {
            return Ok(());
        }
        let message =
            format!("the server's authentication method ({method}) is not allowed by require_auth");
        Err(Error::new(ErrorKind::Connect, message))
    }

    fn record_parameter(&mut self, message: Message<'_>) {
        let (name, rest) = split_string(message.body());
        let (name, value) = (decode_text(name), decode_text(split_string(rest).0));
        let previous = self.parameters.insert(name.to_owned(), value.to_owned());
        self.changes.record_parameter(name, previous.unwrap_or_default(), value);
    }

    fn record_error(&mut self, mut error: ErrorResponse) -> Result<()> {
        if error.is_fatal()
            || matches!(self.state, ConnectionState::Startup | ConnectionState::Ready)
        {
            let reason = format!("{} (SQLSTATE {})", error.get(field::MESSAGE), error.code());
            if self.state != ConnectionState::Ready {
                self.evidence.error.get_or_insert_with(|| error.clone());
            }
            self.fatal_error = Some(error);
            return Err(Error::new(ErrorKind::ConnectionLost, reason));
        }
        if self.envelope.is_recovering() {
            let reason = format!("the session reset failed: {}", error.get(field::MESSAGE));
            return Err(Error::new(ErrorKind::ConnectionLost, reason));
        }
        self.state = ConnectionState::Busy;
        self.envelope.adjust_position(&mut error, &self.evidence);
        self.changes.saw_read_only_error |=
            error.code() == SqlState::READ_ONLY_SQL_TRANSACTION.code();
        if error.code() == SqlState::INVALID_SQL_STATEMENT_NAME.code() {
            self.prepared_commands.clear();
        }
        if error.code() != SqlState::IN_FAILED_SQL_TRANSACTION.code() {
            self.changes.last_error = Some(error.clone());
        }
        self.evidence.error.get_or_insert(error);
        Ok(())
    }

    fn finish_batch(&mut self, ready: Message<'_>, out: &mut BytesMut) -> Result<()> {
        self.status = match ready.body() {
            b"I" => TransactionStatus::Idle,
            b"T" => TransactionStatus::InTransaction,
            b"E" => TransactionStatus::Failed,
            status => return Err(protocol_error(format!("invalid transaction status {status:?}"))),
        };
        let has_failed = self.evidence.error.is_some();
        // `client_min_messages` can suppress the warning that shows a cancelled wait.
        let can_commit = matches!(self.evidence.risk, CommitRisk::Atomic | CommitRisk::Partial);
        if self.was_cancel_sent && self.has_synchronous_standby && can_commit && !has_failed {
            self.evidence.failure = Some(InternalFailure::ReplicationWaitCancelled);
        }
        if has_failed
            && self.has_shared_backends()
            && self.envelope.start_recovery(self.status, &self.evidence, &mut self.pending_output)
        {
            return Ok(());
        }
        if !has_failed {
            self.prepared_commands.append(&mut self.parsed_commands);
        }
        if (!has_failed || self.envelope.is_recovering())
            && self.envelope.trailer().is_some_and(|trailer| trailer.is_reset)
        {
            self.changes.needs_reset = false;
        }
        if self.status == TransactionStatus::Idle || self.evidence.saw_commit_tag {
            self.publish_ddl();
        }
        self.changes.has_ended_transaction |= self.evidence.saw_commit_tag;
        self.state = ConnectionState::Ready;
        out.extend_from_slice(ready.bytes());
        Ok(())
    }
}

fn protocol_error(reason: String) -> Error {
    Error::new(ErrorKind::ConnectionLost, format!("protocol error: {reason}"))
}
