//! A snapshot of pool statistics and the matching `pg_stat_activity` rows.

use std::time::{Duration, Instant};

use millpond::{Db, DbStats, FromRow, Loan, Metrics, Result, RowRef};

const SESSIONS_QUERY: &str = "
    SELECT CASE WHEN wait_event_type = 'Lock' THEN 'blocked' ELSE coalesce(state, '') END,
           greatest(extract(epoch FROM clock_timestamp() - state_change), 0)
    FROM pg_stat_activity WHERE application_name = $1 AND backend_type = 'client backend'";

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Active,
    Blocked,
    InTransaction,
    Idle,
}

/// A row of `pg_stat_activity`.
pub struct Session {
    pub state: State,
    /// The time since the session entered `state`.
    pub age: Duration,
}

impl FromRow for Session {
    fn from_row(row: &RowRef<'_>) -> Result<Session> {
        let state = match row.get(0)? {
            "blocked" => State::Blocked,
            "idle" => State::Idle,
            "idle in transaction" | "idle in transaction (aborted)" => State::InTransaction,
            _ => State::Active,
        };
        Ok(Session { state, age: Duration::from_secs_f64(row.get(1)?) })
    }
}

pub struct Sample {
    pub taken_at: Instant,
    pub stats: DbStats,
    pub metrics: Metrics,
    pub loans: Vec<Loan>,
    /// An error if the server did not respond. The pool statistics are still displayed in that
    /// case.
    pub sessions: Result<Vec<Session>>,
}

pub struct Sampler {
    watched: Db,
    observer: Db,
    application_name: String,
}

impl Sampler {
    /// `observer` must be a separate pool, so that sampling works when `watched` is exhausted.
    pub fn new(watched: &Db, observer: Db, application_name: String) -> Sampler {
        let observer = observer.with_timeout(Duration::from_millis(500));
        Sampler { watched: watched.clone(), observer, application_name }
    }

    pub fn take_sample(&self) -> Sample {
        let sessions = self.observer.query_as(SESSIONS_QUERY, &[&self.application_name]);
        let db = &self.watched;
        let (stats, metrics, loans) = (db.stats(), db.metrics(), db.loans());
        Sample { taken_at: Instant::now(), stats, metrics, loans, sessions }
    }
}
