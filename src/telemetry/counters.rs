//! The counters of statements and sessions that all connections of a `Db` share.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Metrics;

#[derive(Default)]
pub(crate) struct StatementCounters {
    pub(crate) statement_timeouts: Counter,
    pub(crate) retries: Counter,
    pub(crate) resets: Counter,
    pub(crate) leaked_transactions: Counter,
    pub(crate) cache_hits: Counter,
    pub(crate) cache_misses: Counter,
    pub(crate) shared_statements: Counter,
    pub(crate) shared_batches: Counter,
    pub(crate) shared_fallbacks: Counter,
    #[cfg(feature = "prometheus")]
    pub(crate) statement_time: super::buckets::AtomicBuckets,
}

impl StatementCounters {
    /// Returns `pool_metrics` with the fields that these counters provide.
    pub(crate) fn add_to(&self, pool_metrics: Metrics) -> Metrics {
        Metrics {
            statement_timeouts: self.statement_timeouts.get(),
            retries: self.retries.get(),
            resets: self.resets.get(),
            leaked_transactions: self.leaked_transactions.get(),
            cache_hits: self.cache_hits.get(),
            cache_misses: self.cache_misses.get(),
            shared_statements: self.shared_statements.get(),
            shared_batches: self.shared_batches.get(),
            shared_fallbacks: self.shared_fallbacks.get(),
            ..pool_metrics
        }
    }
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn increment(&self) {
        self.add(1);
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
