//! Panics, thread exit, `fork`, notices and idle transactions cause no hang, abort or leak.

use std::cell::RefCell;
use std::error::Error as StdError;
use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use bytes::BytesMut;
use fork::Fork;
use millpond::postgres::types::{IsNull, ToSql, Type, to_sql_checked};
use millpond::{Cancel, Conn, Db, ErrorKind};

use super::calls::{check_cases, run_with_timeout};
use super::routes::for_each_route;
use super::{ExecutionPath, FaultFixture, INSERT, MEDIUM_TIMEOUT, get_backend_pid};
use crate::assertions::{LONG_TIMEOUT, assert_error_kind};
use test_support::process::{peak_resident_bytes, resident_bytes};
use test_support::{TestDb, run_in_subprocess};

/// Runs `test` in a subprocess, with a pool of one connection to a database with the table `notes`.
fn run_with_db_in_subprocess(test: impl FnOnce(Db) + Send + 'static) {
    let mut server = None;
    let configure = |child: &mut Command| {
        let server = server.insert(TestDb::new());
        server.execute("CREATE TABLE notes (note text)");
        child.env("DATABASE_URL", server.url());
    };
    run_in_subprocess(configure, || {
        let db = Db::open(&env::var("DATABASE_URL").unwrap()).unwrap();
        db.set_max_open_conns(1);
        run_with_timeout(LONG_TIMEOUT, || test(db));
    });
}

#[derive(Debug)]
struct PanickingParameter;

impl ToSql for PanickingParameter {
    fn to_sql(
        &self,
        _: &Type,
        _: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        panic!("to_sql panicked");
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

#[test]
fn panic_in_to_sql_unwinds_and_releases_connection() {
    check_cases(ExecutionPath::ALL, |path| {
        run_with_timeout(LONG_TIMEOUT / 5, move || {
            let fixture = FaultFixture::with_idle_connection();
            let db = fixture.db.with_timeout(MEDIUM_TIMEOUT);
            let call = || path.execute(&db, INSERT, &[&PanickingParameter]);
            let payload = panic::catch_unwind(AssertUnwindSafe(call)).unwrap_err();
            assert_eq!(payload.downcast_ref(), Some(&"to_sql panicked"));
            fixture.assert_pool_usable();
        });
    });
}

#[test]
fn conn_in_thread_local_is_released_at_thread_exit() {
    thread_local!(static CONN: RefCell<Option<Conn>> = const { RefCell::new(None) });
    run_with_db_in_subprocess(|db| {
        let thread_db = db.clone();
        let thread = thread::spawn(move || {
            // `CONN` is initialized first, so its destructor runs after those of the driver.
            CONN.with_borrow_mut(|conn| {
                let conn = conn.insert(thread_db.conn().unwrap());
                conn.client().execute(INSERT, &[&"a"]).unwrap();
            });
        });
        thread.join().unwrap();
        assert_eq!(db.stats().in_use, 0);
        assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM notes", &[]).unwrap(), 1);
    });
}

#[test]
fn notices_during_copy_use_constant_memory() {
    const ROW_COUNT: usize = 40_000;
    const MAX_MEMORY_GROWTH: usize = 12 << 20;
    run_with_db_in_subprocess(|db| {
        db.batch_execute(
            "CREATE FUNCTION raise_notice() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN
                 IF NEW.note = 'notice' THEN RAISE NOTICE '%', repeat('n', 2000); END IF;
                 RETURN NULL;
             END $$;
             CREATE TRIGGER raise_notice BEFORE INSERT ON notes
             FOR EACH ROW EXECUTE FUNCTION raise_notice()",
        )
        .unwrap();
        // The wide rows fill the socket buffers, so the notices arrive while a write is blocked.
        let wide_note = "x".repeat(1000);
        let notes = ["notice", &wide_note].map(|note| std::iter::repeat_n(note, ROW_COUNT));
        let rows = || notes.clone().into_iter().flatten().map(|note| [note]);
        let data: String = rows().flat_map(|[note]| [note, "\n"]).collect();
        let initial_bytes = resident_bytes();
        check_cases(["copy_in", "copy_rows"], |method| {
            match method {
                "copy_in" => db.copy_in("COPY notes FROM STDIN", data.as_bytes()),
                _ => db.copy_rows("notes", &["note"], rows()),
            }
            .unwrap();
            let growth = peak_resident_bytes().saturating_sub(initial_bytes);
            assert!(growth < MAX_MEMORY_GROWTH, "{method} used {growth} bytes");
        });
    });
}

#[test]
fn idle_tx_is_rolled_back_at_deadline_or_cancellation() {
    for_each_route(|fixture| {
        let db = fixture.open_db();
        check_cases([ErrorKind::Timeout, ErrorKind::Cancelled], |kind| {
            db.ping().unwrap();
            let cancel = Cancel::new();
            let timeout = if kind == ErrorKind::Timeout { MEDIUM_TIMEOUT } else { LONG_TIMEOUT };
            let mut tx = db.with_timeout(timeout).with_cancel(&cancel).begin().unwrap();
            tx.execute(INSERT, &[&"a"]).unwrap();
            if kind == ErrorKind::Cancelled {
                cancel.cancel();
            }
            fixture.server.execute("SET lock_timeout = '4s'; LOCK TABLE notes");
            assert!(!assert_error_kind(tx.commit(), kind).outcome_unknown());
            assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM notes", &[]).unwrap(), 0);
        });
    });
}

/// Runs `child_test` in a forked process, and asserts that it does not panic or block.
fn run_in_forked_child(child_test: impl FnOnce()) {
    match fork::fork().unwrap() {
        Fork::Child => {
            thread::spawn(|| {
                thread::sleep(Duration::from_secs(10));
                process::exit(2);
            });
            process::exit(panic::catch_unwind(AssertUnwindSafe(child_test)).is_err().into());
        }
        Fork::Parent(pid) => assert_eq!(fork::waitpid(pid).unwrap(), 0, "the child's wait status"),
    }
}

#[test]
fn db_in_forked_child_returns_usage_error_and_parent_is_unaffected() {
    run_with_db_in_subprocess(|db| {
        let backend_pid = get_backend_pid(&db);
        let mut db = Some(db);
        run_in_forked_child(|| {
            let db = db.take().unwrap();
            assert_error_kind(db.query("SELECT 1", &[]), ErrorKind::Usage);
            assert_error_kind(db.execute(INSERT, &[&"child"]), ErrorKind::Usage);
            assert_error_kind(db.conn(), ErrorKind::Usage);
            drop(db);
            Db::open(&env::var("DATABASE_URL").unwrap()).unwrap().ping().unwrap();
        });
        assert_eq!(get_backend_pid(&db.unwrap()), backend_pid);
    });
}

#[test]
fn tx_in_forked_child_returns_usage_error_and_parent_commits() {
    run_with_db_in_subprocess(|db| {
        let mut tx = Some(db.begin().unwrap());
        tx.as_mut().unwrap().execute(INSERT, &[&"parent"]).unwrap();
        run_in_forked_child(|| {
            let mut tx = tx.take().unwrap();
            assert_error_kind(tx.execute(INSERT, &[&"child"]), ErrorKind::Usage);
            tx.client().execute(INSERT, &[&"child"]).unwrap_err();
        });
        tx.unwrap().commit().unwrap();
        assert_eq!(db.query_scalar::<String>("SELECT note FROM notes", &[]).unwrap(), "parent");
    });
}
