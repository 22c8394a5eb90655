//! The errors returned for invalid calls. None of them closes the connection.

use millpond::postgres::error::SqlState;
use millpond::{Db, ErrorKind};

use super::fixture::{
    Fixture, INSERT, INSERT_ID, SHORT_TIMEOUT, for_each_executor, insert_id, read_ids,
};
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};

#[test]
fn syntax_error_returns_server_message_and_position() {
    for_each_executor!(|db, fixture| {
        let result = fixture.run_with_savepoint(db, |db| db.query("SELECT 1 FORM items x", &[]));
        let error = assert_sqlstate(result, SqlState::SYNTAX_ERROR);
        assert_eq!(error.kind(), ErrorKind::Database);
        assert_eq!(error.to_string(), "syntax error at or near \"items\" (SQLSTATE 42601)");
        assert!(error.as_db_error().unwrap().position().is_some());
        assert_eq!(error.index(), None);
    });
}

#[test]
fn unique_violation_is_conflict_and_omits_values_from_message() {
    for_each_executor!(|db, fixture| {
        insert_id(db, 31337);
        let result = fixture.run_with_savepoint(db, |db| db.execute(INSERT_ID, &[&31337]));
        let error = assert_sqlstate(result, SqlState::UNIQUE_VIOLATION);
        assert_eq!(error.kind(), ErrorKind::Conflict);
        assert!(!format!("{error} {error:?}").contains("31337"));
        assert!(error.as_db_error().unwrap().detail().unwrap().contains("31337"));
    });
}

#[test]
fn error_after_many_rows_fails_query() {
    for_each_executor!(|db, fixture| {
        let sql = "SELECT 1 / (20000 - n) FROM generate_series(1, 20000) n";
        assert_sqlstate(
            fixture.run_with_savepoint(db, |db| db.query(sql, &[])),
            SqlState::DIVISION_BY_ZERO,
        );
        assert_sqlstate(
            fixture.run_with_savepoint(db, |db| db.query_opt(sql, &[])),
            SqlState::DIVISION_BY_ZERO,
        );
    });
}

#[test]
fn wrong_parameter_type_or_count_is_reported_without_execution() {
    for_each_executor!(|db, _| {
        for _uncached_then_cached in 0..2 {
            let cases = [
                (db.execute(INSERT, &[&1, &true]), "parameter $2"),
                (db.execute(INSERT, &[&i64::MAX, &""]), "parameter $1"),
                (db.execute(INSERT, &[&1]), "2 parameters but got 1"),
                (db.execute(INSERT, &[&1, &"", &1]), "but got 3"),
            ];
            for (result, expected) in cases {
                let error = assert_error_kind(result, ErrorKind::Conversion);
                assert_contains(&error, &[expected]);
                assert!(error.code().is_none() && !error.outcome_unknown());
            }
            db.prepare(INSERT).unwrap();
        }
        assert_eq!(read_ids(db), [0; 0]);
    });
}

#[test]
fn multiple_statements_in_one_query_are_rejected_without_execution() {
    for_each_executor!(|db, fixture| {
        let sql = "INSERT INTO items VALUES (1); INSERT INTO items VALUES (2)";
        let result = fixture.run_with_savepoint(db, |db| db.execute(sql, &[]));
        let error = assert_sqlstate(result, SqlState::SYNTAX_ERROR);
        assert!(error.to_string().contains("use batch_execute"), "{error}");
        assert_eq!(db.execute("INSERT INTO items VALUES (3, ';');", &[]).unwrap(), 1);
        assert_eq!(read_ids(db), [3]);
    });
}

