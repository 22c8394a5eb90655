//! Building and sending the batch of one round trip.

use std::sync::Arc;
use std::time::Instant;

use super::{LeaseKind, Session};
use crate::catalog::{Description, Safety, SchemaCheck, Scope, query};
use crate::config::Reset;
use crate::context;
use crate::error::{Error, Result};
use crate::protocol::{Command, CommitRisk, StatementName, TransactionStatus};
use crate::sql::{StatementInfo, StatementKind};

/// The settings for a catalog query. Its estimated cost is high enough to start the JIT compiler,
/// and the user's `statement_timeout` is meant for the user's statements.
const CATALOG_SETTINGS_SQL: &str = "SELECT pg_catalog.set_config('jit', 'off', true), \
    pg_catalog.set_config('plan_cache_mode', 'force_generic_plan', true), \
    pg_catalog.set_config('enable_seqscan', 'off', true), \
    pg_catalog.set_config('statement_timeout', '0', true)";

/// The session's record of the batch under construction, or in flight.
#[derive(Default)]
pub(super) struct BatchState {
    /// The length of the SQL that was put in front of the caller's.
    pub(super) sql_prefix_length: usize,
    pub(super) sent_at: Option<Instant>,
    pub(super) check: Option<(Arc<Scope>, SchemaCheck)>,
    /// The statements that the batch prepares.
    pub(super) parsed_names: Vec<StatementName>,
    pub(super) has_reset: bool,
    /// Whether it ends with the COMMIT or RELEASE of the innermost scope.
    pub(super) closes_scope: bool,
    /// Whether the prefix has a BEGIN, a SAVEPOINT or a deferred statement.
    pub(super) has_pending_commands: bool,
    /// The deferred statements, each with its index in the prefix.
    pub(super) deferred_statements: Vec<(usize, Arc<Description>)>,
    /// Whether a statement added so far can change the settings under which the next is parsed.
    pub(super) may_change_settings: bool,
    /// Whether the next Bind refers to a named statement.
    pub(super) uses_named_statement: bool,
    /// Whether the next Bind is followed by a Describe.
    pub(super) describes_portal: bool,
    /// For how many executions its statements must be parsed again, because it was slow.
    pub(super) reparse_count: u32,
}

impl Session {
    /// Starts a batch. Its prefix has a due schema check, and what the transaction has pending.
    #[inline]
    pub(super) fn start_batch(&mut self) -> Result<()> {
        self.start_batch_with_lookup(None)
    }

    /// Like [`start_batch`](Self::start_batch), with a catalog lookup whose rows are recorded.
    pub(super) fn start_batch_with_lookup(
        &mut self,
        lookup_params: Option<&[String]>,
    ) -> Result<()> {
        self.discard_unsent_batch();
        let is_idle = self.status() == TransactionStatus::Idle;
        let check = self.scheduled_check.take().filter(|_| is_idle).map(|scope| {
            let check = scope.start_check(&self.shared.catalog.version, self.call_started_at);
            (scope, check)
        });
        if check.is_some() || lookup_params.is_some() {
            self.push_catalog_queries(
                check.as_ref().map(|(_, check)| &*check.params),
                lookup_params,
            )?;
        }
        self.next_batch.check = check;
        self.next_batch.has_pending_commands = self.push_pending_commands()?;
        self.batch.end_prefix();
        Ok(())
    }

    /// Empties the batch. An encoding error may have left one half built.
    #[inline]
    pub(super) fn discard_unsent_batch(&mut self) {
        self.batch.clear();
        let protocol = self.driver.connection().protocol_mut();
        for name in std::mem::take(&mut self.next_batch).parsed_names {
            self.statements.remove(&name, protocol);
        }
        for scope_id in self.namespace.discarded_scope_ids.drain(..) {
            self.statements.remove_scope(Some(scope_id), protocol);
        }
    }

    /// Runs the queries in a transaction or savepoint of their own, which undoes their settings.
    #[cold]
    fn push_catalog_queries(
        &mut self,
        check_params: Option<&[String]>,
        lookup_params: Option<&[String]>,
    ) -> Result<()> {
        static SETTINGS: std::sync::LazyLock<Command> =
            std::sync::LazyLock::new(|| Command::new(CATALOG_SETTINGS_SQL));
        let (batch, protocol) = (&mut self.batch, self.driver.connection().protocol());
        let (before, after): (&[&str], _) = match protocol.status() {
            // BEGIN comes last, so that a failed check leaves no transaction to roll back.
            TransactionStatus::Idle => (&[], ["begin", "commit"]),
            _ => (&["savepoint millpond"], ["rollback to millpond", "release millpond"]),
        };
        before.iter().try_for_each(|sql| batch.push_sql(sql))?;
        batch.push_command(&SETTINGS, &[], protocol)?;
        if let Some(params) = check_params {
            batch.push_command(&query::CHECK, params, protocol)?;
        }
        if let Some(params) = lookup_params {
            batch.record_next_rows();
            batch.push_command(&query::LOOKUP, params, protocol)?;
        }
        after.iter().try_for_each(|sql| batch.push_sql(sql))
    }

    /// Adds the timeout that stands in for a cancel request, if one is needed. This must directly
    /// follow [`start_batch`](Self::start_batch).
    #[inline]
    pub(super) fn push_fallback_timeout(&mut self, info: &StatementInfo) -> Result<()> {
        if let Some(sql) = self.build_fallback_timeout_sql(info) {
            self.batch.push_sql(&sql)?;
            self.batch.end_prefix();
        }
        Ok(())
    }

