//! Detects executions that may have used a bad generic plan.
//!
//! After five executions of a prepared statement, the server may switch to a plan that ignores the
//! parameter values and is far slower for some of them. Parsing the statement again forces a custom
//! plan. After a slow execution the statement is therefore parsed each time, until that has cost
//! about as much as the slow execution did.

use std::time::Duration;

/// An estimate of the cost of parsing and planning a simple statement.
const REPARSE_COST: Duration = Duration::from_micros(20);

const MAX_REPARSE_COUNT: u32 = 10_000;

/// Bounds on the time, beyond the fastest round trip, above which an execution is slow.
const MIN_SLOW_THRESHOLD: Duration = Duration::from_millis(2);
const MAX_SLOW_THRESHOLD: Duration = Duration::from_millis(10);

/// The times from sending a batch to its first response, on one connection.
#[derive(Default)]
pub(super) struct LatencyTracker {
    minimum: Option<Duration>,
    /// A moving average of the time beyond `minimum`.
    average_excess: Duration,
    last_excess: Duration,
}

impl LatencyTracker {
    /// The fastest round trip so far.
    pub(super) fn minimum(&self) -> Duration {
        self.minimum.unwrap_or_default()
    }

    /// How much longer than that the last batch took.
    pub(super) fn last_excess(&self) -> Duration {
        self.last_excess
    }

    /// Records one batch. Returns the number of executions for which to parse its statement again.
    #[inline]
    pub(super) fn record(&mut self, latency: Duration) -> u32 {
        let minimum =
            *self.minimum.insert(self.minimum.map_or(latency, |known| known.min(latency)));
        let excess = latency - minimum;
        self.last_excess = excess;
        let threshold = (self.average_excess * 8).clamp(MIN_SLOW_THRESHOLD, MAX_SLOW_THRESHOLD);
        self.average_excess = (self.average_excess * 15 + excess.min(threshold)) / 16;
        if excess <= threshold {
            return 0;
        }
        (excess.div_duration_f32(REPARSE_COST) as u32).min(MAX_REPARSE_COUNT)
    }
}
