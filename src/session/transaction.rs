//! Transactions and savepoints. Opening one sends nothing: it is pipelined with the next batch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use postgres::error::SqlState;

use super::namespace::NameSettings;
use super::settings::build_set_sql;
use super::{LeaseKind, Session, TxOptions};
use crate::catalog::Description;
use crate::driver::decode_error;
use crate::error::{Error, ErrorKind, Result, RetryPolicy};
use crate::protocol::message::field;
use crate::protocol::{CommitRisk, CommitStatus, Ending, TransactionStatus};
use crate::sql::{self, StatementKind};

/// How long unread responses of `postgres::Client` may delay a rollback before they are cancelled.
const CLIENT_DRAIN_TIMEOUT: Duration = Duration::from_millis(20);

/// A transaction, or a savepoint inside one.
pub(super) struct TransactionScope {
    /// `None` for the outermost transaction.
    savepoint: Option<String>,
    /// The commands that open the scope, and then those that wait for the next batch.
    commands: Vec<PendingCommand>,
    /// How many of `commands` have been sent. They are kept so that the call can be repeated.
    sent_count: usize,
    is_sent: bool,
    /// The settings to which a rollback returns.
    outer_settings: Option<NameSettings>,
    /// The names of the open cursors that its rollback would close.
    cursors: Vec<String>,
}

pub(super) enum PendingCommand {
    Sql(String),
    /// A statement from `execute_deferred`, with its encoded parameters.
    Statement(Arc<Description>, Bytes),
}

impl Session {
    /// The number of open scopes.
    #[inline]
    pub(crate) fn depth(&self) -> usize {
        self.scopes.len()
    }

    /// Whether the outermost scope has been sent to the server.
    #[inline]
    pub(crate) fn has_begun(&self) -> bool {
        self.scopes.first().is_some_and(|scope| scope.is_sent)
    }

    pub(super) fn is_innermost_scope_sent(&self) -> bool {
        self.scopes.last().is_some_and(|scope| scope.is_sent)
    }

    /// Whether the next statement runs in a transaction block, which the caller's SQL may have opened.
    #[inline]
    pub(super) fn is_in_transaction(&mut self) -> bool {
        self.depth() > 0 || self.status() != TransactionStatus::Idle
    }

    /// Opens a transaction for the caller, or a savepoint if one is open.
    pub(crate) fn begin(&mut self, options: &TxOptions) -> Result<()> {
        self.call(Instant::now(), |session| match (session.depth(), session.status()) {
            (0, TransactionStatus::Idle) => {
                session.protocol().changes_mut().last_error = None;
                Ok(())
            }
            (0, _) => {
                Err(Error::usage("raw SQL has already opened a transaction on this connection"))
            }
            _ => Ok(()),
        })?;
        let result = self.push_scope(options);
        self.monitor_idle_transaction();
        result
    }

    pub(super) fn push_scope(&mut self, options: &TxOptions) -> Result<()> {
        // The savepoint would not be created, and its rollback could find an older one.
        if self.status() == TransactionStatus::Failed {
            return Err(self.build_aborted_error("it cannot continue"));
        }
        let savepoint = self.is_in_transaction().then(|| format!("millpond_{}", self.depth()));
        let opening = savepoint
            .as_ref()
            .map_or_else(|| options.build_begin_sql(), |name| format!("SAVEPOINT {name}"));
        let mut commands = vec![PendingCommand::Sql(opening)];
        if savepoint.is_some() && options.read_only == Some(true) {
            commands.push(PendingCommand::Sql("SET TRANSACTION READ ONLY".into()));
        }
        let outer_settings = self.namespace.settings();
        let mut settings = outer_settings.clone();
        for (name, value) in &options.settings {
            commands.push(PendingCommand::Sql(build_set_sql(name, value, true)?));
            self.protocol().changes_mut().has_changed_settings |=
                sql::setting_affects_parsing(name);
            match (&*name.to_ascii_lowercase(), &mut settings) {
                ("search_path", Some(settings)) => settings.search_path = Some(value[..].into()),
                ("role", Some(settings)) => settings.role = Some(value[..].into()),
                ("session_authorization", _) => self.namespace.distrusts_pool = true,
                _ => {}
            }
        }
        self.namespace.set_settings(settings);
        if self.scopes.is_empty() {
            self.protocol().changes_mut().start_transaction();
            self.lease.has_fallback_timeout = false;
        }
        let scope = TransactionScope {
            savepoint,
            commands,
            sent_count: 0,
            is_sent: false,
            outer_settings,
            cursors: Vec::new(),
        };
        self.scopes.push(scope);
        Ok(())
    }

