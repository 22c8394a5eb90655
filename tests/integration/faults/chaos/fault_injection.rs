//! The faults of the chaos test. Each injector runs until `end`, and then restores normal
//! operation.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use millpond::Db;

use super::bank::assert_caused_by_fault;
use crate::faults::FaultFixture;
use test_support::Cluster;

/// Injects `faults` in repeated random permutations, so that even a short run includes each one.
fn inject_faults(faults: &[&dyn Fn(&mut Rng)], max_interval_ms: u64, mut rng: Rng, end: Instant) {
    let mut shuffled_faults = faults.to_vec();
    loop {
        rng.shuffle(&mut shuffled_faults);
        for fault in &shuffled_faults {
            sleep_randomly(&mut rng, max_interval_ms);
            if Instant::now() >= end {
                return;
            }
            fault(&mut rng);
        }
    }
}

fn sleep_randomly(rng: &mut Rng, max_ms: u64) {
    thread::sleep(Duration::from_millis(rng.u64(max_ms / 2..=max_ms)));
}

pub fn inject_network_faults(fixture: &FaultFixture, _: &Cluster, rng: Rng, end: Instant) {
    let proxy = &fixture.proxy;
    let pause = |rng: &mut Rng| {
        proxy.pause();
        sleep_randomly(rng, 900);
        proxy.resume();
    };
    // These two faults last until the next `resume` or `close_all`, so only a deadline ends the
    // affected calls.
    let pause_after_commit = |_: &mut Rng| proxy.pause_after("COMMIT");
    let drop_responses = |_: &mut Rng| proxy.drop_responses();
    let close_all = |_: &mut Rng| proxy.close_all();
    let close_on_commit = |_: &mut Rng| proxy.close_on_response_to("COMMIT");
    let close_on_batch = |_: &mut Rng| proxy.close_on_response_to("SELECT transfer(");
    let delay_cancels = |rng: &mut Rng| {
        proxy.delay_cancel_requests(Duration::from_millis(rng.u64(..400)));
    };
    inject_faults(
        &[
            &pause,
            &pause_after_commit,
            &drop_responses,
            &close_all,
            &close_on_commit,
            &close_on_batch,
            &delay_cancels,
        ],
        600,
        rng,
        end,
    );
    // A connection that stayed paused would hold its backend's locks indefinitely.
    proxy.pause_after("marker that matches no request");
    proxy.close_all();
}

pub fn inject_server_faults(fixture: &FaultFixture, cluster: &Cluster, rng: Rng, end: Instant) {
    let kill = |_: &mut Rng| {
        let some = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = $1 AND backend_type = 'client backend' AND pid % 2 = 0";
        cluster.connect_admin().execute(some, &[&fixture.server.name()]).unwrap();
    };
    let restart = |_: &mut Rng| cluster.restart();
    let crash = |_: &mut Rng| {
        cluster.stop_immediately();
        cluster.start_stopped();
    };
    inject_faults(&[&kill, &kill, &restart, &crash], 1200, rng, end);
}

pub fn reconfigure_randomly(fixture: &FaultFixture, _: &Cluster, rng: Rng, end: Instant) {
    let db = &fixture.db;
    let random_duration = |rng: &mut Rng| Duration::from_millis(rng.u64(..4) * 300);
    inject_faults(
        &[
            &|rng| db.set_max_open_conns(rng.usize(2..=24)),
            &|rng| db.set_max_idle_conns(rng.usize(..=24)),
            &|rng| db.set_min_idle_conns(rng.usize(..4)),
            &|rng| db.set_max_waiters(rng.usize(..3) * 40),
            &|rng| db.set_conn_max_lifetime(random_duration(rng)),
            &|rng| db.set_conn_max_idle_time(random_duration(rng)),
            &|rng| db.set_health_check_after(random_duration(rng)),
            &|_| db.reset(),
        ],
        100,
        rng,
        end,
    );
    db.set_min_idle_conns(0);
    db.set_conn_max_lifetime(Duration::ZERO);
    db.set_conn_max_idle_time(Duration::ZERO);
}

/// Each is valid in every schema version, and locks one table, so that it cannot deadlock.
const MIGRATIONS: [&str; 4] = [
    "ALTER TABLE accounts DROP COLUMN IF EXISTS note, ADD COLUMN note text",
    "ALTER TABLE accounts DROP COLUMN IF EXISTS note, ADD COLUMN note int DEFAULT 1",
    "ALTER TABLE accounts DROP COLUMN IF EXISTS note",
    "ALTER TABLE transfers ADD COLUMN IF NOT EXISTS note text",
];

/// Runs migrations through the pool under test, and from another session.
pub fn migrate_randomly(fixture: &FaultFixture, _: &Cluster, rng: Rng, end: Instant) {
    let other_db = Db::open(&fixture.server.url()).unwrap();
    let migration_count = Cell::new(0);
    let migrate = |db: &Db, rng: &mut Rng| {
        let sql = rng.choice(MIGRATIONS).unwrap();
        // Transfers queue behind a migration that waits for the lock of a paused connection.
        match db.with_timeout(Duration::from_millis(300)).batch_execute(sql) {
            Ok(()) => migration_count.update(|count| count + 1),
            Err(error) => assert_caused_by_fault(&error),
        }
    };
    inject_faults(
        &[&|rng| migrate(&fixture.db, rng), &|rng| migrate(&other_db, rng)],
        300,
        rng,
        end,
    );
    println!("{} migrations acknowledged", migration_count.get());
}
