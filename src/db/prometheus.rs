//! Exports pool statistics to Prometheus, with the metric names of the Go client.

use std::fmt;
use std::sync::Arc;

use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use r2d2::ManageConnection;

use super::Db;
use crate::pool::Pool;
use crate::telemetry::{Buckets, DbStats, Metrics};

type MetricDescriptor<T> = (&'static str, &'static str, fn(&DbStats, &Metrics) -> T);

#[rustfmt::skip]
const GAUGES: &[MetricDescriptor<usize>] = &[
    ("go_sql_max_open_connections", "Maximum number of open connections; 0 means unlimited.", |s, _| s.max_open_connections),
    ("go_sql_open_connections", "Connections in use or idle.", |s, _| s.open_connections),
    ("go_sql_in_use_connections", "Connections in use.", |s, _| s.in_use),
    ("go_sql_idle_connections", "Idle connections.", |s, _| s.idle),
    ("millpond_waiting", "Callers in the wait queue.", |_, m| m.waiting),
];

/// The encoder adds `_total` to these names.
#[rustfmt::skip]
const COUNTERS: &[MetricDescriptor<u64>] = &[
    ("go_sql_wait_count", "Callers that had to queue.", |s, _| s.wait_count),
    ("go_sql_max_idle_closed", "Connections closed because the idle list was full.", |s, _| s.max_idle_closed),
    ("go_sql_max_idle_time_closed", "Connections closed at the maximum idle time.", |s, _| s.max_idle_time_closed),
    ("go_sql_max_lifetime_closed", "Connections closed at the maximum lifetime.", |s, _| s.max_lifetime_closed),
    ("millpond_wait_timeouts", "Callers that timed out acquiring a connection.", |_, m| m.wait_timeouts),
    ("millpond_overload_refusals", "Callers rejected because the wait queue was full.", |_, m| m.overload_refusals),
    ("millpond_dials", "Successful connection attempts.", |_, m| m.dials),
    ("millpond_failed_dials", "Failed connection attempts.", |_, m| m.failed_dials),
    ("millpond_broken_connections", "Connections that failed or could not be reset.", |_, m| m.broken_connections),
];

/// The counters that only a `Db` has.
#[rustfmt::skip]
const STATEMENT_COUNTERS: &[MetricDescriptor<u64>] = &[
    ("millpond_statement_timeouts", "Statements cancelled by a timeout.", |_, m| m.statement_timeouts),
    ("millpond_retries", "Retries of statements and transactions.", |_, m| m.retries),
    ("millpond_resets", "Sessions reset on release.", |_, m| m.resets),
    ("millpond_leaked_transactions", "Open transactions rolled back on release.", |_, m| m.leaked_transactions),
    ("millpond_cache_hits", "Statements whose description was cached.", |_, m| m.cache_hits),
    ("millpond_cache_misses", "Statements that the server had to describe.", |_, m| m.cache_misses),
    ("millpond_shared_statements", "Reads answered in a shared batch.", |_, m| m.shared_statements),
    ("millpond_shared_batches", "Shared batches that succeeded.", |_, m| m.shared_batches),
    ("millpond_shared_fallbacks", "Shared batches whose reads had to run alone.", |_, m| m.shared_fallbacks),
];

/// In the order of [`Snapshot::pool_times`].
const POOL_HISTOGRAMS: [(&str, &str); 3] = [
    ("millpond_wait_seconds", "Time in the wait queue; zero for an acquire that did not queue."),
    ("millpond_hold_seconds", "Duration of leases."),
    ("millpond_connect_seconds", "Duration of successful connection attempts."),
];

/// A `prometheus-client` collector for one or more pools, from [`Db::collector`] or
/// [`Pool::collector`].
///
/// It exports Go's nine `go_sql_*` series, so existing dashboards work, the counters of [`Metrics`]
/// as `millpond_*`, and histograms of wait, hold, connect and statement time.
/// It reads the pools only during a scrape, and keeps them open until it is dropped.
///
/// ```
/// use millpond::prometheus_client::{encoding::text, registry::Registry};
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut registry = Registry::default();
/// registry.register_collector(Box::new(db.collector("shop")));
///
/// let mut page = String::new();
/// text::encode(&mut page, &registry)?;
/// assert!(page.contains("go_sql_max_open_connections{db_name=\"shop\"} 10"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Collector {
    pools: Vec<(String, Arc<dyn MetricSource>)>,
}

impl Db {
    /// Returns a Prometheus collector that labels this pool's metrics with `db_name`.
    pub fn collector(&self, db_name: &str) -> Collector {
        Collector { pools: Vec::new() }.and(self, db_name)
    }
}

