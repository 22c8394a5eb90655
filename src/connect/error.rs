//! Classifies and merges the errors of connection attempts.
//!
//! A transient error has the policy [`RetryPolicy::NewConnection`]; a permanent one has `Never`.

use std::io;

use postgres::error::SqlState;

use crate::error::{Error, ErrorKind, RetryPolicy};
use crate::protocol::CommitStatus;

/// PgBouncer uses one SQLSTATE for all its errors, so only the text shows that one is permanent.
const PERMANENT_POOLER_ERRORS: &[&str] = &[
    "authentication failed",
    "no such",
    "does not exist",
    "unsupported startup",
    "SSL required",
    "login rejected",
];

/// How PgBouncer and Supavisor say that they accept no more clients, without SQLSTATE 53300.
const POOLER_FULL_ERRORS: &[&str] = &[
    "no more connections allowed",
    "client connections exceeded",
    "max clients reached",
    "max client connections reached",
];

/// Fragments of startup errors that do not name their remedy, each with that remedy.
const STARTUP_ERROR_HINTS: &[(&str, &str)] = &[
    (
        "password missing",
        "the server asks for a password, so give one in the connection string, PGPASSWORD or the \
         password file",
    ),
    (
        "unsupported startup parameter",
        "the pooler does not pass on `options` (PGOPTIONS), so use ALTER ROLE ... SET or \
         TxOptions::set_local, or Config::setting with pool_mode=session",
    ),
];

pub(super) fn is_transient(error: &Error) -> bool {
    error.retry() != RetryPolicy::Never
}

/// Whether the server, or a pooler in front of it, accepts no more connections.
pub(crate) fn is_server_full(error: &Error) -> bool {
    error.as_db_error().is_some_and(|db_error| {
        let message = db_error.message().to_ascii_lowercase();
        *db_error.code() == SqlState::TOO_MANY_CONNECTIONS
            || POOLER_FULL_ERRORS.iter().any(|fragment| message.contains(fragment))
    })
}

pub(super) fn build_transient_error(message: String) -> Error {
    Error::new(ErrorKind::Connect, message).with_retry(RetryPolicy::NewConnection)
}

pub(super) fn build_timeout_error(stage: &str) -> Error {
    build_transient_error(format!("{stage}: timed out (connect_timeout)"))
}

/// Converts an I/O error of `stage`.
pub(super) fn classify_io_error(stage: &str, error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::TimedOut {
        return build_timeout_error(stage);
    }
    classify_error(stage, Error::caused_by(ErrorKind::ConnectionLost, error))
}

/// Turns any error of `stage` into a connect error with the right retry policy.
pub(super) fn classify_error(stage: &str, mut error: Error) -> Error {
    let is_transient = match error.code() {
        _ if is_server_full(&error) => true,
        Some(&SqlState::PROTOCOL_VIOLATION) => {
            !message_contains_any(&error, PERMANENT_POOLER_ERRORS)
        }
        Some(code) => ["08", "53", "57"].iter().any(|class| code.code().starts_with(class)),
        None if error.kind() == ErrorKind::Timeout => return build_timeout_error(stage),
        // In TLS 1.3 a client certificate is rejected after the handshake.
        None => error.kind() == ErrorKind::ConnectionLost && !is_tls_rejection(&error),
    };
    let find_hint =
        STARTUP_ERROR_HINTS.iter().find(|(fragment, _)| message_contains_any(&error, &[fragment]));
    if let Some((_, hint)) = find_hint {
        error = error.with_hint(hint);
    }
    let retry = if is_transient { RetryPolicy::NewConnection } else { RetryPolicy::Never };
    CommitStatus::NotStarted
        .apply(error.with_kind(ErrorKind::Connect))
        .context(stage)
        .with_retry(retry)
}

/// Whether one side rejected the other. Only the TLS library's text tells that from a lost connection.
fn is_tls_rejection(error: &Error) -> bool {
    message_contains_any(error, &["certificate", " alert "])
}

pub(super) fn message_contains_any(error: &Error, fragments: &[&str]) -> bool {
    let message = error.to_string();
    fragments.iter().any(|fragment| message.contains(fragment))
}

/// Returns `primary`, followed by the text of another attempt's error if that differs.
pub(super) fn merge_errors(primary: Error, label: &str, other: Option<Error>) -> Error {
    match other {
        Some(other) if other.to_string() != primary.to_string() => {
            primary.with_hint(format_args!("{label} {other}"))
        }
        _ => primary,
    }
}
