//! A pool of one connection, and calls that are queued for it in a known order.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use millpond::{Config, Conn, Db, Result};
use test_support::{FaultProxy, PgBouncer, TestDb, loopback_url, wait_until};

use crate::assertions::LONG_TIMEOUT;
use crate::endpoint::Endpoint;

pub const SELECT_ITEM: &str = "SELECT value FROM items WHERE id = $1";
pub const SELECT_LOCKED_ITEM: &str = "SELECT value FROM locked_items WHERE id = $1";
/// Fails with `division_by_zero` if `$1` is 0.
pub const DIVIDE: &str = "SELECT 5040 / $1::int";

/// Long enough for a test to act while a batch is in flight.
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(150);

const WARMUP_RUN_COUNT: usize = 3;

pub const SCHEMA: &str = "
    CREATE TABLE items (id int PRIMARY KEY, value int);
    INSERT INTO items SELECT id, id * 7 FROM generate_series(0, 199) id;
    CREATE TABLE locked_items AS TABLE items";

/// Reads the item `id`, and asserts that the result is its own value.
pub fn read_item(db: &Db, id: i32) -> Result<()> {
    db.query_scalar::<i32>(SELECT_ITEM, &[&id]).map(|value| assert_eq!(value, id * 7))
}

pub struct SharingFixture {
    pub config: Config,
    /// Between the pool and the server or PgBouncer.
    pub proxy: FaultProxy,
    _pgbouncer: Option<PgBouncer>,
    pub server: TestDb,
}

impl SharingFixture {
    pub fn new(endpoint: Endpoint) -> SharingFixture {
        let server = TestDb::new();
        server.execute(SCHEMA);
        let (port, _pgbouncer) = endpoint.start(&server);
        let proxy = FaultProxy::start(port);
        let config = loopback_url("postgres", proxy.port(), server.name()).parse().unwrap();
        SharingFixture { config, proxy, _pgbouncer, server }
    }

    pub fn with_slow_network() -> SharingFixture {
        let fixture = SharingFixture::new(Endpoint::Direct);
        fixture.proxy.delay_responses(SLOW_ROUND_TRIP);
        fixture
    }

    #[track_caller]
    pub fn repeat_until_shared(&self, statements: &[&str], scenario: impl FnMut(&Db) -> bool) {
        repeat_until_shared(&self.config, statements, scenario);
    }

    /// Locks `locked_items` until the client commits or is dropped.
    pub fn lock_table(&self) -> postgres::Client {
        let mut client = self.server.connect_admin();
        client.batch_execute("BEGIN; LOCK locked_items").unwrap();
        client
    }
}

/// Opens a pool of one connection that has run each of `statements` with the parameter 1.
pub fn open_warm_db(config: &Config, statements: &[&str]) -> Db {
    let db = Db::open_with(config.clone()).unwrap().with_timeout(LONG_TIMEOUT);
    db.set_max_open_conns(1);
    for sql in statements.repeat(WARMUP_RUN_COUNT) {
        db.execute(sql, &[&1]).expect(sql);
    }
    db
}

/// Runs `scenario` on new pools until it reports that the expected batch was sent. On a loaded
/// machine, a slow run can prevent that. The scenario's assertions must hold in every attempt.
#[track_caller]
pub fn repeat_until_shared(
    config: &Config,
    statements: &[&str],
    mut scenario: impl FnMut(&Db) -> bool,
) {
    wait_until("the reads share a batch", || scenario(&open_warm_db(config, statements)));
}

/// Returns the pool's counts of shared statements, shared batches and fallbacks.
pub fn get_sharing_counts(db: &Db) -> (u64, u64, u64) {
    let metrics = db.metrics();
    (metrics.shared_statements, metrics.shared_batches, metrics.shared_fallbacks)
}

/// Threads that wait for the pool's only connection. The first one sends the batch.
pub struct QueuedCalls<T> {
    db: Db,
    held_conn: Option<Conn>,
    threads: Vec<JoinHandle<T>>,
}

impl<T: Send + 'static> QueuedCalls<T> {
    /// Holds the connection, and queues `call` with each index in `0..count`, in that order.
    pub fn start(
        db: &Db,
        count: i32,
        call: impl Fn(&Db, i32) -> T + Send + Sync + 'static,
    ) -> QueuedCalls<T> {
        let (held_conn, call) = (Some(db.conn().unwrap()), Arc::new(call));
        let start_thread = |index| {
            let (thread_db, call) = (db.clone(), Arc::clone(&call));
            let thread = thread::spawn(move || call(&thread_db, index));
            wait_until("the call is queued", || db.metrics().waiting > index as usize);
            thread
        };
        QueuedCalls { db: db.clone(), held_conn, threads: (0..count).map(start_thread).collect() }
    }

    pub fn release(&mut self) {
        self.held_conn = None;
    }

    /// Releases the connection, and waits until the queue is empty. Returns whether every call is
    /// still running, which for three or more calls means that their batch is in flight.
    pub fn release_until_claimed(&mut self) -> bool {
        self.release();
        wait_until("the queue is empty", || self.db.metrics().waiting == 0);
        !self.threads.iter().any(JoinHandle::is_finished)
    }

    pub fn wait_until_finished(&self, index: usize) {
        wait_until("the call returns", || self.threads[index].is_finished());
    }

    /// Releases the connection, and returns the result of each call.
    pub fn join(mut self) -> Vec<T> {
        self.release();
        self.threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }
}

/// Queues `count` calls of [`read_item`], which must succeed.
pub fn queue_item_reads(db: &Db, count: i32) -> QueuedCalls<()> {
    QueuedCalls::start(db, count, |db, id| read_item(db, id).unwrap())
}
