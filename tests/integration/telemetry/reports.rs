//! `Error::report`, and what `Display` and `Debug` leave out.

use std::time::Duration;

use millpond::{Config, Db, Error, ErrorKind};
use test_support::{PgBouncer, PoolMode, TestDb, logs};

use super::open_db;
use crate::assertions::assert_contains;

/// Returns the line of SQL and the line with the caret.
#[track_caller]
fn get_excerpt(error: Error) -> String {
    error.report().lines().skip(1).take(2).collect::<Vec<_>>().join("\n")
}

#[test]
fn caret_is_under_error_after_multi_byte_text_tabs_and_line_breaks() {
    let (_server, db) = open_db();
    for (sql, expected) in [
        ("SELECT 'é', bad", "LINE 1: SELECT 'é', bad\n                    ^"),
        ("SELECT '日本', bad", "LINE 1: SELECT '日本', bad\n                       ^"),
        ("SELECT 'e\u{301}', bad", "LINE 1: SELECT 'e\u{301}', bad\n                    ^"),
        ("SELECT 'é',\r\n\t1,\tbad\r\n, 2", "LINE 2:  1, bad\n            ^"),
        ("SELECT 1 +\n", "LINE 1: SELECT 1 +\n                  ^"),
    ] {
        assert_eq!(get_excerpt(db.query(sql, &[]).unwrap_err()), expected);
    }
}

#[test]
fn long_line_is_cut_around_error() {
    let (_server, db) = open_db();
    let padding = "'é' || ".repeat(1_000);
    for sql in [
        format!("SELECT {padding}bad || {padding}''"),
        format!("SELECT {padding}bad"),
        format!("SELECT bad || {padding}''"),
    ] {
        let excerpt = get_excerpt(db.query(&sql, &[]).unwrap_err());
        let (line, caret) = excerpt.split_once('\n').unwrap();
        assert!(line.chars().count() <= 114 && line.contains("..."), "{line}");
        assert!(String::from_iter(line.chars().skip(caret.len() - 1)).starts_with("bad"));
    }
}

#[test]
fn caret_is_correct_for_each_method_directly_and_behind_pooler() {
    let (server, direct) = open_db();
    let pooler = PgBouncer::start(server.port(), PoolMode::Transaction);
    for db in [direct, Db::open(&pooler.url(server.name())).unwrap()] {
        let sql = "SELECT bad";
        for error in [
            db.execute(sql, &[]).unwrap_err(),
            db.prepare(sql).unwrap_err(),
            db.query_iter(sql, &[]).unwrap_err(),
            db.batch_execute(sql).unwrap_err(),
            db.execute_many(sql, [()]).unwrap_err(),
            db.pipeline(&[("SELECT 1", &[]), (sql, &[])]).unwrap_err(),
            db.conn().unwrap().query(sql, &[]).unwrap_err(),
            db.transaction(|tx| tx.query(sql, &[])).unwrap_err(),
        ] {
            assert_eq!(get_excerpt(error), "LINE 1: SELECT bad\n               ^");
        }
        let error = db.batch_execute("SELECT 1;\nSELECT bad").unwrap_err();
        assert_eq!(get_excerpt(error), "LINE 2: SELECT bad\n               ^");
    }
}

#[test]
fn caret_is_correct_in_sql_ascii_database() {
    let server = TestDb::new();
    let name = format!("{}_ascii", server.name());
    server.execute(&format!(
        "CREATE DATABASE {name} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0"
    ));
    let db = Db::open(&server.url().replace(server.name(), &name)).unwrap();
    let excerpt = get_excerpt(db.query("SELECT 'éé', bad", &[]).unwrap_err());
    server.execute(&format!("DROP DATABASE {name} (FORCE)"));
    assert_eq!(excerpt, "LINE 1: SELECT 'éé', bad\n                     ^");
}

