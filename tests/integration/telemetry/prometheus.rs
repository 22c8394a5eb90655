//! The collector's histograms, and its output as promtool reads it.

use std::process::Command;

use millpond::prometheus_client::encoding::prometheus_text;
use millpond::prometheus_client::registry::Registry;
use millpond::{Collector, Pool};
use r2d2_postgres::PostgresConnectionManager;
use r2d2_postgres::postgres::NoTls;
use test_support::TestDb;

use super::open_db;

/// Returns a collector for a `Db` that has run three statements, and a generic pool.
fn build_collector() -> (TestDb, Collector) {
    let (server, db) = open_db();
    for sql in ["SELECT 1", "SELECT pg_sleep(0.06)", "SELECT 1 / 0"] {
        _ = db.execute(sql, &[]);
    }
    let pool = Pool::new(PostgresConnectionManager::new(server.url().parse().unwrap(), NoTls));
    drop(pool.get().unwrap());
    (server, pool.collector("generic").and(&db, "web"))
}

#[test]
fn histograms_count_every_sample_and_generic_pool_has_no_statement_metrics() {
    let (_server, collector) = build_collector();
    let page = collector.render();
    let find_value = |series: &str| -> Option<f64> {
        page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    };

    for (name, db_count, pool_count) in [
        ("wait", 3., Some(1.)),
        ("hold", 3., Some(1.)),
        ("connect", 1., Some(1.)),
        ("statement", 3., None),
    ] {
        let name = format!("millpond_{name}_seconds");
        assert!(page.contains(&format!("# TYPE {name} histogram\n")), "{page}");
        assert_eq!(find_value(&format!("{name}_count{{db_name=\"web\"}}")), Some(db_count));
        assert_eq!(find_value(&format!("{name}_count{{db_name=\"generic\"}}")), pool_count);
    }
    for name in ["millpond_hold_seconds", "millpond_statement_seconds"] {
        let find_bucket = |le| find_value(&format!("{name}_bucket{{le=\"{le}\",db_name=\"web\"}}"));
        assert!(find_bucket("0.05").unwrap() <= 2. && find_bucket("60.0") == Some(3.), "{page}");
        assert!(find_value(&format!("{name}_sum{{db_name=\"web\"}}")).unwrap() >= 0.06);
    }
    assert_eq!(find_value("go_sql_idle_connections{db_name=\"generic\"}"), Some(1.));
    assert_eq!(find_value("millpond_resets_total{db_name=\"generic\"}"), None);
}

/// Runs `script` with `page` in the file `metrics`, and returns its output.
fn run_promtool(script: &str, page: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("metrics"), page).unwrap();
    let output = Command::new("sh").args(["-c", script]).current_dir(&directory).output().unwrap();
    assert!(
        output.status.success(),
        "{output:?}; `scripts/install-deps promtool` installs promtool"
    );
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn promtool_accepts_both_text_formats() {
    let (_server, collector) = build_collector();
    let (mut registry, mut page) = (Registry::default(), String::new());
    registry.register_collector(Box::new(collector.clone()));
    prometheus_text::encode(&mut page, &registry).unwrap();
    assert_eq!(run_promtool("promtool check metrics <metrics", &page), "");

    // Only the import command parses OpenMetrics, and it needs a timestamp on each sample.
    let add_timestamp =
        |line: &str| format!("{line}{}\n", if line.starts_with('#') { "" } else { " 1000" });
    let page: String = collector.render().lines().map(add_timestamp).collect();
    let output = run_promtool("promtool tsdb create-blocks-from openmetrics metrics data", &page);
    let sample_count = page.matches(" 1000\n").count().to_string();
    assert!(output.split_whitespace().any(|word| word == sample_count), "{output}");
}
