//! Reading the responses to a batch, and turning its end into a result.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use postgres::error::SqlState;

use super::Session;
use super::batch::BatchState;
use super::namespace::NameSettings;
use crate::catalog::query::is_schema_check_failure;
use crate::driver::decode_error;
use crate::error::{Error, ErrorKind, Result, RetryPolicy, StatementOrigin};
use crate::protocol::message::{ErrorResponse, Message, backend, decode_text, frontend};
use crate::protocol::{BatchEnd, CommitStatus, ConnectionState, TransactionStatus, classify};
use crate::sql::redact_sql;

/// Reading a short remainder is cheaper than a cancel request, which needs a new connection.
const DRAIN_BEFORE_CANCEL: Duration = Duration::from_millis(5);

pub(super) const POOL_MODE_HINT: &str =
    "a transaction needs the pooler's pool_mode to be transaction or session";

const SQL_ASCII_HINT: &str = "the database's encoding is SQL_ASCII, so it can hold text that is not \
    UTF-8; select convert_from(convert_to(column, 'SQL_ASCII'), 'LATIN1') with the text's real \
    encoding, or convert_to(column, 'SQL_ASCII') to read its bytes";

/// A response to one of the caller's statements.
pub(super) enum Response {
    /// Consecutive DataRow messages, or consecutive CopyData messages.
    Data(BytesMut),
    /// A statement has completed with this row count.
    Complete(u64),
    ParameterDescription(BytesMut),
    /// A RowDescription or NoData message.
    RowDescription(BytesMut),
    CopyIn,
}

impl Session {
    /// Returns the next response, or `None` once the whole batch has succeeded. A commit can still
    /// fail after its statement is complete, so only `None` means success.
    #[inline]
    pub(super) fn next_response(&mut self) -> Result<Option<Response>> {
        loop {
            let response = self.try_next_response()?;
            if response.is_some() || self.sent_batch.is_none() {
                return Ok(response);
            }
        }
    }

    /// Handles one message, waiting only if none has been received. Returns `None` if the message
    /// is of no interest or ends the batch.
    pub(super) fn try_next_response(&mut self) -> Result<Option<Response>> {
        let connection = self.driver.connection();
        let responses = connection.responses();
        let Some(first) = Message::iter(responses).next() else {
            return connection
                .receive()
                .or_else(|error| self.complete_batch(Some(error)))
                .map(|()| None);
        };
        let (tag, length) = (first.tag(), first.bytes().len());
        let response = match tag {
            backend::DATA_ROW | backend::COPY_DATA => {
                let run = Message::iter(responses).take_while(|message| message.tag() == tag);
                let length = run.map(|message| message.bytes().len()).sum();
                return Ok(Some(Response::Data(responses.split_to(length))));
            }
            backend::PARAMETER_DESCRIPTION => {
                return Ok(Some(Response::ParameterDescription(responses.split_to(length))));
            }
            backend::ROW_DESCRIPTION | backend::NO_DATA => {
                return Ok(Some(Response::RowDescription(responses.split_to(length))));
            }
            backend::COPY_IN_RESPONSE => Some(Response::CopyIn),
            _ if first.completes_statement() => Some(Response::Complete(parse_row_count(first))),
            _ => None,
        };
        responses.advance(length);
        if tag == backend::READY_FOR_QUERY {
            self.complete_batch(None)?;
        }
        Ok(response)
    }

    /// Reads the batch to its end, and returns the sum of its row counts.
    pub(super) fn finish_batch(&mut self) -> Result<u64> {
        let mut total: u64 = 0;
        while let Some(response) = self.next_response()? {
            match response {
                Response::Complete(count) => total = total.saturating_add(count),
                Response::CopyIn => self.fail_copy(),
                _ => {}
            }
        }
        Ok(total)
    }

    /// Reads the batch to its end, and appends the values of its rows to `values`.
    pub(super) fn read_text_values(&mut self, values: &mut Vec<String>) -> Result<()> {
        while let Some(response) = self.next_response()? {
            if let Response::Data(rows) = response {
                let row_values = Message::iter(&rows).flat_map(Message::values);
                values.extend(row_values.map(|value| decode_text(value).to_owned()));
            }
        }
        Ok(())
    }

    /// Cancels the batch in flight under the cleanup timeout, and returns how it ended.
    pub(super) fn abandon_batch(&mut self) -> Result<u64> {
        self.connection().start_cleanup();
        self.connection().cancel_after(DRAIN_BEFORE_CANCEL);
        self.fail_copy();
        self.finish_batch()
    }

    /// Ends the call with `error`, which arose on the client. Any batch in flight is cancelled, and
    /// the error reports whether the last batch committed nevertheless.
    pub(super) fn fail_call(&mut self, error: Error) -> Error {
        if self.sent_batch.is_some() {
            _ = self.abandon_batch();
        }
        self.last_commit_status.apply(error).with_retry(RetryPolicy::Never)
    }

    fn fail_copy(&mut self) {
        let connection = self.driver.connection();
        if connection.protocol().state() == ConnectionState::CopyIn {
            let mut messages = BytesMut::new();
            frontend::copy_fail("the client stopped the COPY", &mut messages)
                .expect("it has no NUL");
            if !connection.protocol().is_running_script() {
                // The server ignored the batch's own Sync while it waited for data.
                frontend::sync(&mut messages);
            }
            connection.write(&messages);
        }
    }

