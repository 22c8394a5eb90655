//! Keeping the caches current costs no round trips.

use std::thread;

use millpond::Db;

use super::fixture::{CacheFixture, SCHEMA_CHECK_INTERVAL, for_each_endpoint};
use crate::endpoint::Endpoint;

const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('sad');
    CREATE TABLE items AS SELECT 1 AS id, 'sad'::mood AS mood";

const STATEMENTS: [&str; 3] = [
    "SELECT id FROM items WHERE id = $1",
    "SELECT mood FROM items WHERE id = $1",
    "UPDATE items SET id = id WHERE id = $1",
];

/// Opens a pool of `connection_count` connections, and runs `STATEMENTS` once.
fn open_db_with_cached_statements(fixture: &CacheFixture, connection_count: usize) -> Db {
    let db = fixture.open_db(connection_count);
    count_statement_round_trips(fixture, &db);
    db
}

fn count_statement_round_trips(fixture: &CacheFixture, db: &Db) -> [usize; 3] {
    STATEMENTS.map(|sql| fixture.count_round_trips(|| db.query(sql, &[&1])))
}

#[test]
fn cached_statement_after_idle_period_takes_one_round_trip() {
    for_each_endpoint(SCHEMA, |fixture| {
        // Only the first call after the idle period checks the schema, so each has its own pool.
        let dbs = STATEMENTS.map(|_| open_db_with_cached_statements(fixture, 1));
        thread::sleep(SCHEMA_CHECK_INTERVAL);
        for (db, sql) in dbs.iter().zip(STATEMENTS) {
            assert_eq!(fixture.count_round_trips(|| db.query(sql, &[&1])), 1, "{sql}");
        }
    });
}

#[test]
fn cached_statement_on_new_connection_takes_one_round_trip() {
    for_each_endpoint(SCHEMA, |fixture| {
        let db = open_db_with_cached_statements(fixture, 2);
        let _held = db.conn().unwrap();
        drop(db.conn().unwrap());
        assert_eq!(db.metrics().dials, 2);
        assert_eq!(count_statement_round_trips(fixture, &db), [1; 3]);
    });
}

#[test]
fn new_sql_without_parameters_takes_one_round_trip() {
    for_each_endpoint(SCHEMA, |fixture| {
        let db = fixture.open_db(1);
        db.ping().unwrap();
        for id in 0..3 {
            let select = format!("SELECT id FROM items WHERE id = {id}");
            let update = format!("UPDATE items SET id = id WHERE id = {id}");
            let returning = format!("{update} RETURNING id");
            assert_eq!(fixture.count_round_trips(|| db.query(&select, &[])), 1, "{select}");
            assert_eq!(fixture.count_round_trips(|| db.execute(&update, &[])), 1, "{update}");
            assert_eq!(fixture.count_round_trips(|| db.query(&returning, &[])), 1, "{returning}");
        }
    });
}

#[test]
fn idle_pool_sends_nothing() {
    for_each_endpoint(SCHEMA, |fixture| {
        let db = open_db_with_cached_statements(fixture, 1);
        fixture.proxy.start_recording();
        thread::sleep(2 * SCHEMA_CHECK_INTERVAL);
        assert_eq!(fixture.proxy.recorded_bytes(), b"");
        assert_eq!(db.stats().open_connections, 1);
    });
}

#[test]
fn temporary_table_of_other_lease_adds_no_round_trip() {
    let fixture = CacheFixture::new(Endpoint::Direct, SCHEMA);
    let db = fixture.open_db(2);
    let mut other = db.conn().unwrap();
    count_statement_round_trips(&fixture, &db);
    for create in [
        "CREATE TEMP TABLE scratch (id int PRIMARY KEY)",
        "SELECT run_sql('CREATE TEMP TABLE items (label text)')",
    ] {
        other.execute(create, &[]).unwrap();
        assert_eq!(count_statement_round_trips(&fixture, &db), [1; 3], "{create}");
    }
    thread::sleep(SCHEMA_CHECK_INTERVAL);
    assert_eq!(count_statement_round_trips(&fixture, &db), [1; 3], "with a schema check");
    drop(other);
    assert_eq!(count_statement_round_trips(&fixture, &db), [1; 3], "after the reset");
}
