//! Failover from a stopped primary to its promoted streaming standby.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use millpond::{Cancel, Db};

use super::hosts::{build_multi_host_config, get_server_port};
use test_support::{Cluster, wait_until};

const WRITERS: usize = 6;

/// The table has no unique index, so that a duplicate write is detectable.
const INSERT: &str = "INSERT INTO entries VALUES ($1) RETURNING inet_server_port()";

struct Write {
    id: i32,
    ended: Instant,
    /// The port of the server that executed the write.
    result: millpond::Result<i32>,
}

/// Writes until `stop` is cancelled, alternately outside and inside a transaction.
fn write_until_cancelled(
    db: &Db,
    next_id: &AtomicI32,
    last_port: &AtomicI32,
    stop: &Cancel,
) -> Vec<Write> {
    let mut writes = Vec::new();
    while !stop.is_cancelled() {
        let id = next_id.fetch_add(1, Ordering::SeqCst);
        let result = match id % 2 {
            0 => db.query_scalar(INSERT, &[&id]),
            _ => db.transaction(|tx| tx.query_scalar(INSERT, &[&id])),
        };
        match result {
            Ok(port) => last_port.store(port, Ordering::SeqCst),
            // Backs off instead of busy-looping while there is no primary.
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
        writes.push(Write { id, ended: Instant::now(), result });
    }
    writes
}

/// Stops the writers even if the test panics, because the scope joins them.
struct StopOnDrop<'a>(&'a Cancel);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Starts a primary and a synchronous standby, so that every acknowledged commit is replicated.
fn start_replicated_pair() -> (Cluster, Cluster) {
    let primary = Cluster::start();
    primary.connect_admin().batch_execute("CREATE TABLE entries (id int)").unwrap();
    let standby = primary.start_standby();
    let mut admin = primary.connect_admin();
    admin.batch_execute("ALTER SYSTEM SET synchronous_standby_names = '*'").unwrap();
    primary.reload();
    wait_until("the standby is synchronous", || {
        admin.execute("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'", &[]).unwrap()
            == 1
    });
    (primary, standby)
}

fn fail_over_under_load(stop_primary: fn(&Cluster)) {
    let (primary, standby) = start_replicated_pair();
    let config = build_multi_host_config(
        &[primary.port(), standby.port()],
        "target_session_attrs=read-write",
    );
    let db = Db::open_with(config).unwrap();
    let (next_id, last_port, stop) = (AtomicI32::new(0), AtomicI32::new(0), Cancel::new());
    let new_port = i32::from(standby.port());
    let wait_for_more_writes = || {
        let target = next_id.load(Ordering::SeqCst) + 100;
        wait_until("100 more writes are attempted", || next_id.load(Ordering::SeqCst) > target);
    };

    let (promotion_started, promoted, writes): (_, _, Vec<Write>) = thread::scope(|scope| {
        let guard = StopOnDrop(&stop);
        let writers = [(); WRITERS]
            .map(|()| scope.spawn(|| write_until_cancelled(&db, &next_id, &last_port, &stop)));
        wait_for_more_writes();
        stop_primary(&primary);
        let promotion_started = Instant::now();
        standby.promote();
        let promoted = Instant::now();
        wait_until("writes resume", || last_port.load(Ordering::SeqCst) == new_port);
        wait_for_more_writes();
        drop(guard);
        (
            promotion_started,
            promoted,
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect(),
        )
    });

    let on_new = writes.iter().filter(|write| write.result.as_ref().ok() == Some(&new_port));
    let resumed = on_new.map(|write| write.ended).min().unwrap();
    let [since_start, since_end] =
        [promotion_started, promoted].map(|start| resumed.saturating_duration_since(start));
    println!(
        "writes resumed {since_start:.1?} after pg_ctl promote began, {since_end:.1?} after it ended"
    );
    assert!(since_end < Duration::from_secs(2), "{since_end:?}");

    let rows: Vec<i32> = db.query_scalar("SELECT array_agg(id) FROM entries", &[]).unwrap();
    let stored: HashSet<&i32> = rows.iter().collect();
    assert_eq!(stored.len(), rows.len(), "a write ran twice");
    for Write { id, result, .. } in &writes {
        if !result.as_ref().is_err_and(millpond::Error::outcome_unknown) {
            assert_eq!(stored.contains(id), result.is_ok(), "{id}: {result:?}");
        }
    }
}

#[test]
fn writes_resume_within_two_seconds_of_shutdown_without_duplicates() {
    fail_over_under_load(Cluster::stop);
}

#[test]
fn writes_resume_within_two_seconds_of_crash_without_duplicates() {
    fail_over_under_load(Cluster::stop_immediately);
}

#[test]
fn prefer_standby_falls_back_to_primary_and_returns_to_standby() {
    let primary = Cluster::start();
    let standby = primary.start_standby();
    let config = build_multi_host_config(
        &[standby.port(), primary.port()],
        "target_session_attrs=prefer-standby",
    );
    let reads = Db::open_with(config).unwrap();
    assert_eq!(get_server_port(&reads).unwrap(), standby.port());

    standby.stop();
    wait_until("queries reach the primary", || {
        get_server_port(&reads).ok() == Some(primary.port())
    });

    standby.start_stopped();
    reads.set_conn_max_lifetime(Duration::from_millis(50));
    wait_until("queries reach the standby again", || {
        get_server_port(&reads).unwrap() == standby.port()
    });
}
