//! A cached statement follows the cursors, settings and temporary tables of its session.

use std::collections::HashSet;

use millpond::{Db, Executor, Result, Tx, TxOptions};

use super::fixture::{Api, CacheFixture, for_each_case, for_each_endpoint};
use crate::dynamic_values::format_rows;
use crate::endpoint::Endpoint;

/// Two select lists with the same types, and their formatted rows.
const SWAPPED_COLUMNS: [(&str, &str); 2] =
    [("1 AS id, 500 AS cents", "id=1 cents=500"), ("500 AS cents, 1 AS id", "cents=500 id=1")];

fn query_formatted(executor: &mut impl Executor, sql: &str) -> Result<String> {
    Ok(format_rows(&executor.query(sql, &[])?))
}

#[test]
fn fetch_from_redeclared_cursor_uses_new_columns() {
    for_each_endpoint("", |fixture| {
        let db = fixture.open_db(1);
        for (columns, expected) in SWAPPED_COLUMNS.repeat(2) {
            let mut tx = db.begin().unwrap();
            tx.execute(&format!("DECLARE c CURSOR FOR SELECT {columns}"), &[]).unwrap();
            assert_eq!(query_formatted(&mut tx, "FETCH 1 FROM c").unwrap(), expected);
            tx.commit().unwrap();
        }
    });
}

#[test]
fn pipelined_fetch_from_cursor_opened_by_function_uses_new_columns() {
    let schema = "CREATE FUNCTION open_cursor(query text) RETURNS void LANGUAGE plpgsql
        AS $$ DECLARE c refcursor = 'c'; BEGIN OPEN c FOR EXECUTE query; END $$";
    for_each_endpoint(schema, |fixture| {
        let db = fixture.open_db(1);
        for (columns, expected) in SWAPPED_COLUMNS.repeat(2) {
            let mut tx = db.begin().unwrap();
            tx.execute("SELECT open_cursor($1)", &[&format!("SELECT {columns}")]).unwrap();
            let outcomes = tx.pipeline(&[("FETCH 1 FROM c", &[])]).unwrap();
            assert_eq!(format_rows(&outcomes[0].rows), expected);
        }
    });
}

#[test]
fn execute_of_reprepared_statement_uses_new_columns() {
    let fixture = CacheFixture::new(Endpoint::Direct, "");
    let mut conn = fixture.open_db(1).conn().unwrap();
    for (columns, expected) in SWAPPED_COLUMNS.repeat(2) {
        conn.batch_execute(&format!("PREPARE lookup AS SELECT {columns}")).unwrap();
        assert_eq!(query_formatted(&mut conn, "EXECUTE lookup").unwrap(), expected);
        conn.batch_execute("DEALLOCATE lookup").unwrap();
    }
}

