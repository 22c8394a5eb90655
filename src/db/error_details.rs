//! Questions about common server errors, and constructors for test doubles.

use postgres::error::SqlState;

use crate::driver::decode_error;
use crate::error::{Error, ErrorKind};
use crate::protocol::CommitStatus;
use crate::protocol::message::{ErrorResponse, field};

impl Error {
    /// Whether a unique constraint or primary key was violated (SQLSTATE 23505).
    pub fn is_unique_violation(&self) -> bool {
        self.code() == Some(&SqlState::UNIQUE_VIOLATION)
    }

    /// Whether a foreign key was violated (SQLSTATE 23503, or 23001 for `ON DELETE RESTRICT`).
    pub fn is_foreign_key_violation(&self) -> bool {
        matches!(
            self.code(),
            Some(&SqlState::FOREIGN_KEY_VIOLATION | &SqlState::RESTRICT_VIOLATION)
        )
    }

    /// Whether the transaction conflicted with a concurrent one (SQLSTATE 40001). See
    /// [`TxOptions::retries`](crate::TxOptions::retries).
    pub fn is_serialization_failure(&self) -> bool {
        self.code() == Some(&SqlState::T_R_SERIALIZATION_FAILURE)
    }

    /// The name of the constraint that was violated.
    pub fn constraint(&self) -> Option<&str> {
        self.as_db_error()?.constraint()
    }

    /// Creates an error as the server would report it, for a test double. For an error without a
    /// SQLSTATE, convert an [`ErrorKind`].
    ///
    /// ```
    /// use millpond::postgres::error::SqlState;
    /// use millpond::{Error, ErrorKind};
    ///
    /// let error = Error::from_sqlstate(SqlState::UNIQUE_VIOLATION, "duplicate key", Some("users_email_key"));
    /// assert!(error.is_unique_violation());
    /// assert_eq!((error.kind(), error.constraint()), (ErrorKind::Conflict, Some("users_email_key")));
    /// assert_eq!(Error::from(ErrorKind::NoRows).kind(), ErrorKind::NoRows);
    /// ```
    pub fn from_sqlstate(code: SqlState, message: &str, constraint: Option<&str>) -> Error {
        let mut response = ErrorResponse::build(code.code(), message);
        constraint.inspect(|name| response.set(field::CONSTRAINT, name));
        CommitStatus::NotCommitted.apply(decode_error(&response))
    }
}

impl From<ErrorKind> for Error {
    /// Creates an error of the given kind, for a test double.
    fn from(kind: ErrorKind) -> Error {
        Error::new(kind, format!("{kind:?}"))
    }
}