    /// Handles the end of the batch: its ReadyForQuery, or `connection_error`.
    fn complete_batch(&mut self, connection_error: Option<Error>) -> Result<()> {
        let batch = self.sent_batch.take().unwrap_or_default();
        let end =
            connection_error.as_ref().map_or(BatchEnd::ReadyForQuery, |_| BatchEnd::ConnectionLost);
        let evidence = self.driver.connection().protocol().evidence();
        let status = classify(evidence, end);
        self.last_commit_status = status;
        let has_succeeded = evidence.error().is_none()
            && evidence.failure().is_none()
            && (end == BatchEnd::ReadyForQuery || status == CommitStatus::Committed);
        if let Some((scope, check)) =
            batch.check.as_ref().filter(|_| evidence.statement_index().is_some())
        {
            scope.record_passed_check(check);
        }
        if has_succeeded && batch.closes_scope {
            self.pop_committed_scope();
        }
        self.record_trailer(&batch);
        if self.status() == TransactionStatus::Idle {
            self.record_transaction_end();
        }
        if has_succeeded {
            Ok(())
        } else {
            Err(self.build_batch_error(&batch, status, connection_error))
        }
    }

    #[inline]
    fn record_trailer(&mut self, batch: &BatchState) {
        let values = self.protocol().take_trailer_values();
        if !batch.has_reset {
            return self.record_probe(&values);
        }
        if let [write_count, has_temp_schema, rest @ ..] = &*values {
            self.record_catalog_writes(write_count, has_temp_schema);
            self.lease.deallocate_script = rest.concat();
        }
        if !self.protocol().changes().needs_reset {
            (self.lease.has_been_reset, self.lease.has_run_user_code) = (true, false);
            self.namespace.set_settings(Some(NameSettings::default()));
        }
    }

    #[cold]
    fn build_batch_error(
        &mut self,
        batch: &BatchState,
        status: CommitStatus,
        connection_error: Option<Error>,
    ) -> Error {
        let protocol = self.driver.connection().protocol_mut();
        // The server may have skipped their Parse messages.
        batch.parsed_names.iter().for_each(|name| self.statements.remove(name, protocol));
        let evidence = protocol.evidence();
        let (server_error, failure) = (evidence.error().cloned(), evidence.failure());
        let failed_index = evidence.completed_prefix_count;
        if let Some((scope, _)) = &batch.check
            && evidence.statement_index().is_none()
            && server_error.as_ref().is_some_and(is_schema_check_failure)
        {
            scope.invalidate();
            let error = Error::new(ErrorKind::Database, "the schema changed during every attempt");
            return error.with_retry(RetryPolicy::Reprepare);
        }
        let error = match (connection_error, server_error, failure) {
            (Some(error), ..) => self.explain_connection_loss(error, batch),
            (None, Some(response), _) => identify_deferred_statement(
                self.explain_server_error(&response, batch),
                batch,
                failed_index,
            ),
            (None, None, failure) => {
                let failure = failure.expect("the batch failed");
                self.map_cancellation(failure.to_error(), failure.code())
            }
        };
        let is_lost = error.kind() == ErrorKind::ConnectionLost;
        let error = status.apply(error);
        if is_lost && error.outcome_unknown() {
            error.with_hint("the outcome is unknown")
        } else {
            error
        }
    }

    fn explain_server_error(&mut self, response: &ErrorResponse, batch: &BatchState) -> Error {
        let error = self.map_cancellation(decode_error(response), response.code());
        let is_sql_ascii = self.protocol().parameter("server_encoding") == Some("SQL_ASCII");
        let origin =
            StatementOrigin { prefix_length: batch.sql_prefix_length, counts_bytes: is_sql_ascii };
        let is_callers = self.protocol().evidence().statement_index().is_some();
        let error = error.with_statement_origin(is_callers.then_some(origin));
        if is_sql_ascii && error.code() == Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE) {
            return error.with_hint(SQL_ASCII_HINT);
        }
        error
    }

    fn map_cancellation(&mut self, error: Error, code: &str) -> Error {
        match self.connection().find_cancel_reason(code) {
            Some(reason) => error.with_kind(reason.kind()).context(reason.reason()),
            None => error,
        }
    }

    fn explain_connection_loss(&mut self, error: Error, batch: &BatchState) -> Error {
        let error = self.driver.attach_server_error(error);
        if is_statement_mode_rejection(&error) {
            // PgBouncer also rejects a failed transaction, whose own error is more useful.
            return match self.protocol().evidence().backend_error().cloned() {
                Some(response) => self.explain_server_error(&response, batch),
                None => error.with_kind(ErrorKind::Usage).with_hint(POOL_MODE_HINT),
            };
        }
        // PgBouncer may write that rejection into the middle of another message.
        let is_unexplained = error.code().is_none() && error.kind() == ErrorKind::ConnectionLost;
        if is_unexplained
            && batch.has_pending_commands
            && self.protocol().rejects_transaction_blocks()
        {
            return error.with_hint(POOL_MODE_HINT);
        }
        error
    }
}

/// Names the deferred statement at `failed_index`, if there is one, because the call that returns
/// `error` ran other SQL.
fn identify_deferred_statement(error: Error, batch: &BatchState, failed_index: usize) -> Error {
    match batch.deferred_statements.iter().find(|(index, _)| *index == failed_index) {
        Some((_, description)) => {
            error.context(format_args!("deferred statement `{}`", redact_sql(&description.sql)))
        }
        None => error,
    }
}

fn is_statement_mode_rejection(error: &Error) -> bool {
    error.code() == Some(&SqlState::PROTOCOL_VIOLATION)
        && error.to_string().contains("statement pooling")
}

/// Returns the number that ends a command tag such as `INSERT 0 3`.
fn parse_row_count(complete: Message<'_>) -> u64 {
    complete.command_tag().rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0)
}
