//! The two routes from a `Db` to a test database.

use test_support::{PgBouncer, PoolMode, TestDb};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Direct,
    /// PgBouncer in transaction mode.
    PgBouncer,
}

impl Endpoint {
    pub const ALL: [Endpoint; 2] = [Endpoint::Direct, Endpoint::PgBouncer];

    /// Returns the port that reaches `server`, and the PgBouncer, if any, that listens on it.
    pub fn start(self, server: &TestDb) -> (u16, Option<PgBouncer>) {
        let pgbouncer = (self == Endpoint::PgBouncer)
            .then(|| PgBouncer::start(server.port(), PoolMode::Transaction));
        (pgbouncer.as_ref().map_or(server.port(), PgBouncer::port), pgbouncer)
    }
}
