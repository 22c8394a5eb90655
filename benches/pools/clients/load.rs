//! Generates load from threads or tasks, under the commands that `process` describes.

use std::convert::Infallible;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{array, io, process, thread};

use futures_util::future::try_join_all;
use tokio::runtime::Runtime;

use super::Result;
use crate::case::Job;
use crate::workload::{ID_COUNT, Workload};

static STOP_REQUESTED: AtomicBool = AtomicBool::new(false);

type SharingSource = Box<dyn Fn() -> [u64; 3] + Send + Sync>;

/// Returns the total shared statements, batches and fallbacks. Unset if the job has no single `Db`.
pub static SHARING_SOURCE: OnceLock<SharingSource> = OnceLock::new();

/// A job returns only if it fails to start.
pub type RunResult = Result<Infallible>;

/// Runs `call` with successive ids on `job.threads` threads. Latency excludes dropping its result.
pub fn run_on_threads<T>(job: &Job, call: impl Fn(i32) -> Result<T> + Sync) -> RunResult {
    // The threads are reused across samples, so that spawning them is not measured.
    let start = Barrier::new(job.threads + 1);
    let (finished, worker_stats) = mpsc::channel();
    thread::scope(|scope| {
        for worker in 0..job.threads {
            let (start, finished, call) = (&start, &finished, &call);
            scope.spawn(move || {
                loop {
                    start.wait();
                    let mut stats = WorkerStats::new(job, worker);
                    while let Some(id) = stats.begin_call() {
                        stats.end_call(call(id));
                    }
                    finished.send(stats).expect("the main thread is listening");
                }
            });
        }
        run_command_loop(|duration| {
            start.wait();
            request_stop_after(duration);
            worker_stats.iter().take(job.threads).collect()
        })
    })
}

/// Like `run_on_threads`, with one task instead of each thread.
pub fn run_on_tasks<F>(
    job: &Job,
    runtime: &Runtime,
    call: impl Fn(i32) -> F + Send + Sync + 'static,
) -> RunResult
where
    F: Future<Output = Result> + Send,
{
    let call = Arc::new(call);
    let spawn = |worker| {
        let (call, mut stats) = (Arc::clone(&call), WorkerStats::new(job, worker));
        runtime.spawn(async move {
            while let Some(id) = stats.begin_call() {
                stats.end_call(call(id).await);
            }
            stats
        })
    };
    run_command_loop(|duration| {
        let tasks: Vec<_> = (0..job.threads).map(spawn).collect();
        request_stop_after(duration);
        runtime.block_on(try_join_all(tasks)).expect("the tasks finish")
    })
}

fn request_stop_after(duration: Duration) {
    thread::sleep(duration);
    STOP_REQUESTED.store(true, Ordering::Relaxed);
}

fn run_command_loop(run_sample: impl Fn(Duration) -> Vec<WorkerStats>) -> ! {
    println!("{}", process::id());
    let mut worker_stats = Vec::<WorkerStats>::new();
    let mut previous_totals = [0; 3];
    for command in io::stdin().lines() {
        let command = command.expect("read a command");
        if command == "latencies" {
            print_latencies(worker_stats.iter().flat_map(|stats| &stats.latencies));
        } else if command == "subset-latencies" {
            print_latencies(worker_stats.iter().flat_map(|stats| &stats.subset_latencies));
        } else if command == "sharing" {
            let totals = SHARING_SOURCE.get().map_or([0; 3], |read_totals| read_totals());
            let [statements, batches, fallbacks] =
                array::from_fn(|index| totals[index] - previous_totals[index]);
            println!("{statements} {batches} {fallbacks}");
            previous_totals = totals;
        } else {
            STOP_REQUESTED.store(false, Ordering::Relaxed);
            let started = Instant::now();
            worker_stats = run_sample(Duration::from_nanos(
                command.parse().expect("a sample duration in nanoseconds"),
            ));
            let elapsed = started.elapsed().as_nanos();
            println!("{} {elapsed}", worker_stats.iter().map(|stats| stats.calls).sum::<u64>());
        }
    }
    process::exit(0)
}

fn print_latencies<'a>(latencies: impl Iterator<Item = &'a Duration>) {
    println!("{}", latencies.map(|time| format!("{} ", time.as_nanos())).collect::<String>());
}

/// One worker's calls in one sample.
struct WorkerStats {
    workload: Workload,
    id: i32,
    calls: u64,
    /// False for the empty checkout, which costs about as much as reading the clock.
    records_latency: bool,
    call_started: Option<Instant>,
    latencies: Vec<Duration>,
    subset_latencies: Vec<Duration>,
}

impl WorkerStats {
    /// Workers start at evenly spaced ids, so that they rarely update the same row.
    fn new(job: &Job, worker: usize) -> WorkerStats {
        let id = worker as i32 * ID_COUNT / job.threads as i32;
        let records_latency = job.workload != Workload::Checkout;
        WorkerStats {
            workload: job.workload,
            id,
            calls: 0,
            records_latency,
            call_started: None,
            latencies: Vec::new(),
            subset_latencies: Vec::new(),
        }
    }

    /// Returns the id for the next call, or `None` once stopped. Each worker makes at least one call.
    #[inline]
    fn begin_call(&mut self) -> Option<i32> {
        if self.calls > 0 && STOP_REQUESTED.load(Ordering::Relaxed) {
            return None;
        }
        self.id = if self.id == ID_COUNT { 1 } else { self.id + 1 };
        self.call_started = self.records_latency.then(Instant::now);
        Some(self.id)
    }

    #[inline]
    fn end_call<T>(&mut self, result: Result<T>) {
        if let Some(started) = self.call_started {
            let latency = started.elapsed();
            self.latencies.push(latency);
            if self.workload.is_in_subset(self.id) {
                self.subset_latencies.push(latency);
            }
        }
        self.calls += 1;
        black_box(&result.expect("a call failed"));
    }
}
