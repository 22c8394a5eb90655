//! Worker threads that COPY batches concurrently, then upsert and commit them in file order.
//!
//! Committing in order makes duplicate keys safe. Only one worker holds row locks at a time, so
//! workers cannot deadlock, and a later row always overwrites an earlier one. After any failure,
//! the committed rows are a prefix of the file.

use std::{fmt, thread};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded};
use indicatif::ProgressBar;
use millpond::postgres::error::DbError;
use millpond::{Db, Error, Tx, TxOptions};
use parking_lot::Mutex;

use crate::batches::Batch;
use crate::table::Statements;

#[derive(Clone, Copy, Default)]
pub struct Committed {
    row_count: usize,
    last_line: u64,
}

impl fmt::Display for Committed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row_count {
            0 => write!(f, "committed nothing"),
            row_count => write!(f, "committed {row_count} rows (through line {})", self.last_line),
        }
    }
}

/// A batch and the channels that order its commit. A failing worker drops `notify_next` without
/// sending, which stops all later batches.
struct Job {
    batch: Batch,
    previous_committed: Receiver<()>,
    notify_next: Sender<()>,
}

pub struct Loader<'a> {
    db: &'a Db,
    sql: Statements,
    options: TxOptions,
    progress_bar: &'a ProgressBar,
    committed: Mutex<Committed>,
}

impl<'a> Loader<'a> {
    pub fn new(
        db: &'a Db,
        sql: Statements,
        options: TxOptions,
        progress_bar: &'a ProgressBar,
    ) -> Self {
        Loader { db, sql, options, progress_bar, committed: Mutex::default() }
    }

    pub fn committed(&self) -> Committed {
        *self.committed.lock()
    }

    /// Loads batches until one fails, and returns the error that comes first in the file.
    pub fn run(&self, batches: impl Iterator<Item = Result<Batch>>, workers: usize) -> Result<()> {
        // The channel is unbuffered, so the reader is at most one batch ahead of the workers.
        let (jobs, queue) = bounded(0);
        thread::scope(|scope| {
            let spawn = |queue| scope.spawn(move || self.run_worker(queue));
            let workers: Vec<_> = std::iter::repeat_n(queue, workers).map(spawn).collect();
            let dispatch_result = dispatch_jobs(batches, jobs);
            workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))?;
            dispatch_result
        })
    }

    fn run_worker(&self, queue: Receiver<Job>) -> Result<()> {
        for Job { batch, previous_committed, notify_next } in queue {
            let staged = self.stage_batch(&batch);
            if previous_committed.recv().is_err() {
                break;
            }
            staged
                .and_then(|tx| self.upsert(tx, &batch))
                .map_err(|error| attach_line_numbers(error, &batch))?;
            _ = notify_next.send(());
        }
        Ok(())
    }

    /// Copies `batch` into a staging table. It takes no lock on the target table, so it cannot
    /// block an earlier batch.
    fn stage_batch(&self, batch: &Batch) -> Result<Tx<'static>, Error> {
        let mut tx = self.db.begin_with(&self.options)?;
        tx.execute(&self.sql.create_staging, &[])?;
        tx.copy_in(self.sql.copy, batch.data.as_bytes())?;
        Ok(tx)
    }

    fn upsert(&self, mut tx: Tx<'_>, batch: &Batch) -> Result<(), Error> {
        tx.execute(&self.sql.upsert, &[])?;
        tx.commit()?;
        let mut committed = self.committed.lock();
        committed.row_count += batch.lines.len();
        committed.last_line = batch.lines[batch.lines.len() - 1];
        self.progress_bar.set_message(committed.to_string());
        Ok(())
    }
}

fn dispatch_jobs(batches: impl Iterator<Item = Result<Batch>>, jobs: Sender<Job>) -> Result<()> {
    let (first_sender, mut previous_committed) = bounded(1);
    first_sender.send(())?;
    for batch in batches {
        let (notify_next, receiver) = bounded(1);
        if jobs.send(Job { batch: batch?, previous_committed, notify_next }).is_err() {
            break;
        }
        previous_committed = receiver;
    }
    Ok(())
}

/// Prefixes `error` with the line number of the failing row, or else the line range of `batch`.
fn attach_line_numbers(error: Error, batch: &Batch) -> anyhow::Error {
    let db_error = error.as_db_error();
    let lines = match db_error.and_then(parse_copy_row_index).and_then(|row| batch.lines.get(row)) {
        Some(line) => format!("line {line}"),
        None => format!("lines {} to {}", batch.lines[0], batch.lines[batch.lines.len() - 1]),
    };
    if error.outcome_unknown() {
        return anyhow!("{lines} may or may not be committed too: {error}");
    }
    match db_error.and_then(DbError::detail) {
        Some(detail) => anyhow!("{lines}: {error}: {detail}"),
        None => anyhow!("{lines}: {error}"),
    }
}

/// Parses the zero-based row index from an error context such as `COPY csv_staging, line 3, column
/// price: "n/a"`. The context is localized, so this uses the first number after the table name.
fn parse_copy_row_index(db_error: &DbError) -> Option<usize> {
    let (_, position) = db_error.where_()?.split_once("csv_staging")?;
    let number = position.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    number.parse::<usize>().ok()?.checked_sub(1)
}
