//! Measures reads by key on one connection, with and without shared round trips.

use std::io::{Write, stdout};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use example_support::load_config;
use millpond::{Cancel, Db};

use crate::bank::ACCOUNT_COUNT;

const RUN_DURATION: Duration = Duration::from_secs(1);

pub fn compare_read_rates(schema: &str, thread_count: usize, interrupt: &Cancel) -> Result<()> {
    writeln!(stdout(), "\n{thread_count} threads read by key through one connection.")?;
    writeln!(stdout(), "{:18}  reads/s   shared  batches  fallbacks", "")?;
    let sql = format!("SELECT id, cents FROM {schema}.accounts WHERE id = $1");
    for is_enabled in [false, true] {
        let db = Db::open_with(load_config()?.share_reads(is_enabled))?.with_cancel(interrupt);
        db.set_max_open_conns(1);
        db.prepare(&sql)?;
        let start = Instant::now();
        let read_count = thread::scope(|scope| {
            let read = || read_until(&db, &sql, start + RUN_DURATION);
            let threads: Vec<_> = (0..thread_count).map(|_| scope.spawn(read)).collect();
            let counts =
                threads.into_iter().map(|thread| thread.join().expect("a thread panicked"));
            counts.sum::<Result<u32>>()
        })?;
        let metrics = db.metrics();
        writeln!(
            stdout(),
            "{:18} {:8.0} {:8} {:8} {:10}",
            format!("share_reads({is_enabled})"),
            f64::from(read_count) / start.elapsed().as_secs_f64(),
            metrics.shared_statements,
            metrics.shared_batches,
            metrics.shared_fallbacks,
        )?;
    }
    Ok(())
}

/// Reads random accounts until `end`, and returns the number of reads.
fn read_until(db: &Db, sql: &str, end: Instant) -> Result<u32> {
    let mut read_count = 0;
    while Instant::now() < end {
        let expected_id = fastrand::i32(0..ACCOUNT_COUNT);
        let (id, _cents) = db.query_one_as::<(i32, i64)>(sql, &[&expected_id])?;
        ensure!(id == expected_id, "the read of account {expected_id} returned account {id}");
        read_count += 1;
    }
    Ok(read_count)
}
