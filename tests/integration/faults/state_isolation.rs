//! Session state that the SQL text does not show never reaches the next caller.

use std::io;

use millpond::postgres::error::SqlState;
use millpond::{Db, Error, ErrorKind, Result};

use super::calls::{Method, WriteCall, check_cases};
use super::routes::{Route, RouteFixture, for_each_route};
use super::{ExecutionPath, MEDIUM_TIMEOUT};
use crate::assertions::assert_error_kind;
use test_support::wait_until;

/// `set_tenant` changes a setting, acquires a session lock, and counts its calls in a sequence.
const SCHEMA: &str = "
    CREATE SEQUENCE call_count;
    CREATE FUNCTION set_tenant(tenant text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
        PERFORM nextval('call_count'), pg_advisory_lock_shared(1);
        RETURN set_config('app.tenant', tenant, false);
    END $$;
    CREATE TABLE secrets AS SELECT 'a' tenant;
    ALTER TABLE secrets ENABLE ROW LEVEL SECURITY;
    CREATE POLICY by_tenant ON secrets USING (tenant = current_setting('app.tenant', true));
    SELECT nextval('call_count')";

const COUNT_LOCKS: &str = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

fn build_trigger(is_deferred: bool, final_statement: &str) -> String {
    let timing = if is_deferred { "DEFERRED" } else { "IMMEDIATE" };
    format!(
        "CREATE FUNCTION on_insert() RETURNS trigger LANGUAGE plpgsql
         AS $$ BEGIN PERFORM set_tenant('a'); {final_statement}; RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER on_insert AFTER INSERT ON notes INITIALLY {timing}
         FOR EACH ROW EXECUTE FUNCTION on_insert()"
    )
}

/// For each route and each of `cases`, asserts that `call` runs `set_tenant`, and that the next
/// caller has neither the tenant nor the lock. `call` returns whether its statement succeeded.
fn assert_state_is_reset<T: Copy + std::fmt::Debug>(
    setup: &str,
    cases: &[T],
    call: impl Fn(&Db, T) -> bool,
) {
    for_each_route(|fixture| {
        fixture.server.execute(&format!("{SCHEMA}; {setup}"));
        let db = fixture.open_db();
        let observers = fixture.open_observers(&db);
        let mut admin = fixture.server.connect_admin();
        let mut query_count = |sql: &str| admin.query_one(sql, &[]).unwrap().get::<_, i64>(0);
        let count_own_locks = format!("{COUNT_LOCKS} AND pid = pg_backend_pid()");
        check_cases(cases.iter().copied(), |case| {
            db.ping().unwrap();
            let initial_count = query_count("SELECT last_value FROM call_count");
            let is_successful = call(&db, case);
            let lock_count = query_count(COUNT_LOCKS);
            assert!(query_count("SELECT last_value FROM call_count") > initial_count);
            for observer in &observers {
                let rows = observer.query("SELECT * FROM secrets", &[]).unwrap();
                assert!(rows.is_empty(), "the next caller inherited the tenant");
                let inherited_count: i64 = observer.query_scalar(&count_own_locks, &[]).unwrap();
                assert_eq!(inherited_count, 0, "the next caller inherited the lock");
            }
            if is_successful {
                assert_eq!(lock_count, 0, "the lock was held when the call returned");
            }
            // A failure may close the connection, and its backend exits asynchronously.
            wait_until("the lock is released", || query_count(COUNT_LOCKS) == 0);
        });
    });
}

fn assert_writes_are_reset(setup: &str) {
    assert_state_is_reset(setup, &WriteCall::list_all(), |db, call| {
        call.insert_note(db).unwrap();
        true
    });
}

fn assert_reads_are_reset(setup: &str, sql: &str) {
    type ReadCall = fn(&Db, &str) -> Result<()>;
    let calls: [(&str, ReadCall); 8] = [
        ("query", |db, sql| db.query(sql, &[]).map(drop)),
        ("batch_execute", |db, sql| db.batch_execute(sql)),
        ("pipeline", |db, sql| db.pipeline(&[(sql, &[]), ("SELECT 1", &[])]).map(drop)),
        ("for_each_row", |db, sql| db.for_each_row(sql, &[], |_| Ok::<_, Error>(()))),
        ("copy_out", |db, sql| {
            db.copy_out(&format!("COPY ({sql}) TO STDOUT"), io::sink()).map(drop)
        }),
        ("Conn", |db, sql| ExecutionPath::Conn.execute(db, sql, &[]).map(drop)),
        ("Tx", |db, sql| ExecutionPath::Tx.execute(db, sql, &[]).map(drop)),
        ("client", |db, sql| ExecutionPath::Raw.execute(db, sql, &[]).map(drop)),
    ];
    assert_state_is_reset(setup, &calls, |db, (_, call)| {
        // The second call uses the cached statement.
        call(db, sql).and_then(|()| call(db, sql)).unwrap();
        true
    });
}

#[test]
fn state_set_by_function_is_reset() {
    assert_reads_are_reset("", "SELECT set_tenant('a')");
}

#[test]
fn state_set_by_view_is_reset() {
    assert_reads_are_reset(
        "CREATE VIEW tenants AS SELECT set_tenant('a')",
        "SELECT * FROM tenants",
    );
}

#[test]
fn state_set_by_policy_is_reset() {
    let setup = "INSERT INTO notes VALUES ('a');
        ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
        CREATE POLICY sets_tenant ON notes USING (set_tenant(note) = 'a')";
    assert_reads_are_reset(setup, "SELECT note FROM notes");
}

#[test]
fn state_set_by_stable_function_in_attribute_notation_is_reset() {
    let setup = "INSERT INTO notes VALUES ('a');
        CREATE FUNCTION label(notes) RETURNS text STABLE LANGUAGE sql
        AS 'SELECT set_tenant($1.note)'";
    assert_reads_are_reset(setup, "SELECT notes.label FROM notes");
}

#[test]
fn state_set_by_operator_is_reset() {
    let setup = "CREATE OPERATOR + (RIGHTARG = text, FUNCTION = set_tenant)";
    assert_reads_are_reset(setup, "SELECT + 'a'::text");
}

#[test]
fn state_set_by_domain_constraint_is_reset() {
    let setup = "CREATE DOMAIN tenant_name AS text CHECK (set_tenant(VALUE) = 'a')";
    assert_reads_are_reset(setup, "SELECT 'a'::text::tenant_name");
}

#[test]
fn state_set_by_trigger_is_reset() {
    assert_writes_are_reset(&build_trigger(false, "NULL"));
}

#[test]
fn state_set_by_deferred_trigger_is_reset() {
    assert_writes_are_reset(&build_trigger(true, "NULL"));
}

#[test]
fn state_set_by_column_default_is_reset() {
    assert_writes_are_reset("ALTER TABLE notes ADD tenant text DEFAULT set_tenant('a')");
}

#[test]
fn state_set_by_failed_statement_is_reset() {
    check_cases([false, true], |is_deferred| {
        let setup = build_trigger(is_deferred, "PERFORM 1/0");
        assert_state_is_reset(&setup, &WriteCall::list_all(), |db, call| {
            let error = call.insert_note(db).unwrap_err();
            assert_eq!(error.code(), Some(&SqlState::DIVISION_BY_ZERO), "{error}");
            false
        });
    });
}

#[test]
fn state_set_by_timed_out_statement_is_reset() {
    let calls = [
        WriteCall::Db(Method::Execute),
        WriteCall::Db(Method::BatchOfSeveral),
        WriteCall::Conn(Method::Execute),
        WriteCall::Tx(Method::Execute),
    ];
    assert_state_is_reset(&build_trigger(false, "PERFORM pg_sleep(60)"), &calls, |db, call| {
        let result = call.insert_note(&db.with_timeout(MEDIUM_TIMEOUT / 2));
        assert_error_kind(result, ErrorKind::Timeout);
        false
    });
}

#[test]
fn lastval_is_undefined_for_next_caller() {
    for_each_route(|fixture| {
        fixture.server.execute("CREATE TABLE items (id serial)");
        let db = fixture.open_db();
        db.execute("INSERT INTO items DEFAULT VALUES", &[]).unwrap();
        for observer in fixture.open_observers(&db) {
            let error = observer.query_scalar::<i64>("SELECT lastval()", &[]).unwrap_err();
            assert_eq!(error.code(), Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE));
        }
    });
}

