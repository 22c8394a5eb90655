//! COPY in both directions, in constant memory.

use std::io::{self, Read, Write};

use bytes::{BufMut, BytesMut};
use postgres::types::Type;

use super::bulk::{execute_chunks, push_savepoint_if_needed};
use super::{CHUNK_SIZE, ReplayBuffer, Table, build_stream_error};
use crate::catalog::Safety;
use crate::context::CallContext;
use crate::error::{BoxError, Error, Result, RetryPolicy};
use crate::protocol::message::{self, Message, frontend};
use crate::protocol::{CommitRisk, ConnectionState, finish_message};
use crate::session::prepare::{ExecutionMode, Lookup, Statement};
use crate::session::response::Response;
use crate::session::{Session, TxOptions};
use crate::value::{self, CopyRow, Params};

/// The signature, the flags and the length of the header extension.
const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const BINARY_TRAILER: i16 = -1;

/// Smaller than a chunk of statements: no response is awaited, and the server can start sooner.
const COPY_CHUNK_SIZE: usize = CHUNK_SIZE / 4;

pub(crate) fn copy_in(session: &mut Session, sql: &str, reader: &mut impl Read) -> Result<u64> {
    let info = session.protocol().inspect_sql(sql);
    if !info.copies_in || info.statement_count != 1 {
        return Err(Error::usage("copy_in takes one statement, a COPY ... FROM STDIN"));
    }
    session.validate_statement(&info, ExecutionMode::Single)?;
    session.start_script(sql)?;
    session.plan_batch(&info, Safety::UserCode);
    let (context, mut buffer) = (session.connection().context().clone(), vec![0; COPY_CHUNK_SIZE]);
    run_copy_in(session, |out| {
        while out.len() < COPY_CHUNK_SIZE {
            context.check()?;
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(false),
                Ok(length) => out.put_slice(&buffer[..length]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(build_stream_error("reading the data to copy", error));
                }
            }
        }
        Ok(true)
    })
}

/// Why [`RowEncoder::fill`] stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FillEnd {
    ChunkFull,
    NoMoreRows,
    /// The next row has a value that only the server can parse.
    NeedsTextFormat,
}

/// Encodes the caller's rows in binary COPY format.
struct RowEncoder<'a> {
    types: Vec<Type>,
    columns: &'a [&'a str],
    context: CallContext,
    /// The number of rows that have left the replay buffer.
    consumed_count: usize,
    /// The number of rows after those that are encoded.
    encoded_count: usize,
}

impl RowEncoder<'_> {
    fn fill<P: Params, E: Into<BoxError>>(
        &mut self,
        rows: &mut ReplayBuffer<P, impl Iterator<Item = Result<P, E>>>,
        out: &mut BytesMut,
    ) -> Result<FillEnd> {
        while out.len() < COPY_CHUNK_SIZE {
            let index = self.consumed_count + self.encoded_count;
            let at_row = |error: Error| error.at("row", index);
            let Some(row) = rows.get(self.encoded_count).map_err(at_row)? else {
                return Ok(FillEnd::NoMoreRows);
            };
            if value::write_row(row, &self.types, self.columns, out).map_err(at_row)?
                == CopyRow::NeedsTextFormat
            {
                return Ok(FillEnd::NeedsTextFormat);
            }
            self.context.check()?;
            self.encoded_count += 1;
        }
        Ok(FillEnd::ChunkFull)
    }

    fn consume<P: Params, E: Into<BoxError>>(
        &mut self,
        rows: &mut ReplayBuffer<P, impl Iterator<Item = Result<P, E>>>,
    ) {
        rows.consume(self.encoded_count);
        self.consumed_count += std::mem::take(&mut self.encoded_count);
    }
}

