//! The session and the transactions of a script, directly and behind a pooler.

use millpond::{Config, Db, ErrorKind};
use test_support::{PgBouncer, PoolMode};

use super::{get_item_ids, open_database};
use crate::assertions::assert_error_contains;

/// Needs no session state, but its statements cannot share a transaction or a Query message.
const STATELESS_SCRIPT: &str = "
    CREATE INDEX CONCURRENTLY first ON items (name);
    CREATE INDEX CONCURRENTLY second ON items (name);
    DO $$ BEGIN
        INSERT INTO items VALUES (1);
        COMMIT;
    END $$;
    COPY items (id) FROM stdin;\n2\n\\.
    BEGIN; SET LOCAL lock_timeout = '1s';
    COPY items FROM stdin (FORMAT csv);\n3,\"a;\nb\"\n\\.
    COMMIT;
    COPY items TO stdout;
    VACUUM items";

#[test]
fn statements_run_separately_directly_and_behind_transaction_pooler() {
    for uses_pooler in [false, true] {
        let (server, _) = open_database();
        let pooler = uses_pooler.then(|| PgBouncer::start(server.port(), PoolMode::Transaction));
        let url = pooler.as_ref().map_or(server.url(), |pooler| pooler.url(server.name()));
        Db::open(&url).unwrap().run_script(STATELESS_SCRIPT.as_bytes()).unwrap();
        assert_eq!(get_item_ids(&server), [1, 2, 3]);
        assert!(server.query_scalar::<bool>("SELECT to_regclass('second') IS NOT NULL"));
    }
}

#[test]
fn session_state_is_rejected_behind_transaction_pooler_and_works_in_session_mode() {
    let (server, _) = open_database();
    let script = "\\restrict key\nSET search_path = '';\nINSERT INTO public.items VALUES (1);";
    let pooler = PgBouncer::start(server.port(), PoolMode::Transaction);
    let result = Db::open(&pooler.url(server.name())).unwrap().run_script(script.as_bytes());
    let expected = ["line 2: SET is rejected behind a pooler", "0 statements had run"];
    assert!(!assert_error_contains(result, ErrorKind::Usage, &expected).outcome_unknown());

    let pooler = PgBouncer::start(server.port(), PoolMode::Session);
    let config: Config = pooler.url(server.name()).parse().unwrap();
    let db = Db::open_with(config.pool_mode(millpond::PoolMode::Session)).unwrap();
    db.run_script(script.as_bytes()).unwrap();
    assert_eq!(get_item_ids(&server), [1]);
}

#[test]
fn transaction_left_open_is_rolled_back_with_error() {
    let (server, db) = open_database();
    let script = &b"BEGIN; INSERT INTO items VALUES (1);"[..];
    let expected = ["ends inside a transaction", "2 statements had run"];
    assert!(
        !assert_error_contains(db.run_script(script), ErrorKind::Usage, &expected)
            .outcome_unknown()
    );

    let mut conn = db.conn().unwrap();
    assert_error_contains(conn.run_script(script), ErrorKind::Usage, &expected);
    conn.run_script(&b"BEGIN; SELECT 1 / 0;"[..]).unwrap_err();
    conn.execute("INSERT INTO items VALUES (2)", &[]).unwrap();
    assert_eq!(get_item_ids(&server), [2]);
}

#[test]
fn script_joins_transaction_that_caller_opened() {
    let (server, db) = open_database();
    let mut conn = db.conn().unwrap();
    for (id, ending) in [(1, "ROLLBACK"), (2, "COMMIT")] {
        conn.batch_execute("BEGIN").unwrap();
        conn.run_script(format!("COPY items (id) FROM stdin;\n{id}\n\\.").as_bytes()).unwrap();
        conn.batch_execute(ending).unwrap();
    }
    assert_eq!(get_item_ids(&server), [2]);
}

#[test]
fn string_syntax_follows_setting_that_server_reports() {
    let (server, db) = open_database();
    let script = r"
        DO $$ BEGIN PERFORM set_config('standard_conforming_' || 'strings', 'off', false); END $$;
        INSERT INTO items VALUES (1, 'a\';b'); RESET ALL; INSERT INTO items VALUES (2, 'c\');";
    db.run_script(script.as_bytes()).unwrap();
    let names: Vec<String> =
        server.query_scalar("SELECT ARRAY(SELECT name FROM items ORDER BY id)");
    assert_eq!(names, ["a';b", r"c\"]);
}

#[test]
fn conn_returns_to_utf8_however_script_ends() {
    let (_server, db) = open_database();
    let mut conn = db.conn().unwrap();
    for (ending, is_ok) in
        [(&b""[..], true), (b"SELECT \xe9", false), (b"BEGIN; SELECT 1 / 0", false)]
    {
        let script = [b"SET client_encoding = 'LATIN1';", ending].concat();
        assert_eq!(conn.run_script(&script[..]).is_ok(), is_ok);
        assert_eq!(conn.query_scalar::<i32>("SELECT length('é')", &[]).unwrap(), 1);
    }
}

#[test]
fn cached_statements_follow_search_path_and_hidden_ddl_of_script() {
    let (server, db) = open_database();
    db.set_max_open_conns(2);
    server.execute("CREATE SCHEMA other; CREATE TABLE other.items (id text)");
    let insert = "INSERT INTO items (id) VALUES ($1)";
    let mut conn = db.conn().unwrap();
    conn.execute(insert, &[&"1"]).unwrap();
    db.execute(insert, &[&"2"]).unwrap();

    conn.run_script(&b"SELECT set_config('search_path', 'other', false)"[..]).unwrap();
    conn.execute(insert, &[&"007"]).unwrap();
    assert_eq!(server.query_scalar::<String>("SELECT id FROM other.items"), "007");

    conn.run_script(&b"DO $$ BEGIN ALTER TABLE public.items ALTER id TYPE text; END $$"[..])
        .unwrap();
    db.execute(insert, &[&"008"]).unwrap();
    assert_eq!(server.query_scalar::<String>("SELECT min(id) FROM items"), "008");
}
