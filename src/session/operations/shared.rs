//! Runs the verified reads of several callers in one batch.
//!
//! A shared batch is disposable. Its results count only after a ReadyForQuery without an error. If
//! it fails, raises a notice, grows too large or takes too long, every caller runs alone instead.
//! PostgreSQL cannot cancel one statement of a batch, so this replaces cancellation too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use postgres::types::Format;

use super::Query;
use crate::catalog::{Description, RunRecord, Safety};
use crate::connection::TOKEN_POLL_INTERVAL;
use crate::context;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::ConnectionState;
use crate::protocol::message::Message;
use crate::session::execution::{BINARY_RESULTS, QueryResult};
use crate::session::response::Response;
use crate::session::{Session, Shared};
use crate::value;

const MAX_READ_COUNT: usize = 64;

/// The limit for the SQL and parameters of one read.
const MAX_REQUEST_BYTES: usize = 8 * 1024;

/// Fits in an empty socket buffer, so that sending never blocks.
const MAX_BATCH_REQUEST_BYTES: usize = 32 * 1024;

const MAX_BATCH_RESULT_BYTES: usize = 2 << 20;

/// The limit for the expected server time of a batch, whose statements run one after another.
const MAX_BATCH_COST: Duration = Duration::from_millis(4);

/// How long a batch may take beyond two usual round trips.
const TIME_BUDGET: Duration = Duration::from_millis(30);

/// A verified read that its caller has encoded, so that any thread can send it.
pub(crate) struct EncodedRead {
    description: Arc<Description>,
    params: Bytes,
    /// `None` for all columns in binary format.
    formats: Option<Vec<Format>>,
}

impl EncodedRead {
    /// Encodes `query` if it may share a batch. Any error is left for the caller's own attempt.
    pub(crate) fn new(shared: &Shared, query: &mut Query<'_, '_>) -> Option<EncodedRead> {
        let description = shared.catalog.find_default_description(query.sql)?;
        if description.safety != Safety::Verified || !description.run_record.allows_sharing() {
            return None;
        }
        let mut params = BytesMut::with_capacity(64);
        value::write_parameters(query.params, &description.parameters, &mut params).ok()?;
        let formats = query.select_formats.as_mut().map(|select| select(description.columns()));
        let read = EncodedRead {
            formats: formats.transpose().ok()?,
            description,
            params: params.freeze(),
        };
        (read.measure_request() <= MAX_REQUEST_BYTES).then_some(read)
    }

    /// Counts the SQL too, because the statement may have to be parsed.
    fn measure_request(&self) -> usize {
        64 + self.description.sql.len() + self.params.len()
    }
}

/// Decides which reads fit into a batch.
pub(crate) struct BatchLimits {
    scope_id: u64,
    read_count: usize,
    request_bytes: usize,
    cost: Duration,
}

impl BatchLimits {
    /// Returns the limits of a batch that starts with `first`, if `session` can send one.
    pub(crate) fn start(session: &mut Session, first: &EncodedRead) -> Option<BatchLimits> {
        // Without a cancel key, a slow batch would cost the connection.
        session.protocol().backend_key()?;
        let scope_id = session.namespace.default_scope_id()?;
        let mut limits =
            BatchLimits { scope_id, read_count: 0, request_bytes: 0, cost: Duration::ZERO };
        limits.try_add(first).then_some(limits)
    }

    pub(crate) fn try_add(&mut self, read: &EncodedRead) -> bool {
        let Description { scope_id, run_record, .. } = &*read.description;
        let (request_bytes, cost) =
            (self.request_bytes + read.measure_request(), self.cost + run_record.cost());
        let fits = self.read_count < MAX_READ_COUNT
            && request_bytes <= MAX_BATCH_REQUEST_BYTES
            && cost <= MAX_BATCH_COST
            && *scope_id == self.scope_id
            && run_record.allows_sharing();
        if fits {
            (self.read_count, self.request_bytes, self.cost) =
                (self.read_count + 1, request_bytes, cost);
        }
        fits
    }
}

/// Returns the result of each read, or `None` if they must run alone. `release_callers` is called
/// as soon as that is known, before the batch is cancelled.
pub(crate) fn run_shared(
    session: &mut Session,
    reads: &[&EncodedRead],
    release_callers: impl FnOnce(),
) -> Option<Vec<QueryResult>> {
    if send_reads(session, reads).is_err() {
        return None;
    }
    let mut results = Vec::with_capacity(reads.len());
    if let Ok(true) = receive_results(session, reads, &mut results) {
        return Some(results);
    }
    release_callers();
    let has_caller_left = session.connection().context().cancel_reason().is_some();
    if session.sent_batch.is_some() {
        // Closing the connection instead would leave the backend blocked, with the batch's locks.
        _ = session.abandon_batch();
    }
    if !has_caller_left {
        record_failure(session, reads, results.len());
    }
    if session.connection().has_sent_cancel_request() && !session.profile.has_own_backend_key {
        // Behind a proxy, a late cancel request could reach this thread's own statement.
        session.abort(&Error::new(
            ErrorKind::ConnectionLost,
            "a shared batch was too slow or too large",
        ));
    }
    None
}

