//! From an address to an authenticated client: the socket, TLS as `sslmode` requires, and startup.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use postgres::error::SqlState;
use socket2::SockAddr;

use super::error::{
    classify_error, classify_io_error, is_transient, merge_errors, message_contains_any,
};
use super::notices::build_notice_handler;
use crate::config::{Config, SslMode};
use crate::connection::{Connection, Endpoint, TlsEndpoint, Transport};
use crate::context;
use crate::driver::Driver;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::Protocol;
use crate::session::Shared;

const IP_ADDRESS_HINT: &str = "an IP address must be in the certificate's subjectAltName, because \
    the TLS library, unlike libpq, does not accept it in the common name (CN); reissue the \
    certificate, or use sslmode=verify-ca";

/// One address, and the credentials to use there.
pub(crate) struct Target<'a> {
    pub(crate) address: SockAddr,
    /// The name that the certificate must have. A Unix socket has none, and never uses TLS.
    pub(crate) host_name: Option<&'a str>,
    pub(crate) user: &'a str,
    pub(crate) password: Option<&'a [u8]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TlsUse {
    Off,
    IfOffered,
    Required,
}

/// Connects to `target`, with a second attempt if `sslmode` allows one.
pub(crate) fn connect_to_address(
    shared: &Shared,
    target: &Target<'_>,
    deadline: Option<Instant>,
) -> Result<Driver> {
    let config = &shared.config;
    let (first_use, second_use) =
        match target.host_name.map_or(SslMode::Disable, |_| config.tls.mode) {
            SslMode::Disable => (TlsUse::Off, None),
            SslMode::Allow => (TlsUse::Off, Some(TlsUse::Required)),
            SslMode::Prefer => (TlsUse::IfOffered, Some(TlsUse::Off)),
            _ => (TlsUse::Required, None),
        };
    let mut attempt = Attempt { config, target, shared, deadline, has_used_tls: false };
    let first_error = match attempt.connect(first_use) {
        Ok(driver) => return Ok(driver),
        Err(error) => error,
    };
    let may_depend_on_tls = match first_error.code() {
        Some(code) => code.code().starts_with("28") || *code == SqlState::PROTOCOL_VIOLATION,
        None => attempt.has_used_tls && !context::has_passed(deadline),
    };
    match second_use {
        Some(tls_use) if may_depend_on_tls && (tls_use == TlsUse::Off) == attempt.has_used_tls => {
            attempt
                .connect(tls_use)
                .map_err(|second_error| select_primary_error(first_error, second_error))
        }
        _ => Err(first_error),
    }
}

/// Merges the errors of two attempts. The one that got further in the startup comes first.
fn select_primary_error(first: Error, second: Error) -> Error {
    let rank = |error: &Error| {
        error.code().map(|code| *code != SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
    };
    let (primary, other) =
        if rank(&second) > rank(&first) { (second, first) } else { (first, second) };
    merge_errors(primary, "the other attempt that sslmode allows:", Some(other))
}

struct Attempt<'a> {
    config: &'a Config,
    target: &'a Target<'a>,
    shared: &'a Shared,
    deadline: Option<Instant>,
    has_used_tls: bool,
}

impl Attempt<'_> {
    fn connect(&mut self, tls_use: TlsUse) -> Result<Driver> {
        let address = self.target.address.clone();
        let mut transport = Transport::connect(&address, self.deadline)
            .map_err(|error| classify_io_error("opening the socket", error))?;
        let mut tls = None;
        if let Some(host) = self.target.host_name {
            transport
                .configure_tcp_timeouts(self.config)
                .map_err(|error| classify_io_error("configuring TCP keepalive", error))?;
            if tls_use != TlsUse::Off {
                tls = self.negotiate_tls(&mut transport, host, tls_use)?;
            }
        }
        let protocol =
            Protocol::new(self.config.require_auth, Arc::clone(&self.shared.catalog.version));
        let endpoint = Endpoint { address, tls };
        let mut connection = Connection::new(
            transport,
            endpoint,
            protocol,
            self.config.cancel_grace,
            build_notice_handler(&self.shared.hook),
        );
        connection.start_internal(self.deadline);
        let result = Driver::start(connection, self.build_driver_config())
            .map_err(|error| classify_io_error("starting the driver", error))?;
        result.map_err(|error| classify_error("authentication", error))
    }

    fn negotiate_tls(
        &mut self,
        transport: &mut Transport,
        host: &str,
        tls_use: TlsUse,
    ) -> Result<Option<TlsEndpoint>> {
        let settings = &self.config.tls;
        let files = settings.load()?;
        let is_offered = settings.direct
            || transport
                .send_ssl_request(self.deadline)
                .map_err(|error| classify_io_error("the TLS request", error))?;
        if !is_offered {
            let message = format!("the server does not offer TLS (sslmode={})", settings.mode);
            let is_optional = tls_use == TlsUse::IfOffered;
            return if is_optional {
                Ok(None)
            } else {
                Err(Error::new(ErrorKind::Connect, message))
            };
        }
        let connector = settings.connector(&files)?;
        let endpoint = TlsEndpoint { connector, host: host.to_owned(), is_direct: settings.direct };
        self.has_used_tls = true;
        transport.start_tls(&endpoint, self.deadline).map_err(|error| {
            let error = classify_io_error("the TLS handshake", error);
            if host.parse::<IpAddr>().is_ok()
                && message_contains_any(&error, &["IP address mismatch"])
            {
                error.with_hint(IP_ADDRESS_HINT)
            } else if settings.direct && is_transient(&error) {
                error.with_hint("sslnegotiation=direct needs PostgreSQL 17 or later")
            } else {
                error
            }
        })?;
        Ok(Some(endpoint))
    }

    fn build_driver_config(&self) -> postgres::Config {
        let (config, mut driver_config) = (self.config, postgres::Config::new());
        driver_config.user(self.target.user).channel_binding(config.channel_binding);
        self.target.password.inspect(|password| _ = driver_config.password(password));
        config.dbname.as_ref().inspect(|dbname| _ = driver_config.dbname(dbname));
        config.options.as_ref().inspect(|options| _ = driver_config.options(options));
        config.application_name.as_ref().inspect(|name| _ = driver_config.application_name(name));
        driver_config
    }
}
