//! Workloads that demonstrate correct and incorrect use of a pool.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use millpond::{Cancel, Db, ErrorKind};

const BURST_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// Steady traffic
    Steady,
    /// Eight times as many threads
    #[value(alias = "rush")]
    HighLoad,
    /// Bursts, with set_max_idle_conns(1)
    Bursts,
    /// Two connections are leaked
    Leak,
    /// A transaction is left open
    OpenTransaction,
}

impl Scenario {
    pub fn describe(self) -> String {
        let value = self.to_possible_value();
        value.and_then(|value| value.get_help().map(ToString::to_string)).unwrap_or_default()
    }
}

#[derive(clap::Args)]
pub struct Load {
    /// The statement that the threads run
    #[arg(long, default_value = "SELECT pg_sleep(0.03)")]
    pub query: String,
    /// The number of threads for steady traffic
    #[arg(long, default_value = "5")]
    threads: u16,
    /// The mean delay between a thread's statements
    #[arg(long, default_value = "20")]
    pause_ms: u32,
}

impl Load {
    /// Runs `scenario` until `monitor` returns. `monitor` receives a function that returns whether
    /// a worker has failed.
    pub fn run_scenario(
        &self,
        scenario: Scenario,
        db: &Db,
        monitor: impl FnOnce(&dyn Fn() -> bool) -> Result<()>,
    ) -> Result<()> {
        let (start, stop) = (Instant::now(), Cancel::new());
        db.set_max_idle_conns(if scenario == Scenario::Bursts { 1 } else { usize::MAX });
        let thread_count =
            usize::from(self.threads) * if scenario == Scenario::HighLoad { 8 } else { 1 };
        let db = db.with_cancel(&stop);
        let run_worker = |index| {
            let result = match (scenario, index) {
                (Scenario::Leak, 0 | 1) => leak_connection(&db, &stop),
                (Scenario::OpenTransaction, 0) => leave_transaction_open(&db, &stop),
                _ => self.run_queries(&db, scenario, start),
            };
            stop.cancel();
            result.or_else(|error| match error.kind() {
                ErrorKind::Cancelled => Ok(()),
                _ => Err(error),
            })
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                (0..thread_count).map(|index| scope.spawn(move || run_worker(index))).collect();
            let monitor_result = monitor(&|| stop.is_cancelled());
            stop.cancel();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))?;
            monitor_result
        })
    }

    /// Runs until `db` is cancelled.
    fn run_queries(&self, db: &Db, scenario: Scenario, start: Instant) -> millpond::Result<()> {
        loop {
            // Pool exhaustion is a condition to display, so continue after a wait timeout.
            if let Err(error) = db.execute(&self.query, &[])
                && error.kind() != ErrorKind::WaitTimeout
            {
                return Err(error);
            }
            thread::sleep(match scenario {
                Scenario::Bursts => {
                    let intervals = start.elapsed().div_duration_f64(BURST_INTERVAL);
                    BURST_INTERVAL.mul_f64(1.0 - intervals.fract())
                }
                _ => Duration::from_millis(fastrand::u64(..=2 * u64::from(self.pause_ms))),
            });
        }
    }
}

fn leak_connection(db: &Db, stop: &Cancel) -> millpond::Result<()> {
    let _leaked = db.conn()?;
    wait_until_cancelled(stop);
    Ok(())
}

fn leave_transaction_open(db: &Db, stop: &Cancel) -> millpond::Result<()> {
    let mut tx = db.begin()?;
    tx.execute("SELECT 'and now for a slow call to another service'", &[])?;
    wait_until_cancelled(stop);
    tx.rollback()
}

fn wait_until_cancelled(stop: &Cancel) {
    stop.wait_timeout(Duration::MAX);
}