    /// Queues `command` for the next batch of the innermost scope.
    pub(super) fn defer_command(&mut self, command: PendingCommand) {
        self.scopes.last_mut().expect("a scope is open").commands.push(command);
    }

    /// Records that the innermost scope has opened the cursor `name`.
    pub(super) fn register_cursor(&mut self, name: String) {
        self.scopes.last_mut().expect("a scope is open").cursors.push(name);
    }

    pub(super) fn has_cursor(&self, name: &str) -> bool {
        self.scopes.iter().flat_map(|scope| &scope.cursors).any(|cursor| cursor == name)
    }

    /// Queues the CLOSE in the cursor's own scope, so that only a rollback that also closes the
    /// cursor discards it.
    pub(super) fn close_cursor_later(&mut self, name: &str) {
        for scope in &mut self.scopes {
            if let Some(index) = scope.cursors.iter().position(|cursor| cursor == name) {
                scope.cursors.swap_remove(index);
                scope.commands.push(PendingCommand::Sql(format!("CLOSE {name}")));
            }
        }
    }

    /// Adds the unsent commands of all scopes to the batch. Returns whether there were any.
    #[inline]
    pub(super) fn push_pending_commands(&mut self) -> Result<bool> {
        if !self.has_pending_commands() {
            return Ok(false);
        }
        let scopes = std::mem::take(&mut self.scopes);
        let mut pending = scopes.iter().flat_map(|scope| &scope.commands[scope.sent_count..]);
        let result = pending.try_for_each(|command| match command {
            PendingCommand::Sql(sql) => self.batch.push_sql(sql),
            PendingCommand::Statement(description, params) => {
                self.protocol().changes_mut().needs_reset = true;
                let deferred = (self.batch.next_index(), Arc::clone(description));
                self.next_batch.deferred_statements.push(deferred);
                self.push_encoded_execution(description, params, &[], false)
            }
        });
        self.scopes = scopes;
        result.map(|()| true)
    }

    #[inline]
    fn has_pending_commands(&self) -> bool {
        self.scopes.iter().any(|scope| scope.sent_count < scope.commands.len())
    }

    /// The number of bytes in deferred statements that have not been sent.
    pub(super) fn measure_deferred_statements(&self) -> usize {
        let pending =
            self.scopes.last().map_or(&[][..], |scope| &scope.commands[scope.sent_count..]);
        let measure = |command: &PendingCommand| match command {
            PendingCommand::Sql(sql) => sql.len(),
            PendingCommand::Statement(description, params) => description.sql.len() + params.len(),
        };
        // Each statement also needs message headers, and this bounds their number.
        pending.iter().map(|command| 256 + measure(command)).sum()
    }

    pub(super) fn record_pending_commands_sent(&mut self) {
        for scope in &mut self.scopes {
            (scope.is_sent, scope.sent_count) = (true, scope.commands.len());
        }
    }

    /// Frees the commands that earlier calls sent. Only the call that sent them can be repeated.
    #[inline]
    pub(super) fn discard_sent_commands(&mut self) {
        for scope in &mut self.scopes {
            scope.commands.drain(..std::mem::take(&mut scope.sent_count));
        }
    }

    /// Sends the pending commands in a round trip of their own.
    pub(crate) fn flush_pending_commands(&mut self) -> Result<()> {
        if self.has_pending_commands() {
            self.start_batch()?;
            self.send_batch()?;
            self.finish_batch()?;
        }
        Ok(())
    }

    /// Takes over the transaction of `broken`, in which only its first call had been sent.
    pub(crate) fn inherit_transaction(&mut self, broken: &mut Session) {
        self.scopes = std::mem::take(&mut broken.scopes);
        self.namespace.set_settings(broken.namespace.settings());
        let has_changed_settings = broken.protocol().changes().has_changed_settings;
        self.protocol().changes_mut().has_changed_settings = has_changed_settings;
        self.lease.has_run_user_code = broken.lease.has_run_user_code;
        self.mark_scopes_unsent();
    }

    /// Prepares to repeat a call that failed on stale metadata, and returns whether that is
    /// possible. If the call started the transaction, the transaction is started again.
    pub(crate) fn prepare_retry(&mut self, had_begun: bool) -> bool {
        if had_begun || !self.has_begun() {
            return self.status() != TransactionStatus::Failed;
        }
        if self.status() != TransactionStatus::Idle && self.send_rollback(None).is_err() {
            return false;
        }
        self.protocol().changes_mut().last_error = None;
        self.mark_scopes_unsent();
        true
    }

    fn mark_scopes_unsent(&mut self) {
        self.scopes.iter_mut().for_each(|scope| (scope.is_sent, scope.sent_count) = (false, 0));
    }

