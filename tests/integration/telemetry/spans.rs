//! The spans of the `tracing` feature, as a subscriber sees them.

use std::thread;
use std::time::Duration;

use millpond::{Db, Error, TxOptions};
use test_support::{TestDb, wait_until};
use tracing::{dispatcher, info_span};

use super::span_recorder::{ClosedSpan, record_spans};
use super::{open_db, run_queued};

const WAIT_TIME: &str = "db.client.connection.wait_time";
const ROW_COUNT: &str = "db.response.returned_rows";

fn list_paths(spans: &[ClosedSpan]) -> Vec<&str> {
    spans.iter().map(|span| &*span.path).collect()
}

#[test]
fn call_span_has_opentelemetry_attributes_and_call_site() {
    let (server, db) = open_db();
    server.execute("CREATE TABLE items AS SELECT generate_series(1, 5) AS id");
    let (sql, mut line) = ("select id FROM public.items WHERE id > $1 LIMIT 10", 0);
    let spans = record_spans(|_| {
        let _request = info_span!("request").entered();
        line = db.query(sql, &[&2]).map(|_| line!()).unwrap();
    });

    assert_eq!(list_paths(&spans), ["request > SELECT public.items", "request"]);
    for (name, expected) in [
        ("otel.kind", "client"),
        ("db.system.name", "postgresql"),
        ("db.namespace", server.name()),
        ("db.operation.name", "SELECT"),
        ("db.query.summary", "SELECT public.items"),
        ("db.query.text", "select id FROM public.items WHERE id > $1 LIMIT ?"),
        ("server.address", "127.0.0.1"),
        ("server.port", &server.port().to_string()),
        ("code.file.path", file!()),
        ("code.line.number", &line.to_string()),
        (ROW_COUNT, "3"),
    ] {
        assert_eq!(spans[0].get(name), Some(expected), "{name}");
    }
    assert!(spans[0].get(WAIT_TIME).is_some() && spans[0].get("error.type").is_none());
}

#[test]
fn spans_have_no_parameter_literal_or_error_message() {
    let (_server, db) = open_db();
    let literals = "SELECT 'secret', E'\\'secret', $a$secret$a$, 9191919, 1.9191919e-3 -- secret";
    let spans = record_spans(|_| {
        db.query(literals, &[]).unwrap();
        db.query("SELECT $1::text::int", &[&"secret"]).unwrap_err();
        db.pipeline(&[("SELECT 1", &[]), (literals, &[])]).unwrap();
        db.prepare(literals).unwrap();
        db.batch_execute("ALTER ROLE missing PASSWORD secret").unwrap_err();
        let mut conn = db.conn().unwrap();
        conn.batch_execute("SET standard_conforming_strings = off").unwrap();
        conn.query("SELECT 'a\\' secret '", &[]).unwrap();
    });

    assert_eq!((spans.len(), spans[0].get("db.query.text")), (8, Some("SELECT ?, ?, ?, ?, ?")));
    let text = format!("{spans:?}");
    assert!(!text.contains("secret") && !text.contains("9191919"), "{text}");
}

#[test]
fn failed_pipeline_span_has_sqlstate_batch_size_and_index() {
    let (_server, db) = open_db();
    let spans = record_spans(|_| {
        db.pipeline(&[("SELECT 1", &[]), ("SELECT 1 / $1", &[&0])]).unwrap_err();
    });
    for (name, expected) in [
        ("otel.name", "BATCH"),
        ("otel.status_code", "error"),
        ("error.type", "22012"),
        ("db.response.status_code", "22012"),
        ("db.operation.batch.size", "2"),
        ("db.query.text", "SELECT ?; SELECT ? / $1"),
        ("millpond.error.index", "1"),
    ] {
        assert_eq!(spans[0].get(name), Some(expected), "{name}");
    }
}

#[test]
fn span_of_timed_out_wait_has_wait_time_and_error() {
    let (_server, db) = open_db();
    db.set_max_open_conns(1);
    let (_conn, timeout) = (db.conn().unwrap(), Duration::from_millis(20));
    let db = db.with_wait_timeout(timeout);
    let spans = record_spans(|_| {
        db.query("SELECT 1", &[]).unwrap_err();
        db.batch_execute("SELECT 1").unwrap_err();
        db.query_iter("SELECT 1", &[]).unwrap_err();
        db.begin().unwrap_err();
        db.conn().unwrap_err();
        db.ping().unwrap_err();
    });

    assert_eq!(
        list_paths(&spans),
        ["SELECT", "SELECT", "SELECT", "TRANSACTION", "ACQUIRE", "PING"]
    );
    for span in spans {
        assert_eq!(span.get("error.type"), Some("WaitTimeout"));
        assert!(span.get(WAIT_TIME).unwrap().parse::<f64>().unwrap() >= timeout.as_secs_f64());
    }
}

