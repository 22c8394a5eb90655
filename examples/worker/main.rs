//! A job queue in which each job's database effect is applied exactly once.
//!
//! `queue` has the tables and their SQL. `workers` runs jobs when a `Listener` announces them, and
//! `leader` requeues the jobs of crashed workers while it holds a `LeaderLock`.

mod demo;
mod leader;
mod queue;
mod workers;

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use example_support::{TemporarySchema, load_config, run_main};
use millpond::{Cancel, Db};
use queue::Queue;

/// Limits each database call, and so also the time that a shutdown takes.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// The delay after a database error.
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Runs the jobs in the server in DATABASE_URL until Ctrl-C or SIGTERM. Any number of instances can
/// share a queue. Without arguments, runs a demo in a temporary schema.
#[derive(Parser)]
#[command(after_help = "To enqueue a job: INSERT INTO <SCHEMA>.jobs (cents) VALUES (500)")]
struct Args {
    /// The schema of the queue, created if it is missing
    #[arg(long, default_value = "millpond_worker")]
    schema: String,
    /// The number of worker threads
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u16).range(1..))]
    workers: u16,
    /// The time that the simulated work of one job takes
    #[arg(long, default_value = "5")]
    job_ms: u64,
    /// The time after which the leader requeues a job that is still running
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u32).range(1..))]
    stale_ms: u32,
}

fn main() -> ExitCode {
    run_main(|interrupt| {
        let args = Args::parse();
        if std::env::args_os().len() > 1 {
            return serve(&open_queue(&args, &args.schema)?, &args, interrupt);
        }
        let schema = TemporarySchema::create("worker")?;
        demo::run(&open_queue(&args, &schema.name)?, &args, interrupt)
    })
}

fn open_queue(args: &Args, schema: &str) -> Result<Queue> {
    let db = Db::open_with(load_config()?.application_name("millpond worker"))?;
    // The listener and the leader lock each keep a connection.
    db.set_max_open_conns(usize::from(args.workers) + 2);
    Ok(Queue::set_up(db.with_timeout(CALL_TIMEOUT), schema)?)
}

/// Runs until `stop`, lets the jobs in progress finish, and then closes the pool.
fn serve(queue: &Queue, args: &Args, stop: &Cancel) -> Result<()> {
    // Only the waits use `stop`. The jobs do not, so that a shutdown does not interrupt them.
    let listener = queue.db.with_cancel(stop).listen(&[&queue.channel])?;
    println!("listening on channel {}", queue.channel);
    let job_count = thread::scope(|scope| {
        scope.spawn(|| leader::run(queue, Duration::from_millis(args.stale_ms.into()), stop));
        let job_duration = Duration::from_millis(args.job_ms);
        let result = workers::run(queue, &listener, args.workers.into(), job_duration, stop);
        stop.cancel();
        result
    })?;
    queue.db.close_and_wait(CALL_TIMEOUT)?;
    println!("stopped after completing {job_count} jobs");
    Ok(())
}
