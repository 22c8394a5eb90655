//! The pool's configurable limits.

use crate::pool::clock::{NEVER, Nanos, SECOND};

/// "Unlimited" is `usize::MAX` or [`NEVER`]; the setters convert from zero.
#[derive(Clone, Copy, Debug)]
pub(in crate::pool) struct Limits {
    pub(in crate::pool) max_open: usize,
    pub(in crate::pool) max_idle: usize,
    pub(in crate::pool) min_idle: usize,
    pub(in crate::pool) max_waiters: usize,
    pub(in crate::pool) lifetime: Nanos,
    pub(in crate::pool) idle_time: Nanos,
    pub(in crate::pool) health_check_idle_threshold: Nanos,
    pub(in crate::pool) wait_timeout: Nanos,
    pub(in crate::pool) slow_wait_threshold: Nanos,
    pub(in crate::pool) leak_threshold: Nanos,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            max_open: 10,
            max_idle: usize::MAX,
            min_idle: 0,
            max_waiters: usize::MAX,
            lifetime: 30 * 60 * SECOND,
            idle_time: 10 * 60 * SECOND,
            health_check_idle_threshold: SECOND,
            wait_timeout: 30 * SECOND,
            slow_wait_threshold: SECOND,
            leak_threshold: 60 * SECOND,
        }
    }
}

impl Limits {
    /// Computed on use, so that the result does not depend on the order of the setter calls.
    #[inline]
    pub(super) fn effective_max_idle(&self) -> usize {
        self.max_idle.min(self.max_open)
    }

    #[inline]
    pub(super) fn effective_min_idle(&self) -> usize {
        self.min_idle.min(self.effective_max_idle())
    }

    /// Returns the end of a connection's lifetime. `jitter` subtracts up to 10%, so that
    /// connections created together do not expire together.
    #[inline]
    pub(super) fn expires_at(&self, created_at: Nanos, jitter: u8) -> Nanos {
        match self.lifetime {
            NEVER => NEVER,
            lifetime => {
                created_at.saturating_add(lifetime - lifetime / 2_560 * Nanos::from(jitter))
            }
        }
    }
}
