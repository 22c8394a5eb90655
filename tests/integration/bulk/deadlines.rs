//! At its deadline, a bulk call rolls back its writes and keeps its connection.

use std::io::{self, Read};

use millpond::{ErrorKind, Executor, Result};

use super::build_wide_row;
use crate::assertions::{LONG_TIMEOUT, assert_contains, assert_error_kind};
use crate::queries::fixture::{
    Fixture, INSERT, INSERT_ID, SHORT_TIMEOUT, UNBOUNDED_QUERY, insert_id, read_ids, short_deadline,
};
use test_support::measure_duration;

#[derive(Clone, Copy, Debug)]
enum Call {
    ExecuteMany,
    CopyRows,
    CopyIn,
    CopyOut,
    Pipeline,
}

/// Runs `call` on unbounded input or output. The calls that write insert id 0 first.
fn run_unbounded(db: &mut impl Executor, call: Call) -> Result<u64> {
    match call {
        Call::ExecuteMany => db.execute_many(INSERT, (0..).map(build_wide_row)),
        Call::CopyRows => db.copy_rows("items", &["id", "name"], (0..).map(build_wide_row)),
        Call::CopyIn => {
            let sql = "COPY items (id) FROM STDIN (FORMAT csv) WHERE id IS NOT NULL";
            db.copy_in(sql, b"0\n".chain(io::repeat(b'\n')))
        }
        Call::CopyOut => db.copy_out(&format!("COPY ({UNBOUNDED_QUERY}) TO STDOUT"), io::sink()),
        Call::Pipeline => {
            db.pipeline(&[(INSERT_ID, &[&0]), ("SELECT pg_sleep(60)", &[])]).map(|_| 0)
        }
    }
}

#[track_caller]
fn assert_times_out(db: &mut impl Executor, call: Call) {
    let (result, elapsed) = measure_duration(|| run_unbounded(db, call));
    let error = assert_error_kind(result, ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    assert!(
        !error.outcome_unknown() && elapsed < LONG_TIMEOUT / 2,
        "{call:?} took {elapsed:?}: {error:?}"
    );
}

fn assert_each_times_out(fixture: &Fixture, calls: &[Call]) {
    for &call in calls {
        assert_times_out(&mut fixture.db.with_timeout(SHORT_TIMEOUT), call);

        let mut conn = fixture.db.conn().unwrap();
        conn.set_deadline(short_deadline());
        assert_times_out(&mut conn, call);
        conn.set_deadline(None);

        let mut tx = conn.begin().unwrap();
        insert_id(&mut tx, -1);
        tx.batch_execute("SAVEPOINT for_copy_in").unwrap();
        tx.set_deadline(short_deadline());
        assert_times_out(&mut tx, call);
        tx.set_deadline(None);
        if let Call::CopyIn = call {
            tx.batch_execute("ROLLBACK TO for_copy_in").unwrap();
        }
        assert_eq!(read_ids(&mut tx), [-1], "{call:?}");
    }
    fixture.assert_pool_clean();
}

#[test]
fn unbounded_bulk_call_times_out_at_deadline() {
    use Call::*;
    assert_each_times_out(&Fixture::new(), &[ExecuteMany, CopyRows, CopyIn, CopyOut, Pipeline]);
}

#[test]
fn bulk_call_blocked_on_lock_times_out_at_deadline() {
    let fixture = Fixture::new();
    let mut other_session = fixture.server.connect_admin();
    other_session.batch_execute("BEGIN; INSERT INTO items VALUES (0)").unwrap();
    assert_each_times_out(&fixture, &[Call::ExecuteMany, Call::CopyRows]);
}