    /// Without BackendKeyData no cancel request can be sent, so the server must enforce the
    /// deadline. Returns the statement that makes it do so for the current transaction.
    #[inline]
    pub(super) fn build_fallback_timeout_sql(&mut self, info: &StatementInfo) -> Option<String> {
        if self.protocol().backend_key().is_some() || self.status() == TransactionStatus::Failed {
            return None;
        }
        let remaining = context::remaining(self.connection().context().deadline);
        let remaining = remaining.map(|time| time.as_millis().clamp(1, i32::MAX as u128));
        if remaining.is_none() && !self.lease.has_fallback_timeout {
            return None;
        }
        let timeout =
            remaining.into_iter().chain(self.profile.statement_timeout).min().unwrap_or(0);
        if self.is_in_transaction() || info.statement_count > 1 {
            self.lease.has_fallback_timeout = remaining.is_some();
            return Some(format!("SET LOCAL statement_timeout TO {timeout}"));
        }
        // SET LOCAL would log a warning here, and other statements may have to come first.
        (info.kind == StatementKind::Plannable).then(|| {
            format!("SELECT pg_catalog.set_config('statement_timeout', '{timeout}', true)")
        })
    }

    /// Sets the commit risk, the ending and the trailer for SQL that can do at most `safety`.
    #[inline]
    pub(super) fn plan_batch(&mut self, info: &StatementInfo, safety: Safety) {
        let is_in_transaction = self.is_in_transaction();
        let ends_idle = self.batch.plan_transaction(info, is_in_transaction);
        if safety == Safety::Verified {
            self.batch.risk = CommitRisk::ReadOnly;
        }
        self.lease.has_run_user_code |= safety == Safety::UserCode;
        let may_change_names = safety == Safety::UserCode || info.kind == StatementKind::Setting;
        if info.kind == StatementKind::Setting || info.ends_transaction {
            // A rollback can remove objects that the private scope describes.
            self.namespace.discard_private_scope();
        }
        if ends_idle && self.attach_reset() {
            return;
        }
        if may_change_names && self.lease.kind != LeaseKind::Call {
            self.namespace.record_unknown_change();
            // A probe would take the snapshot of a transaction that has just begun.
            let can_probe = info.ends_in_transaction != Some(true)
                && !info.is_unterminated
                && !info.removes_prepared_statements;
            self.batch.trailer = self.namespace.find_probe(info.kind).filter(|_| can_probe);
        }
    }

    /// For a batch that ends outside a transaction: appends the reset if the backend may then go
    /// to another caller. Returns whether it may.
    #[inline]
    pub(super) fn attach_reset(&mut self) -> bool {
        let protocol = self.driver.connection().protocol();
        let is_handed_over = self.lease.kind != LeaseKind::Conn || protocol.has_shared_backends();
        let needs_reset = protocol.changes().needs_reset
            || !matches!(self.batch.risk, CommitRisk::None | CommitRisk::ReadOnly)
            || self.shared.config.reset == Reset::Always;
        if is_handed_over && needs_reset {
            self.batch.trailer = self.find_reset_trailer();
        }
        is_handed_over
    }

    /// Sends the batch. If this fails, nothing was written.
    #[inline]
    pub(super) fn send_batch(&mut self) -> Result<()> {
        self.send_batch_checking_socket(true)
    }

    pub(super) fn send_batch_checking_socket(&mut self, checks_socket: bool) -> Result<()> {
        if self.status() == TransactionStatus::Idle {
            self.transaction_started_at = self.call_started_at;
        }
        self.next_batch.has_reset =
            self.batch.trailer.as_ref().is_some_and(|trailer| trailer.is_reset);
        let connection = self.driver.connection();
        let result = if checks_socket {
            connection.send(&mut self.batch, false)
        } else {
            connection.send_unchecked(&mut self.batch, false)
        };
        result.map_err(|error| self.driver.attach_server_error(error))?;
        if self.shared.config.reset == Reset::Always {
            self.protocol().changes_mut().needs_reset = true;
        }
        if self.next_batch.has_pending_commands {
            self.record_pending_commands_sent();
        }
        self.next_batch.sent_at = Some(Instant::now());
        self.sent_batch = Some(std::mem::take(&mut self.next_batch));
        Ok(())
    }

    /// Starts a batch that is one Query message.
    pub(super) fn start_script(&mut self, sql: impl AsRef<[u8]>) -> Result<()> {
        // If a command before the Query failed, the server would skip the Query and never respond.
        self.flush_pending_commands()?;
        self.discard_unsent_batch();
        self.batch.push_script(sql)
    }

    /// Runs a script of the session's own, and returns the values of all its rows as text.
    /// `values` keeps those that arrived before an error.
    pub(crate) fn query_text_values(&mut self, sql: &str, values: &mut Vec<String>) -> Result<()> {
        self.start_script(sql)?;
        self.batch.mutes_notices = true;
        self.send_batch()?;
        self.read_text_values(values)
    }

    /// Runs a script of the session's own, to which the rules for the caller's SQL do not apply.
    pub(crate) fn execute_internal(&mut self, sql: &str) -> Result<()> {
        self.query_text_values(sql, &mut Vec::new())
    }

    /// Runs `sql` even if the call context has ended. If it fails, the connection is closed.
    pub(crate) fn execute_cleanup(&mut self, sql: &str) -> Result<()> {
        self.finish_leaked_stream();
        self.connection().start_cleanup();
        let result = self.drain_client().and_then(|()| self.execute_internal(sql));
        result.inspect_err(|error: &Error| self.abort(error))
    }
}
