//! `Db::begin_test`: a `Db` whose work is never committed.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use millpond::postgres::error::SqlState;
use millpond::{Db, ErrorKind, TxOptions};
use test_support::{PgBouncer, PoolMode, TestDb};

use crate::assertions::{assert_error_contains, assert_error_kind, assert_sqlstate};

const INSERT: &str = "INSERT INTO items VALUES ($1)";

fn open_test_db() -> (TestDb, Db) {
    let server = TestDb::new();
    server.execute(
        "CREATE TABLE items (id int PRIMARY KEY);
         CREATE TABLE tags (item int REFERENCES items DEFERRABLE INITIALLY DEFERRED)",
    );
    let test_db = Db::open(&server.url()).unwrap().begin_test().unwrap();
    (server, test_db)
}

fn list_ids(db: &Db) -> Vec<i32> {
    db.query_scalar("SELECT ARRAY(SELECT id FROM items ORDER BY id)", &[]).unwrap()
}

fn count_committed(server: &TestDb) -> i64 {
    server.query_scalar("SELECT count(*) FROM items")
}

#[test]
fn writes_of_every_call_are_visible_in_test_and_rolled_back_by_last_clone() {
    let (server, _) = open_test_db();
    let pgbouncer = PgBouncer::start(server.port(), PoolMode::Transaction);
    for url in [server.url(), pgbouncer.url(server.name())] {
        let db = Db::open(&url).unwrap();
        let test_db = db.begin_test().unwrap();
        test_db.execute(INSERT, &[&1]).unwrap();
        test_db
            .batch_execute("INSERT INTO items VALUES (2); INSERT INTO items VALUES (3)")
            .unwrap();
        test_db.transaction(|tx| tx.execute_deferred(INSERT, &[&4])).unwrap();
        test_db.execute_many(INSERT, [(5,)]).unwrap();
        test_db.copy_rows("items", &["id"], [(6,)]).unwrap();
        test_db.copy_in("COPY items FROM STDIN", &b"7\n"[..]).unwrap();
        drop(test_db.query_iter("INSERT INTO items VALUES (8) RETURNING id", &[]).unwrap());
        let mut conn = test_db.conn().unwrap();
        let mut client_tx = conn.client().transaction().unwrap();
        client_tx.execute(INSERT, &[&9]).unwrap();
        client_tx.commit().unwrap();
        conn.discard();

        let clone = test_db.clone();
        drop(test_db);
        assert_eq!(list_ids(&clone), [1, 2, 3, 4, 5, 6, 7, 8, 9]);
        assert_eq!((count_committed(&server), db.stats().in_use), (0, 1));
        drop(clone);
        assert_eq!((list_ids(&db), db.stats().in_use, db.metrics().dials), (vec![], 0, 1));
    }
}

#[test]
fn failed_call_or_transaction_undoes_only_its_own_work() {
    let (_server, db) = open_test_db();
    db.execute(INSERT, &[&1]).unwrap();
    assert_sqlstate(db.execute(INSERT, &[&1]), SqlState::UNIQUE_VIOLATION);
    assert_sqlstate(db.execute("SELEKT", &[]), SqlState::SYNTAX_ERROR);
    let result =
        db.transaction(|tx| tx.execute(INSERT, &[&2]).and_then(|_| tx.execute(INSERT, &[&1])));
    assert_sqlstate(result, SqlState::UNIQUE_VIOLATION);
    db.begin().unwrap().execute(INSERT, &[&3]).unwrap();
    let short = db.with_timeout(Duration::from_millis(100));
    assert_error_kind(short.execute("SELECT pg_sleep(60)", &[]), ErrorKind::Timeout);

    let mut conn = db.conn().unwrap();
    conn.execute(INSERT, &[&4]).unwrap();
    assert_sqlstate(conn.execute(INSERT, &[&4]), SqlState::UNIQUE_VIOLATION);
    conn.execute(INSERT, &[&5]).unwrap();
    drop(conn);
    assert_eq!(list_ids(&db), [1, 4, 5]);
}

#[test]
fn commit_in_sql_is_rejected() {
    let (server, db) = open_test_db();
    assert_error_kind(db.batch_execute("INSERT INTO items VALUES (1); COMMIT"), ErrorKind::Usage);
    let in_do_block = db.batch_execute("DO $$ BEGIN INSERT INTO items VALUES (1); COMMIT; END $$");
    assert_sqlstate(in_do_block, SqlState::INVALID_TRANSACTION_TERMINATION);
    db.execute(INSERT, &[&2]).unwrap();
    assert!(db.conn().unwrap().client().batch_execute("COMMIT").is_err());
    assert_eq!((list_ids(&db), count_committed(&server)), (vec![2], 0));
}

