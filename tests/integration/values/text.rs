//! `query_text`, which reads any result as strings.

use millpond::{Result, Rows};

use super::fixture::{TOKEN, count_rows, for_each_handle};

/// Returns the column names, and then each row, with values joined by `|`.
#[track_caller]
fn format_result(rows: Result<Rows<'_>>) -> Vec<String> {
    let mut rows = rows.unwrap();
    let names: Vec<&str> = rows.columns().iter().map(|column| column.name()).collect();
    let (column_count, mut lines) = (names.len(), vec![names.join("|")]);
    while let Some(row) = rows.next_row().unwrap() {
        let get_value = |index| row.get::<Option<&str>>(index).unwrap().unwrap_or("NULL");
        lines.push((0..column_count).map(get_value).collect::<Vec<_>>().join("|"));
    }
    lines
}

#[test]
fn query_text_reads_types_without_a_binary_format() {
    for_each_handle(|executor| {
        let lines = format_result(executor.query_text("SELECT * FROM pg_class", &[]));
        assert_eq!(lines.len() as i64 - 1, count_rows(executor, "pg_class"));
        let items = lines.iter().find(|line| line.contains("|items|")).unwrap();
        assert!(lines[0].contains("|relacl|") && items.contains("=arwd"), "{items}");
    });
}

#[test]
fn query_text_runs_explain_and_show() {
    for_each_handle(|executor| {
        let sql = "EXPLAIN (COSTS OFF) SELECT * FROM items WHERE name = $1";
        assert_eq!(
            format_result(executor.query_text(sql, &[&"a"])),
            ["QUERY PLAN", "Seq Scan on items", "  Filter: (name = 'a'::text)"]
        );
        let lines = format_result(executor.query_text("SHOW client_encoding", &[]));
        assert_eq!(lines, ["client_encoding", "UTF8"]);
    });
}

#[test]
fn query_text_converts_parameters_and_keeps_null() {
    for_each_handle(|executor| {
        let sql = "SELECT $1::uuid AS a, $2::numeric(4, 2) AS b, $3::date AS c, true AS d";
        let lines = format_result(executor.query_text(sql, &[&TOKEN, &3, &None::<i32>]));
        assert_eq!(lines, ["a|b|c|d".to_owned(), format!("{TOKEN}|3.00|NULL|t")]);
    });
}

#[test]
fn query_text_without_rows_still_has_column_names() {
    for_each_handle(|executor| {
        assert_eq!(format_result(executor.query_text("TABLE items", &[])), ["id|name"]);
        for sql in ["INSERT INTO items DEFAULT VALUES", ""] {
            assert_eq!(format_result(executor.query_text(sql, &[])), [""]);
        }
        assert_eq!(count_rows(executor, "items"), 1);
    });
}
