//! A session-level advisory lock that is released on drop.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::Conn;
use crate::backoff::Backoff;
use crate::error::Result;
use crate::session::Session;

/// Holds an advisory lock, and dereferences to its [`Conn`]. Dropping it unlocks.
///
/// The lock belongs to the session, so it ends if the connection does. Do the guarded work through
/// the guard: then it cannot continue without the lock.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let (mut first, mut second) = (db.conn()?, db.conn()?);
/// let mut lock = first.advisory_lock(7_204_118)?;
/// lock.batch_execute("SELECT 'only one process is here'")?;
/// assert!(second.try_advisory_lock(7_204_118)?.is_none());
///
/// lock.unlock()?;
/// assert!(second.try_advisory_lock(7_204_118)?.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "the lock is released when the guard is dropped"]
pub struct AdvisoryLock<'a> {
    conn: &'a mut Conn,
    /// `None` once the lock is released.
    key: Option<i64>,
}

impl Conn {
    /// Acquires the advisory lock `key`, waiting until the deadline if there is one.
    ///
    /// It polls. A session that blocks in `pg_advisory_lock` holds a snapshot, and so deadlocks with
    /// a lock owner that runs `CREATE INDEX CONCURRENTLY`.
    pub fn advisory_lock(&mut self, key: i64) -> Result<AdvisoryLock<'_>> {
        self.wait_for_lock(key)?;
        Ok(AdvisoryLock { conn: self, key: Some(key) })
    }

    /// Acquires the advisory lock `key` if no other session has it.
    pub fn try_advisory_lock(&mut self, key: i64) -> Result<Option<AdvisoryLock<'_>>> {
        Ok(self.try_acquire_lock(key)?.then(|| AdvisoryLock { conn: self, key: Some(key) }))
    }

    pub(super) fn wait_for_lock(&mut self, key: i64) -> Result<()> {
        self.poll_lock(key)
            .map_err(|error| error.context(format_args!("waiting for advisory lock {key}")))
    }

    fn poll_lock(&mut self, key: i64) -> Result<()> {
        let mut backoff = Backoff::with_max(Duration::from_millis(250));
        while !self.try_acquire_lock(key)? {
            self.lease().session().context().sleep(backoff.next_delay())?;
        }
        Ok(())
    }

    pub(super) fn try_acquire_lock(&mut self, key: i64) -> Result<bool> {
        self.query_scalar("SELECT pg_catalog.pg_try_advisory_lock($1)", &[&key])
    }
}

impl AdvisoryLock<'_> {
    /// Releases the lock, as dropping does, and returns the result. If it fails, the connection is
    /// closed, which releases the lock too.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some(key) = self.key.take() else { return Ok(()) };
        release_lock(self.conn.lease().session(), key)
    }
}

/// Releases the lock `key`, or else closes the connection.
pub(super) fn release_lock(session: &mut Session, key: i64) -> Result<()> {
    session
        .execute_cleanup(&format!("SELECT pg_catalog.pg_advisory_unlock('{key}'::pg_catalog.int8)"))
}

impl Drop for AdvisoryLock<'_> {
    fn drop(&mut self) {
        _ = self.release();
    }
}

impl Deref for AdvisoryLock<'_> {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        self.conn
    }
}

impl DerefMut for AdvisoryLock<'_> {
    fn deref_mut(&mut self) -> &mut Conn {
        self.conn
    }
}
