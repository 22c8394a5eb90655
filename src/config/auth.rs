//! Credentials and the authentication methods that the server may request.

use std::fmt;

use super::Host;
use super::modes::write_variant;
use super::parameters::Parameter;
use crate::error::Result;

/// The credentials for one new connection, which
/// [`Config::before_connect`](super::Config::before_connect) may change.
pub struct Login {
    pub(crate) user: String,
    pub(crate) password: Option<Vec<u8>>,
    host: String,
    port: u16,
}

impl Login {
    pub(crate) fn new(host: &Host, user: &str) -> Login {
        Login {
            user: user.to_owned(),
            password: None,
            host: host.name().into_owned(),
            port: host.port,
        }
    }

    /// The host name, or Unix socket directory, of this connection attempt.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port of this connection attempt.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The role to authenticate as.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// Authenticates as `user` instead of the configured role.
    pub fn set_user(&mut self, user: impl Into<String>) {
        self.user = user.into();
    }

    /// Authenticates with `password`, overriding the configured password and the password file.
    pub fn set_password(&mut self, password: impl AsRef<[u8]>) {
        self.password = Some(password.as_ref().to_vec());
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login")
            .field("host", &self.host)
            .field("port", &self.port)
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

/// An authentication method that the driver supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AuthMethod {
    /// The server requests no credentials, as with `trust`, `peer` and `cert`.
    None,
    Password,
    Md5,
    ScramSha256,
}

/// The values that `require_auth` accepts. Methods that the driver does not support map to `None`.
const METHODS: &[(&str, Option<AuthMethod>)] = &[
    ("none", Some(AuthMethod::None)),
    ("password", Some(AuthMethod::Password)),
    ("md5", Some(AuthMethod::Md5)),
    ("scram-sha-256", Some(AuthMethod::ScramSha256)),
    ("gss", None),
    ("sspi", None),
    ("oauth", None),
];

impl AuthMethod {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}

impl fmt::Display for AuthMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_variant(f, METHODS, &Some(*self))
    }
}

/// The set of methods that `require_auth` allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AuthMethods(u8);

impl AuthMethods {
    pub(super) const ALL: AuthMethods = AuthMethods(0b1111);

    pub(crate) fn allows(self, method: AuthMethod) -> bool {
        self.0 & method.bit() != 0
    }

    /// Parses a list of allowed methods, or a list of forbidden methods that are each prefixed by
    /// `!`.
    pub(super) fn parse(list: Parameter<'_>) -> Result<AuthMethods> {
        let forbids = list.text.trim_start().starts_with('!');
        let mut listed = 0;
        for item in list.items() {
            if item.text.starts_with('!') != forbids {
                return Err(list.build_error("cannot mix methods with and without `!`"));
            }
            let text = item.text.strip_prefix('!').unwrap_or(item.text);
            listed |= item.with_text(text).parse_enum(METHODS)?.map_or(0, AuthMethod::bit);
        }
        let allowed = if forbids { Self::ALL.0 & !listed } else { listed };
        if allowed == 0 {
            return Err(list.build_error(
                "allows no supported method; the supported methods are none, password, md5 and scram-sha-256",
            ));
        }
        Ok(AuthMethods(allowed))
    }
}
