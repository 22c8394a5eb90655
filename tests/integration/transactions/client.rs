//! `postgres::Client` calls interleaved with millpond calls on one connection.

use std::io::{Read, Write};

use millpond::ErrorKind;
use millpond::postgres::Client;
use millpond::postgres::error::SqlState;
use millpond::postgres::fallible_iterator::FallibleIterator;

use super::DEFERRED_UNIQUE_NAME;
use crate::assertions::{LONG_TIMEOUT, assert_contains, assert_sqlstate};
use crate::queries::fixture::{
    Fixture, INSERT_ID, UNBOUNDED_QUERY, insert_id, read_ids, short_deadline,
};

const COPY_IN: &str = "COPY items FROM STDIN";

fn read_first_row(client: &mut Client, sql: &str) {
    let mut rows = client.query_raw(sql, [0; 0]).unwrap();
    assert_eq!(rows.next().unwrap().unwrap().get::<_, i64>(0), 1);
}

fn copy_in(client: &mut Client, data: &str) -> millpond::Result<u64> {
    let mut writer = client.copy_in(COPY_IN)?;
    writer.write_all(data.as_bytes()).unwrap();
    Ok(writer.finish()?)
}

#[test]
fn client_and_conn_calls_interleave_on_one_session() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    let statement = conn.client().prepare(INSERT_ID).unwrap();
    for id in [0, 2] {
        assert_eq!(conn.client().execute(&statement, &[&id]).unwrap(), 1);
        insert_id(&mut conn, id + 1);
        let duplicate = conn.client().execute(&statement, &[&id]).map_err(Into::into);
        assert_eq!(
            assert_sqlstate(duplicate, SqlState::UNIQUE_VIOLATION).kind(),
            ErrorKind::Conflict
        );
    }
    assert_eq!(read_ids(&mut conn), [0, 1, 2, 3]);
    drop(conn);
    drop(statement);
    fixture.assert_pool_clean();
}

#[test]
fn unread_client_rows_do_not_affect_later_calls() {
    let fixture = Fixture::new();
    let large_query = "SELECT generate_series(1, 30000::int8)";
    let mut conn = fixture.db.conn().unwrap();
    read_first_row(conn.client(), large_query);
    insert_id(&mut conn, 1);

    let mut tx = conn.begin().unwrap();
    insert_id(&mut tx, 2);
    read_first_row(tx.client(), large_query);
    tx.commit().unwrap();

    read_first_row(conn.client(), large_query);
    drop(conn);
    assert_eq!(fixture.read_committed_ids(), [1, 2]);
    fixture.assert_pool_clean();
}

#[test]
fn rollback_cancels_unread_unbounded_client_result() {
    let fixture = Fixture::new();
    read_first_row(fixture.db.begin().unwrap().client(), UNBOUNDED_QUERY);
    fixture.assert_pool_clean();
}

#[test]
fn client_transactions_and_portals_work_on_conn() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    let mut client_tx = conn.client().transaction().unwrap();
    client_tx.execute(INSERT_ID, &[&1]).unwrap();
    let portal = client_tx.bind(UNBOUNDED_QUERY, &[]).unwrap();
    for first in [1, 3] {
        assert_eq!(client_tx.query_portal(&portal, 2).unwrap()[0].get::<_, i64>(0), first);
    }
    drop(portal);
    client_tx.commit().unwrap();

    conn.client().transaction().unwrap().execute(INSERT_ID, &[&2]).unwrap();

    let mut failed = conn.client().transaction().unwrap();
    failed.execute(INSERT_ID, &[&1]).unwrap_err();
    assert_sqlstate(failed.commit().map_err(Into::into), SqlState::IN_FAILED_SQL_TRANSACTION);

    conn.transaction(|tx| tx.execute(INSERT_ID, &[&3])).unwrap();
    drop(conn);
    assert_eq!(fixture.read_committed_ids(), [1, 3]);
    fixture.assert_pool_clean();
}

