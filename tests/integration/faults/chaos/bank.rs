//! The workload of the chaos test, and the verification of its results.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Db, Error, ErrorKind, Result};

use crate::assertions::GRACE_PERIOD;
use crate::faults::ExecutionPath;
use test_support::{TestDb, measure_duration};

/// The server's `commit_delay`, which is the minimum duration of a group commit.
pub const COMMIT_DELAY: Duration = Duration::from_millis(10);

const ACCOUNT_COUNT: i32 = 200;

/// The high 32 bits of a transfer's id are the worker's id, and the low 32 are its index in
/// `results`.
const INSERT_TRANSFER: &str = "INSERT INTO transfers VALUES ($1, $2, $3, $4)";
const UPDATE_BALANCE: &str = "UPDATE accounts SET balance = balance + $2 WHERE id = $1";
const TRANSFER: &str = "SELECT transfer($1, $2, $3, $4)";
/// Migrations change the result columns of this query.
const SELECT_ACCOUNT: &str = "SELECT * FROM accounts WHERE id = $1";

/// `transfers` has no unique constraint, so that a duplicate write is detectable.
pub fn create_schema(server: &TestDb) {
    server.execute(&format!(
        "CREATE TABLE accounts (id int PRIMARY KEY, balance int8);
         INSERT INTO accounts SELECT generate_series(1, {ACCOUNT_COUNT}), 0;
         CREATE TABLE transfers (id int8, payer int, payee int, amount int8);
         CREATE FUNCTION transfer(int8, int, int, int8) RETURNS void LANGUAGE sql AS '
             UPDATE accounts SET balance = balance - $4 WHERE id = $2;
             UPDATE accounts SET balance = balance + $4 WHERE id = $3;
             {INSERT_TRANSFER}'"
    ));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferResult {
    Acknowledged,
    Failed,
    Unknown,
}

pub struct TransferWorker {
    id: u64,
    rng: Rng,
    results: Vec<TransferResult>,
    pub max_overrun: Duration,
}

impl TransferWorker {
    pub fn new(id: u64, rng: Rng) -> TransferWorker {
        TransferWorker { id, rng, results: Vec::new(), max_overrun: Duration::ZERO }
    }

    pub fn count_results(&self, expected: TransferResult) -> usize {
        self.results.iter().filter(|&&each| each == expected).count()
    }

    pub fn run_until(mut self, db: &Db, end: Instant) -> TransferWorker {
        while Instant::now() < end {
            let timeout = Duration::from_millis(self.rng.u64(1..600));
            let (result, elapsed) =
                measure_duration(|| self.transfer(db, Instant::now() + timeout));
            self.max_overrun = self.max_overrun.max(elapsed.saturating_sub(timeout + GRACE_PERIOD));
            let Err(error) = result else {
                self.results.push(TransferResult::Acknowledged);
                continue;
            };
            assert_caused_by_fault(&error);
            let is_unknown = error.outcome_unknown();
            self.results.push(if is_unknown {
                TransferResult::Unknown
            } else {
                TransferResult::Failed
            });
            // Without a delay, calls that fail immediately would take the CPU from a restarting
            // server.
            thread::sleep(Duration::from_millis(20));
        }
        self
    }

    fn transfer(&mut self, db: &Db, deadline: Instant) -> Result<()> {
        let db = &db.with_deadline(deadline);
        let id = (self.id << 32) as i64 + self.results.len() as i64;
        // Accounts are locked in ascending order to prevent deadlocks.
        let payer = self.rng.i32(1..ACCOUNT_COUNT);
        let (payee, amount) = (self.rng.i32(payer + 1..=ACCOUNT_COUNT), self.rng.i64(-999..1000));
        if self.rng.u8(..8) == 0 {
            assert_eq!(db.query_one(SELECT_ACCOUNT, &[&payer])?.get::<_, i32>("id"), payer);
        }
        // Called immediately before a commit, this gives a deadline that expires during it.
        let commit_timeout = self.rng.bool().then(|| COMMIT_DELAY.mul_f64(self.rng.f64()));
        let compute_commit_deadline =
            || Some(commit_timeout.map_or(deadline, |each| deadline.min(Instant::now() + each)));
        match ExecutionPath::ALL.get(self.rng.usize(..ExecutionPath::ALL.len() + 4)) {
            Some(path) => path.execute(db, TRANSFER, &[&id, &payer, &payee, &amount]).map(drop),
            None if self.rng.u8(..3) == 0 => {
                db.batch_execute(&format!("SELECT transfer({id}, {payer}, {payee}, {amount})"))
            }
            None if self.rng.u8(..3) == 0 => {
                let mut conn = db.conn()?;
                conn.set_deadline(compute_commit_deadline());
                conn.execute(TRANSFER, &[&id, &payer, &payee, &amount]).map(drop)
            }
            None => db.transaction(|tx| {
                tx.execute(UPDATE_BALANCE, &[&payer, &-amount])?;
                tx.execute(UPDATE_BALANCE, &[&payee, &amount])?;
                tx.execute(INSERT_TRANSFER, &[&id, &payer, &payee, &amount])?;
                tx.set_deadline(compute_commit_deadline());
                Ok(())
            }),
        }
    }
}

/// Asserts that an injected fault or a deadline can explain `error`.
#[track_caller]
pub fn assert_caused_by_fault(error: &Error) {
    use ErrorKind::{Connect, ConnectionLost, Overloaded, Timeout, WaitTimeout};
    assert!(
        matches!(error.kind(), Connect | ConnectionLost | Overloaded | Timeout | WaitTimeout),
        "unexpected error kind: {error:?}"
    );
}

/// Asserts that the database matches the results that `workers` recorded. Returns the number of
/// transfers with an unknown outcome that committed.
pub fn verify_transfers(server: &TestDb, workers: &[TransferWorker]) -> usize {
    assert_eq!(server.query_scalar::<i64>("SELECT sum(balance)::int8 FROM accounts"), 0);
    let unexplained = "SELECT count(*) FROM (
        SELECT FROM (SELECT id, balance FROM accounts
            UNION ALL SELECT payer, amount FROM transfers
            UNION ALL SELECT payee, -amount FROM transfers) entries
        GROUP BY id HAVING sum(balance) <> 0) accounts";
    assert_eq!(
        server.query_scalar::<i64>(unexplained),
        0,
        "accounts whose balance differs from the sum of their transfers"
    );

    let mut row_counts: Vec<Vec<u8>> =
        workers.iter().map(|each| vec![0; each.results.len()]).collect();
    let mut admin = server.connect_admin();
    let mut rows = admin.query_raw("SELECT id FROM transfers", [0; 0]).unwrap();
    while let Some(row) = rows.next().unwrap() {
        let id: i64 = row.get(0);
        row_counts[(id >> 32) as usize][id as u32 as usize] += 1;
    }
    let mut committed = 0;
    for (worker, row_counts) in workers.iter().zip(row_counts) {
        for (index, (result, row_count)) in worker.results.iter().zip(row_counts).enumerate() {
            match (result, row_count) {
                (TransferResult::Acknowledged, 1)
                | (TransferResult::Failed | TransferResult::Unknown, 0) => {}
                (TransferResult::Unknown, 1) => committed += 1,
                _ => panic!(
                    "transfer {index} of {} was {result:?}, with {row_count} rows",
                    worker.id
                ),
            }
        }
    }
    committed
}
