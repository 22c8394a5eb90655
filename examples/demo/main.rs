//! Runs many threads on an undersized pool, then raises `max_open` while they run. Finally compares
//! reads on one connection with and without sharing.

mod bank;
mod sharing;

use std::io::{Write, stdout};
use std::num::{NonZeroU32, NonZeroUsize};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bank::Bank;
use clap::Parser;
use example_support::{TemporarySchema, load_config, run_main};
use millpond::{Cancel, Db};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);
const REPORTS_PER_SECOND: u32 = 4;
/// The delay between calls, during which a thread holds no connection.
const THINK_TIME: Duration = Duration::from_millis(10);

/// Runs queries and transactions from many threads on the server in DATABASE_URL, and resizes the
/// pool halfway through. Then shows how queued reads share round trips. Uses a temporary schema.
#[derive(Parser)]
struct Args {
    /// The number of threads that share the pool
    #[arg(long, default_value = "32")]
    threads: NonZeroUsize,
    /// The connection limit before the resize
    #[arg(long, default_value = "4")]
    before: usize,
    /// The connection limit after the resize
    #[arg(long, default_value = "32")]
    after: usize,
    /// The duration of each of the two phases of the resize
    #[arg(long, default_value = "2")]
    seconds: NonZeroU32,
}

fn main() -> ExitCode {
    run_main(|interrupt| run_demo(&Args::parse(), interrupt))
}

fn run_demo(args: &Args, interrupt: &Cancel) -> Result<()> {
    let schema = TemporarySchema::create("demo")?;
    let db = Db::open_with(load_config()?)?.with_cancel(interrupt);
    let bank = Bank::create(&db, &schema.name)?;
    db.set_max_open_conns(args.before);
    writeln!(stdout(), "{} threads read balances and move money through one Db.", args.threads)?;

    let (call_count, stop) = (AtomicU64::new(0), Cancel::new());
    let run_worker = || {
        while !stop.is_cancelled() {
            bank.run_random_operation().inspect_err(|_| stop.cancel())?;
            call_count.fetch_add(1, Relaxed);
            thread::sleep(THINK_TIME);
        }
        Ok::<_, millpond::Error>(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..args.threads.get()).map(|_| scope.spawn(run_worker)).collect();
        let report_result = [args.before, args.after].into_iter().try_for_each(|limit| {
            db.set_max_open_conns(limit);
            writeln!(stdout(), "\ndb.set_max_open_conns({limit})")?;
            print_stats(&db, &call_count, args.seconds.get(), &stop)
        });
        stop.cancel();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))?;
        report_result
    })?;

    ensure!(bank.is_balanced()?, "the total balance differs from the initial total");
    writeln!(
        stdout(),
        "\n{} calls, no errors, and the total balance is unchanged.",
        call_count.into_inner()
    )?;
    writeln!(stdout(), "db.stats(): {}", db.stats())?;
    db.close();
    sharing::compare_read_rates(&schema.name, args.threads.get(), interrupt)
}

/// Prints one line per `REPORT_INTERVAL`, with a `#` for each thread that is waiting for a
/// connection.
fn print_stats(db: &Db, call_count: &AtomicU64, seconds: u32, stop: &Cancel) -> Result<()> {
    writeln!(stdout(), "  calls/s  open  in use  idle  waits  wait time  waiting now")?;
    for _ in 0..seconds.saturating_mul(REPORTS_PER_SECOND) {
        let (start, previous_call_count, before) =
            (Instant::now(), call_count.load(Relaxed), db.stats());
        ensure!(!stop.wait_timeout(REPORT_INTERVAL), "a thread failed");

        let (stats, waiting) = (db.stats().since(&before), db.metrics().waiting);
        let rate =
            (call_count.load(Relaxed) - previous_call_count) as f64 / start.elapsed().as_secs_f64();
        writeln!(
            stdout(),
            "{rate:9.0} {:5} {:7} {:5} {:6} {:7} ms  {waiting:2} {}",
            stats.open_connections,
            stats.in_use,
            stats.idle,
            stats.wait_count,
            stats.wait_duration.as_millis(),
            console::style("#".repeat(waiting.min(32))).red(),
        )?;
    }
    Ok(())
}
