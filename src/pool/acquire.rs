//! The caller's side of acquiring a connection: the fast path, blocking and timeouts.

use std::panic::Location;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use r2d2::ManageConnection;

use super::Pooled;
use super::clock::{self, NEVER};
use super::inner::PoolInner;
use super::state::{
    AcquireError, AcquireResult, AcquiredEntry, CallSite, Payload, PoolSnapshot, WaitHandle, Wakeup,
};
use crate::context::{self, CallContext, CancelReason, Signal};
use crate::error::{Error, ErrorKind, Result};
use crate::telemetry::Event;

/// The parameters of one acquire.
#[derive(Clone, Copy)]
pub(crate) struct AcquireOptions<'a> {
    pub(crate) location: &'static Location<'static>,
    pub(crate) context: &'a CallContext,
    /// Overrides the pool's wait timeout. With zero, the caller may open a connection but never
    /// queues.
    pub(crate) wait_timeout: Option<Duration>,
}

impl AcquireOptions<'_> {
    #[inline]
    pub(super) fn get_call_site(&self) -> CallSite {
        CallSite { location: self.location, thread: THIS_THREAD.with(|id| *id) }
    }

    #[inline]
    pub(super) fn may_queue(&self) -> bool {
        self.wait_timeout != Some(Duration::ZERO)
    }
}

/// The state machine's response to an acquire, for the manager `M`.
type AcquireResultOf<M> = AcquireResult<<M as ManageConnection>::Connection, Signal>;

/// A connection and the time taken to acquire it.
type Acquired<M> = (AcquiredEntry<<M as ManageConnection>::Connection>, Duration);

thread_local! {
    /// Cached because the reference counting in `thread::current()` would be 10% of an acquire.
    static THIS_THREAD: ThreadId = thread::current().id();
}

impl<M: ManageConnection> PoolInner<M> {
    #[inline]
    pub(super) fn acquire(self: &Arc<Self>, options: &AcquireOptions<'_>) -> Result<Pooled<M>> {
        if let Some(cancel_reason) = options.context.cancel_reason() {
            return self.emit_acquire_event(options, Err(self.build_expired_error(cancel_reason)));
        }
        match self.try_acquire(options) {
            AcquireResult::Acquired(acquired) => {
                self.emit_acquire_event(options, Ok((acquired, Duration::ZERO)))
            }
            result => self.acquire_slow(options, result),
        }
    }

    #[inline]
    fn try_acquire(self: &Arc<Self>, options: &AcquireOptions<'_>) -> AcquireResultOf<M> {
        let (site, may_queue) = (options.get_call_site(), options.may_queue());
        self.update_state(|state, now, actions| state.try_acquire(site, may_queue, now, actions))
    }

    /// Continues from `result`, retrying or blocking until there is a connection or an error.
    #[inline(never)]
    pub(super) fn acquire_slow(
        self: &Arc<Self>,
        options: &AcquireOptions<'_>,
        mut result: AcquireResultOf<M>,
    ) -> Result<Pooled<M>> {
        let outcome = loop {
            match result {
                AcquireResult::Acquired(acquired) => break Ok((acquired, Duration::ZERO)),
                AcquireResult::Retry => result = self.try_acquire(options),
                AcquireResult::Rejected(error) => break Err(self.build_rejection_error(error)),
                AcquireResult::Wait(handle) => {
                    let wait = || self.wait(options, &handle, None);
                    let outcome = options.context.with_waker(&handle.waker, wait);
                    break outcome
                        .map(|acquired| acquired.expect("it has no payload to be served"));
                }
            }
        };
        self.emit_acquire_event(options, outcome)
    }

    #[inline]
    pub(super) fn emit_acquire_event(
        self: &Arc<Self>,
        options: &AcquireOptions<'_>,
        outcome: Result<Acquired<M>>,
    ) -> Result<Pooled<M>> {
        let location = options.location;
        let (acquired, took) = outcome
            .inspect_err(|error| self.hook.emit(|| Event::AcquireFailed { location, error }))?;
        let pooled = Pooled::new(Arc::clone(self), acquired);
        self.hook.emit(|| Event::Acquired { location, took });
        Ok(pooled)
    }

