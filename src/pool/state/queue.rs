//! The FIFO queue of callers that are waiting for a connection.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{BoxedEntry, Payload};
use crate::error::Error;
use crate::pool::clock::{MILLISECOND, Nanos};

/// A waiter that has waited this long cannot be displaced by barging.
pub(super) const MAX_BARGING_WAIT: Nanos = MILLISECOND;

/// IDs increase from the front of the queue to the back, which allows a binary search.
pub(in crate::pool) type WaiterId = i64;

pub(super) struct Waiter<C, W> {
    pub(super) waiter_id: WaiterId,
    pub(super) since: Nanos,
    /// Whether the waiter counts in Go's `WaitCount`: no connection could be opened for it.
    pub(super) queued: bool,
    pub(super) may_queue: bool,
    pub(super) task: Option<PendingTask>,
    pub(super) handoff: Option<Handoff<C>>,
    pub(super) waker: W,
    pub(super) payload: Option<Arc<dyn Payload>>,
    /// Whether a claim has returned it. `since` is then later than its arrival.
    pub(super) was_claimed: bool,
    /// Set from the wakeup until `take_handoff`, to avoid a duplicate wakeup.
    pub(super) is_notified: bool,
}

/// A background task that is running for a waiter.
#[derive(Clone, Copy)]
pub(super) struct PendingTask {
    pub(super) kind: TaskKind,
    /// Distinguishes this task from an earlier stalled check that may still finish.
    pub(super) started: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TaskKind {
    Connect,
    Check,
    /// A check that has exceeded `STALL_THRESHOLD`, so another task may start for the same waiter.
    StalledCheck,
}

/// The result that a waiter receives when it wakes.
pub(super) enum Handoff<C> {
    /// A connection that only this waiter can take.
    Exclusive(BoxedEntry<C>),
    /// A connection that a barging caller may take before the waiter wakes.
    Preemptible(BoxedEntry<C>),
    Rejected(AcquireError),
}

/// The reason that an acquire was rejected.
#[derive(Debug)]
pub(in crate::pool) enum AcquireError {
    Closed,
    Overloaded {
        max_waiters: usize,
    },
    /// The caller would have to queue, and `may_queue` is false.
    WouldBlock,
    ConnectFailed(Error),
}

pub(super) struct Queue<C, W> {
    pub(super) waiters: VecDeque<Waiter<C, W>>,
    last_waiter_id: WaiterId,
}

impl<C, W> Waiter<C, W> {
    fn new(waiter_id: WaiterId, since: Nanos, queued: bool, may_queue: bool, waker: W) -> Self {
        Waiter {
            waiter_id,
            since,
            queued,
            may_queue,
            task: None,
            handoff: None,
            waker,
            payload: None,
            was_claimed: false,
            is_notified: false,
        }
    }

    /// Whether the waiter has neither a handoff nor a task that is expected to finish soon.
    pub(super) fn needs_task(&self) -> bool {
        self.handoff.is_none() && self.task.is_none_or(|task| task.kind == TaskKind::StalledCheck)
    }
}

impl<C, W> Queue<C, W> {
    pub(super) fn new() -> Queue<C, W> {
        Queue { waiters: VecDeque::new(), last_waiter_id: 0 }
    }

    pub(super) fn join(
        &mut self,
        since: Nanos,
        queued: bool,
        may_queue: bool,
        waker: W,
    ) -> WaiterId {
        self.last_waiter_id += 1;
        self.waiters.push_back(Waiter::new(self.last_waiter_id, since, queued, may_queue, waker));
        self.last_waiter_id
    }

    pub(super) fn join_at_front(&mut self, since: Nanos, may_queue: bool, waker: W) -> WaiterId {
        self.last_waiter_id += 1;
        self.waiters.push_front(Waiter::new(-self.last_waiter_id, since, false, may_queue, waker));
        -self.last_waiter_id
    }

    pub(super) fn position(&self, waiter_id: WaiterId) -> Option<usize> {
        self.waiters.binary_search_by_key(&waiter_id, |waiter| waiter.waiter_id).ok()
    }

    /// Returns the index of the first waiter without a handoff.
    #[inline]
    pub(super) fn find_next_waiter(&self) -> Option<usize> {
        self.waiters.iter().position(|waiter| waiter.handoff.is_none())
    }

    pub(super) fn queued_count(&self) -> usize {
        self.waiters.iter().filter(|waiter| waiter.queued && waiter.handoff.is_none()).count()
    }

    /// Takes a preemptible handoff from a waiter that has not yet woken. The waiter keeps its
    /// position.
    ///
    /// Only the waiter immediately before the first one without a handoff is eligible, so every
    /// other bypassed waiter has waited for a shorter time.
    pub(super) fn steal_handoff(&mut self, generation: u64, now: Nanos) -> Option<BoxedEntry<C>> {
        let last = self.find_next_waiter().unwrap_or(self.waiters.len()).checked_sub(1)?;
        let waiter = &mut self.waiters[last];
        if now.saturating_sub(waiter.since) >= MAX_BARGING_WAIT {
            return None;
        }
        match waiter.handoff.take() {
            Some(Handoff::Preemptible(entry)) if entry.generation == generation => Some(entry),
            other => {
                waiter.handoff = other;
                None
            }
        }
    }
}
