//! Unparsed connection parameters, and error messages that name them without leaking a password.
//!
//! In a malformed string, part of a password can appear in any key or value. An error therefore
//! quotes input only if it is a single word at a position that cannot be part of a password.

use std::collections::BTreeMap;
use std::fmt;

use super::{invalid, keys};
use crate::error::{Error, Result};

/// The source of a parameter's value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    String,
    ServiceFile,
    Variable(&'static str),
}

/// The values collected so far, by key.
#[derive(Default)]
pub(super) struct Parameters(BTreeMap<&'static str, (String, Origin)>);

impl Parameters {
    /// Sets `key` to `text`, replacing any earlier value. A legacy key is stored in its current
    /// form.
    pub(super) fn set(&mut self, key: &'static str, text: &str, origin: Origin) -> Result<()> {
        let parameter = Parameter { key, text, origin };
        parameter.validate_value()?;
        let (key, text) = match key {
            "ssl" | "requiressl" => {
                let required = parameter.parse_bool()?;
                let mode = self.get("sslmode").map(|mode| mode.text);
                // `ssl` and `requiressl` never weaken an explicit `sslmode`.
                if !required || matches!(mode, Some("verify-ca" | "verify-full")) {
                    return Ok(());
                }
                ("sslmode", "require")
            }
            "keepalives_retries" => ("keepalives_count", text),
            _ => (key, text),
        };
        self.0.insert(key, (text.to_owned(), origin));
        Ok(())
    }

    /// Sets `key` from a lower-precedence source, unless it already has a value.
    pub(super) fn set_default(
        &mut self,
        key: &'static str,
        text: &str,
        origin: Origin,
    ) -> Result<()> {
        if !self.0.contains_key(key) {
            let mut explicit = Parameters::default();
            explicit.set(key, text, origin)?;
            for (key, value) in explicit.0 {
                self.0.entry(key).or_insert(value);
            }
        }
        Ok(())
    }

    /// Returns the value of `key`. An empty value overrides lower-precedence sources and selects
    /// the default, so it is returned as `None`.
    pub(super) fn get(&self, key: &'static str) -> Option<Parameter<'_>> {
        self.get_raw(key).filter(|value| !value.text.is_empty())
    }

    pub(super) fn get_string(&self, key: &'static str) -> Option<String> {
        self.get(key).map(|value| value.text.to_owned())
    }

    /// As in libpq, an empty value is an error, so that `sslmode=$UNSET` does not select `prefer`.
    pub(super) fn parse_enum<T: Copy>(
        &self,
        key: &'static str,
        variants: &[(&str, T)],
    ) -> Result<Option<T>> {
        self.get_raw(key).map(|value| value.parse_enum(variants)).transpose()
    }

    pub(super) fn parse_bool(&self, key: &'static str) -> Result<Option<bool>> {
        self.get(key).map(Parameter::parse_bool).transpose()
    }

    pub(super) fn parse_number(&self, key: &'static str) -> Result<Option<u32>> {
        self.get(key).map(Parameter::parse_number).transpose()
    }

    fn get_raw(&self, key: &'static str) -> Option<Parameter<'_>> {
        debug_assert!(keys::find(key).is_some(), "{key} is not in the table");
        let &(ref text, origin) = self.0.get(key)?;
        Some(Parameter { key, text, origin })
    }
}

/// A value, with its key and origin for error messages.
#[derive(Clone, Copy)]
pub(super) struct Parameter<'a> {
    key: &'static str,
    pub(super) text: &'a str,
    origin: Origin,
}

impl<'a> Parameter<'a> {
    /// Splits a comma-separated list.
    pub(super) fn items(self) -> impl Iterator<Item = Parameter<'a>> {
        self.text.split(',').map(move |item| self.with_text(item.trim()))
    }

    /// Returns a parameter with the same key and origin whose value is `text`.
    pub(super) fn with_text(self, text: &'a str) -> Parameter<'a> {
        Parameter { text, ..self }
    }

    pub(super) fn parse_enum<T: Copy>(self, variants: &[(&str, T)]) -> Result<T> {
        let found = variants.iter().find(|(word, _)| word.eq_ignore_ascii_case(self.text));
        found.map(|(_, variant)| *variant).ok_or_else(|| {
            let variants: Vec<&str> = variants.iter().map(|(word, _)| *word).collect();
            self.build_expected_error(format_args!("one of {}", variants.join(", ")))
        })
    }

    pub(super) fn parse_bool(self) -> Result<bool> {
        match self.text.to_ascii_lowercase().as_str() {
            "1" | "true" | "on" | "yes" => Ok(true),
            "0" | "false" | "off" | "no" => Ok(false),
            _ => Err(self.build_expected_error("1, 0, true or false")),
        }
    }

    /// As in libpq, the value must fit a C `int`, and a negative value is treated as zero.
    fn parse_number(self) -> Result<u32> {
        match self.text.trim().parse::<i32>() {
            Ok(number) => Ok(u32::try_from(number).unwrap_or(0)),
            Err(_) => Err(self.build_expected_error("an integer without a unit")),
        }
    }

    /// Builds an error that describes the expected value, and quotes the actual value if that is
    /// safe.
    pub(super) fn build_expected_error(self, description: impl fmt::Display) -> Error {
        if is_safe_to_quote(self.text) {
            self.build_error(format_args!("must be {description}, not `{}`", self.text))
        } else {
            self.build_error(format_args!("must be {description}"))
        }
    }

    /// Builds an error that names the key and its origin, followed by `problem`.
    pub(super) fn build_error(self, problem: impl fmt::Display) -> Error {
        let key = self.key;
        invalid(match self.origin {
            Origin::String => format!("`{key}` {problem}"),
            Origin::ServiceFile => format!("`{key}` (from the service file) {problem}"),
            Origin::Variable(name) => format!("`{key}` (from {name}) {problem}"),
        })
    }

    /// Rejects values that libpq would use literally but that indicate a quoting or templating
    /// error.
    fn validate_value(self) -> Result<()> {
        let text = self.text;
        // Secrets and `options` may contain arbitrary text, so most checks skip them.
        let free_form = keys::is_secret(self.key) || self.key == "options";
        let is_only_variable = text.starts_with("${") && text.ends_with('}');
        let problem = if text.contains('\0') {
            "contains a NUL byte"
        } else if is_only_variable || (!free_form && text.contains("${")) {
            "contains an unexpanded `${...}` variable"
        } else if free_form {
            return Ok(());
        } else if text.starts_with('"') {
            "is in double quotes, which would become part of the value; use single quotes in a \
             `key=value` string, and no quotes elsewhere"
        } else if text.to_ascii_lowercase().contains("password=") {
            "contains `password=`; separate parameters with spaces, or with `?` and `&` in a URL"
        } else if text.contains("://") && self.key != "oauth_issuer" {
            "contains a URL; pass the URL as the entire connection string"
        } else {
            return Ok(());
        };
        Err(self.build_error(problem))
    }
}

/// Returns the known key that equals `key`. `previous` is the preceding key on the same line.
pub(super) fn resolve_key(key: &str, previous: Option<&str>) -> Result<&'static str> {
    keys::find(key).ok_or_else(|| match (keys::find_hint(key), previous) {
        (Some(hint), _) => invalid(format!("unknown key `{key}`")).with_hint(hint),
        (None, Some(previous)) if keys::is_secret(previous) => invalid(format!(
            "the key after `{previous}` is unknown (omitted because it may be part of that \
             value); if so, quote the value, or percent-encode it in a URL"
        )),
        _ if is_safe_to_quote(key) => invalid(format!("unknown key `{key}`")),
        (None, Some(previous)) => invalid(format!("the key after `{previous}` is unknown")),
        (None, None) => invalid("expected a key before `=`"),
    })
}

/// Whether `text` is short and has none of the punctuation that indicates a misparsed fragment.
fn is_safe_to_quote(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    (1..=48).contains(&text.len()) && text.chars().all(plain)
}
