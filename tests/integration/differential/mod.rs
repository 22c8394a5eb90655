//! Seeded sequences of leases, run on a small `Db` and, in a second database, on a new
//! `postgres::Client` for each lease. Results, SQLSTATEs and final table contents must agree.
//!
//! The intended differences are:
//! - A custom setting is `''` instead of NULL after a reset. `get_tenant()` maps both to NULL.
//! - millpond may reject with `ErrorKind::Usage` a statement of `Topic::session` on a `Db` or behind
//!   PgBouncer, and `SET LOCAL` on a `Db`. The reference then skips the call.
//! - Behind PgBouncer, a `Conn` has no session between transactions. The reference uses a new client
//!   for each of its steps.
//! - Committing a failed transaction is an error. `TransactionAborted` counts as SQLSTATE 25P02.
//! - A bulk call is atomic, and its failure leaves a `Tx` usable. The reference adds a transaction
//!   or savepoint.
//! - Custom types are current within a lease. The reference clears its type cache before each call.
//!
//! `MILLPOND_DIFFERENTIAL_SECONDS` sets the duration of each test. `MILLPOND_DIFFERENTIAL_SEED` is
//! the seed of the first sequence, and each further sequence uses the next number.

mod observation;
mod pooled;
mod reference;
mod sequence;
mod statements;

use std::cell::Cell;
use std::fmt::Write;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use millpond::{Config, Db, Reset};
use test_support::{TestDb, loopback_url};

use crate::assertions::LONG_TIMEOUT;
use crate::dynamic_values::format_rows;
use crate::endpoint::Endpoint;
use crate::environment::read_env_number;
use observation::Observation;
use sequence::{Lease, POOL_SIZE, generate_sequence};
use statements::{DUMP_TABLES, SCHEMA, TOPICS};

#[test]
fn random_leases_on_direct_connections_match_new_connections() {
    assert_no_mismatch(|seed| Variation::new(Endpoint::Direct).compare_sequence(seed));
}

#[test]
fn random_leases_through_pgbouncer_match_new_connections() {
    assert_no_mismatch(|seed| Variation::new(Endpoint::PgBouncer).compare_sequence(seed));
}

#[test]
fn random_leases_with_concurrent_readers_match_new_connections() {
    let variation = Variation { reader_count: 4, ..Variation::new(Endpoint::Direct) };
    assert_no_mismatch(|seed| variation.compare_sequence(seed));
    assert!(variation.shared_batch_count.get() > 0, "no reads shared a batch");
}

#[test]
fn random_leases_on_reference_are_deterministic() {
    assert_no_mismatch(|seed| {
        let server = create_database();
        compare_with_reference(seed, &server, Endpoint::Direct, |lease| {
            reference::run_lease(&server, Endpoint::Direct, lease, &[])
        })
    });
}

#[test]
fn random_leases_without_reset_differ_from_new_connections() {
    let configure = |config: Config| config.reset(Reset::Never);
    let variation = Variation { configure, ..Variation::new(Endpoint::Direct) };
    let report = (1..=TOPICS.len() as u64).find_map(|seed| {
        variation.compare_sequence(seed).err().map(|text| format!("seed {seed}\n{text}"))
    });
    println!("{}", report.expect("no sequence detected the missing reset"));
}

/// How the `Db` under test is set up.
struct Variation {
    endpoint: Endpoint,
    configure: fn(Config) -> Config,
    /// The number of threads that read a constant table through the same `Db` meanwhile.
    reader_count: usize,
    /// The total over all sequences so far.
    shared_batch_count: Cell<u64>,
}

impl Variation {
    fn new(endpoint: Endpoint) -> Variation {
        Variation {
            endpoint,
            configure: |config| config,
            reader_count: 0,
            shared_batch_count: Cell::new(0),
        }
    }

    /// Runs the sequence of `seed` on new databases. The error describes the first mismatch.
    fn compare_sequence(&self, seed: u64) -> Result<(), String> {
        let server = create_database();
        let (port, _pgbouncer) = self.endpoint.start(&server);
        let config = loopback_url("postgres", port, server.name()).parse().unwrap();
        let db = Db::open_with((self.configure)(config)).unwrap();
        db.set_max_open_conns(POOL_SIZE);
        db.set_max_idle_conns(POOL_SIZE);
        let result = thread::scope(|scope| {
            let start_reader = |_| {
                let (db, (sender, receiver)) = (&db, mpsc::channel());
                scope.spawn(move || read_until_disconnected(db, &receiver));
                sender
            };
            let _senders: Vec<_> = (0..self.reader_count).map(start_reader).collect();
            compare_with_reference(seed, &server, self.endpoint, |lease| {
                pooled::run_lease(&db.with_timeout(LONG_TIMEOUT), self.endpoint, lease)
            })
        });
        self.shared_batch_count.update(|count| count + db.metrics().shared_batches);
        result
    }
}

fn read_until_disconnected(db: &Db, receiver: &Receiver<()>) {
    for id in (0..256).cycle().take_while(|_| receiver.try_recv() == Err(TryRecvError::Empty)) {
        let sql = "SELECT doubled FROM constants WHERE id = $1";
        assert_eq!(db.query_scalar::<i32>(sql, &[&id]).unwrap(), id * 2);
    }
}

/// Calls `compare` with consecutive seeds: one for each topic, and more until the duration is over.
fn find_mismatch(compare: impl Fn(u64) -> Result<(), String>) -> Option<String> {
    let first_seed = read_env_number("MILLPOND_DIFFERENTIAL_SEED", 1);
    let duration = Duration::from_secs(read_env_number("MILLPOND_DIFFERENTIAL_SECONDS", 2));
    let start = Instant::now();
    (first_seed..)
        .take_while(|seed| seed - first_seed < TOPICS.len() as u64 || start.elapsed() < duration)
        .inspect(|seed| println!("seed {seed}"))
        .find_map(|seed| {
            compare(seed).err().map(|text| format!("{text}\nMILLPOND_DIFFERENTIAL_SEED={seed}"))
        })
}

#[track_caller]
fn assert_no_mismatch(compare: impl Fn(u64) -> Result<(), String>) {
    if let Some(report) = find_mismatch(compare) {
        panic!("{report}");
    }
}

fn create_database() -> TestDb {
    let server = TestDb::new();
    server.execute(SCHEMA);
    server
}

/// Compares `run_lease`, which must operate on `server`, with the reference.
fn compare_with_reference(
    seed: u64,
    server: &TestDb,
    endpoint: Endpoint,
    run_lease: impl Fn(&Lease) -> Vec<Observation>,
) -> Result<(), String> {
    let reference_server = create_database();
    let mut history = String::new();
    for (index, lease) in generate_sequence(seed).iter().enumerate() {
        let actual = run_lease(lease);
        let expected = reference::run_lease(&reference_server, endpoint, lease, &actual);
        writeln!(history, "lease {index}: {lease:?}").unwrap();
        if actual != expected {
            return Err(format!("{history}  actual: {actual:?}\nexpected: {expected:?}"));
        }
    }
    let [actual, expected] = [server, &reference_server]
        .map(|server| server.connect_admin().query(DUMP_TABLES, &[]).unwrap())
        .map(|tables| tables.chunks(1).map(format_rows).collect::<Vec<_>>());
    match actual.iter().zip(&expected).find(|(actual, expected)| actual != expected) {
        Some((actual, expected)) => {
            Err(format!("{history}  actual: {actual}\nexpected: {expected}"))
        }
        None if actual.len() != expected.len() => Err(format!("{history}the table counts differ")),
        None => Ok(()),
    }
}
