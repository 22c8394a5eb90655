//! Reads a SQL file as psql does: statements, meta-commands and inline COPY data.
//!
//! The file is bytes in the session's `client_encoding`. In every encoding that a database can
//! have, a byte below 128 is an ASCII character, so the lexer can read each byte as one character.

mod input;
#[cfg(test)]
mod tests;

use std::io::Read;

use bytes::BytesMut;
use encoding_rs::mem::decode_latin1;
use memchr::{memchr, memchr2, memmem};

use super::lexer::{StringSyntax, Token, tokenize};
use super::statements::StatementBoundary;
use crate::context::CallContext;
use crate::error::{Error, Result};
use input::{Input, READ_SIZE, count_line_feeds};

/// The number of bytes that are first searched for the end of a statement. It doubles until the end
/// is found, which keeps the time linear.
const INITIAL_WINDOW_SIZE: usize = 1024;

/// PostgreSQL's limit. It bounds the memory that a missing quote can cost.
const MAX_STATEMENT_LENGTH: usize = 1 << 30;

const MAX_META_COMMAND_NAME_LENGTH: usize = 32;

/// One statement of a script, without its semicolon and the comments around it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ScriptStatement {
    pub(crate) sql: Vec<u8>,
    /// The one-based number of its first line.
    pub(crate) line_number: u64,
}

pub(crate) struct ScriptReader<'a> {
    input: Input<'a>,
    has_started: bool,
    /// Whether the next byte of COPY data is the first of a line.
    is_at_line_start: bool,
}

/// What a window of the input starts with. All values are byte counts.
enum Scan {
    /// Whitespace, comments or an empty statement.
    Ignored(usize),
    Statement {
        length: usize,
        length_with_terminator: usize,
    },
    MetaCommand {
        offset: usize,
    },
    /// The script ends inside a token that starts at `offset`.
    Unterminated {
        offset: usize,
    },
    /// The window ends inside a statement or comment.
    Incomplete,
}

impl<'a> ScriptReader<'a> {
    pub(crate) fn new(reader: &'a mut dyn Read, context: CallContext) -> ScriptReader<'a> {
        let input = Input::new(reader, context);
        ScriptReader { input, has_started: false, is_at_line_start: true }
    }

    /// The line of the next unread byte. After an error, it is the line of the cause.
    pub(crate) fn line_number(&self) -> u64 {
        self.input.line_number()
    }

    /// Returns the next statement, or `None` at the end of the script.
    pub(crate) fn read_statement(
        &mut self,
        syntax: StringSyntax,
    ) -> Result<Option<ScriptStatement>> {
        if !std::mem::replace(&mut self.has_started, true) {
            self.skip_byte_order_mark()?;
        }
        let mut min_length = 1;
        loop {
            let available = self.input.peek(min_length)?;
            if available.is_empty() {
                return Ok(None);
            }
            let window = &available[..available.len().min(min_length.max(INITIAL_WINDOW_SIZE))];
            let is_last = window.len() < std::mem::replace(&mut min_length, 1);
            match scan_window(window, syntax, is_last) {
                Scan::Ignored(length) => self.input.consume(length),
                Scan::Statement { length, length_with_terminator } => {
                    let sql = window[..length].to_vec();
                    let line_number = self.line_number();
                    self.input.consume(length_with_terminator);
                    return Ok(Some(ScriptStatement { sql, line_number }));
                }
                Scan::MetaCommand { offset } => {
                    self.input.consume(offset);
                    self.skip_meta_command(offset == 0)?;
                }
                Scan::Unterminated { offset } => {
                    self.input.consume(offset);
                    // The server's message would quote the rest of the script.
                    return Err(Error::usage(
                        "a string literal, quoted identifier or comment starts here and is not \
                         closed before the end of the script",
                    ));
                }
                Scan::Incomplete if window.len() >= MAX_STATEMENT_LENGTH => {
                    return Err(Error::usage("the statement exceeds PostgreSQL's limit of 1 GB"));
                }
                Scan::Incomplete => min_length = MAX_STATEMENT_LENGTH.min(2 * window.len()),
            }
        }
    }

    fn skip_byte_order_mark(&mut self) -> Result<()> {
        match encoding_rs::Encoding::for_bom(self.input.peek(3)?) {
            Some((encoding, length)) if encoding == encoding_rs::UTF_8 => {
                self.input.consume(length)
            }
            Some((encoding, _)) => {
                let name = encoding.name();
                return Err(Error::usage(format!("the script is {name}; convert it to UTF-8")));
            }
            None => {}
        }
        Ok(())
    }

    /// Skips `\restrict` and `\unrestrict`, which only disable and enable other meta-commands.
    fn skip_meta_command(&mut self, is_between_statements: bool) -> Result<()> {
        let line = self.input.peek_line(|bytes| memchr2(b'\n', b'\r', bytes))?;
        let (length, text) = (line.len(), String::from_utf8_lossy(line));
        let name_length = text.bytes().skip(1).take_while(u8::is_ascii_alphabetic).count();
        let name: String =
            text.chars().take(1 + name_length.clamp(1, MAX_META_COMMAND_NAME_LENGTH)).collect();
        if !matches!(&*name, r"\restrict" | r"\unrestrict") {
            return Err(Error::usage(format!(
                "the psql meta-command {name} is not supported; a script can contain only SQL, \
                 COPY data, \\restrict and \\unrestrict"
            )));
        }
        let key = text[name.len()..].trim();
        if !is_between_statements || !key.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::usage(format!(
                "{name} must be between statements, and followed only by an alphanumeric key"
            )));
        }
        self.input.consume(length);
        Ok(())
    }

    /// After a `COPY ... FROM STDIN`, skips to the next line, on which its data starts.
    pub(crate) fn start_copy_data(&mut self) -> Result<()> {
        let line = self.input.peek_line(|bytes| memchr(b'\n', bytes))?;
        let length = line.len();
        if tokenize(&decode_latin1(line), StringSyntax::Standard).next().is_some() {
            return Err(Error::usage(
                "COPY ... FROM STDIN must be the last statement on its line, because its data \
                 starts on the next line",
            ));
        }
        self.input.consume(length);
        self.is_at_line_start = true;
        Ok(())
    }

    /// Appends a bounded amount of COPY data to `out`. Returns `false` after the line `\.`.
    pub(crate) fn read_copy_data(&mut self, out: &mut BytesMut) -> Result<bool> {
        const MARKER: &[u8] = b"\n\\.";
        while out.len() < READ_SIZE {
            let available = self.input.peek(b"\\.\r\n".len())?;
            let data = &available[..available.len().min(READ_SIZE)];
            if self.is_at_line_start
                && let [b'\\', b'.', rest @ ..] = data
                && matches!(rest, [] | [b'\r'] | [b'\n', ..] | [b'\r', b'\n', ..])
            {
                self.input.consume(2);
                return Ok(false);
            }
            if data.len() < MARKER.len() {
                // psql would commit the rows that it has read, and report success.
                return Err(Error::usage(
                    "no line that has only \\. ends the COPY data before the end of the script; it \
                     may be truncated",
                ));
            }
            let marker_index = memmem::find(data, MARKER);
            // The last bytes may be the start of a marker.
            let length = 1 + marker_index.unwrap_or(data.len() - MARKER.len());
            out.extend_from_slice(&data[..length]);
            self.is_at_line_start = marker_index.is_some();
            self.input.consume(length);
        }
        Ok(true)
    }
}

