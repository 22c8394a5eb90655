//! An operation that a pool mode does not support fails with an error that names the setting, and
//! leaks no session state.

use std::env;

use millpond::{Config, Db, ErrorKind, Reset, TxOptions};

use super::PgBouncerFixture;
use super::bulk::{COPY, INSERT, TABLE, generate_rows};
use crate::assertions::assert_error_contains;
use crate::connecting::get_setting;
use test_support::{PoolMode, TestDb, run_in_subprocess};

const SESSION_MODE_HINT: &[&str] = &["pool_mode=session"];

const SESSION_CHANGES: [&str; 9] = [
    "SET work_mem = '7MB'",
    "SET ROLE pg_monitor",
    "SELECT set_config('work_mem', '7MB', false)",
    "DO $$ BEGIN SET work_mem = '7MB'; END $$",
    "LISTEN news",
    "SELECT pg_advisory_lock(1)",
    "CREATE TEMP TABLE scratch ()",
    "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
    "PREPARE mine AS SELECT 1",
];

#[track_caller]
fn assert_session_clean(db: &Db) {
    let sql = "SELECT current_setting('work_mem') <> '7MB' AND current_user = session_user
        AND to_regclass('scratch') IS NULL
        AND NOT EXISTS (SELECT FROM pg_listening_channels())
        AND NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
        AND NOT EXISTS (SELECT FROM pg_cursors WHERE is_holdable)
        AND NOT EXISTS (SELECT FROM pg_prepared_statements WHERE from_sql)";
    assert!(db.query_scalar::<bool>(sql, &[]).unwrap());
}