#[test]
fn deferred_constraint_is_checked_where_call_would_commit() {
    let (_server, db) = open_test_db();
    let tag = "INSERT INTO tags VALUES ($1)";
    assert_sqlstate(db.execute(tag, &[&1]), SqlState::FOREIGN_KEY_VIOLATION);
    assert_sqlstate(db.transaction(|tx| tx.execute(tag, &[&1])), SqlState::FOREIGN_KEY_VIOLATION);
    for id in [1, 2] {
        db.transaction(|tx| tx.execute(tag, &[&id]).and_then(|_| tx.execute(INSERT, &[&id])))
            .unwrap();
    }
    assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM tags", &[]).unwrap(), 2);
}

#[test]
fn transaction_options_and_session_state_end_with_their_call() {
    let (_server, db) = open_test_db();
    let options = TxOptions::new().set_local("app.tenant", "acme").read_only(true);
    let read_tenant = "SELECT current_setting('app.tenant', true)";
    let tenant: String =
        db.transaction_with(&options, |tx| tx.query_scalar(read_tenant, &[])).unwrap();
    assert_eq!(tenant, "acme");
    assert_eq!(db.query_scalar::<String>(read_tenant, &[]).unwrap(), "");
    let write = db.transaction_with(&options, |tx| tx.execute(INSERT, &[&1]));
    assert_sqlstate(write, SqlState::READ_ONLY_SQL_TRANSACTION);
    for id in [1, 2] {
        db.transaction(|tx| {
            tx.execute("CREATE TEMP TABLE staging (id int) ON COMMIT DROP", &[])?;
            tx.execute(INSERT, &[&id])
        })
        .unwrap();
    }
    assert_error_kind(db.execute("SET work_mem = '1MB'", &[]), ErrorKind::Usage);
}

#[test]
fn threads_take_turns_on_the_connection() {
    let (server, db) = open_test_db();
    thread::scope(|scope| {
        for first_id in [0, 10, 20, 30] {
            let db = &db;
            scope.spawn(move || {
                for id in first_id..first_id + 10 {
                    db.transaction(|tx| tx.execute(INSERT, &[&id])).unwrap();
                    assert!(db.execute(INSERT, &[&id]).unwrap_err().is_unique_violation());
                }
            });
        }
    });
    assert_eq!((list_ids(&db), count_committed(&server)), ((0..40).collect(), 0));
}

#[test]
fn call_from_thread_that_has_the_connection_fails_instead_of_deadlocking() {
    let (_server, db) = open_test_db();
    let result = db.transaction(|_| db.execute(INSERT, &[&1]));
    assert_error_contains(result, ErrorKind::Usage, &["deadlock", "begin_test", file!()]);

    let tx = db.begin().unwrap();
    let short_wait_db = db.with_wait_timeout(Duration::from_millis(20));
    let result = thread::spawn(move || short_wait_db.ping()).join().unwrap();
    assert_error_contains(result, ErrorKind::WaitTimeout, &["another thread", "begin_test"]);
    drop(tx);
    db.ping().unwrap();
}

#[test]
fn worker_that_outlives_the_test_keeps_the_transaction_open() {
    let (server, db) = open_test_db();
    let (sender, receiver) = mpsc::channel();
    let mut tx = db.begin().unwrap();
    let worker = thread::spawn(move || {
        receiver.recv().unwrap();
        tx.execute(INSERT, &[&1]).and_then(|_| tx.commit())
    });
    drop(db);
    sender.send(()).unwrap();
    worker.join().unwrap().unwrap();
    assert_eq!(count_committed(&server), 0);
}

#[test]
fn nested_test_transaction_is_rolled_back_on_its_own() {
    let (_server, db) = open_test_db();
    db.execute(INSERT, &[&1]).unwrap();
    let inner = db.begin_test().unwrap();
    inner.execute(INSERT, &[&2]).unwrap();
    assert_eq!(list_ids(&inner), [1, 2]);
    drop(inner);
    assert_eq!(list_ids(&db), [1]);
}

#[test]
fn rollback_on_client_is_rejected_and_commits_nothing() {
    let (server, db) = open_test_db();
    let sql = format!("ROLLBACK; {}", INSERT.replace("$1", "1"));
    assert!(db.conn().unwrap().client().batch_execute(&sql).is_err());
    assert_eq!(count_committed(&server), 0);
}

#[test]
fn error_on_client_does_not_abort_test() {
    let (_server, db) = open_test_db();
    db.execute(INSERT, &[&1]).unwrap();
    assert!(db.conn().unwrap().client().batch_execute("SELECT 1/0").is_err());
    assert_eq!(list_ids(&db), [1]);
}

#[test]
fn deferred_constraint_created_after_write_stays_deferred() {
    let (_server, db) = open_test_db();
    db.batch_execute("CREATE TABLE owners (id int PRIMARY KEY)").unwrap();
    db.batch_execute(
        "CREATE TABLE pets (id int REFERENCES owners DEFERRABLE INITIALLY DEFERRED);
         INSERT INTO pets VALUES (1); INSERT INTO owners VALUES (1)",
    )
    .unwrap();
    let error = db.execute("INSERT INTO pets VALUES (2)", &[]).unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::FOREIGN_KEY_VIOLATION));
}
