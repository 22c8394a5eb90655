//! The service's SQL. Row-level security filters by tenant, so the statements do not.

use millpond::{Db, FromRow, Result, RowRef, Tx, TxOptions};

pub struct Account {
    pub id: i64,
    pub cents: i64,
}

// With the feature `derive`, `#[derive(FromRow)]` replaces this.
impl FromRow for Account {
    fn from_row(row: &RowRef<'_>) -> Result<Account> {
        Ok(Account { id: row.get("id")?, cents: row.get("cents")? })
    }
}

pub enum TransferResult {
    Done,
    NoSuchAccount,
    InsufficientFunds,
}

#[derive(Clone)]
pub struct Bank {
    options: TxOptions,
}

impl Bank {
    pub fn new(options: TxOptions) -> Bank {
        Bank { options }
    }

    /// Runs `operation` in a transaction that sees only `tenant`'s rows. The setting is local to
    /// the transaction, so the next caller on the connection cannot inherit it.
    #[track_caller]
    pub fn run_as_tenant<T>(
        &self,
        db: &Db,
        tenant: &str,
        operation: impl FnMut(&mut Tx<'_>) -> Result<T>,
    ) -> Result<T> {
        db.transaction_with(self.options.clone().set_local("app.tenant", tenant), operation)
    }
}

pub fn list_accounts(tx: &mut Tx<'_>) -> Result<Vec<Account>> {
    tx.query_as("SELECT id, cents FROM accounts ORDER BY id", &[])
}

pub fn get_account(tx: &mut Tx<'_>, id: i64) -> Result<Account> {
    tx.query_one_as("SELECT id, cents FROM accounts WHERE id = $1", &[&id])
}

pub fn transfer(tx: &mut Tx<'_>, from: i64, to: i64, cents: i64) -> Result<TransferResult> {
    // Locking in id order keeps transfers in opposite directions from deadlocking.
    let lock = "SELECT id, cents FROM accounts WHERE id IN ($1, $2) ORDER BY id FOR NO KEY UPDATE";
    let accounts = tx.query_as::<Account>(lock, &[&from, &to])?;
    if accounts.len() < 2 {
        return Ok(TransferResult::NoSuchAccount);
    }
    if accounts.iter().any(|account| account.id == from && account.cents < cents) {
        return Ok(TransferResult::InsufficientFunds);
    }
    // The UPDATE is sent with the COMMIT, which saves a round trip while the rows are locked.
    tx.execute_deferred(
        "UPDATE accounts SET cents = CASE id WHEN $1 THEN cents - $3 ELSE cents + $3 END
         WHERE id IN ($1, $2)",
        &[&from, &to, &cents],
    )?;
    Ok(TransferResult::Done)
}
