//! Many statements in one round trip.
//!
//! A bulk call is atomic: it runs in a transaction or savepoint of its own, which is pipelined with
//! it. If it fails or the caller's iterator panics, [`Session::call`] rolls that scope back.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::BytesMut;

use super::{Arguments, CHUNK_SIZE, Query, RowLimit, build_stream_error, run_query};
use crate::catalog::Safety;
use crate::error::{BoxError, Error, Result, RetryPolicy};
use crate::protocol::TransactionStatus;
use crate::session::execution::{BINARY_RESULTS, QueryResult};
use crate::session::prepare::{ExecutionMode, Lookup, Statement};
use crate::session::response::POOL_MODE_HINT;
use crate::session::transaction::PendingCommand;
use crate::session::{Session, TxOptions};
use crate::sql::{StatementInfo, StatementKind};
use crate::value::{self, Params};

/// The caller's rows. Those of the first chunk are kept, so that the call can be repeated if its
/// connection or statement turns out to be stale.
pub(crate) struct ReplayBuffer<P, I> {
    buffered: Vec<P>,
    remaining: std::iter::Fuse<I>,
}

impl<P: Params, E: Into<BoxError>, I: Iterator<Item = Result<P, E>>> ReplayBuffer<P, I> {
    pub(crate) fn new(rows: I) -> ReplayBuffer<P, I> {
        ReplayBuffer { buffered: Vec::new(), remaining: rows.fuse() }
    }

    /// Returns the row at `index` in the current chunk.
    pub(super) fn get(&mut self, index: usize) -> Result<Option<&P>> {
        if index == self.buffered.len() {
            let row = self.remaining.next().transpose();
            self.buffered
                .extend(row.map_err(|error| build_stream_error("reading the row", error))?);
        }
        Ok(self.buffered.get(index))
    }

    /// Discards the first `row_count` rows, which can no longer be repeated.
    pub(super) fn consume(&mut self, row_count: usize) {
        self.buffered.drain(..row_count);
    }
}

/// Opens a savepoint if a transaction is open, because invalid SQL would fail it when it is
/// described. BEGIN is left until after the Describe, which needs no transaction.
pub(super) fn push_savepoint_if_needed(session: &mut Session) -> Result<bool> {
    let is_nested = session.is_in_transaction();
    if is_nested {
        session.push_scope(&TxOptions::new())?;
    }
    Ok(is_nested)
}

pub(crate) fn execute_many<P: Params, E: Into<BoxError>>(
    session: &mut Session,
    sql: &str,
    rows: &mut ReplayBuffer<P, impl Iterator<Item = Result<P, E>>>,
) -> Result<u64> {
    let is_nested = push_savepoint_if_needed(session)?;
    let statement = session.resolve_statement(sql, ExecutionMode::Batch)?;
    // A pooler in statement mode allows no BEGIN, but a single chunk is atomic without one.
    let is_plannable = statement.description.info.kind == StatementKind::Plannable;
    if !is_nested && !(is_plannable && session.protocol().rejects_transaction_blocks()) {
        session.push_scope(&TxOptions::new())?;
    }
    execute_chunks(session, &statement, rows, 0)
}

/// Executes `statement` for each of `rows` and commits the innermost scope. `first_index` is the
/// number of rows that the call has already written.
pub(super) fn execute_chunks<P: Params, E: Into<BoxError>>(
    session: &mut Session,
    statement: &Statement,
    rows: &mut ReplayBuffer<P, impl Iterator<Item = Result<P, E>>>,
    mut first_index: usize,
) -> Result<u64> {
    let mut total_count = 0;
    loop {
        let can_repeat = first_index == 0;
        let (row_count, count, is_last) = execute_chunk(session, statement, rows, first_index)
            .map_err(
                |error| if can_repeat { error } else { error.with_retry(RetryPolicy::Never) },
            )?;
        rows.consume(row_count);
        (first_index, total_count) = (first_index + row_count, total_count + count);
        if is_last {
            return Ok(total_count);
        }
    }
}

/// Returns the number of rows sent, the sum of their counts, and whether they were the last.
fn execute_chunk<P: Params, E: Into<BoxError>>(
    session: &mut Session,
    statement: &Statement,
    rows: &mut ReplayBuffer<P, impl Iterator<Item = Result<P, E>>>,
    first_index: usize,
) -> Result<(usize, u64, bool)> {
    let description = &statement.description;
    session.start_batch()?;
    session.push_fallback_timeout(&description.info)?;
    let (mut row_count, mut is_last) = (0, false);
    while row_count == 0 || session.batch.bytes().len() < CHUNK_SIZE {
        let at_row = |error: Error| error.at("row", first_index + row_count);
        let Some(row) = rows.get(row_count).map_err(at_row)? else {
            is_last = true;
            break;
        };
        session.push_execution(statement, row, BINARY_RESULTS, row_count > 0).map_err(at_row)?;
        session.connection().context().check()?;
        row_count += 1;
    }
    session.plan_batch(&description.info, description.safety);
    match (is_last, session.depth()) {
        (false, 0) => {
            return Err(
                Error::usage("execute_many has more than 256 kB of rows").with_hint(POOL_MODE_HINT)
            );
        }
        (true, 1..) => session.push_commit(description.safety != Safety::Verified)?,
        _ => {}
    }
    session.send_batch()?;
    let mut count = 0;
    for index in first_index..first_index + row_count {
        let pending = session
            .read_result(statement, 0)
            .map_err(|e| attach_index(session, e, "row", index))?;
        count += pending.result.count;
    }
    session.finish_batch()?;
    Ok((row_count, count, is_last))
}

