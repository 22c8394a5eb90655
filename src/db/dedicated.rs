//! What a listener and a leader lock share: a connection of their own, and a thread to monitor it.

use std::io;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::thread::{self, JoinHandle};

use parking_lot::{Mutex, MutexGuard};

use super::Db;
use super::lease::Lease;
use crate::connection::{ForkGuard, TOKEN_POLL_INTERVAL};
use crate::context::{CallContext, Cancel};
use crate::error::{Error, ErrorKind, Result};
use crate::session::LeaseKind;

impl Db {
    /// Acquires a connection that may be held indefinitely. `feature` names its use in an error.
    pub(super) fn acquire_dedicated(
        &self,
        feature: &str,
        context: CallContext,
        location: &'static Location<'static>,
    ) -> Result<Lease> {
        let mut lease =
            Lease::acquire(&self.pool, LeaseKind::Conn, context, self.wait_timeout, location)?;
        lease.disable_leak_warning();
        if lease.session().connection().protocol().has_shared_backends() {
            return Err(Error::usage(format!(
                "{feature} is rejected behind a pooler, where each transaction may run on a \
                 different backend; open a second Db directly on the server, or set \
                 pool_mode=session (Config::pool_mode) if the pooler runs in session mode"
            )));
        }
        Ok(lease)
    }

    /// Corrects the kind of an `error` that the pool's close token has caused.
    pub(super) fn map_close_error(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Cancelled && self.pool.close_token().is_cancelled() {
            return Error::new(ErrorKind::Closed, "the pool is closed");
        }
        error
    }
}

/// Wraps a failure to create a descriptor or a thread.
pub(super) fn build_resource_error(error: io::Error) -> Error {
    Error::caused_by(ErrorKind::Connect, error).context("cannot monitor the connection")
}

/// Locks `mutex`, which another thread may hold for a round trip, unless `context` ends first.
pub(super) fn lock_mutex<'a, T>(
    mutex: &'a Mutex<T>,
    context: &CallContext,
) -> Result<MutexGuard<'a, T>> {
    loop {
        context.check()?;
        if let Some(guard) = mutex.try_lock_for(TOKEN_POLL_INTERVAL) {
            return Ok(guard);
        }
    }
}

/// A thread that is stopped and joined on drop.
pub(super) struct MonitorThread {
    stop_token: Cancel,
    handle: Option<JoinHandle<()>>,
    fork_guard: ForkGuard,
}

impl MonitorThread {
    /// `run` must return once `stop_token` is cancelled.
    pub(super) fn spawn(
        name: &str,
        stop_token: Cancel,
        run: impl FnOnce() + Send + 'static,
    ) -> Result<MonitorThread> {
        let handle =
            thread::Builder::new().name(name.into()).spawn(run).map_err(build_resource_error)?;
        Ok(MonitorThread { stop_token, handle: Some(handle), fork_guard: ForkGuard::default() })
    }

    /// Fails in a forked child, which has neither the thread nor a usable connection.
    pub(super) fn check_process(&self) -> Result<()> {
        if self.fork_guard.is_in_child() { Err(ForkGuard::build_error()) } else { Ok(()) }
    }

    pub(super) fn stop(&mut self) {
        let Some(handle) = self.handle.take() else { return };
        if self.check_process().is_err() {
            return std::mem::forget(handle);
        }
        self.stop_token.cancel();
        // An event hook can drop the owner on the thread itself.
        if handle.thread().id() != thread::current().id() {
            _ = handle.join();
        }
    }
}

impl Drop for MonitorThread {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Takes a lease from the slot where a monitor thread can use it, and returns it on drop. Unlike a
/// mutex guard it is `Send`, as a `Tx` must be.
#[derive(Debug)]
pub(super) struct SharedLeaseGuard<'a> {
    lease: Option<Lease>,
    slot: &'a Mutex<Option<Lease>>,
}

const LEASE_IS_PRESENT: &str = "the guard has its lease until it is dropped";

impl<'a> SharedLeaseGuard<'a> {
    pub(super) fn new(lease: Lease, slot: &'a Mutex<Option<Lease>>) -> SharedLeaseGuard<'a> {
        SharedLeaseGuard { lease: Some(lease), slot }
    }
}

impl Deref for SharedLeaseGuard<'_> {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        self.lease.as_ref().expect(LEASE_IS_PRESENT)
    }
}

impl DerefMut for SharedLeaseGuard<'_> {
    fn deref_mut(&mut self) -> &mut Lease {
        self.lease.as_mut().expect(LEASE_IS_PRESENT)
    }
}

impl Drop for SharedLeaseGuard<'_> {
    fn drop(&mut self) {
        *self.slot.lock() = self.lease.take();
    }
}
