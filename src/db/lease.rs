//! A leased session, and the loop that repeats a call which had no effect.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dedicated::SharedLeaseGuard;
use super::reporting::{Call, CountRows};
use super::span::{Span, Subject};
use super::test_transaction::TestLease;
use crate::connect::Connector;
use crate::context::CallContext;
use crate::error::{Error, Result, RetryPolicy};
use crate::pool::{AcquireOptions, Claim, Payload, Pool, Pooled};
use crate::session::{LeaseKind, ReleaseAction, Session};

/// Retries on connections created before the first failure are unlimited. The error is returned
/// once this many newer connections have failed.
const MAX_NEW_CONNECTION_FAILURES: usize = 2;

/// One call can find a stale schema check, stale types and a stale plan in turn.
const MAX_REPREPARE_COUNT: usize = 3;

const SESSION_IS_PRESENT: &str = "a lease has its session until it is dropped";

/// Owns a session, and resets and releases it on drop.
pub(super) struct Lease {
    session: Option<Box<Session>>,
    /// `None` if the connection broke and no replacement could be acquired.
    slot: Option<Pooled<Connector>>,
    location: &'static Location<'static>,
    wait_timeout: Option<Duration>,
    /// The span of the next call or transaction, if it was opened before the wait for this lease.
    pub(super) next_span: Span,
    /// The span of the innermost `Tx`, which is the parent of its calls.
    pub(super) transaction_span: Span,
    pub(super) test: Option<TestLease>,
}

impl Lease {
    pub(super) fn acquire(
        pool: &Pool<Connector>,
        kind: LeaseKind,
        context: CallContext,
        wait_timeout: Option<Duration>,
        location: &'static Location<'static>,
    ) -> Result<Lease> {
        pool.manager().check_process()?;
        let slot = pool.acquire(AcquireOptions { location, context: &context, wait_timeout })?;
        let mut lease = Lease::start(slot, kind, context, wait_timeout, location);
        if kind == LeaseKind::Conn {
            // A `Conn` never switches its connection, so it must start with a live one.
            lease.run_with_retries(Instant::now(), true, Session::check_socket)?;
        }
        Ok(lease)
    }

    /// Acquires a lease for one call, or returns `None` if another caller has served the payload.
    #[inline]
    pub(super) fn acquire_or_delegate(
        pool: &Pool<Connector>,
        context: CallContext,
        wait_timeout: Option<Duration>,
        location: &'static Location<'static>,
        build_payload: impl FnOnce() -> Option<Arc<dyn Payload>>,
    ) -> Result<Option<Lease>> {
        pool.manager().check_process()?;
        let options = AcquireOptions { location, context: &context, wait_timeout };
        let slot = pool.acquire_or_delegate(options, build_payload)?;
        Ok(slot.map(|slot| Lease::start(slot, LeaseKind::Call, context, wait_timeout, location)))
    }

    #[inline]
    fn start(
        mut slot: Pooled<Connector>,
        kind: LeaseKind,
        context: CallContext,
        wait_timeout: Option<Duration>,
        location: &'static Location<'static>,
    ) -> Lease {
        let mut lease = Lease {
            session: slot.take(),
            slot: Some(slot),
            location,
            wait_timeout,
            next_span: Span::default(),
            transaction_span: Span::default(),
            test: None,
        };
        lease.session().start_lease(kind, context);
        lease
    }

    pub(super) fn claim_waiters(
        &self,
        accepts: impl FnMut(&Arc<dyn Payload>) -> bool,
    ) -> Option<Claim<Connector>> {
        self.slot.as_ref()?.claim_waiters(accepts)
    }

