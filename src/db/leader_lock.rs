//! An advisory lock that owns its connection and reports its own loss.

use std::borrow::Borrow;
use std::fmt;
use std::os::fd::OwnedFd;
use std::panic::Location;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::dedicated::{MonitorThread, SharedLeaseGuard, build_resource_error, lock_mutex};
use super::lease::{Lease, LeaseRef};
use super::lock::release_lock;
use super::{Conn, Db, Tx, tx};
use crate::connection::Poller;
use crate::context::{self, CallContext, Cancel};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::TransactionStatus;
use crate::session::TxOptions;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Holds an advisory lock on a connection of its own, from [`Db::advisory_lock`]. Dropping it
/// unlocks.
///
/// Do the guarded work through its query methods. Each call first confirms with the server that the
/// lock is still held, so none starts without it. For other work, watch
/// [`loss_token`](LeaderLock::loss_token).
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut lock = db.advisory_lock(7_204_119)?;
/// assert!(db.try_advisory_lock(7_204_119)?.is_none());
///
/// let leader = std::thread::spawn(move || {
///     lock.batch_execute("SELECT 'only one process is here'")?;
///     lock.unlock()
/// });
/// leader.join().unwrap()?;
/// assert!(db.try_advisory_lock(7_204_119)?.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the lock is released when the guard is dropped"]
pub struct LeaderLock {
    state: Arc<LockState>,
    monitor: MonitorThread,
    /// Applies to the owner's calls.
    context: CallContext,
    /// Separate from the monitor's, which is waiting during the owner's checks.
    poller: Poller,
    /// Keeps the pool open.
    _db: Db,
}

/// The state that the guard shares with its monitor thread.
struct LockState {
    key: i64,
    /// `None` during a call of the owner, and after the lock is lost.
    lease: Mutex<Option<Lease>>,
    socket: OwnedFd,
    loss_reason: OnceLock<String>,
    loss_token: Cancel,
}

/// # Leader election
impl Db {
    /// Acquires the advisory lock `key` on a connection of its own, polling as
    /// [`Conn::advisory_lock`] does.
    ///
    /// A timeout or deadline of this `Db` limits only the wait. [`close`](Db::close) ends the wait,
    /// but does not release a lock that is held. The connection counts towards max open.
    #[track_caller]
    pub fn advisory_lock(&self, key: i64) -> Result<LeaderLock> {
        let mut context = self.build_context();
        context.cancels.push(self.pool.close_token().clone());
        let conn = self
            .acquire_lock_conn(context, Location::caller())
            .and_then(|mut conn| conn.wait_for_lock(key).map(|()| conn))
            .map_err(|error| self.map_close_error(error))?;
        LeaderLock::start(self, conn, key)
    }

    /// Like [`advisory_lock`](Db::advisory_lock), but returns `None` if another session has `key`.
    #[track_caller]
    pub fn try_advisory_lock(&self, key: i64) -> Result<Option<LeaderLock>> {
        let mut conn = self.acquire_lock_conn(self.build_context(), Location::caller())?;
        conn.try_acquire_lock(key)?.then(|| LeaderLock::start(self, conn, key)).transpose()
    }

    fn acquire_lock_conn(
        &self,
        context: CallContext,
        location: &'static Location<'static>,
    ) -> Result<Conn> {
        self.acquire_dedicated("a session advisory lock", context, location).map(Conn::new)
    }
}

impl LeaderLock {
    /// `conn` holds the lock `key`. If this fails, releasing `conn` unlocks it.
    fn start(db: &Db, conn: Conn, key: i64) -> Result<LeaderLock> {
        let mut lease = conn.into_lease();
        let socket = lease.session().connection().duplicate_socket();
        let state = Arc::new(LockState {
            key,
            socket: socket.map_err(build_resource_error)?,
            lease: Mutex::new(Some(lease)),
            loss_reason: OnceLock::new(),
            loss_token: Cancel::new(),
        });
        let poller = Poller::new().map_err(build_resource_error)?;
        let monitor_poller = Poller::new().map_err(build_resource_error)?;
        let (monitored, stop_token) = (Arc::clone(&state), Cancel::new());
        let monitor_context = CallContext { deadline: None, cancels: vec![stop_token.clone()] };
        let monitor = MonitorThread::spawn("millpond-lock", stop_token, move || {
            let run = || monitored.monitor(&monitor_poller, &monitor_context);
            monitor_context.with_waker(monitor_poller.signal(), run);
        })?;
        let context = CallContext { deadline: None, ..db.context.clone() };
        Ok(LeaderLock { state, monitor, context, poller, _db: db.clone() })
    }

    /// A token that is cancelled when the lock is lost or released. Wait on it, or pass it to
    /// [`Db::with_cancel`] to stop work on other connections.
    ///
    /// Between calls on the guard, the lock is checked every second. That detects an unlock by the
    /// owner's SQL and, after 5 seconds without a response, a silent network. On Linux, a closed
    /// connection is detected immediately, also during a call or a transaction.
    pub fn loss_token(&self) -> &Cancel {
        &self.state.loss_token
    }

    /// Confirms with the server that the lock is held. If it is lost, this and every later call
    /// fail with [`ConnectionLost`](ErrorKind::ConnectionLost) and the cause.
    pub fn check(&mut self) -> Result<()> {
        self.borrow_lease().map(drop)
    }

