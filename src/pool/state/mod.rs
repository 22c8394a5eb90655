//! The pool's state machine: assigns connections to callers and maintains the statistics.
//!
//! A [`PoolState`] has no lock, thread, clock or I/O. Each method handles one event at the time
//! `now` and appends [`Action`]s, which the caller executes after unlocking. `C` is the connection
//! type, and `W` is the handle that wakes a waiter.
//!
//! This file implements acquire and release. `connect` schedules background tasks, `maintenance`
//! enforces limits and timeouts, `claims` lets a lease owner serve waiters, and `snapshot` reads the state.

mod claims;
mod connect;
mod limits;
mod maintenance;
mod queue;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::panic::Location;
use std::thread::ThreadId;

use slab::Slab;

pub(crate) use claims::Payload;
pub(super) use claims::{ClaimKey, Wakeup};
use connect::ConnectState;
pub(super) use connect::{ConnectFailure, TaskHandle};
pub(super) use limits::Limits;
pub(super) use queue::{AcquireError, WaiterId};
use queue::{Handoff, Queue, Waiter};
pub(super) use snapshot::PoolSnapshot;

use super::clock::{self, NEVER, Nanos};
use crate::telemetry::{CloseReason, DbStats, Loan, Metrics, RollingHistogram};

/// Barging is allowed only after a lease shorter than this, which is about a thread's wakeup
/// latency. An exclusive handoff after each such lease would leave the connection mostly unused.
/// Any real query takes longer.
const SHORT_LEASE_THRESHOLD: Nanos = 10_000;

/// Boxed because the entry is moved on every acquire and release.
pub(super) type BoxedEntry<C> = Box<PoolEntry<C>>;

/// A connection and its pool metadata.
pub(super) struct PoolEntry<C> {
    pub(super) connection: C,
    pub(super) generation: u64,
    created_at: Nanos,
    jitter: u8,
    idle_since: Nanos,
}

/// The source location and thread of an acquire.
#[derive(Clone, Copy)]
pub(super) struct CallSite {
    pub(super) location: &'static Location<'static>,
    pub(super) thread: ThreadId,
}

/// An acquired connection and the key of its `LeaseRecord`.
pub(super) struct AcquiredEntry<C> {
    pub(super) entry: BoxedEntry<C>,
    lease_key: usize,
}

struct LeaseRecord {
    site: CallSite,
    since: Nanos,
    reported: bool,
}

/// A side effect that the caller must execute after unlocking the state.
pub(super) enum Action<C, W> {
    /// Open a connection, then call [`PoolState::finish_connect`].
    Connect(TaskHandle),
    /// Run a health check, then call [`PoolState::finish_health_check`].
    Check(TaskHandle, BoxedEntry<C>),
    /// Close the connection, then call [`PoolState::finish_close`].
    Close(BoxedEntry<C>, CloseReason),
    Wake(W),
    /// Call [`PoolState::tick`] earlier than the time that it last returned.
    Reschedule,
    ReportLeak(Loan),
}

pub(super) type Actions<C, W> = Vec<Action<C, W>>;

/// The result of an attempt to acquire a connection.
pub(super) enum AcquireResult<C, W> {
    Acquired(AcquiredEntry<C>),
    /// Block on the waker, then call [`PoolState::poll_waiter`].
    Wait(WaitHandle<W>),
    /// Close the expired idle connections and try again, so that the acquire does not count as a
    /// wait.
    Retry,
    Rejected(AcquireError),
}

/// A caller's handle to its entry in the wait queue.
pub(super) struct WaitHandle<W> {
    pub(super) waiter_id: WaiterId,
    pub(super) waker: W,
    pub(super) since: Nanos,
    /// The pool's `wait_timeout` at the time that the caller was enqueued.
    pub(super) timeout: Nanos,
}

pub(super) struct PoolState<C, W> {
    limits: Limits,
    /// Occupied slots. A slot is held from before the connection attempt until the close has
    /// returned.
    open: usize,
    /// The number of `open` slots whose connections are being closed.
    closing: usize,
    /// Acquired from the back and trimmed from the front, so that excess connections reach their
    /// idle timeout.
    idle: VecDeque<BoxedEntry<C>>,
    leases: Slab<LeaseRecord>,
    queue: Queue<C, W>,
    /// The waiters of each claim.
    claims: Slab<Vec<Waiter<C, W>>>,
    connect_state: ConnectState,
    /// Connections of an earlier generation are closed instead of being reused.
    generation: u64,
    is_closed: bool,
    next_tick: Nanos,
    /// Holds only the counters; `snapshot` computes the gauges.
    stats: DbStats,
    metrics: Metrics,
    wait_time: RollingHistogram,
    hold_time: RollingHistogram,
    connect_time: RollingHistogram,
}

