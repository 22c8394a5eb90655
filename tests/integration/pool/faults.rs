//! Panics in user code, and failure to spawn threads.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use millpond::{ErrorKind, Pool};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::mock::{ConnectResult, Fault, MockManager};
use super::{SHORT_TIMEOUT, default_pool, join_caller, pool_with_max_open, spawn_waiter};
use test_support::{logs, run_in_subprocess, wait_until};

#[test]
fn panic_in_connect_returns_error_and_frees_slot() {
    let (pool, manager) = pool_with_max_open(1);
    manager.script_next_connect(ConnectResult::Panic);
    let error = pool.get().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Connect);
    assert_eq!(error.to_string(), "connecting panicked: injected connect panic");
    assert_eq!(pool.get().unwrap().serial, 2);
}

#[test]
fn panic_in_server_full_classifier_returns_error_and_frees_slot() {
    let manager = MockManager::default();
    manager.script_next_connect(ConnectResult::Failure);
    let pool =
        Pool::with_server_full(manager, |error| panic!("injected classifier panic: {error}"));
    let error = pool.get().unwrap_err();
    assert_eq!(
        error.to_string(),
        "connecting panicked: injected classifier panic: the server refused"
    );
    assert_eq!(pool.stats().open_connections, 0);
}

#[test]
fn panic_in_health_check_release_or_close_discards_only_that_connection() {
    for fault in [Fault::PanicsInCheck, Fault::PanicsOnRelease, Fault::PanicsOnClose] {
        let (pool, manager) = pool_with_max_open(1);
        pool.set_health_check_after(Duration::ZERO);
        if matches!(fault, Fault::PanicsOnClose) {
            pool.set_max_idle_conns(0);
        }
        pool.get().unwrap().fault = fault;

        let next = pool.get().unwrap();
        assert_eq!((next.serial, manager.open_count(), pool.stats().open_connections), (2, 1, 1));
    }
}

#[test]
fn panic_in_lease_owner_frees_slot_even_if_manager_panics() {
    for (fault, next) in [(Fault::None, 1), (Fault::PanicsOnRelease, 2)] {
        let (pool, _) = pool_with_max_open(1);
        let mut lease = pool.get().unwrap();
        let waiter = spawn_waiter(&pool);
        let owner = thread::spawn(move || {
            lease.fault = fault;
            panic!("injected panic in the owner of connection {}", lease.serial);
        });
        assert!(owner.join().is_err());
        assert_eq!(join_caller(waiter).unwrap().serial, next);
    }
}

#[test]
fn panic_in_event_hook_is_logged_and_fails_no_call() {
    let logs = logs::capture();
    let (pool, _) = pool_with_max_open(1);
    pool.set_event_hook(|_| panic!("injected hook panic"));
    pool.get().unwrap().discard();
    assert_eq!(pool.get().unwrap().serial, 2);
    assert!(!logs.find_lines("the event hook panicked").is_empty());
}

#[test]
fn event_hook_that_calls_pool_does_not_deadlock() {
    let (pool, _) = pool_with_max_open(1);
    let (inner, (sender, received)) = (pool.clone(), mpsc::channel());
    pool.set_event_hook(move |_| {
        inner.set_event_hook(|_| ());
        inner.set_max_open_conns(7);
        sender.send(inner.stats().max_open_connections).unwrap();
    });
    pool.get().unwrap();
    assert_eq!(received.iter().collect::<Vec<_>>(), [7]);
}

#[test]
fn thread_spawn_failure_allows_acquire_and_defers_timer() {
    const STACK_SIZE: u64 = 512 << 20;
    let body = || {
        let logs = logs::capture();
        let (pool, manager) = default_pool();
        let original_limit = getrlimit(Resource::As);
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let size = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
        let insufficient_limit = size.parse::<u64>().unwrap() * 1024 + STACK_SIZE / 2;

        setrlimit(Resource::As, Rlimit { current: Some(insufficient_limit), ..original_limit })
            .unwrap();
        pool.set_conn_max_idle_time(SHORT_TIMEOUT);
        drop(pool.get().unwrap());
        setrlimit(Resource::As, original_limit).unwrap();
        assert!(!logs.find_lines("cannot spawn a worker thread").is_empty());
        assert!(!logs.find_lines("cannot start the pool's timer thread").is_empty());

        drop(pool.get().unwrap());
        wait_until("the idle connection is closed", || manager.open_count() == 0);
    };
    run_in_subprocess(|child| _ = child.env("RUST_MIN_STACK", STACK_SIZE.to_string()), body);
}
