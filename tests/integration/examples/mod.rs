//! The examples, run as programs.

mod demo;
mod load_csv;
mod migrate;
mod program;
mod server;
mod watch;
mod worker;

use program::Program;
use test_support::{PgBouncer, PoolMode, TestDb, wait_until};

use crate::assertions::assert_contains;

const EXAMPLES: [&str; 6] = ["demo", "load_csv", "migrate", "server", "watch", "worker"];

/// Returns the names of all user schemas and of all relations in `public`.
fn list_objects(db: &TestDb) -> Vec<String> {
    db.query_scalar(
        "SELECT ARRAY(
            SELECT nspname::text FROM pg_namespace WHERE nspname !~ '^pg_'
            UNION SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'public'::regnamespace
            ORDER BY 1)",
    )
}

/// Runs `example` without arguments, asserts that it leaves no database objects, and returns its
/// output.
fn run_demo(example: &str) -> String {
    let db = TestDb::new();
    let before = list_objects(&db);
    let output = Program::start(example, &db.url(), &[]).wait_for_success();
    assert_eq!(list_objects(&db), before);
    output
}

/// Holds the locks that `sql` takes until the client is dropped.
fn hold_locks(db: &TestDb, sql: &str) -> postgres::Client {
    let mut client = db.connect_admin();
    client.batch_execute(&format!("BEGIN; {sql}")).unwrap();
    client
}

fn wait_until_blocked(db: &TestDb) {
    wait_until("the example waits for a lock", || {
        db.count_backends_where("wait_event_type = 'Lock'") > 0
    });
}

#[test]
fn help_option_prints_usage() {
    for example in EXAMPLES {
        let help = Program::start(example, "", &["--help"]).wait_for_success();
        assert_contains(&help, &[&format!("Usage: {example}")]);
    }
}

#[test]
fn missing_database_prints_one_line_error() {
    let url = format!("{}_missing", TestDb::new().url());
    for example in EXAMPLES {
        let output = Program::start(example, &url, &[]).wait_for_exit_code(1);
        assert!(output.starts_with("error: ") && output.lines().count() == 1, "{output}");
        assert_eq!(output.matches("does not exist").count(), 1, "{output}");
    }
}

#[test]
fn examples_behind_transaction_pooler_succeed_or_report_cause() {
    let db = TestDb::new();
    let pgbouncer = PgBouncer::start(db.port(), PoolMode::Transaction);
    let start = |example, args| Program::start(example, &pgbouncer.url(db.name()), args);
    // A session advisory lock is rejected in transaction mode.
    assert_contains(&start("migrate", &[]).wait_for_exit_code(1), &["pooler"]);
    assert_contains(&start("load_csv", &[]).wait_for_success(), &["have their last revision"]);
    assert_contains(
        &start("demo", &["--seconds", "1"]).wait_for_success(),
        &["the total balance is unchanged"],
    );
}
