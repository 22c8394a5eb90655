//! The leader, which is one instance at a time, and requeues the jobs of crashed workers.

use std::time::{Duration, Instant};

use millpond::{Cancel, ErrorKind, LeaderLock, Result};

use crate::queue::Queue;
use crate::{CALL_TIMEOUT, RETRY_DELAY};

/// Competes for leadership until `stop`, again after each loss.
pub fn run(queue: &Queue, stale_after: Duration, stop: &Cancel) {
    let db = queue.db.with_cancel(stop);
    loop {
        match db
            .advisory_lock(queue.leader_key)
            .and_then(|lock| lead(queue, lock, stale_after, stop))
        {
            // A timeout is expected while another instance is the leader.
            Err(error) if !matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Cancelled) => {
                log::warn!("this instance is not the leader: {error}");
            }
            _ => {}
        }
        if stop.wait_timeout(RETRY_DELAY) {
            return;
        }
    }
}

fn lead(queue: &Queue, mut lock: LeaderLock, stale_after: Duration, stop: &Cancel) -> Result<()> {
    println!("this instance is the leader");
    loop {
        lock.set_deadline(Some(Instant::now() + CALL_TIMEOUT));
        // The statement runs through the guard, so it cannot start once the lock is lost.
        let job_count = queue.requeue_stale_jobs(&mut lock, stale_after)?;
        if job_count > 0 {
            println!("stale jobs requeued: {job_count}");
        }
        if stop.wait_timeout(stale_after / 2) {
            return lock.unlock();
        }
    }
}
