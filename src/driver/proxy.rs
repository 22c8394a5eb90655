//! Forwards the batches of `postgres::Client` to a [`Connection`], one at a time.
//!
//! The proxy answers some batches itself: those that would only cost a round trip, those that
//! are rejected, and the one for which it has a canned response.

use bytes::BytesMut;

use super::requests::ClientRequests;
use crate::connection::Connection;
use crate::error::{Error, ErrorKind, NOT_COMMITTED_MARKER, Result};
use crate::protocol::message::{
    self, ErrorResponse, Message, backend, field, frontend, split_string,
};
use crate::protocol::{
    Batch, BatchEnd, CommitStatus, ConnectionState, TransactionStatus, classify,
};

#[derive(Default)]
pub(super) struct ClientProxy {
    pub(super) from_client: BytesMut,
    pub(super) to_client: BytesMut,
    pub(super) requests: ClientRequests,
    /// Whether this crate, and not the user, is calling the client.
    pub(super) is_replaying: bool,
    /// The first batch that starts with this tag is answered with `canned_response`.
    pub(super) intercepted_tag: Option<u8>,
    pub(super) canned_response: BytesMut,
    pub(super) has_request_in_flight: bool,
    pub(super) was_channel_binding_offered: bool,
    has_reported_close: bool,
    copy: CopyState,
    /// Whether the client has started a COPY FROM STDIN and not ended it.
    has_copy_writer: bool,
}

/// The client reports a COPY FROM STDIN as successful at CommandComplete, before the commit. It
/// also sends two Syncs, so an error may be followed by one ReadyForQuery or by two.
#[derive(Default)]
enum CopyState {
    #[default]
    None,
    /// Holds the CommandComplete until ReadyForQuery.
    Running(Vec<u8>),
    /// The client has received the error, and the connection is closed.
    Failed,
}

impl ClientProxy {
    /// Handles as much of the client's output as can be sent now.
    pub(super) fn forward_requests(&mut self, connection: &mut Connection) -> Result<()> {
        while !self.from_client.is_empty() {
            let state = match connection.protocol().state() {
                ConnectionState::Startup => {
                    connection.write(&self.from_client.split());
                    break;
                }
                ConnectionState::Busy if self.has_request_in_flight => break,
                state if self.has_request_in_flight => state,
                _ => ConnectionState::Ready,
            };
            let Some(length) = find_batch_length(&self.from_client) else {
                // The client keeps a half-encoded message if a `ToSql` panics.
                let message =
                    "connection closed because a panic interrupted a postgres::Client call";
                connection.abort(ErrorKind::ConnectionLost, message.into());
                return connection.check();
            };
            let batch = self.from_client.split_to(length);
            let is_copy =
                matches!(batch[0], frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL);
            self.has_copy_writer &= batch[0] == frontend::COPY_DATA;
            match state {
                ConnectionState::CopyIn if is_copy => connection.write(&batch),
                ConnectionState::CopyIn => connection.abort(
                    ErrorKind::Usage,
                    "COPY FROM STDIN was started by a call that has no data for it; use copy_in"
                        .into(),
                ),
                // The client still ends a COPY that the server has rejected, and expects no response.
                _ if is_copy => {}
                _ => self.dispatch_batch(connection, batch)?,
            }
        }
        Ok(())
    }

    fn dispatch_batch(&mut self, connection: &mut Connection, bytes: BytesMut) -> Result<()> {
        let Some(first) = Message::iter(&bytes).next() else { return Ok(()) };
        match (first.tag(), first.body()) {
            (tag, _) if self.intercepted_tag == Some(tag) => {
                self.intercepted_tag = None;
                self.to_client.extend_from_slice(&self.canned_response);
            }
            // Dropping a `Row` or `Statement` queues a Close, from any thread at any time.
            (frontend::CLOSE, [kind, name @ ..]) => {
                let name = split_string(name).0;
                self.requests.record_close(*kind, name);
                connection.protocol_mut().close_later(*kind, name);
            }
            (tag, _) => {
                let Err(rejection) = self.send_batch(connection, bytes) else {
                    self.has_request_in_flight = true;
                    return Ok(());
                };
                self.reject_batch(connection, tag, &rejection)?;
            }
        }
        self.write_ready_for_query(connection);
        Ok(())
    }

    fn send_batch(&mut self, connection: &mut Connection, bytes: BytesMut) -> Result<()> {
        let (mut batch, is_rollback) = if self.is_replaying {
            // These are the client's type queries, which have no side effects.
            let mut batch = Batch::from_client(bytes);
            batch.mutes_notices = true;
            (batch, false)
        } else {
            self.requests.build_batch(bytes, connection.protocol_mut())?
        };
        connection.send(&mut batch, is_rollback)
    }

    fn reject_batch(&mut self, connection: &mut Connection, tag: u8, error: &Error) -> Result<()> {
        let is_usage_error = error.kind() == ErrorKind::Usage;
        // After a failed `commit()` the client considers its transaction over, so the transaction
        // must not continue on the server.
        let is_in_transaction = connection.protocol().status() != TransactionStatus::Idle;
        if tag == frontend::QUERY && is_in_transaction && !is_usage_error {
            connection.abort(error.kind(), error.to_string());
        }
        connection.check()?;
        let code = if is_usage_error { "0A000" } else { "57014" };
        self.write_error(ErrorResponse::build(code, &error.to_string()), CommitStatus::NotStarted);
        Ok(())
    }

    /// Makes every later read fail, so that dropping the client cannot block.
    pub(super) fn close(&mut self) {
        (self.copy, self.has_reported_close) = (CopyState::None, true);
    }

    /// Whether the client is only receiving a canned response, so the server's state is irrelevant.
    pub(super) fn is_offline(&self) -> bool {
        self.is_replaying && !self.has_request_in_flight
    }

