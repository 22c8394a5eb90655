//! DDL through the same `Db` applies immediately, and DDL from another session within 1 s.

use std::thread;

use millpond::{Db, Result};

use super::fixture::{Api, SCHEMA_CHECK_INTERVAL, for_each_case, for_each_endpoint};
use crate::dynamic_values::{Parameter, bind_parameters, format_rows};

/// `sql` returns `before` on `schema`, and `after` once `migration` has run.
struct SchemaChange {
    schema: &'static str,
    sql: &'static str,
    before: &'static str,
    migration: &'static str,
    after: &'static str,
}

/// Defines a module with the same tests for each `SchemaChange`.
macro_rules! test_schema_changes {
    ($($name:ident: $change:expr,)*) => {$(
        mod $name {
            use super::*;

            const CHANGE: SchemaChange = $change;

            #[test]
            fn through_same_db_applies_immediately() {
                CHANGE.assert_applies_immediately();
            }

            #[test]
            fn from_other_session_applies_within_one_second() {
                CHANGE.assert_applies_within_one_second();
            }

            #[test]
            fn in_transaction_applies_only_until_rollback() {
                CHANGE.assert_applies_until_rollback();
            }
        }
    )*};
}

const PRICE_SCHEMA: &str = "CREATE TYPE price AS (net int, tax int)";
const MOOD_SCHEMA: &str = "CREATE TYPE mood AS ENUM ('sad', 'calm', 'happy')";

test_schema_changes! {
    parameter_type_change: SchemaChange {
        schema: "CREATE TABLE events (at timestamp)",
        sql: "INSERT INTO events VALUES ($1) RETURNING extract(epoch FROM at)::int8 AS epoch",
        before: "epoch=7200",
        migration: "ALTER TABLE events ALTER at TYPE timestamptz",
        after: "epoch=7200",
    },
    result_column_change: SchemaChange {
        schema: "CREATE TABLE items AS SELECT 1 AS id, 500 AS cents",
        sql: "SELECT * FROM items",
        before: "id=1 cents=500",
        migration: "ALTER TABLE items DROP id, ADD id int DEFAULT 1",
        after: "cents=500 id=1",
    },
    composite_result_change: SchemaChange {
        schema: "CREATE TYPE price AS (net int, tax int);
            CREATE TABLE products AS SELECT (100, 20)::price AS price",
        sql: "SELECT price FROM products",
        before: "price=(net=100 tax=20)",
        migration: "ALTER TYPE price DROP ATTRIBUTE net, ADD ATTRIBUTE net int",
        after: "price=(tax=20 net=NULL)",
    },
    composite_parameter_change: SchemaChange {
        schema: PRICE_SCHEMA,
        sql: "SELECT ($1::price).net",
        before: "net=2",
        migration: "ALTER TYPE price DROP ATTRIBUTE net, ADD ATTRIBUTE net int",
        after: "net=2",
    },
    added_enum_value: SchemaChange {
        schema: MOOD_SCHEMA,
        sql: "SELECT 'sad'::mood",
        before: "mood=sad of sad|calm|happy",
        migration: "ALTER TYPE mood ADD VALUE 'angry'",
        after: "mood=sad of sad|calm|happy|angry",
    },
    renamed_enum_value: SchemaChange {
        schema: MOOD_SCHEMA,
        sql: "SELECT $1::mood::text",
        before: "text='happy'",
        migration: "ALTER TYPE mood RENAME VALUE 'happy' TO 'glad'",
        after: "text='glad'",
    },
    shadowing_table: SchemaChange {
        schema: "CREATE TABLE orders (id int)",
        sql: "INSERT INTO orders VALUES ($1) RETURNING tableoid = 'public.orders'::regclass AS is_public",
        before: "is_public=true",
        migration: "CREATE TABLE app.orders (id int)",
        after: "is_public=false",
    },
    shadowing_view: SchemaChange {
        schema: "CREATE TABLE orders AS SELECT 1 AS id",
        sql: "SELECT id FROM orders",
        before: "id=1",
        migration: "CREATE VIEW app.orders AS SELECT 2 AS id",
        after: "id=2",
    },
    function_overload: SchemaChange {
        schema: "CREATE FUNCTION describe(int8) RETURNS text RETURN 'int8'",
        sql: "SELECT describe($1)",
        before: "describe='int8'",
        migration: "CREATE FUNCTION public.describe(text) RETURNS text RETURN 'text'",
        after: "describe='text'",
    },
}

#[derive(Clone, Copy, Debug)]
enum MigrationPath {
    Execute,
    Script,
    DoBlock,
    Function,
    Pipeline,
    Conn,
    Tx,
    Client,
}

impl MigrationPath {
    const ALL: [MigrationPath; 8] = [
        MigrationPath::Execute,
        MigrationPath::Script,
        MigrationPath::DoBlock,
        MigrationPath::Function,
        MigrationPath::Pipeline,
        MigrationPath::Conn,
        MigrationPath::Tx,
        MigrationPath::Client,
    ];

