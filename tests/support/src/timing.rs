//! Waiting for a condition, and timing a call.

use std::thread;
use std::time::{Duration, Instant};

/// Only a failing test reaches this timeout, so it is long enough for a heavily loaded machine.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Polls until `condition` is true. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    let mut interval = Duration::from_millis(1);
    while !condition() {
        assert!(
            start.elapsed() < WAIT_TIMEOUT,
            "timed out after {WAIT_TIMEOUT:?} waiting until {description}"
        );
        thread::sleep(interval);
        interval = MAX_POLL_INTERVAL.min(interval * 2);
    }
}

pub fn measure_duration<T>(operation: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (operation(), start.elapsed())
}
