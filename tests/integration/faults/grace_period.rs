//! Cancelling a statement and rolling back its transaction share one grace period.

use std::thread;
use std::time::Duration;

use millpond::postgres::error::SqlState;
use millpond::{Db, ErrorKind, Result};

use super::{FaultFixture, MEDIUM_TIMEOUT, SLEEP_QUERY, open_idle_connections};
use crate::assertions::{TIMING_TOLERANCE, assert_error_kind};
use test_support::{measure_duration, wait_until};

const CANCEL_GRACE: Duration = Duration::from_secs(6);

/// How much of `CANCEL_GRACE` the cancellation uses. A second grace period would overrun the
/// guarantee by this duration, so it must exceed `TIMING_TOLERANCE`.
const CANCEL_DELAY: Duration = Duration::from_secs(4);
const _: () = assert!(CANCEL_DELAY.as_millis() > TIMING_TOLERANCE.as_millis());

/// Asserts that `call` returns at its deadline plus one grace period, when its statement is
/// cancelled late in that period and the response to the ROLLBACK never arrives.
///
/// `call` must run `SLEEP_QUERY` in a transaction, and release the connection.
#[track_caller]
fn assert_single_grace_period(call: impl FnOnce(&Db) -> Result<()>) {
    let fixture = FaultFixture::with_config(|config| config.cancel_grace(CANCEL_GRACE));
    let FaultFixture { db, proxy, .. } = &fixture;
    open_idle_connections(db, 1);
    proxy.delay_cancel_requests(CANCEL_DELAY);
    proxy.pause_after("ROLLBACK");
    proxy.start_recording();

    let (result, elapsed) = thread::scope(|scope| {
        // The client repeats the cancel request if the server is slow. Only the first is delayed.
        scope.spawn(|| {
            wait_until("a cancel request is sent", || proxy.cancel_request_count() > 0);
            proxy.delay_cancel_requests(Duration::ZERO);
        });
        measure_duration(|| call(&db.with_timeout(MEDIUM_TIMEOUT)))
    });

    let error = assert_error_kind(result, ErrorKind::Timeout);
    assert_eq!(error.code(), Some(&SqlState::QUERY_CANCELED), "{error}");
    let requests = proxy.recorded_bytes();
    assert!(String::from_utf8_lossy(&requests).contains("ROLLBACK"), "no ROLLBACK was sent");
    let expected = MEDIUM_TIMEOUT + CANCEL_GRACE;
    assert!(
        (expected..expected + TIMING_TOLERANCE).contains(&elapsed),
        "the call took {elapsed:?}, but timeout + cancel_grace is {expected:?}"
    );
    assert_eq!(db.stats().open_connections, 0);
    fixture.assert_pool_usable();
}

#[test]
fn db_call_with_late_cancel_and_stalled_rollback_gets_one_grace_period() {
    assert_single_grace_period(|db| db.batch_execute(&format!("BEGIN; {SLEEP_QUERY}; COMMIT")));
}

#[test]
fn conn_with_late_cancel_and_stalled_rollback_gets_one_grace_period() {
    assert_single_grace_period(|db| {
        let mut conn = db.conn()?;
        conn.batch_execute("BEGIN")?;
        conn.execute(SLEEP_QUERY, &[]).map(drop)
    });
}

#[test]
fn tx_with_late_cancel_and_stalled_rollback_gets_one_grace_period() {
    assert_single_grace_period(|db| db.transaction(|tx| tx.execute(SLEEP_QUERY, &[]).map(drop)));
}
