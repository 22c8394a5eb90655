//! Generic plans and outdated plans.

use millpond::{Result, TxOptions};

use super::fixture::{CacheFixture, for_each_endpoint};
use crate::dynamic_values::format_rows;
use crate::endpoint::Endpoint;

#[test]
fn slow_generic_plan_is_abandoned_after_few_calls() {
    let fixture = CacheFixture::new(
        Endpoint::Direct,
        "CREATE TABLE jobs WITH (autovacuum_enabled = off)
             AS SELECT id, 1 AS state FROM generate_series(1, 500000) id;
         CREATE INDEX ON jobs (state); ANALYZE jobs",
    );
    let db = fixture.open_db(1);
    let sql = "SELECT id FROM jobs WHERE state = $1 LIMIT 1";
    (0..8).for_each(|_| assert_eq!(db.query(sql, &[&1]).unwrap().len(), 1));

    // The generic plan scans the whole table, and a custom plan uses the index.
    let mut tx = db.begin().unwrap();
    let count_scans = "SELECT pg_stat_get_xact_numscans('jobs'::regclass)";
    let before: i64 = tx.query_scalar(count_scans, &[]).unwrap();
    (0..20).for_each(|_| assert!(tx.query(sql, &[&2]).unwrap().is_empty()));
    let scan_count = tx.query_scalar::<i64>(count_scans, &[]).unwrap() - before;
    assert!(scan_count <= 5, "{scan_count} of 20 calls scanned the table");
}

#[test]
fn transaction_with_retries_succeeds_after_stale_plan_in_second_statement() {
    let schema = "CREATE TABLE items AS SELECT 1 AS id; CREATE TABLE attempts (id int)";
    for_each_endpoint(schema, |fixture| {
        let db = fixture.open_db(1);
        let run_transaction = || -> Result<String> {
            db.transaction_with(TxOptions::new().retries(3), |tx| {
                tx.execute("INSERT INTO attempts VALUES (1)", &[])?;
                Ok(format_rows(&tx.query("SELECT * FROM items", &[])?))
            })
        };
        (0..2).for_each(|_| assert_eq!(run_transaction().unwrap(), "id=1"));
        fixture.server.execute("ALTER TABLE items ADD cents int DEFAULT 500");
        assert_eq!(run_transaction().unwrap(), "id=1 cents=500");
        assert_eq!(fixture.server.query_scalar::<i64>("SELECT count(*) FROM attempts"), 3);
    });
}
