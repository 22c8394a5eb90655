//! Limits on the number, lifetime and idle time of connections.

use std::thread;
use std::time::{Duration, Instant};

use millpond::CloseReason;

use super::mock::ConnectResult;
use super::{
    SHORT_TIMEOUT, acquire_many, default_pool, join_caller, pool_with_max_open,
    record_close_reasons, spawn_waiter,
};
use crate::assertions::LONG_TIMEOUT;
use test_support::wait_until;

#[test]
fn default_pool_connects_lazily_and_keeps_up_to_ten_connections() {
    let (pool, manager) = default_pool();
    assert_eq!((manager.connect_count(), pool.stats().max_open_connections), (0, 10));

    let leases = acquire_many(&pool, 10);
    let eleventh = spawn_waiter(&pool);
    drop(leases);
    drop(join_caller(eleventh).unwrap());
    assert_eq!((pool.stats().idle, manager.connect_count()), (10, 10));
}

#[test]
fn max_idle_follows_max_open_until_set() {
    let (pool, _) = pool_with_max_open(0);
    drop(acquire_many(&pool, 30));
    assert_eq!(pool.stats().idle, 30);
    pool.set_max_open_conns(20);
    assert_eq!(pool.stats().idle, 20);

    pool.set_max_idle_conns(3);
    pool.set_max_open_conns(25);
    drop(acquire_many(&pool, 25));
    assert_eq!(pool.stats().idle, 3);
}

#[test]
fn max_idle_is_restored_when_max_open_is_raised() {
    let (idle_first, _) = default_pool();
    idle_first.set_max_idle_conns(4);
    idle_first.set_max_open_conns(1);
    let (open_first, _) = pool_with_max_open(1);
    open_first.set_max_idle_conns(4);

    for pool in [idle_first, open_first] {
        pool.set_max_open_conns(5);
        drop(acquire_many(&pool, 5));
        assert_eq!(pool.stats().idle, 4);
    }
}

#[test]
fn raising_or_removing_max_open_serves_waiters_immediately() {
    let (pool, _) = pool_with_max_open(1);
    let _lease = pool.get().unwrap();
    let [first, second, third] = [(); 3].map(|()| spawn_waiter(&pool));

    pool.set_max_open_conns(2);
    let _first = join_caller(first).unwrap();
    assert_eq!(pool.metrics().waiting, 2);

    pool.set_max_open_conns(0);
    let _others = [second, third].map(|caller| join_caller(caller).unwrap());
    assert_eq!(pool.stats().in_use, 4);
}

#[test]
fn lowering_max_open_closes_excess_idle_connections_immediately_and_others_on_release() {
    let (pool, manager) = pool_with_max_open(5);
    let close_reasons = record_close_reasons(&pool);
    let mut leases = acquire_many(&pool, 5);
    leases.truncate(3);

    pool.set_max_open_conns(2);
    assert_eq!((pool.stats().idle, manager.open_count()), (0, 3));
    drop(leases);
    assert_eq!((pool.stats().idle, manager.open_count()), (2, 2));
    assert_eq!(close_reasons(), [CloseReason::MaxIdle, CloseReason::MaxIdle, CloseReason::MaxOpen]);
}

#[test]
fn idle_connections_are_acquired_newest_first_and_closed_oldest_first() {
    let (pool, _) = default_pool();
    drop(acquire_many(&pool, 3));
    pool.set_max_idle_conns(2);
    let serials: Vec<_> =
        acquire_many(&pool, 3).iter().map(|connection| connection.serial).collect();
    assert_eq!(serials, [3, 2, 4]);
}

#[test]
fn idle_connection_is_closed_in_background_after_max_idle_time() {
    let (pool, manager) = default_pool();
    pool.set_conn_max_idle_time(SHORT_TIMEOUT);
    let connection = pool.get().unwrap();
    let released_at = Instant::now();
    drop(connection);

    wait_until("the connection is closed", || manager.open_count() == 0);
    assert!(released_at.elapsed() >= SHORT_TIMEOUT);
    assert_eq!(pool.stats().max_idle_time_closed, 1);
}

#[test]
fn max_lifetime_closes_idle_connection_and_acquired_one_on_release() {
    let (pool, manager) = default_pool();
    let lease = pool.get().unwrap();
    drop(pool.get().unwrap());
    pool.set_conn_max_lifetime(SHORT_TIMEOUT);

    wait_until("the idle connection is closed", || manager.open_count() == 1);
    wait_until("the acquired connection has expired", || pool.loans()[0].held > SHORT_TIMEOUT);
    assert_eq!(pool.stats().max_lifetime_closed, 1);
    drop(lease);
    assert_eq!((manager.open_count(), pool.stats().max_lifetime_closed), (0, 2));
}

#[test]
fn connections_created_together_expire_at_different_times() {
    let (pool, _) = pool_with_max_open(0);
    let started = Instant::now();
    let leases = acquire_many(&pool, 64);
    let spread = started.elapsed();
    drop(leases);
    // After this delay, the ages of the connections differ by at most 5%.
    thread::sleep(20 * spread);

    // No connection has reached `lifetime`, but most are older than 90% of it.
    let lifetime = started.elapsed().mul_f64(1.02);
    pool.set_conn_max_lifetime(lifetime);
    let (expired, oldest) = (pool.stats().max_lifetime_closed, started.elapsed());
    assert!(expired > 0);
    // All 64 can expire only if this thread was descheduled until `lifetime`.
    assert!(expired < 64 || oldest >= lifetime.mul_f64(0.99));
}

#[test]
fn zero_or_max_duration_disables_time_limits() {
    for limit in [Duration::ZERO, Duration::MAX] {
        let (pool, _) = pool_with_max_open(1);
        pool.set_conn_max_lifetime(limit);
        pool.set_conn_max_idle_time(limit);
        pool.set_wait_timeout(limit);
        pool.set_leak_threshold(limit);
        pool.set_slow_wait_threshold(limit);

        let lease = pool.get().unwrap();
        let waiter = spawn_waiter(&pool);
        drop(lease);
        drop(join_caller(waiter).unwrap());
        assert_eq!(pool.get().unwrap().serial, 1);
    }
}

#[test]
fn min_idle_is_maintained_within_max_open_and_max_idle() {
    let (pool, manager) = pool_with_max_open(4);
    pool.set_min_idle_conns(2);
    wait_until("two connections are idle", || pool.stats().idle == 2);

    let first = pool.get().unwrap();
    wait_until("the first connection is replaced", || pool.stats().idle == 2);
    let second = pool.get().unwrap();
    wait_until("the second connection is replaced", || pool.stats().idle == 2);
    let third = pool.get().unwrap();
    assert_eq!((pool.stats().open_connections, pool.stats().idle), (4, 1));

    pool.set_max_idle_conns(0);
    drop((first, second, third));
    pool.close_and_wait(LONG_TIMEOUT).unwrap();
    assert_eq!(manager.connect_count(), 4);
}

#[test]
fn min_idle_reconnects_after_failed_connect() {
    let (pool, manager) = default_pool();
    manager.script_next_connect(ConnectResult::Failure);
    manager.script_next_connect(ConnectResult::Failure);
    pool.set_min_idle_conns(1);
    wait_until("one connection is idle", || pool.stats().idle == 1);
    assert_eq!((pool.metrics().failed_dials, pool.metrics().dials), (2, 1));
}
