//! Adding the execution of a described statement to a batch, and reading its result.

use std::sync::atomic::Ordering;

use bytes::{Bytes, BytesMut};
use postgres::types::Format;
use postgres::{Column, Row};

use super::Session;
use super::prepare::Statement;
use super::response::Response;
use crate::catalog::{Description, Safety};
use crate::driver::decode_rows;
use crate::error::{Error, ErrorKind, Result, RetryPolicy};
use crate::protocol::message::Message;
use crate::protocol::{CommitStatus, InternalFailure};
use crate::value::{self, Params};

/// Requests every result column in binary format.
pub(super) const BINARY_RESULTS: &[Format] = &[Format::Binary];

/// The undecoded result of one statement. It does not borrow the connection.
#[derive(Default)]
pub(crate) struct QueryResult {
    /// `None` if the statement returns no rows.
    pub(super) statement: Option<postgres::Statement>,
    /// Runs of DataRow messages.
    pub(super) chunks: Vec<Bytes>,
    /// The row count in the command tag.
    pub(crate) count: u64,
    /// Whether the statement's work is committed, which an error in decoding must report.
    pub(super) is_committed: bool,
}

impl QueryResult {
    pub(crate) fn columns(&self) -> &[Column] {
        self.statement.as_ref().map_or(&[], postgres::Statement::columns)
    }

    /// Iterates over the bodies of the DataRow messages.
    pub(crate) fn row_bodies(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks.iter().flat_map(|chunk| Message::iter(chunk)).map(Message::body)
    }

    /// The size of the rows that were kept, in bytes.
    pub(super) fn measure_rows(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum()
    }

    /// The number of rows that were kept.
    pub(crate) fn row_count(&self) -> usize {
        self.row_bodies().count()
    }

    /// Decodes the rows into the driver's type, freeing each chunk when it is done.
    pub(crate) fn take_rows(&mut self) -> Result<Vec<Row>> {
        let mut rows: Vec<Row> = Vec::new();
        for chunk in std::mem::take(&mut self.chunks) {
            let mut decoded =
                decode_rows(self.statement.as_ref(), chunk).map_err(|e| self.reject(e))?;
            if rows.is_empty() { rows = decoded } else { rows.append(&mut decoded) }
        }
        Ok(rows)
    }

    /// Returns `error`, which was found in this result, with the statement's commit status.
    pub(crate) fn reject(&self, error: Error) -> Error {
        let status =
            if self.is_committed { CommitStatus::Committed } else { CommitStatus::NotCommitted };
        status.apply(error)
    }
}

/// A [`QueryResult`] whose batch is still in flight.
#[derive(Default)]
pub(super) struct PendingResult {
    pub(super) result: QueryResult,
    /// The portal's RowDescription or NoData, if it differs from the statement's description.
    pub(super) changed_columns: Option<BytesMut>,
    /// The size of the rows that were not kept.
    pub(super) discarded_bytes: usize,
}

impl Session {
    /// Adds one execution of `statement`. `is_repeated` says that the previous execution in this
    /// batch was of the same statement.
    #[inline]
    pub(super) fn push_execution(
        &mut self,
        statement: &Statement,
        params: &(impl Params + ?Sized),
        formats: &[Format],
        is_repeated: bool,
    ) -> Result<()> {
        let description = &statement.description;
        if !is_repeated {
            self.push_parse_if_needed(description, statement.was_cached)?;
        }
        let write_params =
            |out: &mut BytesMut| value::write_parameters(params, &description.parameters, out);
        self.push_bind_and_execute(description, write_params, formats)
            .map_err(|error| self.retry_with_current_types(statement, error))
    }

    /// Adds one execution with parameters that are already encoded.
    pub(super) fn push_encoded_execution(
        &mut self,
        description: &Description,
        params: &[u8],
        formats: &[Format],
        is_repeated: bool,
    ) -> Result<()> {
        // Repeating the unnamed statement would let it reach a generic plan.
        if is_repeated && description.reparse_count.load(Ordering::Relaxed) == 0 {
            self.shared.counters.cache_hits.increment();
        } else {
            self.push_parse_if_needed(description, true)?;
        }
        let write_params = |out: &mut BytesMut| {
            out.extend_from_slice(params);
            Ok(())
        };
        self.push_bind_and_execute(description, write_params, formats)
    }

    /// Selects the named or the unnamed statement for the executions that follow. Returns whether
    /// it was already prepared.
    #[inline]
    pub(super) fn push_parse_if_needed(
        &mut self,
        description: &Description,
        counts_lookup: bool,
    ) -> Result<bool> {
        let is_named = !self.next_batch.may_change_settings
            && self.can_reuse_parse(&description.info)
            && !description.take_reparse();
        let is_prepared = is_named && self.statements.touch(&description.name);
        if counts_lookup {
            self.shared.counters.cache_hits.increment();
        }
        self.next_batch.uses_named_statement = is_named;
        // The server checks the result columns only when it reuses a parse.
        self.next_batch.describes_portal = !is_prepared;
        if !is_prepared {
            let oids = description.parameters.iter().map(postgres::types::Type::oid);
            self.batch.push_parse(is_named.then_some(&description.name), &description.sql, oids)?;
        }
        if is_named && !is_prepared {
            self.statements.insert(description.name, description.sql.len(), description.scope_id);
            self.next_batch.parsed_names.push(description.name);
        }
        Ok(is_prepared)
    }

