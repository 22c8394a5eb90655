//! Nested transactions, which use savepoints.

use millpond::postgres::error::SqlState;
use millpond::{Error, ErrorKind, Tx};

use crate::assertions::{assert_contains, assert_error_kind, assert_sqlstate};
use crate::queries::fixture::{Fixture, INSERT_ID, insert_id, read_ids};

#[test]
fn nested_transaction_rollback_undoes_only_its_own_scope() {
    /// Inserts `level` before the nested transaction and `-level` after it. Level 3 rolls back.
    fn nest_transaction(outer: &mut Tx<'_>, level: i32) {
        let mut tx = outer.begin().unwrap();
        insert_id(&mut tx, level);
        if level < 5 {
            nest_transaction(&mut tx, level + 1);
        }
        insert_id(&mut tx, -level);
        if level == 3 { tx.rollback().unwrap() } else { tx.commit().unwrap() }
    }
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    nest_transaction(&mut tx, 1);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [-2, -1, 1, 2]);
}

#[test]
fn error_in_savepoint_leaves_outer_transaction_usable_even_if_ignored() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    insert_id(&mut tx, 1);
    assert_sqlstate(
        tx.transaction(|inner| inner.execute(INSERT_ID, &[&1])),
        SqlState::UNIQUE_VIOLATION,
    );
    let ignored_error = tx.transaction(|inner| {
        insert_id(inner, 2);
        Ok(inner.execute(INSERT_ID, &[&1]).is_ok())
    });
    let error = assert_error_kind(ignored_error, ErrorKind::TransactionAborted);
    assert_contains(&error, &["duplicate key"]);
    insert_id(&mut tx, 3);
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1, 3]);
}

#[test]
fn savepoints_are_pipelined_with_first_statement() {
    let fixture = Fixture::new();
    fixture.db.prepare(INSERT_ID).unwrap();
    let mut tx = fixture.db.begin().unwrap();
    let mut outer = tx.begin().unwrap();
    let mut inner = outer.begin().unwrap();
    assert_eq!(fixture.count_round_trips(|| insert_id(&mut inner, 1)), 1);
    drop(inner);
    insert_id(&mut outer, 2);
    outer.commit().unwrap();
    assert_eq!(fixture.count_round_trips(|| tx.transaction(|_| Ok::<_, Error>(())).unwrap()), 0);
    assert_eq!(read_ids(&mut tx), [2]);
}

#[test]
fn rollback_to_user_savepoint_recovers_aborted_transaction() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    insert_id(&mut tx, 1);
    tx.execute("SAVEPOINT mine", &[]).unwrap();
    tx.execute(INSERT_ID, &[&1]).unwrap_err();
    tx.execute("ROLLBACK TO SAVEPOINT mine", &[]).unwrap();
    tx.commit().unwrap();
    assert_eq!(fixture.read_committed_ids(), [1]);
}

#[test]
fn failed_savepoint_rollback_aborts_transaction() {
    let fixture = Fixture::new();
    let mut tx = fixture.db.begin().unwrap();
    tx.batch_execute("SAVEPOINT mine").unwrap();
    let mut inner = tx.begin().unwrap();
    inner.batch_execute("INSERT INTO items VALUES (1); RELEASE mine").unwrap();
    inner.rollback().unwrap_err();
    let error = assert_error_kind(tx.commit(), ErrorKind::TransactionAborted);
    assert_contains(&error, &["savepoint"]);
    assert_eq!(fixture.read_committed_ids(), [0; 0]);
}
