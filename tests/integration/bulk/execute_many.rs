//! `execute_many`: one statement executed atomically for many rows.

use std::error::Error as _;
use std::num::ParseIntError;

use millpond::postgres::error::SqlState;
use millpond::postgres::types::ToSql;
use millpond::{ErrorKind, Params, Values};

use super::{MULTI_CHUNK_ROWS, PanickingValue, build_wide_row};
use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{
    Fixture, INSERT, INSERT_ID, assert_panics, for_each_executor, insert_id, panic_in_callback,
    read_ids,
};

struct Item {
    id: i32,
    name: Option<String>,
}

impl Params for Item {
    fn bind(&self, values: &mut Values<'_>) {
        values.push(&self.id).push(&self.name);
    }
}

#[test]
fn execute_many_accepts_every_row_type() {
    for_each_executor!(|db, _| {
        let owned = vec![(2, String::from("b"))];
        let borrowed: &[&(dyn ToSql + Sync)] = &[&4, &"d"];
        let boxed: Vec<Box<dyn ToSql + Sync>> = vec![Box::new(5), Box::new("e")];
        let items = [Item { id: 6, name: None }];
        let counts = [
            db.execute_many(INSERT, [(1, "a")]),
            db.execute_many(INSERT, &owned),
            db.execute_many(INSERT_ID, (3..4).map(|id| (id,))),
            db.execute_many(INSERT, [borrowed]),
            db.execute_many(INSERT, [boxed]),
            db.execute_many(INSERT, &items),
            db.execute_many(INSERT_ID, [[7]]),
            db.execute_many(INSERT_ID, [8].chunks(1)),
            db.execute_many("INSERT INTO items VALUES (9)", [()]),
        ];
        assert_eq!(counts.map(Result::unwrap), [1; 9]);
        assert!(read_ids(db).into_iter().eq(1..=9));

        let placeholders: Vec<String> = (1..=16).map(|n| format!("${n}::int = {n}")).collect();
        let longest = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16);
        let sql = format!("SELECT WHERE {}", placeholders.join(" AND "));
        assert_eq!(db.execute_many(&sql, [longest]).unwrap(), 1);
    });
}

#[test]
fn execute_many_sums_row_counts_across_chunks() {
    for_each_executor!(|db, _| {
        assert_eq!(db.execute_many(INSERT, (0..0).map(build_wide_row)).unwrap(), 0);
        assert_eq!(
            db.execute_many(INSERT, (0..MULTI_CHUNK_ROWS).map(build_wide_row)).unwrap(),
            MULTI_CHUNK_ROWS as u64
        );
        assert!(read_ids(db).into_iter().eq(0..MULTI_CHUNK_ROWS));
        let delete = "DELETE FROM items WHERE id < $1 RETURNING name";
        assert_eq!(db.execute_many(delete, [(0,), (10,), (25,)]).unwrap(), 25);
    });
}

#[test]
fn execute_many_takes_one_round_trip_per_chunk() {
    for_each_executor!(|db, fixture| {
        db.prepare(INSERT).unwrap();
        let mut round_trips = |ids: std::ops::Range<i32>| {
            fixture
                .count_round_trips(|| _ = db.execute_many(INSERT, ids.map(build_wide_row)).unwrap())
        };
        assert_eq!(round_trips(-100..0), 1);
        // The proxy counts an extra round trip if responses start before it has forwarded a chunk.
        assert!((5..50).contains(&round_trips(0..MULTI_CHUNK_ROWS + 100)));
    });
}

#[test]
fn execute_many_with_responses_larger_than_socket_buffers_does_not_deadlock() {
    let Fixture { db, .. } = &Fixture::new();
    let echo = "SELECT $1::int, repeat($2, 30)";
    assert_eq!(
        db.execute_many(echo, (0..MULTI_CHUNK_ROWS).map(build_wide_row)).unwrap(),
        MULTI_CHUNK_ROWS as u64
    );
}

#[test]
fn execute_many_with_rejected_row_reports_index_and_rolls_back() {
    for_each_executor!(|db, _| {
        insert_id(db, -1);
        for bad_index in [0, 3, MULTI_CHUNK_ROWS / 2, MULTI_CHUNK_ROWS - 1] {
            let rows = (0..MULTI_CHUNK_ROWS)
                .map(|id| build_wide_row(if id == bad_index { -1 } else { id }));
            let error = assert_sqlstate(db.execute_many(INSERT, rows), SqlState::UNIQUE_VIOLATION);
            assert_eq!(error.index(), Some(bad_index as usize));
            assert!(
                error.to_string().starts_with(&format!("row at index {bad_index}: duplicate key"))
            );
            assert_eq!(read_ids(db), [-1]);
        }
    });
}

