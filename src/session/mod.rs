//! One pooled connection: its statements, transactions and session state.
//!
//! Every piece of the caller's work runs inside [`Session::call`], which guarantees that no batch
//! is left in flight. An operation obtains a description from `prepare`, builds and sends a `batch`,
//! and reads its `response`. `reset` restores the session when the lease ends.

mod batch;
mod execution;
mod idle_monitor;
mod latency;
mod monitored;
mod namespace;
pub(crate) mod operations;
mod prepare;
mod profile;
mod reset;
mod reset_plan;
mod response;
mod settings;
mod statement_cache;
mod test_scope;
#[cfg(test)]
mod tests;
mod transaction;
mod tx_options;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use postgres::Client;

use batch::BatchState;
pub(crate) use execution::QueryResult;
use idle_monitor::{IdleMonitor, Registration};
use latency::LatencyTracker;
use namespace::Namespace;
use operations::Stream;
pub(crate) use profile::{AccessMode, SERVER_PROFILE_SQL, ServerProfile};
pub(crate) use reset::ReleaseAction;
use reset_plan::ResetPlan;
use statement_cache::StatementCache;
use transaction::TransactionScope;
pub use tx_options::{Isolation, TxOptions};

use crate::catalog::{Catalog, Scope};
use crate::config::{Config, PoolMode};
use crate::connection::Connection;
use crate::context::CallContext;
use crate::driver::{ClientRules, Driver};
use crate::error::{Error, Result};
use crate::protocol::{Batch, CommitStatus, Protocol, TransactionStatus};
use crate::telemetry::{Hook, StatementCounters};

/// The state that all sessions of one pool share.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) counters: StatementCounters,
    /// The pool's event hook.
    pub(crate) hook: Arc<Hook>,
    pub(crate) catalog: Catalog,
    /// Whether any connection was writable when it was established.
    has_seen_primary: AtomicBool,
    idle_monitor: IdleMonitor,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Shared {
        Shared {
            catalog: Catalog::new(config.statement_cache_capacity),
            config,
            counters: StatementCounters::default(),
            hook: Arc::default(),
            has_seen_primary: AtomicBool::new(false),
            idle_monitor: IdleMonitor::default(),
        }
    }
}

/// What a lease is for, which determines when it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LeaseKind {
    /// One call on a `Db`.
    Call,
    /// One transaction on a `Db`.
    Transaction,
    #[default]
    Conn,
}

/// The part of a session's state that ends with its lease.
#[derive(Default)]
struct LeaseState {
    kind: LeaseKind,
    /// Whether the user has had `postgres::Client` since the session's last call.
    client_is_exposed: bool,
    has_used_client: bool,
    /// Whether a statement that can run arbitrary code has been sent since the last reset.
    has_run_user_code: bool,
    has_been_reset: bool,
    /// A script that removes the statements that SQL's PREPARE has created.
    deallocate_script: String,
    /// Whether the transaction has a `statement_timeout` that stands in for cancel requests.
    has_fallback_timeout: bool,
    must_discard: bool,
    /// Whether the transaction is that of `Db::begin_test`, which outlasts the context of each call.
    is_test: bool,
    /// Whether the test is running a call on a `Db`.
    simulates_call: bool,
    /// Whether a verified read is sent without first checking for a closed socket.
    skips_socket_check: bool,
}

pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) created_at: Instant,
    /// The index of the connection's host in the config.
    pub(crate) host_index: usize,
    driver: Driver,
    profile: ServerProfile,
    reset_plan: ResetPlan,
    namespace: Namespace,
    statements: StatementCache,
    latency: LatencyTracker,
    batch: Batch,
    next_batch: BatchState,
    /// The scope whose schema check the next batch carries.
    scheduled_check: Option<Arc<Scope>>,
    /// What the last batch did.
    last_commit_status: CommitStatus,
    /// `Some` while a batch is in flight.
    sent_batch: Option<BatchState>,
    /// `Some` while the caller is reading the batch in flight row by row.
    stream: Option<Stream>,
    /// The transaction and its savepoints, outermost first.
    scopes: Vec<TransactionScope>,
    lease: LeaseState,
    idle_registration: Option<Registration>,
    call_started_at: Instant,
    /// The start of the last call that sent a batch from outside a transaction.
    transaction_started_at: Instant,
}

/// The state at the start of a call, which [`Session::end_call`] restores.
#[derive(Clone, Copy)]
struct CallStart {
    depth: usize,
}