/// Finds the first item of `window`. `is_last` says that the script ends with the window.
///
/// More input can change only the tokens after the last semicolon or backslash, so a result that
/// ends at one of those is final.
fn scan_window(window: &[u8], syntax: StringSyntax, is_last: bool) -> Scan {
    let text = decode_latin1(window);
    let to_offset = |index: usize| {
        if text.len() == window.len() { index } else { text[..index].chars().count() }
    };
    let mut boundary = StatementBoundary::default();
    let mut statement_end = 0;
    for (token, range) in tokenize(&text, syntax) {
        match token {
            _ if statement_end == 0 && range.start > 0 => {
                return Scan::Ignored(to_offset(range.start));
            }
            Token::Symbol(b'\\') => return Scan::MetaCommand { offset: to_offset(range.start) },
            Token::Unterminated if is_last => {
                return Scan::Unterminated { offset: to_offset(range.start) };
            }
            _ if !boundary.push(token) => statement_end = range.end,
            _ if statement_end == 0 => return Scan::Ignored(1),
            _ => {
                let (length, length_with_terminator) =
                    (to_offset(statement_end), to_offset(range.end));
                return Scan::Statement { length, length_with_terminator };
            }
        }
    }
    match (statement_end, is_last) {
        (0, true) => Scan::Ignored(window.len()),
        (_, true) => {
            let length = to_offset(statement_end);
            Scan::Statement { length, length_with_terminator: length }
        }
        (0, false) => {
            // The last line may end inside a `--` comment, and so must be scanned again.
            let lines = &text[..text.rfind(['\n', '\r']).map_or(0, |index| index + 1)];
            let end = tokenize(lines, syntax).next().map_or(lines.len(), |(_, range)| range.start);
            if end == 0 { Scan::Incomplete } else { Scan::Ignored(to_offset(end)) }
        }
        (_, false) => Scan::Incomplete,
    }
}

impl ScriptStatement {
    /// Returns the number of the line that contains the end of `prefix`, a prefix of the statement.
    pub(crate) fn find_line_number(&self, prefix: &str) -> u64 {
        self.line_number + count_line_feeds(prefix.as_bytes())
    }
}
