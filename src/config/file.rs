//! Reads the service, password, certificate and key files.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use encoding_rs::Encoding;

use super::invalid;
use crate::error::{Error, ErrorKind, Result};

/// The file size limit, many times the size of the largest root certificate bundle.
const MAX_BYTES: u64 = 4 * 1024 * 1024;

/// Determines a file's description in errors and its allowed permissions.
#[derive(Clone, Copy)]
pub(super) enum FileKind {
    Service,
    Passwords,
    RootCertificates,
    ClientCertificate,
    ClientKey,
}

impl FileKind {
    /// Returns the file's kind and `path`, for error messages.
    pub(super) fn describe(self, path: &Path) -> String {
        let description = match self {
            FileKind::Service => "service file",
            FileKind::Passwords => "password file",
            FileKind::RootCertificates => "root certificate file (sslrootcert)",
            FileKind::ClientCertificate => "client certificate file (sslcert)",
            FileKind::ClientKey => "client key file (sslkey)",
        };
        format!("{description} {}", path.display())
    }

    /// Returns the mode bits that libpq rejects. A key owned by root may be group-readable, to
    /// allow system-wide keys.
    fn forbidden_permissions(self, metadata: &Metadata) -> u32 {
        match self {
            FileKind::ClientKey if metadata.uid() == 0 => 0o037,
            FileKind::ClientKey | FileKind::Passwords => 0o077,
            _ => 0,
        }
    }
}

/// Returns the file's bytes, transcoded to UTF-8 if they start with a byte order mark.
pub(super) fn read(path: &Path, kind: FileKind) -> Result<Vec<u8>> {
    let bytes = read_checked(path, kind)
        .map_err(|error| Error::caused_by(ErrorKind::Config, error).context(kind.describe(path)))?;
    let bytes = match Encoding::for_bom(&bytes) {
        Some((encoding, _)) => encoding.decode(&bytes).0.into_owned().into_bytes(),
        None => bytes,
    };
    // Only a key may be binary. In a text file, NUL bytes would silently prevent any match.
    if !matches!(kind, FileKind::ClientKey) && bytes.contains(&0) {
        let problem = "contains a NUL byte, so it may be DER or UTF-16; expected UTF-8 text";
        return Err(invalid(problem).context(kind.describe(path)));
    }
    Ok(bytes)
}

fn read_checked(path: &Path, kind: FileKind) -> io::Result<Vec<u8>> {
    // Check the file type before opening, because opening a FIFO blocks.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    if metadata.mode() & kind.forbidden_permissions(&metadata) != 0 {
        return Err(io::Error::other(format!(
            "permissions ({:04o}) allow group or other access; run `chmod 0600` on the file",
            metadata.mode() & 0o777
        )));
    }
    let mut bytes = Vec::new();
    let length = File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if length as u64 > MAX_BYTES {
        return Err(io::Error::other("file is larger than 4 MB"));
    }
    Ok(bytes)
}

/// Returns each line with its number, skipping blank lines and comments. Trailing whitespace is
/// kept.
pub(super) fn split_lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let numbered = (1..).zip(text.split(|&byte| byte == b'\n'));
    numbered
        .flat_map(|(number, line)| {
            let parts = line.split(|&byte| byte == b'\r');
            parts.map(move |part| (number, part.trim_ascii_start()))
        })
        .filter(|(_, line)| !line.is_empty() && !line.starts_with(b"#"))
}
