//! The setters, statistics and lifecycle methods that `Pool` and `Db` share.

use std::sync::Arc;
use std::time::Duration;

use r2d2::ManageConnection;

use super::inner::StateOf;
use super::state::Limits;
use super::{Pool, clock};
use crate::context;
use crate::error::{Error, ErrorKind, Result};
use crate::telemetry::{DbStats, Event, Loan};

/// Defines each method on `Pool`, and the macro `forward_pool_controls!(field)`, which generates
/// the same methods and docs on another type by delegating to the `Pool` in `field`.
macro_rules! pool_controls {
    ($($(#[$doc:meta])* fn $name:ident(&$this:ident $(, $arg:ident: $type:ty)*) $(-> $output:ty)? $body:block)*) => {
        impl<M: ManageConnection> Pool<M> {
            $($(#[$doc])* pub fn $name(&$this $(, $arg: $type)*) $(-> $output)? $body)*
        }

        pool_controls!(@forward [$] $($(#[$doc])* fn $name($($arg: $type),*) $(-> $output)?;)*);
    };
    (@forward [$dollar:tt] $($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),*) $(-> $output:ty)?;)*) => {
        macro_rules! forward_pool_controls {
            ($dollar pool:ident) => {
                $($(#[$doc])* pub fn $name(&self $(, $arg: $type)*) $(-> $output)? {
                    self.$dollar pool.$name($($arg),*)
                })*
            };
        }
        pub(crate) use forward_pool_controls;
    };
}

pool_controls! {
    /// Sets the maximum number of open connections; 0 means unlimited. The default is 10.
    ///
    /// An increase serves waiters immediately. A decrease closes excess idle connections
    /// immediately, and excess acquired connections when they are released.
    fn set_max_open_conns(&self, count: usize) {
        self.configure(|limits| limits.max_open = zero_is_unlimited(count));
    }

    /// Sets the maximum number of idle connections; 0 keeps none. By default it equals the maximum
    /// number of open connections.
    ///
    /// The lower of the two limits applies, regardless of the order in which they are set.
    fn set_max_idle_conns(&self, count: usize) {
        self.configure(|limits| limits.max_idle = count);
    }

    /// Closes connections at the age `lifetime`, minus up to 10% of jitter so that they do not
    /// expire together. Zero means unlimited; the default is 30 minutes. A lease is never
    /// interrupted.
    fn set_conn_max_lifetime(&self, lifetime: Duration) {
        self.configure(|limits| limits.lifetime = clock::to_timeout_nanos(lifetime));
    }

    /// Closes connections that have been idle for `idle_time`. Zero means unlimited; the default is
    /// 10 minutes.
    fn set_conn_max_idle_time(&self, idle_time: Duration) {
        self.configure(|limits| limits.idle_time = clock::to_timeout_nanos(idle_time));
    }

    /// Keeps `count` connections idle by connecting in the background, within the other limits. The
    /// default is 0.
    fn set_min_idle_conns(&self, count: usize) {
        self.configure(|limits| limits.min_idle = count);
    }

    /// Sets the timeout for acquiring a connection, including any connection attempt or health
    /// check. Zero means unlimited; the default is 30 seconds. Current waiters keep their timeout.
    fn set_wait_timeout(&self, timeout: Duration) {
        self.configure(|limits| limits.wait_timeout = clock::to_timeout_nanos(timeout));
    }

    /// Sets the maximum length of the wait queue. When it is full, a call fails immediately with
    /// [`Overloaded`](crate::ErrorKind::Overloaded). The default, 0, means unlimited.
    fn set_max_waiters(&self, count: usize) {
        self.configure(|limits| limits.max_waiters = zero_is_unlimited(count));
    }

    /// Runs a health check before a connection is acquired if it has been idle for `idle_time`.
    /// Zero checks every idle connection.
    ///
    /// The default is 1 second for a `Pool`. It is 10 seconds for a `Db`, which also polls the
    /// socket on every acquire, without a round trip.
    fn set_health_check_after(&self, idle_time: Duration) {
        self.configure(|limits| limits.health_check_idle_threshold = clock::to_nanos(idle_time));
    }

    /// Logs a warning with the call site when acquiring a connection takes at least `threshold`.
    /// Zero disables the warning; the default is 1 second.
    fn set_slow_wait_threshold(&self, threshold: Duration) {
        self.configure(|limits| limits.slow_wait_threshold = clock::to_timeout_nanos(threshold));
    }

    /// Logs one warning with the call site when a lease lasts at least `threshold`. Zero disables
    /// the warning; the default is 1 minute.
    fn set_leak_threshold(&self, threshold: Duration) {
        self.configure(|limits| limits.leak_threshold = clock::to_timeout_nanos(threshold));
    }

    /// Calls `hook` for each [`Event`], replacing any previous hook.
    ///
    /// `hook` runs on the thread where the event occurs, and should return quickly. It may use the
    /// pool, whose lock is not held. A panic in it is caught and logged. If it owns a handle to the
    /// pool, the pool stays open until [`close`](Self::close) is called.
    fn set_event_hook(&self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) {
        self.inner().hook.set(Arc::new(hook));
    }

    /// Returns a consistent snapshot of Go's statistics. It is cheap enough to poll at any rate.
    fn stats(&self) -> DbStats {
        self.inner().state.lock().stats()
    }

    /// Returns the active leases, oldest first.
    fn loans(&self) -> Vec<Loan> {
        let now = clock::now();
        self.inner().state.lock().loans(now)
    }

    /// Closes idle connections immediately and acquired connections when they are released. The
    /// pool stays open.
    fn reset(&self) {
        self.inner().update_state(|state, _, actions| state.reset(None, actions));
    }

    /// Fails all current waiters and future calls, and closes the idle connections.
    ///
    /// As in Go, it does not block: active leases continue, and their connections are closed on
    /// release. Dropping the last handle has the same effect.
    fn close(&self) {
        self.inner().close();
    }

    /// Closes the pool, and waits up to `timeout` for every connection to be closed.
    ///
    /// If connections remain open, the [`Timeout`](crate::ErrorKind::Timeout) error lists the call
    /// sites of their leases.
    fn close_and_wait(&self, timeout: Duration) -> Result<()> {
        self.close();
        let inner = self.inner();
        let is_open = |state: &mut StateOf<M>| state.stats().open_connections > 0;
        let mut state = inner.state.lock();
        match context::after(timeout) {
            Some(deadline) => _ = inner.slot_freed.wait_while_until(&mut state, is_open, deadline),
            None => inner.slot_freed.wait_while(&mut state, is_open),
        }
        if !is_open(&mut state) {
            return Ok(());
        }
        drop(state);
        let message = format!("the pool is closed, but connections are still open (timeout = {timeout:.1?}): {}", inner.take_snapshot());
        Err(Error::new(ErrorKind::Timeout, message))
    }
}

impl<M: ManageConnection> Pool<M> {
    fn configure(&self, change: impl FnOnce(&mut Limits)) {
        self.inner().update_state(|state, now, actions| state.configure(change, now, actions));
    }
}

fn zero_is_unlimited(count: usize) -> usize {
    if count == 0 { usize::MAX } else { count }
}