#[test]
fn report_has_detail_hint_and_context_and_display_is_one_line() {
    let (_server, db) = open_db();
    let sql = "DO $$ BEGIN RAISE E'first\\r\\nsecond' USING DETAIL = E'a\\nb', HINT = 'c'; END $$";
    let error = db.execute(sql, &[]).unwrap_err();

    assert_eq!(error.to_string(), "first second (SQLSTATE P0001)");
    let expected = "ERROR: first second (SQLSTATE P0001)\nSTATEMENT: DO '…'\nDETAIL: a\n  b\n\
        HINT: c\nCONTEXT: PL/pgSQL function inline_code_block line 1 at RAISE";
    assert!(error.report().starts_with(expected), "{}", error.report());

    let error = db.execute("DO $$ BEGIN EXECUTE 'SELECT bad'; END $$", &[]).unwrap_err();
    assert_contains(&error.report(), &["\nQUERY LINE 1: SELECT bad\n                     ^\n"]);
    assert_eq!(Error::from(ErrorKind::NoRows).report(), "ERROR: NoRows");
}

#[test]
fn report_does_not_attribute_earlier_statements_error_to_later_sql() {
    let (server, db) = open_db();
    server.execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (4711)");
    let insert = "INSERT INTO items VALUES ($1)";
    let mut tx = db.begin().unwrap();
    tx.execute(insert, &[&1]).unwrap();
    let deferred = tx.execute_deferred(insert, &[&4711]).and_then(|()| tx.query("SELECT 7", &[]));
    let deferred = deferred.unwrap_err();
    assert_contains(&deferred.report(), &["DETAIL: Key (id)=(4711)"]);
    assert!(!format!("{deferred} {deferred:?}").contains("4711"));
    assert!(!deferred.report().contains("SELECT 7"), "{}", deferred.report());
    drop(tx);

    let mut tx = db.begin().unwrap();
    tx.query("SELECT bad", &[]).unwrap_err();
    assert!(!tx.commit().unwrap_err().report().contains("LINE"));
}

#[test]
fn password_reaches_no_message_report_or_log() {
    let (server, logs) = (TestDb::new(), logs::capture());
    let config: Config = server.url().parse().unwrap();
    let db = Db::open_with(config.slow_statement_threshold(Duration::from_nanos(1))).unwrap();
    let assert_no_secret = |error: Error| {
        let text = format!("{error}\n{error:?}\n{}", error.report());
        assert!(!text.contains("s3cret"), "{text}");
    };
    for (sql, is_quoted) in [
        ("ALTER ROLE missing PASSWORD 's3cret'", true),
        ("ALTER ROLE missing PASSWORD 's3cret' VALID UNTILL 'infinity'", true),
        ("ALTER ROLE missing PASSWORD 's3cret", true),
        ("ALTER ROLE missing PASSWORD 'a' 's3cret'", true),
        ("ALTER ROLE missing PASSWORD\n  $x$one\ns3cret$x$ bad", true),
        ("ALTER ROLE missing PASSWORD \"s3cret\"", true),
        ("ALTER ROLE \"missing PASSWORD 's3cret'", true),
        ("DO $$ BEGIN ALTER ROLE missing PASSWORD 's3cret'; END $$", true),
        ("DO $$ BEGIN EXECUTE 'ALTER ROLE missing PASSWORD ''s3cret'' bad'; END $$", true),
        ("SELECT missing('host=a password=s3cret')", true),
        ("ALTER ROLE missing PASSWORD s3cret", false),
        ("ALTER ROLE missing PASSWORD 'it's3cret", false),
        ("DO $$ BEGIN EXECUTE 'ALTER ROLE missing PASSWORD s3cret'; END $$", false),
    ] {
        assert_no_secret(db.execute(sql, &[]).unwrap_err());
        assert_no_secret(db.batch_execute(sql).unwrap_err());
        let mut tx = db.begin().unwrap();
        assert_no_secret(tx.execute(sql, &[]).unwrap_err());
        assert_no_secret(tx.commit().unwrap_err());
        // The conversion from the driver's error has no SQL to show that a bare word is a password.
        if is_quoted {
            assert_no_secret(db.conn().unwrap().client().batch_execute(sql).unwrap_err().into());
        }
    }
    assert!(!logs.find_lines("ALTER ROLE missing PASSWORD").is_empty());
    assert!(logs.find_lines("s3cret").is_empty(), "{:?}", logs.find_lines("s3cret"));

    let error = db.execute("SELECT password FORM users", &[]).unwrap_err();
    assert_contains(&error.report(), &["near \"users\"", "LINE 1: SELECT password FORM users"]);
}
