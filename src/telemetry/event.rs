//! Events, and the user's hook that receives them.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::RwLock;
use postgres::error::DbError;

use crate::error::Error;

/// An event passed to the hook of [`Db::set_event_hook`](crate::Db::set_event_hook).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A caller acquired a connection.
    #[non_exhaustive]
    Acquired {
        /// The call site of the acquire.
        location: &'static Location<'static>,
        /// The time taken to acquire, including any connection attempt or health check.
        took: Duration,
    },
    /// A caller failed to acquire a connection.
    #[non_exhaustive]
    AcquireFailed {
        /// The call site of the acquire.
        location: &'static Location<'static>,
        /// The error returned to the caller.
        error: &'a Error,
    },
    /// A connection was released.
    #[non_exhaustive]
    Released {
        /// The call site that acquired the connection.
        location: &'static Location<'static>,
        /// The duration of the lease.
        held: Duration,
    },
    /// A connection attempt finished.
    #[non_exhaustive]
    Dialled {
        /// The duration of the attempt.
        took: Duration,
        /// The error, if the attempt failed.
        error: Option<&'a Error>,
    },
    /// A connection was closed.
    #[non_exhaustive]
    Closed {
        /// The reason for closing it.
        reason: CloseReason,
    },
    /// A statement, script or bulk call finished. Parameter values are never reported.
    #[non_exhaustive]
    Statement {
        /// The unmodified SQL, including literals. For a pipeline, the statement that failed, or
        /// else the first; [`Error::index`] is its index.
        sql: &'a str,
        /// The duration of the call, excluding the time taken to acquire a connection.
        took: Duration,
        /// The error, if the call failed.
        error: Option<&'a Error>,
        /// The number of rows returned or changed, summed over a pipeline or bulk call. For a stream
        /// that was stopped early, the number that the caller read. `None` after an error, and for
        /// a script, a deferred statement or a commit.
        row_count: Option<u64>,
        /// The call site of this call, also on a `Conn` or `Tx`.
        location: &'static Location<'static>,
    },
    /// The server sent a notice, such as a `WARNING` or the output of `RAISE NOTICE`.
    ///
    /// It is reported as soon as it is read, while its statement may still be running.
    #[non_exhaustive]
    Notice {
        /// All fields of the notice. They can contain row values.
        notice: &'a DbError,
    },
}

/// Why a connection was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CloseReason {
    /// The connection failed, or its session could not be reset.
    Broken,
    /// The idle list was full.
    MaxIdle,
    /// The connection exceeded the maximum idle time.
    MaxIdleTime,
    /// The connection exceeded the maximum lifetime.
    MaxLifetime,
    /// The maximum number of open connections was reduced.
    MaxOpen,
    /// The caller discarded the connection, it was unsafe to reuse, or the pool was reset.
    Retired,
    /// The pool was closed.
    PoolClosed,
}

type Callback = Arc<dyn Fn(&Event<'_>) + Send + Sync>;

/// The user's event hook. While it is unset, emitting an event costs one atomic load.
#[derive(Default)]
pub(crate) struct Hook {
    is_set: AtomicBool,
    callback: RwLock<Option<Callback>>,
}

impl Hook {
    pub(crate) fn set(&self, callback: Callback) {
        let _previous = self.callback.write().replace(callback);
        self.is_set.store(true, Ordering::Release);
    }

    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn emit<'a>(&self, event: impl FnOnce() -> Event<'a>) {
        if self.is_set() {
            self.call(&event());
        }
    }

    fn call(&self, event: &Event<'_>) {
        // Cloned so that no lock is held while the user's code runs.
        let Some(callback) = self.callback.read().clone() else { return };
        if catch_unwind(AssertUnwindSafe(|| callback(event))).is_err() {
            log::error!("the event hook panicked");
        }
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            CloseReason::Broken => "broken",
            CloseReason::MaxIdle => "max_idle_conns reached",
            CloseReason::MaxIdleTime => "conn_max_idle_time exceeded",
            CloseReason::MaxLifetime => "conn_max_lifetime exceeded",
            CloseReason::MaxOpen => "max_open_conns exceeded",
            CloseReason::Retired => "discarded",
            CloseReason::PoolClosed => "the pool is closed",
        })
    }
}
