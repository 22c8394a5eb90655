//! A rolling histogram of durations.

use std::time::Duration;

use hdrhistogram::Histogram;

use super::Percentiles;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
const WINDOW_NANOS: u64 = 30 * NANOS_PER_SECOND;
const MAX_MICROS: u64 = 3_600_000_000;

/// The samples of the current and previous windows. All-time percentiles would not track changes.
#[derive(Clone)]
pub(crate) struct RollingHistogram {
    current: Histogram<u32>,
    previous: Histogram<u32>,
    /// Zero-duration samples that belong to `current`. Most acquires record zero, and a counter is
    /// faster than the histogram.
    zero_count: u32,
    window_end: u64,
    /// All samples since the pool was created, except those in `zero_count`.
    #[cfg(feature = "prometheus")]
    totals: super::Buckets,
}

impl Default for RollingHistogram {
    fn default() -> RollingHistogram {
        let empty = Histogram::new_with_max(MAX_MICROS, 2).expect("the bounds are valid");
        RollingHistogram {
            current: empty.clone(),
            previous: empty,
            zero_count: 0,
            window_end: 0,
            #[cfg(feature = "prometheus")]
            totals: super::Buckets::default(),
        }
    }
}

impl RollingHistogram {
    #[inline]
    pub(crate) fn record(&mut self, start: u64, now: u64) {
        if now >= self.window_end {
            self.rotate(now);
        }
        match now.saturating_sub(start) / 1_000 {
            0 => self.zero_count = self.zero_count.saturating_add(1),
            micros => self.record_samples(micros, 1),
        }
    }

    fn record_samples(&mut self, micros: u64, count: u32) {
        self.current.saturating_record_n(micros, count);
        #[cfg(feature = "prometheus")]
        self.totals.record(micros, count.into());
    }

    /// Returns all samples since the pool was created.
    #[cfg(feature = "prometheus")]
    pub(crate) fn into_totals(mut self) -> super::Buckets {
        self.flush_zero_count();
        self.totals
    }

    fn flush_zero_count(&mut self) {
        if self.zero_count > 0 {
            let count = std::mem::take(&mut self.zero_count);
            self.record_samples(0, count);
        }
    }

    #[cold]
    fn rotate(&mut self, now: u64) {
        self.flush_zero_count();
        std::mem::swap(&mut self.current, &mut self.previous);
        self.current.reset();
        self.window_end += WINDOW_NANOS;
        if now >= self.window_end {
            self.previous.reset();
            self.window_end = now + WINDOW_NANOS;
        }
    }

    /// Consumes a copy of the histogram, so that percentiles are computed outside the pool's lock.
    pub(crate) fn into_percentiles(mut self, now: u64) -> Percentiles {
        if now >= self.window_end {
            self.rotate(now);
        }
        self.flush_zero_count();
        self.current += &self.previous;
        let at = |quantile| Duration::from_micros(self.current.value_at_quantile(quantile));
        Percentiles { count: self.current.len(), p50: at(0.5), p95: at(0.95), p99: at(0.99) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_exclude_samples_older_than_two_windows() {
        let mut histogram = RollingHistogram::default();
        let start = 100 * NANOS_PER_SECOND;
        for micros in 1..=100 {
            histogram.record(start - micros * 1_000, start);
        }

        let recent = histogram.clone().into_percentiles(start + 45 * NANOS_PER_SECOND);
        assert_eq!(recent.count, 100);
        assert_eq!([recent.p50, recent.p95, recent.p99], [50, 95, 99].map(Duration::from_micros));
        assert_eq!(
            histogram.into_percentiles(start + 61 * NANOS_PER_SECOND),
            Percentiles::default()
        );
    }
}