#[test]
fn random_seed_does_not_reach_next_caller() {
    for_each_route(|fixture| {
        fixture
            .server
            .execute("CREATE FUNCTION seed() RETURNS void LANGUAGE sql AS 'SELECT setseed(0.5)'");
        let db = fixture.open_db();
        let cases = [
            (ExecutionPath::Db, "SELECT setseed(0.5)"),
            (ExecutionPath::Tx, "SET LOCAL seed = 0.5"),
            (ExecutionPath::Db, "SELECT seed()"),
        ];
        check_cases(cases, |(path, sql)| {
            let [first, second] = [(); 2].map(|()| {
                path.execute(&db, sql, &[]).unwrap();
                db.query_scalar::<f64>("SELECT random()", &[]).unwrap()
            });
            assert_ne!(first, second);
        });
    });
}

#[test]
fn session_objects_do_not_reach_next_caller() {
    const COUNT_OBJECTS: &str = "SELECT
        (SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema())
        + (SELECT count(*) FROM pg_cursors WHERE is_holdable)
        + (SELECT count(*) FROM pg_listening_channels())";
    const SELECT_INTO: &str = "SELECT 1 INTO pg_temp.t";
    let statements = [
        SELECT_INTO,
        "SELECT run_sql('CREATE TEMP TABLE t2 ()')",
        "SELECT run_sql('DECLARE c CURSOR WITH HOLD FOR SELECT 1')",
        "SELECT run_sql('LISTEN jobs')",
    ];
    for_each_route(|fixture| {
        create_run_sql_function(fixture);
        let db = fixture.open_db();
        let observers = fixture.open_observers(&db);
        check_cases(statements, |sql| {
            let result = db.execute(sql, &[]);
            if (fixture.route, sql) == (Route::PgBouncer, SELECT_INTO) {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::Usage);
            } else {
                result.unwrap();
            }
            for observer in &observers {
                assert_eq!(observer.query_scalar::<i64>(COUNT_OBJECTS, &[]).unwrap(), 0);
            }
        });
    });
}

