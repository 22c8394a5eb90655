//! Queue order, statistics, events, setters and `close` while reads share batches.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use millpond::{Db, ErrorKind, Event};
use test_support::wait_until;

use super::fixture::{
    QueuedCalls, SELECT_ITEM, SharingFixture, get_sharing_counts, queue_item_reads, read_item,
};
use crate::assertions::assert_error_kind;
use crate::endpoint::Endpoint;

#[test]
fn transactions_between_shared_reads_keep_fifo_order() {
    SharingFixture::new(Endpoint::Direct).repeat_until_shared(&[SELECT_ITEM], |db| {
        let call = |db: &Db, id: i32| {
            if id % 2 == 0 {
                // The second read queues behind every transaction.
                (0..2).for_each(|_| read_item(db, id).unwrap());
                return None;
            }
            let _tx = db.begin().unwrap();
            Some((Instant::now(), db.metrics().shared_batches))
        };
        let starts: Vec<_> = QueuedCalls::start(db, 8, call).join().into_iter().flatten().collect();
        assert!(starts.is_sorted(), "{starts:?}");
        assert!(starts.iter().all(|(_, batch_count)| *batch_count <= 1), "{starts:?}");
        starts[0].1 == 1
    });
}

#[test]
fn shared_callers_count_as_waits_that_end_when_batch_is_sent() {
    SharingFixture::with_slow_network().repeat_until_shared(&[SELECT_ITEM], |db| {
        let initial_stats = db.stats();
        let mut calls = queue_item_reads(db, 5);
        let is_in_flight = calls.release_until_claimed();
        let (during, loan_count) = (db.stats().since(&initial_stats), db.loans().len());
        calls.join();
        let after = db.stats().since(&initial_stats);
        assert_eq!((during.wait_count, after.wait_count, after.in_use), (5, 5, 0));
        let is_shared = is_in_flight && loan_count == 1 && get_sharing_counts(db) == (5, 1, 0);
        if is_shared {
            assert_eq!((during.open_connections, during.in_use), (1, 1));
            assert!(!during.wait_duration.is_zero());
            assert_eq!(after.wait_duration, during.wait_duration);
        }
        is_shared
    });
}

#[test]
fn event_hook_reports_each_shared_statement_on_its_own_thread_and_one_lease() {
    SharingFixture::new(Endpoint::Direct).repeat_until_shared(&[SELECT_ITEM], |db| {
        let calls = QueuedCalls::start(db, 4, |db, id| {
            read_item(db, id).unwrap();
            thread::current().id()
        });
        let events = Arc::new(Mutex::new(Vec::new()));
        let hook_events = Arc::clone(&events);
        db.set_event_hook(move |event| {
            let name = match event {
                Event::Acquired { .. } => "acquired",
                Event::Released { .. } => "released",
                Event::Statement { sql: SELECT_ITEM, error: None, .. } => "statement",
                _ => "other",
            };
            hook_events.lock().unwrap().push((thread::current().id(), name));
        });
        let thread_ids = calls.join();
        if get_sharing_counts(db) != (4, 1, 0) {
            return false;
        }
        let events = events.lock().unwrap();
        for (index, thread_id) in thread_ids.into_iter().enumerate() {
            let names = events.iter().filter(|event| event.0 == thread_id).map(|event| event.1);
            let expected: &[&str] =
                if index == 0 { &["acquired", "released", "statement"] } else { &["statement"] };
            assert_eq!(names.collect::<Vec<_>>(), expected);
        }
        true
    });
}

#[test]
fn setters_and_reset_during_batch_fail_no_caller() {
    SharingFixture::with_slow_network().repeat_until_shared(&[SELECT_ITEM], |db| {
        let mut calls = queue_item_reads(db, 4);
        let is_in_flight = calls.release_until_claimed();
        db.set_max_open_conns(3);
        db.set_max_waiters(1);
        db.reset();
        calls.join();
        wait_until("the connection is closed", || db.stats().open_connections == 0);
        is_in_flight && get_sharing_counts(db) == (4, 1, 0)
    });
}

#[test]
fn close_during_batch_delivers_its_results() {
    SharingFixture::with_slow_network().repeat_until_shared(&[SELECT_ITEM], |db| {
        let mut calls = QueuedCalls::start(db, 4, read_item);
        let is_in_flight = calls.release_until_claimed();
        db.close();
        let results = calls.join();
        assert_error_kind(read_item(db, 1), ErrorKind::Closed);
        let is_shared = is_in_flight && get_sharing_counts(db) == (4, 1, 0);
        assert!(!is_shared || results.iter().all(Result::is_ok), "{results:?}");
        is_shared
    });
}

#[test]
fn close_during_batch_that_falls_back_rejects_its_waiters() {
    let fixture = SharingFixture::with_slow_network();
    fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
        let mut calls = QueuedCalls::start(db, 4, read_item);
        let is_in_flight = calls.release_until_claimed();
        db.close();
        fixture.proxy.close_all();
        let kinds: Vec<_> = calls.join().into_iter().map(|r| r.err().map(|e| e.kind())).collect();
        assert!(kinds.iter().flatten().all(|kind| *kind == ErrorKind::Closed), "{kinds:?}");
        is_in_flight && get_sharing_counts(db) == (0, 0, 1) && kinds.iter().all(Option::is_some)
    });
}
