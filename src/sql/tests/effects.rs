//! The effects that `StatementInfo` finds in SQL text.

use super::parse_sql;
use crate::sql::StatementKind;

#[test]
fn effect_that_outlasts_transaction_is_session_change() {
    for sql in [
        "SET search_path = app",
        "set role admin",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
        "SET local.tenant = 'a'",
        "/* a /* nested */ comment */ -- and a line\n SET x = 1",
        "SELECT 1; RESET ALL",
        "LISTEN jobs",
        "PREPARE p AS SELECT 1",
        "DISCARD ALL",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "CREATE TEMP TABLE t (a int)",
        "CREATE GLOBAL TEMPORARY TABLE t (a int) ON COMMIT DELETE ROWS",
        "CREATE TABLE pg_temp.t (a int)",
        "CREATE OR REPLACE PROCEDURE pg_temp.p() LANGUAGE sql AS ''",
        "CREATE DOMAIN pg_temp.d AS int",
        "SELECT 1 AS a INTO TEMP t",
        "SELECT pg_catalog.pg_advisory_lock ($1)",
        "SELECT \"pg_try_advisory_lock_shared\"(1)",
        "SELECT set_config('a', 'b', false)",
        "SELECT set_config('a', f(1, true), $1)",
        "SELECT set_config('a', 'b', NOT true)",
        "SELECT set_config('a', set_config('c', 'd', true), false)",
        "UPDATE pg_settings SET setting = 'x' WHERE name = 'y'",
        "DO $$ BEGIN IF true THEN SET role admin; END IF; END $$",
        "DO $body$ BEGIN PERFORM pg_advisory_lock(1); END $body$",
        r"SELECT '\'; SET x = 1",
    ] {
        assert!(parse_sql(sql).session_change.is_some(), "{sql}");
    }
}

#[test]
fn transaction_scoped_effect_or_quoted_keyword_is_not_session_change() {
    for sql in [
        "SET LOCAL role admin",
        "SET TRANSACTION READ ONLY",
        "SET CONSTRAINTS ALL DEFERRED",
        "UPDATE t SET a = 1",
        "ALTER ROLE r SET search_path = app",
        "SELECT set_config('a', concat('b', 'c'), TRUE)",
        "SELECT pg_advisory_xact_lock(1)",
        "CREATE TEMP TABLE t (a int) ON COMMIT DROP",
        "INSERT INTO temp VALUES (1)",
        "CREATE TABLE readings (temp float)",
        "SELECT '; SET x = 1', 'it''s; SET y = 2' -- ; SET z = 3",
        r"SELECT E'\'; SET x = 1'",
        "SELECT $a$ $$; SET x = 1 $a$",
        "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'SET x = 1'",
        "GRANT EXECUTE ON FUNCTION pg_advisory_lock(bigint) TO app",
        "DO $$ BEGIN UPDATE t SET a = CASE WHEN b THEN load ELSE reset END; END $$",
        "PREPARE TRANSACTION 'x'",
    ] {
        assert_eq!(parse_sql(sql).session_change, None, "{sql}");
    }
}

#[test]
fn only_top_level_commit_or_rollback_ends_transaction() {
    for sql in [
        "COMMIT",
        "end work",
        "ROLLBACK AND CHAIN",
        "abort",
        "SELECT 1; COMMIT;",
        "PREPARE TRANSACTION 'x'",
    ] {
        assert!(parse_sql(sql).ends_transaction, "{sql}");
    }
    for sql in [
        "ROLLBACK TO a",
        "ROLLBACK WORK TO SAVEPOINT a",
        "SELECT CASE WHEN true THEN 1 END",
        "DO $$ BEGIN NULL; END $$",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END",
    ] {
        assert!(!parse_sql(sql).ends_transaction, "{sql}");
    }
}

