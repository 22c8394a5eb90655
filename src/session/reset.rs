//! Putting a session into its initial state: when it is created, and when a lease ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::namespace::Namespace;
use super::profile::{AccessMode, SERVER_PROFILE_SQL, ServerProfile};
use super::reset_plan::{InitialState, POOLER_SETTINGS_SQL, ResetPlan};
use super::settings::build_set_sql;
use super::{LeaseState, Session};
use crate::config::Reset;
use crate::context::CallContext;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{SessionChanges, Trailer, TransactionStatus};

/// Buffers never shrink, so a connection that has needed a larger one is not reused.
const MAX_BUFFER_SIZE: usize = 4 << 20;

/// The minimum age at which a connection to an unexpectedly read-only server is replaced.
const PRIMARY_SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// What to do with a session whose lease has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReleaseAction {
    Reuse,
    Broken,
    Discard,
    /// The server has become read-only, so the pool's other connections are unusable too.
    DiscardAll,
}

impl Session {
    /// Applies the configured settings and hook to a new session, and plans its reset.
    pub(crate) fn initialize(&mut self, mut profile: ServerProfile) -> Result<()> {
        // This frees the descriptor on which the client waited during startup.
        self.driver.drain_client()?;
        let shared = Arc::clone(&self.shared);
        let config = &shared.config;
        let mut pooler_settings = Vec::new();
        if !profile.has_own_backend_key && profile.has_plpgsql {
            _ = self.query_text_values(POOLER_SETTINGS_SQL, &mut pooler_settings);
        }
        let settings =
            config.settings.iter().map(|(name, value)| build_set_sql(name, value, false));
        let settings: Vec<String> = settings.collect::<Result<_>>()?;
        if !settings.is_empty() {
            self.execute_internal(&settings.join("; "))
                .map_err(|error| error.context("applying the settings"))?;
        }
        let hook_sql = self.run_hook()?;
        if !settings.is_empty() || config.after_connect.is_some() {
            let mut values = Vec::new();
            _ = self.query_text_values(&SERVER_PROFILE_SQL, &mut values);
            self.driver.check()?;
            profile.update(&values);
            if profile.access_mode == AccessMode::ReadWrite && profile.is_read_only {
                profile.access_mode = AccessMode::RequestedReadOnly;
            }
        }
        if profile.access_mode == AccessMode::ReadWrite {
            shared.has_seen_primary.store(true, Ordering::Relaxed);
        }
        if !profile.is_admin_console {
            // An empty query measures the round trip, by which later statements are judged slow.
            let started_at = Instant::now();
            self.execute_internal("")?;
            self.latency.record(started_at.elapsed());
        }
        self.protocol().set_synchronous_standby(profile.has_synchronous_standby);
        if config.statement_cache_capacity == 0 {
            self.protocol().stop_preparing_commands();
        }
        let changes = std::mem::take(self.protocol().changes_mut());
        self.namespace = Namespace::new(&profile, changes.has_temporary_objects);
        self.profile = profile;
        if config.reset != Reset::Never && !self.profile.is_admin_console {
            let (profile, protocol) = (&self.profile, self.driver.connection().protocol());
            let (pooler_settings, hook_sql) = (pooler_settings.as_chunks().0, &hook_sql);
            self.reset_plan = ResetPlan::new(&InitialState {
                config,
                profile,
                protocol,
                pooler_settings,
                hook_sql,
            });
        }
        Ok(())
    }

    /// Runs `after_connect`, and returns the SQL that it sent.
    fn run_hook(&mut self) -> Result<Vec<String>> {
        let Some(hook) = self.shared.config.after_connect.clone() else { return Ok(Vec::new()) };
        let (result, sql) = self
            .driver
            .record_client_sql(|client| catch_unwind(AssertUnwindSafe(|| hook(client))))?;
        result
            .map_err(|panic| Error::panicked(ErrorKind::Connect, "after_connect", &*panic))?
            .map_err(|error| {
                Error::caused_by(ErrorKind::Connect, error).context("after_connect")
            })?;
        self.driver.drain_client()?;
        if self.status() != TransactionStatus::Idle {
            return Err(Error::usage("after_connect left a transaction open"));
        }
        Ok(sql)
    }

    /// Returns the reset to pipeline with a batch, if it can be pipelined.
    #[inline]
    pub(super) fn find_reset_trailer(&self) -> Option<Arc<Trailer>> {
        self.reset_plan.find_pipelined_trailer(self.lease.has_run_user_code)
    }

    /// Undoes what the lease left behind, in bounded time.
    #[inline]
    pub(crate) fn end_lease(&mut self) -> ReleaseAction {
        self.finish_leaked_stream();
        let action = if self.is_clean() {
            ReleaseAction::Reuse
        } else {
            self.clean_up().unwrap_or_else(|error| {
                log::warn!("closing a broken connection to {}: {error}", self.shared.config);
                ReleaseAction::Broken
            })
        };
        if self.lease.has_been_reset {
            self.shared.counters.resets.increment();
        }
        (self.lease, self.idle_registration, self.scheduled_check) =
            (LeaseState::default(), None, None);
        self.namespace.end_lease();
        let connection = self.driver.connection();
        *connection.context_mut() = CallContext::default();
        connection.protocol_mut().publish_ddl();
        *connection.protocol_mut().changes_mut() = SessionChanges::default();
        action
    }

