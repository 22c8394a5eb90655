//! `Db` with default settings under injected faults, against a real server behind a proxy.

mod acquire_errors;
mod broken_connections;
pub(crate) mod calls;
mod chaos;
mod commit_evidence;
mod deadlines;
mod early_exit;
mod failover;
mod grace_period;
mod hosted_poolers;
mod lifecycle;
mod malformed_responses;
mod network_stall;
mod outcomes;
mod process_safety;
mod reset_compatibility;
mod resources;
pub(crate) mod routes;
mod session_reset;
mod stale_statements;
mod state_isolation;
mod verified_reads;

use std::thread;
use std::time::Duration;

use millpond::postgres::types::ToSql;
use millpond::{Config, Db, Result};

use crate::assertions::LONG_TIMEOUT;
use test_support::{FaultProxy, TestDb, wait_until};

/// A timeout that the test expects to expire.
const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// A timeout that expires, but only after the statement has started, even on a loaded machine.
const MEDIUM_TIMEOUT: Duration = Duration::from_secs(1);

const INSERT: &str = "INSERT INTO notes VALUES ($1)";
/// Wide rows keep the number of buffered rows small, so that a debug build drains them quickly.
const UNBOUNDED_QUERY: &str = "SELECT repeat('x', 1000), generate_series(1, 1e12::int8)";
const SLEEP_QUERY: &str = "SELECT pg_sleep(600)";

/// A pool that connects through `proxy` to a database with the table `notes`.
struct FaultFixture {
    db: Db,
    proxy: FaultProxy,
    server: TestDb,
}

impl FaultFixture {
    fn new() -> FaultFixture {
        FaultFixture::on_server(TestDb::new(), |config| config)
    }

    fn with_config(configure: impl FnOnce(Config) -> Config) -> FaultFixture {
        FaultFixture::on_server(TestDb::new(), configure)
    }

    fn on_server(server: TestDb, configure: impl FnOnce(Config) -> Config) -> FaultFixture {
        server.execute("CREATE TABLE notes (note text)");
        let proxy = FaultProxy::start(server.port());
        let db = Db::open_with(configure(server.url_via_proxy(&proxy).parse().unwrap())).unwrap();
        FaultFixture { db, proxy, server }
    }

    /// Creates a fixture with one idle connection, on which `INSERT` is prepared.
    fn with_idle_connection() -> FaultFixture {
        let fixture = FaultFixture::new();
        open_idle_connections(&fixture.db, 1);
        fixture
    }

    /// Counts the committed rows whose text is `note`.
    fn count_notes(&self, note: &str) -> i64 {
        self.server.query_scalar(&format!("SELECT count(*) FROM notes WHERE note = '{note}'"))
    }

    fn count_sleeping_backends(&self) -> usize {
        self.server.count_backends_where("wait_event = 'PgSleep'")
    }

    /// Runs `call`, and runs `action` on another thread once a backend is in `pg_sleep`.
    fn run_during_sleep<T>(&self, action: impl FnOnce() + Send, call: impl FnOnce() -> T) -> T {
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("a backend is in pg_sleep", || self.count_sleeping_backends() > 0);
                action();
            });
            call()
        })
    }

    #[track_caller]
    fn assert_pool_usable(&self) {
        wait_until("all connections are released", || self.db.stats().in_use == 0);
        assert_eq!(
            self.db.with_timeout(LONG_TIMEOUT).query_scalar::<i32>("SELECT 1", &[]).unwrap(),
            1
        );
    }
}

/// Leaves `count` connections idle, with `INSERT` prepared on each.
fn open_idle_connections(db: &Db, count: usize) {
    let mut conns: Vec<_> = (0..count).map(|_| db.conn().unwrap()).collect();
    conns.iter_mut().for_each(|conn| drop(conn.prepare(INSERT).unwrap()));
}

fn get_backend_pid(db: &Db) -> i32 {
    db.query_scalar("SELECT pg_backend_pid()", &[]).unwrap()
}

/// The APIs through which a statement can be executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ExecutionPath {
    Db,
    Conn,
    Tx,
    Raw,
    RawInTx,
    /// In a `postgres::Transaction`.
    RawTx,
}

impl ExecutionPath {
    const ALL: [ExecutionPath; 6] = [
        ExecutionPath::Db,
        ExecutionPath::Conn,
        ExecutionPath::Tx,
        ExecutionPath::Raw,
        ExecutionPath::RawInTx,
        ExecutionPath::RawTx,
    ];

    /// Acquires a connection, executes and commits `sql`, and releases the connection.
    fn execute(self, db: &Db, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<u64> {
        match self {
            ExecutionPath::Db => db.execute(sql, params),
            ExecutionPath::Conn => db.conn()?.execute(sql, params),
            ExecutionPath::Tx => db.transaction(|tx| tx.execute(sql, params)),
            ExecutionPath::Raw => Ok(db.conn()?.client().execute(sql, params)?),
            ExecutionPath::RawInTx => db.transaction(|tx| Ok(tx.client().execute(sql, params)?)),
            ExecutionPath::RawTx => {
                let mut conn = db.conn()?;
                let mut tx = conn.client().transaction()?;
                let count = tx.execute(sql, params)?;
                tx.commit()?;
                Ok(count)
            }
        }
    }

    fn commits_separately(self) -> bool {
        matches!(self, ExecutionPath::Tx | ExecutionPath::RawInTx | ExecutionPath::RawTx)
    }

    fn is_raw(self) -> bool {
        matches!(self, ExecutionPath::Raw | ExecutionPath::RawInTx | ExecutionPath::RawTx)
    }
}

/// Runs `test` concurrently for every execution path, so that their timeouts overlap.
fn for_each_path(test: impl Fn(ExecutionPath) + Sync) {
    thread::scope(|scope| {
        for path in ExecutionPath::ALL {
            let test = &test;
            let builder = thread::Builder::new().name(format!("{path:?}"));
            builder.spawn_scoped(scope, move || test(path)).unwrap();
        }
    });
}
