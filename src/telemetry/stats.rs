//! Snapshots of statistics, metrics and leases.

use std::fmt;
use std::panic::Location;
use std::thread::ThreadId;
use std::time::Duration;

/// The nine fields of Go's `sql.DBStats`, with the same meanings.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let before = db.stats();
/// db.ping()?;
/// let change = db.stats().since(&before);
/// assert_eq!((change.open_connections, change.wait_count), (1, 0));
/// println!("{change}"); // open 1/10 (0 in use, 1 idle), 0 waits (0ns), closed: ...
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct DbStats {
    /// The maximum number of open connections; 0 means unlimited.
    pub max_open_connections: usize,
    /// Connections that are idle, acquired, being opened or being closed.
    pub open_connections: usize,
    /// Open connections that are not idle.
    pub in_use: usize,
    /// Connections available to be acquired.
    pub idle: usize,
    /// Callers that had to queue, counted when they are enqueued. A caller for which a connection
    /// is opened without queueing is not counted.
    pub wait_count: u64,
    /// The total duration of those waits. Each is added when it ends, whatever its result.
    pub wait_duration: Duration,
    /// Connections closed because the idle list was full.
    pub max_idle_closed: u64,
    /// Connections closed because they exceeded the maximum idle time.
    pub max_idle_time_closed: u64,
    /// Connections closed because they exceeded the maximum lifetime.
    pub max_lifetime_closed: u64,
}

impl DbStats {
    /// Returns the change since `earlier`: the five counters are differences, and the four gauges
    /// are those of `self`. Equivalent to `self - earlier`.
    #[must_use]
    pub fn since(&self, earlier: &DbStats) -> DbStats {
        DbStats {
            wait_count: self.wait_count.saturating_sub(earlier.wait_count),
            wait_duration: self.wait_duration.saturating_sub(earlier.wait_duration),
            max_idle_closed: self.max_idle_closed.saturating_sub(earlier.max_idle_closed),
            max_idle_time_closed: self
                .max_idle_time_closed
                .saturating_sub(earlier.max_idle_time_closed),
            max_lifetime_closed: self
                .max_lifetime_closed
                .saturating_sub(earlier.max_lifetime_closed),
            ..*self
        }
    }
}

impl std::ops::Sub for DbStats {
    type Output = DbStats;

    fn sub(self, earlier: DbStats) -> DbStats {
        self.since(&earlier)
    }
}

impl fmt::Display for DbStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "open {}", self.open_connections)?;
        if self.max_open_connections > 0 {
            write!(f, "/{}", self.max_open_connections)?;
        }
        write!(
            f,
            " ({} in use, {} idle), {} waits ({:.1?}), closed: {} max idle, {} idle time, {} lifetime",
            self.in_use,
            self.idle,
            self.wait_count,
            self.wait_duration,
            self.max_idle_closed,
            self.max_idle_time_closed,
            self.max_lifetime_closed,
        )
    }
}

/// Metrics in addition to Go's statistics. Counters are cumulative since the pool was created.
///
/// The statement and session counters are always zero for a generic [`Pool`](crate::Pool).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Metrics {
    /// Callers currently in the wait queue.
    pub waiting: usize,
    /// Callers that timed out before acquiring a connection.
    pub wait_timeouts: u64,
    /// Callers rejected because the wait queue was full.
    pub overload_refusals: u64,
    /// Successful connection attempts.
    pub dials: u64,
    /// Failed connection attempts.
    pub failed_dials: u64,
    /// Connections closed because they failed or their session could not be reset.
    pub broken_connections: u64,
    /// Statements cancelled by a deadline or by the server's `statement_timeout`.
    pub statement_timeouts: u64,
    /// Retries of statements and transactions.
    pub retries: u64,
    /// Leases that ended with a session reset.
    pub resets: u64,
    /// Transactions that were opened with raw SQL, left open, and rolled back on release.
    pub leaked_transactions: u64,
    /// Statements whose description was in the pool's cache.
    pub cache_hits: u64,
    /// Statements that the server had to describe.
    pub cache_misses: u64,
    /// Reads that were answered in a shared batch, including those of the sending threads.
    #[cfg_attr(feature = "serde", serde(default))]
    pub shared_statements: u64,
    /// Shared batches that succeeded.
    #[cfg_attr(feature = "serde", serde(default))]
    pub shared_batches: u64,
    /// Shared batches that failed or exceeded a limit, so that their reads ran alone.
    #[cfg_attr(feature = "serde", serde(default))]
    pub shared_fallbacks: u64,
    /// Time in the wait queue, over all recent acquires. An acquire that did not queue counts as
    /// zero.
    pub wait_time: Percentiles,
    /// The duration of recent leases.
    pub hold_time: Percentiles,
    /// The duration of recent successful connection attempts.
    pub connect_time: Percentiles,
}

/// Percentiles of a duration over the last 30 to 60 seconds, accurate to 1% or one microsecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Percentiles {
    /// The number of samples. If it is 0, the percentiles are zero.
    pub count: u64,
    /// The median.
    pub p50: Duration,
    /// The 95th percentile.
    pub p95: Duration,
    /// The 99th percentile.
    pub p99: Duration,
}

/// An active lease: a connection that has been acquired and not yet released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loan {
    /// The call site that acquired the connection.
    pub location: &'static Location<'static>,
    /// The thread that acquired the connection.
    pub thread: ThreadId,
    /// The time since the connection was acquired.
    pub held: Duration,
}

impl fmt::Display for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} for {:.1?}", self.location.file(), self.location.line(), self.held)
    }
}
