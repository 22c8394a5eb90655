//! The SQL that applies settings. Names and values are always quoted or passed as parameters.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use crate::error::{Error, Result};
use crate::protocol::Command;
use crate::sql;

/// The settings whose value is a list of identifiers, which SET takes as separate arguments.
const LIST_SETTINGS: &[&str] =
    &["search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries"];

/// The server truncates a longer identifier.
const MAX_IDENTIFIER_LENGTH: usize = 63;

/// Returns a statement that has the effect of `set_config(name, value, is_local)`. Unlike that
/// function, SET takes no snapshot, and poolers track it.
pub(super) fn build_set_sql(name: &str, value: &str, is_local: bool) -> Result<String> {
    if name.eq_ignore_ascii_case("client_encoding") && !sql::names_utf8(value) {
        return Err(Error::unsupported_encoding(value));
    }
    let is_list = LIST_SETTINGS.iter().any(|setting| setting.eq_ignore_ascii_case(name));
    let values = if is_list { sql::split_identifier_list(value) } else { Some(vec![value.into()]) };
    let is_identifier = |part: &str| (1..=MAX_IDENTIFIER_LENGTH).contains(&part.len());
    let Some(values) = values.filter(|_| name.split('.').all(is_identifier)) else {
        // SET cannot express this, so the server gets it unchanged and reports any error.
        let (name, value) = (escape_literal(name), escape_literal(value));
        return Ok(format!("SELECT pg_catalog.set_config({name}, {value}, {is_local})"));
    };
    let name: Vec<String> = name.split('.').map(escape_identifier).collect();
    let values: Vec<String> = values.iter().map(|value| escape_literal(value)).collect();
    let values = if values.is_empty() { "''".into() } else { values.join(", ") };
    Ok(format!("SET {}{} TO {values}", if is_local { "LOCAL " } else { "" }, name.join(".")))
}

/// Returns a command that applies `settings` to the session. The values, which may be secret,
/// are parameters.
pub(super) fn build_set_config_command(settings: &[(String, String)]) -> Option<Command> {
    let calls: Vec<String> = (1..=settings.len())
        .map(|number| format!("pg_catalog.set_config(${}, ${}, false)", 2 * number - 1, 2 * number))
        .collect();
    let params = settings.iter().flat_map(|(name, value)| [name.clone(), value.clone()]).collect();
    (!calls.is_empty())
        .then(|| Command::new(format!("SELECT {}", calls.join(", "))).with_params(params))
}
