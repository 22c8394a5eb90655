//! One caller's error, lock wait, large result or cancellation does not reach the others.

use std::env;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use millpond::postgres::error::SqlState;
use millpond::{Cancel, Db, ErrorKind};
use test_support::process::{peak_resident_bytes, resident_bytes};
use test_support::{TestDb, run_in_subprocess};

use super::fixture::{
    DIVIDE, QueuedCalls, SCHEMA, SELECT_ITEM, SELECT_LOCKED_ITEM, SharingFixture,
    get_sharing_counts, read_item, repeat_until_shared,
};
use crate::assertions::{assert_completes_within, assert_error_kind, assert_sqlstate};
use crate::endpoint::Endpoint;
use crate::faults::calls::check_cases;

const LOCK_STATEMENTS: [&str; 2] = [SELECT_ITEM, SELECT_LOCKED_ITEM];

#[test]
fn server_error_in_batch_reaches_only_its_caller() {
    check_cases(Endpoint::ALL, |endpoint| {
        let fixture = SharingFixture::new(endpoint);
        check_cases([0, 2, 4], |failing_index| {
            fixture.repeat_until_shared(&[DIVIDE], |db| {
                let divide = move |db: &Db, index: i32| {
                    let divisor = index - failing_index;
                    let result = db.query_scalar::<i32>(DIVIDE, &[&divisor]);
                    match divisor {
                        0 => _ = assert_sqlstate(result, SqlState::DIVISION_BY_ZERO),
                        _ => assert_eq!(result.unwrap(), 5040 / divisor),
                    }
                };
                QueuedCalls::start(db, 5, divide).join();
                get_sharing_counts(db) == (0, 0, 1) && db.metrics().dials == 1
            });
        });
    });
}

#[test]
fn client_side_errors_reach_only_their_callers_without_fallback() {
    SharingFixture::new(Endpoint::Direct).repeat_until_shared(&[SELECT_ITEM], |db| {
        let read = |db: &Db, id: i32| match id {
            0 => _ = assert_error_kind(db.query_one(SELECT_ITEM, &[&-1]), ErrorKind::NoRows),
            1 => _ = assert_error_kind(db.query(SELECT_ITEM, &[&1.5]), ErrorKind::Conversion),
            2 => {
                let result = db.query_scalar::<i8>(SELECT_ITEM, &[&100]);
                assert_error_kind(result, ErrorKind::Conversion);
            }
            _ => read_item(db, id).unwrap(),
        };
        QueuedCalls::start(db, 5, read).join();
        // The read whose parameter cannot be encoded is not sent.
        get_sharing_counts(db) == (4, 1, 0)
    });
}

/// Queues three reads of `items` and then one that blocks. Asserts that the three return while the
/// lock is held, and returns whether their batch fell back.
fn run_reads_before_blocked_read(fixture: &SharingFixture, db: &Db, timeout: Duration) -> bool {
    let lock_owner = fixture.lock_table();
    let mut calls = QueuedCalls::start(db, 4, |db, id| {
        let sql = if id == 3 { SELECT_LOCKED_ITEM } else { SELECT_ITEM };
        assert_eq!(db.query_scalar::<i32>(sql, &[&id]).unwrap(), id * 7);
    });
    calls.release();
    assert_completes_within(timeout, || (0..3).for_each(|index| calls.wait_until_finished(index)));
    drop(lock_owner);
    calls.join();
    let has_fallback = get_sharing_counts(db) == (0, 0, 1);
    has_fallback && fixture.proxy.cancel_request_count() > 0
}

#[test]
fn read_blocked_on_lock_delays_others_only_by_time_budget() {
    check_cases(Endpoint::ALL, |endpoint| {
        let fixture = SharingFixture::new(endpoint);
        fixture.repeat_until_shared(&LOCK_STATEMENTS, |db| {
            run_reads_before_blocked_read(&fixture, db, Duration::ZERO)
        });
    });
}

#[test]
fn slow_first_statement_on_connection_does_not_extend_time_budget() {
    const SLEEP: &str = "SELECT pg_sleep($1::int - 1)";
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.repeat_until_shared(&[SLEEP, SELECT_ITEM, SELECT_LOCKED_ITEM], |db| {
        db.reset();
        db.execute(SLEEP, &[&3]).unwrap();
        run_reads_before_blocked_read(&fixture, db, Duration::ZERO)
    });
}

#[test]
fn unanswered_cancel_request_for_batch_does_not_fail_sender() {
    const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.proxy.delay_cancel_requests(Duration::from_secs(600));
    fixture.repeat_until_shared(&LOCK_STATEMENTS, |db| {
        run_reads_before_blocked_read(&fixture, db, CLEANUP_TIMEOUT)
    });
}

