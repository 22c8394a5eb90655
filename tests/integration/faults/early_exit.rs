//! Stopping a stream early does not change the effects of its statement.

use std::ops::ControlFlow;

use millpond::{Db, Executor};

use super::calls::check_cases;
use super::routes::{RouteFixture, for_each_route};

const ROW_COUNT: i64 = 5_000;
const WRITING_QUERIES: [&str; 3] = [
    "SELECT insert_note(n) FROM generate_series(1, 5000) n",
    "SELECT * FROM writing_view",
    "INSERT INTO notes SELECT repeat('x', 1000) FROM generate_series(1, 5000) RETURNING note",
];

fn break_at_first_row(executor: &mut impl Executor, sql: &str) -> millpond::Result<()> {
    assert_eq!(executor.for_each_row_while(sql, &[], |_| ControlFlow::Break(()))?, Some(()));
    Ok(())
}

fn fail_at_first_row(executor: &mut impl Executor, sql: &str) -> anyhow::Result<()> {
    executor.for_each_row(sql, &[], |_| Err(anyhow::anyhow!("callback failed")))
}

/// Asserts that `call` leaves `expected_count` rows, for each handle and each of `queries`.
fn assert_row_count(queries: &[&str], expected_count: i64, call: impl Fn(&Db, &str, &str)) {
    for_each_route(|fixture: &RouteFixture| {
        fixture.server.execute(
            "CREATE FUNCTION insert_note(n int) RETURNS text LANGUAGE plpgsql
             AS $$ BEGIN INSERT INTO notes VALUES (n); RETURN repeat('x', 1000); END $$;
             CREATE VIEW writing_view AS SELECT insert_note(n) FROM generate_series(1, 5000) n",
        );
        let db = fixture.open_db();
        let cases = queries.iter().flat_map(|sql| ["Db", "Conn", "Tx"].map(|handle| (handle, sql)));
        check_cases(cases, |(handle, sql)| {
            db.execute("DELETE FROM notes", &[]).unwrap();
            call(&db, handle, sql);
            let row_count: i64 = db.query_scalar("SELECT count(*) FROM notes", &[]).unwrap();
            assert_eq!(row_count, expected_count);
        });
    });
}

#[test]
fn break_from_writing_query_keeps_all_writes() {
    assert_row_count(&WRITING_QUERIES, ROW_COUNT, |mut db, handle, sql| {
        match handle {
            "Db" => break_at_first_row(&mut db, sql),
            "Conn" => break_at_first_row(&mut db.conn().unwrap(), sql),
            _ => db.transaction(|tx| break_at_first_row(tx, sql)),
        }
        .unwrap();
    });
}

#[test]
fn callback_error_rolls_back_writes() {
    // The server completes this query before the client receives its row.
    let queries = [&WRITING_QUERIES[..], &["SELECT insert_note(1)"]].concat();
    assert_row_count(&queries, 0, |mut db, handle, sql| {
        let result = match handle {
            "Db" => fail_at_first_row(&mut db, sql),
            "Conn" => fail_at_first_row(&mut db.conn().unwrap(), sql),
            _ => db.transaction(|tx| fail_at_first_row(tx, sql)),
        };
        assert_eq!(result.unwrap_err().to_string(), "callback failed");
    });
}

#[test]
fn break_in_tx_keeps_locks_until_tx_ends() {
    for_each_route(|fixture| {
        fixture.server.execute("CREATE TABLE jobs AS SELECT generate_series(1, 300)::int8 id");
        let db = fixture.open_db();
        let select = "SELECT id, repeat('x', 1000), pg_sleep(0.001) FROM jobs";
        let cases = [
            ("WHERE pg_try_advisory_xact_lock(id)", "SELECT pg_try_advisory_xact_lock(1)"),
            ("FOR UPDATE", "SELECT EXISTS (SELECT FROM jobs WHERE id = 1 FOR UPDATE SKIP LOCKED)"),
        ];
        check_cases(cases, |(locking_clause, try_lock)| {
            let mut tx = db.begin().unwrap();
            break_at_first_row(&mut tx, &format!("{select} {locking_clause}")).unwrap();
            assert!(!fixture.server.query_scalar::<bool>(try_lock), "the lock was released");
            tx.commit().unwrap();
            assert!(fixture.server.query_scalar::<bool>(try_lock), "the lock is still held");
        });
    });
}
