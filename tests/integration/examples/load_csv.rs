use std::fmt::Write;
use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use tempfile::NamedTempFile;

use test_support::{TestDb, measure_duration, wait_until};

use super::{Program, hold_locks, run_demo, wait_until_blocked};
use crate::assertions::assert_contains;

const REFERENCE_CSV: &str = "id,name,unit_price,added\n\
    1,Café,2.50,2024-02-01\n\
    2,\"Tea, \"\"green\"\"\nloose\",,2024-03-13\n\
    3,C:\\new,1234.00,\n";

/// A table, and a file to load into it.
struct CsvFixture {
    db: TestDb,
    file: NamedTempFile,
}

impl CsvFixture {
    fn new() -> CsvFixture {
        let db = TestDb::new();
        db.execute(
            "CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL,
                                    unit_price numeric CHECK (unit_price > 0), added date)",
        );
        CsvFixture { db, file: NamedTempFile::new().unwrap() }
    }

    fn load(&self, contents: impl AsRef<[u8]>, options: &[&str]) -> Program {
        fs::write(&self.file, contents).unwrap();
        let args = [self.file.path().to_str().unwrap(), "--table", "products"];
        Program::start("load_csv", &self.db.url(), &[&args, options].concat())
    }

    /// Deletes all rows and returns them, ordered by `id`.
    fn take_rows(&self) -> Vec<String> {
        self.db.query_scalar(
            "WITH gone AS (DELETE FROM products RETURNING *)
             SELECT ARRAY(SELECT concat_ws('|', id, name, unit_price, added) FROM gone ORDER BY id)",
        )
    }
}

/// Returns a header and `count` rows. The `name` field is the row number, starting at 1.
fn generate_csv(count: usize, id: impl Fn(usize) -> String) -> String {
    let mut csv = "id,name\n".to_owned();
    (1..=count).for_each(|row| writeln!(csv, "{},{row}", id(row)).unwrap());
    csv
}