    /// Fails if the transaction has ended on the server, so that no statement runs outside it.
    #[inline]
    pub(super) fn check_transaction(&mut self) -> Result<()> {
        if !self.has_begun() {
            return Ok(());
        }
        self.driver.check()?;
        let changes = self.driver.connection().protocol().changes();
        if let Some(reason) = changes.idle_rollback_reason {
            return Err(reason.error().with_hint("the transaction has been rolled back"));
        }
        if changes.has_ended_transaction {
            let message =
                "a COMMIT or ROLLBACK on postgres::Client has already ended the transaction";
            return Err(
                CommitStatus::Unknown.apply(Error::new(ErrorKind::TransactionAborted, message))
            );
        }
        if self.status() == TransactionStatus::Idle {
            return Err(self.build_aborted_error("it cannot continue"));
        }
        Ok(())
    }

    /// Commits the innermost scope. If that fails, it must still be rolled back.
    pub(crate) fn commit(&mut self) -> Result<()> {
        let scope = self.scopes.last().expect("a scope is open");
        let has_statements =
            scope.commands.iter().any(|c| matches!(c, PendingCommand::Statement(..)));
        if !scope.is_sent && !has_statements {
            self.connection().context().check()?;
            self.pop_committed_scope();
            return Ok(());
        }
        if self.status() == TransactionStatus::Failed {
            return Err(self.build_aborted_error("nothing was committed"));
        }
        self.start_batch()?;
        self.push_commit(false)?;
        self.send_batch()?;
        self.finish_batch().map(drop)
    }

    /// Commits for a call that has delivered data, and so must not be repeated.
    pub(super) fn commit_without_retry(&mut self) -> Result<()> {
        self.commit().map_err(|error| error.with_retry(RetryPolicy::Never))
    }

    /// Ends the batch with the COMMIT or RELEASE of the innermost scope, which is popped if the
    /// batch succeeds. `has_side_effects` describes the statements in this batch.
    pub(super) fn push_commit(&mut self, has_side_effects: bool) -> Result<()> {
        self.next_batch.closes_scope = true;
        let has_side_effects = has_side_effects || self.protocol().changes().needs_reset;
        if let Some(name) = &self.scopes.last().expect("a scope is open").savepoint {
            self.batch.risk =
                if has_side_effects { CommitRisk::InTransaction } else { CommitRisk::ReadOnly };
            return self.batch.push_release(name);
        }
        self.batch.risk = if has_side_effects { CommitRisk::Atomic } else { CommitRisk::ReadOnly };
        (self.batch.ending, self.batch.trailer) = (Ending::Commit, None);
        if !self.attach_reset() && self.lease.has_run_user_code {
            // Deferred triggers run during the commit.
            self.batch.trailer = self.namespace.find_probe(StatementKind::Utility);
        }
        Ok(())
    }

    pub(super) fn pop_committed_scope(&mut self) {
        let Some(mut scope) = self.scopes.pop() else { return };
        if let Some(outer) = self.scopes.last_mut() {
            outer.cursors.append(&mut scope.cursors);
        }
        if scope.savepoint.is_none() {
            // SET LOCAL has ended, and SET has not. A probe or reset with the COMMIT tells which.
            let is_exact = !scope.is_sent || !self.protocol().changes().needs_reset;
            let is_unchanged = self.namespace.settings() == scope.outer_settings;
            self.namespace.set_settings(scope.outer_settings.filter(|_| is_exact || is_unchanged));
            self.end_transaction();
        }
    }

    fn end_transaction(&mut self) {
        // ON COMMIT DROP and ROLLBACK remove objects that the private scope may describe.
        self.namespace.discard_private_scope();
        if self.lease.has_used_client {
            self.driver.end_managed_transaction();
        }
    }

    /// Ends the innermost scope, a savepoint, without rolling it back. Unless the transaction has
    /// failed, its RELEASE is sent with the next batch.
    pub(super) fn release_savepoint_later(&mut self) -> Result<()> {
        if self.status() == TransactionStatus::Failed {
            self.scopes.pop();
        } else if self.depth() == 1 {
            // The caller's own SQL opened the transaction, so there is no scope to queue it in.
            self.commit_without_retry()?;
        } else if let Some(name) = self.scopes.pop().and_then(|scope| scope.savepoint) {
            self.defer_command(PendingCommand::Sql(format!("RELEASE {name}")));
        }
        Ok(())
    }

    /// Rolls back the scopes beyond the first `count`, whose `Tx` was dropped or leaked.
    #[inline]
    pub(crate) fn roll_back_nested_scopes(&mut self, count: usize) {
        self.finish_leaked_stream();
        if self.depth() > count {
            // A failure here closes the connection or fails the outer transaction, so it is not lost.
            _ = self.roll_back_to(count);
        }
    }

