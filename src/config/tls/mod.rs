//! Builds a TLS connector from the `ssl*` parameters and the files that they name.

mod files;
mod pem;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use native_tls::{Protocol, TlsConnector};
use parking_lot::Mutex;

use super::environment::Environment;
use super::parameters::Parameters;
use super::{SslMode, invalid};
use crate::error::{Error, ErrorKind, Result};

use files::{Locations, Roots, TlsFiles};

/// Each TLS version with its minor number, because `Protocol` does not implement `Ord`.
const VERSIONS: &[(&str, (u8, Protocol))] = &[
    ("TLSv1", (0, Protocol::Tlsv10)),
    ("TLSv1.1", (1, Protocol::Tlsv11)),
    ("TLSv1.2", (2, Protocol::Tlsv12)),
    ("TLSv1.3", (3, Protocol::Tlsv13)),
];

#[derive(Clone)]
pub(crate) struct TlsSettings {
    pub(crate) mode: SslMode,
    /// Whether to start the TLS handshake without an SSLRequest.
    pub(crate) direct: bool,
    is_mode_explicit: bool,
    locations: Locations,
    key_password: Option<String>,
    sni: bool,
    min_version: Protocol,
    max_version: Option<Protocol>,
    own_connector: Option<TlsConnector>,
    /// The most recent connector, and the file contents that it was built from.
    cache: Arc<Mutex<Option<(TlsFiles, TlsConnector)>>>,
}

impl TlsSettings {
    pub(super) fn resolve(parameters: &Parameters, environment: &Environment) -> Result<Self> {
        let locations = resolve_locations(parameters, environment)?;
        let system_roots = matches!(locations.roots, Roots::System);
        let explicit_mode = parameters.parse_enum("sslmode", SslMode::VARIANTS)?;
        let mode = match explicit_mode {
            None if system_roots => SslMode::VerifyFull,
            explicit => explicit.unwrap_or(SslMode::Prefer),
        };
        // Public authorities issue certificates to anyone, so the host name must be verified too.
        if system_roots && mode != SslMode::VerifyFull {
            return Err(invalid(format!(
                "`sslrootcert=system` requires `sslmode=verify-full`, not `{mode}`"
            )));
        }
        let direct = parameters
            .parse_enum("sslnegotiation", &[("postgres", false), ("direct", true)])?
            .unwrap_or(false);
        if direct && mode < SslMode::Require {
            return Err(invalid(format!(
                "`sslnegotiation=direct` requires `sslmode=require` or stronger, not `{mode}`"
            )));
        }
        let (min_version, max_version) = resolve_versions(parameters)?;
        Ok(TlsSettings {
            mode,
            direct,
            is_mode_explicit: explicit_mode.is_some(),
            locations,
            key_password: parameters.get_string("sslpassword"),
            sni: parameters.parse_bool("sslsni")?.unwrap_or(true),
            min_version,
            max_version,
            own_connector: None,
            cache: Arc::default(),
        })
    }

    pub(super) fn set_connector(&mut self, connector: TlsConnector) {
        self.own_connector = Some(connector);
        if !self.is_mode_explicit {
            self.mode = self.mode.max(SslMode::Require);
        }
    }

    /// Reads the current certificate and key files. This is cheap enough for every connection
    /// attempt.
    pub(crate) fn load(&self) -> Result<TlsFiles> {
        match self.own_connector {
            Some(_) => Ok(TlsFiles::default()),
            None => self.locations.read(self.mode),
        }
    }

    /// Returns a connector for `files`. Building one takes tens of milliseconds, so it is cached.
    pub(crate) fn connector(&self, files: &TlsFiles) -> Result<TlsConnector> {
        if let Some(connector) = &self.own_connector {
            return Ok(connector.clone());
        }
        // Hold the lock while building, so that concurrent connection attempts share one build.
        let mut cache = self.cache.lock();
        if let Some((built_from, connector)) = &*cache
            && built_from == files
        {
            return Ok(connector.clone());
        }
        let connector = self.build(files)?;
        *cache = Some((files.clone(), connector.clone()));
        Ok(connector)
    }

    fn build(&self, files: &TlsFiles) -> Result<TlsConnector> {
        // As in libpq, a root certificate file enables chain verification in every mode.
        let check_chain = self.mode >= SslMode::VerifyCa || files.roots.is_some();
        let mut builder = TlsConnector::builder();
        builder
            .danger_accept_invalid_certs(!check_chain)
            .danger_accept_invalid_hostnames(self.mode != SslMode::VerifyFull)
            .disable_built_in_roots(!matches!(self.locations.roots, Roots::System))
            .use_sni(self.sni)
            .min_protocol_version(Some(self.min_version))
            .max_protocol_version(self.max_version);
        postgres_native_tls::set_postgresql_alpn(&mut builder);
        if let Some(roots) = &files.roots {
            for root in pem::parse_roots(roots)? {
                builder.add_root_certificate(root);
            }
        }
        if let Some(client) = &files.client {
            builder.identity(pem::parse_identity(client, self.key_password.as_deref())?);
        }
        builder.build().map_err(|error| {
            Error::caused_by(ErrorKind::Config, error).context("cannot set up TLS")
        })
    }
}

impl fmt::Debug for TlsSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsSettings")
            .field("mode", &self.mode)
            .field("direct", &self.direct)
            .field("own_connector", &self.own_connector.is_some())
            .finish_non_exhaustive()
    }
}

fn resolve_locations(parameters: &Parameters, environment: &Environment) -> Result<Locations> {
    let send_certificate = match parameters.get("sslcertmode") {
        // native-tls does not report whether the server requested a certificate.
        Some(mode) if mode.text == "require" => {
            return Err(mode.build_error("cannot be `require`: that check is not supported"));
        }
        Some(mode) => mode.parse_enum(&[("disable", false), ("allow", true)])?,
        None => true,
    };
    Ok(Locations {
        roots: match parameters.get_string("sslrootcert") {
            Some(name) if name == "system" => Roots::System,
            name => Roots::File(name.map(PathBuf::from)),
        },
        send_certificate,
        certificate: parameters.get_string("sslcert").map(PathBuf::from),
        key: parameters.get_string("sslkey").map(PathBuf::from),
        default_directory: environment.join_home(".postgresql"),
    })
}

fn resolve_versions(parameters: &Parameters) -> Result<(Protocol, Option<Protocol>)> {
    let version = |key| {
        let explicit = parameters.get(key);
        explicit.map(|value| value.parse_enum(VERSIONS)).transpose()
    };
    let (lowest, min) = version("ssl_min_protocol_version")?.unwrap_or((2, Protocol::Tlsv12));
    match version("ssl_max_protocol_version")? {
        Some((highest, _)) if highest < lowest => Err(invalid(format!(
            "`ssl_max_protocol_version` (TLSv1.{highest}) is below \
             `ssl_min_protocol_version` (TLSv1.{lowest}; the default is TLSv1.2)"
        ))),
        max => Ok((min, max.map(|(_, protocol)| protocol))),
    }
}
