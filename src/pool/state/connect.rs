//! Schedules connection attempts and health checks for waiters, with backoff for a full server.

use std::time::Duration;

use super::queue::{Handoff, PendingTask, TaskKind};
use super::{AcquireError, Action, Actions, BoxedEntry, PoolEntry, PoolState, WaiterId};
use crate::backoff::Backoff;
use crate::error::Error;
use crate::pool::clock::{self, MILLISECOND, NEVER, Nanos};
use crate::telemetry::CloseReason;

/// Limits concurrent connection attempts, because backend startup is expensive for the server.
const MAX_CONCURRENT_CONNECTS: usize = 8;

/// A connection attempt or health check that has run this long no longer delays other tasks.
const STALL_THRESHOLD: Nanos = 250 * MILLISECOND;

const CONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// Identifies a running connection attempt or health check.
#[derive(Clone, Copy, Debug)]
pub(in crate::pool) struct TaskHandle {
    /// The waiter that the task serves, or `None` if it fills the idle list.
    owner: Option<WaiterId>,
    started: Nanos,
    generation: u64,
}

pub(in crate::pool) struct ConnectFailure {
    pub(in crate::pool) error: Error,
    pub(in crate::pool) server_full: bool,
}

#[derive(Default)]
pub(super) struct ConnectState {
    /// The start time of each running connection attempt, oldest first.
    start_times: Vec<Nanos>,
    /// The number of running tasks that fill the idle list.
    pending_idle_count: usize,
    /// The end of the backoff after a failed attempt. It delays attempts for the idle list and, if
    /// `server_full` is set, attempts for waiters.
    retry_at: Nanos,
    /// `None` unless the last connection attempt failed.
    backoff: Option<Backoff>,
    server_full: bool,
    pub(super) last_error: Option<(String, Nanos)>,
}

impl ConnectState {
    /// Returns the earliest time at which another connection attempt may start.
    fn next_connect_at(&self) -> Nanos {
        let (limit, earliest) =
            if self.server_full { (1, self.retry_at) } else { (MAX_CONCURRENT_CONNECTS, 0) };
        match self.start_times.len().checked_sub(limit) {
            Some(blocking_index) => {
                earliest.max(self.start_times[blocking_index] + STALL_THRESHOLD)
            }
            None => earliest,
        }
    }

    fn is_backing_off(&self, now: Nanos) -> bool {
        self.server_full && now < self.next_connect_at()
    }
}

impl<C, W: Clone + Default> PoolState<C, W> {
    /// Whether a connection can be opened for one more caller, now or when earlier attempts finish.
    pub(super) fn has_connect_capacity(&self, now: Nanos) -> bool {
        let capacity = self.limits.max_open.saturating_sub(self.open);
        if capacity == 0 || self.connect_state.is_backing_off(now) {
            return false;
        }
        let waiters = &self.queue.waiters;
        waiters.len() < capacity
            || waiters.iter().filter(|waiter| waiter.needs_task()).count() < capacity
    }

    #[inline]
    pub(super) fn needs_check(&self, entry: &BoxedEntry<C>, now: Nanos) -> bool {
        now.saturating_sub(entry.idle_since) >= self.limits.health_check_idle_threshold
    }

    /// Every event that can change the available capacity calls this, so that no wakeup is lost.
    pub(super) fn schedule_tasks(&mut self, now: Nanos, actions: &mut Actions<C, W>) {
        self.start_tasks(now, actions);
        self.mark_blocked_waiters(now, actions);
    }

    /// Starts as many tasks as the limits allow: for the waiters, oldest first, then for the idle
    /// list.
    pub(super) fn start_tasks(&mut self, now: Nanos, actions: &mut Actions<C, W>) {
        if self.is_closed {
            return;
        }
        for index in 0..self.queue.waiters.len() {
            if self.idle.is_empty() && self.open >= self.limits.max_open {
                return;
            }
            if self.queue.waiters[index].needs_task() && !self.serve_waiter(index, now, actions) {
                return;
            }
        }
        while self.idle.len() + self.connect_state.pending_idle_count
            < self.limits.effective_min_idle()
            && self.start_connect(None, now, actions)
        {}
    }

