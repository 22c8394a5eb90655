//! The predicates of `Error`, on errors from the server and from a test double.

use millpond::postgres::error::SqlState;
use millpond::{Error, Isolation, TxOptions};

use super::fixture::{INSERT_ITEM, for_each_db};

/// Returns the unique, foreign key and serialization predicates, and the constraint's name.
fn classify_error(error: &Error) -> ([bool; 3], Option<&str>) {
    let predicates = [
        Error::is_unique_violation,
        Error::is_foreign_key_violation,
        Error::is_serialization_failure,
    ];
    (predicates.map(|predicate| predicate(error)), error.constraint())
}

#[test]
fn predicates_distinguish_server_errors() {
    for_each_db(|db, fixture| {
        fixture.server.execute(
            "CREATE TABLE parts (item int REFERENCES items ON DELETE RESTRICT CHECK (item > 0));
             INSERT INTO items VALUES (1); INSERT INTO parts VALUES (1)",
        );
        let cases = [
            ("INSERT INTO items VALUES (1)", [true, false, false], Some("items_pkey")),
            ("INSERT INTO parts VALUES (2)", [false, true, false], Some("parts_item_fkey")),
            ("DELETE FROM items", [false, true, false], Some("parts_item_fkey")),
            ("INSERT INTO parts VALUES (0)", [false; 3], Some("parts_item_check")),
            ("SELECT 1 / 0", [false; 3], None),
        ];
        for (sql, predicates, constraint) in cases {
            let error = db.execute(sql, &[]).unwrap_err();
            assert_eq!(classify_error(&error), (predicates, constraint), "{sql}");
        }

        let mut tx = db.begin_with(TxOptions::new().isolation(Isolation::RepeatableRead)).unwrap();
        tx.execute(INSERT_ITEM, &[&2, &"a"]).unwrap();
        fixture.server.execute("UPDATE items SET name = 'b'");
        let error = tx.execute("UPDATE items SET name = 'c'", &[]).unwrap_err();
        assert_eq!(classify_error(&error), ([false, false, true], None));
    });
}

#[test]
fn constructed_error_matches_the_server_error() {
    for_each_db(|db, _| {
        let actual = db.execute("INSERT INTO items VALUES (1), (1)", &[]).unwrap_err();
        let double =
            Error::from_sqlstate(SqlState::UNIQUE_VIOLATION, "duplicate", Some("items_pkey"));
        assert_eq!(classify_error(&double), classify_error(&actual));
        assert_eq!((double.kind(), double.outcome_unknown()), (actual.kind(), false));
    });
}
