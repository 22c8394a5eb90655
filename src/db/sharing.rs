//! Shared reads: a caller that obtains a connection also sends the verified reads that are queued.
//!
//! Each caller encodes its own parameters and decodes its own rows, so the sending thread runs no
//! other caller's code. A pool that is not saturated never gets past the first step.

use std::any::Any;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::Db;
use super::lease::Lease;
use super::reporting::{Call, CountRows};
use super::span::Subject;
use crate::error::{ErrorKind, Result};
use crate::pool::Payload;
use crate::session::QueryResult;
use crate::session::operations::{
    BatchLimits, EncodedRead, Query, RowLimit, run_query, run_shared,
};

/// The read of a queued caller, and the slot for its result.
struct SharedRead {
    read: EncodedRead,
    /// The result, and when its batch was started, and the index of the host that ran it.
    result: Mutex<Option<(QueryResult, Instant, usize)>>,
    /// A read that has been in a failed batch runs alone.
    was_claimed: AtomicBool,
}

impl Payload for SharedRead {
    fn is_served(&self) -> bool {
        self.result.lock().is_some()
    }
}

impl Db {
    /// Runs one statement, in a shared batch if the pool is saturated and the statement allows it.
    #[track_caller]
    #[inline]
    pub(super) fn fetch(&self, mut query: Query<'_, '_>, limit: RowLimit) -> Result<QueryResult> {
        let (shared, location) = (&self.pool.manager().shared, Location::caller());
        let subject = Subject::Sql(query.sql);
        let span = self.open_span(subject);
        let _entered = span.enter();
        let mut own_read: Option<Arc<SharedRead>> = None;
        let build_payload = || {
            let read =
                shared.config.shares_reads.then(|| EncodedRead::new(shared, &mut query))??;
            let read =
                SharedRead { read, result: Mutex::new(None), was_claimed: AtomicBool::new(false) };
            Some(Arc::clone(own_read.insert(Arc::new(read))) as Arc<dyn Payload>)
        };
        let lease = Lease::acquire_or_delegate(
            &self.pool,
            self.build_context(),
            self.wait_timeout,
            location,
            build_payload,
        );
        let lease = lease.inspect_err(|error| {
            span.record_wait(Some(error));
            // A deadline that expires in the queue is a `WaitTimeout`, so this one was in a batch.
            if own_read.is_some() && error.kind() == ErrorKind::Timeout {
                shared.counters.statement_timeouts.increment();
            }
        })?;
        let lease = match (lease, &own_read) {
            (Some(lease), Some(read)) if !read.was_claimed.load(Ordering::Relaxed) => {
                send_queued_reads(lease, read).inspect_err(|error| span.record_wait(Some(error)))?
            }
            (lease, _) => lease,
        };
        if let Some(mut lease) = lease {
            span.record_wait(None);
            lease.next_span = span;
            return lease.run(query.sql, |session| run_query(session, &mut query, limit));
        }
        let served = own_read.and_then(|read| read.result.lock().take());
        let (result, started_at, host_index) =
            served.expect("a caller without a lease has been served");
        span.record_shared_batch(started_at);
        let mut result = limit.check(result);
        let row_count = result.as_mut().map(|result| result.count_rows());
        Call { span, location, started_at }.finish(shared, host_index, subject, row_count);
        result
    }
}

/// Serves `own_read` and the queued reads that fit into one batch with it. Returns the lease if
/// the caller must run alone.
fn send_queued_reads(mut lease: Lease, own_read: &Arc<SharedRead>) -> Result<Option<Lease>> {
    let Some(mut limits) = BatchLimits::start(lease.session(), &own_read.read) else {
        return Ok(Some(lease));
    };
    let mut reads = vec![Arc::clone(own_read)];
    let mut claim = lease.claim_waiters(|payload| {
        let accepts = |read: &SharedRead| limits.try_add(&read.read);
        if !(&**payload as &dyn Any).downcast_ref().is_some_and(accepts) {
            return false;
        }
        reads.extend((Arc::clone(payload) as Arc<dyn Any + Send + Sync>).downcast().ok());
        true
    });
    if claim.is_none() {
        return Ok(Some(lease));
    }
    reads.iter().for_each(|read| read.was_claimed.store(true, Ordering::Relaxed));
    let encoded: Vec<&EncodedRead> = reads.iter().map(|read| &read.read).collect();
    let (started_at, session) = (Instant::now(), lease.session());
    let results =
        session.call(started_at, |session| Ok(run_shared(session, &encoded, || claim = None)));
    let counters = &session.shared.counters;
    let (Ok(Some(results)), Some(claim)) = (results, claim) else {
        counters.shared_fallbacks.increment();
        session.require_socket_check();
        // If cancelling the batch timed out, that is not an error of this caller's statement.
        lease.replace_closed_session()?;
        return Ok(Some(lease));
    };
    counters.shared_batches.increment();
    counters.shared_statements.add(results.len() as u64);
    for (read, result) in reads.iter().zip(results) {
        *read.result.lock() = Some((result, started_at, session.host_index));
    }
    // The event hook runs on release, and must not delay the other callers.
    claim.finish();
    Ok(None)
}
