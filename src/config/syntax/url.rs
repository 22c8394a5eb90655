//! Parses the form `postgres://user:password@host:port,host:port/dbname?key=value&key=value`.
//!
//! A generic URL parser is unsuitable: libpq allows multiple hosts, an empty host, and an unescaped
//! `?` or `#` in the password.

use std::num::NonZeroU16;

use percent_encoding::percent_decode_str;

use crate::config::parameters::{Origin, Parameters, resolve_key};
use crate::config::{invalid, keys};
use crate::error::Result;

/// Parses the part of a URL after `://`.
pub(super) fn parse(url: &str) -> Result<Parameters> {
    let (credentials, rest) = split_credentials(url);
    let (user, password) = split_at_first(credentials, ':');
    let (location, query) = split_at_first(rest, '?');
    let (hosts, dbname) = split_at_first(location, '/');
    if has_ambiguous_password(url, dbname, query) {
        return Err(invalid(
            "an `@` after a `/` or `?` makes the end of the password ambiguous; in a password \
             or a database name, write `/` as %2F, `?` as %3F and `@` as %40",
        ));
    }
    if dbname.contains('&') && dbname.contains('=') {
        return Err(invalid("the first key must follow a `?`, not an `&`"));
    }

    let mut parameters = Parameters::default();
    set_part(&mut parameters, "user", user)?;
    set_part(&mut parameters, "password", password)?;
    read_hosts(&mut parameters, hosts)?;
    set_part(&mut parameters, "dbname", dbname)?;
    read_query(&mut parameters, query)?;
    Ok(parameters)
}

/// Splits at the last `@` before the path or query. libpq splits at the first, but passwords and
/// Azure user names can contain `@`, and host names cannot.
fn split_credentials(url: &str) -> (&str, &str) {
    let end = url
        .match_indices(['/', '?'])
        .find(|&(at, mark)| mark == "/" || keys::starts_with_key(&url[at + 1..]))
        .map_or(url.len(), |(at, _)| at);
    match url[..end].rfind('@') {
        Some(at) => (&url[..at], &url[at + 1..]),
        None => ("", url),
    }
}

/// Whether the `@` that ends the password may be in the path or query. If so, the parsed host,
/// database and first keys would be fragments of the password.
fn has_ambiguous_password(url: &str, dbname: &str, query: &str) -> bool {
    let has_password = url.rfind('@').is_some_and(|at| url[..at].contains(':'));
    // An `@` inside a value is valid, as in `?user=ana@example.com`.
    let is_outside_value = query
        .rsplit_once('@')
        .is_some_and(|(before, _)| !before.split('&').all(keys::starts_with_key));
    has_password && (dbname.contains('@') || is_outside_value)
}

fn read_hosts(parameters: &mut Parameters, hosts: &str) -> Result<()> {
    let pairs = hosts.split(',').map(split_port);
    let (names, ports): (Vec<&str>, Vec<&str>) = pairs.collect::<Result<_>>()?;
    set_part(parameters, "host", &names.join(","))?;
    set_part(parameters, "port", &ports.join(","))?;
    // The error omits the value, because in `postgres://app:secret/shop` it is the password.
    let is_port = |port: &&str| port.is_empty() || port.parse::<NonZeroU16>().is_ok();
    if !ports.iter().all(is_port) {
        return Err(invalid(
            "`port` must be a number from 1 to 65535; a password must be followed by `@`, \
             and an IPv6 address must be in square brackets",
        ));
    }
    Ok(())
}

fn split_port(host: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = host.strip_prefix('[') else {
        return Ok(split_at_first(host, ':'));
    };
    bracketed
        .split_once("]:")
        .or_else(|| Some((bracketed.strip_suffix(']')?, "")))
        .filter(|(address, _)| !address.is_empty())
        .ok_or_else(|| invalid("an IPv6 `host` must have the form `[::1]` or `[::1]:5432`"))
}

fn read_query(parameters: &mut Parameters, query: &str) -> Result<()> {
    let mut previous = None;
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let Some((word, value)) = pair.split_once('=') else {
            let previous_key = previous.unwrap_or("?");
            return Err(invalid(format!(
                "expected `key=value` after `{previous_key}`; in a value, write `&` as %26"
            )));
        };
        let key = resolve_key(&percent_decode_str(word).decode_utf8_lossy(), previous)?;
        if contains_unescaped_equals(key, value) {
            return Err(invalid(format!(
                "`{key}` contains a second `=`; join keys with `&`, and in a value write `=` as %3D"
            )));
        }
        let value = if key == "options" && value.starts_with("-c+") {
            // Form encoding writes a space as `+`. libpq forwards the `+`, which the server
            // rejects.
            decode(key, &value.replace('+', " "))?
        } else {
            decode(key, value)?
        };
        parameters.set(key, &value, Origin::String)?;
        previous = Some(key);
    }
    Ok(())
}

/// libpq rejects any unescaped `=` in a value. This parser allows it in `options` and as Base64
/// padding.
fn contains_unescaped_equals(key: &str, value: &str) -> bool {
    value.trim_end_matches('=').contains('=') && (key != "options" || value.contains('?'))
}

/// Skips an empty URL component, so that the service file or environment can supply it.
fn set_part(parameters: &mut Parameters, key: &'static str, encoded: &str) -> Result<()> {
    if encoded.is_empty() {
        return Ok(());
    }
    parameters.set(key, &decode(key, encoded)?, Origin::String)
}

fn decode(key: &str, encoded: &str) -> Result<String> {
    // The decoder accepts an invalid `%`, but one indicates that the value was not percent-encoded.
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let well_formed = encoded.split('%').skip(1).all(is_escape);
    match percent_decode_str(encoded).decode_utf8() {
        Ok(text) if well_formed => Ok(text.into_owned()),
        _ => Err(invalid(format!(
            "`{key}` contains a `%` that is not valid percent-encoded UTF-8; write `%` as %25"
        ))),
    }
}

fn split_at_first(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}