fn build_session_configs(config: Config) -> [(Config, &'static str); 3] {
    [
        (config.clone().setting("work_mem", "7MB"), "work_mem"),
        (config.clone().statement_timeout(std::time::Duration::from_secs(60)), "statement_timeout"),
        (
            config.after_connect(|client| Ok(client.batch_execute(SESSION_CHANGES[0])?)),
            "after_connect",
        ),
    ]
}

#[test]
fn session_change_is_rejected_on_every_path() {
    let fixture = PgBouncerFixture::with_single_backend();
    let db = fixture.open_db();
    for sql in SESSION_CHANGES {
        assert_error_contains(db.execute(sql, &[]), ErrorKind::Usage, SESSION_MODE_HINT);
        assert_error_contains(
            db.batch_execute(&format!("SELECT 1; {sql}")),
            ErrorKind::Usage,
            SESSION_MODE_HINT,
        );
        assert_error_contains(db.pipeline(&[(sql, &[])]), ErrorKind::Usage, SESSION_MODE_HINT);
        assert_error_contains(
            db.transaction(|tx| tx.execute(sql, &[])),
            ErrorKind::Usage,
            SESSION_MODE_HINT,
        );

        let mut conn = db.conn().unwrap();
        assert_error_contains(conn.execute(sql, &[]), ErrorKind::Usage, SESSION_MODE_HINT);
        for raw in [conn.client().batch_execute(sql), conn.client().execute(sql, &[]).map(drop)] {
            assert_error_contains(raw.map_err(Into::into), ErrorKind::Database, SESSION_MODE_HINT);
        }
    }
    assert_error_contains(db.conn().unwrap().advisory_lock(1), ErrorKind::Usage, SESSION_MODE_HINT);
    assert_session_clean(&fixture.open_db());
    assert_eq!(db.metrics().dials, 1);
}

#[test]
fn transaction_scoped_changes_are_allowed() {
    let fixture = PgBouncerFixture::with_single_backend();
    let mut tx =
        fixture.open_db().begin_with(TxOptions::new().set_local("app.tenant", "acme")).unwrap();
    tx.batch_execute(
        "SET LOCAL work_mem = '7MB'; SET LOCAL TIME ZONE 'Asia/Tokyo'; SELECT pg_advisory_xact_lock(1);
         CREATE TEMP TABLE scratch () ON COMMIT DROP; NOTIFY news; SET LOCAL ROLE pg_monitor",
    )
    .unwrap();
    assert_eq!(tx.query_scalar::<String>("SHOW app.tenant", &[]).unwrap(), "acme");
    tx.commit().unwrap();
    assert_session_clean(&fixture.open_db());
}

#[test]
fn session_configuration_is_rejected_before_being_sent() {
    let fixture = PgBouncerFixture::with_single_backend();
    for (config, name) in build_session_configs(fixture.build_config("")) {
        let db = Db::open_with(config).unwrap();
        assert_error_contains(db.ping(), ErrorKind::Config, &[name, SESSION_MODE_HINT[0]]);
    }
    assert_session_clean(&fixture.open_db());
}

#[test]
fn reset_always_resets_after_verified_read() {
    let fixture = PgBouncerFixture::with_single_backend();
    for (reset, expected_count) in [(Reset::WhenChanged, 0), (Reset::Always, 1)] {
        let db = Db::open_with(fixture.build_config("").reset(reset)).unwrap();
        assert_eq!(db.query_scalar::<i32>("SELECT $1::int", &[&7]).unwrap(), 7);
        assert_eq!(db.metrics().resets, expected_count, "{reset:?}");
    }
}

#[test]
fn declared_session_mode_allows_session_changes() {
    let fixture = PgBouncerFixture::new(PoolMode::Session);
    assert_error_contains(
        fixture.open_db().conn().unwrap().batch_execute("LISTEN news"),
        ErrorKind::Usage,
        SESSION_MODE_HINT,
    );

    let declared = fixture.build_config("pool_mode=session");
    let db = Db::open_with(declared.clone()).unwrap();
    for sql in SESSION_CHANGES {
        db.conn().unwrap().batch_execute(sql).unwrap();
        assert_session_clean(&db);
    }
    for (config, name) in build_session_configs(declared) {
        Db::open_with(config).unwrap().ping().expect(name);
    }
}

#[test]
fn declared_pool_mode_applies_without_detected_pooler() {
    let server = TestDb::new();
    for query in ["pool_mode=transaction", "pool_mode=statement", "pgbouncer=true"] {
        let db = Db::open(&format!("{}?{query}", server.url())).unwrap();
        assert_eq!(db.execute("TABLE pg_prepared_statements", &[]).unwrap(), 0);
        assert_error_contains(
            db.conn().unwrap().batch_execute("LISTEN news"),
            ErrorKind::Usage,
            SESSION_MODE_HINT,
        );
    }
}

#[test]
fn statement_mode_rejects_transactions_spanning_round_trips() {
    let fixture = PgBouncerFixture::new(PoolMode::Statement);
    fixture.server.execute(TABLE);
    let db = fixture.open_db();
    let rejected = [
        db.transaction(|tx| tx.execute(INSERT, &[&1, &"a"])),
        db.transaction(|tx| tx.batch_execute("INSERT INTO t VALUES (1)").map(|()| 1)),
        db.copy_rows("t", &["id"], [(1,)]),
        db.for_each_row("INSERT INTO t VALUES (1) RETURNING id", &[], |_| Ok(())).map(|()| 1),
    ];
    for result in rejected {
        assert!(!assert_error_contains(result, ErrorKind::Usage, &["pool_mode"]).outcome_unknown());
    }
    let raw = db.transaction(|tx| Ok(tx.client().execute(INSERT, &[&1, &"a"])?));
    assert_error_contains(raw, ErrorKind::Usage, &["pool_mode"]);
    assert_eq!(db.execute("TABLE t", &[]).unwrap(), 0);
}

#[test]
fn statement_mode_executes_single_round_trip_atomically() {
    let fixture = PgBouncerFixture::new(PoolMode::Statement);
    fixture.server.execute(TABLE);
    let db = fixture.open_db();
    db.execute_many(INSERT, [(1, "a"), (2, "b")]).unwrap();
    db.pipeline(&[(INSERT, &[&3, &"c"]), (INSERT, &[&4, &"d"])]).unwrap();
    db.copy_in(COPY, &b"5\n"[..]).unwrap();

    let failures = [
        db.execute_many(INSERT, [(6, "f"), (1, "a")]).map(drop),
        db.pipeline(&[(INSERT, &[&6, &"f"]), (INSERT, &[&1, &"a"])]).map(drop),
    ];
    for result in failures {
        // PgBouncer closes the connection on the failed transaction, and discards the server's
        // ErrorResponse if both arrive in the same read.
        let error = result.unwrap_err();
        let is_server_error = (error.kind(), error.index()) == (ErrorKind::Conflict, Some(1));
        assert!(is_server_error || error.to_string().contains("pool_mode"), "{error:?}");
        assert!(!error.outcome_unknown(), "{error:?}");
    }
    assert_eq!(db.execute("TABLE t", &[]).unwrap(), 5);
}

/// After many responses PgBouncer may send a malformed rejection, so the error kind varies.
#[test]
fn statement_mode_rejects_execute_many_spanning_round_trips() {
    let fixture = PgBouncerFixture::new(PoolMode::Statement);
    fixture.server.execute(TABLE);
    let db = fixture.open_db();
    for _ in 0..5 {
        let error = db.execute_many(INSERT, generate_rows()).unwrap_err();
        assert!(error.to_string().contains("pool_mode") && !error.outcome_unknown(), "{error:?}");
    }
    assert_eq!(db.execute("TABLE t", &[]).unwrap(), 0);
}

#[test]
fn startup_parameters_apply_only_to_their_client() {
    let mut fixture = None;
    run_in_subprocess(
        |child| {
            let url = fixture.insert(PgBouncerFixture::with_single_backend()).url();
            child.envs([("POOLER_URL", &*url), ("PGTZ", "Asia/Tokyo"), ("PGDATESTYLE", "German")]);
        },
        || {
            let url = env::var("POOLER_URL").unwrap();
            let other = format!("{url}?application_name=other");
            let mut other = postgres::Client::connect(&other, postgres::NoTls).unwrap();
            let db = Db::open(&format!("{url}?application_name=till")).unwrap();
            let expected_settings = [
                ("TimeZone", "Asia/Tokyo"),
                ("DateStyle", "German, DMY"),
                ("application_name", "till"),
            ];
            for (setting, value) in expected_settings.repeat(2) {
                assert_eq!(get_setting(&db, setting), value);
                let other_row = other.query_typed_one(&format!("SHOW {setting}"), &[]).unwrap();
                assert_ne!(other_row.get::<_, &str>(0), value);
            }
            assert_eq!(db.metrics().dials, 1);
        },
    );
}

#[test]
fn time_zone_set_by_function_does_not_reach_next_lease() {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute(
        "CREATE FUNCTION travel() RETURNS void LANGUAGE sql AS $$ SET TIME ZONE 'Asia/Tokyo' $$",
    );
    let db = fixture.open_db();
    db.execute("SELECT travel()", &[]).unwrap();
    assert_ne!(get_setting(&db, "TimeZone"), "Asia/Tokyo");
}
