//! Decodes a file to UTF-8 and normalizes its line endings to `\n`.
//!
//! Spreadsheets also write `\r\n` or `\r`, for which the csv crate reports wrong line numbers.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// Without this limit, an unclosed quote would load the rest of the file into memory.
const MAX_ROW_BYTES: usize = 16 << 20;

pub struct LineReader<R> {
    decoded: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    previous_byte: u8,
    row_length: usize,
    is_at_eof: bool,
}

impl<R: Read> LineReader<R> {
    pub fn new(file: R, encoding: &'static Encoding) -> LineReader<R> {
        let decoder = DecodeReaderBytesBuilder::new()
            // Pass invalid UTF-8 through unreplaced, so that it is reported with its line number.
            .encoding(Some(encoding).filter(|&encoding| encoding != UTF_8))
            .utf8_passthru(true)
            .bom_override(true)
            .strip_bom(true)
            .build(file);
        let decoded = BufReader::new(decoder);
        LineReader { decoded, previous_byte: b'\n', row_length: 0, is_at_eof: false }
    }

    /// Returns whether a read has gone past the last line's `\n`.
    pub fn is_at_eof(&self) -> bool {
        self.is_at_eof
    }

    pub fn start_row(&mut self) {
        self.row_length = 0;
    }
}

impl<R: Read> Read for LineReader<R> {
    /// Returns at most one line per call, so that a buffered reader that is dropped after the
    /// header has consumed no later line.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_length > MAX_ROW_BYTES {
            return Err(io::Error::other("the row is over 16 MB; check for an unclosed quote"));
        }
        if self.previous_byte == b'\r' && self.decoded.fill_buf()?.starts_with(b"\n") {
            self.decoded.consume(1);
        }
        let available = match self.decoded.fill_buf()? {
            [] if !matches!(self.previous_byte, b'\r' | b'\n') => b"\n",
            available => available,
        };
        self.is_at_eof = available.is_empty();

        let line_end = available.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
        let count = line_end.map_or(available.len(), |end| end + 1).min(buffer.len());
        buffer[..count].copy_from_slice(&available[..count]);
        self.decoded.consume(count);
        self.row_length += count;
        if let Some(last) = buffer[..count].last_mut() {
            self.previous_byte = *last;
            if *last == b'\r' {
                *last = b'\n';
            }
        }
        Ok(count)
    }
}