    /// Whether EOF is withheld, because the client would report it instead of the COPY's error.
    pub(super) fn suppresses_eof(&self) -> bool {
        matches!(self.copy, CopyState::Failed) && self.has_copy_writer
    }

    /// Forwards available responses without blocking. Returns whether more may be available.
    pub(super) fn forward_responses(&mut self, connection: &mut Connection) -> Result<bool> {
        // An idle client may be about to write, so the deadline is enforced when it flushes.
        if connection.protocol().state() != ConnectionState::Ready {
            connection.enforce_deadline();
        }
        let result = connection.try_receive();
        self.to_client.extend_from_slice(&connection.protocol_mut().take_notifications());
        let responses = connection.responses().split();
        Message::iter(&responses).for_each(|response| self.forward_response(connection, response));
        if matches!(self.copy, CopyState::Running(_))
            && connection.protocol().evidence().error().is_some()
        {
            self.fail_copy(connection);
        }
        match result {
            Err(error) if !std::mem::replace(&mut self.has_reported_close, true) => {
                self.report_close(connection, &error);
                Ok(true)
            }
            Err(_) if !self.to_client.is_empty() => Ok(true),
            result => result,
        }
    }

    fn forward_response(&mut self, connection: &Connection, response: Message<'_>) {
        match (response.tag(), &mut self.copy) {
            (_, CopyState::Failed) => return,
            (backend::COPY_IN_RESPONSE, _) => {
                (self.copy, self.has_copy_writer) = (CopyState::Running(Vec::new()), true);
            }
            (backend::COMMAND_COMPLETE, CopyState::Running(held)) => {
                return held.extend_from_slice(response.bytes());
            }
            (backend::READY_FOR_QUERY, CopyState::Running(_))
                if connection.protocol().evidence().error().is_some() =>
            {
                return;
            }
            (backend::READY_FOR_QUERY, _) => {
                // Errors are forwarded last, when their commit status is known.
                let has_failed = self.write_batch_error(connection, BatchEnd::ReadyForQuery);
                if let CopyState::Running(held) = std::mem::take(&mut self.copy)
                    && !has_failed
                {
                    self.to_client.extend_from_slice(&held);
                }
                self.has_request_in_flight = false;
            }
            // The client would send this key to the address that it connected to, which is not
            // the server's.
            (backend::BACKEND_KEY_DATA, _) => return,
            (backend::AUTHENTICATION, _) => {
                let mut mechanisms = response.body().split(|&byte| byte == 0);
                self.was_channel_binding_offered |= mechanisms.any(|name| name.ends_with(b"-PLUS"));
            }
            _ => {}
        }
        self.to_client.extend_from_slice(response.bytes());
    }

    fn fail_copy(&mut self, connection: &mut Connection) {
        self.write_batch_error(connection, BatchEnd::ConnectionLost);
        self.write_ready_for_query(connection);
        (self.copy, self.has_request_in_flight, self.has_reported_close) =
            (CopyState::Failed, false, true);
        let message = "connection closed because a COPY on postgres::Client failed";
        connection.abort(ErrorKind::ConnectionLost, message.into());
    }

    /// Gives the client the server's last responses, ahead of the EOF.
    fn report_close(&mut self, connection: &Connection, reason: &Error) {
        let protocol = connection.protocol();
        let status = self.find_commit_status(connection);
        if status == CommitStatus::Committed && protocol.evidence().failure().is_none() {
            self.write_ready_for_query(connection);
            self.has_request_in_flight = false;
        } else if let Some(error) =
            protocol.fatal_error().filter(|_| reason.kind() != ErrorKind::Usage)
        {
            self.write_error(error.clone(), status);
        }
    }

    /// The commit status of the client's current request if the connection has ended.
    pub(super) fn find_commit_status(&self, connection: &Connection) -> CommitStatus {
        let end =
            if self.has_request_in_flight { BatchEnd::ConnectionLost } else { BatchEnd::NotSent };
        classify(connection.protocol().evidence(), end)
    }

    /// Writes the error that ended the batch, and returns whether there was one.
    fn write_batch_error(&mut self, connection: &Connection, end: BatchEnd) -> bool {
        let evidence = connection.protocol().evidence();
        let failure = || {
            let failure = evidence.failure()?;
            Some(ErrorResponse::build(failure.code(), &failure.to_error().to_string()))
        };
        let Some(mut error) = evidence.error().cloned().or_else(failure) else { return false };
        if let Some(reason) = connection.find_cancel_reason(error.code()) {
            error.set(field::MESSAGE, reason.reason());
        }
        self.write_error(error, classify(evidence, end));
        true
    }

    /// `postgres::Error` can carry nothing but the fields of the ErrorResponse, so the evidence
    /// that nothing was committed travels in the source file name.
    fn write_error(&mut self, mut error: ErrorResponse, status: CommitStatus) {
        if !status.may_have_committed() {
            error.set(field::FILE, &format!("{}{NOT_COMMITTED_MARKER}", error.get(field::FILE)));
        }
        error.write(&mut self.to_client);
    }

    fn write_ready_for_query(&mut self, connection: &Connection) {
        let status = [connection.protocol().status() as u8];
        message::write(backend::READY_FOR_QUERY, &[&status], &mut self.to_client);
    }
}

/// Returns the length of the first batch in `bytes`. Each CopyData counts as a batch.
fn find_batch_length(bytes: &[u8]) -> Option<usize> {
    let mut length = 0;
    Message::iter(bytes).find_map(|message| {
        length += message.bytes().len();
        matches!(message.tag(), frontend::SYNC | frontend::QUERY | frontend::COPY_DATA)
            .then_some(length)
    })
}