#[test]
fn sql_containing_nul_is_rejected_not_truncated() {
    for_each_executor!(|db, fixture| {
        insert_id(db, 1);
        let sql = "DELETE FROM items\0 WHERE false";
        let error = assert_error_kind(db.execute(sql, &[]), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let error = assert_error_kind(db.batch_execute(sql), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let error = assert_error_kind(db.prepare(sql), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let error = assert_error_kind(db.execute_many(sql, [()]), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let error = assert_error_kind(db.pipeline(&[(sql, &[])]), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let error = assert_error_kind(db.copy_rows("items\0", &["id"], [(2,)]), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let error =
            assert_error_kind(db.copy_out("COPY items TO STDOUT \0", Vec::new()), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        let result = fixture.run_with_savepoint(db, |db| db.execute(INSERT, &[&2, &"a\0b"]));
        assert_sqlstate(result, SqlState::CHARACTER_NOT_IN_REPERTOIRE);
        assert_eq!(read_ids(db), [1]);
    });
}

#[test]
fn client_side_error_after_autocommit_write_has_unknown_outcome() {
    for_each_executor!(|db, fixture| {
        let sql = "INSERT INTO items SELECT generate_series($1::int, $2) RETURNING id";
        let errors = [
            db.query_one(sql, &[&1, &2]).unwrap_err(),
            db.query_scalar::<i16>(sql, &[&100_000, &100_000]).unwrap_err(),
            db.query_map(sql, &[&4, &4], |row| row.try_get::<_, bool>(0)).unwrap_err(),
            db.query_one("INSERT INTO items VALUES (5)", &[]).unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.outcome_unknown()), [!fixture.is_in_tx; 4]);
        assert_eq!(read_ids(db), [1, 2, 4, 5, 100_000]);
    });
}

#[test]
fn wrong_result_type_is_reported_without_execution() {
    for_each_executor!(|db, _| {
        for _uncached_then_cached in 0..2 {
            let result = db.query_scalar::<bool>("INSERT INTO items VALUES (1) RETURNING id", &[]);
            assert!(!assert_error_kind(result, ErrorKind::Conversion).outcome_unknown());
        }
        assert_eq!(read_ids(db), [0; 0]);
    });
}

#[test]
fn failure_after_partial_commit_has_unknown_outcome() {
    let fixture = Fixture::new();
    let body = |id| format!("$$ BEGIN INSERT INTO items VALUES ({id}); COMMIT; RAISE 'no'; END $$");
    fixture.server.execute(&format!("CREATE PROCEDURE half() LANGUAGE plpgsql AS {}", body(1)));
    let errors = [
        fixture.db.execute("CALL half()", &[]).unwrap_err(),
        fixture.db.execute(&format!("DO {}", body(2)), &[]).unwrap_err(),
        fixture.db.batch_execute("INSERT INTO items VALUES (3); COMMIT; SELECT 1/0").unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.outcome_unknown()), [true; 3]);
    assert_eq!(fixture.read_committed_ids(), [1, 2, 3]);

    let in_transaction = fixture.db.transaction(|tx| tx.execute(&format!("DO {}", body(4)), &[]));
    assert_sqlstate(in_transaction, SqlState::INVALID_TRANSACTION_TERMINATION);
    fixture.assert_pool_clean();
}

#[test]
fn statement_cancelled_by_server_is_timeout_with_known_outcome() {
    let fixture = Fixture::new();
    let slow_sql = "INSERT INTO items SELECT 1 FROM pg_sleep(60)";
    let timed_out = fixture.db.with_timeout(SHORT_TIMEOUT).execute(slow_sql, &[]);
    let error = assert_error_kind(timed_out, ErrorKind::Timeout);
    assert_contains(&error, &["deadline"]);
    assert!(!error.outcome_unknown());

    let mut conn = fixture.db.conn().unwrap();
    conn.batch_execute("SET statement_timeout = 200").unwrap();
    let error = assert_sqlstate(conn.execute(slow_sql, &[]), SqlState::QUERY_CANCELED);
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
}

#[test]
fn db_rejects_sql_whose_effect_is_reset_on_release() {
    let fixture = Fixture::new();
    for sql in ["SET work_mem = '1MB'", "LISTEN news", "SELECT pg_advisory_lock(1)"] {
        let error = assert_error_kind(fixture.db.execute(sql, &[]), ErrorKind::Usage);
        assert_contains(&error, &["conn()"]);
        let error = assert_error_kind(fixture.db.batch_execute(sql), ErrorKind::Usage);
        assert_contains(&error, &["conn()"]);
        fixture.db.conn().unwrap().execute(sql, &[]).unwrap();
    }
    fixture.assert_pool_clean();

    let error = assert_error_kind(fixture.db.execute("BEGIN", &[]), ErrorKind::Usage);
    assert_contains(&error, &["begin()"]);
    let left_open = fixture.db.batch_execute("BEGIN; INSERT INTO items VALUES (1)");
    let error = assert_error_kind(left_open, ErrorKind::Usage);
    assert_contains(&error, &["begin()"]);
    assert!(!error.outcome_unknown());
    fixture.db.batch_execute("BEGIN; INSERT INTO items VALUES (2); COMMIT").unwrap();
    assert_eq!(fixture.read_committed_ids(), [2]);
}

#[test]
fn invalid_connection_string_fails_open_and_names_parameter() {
    for (text, expected) in [("postgres://h:port/db", "port"), ("host=h colour=blue", "colour")] {
        let error = assert_error_kind(Db::open(text), ErrorKind::Config);
        assert_contains(&error, &[expected]);
    }
}

#[test]
fn closed_pool_rejects_new_calls_and_lets_open_transaction_commit() {
    let fixture = Fixture::new();
    let db = &fixture.db;
    let mut tx = db.begin().unwrap();
    db.close();
    let errors = [
        db.ping().unwrap_err(),
        db.execute(INSERT_ID, &[&2]).unwrap_err(),
        db.prepare(INSERT).unwrap_err(),
        db.execute_many(INSERT_ID, [(2,)]).unwrap_err(),
        db.begin().unwrap_err(),
        db.conn().unwrap_err(),
    ];
    for error in errors {
        let error = assert_error_kind(Err::<(), _>(error), ErrorKind::Closed);
        assert_contains(&error, &["closed"]);
        assert!(!error.outcome_unknown());
    }
    insert_id(&mut tx, 1);
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1]);
    assert_eq!(db.stats().open_connections, 0);
}