    /// Cancels any running statement and rolls back the scopes from `depth` on, under the cleanup
    /// timeout.
    pub(crate) fn roll_back_to(&mut self, depth: usize) -> Result<()> {
        let result = self.roll_back_scopes(depth);
        self.monitor_idle_transaction();
        result
    }

    fn roll_back_scopes(&mut self, depth: usize) -> Result<()> {
        self.stream = None;
        self.connection().start_cleanup();
        if self.sent_batch.is_some() {
            _ = self.abandon_batch();
        }
        if self.lease.client_is_exposed && self.scopes.get(depth).is_some_and(|scope| scope.is_sent)
        {
            self.connection().cancel_after(CLIENT_DRAIN_TIMEOUT);
        }
        let drained = self.drain_client();
        let was_intact = self.check_transaction();
        let Some(scope) = self.scopes.drain(depth.min(self.depth())..).next() else {
            return Ok(());
        };
        self.namespace.set_settings(scope.outer_settings);
        if scope.savepoint.is_none() {
            self.end_transaction();
        }
        if !scope.is_sent {
            return Ok(());
        }
        drained?;
        if self.status() != TransactionStatus::Idle {
            self.send_rollback(scope.savepoint.as_deref())?;
        }
        // A transaction that ended without committing is as good as rolled back.
        was_intact
            .or_else(|error| if error.outcome_unknown() { Err(error) } else { self.driver.check() })
    }

    /// Rolls back to `savepoint`, or the whole transaction.
    pub(super) fn send_rollback(&mut self, savepoint: Option<&str>) -> Result<()> {
        let changes = self.driver.connection().protocol_mut().changes_mut();
        let cause = changes.last_error.clone();
        // The rollback may remove objects that a private scope describes.
        changes.schema_change_count += u64::from(changes.schema_change_count > 0);
        let had_failed = self.status() == TransactionStatus::Failed;
        self.discard_unsent_batch();
        match savepoint {
            Some(name) => {
                self.batch.push_sql(&format!("ROLLBACK TO {name}"))?;
                self.batch.push_release(name)?;
            }
            None => {
                self.batch.push_sql("ROLLBACK")?;
                // A call that is about to be repeated keeps its scopes, and is reset later.
                if self.scopes.is_empty() {
                    self.attach_reset();
                }
            }
        }
        // In the prefix, the command tags are not taken for the caller's.
        self.batch.end_prefix();
        let result = self.send_batch().and_then(|()| self.finish_batch());
        if result.is_err() && had_failed {
            // A savepoint after a failed command was never created. The earlier error is the cause.
            self.protocol().changes_mut().last_error = cause;
        }
        let has_ended = savepoint.is_none() && self.status() == TransactionStatus::Idle;
        if has_ended { Ok(()) } else { result.map(drop) }
    }

    /// Whether the transaction's last error is one that running it again may avoid: a
    /// serialization failure, a deadlock or a stale cached statement.
    pub(crate) fn has_retryable_error(&mut self) -> bool {
        let codes = [SqlState::T_R_SERIALIZATION_FAILURE, SqlState::T_R_DEADLOCK_DETECTED];
        let changes = self.protocol().changes();
        changes.has_stale_statement
            || changes.last_error.as_ref().is_some_and(|error| {
                codes.iter().any(|code| code.code() == error.code())
                    || error.get(field::ROUTINE) == "RevalidateCachedQuery"
            })
    }

    /// Returns the error for a failed transaction, with the original failure as its cause.
    fn build_aborted_error(&mut self, consequence: &str) -> Error {
        let context = format!("the transaction has failed, so {consequence}");
        let error = match &self.protocol().changes().last_error {
            Some(cause) => {
                let mut error = decode_error(cause);
                // The statement is gone, so nothing shows whether the token is part of a password.
                error.redact_quoted_token();
                error.with_kind(ErrorKind::TransactionAborted).context(context)
            }
            None => Error::new(ErrorKind::TransactionAborted, context),
        };
        CommitStatus::NotCommitted.apply(error)
    }

    /// Returns `ErrorKind::Usage` if a `Db` call leaves a transaction open, because releasing the
    /// connection rolls it back.
    #[inline]
    pub(super) fn reject_open_transaction(&mut self) -> Result<()> {
        if self.lease.kind != LeaseKind::Call || self.status() == TransactionStatus::Idle {
            return Ok(());
        }
        Err(self.fail_call(Error::usage(
            "a call on a Db ended inside a transaction, which has been rolled back; use begin() or conn()",
        )))
    }
}
