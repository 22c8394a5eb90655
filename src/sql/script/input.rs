//! A read buffer with unlimited lookahead, which counts lines.

use std::io::{self, Read};

use crate::context::CallContext;
use crate::error::{Error, ErrorKind, Result};

pub(super) const READ_SIZE: usize = 64 * 1024;

pub(super) struct Input<'a> {
    reader: &'a mut dyn Read,
    context: CallContext,
    /// `buffer[start..end]` has been read and not consumed.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    is_at_end: bool,
    line_number: u64,
}

impl<'a> Input<'a> {
    pub(super) fn new(reader: &'a mut dyn Read, context: CallContext) -> Input<'a> {
        let buffer = vec![0; 2 * READ_SIZE];
        Input { reader, context, buffer, start: 0, end: 0, is_at_end: false, line_number: 1 }
    }

    pub(super) fn line_number(&self) -> u64 {
        self.line_number
    }

    /// Returns the unconsumed bytes, which are fewer than `min_length` only at the end of the input.
    pub(super) fn peek(&mut self, min_length: usize) -> Result<&[u8]> {
        while self.end - self.start < min_length && !self.is_at_end {
            self.context.check()?;
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            let limit = self.end + READ_SIZE;
            self.buffer.resize(limit.max(self.buffer.len()), 0);
            match self.reader.read(&mut self.buffer[self.end..limit]) {
                Ok(length) => (self.end, self.is_at_end) = (self.end + length, length == 0),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    let error = Error::with_source(ErrorKind::Stream, error);
                    return Err(error.context("reading the script"));
                }
            }
        }
        Ok(&self.buffer[self.start..self.end])
    }

    /// Returns the bytes up to and including the one that `find_end` finds, or all that remain.
    pub(super) fn peek_line(&mut self, find_end: impl Fn(&[u8]) -> Option<usize>) -> Result<&[u8]> {
        let mut length = 0;
        loop {
            let unsearched = &self.peek(length + 1)?[length..];
            let end = find_end(unsearched);
            length += end.map_or(unsearched.len(), |index| index + 1);
            if end.is_some() || unsearched.is_empty() {
                return Ok(&self.buffer[self.start..][..length]);
            }
        }
    }

    pub(super) fn consume(&mut self, length: usize) {
        self.line_number += count_line_feeds(&self.buffer[self.start..self.end][..length]);
        self.start += length;
    }
}

pub(super) fn count_line_feeds(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}