impl Session {
    pub(crate) fn new(driver: Driver, shared: Arc<Shared>, host_index: usize) -> Session {
        let now = Instant::now();
        Session {
            created_at: now,
            host_index,
            driver,
            profile: ServerProfile::default(),
            reset_plan: ResetPlan::default(),
            namespace: Namespace::default(),
            statements: StatementCache::new(shared.config.statement_cache_capacity),
            shared,
            latency: LatencyTracker::default(),
            batch: Batch::default(),
            next_batch: BatchState::default(),
            scheduled_check: None,
            last_commit_status: CommitStatus::NotStarted,
            sent_batch: None,
            stream: None,
            scopes: Vec::new(),
            lease: LeaseState::default(),
            idle_registration: None,
            call_started_at: now,
            transaction_started_at: now,
        }
    }

    #[inline]
    pub(crate) fn connection(&mut self) -> &mut Connection {
        self.driver.connection()
    }

    #[inline]
    fn protocol(&mut self) -> &mut Protocol {
        self.driver.connection().protocol_mut()
    }

    #[inline]
    fn status(&mut self) -> TransactionStatus {
        self.protocol().status()
    }

    #[inline]
    pub(crate) fn start_lease(&mut self, kind: LeaseKind, context: CallContext) {
        (self.lease.kind, self.lease.skips_socket_check) = (kind, kind == LeaseKind::Call);
        *self.connection().context_mut() = context;
    }

    /// Makes every batch of this lease check for a closed socket first.
    pub(crate) fn require_socket_check(&mut self) {
        self.lease.skips_socket_check = false;
    }

    pub(crate) fn lease_kind(&self) -> LeaseKind {
        self.lease.kind
    }

    pub(crate) fn is_behind_pooler(&mut self) -> bool {
        self.shared.config.pool_mode == PoolMode::Session || self.protocol().has_shared_backends()
    }

    pub(crate) fn context(&mut self) -> CallContext {
        let context = self.connection().context().clone();
        self.monitor_idle_transaction();
        context
    }

    /// Replaces the deadline, and returns the previous one.
    pub(crate) fn set_deadline(&mut self, deadline: Option<Instant>) -> Option<Instant> {
        let previous = std::mem::replace(&mut self.connection().context_mut().deadline, deadline);
        self.monitor_idle_transaction();
        previous
    }

    /// Runs one operation of the caller, who started it at `now`. However it ends, even by a panic,
    /// it leaves no savepoint of its own open, and no batch in flight unless it started a stream.
    #[inline]
    pub(crate) fn call<T>(
        &mut self,
        now: Instant,
        operation: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        self.finish_leaked_stream();
        let start = CallStart { depth: self.depth() };
        (self.call_started_at, self.last_commit_status) = (now, CommitStatus::NotStarted);
        self.discard_sent_commands();
        self.connection().start_call();
        let result = catch_unwind(AssertUnwindSafe(|| {
            self.drain_client()?;
            self.check_transaction()?;
            operation(self)
        }));
        if self.stream.is_none() {
            self.end_call(start);
        }
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    #[inline]
    fn end_call(&mut self, start: CallStart) {
        if self.sent_batch.is_some() || self.depth() > start.depth {
            // A failure here closes the connection or fails the transaction, so it is not lost.
            _ = self.roll_back_to(start.depth);
        }
        self.statements.trim(self.driver.connection().protocol_mut());
        self.monitor_idle_transaction();
    }

    /// Returns `postgres::Client`, under the lease's call context.
    pub(crate) fn client(&mut self) -> &mut Client {
        self.finish_leaked_stream();
        if !std::mem::replace(&mut self.lease.has_used_client, true) {
            // The client must see types as a new connection would.
            self.driver.clear_type_cache();
        }
        if self.status() == TransactionStatus::Idle {
            self.transaction_started_at = Instant::now();
        }
        (self.lease.client_is_exposed, self.lease.has_run_user_code) = (true, true);
        if self.lease.is_test {
            // Sends the call's savepoint. A failure closes the connection, which the client reports.
            _ = self.call(Instant::now(), Session::flush_pending_commands);
        }
        self.namespace.record_unknown_change();
        self.connection().start_call();
        let reset = self.protocol().has_shared_backends().then(|| self.find_reset_trailer());
        let rules =
            ClientRules { is_in_managed_transaction: self.depth() > 0, reset: reset.flatten() };
        self.monitor_idle_transaction();
        self.driver.expose_client(rules)
    }

    #[inline]
    fn drain_client(&mut self) -> Result<()> {
        if std::mem::take(&mut self.lease.client_is_exposed) {
            self.driver.drain_client()?;
        }
        Ok(())
    }

    /// Fails if the server has closed the connection. It needs no round trip.
    pub(crate) fn check_socket(&mut self) -> Result<()> {
        self.connection().check_socket().map_err(|error| self.driver.attach_server_error(error))
    }

    /// Closes the connection. All later work on it fails with the reason that `error` gives.
    pub(crate) fn abort(&mut self, error: &Error) {
        self.connection().abort(error.kind(), error.to_string());
    }
}