fn send_reads(session: &mut Session, reads: &[&EncodedRead]) -> Result<()> {
    // The callers were claimed before this check, so it covers any DDL that they have run.
    let scope = session.find_active_scopes()?.shared;
    if scope.is_none_or(|scope| scope.id != reads[0].description.scope_id) {
        return Err(Error::new(ErrorKind::Database, "the schema has changed"));
    }
    session.start_batch()?;
    let mut previous: Option<&Arc<Description>> = None;
    for EncodedRead { description, params, formats } in reads {
        let is_repeated =
            previous.replace(description).is_some_and(|p| Arc::ptr_eq(p, description));
        session.push_encoded_execution(
            description,
            params,
            formats.as_deref().unwrap_or(BINARY_RESULTS),
            is_repeated,
        )?;
    }
    session.plan_batch(&reads[0].description.info, Safety::Verified);
    session.batch.mutes_notices = true;
    session.send_batch_checking_socket(false)
}

/// Returns `false` if the batch exceeds a limit. `results` has those of the completed statements.
fn receive_results(
    session: &mut Session,
    reads: &[&EncodedRead],
    results: &mut Vec<QueryResult>,
) -> Result<bool> {
    let sent_at = Instant::now();
    let round_trip = session.latency.minimum();
    let budget_end =
        sent_at + round_trip * 2 + TIME_BUDGET.min(session.shared.config.cancel_grace / 2);
    let call_context = session.connection().context().clone();
    // The watchdog must not block in a cancel request while other callers wait.
    session.connection().start_internal(None);
    let (mut current, mut result_bytes) = (QueryResult::default(), 0);
    loop {
        let connection = session.connection();
        while connection.responses().is_empty()
            && connection.protocol().state() != ConnectionState::Ready
        {
            let poll_at =
                (!call_context.cancels.is_empty()).then(|| Instant::now() + TOKEN_POLL_INTERVAL);
            let wakeup = context::earliest(
                context::earliest(Some(budget_end), call_context.deadline),
                poll_at,
            );
            match connection.receive_until(wakeup) {
                Ok(false)
                    if Instant::now() >= budget_end || call_context.cancel_reason().is_some() =>
                {
                    return Ok(false);
                }
                Ok(_) => {}
                Err(_) => break,
            }
        }
        let description = reads.get(results.len()).map(|read| &read.description);
        match (session.try_next_response()?, description) {
            (Some(Response::Data(rows)), _) => {
                result_bytes += rows.len();
                current.chunks.push(rows.freeze());
            }
            (Some(Response::Complete(count)), Some(description)) => {
                let statement = description.result.clone();
                results.push(QueryResult { count, statement, ..std::mem::take(&mut current) });
            }
            (Some(Response::RowDescription(columns)), Some(description))
                if !Message::iter(&columns).all(|message| description.has_columns(message)) =>
            {
                return Ok(false);
            }
            (None, _) if session.sent_batch.is_none() => break,
            _ => {}
        }
        if result_bytes > MAX_BATCH_RESULT_BYTES {
            return Ok(false);
        }
    }
    if session.protocol().first_muted_index().is_some() {
        // A notice must be reported on its own caller's thread, and only once.
        return Ok(false);
    }
    let server_time = sent_at.elapsed().saturating_sub(round_trip) / reads.len() as u32;
    for (index, (read, result)) in reads.iter().zip(&*results).enumerate() {
        // A slow batch is one sample, however often it repeats a statement.
        let is_same = |other: &&EncodedRead| Arc::ptr_eq(&other.description, &read.description);
        if !RunRecord::is_slow(server_time) || !reads[..index].iter().any(is_same) {
            read.description.run_record.record_run(server_time, result.measure_rows());
        }
    }
    Ok(results.len() == reads.len())
}

/// Penalizes the statement at fault. `read_count` results had been read when the batch was given up.
fn record_failure(session: &mut Session, reads: &[&EncodedRead], read_count: usize) {
    let notice_index = session.protocol().first_muted_index();
    let evidence = session.protocol().evidence();
    let failed_index = match (evidence.backend_error(), evidence.statement_index()) {
        // The schema check failed or was slow.
        (_, None) => return,
        (Some(_), index) => index,
        (None, _) => notice_index.or((read_count > 0).then_some(read_count)),
    };
    if let Some(read) = failed_index.and_then(|index| reads.get(index)) {
        return read.description.run_record.record_batch_failure(true);
    }
    let mut descriptions: Vec<&Arc<Description>> =
        reads.iter().map(|read| &read.description).collect();
    descriptions.sort_by_key(|description| Arc::as_ptr(description));
    descriptions.dedup_by_key(|description| Arc::as_ptr(description));
    descriptions.iter().for_each(|description| description.run_record.record_batch_failure(false));
}
