//! Clients that share backends never see each other's statements.

use std::sync::LazyLock;
use std::time::Duration;
use std::{env, process, thread};

use millpond::{Db, ErrorKind, Executor};

use super::encoded::Encoded;
use super::{ALL_MODES, PgBouncerFixture, config_with_long_grace_period};
use crate::assertions::{LONG_TIMEOUT, assert_error_contains, assert_error_kind};
use test_support::{FaultProxy, PoolMode, run_in_subprocess};

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE TYPE reading AS (level positive, mood mood);
    CREATE TABLE entries (client int, n int)";

const PROCESS_COUNT: usize = 3;
const THREAD_COUNT: i32 = 2;
const ROUND_COUNT: i32 = 40;

/// Runs a statement whose types are the same for all clients, but whose SQL and result differ.
fn assert_sum_query(db: &mut impl Executor, client: i32, n: i32) {
    let sum: i32 = db.query_scalar(&format!("SELECT $1 + {client}"), &[&n]).unwrap();
    assert_eq!(sum, n + client);
}

fn assert_custom_type_query(db: &mut impl Executor, n: i32) {
    let sql =
        "SELECT $2::mood, ARRAY[$1::int, 2], ARRAY[($1, 'calm')::reading], ARRAY[$1::positive]";
    let row = db.query_one(sql, &[&n, &Encoded(b"cross".into())]).unwrap();
    assert_eq!(row.get::<_, Encoded>(0).0, b"cross");
    assert_eq!(row.get::<_, Vec<i32>>(1), [n, 2]);
    assert!(row.get::<_, Vec<Encoded>>(2)[0].0.ends_with(b"calm"));
    assert_eq!(row.get::<_, Vec<Encoded>>(3)[0].0, n.to_be_bytes());
    let names: Vec<&str> = row.columns().iter().map(|column| column.type_().name()).collect();
    assert_eq!(names, ["mood", "_int4", "_reading", "_positive"]);
}

fn run_client_workload(client: i32, db: &Db, has_transactions: bool) {
    for n in 1..=ROUND_COUNT {
        assert_sum_query(&mut &*db, client, n);
        assert_custom_type_query(&mut &*db, n);

        let mut conn = db.conn().unwrap();
        let product =
            conn.client().prepare(&format!("SELECT $1 * -{client}, 'calm'::mood")).unwrap();
        for factor in [n, 2] {
            let row = conn.client().query_one(&product, &[&factor]).unwrap();
            assert_eq!(row.get::<_, i32>(0), factor * -client);
        }
        drop(conn);

        let insert = "INSERT INTO entries VALUES ($1, $2)";
        if has_transactions {
            let mut tx = db.begin().unwrap();
            tx.execute(insert, &[&client, &n]).unwrap();
            assert_sum_query(&mut tx, client, n);
            tx.begin().unwrap().client().execute(insert, &[&client, &-n]).unwrap();
            tx.commit().unwrap();
        } else {
            db.execute(insert, &[&client, &n]).unwrap();
        }

        if n % 20 == 0 {
            let mut conn = db.conn().unwrap();
            conn.set_deadline(Some(std::time::Instant::now() + Duration::from_millis(50)));
            assert_error_kind(conn.execute("SELECT pg_sleep(60)", &[]), ErrorKind::Timeout);
        }
    }
    let sql = "SELECT array_agg(n ORDER BY n) FROM entries WHERE client = $1";
    assert_eq!(
        db.query_scalar::<Vec<i32>>(sql, &[&client]).unwrap(),
        Vec::from_iter(1..=ROUND_COUNT)
    );
}

