//! Scalars, tuples and derived structs.

use millpond::ErrorKind;

use super::fixture::{TOKEN, count_rows, for_each_handle};
use crate::assertions::{assert_error_contains, assert_error_kind};

#[derive(Debug, PartialEq, millpond_derive::FromRow, millpond_derive::Params)]
struct Item {
    #[millpond(try_from = "i64")]
    id: u64,
    #[millpond(rename = "name")]
    label: Option<String>,
}

#[test]
fn insert_returning_int4_reads_as_i64() {
    for_each_handle(|executor| {
        let sql = "INSERT INTO items (name) VALUES ($1) RETURNING id";
        assert_eq!(executor.query_scalar::<i64>(sql, &[&"a"]).unwrap(), 1);
        let sql = "INSERT INTO items DEFAULT VALUES RETURNING id";
        assert_eq!(executor.query_scalar::<String>(sql, &[]).unwrap(), "2");
        assert_eq!(count_rows(executor, "items"), 2);
    });
}

#[test]
fn aggregates_and_other_types_read_as_numbers_and_strings() {
    for_each_handle(|executor| {
        let sql = format!(
            "SELECT sum(n::int8), avg(n), '{TOKEN}'::uuid, 'sad'::mood, interval '1 day', 1.50
             FROM generate_series(1, 4) n"
        );
        // The second execution uses the cached description.
        for _ in 0..2 {
            let row: (i64, f64, String, String, String, String) =
                executor.query_one_as(&sql, &[]).unwrap();
            assert_eq!(row, (10, 2.5, TOKEN.into(), "sad".into(), "1 day".into(), "1.50".into()));
        }
    });
}

#[test]
fn derived_struct_is_written_and_read_by_column_name() {
    for_each_handle(|executor| {
        let items = [Item { id: 1, label: Some("a".into()) }, Item { id: 2, label: None }];
        executor.execute_many("INSERT INTO items VALUES ($1, $2)", &items[..1]).unwrap();
        executor.copy_rows("items", &["id", "name"], &items[1..]).unwrap();

        let sql = "SELECT name, true AS extra, id FROM items WHERE id >= $1 ORDER BY id";
        assert_eq!(executor.query_as::<Item>(sql, &[&1]).unwrap(), items);
        assert_eq!(executor.query_one_as::<Item>(sql, &[&2]).unwrap(), items[1]);
        assert_eq!(executor.query_opt_as::<Item>(sql, &[&3]).unwrap(), None);
        let streamed = executor.query_iter_as::<Item>(sql, &[&1]).unwrap();
        assert_eq!(streamed.collect::<millpond::Result<Vec<_>>>().unwrap(), items);
        assert_error_kind(executor.query_one_as::<Item>(sql, &[&3]), ErrorKind::NoRows);
        assert_error_kind(executor.query_opt_as::<Item>(sql, &[&1]), ErrorKind::TooManyRows);
    });
}

#[test]
fn columns_that_can_never_map_fail_before_the_statement_runs() {
    for_each_handle(|executor| {
        let cases =
            [("id", "\"name\""), ("id, name, name", "\"name\""), ("true AS id, name", "\"id\"")];
        for (columns, expected) in cases {
            let sql = format!("INSERT INTO items DEFAULT VALUES RETURNING {columns}");
            let results = [
                executor.query_one_as::<Item>(&sql, &[]).map(drop),
                executor.query_as::<Item>(&sql, &[]).map(drop),
                executor.query_iter_as::<Item>(&sql, &[]).map(drop),
            ];
            for result in results {
                let error = assert_error_contains(result, ErrorKind::Conversion, &[expected]);
                assert!(!error.outcome_unknown(), "{error}");
            }
        }
        let result = executor.query_scalar::<i64>("INSERT INTO items DEFAULT VALUES", &[]);
        assert_error_kind(result, ErrorKind::Conversion);
        // A sequence ignores rollbacks, so its first value shows that no INSERT ran.
        assert_eq!(executor.query_scalar::<i64>("SELECT nextval('items_id_seq')", &[]).unwrap(), 1);
    });
}

#[test]
fn lossy_column_value_is_an_error_that_names_the_column() {
    for_each_handle(|executor| {
        for sql in ["SELECT 1.5 AS price", "SELECT NULL::int AS price", "SELECT 1e30 AS price"] {
            let result = executor.query_scalar::<i64>(sql, &[]);
            assert_error_contains(result, ErrorKind::Conversion, &["\"price\"", "i64"]);
        }
    });
}