pub(crate) fn copy_rows<P: Params, E: Into<BoxError>>(
    session: &mut Session,
    table: Table<'_>,
    columns: &[&str],
    rows: &mut ReplayBuffer<P, impl Iterator<Item = Result<P, E>>>,
) -> Result<u64> {
    if columns.is_empty() {
        return Err(Error::usage("copy_rows needs at least one name in `columns`"));
    }
    let is_nested = push_savepoint_if_needed(session)?;
    let select_sql = table.build_select_sql(columns);
    let select = match session.look_up_description(&select_sql, true)? {
        Lookup::Cached(statement) => statement,
        Lookup::Missing(pending) => {
            session.describe_statement(pending).map_err(|e| table.explain_missing_table(e))?
        }
    };
    if !is_nested {
        session.push_scope(&TxOptions::new())?;
    }
    let types = select.description.columns().iter().map(|column| column.type_().clone()).collect();
    let context = session.connection().context().clone();
    let mut encoder = RowEncoder { types, columns, context, consumed_count: 0, encoded_count: 0 };
    let mut first_chunk = BytesMut::from(BINARY_HEADER);
    let mut end = encoder.fill(rows, &mut first_chunk).map_err(|error| match error.kind() {
        crate::error::ErrorKind::Conversion => session.retry_with_current_types(&select, error),
        _ => error,
    })?;

    let copy_sql = table.build_copy_sql(columns);
    let info = session.protocol().inspect_sql(&copy_sql);
    session.start_batch()?;
    let is_guarded = push_column_guard(session, &select)?;
    if end == FillEnd::NoMoreRows && is_guarded {
        first_chunk.put_i16(BINARY_TRAILER);
        session.batch.push_sql(&copy_sql)?;
        session.batch.push_copy_data(&first_chunk)?;
        session.plan_batch(&info, Safety::UserCode);
        session.push_commit(true)?;
        session.send_batch()?;
        return finish_copy(session, &select).map_err(|error| table.attach_row_index(error));
    }
    session.send_batch()?;
    finish_copy(session, &select)?;

    session.start_script(&copy_sql)?;
    session.plan_batch(&info, Safety::UserCode);
    if end == FillEnd::NoMoreRows {
        session.push_commit(true)?;
    }
    let is_single_chunk = end == FillEnd::NoMoreRows;
    let mut first_chunk = Some(first_chunk);
    let result = run_copy_in(session, |out| {
        match first_chunk.take() {
            Some(chunk) => out.put_slice(&chunk),
            None => end = encoder.fill(rows, out)?,
        }
        encoder.consume(rows);
        if end != FillEnd::ChunkFull {
            out.put_i16(BINARY_TRAILER);
        }
        Ok(end == FillEnd::ChunkFull)
    });
    let count = result.map_err(|error| table.attach_row_index(error))?;
    if end == FillEnd::NeedsTextFormat {
        let insert =
            session.resolve_statement(&table.build_insert_sql(columns), ExecutionMode::Batch);
        let inserted = insert
            .and_then(|insert| execute_chunks(session, &insert, rows, encoder.consumed_count));
        return Ok(count + inserted.map_err(|error| error.with_retry(RetryPolicy::Never))?);
    }
    if !is_single_chunk {
        session.commit_without_retry()?;
    }
    Ok(count)
}

/// Binary data has no meaning without its types, so this adds a Describe of `select`, which also
/// locks the table. Returns whether the server itself rejects changed types, as it does for a
/// statement that is already prepared.
fn push_column_guard(session: &mut Session, select: &Statement) -> Result<bool> {
    let is_prepared = session.push_parse_if_needed(&select.description, select.was_cached)?;
    let name = session.next_batch.uses_named_statement.then_some(&select.description.name);
    session.batch.push_describe_statement(name);
    Ok(is_prepared)
}

