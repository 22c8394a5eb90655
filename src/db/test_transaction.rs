//! A `Db` whose calls all run in one transaction that is never committed.

use std::panic::Location;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Db;
use super::lease::Lease;
use crate::connection::TOKEN_POLL_INTERVAL;
use crate::context::{CallContext, CancelReason};
use crate::error::{Error, ErrorKind, Result};
use crate::session::LeaseKind;

/// The wait timeout, unless the handle has its own.
const DEFAULT_WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a thread waits for a connection that it used last. It may have sent its `Tx` to
/// another thread, which has not used it yet.
const SAME_THREAD_TIMEOUT: Duration = Duration::from_millis(250);

const DEADLOCK_HINT: &str = "a Db from begin_test has only one connection, so end that Tx, Conn or \
    Rows first, or run this call on it";

/// Owns the test's connection, and gives it to one caller at a time.
pub(super) struct TestTransaction {
    state: Mutex<State>,
    released: Condvar,
}

enum State {
    Idle(Lease),
    InUse { thread: ThreadId, location: &'static Location<'static> },
}

/// Marks a lease as part of a test transaction, to which it returns when it is dropped.
pub(super) struct TestLease {
    transaction: Arc<TestTransaction>,
    /// The number of scopes, including the savepoint of the current call.
    pub(super) depth: usize,
    /// Present if the test transaction is itself inside another.
    outer: Option<Box<TestLease>>,
}

impl Db {
    /// Returns a `Db` for a test: all its calls run in one transaction, which is rolled back when
    /// its last clone is dropped.
    ///
    /// Each call and each transaction is a savepoint, so an expected error does not abort the test.
    /// Deferred constraints are checked, and the session is reset, where a real `Db` would do so.
    ///
    /// Threads take turns on the one connection. A call from a thread that already has it, as inside
    /// a `transaction` closure, fails with [`ErrorKind::Usage`] instead of blocking. [`Db::listen`] and
    /// [`Db::advisory_lock`] use connections of their own, outside the transaction.
    ///
    /// ```
    /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
    /// let test_db = db.begin_test()?;
    /// test_db.batch_execute("CREATE TABLE test_members (email text UNIQUE)")?;
    /// let insert = "INSERT INTO test_members VALUES ('a@example.com')";
    /// test_db.execute(insert, &[])?;
    /// assert!(test_db.execute(insert, &[]).unwrap_err().is_unique_violation());
    /// assert_eq!(test_db.query_scalar::<i64>("SELECT count(*) FROM test_members", &[])?, 1);
    ///
    /// drop(test_db);
    /// assert!(db.query("TABLE test_members", &[]).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn begin_test(&self) -> Result<Db> {
        let mut lease = self.lease(LeaseKind::Conn)?;
        lease.session().begin_test()?;
        let transaction =
            TestTransaction { state: Mutex::new(State::Idle(lease)), released: Condvar::new() };
        Ok(Db { test_transaction: Some(Arc::new(transaction)), ..self.clone() })
    }
}

impl TestTransaction {
    /// Waits for the connection, and starts a simulated lease on it.
    pub(super) fn acquire(
        self: &Arc<Self>,
        kind: LeaseKind,
        context: CallContext,
        wait_timeout: Option<Duration>,
        location: &'static Location<'static>,
    ) -> Result<Lease> {
        let mut lease =
            self.take_lease(&context, wait_timeout.unwrap_or(DEFAULT_WAIT_TIMEOUT), location)?;
        match lease.session().start_test_lease(kind, context) {
            Ok(depth) => {
                let outer = lease.test.take().map(Box::new);
                lease.test = Some(TestLease { transaction: Arc::clone(self), depth, outer });
                Ok(lease)
            }
            Err(error) => {
                self.put_lease(lease);
                Err(error)
            }
        }
    }

    fn take_lease(
        &self,
        context: &CallContext,
        wait_timeout: Duration,
        location: &'static Location<'static>,
    ) -> Result<Lease> {
        let (started_at, this_thread) = (Instant::now(), thread::current().id());
        let mut state = self.state.lock();
        while let State::InUse { thread, location: owner } = *state {
            let waited = started_at.elapsed();
            let kind = match context.cancel_reason() {
                Some(CancelReason::Cancelled) => ErrorKind::Cancelled,
                _ if thread == this_thread && waited >= SAME_THREAD_TIMEOUT => ErrorKind::Usage,
                Some(CancelReason::Deadline) => ErrorKind::WaitTimeout,
                None if waited >= wait_timeout => ErrorKind::WaitTimeout,
                None => {
                    self.released.wait_for(&mut state, TOKEN_POLL_INTERVAL);
                    continue;
                }
            };
            let user = if thread == this_thread {
                "this thread, so the call would deadlock"
            } else {
                "another thread"
            };
            let message = format!(
                "after {waited:.1?}, the connection acquired at {owner} is still in use by {user}"
            );
            return Err(Error::new(kind, message).with_hint(DEADLOCK_HINT));
        }
        match std::mem::replace(&mut *state, State::InUse { thread: this_thread, location }) {
            State::Idle(lease) => Ok(lease),
            State::InUse { .. } => unreachable!("the loop ends only when the connection is idle"),
        }
    }

    fn put_lease(&self, lease: Lease) {
        *self.state.lock() = State::Idle(lease);
        self.released.notify_one();
    }
}

impl TestLease {
    /// Records that the lease is now used by this thread.
    pub(super) fn record_use(&self) {
        if let State::InUse { thread, .. } = &mut *self.transaction.state.lock() {
            *thread = thread::current().id();
        }
    }

    /// Ends the simulated lease, and gives `lease` back to the test transaction.
    pub(super) fn release(self, mut lease: Lease) {
        lease.session().end_test_lease(self.depth);
        lease.test = self.outer.map(|outer| *outer);
        self.transaction.put_lease(lease);
    }
}
