//! Statistics, lease listings, percentiles, events and log messages.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use log::Level;
use millpond::{DbStats, Event, Metrics};

use super::mock::ConnectResult;
use super::{
    SHORT_TIMEOUT, acquire_many, default_pool, join_caller, pool_with_max_open,
    spawn_connecting_caller,
};
use crate::assertions::assert_contains;
use test_support::{logs, wait_until};

/// Gives every field a distinct value, so that swapped fields fail the test.
fn build_stats(scale: u8) -> DbStats {
    let (gauge, counter) = (usize::from(scale), u64::from(scale));
    let mut stats = DbStats::default();
    stats.max_open_connections = 9 * gauge;
    stats.open_connections = 3 * gauge;
    stats.in_use = 2 * gauge;
    stats.idle = gauge;
    stats.wait_count = 4 * counter;
    stats.wait_duration = Duration::from_millis(5 * counter);
    stats.max_idle_closed = 6 * counter;
    stats.max_idle_time_closed = 7 * counter;
    stats.max_lifetime_closed = 8 * counter;
    stats
}

#[test]
fn stats_display_includes_max_open_only_when_limited() {
    let mut stats = build_stats(1);
    let rest = "(2 in use, 1 idle), 4 waits (5.0ms), closed: 6 max idle, 7 idle time, 8 lifetime";
    assert_eq!(stats.to_string(), format!("open 3/9 {rest}"));
    stats.max_open_connections = 0;
    assert_eq!(stats.to_string(), format!("open 3 {rest}"));
}

#[test]
fn stats_difference_has_counter_deltas_and_later_gauges() {
    let (earlier, later) = (build_stats(1), build_stats(3));
    assert_eq!(
        later.since(&earlier).to_string(),
        "open 9/27 (6 in use, 3 idle), 8 waits (10.0ms), closed: 12 max idle, 14 idle time, 16 lifetime"
    );
    assert_eq!(later - earlier, later.since(&earlier));
    assert_eq!(earlier - later, earlier - earlier, "a negative difference must saturate to zero");
}

#[cfg(feature = "serde")]
#[test]
fn stats_and_metrics_round_trip_through_serde_with_field_names() {
    let json = serde_json::to_value(build_stats(1)).unwrap();
    assert_eq!((json.as_object().unwrap().len(), &json["max_idle_time_closed"]), (9, &7.into()));
    assert_eq!(serde_json::from_value::<DbStats>(json).unwrap(), build_stats(1));

    let (pool, _) = default_pool();
    drop(pool.get().unwrap());
    let metrics = pool.metrics();
    let json = serde_json::to_value(metrics).unwrap();
    assert_eq!(json["hold_time"]["count"], 1);
    assert_eq!(serde_json::from_value::<Metrics>(json).unwrap(), metrics);
}

#[test]
fn pool_and_pooled_implement_debug_and_send() {
    fn describe(value: &(impl std::fmt::Debug + Send)) -> String {
        format!("{value:?}")
    }
    let (pool, _) = default_pool();
    let lease = pool.get().unwrap();
    assert_eq!(describe(&lease), "Pooled { .. }");
    assert_contains(&describe(&pool), &["Pool {", "in_use: 1"]);
}

#[test]
fn loans_lists_leases_oldest_first() {
    let (pool, _) = default_pool();
    let (first, first_line) = (pool.get().unwrap(), line!());
    wait_until("the lease is older than SHORT_TIMEOUT", || pool.loans()[0].held >= SHORT_TIMEOUT);
    let (_second, other_thread) = thread::scope(|scope| {
        scope.spawn(|| (pool.get().unwrap(), thread::current().id())).join().unwrap()
    });

    let loans = pool.loans();
    let threads: Vec<_> = loans.iter().map(|loan| loan.thread).collect();
    assert_eq!(threads, [thread::current().id(), other_thread]);
    assert_eq!(loans[0].to_string(), format!("{}:{first_line} for {:.1?}", file!(), loans[0].held));
    drop(first);
    assert_eq!(pool.loans().len(), 1);
}

