//! Splits SQL into tokens, so that a keyword inside a literal or comment is never taken for one.

use std::ops::Range;

/// The meaning of a backslash in `'...'`, which `standard_conforming_strings` selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StringSyntax {
    Standard,
    BackslashEscapes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// A keyword, a number or an unquoted identifier.
    Word(&'a str),
    /// The text between double quotes, with its escapes.
    QuotedName(&'a str),
    /// The text of a string literal, with its escapes.
    Literal(&'a str),
    Symbol(u8),
    /// A literal, quoted name or comment that reaches the end of the text.
    Unterminated,
}

impl Token<'_> {
    pub(super) fn is(self, keyword: &str) -> bool {
        matches!(self, Token::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    pub(super) fn is_any(self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    /// Whether the token is the identifier `name`, with or without quotes.
    pub(super) fn is_name(self, name: &str) -> bool {
        self.is(name) || self == Token::QuotedName(name)
    }
}

/// Returns the tokens of `sql` with their byte ranges.
pub(super) fn tokenize(
    sql: &str,
    syntax: StringSyntax,
) -> impl Iterator<Item = (Token<'_>, Range<usize>)> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let start = position + measure_whitespace(&sql.as_bytes()[position..]);
        let (token, length) = read_token(&sql[start..], syntax)?;
        position = start + length;
        Some((token, start..position))
    })
}

/// Returns the first token of `text` and its length.
fn read_token(text: &str, syntax: StringSyntax) -> Option<(Token<'_>, usize)> {
    let to_literal = |(content, length)| (Token::Literal(content), length);
    let token = match *text.as_bytes() {
        [] => return None,
        [b'\'', ..] => read_string(text, 1, syntax).map(to_literal),
        [b'e' | b'E', b'\'', ..] => {
            read_string(text, 2, StringSyntax::BackslashEscapes).map(to_literal)
        }
        [b'"', ..] => find_closing_quote(text.as_bytes(), 1, StringSyntax::Standard)
            .map(|end| (Token::QuotedName(&text[1..end]), end + 1)),
        [b'$', ..] if let Some(delimiter) = read_dollar_delimiter(text) => {
            let rest = &text[delimiter.len()..];
            rest.find(delimiter)
                .map(|end| (Token::Literal(&rest[..end]), end + 2 * delimiter.len()))
        }
        [b'/', b'*', ..] => None,
        [first, ..] if is_word_byte(first) => {
            let is_part =
                |&byte: &u8| is_word_byte(byte) || (byte == b'$' && !first.is_ascii_digit());
            let length = text.bytes().take_while(is_part).count();
            Some((Token::Word(&text[..length]), length))
        }
        [symbol, ..] => Some((Token::Symbol(symbol), 1)),
    };
    Some(token.unwrap_or((Token::Unterminated, text.len())))
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// Returns the content, which begins at `start`, and the total length of a string literal. After a
/// line break, another quote continues the same literal.
fn read_string(text: &str, start: usize, syntax: StringSyntax) -> Option<(&str, usize)> {
    let bytes = text.as_bytes();
    let mut end = find_closing_quote(bytes, start, syntax)?;
    loop {
        let gap = &bytes[end + 1..][..measure_whitespace(&bytes[end + 1..])];
        let next = end + 1 + gap.len();
        if bytes.get(next) != Some(&b'\'') || !gap.iter().any(|byte| matches!(byte, b'\n' | b'\r'))
        {
            return Some((&text[start..end], end + 1));
        }
        end = find_closing_quote(bytes, next + 1, syntax)?;
    }
}

/// Returns the index of the quote that closes the one before `start`.
fn find_closing_quote(bytes: &[u8], start: usize, syntax: StringSyntax) -> Option<usize> {
    let quote = bytes[start - 1];
    let mut index = start;
    loop {
        let byte = *bytes.get(index)?;
        let is_doubled = byte == quote && bytes.get(index + 1) == Some(&quote);
        if is_doubled || (syntax == StringSyntax::BackslashEscapes && byte == b'\\') {
            index += 1;
        } else if byte == quote {
            return Some(index);
        }
        index += 1;
    }
}

/// Returns the `$tag$` at the start of `text`. A parameter such as `$1` is not one.
fn read_dollar_delimiter(text: &str) -> Option<&str> {
    let tag_length = text.bytes().skip(1).take_while(|&byte| is_word_byte(byte)).count();
    let bytes = text.as_bytes();
    let is_delimiter = bytes.get(1 + tag_length) == Some(&b'$') && !bytes[1].is_ascii_digit();
    is_delimiter.then(|| &text[..tag_length + 2])
}

/// Returns the length of the whitespace and complete comments at the start of `bytes`.
fn measure_whitespace(bytes: &[u8]) -> usize {
    let (mut index, mut comment_start, mut depth) = (0, 0, 0_usize);
    loop {
        index += match &bytes[index..] {
            [] => return if depth > 0 { comment_start } else { index },
            [b'/', b'*', ..] => {
                if depth == 0 {
                    comment_start = index;
                }
                depth += 1;
                2
            }
            [b'*', b'/', ..] if depth > 0 => {
                depth -= 1;
                2
            }
            // PostgreSQL 16 added the vertical tab, which Rust's ASCII whitespace excludes.
            [byte, ..] if depth > 0 || byte.is_ascii_whitespace() || *byte == b'\x0b' => 1,
            line @ [b'-', b'-', ..] => {
                line.iter().take_while(|byte| !matches!(byte, b'\n' | b'\r')).count()
            }
            _ => return index,
        };
    }
}
