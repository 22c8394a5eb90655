//! The demo: enqueues jobs, abandons one as a crashed worker would, and checks the payments.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use millpond::Cancel;

use crate::queue::Queue;
use crate::{Args, serve};

const JOB_COUNT: i64 = 200;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

pub fn run(queue: &Queue, args: &Args, interrupt: &Cancel) -> Result<()> {
    enqueue_jobs(queue, 1)?;
    queue.claim_job()?;
    println!("job 1 is claimed by a worker that has crashed");
    let stop = Cancel::new();
    thread::scope(|scope| {
        let server = scope.spawn(|| serve(queue, args, &stop));
        let result = run_jobs(queue, || server.is_finished() || interrupt.is_cancelled());
        stop.cancel();
        server.join().expect("the server panicked").and(result)
    })
}

fn enqueue_jobs(queue: &Queue, count: i64) -> Result<u64> {
    let sql =
        format!("INSERT INTO {}.jobs (cents) SELECT generate_series(1, $1::bigint)", queue.schema);
    Ok(queue.db.execute(&sql, &[&count])?)
}

fn run_jobs(queue: &Queue, has_stopped: impl Fn() -> bool) -> Result<()> {
    enqueue_jobs(queue, JOB_COUNT - 1)?;
    let sql = format!("SELECT count(DISTINCT job_id), count(*) FROM {}.payments", queue.schema);
    loop {
        ensure!(!has_stopped(), "the demo was stopped before all jobs were done");
        let (job_count, payment_count): (i64, i64) = queue.db.query_one_as(&sql, &[])?;
        if job_count == JOB_COUNT {
            println!("{job_count} jobs made {payment_count} payments");
            return Ok(());
        }
        thread::sleep(PROGRESS_INTERVAL);
    }
}
