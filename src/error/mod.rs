//! The error type that all layers share.

mod message;

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;

use postgres::error::{DbError, Severity, SqlState};

pub(crate) use message::OneLine;
use message::{format_server_message, may_contain_literal};

/// The message of a call that a `Cancel` ended, also in the errors given to `postgres::Client`.
pub(crate) const CANCELLED: &str = "the call was cancelled";

/// Ends the `file` field of an error given to `postgres::Client` if its batch committed nothing.
pub(crate) const NOT_COMMITTED_MARKER: &str = " (not committed)";

/// The result of a millpond call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error from a user's hook, iterator or mapper.
pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The connection string, or a file or variable that it relies on, is invalid.
    Config,
    /// A connection could not be established: refused, wrong password, failed TLS check and so on.
    Connect,
    /// The pool is closed.
    Closed,
    /// The wait for a connection timed out. Nothing was sent. HTTP 503.
    WaitTimeout,
    /// The wait queue is full. Nothing was sent. HTTP 503.
    Overloaded,
    /// The deadline passed, or the server ended the work because of `statement_timeout`,
    /// `transaction_timeout` or `pg_cancel_backend`. HTTP 504.
    Timeout,
    /// A [`Cancel`](crate::Cancel) ended the work or the wait.
    Cancelled,
    /// The connection broke during the call. See [`Error::outcome_unknown`].
    ConnectionLost,
    /// A unique, exclusion or foreign key violation, a serialization failure or a deadlock.
    /// HTTP 409.
    Conflict,
    /// Any other error from the server. See [`Error::code`].
    Database,
    /// The query returned no row, and one was expected. HTTP 404.
    NoRows,
    /// The query returned several rows, and at most one was expected.
    TooManyRows,
    /// A parameter or column cannot be converted, or their number is wrong.
    Conversion,
    /// The transaction has already failed or ended, so it cannot continue or commit.
    TransactionAborted,
    /// The call cannot work as written. The message names the alternative.
    Usage,
    /// The caller's own reader, writer or iterator failed. That error is the `source()`.
    Stream,
}

/// How a failed call can be repeated without taking effect twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryPolicy {
    Never,
    /// Cached metadata was stale and has been discarded.
    Reprepare,
    /// The connection is lost or was never established, and no statement started.
    NewConnection,
    /// The connection was lost during a verified read, which may itself be the cause.
    NewConnectionOnce,
}

/// Marks a server error as caused by the call's own SQL, and tells how to read its position.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StatementOrigin {
    /// The length of the ASCII text that was sent in front of that SQL.
    pub(crate) prefix_length: usize,
    /// A server whose encoding is SQL_ASCII counts bytes instead of characters.
    pub(crate) counts_bytes: bool,
}

/// A failed call. It is one word in size, `Send` and `Sync`.
///
/// `Display` is one line with the server's message and SQLSTATE. It omits the server's `DETAIL`,
/// which often quotes row values, and the SQL; [`report`](Error::report) has both.
///
/// The message includes the causes, so `source()` does not repeat them. The exception is an error of
/// the caller's own reader, writer, iterator or [`Pool`](crate::Pool) manager, which is also the
/// `source()` so that it can be downcast.
///
/// ```
/// use millpond::{Db, ErrorKind};
///
/// let db = Db::open(&std::env::var("DATABASE_URL")?)?;
/// let error = db.query("SELECT * FROM missing", &[]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Database);
/// assert_eq!(error.to_string(), "relation \"missing\" does not exist (SQLSTATE 42P01)");
/// assert!(!error.outcome_unknown());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    cause: Option<BoxError>,
    /// Whether `cause` is the `source()`.
    exposes_cause: bool,
    outcome_unknown: bool,
    index: Option<usize>,
    retry: RetryPolicy,
    statement_origin: Option<StatementOrigin>,
    /// The lines of the report that show the SQL.
    sql_excerpt: Option<String>,
}

