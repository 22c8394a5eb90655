//! How a verified read has behaved recently, which decides whether it may share a round trip.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A statement shares while its penalty is below this. Each good run subtracts one.
const MAX_SHARING_PENALTY: u32 = 200;

/// The number of good runs that a new statement needs.
const MIN_GOOD_RUN_COUNT: u32 = 2;

const UNKNOWN_COST: u32 = u32::MAX;

/// Below the limit, because on busy cores a single slow sample is usually noise. A statement stops
/// sharing if more than about one run in 150 is slow.
const SLOW_RUN_PENALTY: u32 = 150;

/// For the statement that made a shared batch fail.
const FAILURE_PENALTY: u32 = 2 * MAX_SHARING_PENALTY;

const MAX_PENALTY: u32 = 10 * MAX_SHARING_PENALTY;

const SLOW_RUN_THRESHOLD: Duration = Duration::from_millis(10);
const MAX_SHARED_COST: Duration = Duration::from_millis(1);
const MAX_SHARED_RESULT_BYTES: usize = 16 * 1024;

/// Concurrent updates may overwrite each other, which only loses a sample.
pub(crate) struct RunRecord {
    /// Saturates at `MIN_GOOD_RUN_COUNT`.
    good_run_count: AtomicU32,
    penalty: AtomicU32,
    /// The lower envelope of its time on the server, in microseconds. Scheduling delays only add
    /// to a sample, so the estimate falls immediately and rises slowly.
    cost: AtomicU32,
}

impl Default for RunRecord {
    fn default() -> RunRecord {
        RunRecord {
            good_run_count: AtomicU32::new(0),
            penalty: AtomicU32::new(0),
            cost: AtomicU32::new(UNKNOWN_COST),
        }
    }
}

impl RunRecord {
    #[inline]
    pub(crate) fn allows_sharing(&self) -> bool {
        self.good_run_count.load(Relaxed) >= MIN_GOOD_RUN_COUNT
            && self.penalty.load(Relaxed) < MAX_SHARING_PENALTY
            && self.cost() <= MAX_SHARED_COST
    }

    /// The expected time of one run on the server.
    #[inline]
    pub(crate) fn cost(&self) -> Duration {
        Duration::from_micros(self.cost.load(Relaxed).into())
    }

    #[inline]
    pub(crate) fn is_slow(server_time: Duration) -> bool {
        server_time > SLOW_RUN_THRESHOLD
    }

    /// Records a run that took `server_time` beyond the round trip and returned `result_bytes`.
    #[inline]
    pub(crate) fn record_run(&self, server_time: Duration, result_bytes: usize) {
        let cost = self.cost.load(Relaxed);
        let sample = u32::try_from(server_time.as_micros()).unwrap_or(u32::MAX);
        self.cost.store(sample.min(cost.saturating_add(cost / 8 + 1)), Relaxed);
        let is_large = result_bytes > MAX_SHARED_RESULT_BYTES;
        if is_large || RunRecord::is_slow(server_time) {
            // The first run includes planning and cold caches.
            if is_large || cost != UNKNOWN_COST {
                self.add_penalty(SLOW_RUN_PENALTY);
            }
            return;
        }
        let (penalty, run_count) = (self.penalty.load(Relaxed), self.good_run_count.load(Relaxed));
        if penalty > 0 {
            self.penalty.store(penalty - 1, Relaxed);
        }
        if run_count < MIN_GOOD_RUN_COUNT {
            self.good_run_count.store(run_count + 1, Relaxed);
        }
    }

    /// Records that a shared batch failed at this statement, or at an unknown one if not `is_certain`.
    pub(crate) fn record_batch_failure(&self, is_certain: bool) {
        self.add_penalty(if is_certain { FAILURE_PENALTY } else { SLOW_RUN_PENALTY });
    }

    fn add_penalty(&self, amount: u32) {
        self.penalty.store((self.penalty.load(Relaxed) + amount).min(MAX_PENALTY), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAST: Duration = Duration::from_micros(50);
    const SLOW: Duration = SLOW_RUN_THRESHOLD.saturating_mul(2);

    /// Records fast runs until `record` allows sharing, and returns their count.
    fn count_runs_until_shared(record: &RunRecord) -> u32 {
        let runs = (0..2 * MAX_PENALTY).take_while(|_| !record.allows_sharing());
        runs.map(|_| record.record_run(FAST, 0)).fold(0, |count, ()| count + 1)
    }

    fn create_sharing_record() -> RunRecord {
        let record = RunRecord::default();
        assert_eq!(count_runs_until_shared(&record), MIN_GOOD_RUN_COUNT);
        record
    }

    #[test]
    fn slow_first_run_adds_no_penalty() {
        let record = RunRecord::default();
        record.record_run(SLOW, 0);
        assert_eq!(count_runs_until_shared(&record), MIN_GOOD_RUN_COUNT);
        record.record_run(SLOW, 0);
        assert!(record.allows_sharing());
    }

    #[test]
    fn second_slow_or_large_run_stops_sharing_but_first_does_not() {
        for (server_time, result_bytes) in [(SLOW, 0), (FAST, MAX_SHARED_RESULT_BYTES + 1)] {
            let record = create_sharing_record();
            record.record_run(server_time, result_bytes);
            assert!(record.allows_sharing());
            record.record_run(server_time, result_bytes);
            assert!(!record.allows_sharing());
        }
    }

    #[test]
    fn rare_slow_runs_never_stop_sharing() {
        let record = create_sharing_record();
        for index in 0..10 * SLOW_RUN_PENALTY {
            record.record_run(if index % (SLOW_RUN_PENALTY + 1) == 0 { SLOW } else { FAST }, 0);
            assert!(record.allows_sharing(), "after run {index}");
        }
    }

    #[test]
    fn batch_failure_stops_sharing_temporarily_only_if_certain() {
        let record = create_sharing_record();
        record.record_batch_failure(false);
        assert!(record.allows_sharing());

        let record = create_sharing_record();
        record.record_batch_failure(true);
        assert_eq!(count_runs_until_shared(&record), FAILURE_PENALTY - MAX_SHARING_PENALTY + 1);
    }

    #[test]
    fn recovery_after_many_failures_is_bounded() {
        let record = create_sharing_record();
        (0..1_000).for_each(|_| record.record_batch_failure(true));
        assert_eq!(count_runs_until_shared(&record), MAX_PENALTY - MAX_SHARING_PENALTY + 1);
    }

    #[test]
    fn cost_rises_slowly_and_falls_immediately() {
        let record = create_sharing_record();
        record.record_run(Duration::MAX, 0);
        assert!(record.cost() > FAST && record.cost() < FAST * 2);
        (0..100).for_each(|_| record.record_run(MAX_SHARED_COST * 2, 0));
        assert_eq!((record.cost(), record.allows_sharing()), (MAX_SHARED_COST * 2, false));
        record.record_run(FAST, 0);
        assert_eq!((record.cost(), record.allows_sharing()), (FAST, true));
    }
}
