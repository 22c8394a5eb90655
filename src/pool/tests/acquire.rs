//! Tests of `AcquireOptions` and of the lease operations that `Db` uses.

use std::thread;
use std::time::{Duration, Instant};

use super::{CountingManager, build_options};
use crate::context::{self, CallContext};
use crate::{Cancel, ErrorKind, Pool, Pooled};
use test_support::{measure_duration, wait_until};

const SHORT_TIMEOUT: Duration = Duration::from_millis(30);

/// Returns a pool with `max_open = 1` and the lease of its only connection.
fn create_exhausted_pool() -> (Pool<CountingManager>, Pooled<CountingManager>) {
    let pool = Pool::new(CountingManager::default());
    pool.set_max_open_conns(1);
    let held = pool.get().unwrap();
    (pool, held)
}

#[test]
fn expired_context_fails_despite_idle_connection_and_changes_no_counter() {
    let (pool, held) = create_exhausted_pool();
    drop(held);
    let before = (pool.stats(), pool.metrics().wait_timeouts);
    let expired = CallContext { deadline: Some(Instant::now()), cancels: Vec::new() };
    let cancelled = CallContext { deadline: None, cancels: vec![Cancel::new()] };
    cancelled.cancels[0].cancel();
    let kind = |context| pool.acquire(build_options(context, None)).unwrap_err().kind();

    assert_eq!([kind(&expired), kind(&cancelled)], [ErrorKind::Timeout, ErrorKind::Cancelled]);
    assert_eq!((pool.stats(), pool.metrics().wait_timeouts), before);

    pool.close();
    assert_eq!([kind(&expired), kind(&cancelled)], [ErrorKind::Closed; 2]);
}

#[test]
fn deadline_in_queue_returns_wait_timeout_naming_lease_owner() {
    let (pool, _held) = create_exhausted_pool();
    let deadline = Duration::from_millis(500);
    let context = CallContext { deadline: context::after(deadline), cancels: Vec::new() };

    let error = pool.acquire(build_options(&context, None)).unwrap_err();
    assert!(context::has_passed(context.deadline));
    assert_eq!(error.kind(), ErrorKind::WaitTimeout);
    let text = error.to_string();
    assert!(text.starts_with("the deadline passed after waiting "), "{text}");
    assert!(text.contains(concat!("held by ", file!())), "{text}");
}

#[test]
fn cancelled_wait_adds_wait_duration_but_no_timeout() {
    let (pool, _held) = create_exhausted_pool();
    let context = CallContext { deadline: None, cancels: vec![Cancel::new(), Cancel::new()] };
    let error = thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.acquire(build_options(&context, None)));
        wait_until("the caller is queued", || pool.metrics().waiting == 1);
        assert_eq!(pool.stats().wait_duration, Duration::ZERO);
        context.cancels[1].cancel();
        waiter.join().unwrap().unwrap_err()
    });

    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert!(error.to_string().contains("1 of 1 open"), "{error}");
    assert!(pool.stats().wait_duration > Duration::ZERO);
    assert_eq!(pool.metrics().wait_timeouts, 0);
}

#[test]
fn per_call_wait_timeout_overrides_shorter_pool_timeout() {
    let (pool, _held) = create_exhausted_pool();
    pool.set_wait_timeout(Duration::from_nanos(1));
    let (result, took) = measure_duration(|| {
        pool.acquire(build_options(&CallContext::default(), Some(SHORT_TIMEOUT)))
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::WaitTimeout);
    assert!(took >= SHORT_TIMEOUT, "{took:?}");
}

#[test]
fn zero_wait_timeout_connects_but_never_queues() {
    let pool = Pool::new(CountingManager::default());
    pool.set_max_open_conns(1);
    let acquire_without_queueing =
        || pool.acquire(build_options(&CallContext::default(), Some(Duration::ZERO)));

    let _held = acquire_without_queueing().unwrap();
    let error = acquire_without_queueing().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WaitTimeout);
    assert!(error.to_string().contains("held by "), "{error}");
    assert_eq!((pool.stats().wait_count, pool.metrics().wait_timeouts), (0, 1));
}

#[test]
fn broken_connection_is_replaced_without_counting_wait() {
    let (pool, mut held) = create_exhausted_pool();
    held.broken = true;
    let replacement =
        held.replace_connection(build_options(&CallContext::default(), None)).unwrap();
    assert_eq!((replacement.serial, pool.stats().wait_count), (2, 0));
}

#[test]
fn repeated_invalidation_closes_only_old_generation() {
    let pool = Pool::new(CountingManager::default());
    let [first, second, idle] = [(); 3].map(|()| pool.get().unwrap());
    drop(idle);

    first.invalidate_generation();
    assert_eq!(pool.get().unwrap().serial, 4);
    second.invalidate_generation();
    drop((first, second));

    assert_eq!(pool.stats().open_connections, 1);
    assert_eq!(pool.get().unwrap().serial, 4);
}