    fn serve_waiter(&mut self, index: usize, now: Nanos, actions: &mut Actions<C, W>) -> bool {
        let owner = Some(self.queue.waiters[index].waiter_id);
        self.close_expired_newest(now, actions);
        match self.idle.pop_back() {
            Some(entry) if self.needs_check(&entry, now) => {
                self.queue.waiters[index].task =
                    Some(PendingTask { kind: TaskKind::Check, started: now });
                actions.push(Action::Check(self.register_task(owner, now), entry));
                self.schedule_tick(now + STALL_THRESHOLD, actions);
            }
            Some(entry) => self.notify_waiter(index, Handoff::Exclusive(entry), actions),
            None if self.start_connect(owner, now, actions) => {
                self.queue.waiters[index].task =
                    Some(PendingTask { kind: TaskKind::Connect, started: now })
            }
            None => return false,
        }
        true
    }

    /// Counts the waiters for which no connection can be opened any longer in `wait_count`, or
    /// rejects them if `may_queue` is false.
    fn mark_blocked_waiters(&mut self, now: Nanos, actions: &mut Actions<C, W>) {
        let slots = self.limits.max_open.saturating_sub(self.open - self.closing);
        let mut capacity = if self.connect_state.is_backing_off(now) { 0 } else { slots };
        for index in 0..self.queue.waiters.len() {
            let waiter = &mut self.queue.waiters[index];
            if waiter.needs_task() && capacity > 0 {
                capacity -= 1;
            } else if !waiter.queued && waiter.handoff.is_none() && waiter.task.is_none() {
                if waiter.may_queue {
                    waiter.queued = true;
                    self.stats.wait_count += 1;
                } else {
                    self.metrics.wait_timeouts += 1;
                    self.notify_waiter(index, Handoff::Rejected(AcquireError::WouldBlock), actions);
                }
            }
        }
    }

