//! Each caller receives its own rows, on every route and through every query method.

use std::thread;

use millpond::{Db, Reset};
use test_support::{TestDb, wait_until};

use super::fixture::{
    DIVIDE, QueuedCalls, SCHEMA, SELECT_ITEM, SharingFixture, get_sharing_counts, open_warm_db,
    queue_item_reads, read_item, repeat_until_shared,
};
use crate::connecting::servers::{SECURE, tcp_connection_string, verify_full_parameters};
use crate::endpoint::Endpoint;
use crate::faults::calls::check_cases;

const SELECT_RANGE: &str = "SELECT id, value::numeric FROM items WHERE id < $1 ORDER BY id";
const MIXED_STATEMENTS: [&str; 3] = [SELECT_ITEM, DIVIDE, SELECT_RANGE];

/// Queues three statements through six methods. Returns whether all were answered in batches.
fn run_mixed_reads(db: &Db) -> bool {
    let stmt = db.prepare(SELECT_ITEM).unwrap();
    for _ in 0..3 {
        db.query(&stmt, &[&1]).unwrap();
    }
    let read = move |db: &Db, id: i32| match id % 6 {
        0 => assert_eq!(db.execute(SELECT_RANGE, &[&id]).unwrap(), id as u64),
        1 => {
            // A `String` needs the text format, unlike the other calls of this statement.
            let rows = db.query_as::<(i32, String)>(SELECT_RANGE, &[&id]).unwrap();
            assert_eq!(rows, (0..id).map(|id| (id, (id * 7).to_string())).collect::<Vec<_>>());
        }
        2 => assert_eq!(db.query_one(&stmt, &[&id]).unwrap().get::<_, i32>(0), id * 7),
        3 => assert!(db.query_opt(SELECT_ITEM, &[&-id]).unwrap().is_none()),
        4 => assert_eq!(db.query(DIVIDE, &[&id]).unwrap()[0].get::<_, i32>(0), 5040 / id),
        _ => read_item(db, id).unwrap(),
    };
    QueuedCalls::start(db, 12, read).join();
    get_sharing_counts(db).0 == 12
}

#[test]
fn mixed_reads_in_one_batch_return_their_own_rows() {
    check_cases(Endpoint::ALL, |endpoint| {
        SharingFixture::new(endpoint).repeat_until_shared(&MIXED_STATEMENTS, run_mixed_reads);
    });
}

#[test]
fn mixed_reads_over_tls_return_their_own_rows() {
    let server = TestDb::on(&SECURE);
    server.execute(SCHEMA);
    let parameters = format!("dbname={} {}", server.name(), verify_full_parameters());
    let config = tcp_connection_string(&SECURE, &parameters).parse().unwrap();
    repeat_until_shared(&config, &MIXED_STATEMENTS, run_mixed_reads);
}

#[test]
fn mixed_reads_with_evictions_or_resets_return_their_own_rows() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    let config = || fixture.config.clone();
    for config in [config().statement_cache_capacity(1), config().reset(Reset::Always)] {
        repeat_until_shared(&config, &MIXED_STATEMENTS, run_mixed_reads);
    }
}

#[test]
fn queued_reads_take_one_round_trip() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.repeat_until_shared(&[SELECT_ITEM], |db| {
        let calls = queue_item_reads(db, 8);
        let initial_count = fixture.proxy.round_trip_count();
        calls.join();
        get_sharing_counts(db) == (8, 1, 0) && fixture.proxy.round_trip_count() == initial_count + 1
    });
}

#[test]
fn reads_with_sharing_disabled_run_alone() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    let db = open_warm_db(&fixture.config.clone().share_reads(false), &[SELECT_ITEM]);
    let calls = queue_item_reads(&db, 8);
    let initial_count = fixture.proxy.round_trip_count();
    calls.join();
    assert_eq!(get_sharing_counts(&db), (0, 0, 0));
    assert!(fixture.proxy.round_trip_count() >= initial_count + 8);
}

#[test]
fn reads_in_one_batch_see_same_now_that_follows_their_start() {
    const SELECT_NOW: &str = "SELECT now()::text, $1::int";
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.repeat_until_shared(&[SELECT_NOW], |db| {
        let calls = QueuedCalls::start(db, 4, |db, id| {
            db.query_one_as::<(String, i32)>(SELECT_NOW, &[&id]).unwrap().0
        });
        let queued_at: String = fixture.server.query_scalar("SELECT now()::text");
        let times = calls.join();
        let is_later = format!("SELECT '{}'::timestamptz > '{queued_at}'", times[1]);
        assert!(fixture.server.query_scalar::<bool>(&is_later));
        let is_shared = get_sharing_counts(db) == (4, 1, 0);
        assert!(!is_shared || times.iter().all(|time| *time == times[0]), "{times:?}");
        is_shared
    });
}

#[test]
fn read_after_own_write_under_saturation_sees_that_write() {
    check_cases(Endpoint::ALL, |endpoint| {
        let fixture = SharingFixture::new(endpoint);
        // With this level, all reads of a batch use the snapshot of the first.
        let name = fixture.server.name();
        fixture.server.execute(&format!(
            "ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'"
        ));
        let (mut round, mut shared_count) = (0, 0);
        wait_until("100 reads have been shared", || {
            let db = open_warm_db(&fixture.config, &[SELECT_ITEM]);
            db.set_max_open_conns(2);
            round += 1;
            let write_and_read = |id: i32| {
                for value in (0..10).map(|step| round * 10_000 + id * 100 + step) {
                    db.execute("UPDATE items SET value = $2 WHERE id = $1", &[&id, &value])
                        .unwrap();
                    assert_eq!(db.query_scalar::<i32>(SELECT_ITEM, &[&id]).unwrap(), value);
                }
            };
            thread::scope(|scope| {
                (0..16).for_each(|id| _ = scope.spawn(move || write_and_read(id)))
            });
            shared_count += db.metrics().shared_statements;
            shared_count >= 100
        });
    });
}
