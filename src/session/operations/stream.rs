//! Reading a result as it arrives, in three steps: start, advance and finish.
//!
//! Stopping early never changes what the statement did. It is cancelled only if the catalog shows
//! that it has no effect; otherwise it runs to its end.

use bytes::Bytes;
use postgres::error::SqlState;

use super::Query;
use crate::catalog::{Description, Safety};
use crate::error::{Error, Result, RetryPolicy};
use crate::session::prepare::{ExecutionMode, Statement};
use crate::session::response::Response;
use crate::session::{CallStart, Session, TxOptions};

/// What the caller means by stopping before the last row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnStop {
    /// The call succeeds, so the statement's effects are kept.
    Keep,
    /// The call fails, so they are undone.
    RollBack,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StopMethod {
    Cancel,
    /// The statement has its own transaction or savepoint, which commits after the last row.
    RollBack,
    Drain,
}

/// A statement whose rows the caller is reading.
pub(in crate::session) struct Stream {
    statement: Statement,
    call_start: CallStart,
    stop_method: StopMethod,
    has_savepoint: bool,
    /// The response that [`start_stream`] read ahead.
    first_response: Option<Response>,
}

/// Sends `query` and waits for its first rows, so that a failure up to there can be retried.
/// Returns the result columns. The session must then be advanced to the end, or stopped.
pub(crate) fn start_stream(
    session: &mut Session,
    query: &mut Query<'_, '_>,
    on_stop: OnStop,
) -> Result<Option<postgres::Statement>> {
    let statement = session.resolve_statement(query.sql, ExecutionMode::Single)?;
    let Description { info, safety, result, .. } = &*statement.description;
    let is_in_transaction = session.is_in_transaction();
    let stop_method = if *safety <= Safety::Cancellable {
        StopMethod::Cancel
    } else if on_stop == OnStop::RollBack
        && result.is_some()
        && (is_in_transaction || !info.may_commit_partially)
    {
        StopMethod::RollBack
    } else {
        StopMethod::Drain
    };
    let call_start = CallStart { depth: session.depth() };
    // A cancel request would fail the caller's transaction, unless a savepoint contains it.
    let has_savepoint = is_in_transaction && stop_method != StopMethod::Drain;
    if has_savepoint || stop_method == StopMethod::RollBack {
        session.push_scope(&TxOptions::new())?;
    }
    query.push_to(session, &statement)?;
    session.plan_batch(info, *safety);
    session.send_batch()?;

    let mut stream = Stream {
        statement: statement.clone(),
        call_start,
        stop_method,
        has_savepoint,
        first_response: None,
    };
    while stream.first_response.is_none() {
        match session.next_statement_response(&statement) {
            Ok(Response::RowDescription(columns))
                if !session.has_same_columns(&statement, &columns) =>
            {
                return Err(session.reject_changed_columns(&statement));
            }
            Ok(response @ (Response::Data(_) | Response::Complete(_))) => {
                stream.first_response = Some(response)
            }
            Ok(_) => {}
            // The rollback to the savepoint makes a retry possible inside a transaction.
            Err(error) if error.retry() == RetryPolicy::Reprepare => return Err(error),
            Err(error) => return Err(session.keep_transaction_failed(&stream, error)),
        }
    }
    session.stream = Some(stream);
    Ok(result.clone())
}

impl Session {
    /// Returns the next run of DataRow messages, or `None` after the statement has succeeded.
    /// `None` and an error end the stream. At the end, `row_count` is raised to the command tag's.
    pub(crate) fn advance_stream(&mut self, row_count: &mut u64) -> Result<Option<Bytes>> {
        let Some(mut stream) = self.stream.take() else { return Ok(None) };
        let result = loop {
            let response = match stream.first_response.take() {
                Some(response) => Ok(response),
                None => self.next_statement_response(&stream.statement),
            };
            match response {
                Ok(Response::Data(rows)) => {
                    self.stream = Some(stream);
                    return Ok(Some(rows.freeze()));
                }
                Ok(Response::Complete(count)) => {
                    *row_count = count.max(*row_count);
                    break self.complete_stream(&stream);
                }
                Ok(_) => {}
                Err(error) => break Err(self.keep_transaction_failed(&stream, error)),
            }
        };
        self.end_call(stream.call_start);
        result.map(|()| None)
    }

    /// Ends the stream before its last row.
    pub(crate) fn stop_stream(&mut self) -> Result<()> {
        let Some(stream) = self.stream.take() else { return Ok(()) };
        let result = match stream.stop_method {
            StopMethod::Drain => self.complete_stream(&stream),
            // `end_call` cancels the statement and rolls back its scope.
            StopMethod::RollBack => Ok(()),
            StopMethod::Cancel => match self.abandon_batch() {
                Ok(_) => self.close_stream_scope(&stream),
                Err(error) if error.code() == Some(&SqlState::QUERY_CANCELED) => {
                    self.roll_back_to(stream.call_start.depth)
                }
                // Without a cancel key, closing the connection is the only way to stop.
                Err(_) if !stream.has_savepoint && self.protocol().backend_key().is_none() => {
                    Ok(())
                }
                Err(error) => Err(self.keep_transaction_failed(&stream, error)),
            },
        };
        self.end_call(stream.call_start);
        result
    }

    /// Cancels the stream because of `error`, and returns it with the statement's commit status.
    pub(crate) fn fail_stream(&mut self, error: Error) -> Error {
        let Some(stream) = self.stream.take() else { return self.fail_call(error) };
        let error = self.fail_call(error);
        self.end_call(stream.call_start);
        error
    }

    /// Stops a stream whose `Rows` was leaked.
    #[inline]
    pub(in crate::session) fn finish_leaked_stream(&mut self) {
        if self.stream.is_some() {
            // A failure closes the connection or fails the transaction, so it is not lost.
            _ = self.stop_stream();
        }
    }

    fn complete_stream(&mut self, stream: &Stream) -> Result<()> {
        self.finish_batch().map_err(|error| self.keep_transaction_failed(stream, error))?;
        self.close_stream_scope(stream)?;
        self.reject_open_transaction()
    }

    fn close_stream_scope(&mut self, stream: &Stream) -> Result<()> {
        match stream.stop_method {
            _ if stream.has_savepoint => self.release_savepoint_later(),
            StopMethod::RollBack => self.commit_without_retry(),
            _ => Ok(()),
        }
    }

    /// A statement's own failure fails the caller's transaction, as it would without the savepoint.
    fn keep_transaction_failed(&mut self, stream: &Stream, error: Error) -> Error {
        if stream.has_savepoint && self.has_statement_failed() {
            _ = self.release_savepoint_later();
        }
        error
    }
}