#[test]
fn statements_are_children_of_their_transaction_on_any_thread() {
    let (_server, db) = open_db();
    let spans = record_spans(|subscriber| {
        let mut tx = db.begin().unwrap();
        tx.transaction(|inner| inner.execute("SELECT 1 / 0", &[])).unwrap_err();
        db.execute("VALUES (1)", &[]).unwrap();
        tx.query_iter("SELECT 1", &[]).unwrap().close().unwrap();
        thread::scope(|scope| {
            _ = scope.spawn(|| dispatcher::with_default(subscriber, || tx.commit().unwrap()))
        });
    });

    let expected = [
        "TRANSACTION > SAVEPOINT > SELECT",
        "TRANSACTION > SAVEPOINT",
        "VALUES",
        "TRANSACTION > SELECT",
        "TRANSACTION > COMMIT",
        "TRANSACTION",
    ];
    assert_eq!(list_paths(&spans), expected);
    let outcomes = [1, 5].map(|index| spans[index].get("millpond.transaction.outcome"));
    assert_eq!(outcomes, ["rollback", "commit"].map(Some));
    assert!(spans[5].get(WAIT_TIME).is_some() && spans[3].get(WAIT_TIME).is_none());
}

#[test]
fn each_attempt_of_retried_transaction_has_own_span() {
    let (_server, db) = open_db();
    let mut statements =
        ["DO $$ BEGIN RAISE serialization_failure; END $$", "SELECT 1"].into_iter();
    let spans = record_spans(|_| {
        let mut conn = db.conn().unwrap();
        let options = TxOptions::new().retries(1);
        conn.transaction_with(options, |tx| tx.execute(statements.next().unwrap(), &[])).unwrap();
        conn.ping().unwrap();
    });
    let expected = [
        "ACQUIRE",
        "TRANSACTION > DO",
        "TRANSACTION",
        "TRANSACTION > SELECT",
        "TRANSACTION > COMMIT",
        "TRANSACTION",
        "PING",
    ];
    assert_eq!(list_paths(&spans), expected);
}

#[test]
fn stream_span_ends_at_last_row_and_is_not_current_between_rows() {
    let (_server, db) = open_db();
    let sql = "SELECT generate_series(1, 2)";
    let spans = record_spans(|_| {
        let mut rows = db.query_iter(sql, &[]).unwrap();
        while rows.next_row().unwrap().is_some() {
            drop(info_span!("row"));
        }
        db.for_each_row(sql, &[], |_| Ok::<_, Error>(())).unwrap();
        db.ping().unwrap();
    });
    assert_eq!(list_paths(&spans), ["row", "row", "SELECT", "SELECT", "PING"]);
    assert_eq!([spans[2].get(ROW_COUNT), spans[3].get(ROW_COUNT)], [Some("2"); 2]);
}

#[test]
fn shared_read_has_span_under_its_own_caller() {
    const THREAD_COUNT: usize = 4;
    let (_server, db) = open_db();
    let read = || _ = db.query("SELECT $1::int", &[&1]).unwrap();
    wait_until("a batch has been shared", || {
        (0..8).for_each(|_| read());
        let mut spans = record_spans(|subscriber| {
            let read_in_span = || info_span!("request").in_scope(read);
            run_queued(&db, THREAD_COUNT, || dispatcher::with_default(subscriber, read_in_span));
        });
        spans.retain(|span| span.path == "request > SELECT");
        assert_eq!(spans.len(), THREAD_COUNT);
        assert!(spans.iter().all(|s| s.get(ROW_COUNT) == Some("1") && s.get(WAIT_TIME).is_some()));
        let shared_count = spans.iter().filter(|s| s.get("millpond.shared").is_some()).count();
        assert_eq!(shared_count as u64, db.metrics().shared_statements);
        shared_count > 0
    });
}

#[test]
fn span_names_the_host_that_ran_the_call() {
    let (server, directory) = (TestDb::new(), tempfile::tempdir().unwrap());
    let (socket_directory, port, name) = (directory.path().display(), server.port(), server.name());
    let hosts = format!("host={socket_directory},127.0.0.1 port={port}");
    let db = Db::open(&format!("{hosts} user=postgres dbname={name}")).unwrap();
    let spans = record_spans(|_| db.ping().unwrap());
    assert_eq!(spans[0].get("server.address"), Some("127.0.0.1"));
}
