//! The row count, call site and SQL of `Event::Statement`.

use std::ops::ControlFlow;

use millpond::{Error, Event, Executor};

use super::{open_db, record_events};

#[test]
fn statement_event_has_row_count_of_each_method() {
    let (server, db) = open_db();
    server.execute("CREATE TABLE items (id int)");
    let take_counts = record_events(&db, |event| match event {
        Event::Statement { row_count, .. } => Some(*row_count),
        _ => None,
    });
    let (insert, select) = ("INSERT INTO items VALUES ($1)", "SELECT id FROM items");

    db.execute(insert, &[&1]).unwrap();
    db.execute_many(insert, [(2,), (3,)]).unwrap();
    db.copy_rows("items", &["id"], [(4,), (5,), (6,)]).unwrap();
    db.query(select, &[]).unwrap();
    db.pipeline(&[(insert, &[&7]), (select, &[])]).unwrap();
    db.query("SHOW search_path", &[]).unwrap();
    assert_eq!(take_counts(), [1, 2, 3, 6, 8, 1].map(Some));

    assert_eq!(db.query_iter_as::<(i32,)>(select, &[]).unwrap().count(), 7);
    assert_eq!(db.query_iter_as::<(i32,)>(select, &[]).unwrap().take(2).count(), 2);
    db.for_each_row_while(select, &[], |_| ControlFlow::Break(())).unwrap();
    db.for_each_row("DELETE FROM items", &[], |_| Ok::<_, Error>(())).unwrap();
    assert_eq!(take_counts(), [7, 2, 1, 7].map(Some));

    db.query_one(select, &[]).unwrap_err();
    db.batch_execute(select).unwrap();
    assert_eq!(take_counts(), [None, None]);
}

/// Returns the line of each call.
fn call_each_method(executor: &mut impl Executor) -> Vec<u32> {
    let sql = "SELECT 1";
    vec![
        executor.execute(sql, &[]).map(|_| line!()).unwrap(),
        executor.query_scalar::<i32>(sql, &[]).map(|_| line!()).unwrap(),
        executor.query_iter(sql, &[]).map(|_| line!()).unwrap(),
        executor.query_iter_as::<(i32,)>(sql, &[]).map(|_| line!()).unwrap(),
        executor.query_text(sql, &[]).map(|_| line!()).unwrap(),
        executor.for_each_row(sql, &[], |_| Ok::<_, Error>(())).map(|()| line!()).unwrap(),
        executor.pipeline(&[(sql, &[])]).map(|_| line!()).unwrap(),
        executor.execute_many("SELECT $1::int", [(1,)]).map(|_| line!()).unwrap(),
        executor.batch_execute(sql).map(|()| line!()).unwrap(),
        executor.transaction(|_| Ok::<_, Error>(line!())).unwrap(),
    ]
}

#[test]
fn statement_event_has_call_site_on_db_conn_and_tx() {
    let (_server, db) = open_db();
    let take_lines = record_events(&db, |event| match event {
        Event::Statement { location, .. } => Some((location.file(), location.line())),
        _ => None,
    });

    let mut lines = call_each_method(&mut &db);
    lines.push(db.query_iter("SELECT 1", &[]).map(|_| line!()).unwrap());
    let mut conn = db.conn().unwrap();
    lines.extend(call_each_method(&mut conn));
    let mut tx = conn.begin().unwrap();
    lines.extend(call_each_method(&mut tx));
    lines.push(tx.execute_deferred("SELECT 1", &[]).map(|()| line!()).unwrap());
    lines.push(tx.commit().map(|()| line!()).unwrap());

    let expected: Vec<_> = lines.into_iter().map(|line| (file!(), line)).collect();
    assert_eq!(take_lines(), expected);
}

#[test]
fn statement_event_names_failed_statement_of_pipeline() {
    let (_server, db) = open_db();
    let take_statements = record_events(&db, |event| match event {
        Event::Statement { sql, error, .. } => {
            Some((sql.to_string(), error.and_then(Error::index)))
        }
        _ => None,
    });
    for sql in ["SELECT missing", "SELECT 1 / (random() * 0)", "SELECT $1::int"] {
        db.pipeline(&[("SELECT 1", &[]), (sql, &[]), ("SELECT 3", &[])]).unwrap_err();
        assert_eq!(take_statements(), [(sql.to_owned(), Some(1))]);
    }
}
