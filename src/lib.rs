//! Go's `database/sql` for blocking Rust on PostgreSQL.
//!
//! Open one [`Db`] and share it between threads. Each call borrows a connection, takes one round
//! trip, and gives the connection back clean. Values are those of the [`postgres`] crate,
//! converted where no information is lost; `docs/values.md` has the rules.
//!
//! ```
//! use std::time::Duration;
//!
//! let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
//! db.set_max_open_conns(20);
//!
//! let request = db.with_timeout(Duration::from_secs(2));
//! let sum: i64 = request.transaction(|tx| {
//!     tx.batch_execute("CREATE TEMP TABLE scores (name text, points int)")?;
//!     tx.execute_many("INSERT INTO scores VALUES ($1, $2)", [("mill", 35), ("pond", 7)])?;
//!     tx.query_scalar("SELECT sum(points) FROM scores", &[])
//! })?;
//!
//! assert_eq!((sum, db.stats().in_use), (42, 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A transaction closure that ends in `Ok(..)` must name its error type, as in
//! `db.transaction(|tx| -> millpond::Result<()> { ..; Ok(()) })?`.
//!
//! # Where to look
//!
//! | For | See |
//! |---|---|
//! | queries, bulk writes, limits and statistics | [`Db`] |
//! | rows as tuples or structs | [`Db::query_as`], [`FromRow`] |
//! | large results | [`Rows`], [`Cursor`] |
//! | parameter rows, and lists built at run time | [`Params`], [`ParamList`] |
//! | transactions and savepoints | [`Db::transaction`], [`Tx`], [`TxOptions`] |
//! | one session, or the raw client | [`Conn`] |
//! | deadlines and cancellation | [`Db::with_timeout`], [`Cancel`] |
//! | notifications and leader election | [`Listener`], [`LeaderLock`] |
//! | TLS, credentials, session settings and poolers | [`Config`] |
//! | what went wrong, and whether it may have committed | [`ErrorKind`], [`Error::outcome_unknown`] |
//! | a function or struct that takes a `Db`, `Conn` or `Tx` | [`Executor`], [`AnyExecutor`] |
//! | the same pool over any r2d2 manager | [`Pool`] |
//!
//! The manual is in the crate's `docs` folder, and whole programs are in `examples`.
//!
//! # Features
//!
//! - `derive`: `#[derive(FromRow)]` maps columns to a struct's fields by name, and `#[derive(Params)]`
//!   binds the fields as parameters.
//! - `prometheus`: `Db::collector` and `Pool::collector`, with Go's metric names and histograms.
//! - `serde`: [`DbStats`] and [`Metrics`] can be serialized.
//! - `tracing`: a span for each call and transaction, with OpenTelemetry's database attributes.
//! - `with-chrono-0_4`, `with-uuid-1` and so on: the driver's conversions, under the driver's names.

mod backoff;
mod catalog;
mod config;
mod connect;
mod connection;
mod context;
mod db;
mod driver;
mod error;
mod pool;
mod protocol;
mod session;
mod sql;
mod telemetry;
mod value;

pub use config::{Config, Login, PoolMode, Reset};
pub use context::Cancel;
pub use db::{
    Advice, AdvisoryLock, AnyExecutor, Budget, Conn, Cursor, Db, Executor, LeaderLock, Listener,
    ListenerEvent, MappedRows, Notification, Outcome, Rows, Stmt, Tx,
};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "derive")]
pub use millpond_derive::{FromRow, Params};
pub use pool::{Pool, Pooled};
pub use session::operations::Table;
pub use session::{Isolation, TxOptions};
pub use telemetry::{CloseReason, DbStats, Event, Loan, Metrics, Percentiles};
#[doc(hidden)]
pub use value::macro_support;
pub use value::{ColumnIndex, ColumnResolver, FromRow, ParamList, Params, RowRef, Values};
pub use {crossbeam_channel, native_tls, postgres, r2d2};
#[cfg(feature = "prometheus")]
pub use {db::Collector, prometheus_client};

/// Compiles the snippets in the manual, as doc tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal),*) => {$(#[doc = include_str!($path)] mod $name {})*};
    }

    pages!(
        readme: "../README.md",
        bulk: "../docs/bulk.md",
        connecting: "../docs/connecting.md",
        migrating: "../docs/migrating.md",
        migrations: "../docs/migrations.md",
        monitoring: "../docs/monitoring.md",
        pgbouncer: "../docs/pgbouncer.md",
        guarantees: "../docs/guarantees.md",
        shared_reads: "../docs/shared-reads.md",
        workers: "../docs/workers.md",
        sizing: "../docs/sizing.md",
        testing: "../docs/testing.md"
    );
    #[cfg(feature = "derive")]
    pages!(values: "../docs/values.md");
}
