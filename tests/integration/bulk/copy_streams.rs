//! COPY from a reader and to a writer.

use std::error::Error as _;
use std::io::{self, Read, Write};

use millpond::ErrorKind;
use millpond::postgres::error::SqlState;

use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{
    Fixture, INSERT_ID, UNBOUNDED_QUERY, assert_panics, for_each_executor, insert_id,
    panic_in_callback, read_ids,
};

const COPY_IN: &str = "COPY items (id) FROM STDIN";

/// A reader or writer that returns the result of its closure from every call.
struct CallbackIo<F>(F);

impl<F: FnMut() -> io::Result<usize>> Read for CallbackIo<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0()
    }
}

impl<F: FnMut() -> io::Result<usize>> Write for CallbackIo<F> {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        self.0()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0().map(drop)
    }
}

fn failing_io() -> impl Read + Write {
    CallbackIo(|| Err(io::Error::other("injected I/O error")))
}

fn generate_lines(count: i32) -> io::Cursor<String> {
    io::Cursor::new((0..count).map(|id| format!("{id}\n")).collect())
}

#[test]
fn copy_out_and_copy_in_preserve_rows_in_every_format() {
    for_each_executor!(|db, _| {
        assert_eq!(db.copy_in(COPY_IN, io::empty()).unwrap(), 0);
        assert_eq!(db.copy_in(COPY_IN, generate_lines(20_000)).unwrap(), 20_000);
        for format in ["text", "csv, HEADER", "binary"] {
            let mut data = Vec::new();
            let copy_out = format!("COPY items TO STDOUT (FORMAT {format})");
            assert_eq!(db.copy_out(&copy_out, &mut data).unwrap(), 20_000);
            db.batch_execute("TRUNCATE items").unwrap();
            let copy_in = format!("copy items from stdin (FORMAT {format});");
            assert_eq!(db.copy_in(&copy_in, &data[..]).unwrap(), 20_000);
        }
        assert!(read_ids(db).into_iter().eq(0..20_000));
    });
}

#[test]
fn copy_in_retries_interrupted_read() {
    for_each_executor!(|db, _| {
        let mut interruption = Some(io::ErrorKind::Interrupted);
        let interrupted = CallbackIo(|| interruption.take().map_or(Ok(0), |kind| Err(kind.into())));
        assert_eq!(db.copy_in(COPY_IN, interrupted.chain(generate_lines(2))).unwrap(), 2);
    });
}

#[test]
fn copy_in_with_invalid_line_stops_unbounded_input_and_keeps_protocol_in_sync() {
    for_each_executor!(|db, fixture| {
        insert_id(db, -1);
        let data = generate_lines(2).chain(&b"three\n"[..]).chain(io::repeat(b'\n'));
        let copied = fixture.run_with_savepoint(db, |db| db.copy_in(COPY_IN, data));
        let error = assert_sqlstate(copied, SqlState::INVALID_TEXT_REPRESENTATION);
        assert!(error.as_db_error().unwrap().where_().unwrap().contains("line 3"));

        let duplicate = fixture.run_with_savepoint(db, |db| db.execute(INSERT_ID, &[&-1]));
        assert_sqlstate(duplicate, SqlState::UNIQUE_VIOLATION);
        assert_eq!(read_ids(db), [-1]);
    });
}

#[test]
fn copy_in_with_failing_or_panicking_reader_copies_nothing() {
    for_each_executor!(|db, fixture| {
        insert_id(db, -1);
        for count in [0, 30_000] {
            let failing = generate_lines(count).chain(failing_io());
            let copied = fixture.run_with_savepoint(db, |db| db.copy_in(COPY_IN, failing));
            let error = assert_error_kind(copied, ErrorKind::Stream);
            assert_contains(&error, &["injected I/O error"]);
            assert!(error.source().unwrap().is::<io::Error>() && !error.outcome_unknown());
            let panicking = generate_lines(count).chain(CallbackIo(|| panic_in_callback()));
            fixture.run_with_savepoint(db, |db| assert_panics(|| db.copy_in(COPY_IN, panicking)));
        }
        assert_eq!(read_ids(db), [-1]);
    });
}

