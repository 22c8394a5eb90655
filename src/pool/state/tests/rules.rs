//! Tests that depend on exact times, or on an event order that real threads cannot guarantee.

use super::simulator::{ConnectOutcome, Simulator};
use crate::pool::clock::{MILLISECOND, Nanos, SECOND};
use crate::pool::state::AcquireError;
use crate::telemetry::CloseReason;

const MINUTE: Nanos = 60 * SECOND;

/// Creates a pool of one connection that caller 0 has released after `lease_duration`. Caller 1 has
/// waited for `wait` and has not yet woken.
fn create_pending_handoff(lease_duration: Nanos, wait: Nanos) -> Simulator {
    let mut simulator = Simulator::new(|limits| limits.max_open = 1);
    simulator.get(0);
    simulator.advance(lease_duration);
    simulator.request_connection(1, true);
    simulator.release(0, None);
    simulator.advance(wait);
    simulator
}

/// Creates a full pool in which every connection has been idle long enough to need a health check.
fn create_stale_pool(count: usize) -> Simulator {
    let mut simulator = Simulator::new(|limits| limits.max_open = count);
    (0..count).for_each(|caller| _ = simulator.get(caller));
    (0..count).for_each(|caller| simulator.release(caller, None));
    simulator.advance(SECOND);
    simulator
}

#[test]
fn barging_requires_short_lease_and_wait_below_one_millisecond() {
    for (lease_duration, wait, displaced) in
        [(1_000, MILLISECOND - 1, true), (1_000, MILLISECOND, false), (50_000, 0, false)]
    {
        let mut simulator = create_pending_handoff(lease_duration, wait);
        simulator.request_connection(2, true);
        assert_eq!(
            simulator.leases.contains_key(&2),
            displaced,
            "lease {lease_duration}, wait {wait}"
        );
    }
}

#[test]
fn displaced_waiter_keeps_queue_position() {
    let mut simulator = create_pending_handoff(0, 0);
    simulator.request_connection(2, true);
    simulator.request_connection(3, true);
    simulator.run_until_idle();
    simulator.release(2, None);
    simulator.run_until_idle();
    assert!(simulator.leases.contains_key(&1) && simulator.blocked_callers.contains_key(&3));
}

#[test]
fn barging_is_disabled_below_max_open() {
    let mut simulator = create_pending_handoff(0, 0);
    simulator.configure(|limits| limits.max_open = 2);
    simulator.request_connection(2, true);
    simulator.run_until_idle();
    assert_eq!(simulator.leases.len(), 2);
}

#[test]
fn barging_after_reset_cannot_take_old_connection() {
    let mut simulator = create_pending_handoff(0, 0);
    simulator.update_state(|state, _, actions| state.reset(None, actions));
    simulator.request_connection(2, true);
    assert!(simulator.blocked_callers.contains_key(&2));
}

#[test]
fn idle_connection_closes_after_ten_minutes_by_default() {
    let mut simulator = Simulator::new(|_| ());
    simulator.get(0);
    simulator.release(0, None);
    simulator.advance(10 * MINUTE - 1);
    assert_eq!(simulator.close_history, []);
    simulator.advance(1);
    assert_eq!(simulator.close_history, [CloseReason::MaxIdleTime]);
}

#[test]
fn connection_lifetime_is_27_to_30_minutes_by_default() {
    for (jitter, min_age, max_age) in
        [(0, 30 * MINUTE - 1, 30 * MINUTE), (u8::MAX, 27 * MINUTE, 27 * MINUTE + SECOND)]
    {
        let mut simulator = Simulator::new(|limits| limits.idle_time = 60 * MINUTE);
        simulator.jitter = jitter;
        simulator.get(0);
        simulator.release(0, None);
        simulator.advance(min_age);
        assert_eq!(simulator.close_history, []);
        simulator.advance(max_age - min_age);
        assert_eq!(simulator.close_history, [CloseReason::MaxLifetime]);
    }
}

#[test]
fn wait_timeout_is_30_seconds_by_default() {
    assert_eq!(Simulator::new(|_| ()).state.limits().wait_timeout, 30 * SECOND);
}

#[test]
fn acquire_with_late_timer_closes_expired_connection_without_counting_wait() {
    for (late, reason) in
        [(10 * MINUTE, CloseReason::MaxIdleTime), (5 * MINUTE, CloseReason::MaxLifetime)]
    {
        let mut simulator = create_stale_pool(1);
        if reason == CloseReason::MaxLifetime {
            simulator.configure(|limits| limits.lifetime = late);
        }
        simulator.now += late;
        assert_eq!(simulator.get(1), 2);
        assert_eq!(
            (simulator.close_history, simulator.state.stats().wait_count),
            (vec![reason], 0)
        );
    }
}

