//! Transfers between accounts under random network faults, server faults, migrations and pool
//! reconfiguration. Commits are slow, so that deadlines expire during them.
//!
//! `MILLPOND_CHAOS_SECONDS` sets the duration, and `MILLPOND_CHAOS_SEED` seeds the transfers and
//! faults. To see the measurements, run `scripts/test --test integration chaos -- --nocapture`.

mod bank;
mod fault_injection;
mod reads;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use millpond::{CloseReason, Db, Event, Metrics};

use super::FaultFixture;
use crate::assertions::{LONG_TIMEOUT, TIMING_TOLERANCE};
use crate::environment::read_env_number;
use bank::{COMMIT_DELAY, TransferResult, TransferWorker};
use test_support::process::{descriptor_count, resident_bytes, thread_count};
use test_support::{Cluster, TestDb, run_in_subprocess, wait_until};

const WORKER_COUNT: u64 = 64;

/// Threads that only read, so that the queue has reads to share.
const READERS_PER_POOL: usize = 8;

/// The permitted memory growth after the first fifth of the run: allocator overhead, plus one byte
/// per transfer.
const MEMORY_ALLOWANCE: usize = 32 << 20;

#[test]
fn transfers_under_random_faults_conserve_balances_and_report_correct_outcomes() {
    run_in_subprocess(|_| {}, run_chaos_test);
}

/// `commit_delay` requires `fsync`. Logging the duration of a COMMIT makes the server process a
/// pending cancel request after the commit, and report an error for committed work.
fn start_cluster() -> Cluster {
    Cluster::builder()
        .set("fsync", "on")
        .set("synchronous_commit", "on")
        .set("commit_delay", &COMMIT_DELAY.as_micros().to_string())
        .set("commit_siblings", "0")
        .set("log_min_duration_statement", &(COMMIT_DELAY / 2).as_millis().to_string())
        .start()
}

fn run_chaos_test() {
    let duration = Duration::from_secs(read_env_number("MILLPOND_CHAOS_SECONDS", 5));
    let seed = read_env_number("MILLPOND_CHAOS_SEED", 1);
    let mut rng = Rng::with_seed(seed);
    let cluster = start_cluster();
    let fixture = FaultFixture::on_server(TestDb::on(&cluster), |config| config);
    bank::create_schema(&fixture.server);
    let events = count_events(&fixture.db);
    let idle_usage = ResourceUsage::now();

    // The transfers leave few reads in the main pool's queue. This pool is saturated by reads alone.
    let read_db = Db::open(&fixture.server.url_via_proxy(&fixture.proxy)).unwrap();
    read_db.set_max_open_conns(2);

    let end = Instant::now() + duration;
    let (workers, [early, late]) = thread::scope(|scope| {
        let (fixture, cluster) = (&fixture, &cluster);
        let start = |id| {
            let worker = TransferWorker::new(id, rng.fork());
            scope.spawn(move || worker.run_until(&fixture.db, end))
        };
        let workers: Vec<_> = (0..WORKER_COUNT).map(start).collect();
        for db in [&fixture.db, &read_db].repeat(READERS_PER_POOL) {
            let rng = rng.fork();
            scope.spawn(move || reads::read_until(db, rng, end));
        }
        for inject in [
            fault_injection::inject_network_faults,
            fault_injection::inject_server_faults,
            fault_injection::reconfigure_randomly,
            fault_injection::migrate_randomly,
        ] {
            let rng = rng.fork();
            scope.spawn(move || inject(fixture, cluster, rng, end));
        }
        let usage = [end - duration * 4 / 5, end - duration / 50].map(|instant| {
            thread::sleep(instant.saturating_duration_since(Instant::now()));
            ResourceUsage::now()
        });
        (workers.into_iter().map(|worker| worker.join().unwrap()).collect::<Vec<_>>(), usage)
    });

    let count =
        |expected| workers.iter().map(|worker| worker.count_results(expected)).sum::<usize>();
    let [acknowledged, failed, unknown] =
        [TransferResult::Acknowledged, TransferResult::Failed, TransferResult::Unknown].map(count);
    let overrun = workers.iter().map(|worker| worker.max_overrun).max().unwrap();
    println!("seed {seed}, {duration:?}, {WORKER_COUNT} threads");
    println!("{acknowledged} acknowledged, {failed} failed, {unknown} unknown");
    let pool_metrics = [fixture.db.metrics(), read_db.metrics()];
    drop(read_db);
    for Metrics { shared_statements, shared_batches, shared_fallbacks, .. } in pool_metrics {
        println!(
            "{shared_statements} reads in {shared_batches} batches, {shared_fallbacks} fallbacks"
        );
    }
    println!("maximum overrun of deadline + grace period: {overrun:.1?}");
    println!("{}\nidle, before the run: {idle_usage}", fixture.db.stats());
    println!("under load at the start: {early}\nunder load at the end: {late}");

    assert_stats_match_events(&fixture, &events);
    fixture.db.reset();
    // The additional thread is the pool's timer.
    wait_until("threads and descriptors are released", || {
        thread_count() <= idle_usage.threads + 1 && descriptor_count() <= idle_usage.descriptors
    });
    println!("idle, after the run: {}", ResourceUsage::now());
    wait_until("no backend can still commit", || fixture.server.count_backends() == 0);
    println!("{} of the unknown had committed", bank::verify_transfers(&fixture.server, &workers));

    assert!(
        acknowledged > 0 && failed > 0,
        "expected both results: {acknowledged} acknowledged, {failed} failed"
    );
    assert!(
        pool_metrics.iter().any(|metrics| metrics.shared_batches > 0),
        "no reads shared a batch"
    );
    assert!(overrun < TIMING_TOLERANCE);
    assert!(late.memory < early.memory + MEMORY_ALLOWANCE);
}

