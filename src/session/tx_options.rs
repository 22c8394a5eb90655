//! The options of a transaction.

use std::fmt;

/// The isolation level of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Each statement sees what was committed before it began. PostgreSQL's default.
    ReadCommitted,
    /// Every statement sees what was committed before the first began.
    RepeatableRead,
    /// As if transactions ran one at a time. Pair it with [`TxOptions::retries`].
    Serializable,
}

/// Options for `begin_with` and `transaction_with`. What is not set is left to the server.
///
/// They are pipelined with the transaction's first statement, so they cost no round trip unless
/// that is a script, a COPY or a call on `postgres::Client`.
///
/// ```
/// use millpond::{Isolation, TxOptions};
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let options = TxOptions::new().isolation(Isolation::Serializable).retries(5).set_local("app.tenant", "acme");
/// let tenant: String = db.transaction_with(&options, |tx| tx.query_scalar("SHOW app.tenant", &[]))?;
/// assert_eq!(tenant, "acme");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct TxOptions {
    isolation: Option<Isolation>,
    pub(super) read_only: Option<bool>,
    deferrable: Option<bool>,
    pub(crate) retries: u32,
    pub(super) settings: Vec<(String, String)>,
}

impl TxOptions {
    /// No options: a plain `BEGIN`.
    pub const fn new() -> TxOptions {
        TxOptions {
            isolation: None,
            read_only: None,
            deferrable: None,
            retries: 0,
            settings: Vec::new(),
        }
    }

    /// The isolation level.
    pub fn isolation(mut self, isolation: Isolation) -> TxOptions {
        self.isolation = Some(isolation);
        self
    }

    /// Whether the server rejects writes.
    pub fn read_only(mut self, read_only: bool) -> TxOptions {
        self.read_only = Some(read_only);
        self
    }

    /// Whether a serializable, read-only transaction waits for a snapshot that cannot fail.
    pub fn deferrable(mut self, deferrable: bool) -> TxOptions {
        self.deferrable = Some(deferrable);
        self
    }

    /// Has `transaction_with` run its closure up to `count` more times after a serialization
    /// failure (40001), a deadlock (40P01) or a cached statement that a schema change has made
    /// stale. Each retry follows a short random delay, within the deadline.
    ///
    /// The decision uses the server's last error, so the closure's error type does not matter.
    pub fn retries(mut self, count: u32) -> TxOptions {
        self.retries = count;
        self
    }

    /// A setting that holds for this transaction only, such as the tenant or `role` for row-level
    /// security. Both strings are quoted, so any text is safe.
    pub fn set_local(mut self, name: impl Into<String>, value: impl Into<String>) -> TxOptions {
        self.settings.push((name.into(), value.into()));
        self
    }

    pub(super) fn build_begin_sql(&self) -> String {
        let isolation = self.isolation.map(|isolation| match isolation {
            Isolation::ReadCommitted => " ISOLATION LEVEL READ COMMITTED",
            Isolation::RepeatableRead => " ISOLATION LEVEL REPEATABLE READ",
            Isolation::Serializable => " ISOLATION LEVEL SERIALIZABLE",
        });
        let access = self.read_only.map(|is_set| if is_set { " READ ONLY" } else { " READ WRITE" });
        let deferrable =
            self.deferrable.map(|is_set| if is_set { " DEFERRABLE" } else { " NOT DEFERRABLE" });
        [Some("BEGIN"), isolation, access, deferrable].into_iter().flatten().collect()
    }
}

impl fmt::Debug for TxOptions {
    /// Omits the values of settings, which may be secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings: Vec<&String> = self.settings.iter().map(|(name, _)| name).collect();
        f.debug_struct("TxOptions")
            .field("begin", &self.build_begin_sql())
            .field("retries", &self.retries)
            .field("settings", &settings)
            .finish()
    }
}
