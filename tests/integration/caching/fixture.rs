//! A database behind each endpoint, and the APIs through which a query can run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use millpond::{Db, Result};
use test_support::{FaultProxy, PgBouncer, TestDb};

use crate::assertions::LONG_TIMEOUT;
use crate::dynamic_values::{Parameter, bind_parameters, format_rows};
use crate::endpoint::Endpoint;

/// Slightly more than the 1 s within which a schema change by another session must apply.
pub const SCHEMA_CHECK_INTERVAL: Duration = Duration::from_millis(1050);

/// The value of `$1` in every query of `Api`.
const PARAMETER: Parameter = Parameter(2);

/// Sessions start with `search_path = app, public` and `TimeZone = America/New_York`.
pub struct CacheFixture {
    pub endpoint: Endpoint,
    /// Between the `Db` and the endpoint.
    pub proxy: FaultProxy,
    _pgbouncer: Option<PgBouncer>,
    pub server: TestDb,
}

impl CacheFixture {
    pub fn new(endpoint: Endpoint, schema: &str) -> CacheFixture {
        let server = TestDb::new();
        let name = server.name();
        server.execute(&format!(
            "ALTER DATABASE {name} SET search_path = app, public;
             ALTER DATABASE {name} SET TimeZone = 'America/New_York'"
        ));
        let (port, _pgbouncer) = endpoint.start(&server);
        let fixture = CacheFixture { endpoint, proxy: FaultProxy::start(port), _pgbouncer, server };
        fixture.recreate_schema(schema);
        fixture
    }

    /// Runs `schema` in an empty `public` schema, next to an empty `app` schema.
    pub fn recreate_schema(&self, schema: &str) {
        self.server.execute(&format!(
            "DROP SCHEMA IF EXISTS app, public CASCADE; CREATE SCHEMA app; CREATE SCHEMA public;
             SET search_path = public;
             CREATE FUNCTION run_sql(statement text) RETURNS bool LANGUAGE plpgsql
                 AS 'BEGIN EXECUTE statement; RETURN true; END';
             {schema}"
        ));
    }

    pub fn open_db(&self, connection_count: usize) -> Db {
        let db = Db::open(&self.server.url_via_proxy(&self.proxy)).unwrap();
        db.set_max_open_conns(connection_count);
        db.with_timeout(LONG_TIMEOUT)
    }

    pub fn count_round_trips<T>(&self, call: impl FnOnce() -> Result<T>) -> usize {
        let before = self.proxy.round_trip_count();
        call().unwrap();
        self.proxy.round_trip_count() - before
    }
}

/// Runs `test` concurrently for each endpoint, on a new database with `schema`.
pub fn for_each_endpoint(schema: &str, test: impl Fn(&CacheFixture) + Sync) {
    thread::scope(|scope| {
        for endpoint in Endpoint::ALL {
            let test = &test;
            let builder = thread::Builder::new().name(format!("{endpoint:?}"));
            builder
                .spawn_scoped(scope, move || test(&CacheFixture::new(endpoint, schema)))
                .unwrap();
        }
    });
}

/// Runs `test` for every case, also after a failure, and then reports the cases that failed.
#[track_caller]
pub fn for_each_case<T: Copy + std::fmt::Debug>(
    cases: impl IntoIterator<Item = T>,
    test: impl Fn(T),
) {
    let has_failed = |case: &T| catch_unwind(AssertUnwindSafe(|| test(*case))).is_err();
    let failed: Vec<_> = cases.into_iter().filter(has_failed).collect();
    assert!(failed.is_empty(), "failed cases: {failed:?}");
}

#[derive(Clone, Copy, Debug)]
pub enum Api {
    Db,
    Conn,
    Tx,
    Pipeline,
    Stream,
    Client,
}

impl Api {
    pub const ALL: [Api; 6] =
        [Api::Db, Api::Conn, Api::Tx, Api::Pipeline, Api::Stream, Api::Client];

    /// Runs `sql` in a lease of its own, and returns the formatted rows.
    pub fn query(self, db: &Db, sql: &str) -> Result<String> {
        let parameters = &bind_parameters(sql, &[PARAMETER])[..];
        Ok(format_rows(&match self {
            Api::Db => db.query(sql, parameters)?,
            Api::Conn => db.conn()?.query(sql, parameters)?,
            Api::Tx => db.transaction(|tx| tx.query(sql, parameters))?,
            Api::Pipeline => db.pipeline(&[(sql, parameters)])?.remove(0).rows,
            Api::Stream => {
                let mut rows = Vec::new();
                db.for_each_row(sql, parameters, |row| -> Result<()> {
                    rows.push(row);
                    Ok(())
                })?;
                rows
            }
            Api::Client => db.conn()?.client().query(sql, parameters)?,
        }))
    }

    /// Asserts that `sql` returns `expected` on both connections of `db`.
    #[track_caller]
    pub fn assert_rows(self, db: &Db, sql: &str, expected: &str) {
        assert_eq!(self.query(db, sql).unwrap(), expected, "{self:?}");
        let _held = db.conn().unwrap();
        assert_eq!(self.query(db, sql).unwrap(), expected, "{self:?}, on the other connection");
    }
}
