//! Exponential backoff between retries.

use std::time::Duration;

const DEFAULT_INITIAL_DELAY: Duration = Duration::from_millis(2);

/// A sequence of delays that double up to `max_delay`.
pub(crate) struct Backoff {
    base_delay: Duration,
    max_delay: Duration,
}

impl Backoff {
    pub(crate) const fn new(initial_delay: Duration, max_delay: Duration) -> Backoff {
        Backoff { base_delay: initial_delay, max_delay }
    }

    /// Creates a backoff whose initial delay is 2 ms.
    pub(crate) fn with_max(max_delay: Duration) -> Backoff {
        Backoff::new(DEFAULT_INITIAL_DELAY, max_delay)
    }

    /// Returns the next delay, randomly reduced by up to 50% to desynchronize competing callers.
    pub(crate) fn next_delay(&mut self) -> Duration {
        self.next_delay_with_jitter(fastrand::f64() / 2.0)
    }

    /// Returns the next delay reduced by the fraction `jitter`, which must be in `0.0..=1.0`.
    /// The result is deterministic.
    pub(crate) fn next_delay_with_jitter(&mut self, jitter: f64) -> Duration {
        let delay = self.base_delay - self.base_delay.mul_f64(jitter);
        self.base_delay = self.max_delay.min(self.base_delay.saturating_mul(2));
        delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_delays_double_up_to_max_and_lose_at_most_half() {
        fastrand::seed(1);
        let mut backoff = Backoff::with_max(Duration::from_millis(10));
        for base_delay in [2, 4, 8, 10, 10].map(Duration::from_millis) {
            let delay = backoff.next_delay();
            assert!((base_delay / 2..base_delay).contains(&delay), "{delay:?} of {base_delay:?}");
        }
    }
}
