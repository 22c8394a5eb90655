//! The return value and round-trip count of each query method.

use std::thread;

use millpond::postgres::error::SqlState;
use millpond::postgres::types::ToSql;
use millpond::{AdvisoryLock, Cancel, Conn, Db, Error, ErrorKind, Stmt, Tx, TxOptions};

use super::fixture::{Fixture, INSERT, for_each_executor, insert_id, read_ids};
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};

#[test]
fn handles_are_send_and_result_is_pointer_sized() {
    fn assert_send_sync<T: Send + Sync + std::fmt::Debug + 'static>() {}
    fn assert_send<T: Send + std::fmt::Debug>() {}
    let _ = [
        assert_send_sync::<Db>,
        assert_send_sync::<Stmt>,
        assert_send_sync::<Error>,
        assert_send_sync::<Cancel>,
        assert_send_sync::<TxOptions>,
    ];
    let _ = [assert_send::<Conn>, assert_send::<Tx<'static>>, assert_send::<AdvisoryLock<'static>>];
    assert_eq!(size_of::<millpond::Result<()>>(), size_of::<usize>());
}

#[test]
fn execute_returns_affected_row_count() {
    for_each_executor!(|db, _| {
        assert_eq!(db.execute(INSERT, &[&1, &"one"]).unwrap(), 1);
        assert_eq!(db.execute("INSERT INTO items SELECT generate_series(2, 5)", &[]).unwrap(), 4);
        assert_eq!(db.execute("UPDATE items SET name = '' WHERE id > $1", &[&2]).unwrap(), 3);
        assert_eq!(db.execute("DELETE FROM items WHERE id = 9", &[]).unwrap(), 0);
        assert_eq!(db.execute("SELECT * FROM items", &[]).unwrap(), 5);
        assert_eq!(db.execute("CREATE INDEX ON items (name)", &[]).unwrap(), 0);
    });
}

#[test]
fn query_returns_all_rows_in_order_with_column_names() {
    for_each_executor!(|db, _| {
        let sql = "SELECT n, repeat('x', 50) AS padding FROM generate_series(1, $1::int) n";
        for count in [0, 1, 5000] {
            let rows = db.query(sql, &[&count]).unwrap();
            assert!(rows.iter().map(|row| row.get::<_, i32>("n")).eq(1..=count));
        }
        assert!(db.query("INSERT INTO items VALUES (1)", &[]).unwrap().is_empty());
        assert!(db.query_one("SELECT", &[]).unwrap().is_empty());
    });
}

#[test]
fn single_row_methods_distinguish_no_rows_from_too_many() {
    for_each_executor!(|db, _| {
        let sql = "SELECT generate_series(1, $1::int)";
        assert_eq!(db.query_one(sql, &[&1]).unwrap().get::<_, i32>(0), 1);
        assert_eq!(db.query_opt(sql, &[&1]).unwrap().unwrap().get::<_, i32>(0), 1);
        assert_eq!(db.query_scalar::<i32>(sql, &[&1]).unwrap(), 1);

        assert!(db.query_opt(sql, &[&0]).unwrap().is_none());
        let error = assert_error_kind(db.query_one(sql, &[&0]), ErrorKind::NoRows);
        assert_contains(&error, &["no rows"]);
        let error = assert_error_kind(db.query_scalar::<i32>(sql, &[&0]), ErrorKind::NoRows);
        assert_contains(&error, &["no rows"]);

        for count in [2, 20_000] {
            let error = assert_error_kind(db.query_one(sql, &[&count]), ErrorKind::TooManyRows);
            assert_contains(&error, &["more than one"]);
            let error = assert_error_kind(db.query_opt(sql, &[&count]), ErrorKind::TooManyRows);
            assert_contains(&error, &["more than one"]);
        }
    });
}

#[test]
fn query_scalar_rejects_wrong_column_count_or_type() {
    for_each_executor!(|db, _| {
        let error =
            assert_error_kind(db.query_scalar::<i32>("SELECT 1, 2", &[]), ErrorKind::Conversion);
        assert_contains(&error, &["got 2"]);
        let error =
            assert_error_kind(db.query_scalar::<bool>("SELECT 1", &[]), ErrorKind::Conversion);
        assert_contains(&error, &["int4"]);
        let error = assert_error_kind(
            db.query_scalar::<i32>("SELECT NULL::int", &[]),
            ErrorKind::Conversion,
        );
        assert_contains(&error, &["NULL"]);
    });
}

#[test]
fn query_map_stops_at_first_closure_error() {
    for_each_executor!(|db, _| {
        let parse = |row: &millpond::postgres::Row| row.get::<_, &str>(0).parse::<u8>();
        assert_eq!(db.query_map("VALUES ('1'), ('2')", &[], parse).unwrap(), [1, 2]);
        let mapped = db.query_map("VALUES ('1'), ('x'), ('300')", &[], parse);
        let error = assert_error_kind(mapped, ErrorKind::Conversion);
        assert_contains(&error, &["invalid digit"]);
    });
}

