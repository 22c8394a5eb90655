//! The wait queue: its order, its limits and the errors that waiters receive.

use std::time::{Duration, Instant};

use millpond::ErrorKind;

use super::mock::{ConnectResult, Fault};
use super::{SHORT_TIMEOUT, join_caller, pool_with_max_open, spawn_waiter};
use crate::assertions::{LONG_TIMEOUT, assert_contains};
use test_support::{measure_duration, wait_until};

#[test]
fn waiters_are_served_in_fifo_order() {
    let (pool, _) = pool_with_max_open(1);
    let mut lease = pool.get().unwrap();
    let waiters: Vec<_> = (0..8).map(|_| spawn_waiter(&pool)).collect();
    for (served, waiter) in waiters.into_iter().enumerate() {
        assert_eq!(pool.metrics().waiting, 8 - served);
        // The replacement for a broken connection is also assigned in FIFO order.
        if served % 2 == 0 {
            lease.fault = Fault::Broken;
        }
        drop(lease);
        lease = join_caller(waiter).unwrap();
    }
}

#[test]
fn thread_that_releases_and_reacquires_queues_behind_waiter() {
    let (pool, _) = pool_with_max_open(1);
    let lease = pool.get().unwrap();
    let waiter = spawn_waiter(&pool);
    pool.set_wait_timeout(SHORT_TIMEOUT);

    drop(lease);
    assert_eq!(pool.get().unwrap_err().kind(), ErrorKind::WaitTimeout);
    assert_eq!(join_caller(waiter).unwrap().serial, 1);
}

#[test]
fn wait_count_updates_at_start_and_wait_duration_at_end() {
    let (pool, _) = pool_with_max_open(1);
    let lease = pool.get().unwrap();
    assert_eq!((pool.stats().wait_count, pool.stats().wait_duration), (0, Duration::ZERO));

    let before = Instant::now();
    let waiter = spawn_waiter(&pool);
    let queued = Instant::now();
    assert_eq!((pool.stats().wait_count, pool.stats().wait_duration), (1, Duration::ZERO));

    let at_least = queued.elapsed();
    drop(lease);
    join_caller(waiter).unwrap();
    assert!((at_least..=before.elapsed()).contains(&pool.stats().wait_duration));
}

#[test]
fn wait_timeout_fails_waiter_and_leaves_pool_usable() {
    let (pool, _) = pool_with_max_open(1);
    let lease = pool.get().unwrap();
    pool.set_wait_timeout(SHORT_TIMEOUT);

    let (result, elapsed) = measure_duration(|| pool.get());
    assert_eq!(result.unwrap_err().kind(), ErrorKind::WaitTimeout);
    assert!((SHORT_TIMEOUT..LONG_TIMEOUT / 2).contains(&elapsed), "{elapsed:?}");
    assert!(pool.stats().wait_duration >= SHORT_TIMEOUT);
    assert_eq!((pool.metrics().waiting, pool.metrics().wait_timeouts), (0, 1));

    drop(lease);
    assert_eq!(pool.stats().idle, 1);
}

#[test]
fn caller_beyond_max_waiters_is_rejected_immediately() {
    let (pool, _) = pool_with_max_open(1);
    pool.set_max_waiters(2);
    let lease = pool.get().unwrap();
    let [first, second] = [(); 2].map(|()| spawn_waiter(&pool));

    let error = pool.get().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert_contains(&error, &["wait queue is full (max_waiters = 2)", "2 waiting"]);
    assert_eq!((pool.stats().wait_count, pool.metrics().overload_refusals), (2, 1));

    pool.set_max_waiters(0);
    let third = spawn_waiter(&pool);
    drop(lease);
    assert_eq!([first, second, third].map(|waiter| join_caller(waiter).unwrap().serial), [1; 3]);
}

#[test]
fn wait_timeout_error_lists_duration_counts_last_connect_error_and_leases() {
    let (pool, manager) = pool_with_max_open(2);
    manager.script_next_connect(ConnectResult::Failure);
    pool.get().unwrap_err();
    let (_older, older_line) = (pool.get().unwrap(), line!());
    wait_until("the first lease has a nonzero age", || pool.loans()[0].held > Duration::ZERO);
    let (_newer, newer_line) = (pool.get().unwrap(), line!());
    pool.set_wait_timeout(SHORT_TIMEOUT);

    let text = join_caller(spawn_waiter(&pool)).unwrap_err().to_string();
    let masked_words: Vec<&str> = text.split(' ').map(mask_duration).collect();
    assert_eq!(
        masked_words.join(" "),
        format!(
            "the wait timed out after waiting DURATION for a connection: 2 of 2 open, 2 in use, 0 idle, \
             0 waiting; last connection error, DURATION ago: cannot connect: the server refused; \
             held by {0}:{older_line} for DURATION {0}:{newer_line} for DURATION",
            file!()
        )
    );
}

fn mask_duration(word: &str) -> &str {
    let number = word.trim_end_matches(',').strip_suffix('s').unwrap_or("");
    let is_duration = number.trim_end_matches(['m', 'µ', 'n']).parse::<f64>().is_ok();
    if is_duration { "DURATION" } else { word }
}

#[test]
fn wait_timeout_error_reports_lease_owned_by_calling_thread() {
    let (pool, _) = pool_with_max_open(1);
    let (_lease, line) = (pool.get().unwrap(), line!());
    pool.set_wait_timeout(SHORT_TIMEOUT);
    let own = format!("this thread already holds a connection ({}:{line} for ", file!());
    assert_contains(&pool.get().unwrap_err(), &[&own]);
}
