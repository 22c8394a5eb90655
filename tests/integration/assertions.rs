//! The assertions and timeouts that all integration tests share.

use std::fmt::Display;
use std::time::Duration;

use millpond::postgres::error::SqlState;
use millpond::{Error, ErrorKind, Result};
use test_support::measure_duration;

/// A timeout that only a failing test reaches.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(30);

/// The default of `Config::cancel_grace`.
pub const GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The scheduling delay allowed on a loaded machine. It is less than the cleanup timeout.
pub const TIMING_TOLERANCE: Duration = Duration::from_secs(2);

/// Runs `call`, and asserts that it returns within `timeout` plus the grace period.
#[track_caller]
pub fn assert_completes_within<T>(timeout: Duration, call: impl FnOnce() -> T) -> T {
    let (result, elapsed) = measure_duration(call);
    let limit = timeout + GRACE_PERIOD + TIMING_TOLERANCE;
    assert!(elapsed < limit, "a call with a timeout of {timeout:?} took {elapsed:?}");
    result
}

/// Asserts that `result` is an error of `kind`, and returns the error.
#[track_caller]
pub fn assert_error_kind<T>(result: Result<T>, kind: ErrorKind) -> Error {
    let Err(error) = result else { panic!("expected {kind:?}, but the call succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Asserts that `result` is a server error with `code` that committed nothing, and returns it.
#[track_caller]
pub fn assert_sqlstate<T>(result: Result<T>, code: SqlState) -> Error {
    let Err(error) = result else { panic!("expected {code:?}, but the call succeeded") };
    assert!(error.code() == Some(&code) && !error.outcome_unknown(), "{error:?}");
    error
}

/// Asserts that the text of `value` contains each of `expected`.
#[track_caller]
pub fn assert_contains(value: &impl Display, expected: &[&str]) {
    let text = value.to_string();
    for fragment in expected {
        assert!(text.contains(fragment), "`{fragment}` is not in: {text}");
    }
}

/// Asserts that `result` is an error of `kind` whose text contains each of `expected`, and returns it.
#[track_caller]
pub fn assert_error_contains<T>(result: Result<T>, kind: ErrorKind, expected: &[&str]) -> Error {
    let error = assert_error_kind(result, kind);
    assert_contains(&error, expected);
    error
}
