//! The catalog query behind verified reads and the schema check.

use std::sync::LazyLock;

use super::Safety;
use crate::protocol::Command;
use crate::protocol::message::{ErrorResponse, Message, decode_text, field};
use crate::sql::QualifiedName;

/// The text that a failed schema check casts to an integer, which the server quotes in its error.
const SCHEMA_CHANGED: &str = "millpond: the schema has changed, so cached statements are reloaded";

/// Returns the facts about each name and type.
pub(crate) static LOOKUP: LazyLock<Command> =
    LazyLock::new(|| Command::new(format!("{} SELECT * FROM hashes", build_facts_sql(true))));

/// Fails unless the sum of their hashes is `$6`, which makes the server skip the rest of the batch.
pub(crate) static CHECK: LazyLock<Command> = LazyLock::new(|| {
    Command::new(format!(
        "{} SELECT (CASE WHEN COALESCE(pg_catalog.sum(hash), 0) = $6::pg_catalog.numeric THEN '1' \
         ELSE '{SCHEMA_CHANGED}' END)::pg_catalog.int4 FROM hashes",
        build_facts_sql(false)
    ))
});

fn build_facts_sql(with_definitions: bool) -> String {
    let lines = include_str!("facts.sql").lines().map(str::trim);
    let code: Vec<&str> = lines.filter(|line| !line.starts_with("--")).collect();
    code.join(" ").replace("{with_definitions}", &with_definitions.to_string())
}

pub(crate) fn is_schema_check_failure(error: &ErrorResponse) -> bool {
    error.get(field::MESSAGE).contains(SCHEMA_CHANGED)
}

/// The names and types that one query asks about.
#[derive(Clone, Debug, Default)]
pub(crate) struct Subjects {
    pub(super) names: Vec<QualifiedName>,
    pub(super) type_oids: Vec<u32>,
}

impl Subjects {
    pub(crate) fn is_empty(&self) -> bool {
        self.names.is_empty() && self.type_oids.is_empty()
    }
}

/// Returns the parameters `$1` to `$3` of both queries.
pub(super) fn build_subject_params<'a>(
    names: impl Iterator<Item = &'a QualifiedName> + Clone,
    type_oids: impl Iterator<Item = &'a u32>,
) -> [String; 3] {
    [
        format_array(names.clone().map(|name| &name.schema)),
        format_array(names.map(|name| &name.name)),
        format_array(type_oids.map(u32::to_string)),
    ]
}

/// Returns the text form of an array.
pub(super) fn format_array(elements: impl Iterator<Item = impl AsRef<str>>) -> String {
    let quote =
        |element: &str| format!("\"{}\"", element.replace('\\', r"\\").replace('"', "\\\""));
    let elements: Vec<String> = elements.map(|element| quote(element.as_ref())).collect();
    format!("{{{}}}", elements.join(","))
}

/// One row of [`LOOKUP`].
pub(super) struct Fact<'a> {
    /// The position of the name, counted from 1, or the negated position of the type.
    pub(super) index: isize,
    pub(super) hash: i64,
    pub(super) safety: Safety,
    pub(super) has_triggers: bool,
    /// The SQL of a view, policy or domain, or the name of an operator. It may be empty.
    pub(super) definition: &'a str,
}

impl Fact<'_> {
    pub(super) fn parse(row: Message<'_>) -> Option<Fact<'_>> {
        let mut values = row.values().map(decode_text);
        Some(Fact {
            index: values.next()?.parse().ok()?,
            hash: values.next()?.parse().ok()?,
            safety: match values.next()? {
                "0" => Safety::Verified,
                "1" => Safety::Cancellable,
                "2" => Safety::BuiltIn,
                _ => Safety::UserCode,
            },
            has_triggers: values.next()? != "f",
            definition: values.next()?,
        })
    }
}