#[test]
fn percentiles_separate_typical_from_slowest_acquire() {
    let (pool, manager) = pool_with_max_open(1);
    assert_eq!(pool.metrics(), Metrics::default());
    let started = Instant::now();
    let slow_connect = manager.block_next_connect();
    let caller = spawn_connecting_caller(&pool, &manager);
    let connect_started = Instant::now();
    wait_until("the connect has taken SHORT_TIMEOUT", || {
        connect_started.elapsed() >= SHORT_TIMEOUT
    });
    drop(slow_connect);
    let lease = join_caller(caller).unwrap();
    pool.set_wait_timeout(SHORT_TIMEOUT);
    pool.get().unwrap_err();
    drop(lease);
    pool.set_health_check_after(Duration::MAX);
    (0..38).for_each(|_| drop(acquire_many(&pool, 1)));

    let Metrics { wait_time, hold_time, connect_time, .. } = pool.metrics();
    assert_eq!([wait_time.count, hold_time.count, connect_time.count], [40, 39, 1]);
    assert_eq!([wait_time.p50, wait_time.p95], [Duration::ZERO; 2]);
    assert!(hold_time.p50 < SHORT_TIMEOUT);
    for slowest in [wait_time.p99, hold_time.p99, connect_time.p50] {
        assert!((SHORT_TIMEOUT..started.elapsed()).contains(&slowest), "{slowest:?}");
    }
}

#[test]
fn event_hook_receives_connect_acquire_release_and_close_events() {
    let (pool, manager) = default_pool();
    let (sender, receiver) = mpsc::channel();
    pool.set_event_hook(|_| panic!("this hook is replaced"));
    pool.set_event_hook(move |event| {
        let description = match *event {
            Event::Dialled { error: Some(error), .. } => format!("connect failed: {error}"),
            Event::Dialled { .. } => "connected".to_owned(),
            Event::AcquireFailed { location, error, .. } => {
                format!("{} got {:?}", location.line(), error.kind())
            }
            Event::Acquired { location, .. } => format!("{} acquired", location.line()),
            Event::Released { location, .. } => format!("{} released", location.line()),
            Event::Closed { reason, .. } => format!("closed: {reason}"),
            _ => format!("{event:?}"),
        };
        sender.send(description).unwrap();
    });
    manager.script_next_connect(ConnectResult::Failure);
    let (_, failed) = (pool.get().unwrap_err(), line!());
    let (_, served) = (pool.get().unwrap(), line!());
    pool.close();

    assert_eq!(
        receiver.try_iter().collect::<Vec<_>>(),
        [
            "connect failed: cannot connect: the server refused",
            &format!("{failed} got Connect"),
            "connected",
            &format!("{served} acquired"),
            &format!("{served} released"),
            "closed: the pool is closed",
        ]
    );
}

#[test]
fn lease_over_leak_threshold_is_logged_once_with_call_site() {
    let logs = logs::capture();
    let (pool, _) = default_pool();
    pool.set_leak_threshold(SHORT_TIMEOUT);
    let (_lease, line) = (pool.get().unwrap(), line!());

    let marker = format!("possible connection leak: held by {}:{line} for ", file!());
    wait_until("the leak warning is logged", || !logs.find_lines(&marker).is_empty());
    assert!(pool.loans()[0].held >= SHORT_TIMEOUT);
    // Calling a setter makes the pool check every lease again.
    pool.set_leak_threshold(SHORT_TIMEOUT);
    let levels: Vec<_> = logs.find_lines(&marker).iter().map(|line| line.level).collect();
    assert_eq!(levels, [Level::Warn]);
}

#[test]
fn wait_is_logged_with_call_site_only_above_slow_threshold() {
    let logs = logs::capture();
    let mut levels = Vec::new();
    for threshold in [Duration::ZERO, Duration::MAX, Duration::from_nanos(1)] {
        let (pool, _) = default_pool();
        pool.set_slow_wait_threshold(threshold);
        let (_, line) = (pool.get().unwrap(), line!());
        let lines = logs.find_lines(&format!("slow acquire: {}:{line}:", file!()));
        levels.push(lines.first().map(|line| line.level));
    }
    assert_eq!(levels, [None, None, Some(Level::Warn)]);
}
