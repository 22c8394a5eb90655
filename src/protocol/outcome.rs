//! The rule that decides whether a batch committed, and whether it may be sent again.
//!
//! [`classify`] is a pure function of what was sent and what was received. Its default is
//! [`CommitStatus::Unknown`]; every other result needs evidence.

use super::message::{ErrorResponse, field};
use crate::error::{Error, ErrorKind, RetryPolicy};

/// What a batch can commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CommitRisk {
    /// It executes none of the caller's statements.
    #[default]
    None,
    /// It executes only verified reads, which have no side effects.
    ReadOnly,
    /// It runs inside a transaction block that stays open.
    InTransaction,
    /// It commits all of its work or none.
    Atomic,
    /// It can commit part of its work and then fail.
    Partial,
}

/// A failure that the client detects although the server reports success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InternalFailure {
    /// The result columns differ from those that the statement was prepared with.
    ColumnsChanged,
    /// The server answered COMMIT with the tag ROLLBACK.
    CommitRolledBack,
    /// A cancel request ended the wait for a synchronous standby.
    ReplicationWaitCancelled,
}

impl InternalFailure {
    /// The SQLSTATE that the server uses for the equivalent condition.
    pub(crate) fn code(self) -> &'static str {
        match self {
            InternalFailure::ColumnsChanged => "0A000",
            InternalFailure::CommitRolledBack => "25P02",
            InternalFailure::ReplicationWaitCancelled => "57014",
        }
    }

    pub(crate) fn to_error(self) -> Error {
        match self {
            InternalFailure::ColumnsChanged => Error::new(
                ErrorKind::Database,
                "the statement ran, but its rows were discarded because its result columns have \
                 changed since it was prepared; the next call prepares it again",
            ),
            InternalFailure::CommitRolledBack => Error::new(
                ErrorKind::TransactionAborted,
                "the transaction had already failed, so COMMIT rolled it back",
            ),
            InternalFailure::ReplicationWaitCancelled => Error::new(
                ErrorKind::Timeout,
                "the wait for a synchronous standby was cancelled; the transaction is committed \
                 locally but may not be replicated",
            ),
        }
    }
}

/// What was sent in one batch, and which responses have arrived.
#[derive(Clone, Debug, Default)]
pub(crate) struct Evidence {
    pub(crate) risk: CommitRisk,
    /// The simple protocol has no BindComplete, so it never shows that a statement did not start.
    pub(super) is_script: bool,
    /// The number of the caller's statements. For a script it is the lexer's count.
    pub(super) statement_count: usize,
    pub(super) is_prefix_complete: bool,
    /// CommandComplete messages for the commands of the prefix.
    pub(crate) completed_prefix_count: usize,
    /// BindComplete messages for the caller's statements.
    pub(super) started_count: usize,
    /// CommandComplete messages for the caller's statements.
    pub(super) completed_count: usize,
    /// Whether one of the caller's statements completed with the tag COMMIT.
    pub(super) saw_commit_tag: bool,
    /// Whether the COMMIT that follows the caller's last statement can have started.
    pub(super) has_commit_started: bool,
    /// Whether the server confirmed the COMMIT that follows the caller's last statement.
    pub(super) saw_final_commit: bool,
    /// The first ErrorResponse.
    pub(super) error: Option<ErrorResponse>,
    pub(super) failure: Option<InternalFailure>,
}

impl Evidence {
    /// The first ErrorResponse, unless it came after the final COMMIT and so is not the caller's.
    pub(crate) fn error(&self) -> Option<&ErrorResponse> {
        self.error.as_ref().filter(|_| !self.saw_final_commit)
    }

    pub(crate) fn failure(&self) -> Option<InternalFailure> {
        self.failure
    }

    /// The index of the caller's statement that the server reached, or `None` within the prefix.
    pub(crate) fn statement_index(&self) -> Option<usize> {
        self.is_prefix_complete.then_some(self.completed_count)
    }

    /// Whether the statement at [`statement_index`](Self::statement_index) started to execute.
    pub(crate) fn has_statement_started(&self) -> bool {
        self.started_count > self.completed_count
    }

    /// Whether any of the caller's statements can have executed.
    pub(crate) fn may_have_executed(&self) -> bool {
        self.is_script || self.started_count > 0 || self.has_commit_started
    }

