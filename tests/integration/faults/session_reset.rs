//! Session state from one lease must not be visible to the next.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Config, Db, Error, ErrorKind, Reset, Result};

use super::{ExecutionPath, FaultFixture, INSERT, SHORT_TIMEOUT, UNBOUNDED_QUERY, get_backend_pid};
use crate::assertions::{assert_contains, assert_error_contains, assert_error_kind};

/// Returns, as one string, all session state that could leak between leases.
fn get_session_state(db: &Db) -> String {
    let sql = "SELECT concat_ws(' | ', pg_backend_pid(), current_user, session_user,
        current_setting('search_path'), current_setting('statement_timeout'),
        current_setting('TimeZone'), current_setting('transaction_read_only'),
        coalesce(current_setting('app.tenant', true), ''),
        ARRAY(SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()),
        ARRAY(SELECT pg_listening_channels()),
        ARRAY(SELECT name FROM pg_cursors WHERE is_holdable),
        ARRAY(SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))";
    db.query_scalar(sql, &[]).unwrap()
}

const CHANGES: [&str; 13] = [
    "SET ROLE pg_monitor",
    "SET SESSION AUTHORIZATION pg_monitor",
    "SET search_path = elsewhere",
    "SET statement_timeout = '77s'",
    "SET TIME ZONE 'Asia/Tokyo'",
    "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
    "SELECT set_config('app.tenant', 'a', false)",
    "CREATE TEMP TABLE scratch (n int)",
    "SELECT 1 AS n INTO TEMP scratch",
    "LISTEN news",
    "SELECT pg_advisory_lock(7)",
    "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
    "DO $$ BEGIN EXECUTE 'SE' || 'T search_path = hidden'; END $$",
];

/// A hook that runs anything but SET is called again after each reset.
const UNREPLAYABLE_HOOK_SQL: &str = "SELECT 1";

fn assert_every_change_is_undone(db: &Db) {
    let start = get_session_state(db);
    for change in CHANGES.into_iter().chain(["RESET ALL"]) {
        for path in ExecutionPath::ALL {
            match path {
                // `Db` rejects a call that only changes the session.
                ExecutionPath::Db => db.batch_execute(&format!("{change}; SELECT 1")).unwrap(),
                _ => _ = path.execute(db, change, &[]).unwrap(),
            }
            assert_eq!(get_session_state(db), start, "after `{change}` by {path:?}");
        }
    }
}

#[test]
fn session_changes_are_reset_on_release() {
    let fixture = FaultFixture::new();
    assert_every_change_is_undone(&fixture.db);
    // `get_session_state` is not a verified read, so each of its calls is reset too.
    let change_count = 14 * 6;
    assert_eq!(fixture.db.metrics().resets, change_count + (change_count + 1));
}

#[test]
fn settings_and_after_connect_are_reapplied_after_reset() {
    let fixture = FaultFixture::with_config(|config| {
        let config =
            config.setting("search_path", "public, ours").statement_timeout(SHORT_TIMEOUT * 200);
        config.after_connect(|client| Ok(client.batch_execute("SET app.tenant = 'nobody'")?))
    });
    let start = get_session_state(&fixture.db);
    assert!(start.contains("public, ours | 20s") && start.contains("nobody"), "{start}");
    assert_every_change_is_undone(&fixture.db);
}

#[test]
fn reset_always_reverts_change_made_inside_function() {
    let hooks = [(None, 1), (Some("SET work_mem = '7MB'"), 1), (Some(UNREPLAYABLE_HOOK_SQL), 14)];
    for (hook_sql, expected_call_count) in hooks {
        let hook_calls = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&hook_calls);
        let fixture = FaultFixture::with_config(|config| {
            config.reset(Reset::Always).setting("app.tenant", "nobody").after_connect(
                move |client| {
                    counter.fetch_add(1, Ordering::SeqCst);
                    Ok(hook_sql.map_or(Ok(()), |sql| client.batch_execute(sql))?)
                },
            )
        });
        fixture.server.execute(
            "CREATE FUNCTION become() RETURNS text LANGUAGE sql
             AS $$ SELECT set_config('app.tenant', 'a', false) $$",
        );
        let start = get_session_state(&fixture.db);
        for path in ExecutionPath::ALL {
            path.execute(&fixture.db, "SELECT become()", &[]).unwrap();
            assert_eq!(get_session_state(&fixture.db), start, "{path:?}");
        }
        let counts = (fixture.db.metrics().resets, hook_calls.load(Ordering::SeqCst));
        assert_eq!(counts, (13, expected_call_count), "{hook_sql:?}");
    }
}

