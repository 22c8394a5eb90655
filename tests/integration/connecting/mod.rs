//! Connecting: configuration sources, authentication, TLS and host selection.

mod authentication;
mod config_sources;
mod credentials;
mod failover;
mod hosts;
pub(crate) mod servers;
mod timeouts;
mod tls;
mod transports;

use millpond::{Config, Db, Error, ErrorKind};

use crate::assertions::assert_error_contains;

#[track_caller]
fn parse_config(connection_string: &str) -> Config {
    connection_string.parse().unwrap()
}

#[track_caller]
fn open(connection_string: &str) -> Db {
    Db::open(connection_string).unwrap()
}

/// Opens a pool that keeps no idle connections, so that every call connects.
#[track_caller]
fn open_unpooled(config: Config) -> Db {
    let db = Db::open_with(config).unwrap();
    db.set_max_idle_conns(0);
    db
}

#[track_caller]
fn get_current_user(db: &Db) -> String {
    db.query_scalar("SELECT current_user::text", &[]).unwrap()
}

/// Asserts that `wait_until_ready` stops retrying and returns a `Connect` error that contains each
/// of `fragments`.
#[track_caller]
pub fn assert_permanent_connect_error(db: &Db, fragments: &[&str]) -> Error {
    let waited = db.wait_until_ready(std::time::Duration::from_secs(20));
    assert_error_contains(waited, ErrorKind::Connect, fragments)
}

#[track_caller]
pub fn get_setting(db: &Db, setting: &str) -> String {
    db.query_scalar("SELECT current_setting($1)", &[&setting]).unwrap()
}
