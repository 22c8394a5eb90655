//! BEGIN and its options, which are pipelined with the first statement.

use millpond::postgres::error::SqlState;
use millpond::{Error, ErrorKind, Executor, Isolation, Tx, TxOptions};

use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{Fixture, INSERT_ID, insert_id, read_ids};

type Call = fn(&mut Tx<'_>) -> millpond::Result<()>;

/// One call per write method. Each inserts id 1.
const WRITES: [Call; 8] = [
    |tx| tx.execute(INSERT_ID, &[&1]).map(drop),
    |tx| tx.batch_execute("INSERT INTO items VALUES (1)"),
    |tx| tx.execute_many(INSERT_ID, [(1,)]).map(drop),
    |tx| tx.pipeline(&[(INSERT_ID, &[&1])]).map(drop),
    |tx| tx.copy_in("COPY items (id) FROM STDIN", &b"1\n"[..]).map(drop),
    |tx| tx.copy_rows("items", &["id"], [(1,)]).map(drop),
    |tx| tx.transaction(|inner| inner.execute(INSERT_ID, &[&1]).map(drop)),
    |tx| Ok(tx.client().batch_execute("INSERT INTO items VALUES (1)")?),
];

fn read_setting(db: &mut impl Executor, name: &str) -> String {
    db.query_scalar("SELECT coalesce(current_setting($1, true), '')", &[&name]).unwrap()
}

#[test]
fn tx_options_override_server_defaults() {
    let Fixture { db, .. } = &Fixture::with_config(|config| {
        config
            .setting("default_transaction_isolation", "repeatable read")
            .setting("default_transaction_read_only", "on")
    });
    let modes = |options: TxOptions| {
        let mut tx = db.begin_with(options).unwrap();
        ["isolation", "read_only", "deferrable"]
            .map(|mode| read_setting(&mut tx, &format!("transaction_{mode}")))
    };
    let at = |isolation| TxOptions::new().isolation(isolation);
    assert_eq!(modes(TxOptions::new()), ["repeatable read", "on", "off"]);
    assert_eq!(modes(at(Isolation::Serializable).deferrable(true)), ["serializable", "on", "on"]);
    let writing = at(Isolation::ReadCommitted).read_only(false).deferrable(false);
    assert_eq!(modes(writing), ["read committed", "off", "off"]);
}

#[test]
fn read_only_transaction_rejects_write() {
    let fixture = Fixture::new();
    let options = TxOptions::new().read_only(true).isolation(Isolation::RepeatableRead);
    let written = fixture.db.transaction_with(options, |tx| tx.execute(INSERT_ID, &[&1]));
    assert_sqlstate(written, SqlState::READ_ONLY_SQL_TRANSACTION);
    fixture.assert_pool_clean();
}

#[test]
fn begin_with_options_and_settings_adds_no_round_trip() {
    let fixture = Fixture::new();
    let options = TxOptions::new()
        .isolation(Isolation::Serializable)
        .set_local("app.tenant", "acme")
        .set_local("application_name", "billing");
    let sql = "SELECT current_setting('app.tenant')";
    let read = |tx: &mut Tx<'_>| tx.query_scalar::<String>(sql, &[]);
    let on_db = || assert_eq!(fixture.db.transaction_with(&options, read).unwrap(), "acme");
    assert_eq!(fixture.count_cached_round_trips(on_db), 2);

    let mut conn = fixture.db.conn().unwrap();
    let on_conn = || assert_eq!(conn.transaction_with(&options, read).unwrap(), "acme");
    assert_eq!(fixture.count_round_trips(on_conn), 2);
}

#[test]
fn empty_transaction_sends_nothing_and_leaves_no_pending_begin() {
    let fixture = Fixture::new();
    let db = &fixture.db;
    let round_trips = fixture.count_round_trips(|| {
        db.begin().unwrap().commit().unwrap();
        db.begin().unwrap().rollback().unwrap();
        db.transaction(|tx| tx.transaction(|_| Ok::<_, Error>(()))).unwrap();
        drop(db.conn().unwrap().begin().unwrap());
        drop(db.begin_with(TxOptions::new().read_only(true)).unwrap());
    });
    assert_eq!(round_trips, 0);
    insert_id(&mut &*db, 1);
    assert_eq!(fixture.read_committed_ids(), [1]);
}

#[test]
fn first_call_of_any_kind_runs_inside_transaction() {
    let fixture = Fixture::new();
    for write in WRITES {
        let mut tx = fixture.db.begin().unwrap();
        write(&mut tx).unwrap();
        assert_eq!(read_ids(&mut tx), [1]);
        tx.rollback().unwrap();
        assert_eq!(fixture.read_committed_ids(), [0; 0]);
    }
    fixture.assert_pool_clean();
}

#[test]
fn failed_begin_aborts_transaction_for_any_first_call() {
    let fixture = Fixture::new();
    let options = TxOptions::new().set_local("work_mem", "plenty");
    for write in WRITES {
        fixture.db.prepare(INSERT_ID).unwrap();
        let mut tx = fixture.db.begin_with(&options).unwrap();
        let error = write(&mut tx).unwrap_err();
        assert!(error.to_string().contains("plenty") && error.index().is_none(), "{error:?}");
        WRITES.iter().for_each(|later| _ = later(&mut tx).unwrap_err());
        let error = tx.commit().unwrap_err();
        assert!(error.to_string().contains("plenty") && !error.outcome_unknown(), "{error:?}");
    }
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
}

#[test]
fn failed_begin_is_not_attributed_to_pipeline_statement() {
    let fixture = Fixture::new();
    let options = TxOptions::new().set_local("work_mem", "plenty");
    let results = fixture.db.transaction_with(options, |tx| tx.pipeline(&[("SELECT 1", &[])]));
    assert_eq!(assert_sqlstate(results, SqlState::INVALID_PARAMETER_VALUE).index(), None);
    fixture.assert_pool_clean();
}

#[test]
fn call_that_fails_before_sending_keeps_begin_pending() {
    let fixture = Fixture::new();
    fixture.db.prepare(INSERT_ID).unwrap();
    let mut tx = fixture.db.begin().unwrap();
    let error = assert_error_kind(tx.execute("\0", &[]), ErrorKind::Usage);
    assert_contains(&error, &["NUL"]);
    let error = assert_error_kind(
        tx.try_execute_many(INSERT_ID, [Err::<(), _>("none")]),
        ErrorKind::Stream,
    );
    assert_contains(&error, &["none"]);
    insert_id(&mut tx, 1);
    drop(tx);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
}

#[test]
fn set_local_treats_text_literally_and_needs_no_reset() {
    for conforming in ["on", "off"] {
        let fixture = Fixture::with_config(|config| {
            config.setting("standard_conforming_strings", conforming)
        });
        let db = &mut fixture.db.clone();
        for value in ["", "'); DROP TABLE items; --", "\\', false); --", "\\", "$$ $1 \"\n é"] {
            let options = TxOptions::new().set_local("app.who", "x").set_local("app.who", value);
            assert_eq!(read_setting(&mut db.begin_with(options).unwrap(), "app.who"), value);
            assert_eq!(read_setting(db, "app.who"), "");
        }
        let ping_with = |name, value| {
            db.transaction_with(TxOptions::new().set_local(name, value), |tx| tx.ping())
        };
        assert_sqlstate(ping_with("a.b', '', false); --", "x"), SqlState::INVALID_NAME);
        let error = assert_error_kind(ping_with("app.who", "a\0b"), ErrorKind::Usage);
        assert_contains(&error, &["NUL"]);
        assert_eq!(db.metrics().resets, 0);
        fixture.assert_pool_clean();
    }
}

#[test]
fn set_local_with_row_level_security_isolates_tenants() {
    let fixture = Fixture::new();
    let role = fixture.server.create_role().name;
    fixture.server.execute(&format!(
        "INSERT INTO items VALUES (1, 'acme'), (2, 'zenith'); GRANT SELECT ON items TO {role};
         ALTER TABLE items ENABLE ROW LEVEL SECURITY;
         CREATE POLICY tenant ON items USING (name = current_setting('app.tenant'))"
    ));
    for (tenant, id) in [("acme", 1), ("zenith", 2)] {
        let options = TxOptions::new().set_local("role", &role).set_local("app.tenant", tenant);
        assert!(!format!("{options:?}").contains(tenant));
        let mut tx = fixture.db.begin_with(options).unwrap();
        assert_eq!(read_ids(&mut tx), [id]);
        tx.commit().unwrap();
        assert_eq!(read_ids(&mut &fixture.db), [1, 2]);
    }
    assert_eq!(fixture.db.metrics().resets, 0);
}
