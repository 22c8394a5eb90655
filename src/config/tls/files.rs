//! Finds and reads the root certificates, the client certificate and its key.

use std::fmt;
use std::path::PathBuf;

use crate::config::file::{self, FileKind};
use crate::config::{SslMode, invalid};
use crate::error::{Error, Result};

/// The trusted certificate authorities.
#[derive(Clone)]
pub(super) enum Roots {
    System,
    /// The certificates in this file, or in the default file if `None`.
    File(Option<PathBuf>),
}

/// The TLS file paths. An explicit path must exist; a default path is used only if it exists.
#[derive(Clone)]
pub(super) struct Locations {
    pub(super) roots: Roots,
    pub(super) send_certificate: bool,
    pub(super) certificate: Option<PathBuf>,
    pub(super) key: Option<PathBuf>,
    pub(super) default_directory: Option<PathBuf>,
}

/// The contents of the TLS files at the start of one connection attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TlsFiles {
    pub(super) roots: Option<Contents>,
    pub(super) client: Option<ClientFiles>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ClientFiles {
    pub(super) certificate: Contents,
    pub(super) key: Contents,
}

/// A file's bytes, and its description for error messages.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Contents {
    pub(super) bytes: Vec<u8>,
    description: String,
}

impl Locations {
    pub(super) fn read(&self, mode: SslMode) -> Result<TlsFiles> {
        Ok(TlsFiles { roots: self.read_roots(mode)?, client: self.read_client()? })
    }

    fn read_roots(&self, mode: SslMode) -> Result<Option<Contents>> {
        let Roots::File(named) = &self.roots else {
            return Ok(None);
        };
        let Some(path) = named.clone().or_else(|| self.find_default_file("root.crt")) else {
            if mode < SslMode::VerifyCa {
                return Ok(None);
            }
            return Err(invalid(format!(
                "`sslmode={mode}` requires root certificates, and ~/.postgresql/root.crt does not \
                 exist; set `sslrootcert` to a file, or use the system trust store with \
                 `sslrootcert=system sslmode=verify-full`"
            )));
        };
        if let Some(list) = self.find_default_file("root.crl") {
            return Err(invalid(format!(
                "found certificate revocation list {}, which is not supported (libpq would enforce it)",
                list.display()
            )));
        }
        Contents::read(path, FileKind::RootCertificates).map(Some)
    }

    fn read_client(&self) -> Result<Option<ClientFiles>> {
        let path = self.certificate.clone();
        let path = path.or_else(|| self.find_default_file("postgresql.crt"));
        let Some(path) = path.filter(|_| self.send_certificate) else {
            return Ok(None);
        };
        let certificate = Contents::read(path.clone(), FileKind::ClientCertificate)?;
        let key = self.key.clone();
        let key = key
            .or_else(|| certificate.has_pem_key().then_some(path))
            .or_else(|| self.find_default_file("postgresql.key"))
            .ok_or_else(|| certificate.build_error("no private key found; set `sslkey`"))?;
        let key = Contents::read(key, FileKind::ClientKey)?;
        Ok(Some(ClientFiles { certificate, key }))
    }

    fn find_default_file(&self, name: &str) -> Option<PathBuf> {
        let path = self.default_directory.as_ref()?.join(name);
        path.exists().then_some(path)
    }
}

impl Contents {
    fn read(path: PathBuf, kind: FileKind) -> Result<Contents> {
        Ok(Contents { bytes: file::read(&path, kind)?, description: kind.describe(&path) })
    }

    pub(super) fn has_pem_key(&self) -> bool {
        String::from_utf8_lossy(&self.bytes).contains("PRIVATE KEY-----")
    }

    pub(super) fn build_error(&self, problem: impl Into<String>) -> Error {
        invalid(problem).context(&self.description)
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
