//! A short name for a statement, for OpenTelemetry's `db.query.summary`.

use super::lexer::{StringSyntax, Token, tokenize};

/// The limit that the semantic conventions set.
const MAX_SUMMARY_LENGTH: usize = 255;

const TARGET_KEYWORDS: &[&str] =
    &["from", "join", "into", "update", "table", "copy", "call", "truncate"];

/// The keywords that can follow one of [`TARGET_KEYWORDS`] before the name.
const MODIFIERS: &[&str] = &["only", "lateral", "table", "if", "not", "exists"];

/// After these, a target keyword is part of `IS DISTINCT FROM`, `FOR UPDATE` or the like.
const CLAUSE_KEYWORDS: &[&str] = &["distinct", "for", "key", "do", "then", "on"];

/// Returns the first keyword of the first statement in `sql`, followed by the names of the tables
/// and routines at its top level, such as `SELECT orders customers`.
pub(crate) fn summarize_statement(sql: &str) -> String {
    let (mut summary, mut previous) = (String::new(), Token::Symbol(b';'));
    let (mut depth, mut expects_name, mut is_in_name) = (0_usize, false, false);
    for (token, range) in tokenize(sql, StringSyntax::Standard) {
        let (before, text) = (std::mem::replace(&mut previous, token), &sql[range]);
        let is_name = matches!(token, Token::Word(_) | Token::QuotedName(_));
        let is_next_part = before == Token::Symbol(b'.') && is_name;
        is_in_name &= is_next_part || token == Token::Symbol(b'.');
        if summary.len() + 1 + text.len() > MAX_SUMMARY_LENGTH {
            break;
        }
        match token {
            Token::Symbol(b';') if !summary.is_empty() => break,
            Token::Symbol(b'(') => depth += 1,
            Token::Symbol(b')') => depth = depth.saturating_sub(1),
            Token::Word(word) if summary.is_empty() => summary = word.to_ascii_uppercase(),
            _ if is_in_name => summary.push_str(text),
            _ if expects_name && token.is_any(MODIFIERS) => continue,
            _ if expects_name && is_name && !token.is("stdin") => {
                summary.extend([" ", text]);
                is_in_name = true;
            }
            _ => {}
        }
        expects_name = depth == 0
            && !is_in_name
            && token.is_any(TARGET_KEYWORDS)
            && !before.is_any(CLAUSE_KEYWORDS);
    }
    summary
}
