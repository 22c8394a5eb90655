//! `run_script`.

mod dumps;
mod errors;
mod sessions;

use millpond::Db;
use test_support::TestDb;

/// Returns a database with an empty table `items`, and a pool of one connection to it.
fn open_database() -> (TestDb, Db) {
    let server = TestDb::new();
    server.execute("CREATE TABLE items (id int PRIMARY KEY, name text)");
    let db = Db::open(&server.url()).unwrap();
    db.set_max_open_conns(1);
    (server, db)
}

fn get_item_ids(server: &TestDb) -> Vec<i32> {
    server.query_scalar("SELECT ARRAY(SELECT id FROM items ORDER BY id)")
}