#[test]
fn set_listen_or_lock_without_other_work_only_changes_session() {
    for sql in [
        "SET x = 1;",
        "LISTEN a",
        "SELECT pg_advisory_lock(1)",
        "WITH l AS (SELECT pg_advisory_lock(1)) TABLE l",
    ] {
        assert!(parse_sql(sql).only_changes_session, "{sql}");
    }
    for sql in [
        "SET x = 1; SELECT 1",
        "SELECT 1; SET x = 1",
        "SELECT pg_advisory_lock(1), pg_advisory_unlock(1)",
        "WITH l AS (SELECT pg_try_advisory_lock(1) ok) UPDATE jobs SET done = ok FROM l",
    ] {
        assert!(!parse_sql(sql).only_changes_session, "{sql}");
    }
}

#[test]
fn query_is_write_only_if_it_modifies_or_locks_rows() {
    for sql in [
        "WITH gone AS (DELETE FROM t RETURNING a) SELECT * FROM gone",
        "WITH a AS (SELECT 1) UPDATE t SET a = 1",
        "(WITH new AS (INSERT INTO t VALUES (1) RETURNING a) TABLE new)",
        "COPY (UPDATE t SET a = 1 RETURNING a) TO STDOUT",
        "SELECT * INTO u FROM t",
        "SELECT * FROM t FOR NO KEY UPDATE",
        "TABLE t FOR SHARE",
    ] {
        assert!(parse_sql(sql).writes, "{sql}");
    }
    for sql in ["SELECT share, t.update, insert FROM t", "WITH a AS (SELECT share FROM t) TABLE a"]
    {
        assert!(!parse_sql(sql).writes, "{sql}");
    }
}

#[test]
fn statement_kind_follows_verb_and_script_has_greatest_kind() {
    use StatementKind::{Indirect, Inert, Plannable, Setting, Utility};
    let table: [(_, &[&str]); 5] = [
        (Inert, &["", "LOCK t", "SHOW TimeZone", "SAVEPOINT a", "BEGIN", "NOTIFY a"]),
        (Setting, &["SET LOCAL a = 1", "reset all", "ROLLBACK TO a", "LOCK t; SET a = 1"]),
        (
            Plannable,
            &["(SELECT 1)", "VALUES (1)", "TABLE t", "DELETE FROM t", "SET a = 1; TABLE t"],
        ),
        (Utility, &["CALL p()", "EXPLAIN SELECT 1", "SELECT 1 INTO t", "COPY t TO STDOUT"]),
        (Indirect, &["FETCH ALL FROM c", "EXECUTE p(1)", "FETCH c; VACUUM"]),
    ];
    for (expected, statements) in table {
        statements.iter().for_each(|sql| assert_eq!(parse_sql(sql).kind, expected, "{sql}"));
    }
    for sql in [
        "WITH a AS (SELECT 1) INSERT INTO t TABLE a",
        "WITH a AS (SELECT 1) MERGE INTO t USING a ON true WHEN MATCHED THEN DELETE",
    ] {
        assert_eq!(parse_sql(sql).kind, Plannable, "{sql}");
    }
}

#[test]
fn literal_that_may_spell_relative_time_is_detected() {
    for sql in [
        "SELECT 'now'::timestamptz",
        "SELECT date ' Today '",
        "SELECT 'tomorrow 12:00'::timestamp",
        "SELECT '[yesterday,infinity)'::daterange",
        "SELECT $$now$$::date",
        r"SELECT E'\x6eow'::date",
        r"SELECT U&'!006eow' UESCAPE '!'::date",
        "SELECT 'no'\n'w'::date",
    ] {
        assert!(parse_sql(sql).has_relative_time, "{sql}");
    }
    for sql in ["SELECT now(), today, \"now\"", "SELECT 'unknown', '2020-01-01' -- 'now'"] {
        assert!(!parse_sql(sql).has_relative_time, "{sql}");
    }
}

#[test]
fn relative_time_with_escapes_of_array_or_range_is_detected() {
    // The array parser removes the backslash, and the range parser removes the quotes.
    for sql in [r"SELECT '{n\ow}'::date[]", r#"SELECT '[n"o"w,)'::daterange"#] {
        assert!(parse_sql(sql).has_relative_time, "{sql}");
    }
}
