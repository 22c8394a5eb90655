//! Parses the form `host=db user=app password='two words'`.

use crate::config::parameters::{Origin, Parameters, resolve_key};
use crate::config::{invalid, keys};
use crate::error::{Error, Result};

pub(super) fn parse(text: &str) -> Result<Parameters> {
    let mut parameters = Parameters::default();
    let mut previous = None;
    let mut rest = skip_space(text);
    while !rest.is_empty() {
        let (word, after) = split_key(rest).ok_or_else(|| build_missing_key_error(previous))?;
        if previous.is_none() && is_semicolon_list(after) {
            return Err(invalid(
                "parameters are separated by semicolons, as in .NET and ODBC; \
                 use `host=... dbname=... user=...` with spaces",
            ));
        }
        let key = resolve_key(word, previous)?;
        let (value, after) = split_value(after)
            .ok_or_else(|| invalid(format!("unterminated quote in the value of `{key}`")))?;
        parameters.set(key, &value, Origin::String)?;
        previous = Some(key);
        rest = skip_space(after);
    }
    Ok(parameters)
}

/// Returns the leading key and the text after its `=`.
fn split_key(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c))?;
    let (word, rest) = text.split_at(end);
    Some((word, skip_space(rest).strip_prefix('=')?))
}

/// Returns the unquoted, unescaped value and the remaining text, or `None` for an unterminated
/// quote.
fn split_value(text: &str) -> Option<(String, &str)> {
    let start = skip_space(text);
    // In `user= password=secret`, libpq uses the second pair as the user name and later prints it.
    if start.len() < text.len() && keys::starts_with_key(start) {
        return Some((String::new(), start));
    }
    let inside_quotes = start.strip_prefix('\'');
    let quoted = inside_quotes.is_some();
    let mut chars = inside_quotes.unwrap_or(start).chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            None if quoted => return None,
            None => break,
            Some('\'') if quoted => break,
            Some(c) if !quoted && c.is_ascii_whitespace() => break,
            Some('\\') => value.extend(chars.next()),
            Some(c) => value.push(c),
        }
    }
    Some((value, chars.as_str()))
}

/// Whether the first value has the form `db;Database=shop`. Later values may contain semicolons.
fn is_semicolon_list(first_value: &str) -> bool {
    let is_key = |word: &str| keys::find(word).is_some() || keys::find_hint(word).is_some();
    first_value.split_once(';').is_some_and(|(value, rest)| {
        !value.contains(['\'', '\\', ' '])
            && split_key(skip_space(rest)).is_some_and(|(word, _)| is_key(word))
    })
}

/// The error omits the input, which is often the second word of a password.
fn build_missing_key_error(previous: Option<&str>) -> Error {
    invalid(match previous {
        Some(key) => format!(
            "expected `key=value` after the value of `{key}`; \
             enclose a value with spaces in single quotes, with `\\'` for a quote"
        ),
        None => {
            "expected a `postgres://` URL or `key=value` pairs such as `dbname=shop`".to_owned()
        }
    })
}

fn skip_space(text: &str) -> &str {
    text.trim_ascii_start()
}
