//! Events, the slow statement log, the connection budget and Prometheus metrics.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond::{Advice, Config, Db, ErrorKind, Event};

use test_support::{Cluster, PgBouncer, PoolMode, TestDb, logs};

#[test]
fn event_hook_receives_each_statement_and_its_error() {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    let events = Arc::new(Mutex::new(Vec::new()));
    let hook_events = Arc::clone(&events);
    db.set_event_hook(move |event| {
        if let Event::Statement { sql, error, .. } = event {
            hook_events.lock().unwrap().push(((*sql).to_owned(), error.map(millpond::Error::kind)));
        }
    });

    db.query_one("SELECT 1 WHERE false", &[]).unwrap_err();
    db.transaction(|tx| tx.execute("SELECT $1::text", &[&"private"])).unwrap();

    let expected = [
        ("SELECT 1 WHERE false", Some(ErrorKind::NoRows)),
        ("SELECT $1::text", None),
        ("COMMIT", None),
    ];
    assert_eq!(*events.lock().unwrap(), expected.map(|(sql, kind)| (sql.to_owned(), kind)));
}

#[test]
fn slow_statement_is_logged_with_call_site_and_without_values() {
    let (server, logs) = (TestDb::new(), logs::capture());
    let config: Config = server.url().parse().unwrap();
    let db = Db::open_with(config.slow_statement_threshold(Duration::from_millis(10))).unwrap();

    let sql = format!("SELECT pg_sleep(0.02), $1::text, 'in_the_text' AS {}", server.name());
    db.execute(&sql, &[&"in_a_parameter"]).unwrap();

    let lines = logs.find_lines(&format!("AS {}", server.name()));
    assert_eq!(lines.len(), 1);
    assert!(lines[0].text.contains(file!()), "{lines:?}");
    assert!(
        logs.find_lines("in_the_text").is_empty() && logs.find_lines("in_a_parameter").is_empty()
    );
}

#[test]
fn metrics_count_cache_lookups_and_loans_report_call_site() {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    for _ in 0..3 {
        db.execute("SELECT 1", &[]).unwrap();
    }
    assert_eq!((db.metrics().cache_misses, db.metrics().cache_hits), (1, 2));

    let (_tx, line) = (db.begin().unwrap(), line!());
    let lease_owners: Vec<_> =
        db.loans().iter().map(|loan| (loan.location.file(), loan.location.line())).collect();
    assert_eq!(lease_owners, [(file!(), line)]);
}

#[test]
fn budget_leaves_headroom_below_max_connections() {
    let cluster = Cluster::builder()
        .set("max_connections", "103")
        .set("superuser_reserved_connections", "3")
        .start();
    let db = Db::open(&TestDb::on(&cluster).url()).unwrap();
    let advice = |instances| db.connection_budget(instances).unwrap().advice;

    assert_eq!(db.connection_budget(1).unwrap().available, 100);
    assert_eq!(advice(8), Advice::Fits);
    assert_eq!(advice(9), Advice::SetMaxOpen(8));
    assert_eq!(advice(40), Advice::SetMaxOpen(2));
    assert_eq!(advice(41), Advice::UsePgBouncer);
    assert_eq!(advice(usize::MAX), Advice::UsePgBouncer);
    assert_eq!(db.connection_budget(0).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(
        db.connection_budget(9).unwrap().to_string(),
        "9 × 10 = 90 connections, and the server allows 100 (max_connections minus reserved slots): \
         call set_max_open_conns(8) to leave headroom"
    );

    db.set_max_open_conns(0);
    assert_eq!(advice(1), Advice::SetMaxOpen(75));
}

#[test]
fn budget_uses_lowest_of_role_and_database_limits() {
    let server = TestDb::new();
    let role = server.create_role();
    let db = Db::open(&server.url_for_role(&role)).unwrap();

    server.execute(&format!("ALTER ROLE {} CONNECTION LIMIT 20", role.name));
    assert_eq!(db.connection_budget(3).unwrap().advice, Advice::SetMaxOpen(5));

    server.execute(&format!("ALTER DATABASE {} CONNECTION LIMIT 12", server.name()));
    let budget = db.connection_budget(3).unwrap();
    assert_eq!(budget.advice, Advice::SetMaxOpen(3));
    assert!(budget.to_string().contains("database's connection limit"), "{budget}");
}

#[test]
fn budget_behind_pooler_reports_that_server_limit_does_not_apply() {
    let server = TestDb::new();
    let pooler = PgBouncer::start(server.port(), PoolMode::Transaction);
    let budget = Db::open(&pooler.url(server.name())).unwrap().connection_budget(5000).unwrap();
    assert_eq!(budget.advice, Advice::BehindPooler);
    assert!(budget.to_string().contains("does not apply behind a pooler"), "{budget}");
}

#[cfg(feature = "prometheus")]
#[test]
fn collector_declares_go_metric_names_once_and_escapes_labels() {
    let server = TestDb::new();
    let (web, jobs) = (Db::open(&server.url()).unwrap(), Db::open(&server.url()).unwrap());
    web.set_max_open_conns(1);
    let _held = web.conn().unwrap();
    web.with_wait_timeout(Duration::from_millis(1)).ping().unwrap_err();

    let page = web.collector("web").and(&jobs, "a\"b\\c\nd").render();

    let waited = web.stats().wait_duration.as_secs_f64();
    for line in [
        "go_sql_max_open_connections{db_name=\"web\"} 1",
        "go_sql_open_connections{db_name=\"web\"} 1",
        "go_sql_in_use_connections{db_name=\"web\"} 1",
        "go_sql_idle_connections{db_name=\"web\"} 0",
        "go_sql_wait_count_total{db_name=\"web\"} 1",
        &format!("go_sql_wait_duration_seconds_total{{db_name=\"web\"}} {waited}"),
        "go_sql_max_idle_closed_total{db_name=\"web\"} 0",
        "go_sql_max_idle_time_closed_total{db_name=\"web\"} 0",
        "go_sql_max_lifetime_closed_total{db_name=\"web\"} 0",
        "millpond_wait_timeouts_total{db_name=\"web\"} 1",
        "millpond_hold_seconds_count{db_name=\"web\"} 0",
        r#"go_sql_max_open_connections{db_name="a\"b\\c\nd"} 10"#,
    ] {
        assert!(page.lines().any(|found| found == line), "no {line} in\n{page}");
    }
    assert_eq!(page.matches("# TYPE go_sql_open_connections ").count(), 1);
}