#[test]
fn execute_many_with_conversion_error_reports_index_and_rolls_back() {
    for_each_executor!(|db, _| {
        for bad_index in [0, 3, MULTI_CHUNK_ROWS - 1] {
            let rows = (0..MULTI_CHUNK_ROWS).map(build_wide_row).map(
                |(id, name)| -> [Box<dyn ToSql + Sync>; 2] {
                    [Box::new(id), if id == bad_index { Box::new(0.5) } else { Box::new(name) }]
                },
            );
            let error = assert_error_kind(db.execute_many(INSERT, rows), ErrorKind::Conversion);
            assert_contains(&error, &["$2"]);
            assert_eq!((error.index(), error.outcome_unknown()), (Some(bad_index as usize), false));
            assert_eq!(read_ids(db), [0; 0]);
        }
    });
}

#[test]
fn try_execute_many_stops_at_first_iterator_error_and_returns_it_as_source() {
    for_each_executor!(|db, _| {
        for bad_index in [0, 3, MULTI_CHUNK_ROWS - 1] {
            let rows = (0..).map(|id| {
                assert!(id <= bad_index);
                if id == bad_index {
                    "x".parse().map(build_wide_row)
                } else {
                    Ok(build_wide_row(id))
                }
            });
            let error = assert_error_kind(db.try_execute_many(INSERT, rows), ErrorKind::Stream);
            assert_contains(&error, &["digit"]);
            assert_eq!((error.index(), error.outcome_unknown()), (Some(bad_index as usize), false));
            assert!(error.source().unwrap().is::<ParseIntError>());
            assert_eq!(read_ids(db), [0; 0]);
        }
    });
}

#[test]
fn rows_pending_at_panic_are_not_committed_by_next_statement() {
    for_each_executor!(|db, _| {
        insert_id(db, -1);
        for panic_index in [3, MULTI_CHUNK_ROWS] {
            let rows = (0..)
                .map(|id| if id < panic_index { build_wide_row(id) } else { panic_in_callback() });
            assert_panics(|| db.execute_many(INSERT, rows));
            assert_eq!(read_ids(db), [-1]);

            let rows = (0..).map(build_wide_row).map(|(id, name)| -> [Box<dyn ToSql + Sync>; 2] {
                [
                    Box::new(id),
                    if id < panic_index { Box::new(name) } else { Box::new(PanickingValue) },
                ]
            });
            assert_panics(|| db.execute_many(INSERT, rows));
            assert_panics(|| db.execute(INSERT_ID, &[&PanickingValue]));
            assert_eq!(read_ids(db), [-1]);
        }
    });
}

#[test]
fn execute_many_reprepares_stale_statement_without_losing_or_duplicating_rows() {
    for_each_executor!(|db, _| {
        let sql = "INSERT INTO items (id, name) VALUES ($1, $2) RETURNING *";
        db.prepare(sql).unwrap();
        db.batch_execute("ALTER TABLE items ADD extra int").unwrap();
        assert_eq!(
            db.execute_many(sql, (0..MULTI_CHUNK_ROWS).map(build_wide_row)).unwrap(),
            MULTI_CHUNK_ROWS as u64
        );
        assert!(read_ids(db).into_iter().eq(0..MULTI_CHUNK_ROWS));

        db.batch_execute("ALTER TABLE items ALTER id TYPE bigint").unwrap();
        assert_eq!(db.execute_many(sql, [(i64::MAX, "a"), (i64::MIN, "b")]).unwrap(), 2);
    });
}

#[test]
fn execute_many_inside_sql_transaction_neither_commits_nor_aborts_it() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.batch_execute("BEGIN").unwrap();
    conn.execute_many(INSERT_ID, [(1,)]).unwrap();
    assert_sqlstate(conn.execute_many(INSERT_ID, [(2,), (1,)]), SqlState::UNIQUE_VIOLATION);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    conn.batch_execute("COMMIT").unwrap();
    assert_eq!(fixture.read_committed_ids(), [1]);
}