    #[inline]
    pub(super) fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect(SESSION_IS_PRESENT)
    }

    /// Runs `operation`, and reports it as `sql`.
    #[track_caller]
    #[inline]
    pub(super) fn run<T: CountRows>(
        &mut self,
        sql: &str,
        operation: impl FnMut(&mut Session) -> Result<T>,
    ) -> Result<T> {
        self.run_as(Subject::Sql(sql), operation)
    }

    /// Runs `operation`, and reports it as `subject`.
    #[track_caller]
    #[inline]
    pub(super) fn run_as<T: CountRows>(
        &mut self,
        subject: Subject<'_>,
        operation: impl FnMut(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let call = self.start_call(subject);
        let _entered = call.span.enter();
        let mut result = self.run_from(call.started_at, operation);
        self.finish_call(&call, subject, result.as_mut().map(|value| value.count_rows()));
        result
    }

    pub(super) fn run_unreported<T>(
        &mut self,
        operation: impl FnMut(&mut Session) -> Result<T>,
    ) -> Result<T> {
        self.run_from(Instant::now(), operation)
    }

    /// Runs `operation`, which started at `started_at`, without reporting it.
    #[inline]
    pub(super) fn run_from<T>(
        &mut self,
        started_at: Instant,
        operation: impl FnMut(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let session = self.session();
        let can_switch_connection = session.lease_kind() != LeaseKind::Conn && !session.has_begun();
        let result = self.run_with_retries(started_at, can_switch_connection, operation);
        if self.test.is_none() {
            return result;
        }
        let committed = self.commit_test_call();
        result.and_then(|value| committed.map(|()| value))
    }

    /// In a test transaction, simulates the commit of the last call.
    #[cold]
    fn commit_test_call(&mut self) -> Result<()> {
        let Some(test) = &self.test else { return Ok(()) };
        test.record_use();
        let depth = test.depth;
        self.session().commit_test_call(depth)
    }

    /// Rolls back any transaction whose `Tx` was leaked.
    pub(super) fn roll_back_leaked_transaction(&mut self) {
        let depth = self.test.as_ref().map_or(0, |test| test.depth);
        self.session().roll_back_nested_scopes(depth);
        // This completes the work of `Rows` and `postgres::Client`, which have no result to fail.
        if self.test.is_some()
            && let Err(error) = self.commit_test_call()
        {
            log::warn!("a call in a test transaction could not be completed: {error}");
        }
    }

    /// Repeats `operation` only as the error's retry policy allows.
    fn run_with_retries<T>(
        &mut self,
        mut now: Instant,
        can_switch_connection: bool,
        mut operation: impl FnMut(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let had_begun = self.session().has_begun();
        let (mut reprepare_count, mut new_connection_failures) = (0, 0);
        let (mut first_failure_at, mut has_repeated_read) = (None, false);
        loop {
            let session = self.session();
            let error = match session.call(now, &mut operation) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            match error.retry() {
                RetryPolicy::Reprepare
                    if reprepare_count < MAX_REPREPARE_COUNT
                        && session.prepare_retry(had_begun) =>
                {
                    reprepare_count += 1;
                }
                RetryPolicy::NewConnectionOnce if can_switch_connection && !has_repeated_read => {
                    has_repeated_read = true;
                    self.replace_session(error)?;
                }
                RetryPolicy::NewConnection if can_switch_connection => {
                    let is_new =
                        session.created_at > *first_failure_at.get_or_insert_with(Instant::now);
                    new_connection_failures += usize::from(is_new);
                    if new_connection_failures == MAX_NEW_CONNECTION_FAILURES {
                        return Err(error);
                    }
                    self.replace_session(error)?;
                }
                _ => return Err(error),
            }
            self.session().shared.counters.retries.increment();
            now = Instant::now();
        }
    }

    /// Replaces the session if its connection is closed, unless the call context has ended.
    pub(super) fn replace_closed_session(&mut self) -> Result<()> {
        let connection = self.session().connection();
        match connection.check() {
            Err(error) if connection.context().cancel_reason().is_none() => {
                self.replace_session(error)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn replace_session(&mut self, error: Error) -> Result<()> {
        let Some(slot) = self.slot.take() else { return Err(error) };
        let target = &self.session().shared.config;
        log::warn!("a connection to {target} is broken; repeating the call on another: {error}");
        let context = self.session().context();
        let options = AcquireOptions {
            location: self.location,
            context: &context,
            wait_timeout: self.wait_timeout,
        };
        let mut slot = slot.replace_connection(options)?;
        let mut broken =
            std::mem::replace(&mut self.session, slot.take()).expect(SESSION_IS_PRESENT);
        self.slot = Some(slot);
        let session = self.session();
        session.start_lease(broken.lease_kind(), context);
        session.require_socket_check();
        session.inherit_transaction(&mut broken);
        Ok(())
    }

    /// Returns the span that includes the wait for this lease, or else a new one.
    #[track_caller]
    #[inline]
    pub(super) fn open_span(&mut self, subject: Subject<'_>) -> Span {
        if self.next_span.is_enabled() {
            return std::mem::take(&mut self.next_span);
        }
        let config = &self.session.as_ref().expect(SESSION_IS_PRESENT).shared.config;
        Span::open(config, &self.transaction_span, subject, Location::caller())
    }

    #[track_caller]
    #[inline]
    pub(super) fn start_call(&mut self, subject: Subject<'_>) -> Call {
        let span = self.open_span(subject);
        Call { span, location: Location::caller(), started_at: Instant::now() }
    }

    #[inline]
    pub(super) fn finish_call(
        &mut self,
        call: &Call,
        subject: Subject<'_>,
        result: Result<Option<u64>, &mut Error>,
    ) {
        let session = self.session();
        call.finish(&session.shared, session.host_index, subject, result);
    }

    pub(super) fn disable_leak_warning(&self) {
        self.slot.as_ref().inspect(|slot| slot.disable_leak_warning());
    }

    pub(super) fn discard(mut self) {
        if self.test.is_some() {
            return;
        }
        self.session = None;
        if let Some(slot) = self.slot.take() {
            slot.discard();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(test) = self.test.take() {
            let (session, slot) = (self.session.take(), self.slot.take());
            let (next_span, transaction_span) = Default::default();
            let lease = Lease { session, slot, next_span, transaction_span, test: None, ..*self };
            return test.release(lease);
        }
        let (Some(mut session), Some(mut slot)) = (self.session.take(), self.slot.take()) else {
            return;
        };
        if session.connection().is_inherited() {
            // The pool's locks and threads did not survive the fork.
            return std::mem::forget((session, slot));
        }
        let action = session.end_lease();
        if action == ReleaseAction::DiscardAll {
            slot.invalidate_generation();
        }
        // An unusable session is closed before its slot is freed, so max open holds on the server too.
        *slot = (action == ReleaseAction::Reuse).then_some(session);
        if matches!(action, ReleaseAction::Discard | ReleaseAction::DiscardAll) {
            slot.discard();
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "acquired at {}", self.location)
    }
}

/// A lease that is owned, or borrowed from a `Conn`, an outer `Tx` or a `LeaderLock`.
#[derive(Debug)]
pub(super) enum LeaseRef<'a> {
    Owned(Lease),
    Borrowed(&'a mut Lease),
    Monitored(Box<SharedLeaseGuard<'a>>),
}

impl Deref for LeaseRef<'_> {
    type Target = Lease;

    #[inline]
    fn deref(&self) -> &Lease {
        match self {
            LeaseRef::Owned(lease) => lease,
            LeaseRef::Borrowed(lease) => lease,
            LeaseRef::Monitored(guard) => guard,
        }
    }
}

impl DerefMut for LeaseRef<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Lease {
        match self {
            LeaseRef::Owned(lease) => lease,
            LeaseRef::Borrowed(lease) => lease,
            LeaseRef::Monitored(guard) => guard,
        }
    }
}