impl Error {
    /// The category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The SQLSTATE, if the server reported the error.
    pub fn code(&self) -> Option<&SqlState> {
        self.as_db_error().map(DbError::code)
    }

    /// All fields of the server's error, if the server reported it.
    pub fn as_db_error(&self) -> Option<&DbError> {
        iter_causes(self.0.cause.as_deref()?).find_map(|cause| {
            match cause.downcast_ref::<Error>() {
                Some(error) => error.as_db_error(),
                None => cause.downcast_ref(),
            }
        })
    }

    /// Whether the work may have committed although the call failed.
    ///
    /// If this is false, nothing was committed and the call is safe to repeat. It is true unless
    /// there is evidence to the contrary: for example after a lost response, after a procedure that
    /// can commit part of its work, and when a write succeeded but its result was rejected, as with
    /// [`NoRows`](ErrorKind::NoRows).
    ///
    /// An error from `Row::try_get` does not identify the statement that produced the row, so after
    /// conversion to this type its outcome is unknown.
    pub fn outcome_unknown(&self) -> bool {
        self.0.outcome_unknown
    }

    /// The zero-based index of the row of a bulk call, or statement of a pipeline or script, that
    /// failed.
    pub fn index(&self) -> Option<usize> {
        self.0.index
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error(Box::new(Details {
            kind,
            message: message.into(),
            cause: None,
            exposes_cause: false,
            outcome_unknown: false,
            index: None,
            retry: RetryPolicy::Never,
            statement_origin: None,
            sql_excerpt: None,
        }))
    }