    /// Returns whether a connection attempt was started. If it is only delayed, schedules a tick
    /// for it.
    fn start_connect(
        &mut self,
        owner: Option<WaiterId>,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> bool {
        if self.open >= self.limits.max_open {
            return false;
        }
        let backoff = if owner.is_none() { self.connect_state.retry_at } else { 0 };
        let earliest = self.connect_state.next_connect_at().max(backoff);
        if now < earliest {
            self.schedule_tick(earliest, actions);
            return false;
        }
        self.open += 1;
        self.connect_state.start_times.push(now);
        actions.push(Action::Connect(self.register_task(owner, now)));
        true
    }

    fn register_task(&mut self, owner: Option<WaiterId>, now: Nanos) -> TaskHandle {
        self.connect_state.pending_idle_count += usize::from(owner.is_none());
        TaskHandle { owner, started: now, generation: self.generation }
    }

    /// Unregisters `task` and returns the queue index of its owner, if that still needs a
    /// connection.
    fn unregister_task(&mut self, task: TaskHandle) -> Option<usize> {
        self.connect_state.pending_idle_count -= usize::from(task.owner.is_none());
        let index = self.queue.position(task.owner?)?;
        let waiter = &mut self.queue.waiters[index];
        waiter.task.take_if(|pending| pending.started == task.started);
        waiter.handoff.is_none().then_some(index)
    }

    /// Handles the result of a connection attempt. `jitter` is a random value that shortens the
    /// connection's lifetime.
    pub(in crate::pool) fn finish_connect(
        &mut self,
        task: TaskHandle,
        result: Result<C, ConnectFailure>,
        jitter: u8,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        if let Some(index) =
            self.connect_state.start_times.iter().position(|&start| start == task.started)
        {
            self.connect_state.start_times.remove(index);
        }
        let owner = self.unregister_task(task);
        match result {
            Ok(connection) => {
                self.metrics.dials += 1;
                self.connect_time.record(task.started, now);
                (
                    self.connect_state.retry_at,
                    self.connect_state.backoff,
                    self.connect_state.server_full,
                ) = (0, None, false);
                let generation = task.generation;
                let entry =
                    PoolEntry { connection, generation, created_at: now, jitter, idle_since: now };
                self.deliver_connection(Box::new(entry), owner, now, actions);
            }
            Err(failure) => self.handle_connect_failure(failure, owner, now, actions),
        }
        self.schedule_tasks(now, actions);
    }

    fn handle_connect_failure(
        &mut self,
        failure: ConnectFailure,
        owner: Option<usize>,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        self.open -= 1;
        self.metrics.failed_dials += 1;
        let connect_state = &mut self.connect_state;
        // Concurrent failures advance the backoff only once.
        if now >= connect_state.retry_at {
            // Zero jitter keeps the state machine deterministic.
            let delay =
                connect_state.backoff.get_or_insert(CONNECT_BACKOFF).next_delay_with_jitter(0.0);
            connect_state.retry_at = now + clock::to_nanos(delay);
        }
        connect_state.server_full = failure.server_full;
        connect_state.last_error = Some((failure.error.to_string(), now));
        if let Some(index) = owner.filter(|_| !failure.server_full) {
            self.notify_waiter(
                index,
                Handoff::Rejected(AcquireError::ConnectFailed(failure.error)),
                actions,
            );
        }
    }

    /// Hands `entry` to the waiter that started the task, so that no waiter depends on another
    /// waiter's stalled connection attempt.
    fn deliver_connection(
        &mut self,
        entry: BoxedEntry<C>,
        owner: Option<usize>,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        match (self.find_close_reason(&entry), owner) {
            (Some(reason), _) => self.discard_entry(entry, reason, actions),
            (None, Some(index)) => self.notify_waiter(index, Handoff::Exclusive(entry), actions),
            (None, None) => self.hand_off_or_store(entry, false, now, actions),
        }
    }

    /// Handles the result of a health check.
    pub(in crate::pool) fn finish_health_check(
        &mut self,
        task: TaskHandle,
        entry: BoxedEntry<C>,
        healthy: bool,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        let owner = self.unregister_task(task);
        if !healthy {
            self.discard_entry(entry, CloseReason::Broken, actions);
            self.check_all_stale(now, actions);
        } else if let Some(reason) = self.check_lifetime(&entry, now) {
            self.discard_entry(entry, reason, actions);
        } else {
            self.deliver_connection(entry, owner, now, actions);
        }
        self.schedule_tasks(now, actions);
    }

    /// Checks all stale idle connections concurrently. They often fail together, and sequential
    /// checks would accumulate their timeouts.
    fn check_all_stale(&mut self, now: Nanos, actions: &mut Actions<C, W>) {
        while self.idle.front().is_some_and(|oldest| self.needs_check(oldest, now)) {
            let task = self.register_task(None, now);
            actions.extend(self.idle.pop_front().map(|entry| Action::Check(task, entry)));
        }
    }

    /// Marks checks older than `STALL_THRESHOLD` as stalled, so that their waiters can use another
    /// connection. Returns the time at which the next check stalls.
    pub(super) fn skip_stalled_checks(&mut self, now: Nanos, actions: &mut Actions<C, W>) -> Nanos {
        let mut next = NEVER;
        for index in 0..self.queue.waiters.len() {
            let task = self.queue.waiters[index].task.as_mut();
            let Some(check) = task.filter(|task| task.kind == TaskKind::Check) else { continue };
            if now >= check.started + STALL_THRESHOLD {
                check.kind = TaskKind::StalledCheck;
                self.check_all_stale(now, actions);
            } else {
                next = next.min(check.started + STALL_THRESHOLD);
            }
        }
        next
    }
}
