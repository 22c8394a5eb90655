//! Closing connections and pools: discard, reset, close and drop.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use millpond::{CloseReason, ErrorKind};

use super::mock::Fault;
use super::{
    SHORT_TIMEOUT, acquire_many, default_pool, join_caller, pool_with_max_open,
    record_close_reasons, spawn_connecting_caller, spawn_waiter,
};
use crate::assertions::{LONG_TIMEOUT, assert_contains};
use test_support::{measure_duration, process, run_in_subprocess, wait_until};

#[test]
fn discarded_or_broken_connection_is_closed_before_release_returns() {
    let (pool, manager) = default_pool();
    let close_reasons = record_close_reasons(&pool);
    pool.get().unwrap().discard();
    pool.get().unwrap().fault = Fault::Broken;

    assert_eq!(close_reasons(), [CloseReason::Retired, CloseReason::Broken]);
    assert_eq!((manager.open_count(), pool.stats().open_connections), (0, 0));
    assert_eq!(pool.metrics().broken_connections, 1);
}

#[test]
fn reset_closes_idle_connections_immediately_and_acquired_ones_on_release() {
    let (pool, manager) = default_pool();
    let close_reasons = record_close_reasons(&pool);
    let mut leases = acquire_many(&pool, 3);
    leases.truncate(1);

    pool.reset();
    assert_eq!(manager.open_count(), 1);
    drop(leases);
    assert_eq!(close_reasons(), [CloseReason::Retired; 3]);
    assert_eq!(pool.get().unwrap().serial, 4);
    assert_eq!(pool.stats().idle, 1);
}

#[test]
fn connection_attempt_started_before_reset_is_repeated() {
    let (pool, manager) = pool_with_max_open(1);
    let slow_connect = manager.block_next_connect();
    let caller = spawn_connecting_caller(&pool, &manager);
    pool.reset();
    drop(slow_connect);
    assert_eq!(join_caller(caller).unwrap().serial, 2);
}

#[test]
fn close_fails_waiters_and_new_callers_without_blocking() {
    let (pool, manager) = pool_with_max_open(2);
    let close_reasons = record_close_reasons(&pool);
    let lease = pool.get().unwrap();
    let stalled_connect = manager.block_next_connect();
    let callers = [spawn_connecting_caller(&pool, &manager), spawn_waiter(&pool)];

    pool.close();
    pool.close();
    assert_eq!(
        callers.map(|caller| join_caller(caller).unwrap_err().kind()),
        [ErrorKind::Closed; 2]
    );
    assert_eq!(pool.get().unwrap_err().to_string(), "the pool is closed");
    assert!(pool.stats().wait_duration > Duration::ZERO);

    drop((lease, stalled_connect));
    pool.close_and_wait(LONG_TIMEOUT).unwrap();
    assert_eq!((close_reasons(), manager.open_count()), (vec![CloseReason::PoolClosed; 2], 0));
}

#[test]
fn close_and_wait_returns_after_last_release() {
    for timeout in [LONG_TIMEOUT, Duration::MAX] {
        let (pool, manager) = default_pool();
        let mut leases = acquire_many(&pool, 2);
        leases.truncate(1);
        thread::scope(|scope| {
            let closer = scope.spawn(|| measure_duration(|| pool.close_and_wait(timeout)));
            wait_until("the idle connection is closed", || manager.open_count() == 1);
            assert!(!closer.is_finished());
            drop(leases);
            let (result, elapsed) = closer.join().unwrap();
            assert!(result.is_ok() && elapsed < LONG_TIMEOUT, "{result:?} after {elapsed:?}");
        });
    }
}

#[test]
fn close_and_wait_timeout_lists_open_leases() {
    let (pool, _) = default_pool();
    let (_lease, line) = (pool.get().unwrap(), line!());

    let (result, elapsed) = measure_duration(|| pool.close_and_wait(SHORT_TIMEOUT));
    let error = result.unwrap_err();
    assert!(elapsed >= SHORT_TIMEOUT);
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_contains(&error, &["timeout = 30.0ms", &format!("held by {}:{line} for ", file!())]);
}

#[test]
fn dropping_last_handle_closes_pool_and_keeps_leases_valid() {
    let (pool, manager) = default_pool();
    let mut leases = acquire_many(&pool, 2);
    leases.truncate(1);
    let clone = pool.clone();

    drop(pool);
    assert_eq!((manager.open_count(), clone.stats().idle), (2, 1));
    drop(clone);
    assert_eq!((manager.open_count(), leases[0].serial), (1, 1));
    drop(leases);
    assert_eq!(manager.open_count(), 0);
}

#[test]
fn dropping_pool_stops_threads_and_drops_event_hook() {
    let body = || {
        let before = process::thread_count();
        let (pool, manager) = default_pool();
        assert_eq!(process::thread_count(), before, "an unused pool spawned a thread");
        let hook_state = Arc::new(());
        let in_hook = hook_state.clone();
        pool.set_event_hook(move |_| drop(in_hook.clone()));
        let stalled_connect = manager.block_next_connect();
        pool.set_min_idle_conns(4);
        wait_until("the three unblocked connects finish", || pool.stats().idle == 3);
        assert!(process::thread_count() > before);

        drop(pool);
        drop(stalled_connect);
        wait_until("the pool's threads exit", || process::thread_count() == before);
        assert_eq!((manager.open_count(), Arc::strong_count(&hook_state)), (0, 1));
    };
    run_in_subprocess(|_| (), body);
}
