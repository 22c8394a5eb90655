//! The simulator's claims, and an independent model of the wait statistics.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::simulator::Simulator;
use crate::pool::clock::{MILLISECOND, Nanos};
use crate::pool::state::{ClaimKey, Payload};
use crate::pool::tests::trace::Caller;

pub(super) struct TestPayload {
    caller: Caller,
    is_served: AtomicBool,
}

impl Payload for TestPayload {
    fn is_served(&self) -> bool {
        self.is_served.load(Ordering::Relaxed)
    }
}

pub(super) struct TestClaim {
    key: ClaimKey,
    payloads: Vec<Arc<TestPayload>>,
}

impl Simulator {
    /// Attaches a payload to `caller` if its request has just made it wait.
    pub(super) fn attach_payload(&mut self, caller: Caller) {
        let Some(blocked) = self.blocked_callers.get_mut(&caller) else { return };
        let payload = Arc::new(TestPayload { caller, is_served: AtomicBool::new(false) });
        blocked.payload = Some(Arc::clone(&payload));
        self.state.attach_payload(blocked.waiter_id, payload);
    }

    /// Claims the waiters whose caller `accepts`.
    pub(super) fn claim_waiters(&mut self, accepts: impl Fn(Caller) -> bool) {
        let mut payloads = Vec::new();
        let accept_payload = |payload: &Arc<dyn Payload>| {
            let payload = Arc::clone(payload) as Arc<dyn Any + Send + Sync>;
            let payload = payload.downcast::<TestPayload>().unwrap();
            accepts(payload.caller).then(|| payloads.push(payload)).is_some()
        };
        let key = self.state.claim_waiters(accept_payload, self.now);
        assert_eq!(key.is_none(), payloads.is_empty());
        assert!(payloads.is_sorted_by_key(|payload| payload.caller), "claimed out of order");
        for payload in &payloads {
            let blocked = self.blocked_callers.get_mut(&payload.caller).unwrap();
            assert!(!std::mem::replace(&mut blocked.was_claimed, true), "claimed twice");
            blocked.is_claimed = true;
        }
        self.claims.extend(key.map(|key| TestClaim { key, payloads }));
    }

    /// Stores the results of a claim. Its waiters can leave before it finishes.
    pub(super) fn serve_claim(&mut self, index: usize) {
        for payload in &self.claims[index].payloads {
            payload.is_served.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn finish_claim(&mut self, index: usize) {
        self.serve_claim(index);
        let claim = self.claims.remove(index);
        self.update_state(|state, _, actions| state.finish_claim(claim.key, actions));
    }

    /// Returns a claim to the queue, or finishes it if it has been served.
    pub(super) fn return_claim(&mut self, index: usize) {
        if self.claims[index].payloads[0].is_served() {
            return self.finish_claim(index);
        }
        let claim = self.claims.remove(index);
        self.update_state(|state, now, actions| state.return_claim(claim.key, now, actions));
        for payload in claim.payloads {
            if let Some(blocked) = self.blocked_callers.get_mut(&payload.caller) {
                blocked.is_claimed = false;
            }
        }
    }

    /// Asserts that each caller whose claim has ended will wake.
    pub(super) fn assert_no_lost_claim_wakeup(&self) {
        assert_eq!(self.state.claims.len(), self.claims.len());
        let payloads = self.claims.iter().flat_map(|claim| &claim.payloads);
        let in_open_claim: BTreeSet<Caller> = payloads.map(|payload| payload.caller).collect();
        for (caller, blocked) in &self.blocked_callers {
            let needs_wakeup = blocked.is_claimed || blocked.has_suspended_timeout;
            assert!(
                !needs_wakeup || in_open_claim.contains(caller) || blocked.woken.get(),
                "its claim has ended, but it was not notified"
            );
        }
    }
}

/// Go's statistics: each caller that queues counts once, with the time that it spends in the queue.
#[derive(Default)]
pub(super) struct WaitModel {
    counted_callers: BTreeSet<Caller>,
    enqueue_times: BTreeMap<Caller, Nanos>,
    wait_duration: Nanos,
}

impl WaitModel {
    /// Must be called after each event.
    pub(super) fn update_and_compare(&mut self, simulator: &Simulator) {
        let mut previous = std::mem::take(&mut self.enqueue_times);
        for (waiter, (&caller, _)) in
            simulator.state.queue.waiters.iter().zip(simulator.iter_unclaimed_callers())
        {
            self.enqueue_times.insert(caller, previous.remove(&caller).unwrap_or(simulator.now));
            self.counted_callers.extend(waiter.queued.then_some(caller));
        }
        previous.retain(|caller, _| self.counted_callers.contains(caller));
        self.wait_duration += previous.values().map(|since| simulator.now - since).sum::<Nanos>();
        let stats = simulator.state.stats();
        assert_eq!(stats.wait_count, self.counted_callers.len() as u64);
        assert_eq!(stats.wait_duration, Duration::from_nanos(self.wait_duration));
    }
}

#[test]
fn waiter_returned_from_claim_is_not_displaced_by_barging() {
    let mut simulator = Simulator::new(|limits| limits.max_open = 1);
    simulator.get(0);
    for caller in 1..=3 {
        simulator.request_connection(caller, true);
    }
    simulator.attach_payload(2);
    simulator.advance(100 * MILLISECOND);
    simulator.release(0, None);
    simulator.poll_waiter(1);
    simulator.claim_waiters(|_| true);
    simulator.return_claim(0);
    simulator.release(1, None);

    simulator.request_connection(4, true);
    simulator.run_until_idle();
    assert_eq!(simulator.leases.keys().collect::<Vec<_>>(), [&2]);
}
