use std::fs;

use rustix::process::Signal;
use tempfile::TempDir;

use test_support::{Cluster, TestDb, wait_until};

use super::{Program, hold_locks, run_demo, wait_until_blocked};
use crate::assertions::assert_contains;

const BUNDLED_MIGRATIONS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/examples/migrate/migrations");
const INDEX_IS_VALID: &str =
    "SELECT indisvalid FROM pg_index WHERE indexrelid = 'orders_by_customer'::regclass";

fn get_applied_versions(db: &TestDb) -> Vec<i32> {
    db.query_scalar("SELECT ARRAY(SELECT version FROM refinery_schema_history ORDER BY 1)")
}

fn migrate_directory(db: &TestDb, directory: &TempDir) -> Program {
    Program::start("migrate", &db.url(), &[directory.path().to_str().unwrap()])
}

/// Starts an instance whose CREATE INDEX CONCURRENTLY blocks until the returned client, which holds
/// an older snapshot, is dropped.
fn start_blocked_in_create_index(db: &TestDb) -> (Program, postgres::Client) {
    let snapshot = hold_locks(db, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    let instance = Program::start("migrate", &db.url(), &[BUNDLED_MIGRATIONS]);
    wait_until_blocked(db);
    (instance, snapshot)
}

#[test]
fn demo_applies_all_migrations_in_one_instance() {
    let output = run_demo("migrate");
    assert_contains(&output, &["3 applied"]);
    assert_contains(&output, &["0 applied"]);
}

#[test]
fn second_instance_waits_during_create_index_concurrently() {
    let db = TestDb::new();
    let (first, snapshot) = start_blocked_in_create_index(&db);
    let second = Program::start("migrate", &db.url(), &[BUNDLED_MIGRATIONS]);
    wait_until("the second instance requests the lock", || {
        db.count_backends_where("query ~ 'advisory_lock'") == 1
    });
    drop(snapshot);

    assert_contains(&first.wait_for_success(), &["3 applied"]);
    assert_contains(&second.wait_for_success(), &["0 applied"]);
    assert_eq!(get_applied_versions(&db), [1, 2, 3]);
    assert!(db.query_scalar::<bool>(INDEX_IS_VALID));
}

#[test]
fn interrupted_index_is_rebuilt_by_next_run() {
    let db = TestDb::new();
    let (instance, snapshot) = start_blocked_in_create_index(&db);
    instance.send_signal(Signal::INT);
    instance.wait_for_exit_code(130);
    wait_until("the backend has exited", || db.count_backends() == 0);
    drop(snapshot);
    assert!(!db.query_scalar::<bool>(INDEX_IS_VALID));

    assert_contains(
        &Program::start("migrate", &db.url(), &[BUNDLED_MIGRATIONS]).wait_for_success(),
        &["2 applied"],
    );
    assert!(db.query_scalar::<bool>(INDEX_IS_VALID));
}

#[test]
fn wait_option_limits_wait_for_stopped_server() {
    let cluster = Cluster::start();
    cluster.stop();
    let default_wait =
        Program::start("migrate", &cluster.url(), &[BUNDLED_MIGRATIONS, "--schema", "My shop"]);
    let short_wait =
        Program::start("migrate", &cluster.url(), &[BUNDLED_MIGRATIONS, "--wait", "1"]);
    assert_contains(&short_wait.wait_for_exit_code(1), &["not ready within 1.0s"]);

    cluster.start_stopped();
    assert_contains(&default_wait.wait_for_success(), &["3 applied"]);
    cluster.connect_admin().batch_execute("SELECT status FROM \"My shop\".orders LIMIT 1").unwrap();
}

#[test]
fn failed_migration_is_rolled_back_and_modified_migration_is_rejected() {
    let (db, directory) = (TestDb::new(), TempDir::new().unwrap());
    let write = |name: &str, sql: &str| fs::write(directory.path().join(name), sql).unwrap();
    assert_contains(&migrate_directory(&db, &directory).wait_for_exit_code(1), &["has no files"]);

    write("V1__good.sql", "CREATE TABLE one ()");
    write("V2__bad.sql", "CREATE TABLE two (); SELECT * FROM missing");
    let output = migrate_directory(&db, &directory).wait_for_exit_code(1);
    assert_contains(&output, &["V2__bad: line 1: relation \"missing\" does not exist"]);
    assert_eq!(get_applied_versions(&db), [1]);
    assert!(db.query_scalar::<bool>("SELECT to_regclass('two') IS NULL"));

    write("V1__good.sql", "CREATE TABLE another ()");
    assert_contains(
        &migrate_directory(&db, &directory).wait_for_exit_code(1),
        &["V1__good is different"],
    );
}

#[test]
fn do_block_copy_and_dump_settings_apply_with_and_without_transaction() {
    let (db, directory) = (TestDb::new(), TempDir::new().unwrap());
    let write = |name: &str, sql: &str| fs::write(directory.path().join(name), sql).unwrap();
    write(
        "V1__dump.sql",
        "\\restrict key\nSELECT set_config('search_path', '', false);\n\
         CREATE TABLE public.items (id int);\nCOPY public.items FROM stdin;\n1\n\\.\n",
    );
    write(
        "V2__index.sql",
        "\u{feff}-- no transaction\r\nDO $$ BEGIN\r\n  INSERT INTO items VALUES (2);\r\nEND $$;\r\n\
         CREATE INDEX CONCURRENTLY ON items (id); CREATE INDEX CONCURRENTLY ON items (id)",
    );
    assert_contains(&migrate_directory(&db, &directory).wait_for_success(), &["2 applied"]);
    assert_eq!(db.query_scalar::<i64>("SELECT sum(id) FROM items"), 3);
}

#[test]
fn history_is_interchangeable_with_refinery() {
    let (db, directory) = (TestDb::new(), TempDir::new().unwrap());
    let add_migration = |version: i32| {
        let sql = format!("-- é\r\nCREATE TABLE table_{version} ();\n");
        fs::write(directory.path().join(format!("V{version}__create.sql")), sql).unwrap();
    };
    let run_refinery = || {
        let migrations = refinery::load_sql_migrations(directory.path()).unwrap();
        let report = refinery::Runner::new(&migrations).run(&mut db.connect_admin()).unwrap();
        report.applied_migrations().len()
    };
    add_migration(1);
    assert_eq!(run_refinery(), 1);
    add_migration(2);
    assert_contains(&migrate_directory(&db, &directory).wait_for_success(), &["1 applied"]);
    add_migration(3);
    assert_eq!(run_refinery(), 1);
    assert_eq!(get_applied_versions(&db), [1, 2, 3]);
}
