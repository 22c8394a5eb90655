//! Property test: the invariants hold after each event of a random sequence.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::claims::WaitModel;
use super::events::{Event, generate_scenario};
use super::simulator::{ConnectOutcome, Simulator};
use crate::context::CancelReason;
use crate::pool::clock::SECOND;
use crate::pool::state::AcquireError;
use crate::pool::state::queue::{Handoff, MAX_BARGING_WAIT};
use crate::pool::tests::trace::Caller;
use crate::telemetry::{CloseReason, DbStats};

const MAX_EVENTS: usize = 600;

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1_500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn invariants_hold_for_random_event_sequences(
        max_open in 1..5_usize,
        events in generate_scenario(MAX_EVENTS),
    ) {
        let mut simulator = Simulator::new(|limits| limits.max_open = max_open);
        let mut wait_model = WaitModel::default();
        for (caller, event) in events.into_iter().enumerate() {
            let before = simulator.state.stats();
            apply_event(&mut simulator, event, caller);
            assert_slots_balance(&simulator);
            assert_limits_hold(&simulator);
            assert_no_lost_wakeup(&simulator);
            simulator.assert_no_lost_claim_wakeup();
            wait_model.update_and_compare(&simulator);
            assert_blocked_waiters_counted(&simulator);
            assert_counters_match(&simulator, before);
        }
        assert_pool_drains(simulator);
    }
}

/// Applies `event`, or does nothing if it has no target in the current state.
fn apply_event(simulator: &mut Simulator, event: Event, caller: Caller) {
    let select_waiter = |index: usize| {
        let waiters = &simulator.blocked_callers;
        waiters.keys().nth(index.checked_rem(waiters.len())?).copied()
    };
    let select_claim = |index: usize| index.checked_rem(simulator.claims.len());
    match event {
        Event::Acquire { may_queue, has_payload } => {
            request_connection(simulator, caller, may_queue);
            if may_queue && has_payload {
                simulator.attach_payload(caller);
            }
        }
        Event::Release(index, close_reason)
            if let Some(index) = index.checked_rem(simulator.leases.len())
                && let Some(&owner) = simulator.leases.keys().nth(index) =>
        {
            simulator.release(owner, close_reason);
        }
        Event::PollWaiter(index) if let Some(waiter) = select_waiter(index) => {
            simulator.poll_waiter(waiter)
        }
        Event::CancelWait(index) if let Some(waiter) = select_waiter(index) => {
            simulator.cancel_wait(waiter)
        }
        Event::ExpireDeadline(index) if let Some(waiter) = select_waiter(index) => {
            simulator.wake_caller(waiter, Some(CancelReason::Deadline), false)
        }
        Event::ExpireWaitTimeout(index) if let Some(waiter) = select_waiter(index) => {
            simulator.wake_caller(waiter, None, true)
        }
        Event::Claim(mask) if !simulator.leases.is_empty() => {
            simulator.claim_waiters(|caller| mask & (1 << (caller % 8)) != 0)
        }
        Event::ServeClaim(index) if let Some(index) = select_claim(index) => {
            simulator.serve_claim(index)
        }
        Event::FinishClaim(index) if let Some(index) = select_claim(index) => {
            simulator.finish_claim(index)
        }
        Event::ReturnClaim(index) if let Some(index) = select_claim(index) => {
            simulator.return_claim(index)
        }
        Event::FinishConnect { index, outcome, jitter } if !simulator.connects.is_empty() => {
            simulator.jitter = jitter;
            simulator.finish_connect(index % simulator.connects.len(), outcome);
        }
        Event::FinishCheck { index, healthy } if !simulator.checks.is_empty() => {
            simulator.finish_check(index % simulator.checks.len(), healthy);
        }
        Event::FinishClose if !simulator.closes.is_empty() => simulator.finish_close(),
        Event::Advance(duration) => simulator.advance(duration),
        Event::AdvanceWithoutTick(duration) => simulator.now += duration,
        Event::Configure(change) => simulator.configure(|limits| change.apply_to(limits)),
        Event::Reset => simulator.update_state(|state, _, actions| state.reset(None, actions)),
        Event::Close => simulator.update_state(|state, _, actions| state.close(actions)),
        _ => {}
    }
}

/// Requests a connection, and checks the invariants of an immediate acquire.
fn request_connection(simulator: &mut Simulator, caller: Caller, may_queue: bool) {
    let had_idle = !simulator.state.idle.is_empty();
    simulator.request_connection(caller, may_queue);
    let Some(acquired) = simulator.leases.get(&caller) else { return };
    let state = &simulator.state;
    assert!(!state.is_closed && !state.exceeds_max_open(), "acquired above max_open");
    assert_eq!(acquired.entry.generation, state.generation, "acquired an old generation");
    assert!(
        !had_idle || simulator.now < state.expires_at(&acquired.entry),
        "acquired after its lifetime"
    );
    // If idle connections existed, a waiter with a task is waiting for its own health check.
    let displaced = state.queue.waiters.iter().filter(|waiter| waiter.handoff.is_none());
    for waiter in displaced.filter(|waiter| !had_idle || waiter.task.is_none()) {
        assert!(
            simulator.now - waiter.since < MAX_BARGING_WAIT,
            "displaced after MAX_BARGING_WAIT"
        );
    }
}

