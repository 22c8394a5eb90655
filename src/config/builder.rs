//! Builder methods that override the values of a parsed [`Config`].

use std::sync::Arc;
use std::time::Duration;

use super::{Config, Login, PoolMode, Reset};
use crate::error::BoxError;

impl Config {
    /// Sets the role to authenticate as. The default is the operating system user name.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = user.into();
        self
    }

    /// Sets the password, which is used verbatim. If `password` is empty, the password file
    /// applies.
    #[must_use]
    pub fn password(mut self, password: impl AsRef<[u8]>) -> Self {
        self.password = Some(password.as_ref().to_vec()).filter(|bytes| !bytes.is_empty());
        self
    }

    /// Sets the database. If `dbname` is unset or empty, the user name is used.
    #[must_use]
    pub fn dbname(mut self, dbname: impl Into<String>) -> Self {
        self.dbname = Some(dbname.into()).filter(|name| !name.is_empty());
        self
    }

    /// Sets the name that identifies the connections in `pg_stat_activity` and the server log.
    #[must_use]
    pub fn application_name(mut self, name: impl Into<String>) -> Self {
        self.application_name = Some(name.into());
        self
    }

    /// Sets the per-host timeout for DNS resolution, TCP, TLS and authentication combined. The
    /// default is 10 s, and [`Duration::ZERO`] disables the timeout.
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        self
    }

    /// Sets a server parameter, such as `search_path`, on every connection. It also applies after a
    /// session reset.
    ///
    /// Settings are applied in order, so the last `value` for a `name` takes effect. Behind a
    /// pooler they require [`PoolMode::Session`].
    #[must_use]
    pub fn setting(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Sets the server's `statement_timeout` as a [`setting`](Config::setting). [`Duration::ZERO`]
    /// disables the timeout.
    ///
    /// `timeout` is rounded up to whole milliseconds, so that a small value does not become zero,
    /// and is clamped to the server's maximum of about 24 days.
    #[must_use]
    pub fn statement_timeout(self, timeout: Duration) -> Self {
        let milliseconds = timeout.as_nanos().div_ceil(1_000_000);
        let milliseconds = i32::try_from(milliseconds).unwrap_or(i32::MAX);
        self.setting("statement_timeout", milliseconds.to_string())
    }

    /// Runs `hook` on each new connection before its first use. Its effects also hold after each
    /// session reset. If it returns an error, the connection is closed. Behind a pooler it requires
    /// [`PoolMode::Session`]. A second call replaces the first hook.
    ///
    /// If `hook` runs only `SET` statements, those are repeated as part of the reset. Any other
    /// hook is called again after each reset, which then costs round trips of its own.
    #[must_use]
    pub fn after_connect(
        mut self,
        hook: impl Fn(&mut postgres::Client) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.after_connect = Some(Arc::new(hook));
        self
    }

    /// Calls `hook` for the user and password of each new connection, to support credentials that
    /// expire. If it returns an error, the connection attempt fails.
    ///
    /// `hook` may be called concurrently. A second call replaces the first hook.
    ///
    /// ```
    /// let config = "postgres://app@db.example.com/shop"
    ///     .parse::<millpond::Config>()?
    ///     .before_connect(|login| {
    ///         login.set_password(std::fs::read_to_string("/run/secrets/token")?.trim());
    ///         Ok(())
    ///     });
    /// # Ok::<(), millpond::Error>(())
    /// ```
    #[must_use]
    pub fn before_connect(
        mut self,
        hook: impl Fn(&mut Login) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.before_connect = Some(Arc::new(hook));
        self
    }

    /// Sets when a released connection's session is reset. The default is [`Reset::WhenChanged`].
    #[must_use]
    pub fn reset(mut self, reset: Reset) -> Self {
        self.reset = reset;
        self
    }

    /// Sets the kind of pooler between this process and the server. The default is
    /// [`PoolMode::Detect`].
    #[must_use]
    pub fn pool_mode(mut self, mode: PoolMode) -> Self {
        self.pool_mode = mode;
        self
    }

    /// Uses `connector` for TLS. It alone determines what is verified: certificate files and the
    /// other `ssl*` parameters are ignored.
    ///
    /// `sslmode` still determines whether TLS is used. If it is unset, this method raises it to
    /// `require`; a mode from the connection string, the service file or `PGSSLMODE` is kept. For
    /// `sslnegotiation=direct`, `connector` must request the ALPN protocol `postgresql`.
    #[must_use]
    pub fn tls_connector(mut self, connector: native_tls::TlsConnector) -> Self {
        self.tls.set_connector(connector);
        self
    }

    /// Sets whether reads that are waiting for a connection may share a round trip. The default is
    /// `true`. Only reads without side effects share, and only while the pool is saturated.
    #[must_use]
    pub fn share_reads(mut self, is_enabled: bool) -> Self {
        self.shares_reads = is_enabled;
        self
    }

    /// Sets the number of prepared statements cached per connection. The default is 256, and 0
    /// disables the cache.
    #[must_use]
    pub fn statement_cache_capacity(mut self, capacity: usize) -> Self {
        self.statement_cache_capacity = capacity;
        self
    }

    /// Sets the time that the server has to complete a cancellation and any rollback that follows
    /// it. After `grace`, the connection is closed, which may leave the outcome unknown. The
    /// default is 250 ms; increase it for a server with high network latency.
    #[must_use]
    pub fn cancel_grace(mut self, grace: Duration) -> Self {
        self.cancel_grace = grace;
        self
    }

    /// Logs each statement that takes longer than `threshold`. The default is 1 s, and
    /// [`Duration::ZERO`] disables the log.
    #[must_use]
    pub fn slow_statement_threshold(mut self, threshold: Duration) -> Self {
        self.slow_statement = threshold;
        self
    }
}
