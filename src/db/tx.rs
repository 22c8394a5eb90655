//! A transaction or savepoint, and running a closure in one.

use std::time::{Duration, Instant};

use postgres::Client;
use postgres::types::ToSql;

use super::lease::{Lease, LeaseRef};
use super::span::{Span, Subject};
use crate::backoff::Backoff;
use crate::error::{Error, ErrorKind, Result};
use crate::session::{Session, TxOptions, operations};

/// A transaction, or a savepoint inside one. It rolls back on drop unless it was committed.
///
/// From [`Db::begin`](crate::Db::begin) it is a `Tx<'static>` that owns its connection and can go
/// to another thread. BEGIN is pipelined with the first statement, so a transaction of one statement
/// takes two round trips.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut tx = db.begin()?;
/// tx.execute("CREATE TEMP TABLE seats (n int PRIMARY KEY)", &[])?;
/// tx.execute("INSERT INTO seats VALUES (1)", &[])?;
///
/// // A failure inside a savepoint leaves the transaction usable.
/// assert!(tx.transaction(|inner| inner.execute("INSERT INTO seats VALUES (1)", &[])).is_err());
/// tx.commit()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Tx<'a> {
    lease: LeaseRef<'a>,
    /// The number of scopes that enclose this one.
    depth: usize,
    /// The deadline to restore at the end, if `set_deadline` was called.
    outer_deadline: Option<Option<Instant>>,
    /// The span of the enclosing `Tx`. The lease has this one's until it ends.
    outer_span: Span,
    /// How the transaction will have ended when this is dropped, for its span.
    outcome: &'static str,
}

impl<'a> Tx<'a> {
    #[track_caller]
    pub(super) fn new(mut lease: LeaseRef<'a>, options: &TxOptions) -> Result<Tx<'a>> {
        let depth = lease.session().depth();
        let span =
            lease.open_span(if depth == 0 { Subject::Transaction } else { Subject::Savepoint });
        lease.session().begin(options).inspect_err(|error| span.record_result(Err(error)))?;
        let outer_span = std::mem::replace(&mut lease.transaction_span, span);
        Ok(Tx { lease, depth, outer_deadline: None, outer_span, outcome: "rollback" })
    }

    /// Returns the lease, after rolling back any savepoint whose `Tx` was leaked.
    pub(super) fn lease(&mut self) -> &mut Lease {
        self.lease.session().roll_back_nested_scopes(self.depth + 1);
        &mut self.lease
    }

    /// Commits, or releases the savepoint.
    ///
    /// If an earlier statement has failed the transaction, this rolls back and returns
    /// [`TransactionAborted`](ErrorKind::TransactionAborted), with that failure as its cause.
    #[track_caller]
    pub fn commit(mut self) -> Result<()> {
        let sql = if self.depth == 0 { "COMMIT" } else { "RELEASE SAVEPOINT" };
        let result = self.lease().run(sql, Session::commit);
        self.outcome = match &result {
            Ok(()) => "commit",
            Err(error) if error.outcome_unknown() => "unknown",
            Err(_) => "rollback",
        };
        self.lease.transaction_span.record_result(result.as_ref().map(|()| None));
        result
    }

    /// Queues a statement, to be sent with the transaction's next statement or its COMMIT.
    ///
    /// This saves a round trip for a write whose row count is not needed. The call that sends it
    /// returns its error, which fails the transaction. A rollback discards it unsent.
    ///
    /// The queue is sent when it reaches 256 kB. A statement other than SELECT, INSERT, UPDATE,
    /// DELETE or MERGE runs immediately, as does any statement whose cached types must be checked.
    ///
    /// ```
    /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
    /// # let mut db = db.conn()?;
    /// # db.batch_execute("CREATE TEMP TABLE stock AS SELECT 1 AS id, 5 AS count")?;
    /// // Two round trips: BEGIN with the SELECT, and the UPDATE with COMMIT.
    /// db.transaction(|tx| {
    ///     let count: i32 = tx.query_scalar("SELECT count FROM stock WHERE id = $1 FOR UPDATE", &[&1])?;
    ///     tx.execute_deferred("UPDATE stock SET count = $2 WHERE id = $1", &[&1, &(count - 1)])
    /// })?;
    /// assert_eq!(db.query_scalar::<i32>("SELECT count FROM stock", &[])?, 4);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn execute_deferred(&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<()> {
        self.lease().run(sql, |session| operations::execute_deferred(session, sql, params))
    }

