//! Lexical analysis of SQL text: what it visibly does, which names it uses, and how to log it.

mod info;
mod lexer;
mod names;
mod redact;
mod script;
mod secrets;
mod statements;
#[cfg(feature = "tracing")]
mod summary;
#[cfg(test)]
mod tests;

pub(crate) use info::{StatementInfo, StatementKind, names_utf8, setting_affects_parsing};
pub(crate) use lexer::StringSyntax;
pub(crate) use names::{QualifiedName, find_names, split_identifier_list};
#[cfg(feature = "tracing")]
pub(crate) use redact::replace_literals;
pub(crate) use redact::{mask_passwords, redact_sql};
pub(crate) use script::{ScriptReader, ScriptStatement};
pub(crate) use secrets::{find_secret_at, redact_statement};
pub(crate) use statements::split_statements;
#[cfg(feature = "tracing")]
pub(crate) use summary::summarize_statement;