#[test]
fn set_after_vertical_tab_is_reset() {
    for_each_route(|fixture| {
        let db = fixture.open_db();
        // A vertical tab is whitespace from PostgreSQL 17, and a syntax error in older versions.
        if let Err(error) = db.execute("\x0bSET app.tenant = 'a'", &[]) {
            let is_syntax_error = error.code() == Some(&SqlState::SYNTAX_ERROR);
            assert!(is_syntax_error || error.kind() == ErrorKind::Usage, "{error}");
        }
        let sql = "SELECT coalesce(current_setting('app.tenant', true), '')";
        assert_eq!(db.query_scalar::<String>(sql, &[]).unwrap(), "");
    });
}

#[test]
fn prepare_in_function_does_not_reach_next_caller() {
    let fixture = RouteFixture::new(Route::Direct);
    create_run_sql_function(&fixture);
    let db = fixture.open_db();
    check_cases(ExecutionPath::ALL, |path| {
        path.execute(&db, "SELECT run_sql('PREPARE hidden AS SELECT 1')", &[]).unwrap();
        let error = db.batch_execute("EXECUTE hidden").unwrap_err();
        assert_eq!(error.code(), Some(&SqlState::INVALID_SQL_STATEMENT_NAME), "{error}");
    });
}

fn create_run_sql_function(fixture: &RouteFixture) {
    fixture.server.execute(
        "CREATE FUNCTION run_sql(sql text) RETURNS void LANGUAGE plpgsql
         AS $$ BEGIN EXECUTE sql; END $$",
    );
}