    fn migrate(self, db: &Db, sql: &str) -> Result<()> {
        match self {
            MigrationPath::Execute => db.execute(sql, &[]).map(drop),
            MigrationPath::Script => db.batch_execute(&format!("SELECT 1; {sql}; SELECT 2")),
            MigrationPath::DoBlock => db.batch_execute(&format!("DO $$ BEGIN {sql}; END $$")),
            MigrationPath::Function => db.execute("SELECT run_sql($1)", &[&sql]).map(drop),
            MigrationPath::Pipeline => db.pipeline(&[(sql, &[])]).map(drop),
            MigrationPath::Conn => db.conn()?.execute(sql, &[]).map(drop),
            MigrationPath::Tx => db.transaction(|tx| tx.execute(sql, &[]).map(drop)),
            MigrationPath::Client => Ok(db.conn()?.client().batch_execute(sql)?),
        }
    }
}

impl SchemaChange {
    /// Runs `sql` twice on each connection, because a cache may start to apply on the second use.
    fn fill_caches(&self, db: &Db, api: Api) {
        (0..2).for_each(|_| api.assert_rows(db, self.sql, self.before));
    }

    fn assert_applies_immediately(&self) {
        for_each_endpoint("", |fixture| {
            // Only the first query after a migration meets outdated caches, so the API varies.
            let apis = Api::ALL.into_iter().cycle();
            for_each_case(MigrationPath::ALL.into_iter().zip(apis), |(path, api)| {
                fixture.recreate_schema(self.schema);
                let db = fixture.open_db(2);
                self.fill_caches(&db, api);
                path.migrate(&db, self.migration).unwrap();
                api.assert_rows(&db, self.sql, self.after);
            });
        });
    }

    fn assert_applies_within_one_second(&self) {
        for_each_endpoint(self.schema, |fixture| {
            let dbs = Api::ALL.map(|_| fixture.open_db(2));
            Api::ALL.into_iter().for_each(|api| self.fill_caches(&dbs[api as usize], api));
            fixture.server.execute(self.migration);
            thread::sleep(SCHEMA_CHECK_INTERVAL);
            for_each_case(Api::ALL, |api| {
                api.assert_rows(&dbs[api as usize], self.sql, self.after)
            });
        });
    }

    fn assert_applies_until_rollback(&self) {
        let parameters = bind_parameters(self.sql, &[Parameter(2)]);
        for_each_endpoint(self.schema, |fixture| {
            let db = fixture.open_db(2);
            self.fill_caches(&db, Api::Db);
            let mut tx = db.begin().unwrap();
            let mut savepoint = tx.begin().unwrap();
            savepoint.execute(self.migration, &[]).unwrap();
            assert_eq!(format_rows(&savepoint.query(self.sql, &parameters).unwrap()), self.after);
            savepoint.rollback().unwrap();
            assert_eq!(format_rows(&tx.query(self.sql, &parameters).unwrap()), self.before);

            tx.execute(self.migration, &[]).unwrap();
            assert_eq!(format_rows(&tx.query(self.sql, &parameters).unwrap()), self.after);
            tx.rollback().unwrap();
            Api::Db.assert_rows(&db, self.sql, self.before);
        });
    }
}

#[test]
fn uncommitted_type_change_is_invisible_to_other_leases_until_commit() {
    let sql = "SELECT 'sad'::mood";
    for_each_endpoint(MOOD_SCHEMA, |fixture| {
        let db = fixture.open_db(2);
        let mut tx = db.begin().unwrap();
        tx.batch_execute("ALTER TYPE mood RENAME VALUE 'happy' TO 'glad'").unwrap();
        assert_eq!(format_rows(&tx.query(sql, &[]).unwrap()), "mood=sad of sad|calm|glad");
        assert_eq!(Api::Db.query(&db, sql).unwrap(), "mood=sad of sad|calm|happy");
        tx.commit().unwrap();
        Api::Db.assert_rows(&db, sql, "mood=sad of sad|calm|glad");
    });
}

#[test]
fn schema_change_applies_to_conn_that_was_acquired_earlier() {
    let sql = "SELECT 'sad'::mood";
    for_each_endpoint(MOOD_SCHEMA, |fixture| {
        let db = fixture.open_db(2);
        let mut conn = db.conn().unwrap();
        let mut read_mood = || format_rows(&conn.query(sql, &[]).unwrap());
        assert_eq!(read_mood(), "mood=sad of sad|calm|happy");
        db.batch_execute("ALTER TYPE mood ADD VALUE 'angry'").unwrap();
        assert_eq!(read_mood(), "mood=sad of sad|calm|happy|angry");
        fixture.server.execute("ALTER TYPE mood ADD VALUE 'bored'");
        thread::sleep(SCHEMA_CHECK_INTERVAL);
        assert_eq!(read_mood(), "mood=sad of sad|calm|happy|angry|bored");
    });
}

#[test]
fn bulk_calls_after_parameter_type_change_store_same_instant() {
    for_each_endpoint("CREATE TABLE events (at timestamp)", |fixture| {
        let db = fixture.open_db(1);
        let insert_rows = || {
            db.execute_many("INSERT INTO events VALUES ($1)", [[Parameter(2)]; 2]).unwrap();
            db.copy_rows("events", &["at"], [[Parameter(2)]; 2]).unwrap();
        };
        insert_rows();
        db.batch_execute("TRUNCATE events; ALTER TABLE events ALTER at TYPE timestamptz").unwrap();
        insert_rows();
        let epochs = "SELECT array_agg(extract(epoch FROM at)::int8) FROM events";
        assert_eq!(fixture.server.query_scalar::<Vec<i64>>(epochs), [7200; 4]);
    });
}
