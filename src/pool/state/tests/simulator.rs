//! Replaces `PoolInner` in tests. Each action stays pending until the test finishes it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use super::claims::{TestClaim, TestPayload};
use crate::context::CancelReason;
use crate::error::{Error, ErrorKind};
use crate::pool::clock::{NEVER, Nanos, SECOND};
use crate::pool::state::{
    AcquireError, AcquireResult, AcquiredEntry, Action, Actions, BoxedEntry, CallSite,
    ConnectFailure, Limits, Payload, PoolState, TaskHandle, WaitHandle, WaiterId, Wakeup,
};
use crate::pool::tests::trace::Caller;
use crate::telemetry::CloseReason;

type WakeFlag = Rc<Cell<bool>>;

/// A connection is represented by its serial number, starting at 1.
type TestState = PoolState<u64, WakeFlag>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ConnectOutcome {
    Success,
    Failure,
    ServerFull,
}

#[derive(Default)]
pub(super) struct BlockedCaller {
    pub(super) waiter_id: WaiterId,
    pub(super) woken: WakeFlag,
    pub(super) payload: Option<Arc<TestPayload>>,
    /// Whether a claim has taken it out of the queue and has not returned it.
    pub(super) is_claimed: bool,
    pub(super) was_claimed: bool,
    /// Whether it was claimed at its last poll, and so blocks without its wait timeout.
    pub(super) has_suspended_timeout: bool,
}

pub(super) struct Simulator {
    pub(super) state: TestState,
    pub(super) now: Nanos,
    /// The time of the timer thread's next tick.
    pub(super) next_tick: Nanos,
    /// The lifetime jitter of the next connection.
    pub(super) jitter: u8,
    pub(super) connects: Vec<TaskHandle>,
    pub(super) checks: Vec<(TaskHandle, BoxedEntry<u64>)>,
    pub(super) closes: Vec<BoxedEntry<u64>>,
    pub(super) blocked_callers: BTreeMap<Caller, BlockedCaller>,
    pub(super) leases: BTreeMap<Caller, AcquiredEntry<u64>>,
    pub(super) rejected: BTreeMap<Caller, AcquireError>,
    pub(super) connect_history: Vec<ConnectOutcome>,
    pub(super) close_history: Vec<CloseReason>,
    pub(super) leak_reports: usize,
    pub(super) claims: Vec<TestClaim>,
    /// The number of callers that left the queue because of a deadline or a wait timeout.
    pub(super) timeout_count: usize,
}

fn get_call_site() -> CallSite {
    CallSite { location: Location::caller(), thread: thread::current().id() }
}

impl Simulator {
    pub(super) fn new(change: impl FnOnce(&mut Limits)) -> Simulator {
        let mut simulator = Simulator {
            state: PoolState::new(),
            now: 1_000 * SECOND,
            next_tick: NEVER,
            jitter: 0,
            connects: Vec::new(),
            checks: Vec::new(),
            closes: Vec::new(),
            blocked_callers: BTreeMap::new(),
            leases: BTreeMap::new(),
            rejected: BTreeMap::new(),
            connect_history: Vec::new(),
            close_history: Vec::new(),
            leak_reports: 0,
            claims: Vec::new(),
            timeout_count: 0,
        };
        simulator.configure(change);
        simulator
    }

    pub(super) fn update_state<T>(
        &mut self,
        event: impl FnOnce(&mut TestState, Nanos, &mut Actions<u64, WakeFlag>) -> T,
    ) -> T {
        let mut actions = Vec::new();
        let outcome = event(&mut self.state, self.now, &mut actions);
        for action in actions {
            match action {
                Action::Connect(task) => {
                    assert!(
                        self.state.open <= self.state.limits.max_open,
                        "connected above max_open"
                    );
                    assert!(!self.state.is_closed, "connected after close");
                    self.connects.push(task);
                }
                Action::Check(task, entry) => self.checks.push((task, entry)),
                Action::Close(entry, reason) => {
                    self.closes.push(entry);
                    self.close_history.push(reason);
                }
                Action::Wake(flag) => flag.set(true),
                Action::Reschedule => self.next_tick = self.now,
                Action::ReportLeak(_) => self.leak_reports += 1,
            }
        }
        outcome
    }

    pub(super) fn configure(&mut self, change: impl FnOnce(&mut Limits)) {
        self.update_state(|state, now, actions| state.configure(change, now, actions));
    }

    pub(super) fn request_connection(&mut self, caller: Caller, may_queue: bool) {
        match self.update_state(|state, now, actions| {
            state.try_acquire(get_call_site(), may_queue, now, actions)
        }) {
            AcquireResult::Acquired(acquired) => _ = self.leases.insert(caller, acquired),
            AcquireResult::Wait(WaitHandle { waiter_id, waker: woken, .. }) => {
                let blocked = BlockedCaller { waiter_id, woken, ..BlockedCaller::default() };
                self.blocked_callers.insert(caller, blocked);
            }
            AcquireResult::Rejected(error) => _ = self.rejected.insert(caller, error),
            AcquireResult::Retry => {
                self.finish_closes();
                self.request_connection(caller, may_queue);
            }
        }
    }

    /// Acquires a connection, finishes all pending actions, and returns the connection's serial
    /// number.
    pub(super) fn get(&mut self, caller: Caller) -> u64 {
        self.request_connection(caller, true);
        self.run_until_idle();
        self.leases[&caller].entry.connection
    }

