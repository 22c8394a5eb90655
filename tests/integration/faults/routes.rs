//! A fixture in which all callers share one backend, directly or through PgBouncer.

use millpond::{Config, Db};

use super::calls::check_cases;
use crate::assertions::LONG_TIMEOUT;
use test_support::{FaultProxy, PgBouncer, PoolMode, TestDb, loopback_url};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Direct,
    /// Transaction mode, with one backend.
    PgBouncer,
}

/// A database with the table `notes`, for a role that row-level security applies to.
pub struct RouteFixture {
    pub route: Route,
    /// Between the pools and the server or PgBouncer.
    pub proxy: FaultProxy,
    pgbouncer: Option<PgBouncer>,
    pub server: TestDb,
    url: String,
}

impl RouteFixture {
    pub fn new(route: Route) -> RouteFixture {
        let server = TestDb::new();
        let role = server.create_role();
        server.execute(
            "ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC;
             ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO PUBLIC;
             CREATE TABLE notes (note text)",
        );
        let pgbouncer = (route == Route::PgBouncer).then(|| {
            PgBouncer::builder(server.port(), PoolMode::Transaction)
                .set("default_pool_size", "1")
                .user(&role.name, &role.password)
                .start()
        });
        let proxy = FaultProxy::start(pgbouncer.as_ref().map_or(server.port(), PgBouncer::port));
        let userinfo = format!("{}:{}", role.name, role.password);
        let url = loopback_url(&userinfo, proxy.port(), server.name());
        RouteFixture { route, proxy, pgbouncer, server, url }
    }

    pub fn open_db(&self) -> Db {
        self.open_db_with(|config| config)
    }

    /// Opens a pool of one connection, whose calls time out instead of blocking indefinitely.
    pub fn open_db_with(&self, configure: impl FnOnce(Config) -> Config) -> Db {
        let db = Db::open_with(configure(self.url.parse().unwrap())).unwrap();
        db.set_max_open_conns(1);
        db.with_timeout(LONG_TIMEOUT)
    }

    /// Returns each pool that shares the backend of `db`: a second one behind PgBouncer, and `db`.
    pub fn open_observers(&self, db: &Db) -> Vec<Db> {
        self.pgbouncer.iter().map(|_| self.open_db()).chain([db.clone()]).collect()
    }

    /// Calls `operation` twice to fill the caches, and counts the round trips of a third call.
    pub fn count_warm_round_trips(&self, operation: impl Fn()) -> usize {
        operation();
        operation();
        let initial_count = self.proxy.round_trip_count();
        operation();
        self.proxy.round_trip_count() - initial_count
    }
}

/// Runs `test` with a new fixture for each route.
#[track_caller]
pub fn for_each_route(test: impl Fn(&RouteFixture)) {
    check_cases([Route::Direct, Route::PgBouncer], |route| test(&RouteFixture::new(route)));
}
