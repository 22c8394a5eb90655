//! What the error of a script says.

use std::error::Error as _;
use std::io::{self, Read};
use std::time::Duration;

use millpond::ErrorKind;

use super::{get_item_ids, open_database};
use crate::assertions::{assert_completes_within, assert_error_contains};

#[test]
fn failed_statement_stops_script_and_reports_line_statement_and_count() {
    let (server, db) = open_database();
    let script = "INSERT INTO items VALUES (1);\r\nCOPY items FROM stdin;\n2\té\n\\.\n-- comment\n\
                  SELECT 'éééééééé',\nmissing\nFROM items;\nINSERT INTO items VALUES (3);";
    let error = db.run_script(script.as_bytes()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "line 7: column \"missing\" does not exist (SQLSTATE 42703); 2 statements had run; the \
         failed statement starts at line 6: SELECT '…', missing FROM items"
    );
    assert_eq!((error.index(), error.outcome_unknown()), (Some(2), true));
    assert_eq!(get_item_ids(&server), [1, 2]);
}

#[test]
fn invalid_copy_row_reports_its_line_in_the_script() {
    let (server, db) = open_database();
    let script = "\nCOPY items (id)\nFROM stdin;\n1\nx\n3\n\\.\n";
    let expected = ["line 5: invalid input syntax", "starts at line 2: COPY items"];
    let error =
        assert_error_contains(db.run_script(script.as_bytes()), ErrorKind::Database, &expected);
    assert!(!error.outcome_unknown() && get_item_ids(&server).is_empty());
}

#[test]
fn outcome_is_unknown_exactly_if_an_earlier_statement_committed() {
    let (server, db) = open_database();
    let insert = "INSERT INTO items VALUES (1);";
    for (prefix, has_committed) in [
        (String::new(), false),
        (format!("BEGIN; {insert}"), false),
        (format!("BEGIN; {insert} ROLLBACK;"), false),
        (insert.to_owned(), true),
        (format!("BEGIN; {insert} COMMIT; BEGIN;"), true),
        (format!("BEGIN; {insert} COMMIT AND CHAIN;"), true),
    ] {
        for failure in ["SELECT 1 / 0", "\\echo", "SELECT '", "COPY items FROM stdin;\n2\tx\n"] {
            let script = format!("{prefix} {failure}");
            let error = db.run_script(script.as_bytes()).unwrap_err();
            assert_eq!(error.outcome_unknown(), has_committed, "{script}: {error}");
            let deleted_count = db.execute("DELETE FROM items", &[]).unwrap();
            assert_eq!(deleted_count, u64::from(has_committed), "{script}");
        }
    }
    assert_eq!(server.count_backends(), 1);
}

#[test]
fn malformed_script_is_rejected_with_line_and_cause() {
    let (server, db) = open_database();
    for (script, expected) in [
        (&b"SELECT 1;\n\\connect other"[..], "line 2: the psql meta-command \\connect is not"),
        (b"INSERT INTO items\nVALUES (1) \\gset", "line 2: the psql meta-command \\gset is not"),
        (b"\\! ls", "line 1: the psql meta-command \\! is not"),
        (b"\\restrict key \\\\ SELECT 1;", "line 1: \\restrict must be"),
        (b"SELECT\n\\restrict key\n1;", "line 2: \\restrict must be"),
        (b"SELECT\n$a$ text;\n;\n", "line 2: a string literal"),
        (b"COPY items FROM stdin;\n1\tone\n2\ttw", "it may be truncated"),
        (b"COPY items FROM stdin; SELECT 1;\n\\.\n", "must be the last statement on its line"),
        (b"\xff\xfeS\0", "line 1: the script is UTF-16LE"),
        (b"\nSELECT '\0'", "line 2: the SQL, or a name or setting in it, has a NUL"),
        (b"SET client_encoding = 'SJIS';", "cannot use client_encoding SJIS"),
    ] {
        assert_error_contains(db.run_script(script), ErrorKind::Usage, &[expected]);
    }
    let expected = ["line 2: invalid byte sequence for encoding \"UTF8\": 0xe9"];
    assert_error_contains(
        db.run_script(&b"\nSELECT 'caf\xe9'"[..]),
        ErrorKind::Database,
        &expected,
    );
    assert!(get_item_ids(&server).is_empty());
}

#[test]
fn error_omits_password() {
    let (_server, db) = open_database();
    for script in [
        "ALTER ROLE missing PASSWORD 'hunter2'",
        "ALTER ROLE missing PASSWORD \"hunter2\"",
        "ALTER USER missing PASSWORD hunter2",
        "ALTER ROLE missing PASSWORD 'x'hunter2'y'",
        "ALTER ROLE missing LOGIN $$hunter2$$",
        "ALTER ROLE missing PASSWORD 'hunter2;",
        "DO $$ BEGIN ALTER ROLE missing LOGIN 'hunter2'; END $$",
        "DO $$ BEGIN EXECUTE 'ALTER ROLE missing LOGIN ''hunter2'''; END $$",
        "CREATE USER MAPPING FOR PUBLIC SERVER missing OPTIONS (password 'hunter2')",
        "SET standard_conforming_strings = off; SELECT missing('it\\'s hunter2')",
        "\\set password hunter2",
    ] {
        let error = db.run_script(script.as_bytes()).unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(text.starts_with("line 1: ") && !text.contains("hunter2"), "{text}");
    }
}

struct FailingReader;

impl Read for FailingReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("disk failure"))
    }
}

#[test]
fn reader_error_does_not_run_the_incomplete_statement() {
    let (server, db) = open_database();
    server.execute("INSERT INTO items VALUES (1)");
    for script in ["DELETE FROM items", "COPY items FROM stdin;\n2\ttwo\n"] {
        let result = db.run_script(script.as_bytes().chain(FailingReader));
        let error = assert_error_contains(result, ErrorKind::Stream, &["disk failure"]);
        assert!(error.source().unwrap().is::<io::Error>());
    }
    assert_eq!(get_item_ids(&server), [1]);
}

#[test]
fn timeout_ends_slow_statement_and_endless_input() {
    let (_server, db) = open_database();
    let timeout = Duration::from_millis(300);
    let scripts: [Box<dyn Read>; 2] =
        [Box::new(&b"SELECT pg_sleep(60)"[..]), Box::new(io::repeat(b'\n'))];
    for script in scripts {
        db.ping().unwrap();
        let result =
            assert_completes_within(timeout, || db.with_timeout(timeout).run_script(script));
        assert_error_contains(result, ErrorKind::Timeout, &["0 statements had run"]);
    }
}

#[test]
fn lost_connection_does_not_repeat_or_continue_script() {
    let (server, db) = open_database();
    let script = "INSERT INTO items VALUES (1);\nSELECT pg_terminate_backend(pg_backend_pid());\n\
                  INSERT INTO items VALUES (2);";
    let result = db.run_script(script.as_bytes());
    assert!(
        assert_error_contains(result, ErrorKind::ConnectionLost, &["line 2"]).outcome_unknown()
    );
    assert_eq!(get_item_ids(&server), [1]);
}
