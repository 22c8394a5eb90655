//! Every public call that can commit a write, and helpers that run a test for many cases.

use std::fmt::Debug;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use millpond::{Db, Error, Executor, Result};

use super::{ExecutionPath, INSERT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Execute,
    Query,
    BatchOfOne,
    BatchOfSeveral,
    Pipeline,
    ExecuteMany,
    CopyIn,
    CopyRows,
    CopyOut,
    ForEachRow,
}

impl Method {
    const ALL: [Method; 10] = [
        Method::Execute,
        Method::Query,
        Method::BatchOfOne,
        Method::BatchOfSeveral,
        Method::Pipeline,
        Method::ExecuteMany,
        Method::CopyIn,
        Method::CopyRows,
        Method::CopyOut,
        Method::ForEachRow,
    ];

    fn insert_note(self, executor: &mut impl Executor, note: &str) -> Result<()> {
        let returning = format!("INSERT INTO notes VALUES ('{note}') RETURNING note");
        match self {
            Method::Execute => executor.execute(INSERT, &[&note]).map(drop),
            Method::Query => executor.query(&returning, &[]).map(drop),
            Method::BatchOfOne => executor.batch_execute(&returning),
            Method::BatchOfSeveral => executor.batch_execute(&format!("SELECT 1; {returning}")),
            Method::Pipeline => {
                executor.pipeline(&[("SELECT 1", &[]), (INSERT, &[&note])]).map(drop)
            }
            Method::ExecuteMany => executor.execute_many(INSERT, [[note]]).map(drop),
            Method::CopyIn => {
                executor.copy_in("COPY notes (note) FROM STDIN", note.as_bytes()).map(drop)
            }
            Method::CopyRows => executor.copy_rows("notes", &["note"], [[note]]).map(drop),
            Method::CopyOut => {
                executor.copy_out(&format!("COPY ({returning}) TO STDOUT"), io::sink()).map(drop)
            }
            Method::ForEachRow => executor.for_each_row(&returning, &[], |_| Ok::<_, Error>(())),
        }
    }
}

/// A call that inserts one row into `notes` and commits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteCall {
    Db(Method),
    Conn(Method),
    Tx(Method),
    Client(ExecutionPath),
    ExplicitCommit,
    ScriptWithCommit,
}

impl WriteCall {
    pub(super) fn list_all() -> Vec<WriteCall> {
        let handles = [WriteCall::Db, WriteCall::Conn, WriteCall::Tx];
        let raw_paths = ExecutionPath::ALL.into_iter().filter(|path| path.is_raw());
        (handles.into_iter().flat_map(|handle| Method::ALL.map(handle)))
            .chain(raw_paths.map(WriteCall::Client))
            .chain([WriteCall::ExplicitCommit, WriteCall::ScriptWithCommit])
            .collect()
    }

    /// The value that the call inserts, which is unique to the call.
    pub(super) fn format_note(self) -> String {
        format!("{self:?}")
    }

    pub(super) fn insert_note(self, mut db: &Db) -> Result<()> {
        let note = self.format_note();
        match self {
            WriteCall::Db(method) => method.insert_note(&mut db, &note),
            WriteCall::Conn(method) => method.insert_note(&mut db.conn()?, &note),
            WriteCall::Tx(method) => db.transaction(|tx| method.insert_note(tx, &note)),
            WriteCall::Client(path) => path.execute(db, INSERT, &[&note]).map(drop),
            WriteCall::ExplicitCommit => {
                let mut tx = db.begin()?;
                tx.execute(INSERT, &[&note])?;
                tx.commit()
            }
            WriteCall::ScriptWithCommit => {
                db.batch_execute(&format!("BEGIN; INSERT INTO notes VALUES ('{note}'); COMMIT"))
            }
        }
    }
}

/// Runs `test` for each of `cases`, and then panics with the list of the cases that failed.
#[track_caller]
pub fn check_cases<T: Copy + Debug>(cases: impl IntoIterator<Item = T>, mut test: impl FnMut(T)) {
    let failed_cases: Vec<T> = cases
        .into_iter()
        .filter(|&case| panic::catch_unwind(AssertUnwindSafe(|| test(case))).is_err())
        .collect();
    assert!(failed_cases.is_empty(), "failed cases: {failed_cases:?}");
}

/// Runs `test` on a new thread, and panics if it is still running after `timeout`.
#[track_caller]
pub fn run_with_timeout(timeout: Duration, test: impl FnOnce() + Send + 'static) {
    let (sender, receiver) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _sender = sender;
        test();
    });
    let is_running = receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout);
    assert!(!is_running, "the test is still running after {timeout:?}");
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
}
