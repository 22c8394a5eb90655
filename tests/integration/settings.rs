//! The SQL and the settings that millpond adds do not change a result.

use std::thread;

use millpond::{Config, Db, ErrorKind, Isolation, Result, Tx, TxOptions};
use test_support::{Cluster, TestDb, loopback_url, wait_until};

use crate::assertions::{LONG_TIMEOUT, assert_contains};
use crate::endpoint::Endpoint;

const INSERT_CITY: &str = "INSERT INTO cities VALUES ('Umeå')";

/// Runs `test` for each endpoint, on a new database with the empty table `cities`.
fn for_each_endpoint(test: impl Fn(&Db, &TestDb)) {
    for endpoint in Endpoint::ALL {
        println!("{endpoint:?}");
        let server = create_database();
        let (port, _pgbouncer) = endpoint.start(&server);
        let db = Db::open(&loopback_url("postgres", port, server.name())).unwrap();
        db.set_max_open_conns(1);
        test(&db.with_timeout(LONG_TIMEOUT), &server);
    }
}

fn create_database() -> TestDb {
    let server = TestDb::new();
    server.execute("CREATE TABLE cities (name text)");
    server
}

fn read_cities(server: &TestDb) -> Vec<String> {
    server.query_scalar("SELECT ARRAY(SELECT name FROM cities)")
}

fn build_repeatable_read_options() -> TxOptions {
    TxOptions::new().isolation(Isolation::RepeatableRead).set_local("app.tenant", "a")
}

#[test]
fn set_local_takes_no_snapshot_before_lock_table() {
    for_each_endpoint(|db, server| {
        let mut writer = server.connect_admin();
        // The second iteration uses cached statements.
        for expected_count in [1, 2] {
            writer.batch_execute(&format!("BEGIN; {INSERT_CITY}")).unwrap();
            let row_count = thread::scope(|scope| {
                scope.spawn(|| {
                    wait_until("LOCK TABLE waits for the writer", || {
                        server.count_backends_where("wait_event_type = 'Lock'") == 1
                    });
                    writer.batch_execute("COMMIT").unwrap();
                });
                db.transaction_with(build_repeatable_read_options(), |tx| {
                    tx.execute("LOCK TABLE cities", &[])?;
                    tx.query_scalar::<i64>("SELECT count(*) FROM cities", &[])
                })
            });
            assert_eq!(row_count.unwrap(), expected_count);
        }
    });
}

#[test]
fn set_local_permits_set_transaction_snapshot() {
    for_each_endpoint(|db, server| {
        let mut exporter = server.connect_admin();
        exporter.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").unwrap();
        let id: String = exporter.query_one("SELECT pg_export_snapshot()", &[]).unwrap().get(0);
        server.execute(INSERT_CITY);
        let mut tx = db.begin_with(build_repeatable_read_options()).unwrap();
        tx.execute(&format!("SET TRANSACTION SNAPSHOT '{id}'"), &[]).unwrap();
        assert_eq!(tx.query_scalar::<i64>("SELECT count(*) FROM cities", &[]).unwrap(), 0);
    });
}

#[test]
fn set_transaction_isolation_as_first_statement_applies() {
    for_each_endpoint(|db, _| {
        for options in [TxOptions::new(), TxOptions::new().set_local("app.tenant", "a")] {
            let mut tx = db.begin_with(options).unwrap();
            tx.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", &[]).unwrap();
            let level: String = tx.query_scalar("SHOW transaction_isolation", &[]).unwrap();
            assert_eq!(level, "serializable");
        }
    });
}