impl<M: ManageConnection> Pool<M> {
    /// Returns a Prometheus collector that labels this pool's metrics with `db_name`. It has no
    /// metrics about statements or sessions.
    pub fn collector(&self, db_name: &str) -> Collector {
        Collector { pools: Vec::new() }.and_pool(self, db_name)
    }
}

impl Collector {
    /// Adds another pool. Use one collector for all pools of a registry, so that each metric is
    /// described only once.
    #[must_use]
    pub fn and(mut self, db: &Db, db_name: &str) -> Collector {
        self.pools.push((db_name.to_owned(), Arc::new(db.clone())));
        self
    }

    /// Like [`and`](Collector::and), for a generic [`Pool`].
    #[must_use]
    pub fn and_pool(mut self, pool: &Pool<impl ManageConnection>, db_name: &str) -> Collector {
        self.pools.push((db_name.to_owned(), Arc::new(pool.clone())));
        self
    }

    /// Renders a complete `/metrics` response in the OpenMetrics text format, for a program without
    /// its own registry.
    pub fn render(&self) -> String {
        let (mut registry, mut page) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self.clone()));
        text::encode(&mut page, &registry).expect("writing to a String cannot fail");
        page
    }
}

impl prometheus_client::collector::Collector for Collector {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let pools = self.pools.iter().map(|(name, pool)| (name.as_str(), pool.take_snapshot()));
        let mut scrape = Scrape { encoder, pools: pools.collect() };
        for (name, help, read) in GAUGES {
            scrape.encode_metric(name, help, |pool| {
                let count = read(&pool.stats, &pool.metrics);
                Some(ConstGauge::new(i64::try_from(count).unwrap_or(i64::MAX)))
            })?;
        }
        for (counters, needs_db) in [(COUNTERS, false), (STATEMENT_COUNTERS, true)] {
            for (name, help, read) in counters {
                scrape.encode_metric(name, help, |pool| {
                    (!needs_db || pool.statement_time.is_some())
                        .then(|| ConstCounter::new(read(&pool.stats, &pool.metrics)))
                })?;
            }
        }
        let (name, help) = ("go_sql_wait_duration_seconds", "The total time spent in the queue.");
        scrape.encode_metric(name, help, |pool| {
            Some(ConstCounter::new(pool.stats.wait_duration.as_secs_f64()))
        })?;
        for (index, (name, help)) in POOL_HISTOGRAMS.into_iter().enumerate() {
            scrape.encode_metric(name, help, |pool| Some(pool.pool_times[index]))?;
        }
        let help = "Duration of statements, scripts and bulk calls, without the wait.";
        scrape.encode_metric("millpond_statement_seconds", help, |pool| pool.statement_time)
    }
}

impl EncodeMetric for Buckets {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        let buckets = self.to_vec();
        encoder.encode_histogram::<NoLabelSet>(self.sum_seconds(), self.count(), &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

struct Snapshot {
    stats: DbStats,
    metrics: Metrics,
    /// Wait, hold and connect time.
    pool_times: [Buckets; 3],
    /// `None` for a generic pool.
    statement_time: Option<Buckets>,
}

trait MetricSource: fmt::Debug + Send + Sync {
    fn take_snapshot(&self) -> Snapshot;
}

impl<M: ManageConnection> MetricSource for Pool<M> {
    fn take_snapshot(&self) -> Snapshot {
        let (metrics, pool_times) = self.read_totals();
        Snapshot { stats: self.stats(), metrics, pool_times, statement_time: None }
    }
}

impl MetricSource for Db {
    fn take_snapshot(&self) -> Snapshot {
        let (pool, counters) = (self.pool.take_snapshot(), &self.pool.manager().shared.counters);
        let statement_time = Some(counters.statement_time.load());
        Snapshot { metrics: counters.add_to(pool.metrics), statement_time, ..pool }
    }
}

/// The encoder and one snapshot of each pool.
struct Scrape<'a, 'b> {
    encoder: DescriptorEncoder<'a>,
    pools: Vec<(&'b str, Snapshot)>,
}

impl Scrape<'_, '_> {
    /// Encodes the metric `name` for every pool for which `read` returns a value.
    fn encode_metric<M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        read: impl Fn(&Snapshot) -> Option<M>,
    ) -> fmt::Result {
        let series: Vec<(&str, M)> =
            self.pools.iter().filter_map(|(db_name, pool)| Some((*db_name, read(pool)?))).collect();
        let Some((_, first)) = series.first() else { return Ok(()) };
        let mut family = self.encoder.encode_descriptor(name, help, None, first.metric_type())?;
        for (db_name, value) in series {
            value.encode(family.encode_family(&[("db_name", db_name)])?)?;
        }
        Ok(())
    }
}