    #[inline]
    fn push_bind_and_execute(
        &mut self,
        description: &Description,
        write_params: impl FnOnce(&mut BytesMut) -> Result<()>,
        formats: &[Format],
    ) -> Result<()> {
        let name = self.next_batch.uses_named_statement.then_some(&description.name);
        self.batch.push_bind(name, write_params, formats)?;
        if std::mem::take(&mut self.next_batch.describes_portal) {
            self.batch.push_describe_portal();
        }
        self.batch.push_execute();
        self.next_batch.may_change_settings |=
            description.safety == Safety::UserCode || description.info.changes_settings;
        Ok(())
    }

    /// Reads the responses to the next statement of the batch, keeping at least `max_rows` rows.
    #[inline]
    pub(super) fn read_result(
        &mut self,
        statement: &Statement,
        max_rows: usize,
    ) -> Result<PendingResult> {
        let mut pending = PendingResult::default();
        let mut row_count = 0;
        loop {
            match self.next_statement_response(statement)? {
                Response::Complete(count) => {
                    pending.result.count = count;
                    pending.result.statement = statement.description.result.clone();
                    return Ok(pending);
                }
                Response::Data(rows) if row_count >= max_rows => {
                    pending.discarded_bytes += rows.len()
                }
                Response::Data(rows) => {
                    row_count +=
                        if max_rows == usize::MAX { 0 } else { Message::iter(&rows).count() };
                    pending.result.chunks.push(rows.freeze());
                }
                Response::RowDescription(columns)
                    if !self.has_same_columns(statement, &columns) =>
                {
                    pending.changed_columns = Some(columns);
                }
                _ => {}
            }
        }
    }

    /// Compares the portal's `columns` with the description, which is invalidated if they differ.
    pub(super) fn has_same_columns(&mut self, statement: &Statement, columns: &[u8]) -> bool {
        let is_same =
            Message::iter(columns).all(|message| statement.description.has_columns(message));
        if !is_same {
            self.invalidate_statement(statement);
        }
        is_same
    }

    /// Completes `pending` after its batch has succeeded. If the columns have changed, rows in
    /// binary format are decoded with the new ones.
    #[inline]
    pub(super) fn finish_result(
        &mut self,
        pending: PendingResult,
        is_committed: bool,
    ) -> Result<QueryResult> {
        let mut result = QueryResult { is_committed, ..pending.result };
        if let Some(columns) = pending.changed_columns.filter(|_| !result.chunks.is_empty()) {
            self.driver.clear_type_cache();
            result.statement =
                self.resolve_columns(&columns).map_err(|error| result.reject(error))?;
        }
        Ok(result)
    }

    /// Returns the error for columns that changed after the caller had seen them. A read without
    /// side effects is simply repeated.
    #[cold]
    pub(super) fn reject_changed_columns(&mut self, statement: &Statement) -> Error {
        let error = self.fail_call(InternalFailure::ColumnsChanged.to_error());
        if statement.description.safety <= Safety::Cancellable {
            return error.with_retry(RetryPolicy::Reprepare);
        }
        self.protocol().changes_mut().has_stale_statement = true;
        error
    }

    /// Returns the next response while `statement` is running.
    #[inline]
    pub(super) fn next_statement_response(&mut self, statement: &Statement) -> Result<Response> {
        let response =
            self.next_response().map_err(|error| self.invalidate_if_stale(statement, error))?;
        self.record_latency(&statement.description);
        self.expect_statement_response(response)
    }

    #[inline]
    pub(super) fn expect_statement_response(
        &mut self,
        response: Option<Response>,
    ) -> Result<Response> {
        match response {
            Some(Response::CopyIn) => {
                Err(self.fail_call(Error::usage("COPY FROM STDIN needs its data; use copy_in")))
            }
            Some(response) => Ok(response),
            None => {
                Err(self
                    .fail_call(Error::new(ErrorKind::Database, "the server skipped a statement")))
            }
        }
    }

    /// Measures the time to the batch's first response. The server buffers its output, so a slow
    /// batch counts against each of its statements.
    #[inline]
    fn record_latency(&mut self, description: &Description) {
        let Some(batch) = self.sent_batch.as_mut().filter(|batch| batch.check.is_none()) else {
            return;
        };
        if let Some(sent_at) = batch.sent_at.take() {
            batch.reparse_count = self.latency.record(sent_at.elapsed());
        }
        if batch.reparse_count > 0 && !description.parameters.is_empty() {
            description.reparse_count.fetch_max(batch.reparse_count, Ordering::Relaxed);
        }
    }
}
