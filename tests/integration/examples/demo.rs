use rustix::process::Signal;

use test_support::{TestDb, wait_until};

use super::{Program, list_objects, run_demo};
use crate::assertions::assert_contains;

/// Returns the `waits` column of each statistics line in `table`.
fn parse_wait_counts(table: &str) -> Vec<u64> {
    let rows = table.lines().filter(|line| line.contains(" ms "));
    rows.map(|row| row.split_whitespace().nth(4).unwrap().parse().unwrap()).collect()
}

#[test]
fn raising_max_open_eliminates_waits() {
    let output = run_demo("demo");
    let (before, after) = output.split_once("db.set_max_open_conns(32)").unwrap();
    assert!(parse_wait_counts(before).iter().sum::<u64>() > 0);
    assert_eq!(parse_wait_counts(after).last(), Some(&0));
    assert_contains(&after, &["the total balance is unchanged"]);
}

/// Returns the `shared` column of the line for `setting`.
fn parse_shared_count(output: &str, setting: &str) -> u64 {
    let (_, columns) = output.split_once(setting).unwrap();
    columns.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn reads_share_batches_only_with_share_reads_enabled() {
    let db = TestDb::new();
    // On a loaded machine, slow runs can keep a statement from sharing for a whole run.
    wait_until("the demo shares a read", || {
        let args = ["--seconds", "1", "--threads", "4"];
        let output = Program::start("demo", &db.url(), &args).wait_for_success();
        assert_eq!(parse_shared_count(&output, "share_reads(false)"), 0);
        parse_shared_count(&output, "share_reads(true)") > 0
    });
}

#[test]
fn sigint_drops_temporary_schema() {
    let db = TestDb::new();
    let before = list_objects(&db);
    let mut demo = Program::start("demo", &db.url(), &["--seconds", "600", "--threads", "8"]);
    demo.wait_for_output("calls/s");
    assert_ne!(list_objects(&db), before);
    demo.send_signal(Signal::INT);
    demo.wait_for_exit_code(130);
    assert_eq!(list_objects(&db), before);
}
