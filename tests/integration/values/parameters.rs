//! Parameters whose Rust type differs from their SQL type, in every call.

use std::ops::ControlFlow;

use millpond::postgres::error::SqlState;
use millpond::postgres::types::ToSql;
use millpond::{AnyExecutor, Error, ErrorKind, ParamList};

use super::fixture::{INSERT_ITEM, TOKEN, count_rows, for_each_handle};
use crate::assertions::{assert_error_contains, assert_error_kind, assert_sqlstate};

const INSERT_EVENT: &str = "INSERT INTO events VALUES ($1, $2, $3, $4, $5, $6, $7)";
const EVENT_COLUMNS: &[&str] = &["id", "token", "mood", "body", "at", "price", "duration"];

type Event = (i32, &'static str, &'static str, &'static str, &'static str, f64, Option<bool>);

fn build_event(id: i32) -> Event {
    (id, TOKEN, "happy", r#"{"a":1}"#, "2024-02-29T10:00:00+01:00", 0.1, None)
}

fn count_matching_events(executor: &mut AnyExecutor<'_>) -> i64 {
    let events = format!(
        r#"events WHERE token = '{TOKEN}' AND mood = 'happy' AND body = '{{"a": 1}}'
           AND at = '2024-02-29 09:00Z' AND price = 0.1 AND duration IS NULL"#
    );
    count_rows(executor, &events)
}

#[test]
fn converted_parameters_in_every_write_call_store_the_same_values() {
    for_each_handle(|executor| {
        let (_, token, mood, body, at, price, duration) = build_event(0);
        let build_params = |id: &'static i32| -> [&(dyn ToSql + Sync); 7] {
            [id, &token, &mood, &body, &at, &price, &duration]
        };
        executor.execute(INSERT_EVENT, &build_params(&1)).unwrap();
        executor.pipeline(&[(INSERT_EVENT, &build_params(&2))]).unwrap();
        executor.execute_many(INSERT_EVENT, [3, 4].map(build_event)).unwrap();
        executor.copy_rows("events", EVENT_COLUMNS, [5, 6].map(build_event)).unwrap();
        executor.transaction(|tx| tx.execute_deferred(INSERT_EVENT, &build_params(&7))).unwrap();
        assert_eq!(count_matching_events(executor), 7);
    });
}

#[test]
fn converted_parameters_in_every_read_call_select_the_same_row() {
    for_each_handle(|executor| {
        let sql = "SELECT n FROM generate_series(1, 9) n WHERE $1::uuid IS NOT NULL AND n = ANY($2) LIMIT $3";
        let params: &[&(dyn ToSql + Sync)] = &[&TOKEN, &vec![7_i64, 8], &1];
        let mut values: Vec<i32> = vec![
            executor.query(sql, params).unwrap()[0].get(0),
            executor.query_one(sql, params).unwrap().get(0),
            executor.query_opt(sql, params).unwrap().unwrap().get(0),
            executor.query_scalar(sql, params).unwrap(),
            executor.query_as::<(i32,)>(sql, params).unwrap()[0].0,
            executor.query_one_as::<(i32,)>(sql, params).unwrap().0,
            executor.query_opt_as::<(i32,)>(sql, params).unwrap().unwrap().0,
            executor.query_map(sql, params, |row| row.try_get(0)).unwrap()[0],
            executor.for_each_row_while(sql, params, ControlFlow::Break).unwrap().unwrap().get(0),
        ];
        values.push(
            executor.query_iter(sql, params).unwrap().next_row().unwrap().unwrap().get(0).unwrap(),
        );
        values.push(
            executor.query_text(sql, params).unwrap().next_row().unwrap().unwrap().get(0).unwrap(),
        );
        values.push(
            executor.query_iter_as::<(i32,)>(sql, params).unwrap().next().unwrap().unwrap().0,
        );
        let visit = |row: millpond::postgres::Row| {
            values.push(row.get(0));
            Ok::<_, Error>(())
        };
        executor.for_each_row(sql, params, visit).unwrap();
        assert_eq!(values, [7; 13]);
    });
}