struct ResourceUsage {
    memory: usize,
    threads: usize,
    descriptors: usize,
}

impl ResourceUsage {
    fn now() -> ResourceUsage {
        ResourceUsage {
            memory: resident_bytes(),
            threads: thread_count(),
            descriptors: descriptor_count(),
        }
    }
}

impl fmt::Display for ResourceUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ResourceUsage { memory, threads, descriptors } = self;
        write!(f, "{} MB, {threads} threads, {descriptors} descriptors", memory >> 20)
    }
}

/// Event counts from the hook, which must match the pool's statistics.
#[derive(Default)]
struct Events {
    lease_count: i64,
    dials: u64,
    failed_dials: u64,
    closed: HashMap<CloseReason, u64>,
}

fn count_events(db: &Db) -> Arc<Mutex<Events>> {
    let events = Arc::new(Mutex::new(Events::default()));
    let shared = Arc::clone(&events);
    db.set_event_hook(move |event| {
        let mut events = shared.lock().unwrap();
        match *event {
            Event::Acquired { .. } => events.lease_count += 1,
            Event::Released { .. } => events.lease_count -= 1,
            Event::Dialled { error: None, .. } => events.dials += 1,
            Event::Dialled { .. } => events.failed_dials += 1,
            Event::Closed { reason, .. } => *events.closed.entry(reason).or_default() += 1,
            _ => {}
        }
    });
    events
}

fn assert_stats_match_events(fixture: &FaultFixture, events: &Mutex<Events>) {
    fixture.db.wait_until_ready(LONG_TIMEOUT).unwrap();
    fixture.assert_pool_usable();
    let (stats, metrics, events) =
        (fixture.db.stats(), fixture.db.metrics(), events.lock().unwrap());
    assert_eq!((events.lease_count, metrics.waiting, stats.in_use), (0, 0, 0));
    assert_eq!((metrics.dials, metrics.failed_dials), (events.dials, events.failed_dials));
    assert_eq!(stats.open_connections as u64, events.dials - events.closed.values().sum::<u64>());
    for (reason, count) in [
        (CloseReason::Broken, metrics.broken_connections),
        (CloseReason::MaxIdle, stats.max_idle_closed),
        (CloseReason::MaxIdleTime, stats.max_idle_time_closed),
        (CloseReason::MaxLifetime, stats.max_lifetime_closed),
    ] {
        assert_eq!(events.closed.get(&reason).copied().unwrap_or(0), count, "{reason}");
    }
}
