//! The generic connection pool. This layer is independent of PostgreSQL.
//!
//! `state` is a state machine with no I/O. `inner` holds it under the pool's single lock and
//! executes its actions, using `workers` and `timer`. `acquire` is the caller's side, and returns a
//! [`Pooled`].

mod acquire;
mod clock;
mod delegation;
mod inner;
mod pooled;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod timer;
mod workers;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use r2d2::ManageConnection;

pub(crate) use acquire::AcquireOptions;
pub(crate) use delegation::Claim;
use inner::PoolInner;
pub use pooled::Pooled;
pub(crate) use settings::forward_pool_controls;
use state::ConnectFailure;
pub(crate) use state::Payload;

use crate::context::{CallContext, Cancel};
use crate::error::Result;
use crate::telemetry::Hook;
use crate::telemetry::Metrics;

/// A pool with Go's setters and statistics, for any [`r2d2::ManageConnection`].
///
/// For PostgreSQL use [`Db`](crate::Db), which is built on this type and adds deadlines, a
/// statement cache and session reset. Clones share one pool, which closes when the last clone is
/// dropped.
///
/// The manager's `connect` and `is_valid` run on background threads, so they cannot block a caller
/// past its timeout. `has_broken` runs on every release, and is the manager's only way to prevent
/// reuse at that point.
///
/// ```
/// use millpond::Pool;
/// use r2d2_postgres::{PostgresConnectionManager, postgres::NoTls};
///
/// let config = std::env::var("DATABASE_URL")?.parse()?;
/// let pool = Pool::new(PostgresConnectionManager::new(config, NoTls));
/// pool.set_max_open_conns(4);
///
/// let mut client = pool.get()?;
/// client.batch_execute("SELECT 1")?;
/// assert_eq!(pool.stats().in_use, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Pool<M: ManageConnection>(Arc<CloseOnDrop<M>>);

/// Closes the pool when the last handle is dropped. It has its own reference count because leases
/// and background threads also keep `PoolInner` alive.
struct CloseOnDrop<M: ManageConnection>(Arc<PoolInner<M>>);

impl<M: ManageConnection> Pool<M>
where
    M::Error: Send + Sync,
{
    /// Creates a pool with the default limits. It opens no connection until one is requested.
    pub fn new(manager: M) -> Pool<M> {
        Pool::with_server_full(manager, |_| false)
    }

    /// Like [`new`](Pool::new), with a predicate `is_full` that identifies connection errors caused
    /// by the server's connection limit.
    ///
    /// After such an error the pool backs off, and the caller waits for an open connection. Any
    /// other error is returned to the caller immediately.
    pub fn with_server_full(
        manager: M,
        is_full: impl Fn(&M::Error) -> bool + Send + Sync + 'static,
    ) -> Pool<M> {
        Pool::with_hook(manager, is_full, Arc::default())
    }

    /// Creates a pool whose event `hook` the manager also holds.
    pub(crate) fn with_hook(
        manager: M,
        is_full: impl Fn(&M::Error) -> bool + Send + Sync + 'static,
        hook: Arc<Hook>,
    ) -> Pool<M> {
        let classify_error = move |error: M::Error| ConnectFailure {
            server_full: is_full(&error),
            error: inner::to_connect_error(Box::new(error)),
        };
        Pool(Arc::new(CloseOnDrop(Arc::new(PoolInner::new(
            manager,
            Box::new(classify_error),
            hook,
        )))))
    }
}

impl<M: ManageConnection> Pool<M> {
    /// Acquires a connection, queueing for up to the [wait timeout](Pool::set_wait_timeout).
    ///
    /// If the connection attempt fails, the manager's error is the `source()` of the returned
    /// error.
    #[track_caller]
    #[inline]
    pub fn get(&self) -> Result<Pooled<M>> {
        static UNBOUNDED_CONTEXT: CallContext = CallContext { deadline: None, cancels: Vec::new() };
        self.acquire(AcquireOptions {
            location: Location::caller(),
            context: &UNBOUNDED_CONTEXT,
            wait_timeout: None,
        })
    }

    /// Returns the metrics that [`stats`](Pool::stats) omits: queue length, failures and
    /// percentiles.
    pub fn metrics(&self) -> Metrics {
        let (metrics, histograms) = self.inner().state.lock().metrics();
        let now = clock::now();
        let [wait_time, hold_time, connect_time] =
            histograms.map(|histogram| histogram.into_percentiles(now));
        Metrics { wait_time, hold_time, connect_time, ..metrics }
    }

    #[inline]
    pub(crate) fn acquire(&self, options: AcquireOptions<'_>) -> Result<Pooled<M>> {
        self.inner().acquire(&options)
    }

    /// Like [`acquire`](Self::acquire), but if the caller has to queue, another lease owner may
    /// serve its payload instead. The result is then `None`.
    #[inline]
    pub(crate) fn acquire_or_delegate(
        &self,
        options: AcquireOptions<'_>,
        build_payload: impl FnOnce() -> Option<Arc<dyn Payload>>,
    ) -> Result<Option<Pooled<M>>> {
        self.inner().acquire_or_delegate(&options, build_payload)
    }

    /// Returns the metrics without percentiles, and all wait, hold and connect times so far.
    #[cfg(feature = "prometheus")]
    pub(crate) fn read_totals(&self) -> (Metrics, [crate::telemetry::Buckets; 3]) {
        let (metrics, histograms) = self.inner().state.lock().metrics();
        (metrics, histograms.map(|histogram| histogram.into_totals()))
    }

    /// The token that is cancelled when the pool closes.
    pub(crate) fn close_token(&self) -> &Cancel {
        &self.inner().close_token
    }

    pub(crate) fn manager(&self) -> &M {
        &self.inner().manager
    }

    #[inline]
    fn inner(&self) -> &Arc<PoolInner<M>> {
        &self.0.0
    }
}

impl<M: ManageConnection> Drop for CloseOnDrop<M> {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl<M: ManageConnection> Clone for Pool<M> {
    fn clone(&self) -> Pool<M> {
        Pool(Arc::clone(&self.0))
    }
}

impl<M: ManageConnection> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
