//! The public handles: [`Db`], [`Conn`], [`Tx`], [`Stmt`] and [`Rows`].
//!
//! Each of the first three provides a `lease` on a session. The query methods are written once, in
//! `executor`, in terms of that lease.

mod budget;
mod conn;
mod cursor;
mod dedicated;
mod error_details;
mod error_report;
mod executor;
mod leader_lock;
mod lease;
mod listener;
mod lock;
#[cfg(feature = "prometheus")]
mod prometheus;
mod reporting;
mod row_stream;
mod rows;
mod script;
mod sharing;
mod span;
mod stmt;
mod test_transaction;
mod tx;

use std::borrow::Borrow;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use budget::{Advice, Budget};
pub use conn::Conn;
pub use cursor::Cursor;
pub use executor::{AnyExecutor, Executor, Outcome};
pub use leader_lock::LeaderLock;
use lease::{Lease, LeaseRef};
pub use listener::{Listener, ListenerEvent, Notification};
pub use lock::AdvisoryLock;
#[cfg(feature = "prometheus")]
pub use prometheus::Collector;
pub use rows::{MappedRows, Rows};
use span::Subject;
pub use stmt::Stmt;
use test_transaction::TestTransaction;
pub use tx::Tx;

use crate::backoff::Backoff;
use crate::config::Config;
use crate::connect::{Connector, is_server_full};
use crate::context::{self, CallContext, Cancel};
use crate::error::{Error, ErrorKind, Result, RetryPolicy};
use crate::pool::{Pool, forward_pool_controls};
use crate::session::{LeaseKind, TxOptions};
use crate::telemetry::{DbStats, Event, Loan, Metrics};

/// Longer than a plain `Pool`'s, because a closed socket is detected without a health check.
const HEALTH_CHECK_AFTER: Duration = Duration::from_secs(10);

/// A pool of connections to PostgreSQL, to be shared by all threads, like Go's `sql.DB`.
///
/// Each call acquires a connection and releases it before it returns. Clones share one
/// pool, which closes when the last of them is dropped.
///
/// ```
/// use std::time::Duration;
///
/// let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// db.set_max_open_conns(4);
///
/// std::thread::scope(|scope| {
///     for n in 0..16 {
///         let db = db.with_timeout(Duration::from_secs(5));
///         scope.spawn(move || assert_eq!(db.query_scalar::<i32>("SELECT $1 + 1", &[&n]).unwrap(), n + 1));
///     }
/// });
/// assert!(db.stats().open_connections <= 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Db {
    pool: Pool<Connector>,
    context: CallContext,
    timeout: Option<Duration>,
    wait_timeout: Option<Duration>,
    /// Present in a `Db` from [`begin_test`](Db::begin_test).
    test_transaction: Option<Arc<TestTransaction>>,
}

/// # Opening
impl Db {
    /// Reads a URL or a `key=value` string as `psql` does; `""` means the `PG*` variables.
    ///
    /// Like Go's `sql.Open`, it connects to nothing. To check the server, use [`ping`](Db::ping)
    /// or [`wait_until_ready`](Db::wait_until_ready).
    pub fn open(connection_string: &str) -> Result<Db> {
        Db::open_with(connection_string.parse()?)
    }

    /// Like [`open`](Db::open), for a [`Config`] with further settings.
    pub fn open_with(config: Config) -> Result<Db> {
        let connector = Connector::new(config);
        let hook = Arc::clone(&connector.shared.hook);
        let pool = Pool::with_hook(connector, is_server_full, hook);
        pool.set_health_check_after(HEALTH_CHECK_AFTER);
        Ok(Db {
            pool,
            context: CallContext::default(),
            timeout: None,
            wait_timeout: None,
            test_transaction: None,
        })
    }

    /// Waits up to `timeout` for a server that is starting, down or full.
    ///
    /// A permanent error, such as a wrong password, database or certificate, is returned immediately.
    #[track_caller]
    pub fn wait_until_ready(&self, timeout: Duration) -> Result<()> {
        let mut db_with_deadline = self.clone();
        db_with_deadline.context.shorten_deadline(context::after(timeout));
        let mut backoff = Backoff::with_max(Duration::from_millis(250));
        let mut last_cause: Option<Error> = None;
        loop {
            let Err(error) = db_with_deadline.ping() else { return Ok(()) };
            let is_timeout = matches!(error.kind(), ErrorKind::WaitTimeout | ErrorKind::Timeout);
            if !is_timeout && error.retry() != RetryPolicy::NewConnection {
                return Err(error);
            }
            let cause = last_cause.take().filter(|_| is_timeout).unwrap_or(error);
            match db_with_deadline.context.sleep(backoff.next_delay()) {
                Ok(()) => last_cause = Some(cause),
                Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                Err(_) => {
                    let context = format_args!("the database was not ready within {timeout:.1?}");
                    return Err(cause.with_kind(ErrorKind::WaitTimeout).context(context));
                }
            }
        }
    }
}

