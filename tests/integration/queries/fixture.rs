//! A single-connection pool on a one-table database, and a macro that tests every executor type.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use millpond::{Config, Conn, Db, Executor, Tx};

use crate::assertions::LONG_TIMEOUT;
use test_support::{FaultProxy, TestDb};

/// A timeout that the test expects to expire.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(200);

pub const INSERT: &str = "INSERT INTO items VALUES ($1, $2)";
pub const INSERT_ID: &str = "INSERT INTO items (id) VALUES ($1)";

/// A query with 10^12 rows. In the select list, the series is streamed and not materialized.
pub const UNBOUNDED_QUERY: &str = "SELECT generate_series(1, 1000000000000)";

const SCHEMA: &str = "DROP SCHEMA public CASCADE; CREATE SCHEMA public;
    CREATE TABLE items (id int PRIMARY KEY, name text)";

/// Runs a scenario on a `Db`, a `Conn` and a `Tx`, each with a new pool and schema. The `Tx` must
/// commit afterwards, and no run may replace its connection.
macro_rules! for_each_executor {
    (|$executor:ident, $fixture:pat_param| $body:block) => {{
        use $crate::queries::fixture::Fixture;
        fn scenario($executor: &mut impl millpond::Executor, $fixture: &Fixture) $body
        Fixture::for_each_executor(scenario, scenario, |tx, fixture| scenario(tx, fixture));
    }};
}
pub(crate) use for_each_executor;

pub struct Fixture {
    pub db: Db,
    pub proxy: FaultProxy,
    pub server: TestDb,
    /// Whether the executor of the current scenario is a `Tx`.
    pub is_in_tx: bool,
}

impl Fixture {
    pub fn new() -> Fixture {
        Fixture::with_config(|config| config)
    }

    pub fn with_config(configure: impl FnOnce(Config) -> Config) -> Fixture {
        let server = TestDb::new();
        server.execute(SCHEMA);
        let proxy = FaultProxy::start(server.port());
        Fixture { db: open_db(&server, &proxy, configure), proxy, server, is_in_tx: false }
    }

    pub fn for_each_executor(
        on_db: fn(&mut Db, &Fixture),
        on_conn: fn(&mut Conn, &Fixture),
        on_tx: fn(&mut Tx<'_>, &Fixture),
    ) {
        let mut fixture = Fixture::new();
        println!("on a Db");
        on_db(&mut fixture.db.clone(), &fixture);
        fixture.reset_fixture();

        println!("on a Conn");
        on_conn(&mut fixture.db.conn().unwrap(), &fixture);
        fixture.reset_fixture();

        println!("on a Tx");
        fixture.is_in_tx = true;
        let mut tx = fixture.db.begin().unwrap();
        on_tx(&mut tx, &fixture);
        tx.commit().unwrap();
        fixture.assert_pool_clean();
    }

    fn reset_fixture(&mut self) {
        self.assert_pool_clean();
        self.db = open_db(&self.server, &self.proxy, |config| config);
        self.server.execute(SCHEMA);
    }

    /// Asserts that the pool's original connection is idle, outside a transaction and in sync.
    #[track_caller]
    pub fn assert_pool_clean(&self) {
        assert_eq!(self.db.stats().in_use, 0);
        assert_eq!(self.db.metrics().leaked_transactions, 0);
        assert_eq!(self.db.query_scalar::<i32>("SELECT $1::int", &[&7]).unwrap(), 7);
        assert_eq!(self.db.metrics().dials, 1, "the connection was replaced");
    }

    /// Returns the ids in `items` that another session can see.
    pub fn read_committed_ids(&self) -> Vec<i32> {
        self.server.query_scalar(SELECT_IDS)
    }

    pub fn count_round_trips(&self, call: impl FnOnce()) -> usize {
        let before = self.proxy.round_trip_count();
        call();
        self.proxy.round_trip_count() - before
    }

    /// Runs `call` once to fill the statement cache, and counts the round trips of a second run.
    pub fn count_cached_round_trips(&self, mut call: impl FnMut()) -> usize {
        call();
        self.count_round_trips(call)
    }

    /// Runs `call`. On a `Tx`, which `call` may abort, rolls back to a savepoint afterwards.
    pub fn run_with_savepoint<E: Executor, T>(
        &self,
        db: &mut E,
        call: impl FnOnce(&mut E) -> T,
    ) -> T {
        if !self.is_in_tx {
            return call(db);
        }
        db.batch_execute("SAVEPOINT before_failure").unwrap();
        let result = call(db);
        db.batch_execute("ROLLBACK TO before_failure").unwrap();
        result
    }
}

/// The long grace period keeps a slow cancellation on a loaded machine from closing the connection.
/// The timeout ends a test that fails to stop an unbounded query.
fn open_db(server: &TestDb, proxy: &FaultProxy, configure: impl FnOnce(Config) -> Config) -> Db {
    let config: Config = server.url_via_proxy(proxy).parse().unwrap();
    let db = Db::open_with(configure(config.cancel_grace(LONG_TIMEOUT))).unwrap();
    db.set_max_open_conns(1);
    db.ping().unwrap();
    db.with_timeout(2 * LONG_TIMEOUT)
}

const SELECT_IDS: &str = "SELECT ARRAY(SELECT id FROM items ORDER BY id)";

/// Returns the ids in `items` that are visible to `db`.
#[track_caller]
pub fn read_ids(db: &mut impl Executor) -> Vec<i32> {
    db.query_scalar(SELECT_IDS, &[]).unwrap()
}

#[track_caller]
pub fn insert_id(db: &mut impl Executor, id: i32) {
    assert_eq!(db.execute(INSERT_ID, &[&id]).unwrap(), 1);
}

/// Panics with the payload that `assert_panics` expects.
pub fn panic_in_callback() -> ! {
    panic!("injected callback panic")
}

/// Asserts that `call` propagates the panic from `panic_in_callback`.
#[track_caller]
pub fn assert_panics<T: Debug>(call: impl FnOnce() -> T) {
    let panic = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"injected callback panic"));
}

pub fn short_deadline() -> Option<Instant> {
    Some(Instant::now() + SHORT_TIMEOUT)
}
