//! `copy_rows`: typed rows sent by binary COPY.

use millpond::ErrorKind;
use millpond::postgres::error::SqlState;

use super::{MULTI_CHUNK_ROWS, PanickingValue, build_wide_row};
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{
    assert_panics, for_each_executor, insert_id, panic_in_callback, read_ids,
};

const COLUMNS: &[&str] = &["id", "name"];

#[test]
fn copy_rows_writes_values_to_named_columns() {
    for_each_executor!(|db, _| {
        assert_eq!(db.copy_rows("items", COLUMNS, (0..0).map(build_wide_row)).unwrap(), 0);
        assert_eq!(
            db.copy_rows("items", COLUMNS, (0..MULTI_CHUNK_ROWS).map(build_wide_row)).unwrap(),
            MULTI_CHUNK_ROWS as u64
        );
        assert!(read_ids(db).into_iter().eq(0..MULTI_CHUNK_ROWS));

        let reversed = [(None, -2), (Some("tab\tand\\.\n"), -1)];
        assert_eq!(db.copy_rows(&String::from("items"), &["name", "id"], reversed).unwrap(), 2);
        let names = "SELECT ARRAY(SELECT name FROM items WHERE id < 0 ORDER BY id)";
        let names: Vec<Option<String>> = db.query_scalar(names, &[]).unwrap();
        assert_eq!(names, [None, Some("tab\tand\\.\n".into())]);
    });
}

#[test]
fn copy_rows_quotes_identifiers_literally() {
    for_each_executor!(|db, _| {
        let table = r#"a.B"; DROP TABLE items; --, line 9"#;
        let quoted = format!("public.\"{}\"", table.replace('"', "\"\""));
        let create = format!(r#"CREATE TABLE {quoted} ("Order" int UNIQUE, "x"", \y" int)"#);
        db.batch_execute(&create).unwrap();
        let columns = ["Order", r#"x", \y"#];
        assert_eq!(db.copy_rows(table, &columns, [(1, 1)]).unwrap(), 1);
        assert_eq!(db.copy_rows(("public", table), &columns, [(2, 2)]).unwrap(), 1);
        assert_eq!(db.copy_rows(table, &columns, [(3, 3), (1, 1)]).unwrap_err().index(), Some(1));

        assert_sqlstate(db.copy_rows("Items", &["id"], [(1,)]), SqlState::UNDEFINED_TABLE);
        assert_sqlstate(db.copy_rows("items", &["ID"], [(1,)]), SqlState::UNDEFINED_COLUMN);
        let error =
            assert_error_kind(db.copy_rows("public.items", &["id"], [(1,)]), ErrorKind::Database);
        assert_contains(&error, &["give a schema"]);
        let error = assert_error_kind(db.copy_rows("items", &[], [()]), ErrorKind::Usage);
        assert_contains(&error, &["columns"]);
    });
}

#[test]
fn copy_rows_uses_current_column_type_after_alter() {
    for_each_executor!(|db, _| {
        db.copy_rows("items", &["id"], [(1,)]).unwrap();
        db.batch_execute("CREATE DOMAIN level AS real; ALTER TABLE items ALTER id TYPE level")
            .unwrap();
        let inexact_as_real = (1 << 24) + 1;
        let result = db.copy_rows("items", &["id"], [(inexact_as_real,)]);
        let error = assert_error_kind(result, ErrorKind::Conversion);
        assert_contains(&error, &["column \"id\""]);
        assert_eq!(db.copy_rows("items", &["id"], [(5,)]).unwrap(), 1);
        assert_eq!(db.copy_rows("items", &["id"], [(6.5_f32,)]).unwrap(), 1);
        let sql = "SELECT ARRAY(SELECT id::real FROM items ORDER BY id)";
        assert_eq!(db.query_scalar::<Vec<f32>>(sql, &[]).unwrap(), [1.0, 5.0, 6.5]);
    });
}

#[test]
fn copy_rows_with_invalid_row_reports_index_and_stops_unbounded_input() {
    for_each_executor!(|db, _| {
        insert_id(db, -1);
        for bad_index in [0, 3, MULTI_CHUNK_ROWS] {
            let rows = (0..).map(|id| build_wide_row(if id == bad_index { -1 } else { id }));
            let error =
                assert_sqlstate(db.copy_rows("items", COLUMNS, rows), SqlState::UNIQUE_VIOLATION);
            assert_eq!(error.index(), Some(bad_index as usize));

            let rows = (0..).map(|id| {
                if id == bad_index { Err("invalid input row") } else { Ok(build_wide_row(id)) }
            });
            let error =
                assert_error_kind(db.try_copy_rows("items", COLUMNS, rows), ErrorKind::Stream);
            assert_contains(&error, &["invalid input row"]);
            assert_eq!((error.index(), error.outcome_unknown()), (Some(bad_index as usize), false));
        }
        let uneven_rows = db.copy_rows("items", &["id"], [vec![1], vec![2, 3]]);
        let error = assert_error_kind(uneven_rows, ErrorKind::Conversion);
        assert_contains(&error, &["but got 2"]);
        assert_eq!(error.index(), Some(1));
        assert_eq!(read_ids(db), [-1]);
    });
}

#[test]
fn copy_rows_panic_copies_nothing() {
    for_each_executor!(|db, _| {
        insert_id(db, -1);
        for panic_index in [0, MULTI_CHUNK_ROWS] {
            let rows = (0..)
                .map(|id| if id < panic_index { build_wide_row(id) } else { panic_in_callback() });
            assert_panics(|| db.copy_rows("items", COLUMNS, rows));
        }
        assert_panics(|| db.copy_rows("items", COLUMNS, [(1, PanickingValue)]));
        assert_eq!(read_ids(db), [-1]);
    });
}

#[test]
fn copy_methods_use_documented_round_trip_counts() {
    for_each_executor!(|db, fixture| {
        insert_id(db, 0);
        let uncached_then_cached = [1, 3].map(|id| {
            fixture.count_round_trips(|| _ = db.copy_rows("items", &["id"], [(id,)]).unwrap())
        });
        assert_eq!(uncached_then_cached, [2, 1]);
        let file_in = || _ = db.copy_in("COPY items (id) FROM STDIN", &b"2\n"[..]).unwrap();
        assert_eq!(fixture.count_round_trips(file_in), 2);
        let file_out = || _ = db.copy_out("COPY items TO STDOUT", Vec::new()).unwrap();
        assert_eq!(fixture.count_round_trips(file_out), if fixture.is_in_tx { 3 } else { 1 });
    });
}
