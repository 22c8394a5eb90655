//! Simulates commits and leases inside a transaction that is never committed.
//!
//! The innermost scope of the test is a savepoint that stands for the current call. It is released
//! where the call would commit, and rolled back if the call fails.

use std::time::Instant;

use super::{LeaseKind, Session, TxOptions};
use crate::context::CallContext;
use crate::error::Result;
use crate::protocol::TransactionStatus;

/// Fires deferred constraints and triggers as a commit would, and defers them again. It names
/// them, because `ALL IMMEDIATE` would also apply to constraints that the test creates later.
const FIRE_DEFERRED_SQL: &str = "DO $$ DECLARE name text; BEGIN \
    FOR name IN SELECT DISTINCT pg_catalog.format('%s.%I', connamespace::pg_catalog.regnamespace, conname) \
        FROM pg_catalog.pg_constraint \
        WHERE condeferrable AND pg_catalog.has_schema_privilege(connamespace, 'USAGE') LOOP \
      EXECUTE 'SET CONSTRAINTS ' || name || ' IMMEDIATE'; \
    END LOOP; \
    FOR name IN SELECT DISTINCT pg_catalog.format('%s.%I', connamespace::pg_catalog.regnamespace, conname) \
        FROM pg_catalog.pg_constraint WHERE condeferred LOOP \
      BEGIN EXECUTE 'SET CONSTRAINTS ' || name || ' DEFERRED'; \
      EXCEPTION WHEN wrong_object_type OR insufficient_privilege THEN NULL; END; \
    END LOOP; END $$";

impl Session {
    /// Opens the transaction of a test. The lease's context does not limit it.
    pub(crate) fn begin_test(&mut self) -> Result<()> {
        self.begin(&TxOptions::new())?;
        self.call(Instant::now(), Session::flush_pending_commands)?;
        self.lease.is_test = true;
        *self.connection().context_mut() = CallContext::default();
        self.idle_registration = None;
        Ok(())
    }

    /// Starts a simulated lease, and returns the depth that includes its savepoint.
    pub(crate) fn start_test_lease(
        &mut self,
        kind: LeaseKind,
        context: CallContext,
    ) -> Result<usize> {
        context.check()?;
        self.push_scope(&TxOptions::new())?;
        self.lease.simulates_call = kind == LeaseKind::Call;
        *self.connection().context_mut() = context;
        Ok(self.depth())
    }

    /// Simulates a commit, unless a `Tx` or `Rows` is open beyond `depth`.
    pub(crate) fn commit_test_call(&mut self, depth: usize) -> Result<()> {
        if self.depth() != depth || self.stream.is_some() || !self.is_innermost_scope_sent() {
            return Ok(());
        }
        let result = self.call(Instant::now(), |session| {
            let has_written = session.protocol().changes().needs_reset;
            if has_written && session.status() != TransactionStatus::Failed {
                session.execute_internal(FIRE_DEFERRED_SQL)?;
            }
            Ok(())
        });
        if result.is_err() || self.status() == TransactionStatus::Failed {
            // A failure here closes the connection, which the next call reports.
            _ = self.roll_back_to(depth - 1);
        } else {
            self.release_savepoint_later()?;
        }
        result.and(self.push_scope(&TxOptions::new()))
    }

    /// Ends a simulated lease, with the reset that a real one would have.
    pub(crate) fn end_test_lease(&mut self, depth: usize) {
        self.roll_back_nested_scopes(depth);
        *self.connection().context_mut() = CallContext::default();
        if let Err(error) = self.commit_test_call(depth) {
            log::warn!("a call in a test transaction could not be completed: {error}");
        }
        self.roll_back_nested_scopes(depth - 1);
        self.lease.simulates_call = false;
        let Some(reset) = self.reset_plan.find_pipelined_trailer(false) else { return };
        let result = self.call(Instant::now(), |session| {
            session.connection().start_cleanup();
            session.start_batch()?;
            session.batch.trailer = Some(reset);
            session.send_batch()?;
            session.finish_batch()
        });
        // The reset may have dropped temporary objects.
        self.namespace.discard_private_scope();
        if let Err(error) = result {
            self.abort(&error);
        }
    }
}
