//! A broken connection, a panic or a schema change leaves no waiter blocked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use millpond::postgres::types::{FromSql, Type};
use millpond::{Db, Event};

use super::fixture::{
    QueuedCalls, SELECT_ITEM, SELECT_LOCKED_ITEM, SharingFixture, get_sharing_counts,
    queue_item_reads, read_item,
};
use crate::assertions::assert_completes_within;
use crate::endpoint::Endpoint;
use crate::faults::calls::check_cases;

#[test]
fn connection_closed_during_batch_fails_no_caller() {
    check_cases(Endpoint::ALL, |endpoint| {
        let fixture = SharingFixture::new(endpoint);
        fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
            let calls = queue_item_reads(db, 5);
            fixture.proxy.close_on_next_response();
            calls.join();
            assert_eq!(db.metrics().broken_connections, 1);
            get_sharing_counts(db) == (0, 0, 1)
        });
    });
}

#[test]
fn backend_terminated_before_batch_fails_no_caller() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
        let calls = queue_item_reads(db, 5);
        assert!(fixture.server.terminate_backends() > 0);
        calls.join();
        get_sharing_counts(db) == (0, 0, 1)
    });
}

#[test]
fn frozen_connection_returns_waiters_to_queue_after_time_budget() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
        let mut calls = queue_item_reads(db, 5);
        fixture.proxy.pause_existing();
        calls.release();
        // The second connection is opened only for a waiter that is queued again.
        let is_claimed = (0..100).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            db.metrics().waiting == 0
        });
        db.set_max_open_conns(2);
        assert_completes_within(Duration::ZERO, || {
            (1..5).for_each(|index| calls.wait_until_finished(index));
        });
        fixture.proxy.resume();
        calls.join();
        is_claimed && get_sharing_counts(db) == (0, 0, 1)
    });
}

struct PanickingValue;

impl FromSql<'_> for PanickingValue {
    fn from_sql(_: &Type, _: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        panic!("from_sql panics for this test");
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

#[test]
fn panics_in_sending_thread_fail_no_other_caller() {
    SharingFixture::new(Endpoint::Direct).repeat_until_shared(&[SELECT_ITEM], |db| {
        db.set_event_hook(|event| assert!(!matches!(event, Event::Released { .. })));
        let read = |db: &Db, id: i32| {
            if id > 0 {
                return read_item(db, id).unwrap();
            }
            let decode = || db.query_one(SELECT_ITEM, &[&id]).unwrap().get::<_, PanickingValue>(0);
            assert!(catch_unwind(AssertUnwindSafe(decode)).is_err());
        };
        QueuedCalls::start(db, 4, read).join();
        assert_eq!(db.stats().in_use, 0);
        get_sharing_counts(db) == (4, 1, 0)
    });
}

#[test]
fn column_type_changed_while_reads_are_queued_returns_new_type() {
    check_cases(Endpoint::ALL, |endpoint| {
        let fixture = SharingFixture::new(endpoint);
        let set_column_type = |name: &str| {
            fixture.server.execute(&format!("ALTER TABLE locked_items ALTER value TYPE {name}"));
        };
        fixture.repeat_until_shared(&[SELECT_LOCKED_ITEM], |db| {
            let calls = QueuedCalls::start(db, 4, |db, id| {
                let value = db.query_scalar::<f64>(SELECT_LOCKED_ITEM, &[&id]).unwrap();
                assert_eq!(value, f64::from(id * 7));
            });
            // The size is the same, so a stale description would decode a wrong value.
            set_column_type("float4");
            calls.join();
            set_column_type("int");
            get_sharing_counts(db) == (0, 0, 1)
        });
    });
}
