//! The worker threads, which sleep until the listener reports an event.

use std::thread;
use std::time::Duration;

use millpond::crossbeam_channel::{self, Receiver};
use millpond::{Cancel, ErrorKind, Listener, Result};

use crate::RETRY_DELAY;
use crate::queue::Queue;

/// Runs `worker_count` workers until the listener ends, and returns how many jobs they completed.
pub fn run(
    queue: &Queue,
    listener: &Listener,
    worker_count: usize,
    job_duration: Duration,
    stop: &Cancel,
) -> Result<u64> {
    let (senders, receivers): (Vec<_>, Vec<_>) =
        (0..worker_count).map(|_| crossbeam_channel::bounded(1)).unzip();
    thread::scope(|scope| {
        let spawn_worker =
            |wakeups| scope.spawn(move || run_worker(queue, wakeups, job_duration, stop));
        let workers: Vec<_> = receivers.iter().map(spawn_worker).collect();
        let error = loop {
            match listener.recv() {
                // `Reconnected` and `Overflowed` mean the same as a notification: read the table.
                // If a worker's channel is full, its wakeup is already pending.
                Ok(_) => senders.iter().for_each(|sender| _ = sender.try_send(())),
                Err(error) => break error,
            }
        };
        drop(senders);
        let job_count =
            workers.into_iter().map(|worker| worker.join().expect("a worker panicked")).sum();
        if error.kind() == ErrorKind::Cancelled { Ok(job_count) } else { Err(error) }
    })
}

/// The listener is already subscribed, so a job is either found by a claim or announced after it.
fn run_worker(queue: &Queue, wakeups: &Receiver<()>, job_duration: Duration, stop: &Cancel) -> u64 {
    let mut job_count = 0;
    while !stop.is_cancelled() {
        let result = match queue.claim_job() {
            Ok(Some(job)) => {
                thread::sleep(job_duration);
                queue.complete_job(&job).map(|is_completed| job_count += u64::from(is_completed))
            }
            Ok(None) if wakeups.recv().is_ok() => Ok(()),
            Ok(None) => break,
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            log::warn!("a worker failed; the leader will requeue any job that it claimed: {error}");
            stop.wait_timeout(RETRY_DELAY);
        }
    }
    job_count
}
