//! Read-only snapshots of the pool state.

use std::fmt;
use std::time::Duration;

use super::{LeaseRecord, Limits, PoolState};
use crate::pool::clock::{self, Nanos};
use crate::telemetry::{DbStats, Loan, Metrics, RollingHistogram};

/// The maximum number of leases listed in an error message, oldest first.
const MAX_LISTED_LEASES: usize = 100;

/// The pool state for an error message. It is copied under the lock and formatted after unlocking.
pub(in crate::pool) struct PoolSnapshot {
    stats: DbStats,
    waiting: usize,
    last_connect_error: Option<(String, Duration)>,
    leases: Vec<Loan>,
}

impl LeaseRecord {
    pub(super) fn to_loan(&self, now: Nanos) -> Loan {
        let held = clock::elapsed_between(self.since, now);
        Loan { location: self.site.location, thread: self.site.thread, held }
    }
}

impl<C, W> PoolState<C, W> {
    pub(in crate::pool) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(in crate::pool) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(in crate::pool) fn stats(&self) -> DbStats {
        let max_open = self.limits.max_open;
        DbStats {
            max_open_connections: if max_open == usize::MAX { 0 } else { max_open },
            open_connections: self.open,
            in_use: self.open - self.idle.len(),
            idle: self.idle.len(),
            ..self.stats
        }
    }

    /// Returns the metrics without percentiles, and copies of the wait, hold and connect
    /// histograms.
    pub(in crate::pool) fn metrics(&self) -> (Metrics, [RollingHistogram; 3]) {
        let metrics = Metrics { waiting: self.queue.queued_count(), ..self.metrics };
        (
            metrics,
            [&self.wait_time, &self.hold_time, &self.connect_time].map(RollingHistogram::clone),
        )
    }

    /// Returns the active leases, oldest first.
    pub(in crate::pool) fn loans(&self, now: Nanos) -> Vec<Loan> {
        let mut loans: Vec<Loan> =
            self.leases.iter().map(|(_, record)| record.to_loan(now)).collect();
        loans.sort_by_key(|lease| std::cmp::Reverse(lease.held));
        loans
    }

    pub(in crate::pool) fn take_snapshot(&self, now: Nanos) -> PoolSnapshot {
        let last_error = self.connect_state.last_error.clone();
        PoolSnapshot {
            stats: self.stats(),
            waiting: self.queue.queued_count(),
            last_connect_error: last_error
                .map(|(error, at)| (error, clock::elapsed_between(at, now))),
            leases: self.loans(now),
        }
    }
}

impl fmt::Display for PoolSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DbStats { open_connections, in_use, idle, .. } = self.stats;
        match self.stats.max_open_connections {
            0 => write!(f, "{open_connections} open with no limit")?,
            max => write!(f, "{open_connections} of {max} open")?,
        }
        write!(f, ", {in_use} in use, {idle} idle, {} waiting", self.waiting)?;
        if in_use > self.leases.len() {
            write!(
                f,
                "; {} being opened, checked, closed or handed off",
                in_use - self.leases.len()
            )?;
        }
        if let Some((error, age)) = &self.last_connect_error {
            write!(f, "; last connection error, {age:.1?} ago: {error}")?;
        }
        for (index, lease) in self.leases.iter().take(MAX_LISTED_LEASES).enumerate() {
            write!(f, "{} {lease}", if index == 0 { "; held by" } else { "," })?;
        }
        if self.leases.len() > MAX_LISTED_LEASES {
            write!(f, " and {} more", self.leases.len() - MAX_LISTED_LEASES)?;
        }
        let this_thread = std::thread::current().id();
        if let Some(own_lease) = self.leases.iter().find(|lease| lease.thread == this_thread) {
            write!(f, "; possible deadlock: this thread already holds a connection ({own_lease})")?;
        }
        Ok(())
    }
}