#[test]
fn param_list_expands_among_other_parameters() {
    for_each_handle(|executor| {
        let list: Vec<Box<dyn ToSql + Sync>> = vec![Box::new(2), Box::new("3")];
        let sql = "SELECT ARRAY[$1::int8, $2::int8, $3::int8, $4::int8]";
        let values = executor.query_scalar::<Vec<i32>>(sql, &[&1, &ParamList(&list), &4]);
        assert_eq!(values.unwrap(), [1, 2, 3, 4]);
    });
}

#[test]
fn out_of_range_parameter_fails_without_its_value_and_writes_nothing() {
    const TOO_LARGE: i64 = 9_876_543_210;
    for_each_handle(|executor| {
        let rows = [(1, "a"), (TOO_LARGE, "b")];
        let results = [
            (executor.execute(INSERT_ITEM, &[&TOO_LARGE, &"b"]), None),
            (executor.execute_many(INSERT_ITEM, rows), Some(1)),
            (executor.copy_rows("items", &["id", "name"], rows), Some(1)),
            (
                executor
                    .pipeline(&[(INSERT_ITEM, &[&1, &"a"]), (INSERT_ITEM, &[&TOO_LARGE, &"b"])])
                    .map(|_| 0),
                Some(1),
            ),
        ];
        for (result, index) in results {
            let error = assert_error_contains(result, ErrorKind::Conversion, &["i64", "int4"]);
            assert_eq!((error.index(), error.outcome_unknown()), (index, false), "{error}");
            assert!(!format!("{error} {error:?}").contains(&TOO_LARGE.to_string()), "{error:?}");
        }
        assert_eq!(count_rows(executor, "items"), 0);
    });
}

/// Each row has 1 kB, so that 200 rows span several COPY chunks.
fn build_wide_event(id: usize, duration: Option<&str>) -> (i64, String, Option<&str>) {
    (id as i64, format!("\"{}\"", "x".repeat(1000)), duration)
}

const WIDE_COLUMNS: &[&str] = &["id", "body", "duration"];

#[test]
fn copy_rows_with_a_string_for_the_server_parser_inserts_every_row_once() {
    for_each_handle(|executor| {
        for text_index in [0, 1, 200, 599] {
            let rows =
                (0..600).map(|id| build_wide_event(id, (id == text_index).then_some("1 day")));
            assert_eq!(executor.copy_rows("events", WIDE_COLUMNS, rows).unwrap(), 600);
            let sql = "SELECT count(*), min(id) FILTER (WHERE duration = '1 day') FROM events";
            assert_eq!(
                executor.query_one_as::<(i64, i64)>(sql, &[]).unwrap(),
                (600, text_index as i64)
            );
            executor.execute("DELETE FROM events", &[]).unwrap();
        }
    });
}

#[test]
fn copy_rows_failure_around_the_insert_fallback_reports_its_index_and_writes_nothing() {
    for_each_handle(|executor| {
        for invalid_index in [0, 200, 201, 599] {
            let rows = (0..600).map(|id| match id {
                _ if id == invalid_index => build_wide_event(id, Some("not an interval")),
                200 => build_wide_event(id, Some("1 day")),
                _ => build_wide_event(id, None),
            });
            let result = executor.copy_rows("events", WIDE_COLUMNS, rows);
            let error = assert_sqlstate(result, SqlState::INVALID_DATETIME_FORMAT);
            assert_eq!(error.index(), Some(invalid_index), "{error}");
        }
        for duplicate_index in [150, 550] {
            let rows = (0..600).map(|id| {
                let key = if id == duplicate_index { 0 } else { id };
                build_wide_event(key, (id == 200).then_some("1 day"))
            });
            let result = executor.copy_rows("events", WIDE_COLUMNS, rows);
            assert_eq!(
                assert_error_kind(result, ErrorKind::Conflict).index(),
                Some(duplicate_index)
            );
        }
        assert_eq!(count_rows(executor, "events"), 0);
    });
}
