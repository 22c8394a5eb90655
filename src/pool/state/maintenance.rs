//! Maintenance: limit changes, expiry, leak detection, reset and close.

use super::queue::Handoff;
use super::{AcquireError, AcquiredEntry, Action, Actions, BoxedEntry, Limits, PoolState};
use crate::pool::clock::{NEVER, Nanos};
use crate::telemetry::CloseReason;

impl<C, W: Clone + Default> PoolState<C, W> {
    /// Applies `change` to the limits. They take effect immediately but never interrupt a lease.
    pub(in crate::pool) fn configure(
        &mut self,
        change: impl FnOnce(&mut Limits),
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        change(&mut self.limits);
        while self.idle.len() > self.limits.effective_max_idle() || self.exceeds_max_open() {
            let Some(oldest) = self.idle.pop_front() else { break };
            self.discard_entry(oldest, CloseReason::MaxIdle, actions);
        }
        self.run_maintenance(now, actions);
    }

    /// Runs the maintenance that is due, and returns the time of the next tick. Call it at that
    /// time, or after an `Action::Reschedule`.
    pub(in crate::pool) fn tick(&mut self, now: Nanos, actions: &mut Actions<C, W>) -> Nanos {
        self.clear_next_tick();
        self.run_maintenance(now, actions);
        actions.retain(|action| !matches!(action, Action::Reschedule));
        self.next_tick
    }

    /// Records that no tick is scheduled, so that the next `schedule_tick` emits
    /// `Action::Reschedule`.
    pub(in crate::pool) fn clear_next_tick(&mut self) {
        self.next_tick = NEVER;
    }

    fn run_maintenance(&mut self, now: Nanos, actions: &mut Actions<C, W>) {
        let due = [
            self.close_expired(now, actions),
            self.report_leaks(now, actions),
            self.skip_stalled_checks(now, actions),
        ];
        self.schedule_tick(due.into_iter().fold(NEVER, Nanos::min), actions);
        self.schedule_tasks(now, actions);
    }

    /// Schedules a tick no later than `instant`. An early tick is harmless.
    #[inline]
    pub(super) fn schedule_tick(&mut self, instant: Nanos, actions: &mut Actions<C, W>) {
        if instant < self.next_tick {
            self.next_tick = instant;
            actions.push(Action::Reschedule);
        }
    }

    #[inline]
    pub(super) fn expires_at(&self, entry: &BoxedEntry<C>) -> Nanos {
        self.limits.expires_at(entry.created_at, entry.jitter)
    }

    /// The idle timeout is disabled at or below `min_idle`, where the pool would only reconnect.
    #[inline]
    fn idle_timeout(&self, entry: &BoxedEntry<C>) -> Nanos {
        if self.idle.len() <= self.limits.effective_min_idle() {
            return NEVER;
        }
        entry.idle_since.saturating_add(self.limits.idle_time)
    }

    #[inline]
    pub(super) fn next_idle_timeout(&self) -> Nanos {
        self.idle.front().map_or(NEVER, |oldest| self.idle_timeout(oldest))
    }

    /// Closes the idle connection at `index` if it has expired. The earlier expiry determines the
    /// reason.
    #[inline]
    fn close_if_expired(&mut self, index: usize, now: Nanos, actions: &mut Actions<C, W>) -> bool {
        let Some(entry) = self.idle.get(index) else { return false };
        let (lifetime_expiry, idle_expiry) = (self.expires_at(entry), self.idle_timeout(entry));
        if now < lifetime_expiry.min(idle_expiry) {
            return false;
        }
        let reason = if lifetime_expiry <= idle_expiry {
            CloseReason::MaxLifetime
        } else {
            CloseReason::MaxIdleTime
        };
        if let Some(entry) = self.idle.remove(index) {
            self.discard_entry(entry, reason, actions);
        }
        true
    }

    /// Closes expired connections at the back of the idle list, and returns whether there were any.
    #[inline]
    pub(super) fn close_expired_newest(&mut self, now: Nanos, actions: &mut Actions<C, W>) -> bool {
        let before = self.idle.len();
        while self.close_if_expired(self.idle.len().saturating_sub(1), now, actions) {}
        self.idle.len() < before
    }

    /// Closes all expired idle connections, and returns the time of the next expiry.
    fn close_expired(&mut self, now: Nanos, actions: &mut Actions<C, W>) -> Nanos {
        let mut index = 0;
        while index < self.idle.len() {
            index += usize::from(!self.close_if_expired(index, now, actions));
        }
        let expiry_times = self.idle.iter().map(|entry| self.expires_at(entry));
        expiry_times.fold(self.next_idle_timeout(), Nanos::min)
    }

    /// Reports each lease that exceeds `leak_threshold` once, and returns the time of the next
    /// report.
    fn report_leaks(&mut self, now: Nanos, actions: &mut Actions<C, W>) -> Nanos {
        let mut next = NEVER;
        for (_, record) in self.leases.iter_mut().filter(|(_, record)| !record.reported) {
            let due = record.since.saturating_add(self.limits.leak_threshold);
            if now >= due {
                record.reported = true;
                actions.push(Action::ReportLeak(record.to_loan(now)));
            } else {
                next = next.min(due);
            }
        }
        next
    }

    pub(in crate::pool) fn disable_leak_warning(&mut self, acquired: &AcquiredEntry<C>) {
        self.leases[acquired.lease_key].reported = true;
    }

    /// Starts a new generation: closes idle connections now, and the others when their lease or
    /// task ends.
    ///
    /// Does nothing if `seen_in` is an earlier generation, so that a failover observed by many
    /// callers causes one reset.
    pub(in crate::pool) fn reset(&mut self, seen_in: Option<u64>, actions: &mut Actions<C, W>) {
        if seen_in.is_none_or(|generation| generation == self.generation) {
            self.generation += 1;
            self.close_idle(CloseReason::Retired, actions);
        }
    }

    /// Rejects the waiters and closes the idle connections. Acquired connections are closed on
    /// release.
    pub(in crate::pool) fn close(&mut self, actions: &mut Actions<C, W>) {
        self.is_closed = true;
        self.close_idle(CloseReason::PoolClosed, actions);
        for index in 0..self.queue.waiters.len() {
            if self.queue.waiters[index].handoff.is_none() {
                self.notify_waiter(index, Handoff::Rejected(AcquireError::Closed), actions);
            }
        }
    }

    fn close_idle(&mut self, reason: CloseReason, actions: &mut Actions<C, W>) {
        while let Some(entry) = self.idle.pop_front() {
            self.discard_entry(entry, reason, actions);
        }
    }
}
