//! The server's notices reach the event hook and the log, once each.

use std::thread;

use log::Level;
use millpond::postgres::error::{DbError, Severity};
use millpond::{Config, Db, Error, Event};
use test_support::{PgBouncer, PoolMode, TestDb, logs, wait_until};

use super::{open_db, record_events, run_queued};

fn record_notices(db: &Db) -> impl Fn() -> Vec<DbError> + use<> {
    record_events(db, |event| match event {
        Event::Notice { notice, .. } => Some((*notice).clone()),
        _ => None,
    })
}

fn list_messages(notices: Vec<DbError>) -> Vec<String> {
    notices.iter().map(|notice| notice.message().to_owned()).collect()
}

/// Runs `test` on a direct connection, and through PgBouncer.
fn for_each_route(test: impl Fn(&TestDb, &Db)) {
    let (server, db) = open_db();
    test(&server, &db);
    let server = TestDb::new();
    let pooler = PgBouncer::start(server.port(), PoolMode::Transaction);
    test(&server, &Db::open(&pooler.url(server.name())).unwrap());
}

#[test]
fn notice_has_all_fields_on_db_conn_tx_and_client() {
    let sql = "DO $$ BEGIN RAISE WARNING 'low stock' USING ERRCODE = '01P99', DETAIL = 'two left', \
        HINT = 'order more', SCHEMA = 's', TABLE = 't', COLUMN = 'c', CONSTRAINT = 'k'; END $$";
    for_each_route(|_, db| {
        let take_notices = record_notices(db);
        db.execute(sql, &[]).unwrap();
        db.batch_execute(&format!("SELECT 1; {sql}")).unwrap();
        db.conn().unwrap().execute(sql, &[]).unwrap();
        db.transaction(|tx| tx.execute(sql, &[])).unwrap();
        db.conn().unwrap().client().batch_execute(sql).unwrap();
        db.begin().unwrap().client().execute(sql, &[]).unwrap();

        let notices = take_notices();
        assert_eq!(notices.len(), 6, "{notices:?}");
        for each in notices {
            assert_eq!(each.parsed_severity(), Some(Severity::Warning));
            assert_eq!((each.code().code(), each.message()), ("01P99", "low stock"));
            assert_eq!([each.detail(), each.hint()], ["two left", "order more"].map(Some));
            let names = [each.schema(), each.table(), each.column(), each.constraint()];
            assert_eq!(names, ["s", "t", "c", "k"].map(Some));
            assert!(each.where_().unwrap().contains("at RAISE"));
        }
    });
}

#[test]
fn deferred_statement_and_deferred_trigger_report_notices() {
    for_each_route(|server, db| {
        server.execute(
            "CREATE TABLE items (id int);
             CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN RAISE NOTICE '% %', TG_NAME, NEW.id; RETURN NULL; END $$;
             CREATE TRIGGER early AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION announce();
             CREATE CONSTRAINT TRIGGER late AFTER INSERT ON items INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION announce()",
        );
        let (take_notices, insert) = (record_notices(db), "INSERT INTO items VALUES ($1)");
        db.execute(insert, &[&1]).unwrap();
        db.transaction(|tx| tx.execute_deferred(insert, &[&2])).unwrap();
        assert_eq!(list_messages(take_notices()), ["early 1", "late 1", "early 2", "late 2"]);
    });
}

#[test]
fn notice_from_parsing_is_reported_once_for_one_call() {
    for_each_route(|_, db| {
        let take_notices = record_notices(db);
        db.query(&format!("SELECT $1::int AS {}", "a".repeat(70)), &[&1]).unwrap();
        let codes: Vec<_> =
            take_notices().iter().map(|each| each.code().code().to_owned()).collect();
        assert_eq!(codes, ["42622"]);
    });
}

