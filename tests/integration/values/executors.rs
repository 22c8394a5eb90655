//! `Executor` through smart pointers and guards, and `AnyExecutor` in a struct.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, RwLock};

use millpond::postgres::types::Type;
use millpond::{AnyExecutor, Executor};

use super::fixture::{INSERT_ITEM, count_rows, for_each_db, list_item_ids};

struct Repository<'a> {
    db: AnyExecutor<'a>,
}

impl<'a> Repository<'a> {
    fn new(executor: impl Executor + Send + 'a) -> Repository<'a> {
        Repository { db: AnyExecutor::new(executor) }
    }

    fn insert_item(&mut self, id: i32) {
        self.db.transaction(|tx| tx.execute(INSERT_ITEM, &[&id, &"a"])).unwrap();
    }
}

#[test]
fn any_executor_runs_in_the_transaction_that_it_wraps() {
    for_each_db(|db, _| {
        Repository::new(db.clone()).insert_item(1);
        Repository::new(db.conn().unwrap()).insert_item(2);
        let mut tx = db.begin().unwrap();
        Repository::new(&mut tx).insert_item(3);
        assert_eq!(list_item_ids(&mut tx), [1, 2, 3]);
        tx.rollback().unwrap();
        Repository::new(db.begin().unwrap()).insert_item(4);
        assert_eq!(list_item_ids(&mut &*db), [1, 2]);
    });
}

#[test]
fn immutable_arc_runs_queries_while_executor_is_imported() {
    for_each_db(|db, _| {
        let shared = Arc::new(db.clone());
        shared.execute(INSERT_ITEM, &[&1, &"a"]).unwrap();
        assert_eq!(count_rows(&mut &shared, "items"), 1);
        assert_eq!(count_rows(&mut Arc::clone(&shared), "items"), 1);
    });
}

#[test]
fn guards_and_boxes_run_in_the_transaction_that_they_hold() {
    for_each_db(|db, _| {
        let mut tx = db.begin().unwrap();
        tx.execute(INSERT_ITEM, &[&1, &"a"]).unwrap();
        assert_eq!(count_rows(&mut Mutex::new(&mut tx).lock().unwrap(), "items"), 1);
        assert_eq!(count_rows(&mut RwLock::new(&mut tx).write().unwrap(), "items"), 1);
        assert_eq!(count_rows(&mut parking_lot::Mutex::new(&mut tx).lock(), "items"), 1);
        assert_eq!(count_rows(&mut RefCell::new(&mut tx).borrow_mut(), "items"), 1);
        assert_eq!(count_rows(&mut Box::new(tx), "items"), 1);
        assert_eq!(count_rows(&mut &*db, "items"), 0);
    });
}

#[test]
fn prepared_statement_exposes_its_columns_and_parameter_types() {
    for_each_db(|db, _| {
        let statement = db.prepare("SELECT name FROM items WHERE id = $1 LIMIT $2").unwrap();
        assert_eq!(statement.params(), [Type::INT4, Type::INT8]);
        let columns = statement.columns().iter().map(|column| (column.name(), column.type_()));
        assert_eq!(columns.collect::<Vec<_>>(), [("name", &Type::TEXT)]);
    });
}