    /// Begins a transaction on the lock's connection.
    #[track_caller]
    pub fn begin(&mut self) -> Result<Tx<'_>> {
        self.begin_with(TxOptions::new())
    }

    /// Like [`begin`](LeaderLock::begin), with options.
    #[track_caller]
    pub fn begin_with(&mut self, options: impl Borrow<TxOptions>) -> Result<Tx<'_>> {
        Tx::new(self.borrow_lease()?, options.borrow())
    }

    /// See [`Db::transaction_with`].
    #[track_caller]
    pub fn transaction_with<T, E: From<Error>>(
        &mut self,
        options: impl Borrow<TxOptions>,
        work: impl FnMut(&mut Tx<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut lease = self.borrow_lease()?;
        tx::run_with_retries(&mut lease, options.borrow(), work)
    }

    /// Replaces the deadline for all later calls; `None`, the default, removes it. Cancel tokens
    /// still apply. A call that either ends keeps the lock, unless its connection has to be closed.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.context.deadline = deadline;
    }

    /// Releases the lock, as dropping does. Fails if it is known to be lost already.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    /// Returns the lease for one call or transaction, after confirming that the lock is held.
    pub(super) fn borrow_lease(&mut self) -> Result<LeaseRef<'_>> {
        self.monitor.check_process()?;
        let mut slot = lock_mutex(&self.state.lease, &self.context)?;
        self.state.verify(&mut slot, &self.poller, &self.context)?;
        let mut lease = slot.take().ok_or_else(|| {
            Error::usage("the lock's connection is in a Tx or Rows that was leaked")
        })?;
        *lease.session().connection().context_mut() = self.context.clone();
        Ok(LeaseRef::Monitored(Box::new(SharedLeaseGuard::new(lease, &self.state.lease))))
    }

    fn release(&mut self) -> Result<()> {
        self.monitor.check_process()?;
        self.state.loss_token.cancel();
        self.monitor.stop();
        let lease = self.state.lease.lock().take();
        self.state.check_loss()?;
        let Some(mut lease) = lease else { return Ok(()) };
        *lease.session().connection().context_mut() = self.context.clone();
        release_lock(lease.session(), self.state.key)
    }
}

impl LockState {
    /// Runs until the lock is lost or `context` ends.
    fn monitor(&self, poller: &Poller, context: &CallContext) {
        while self.check_loss().is_ok() && context.check().is_ok() {
            let is_closed = poller.wait_for_hangup(&self.socket, context::after(CHECK_INTERVAL));
            let mut slot = self.lease.lock();
            _ = self.verify(&mut slot, poller, context);
            if is_closed {
                self.record_loss(&mut slot, "its connection was closed");
            }
        }
    }

    /// Asks the server about the lock if the lease is in `slot`, and records a loss.
    fn verify(
        &self,
        slot: &mut Option<Lease>,
        poller: &Poller,
        context: &CallContext,
    ) -> Result<()> {
        let Some(session) = slot.as_mut().map(Lease::session) else { return self.check_loss() };
        // If the owner's SQL has opened a transaction, a query would fail or take its snapshot.
        let is_idle = session.connection().protocol().status() == TransactionStatus::Idle;
        let sql = if is_idle { self.build_check_sql() } else { String::new() };
        let grace_period = session.shared.config.cancel_grace;
        let result =
            session.run_monitored(&sql, (poller, &self.socket), context, grace_period, |_| {});
        session.connection().protocol_mut().take_notifications();
        match result {
            Ok(rows) if is_idle && rows.is_empty() => {
                self.record_loss(slot, "a statement on its connection released it");
            }
            Ok(_) => {}
            Err(error) if session.connection().check().is_ok() && context.check().is_err() => {
                return Err(error);
            }
            Err(error) => self.record_loss(slot, error),
        }
        self.check_loss()
    }

    /// Returns a query that has a row if this session holds the lock. `pg_locks` shows the halves
    /// of a `bigint` key in `classid` and `objid`, with `objsubid` 1.
    fn build_check_sql(&self) -> String {
        let key = self.key.cast_unsigned();
        format!(
            "SELECT 1 FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND classid = '{}' \
             AND objid = '{}' AND objsubid = 1 AND mode = 'ExclusiveLock' AND granted \
             AND pid = pg_catalog.pg_backend_pid()",
            key >> 32,
            key as u32
        )
    }

    /// Tells the owner, and then closes the connection, so that the server releases the lock too.
    fn record_loss(&self, slot: &mut Option<Lease>, cause: impl fmt::Display) {
        let reason = format!("advisory lock {} is lost: {cause}", self.key);
        if self.loss_reason.set(reason.clone()).is_ok() {
            self.loss_token.cancel();
            log::warn!("{reason}");
        }
        if let Some(lease) = slot.take() {
            lease.discard();
        }
    }

    fn check_loss(&self) -> Result<()> {
        self.loss_reason
            .get()
            .map_or(Ok(()), |reason| Err(Error::new(ErrorKind::ConnectionLost, reason)))
    }
}

impl Drop for LeaderLock {
    fn drop(&mut self) {
        _ = self.release();
    }
}

impl fmt::Debug for LeaderLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LeaderLock")
            .field("key", &self.state.key)
            .field("loss_reason", &self.state.loss_reason.get())
            .finish_non_exhaustive()
    }
}
