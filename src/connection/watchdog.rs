//! Decides when to keep waiting for the server, when to cancel, and when to abort the connection.
//!
//! ```text
//! UserCall ──context ends──> Cancelling ──grace period ends──> abort
//!    └───────call returns──> Cleanup ─────timeout────────────> abort
//! ```

use std::time::{Duration, Instant};

use crate::context::{self, CallContext, CancelReason};
use crate::error::Result;

/// The time allowed for cleanup if the call context has not ended.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);

/// A cancel token cannot interrupt `poll(2)`, so it is checked at this interval.
pub(crate) const TOKEN_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The source of the current time, which tests replace.
pub(super) trait Clock {
    fn now(&self) -> Instant;
}

pub(super) struct SystemClock;

impl Clock for SystemClock {
    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum WatchdogAction {
    Wait,
    Cancel,
    Abort,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// The call context applies.
    UserCall,
    /// The call context has ended. No new batch may start, except a rollback.
    Cancelling(CancelReason),
    /// Cleanup after a call. If the context ends meanwhile, only the grace period remains.
    Cleanup,
    /// Internal work, which only `abort_at` limits.
    Internal,
}

pub(super) struct Watchdog<C: Clock = SystemClock> {
    pub(super) context: CallContext,
    clock: C,
    grace_period: Duration,
    mode: Mode,
    abort_at: Option<Instant>,
    cancel_at: Option<Instant>,
    /// The time that was left until `abort_at` when the last response arrived.
    remaining_grace: Duration,
}

impl<C: Clock> Watchdog<C> {
    pub(super) fn new(grace_period: Duration, clock: C) -> Watchdog<C> {
        Watchdog {
            context: CallContext::default(),
            clock,
            grace_period,
            mode: Mode::UserCall,
            abort_at: None,
            cancel_at: None,
            remaining_grace: grace_period,
        }
    }

    pub(super) fn grace_period(&self) -> Duration {
        self.grace_period
    }

    /// Starts a user call. A running grace period continues; otherwise each call of a transaction
    /// could add its own.
    #[inline]
    pub(super) fn start_call(&mut self) {
        let is_in_grace_period = self.abort_at.is_some() && self.check_context().is_some();
        self.abort_at = if is_in_grace_period { self.find_grace_period_end() } else { None };
        (self.mode, self.cancel_at) = (Mode::UserCall, None);
    }

    /// Starts internal work that must end by `deadline`.
    pub(super) fn start_internal(&mut self, deadline: Option<Instant>) {
        (self.mode, self.abort_at, self.cancel_at) = (Mode::Internal, deadline, None);
    }

    /// Starts cleanup. It may exceed the deadline by the grace period, so that a timeout alone
    /// does not close the connection.
    pub(super) fn start_cleanup(&mut self) {
        if self.check_context().is_some() {
            self.start_internal(self.find_grace_period_end());
        } else {
            self.start_internal(self.add_to_now(CLEANUP_TIMEOUT));
            self.mode = Mode::Cleanup;
        }
    }

    /// Returns the end of the grace period that cancellation and rollback share. If `abort_at` has
    /// passed, the period restarts with `remaining_grace`.
    fn find_grace_period_end(&self) -> Option<Instant> {
        let has_ended = self.has_passed(self.abort_at);
        let end = if has_ended { self.add_to_now(self.remaining_grace) } else { self.abort_at };
        context::earliest(end, self.add_to_now(self.grace_period))
    }

    #[inline]
    pub(super) fn record_response(&mut self) {
        self.remaining_grace = match self.abort_at {
            Some(abort_at) => abort_at.saturating_duration_since(self.clock.now()),
            None => self.grace_period,
        };
    }

    /// Schedules a cancel request for the batch in flight.
    pub(super) fn cancel_after(&mut self, delay: Duration) {
        self.cancel_at = self.add_to_now(delay);
    }

    /// Why the current call is being cancelled, if it is.
    pub(super) fn cancel_reason(&self) -> Option<CancelReason> {
        if let Mode::Cancelling(reason) = self.mode { Some(reason) } else { None }
    }

    /// Fails if the call context has ended, unless the batch only undoes earlier work.
    #[inline]
    pub(super) fn start_batch(&mut self, is_rollback: bool) -> Result<()> {
        self.update_mode();
        self.cancel_at = None;
        let Some(reason) = self.cancel_reason() else { return Ok(()) };
        self.abort_at = self.find_grace_period_end();
        if is_rollback { Ok(()) } else { Err(reason.error()) }
    }

    #[inline]
    fn update_mode(&mut self) {
        if matches!(self.mode, Mode::UserCall | Mode::Cleanup)
            && let Some(reason) = self.check_context()
        {
            // The grace period starts now, because a slow row consumer may have delayed this check.
            self.abort_at = context::earliest(self.abort_at, self.add_to_now(self.grace_period));
            if self.mode == Mode::UserCall {
                (self.mode, self.cancel_at) = (Mode::Cancelling(reason), Some(self.clock.now()));
            } else {
                self.mode = Mode::Internal;
            }
        }
    }

    /// Must be called before every read and write: a server that keeps sending never times out.
    #[inline]
    pub(super) fn next_action(&mut self) -> WatchdogAction {
        self.update_mode();
        if self.has_passed(self.cancel_at) {
            self.cancel_at = None;
            WatchdogAction::Cancel
        } else if self.has_passed(self.abort_at) {
            WatchdogAction::Abort
        } else {
            WatchdogAction::Wait
        }
    }

    /// When to call [`next_action`](Self::next_action) again if no response arrives.
    #[inline]
    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        let context_check_at = match self.mode {
            Mode::Cancelling(_) | Mode::Internal => None,
            _ if self.context.cancels.is_empty() => self.context.deadline,
            _ => context::earliest(self.context.deadline, self.add_to_now(TOKEN_POLL_INTERVAL)),
        };
        context::earliest(context_check_at, context::earliest(self.abort_at, self.cancel_at))
    }

    #[inline]
    fn check_context(&self) -> Option<CancelReason> {
        self.context.cancel_reason_at(|| self.clock.now())
    }

    fn add_to_now(&self, duration: Duration) -> Option<Instant> {
        self.clock.now().checked_add(duration)
    }

    #[inline]
    fn has_passed(&self, instant: Option<Instant>) -> bool {
        instant.is_some_and(|instant| self.clock.now() >= instant)
    }
}