    /// The first error, if it has severity ERROR and came from a backend. The backend then rolls
    /// back what it has not committed, and skips the rest of the batch.
    pub(crate) fn backend_error(&self) -> Option<&ErrorResponse> {
        self.error().filter(|error| {
            error.get(field::UNLOCALIZED_SEVERITY) == "ERROR"
                // transaction_resolution_unknown and statement_completion_unknown
                && !matches!(error.code(), "08007" | "40003")
        })
    }

    /// Whether PostgreSQL itself ended the connection before it started a statement.
    ///
    /// An ErrorResponse flushes any earlier BindComplete, so the absence of one is proof. EOF is
    /// not, and neither is the same SQLSTATE from a proxy, which names no such routine.
    fn was_terminated_before_start(&self) -> bool {
        !self.may_have_executed()
            && self.error().is_some_and(|error| {
                matches!(error.code(), "57P01" | "57P05")
                    && error.get(field::ROUTINE) == "ProcessInterrupts"
            })
    }

    /// Whether `error`, in a batch with a single commit, shows that the commit did not happen.
    fn precedes_commit(&self, error: &ErrorResponse) -> bool {
        if self.completed_count < self.statement_count {
            return true;
        }
        // A script commits before its last CommandComplete. An Execute usually commits after it,
        // where a deferred constraint can still fail, but an interrupt or a system error can be
        // reported on either side of the commit.
        let is_asynchronous =
            ["08", "53", "57", "58", "XX"].iter().any(|class| error.code().starts_with(class));
        !self.is_script && (self.statement_count == 0 || !is_asynchronous)
    }
}

/// How a batch ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchEnd {
    NotSent,
    ReadyForQuery,
    ConnectionLost,
}

/// What a batch did to the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommitStatus {
    /// None of the caller's statements started.
    NotStarted,
    /// Only verified reads can have run.
    ReadOnly,
    NotCommitted,
    Committed,
    Unknown,
}

pub(crate) fn classify(evidence: &Evidence, end: BatchEnd) -> CommitStatus {
    let has_failed = evidence.error().is_some() || end == BatchEnd::ConnectionLost;
    match (evidence.risk, evidence.failure) {
        _ if end == BatchEnd::NotSent => CommitStatus::NotStarted,
        (CommitRisk::None, _) => CommitStatus::NotStarted,
        _ if evidence.was_terminated_before_start() => CommitStatus::NotStarted,
        (CommitRisk::ReadOnly, _) => CommitStatus::ReadOnly,
        (_, Some(InternalFailure::ReplicationWaitCancelled)) => CommitStatus::Unknown,
        _ if evidence.saw_final_commit => CommitStatus::Committed,
        // Command tags outrank the risk, which comes from the lexer.
        _ if evidence.saw_commit_tag && has_failed => CommitStatus::Unknown,
        _ if evidence.saw_commit_tag => CommitStatus::Committed,
        (CommitRisk::InTransaction, _) => CommitStatus::NotCommitted,
        // Statements after the COMMIT of a script commit by themselves.
        (CommitRisk::Atomic, Some(InternalFailure::CommitRolledBack))
            if !evidence.is_script || evidence.statement_count == 1 =>
        {
            CommitStatus::NotCommitted
        }
        _ if !has_failed => CommitStatus::Committed,
        (risk, _) => match evidence.backend_error() {
            Some(error) if risk == CommitRisk::Atomic && evidence.precedes_commit(error) => {
                CommitStatus::NotCommitted
            }
            Some(_) if !evidence.may_have_executed() && evidence.statement_count > 0 => {
                CommitStatus::NotCommitted
            }
            _ => CommitStatus::Unknown,
        },
    }
}

impl CommitStatus {
    /// Sets `outcome_unknown` and the retry policy of an error that ends a call with this status.
    pub(crate) fn apply(self, error: Error) -> Error {
        let retry = match self {
            _ if error.kind() != ErrorKind::ConnectionLost => RetryPolicy::Never,
            CommitStatus::NotStarted => RetryPolicy::NewConnection,
            CommitStatus::ReadOnly => RetryPolicy::NewConnectionOnce,
            _ => RetryPolicy::Never,
        };
        error.with_outcome_unknown(self.may_have_committed()).with_retry(retry)
    }

    pub(crate) fn may_have_committed(self) -> bool {
        matches!(self, CommitStatus::Committed | CommitStatus::Unknown)
    }
}
