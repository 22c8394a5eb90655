//! Finds the tokens of a failed statement that its error message must not contain.

use std::ops::Range;

use super::lexer::{StringSyntax, Token, tokenize};
use super::redact_sql;

/// Returns the ranges of the literals, and of a role's password that lacks its single quotes.
fn find_secrets(sql: &str, syntax: StringSyntax) -> impl Iterator<Item = Range<usize>> {
    let (mut is_role_command, mut follows_password) = (false, false);
    tokenize(sql, syntax).enumerate().filter_map(move |(index, (token, range))| {
        is_role_command |= index == 1 && token.is_any(&["role", "user", "group"]);
        let is_secret =
            follows_password || matches!(token, Token::Literal(_) | Token::Unterminated);
        // Nothing shows where a password without quotes ends.
        follows_password |= is_role_command && token.is("password");
        is_secret.then_some(range)
    })
}

/// Like [`redact_sql`], for a statement that has the given `syntax` and may be invalid.
pub(crate) fn redact_statement(sql: &str, syntax: StringSyntax) -> String {
    let (mut public_text, mut end) = (String::new(), 0);
    for range in find_secrets(sql, syntax) {
        public_text.extend([&sql[end..range.start], "''"]);
        end = range.end;
    }
    redact_sql(&(public_text + &sql[end..]))
}

/// Returns the secret token that starts at byte `offset` of `sql`, which a syntax error quotes. The
/// token can be inside a literal, such as the body of a DO block.
pub(crate) fn find_secret_at(sql: &str, offset: usize, syntax: StringSyntax) -> Option<&str> {
    let range = find_secrets(sql, syntax).find(|range| range.contains(&offset))?;
    if range.start == offset {
        return Some(&sql[range]);
    }
    let rest = &sql[offset..range.end];
    find_secrets(rest, syntax).next().filter(|range| range.start == 0).map(|range| &rest[range])
}