/// All processes generate the same statement names, so a name sent to a backend would collide.
fn run_workload_in_processes(mode: PoolMode) {
    let fixture = LazyLock::new(|| {
        let fixture = PgBouncerFixture::new(mode);
        fixture.server.execute(SCHEMA);
        fixture
    });
    let run_child = || {
        run_in_subprocess(
            |child| _ = child.env("POOLER_URL", fixture.url()),
            || {
                let db =
                    &Db::open_with(config_with_long_grace_period(&env::var("POOLER_URL").unwrap()))
                        .unwrap();
                thread::scope(|scope| {
                    for thread in 0..THREAD_COUNT {
                        let client = process::id() as i32 * THREAD_COUNT + thread;
                        scope.spawn(move || {
                            run_client_workload(client, db, mode != PoolMode::Statement)
                        });
                    }
                });
            },
        );
    };
    let child_count = if env::var_os("POOLER_URL").is_some() { 1 } else { PROCESS_COUNT };
    // `run_in_subprocess` reads the test's path from the name of the calling thread.
    let test_path = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for _ in 0..child_count {
            thread::Builder::new().name(test_path.clone()).spawn_scoped(scope, run_child).unwrap();
        }
    });
}

#[test]
fn concurrent_processes_get_correct_results_in_session_mode() {
    run_workload_in_processes(PoolMode::Session);
}

#[test]
fn concurrent_processes_get_correct_results_in_transaction_mode() {
    run_workload_in_processes(PoolMode::Transaction);
}

#[test]
fn concurrent_processes_get_correct_results_in_statement_mode() {
    run_workload_in_processes(PoolMode::Statement);
}

#[test]
fn no_named_statement_remains_on_shared_backend() {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute(SCHEMA);
    let db = fixture.open_db();
    let mut conn = db.conn().unwrap();
    assert_custom_type_query(&mut conn, 1);
    let _kept = conn.client().prepare("SELECT $1::reading").unwrap();
    assert_eq!(db.execute("TABLE pg_prepared_statements", &[]).unwrap(), 0);
}

#[test]
fn large_result_with_uncached_type_does_not_block_on_type_lookup() {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute(SCHEMA);
    let sql = "SELECT 'calm'::mood FROM generate_series(1, 20000)";
    assert_eq!(fixture.open_db().with_timeout(LONG_TIMEOUT).query(sql, &[]).unwrap().len(), 20_000);
}

#[test]
fn driver_portals_work_inside_transaction() {
    let fixture = PgBouncerFixture::with_single_backend();
    let mut conn = fixture.open_db().conn().unwrap();
    let mut tx = conn.client().transaction().unwrap();
    let [low, high] =
        [1, 101].map(|n| tx.bind("SELECT generate_series($1::int, 200)", &[&n]).unwrap());
    let mut next = |portal| tx.query_portal(portal, 1).unwrap()[0].get::<_, i32>(0);
    assert_eq!([&low, &high, &low, &high].map(&mut next), [1, 101, 2, 102]);
    drop(low);
    tx.commit().unwrap();
    drop(high);
    assert_sum_query(&mut conn, 1, 2);
}

#[test]
fn cached_statement_takes_one_round_trip() {
    for mode in ALL_MODES {
        let fixture = PgBouncerFixture::new(mode);
        fixture.server.execute(SCHEMA);
        let proxy = FaultProxy::start(fixture.pgbouncer.port());
        let mut db = Db::open(&fixture.server.url_via_proxy(&proxy)).unwrap();
        assert_custom_type_query(&mut db, 1);
        let before = proxy.round_trip_count();
        (1..=10).for_each(|n| assert_custom_type_query(&mut db, n));
        assert_eq!(proxy.round_trip_count() - before, 10, "{mode:?}");
    }
}

#[test]
fn terminated_backend_fails_only_running_call() {
    let fixture = PgBouncerFixture::with_single_backend();
    let mut db = fixture.open_db();
    assert_sum_query(&mut db, 1, 2);
    let killed = db.execute("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)", &[]);
    assert_error_contains(killed, ErrorKind::ConnectionLost, &["terminating connection"]);
    assert_sum_query(&mut db, 1, 2);
}
