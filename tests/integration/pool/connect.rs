//! Connection attempts and health checks that fail, block or find the server full.

use std::error::Error;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use millpond::{ErrorKind, Pool};

use super::mock::{ConnectError, ConnectResult, Fault, MockManager};
use super::{
    SHORT_TIMEOUT, acquire_many, default_pool, join_caller, pool_with_max_open,
    spawn_connecting_caller, spawn_waiter,
};
use crate::assertions::{LONG_TIMEOUT, assert_contains};
use test_support::wait_until;

#[test]
fn failed_connect_returns_cause_to_caller_without_retry() {
    let (pool, manager) = pool_with_max_open(1);
    manager.script_next_connect(ConnectResult::Failure);

    let error = pool.get().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Connect);
    assert_eq!(error.to_string(), "cannot connect: the server refused");
    assert_eq!(error.source().unwrap().downcast_ref(), Some(&ConnectError::Refused));
    assert_eq!((pool.stats().open_connections, pool.metrics().failed_dials), (0, 1));
    assert_eq!(pool.get().unwrap().serial, 2);
}

#[test]
fn failed_connect_fails_only_one_waiter() {
    let (pool, manager) = pool_with_max_open(1);
    let lease = pool.get().unwrap();
    let [first, second] = [(); 2].map(|()| spawn_waiter(&pool));
    manager.script_next_connect(ConnectResult::Failure);

    lease.discard();
    assert_eq!(join_caller(first).unwrap_err().kind(), ErrorKind::Connect);
    assert_eq!(join_caller(second).unwrap().serial, 3);
}

#[test]
fn failed_connect_of_timed_out_caller_fails_no_other_waiter() {
    let (pool, manager) = pool_with_max_open(1);
    let stalled_connect = manager.block_next_connect();
    pool.set_wait_timeout(SHORT_TIMEOUT);
    let error = pool.get().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WaitTimeout);
    assert_contains(&error, &["1 being opened"]);

    pool.set_wait_timeout(LONG_TIMEOUT);
    let waiter = spawn_waiter(&pool);
    stalled_connect.send(ConnectResult::Failure).unwrap();
    assert_eq!(join_caller(waiter).unwrap().serial, 2);
    assert_eq!(pool.metrics().failed_dials, 1);
}

#[test]
fn many_stalled_connects_do_not_block_new_connect() {
    let (pool, manager) = pool_with_max_open(13);
    let stalled_connects: Vec<_> = (0..12)
        .map(|_| (manager.block_next_connect(), spawn_connecting_caller(&pool, &manager)))
        .collect();

    let lease = pool.get().unwrap();
    assert_eq!((lease.serial, pool.stats().in_use, pool.stats().wait_count), (13, 13, 0));
    for (connect, caller) in stalled_connects {
        connect.send(ConnectResult::Failure).unwrap();
        assert_eq!(join_caller(caller).unwrap_err().kind(), ErrorKind::Connect);
    }
}

#[test]
fn connecting_caller_acquires_connection_released_first() {
    let (pool, manager) = pool_with_max_open(2);
    let lease = pool.get().unwrap();
    let slow_connect = manager.block_next_connect();
    let caller = spawn_connecting_caller(&pool, &manager);

    drop(lease);
    let taken = join_caller(caller).unwrap();
    assert_eq!((taken.serial, pool.stats().wait_count), (1, 0));
    slow_connect.send(ConnectResult::Success).unwrap();
    wait_until("the new connection is idle", || pool.stats().idle == 1);
}

#[test]
fn full_server_makes_callers_wait_for_open_connections() {
    let (pool, manager) = default_pool();
    manager.set_capacity(1);
    let lease = pool.get().unwrap();
    let started = Instant::now();
    let [first, second] = [(); 2].map(|()| spawn_waiter(&pool));

    wait_until("five connects have failed", || pool.metrics().failed_dials >= 5);
    assert!(started.elapsed() >= Duration::from_millis(10 + 20 + 40), "the retries had no backoff");
    drop(lease);
    let first = join_caller(first).unwrap();
    assert_eq!(first.serial, 1);

    manager.set_capacity(2);
    assert_ne!(join_caller(second).unwrap().serial, 1);
}

#[test]
fn wait_timeout_on_full_server_reports_last_connect_error() {
    let (pool, manager) = default_pool();
    manager.set_capacity(0);
    let waiter = spawn_waiter(&pool);
    pool.set_wait_timeout(SHORT_TIMEOUT);

    let error = pool.get().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WaitTimeout);
    assert_contains(&error, &["last connection error", "too many clients"]);
    pool.close();
    assert_eq!(join_caller(waiter).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn full_server_without_classifier_fails_immediately() {
    let manager = MockManager::default();
    manager.set_capacity(0);
    assert_eq!(Pool::new(manager).get().unwrap_err().kind(), ErrorKind::Connect);
}

#[test]
fn health_check_runs_only_after_idle_threshold() {
    let (pool, manager) = default_pool();
    pool.set_health_check_after(LONG_TIMEOUT);
    (0..3).for_each(|_| drop(pool.get().unwrap()));
    assert_eq!(manager.health_check_count(), 0);

    pool.set_health_check_after(Duration::ZERO);
    assert_eq!((pool.get().unwrap().serial, manager.health_check_count()), (1, 1));
}

#[test]
fn idle_connections_that_fail_health_check_are_replaced() {
    let (pool, manager) = default_pool();
    acquire_many(&pool, 3)
        .iter_mut()
        .for_each(|connection| connection.fault = Fault::FailsHealthCheck);
    pool.set_health_check_after(Duration::ZERO);

    assert_eq!(pool.get().unwrap().serial, 4);
    wait_until("the three broken connections are closed", || manager.open_count() == 1);
    assert_eq!((pool.metrics().broken_connections, pool.stats().wait_count), (3, 0));
}

#[test]
fn stalled_health_check_does_not_block_caller() {
    let (pool, _) = default_pool();
    let (unblock, receiver) = mpsc::channel();
    pool.get().unwrap().fault = Fault::BlocksInCheck(receiver);
    pool.set_health_check_after(Duration::ZERO);

    let lease = pool.get().unwrap();
    assert_eq!(lease.serial, 2);
    drop(unblock);
    wait_until("the checked connection is idle", || pool.stats().idle == 1);
}