    /// Blocks until the waiter has a connection, or returns `None` once its `payload` is served.
    pub(super) fn wait(
        self: &Arc<Self>,
        options: &AcquireOptions<'_>,
        handle: &WaitHandle<Signal>,
        payload: Option<&dyn Payload>,
    ) -> Result<Option<Acquired<M>>> {
        let AcquireOptions { location, context, wait_timeout } = *options;
        let timeout =
            wait_timeout.filter(|_| options.may_queue()).map_or(handle.timeout, clock::to_nanos);
        let timeout_at = context::after(Duration::from_nanos(timeout)).filter(|_| timeout != NEVER);
        let mut is_claimed = false;
        loop {
            // The wait timeout does not apply while the statement is running.
            handle
                .waker
                .wait(context::earliest(timeout_at.filter(|_| !is_claimed), context.deadline));
            if payload.is_some_and(Payload::is_served) {
                return Ok(None);
            }
            let cancel_reason = context.cancel_reason();
            let (wakeup, waited, slow_wait_threshold) = self.update_state(|state, now, actions| {
                let waited = now.saturating_sub(handle.since);
                let site = options.get_call_site();
                let wakeup = state.poll_waiter(
                    handle.waiter_id,
                    site,
                    cancel_reason,
                    waited >= timeout,
                    now,
                    actions,
                );
                (wakeup, waited, state.limits().slow_wait_threshold)
            });
            let took = Duration::from_nanos(waited);
            match wakeup {
                Wakeup::Handoff(Ok(acquired)) => {
                    if waited >= slow_wait_threshold {
                        log::warn!("slow acquire: {location} waited {took:.1?} for a connection");
                    }
                    return Ok(Some((acquired, took)));
                }
                Wakeup::Handoff(Err(error)) => return Err(self.build_rejection_error(error)),
                Wakeup::LeftQueue => return Err(self.build_timeout_error(cancel_reason, took)),
                Wakeup::LeftClaim(reason) => return Err(reason.error()),
                Wakeup::Served => return Ok(None),
                Wakeup::StillQueued => is_claimed = false,
                Wakeup::StillClaimed => is_claimed = true,
            }
        }
    }

    pub(super) fn take_snapshot(&self) -> PoolSnapshot {
        let now = clock::now();
        self.state.lock().take_snapshot(now)
    }

    #[cold]
    fn build_expired_error(&self, cancel_reason: CancelReason) -> Error {
        let is_closed = self.state.lock().is_closed();
        if is_closed {
            self.build_rejection_error(AcquireError::Closed)
        } else {
            cancel_reason.error()
        }
    }

    #[cold]
    fn build_timeout_error(&self, cancel_reason: Option<CancelReason>, waited: Duration) -> Error {
        let kind = if cancel_reason == Some(CancelReason::Cancelled) {
            ErrorKind::Cancelled
        } else {
            ErrorKind::WaitTimeout
        };
        let message = cancel_reason.map_or("the wait timed out", CancelReason::reason);
        Error::new(
            kind,
            format!(
                "{message} after waiting {waited:.1?} for a connection: {}",
                self.take_snapshot()
            ),
        )
    }

    #[cold]
    fn build_rejection_error(&self, error: AcquireError) -> Error {
        let (kind, message) = match error {
            AcquireError::ConnectFailed(error) => return error,
            AcquireError::Closed => return Error::new(ErrorKind::Closed, "the pool is closed"),
            AcquireError::Overloaded { max_waiters } => {
                (ErrorKind::Overloaded, format!("wait queue is full (max_waiters = {max_waiters})"))
            }
            AcquireError::WouldBlock => (
                ErrorKind::WaitTimeout,
                "no connection is available (wait_timeout = 0s)".to_owned(),
            ),
        };
        Error::new(kind, format!("{message}: {}", self.take_snapshot()))
    }
}