#[test]
fn lease_is_reset_unless_it_ran_only_verified_reads() {
    let fixture = FaultFixture::new();
    for path in [ExecutionPath::Db, ExecutionPath::Conn, ExecutionPath::Tx] {
        path.execute(&fixture.db, "SELECT FROM notes WHERE note = $1", &[&"plain"]).unwrap();
    }
    drop(fixture.db.conn().unwrap());
    assert_eq!(fixture.db.metrics().resets, 0);

    fixture.db.execute(INSERT, &[&"plain"]).unwrap();
    let local = "SET LOCAL TIME ZONE 'Asia/Tokyo'; SELECT pg_advisory_xact_lock(1)";
    fixture.db.transaction(|tx| tx.batch_execute(local)).unwrap();
    assert_eq!(fixture.db.metrics().resets, 2);
}

#[test]
fn session_change_through_db_is_rejected() {
    let fixture = FaultFixture::new();
    for sql in ["SET search_path = elsewhere", "LISTEN news", "SELECT pg_advisory_lock(1)"] {
        assert_error_contains(fixture.db.execute(sql, &[]), ErrorKind::Usage, &["conn()"]);
    }
}

#[test]
fn connection_that_cannot_be_reset_is_replaced() {
    let fixture = FaultFixture::new();
    for sql in ["LOAD 'plpgsql'", "DEALLOCATE ALL", "DISCARD ALL"] {
        for path in [ExecutionPath::Conn, ExecutionPath::Raw] {
            let before = get_backend_pid(&fixture.db);
            path.execute(&fixture.db, sql, &[]).unwrap();
            assert_ne!(get_backend_pid(&fixture.db), before, "after `{sql}` by {path:?}");
        }
    }
}

#[test]
fn sql_prepare_is_undone_and_keeps_connection() {
    let fixture = FaultFixture::new();
    let backend_pid = get_backend_pid(&fixture.db);
    let count_sql = "SELECT count(*) FROM pg_prepared_statements WHERE from_sql";
    for path in [ExecutionPath::Conn, ExecutionPath::Raw] {
        path.execute(&fixture.db, "PREPARE p AS SELECT 1", &[]).unwrap();
        assert_eq!(fixture.db.query_scalar::<i64>(count_sql, &[]).unwrap(), 0, "{path:?}");
        assert_eq!(get_backend_pid(&fixture.db), backend_pid, "{path:?}");
    }
}

#[test]
fn unread_notifications_do_not_reach_next_lease() {
    let fixture = FaultFixture::new();
    for path in [ExecutionPath::Conn, ExecutionPath::Raw] {
        let mut conn = fixture.db.conn().unwrap();
        conn.batch_execute("LISTEN news").unwrap();
        fixture.server.execute("SELECT pg_notify('news', n::text) FROM generate_series(1, 5000) n");
        match path {
            ExecutionPath::Raw => conn.client().batch_execute("SELECT 1").unwrap(),
            _ => conn.ping().unwrap(),
        }
        drop(conn);
        fixture.server.execute("NOTIFY news");

        let mut next = fixture.db.conn().unwrap();
        next.client().batch_execute("SELECT 1").unwrap();
        assert_eq!(next.client().notifications().iter().count().unwrap(), 0, "{path:?}");
    }
    assert_eq!(fixture.db.metrics().dials, 1);
}

/// Asserts that the locks are released when `operation` returns, and not at the next acquire.
#[track_caller]
fn assert_immediate_rollback(fixture: &FaultFixture, operation: impl FnOnce(&Db)) {
    let before = get_backend_pid(&fixture.db);
    operation(&fixture.db);
    fixture.server.execute("BEGIN; LOCK notes NOWAIT; COMMIT");
    fixture.db.batch_execute("BEGIN; COMMIT").unwrap();
    assert_eq!((fixture.count_notes("left"), get_backend_pid(&fixture.db)), (0, before));
}

const BEGIN_AND_WRITE: &str = "BEGIN; INSERT INTO notes VALUES ('left')";

#[test]
fn transaction_left_open_by_sql_is_rolled_back_on_release_and_counted() {
    let fixture = FaultFixture::new();
    for sql in [BEGIN_AND_WRITE, &format!("{BEGIN_AND_WRITE}; SELECT 1/0")] {
        assert_immediate_rollback(&fixture, |db| _ = db.conn().unwrap().batch_execute(sql));
        assert_immediate_rollback(&fixture, |db| {
            _ = db.conn().unwrap().client().batch_execute(sql)
        });
        assert_immediate_rollback(&fixture, |db| _ = db.batch_execute(sql).unwrap_err());
    }
    assert_immediate_rollback(&fixture, |db| {
        let mut conn = db.conn().unwrap();
        let mut raw = conn.client().transaction().unwrap();
        raw.execute(INSERT, &[&"left"]).unwrap();
        std::mem::forget(raw);
    });
    assert_eq!(fixture.db.metrics().leaked_transactions, 7);
}