#[test]
fn commit_or_rollback_through_client_is_rejected_and_leaves_tx_usable() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    for (id, sql) in (1..).zip(["COMMIT", "COMMIT; BEGIN", "ROLLBACK", "ROLLBACK; BEGIN"]) {
        insert_id(&mut tx, id);
        let result = tx.client().batch_execute(sql).map_err(millpond::Error::from);
        assert_contains(&assert_sqlstate(result, SqlState::FEATURE_NOT_SUPPORTED), &["Tx::commit"]);
        assert_eq!(fixture.read_committed_ids(), [0; 0]);
    }
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1, 2, 3, 4]);
    fixture.assert_pool_clean();
}

#[test]
fn client_error_aborts_tx() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    tx.client().batch_execute("INSERT INTO items VALUES (1); SELECT 1 / 0").unwrap_err();
    assert_sqlstate(tx.commit(), SqlState::DIVISION_BY_ZERO);
    fixture.assert_pool_clean();
}

#[test]
fn client_copy_in_and_copy_out_preserve_rows() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    let data: String = (0..20_000).map(|id| format!("{id}\tname\n")).collect();
    assert_eq!(copy_in(tx.client(), &data).unwrap(), 20_000);
    let mut copied = String::new();
    tx.client().copy_out("COPY items TO STDOUT").unwrap().read_to_string(&mut copied).unwrap();
    assert!(copied == data);
    tx.client().copy_out("COPY items TO STDOUT").unwrap().read_exact(&mut [0]).unwrap();
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids().len(), 20_000);
    fixture.assert_pool_clean();
}

#[test]
fn statement_errors_are_reported_after_failed_client_copy() {
    let fixture = Fixture::new();
    fixture.server.execute(DEFERRED_UNIQUE_NAME);
    let failures: [fn(&mut Client); 4] = [
        |client| _ = copy_in(client, "not a number\tname\n").unwrap_err(),
        |client| _ = copy_in(client, "1\ttwin\n2\ttwin\n").unwrap_err(),
        |client| client.copy_in(COPY_IN).unwrap().write_all(b"1\tunfinished\n").unwrap(),
        |client| _ = client.execute(COPY_IN, &[]).unwrap_err(),
    ];
    for fail in failures {
        let mut conn = fixture.db.conn().unwrap();
        fail(conn.client());
        conn.client().batch_execute("SELECT 1 / 0").unwrap_err();
        conn.batch_execute("SELECT 1 / 0").unwrap_err();
        drop(conn);
        assert_eq!(read_ids(&mut &fixture.db), [0; 0]);
    }
}

#[test]
fn notifications_received_during_query_or_idle_reach_client() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.execute("LISTEN news", &[]).unwrap();
    conn.execute("NOTIFY news, 'during a query'", &[]).unwrap();
    fixture.server.execute("NOTIFY news, 'while idle'");
    for payload in ["during a query", "while idle"] {
        let notification = conn.client().notifications().timeout_iter(LONG_TIMEOUT).next().unwrap();
        assert_eq!(notification.unwrap().payload(), payload);
    }
    conn.ping().unwrap();
}

#[test]
fn client_call_is_cancelled_at_deadline() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    conn.set_deadline(short_deadline());
    let slept = conn.client().batch_execute("SELECT pg_sleep(60)").map_err(Into::into);
    assert_eq!(assert_sqlstate(slept, SqlState::QUERY_CANCELED).kind(), ErrorKind::Timeout);
    drop(conn);
    fixture.assert_pool_clean();
}

#[test]
fn notification_wait_fails_after_failed_copy_closes_connection() {
    let fixture = Fixture::new();
    let mut conn = fixture.db.conn().unwrap();
    let client = conn.client();
    assert_sqlstate(copy_in(client, "not a number\tname\n"), SqlState::INVALID_TEXT_REPRESENTATION);
    client.notifications().timeout_iter(LONG_TIMEOUT).next().unwrap_err();
}
