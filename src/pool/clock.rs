//! The pool's monotonic clock.
//!
//! An acquire takes a few dozen nanoseconds, and `Instant` arithmetic would be a large part of
//! that, so instants and durations are integers. This also lets tests simulate the clock.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// An instant on the monotonic clock, or a duration, in nanoseconds.
pub(super) type Nanos = u64;

pub(super) const MILLISECOND: Nanos = 1_000_000;
pub(super) const SECOND: Nanos = 1_000 * MILLISECOND;

/// An unreachable instant or an infinite duration. Additions that may involve it must saturate.
pub(super) const NEVER: Nanos = Nanos::MAX;

#[inline]
pub(super) fn now() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

pub(super) fn to_nanos(duration: Duration) -> Nanos {
    Nanos::try_from(duration.as_nanos()).unwrap_or(NEVER)
}

/// Converts a setter's argument, in which zero means no timeout.
pub(super) fn to_timeout_nanos(duration: Duration) -> Nanos {
    if duration.is_zero() { NEVER } else { to_nanos(duration) }
}

/// Returns the time from `start` to `end`, saturating at zero. Threads read the clock before they
/// lock the pool state, so `end` can be slightly earlier than `start`.
#[inline]
pub(super) fn elapsed_between(start: Nanos, end: Nanos) -> Duration {
    Duration::from_nanos(end.saturating_sub(start))
}
