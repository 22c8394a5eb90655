//! Cumulative histograms with fixed buckets, which can be added up across processes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The inclusive upper bounds, in microseconds. They include those that OpenTelemetry advises for
/// `db.client.operation.duration`. One more bucket has no bound.
#[rustfmt::skip]
const BOUNDS: [u64; 18] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000, 60_000_000,
];

const BUCKET_COUNT: usize = BOUNDS.len() + 1;

#[inline]
fn find_bucket(micros: u64) -> usize {
    BOUNDS.iter().take_while(|&&bound| bound < micros).count()
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Buckets {
    counts: [u64; BUCKET_COUNT],
    sum_micros: u64,
}

impl Buckets {
    /// Adds `count` samples of `micros` each.
    #[inline]
    pub(super) fn record(&mut self, micros: u64, count: u64) {
        self.counts[find_bucket(micros)] += count;
        self.sum_micros = self.sum_micros.wrapping_add(micros * count);
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub(crate) fn sum_seconds(&self) -> f64 {
        to_seconds(self.sum_micros)
    }

    /// Returns each bucket's upper bound in seconds, and its own number of samples.
    pub(crate) fn to_vec(self) -> Vec<(f64, u64)> {
        BOUNDS.map(to_seconds).into_iter().chain([f64::INFINITY]).zip(self.counts).collect()
    }
}

fn to_seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

/// [`Buckets`] that any thread can add to without a lock.
#[derive(Default)]
pub(crate) struct AtomicBuckets {
    sum_micros: AtomicU64,
    counts: [AtomicU64; BUCKET_COUNT],
}

impl AtomicBuckets {
    #[inline]
    pub(crate) fn record(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.counts[find_bucket(micros)].fetch_add(1, Ordering::Relaxed);
        self.sum_micros.fetch_add(micros, Ordering::Relaxed);
    }

    pub(crate) fn load(&self) -> Buckets {
        let load = |value: &AtomicU64| value.load(Ordering::Relaxed);
        Buckets { counts: self.counts.each_ref().map(load), sum_micros: load(&self.sum_micros) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bucket_includes_its_upper_bound_and_last_bucket_has_none() {
        let histogram = AtomicBuckets::default();
        for micros in [0, 100, 101, 60_000_000, 60_000_001] {
            histogram.record(Duration::from_micros(micros));
        }

        let buckets = histogram.load();
        let used: Vec<_> = buckets.to_vec().into_iter().filter(|(_, count)| *count > 0).collect();
        assert_eq!(used, [(0.0001, 2), (0.00025, 1), (60.0, 1), (f64::INFINITY, 1)]);
        assert_eq!((buckets.count(), buckets.sum_seconds()), (5, 120.000_202));
    }
}