#[test]
fn copy_in_inside_transaction_uses_no_savepoint() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    tx.batch_execute("TRUNCATE items").unwrap();
    assert_eq!(tx.copy_in(&format!("{COPY_IN} (FREEZE)"), generate_lines(2)).unwrap(), 2);
    let error = assert_error_kind(tx.copy_in(COPY_IN, failing_io()), ErrorKind::Stream);
    assert_contains(&error, &["injected I/O error"]);
    let error = assert_error_kind(tx.commit(), ErrorKind::TransactionAborted);
    assert_contains(&error, &["COPY"]);
    fixture.assert_pool_clean();
}

#[test]
fn copy_out_with_failing_or_panicking_writer_stops_at_any_size() {
    for_each_executor!(|db, _| {
        insert_id(db, 1);
        for query in ["SELECT WHERE false", "SELECT 1", UNBOUNDED_QUERY] {
            let sql = format!("COPY ({query}) TO STDOUT");
            let error = assert_error_kind(db.copy_out(&sql, failing_io()), ErrorKind::Stream);
            assert_contains(&error, &["injected I/O error"]);
            assert_panics(|| db.copy_out(&sql, CallbackIo(|| panic_in_callback())));
        }
        assert_eq!(read_ids(db), [1]);
    });
}

#[test]
fn copy_out_of_delete_rolls_back_when_writer_fails() {
    for_each_executor!(|db, _| {
        insert_id(db, 1);
        let archive = "COPY (DELETE FROM items RETURNING id) TO STDOUT";
        let unflushed = db.copy_out(archive, io::BufWriter::new(failing_io()));
        let error = assert_error_kind(unflushed, ErrorKind::Stream);
        assert_contains(&error, &["injected I/O error"]);
        assert!(!error.outcome_unknown());
        assert_eq!(read_ids(db), [1]);
        assert_eq!(db.copy_out(archive, io::sink()).unwrap(), 1);
        assert_eq!(read_ids(db), [0; 0]);
    });
}

#[test]
fn copy_rejected_by_server_returns_server_error() {
    for_each_executor!(|db, fixture| {
        let copied = fixture
            .run_with_savepoint(db, |db| db.copy_in("COPY missing FROM STDIN", failing_io()));
        assert_sqlstate(copied, SqlState::UNDEFINED_TABLE);
        assert_sqlstate(
            db.copy_out("COPY missing TO STDOUT", failing_io()),
            SqlState::UNDEFINED_TABLE,
        );
        let fails_mid_stream = "COPY (SELECT 1 / (9000 - generate_series(1, 9000))) TO STDOUT";
        assert_sqlstate(db.copy_out(fails_mid_stream, io::sink()), SqlState::DIVISION_BY_ZERO);
    });
}

#[test]
fn mismatched_copy_sql_and_method_is_rejected_without_round_trip() {
    for_each_executor!(|db, fixture| {
        let copy_out = "COPY items TO STDOUT";
        let round_trips = fixture.count_round_trips(|| {
            let error = assert_error_kind(db.execute(COPY_IN, &[]), ErrorKind::Usage);
            assert_contains(&error, &["copy_in"]);
            let error = assert_error_kind(
                db.batch_execute(&format!("SELECT 1; {COPY_IN}")),
                ErrorKind::Usage,
            );
            assert_contains(&error, &["copy_in"]);
            let error = assert_error_kind(db.query(copy_out, &[]), ErrorKind::Usage);
            assert_contains(&error, &["copy_out"]);
            for sql in ["DELETE FROM items", &format!("{COPY_IN}; {copy_out}")] {
                let error = assert_error_kind(db.copy_in(sql, io::empty()), ErrorKind::Usage);
                assert_contains(&error, &["FROM STDIN"]);
                let error = assert_error_kind(db.copy_out(sql, io::sink()), ErrorKind::Usage);
                assert_contains(&error, &["TO STDOUT"]);
            }
        });
        assert_eq!(round_trips, 0);
    });
}
