use rustix::process::Signal;

use test_support::{Cluster, TestDb, wait_until};

use super::{Program, run_demo};
use crate::assertions::assert_contains;

fn start_worker(db: &TestDb, options: &[&str]) -> Program {
    let mut worker =
        Program::start("worker", &db.url(), &[&["--schema", "public"], options].concat());
    worker.wait_for_output("listening on");
    worker
}

fn enqueue_jobs(db: &TestDb, count: i64) {
    db.execute(&format!("INSERT INTO jobs (cents) SELECT generate_series(1, {count})"));
}

fn count_jobs(db: &TestDb, condition: &str) -> i64 {
    db.query_scalar(&format!("SELECT count(*) FROM jobs WHERE {condition}"))
}

#[track_caller]
fn assert_each_job_paid_once(db: &TestDb) {
    let condition = "(SELECT count(*) FROM payments WHERE job_id = id) <> 1";
    assert_eq!(count_jobs(db, condition), 0);
}

#[test]
fn demo_requeues_abandoned_job_and_pays_each_job_once() {
    let expected = ["stale jobs requeued", "200 jobs made 200 payments", "stopped after"];
    assert_contains(&run_demo("worker"), &expected);
}

#[test]
fn server_restarts_under_load_apply_each_effect_exactly_once() {
    let cluster = Cluster::start();
    let db = TestDb::on(&cluster);
    let workers = [(); 2].map(|()| start_worker(&db, &["--job-ms", "100", "--stale-ms", "500"]));
    for is_crash in [false, true] {
        enqueue_jobs(&db, 150);
        wait_until("jobs are in progress", || {
            count_jobs(&db, "state = 'queued'") < 140 && count_jobs(&db, "state = 'running'") > 0
        });
        if is_crash {
            cluster.stop_immediately()
        } else {
            cluster.stop()
        }
        cluster.start_stopped();
        wait_until("all jobs are done", || count_jobs(&db, "state <> 'done'") == 0);
    }
    assert!(count_jobs(&db, "attempt > 1") > 0, "no restart interrupted a job");

    // The workers are idle, so only a restored listener can wake them.
    enqueue_jobs(&db, 1);
    wait_until("the last job is done", || count_jobs(&db, "state = 'done'") == 301);
    for worker in workers {
        worker.send_signal(Signal::TERM);
        worker.wait_for_success();
    }
    assert_each_job_paid_once(&db);
}

#[test]
fn attempt_that_was_requeued_applies_no_effect() {
    let db = TestDb::new();
    let worker = start_worker(&db, &["--job-ms", "2000", "--stale-ms", "600000"]);
    enqueue_jobs(&db, 1);
    wait_until("the job is running", || count_jobs(&db, "state = 'running'") == 1);
    db.execute("UPDATE jobs SET state = 'queued'");
    wait_until("the second attempt starts", || count_jobs(&db, "attempt = 2") == 1);

    worker.send_signal(Signal::TERM);
    assert_contains(&worker.wait_for_success(), &["completing 1 jobs"]);
    assert_each_job_paid_once(&db);
}

#[test]
fn sigterm_finishes_running_job_and_claims_no_more() {
    let db = TestDb::new();
    let worker = start_worker(&db, &["--workers", "1", "--job-ms", "2000", "--stale-ms", "600000"]);
    enqueue_jobs(&db, 2);
    wait_until("a job is running", || count_jobs(&db, "state = 'running'") == 1);
    worker.send_signal(Signal::TERM);
    worker.wait_for_success();
    assert_eq!([count_jobs(&db, "state = 'done'"), count_jobs(&db, "state = 'queued'")], [1, 1]);
}
