//! The password file, whose lines are `host:port:database:user:password`.
//!
//! The file is read as bytes, because the server compares passwords as bytes.

use std::path::Path;

use super::Host;
use super::file::{self, FileKind};

/// Returns the password of the first matching line. As in libpq, an unusable file is skipped.
pub(super) fn find_password(path: &Path, host: &Host, dbname: &str, user: &str) -> Option<Vec<u8>> {
    if !path.exists() {
        return None;
    }
    let text = file::read(path, FileKind::Passwords)
        .inspect_err(|error| log::warn!("ignoring {error}"))
        .ok()?;
    let (name, port) = (host.name(), host.port.to_string());
    let password = file::split_lines(&text).find_map(|(_, line)| {
        let line = match skip_field(line, &name) {
            None if host.is_default_socket() => skip_field(line, "localhost"),
            rest => rest,
        };
        let rest = [&port, dbname, user].into_iter().try_fold(line?, skip_field)?;
        Some(unescape(trim_unescaped_end(rest)))
    });
    password.filter(|password| !password.is_empty())
}

/// Returns the rest of `line` if its first field is `expected` or the wildcard.
///
/// The line is not split at colons first, because libpq accepts the unescaped colons in `::1`.
fn skip_field<'a>(line: &'a [u8], expected: &str) -> Option<&'a [u8]> {
    line.strip_prefix(b"*:").or_else(|| {
        let rest = expected.bytes().try_fold(line, |rest, byte| {
            let unescaped = rest.strip_prefix(b"\\").unwrap_or(rest);
            unescaped.strip_prefix(&[byte])
        });
        rest?.strip_prefix(b":")
    })
}

/// Unescapes the password field, which ends at the first unescaped colon.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut password = Vec::new();
    let mut bytes = field.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => break,
            b'\\' => password.push(bytes.next().unwrap_or(byte)),
            _ => password.push(byte),
        }
    }
    password
}

/// Removes trailing whitespace, which is usually accidental, unless a backslash escapes it.
fn trim_unescaped_end(line: &[u8]) -> &[u8] {
    let trimmed = line.trim_ascii_end();
    let backslashes = trimmed.iter().rev().take_while(|&&byte| byte == b'\\');
    let escaped_space = backslashes.count() % 2 == 1 && line.get(trimmed.len()) == Some(&b' ');
    &line[..trimmed.len() + usize::from(escaped_space)]
}