    /// Rolls back, as dropping does, and returns the result. It works after the deadline too.
    pub fn rollback(mut self) -> Result<()> {
        self.lease.session().roll_back_to(self.depth)
    }

    /// Creates a savepoint.
    #[track_caller]
    pub fn begin(&mut self) -> Result<Tx<'_>> {
        Tx::new(LeaseRef::Borrowed(self.lease()), &TxOptions::new())
    }

    /// The driver's own client, inside this transaction; see [`Conn::client`](crate::Conn::client).
    ///
    /// Its `transaction()` is a savepoint, and any other COMMIT on it is rejected. Any other
    /// ROLLBACK ends this transaction, and all later calls on the `Tx` fail.
    pub fn client(&mut self) -> &mut Client {
        if let Err(error) = self.lease().run_unreported(Session::flush_pending_commands)
            // After the deadline the client sends nothing anyway.
            && self.lease.session().context().cancel_reason().is_none()
        {
            // Otherwise the client's statements would run outside any transaction.
            self.lease.session().abort(&error);
        }
        self.lease.session().client()
    }

    /// Replaces the deadline for the rest of this transaction; `None` removes it. Cancel tokens
    /// still apply.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        let previous = self.lease.session().set_deadline(deadline);
        self.outer_deadline.get_or_insert(previous);
    }

    fn run_in_span<T>(&mut self, work: impl FnOnce(&mut Tx<'_>) -> T) -> T {
        let _entered = self.lease.transaction_span.enter();
        work(self)
    }

    /// Commits if `work` succeeds, and otherwise rolls back.
    #[track_caller]
    pub(super) fn run<T, E: From<Error>>(
        mut self,
        work: impl FnOnce(&mut Tx<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let value = self.run_in_span(work)?;
        self.commit()?;
        Ok(value)
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        self.lease.session().roll_back_nested_scopes(self.depth);
        let outer_span = std::mem::take(&mut self.outer_span);
        let span = std::mem::replace(&mut self.lease.transaction_span, outer_span);
        let session = self.lease.session();
        span.record_host(&session.shared.config, session.host_index);
        span.record_outcome(self.outcome);
        // An owned connection is released next, under the deadline that is now in effect.
        if let (LeaseRef::Borrowed(lease), Some(deadline)) = (&mut self.lease, self.outer_deadline)
        {
            lease.session().set_deadline(deadline);
        }
    }
}

#[track_caller]
pub(super) fn run_with_retries<T, E: From<Error>>(
    lease: &mut Lease,
    options: &TxOptions,
    mut work: impl FnMut(&mut Tx<'_>) -> Result<T, E>,
) -> Result<T, E> {
    let mut backoff = Backoff::with_max(Duration::from_millis(200));
    for _ in 0..options.retries {
        let mut tx = Tx::new(LeaseRef::Borrowed(lease), options)?;
        let (error, is_rolled_back) = match tx.run_in_span(&mut work) {
            Ok(value) => match tx.commit() {
                Ok(()) => return Ok(value),
                Err(error) => {
                    let is_rolled_back =
                        !error.outcome_unknown() && error.kind() != ErrorKind::ConnectionLost;
                    (error.into(), is_rolled_back)
                }
            },
            Err(error) => (error, tx.rollback().is_ok()),
        };
        let session = lease.session();
        if !is_rolled_back
            || !session.has_retryable_error()
            || session.context().sleep(backoff.next_delay()).is_err()
        {
            return Err(error);
        }
        session.shared.counters.retries.increment();
    }
    Tx::new(LeaseRef::Borrowed(lease), options)?.run(work)
}