/// # Deadlines and cancellation
///
/// These correspond to Go's context. Each returns a cheap handle to the same pool and leaves `self`
/// unchanged. A call that reaches its deadline is cancelled on the server, and returns within the
/// [grace period](Config::cancel_grace) whatever the network does.
impl Db {
    /// Limits each call, or the whole life of a [`Tx`] or [`Conn`], the wait for a connection
    /// included. The timeout restarts for each call; for one limit on several calls, use
    /// [`with_deadline`](Db::with_deadline). A shorter existing timeout stays, and zero has expired.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
    /// # db.ping()?;
    /// let error = db.with_timeout(Duration::from_millis(50)).execute("SELECT pg_sleep(60)", &[]).unwrap_err();
    /// assert_eq!(error.kind(), millpond::ErrorKind::Timeout);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Db {
        Db {
            timeout: Some(self.timeout.map_or(timeout, |earlier| earlier.min(timeout))),
            ..self.clone()
        }
    }

    /// Sets one instant by which all calls must end, as for a whole request. An earlier one stays.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Db {
        let mut db = self.clone();
        db.context.shorten_deadline(Some(deadline));
        db
    }

    /// Replaces the pool's [wait timeout](Db::set_wait_timeout). Zero may connect, but never queues.
    #[must_use]
    pub fn with_wait_timeout(&self, timeout: Duration) -> Db {
        Db { wait_timeout: Some(timeout), ..self.clone() }
    }

    /// Ends the wait, or the statement, when any thread calls [`Cancel::cancel`]. Earlier tokens
    /// still apply.
    #[must_use]
    pub fn with_cancel(&self, cancel: &Cancel) -> Db {
        let mut db = self.clone();
        db.context.cancels.push(cancel.clone());
        db
    }
}

/// # Sessions and transactions
impl Db {
    /// Acquires one connection for as long as the [`Conn`] lives, for work that needs one session.
    #[track_caller]
    pub fn conn(&self) -> Result<Conn> {
        let mut lease = self.acquire_for(LeaseKind::Conn, Subject::Operation("ACQUIRE"))?;
        // This span covers only the wait.
        lease.next_span = Default::default();
        Ok(Conn::new(lease))
    }

    /// Begins a transaction, which owns its connection and rolls back unless it is committed.
    #[track_caller]
    pub fn begin(&self) -> Result<Tx<'static>> {
        self.begin_with(TxOptions::new())
    }

    /// Like [`begin`](Db::begin), with options.
    #[track_caller]
    pub fn begin_with(&self, options: impl Borrow<TxOptions>) -> Result<Tx<'static>> {
        let lease = self.acquire_for(LeaseKind::Transaction, Subject::Transaction)?;
        Tx::new(LeaseRef::Owned(lease), options.borrow())
    }

    /// Like [`transaction`](Db::transaction), with options. With [`TxOptions::retries`], `work`
    /// may run more than once.
    #[track_caller]
    pub fn transaction_with<T, E: From<Error>>(
        &self,
        options: impl Borrow<TxOptions>,
        work: impl FnMut(&mut Tx<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut lease = self.acquire_for(LeaseKind::Transaction, Subject::Transaction)?;
        tx::run_with_retries(&mut lease, options.borrow(), work)
    }

    #[track_caller]
    fn lease(&self, kind: LeaseKind) -> Result<Lease> {
        let (context, location) = (self.build_context(), Location::caller());
        match &self.test_transaction {
            None => Lease::acquire(&self.pool, kind, context, self.wait_timeout, location),
            Some(transaction) => transaction.acquire(kind, context, self.wait_timeout, location),
        }
    }

    /// Returns the context of a call that starts now.
    #[inline]
    fn build_context(&self) -> CallContext {
        let mut context = self.context.clone();
        context.shorten_deadline(self.timeout.and_then(context::after));
        context
    }
}

/// # The pool's limits and statistics
impl Db {
    forward_pool_controls!(pool);

    /// The metrics that [`stats`](Db::stats) lacks: the queue, failures, the cache and percentiles.
    pub fn metrics(&self) -> Metrics {
        self.pool.manager().shared.counters.add_to(self.pool.metrics())
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = self.pool.manager().shared.config.to_string();
        f.debug_struct("Db")
            .field("target", &target)
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
