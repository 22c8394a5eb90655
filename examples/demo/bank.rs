//! The demo's queries and transactions.

use millpond::{Db, Result, Stmt};

pub const ACCOUNT_COUNT: i32 = 10_000;
const INITIAL_BALANCE_CENTS: i64 = 100_000;

pub struct Bank {
    db: Db,
    balance: Stmt,
    credit: Stmt,
    total: Stmt,
}

impl Bank {
    pub fn create(db: &Db, schema: &str) -> Result<Bank> {
        let accounts = format!("{schema}.accounts");
        db.batch_execute(&format!("CREATE TABLE {accounts} (id int PRIMARY KEY, cents bigint)"))?;
        let rows = (0..ACCOUNT_COUNT).map(|id| (id, INITIAL_BALANCE_CENTS));
        db.copy_rows((schema, "accounts"), &["id", "cents"], rows)?;
        Ok(Bank {
            db: db.clone(),
            // `pg_sleep` simulates a slower query or a remote server, so that the pool is the
            // bottleneck on any machine. It also keeps this read from sharing a round trip.
            balance: db
                .prepare(&format!("SELECT cents FROM {accounts}, pg_sleep(0.01) WHERE id = $1"))?,
            credit: db
                .prepare(&format!("UPDATE {accounts} SET cents = cents + $2 WHERE id = $1"))?,
            total: db.prepare(&format!("SELECT sum(cents) FROM {accounts}"))?,
        })
    }

    /// Runs a transfer with probability 1/4, and otherwise reads a balance.
    pub fn run_random_operation(&self) -> Result<()> {
        let random_account = || fastrand::i32(0..ACCOUNT_COUNT);
        match fastrand::u8(0..4) {
            0 => self.transfer(random_account(), random_account(), fastrand::i64(1..100)),
            _ => self.db.query_scalar::<i64>(&self.balance, &[&random_account()]).map(drop),
        }
    }

    fn transfer(&self, from: i32, to: i32, cents: i64) -> Result<()> {
        // Transactions that lock rows in the same order cannot deadlock.
        let mut changes = [(from, -cents), (to, cents)];
        changes.sort();
        self.db.transaction(|tx| {
            // Both updates are sent with the COMMIT.
            for (id, cents) in changes {
                tx.execute_deferred(&self.credit, &[&id, &cents])?;
            }
            Ok(())
        })
    }

    pub fn is_balanced(&self) -> Result<bool> {
        Ok(self.db.query_scalar::<i64>(&self.total, &[])?
            == i64::from(ACCOUNT_COUNT) * INITIAL_BALANCE_CENTS)
    }
}
