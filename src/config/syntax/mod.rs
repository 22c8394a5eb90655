//! Parses a connection string in either of libpq's forms, including one copied from a shell
//! command.

mod key_value;
mod url;

use super::invalid;
use super::parameters::Parameters;
use crate::error::Result;

const MAX_BYTES: usize = 64 * 1024;

pub(super) fn parse(text: &str) -> Result<Parameters> {
    if text.len() > MAX_BYTES {
        return Err(invalid(format!("input is longer than 64 kB ({} bytes)", text.len())));
    }
    if text.contains('\0') {
        return Err(invalid("input contains a NUL byte"));
    }
    let text = strip_shell_syntax(text);
    if text.starts_with('$') {
        return Err(invalid("input is an unexpanded `$` variable"));
    }
    match split_scheme(text) {
        Some((scheme, rest)) => {
            check_scheme(&scheme.to_ascii_lowercase())?;
            url::parse(rest.trim_end())
        }
        None => key_value::parse(text),
    }
}

/// Removes the syntax that a shell or `.env` loader would consume: `psql`, `DATABASE_URL=` and
/// quotes.
fn strip_shell_syntax(text: &str) -> &str {
    // Keep trailing whitespace, because a `key=value` string may end in an escaped space.
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let text =
        ["psql ", "export "].iter().find_map(|command| text.strip_prefix(command)).unwrap_or(text);
    let is_variable = |name: &str| name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    match text.split_once('=') {
        Some((name, value)) if is_variable(name) && split_scheme(unquote(value)).is_some() => {
            unquote(value)
        }
        _ => unquote(text),
    }
}

fn unquote(text: &str) -> &str {
    ['"', '\'']
        .into_iter()
        .find_map(|quote| text.trim().strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(text)
        .trim_start()
}

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-_:".contains(c);
    text.split_once("://").filter(|(scheme, _)| scheme.chars().all(in_scheme))
}

fn check_scheme(scheme: &str) -> Result<()> {
    // SQLAlchemy appends its driver name after a plus sign.
    match scheme.split('+').next() {
        Some("postgres" | "postgresql") => Ok(()),
        // JDBC's `ssl=true` verifies the certificate, so stripping the prefix would weaken TLS.
        Some("jdbc:postgresql") => Err(invalid(
            "JDBC URL parameters have different meanings; remove `jdbc:`, and use \
             `sslmode=verify-full` for JDBC's `ssl=true`",
        )),
        _ => Err(invalid("a URL must start with `postgres://` or `postgresql://`")),
    }
}
