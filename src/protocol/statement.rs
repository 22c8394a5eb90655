//! What the SQL text of a batch implies for the connection's state.
//!
//! The text can show that a statement is unsafe. It never shows that one is safe.

use super::{Batch, CommitRisk, Ending, Protocol};
use crate::error::{Error, Result};
use crate::sql::{StatementInfo, StatementKind, StringSyntax};

impl Protocol {
    /// How the server currently reads backslashes in string literals.
    pub(crate) fn string_syntax(&self) -> StringSyntax {
        match self.parameter("standard_conforming_strings") {
            Some("off") => StringSyntax::BackslashEscapes,
            _ => StringSyntax::Standard,
        }
    }

    pub(crate) fn inspect_sql(&self, sql: &str) -> StatementInfo {
        StatementInfo::parse(sql, self.string_syntax())
    }

    /// Rejects a statement that cannot work on this connection, and records what the rest change.
    #[inline]
    pub(crate) fn validate_statement(&mut self, info: &StatementInfo) -> Result<()> {
        if let Some(change) = info.session_change.filter(|_| self.has_shared_backends()) {
            return Err(build_pooler_rejection(change));
        }
        if info.changes_client_encoding && !info.allows_any_encoding {
            return Err(Error::unsupported_encoding("the value of this SET"));
        }
        if self.has_foreign_encoding() && !info.allows_any_encoding {
            return Err(Error::unsupported_encoding(
                self.parameter("client_encoding").unwrap_or_default(),
            ));
        }
        self.changes.has_visible_change |= info.session_change.is_some();
        self.changes.has_changed_settings |= info.changes_settings;
        self.changes.has_ended_transaction |= info.ends_transaction;
        self.changes.has_temporary_objects |= info.creates_temporary_object;
        Ok(())
    }

    /// Whether a function has changed `client_encoding`, so that the server would misread text.
    #[inline]
    pub(crate) fn has_foreign_encoding(&self) -> bool {
        self.changes.has_changed_parameters()
            && self.parameter("client_encoding").is_some_and(|encoding| encoding != "UTF8")
    }
}

impl Batch {
    /// Sets the commit risk and the ending for SQL with the given `info`. Returns whether the
    /// batch will end outside a transaction, so that a reset can follow it.
    pub(crate) fn plan_transaction(
        &mut self,
        info: &StatementInfo,
        is_in_transaction: bool,
    ) -> bool {
        if self.is_script {
            self.statement_count = info.statement_count;
            self.is_copy = info.copies_in || info.copies_out;
        }
        self.starts_with_commit = info.starts_with_commit;
        let ends_in_transaction = info.ends_in_transaction.unwrap_or(is_in_transaction);
        let is_single = info.statement_count == 1;
        let is_only_rollback = is_single && info.ends_transaction && !info.commits_transaction;
        self.risk = if (ends_in_transaction && !info.ends_transaction) || is_only_rollback {
            CommitRisk::InTransaction
        } else if info.may_commit_partially {
            CommitRisk::Partial
        } else {
            CommitRisk::Atomic
        };
        let has_transaction_control = info.ends_in_transaction.is_some();
        self.ending = if ends_in_transaction || (is_single && has_transaction_control) {
            Ending::Unchanged
        } else {
            let is_block_neutral =
                !is_single || info.kind == StatementKind::Plannable || self.is_copy;
            Ending::Autocommit { allows_block: is_block_neutral && !has_transaction_control }
        };
        // A suffix would become part of an unterminated literal, and so of the error message.
        !ends_in_transaction && !info.is_unterminated && info.statement_count > 0
    }
}

pub(crate) fn build_pooler_rejection(change: &str) -> Error {
    Error::usage(format!(
        "{change} is rejected behind a pooler, where each transaction may run on a different \
         backend; use SET LOCAL or a transaction-level lock, or set pool_mode=session \
         (Config::pool_mode) if the pooler runs in session mode"
    ))
}
