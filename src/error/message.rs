//! Keeps literals and line breaks out of the text of an error.

use std::fmt;

use postgres::error::{DbError, SqlState};

/// The routines of the SQL and PL/pgSQL parsers that end a message with the token at the error.
const PARSER_ROUTINES: [&str; 2] = ["scanner_yyerror", "plpgsql_yyerror"];

/// The opening quotation marks of the server's translations.
const QUOTATION_MARKS: [char; 5] = ['"', '«', '»', '„', '“'];

/// Returns the server's message, without the token that a syntax error quotes if `is_secret`.
pub(super) fn format_server_message(
    error: &DbError,
    is_secret: fn(&DbError, &str) -> bool,
) -> String {
    let message = error.message();
    let is_syntax_error = error.code() == &SqlState::SYNTAX_ERROR;
    match message.split_once(QUOTATION_MARKS).filter(|_| is_syntax_error) {
        Some((start, rest)) if is_secret(error, rest) => format!("{start}\"…\""),
        _ => message.to_owned(),
    }
}

/// Whether the message ends with a string, a quoted name, or an unterminated comment, which extends
/// over the rest of the SQL. `quoted` is the text after the opening quotation mark.
pub(super) fn may_contain_literal(error: &DbError, quoted: &str) -> bool {
    error.routine().is_some_and(|routine| PARSER_ROUTINES.contains(&routine))
        && (quoted.contains('\'')
            || quoted.contains("/*")
            || quoted.matches('$').count() > 1
            || quoted.matches('"').count() > 1)
}

/// Displays text with a space in place of each run of line breaks and other control characters.
pub(crate) struct OneLine<'a>(pub(crate) &'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_break = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
        let mut parts = self.0.split(is_break).filter(|part| !part.is_empty());
        f.write_str(parts.next().unwrap_or_default())?;
        parts.try_for_each(|part| write!(f, " {part}"))
    }
}