fn assert_slots_balance(simulator: &Simulator) {
    let state = &simulator.state;
    let handoffs = state.queue.waiters.iter().filter_map(|waiter| waiter.handoff.as_ref());
    let handoff_count = handoffs.filter(|handoff| !matches!(handoff, Handoff::Rejected(_))).count();
    let outstanding = simulator.leases.len()
        + simulator.connects.len()
        + simulator.checks.len()
        + simulator.closes.len();
    assert_eq!(state.stats().in_use, outstanding + handoff_count);
    assert_eq!(state.closing, simulator.closes.len());
    assert_eq!(state.loans(simulator.now).len(), simulator.leases.len());
    assert_eq!(state.queue.waiters.len(), simulator.iter_unclaimed_callers().count());
}

fn assert_limits_hold(simulator: &Simulator) {
    let (state, limits) = (&simulator.state, &simulator.state.limits);
    assert!(state.idle.len() <= limits.max_idle);
    assert!(state.idle.is_empty() || !(state.exceeds_max_open() || state.is_closed));
    let expiry_times = state.idle.iter().map(|entry| state.expires_at(entry));
    let next_expiry = expiry_times.fold(state.next_idle_timeout(), u64::min);
    assert!(simulator.next_tick <= next_expiry.max(simulator.now), "an expiry would be missed");
}

fn assert_no_lost_wakeup(simulator: &Simulator) {
    let state = &simulator.state;
    let is_full = state.open >= state.limits.max_open;
    let is_throttled = simulator.connects.len() >= 8
        || simulator.connect_history.last() == Some(&ConnectOutcome::ServerFull);
    let will_connect = is_throttled && simulator.next_tick <= simulator.now + SECOND;
    for (waiter, (_, blocked)) in state.queue.waiters.iter().zip(simulator.iter_unclaimed_callers())
    {
        assert_eq!(waiter.waiter_id, blocked.waiter_id);
        assert!(
            waiter.handoff.is_none() || blocked.woken.get(),
            "has a handoff but was not notified"
        );
        assert!(waiter.handoff.is_some() || !state.is_closed, "waits on a closed pool");
        if waiter.needs_task() {
            assert!(state.idle.is_empty(), "waits although a connection is idle");
            assert!(is_full || will_connect, "waits although open < max_open");
        }
    }
}

fn assert_blocked_waiters_counted(simulator: &Simulator) {
    let state = &simulator.state;
    let capacity = state.limits.max_open.saturating_sub(state.open - state.closing);
    let unserved = state.queue.waiters.iter().filter(|waiter| waiter.needs_task());
    for waiter in unserved.skip(capacity).filter(|waiter| waiter.task.is_none()) {
        assert!(waiter.queued && waiter.may_queue, "blocked without queued and may_queue");
    }
}

fn assert_counters_match(simulator: &Simulator, before: DbStats) {
    let (stats, metrics) = (simulator.state.stats(), &simulator.state.metrics);
    assert_eq!(stats.max_idle_closed, simulator.count_closes(CloseReason::MaxIdle));
    assert_eq!(stats.max_idle_time_closed, simulator.count_closes(CloseReason::MaxIdleTime));
    assert_eq!(stats.max_lifetime_closed, simulator.count_closes(CloseReason::MaxLifetime));
    assert_eq!(metrics.broken_connections, simulator.count_closes(CloseReason::Broken));
    assert_eq!(metrics.dials, simulator.count_connects(ConnectOutcome::Success));
    assert_eq!(metrics.dials + metrics.failed_dials, simulator.connect_history.len() as u64);
    let alive = metrics.dials as usize - simulator.close_history.len();
    assert_eq!(stats.open_connections, alive + simulator.connects.len() + simulator.closes.len());
    assert!(stats.wait_count >= before.wait_count && stats.wait_duration >= before.wait_duration);
}

/// With a healthy server and all leases released, every waiter is served and every connection
/// closes.
fn assert_pool_drains(mut simulator: Simulator) {
    while !simulator.claims.is_empty() {
        simulator.return_claim(0);
    }
    for _ in 0..MAX_EVENTS {
        simulator.advance(SECOND);
        simulator.run_until_idle();
        while let Some(&owner) = simulator.leases.keys().next() {
            simulator.release(owner, None);
        }
        if simulator.blocked_callers.is_empty() {
            break;
        }
    }
    assert!(simulator.blocked_callers.is_empty(), "a waiter was never served");

    simulator.update_state(|state, _, actions| state.close(actions));
    simulator.run_until_idle();
    assert_eq!(simulator.state.stats().open_connections, 0);
    let rejected = |predicate: fn(&AcquireError) -> bool| {
        simulator.rejected.values().filter(|r| predicate(r)).count()
    };
    let metrics = &simulator.state.metrics;
    assert_eq!(
        metrics.overload_refusals as usize,
        rejected(|r| matches!(r, AcquireError::Overloaded { .. }))
    );
    assert_eq!(
        metrics.wait_timeouts as usize,
        simulator.timeout_count + rejected(|r| matches!(r, AcquireError::WouldBlock))
    );
}