#[test]
fn internal_commands_report_no_notices() {
    for_each_route(|_, db| {
        let take_notices = record_notices(db);
        for script in ["CREATE TABLE a (id int)", "BEGIN; SELECT 1; COMMIT", "BEGIN; ROLLBACK"] {
            db.batch_execute(script).unwrap();
        }
        db.execute("VACUUM a", &[]).unwrap();
        db.execute("INSERT INTO a VALUES (1 / $1)", &[&0]).unwrap_err();
        db.batch_execute("BEGIN").unwrap_err();
        db.transaction(|tx| tx.batch_execute("SELECT 1; SELECT 1 / 0")).unwrap_err();
        db.conn().unwrap().client().transaction().unwrap().commit().unwrap();
        assert_eq!(take_notices(), []);

        db.batch_execute("COMMIT").unwrap();
        assert_eq!(list_messages(take_notices()), ["there is no transaction in progress"]);
    });
}

#[test]
fn server_log_messages_cover_only_caller_sql_and_are_not_logged() {
    let (server, logs) = (TestDb::new(), logs::capture());
    let config: Config = server.url().parse().unwrap();
    let config = config.setting("log_statement", "all").setting("client_min_messages", "log");
    let db = Db::open_with(config).unwrap();
    let take_notices = record_notices(&db);
    let marker = format!("private_{}", server.name());

    db.transaction(|tx| tx.execute("SELECT $1::text", &[&marker])).unwrap();
    db.ping().unwrap();

    let notices = take_notices();
    assert_eq!(notices.len(), 1, "{notices:?}");
    assert!(notices[0].detail().unwrap().contains(&marker));
    db.batch_execute(&format!("SELECT '{marker}'")).unwrap();
    assert!(logs.find_lines(&marker).is_empty());
}

#[test]
fn warning_is_logged_as_warning_on_one_line_without_detail() {
    let ((server, db), logs) = (open_db(), logs::capture());
    let name = server.name();
    db.batch_execute(&format!(
        "DO $$ BEGIN RAISE WARNING E'{name}\\nfirst' USING DETAIL = '{name} detail';
                     RAISE NOTICE '{name} second'; END $$"
    ))
    .unwrap();

    let lines = logs.find_lines(name).into_iter().map(|line| (line.level, line.text));
    let expected = [
        (Level::Warn, format!("WARNING: {name} first")),
        (Level::Info, format!("NOTICE: {name} second")),
    ];
    assert_eq!(lines.collect::<Vec<_>>(), expected);
}

#[test]
fn hook_can_use_pool_while_statement_of_notice_is_running() {
    let (_server, db) = open_db();
    let hook_db = db.clone();
    // The statement ends only after the hook has cancelled it through the pool.
    let sql = "DO $$ BEGIN RAISE NOTICE '%', pg_backend_pid(); PERFORM pg_sleep(30); END $$";
    let take_results = record_events(&db, move |event| match event {
        Event::Notice { notice, .. } => {
            let cancel = "SELECT pg_cancel_backend($1)";
            Some(hook_db.query_scalar::<bool>(cancel, &[&notice.message()]).unwrap())
        }
        _ => None,
    });

    let client_error = db.conn().unwrap().client().batch_execute(sql).unwrap_err();
    for error in [Error::from(client_error), db.batch_execute(sql).unwrap_err()] {
        assert_eq!(error.code().unwrap().code(), "57014");
    }
    assert_eq!(take_results(), [true, true]);
    db.close();
}

#[test]
fn notice_in_shared_batch_is_reported_once_on_its_callers_thread() {
    const THREAD_COUNT: usize = 4;
    let (_server, db) = open_db();
    let take_threads = record_events(&db, |event| {
        matches!(event, Event::Notice { .. }).then(|| thread::current().id())
    });
    // The server sends a notice for a query that has only stop words.
    let search = |word: &str| db.query("SELECT plainto_tsquery('english', $1) IS NULL", &[&word]);

    wait_until("a shared batch has been discarded", || {
        (0..8).for_each(|_| _ = search("pond").unwrap());
        run_queued(&db, THREAD_COUNT, || _ = search("the").unwrap());
        let threads = take_threads();
        let distinct_count = threads.iter().collect::<std::collections::HashSet<_>>().len();
        assert_eq!((threads.len(), distinct_count), (THREAD_COUNT, THREAD_COUNT));
        db.metrics().shared_fallbacks > 0
    });
}
