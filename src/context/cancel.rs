//! The cancellation token.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use super::{Signal, after};

/// A token that cancels calls from any thread, like a cancellable context in Go.
///
/// Pass it to [`Db::with_cancel`](crate::Db::with_cancel). Clones share one state, and cancellation
/// is permanent.
///
/// ```
/// use millpond::{Cancel, Db, ErrorKind};
///
/// let db = Db::open(&std::env::var("DATABASE_URL")?)?;
/// let cancel = Cancel::new();
/// let job = db.with_cancel(&cancel);
/// let worker = std::thread::spawn(move || job.execute("SELECT pg_sleep(60)", &[]));
///
/// assert!(!cancel.wait_timeout(std::time::Duration::from_millis(10)));
/// cancel.cancel();
/// assert!(cancel.wait_timeout(std::time::Duration::MAX));
/// assert_eq!(worker.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Cancel(Arc<Token>);

#[derive(Default)]
struct Token {
    cancelled: AtomicBool,
    waiters: Mutex<Slab<Signal>>,
}

/// Keeps a waiter registered with its token until dropped.
pub(super) struct Registration<'a> {
    token: &'a Token,
    key: usize,
}

impl Cancel {
    /// Creates a token that is not cancelled.
    pub fn new() -> Cancel {
        Cancel::default()
    }

    /// Cancels all current and future calls that use this token, without waiting for them to
    /// return.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Ordering::SeqCst);
        for (_, waiter) in self.0.waiters.lock().iter() {
            waiter.notify();
        }
    }

    /// Whether [`cancel`](Cancel::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(Ordering::SeqCst)
    }

    /// Blocks until the token is cancelled or `timeout` has elapsed, and returns whether it is
    /// cancelled. A polling loop can use it as its delay, so that it stops immediately on
    /// cancellation.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let (signal, deadline) = (Signal::default(), after(timeout));
        let _registration = self.register(&signal);
        signal.wait(deadline);
        self.is_cancelled()
    }

    pub(super) fn register(&self, waiter: &Signal) -> Registration<'_> {
        let key = self.0.waiters.lock().insert(waiter.clone());
        if self.is_cancelled() {
            waiter.notify();
        }
        Registration { token: &self.0, key }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.token.waiters.lock().remove(self.key);
    }
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancel").field("cancelled", &self.is_cancelled()).finish()
    }
}
