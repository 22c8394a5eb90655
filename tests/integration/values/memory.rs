//! Memory use with results and deferred statements that exceed `MAX_MEMORY_GROWTH`.

use millpond::Db;
use test_support::process::{peak_resident_bytes, resident_bytes};
use test_support::{TestDb, run_in_subprocess};

use crate::endpoint::Endpoint;

/// Each row has 1 kB.
const ROW_COUNT: usize = 40_000;
const MAX_MEMORY_GROWTH: usize = 12 << 20;

fn assert_constant_memory(endpoint: Endpoint) {
    let mut servers = None;
    let pass_url = |child: &mut std::process::Command| {
        let server = TestDb::new();
        let (_, pgbouncer) = endpoint.start(&server);
        let url = pgbouncer.as_ref().map_or_else(|| server.url(), |p| p.url(server.name()));
        child.env("DATABASE_URL", url);
        servers = Some((pgbouncer, server));
    };
    run_in_subprocess(pass_url, || {
        let db = Db::open(&std::env::var("DATABASE_URL").unwrap()).unwrap();
        db.batch_execute("CREATE UNLOGGED TABLE items (name text)").unwrap();
        let initial_bytes = resident_bytes();
        let assert_call = |call: &str, row_count: usize| {
            assert_eq!(row_count, ROW_COUNT, "{call}");
            let growth = peak_resident_bytes().saturating_sub(initial_bytes);
            assert!(growth < MAX_MEMORY_GROWTH, "{call} took {growth} bytes");
        };

        let (mut tx, name) = (db.begin().unwrap(), "x".repeat(1000));
        for _ in 0..ROW_COUNT {
            tx.execute_deferred("INSERT INTO items VALUES ($1)", &[&name]).unwrap();
        }
        tx.commit().unwrap();
        assert_call("execute_deferred", db.execute("TABLE items", &[]).unwrap() as usize);

        let (mut rows, mut row_count) = (db.query_iter("TABLE items", &[]).unwrap(), 0);
        while let Some(row) = rows.next_row().unwrap() {
            row_count += usize::from(row.get::<&str>(0).unwrap() == name);
        }
        assert_call("query_iter", row_count);

        let mapped = db.query_iter_as::<(String,)>("TABLE items", &[]).unwrap();
        assert_call(
            "query_iter_as",
            mapped.map(Result::unwrap).filter(|row| row.0 == name).count(),
        );

        let (mut tx, mut row_count) = (db.begin().unwrap(), 0);
        let mut cursor = tx.open_cursor::<(String,)>("TABLE items", &[]).unwrap();
        while let Some(batch) = cursor.fetch(&mut tx, 500).unwrap() {
            row_count += batch.len();
        }
        assert_call("open_cursor", row_count);
    });
}

#[test]
fn streams_and_deferred_statements_use_constant_memory() {
    assert_constant_memory(Endpoint::Direct);
}

#[test]
fn streams_and_deferred_statements_through_pgbouncer_use_constant_memory() {
    assert_constant_memory(Endpoint::PgBouncer);
}
