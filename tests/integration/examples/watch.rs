use rustix::process::Signal;

use test_support::TestDb;

use super::{Program, hold_locks, run_demo};
use crate::assertions::assert_contains;

/// Runs `watch` until it prints the diagnosis `name`, and returns the rest of that line.
#[track_caller]
fn wait_for_diagnosis(db: &TestDb, args: &[&str], name: &str) -> String {
    let mut watch = Program::start("watch", &db.url(), &[args, &["--seconds", "0"]].concat());
    let text = watch.wait_for_output(&format!("| {name}: "));
    watch.send_signal(Signal::INT);
    watch.wait_for_success();
    text
}

#[test]
fn demo_without_terminal_prints_plain_lines() {
    let output = run_demo("watch");
    assert!(output.lines().count() >= 5 && !output.contains('\x1b'));
    assert!(
        output.lines().all(|line| line.starts_with("pool: in use ") && line.contains("| server: "))
    );
}

#[test]
fn steady_load_is_diagnosed_as_healthy() {
    assert_contains(
        &wait_for_diagnosis(&TestDb::new(), &["--scenario", "steady"], "healthy"),
        &["no sustained wait queue"],
    );
}

#[test]
fn high_load_is_diagnosed_as_too_small() {
    assert_contains(
        &wait_for_diagnosis(&TestDb::new(), &["--scenario", "high-load"], "too small"),
        &["set_max_open_conns"],
    );
}

#[test]
fn repeated_reconnects_are_diagnosed_as_churn() {
    assert_contains(
        &wait_for_diagnosis(&TestDb::new(), &["--scenario", "bursts"], "churning"),
        &["set_max_idle_conns"],
    );
}

#[test]
fn leak_in_small_pool_is_diagnosed_with_call_site() {
    let args = ["--scenario", "leak", "--connections", "3"];
    assert_contains(
        &wait_for_diagnosis(&TestDb::new(), &args, "connection leak"),
        &["examples/watch/load.rs:"],
    );
}

#[test]
fn open_transaction_is_diagnosed_with_call_site() {
    let text = wait_for_diagnosis(
        &TestDb::new(),
        &["--scenario", "open-transaction"],
        "idle in transaction",
    );
    assert_contains(&text, &["examples/watch/load.rs:"]);
}

#[test]
fn slow_and_blocked_statements_get_different_diagnoses() {
    let db = TestDb::new();
    let _lock = hold_locks(&db, "SELECT pg_advisory_xact_lock(1)");
    for (query, name, advice) in [
        ("SELECT pg_sleep(600)", "slow statement", "deadline"),
        ("SELECT pg_advisory_xact_lock(1)", "blocked", "pg_blocking_pids"),
    ] {
        assert_contains(
            &wait_for_diagnosis(&db, &["--scenario", "steady", "--query", query], name),
            &[advice],
        );
    }
}

#[test]
fn failing_query_exits_with_cause() {
    let db = TestDb::new();
    let watch = Program::start("watch", &db.url(), &["--query", "SELECT 1 / 0", "--seconds", "0"]);
    assert_contains(&watch.wait_for_exit_code(1), &["error: division by zero"]);
}
