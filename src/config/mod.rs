//! Connection configuration: libpq's connection strings, environment variables and files, and
//! millpond's own settings.
//!
//! `syntax` parses a string into `Parameters`, `service` and `environment` supply defaults, and
//! `resolve` converts the result to a [`Config`]. Passwords and certificates can be rotated, so
//! `passfile` and `tls` read their files on each connection attempt. This module does no network
//! I/O.

mod auth;
mod builder;
mod environment;
mod file;
mod hosts;
mod keys;
mod modes;
mod parameters;
mod passfile;
mod resolve;
mod service;
mod syntax;
#[cfg(test)]
mod tests;
mod tls;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use postgres::config::ChannelBinding;

pub use auth::Login;
pub(crate) use auth::{AuthMethod, AuthMethods};
pub(crate) use hosts::{Host, HostAddress};
pub use modes::{PoolMode, Reset};
pub(crate) use modes::{SslMode, TargetSessionAttrs};
use tls::TlsSettings;

use crate::error::{BoxError, Error, ErrorKind, Result};
use environment::Environment;

type AfterConnect = Arc<dyn Fn(&mut postgres::Client) -> Result<(), BoxError> + Send + Sync>;
type BeforeConnect = Arc<dyn Fn(&mut Login) -> Result<(), BoxError> + Send + Sync>;

/// The hosts, credentials and session settings for new connections.
///
/// Parse it from a URL or a `key=value` string in the syntax that `psql` accepts. Omitted
/// parameters come from the service file, then the `PG*` variables, then libpq's defaults, so `""`
/// is valid. The builder methods override all of these sources.
///
/// `Display` prints the user, hosts and database. `Display`, `Debug` and parse errors never include
/// a password.
///
/// ```
/// use std::time::Duration;
///
/// use millpond::Config;
///
/// let config = "postgres://app:secret@db.example.com:5432/shop?sslmode=verify-full"
///     .parse::<Config>()?
///     .application_name("billing")
///     .setting("search_path", "billing, public")
///     .statement_timeout(Duration::from_secs(5));
/// assert_eq!(config.to_string(), "app@db.example.com:5432/shop");
/// # Ok::<(), millpond::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    /// Never empty.
    pub(crate) hosts: Vec<Host>,
    pub(crate) user: String,
    /// If `None`, the server uses the user name as the database name.
    pub(crate) dbname: Option<String>,
    pub(crate) options: Option<String>,
    pub(crate) application_name: Option<String>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) keepalive: Option<Keepalive>,
    /// `None` unless set explicitly, so that an explicit zero differs from the default.
    pub(crate) tcp_user_timeout: Option<Duration>,
    pub(crate) target_session_attrs: TargetSessionAttrs,
    pub(crate) load_balance_hosts: bool,
    pub(crate) channel_binding: ChannelBinding,
    pub(crate) require_auth: AuthMethods,
    pub(crate) tls: TlsSettings,
    pub(crate) pool_mode: PoolMode,
    /// Session settings, in application order.
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) after_connect: Option<AfterConnect>,
    pub(crate) before_connect: Option<BeforeConnect>,
    pub(crate) reset: Reset,
    pub(crate) statement_cache_capacity: usize,
    pub(crate) cancel_grace: Duration,
    /// The slow statement threshold. Zero disables the log.
    pub(crate) slow_statement: Duration,
    pub(crate) shares_reads: bool,
    password: Option<Vec<u8>>,
    passfile: Option<PathBuf>,
}

/// TCP keepalive timing, and the number of unacknowledged probes that closes the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keepalive {
    pub(crate) idle: Duration,
    pub(crate) interval: Duration,
    pub(crate) count: u32,
}

impl Config {
    /// Returns the configured password, or else the current matching entry of the password file.
    pub(crate) fn password_for(&self, host: &Host, user: &str) -> Option<Vec<u8>> {
        let dbname = self.dbname.as_deref().unwrap_or(user);
        self.password
            .clone()
            .or_else(|| passfile::find_password(self.passfile.as_deref()?, host, dbname, user))
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Config> {
        resolve::resolve(text, &Environment::from_process())
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<String> = self.hosts.iter().map(Host::to_string).collect();
        let dbname = self.dbname.as_ref().unwrap_or(&self.user);
        write!(f, "{}@{}/{dbname}", self.user, hosts.join(","))
    }
}

impl fmt::Debug for Config {
    /// Also omits `options` and the values of settings, because applications pass secrets in them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings: Vec<&String> = self.settings.iter().map(|(name, _)| name).collect();
        f.debug_struct("Config")
            .field("target", &self.to_string())
            .field("tls", &self.tls)
            .field("connect_timeout", &self.connect_timeout)
            .field("target_session_attrs", &self.target_session_attrs)
            .field("pool_mode", &self.pool_mode)
            .field("reset", &self.reset)
            .field("settings", &settings)
            .finish_non_exhaustive()
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