#[test]
fn db_call_that_leaves_transaction_open_returns_usage_error() {
    let fixture = FaultFixture::new();
    for result in
        [fixture.db.batch_execute(BEGIN_AND_WRITE), fixture.db.execute("BEGIN", &[]).map(drop)]
    {
        let error = assert_error_kind(result, ErrorKind::Usage);
        assert_contains(&error, &["rolled back", "begin()"]);
        assert!(!error.outcome_unknown());
    }
}

#[test]
fn panic_during_lease_rolls_back_and_keeps_connection() {
    let fixture = FaultFixture::new();
    let lease_owners: [fn(&Db) -> Result<()>; 5] = [
        |db| {
            db.transaction(|tx| {
                tx.execute(INSERT, &[&"left"])?;
                panic!("in a closure")
            })
        },
        |db| {
            let mut tx = db.begin()?;
            let mut savepoint = tx.begin()?;
            savepoint.execute(INSERT, &[&"left"])?;
            panic!("in a savepoint")
        },
        |db| {
            let mut conn = db.conn()?;
            conn.client().batch_execute(BEGIN_AND_WRITE)?;
            panic!("with the raw client")
        },
        |db| {
            let mut conn = db.conn()?;
            conn.batch_execute(BEGIN_AND_WRITE)?;
            let _rows = conn.client().query_raw("SELECT generate_series(1, 9999)", [0; 0])?;
            panic!("with raw rows unread")
        },
        |db| {
            let mut tx = db.begin()?;
            tx.execute(INSERT, &[&"left"])?;
            tx.for_each_row(UNBOUNDED_QUERY, &[], |_| -> Result<(), Error> {
                panic!("between rows")
            })
        },
    ];
    for lease_owner in lease_owners {
        assert_immediate_rollback(&fixture, |db| {
            assert!(catch_unwind(AssertUnwindSafe(|| lease_owner(db))).is_err());
        });
    }
}

#[test]
fn invalid_setting_or_failing_hook_reports_cause_and_releases_slot() {
    let fixture = FaultFixture::new();
    type Configure = fn(Config) -> Config;
    let cases: [(Configure, &str); 5] = [
        (|config| config.setting("work_mem", "plenty"), "work_mem"),
        (|config| config.after_connect(|_| Err("no licence".into())), "no licence"),
        (
            |config| config.after_connect(|_| panic!("after_connect failure")),
            "after_connect failure",
        ),
        (
            |config| config.before_connect(|_| panic!("before_connect failure")),
            "before_connect failure",
        ),
        (|config| config.after_connect(|client| Ok(client.batch_execute("BEGIN")?)), "transaction"),
    ];
    for (configure, cause) in cases {
        let db = Db::open_with(configure(fixture.server.url().parse().unwrap())).unwrap();
        assert_error_contains(db.ping(), ErrorKind::Connect, &[cause]);
        assert_eq!(db.stats().open_connections, 0);
    }
}

#[test]
fn hook_panic_during_reset_closes_only_that_connection() {
    let calls = AtomicUsize::new(0);
    let fixture = FaultFixture::with_config(|config| {
        config.after_connect(move |client| {
            assert_ne!(calls.fetch_add(1, Ordering::SeqCst), 1, "the hook's second call panics");
            Ok(client.batch_execute(UNREPLAYABLE_HOOK_SQL)?)
        })
    });
    ExecutionPath::Conn.execute(&fixture.db, INSERT, &[&"kept"]).unwrap();
    assert_eq!((fixture.db.stats().open_connections, fixture.count_notes("kept")), (0, 1));
    fixture.assert_pool_usable();
}

#[test]
fn hook_that_prepares_statements_runs_once_per_connection() {
    let fixture = FaultFixture::with_config(|config| {
        config.after_connect(|client| Ok(client.batch_execute("PREPARE seven AS SELECT 7")?))
    });
    for _ in 0..2 {
        assert_eq!(
            fixture.db.conn().unwrap().query_scalar::<i32>("EXECUTE seven", &[]).unwrap(),
            7
        );
    }
    assert_eq!(fixture.db.metrics().broken_connections, 0);
}
