//! Deadlines and cancellation tokens.

mod cancel;
mod signal;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use cancel::Cancel;
pub(crate) use signal::Signal;

use crate::error::{CANCELLED, Error, ErrorKind, Result};

/// The deadline and cancellation tokens of one call or lease. The default has neither.
#[derive(Clone, Debug, Default)]
pub(crate) struct CallContext {
    pub(crate) deadline: Option<Instant>,
    pub(crate) cancels: Vec<Cancel>,
}

/// Why a [`CallContext`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CancelReason {
    Deadline,
    Cancelled,
}

impl CallContext {
    /// Replaces the deadline with `deadline` if that is earlier.
    pub(crate) fn shorten_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = earliest(self.deadline, deadline);
    }

    #[inline]
    pub(crate) fn cancel_reason(&self) -> Option<CancelReason> {
        self.cancel_reason_at(Instant::now)
    }

    /// Like [`cancel_reason`](Self::cancel_reason). `read_clock` is called only if there is a deadline.
    #[inline]
    pub(crate) fn cancel_reason_at(
        &self,
        read_clock: impl FnOnce() -> Instant,
    ) -> Option<CancelReason> {
        if self.cancels.iter().any(Cancel::is_cancelled) {
            return Some(CancelReason::Cancelled);
        }
        self.deadline
            .is_some_and(|deadline| read_clock() >= deadline)
            .then_some(CancelReason::Deadline)
    }

    /// Returns an error if the deadline has passed or a token is cancelled.
    pub(crate) fn check(&self) -> Result<()> {
        self.cancel_reason().map_or(Ok(()), |reason| Err(reason.error()))
    }

    /// Runs `wait`, and notifies `signal` if a token is cancelled before or during it.
    pub(crate) fn with_waker<T>(&self, signal: &Signal, wait: impl FnOnce() -> T) -> T {
        let _registrations: Vec<_> =
            self.cancels.iter().map(|cancel| cancel.register(signal)).collect();
        wait()
    }

    /// Sleeps for `delay`. Returns an error as soon as the deadline passes or a token is cancelled.
    pub(crate) fn sleep(&self, delay: Duration) -> Result<()> {
        let signal = Signal::default();
        self.with_waker(&signal, || signal.wait(earliest(self.deadline, after(delay))));
        self.check()
    }
}

impl CancelReason {
    pub(crate) fn kind(self) -> ErrorKind {
        match self {
            CancelReason::Deadline => ErrorKind::Timeout,
            CancelReason::Cancelled => ErrorKind::Cancelled,
        }
    }

    pub(crate) fn reason(self) -> &'static str {
        match self {
            CancelReason::Deadline => "the deadline passed",
            CancelReason::Cancelled => CANCELLED,
        }
    }

    pub(crate) fn error(self) -> Error {
        Error::new(self.kind(), self.reason())
    }
}

/// Returns the deadline `duration` from now, or `None` (no deadline) on overflow.
pub(crate) fn after(duration: Duration) -> Option<Instant> {
    Instant::now().checked_add(duration)
}

/// Returns the earlier of two deadlines. `None` means no deadline.
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

#[inline]
pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Returns the time until `deadline`, or `None` if there is no deadline.
pub(crate) fn remaining(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}
