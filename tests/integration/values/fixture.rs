//! A schema behind each route, and each handle that can query it.

use millpond::{AnyExecutor, Db, Executor};

use crate::faults::calls::check_cases;
use crate::faults::routes::{Route, RouteFixture, for_each_route};

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'happy');
    CREATE TABLE items (id serial PRIMARY KEY, name text);
    CREATE TABLE events (
        id int8 PRIMARY KEY, token uuid, mood mood, body jsonb, at timestamptz, price numeric,
        duration interval
    )";

pub const INSERT_ITEM: &str = "INSERT INTO items VALUES ($1, $2)";
pub const TOKEN: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

/// In the select list, `generate_series` sends its rows without storing them first.
pub const HUGE_QUERY: &str = "SELECT generate_series(1, 200000000)";

#[derive(Clone, Copy, Debug)]
enum Handle {
    Db,
    Conn,
    Tx,
}

/// Runs `test` for each route, with a pool of one connection.
#[track_caller]
pub fn for_each_db(test: impl Fn(&Db, &RouteFixture)) {
    for_each_route(|fixture| {
        fixture.server.execute(SCHEMA);
        // The cost of `HUGE_QUERY` would start the JIT compiler, which delays its first row.
        fixture.server.execute(&format!("ALTER DATABASE {} SET jit = off", fixture.server.name()));
        test(&fixture.open_db(), fixture);
    });
}

/// Runs `test` on a `Db`, a `Conn` and a `Tx` for each route, with empty tables. The `Tx` must be
/// able to commit afterwards.
#[track_caller]
pub fn for_each_handle(test: impl Fn(&mut AnyExecutor<'_>)) {
    for_each_db(|db, fixture| {
        check_cases([Handle::Db, Handle::Conn, Handle::Tx], |handle| {
            fixture.server.execute("TRUNCATE items, events RESTART IDENTITY");
            match handle {
                Handle::Db => test(&mut AnyExecutor::new(db)),
                Handle::Conn => test(&mut AnyExecutor::new(db.conn().unwrap())),
                Handle::Tx => {
                    let mut tx = db.begin().unwrap();
                    test(&mut AnyExecutor::new(&mut tx));
                    tx.commit().unwrap();
                }
            }
        });
    });
}

/// Behind a pooler, a connection that sent a cancel request is replaced, because the request could
/// still reach another caller's statement.
#[track_caller]
pub fn assert_connection_was_kept(db: &Db, fixture: &RouteFixture) {
    db.ping().unwrap();
    assert_eq!(db.stats().in_use, 0);
    if fixture.route == Route::Direct || fixture.proxy.cancel_request_count() == 0 {
        assert_eq!(db.metrics().dials, 1);
    }
}

#[track_caller]
pub fn count_rows(executor: &mut impl Executor, table: &str) -> i64 {
    executor.query_scalar(&format!("SELECT count(*) FROM {table}"), &[]).unwrap()
}

#[track_caller]
pub fn list_item_ids(executor: &mut impl Executor) -> Vec<i32> {
    executor.query_scalar("SELECT array(SELECT id FROM items ORDER BY id)", &[]).unwrap()
}
