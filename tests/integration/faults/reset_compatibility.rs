//! The session reset adds no round trips, and preserves configured state and valid statements.

use millpond::{Config, Db};

use super::calls::{WriteCall, check_cases};
use super::routes::{Route, RouteFixture, for_each_route};
use super::{INSERT, get_backend_pid};

#[test]
fn reset_adds_no_round_trips_to_warm_calls() {
    for_each_route(|fixture| {
        let db = fixture.open_db();
        let cases = [("execute", 1), ("transaction", 2), ("batch of 1", 1), ("batch of 2", 1)];
        check_cases(cases, |(method, expected_count)| {
            let round_trip_count = fixture.count_warm_round_trips(|| {
                match method {
                    "execute" => db.execute(INSERT, &[&"a"]).map(drop),
                    "transaction" => db.transaction(|tx| tx.execute(INSERT, &[&"a"]).map(drop)),
                    "batch of 1" => db.batch_execute("INSERT INTO notes VALUES ('a')"),
                    _ => db.batch_execute("DELETE FROM notes; INSERT INTO notes VALUES ('a')"),
                }
                .unwrap();
            });
            assert_eq!(round_trip_count, expected_count);
        });
    });
}

/// Asserts that `sql` returns `expected` after each kind of write, on one connection and backend.
fn assert_state_survives_writes(fixture: &RouteFixture, db: &Db, sql: &str, expected: &str) {
    let backend_pid = get_backend_pid(db);
    let connection_count = fixture.proxy.connection_count();
    let assert_state = || {
        assert_eq!(db.query_scalar::<String>(sql, &[]).unwrap(), expected);
        assert_eq!(get_backend_pid(db), backend_pid, "the backend was replaced");
        assert_eq!(fixture.proxy.connection_count(), connection_count, "the pool reconnected");
    };
    check_cases(WriteCall::list_all(), |call| {
        call.insert_note(db).unwrap();
        assert_state();
    });
    db.execute("INSERT INTO notes SELECT 1 / (random() * 0)::int", &[]).unwrap_err();
    assert_state();
}

fn assert_hook_survives_writes(hook_sql: &'static str, sql: &str, expected: &str) {
    let fixture = RouteFixture::new(Route::Direct);
    let db = fixture
        .open_db_with(|config| config.after_connect(|client| Ok(client.batch_execute(hook_sql)?)));
    assert_state_survives_writes(&fixture, &db, sql, expected);
}

#[test]
fn config_setting_survives_writes() {
    let fixture = RouteFixture::new(Route::Direct);
    let db = fixture.open_db_with(|config| config.setting("work_mem", "7MB"));
    assert_state_survives_writes(&fixture, &db, "SHOW work_mem", "7MB");
}

#[test]
fn configured_time_zone_survives_writes() {
    for_each_route(|fixture| {
        let db = fixture.open_db_with(|config: Config| config.setting("TimeZone", "Asia/Tokyo"));
        assert_state_survives_writes(fixture, &db, "SHOW TimeZone", "Asia/Tokyo");
    });
}

#[test]
fn application_name_survives_writes() {
    for_each_route(|fixture| {
        let db = fixture.open_db_with(|config| config.application_name("billing"));
        assert_state_survives_writes(fixture, &db, "SHOW application_name", "billing");
    });
}

#[test]
fn settings_from_hook_survive_writes() {
    assert_hook_survives_writes(
        "SET work_mem = '7MB'; SET app.region = 'eu'; SET search_path = \"a b\", public",
        "SELECT concat_ws('|', current_setting('work_mem'), current_setting('app.region'),
            current_setting('search_path'))",
        "7MB|eu|\"a b\", public",
    );
}

#[test]
fn temporary_table_from_hook_survives_writes() {
    let hook_sql = "CREATE TEMP TABLE scratch AS SELECT 'a' label";
    assert_hook_survives_writes(hook_sql, "SELECT label FROM scratch", "a");
}

#[test]
fn prepared_statement_from_hook_survives_writes() {
    assert_hook_survives_writes("PREPARE get_label AS SELECT 'a'", "EXECUTE get_label", "a");
}

#[test]
fn setting_from_hook_is_restored_after_function_changes_it() {
    let fixture = RouteFixture::new(Route::Direct);
    fixture.server.execute(
        "CREATE FUNCTION set_work_mem() RETURNS text LANGUAGE sql
         AS $$ SELECT set_config('work_mem', '9MB', false) $$",
    );
    let db = fixture.open_db_with(|config| {
        config.after_connect(|client| Ok(client.batch_execute("SET work_mem = '7MB'")?))
    });
    db.execute("SELECT set_work_mem()", &[]).unwrap();
    assert_eq!(db.query_scalar::<String>("SHOW work_mem", &[]).unwrap(), "7MB");
}

#[test]
fn statements_that_reject_transaction_blocks_succeed_on_db() {
    for_each_route(|fixture| {
        let db = fixture.open_db();
        db.batch_execute(
            "CREATE TABLE items (id int);
             CREATE PROCEDURE insert_and_commit() LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO items VALUES (1); COMMIT; INSERT INTO items VALUES (2); ROLLBACK;
             END $$",
        )
        .unwrap();
        let statements = [
            "VACUUM items",
            "/* comment */ VACUUM (ANALYZE) items",
            "CREATE INDEX CONCURRENTLY items_id ON items (id)",
            "REINDEX INDEX CONCURRENTLY items_id",
            "DROP INDEX CONCURRENTLY items_id",
            "CALL insert_and_commit()",
            "DO $$ BEGIN INSERT INTO items VALUES (1); COMMIT; END $$",
        ];
        check_cases(statements, |sql| _ = db.execute(sql, &[]).unwrap());
        check_cases(statements, |sql| db.batch_execute(sql).unwrap());
        let ids: Vec<i32> = fixture.server.query_scalar("SELECT array_agg(id) FROM items");
        assert_eq!(ids, [1; 4]);
    });
}
