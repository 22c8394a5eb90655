//! Memory use of bulk calls whose inputs and results exceed `MAX_MEMORY_GROWTH`.

use std::io::{self, Read};

use millpond::{Db, Error};

use super::build_wide_row;
use crate::queries::fixture::INSERT;
use test_support::process::{peak_resident_bytes, resident_bytes};
use test_support::{TestDb, run_in_subprocess};

/// 48 MB of rows from `build_wide_row`.
const ROW_COUNT: i32 = 48_000;
const MAX_MEMORY_GROWTH: usize = 12 << 20;

#[test]
fn bulk_calls_on_large_inputs_use_constant_memory() {
    let mut server = None;
    let pass_url = |child: &mut std::process::Command| {
        child.env("DATABASE_URL", server.insert(TestDb::new()).url());
    };
    run_in_subprocess(pass_url, || {
        let db = Db::open(&std::env::var("DATABASE_URL").unwrap()).unwrap();
        db.batch_execute("CREATE UNLOGGED TABLE items (id int, name text)").unwrap();
        let before = resident_bytes();
        let assert_call = |call: &str, count: u64, expected: i32| {
            assert_eq!(count, expected as u64, "{call}");
            let growth = peak_resident_bytes().saturating_sub(before);
            assert!(growth < MAX_MEMORY_GROWTH, "{call} took {growth} bytes");
        };
        let rows = || (0..ROW_COUNT).map(build_wide_row);
        assert_call("execute_many", db.execute_many(INSERT, rows()).unwrap(), ROW_COUNT);
        assert_call(
            "copy_rows",
            db.copy_rows("items", &["id", "name"], rows()).unwrap(),
            ROW_COUNT,
        );
        assert_call(
            "copy_out",
            db.copy_out("COPY items TO STDOUT", io::sink()).unwrap(),
            2 * ROW_COUNT,
        );
        assert_call("execute", db.execute("TABLE items", &[]).unwrap(), 2 * ROW_COUNT);

        let mut visited = 0;
        let visit = |_| {
            visited += 1;
            Ok::<_, Error>(())
        };
        db.for_each_row("TABLE items", &[], visit).unwrap();
        assert_call("for_each_row", visited, 2 * ROW_COUNT);

        let one_long_line = io::repeat(b'x').take(1000 * ROW_COUNT as u64);
        assert_call(
            "copy_in",
            db.copy_in("COPY items (name) FROM STDIN", one_long_line).unwrap(),
            1,
        );
    });
}