#[test]
fn lock_owner_that_reads_and_locks_another_table_does_not_deadlock() {
    check_cases(Endpoint::ALL, |endpoint| {
        let fixture = SharingFixture::new(endpoint);
        fixture.repeat_until_shared(&LOCK_STATEMENTS, |db| {
            let lock_owner = Mutex::new(fixture.lock_table());
            let read = move |db: &Db, id: i32| {
                let sql = if id == 2 { SELECT_LOCKED_ITEM } else { SELECT_ITEM };
                assert_eq!(db.query_scalar::<i32>(sql, &[&id]).unwrap(), id * 7);
                if id == 1 {
                    // This fails if the abandoned batch still holds its lock on `items`.
                    let sql = "SET LOCAL lock_timeout = 500; LOCK items; COMMIT";
                    let mut lock_owner = lock_owner.lock().unwrap();
                    let result = lock_owner.batch_execute(sql);
                    lock_owner.batch_execute("ROLLBACK").unwrap();
                    result.unwrap();
                }
            };
            QueuedCalls::start(db, 3, read).join();
            get_sharing_counts(db) == (0, 0, 1)
        });
    });
}

#[test]
fn million_row_result_in_batch_falls_back_with_bounded_memory() {
    const GENERATE_ROWS: &str = "SELECT generate_series(1, $1::int), repeat('x', 100)";
    const MAX_MEMORY_GROWTH: usize = 24 << 20;
    let mut server = None;
    let pass_url = |child: &mut Command| {
        let server = server.insert(TestDb::new());
        server.execute(SCHEMA);
        child.env("DATABASE_URL", server.url());
    };
    run_in_subprocess(pass_url, || {
        let config = env::var("DATABASE_URL").unwrap().parse().unwrap();
        repeat_until_shared(&config, &[SELECT_ITEM, GENERATE_ROWS], |db| {
            let initial_bytes = resident_bytes();
            let mut calls = QueuedCalls::start(db, 4, |db, id| match id {
                3 => assert_eq!(db.execute(GENERATE_ROWS, &[&1_000_000]).unwrap(), 1_000_000),
                _ => read_item(db, id).unwrap(),
            });
            calls.release();
            assert_completes_within(Duration::ZERO, || calls.wait_until_finished(2));
            calls.join();
            let growth = peak_resident_bytes().saturating_sub(initial_bytes);
            assert!(growth < MAX_MEMORY_GROWTH, "memory grew by {growth} bytes");
            get_sharing_counts(db) == (0, 0, 1)
        });
    });
}

#[test]
fn cancellation_during_batch_fails_only_its_caller() {
    let fixture = SharingFixture::with_slow_network();
    // The sender abandons its batch. Any other caller only leaves it.
    check_cases([(0, (0, 0, 1)), (2, (4, 1, 0))], |(cancelled_id, expected_counts)| {
        fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
            let cancel = Cancel::new();
            let cancellable_db = db.with_cancel(&cancel);
            let mut calls = QueuedCalls::start(db, 4, move |db, id| {
                read_item(if id == cancelled_id { &cancellable_db } else { db }, id)
            });
            let is_in_flight = calls.release_until_claimed();
            cancel.cancel();
            let mut results = calls.join();
            let error = results.remove(cancelled_id as usize).err();
            results.into_iter().for_each(Result::unwrap);
            let Some(error) = error else { return false };
            assert_eq!((error.kind(), error.outcome_unknown()), (ErrorKind::Cancelled, false));
            is_in_flight && get_sharing_counts(db) == expected_counts
        });
    });
}

#[test]
fn deadline_during_batch_fails_only_its_caller_and_counts_as_statement_timeout() {
    let fixture = SharingFixture::with_slow_network();
    check_cases([(0, (0, 0, 1)), (2, (4, 1, 0))], |(expiring_id, expected_counts)| {
        fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
            let deadline = Instant::now() + Duration::from_secs(1);
            let calls = QueuedCalls::start(db, 4, move |db, id| {
                read_item(
                    &if id == expiring_id { db.with_deadline(deadline) } else { db.clone() },
                    id,
                )
            });
            // The deadline must fall inside the round trip.
            let release_at = deadline - Duration::from_millis(80);
            std::thread::sleep(release_at.saturating_duration_since(Instant::now()));
            let mut results = calls.join();
            let error = results.remove(expiring_id as usize).err();
            results.into_iter().for_each(Result::unwrap);
            let Some(error) = error.filter(|error| error.kind() != ErrorKind::WaitTimeout) else {
                return false;
            };
            assert_eq!((error.kind(), error.outcome_unknown()), (ErrorKind::Timeout, false));
            assert_eq!(db.metrics().statement_timeouts, 1);
            get_sharing_counts(db) == expected_counts
        });
    });
}
