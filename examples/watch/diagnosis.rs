//! Derives a diagnosis from pool statistics and server activity.

use std::time::Duration;

use crate::sample::{Sample, State};

/// A lease held for longer than this is reported. A production service would use a higher value.
const MAX_HOLD_TIME: Duration = Duration::from_secs(1);
/// Churn is reported if more connections than this are closed and reopened between two samples.
const CHURN_THRESHOLD: u64 = 2;

pub struct Diagnosis {
    pub name: &'static str,
    pub evidence: String,
    /// `None` for a healthy pool.
    pub advice: Option<&'static str>,
}

/// Compares two samples taken about one second apart. Long leases are checked first, because they
/// can saturate a pool of any size.
pub fn diagnose(previous: &Sample, current: &Sample) -> Diagnosis {
    let finding = detect_long_lease(current)
        .or_else(|| detect_churn(previous, current))
        .or_else(|| detect_saturation(previous, current));
    finding.unwrap_or_else(|| Diagnosis {
        name: "healthy",
        evidence: "no sustained wait queue and no long lease".into(),
        advice: None,
    })
}

/// Reports the oldest lease if it exceeds `MAX_HOLD_TIME`, using the session states to find the
/// cause.
fn detect_long_lease(current: &Sample) -> Option<Diagnosis> {
    let lease = current.loans.first().filter(|lease| lease.held > MAX_HOLD_TIME)?;
    let sessions = current.sessions.as_deref().unwrap_or_default();
    // A statement starts after its lease, so use a lower threshold for session age.
    let any = |state| sessions.iter().any(|s| s.state == state && s.age > MAX_HOLD_TIME / 2);
    let idle_on_server = sessions.iter().filter(|s| s.state == State::Idle).count();
    let (name, advice) = if any(State::InTransaction) {
        ("idle in transaction", "It holds locks and delays vacuum. Commit before slow work.")
    } else if any(State::Blocked) {
        ("blocked", "A statement waits for a lock. pg_blocking_pids() identifies the blocker.")
    } else if any(State::Active) {
        ("slow statement", "Optimize it, set a deadline, or use a separate Db.")
    } else if any(State::Idle) && idle_on_server > current.stats.idle {
        ("connection leak", "The connection is unused. Drop that Conn or Tx sooner.")
    } else {
        ("long lease", "If that is a batch job, use a separate Db.")
    };
    Some(Diagnosis { name, evidence: format!("held by {lease}"), advice: Some(advice) })
}

fn detect_churn(previous: &Sample, current: &Sample) -> Option<Diagnosis> {
    let change = current.stats.since(&previous.stats);
    let (closed, advice) = [
        (change.max_idle_closed, "Raise set_max_idle_conns."),
        (change.max_idle_time_closed, "Raise set_conn_max_idle_time."),
        (change.max_lifetime_closed, "Raise set_conn_max_lifetime."),
    ]
    .into_iter()
    .max()?;
    let (opened, time) =
        (current.metrics.dials - previous.metrics.dials, current.taken_at - previous.taken_at);
    (closed.min(opened) > CHURN_THRESHOLD).then(|| Diagnosis {
        name: "churning",
        evidence: format!("{closed} connections closed and {opened} opened in {time:.1?}"),
        advice: Some(advice),
    })
}

fn detect_saturation(previous: &Sample, current: &Sample) -> Option<Diagnosis> {
    // Total wait time divided by elapsed time is the mean queue length (Little's law).
    let waited = current.stats.since(&previous.stats).wait_duration;
    let queue = waited.div_duration_f64(current.taken_at - previous.taken_at);
    (queue >= 1.0 && current.metrics.waiting > 0).then(|| Diagnosis {
        name: "too small",
        evidence: format!("all connections are in use, and on average {queue:.0} callers wait"),
        advice: Some("Raise set_max_open_conns if the server has capacity, or shed load."),
    })
}