    pub(super) fn release(&mut self, caller: Caller, close_reason: Option<CloseReason>) {
        let acquired = self.leases.remove(&caller).expect("the caller holds a connection");
        self.update_state(|state, now, actions| {
            state.release(acquired, close_reason, now, actions)
        });
    }

    /// Wakes `caller`, possibly spuriously, and takes its handoff or result if there is one.
    pub(super) fn poll_waiter(&mut self, caller: Caller) {
        self.wake_caller(caller, None, false);
    }

    /// Cancels the wait unless a handoff has already arrived, as a real caller does.
    pub(super) fn cancel_wait(&mut self, caller: Caller) {
        self.wake_caller(caller, Some(CancelReason::Cancelled), false);
    }

    /// Runs one iteration of `PoolInner::wait`.
    pub(super) fn wake_caller(
        &mut self,
        caller: Caller,
        cancel_reason: Option<CancelReason>,
        has_timed_out: bool,
    ) {
        let mut blocked = self.blocked_callers.remove(&caller).expect("the caller is blocked");
        blocked.woken.set(false);
        if blocked.payload.as_ref().is_some_and(|payload| payload.is_served()) {
            return;
        }
        let wakeup = self.update_state(|state, now, actions| {
            let site = get_call_site();
            state.poll_waiter(blocked.waiter_id, site, cancel_reason, has_timed_out, now, actions)
        });
        let found_claim = matches!(wakeup, Wakeup::StillClaimed | Wakeup::LeftClaim(_));
        assert_eq!(found_claim, blocked.is_claimed);
        match wakeup {
            Wakeup::Handoff(Ok(acquired)) => _ = self.leases.insert(caller, acquired),
            Wakeup::Handoff(Err(error)) => _ = self.rejected.insert(caller, error),
            Wakeup::Served => panic!("served without a result"),
            Wakeup::LeftQueue => {
                assert!(cancel_reason.is_some() || has_timed_out);
                self.timeout_count += usize::from(cancel_reason != Some(CancelReason::Cancelled));
            }
            Wakeup::LeftClaim(reason) => assert!(cancel_reason == Some(reason)),
            Wakeup::StillQueued | Wakeup::StillClaimed => {
                assert!(cancel_reason.is_none() && (found_claim || !has_timed_out));
                blocked.has_suspended_timeout = found_claim;
                self.blocked_callers.insert(caller, blocked);
            }
        }
    }

    /// Iterates over the callers that must be in the queue, in the order that they must have.
    pub(super) fn iter_unclaimed_callers(&self) -> impl Iterator<Item = (&Caller, &BlockedCaller)> {
        self.blocked_callers.iter().filter(|(_, blocked)| !blocked.is_claimed)
    }

    pub(super) fn finish_connect(&mut self, index: usize, outcome: ConnectOutcome) {
        let (task, jitter) = (self.connects.remove(index), self.jitter);
        self.connect_history.push(outcome);
        let result = match outcome {
            ConnectOutcome::Success => Ok(self.count_connects(ConnectOutcome::Success)),
            failure => Err(ConnectFailure {
                error: Error::new(ErrorKind::Connect, "refused"),
                server_full: failure == ConnectOutcome::ServerFull,
            }),
        };
        self.update_state(|state, now, actions| {
            state.finish_connect(task, result, jitter, now, actions)
        });
    }

    pub(super) fn finish_check(&mut self, index: usize, healthy: bool) {
        let (task, entry) = self.checks.remove(index);
        self.update_state(|state, now, actions| {
            state.finish_health_check(task, entry, healthy, now, actions)
        });
    }

    pub(super) fn finish_close(&mut self) {
        self.closes.pop().expect("a connection is being closed");
        self.update_state(PoolState::finish_close);
    }

    fn finish_closes(&mut self) {
        while !self.closes.is_empty() {
            self.finish_close();
        }
    }

    /// Finishes all pending actions successfully and polls all notified waiters, without advancing
    /// the clock.
    pub(super) fn run_until_idle(&mut self) {
        loop {
            self.finish_closes();
            let woken = self.blocked_callers.iter().find(|(_, blocked)| blocked.woken.get());
            if let Some((&caller, _)) = woken {
                self.poll_waiter(caller);
            } else if !self.checks.is_empty() {
                self.finish_check(0, true);
            } else if !self.connects.is_empty() {
                self.finish_connect(0, ConnectOutcome::Success);
            } else {
                return;
            }
        }
    }

    /// Advances the clock by `duration`, running each tick on time.
    pub(super) fn advance(&mut self, duration: Nanos) {
        let end = self.now + duration;
        while self.next_tick <= end {
            self.now = self.now.max(self.next_tick);
            self.next_tick = self.update_state(PoolState::tick);
            assert!(self.next_tick > self.now, "the timer would spin");
        }
        self.now = end;
    }

    pub(super) fn count_connects(&self, outcome: ConnectOutcome) -> u64 {
        self.connect_history.iter().filter(|&&each| each == outcome).count() as u64
    }

    pub(super) fn count_closes(&self, reason: CloseReason) -> u64 {
        self.close_history.iter().filter(|&&each| each == reason).count() as u64
    }
}