    /// Whether nothing is left to do. This is the usual case, because the reset is pipelined.
    #[inline]
    fn is_clean(&mut self) -> bool {
        let has_open_work = self.lease.has_used_client
            || self.depth() > 0
            || !self.lease.deallocate_script.is_empty();
        if has_open_work || self.must_discard() || self.needs_reset() {
            return false;
        }
        let connection = self.driver.connection();
        let protocol = connection.protocol();
        connection.check().is_ok()
            && protocol.status() == TransactionStatus::Idle
            && !protocol.changes().saw_read_only_error
            && !protocol.has_notifications()
    }

    #[inline]
    fn needs_reset(&mut self) -> bool {
        let changes = self.driver.connection().protocol().changes();
        self.reset_plan.is_enabled() && (changes.needs_reset || changes.has_changed_parameters())
    }

    /// Whether the session has state that no reset removes.
    #[inline]
    fn must_discard(&mut self) -> bool {
        let connection = self.driver.connection();
        let changes = connection.protocol().changes();
        let keeps_changes = self.shared.config.reset == Reset::Never
            && (changes.has_visible_change || changes.has_changed_parameters());
        self.lease.must_discard
            || keeps_changes
            || changes.has_removed_prepared_statements
            || changes.has_loaded_library
            // A proxy may still deliver the request, and cancel the next caller's statement.
            || (connection.has_sent_cancel_request() && !self.profile.has_own_backend_key)
            || connection.largest_buffer_size().max(self.batch.capacity()) > MAX_BUFFER_SIZE
            || connection.protocol().has_foreign_encoding()
    }

    #[cold]
    fn clean_up(&mut self) -> Result<ReleaseAction> {
        _ = self.roll_back_to(0);
        self.driver.check()?;
        if self.status() != TransactionStatus::Idle {
            log::warn!(
                "rolling back a transaction that was still open when its connection was released"
            );
            self.shared.counters.leaked_transactions.increment();
            self.send_rollback(None)?;
        }
        let has_shared_backends = self.protocol().has_shared_backends();
        let saw_read_only_error = self.protocol().changes().saw_read_only_error;
        // Closing the connection resets a backend of its own, but not one that a pooler keeps.
        if self.must_discard() && !has_shared_backends {
            return Ok(ReleaseAction::Discard);
        }
        if self.needs_reset() {
            self.reset_session()?;
        }
        self.deallocate_statements()?;
        if self.protocol().changes().has_changed_parameters() {
            if has_shared_backends {
                return Ok(ReleaseAction::Discard);
            }
            // The server's defaults have changed, and prepared statements reflect the old ones.
            self.statements.remove_scope(None, self.driver.connection().protocol_mut());
        }
        if self.must_discard() {
            return Ok(ReleaseAction::Discard);
        }
        self.driver.clear_notifications();
        if self.lease.has_used_client {
            // The client may have cached types from a transaction that was rolled back.
            self.namespace.type_cache_version = Default::default();
        }
        if saw_read_only_error { self.check_primary() } else { Ok(ReleaseAction::Reuse) }
    }

    /// Resets the session in a round trip of its own.
    fn reset_session(&mut self) -> Result<()> {
        self.lease.has_run_user_code |= self.reset_plan.reruns_hook;
        self.discard_unsent_batch();
        self.batch.trailer = self.reset_plan.find_trailer(self.lease.has_run_user_code);
        self.send_batch()?;
        self.finish_batch().map_err(|error| error.context("resetting the session"))?;
        if self.reset_plan.reruns_hook {
            self.deallocate_statements()?;
            self.run_hook()?;
        }
        Ok(())
    }

    fn deallocate_statements(&mut self) -> Result<()> {
        let script = std::mem::take(&mut self.lease.deallocate_script);
        if !script.is_empty() {
            let had_removed = self.protocol().changes().has_removed_prepared_statements;
            self.execute_internal(&script)?;
            self.protocol().changes_mut().has_removed_prepared_statements = had_removed;
        }
        Ok(())
    }

    /// After a write was rejected, distinguishes a failover from a deliberately read-only
    /// transaction or pool.
    fn check_primary(&mut self) -> Result<ReleaseAction> {
        match self.profile.access_mode {
            AccessMode::ReadWrite => {
                let mut values = Vec::new();
                self.query_text_values("SHOW transaction_read_only", &mut values)?;
                if values == ["on"] {
                    log::warn!("the server has become read-only; closing all connections to it");
                    return Ok(ReleaseAction::DiscardAll);
                }
            }
            AccessMode::ReadOnly
                if self.shared.has_seen_primary.load(Ordering::Relaxed)
                    && self.created_at.elapsed() > PRIMARY_SEARCH_INTERVAL =>
            {
                return Ok(ReleaseAction::Discard);
            }
            _ => {}
        }
        Ok(ReleaseAction::Reuse)
    }
}
