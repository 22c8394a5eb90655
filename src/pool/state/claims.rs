//! Lets the owner of a lease do the work of waiters that carry a payload.
//!
//! A claimed waiter leaves the queue but stays blocked. Its claim then either finishes, or returns
//! it to its old position. The waiter can give up at any time.

use std::any::Any;
use std::sync::Arc;

use super::queue::{Handoff, Waiter};
use super::{AcquireError, AcquiredEntry, Action, Actions, CallSite, PoolState, WaiterId};
use crate::context::CancelReason;
use crate::pool::clock::Nanos;

/// Bounds the time for which a claim holds the pool's lock.
const MAX_SCANNED_WAITERS: usize = 256;

/// The work of a waiter that another thread can do on its own connection.
pub(crate) trait Payload: Any + Send + Sync {
    /// Whether the result has been stored. After that, its claim must finish.
    fn is_served(&self) -> bool;
}

pub(in crate::pool) type ClaimKey = usize;

/// What a blocked caller finds when it wakes.
pub(in crate::pool) enum Wakeup<C> {
    Handoff(Result<AcquiredEntry<C>, AcquireError>),
    /// Its claim has finished.
    Served,
    StillQueued,
    StillClaimed,
    /// It has given up waiting for a connection.
    LeftQueue,
    /// It has given up waiting for its result.
    LeftClaim(CancelReason),
}

impl<C, W: Clone + Default> PoolState<C, W> {
    /// Whether a new caller would have to queue.
    #[inline]
    pub(in crate::pool) fn is_saturated(&self, now: Nanos) -> bool {
        self.idle.is_empty() && !self.has_connect_capacity(now)
    }

    pub(in crate::pool) fn attach_payload(
        &mut self,
        waiter_id: WaiterId,
        payload: Arc<dyn Payload>,
    ) {
        if let Some(index) = self.queue.position(waiter_id) {
            self.queue.waiters[index].payload = Some(payload);
        }
    }

    /// Claims, oldest first, the queued waiters whose payload `accepts`. Their wait ends now.
    pub(in crate::pool) fn claim_waiters(
        &mut self,
        mut accepts: impl FnMut(&Arc<dyn Payload>) -> bool,
        now: Nanos,
    ) -> Option<ClaimKey> {
        let (mut claimed, mut index) = (Vec::new(), 0);
        for _ in 0..self.queue.waiters.len().min(MAX_SCANNED_WAITERS) {
            let waiter = &self.queue.waiters[index];
            let is_blocked = waiter.queued && waiter.handoff.is_none() && waiter.task.is_none();
            if is_blocked && waiter.payload.as_ref().is_some_and(&mut accepts) {
                claimed.extend(self.leave_queue(index, now));
            } else {
                index += 1;
            }
        }
        (!claimed.is_empty()).then(|| self.claims.insert(claimed))
    }

    /// Ends a claim whose payloads have all been served, and wakes its waiters.
    pub(in crate::pool) fn finish_claim(&mut self, key: ClaimKey, actions: &mut Actions<C, W>) {
        actions
            .extend(self.claims.remove(key).into_iter().map(|waiter| Action::Wake(waiter.waker)));
    }

    /// Returns the waiters of a claim to their old positions, without their payloads.
    pub(in crate::pool) fn return_claim(
        &mut self,
        key: ClaimKey,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) {
        for waiter in self.claims.remove(key) {
            // Its wait timeout applies again, so it must recompute when to wake.
            actions.push(Action::Wake(waiter.waker.clone()));
            let handoff = self.is_closed.then_some(Handoff::Rejected(AcquireError::Closed));
            let index =
                self.queue.waiters.partition_point(|other| other.waiter_id < waiter.waiter_id);
            self.queue.waiters.insert(
                index,
                Waiter { since: now, payload: None, was_claimed: true, handoff, ..waiter },
            );
        }
        self.schedule_tasks(now, actions);
    }

    /// Handles a wake-up of a blocked caller. It gives up if its call context has ended, or if it is
    /// queued and `has_timed_out`.
    pub(in crate::pool) fn poll_waiter(
        &mut self,
        waiter_id: WaiterId,
        site: CallSite,
        cancel_reason: Option<CancelReason>,
        has_timed_out: bool,
        now: Nanos,
        actions: &mut Actions<C, W>,
    ) -> Wakeup<C> {
        if let Some(handoff) = self.take_handoff(waiter_id, site, now, actions) {
            return Wakeup::Handoff(handoff);
        }
        if self.queue.position(waiter_id).is_some() {
            if cancel_reason.is_none() && !has_timed_out {
                return Wakeup::StillQueued;
            }
            self.cancel_wait(waiter_id, cancel_reason != Some(CancelReason::Cancelled), now);
            return Wakeup::LeftQueue;
        }
        for (_, waiters) in &mut self.claims {
            if let Some(index) = waiters.iter().position(|waiter| waiter.waiter_id == waiter_id) {
                let Some(reason) = cancel_reason else { return Wakeup::StillClaimed };
                waiters.remove(index);
                return Wakeup::LeftClaim(reason);
            }
        }
        Wakeup::Served
    }
}