impl<C, W: Clone + Default> PoolState<C, W> {
    pub(super) fn new() -> PoolState<C, W> {
        PoolState {
            limits: Limits::default(),
            open: 0,
            closing: 0,
            idle: VecDeque::new(),
            leases: Slab::new(),
            queue: Queue::new(),
            claims: Slab::new(),
            connect_state: ConnectState::default(),
            generation: 0,
            is_closed: false,
            next_tick: NEVER,
            stats: DbStats::default(),
            metrics: Metrics::default(),
            wait_time: RollingHistogram::default(),
            hold_time: RollingHistogram::default(),
            connect_time: RollingHistogram::default(),
        }
    }

    /// Acquires an idle connection, or enqueues or rejects the caller.
    #[inline]
    pub(super) fn try_acquire(
        &mut self,
        site: CallSite,
        may_queue: bool,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> AcquireResult<C, W> {
        if self.is_closed {
            return AcquireResult::Rejected(AcquireError::Closed);
        }
        if self.close_expired_newest(now, actions) {
            return AcquireResult::Retry;
        }
        let ready = match self.idle.back() {
            Some(newest) if self.needs_check(newest, now) => None,
            Some(_) => self.idle.pop_back(),
            // Barging is allowed only when `open == max_open`. Otherwise the displaced waiter would
            // block although a connection could be created for it.
            None if self.open == self.limits.max_open && self.closing == 0 => {
                self.queue.steal_handoff(self.generation, now)
            }
            None => None,
        };
        let Some(entry) = ready else {
            return self.join_queue(may_queue, now, actions);
        };
        if self.idle.len() < self.limits.min_idle {
            self.start_tasks(now, actions);
        }
        self.wait_time.record(now, now);
        AcquireResult::Acquired(self.start_lease(entry, site, now, actions))
    }

    fn join_queue(
        &mut self,
        may_queue: bool,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> AcquireResult<C, W> {
        let queued = self.is_saturated(now);
        if queued {
            if !may_queue {
                self.metrics.wait_timeouts += 1;
                return AcquireResult::Rejected(AcquireError::WouldBlock);
            }
            let max_waiters = self.limits.max_waiters;
            if self.queue.waiters.len() >= max_waiters && self.queue.queued_count() >= max_waiters {
                self.metrics.overload_refusals += 1;
                return AcquireResult::Rejected(AcquireError::Overloaded { max_waiters });
            }
            self.stats.wait_count += 1;
        }
        self.enqueue_waiter(now, actions, |queue, waker| queue.join(now, queued, may_queue, waker))
    }

    fn enqueue_waiter(
        &mut self,
        now: Nanos,
        actions: &mut Actions<C, W>,
        join: impl FnOnce(&mut Queue<C, W>, W) -> WaiterId,
    ) -> AcquireResult<C, W> {
        let waker = W::default();
        let waiter_id = join(&mut self.queue, waker.clone());
        self.start_tasks(now, actions);
        AcquireResult::Wait(WaitHandle {
            waiter_id,
            waker,
            since: now,
            timeout: self.limits.wait_timeout,
        })
    }

    /// Enqueues a caller that has just released a broken connection. It has already waited once, so
    /// it goes to the front of the queue and receives the slot that it freed.
    pub(super) fn reacquire(
        &mut self,
        may_queue: bool,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> AcquireResult<C, W> {
        if self.is_closed {
            return AcquireResult::Rejected(AcquireError::Closed);
        }
        self.enqueue_waiter(now, actions, |queue, waker| queue.join_at_front(now, may_queue, waker))
    }

    /// Takes a woken waiter's handoff and dequeues the waiter. If there is none, the waiter stays
    /// queued.
    pub(super) fn take_handoff(
        &mut self,
        waiter_id: WaiterId,
        site: CallSite,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> Option<Result<AcquiredEntry<C>, AcquireError>> {
        let index = self.queue.position(waiter_id)?;
        let waiter = &mut self.queue.waiters[index];
        waiter.is_notified = false;
        let handoff = waiter.handoff.take()?;
        self.leave_queue(index, now);
        Some(match handoff {
            Handoff::Exclusive(entry) | Handoff::Preemptible(entry) => {
                Ok(self.start_lease(entry, site, now, actions))
            }
            Handoff::Rejected(error) => Err(error),
        })
    }

    /// Dequeues a waiter that has no handoff. Its connection attempt, if any, continues and serves
    /// the next waiter.
    pub(super) fn cancel_wait(&mut self, waiter_id: WaiterId, timed_out: bool, now: Nanos) {
        if let Some(index) = self.queue.position(waiter_id) {
            debug_assert!(self.queue.waiters[index].handoff.is_none());
            self.leave_queue(index, now);
            self.metrics.wait_timeouts += u64::from(timed_out);
        }
    }

    fn leave_queue(&mut self, index: usize, now: Nanos) -> Option<Waiter<C, W>> {
        let waiter = self.queue.waiters.remove(index)?;
        let since = if waiter.queued { waiter.since } else { now };
        self.stats.wait_duration += clock::elapsed_between(since, now);
        self.wait_time.record(since, now);
        Some(waiter)
    }

    #[inline]
    fn start_lease(
        &mut self,
        entry: BoxedEntry<C>,
        site: CallSite,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> AcquiredEntry<C> {
        self.schedule_tick(now.saturating_add(self.limits.leak_threshold), actions);
        let lease_key = self.leases.insert(LeaseRecord { site, since: now, reported: false });
        AcquiredEntry { entry, lease_key }
    }

    /// Ends a lease, and returns its call site and start time. If `close_reason` is set, the
    /// connection is closed.
    #[inline]
    pub(super) fn release(
        &mut self,
        acquired: AcquiredEntry<C>,
        close_reason: Option<CloseReason>,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> (&'static Location<'static>, Nanos) {
        let AcquiredEntry { entry, lease_key } = acquired;
        let lease = self.leases.remove(lease_key);
        self.hold_time.record(lease.since, now);
        match close_reason
            .or_else(|| self.check_lifetime(&entry, now))
            .or_else(|| self.find_close_reason(&entry))
        {
            Some(reason) => self.discard_entry(entry, reason, actions),
            None => self.hand_off_or_store(
                entry,
                now.saturating_sub(lease.since) < SHORT_LEASE_THRESHOLD,
                now,
                actions,
            ),
        }
        (lease.site.location, lease.since)
    }

    #[inline]
    fn check_lifetime(&self, entry: &BoxedEntry<C>, now: Nanos) -> Option<CloseReason> {
        (now >= self.expires_at(entry)).then_some(CloseReason::MaxLifetime)
    }

    /// Returns the reason to close a healthy connection, if there is one.
    #[inline]
    fn find_close_reason(&self, entry: &BoxedEntry<C>) -> Option<CloseReason> {
        if self.is_closed {
            Some(CloseReason::PoolClosed)
        } else if entry.generation != self.generation {
            Some(CloseReason::Retired)
        } else {
            self.exceeds_max_open().then_some(CloseReason::MaxOpen)
        }
    }

    fn exceeds_max_open(&self) -> bool {
        self.open - self.closing > self.limits.max_open
    }

    /// Hands `entry` to the oldest waiter, or else stores it in the idle list, or closes it if that
    /// is full.
    #[inline]
    fn hand_off_or_store(
        &mut self,
        mut entry: BoxedEntry<C>,
        allows_barging: bool,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        if let Some(index) = self.queue.find_next_waiter() {
            // Barging must not force a waiter to queue if it has not queued so far, nor bypass
            // waiters that have waited for longer than the first one's `since` shows.
            let waiter = &self.queue.waiters[index];
            let is_preemptible = allows_barging && waiter.queued && !waiter.was_claimed;
            let handoff = if is_preemptible {
                Handoff::Preemptible(entry)
            } else {
                Handoff::Exclusive(entry)
            };
            self.notify_waiter(index, handoff, actions);
        } else if self.idle.len() < self.limits.effective_max_idle() {
            let expires_at = self.expires_at(&entry);
            entry.idle_since = now;
            self.idle.push_back(entry);
            self.schedule_tick(expires_at.min(self.next_idle_timeout()), actions);
        } else {
            self.discard_entry(entry, CloseReason::MaxIdle, actions);
        }
    }

    fn notify_waiter(&mut self, index: usize, handoff: Handoff<C>, actions: &mut Actions<C, W>) {
        let waiter = &mut self.queue.waiters[index];
        waiter.handoff = Some(handoff);
        if !std::mem::replace(&mut waiter.is_notified, true) {
            actions.push(Action::Wake(waiter.waker.clone()));
        }
    }

    /// Updates the close counters and schedules the close. The slot stays occupied until
    /// `finish_close`.
    fn discard_entry(
        &mut self,
        entry: BoxedEntry<C>,
        reason: CloseReason,
        actions: &mut Actions<C, W>,
    ) {
        match reason {
            CloseReason::Broken => self.metrics.broken_connections += 1,
            CloseReason::MaxIdle => self.stats.max_idle_closed += 1,
            CloseReason::MaxIdleTime => self.stats.max_idle_time_closed += 1,
            CloseReason::MaxLifetime => self.stats.max_lifetime_closed += 1,
            CloseReason::MaxOpen | CloseReason::Retired | CloseReason::PoolClosed => {}
        }
        self.closing += 1;
        actions.push(Action::Close(entry, reason));
    }

    /// Frees the slot of a closed connection.
    pub(super) fn finish_close(&mut self, now: Nanos, actions: &mut Actions<C, W>) {
        self.closing -= 1;
        self.open -= 1;
        self.schedule_tasks(now, actions);
    }
}