    pub(crate) fn usage(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Usage, message)
    }

    /// `setting` says what `client_encoding` is, or was about to be.
    pub(crate) fn unsupported_encoding(setting: &str) -> Error {
        Error::usage(format!(
            "client_encoding must be UTF8, not {setting}, because Rust strings are UTF-8; the server \
             converts to the database's encoding, and COPY has an ENCODING option for files"
        ))
    }

    /// Returns an error whose message is that of `cause` and its sources.
    pub(crate) fn caused_by(kind: ErrorKind, cause: impl Into<BoxError>) -> Error {
        let cause = cause.into();
        let mut error = Error::new(kind, format_causes(&*cause));
        error.0.cause = Some(cause);
        error
    }

    /// Like [`caused_by`](Error::caused_by), but `source` is also the `source()`.
    pub(crate) fn with_source(kind: ErrorKind, source: impl Into<BoxError>) -> Error {
        let mut error = Error::caused_by(kind, source);
        error.0.exposes_cause = true;
        error
    }

    /// Returns an error for a caught panic of `operation`.
    pub(crate) fn panicked(kind: ErrorKind, operation: &str, panic: &(dyn Any + Send)) -> Error {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
        Error::new(kind, format!("{operation} panicked: {}", text.unwrap_or("no message")))
    }

    /// Prepends `context` to the message.
    pub(crate) fn context(mut self, context: impl fmt::Display) -> Error {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Appends `hint` to the message.
    pub(crate) fn with_hint(mut self, hint: impl fmt::Display) -> Error {
        self.0.message = format!("{}; {hint}", self.0.message);
        self
    }

    /// Identifies the `item` ("row" or "statement") that failed.
    pub(crate) fn at(mut self, item: &str, index: usize) -> Error {
        self.0.index = Some(index);
        self.context(format_args!("{item} at index {index}"))
    }

    pub(crate) fn with_index(mut self, index: usize) -> Error {
        self.0.index = Some(index);
        self
    }

    /// Removes `secret` from the message.
    pub(crate) fn redact(mut self, secret: &str) -> Error {
        self.0.message = self.0.message.replace(secret, "…");
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Error {
        self.0.kind = kind;
        self
    }

    /// Only [`CommitStatus::apply`](crate::protocol::CommitStatus::apply) and the conversion from
    /// the driver's error call this.
    pub(crate) fn with_outcome_unknown(mut self, is_unknown: bool) -> Error {
        self.0.outcome_unknown = is_unknown;
        self
    }

    pub(crate) fn with_retry(mut self, retry: RetryPolicy) -> Error {
        self.0.retry = retry;
        self
    }

    pub(crate) fn retry(&self) -> RetryPolicy {
        self.0.retry
    }
}

/// The link between a server error and the caller's SQL.
impl Error {
    pub(crate) fn with_statement_origin(mut self, origin: Option<StatementOrigin>) -> Error {
        self.0.statement_origin = origin;
        self
    }

    pub(crate) fn statement_origin(&self) -> Option<StatementOrigin> {
        self.0.statement_origin
    }

    pub(crate) fn sql_excerpt(&self) -> Option<&str> {
        self.0.sql_excerpt.as_deref()
    }

    pub(crate) fn set_sql_excerpt(&mut self, excerpt: String) {
        self.0.sql_excerpt = Some(excerpt);
    }

    /// Removes from the message the token that a syntax error quotes.
    pub(crate) fn redact_quoted_token(&mut self) {
        if let Some(error) = self.as_db_error() {
            let redacted = format_server_message(error, |_, _| true);
            self.0.message = self.0.message.replace(error.message(), &redacted);
        }
    }
}

impl From<postgres::Error> for Error {
    /// The outcome is unknown unless the error itself shows that nothing was committed.
    fn from(error: postgres::Error) -> Error {
        let io_error = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
        // The connection's own errors reach `postgres::Client` inside an I/O error.
        let connection_error = io_error.and_then(|io| io.get_ref()?.downcast_ref::<Error>());
        let (kind, is_unknown) = match (error.as_db_error(), connection_error) {
            (Some(db_error), _) => {
                let file = db_error.file().unwrap_or_default();
                (find_kind(db_error), !file.ends_with(NOT_COMMITTED_MARKER))
            }
            (None, Some(error)) => (error.kind(), error.outcome_unknown()),
            _ if io_error.is_some() || error.is_closed() => (ErrorKind::ConnectionLost, true),
            _ => (ErrorKind::Conversion, !is_parameter_error(&error)),
        };
        Error::caused_by(kind, error).with_outcome_unknown(is_unknown)
    }
}

/// Whether the driver failed before it sent the statement. Only its message shows that.
fn is_parameter_error(error: &postgres::Error) -> bool {
    let message = error.to_string();
    message.starts_with("error serializing parameter") || message.contains(" parameters but got ")
}

fn find_kind(error: &DbError) -> ErrorKind {
    let is_fatal = matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic))
        || error.severity() == "FATAL";
    match error.code().code() {
        // transaction_timeout
        "25P04" => ErrorKind::Timeout,
        _ if is_fatal => ErrorKind::ConnectionLost,
        "23505" | "23P01" | "23503" | "23001" | "40001" | "40P01" => ErrorKind::Conflict,
        "57014" if error.message() == CANCELLED => ErrorKind::Cancelled,
        "57014" => ErrorKind::Timeout,
        "25P02" => ErrorKind::TransactionAborted,
        _ => ErrorKind::Database,
    }
}

fn iter_causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Joins a chain of causes into one line. The driver prints every server error as "db error".
fn format_causes(error: &(dyn StdError + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in iter_causes(error) {
        let db_error = cause.downcast_ref().and_then(postgres::Error::as_db_error);
        let text = match db_error {
            Some(error) => format!(
                "{} (SQLSTATE {})",
                format_server_message(error, may_contain_literal),
                error.code().code()
            ),
            None => cause.to_string(),
        };
        if !parts.last().is_some_and(|last| last.contains(&text)) {
            parts.push(text);
        }
        if db_error.is_some() {
            break;
        }
    }
    parts.join(": ")
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        OneLine(&self.0.message).fmt(f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("message", &self.0.message)
            .field("outcome_unknown", &self.0.outcome_unknown)
            .finish()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.cause.as_deref().filter(|_| self.0.exposes_cause).map(|source| source as _)
    }
}