/// Reads a batch that has the guard of `select`, and returns the number of rows copied.
fn finish_copy(session: &mut Session, select: &Statement) -> Result<u64> {
    let (mut count, mut has_same_columns) = (0, true);
    loop {
        match session.next_response() {
            Ok(Some(Response::RowDescription(columns))) => {
                has_same_columns &= session.has_same_columns(select, &columns)
            }
            Ok(Some(Response::Complete(row_count))) => count += row_count,
            Ok(Some(_)) => {}
            Ok(None) if has_same_columns => return Ok(count),
            Ok(None) => {
                let error = crate::protocol::InternalFailure::ColumnsChanged.to_error();
                return Err(error.with_retry(RetryPolicy::Reprepare));
            }
            Err(error) => return Err(session.invalidate_if_stale(select, error)),
        }
    }
}

/// Sends the planned COPY FROM STDIN and its data. `fill` appends data, and returns whether more
/// may follow.
pub(super) fn run_copy_in(
    session: &mut Session,
    fill: impl FnMut(&mut BytesMut) -> Result<bool>,
) -> Result<u64> {
    let risk = session.batch.risk;
    session.send_batch()?;
    // Until `fill` has been called, the COPY can be repeated. Until its data ends, it cannot commit.
    session.protocol().set_commit_risk(CommitRisk::None);
    while let Some(response) = session.next_response()? {
        if let Response::CopyIn = response {
            session.protocol().set_commit_risk(CommitRisk::InTransaction);
            let result = send_copy_data(session, risk, fill).and_then(|()| session.finish_batch());
            // CopyData that is in transit when the error arrives can pin a pooler's backend.
            session.lease.must_discard |=
                result.is_err() && session.protocol().has_shared_backends();
            return result;
        }
    }
    session.last_commit_status = crate::protocol::CommitStatus::Unknown;
    Err(session.fail_call(Error::usage("the statement did not request any COPY data")))
}

fn send_copy_data(
    session: &mut Session,
    final_risk: CommitRisk,
    mut fill: impl FnMut(&mut BytesMut) -> Result<bool>,
) -> Result<()> {
    let mut out = BytesMut::new();
    let mut has_more = true;
    while has_more {
        out.clear();
        message::write(frontend::COPY_DATA, &[], &mut out);
        has_more = fill(&mut out)?;
        finish_message(&mut out, 0)?;

        let connection = session.connection();
        connection.context().check()?;
        // The server reports an invalid row immediately, and discards all data after it.
        if connection.try_receive().is_err()
            || connection.protocol().state() != ConnectionState::CopyIn
        {
            break;
        }
        if !has_more {
            frontend::copy_done(&mut out);
            connection.protocol_mut().set_commit_risk(final_risk);
        }
        connection.write(&out);
    }
    Ok(())
}

pub(crate) fn copy_out(session: &mut Session, sql: &str, writer: &mut impl Write) -> Result<u64> {
    let info = session.protocol().inspect_sql(sql);
    if !info.copies_out || info.statement_count != 1 {
        return Err(Error::usage("copy_out takes one statement, a COPY ... TO STDOUT"));
    }
    session.validate_statement(&info, ExecutionMode::Single)?;
    // If the writer fails, deleted rows must be restored, and the cancel request that stops the
    // COPY must not fail an enclosing transaction.
    let has_scope = info.writes || session.is_in_transaction();
    if has_scope {
        session.push_scope(&TxOptions::new())?;
    }
    session.start_script(sql)?;
    session.plan_batch(&info, Safety::UserCode);
    session.send_batch()?;
    let to_error = |error: io::Error| build_stream_error("writing the copied data", error);
    let (mut data, mut count) = (Vec::new(), 0);
    while let Some(response) = session.next_response()? {
        match response {
            Response::Data(messages) => {
                data.clear();
                Message::iter(&messages).for_each(|message| data.extend_from_slice(message.body()));
                let result = session.connection().context().check();
                let result = result.and_then(|()| writer.write_all(&data).map_err(to_error));
                result.map_err(|error| session.fail_call(error))?;
            }
            Response::Complete(row_count) => count = row_count,
            _ => {}
        }
    }
    writer.flush().map_err(|error| session.fail_call(to_error(error)))?;
    if has_scope {
        session.commit_without_retry()?;
    }
    Ok(count)
}
