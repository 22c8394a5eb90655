//! Removes values and secrets from SQL that is logged, traced or shown in an error report.

use super::lexer::{StringSyntax, Token, tokenize};

const MAX_REDACTED_LENGTH: usize = 500;

/// The words between CREATE or ALTER and the name of something that has a password.
const ROLE_KEYWORDS: &[&str] = &["role", "user", "group"];

/// Returns `sql` truncated to one line, without its strings and comments, which may hold secrets.
pub(crate) fn redact_sql(sql: &str) -> String {
    replace_literals(sql, "'…'", false, MAX_REDACTED_LENGTH)
}

/// Returns `sql` on one line without comments, and with `placeholder` for each string. If
/// `hides_scalars` is set, numbers and booleans are replaced too.
pub(crate) fn replace_literals(
    sql: &str,
    placeholder: &str,
    hides_scalars: bool,
    max_length: usize,
) -> String {
    let mut line = String::new();
    let (mut previous, mut previous_end) = (Token::Symbol(b';'), 0);
    let (mut is_role_command, mut is_in_number) = (false, false);
    for (token, range) in tokenize(sql, StringSyntax::Standard) {
        let is_adjacent = std::mem::replace(&mut previous_end, range.end) == range.start;
        let before = std::mem::replace(&mut previous, token);
        let (text, rest) = (&sql[range.clone()], &sql[range.end..]);
        if is_in_number && is_adjacent && continues_number(before, token) {
            continue;
        }
        if !is_adjacent && !line.is_empty() {
            line.push(' ');
        }
        is_role_command &= token != Token::Symbol(b';');
        is_role_command |= before.is_any(&["create", "alter"]) && token.is_any(ROLE_KEYWORDS);
        let is_string = matches!(token, Token::Literal(_) | Token::Unterminated);
        let is_bad_password = is_role_command
            && before.is("password")
            && !(is_string && rest.bytes().next().is_none_or(|byte| b" \t\r\n;,)".contains(&byte)));
        // Where such a string ends depends on `standard_conforming_strings`.
        let is_ambiguous = text.starts_with('\'') && text.contains("\\'");
        if is_bad_password || is_ambiguous {
            return line + placeholder + if rest.is_empty() { "" } else { "…" };
        }
        let is_parameter = is_adjacent && before == Token::Symbol(b'$');
        is_in_number = hides_scalars && !is_parameter && starts_number(&sql[range.start..]);
        let is_boolean = hides_scalars && token.is_any(&["true", "false"]);
        let text = if is_string || is_in_number || is_boolean { placeholder } else { text };
        if line.len() + text.len() > max_length {
            return line + "…";
        }
        line.extend(text.chars().filter(|character| !character.is_control()));
    }
    line
}

fn starts_number(text: &str) -> bool {
    matches!(text.as_bytes(), [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..])
}

/// The lexer splits `1.5e-3` at the point and at the sign.
fn continues_number(previous: Token<'_>, token: Token<'_>) -> bool {
    match (previous, token) {
        (Token::Word(word), Token::Symbol(b'+' | b'-')) => word.ends_with(['e', 'E']),
        (_, token) => matches!(token, Token::Word(_) | Token::Symbol(b'.')),
    }
}

/// Replaces each password, and the rest of its line, with as many asterisks.
///
/// This does not use the lexer, because it must also work inside a DO block, a connection string,
/// the server's CONTEXT field and invalid SQL.
pub(crate) fn mask_passwords(text: &str) -> String {
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    let (mut masked, mut copied_length) = (String::new(), 0);
    let (mut offset, mut previous, mut is_role_command) = (0, Token::Word(""), false);
    for piece in text.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        let (token, word_end) = (Token::Word(word), offset + word.len());
        offset += piece.len();
        is_role_command |= previous.is_any(&["create", "alter"]) && token.is_any(ROLE_KEYWORDS);
        if word_end > copied_length
            && let Some(value) = find_password(token, &text[word_end..], is_role_command)
        {
            let (start, length) = (text.len() - value.len(), measure_password(value));
            masked.push_str(&text[copied_length..start]);
            masked.extend(value[..length].chars().map(|c| if c == '\n' { c } else { '*' }));
            copied_length = start + length;
        }
        is_role_command &= !piece.ends_with(';');
        previous = if word.is_empty() { previous } else { token };
    }
    masked + &text[copied_length..]
}

/// If `token` introduces a password, returns the suffix of `rest` that starts with it.
fn find_password<'a>(token: Token<'_>, rest: &'a str, is_role_command: bool) -> Option<&'a str> {
    if let Some(address) = rest.strip_prefix("://") {
        let user_end = address.find(|c: char| c.is_whitespace() || ":/'".contains(c))?;
        return address[user_end..].strip_prefix(':');
    }
    if !token.is_any(&["password", "sslpassword"]) {
        return None;
    }
    let value = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '=');
    let is_quoted = matches!(
        value.as_bytes(),
        [b'\'', ..] | [b'e' | b'E', b'\'', ..] | [b'$', b'$' | b'A'..=b'z', ..]
    );
    let is_assigned = rest.trim_start().starts_with('=') && !value.starts_with('$');
    (is_role_command || is_quoted || is_assigned).then_some(value)
}

/// Returns the length up to the end of the line on which the first token of `text` ends.
fn measure_password(text: &str) -> usize {
    let token_end = tokenize(text, StringSyntax::Standard).next().map_or(0, |(_, range)| range.end);
    text[token_end..].find('\n').map_or(text.len(), |index| token_end + index)
}