pub(crate) fn run_pipeline(
    session: &mut Session,
    steps: &[(&str, Arguments<'_>)],
) -> Result<Vec<QueryResult>> {
    let is_nested = push_savepoint_if_needed(session)?;
    let statements = resolve_statements(session, steps)?;
    let descriptions = || statements.iter().map(|statement| &statement.description);
    let kind = descriptions().map(|description| description.info.kind).max().unwrap_or_default();
    let safety = descriptions().map(|description| description.safety).max().unwrap_or_default();
    // One batch is one implicit transaction, which only a utility statement can commit early.
    let has_scope = is_nested || descriptions().any(|d| d.info.kind != StatementKind::Plannable);
    if has_scope && !is_nested {
        session.push_scope(&TxOptions::new())?;
    }
    let info = StatementInfo { statement_count: steps.len(), kind, ..StatementInfo::default() };
    execute_pipeline(session, &statements, steps, (&info, safety), has_scope).inspect_err(|error| {
        // The next attempt must not fail on another stale statement.
        if error.retry() == RetryPolicy::Reprepare {
            statements.iter().for_each(|statement| session.invalidate_statement(statement));
        }
    })
}

/// Returns the statement of each step. Those that are not cached are described in one round trip.
fn resolve_statements(
    session: &mut Session,
    steps: &[(&str, Arguments<'_>)],
) -> Result<Vec<Statement>> {
    let (mut pending, mut pending_indexes) = (Vec::new(), HashMap::new());
    let mut resolved: Vec<Result<Statement, usize>> = Vec::with_capacity(steps.len());
    for (index, (sql, _)) in steps.iter().enumerate() {
        let lookup = session.look_up_statement(sql, ExecutionMode::Batch);
        resolved.push(match lookup.map_err(|error| error.at("statement", index))? {
            Lookup::Cached(statement) => Ok(statement),
            Lookup::Missing(mut statement) => {
                Err(*pending_indexes.entry(*sql).or_insert_with(|| {
                    statement.index = Some(index);
                    pending.push(statement);
                    pending.len() - 1
                }))
            }
        });
    }
    let described =
        if pending.is_empty() { Vec::new() } else { session.describe_statements(&pending)? };
    Ok(resolved
        .into_iter()
        .map(|cached| cached.unwrap_or_else(|index| described[index].clone()))
        .collect())
}

fn execute_pipeline(
    session: &mut Session,
    statements: &[Statement],
    steps: &[(&str, Arguments<'_>)],
    (info, safety): (&StatementInfo, Safety),
    has_scope: bool,
) -> Result<Vec<QueryResult>> {
    session.start_batch()?;
    session.push_fallback_timeout(info)?;
    for (index, (statement, (_, params))) in statements.iter().zip(steps).enumerate() {
        let result = session.push_execution(statement, params, BINARY_RESULTS, false);
        result.map_err(|error| error.at("statement", index))?;
    }
    session.plan_batch(info, safety);
    if has_scope {
        session.push_commit(safety != Safety::Verified)?;
    }
    session.send_batch()?;
    let mut results = Vec::with_capacity(steps.len());
    for (index, statement) in statements.iter().enumerate() {
        let result = session.read_result(statement, usize::MAX);
        results.push(result.map_err(|error| attach_index(session, error, "statement", index))?);
    }
    session.finish_batch()?;
    let is_committed = session.last_commit_status.may_have_committed();
    results.into_iter().map(|pending| session.finish_result(pending, is_committed)).collect()
}

/// Queues a statement for the transaction's next batch.
pub(crate) fn execute_deferred(
    session: &mut Session,
    sql: &str,
    params: Arguments<'_>,
) -> Result<()> {
    let statement = session.resolve_statement(sql, ExecutionMode::Single)?;
    let description = &statement.description;
    // Later statements can depend on what a utility statement changes, and a due schema check may
    // show that the parameter types are stale.
    if description.info.kind != StatementKind::Plannable
        || session.scheduled_check.is_some()
        || session.status() == TransactionStatus::Failed
    {
        let mut query = Query { sql, params, select_formats: None };
        return run_query(session, &mut query, RowLimit::CountOnly).map(drop);
    }
    session.connection().context().check()?;
    let mut encoded = BytesMut::new();
    value::write_parameters(params, &description.parameters, &mut encoded)
        .map_err(|error| session.retry_with_current_types(&statement, error))?;
    if session.measure_deferred_statements() > CHUNK_SIZE {
        session.flush_pending_commands()?;
    }
    session.defer_command(PendingCommand::Statement(Arc::clone(description), encoded.freeze()));
    if description.safety == Safety::UserCode {
        session.lease.has_run_user_code = true;
        session.namespace.record_unknown_change();
    }
    Ok(())
}

/// Identifies the item that `error` is about, unless it is about the connection or the BEGIN.
fn attach_index(session: &mut Session, error: Error, item: &str, index: usize) -> Error {
    if session.has_statement_failed() { error.at(item, index) } else { error }
}