#[test]
fn query_map_closure_can_query_single_connection_pool() {
    let Fixture { db, .. } = &Fixture::new();
    let doubled = db.query_map("VALUES (1), (2)", &[], |row| {
        db.query_scalar::<i32>("SELECT $1 * 2", &[&row.get::<_, i32>(0)])
    });
    assert_eq!(doubled.unwrap(), [2, 4]);
}

#[test]
fn failed_batch_execute_rolls_back_all_statements() {
    for_each_executor!(|db, fixture| {
        db.batch_execute("INSERT INTO items VALUES (1); SELECT 1; INSERT INTO items VALUES (2);")
            .unwrap();
        let script = "INSERT INTO items VALUES (3); SELECT 1 / 0";
        assert_sqlstate(
            fixture.run_with_savepoint(db, |db| db.batch_execute(script)),
            SqlState::DIVISION_BY_ZERO,
        );
        assert_eq!(read_ids(db), [1, 2]);
    });
}

#[test]
fn empty_sql_succeeds_without_effect() {
    for_each_executor!(|db, _| {
        for sql in ["", " ", ";", "-- a comment", "/* another */"] {
            assert_eq!(db.execute(sql, &[]).unwrap(), 0);
            assert!(db.query(sql, &[]).unwrap().is_empty());
            db.batch_execute(sql).unwrap();
            assert_eq!(db.execute_many(sql, [(), ()]).unwrap(), 0);
            assert_eq!(db.pipeline(&[(sql, &[]), ("SELECT 1", &[])]).unwrap()[1].count, 1);
        }
    });
}

#[test]
fn statement_accepts_at_most_65535_parameters() {
    for_each_executor!(|db, _| {
        let mut count_parameters = |count: usize| {
            let placeholders: Vec<String> =
                (1..=count).rev().map(|n| format!("${n}::int")).collect();
            let sql = format!("SELECT cardinality(ARRAY[{}])", placeholders.join(","));
            db.query_scalar::<i32>(&sql, &vec![&1 as &(dyn ToSql + Sync); count])
        };
        let error = assert_error_kind(count_parameters(65_536), ErrorKind::Usage);
        assert_contains(&error, &["65535 parameters"]);
        assert_eq!(count_parameters(65_535).unwrap(), 65_535);
    });
}

#[test]
fn prepare_validates_sql_without_executing() {
    for_each_executor!(|db, fixture| {
        let statement = db.prepare(INSERT).unwrap();
        assert_eq!(read_ids(db), [0; 0]);
        assert_eq!(
            fixture.count_round_trips(|| _ = db.execute(&statement, &[&1, &"a"]).unwrap()),
            1
        );
        assert_eq!(db.execute_many(&statement, [(2, "b")]).unwrap(), 1);
        assert_eq!(db.execute(&String::from(INSERT), &[&3, &"c"]).unwrap(), 1);

        db.batch_execute("DROP TABLE items").unwrap();
        assert_sqlstate(
            fixture.run_with_savepoint(db, |db| db.prepare(INSERT)),
            SqlState::UNDEFINED_TABLE,
        );
    });
}

#[test]
fn shared_stmt_is_described_once_per_pool() {
    let Fixture { db, .. } = &Fixture::new();
    let statement = db.prepare("SELECT $1 + 1, pg_backend_pid()").unwrap();
    db.set_max_open_conns(4);
    let conns: Vec<Conn> = (0..4).map(|_| db.conn().unwrap()).collect();
    thread::scope(|scope| {
        for mut conn in conns {
            let statement = &statement;
            scope.spawn(move || {
                assert_eq!(conn.query_one(statement, &[&0]).unwrap().get::<_, i32>(0), 1);
                drop(conn);
                for n in 0..50 {
                    assert_eq!(db.query_one(statement, &[&n]).unwrap().get::<_, i32>(0), n + 1);
                }
            });
        }
    });
    assert_eq!(db.metrics().cache_misses, 1);
}

#[test]
fn cached_statement_takes_one_round_trip() {
    for_each_executor!(|db, fixture| {
        let sql = "SELECT $1::int";
        let visit = |_| Ok::<_, Error>(());
        let round_trips = [
            fixture.count_cached_round_trips(|| db.ping().unwrap()),
            fixture.count_cached_round_trips(|| _ = db.execute("DELETE FROM items", &[]).unwrap()),
            fixture.count_cached_round_trips(|| _ = db.query(sql, &[&1]).unwrap()),
            fixture.count_cached_round_trips(|| _ = db.query_one(sql, &[&1]).unwrap()),
            fixture.count_cached_round_trips(|| _ = db.query_opt(sql, &[&1]).unwrap()),
            fixture.count_cached_round_trips(|| _ = db.query_scalar::<i32>(sql, &[&1]).unwrap()),
            fixture.count_cached_round_trips(|| db.for_each_row(sql, &[&1], visit).unwrap()),
            fixture.count_cached_round_trips(|| db.batch_execute("SELECT 1; SELECT 2").unwrap()),
        ];
        assert_eq!(round_trips, [1; 8]);
    });
}

#[test]
fn uncached_statement_takes_two_round_trips() {
    for_each_executor!(|db, fixture| {
        assert_eq!(fixture.count_round_trips(|| insert_id(db, 1)), 2);
    });
}