#[test]
fn set_local_with_list_or_quoted_value_matches_set_config() {
    for_each_endpoint(|db, server| {
        server.execute(r#"CREATE SCHEMA app; CREATE SCHEMA "Odd, ""name""#);
        let schemas = "SELECT current_schemas(false)::text";
        let tenant = "SELECT current_setting('app.tenant')";
        for (name, value, sql) in [
            ("search_path", "app, public", schemas),
            ("SEARCH_PATH", "APP,public", schemas),
            ("search_path", r#""$user", "Odd, ""name", public"#, schemas),
            ("search_path", "", schemas),
            ("DateStyle", "German, DMY", "SHOW DateStyle"),
            ("app.tenant", r"it's a \ , $$ 'Umeå'; --", tenant),
            ("app.tenant", "", tenant),
            ("app.tenant", "DEFAULT", tenant),
            ("app.user", "a", "SELECT current_setting('app.user')"),
            ("role", "pg_monitor", "SELECT current_user::text"),
            ("TimeZone", "+3", "SHOW TimeZone"),
        ] {
            let mut admin = server.connect_admin();
            admin.execute("SELECT set_config($1, $2, false)", &[&name, &value]).unwrap();
            let expected: String = admin.query_one(sql, &[]).unwrap().get(0);
            let mut tx = db.begin_with(TxOptions::new().set_local(name, value)).unwrap();
            assert_eq!(tx.query_scalar::<String>(sql, &[]).unwrap(), expected, "{name} = {value}");
        }
    });
}

#[test]
fn client_encoding_in_config_fails_before_anything_is_stored() {
    let server = create_database();
    let config: Config = server.url().parse().unwrap();
    let result = Db::open_with(config.setting("client_encoding", "LATIN1"))
        .and_then(|db| db.execute(INSERT_CITY, &[]));
    assert_contains(&result.unwrap_err(), &["client_encoding", "LATIN1"]);
    assert_eq!(read_cities(&server), [""; 0]);
}

#[test]
fn client_encoding_in_startup_options_never_stores_wrong_text() {
    let server = create_database();
    let url = format!("{}?options=-cclient_encoding%3DLATIN1", server.url());
    match Db::open(&url).and_then(|db| db.execute(INSERT_CITY, &[])) {
        Ok(_) => assert_eq!(read_cities(&server), ["Umeå"]),
        Err(error) => assert_contains(&error, &["client_encoding"]),
    }
}

#[test]
fn set_client_encoding_on_conn_fails_before_anything_is_stored() {
    let server = create_database();
    let db = Db::open(&server.url()).unwrap();
    for sql in ["SET client_encoding = 'LATIN1'", "SET NAMES 'LATIN1'"] {
        let mut conn = db.conn().unwrap();
        let result = conn.batch_execute(sql).and_then(|()| conn.execute(INSERT_CITY, &[]));
        assert_contains(&result.unwrap_err(), &["client_encoding"]);
    }
    assert_eq!(read_cities(&server), [""; 0]);
}

#[test]
fn client_encoding_change_in_tx_fails_before_anything_is_stored() {
    for_each_endpoint(|db, server| {
        let insert = |tx: &mut Tx<'_>| tx.execute(INSERT_CITY, &[]);
        let insert_after = |sql| -> Result<u64> {
            db.transaction(|tx| tx.execute(sql, &[]).and_then(|_| insert(tx)))
        };
        for result in [
            db.transaction_with(TxOptions::new().set_local("client_encoding", "LATIN1"), insert),
            insert_after("SET LOCAL client_encoding = 'LATIN1'"),
            insert_after("SELECT set_config('client_' || 'encoding', 'LATIN1', true)"),
        ] {
            assert_contains(&result.unwrap_err(), &["client_encoding"]);
        }
        db.execute(INSERT_CITY, &[]).unwrap();
        assert_eq!(read_cities(server), ["Umeå"]);
    });
}

#[test]
fn invalid_utf8_in_sql_ascii_database_names_encoding_and_remedy() {
    let cluster = Cluster::start();
    let create = "CREATE DATABASE legacy ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0";
    cluster.connect_admin().batch_execute(create).unwrap();
    let db = Db::open(&loopback_url("postgres", cluster.port(), "legacy")).unwrap();
    db.batch_execute(r"CREATE TABLE cities AS SELECT E'Ume\xe5' AS name").unwrap();
    let error = db.query("SELECT name FROM cities", &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Database);
    assert_contains(&error, &["22021", "SQL_ASCII", "convert"]);
    let converted =
        "SELECT convert_from(convert(name::bytea, 'LATIN1', 'UTF8'), 'UTF8') FROM cities";
    assert_eq!(db.query_scalar::<String>(converted, &[]).unwrap(), "Umeå");
}

#[test]
fn begin_atomic_body_with_end_keyword_runs_in_tx() {
    for_each_endpoint(|db, server| {
        server.execute(r#"CREATE TABLE spans AS SELECT 7 AS "end", 1 AS "case""#);
        for body in [
            r#"SELECT "end" FROM spans;"#,
            r#"SELECT spans.end FROM spans;"#,
            r#"SELECT 7 AS end;"#,
            r#"SELECT "case" FROM spans; SELECT CASE WHEN true THEN 7 END;"#,
        ] {
            let create =
                format!("CREATE OR REPLACE FUNCTION get_end() RETURNS int BEGIN ATOMIC {body} END");
            let mut tx = db.begin().unwrap();
            tx.execute(&create, &[]).expect(body);
            tx.batch_execute(&create).expect(body);
            assert_eq!(tx.query_scalar::<i32>("SELECT get_end()", &[]).unwrap(), 7);
            tx.rollback().unwrap();
            assert!(server.query_scalar::<bool>("SELECT to_regproc('get_end') IS NULL"));
        }
    });
}
