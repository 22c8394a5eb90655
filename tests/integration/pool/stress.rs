//! Many threads on few connections. A leaked slot or lost wakeup causes a wait timeout.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use millpond::{CloseReason, ErrorKind, Pool};

use super::mock::{ConnectResult, Fault, MockManager};
use super::{acquire_many, pool_with_max_open, record_close_reasons};
use crate::assertions::LONG_TIMEOUT;

const THREAD_COUNT: u64 = 16;
const MAX_OPEN: usize = 6;

#[test]
fn short_leases_on_exhausted_pool_starve_no_thread() {
    let (pool, manager) = pool_with_max_open(3);
    drop(acquire_many(&pool, 3));
    pool.set_health_check_after(Duration::MAX);
    let start = Barrier::new(THREAD_COUNT as usize);
    thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                start.wait();
                (0..5_000).for_each(|_| drop(pool.get().unwrap()));
            });
        }
    });
    assert_eq!((pool.stats().idle, pool.stats().in_use, manager.connect_count()), (3, 0, 3));
}

#[test]
fn max_open_and_counters_stay_consistent_under_concurrent_reconfiguration() {
    let (pool, manager) = pool_with_max_open(MAX_OPEN);
    let close_reasons = record_close_reasons(&pool);
    let mut connect_failures = 0;
    for round in 0..20 {
        let rng = |thread| Rng::with_seed(round * 100 + thread);
        connect_failures += thread::scope(|scope| {
            let (pool, manager) = (&pool, &manager);
            let callers: Vec<_> = (0..THREAD_COUNT)
                .map(|thread| scope.spawn(move || acquire_repeatedly(pool, rng(thread))))
                .collect();
            // Each setter also serves blocked waiters, which would hide a lost wakeup, so stop
            // reconfiguring when the first caller finishes.
            let mut rng = rng(THREAD_COUNT);
            while !callers.iter().any(|caller| caller.is_finished()) {
                reconfigure_randomly(pool, manager, &mut rng);
            }
            callers.into_iter().map(|caller| caller.join().unwrap()).sum::<u64>()
        });
    }

    pool.close_and_wait(LONG_TIMEOUT).unwrap();
    let (stats, metrics, close_reasons) = (pool.stats(), pool.metrics(), close_reasons());
    assert!(
        manager.peak_open_count() <= MAX_OPEN,
        "{} connections were open concurrently",
        manager.peak_open_count()
    );
    assert_eq!((manager.open_count(), metrics.waiting, pool.loans().len()), (0, 0, 0));
    assert_eq!(metrics.dials + metrics.failed_dials, manager.connect_count() as u64);
    assert_eq!(metrics.dials, close_reasons.len() as u64);
    assert!(connect_failures <= metrics.failed_dials && stats.wait_count > 0);
    let count_closed = |reason| close_reasons.iter().filter(|&&each| each == reason).count() as u64;
    assert_eq!(stats.max_idle_closed, count_closed(CloseReason::MaxIdle));
    assert_eq!(stats.max_idle_time_closed, count_closed(CloseReason::MaxIdleTime));
    assert_eq!(stats.max_lifetime_closed, count_closed(CloseReason::MaxLifetime));
    assert_eq!(metrics.broken_connections, count_closed(CloseReason::Broken));
}

/// Acquires 100 times with random faults, and returns the number of connect errors.
fn acquire_repeatedly(pool: &Pool<MockManager>, mut rng: Rng) -> u64 {
    let mut connect_failures = 0;
    for _ in 0..100 {
        match (pool.get(), rng.u8(..20)) {
            (Ok(lease), 0) => lease.discard(),
            (Ok(mut lease), 1) => lease.fault = Fault::Broken,
            (Ok(mut lease), 2) => lease.fault = Fault::FailsHealthCheck,
            (Ok(_lease), 3..10) => thread::yield_now(),
            (Ok(_), _) => {}
            (Err(error), _) => {
                assert_eq!(error.kind(), ErrorKind::Connect, "{error}");
                connect_failures += 1;
            }
        }
    }
    connect_failures
}

fn reconfigure_randomly(pool: &Pool<MockManager>, manager: &MockManager, rng: &mut Rng) {
    let duration = Duration::from_micros(rng.choice([0, 100, 2_000, 1_000_000]).unwrap());
    match rng.u8(..50) {
        0..15 => pool.set_max_open_conns(rng.usize(1..=MAX_OPEN)),
        15..22 => pool.set_max_idle_conns(rng.usize(..=MAX_OPEN)),
        22..28 => pool.set_min_idle_conns(rng.usize(..3)),
        28..35 => pool.set_conn_max_lifetime(duration),
        35..42 => pool.set_conn_max_idle_time(duration),
        42..48 => pool.set_health_check_after(duration),
        48 => pool.reset(),
        // Script at most one failure at a time, so that failures do not accumulate.
        _ if !manager.has_script() => manager.script_next_connect(ConnectResult::Failure),
        _ => {}
    }
    let stats = pool.stats();
    assert!(stats.open_connections <= MAX_OPEN, "{stats}");
    assert!(stats.idle <= stats.max_open_connections, "{stats}");
    thread::yield_now();
}

#[test]
fn timeout_racing_with_handoff_loses_no_connection() {
    let (pool, manager) = pool_with_max_open(2);
    drop(acquire_many(&pool, 2));
    pool.set_health_check_after(Duration::MAX);
    pool.set_wait_timeout(Duration::from_micros(50));
    let times_out = || pool.get().map(|_lease| thread::yield_now()).is_err();
    let timeouts: usize = thread::scope(|scope| {
        let callers: Vec<_> = (0..THREAD_COUNT)
            .map(|_| scope.spawn(|| (0..300).filter(|_| times_out()).count()))
            .collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    assert_eq!((pool.metrics().wait_timeouts, pool.metrics().waiting), (timeouts as u64, 0));
    assert_eq!((pool.stats().idle, pool.stats().in_use, manager.connect_count()), (2, 0, 2));
}