#[test]
fn min_idle_connection_ignores_idle_timeout_but_not_lifetime() {
    let mut simulator = create_stale_pool(3);
    simulator.configure(|limits| limits.min_idle = 1);
    simulator.advance(20 * MINUTE);
    simulator.run_until_idle();
    assert_eq!(simulator.close_history, [CloseReason::MaxIdleTime; 2]);

    simulator.advance(10 * MINUTE);
    simulator.run_until_idle();
    assert_eq!(
        (simulator.state.stats().idle, simulator.count_connects(ConnectOutcome::Success)),
        (1, 4)
    );
}

#[test]
fn connect_backoff_for_full_server_doubles_up_to_one_second() {
    let mut simulator = Simulator::new(|_| ());
    (0..3).for_each(|caller| simulator.request_connection(caller, true));
    (0..3).for_each(|_| simulator.finish_connect(0, ConnectOutcome::ServerFull));
    for delay in [10, 20, 40, 80, 160, 320, 640, 1_000, 1_000] {
        simulator.advance(delay * MILLISECOND - 1);
        assert_eq!(simulator.connects.len(), 0, "before {delay} ms");
        simulator.advance(1);
        assert_eq!(simulator.connects.len(), 1, "after {delay} ms");
        simulator.finish_connect(0, ConnectOutcome::ServerFull);
    }
    simulator.advance(SECOND);
    simulator.run_until_idle();
    assert_eq!((simulator.leases.len(), simulator.state.stats().wait_count), (3, 3));
}

#[test]
fn concurrent_connects_are_limited_to_eight_until_stalled() {
    let mut simulator = Simulator::new(|_| ());
    (0..10).for_each(|caller| simulator.request_connection(caller, true));
    simulator.advance(250 * MILLISECOND - 1);
    assert_eq!(simulator.connects.len(), 8);
    simulator.advance(1);
    assert_eq!((simulator.connects.len(), simulator.state.stats().wait_count), (10, 0));
}

#[test]
fn waiters_that_lose_connect_capacity_are_queued_or_rejected() {
    let remove_capacity: [fn(&mut Simulator); 2] = [
        |simulator| simulator.configure(|limits| limits.max_open = 8),
        |simulator| simulator.finish_connect(0, ConnectOutcome::ServerFull),
    ];
    for (event, waiting) in remove_capacity.into_iter().zip([1, 2]) {
        let mut simulator = Simulator::new(|_| ());
        (0..10).for_each(|caller| simulator.request_connection(caller, caller < 9));
        event(&mut simulator);
        simulator.poll_waiter(9);
        assert!(matches!(simulator.rejected.get(&9), Some(AcquireError::WouldBlock)));
        assert_eq!(simulator.state.stats().wait_count, waiting);
    }
}

#[test]
fn stalled_check_starts_concurrent_checks_of_idle_connections() {
    let mut simulator = create_stale_pool(3);
    simulator.request_connection(3, true);
    assert_eq!(simulator.checks.len(), 1);
    simulator.advance(250 * MILLISECOND);
    assert_eq!(simulator.checks.len(), 3);
    simulator.finish_check(1, true);
    simulator.poll_waiter(3);
    assert!(simulator.leases.contains_key(&3));
}

#[test]
fn slow_check_in_full_pool_does_not_count_as_wait() {
    let mut simulator = create_stale_pool(1);
    simulator.request_connection(1, false);
    simulator.advance(SECOND);
    simulator.run_until_idle();
    assert!(simulator.leases.contains_key(&1));
    assert_eq!(simulator.state.stats().wait_count, 0);
}

#[test]
fn connection_that_expires_during_check_is_replaced() {
    let mut simulator = create_stale_pool(1);
    simulator.configure(|limits| limits.lifetime = 2 * SECOND);
    simulator.request_connection(1, true);
    simulator.advance(SECOND);
    simulator.run_until_idle();
    assert_eq!(simulator.leases[&1].entry.connection, 2);
    assert_eq!(simulator.close_history, [CloseReason::MaxLifetime]);
}

#[test]
fn new_connection_reaches_caller_despite_minimal_lifetime() {
    assert_eq!(Simulator::new(|limits| limits.lifetime = 1).get(0), 1);
}

#[test]
fn leak_is_reported_once_after_one_minute_by_default() {
    let mut simulator = Simulator::new(|_| ());
    simulator.get(0);
    simulator.advance(MINUTE - 1);
    assert_eq!(simulator.leak_reports, 0);
    simulator.advance(1);
    assert_eq!(simulator.leak_reports, 1);
    simulator.configure(|limits| limits.leak_threshold = SECOND);
    simulator.advance(10 * MINUTE);
    assert_eq!(simulator.leak_reports, 1);
}
