//! `Db` through a real PgBouncer, in each of its pool modes.

mod authentication;
mod backend_state;
mod bulk;
mod cancellation;
mod encoded;
mod isolation;
mod modes;
mod schema_changes;
mod shared_backends;

use std::time::Duration;

use millpond::{Config, Db};

use crate::connecting::assert_permanent_connect_error;
use test_support::{PgBouncer, PoolMode, TestDb};

const ALL_MODES: [PoolMode; 3] = [PoolMode::Session, PoolMode::Transaction, PoolMode::Statement];

/// A new database, and a PgBouncer in front of it.
struct PgBouncerFixture {
    pgbouncer: PgBouncer,
    server: TestDb,
}

impl PgBouncerFixture {
    fn new(mode: PoolMode) -> PgBouncerFixture {
        PgBouncerFixture::with_settings(mode, &[])
    }

    /// Uses transaction mode with one backend, so that every client observes any leaked session
    /// state.
    fn with_single_backend() -> PgBouncerFixture {
        PgBouncerFixture::with_settings(PoolMode::Transaction, &[("default_pool_size", "1")])
    }

    fn with_settings(mode: PoolMode, settings: &[(&str, &str)]) -> PgBouncerFixture {
        let server = TestDb::new();
        let builder = PgBouncer::builder(server.port(), mode);
        let builder =
            settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value));
        PgBouncerFixture { pgbouncer: builder.start(), server }
    }

    fn url(&self) -> String {
        self.pgbouncer.url(self.server.name())
    }

    fn build_config(&self, query: &str) -> Config {
        config_with_long_grace_period(&format!("{}?{query}", self.url()))
    }

    fn open_db(&self) -> Db {
        Db::open_with(self.build_config("")).unwrap()
    }
}

/// The long grace period lets a cancel request end a call before the connection is closed, even on
/// a loaded machine.
fn config_with_long_grace_period(url: &str) -> Config {
    url.parse::<Config>().unwrap().cancel_grace(Duration::from_secs(20))
}
