//! What a caller sees of one call, or of the end of a transaction.

use millpond::postgres::error::SqlState;
use millpond::{ErrorKind, postgres};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// The formatted rows or row count.
    Success(String),
    SqlState(String),
    /// millpond did not send the call, which has a session statement.
    Rejected,
    /// An error that the server did not report.
    ClientError(String),
}

impl Observation {
    pub fn from_sqlstate(code: &SqlState) -> Observation {
        Observation::SqlState(code.code().into())
    }
}

impl From<Result<String, postgres::Error>> for Observation {
    fn from(result: Result<String, postgres::Error>) -> Observation {
        result.map_err(millpond::Error::from).into()
    }
}

impl From<millpond::Result<String>> for Observation {
    fn from(result: millpond::Result<String>) -> Observation {
        match result {
            Ok(text) => Observation::Success(text),
            Err(error) if error.kind() == ErrorKind::TransactionAborted => {
                Observation::from_sqlstate(&SqlState::IN_FAILED_SQL_TRANSACTION)
            }
            Err(error) => error.code().map_or_else(
                || Observation::ClientError(format!("{error:?}")),
                Observation::from_sqlstate,
            ),
        }
    }
}