#[test]
fn now_literal_is_evaluated_on_each_call() {
    for_each_endpoint("CREATE TABLE events (at timestamptz)", |fixture| {
        let db = fixture.open_db(1);
        let statements = [
            "INSERT INTO events VALUES ('now') RETURNING at::text",
            "SELECT ' NOW '::timestamptz::text",
            "SELECT $$now$$::timestamp::text",
            r"SELECT E'n\x6fw'::timestamptz::text",
            "SELECT 'no'\n'w'::timestamptz::text",
            "SELECT '{now}'::timestamptz[]::text",
            "SELECT '[now,)'::tstzrange::text",
        ];
        for_each_case(statements, |sql| {
            for api in Api::ALL {
                let values: HashSet<_> = (0..3).map(|_| api.query(&db, sql).unwrap()).collect();
                assert_eq!(values.len(), 3, "{api:?}: {values:?}");
            }
        });
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SettingPath {
    TxOption,
    SetLocal,
    LocalFunction,
    SessionFunction,
    Client,
    /// `SET` on a `Conn`, which PgBouncer does not support.
    Set,
}

impl SettingPath {
    /// Runs `sql` in a new lease, after setting `name` to `value`.
    fn query_with_setting(self, db: &Db, (name, value): (&str, &str), sql: &str) -> Result<String> {
        let (set, set_local) =
            (format!("SET {name} = '{value}'"), format!("SET LOCAL {name} = '{value}'"));
        let mut conn;
        let mut tx: Tx<'_> = match self {
            SettingPath::TxOption => db.begin_with(TxOptions::new().set_local(name, value))?,
            SettingPath::Set => {
                conn = db.conn()?;
                conn.batch_execute(&set)?;
                return query_formatted(&mut conn, sql);
            }
            _ => db.begin()?,
        };
        match self {
            SettingPath::SetLocal => tx.batch_execute(&set_local)?,
            SettingPath::LocalFunction => {
                drop(tx.query("SELECT public.run_sql($1)", &[&set_local])?)
            }
            SettingPath::SessionFunction => drop(tx.query("SELECT public.run_sql($1)", &[&set])?),
            SettingPath::Client => tx.client().batch_execute(&set_local)?,
            SettingPath::TxOption | SettingPath::Set => {}
        }
        let rows = query_formatted(&mut tx, sql)?;
        tx.commit().map(|()| rows)
    }
}

/// Asserts that `sql` returns the rows that belong to each value of the setting `name`, and the
/// rows of the first value, which must be equivalent to the default, in a lease that sets nothing.
fn assert_follows_setting(schema: &str, sql: &str, name: &str, cases: [(&str, &str); 2]) {
    use SettingPath::{Client, LocalFunction, SessionFunction, Set, SetLocal, TxOption};
    for_each_endpoint(schema, |fixture| {
        // A session setting is last, so that a leak to a PgBouncer backend fails no other case.
        let paths = [TxOption, SetLocal, LocalFunction, Client, Set, SessionFunction].into_iter();
        for_each_case(
            paths.filter(|&path| path != Set || fixture.endpoint == Endpoint::Direct),
            |path| {
                let db = fixture.open_db(1);
                for (value, expected) in cases.repeat(2) {
                    assert_eq!(path.query_with_setting(&db, (name, value), sql).unwrap(), expected);
                    assert_eq!(Api::Db.query(&db, sql).unwrap(), cases[0].1, "with the default");
                }
            },
        );
    });
}

#[test]
fn timestamp_literal_follows_time_zone() {
    assert_follows_setting(
        "CREATE TABLE events AS SELECT timestamptz '2023-12-31 20:00 UTC' AS at",
        "SELECT count(*) FROM events WHERE at >= '2024-01-01'",
        "TimeZone",
        [("UTC", "count=0"), ("Asia/Tokyo", "count=1")],
    );
}

#[test]
fn date_literal_follows_date_style() {
    let sql = "SELECT extract(month FROM date '01/02/2024')::int AS month";
    assert_follows_setting(
        "",
        sql,
        "DateStyle",
        [("ISO, MDY", "month=1"), ("ISO, DMY", "month=2")],
    );
}

#[test]
fn interval_literal_follows_interval_style() {
    let sql = "SELECT extract(hour FROM interval '-1 2:00:00')::int AS hour";
    let cases = [("postgres", "hour=2"), ("sql_standard", "hour=-2")];
    assert_follows_setting("", sql, "IntervalStyle", cases);
}

#[test]
fn null_comparison_follows_transform_null_equals() {
    let cases = [("off", "is_equal=NULL"), ("on", "is_equal=false")];
    assert_follows_setting("", "SELECT 1 = NULL AS is_equal", "transform_null_equals", cases);
}

#[test]
fn result_columns_follow_search_path() {
    assert_follows_setting(
        "CREATE TABLE app.items AS SELECT 1 AS id, 500 AS cents;
         CREATE TABLE public.items AS SELECT 'a' AS label",
        "SELECT * FROM items",
        "search_path",
        [("app", "id=1 cents=500"), ("public", "label='a'")],
    );
}

#[test]
fn parameter_types_follow_search_path() {
    let schema =
        "CREATE TABLE app.events (at timestamp); CREATE TABLE public.events (at timestamptz)";
    let sql = "INSERT INTO events VALUES ($1) RETURNING extract(epoch FROM at)::int8";
    for_each_endpoint(schema, |fixture| {
        let db = fixture.open_db(1);
        for search_path in ["app", "public"].repeat(2) {
            let mut tx = db.begin().unwrap();
            let set_local = format!("SET LOCAL search_path = {search_path}");
            tx.execute("SELECT public.run_sql($1)", &[&set_local]).unwrap();
            let epoch: i64 = tx.query_scalar(sql, &[&std::time::UNIX_EPOCH]).unwrap();
            assert_eq!(epoch, 0, "search_path = {search_path}");
        }
    });
}

#[test]
fn temporary_table_created_by_function_shadows_table_only_in_its_lease() {
    let sql = "SELECT * FROM orders";
    for_each_endpoint("CREATE TABLE orders AS SELECT 1 AS id", |fixture| {
        let db = fixture.open_db(2);
        // The first temporary table of a backend also changes its search path, so repeat each.
        for (columns, expected) in [("2 AS id", "id=2"), SWAPPED_COLUMNS[1]].repeat(2) {
            Api::Db.assert_rows(&db, sql, "id=1");
            let mut tx = db.begin().unwrap();
            assert_eq!(query_formatted(&mut tx, sql).unwrap(), "id=1");
            let create = format!("CREATE TEMP TABLE orders AS SELECT {columns}");
            tx.execute("SELECT run_sql($1)", &[&create]).unwrap();
            assert_eq!(query_formatted(&mut tx, sql).unwrap(), expected);
            assert_eq!(Api::Db.query(&db, sql).unwrap(), "id=1");
            tx.commit().unwrap();
        }
        Api::Db.assert_rows(&db, sql, "id=1");
    });
}
