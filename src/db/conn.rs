//! One session that is held across calls.

use std::borrow::Borrow;
use std::time::Instant;

use postgres::Client;

use super::lease::{Lease, LeaseRef};
use super::tx::{self, Tx};
use crate::error::{Error, Result};
use crate::session::TxOptions;

/// One connection, from [`Db::conn`](crate::Db::conn), for work that needs a session: settings,
/// temporary tables, `LISTEN`, advisory locks or `postgres::Client`.
///
/// Dropping it rolls back, resets the session and releases the connection. It never switches to
/// another connection, so if its connection is lost every later call fails.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut conn = db.conn()?;
/// conn.batch_execute("CREATE TEMP TABLE scratch (n int)")?;
/// assert_eq!(conn.execute("INSERT INTO scratch VALUES (1), (2)", &[])?, 2);
/// drop(conn);
///
/// assert!(db.query("SELECT * FROM scratch", &[]).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Conn {
    lease: Lease,
}

impl Conn {
    pub(super) fn new(lease: Lease) -> Conn {
        Conn { lease }
    }

    pub(super) fn into_lease(self) -> Lease {
        self.lease
    }

    /// Returns the lease, after rolling back any transaction whose `Tx` was leaked.
    pub(super) fn lease(&mut self) -> &mut Lease {
        self.lease.roll_back_leaked_transaction();
        &mut self.lease
    }

    /// Begins a transaction on this connection.
    #[track_caller]
    pub fn begin(&mut self) -> Result<Tx<'_>> {
        self.begin_with(TxOptions::new())
    }

    /// Like [`begin`](Conn::begin), with options.
    #[track_caller]
    pub fn begin_with(&mut self, options: impl Borrow<TxOptions>) -> Result<Tx<'_>> {
        Tx::new(LeaseRef::Borrowed(self.lease()), options.borrow())
    }

    /// See [`Db::transaction_with`](crate::Db::transaction_with).
    #[track_caller]
    pub fn transaction_with<T, E: From<Error>>(
        &mut self,
        options: impl Borrow<TxOptions>,
        work: impl FnMut(&mut Tx<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        tx::run_with_retries(self.lease(), options.borrow(), work)
    }

    /// The driver's own client, for refinery, notifications and the like.
    ///
    /// Deadlines, the session reset and safety behind a pooler still apply. Its `cancel_token()`
    /// has no effect: use [`Db::with_cancel`](crate::Db::with_cancel). A COPY FROM that fails on
    /// it closes the connection. Like any `postgres::Client`, it panics inside async code.
    pub fn client(&mut self) -> &mut Client {
        self.lease().session().client()
    }

    /// Replaces the deadline for all later calls; `None` removes it. Cancel tokens still apply.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.lease.session().set_deadline(deadline);
    }

    /// Closes the connection instead of releasing it.
    pub fn discard(self) {
        self.lease.discard();
    }
}