fn encode_utf16le(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn encode_windows_1252(text: &str) -> Vec<u8> {
    encoding_rs::WINDOWS_1252.encode(text).0.into_owned()
}

#[test]
fn demo_loads_generated_file() {
    assert_contains(&run_demo("load_csv"), &["committed 100000 rows"]);
}

#[test]
fn duplicate_key_keeps_last_row_for_any_worker_count() {
    let fixture = CsvFixture::new();
    // Keys recur within a batch and across batches, in changing order and spelling.
    let id = |row: usize| row * row % 101;
    let csv = generate_csv(1000, |row| format!("{:0width$}", id(row), width = row % 5));
    let last_rows: std::collections::BTreeMap<_, _> =
        (1..=1000).map(|row| (id(row), row)).collect();
    let expected: Vec<_> = last_rows.iter().map(|(id, row)| format!("{id}|{row}")).collect();
    for workers in ["1", "3", "8"] {
        fixture.load(&csv, &["--workers", workers, "--batch", "40"]).wait_for_success();
        assert_eq!(fixture.take_rows(), expected);
    }
}

#[test]
fn spreadsheet_export_variants_load_same_rows_as_reference() {
    let delimited =
        |by: &str| REFERENCE_CSV.replace(", ", "\0").replace(',', by).replace('\0', ", ");
    let european = delimited(";").replace('.', ",").replace("2024-02-01", "01.02.2024");
    let files: [(Vec<u8>, &[&str]); 14] = [
        (REFERENCE_CSV.into(), &[]),
        (REFERENCE_CSV.trim_end().into(), &[]),
        (format!("\u{feff}{}", REFERENCE_CSV.replace('\n', "\r\n")).into(), &[]),
        (REFERENCE_CSV.replace('\n', "\r").into(), &[]),
        (encode_utf16le(&format!("\u{feff}{}", delimited("\t"))), &[]),
        (encode_utf16le(REFERENCE_CSV), &["--encoding", "utf-16le"]),
        (encode_windows_1252(REFERENCE_CSV), &["--encoding", "windows-1252"]),
        (format!("sep=;\n{}", delimited(";")).into(), &[]),
        (format!("Price list,,,\n\n{REFERENCE_CSV},,,\n\n\n").into(), &[]),
        (REFERENCE_CSV.replace("id,name,unit_price", "ID,Name,Unit Price").into(), &[]),
        (REFERENCE_CSV.replace("added\n", "added,\n").replace("-01\n", "-01,,\n").into(), &[]),
        (REFERENCE_CSV.repeat(2).into(), &[]),
        (REFERENCE_CSV.replace("2024-02-01", "2/1/2024").into(), &["--date-order", "mdy"]),
        (european.into(), &["--decimal", "comma", "--date-order", "dmy"]),
    ];
    let fixture = CsvFixture::new();
    for (file, options) in files {
        fixture.load(&file, options).wait_for_success();
        assert_eq!(
            fixture.take_rows(),
            ["1|Café|2.50|2024-02-01", "2|Tea, \"green\"\nloose|2024-03-13", "3|C:\\new|1234.00"],
            "{:?}",
            String::from_utf8_lossy(&file)
        );
    }
}

#[test]
fn invalid_or_ambiguous_file_reports_line_and_cause() {
    // `row` is on line 7, after a record that spans two lines and a blank line.
    let on_line_7 =
        |row: &str, end: &str| format!("{REFERENCE_CSV}\n{row}\n").replace('\n', end).into();
    let files: [(Vec<u8>, &str); 15] = [
        (on_line_7("4,Jam,n/a,", "\n"), "line 7: invalid input syntax for type numeric: \"n/a\""),
        (on_line_7("4,,1,", "\r\n"), "line 7: null value in column \"name\""),
        (on_line_7("4,Jam", "\r"), "line 7: the row has 2 of the header's 4 fields"),
        (on_line_7("4,Jam,1,,x", "\r\n"), "line 7: field 5, \"x\", has no heading"),
        (on_line_7("4,Jam,1,\"2024\n5,Ham,1,", "\n"), "line 7: a quote is never closed"),
        (on_line_7("4,Jam,1,01/02/2024", "\n"), "line 7: column added: the date \"01/02/2024\""),
        (on_line_7("4,Jam,\"1,5\",", "\n"), "line 7: column unit_price: \"1,5\" has a comma"),
        (on_line_7("4,Jam,-1,", "\n"), "Failing row contains (4, Jam, -1, null)"),
        ("id;name;unit_price\n1;Jam;1.234".into(), "line 2: column unit_price: \"1.234\" may"),
        (format!("id,name\n1,\"{}", "x".repeat(17 << 20)).into(), "line 2: the row is over 16 MB"),
        (encode_windows_1252(REFERENCE_CSV), "line 2: the text is not UTF-8"),
        (encode_utf16le(REFERENCE_CSV), "line 1 is not text"),
        ("id,colour\n".into(), "line 1: the header has \"colour\", which is not a column"),
        ("id,name,Name\n".into(), "line 1: the header has \"Name\" twice"),
        ("1,Jam\n".into(), "no header"),
    ];
    let fixture = CsvFixture::new();
    for (file, message) in files {
        assert_contains(&fixture.load(file, &[]).wait_for_exit_code(1), &[message]);
    }
    assert!(fixture.take_rows().is_empty());
}

#[test]
fn invalid_row_commits_only_earlier_batches() {
    let fixture = CsvFixture::new();
    let csv =
        generate_csv(100, |row| if row == 35 || row == 45 { "x".into() } else { row.to_string() });
    let output = fixture.load(csv, &["--batch", "10"]).wait_for_exit_code(1);
    assert_contains(&output, &["committed 30 rows (through line 31)"]);
    assert_contains(&output, &["line 36: invalid input syntax"]);
    assert_eq!(fixture.take_rows().len(), 30);
}

#[test]
fn sigint_during_lock_wait_exits_and_reports_committed_rows() {
    let fixture = CsvFixture::new();
    let _lock = hold_locks(&fixture.db, "INSERT INTO products VALUES (25, 'uncommitted')");
    let load = fixture.load(generate_csv(100, |row| row.to_string()), &["--batch", "10"]);
    wait_until("two batches are committed", || {
        fixture.db.query_scalar("SELECT count(*) = 20 FROM products")
    });
    wait_until_blocked(&fixture.db);

    load.send_signal(Signal::INT);
    let (output, elapsed) = measure_duration(|| load.wait_for_exit_code(130));
    assert!(elapsed < Duration::from_secs(5), "{elapsed:?}");
    assert_contains(&output, &["committed 20 rows (through line 21)"]);
    wait_until("all backends have exited", || fixture.db.count_backends() == 0);
    assert_eq!(fixture.take_rows().len(), 20);
}

#[test]
fn ignore_option_skips_column() {
    let fixture = CsvFixture::new();
    fixture.load("id,Remarks,name\n1,sticky,Jam\n", &["--ignore", "Remarks"]).wait_for_success();
    assert_eq!(fixture.take_rows(), ["1|Jam"]);
}

#[test]
fn key_option_upserts_by_other_unique_column() {
    let fixture = CsvFixture::new();
    fixture.db.execute(
        "CREATE UNIQUE INDEX ON products (name); INSERT INTO products VALUES (1, 'Jam', 3)",
    );
    fixture.load("name, id\nJam, 7\n", &["--key", "name"]).wait_for_success();
    assert_eq!(fixture.take_rows(), ["7|Jam|3"]);
    assert_contains(
        &fixture.load("", &["--key", "sku"]).wait_for_exit_code(1),
        &["\"sku\" is not a column of products"],
    );
}
