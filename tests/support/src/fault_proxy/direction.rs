//! One direction of a proxied connection: a queue of chunks, each with a send time.
//!
//! Reading continues while earlier chunks wait, so a delay adds latency but does not limit
//! throughput.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

/// Reading stops at this queue size, so that a slow receiver applies backpressure to the sender.
const MAX_QUEUED_BYTES: usize = 4 * 1024 * 1024;

/// An empty `bytes` represents EOF, as it does for `Read::read`.
struct Chunk {
    due: Instant,
    bytes: Vec<u8>,
    sent: usize,
}

#[derive(Default)]
pub struct Direction {
    queue: VecDeque<Chunk>,
    queued_bytes: usize,
    input_ended: bool,
    blocked: bool,
}

impl Direction {
    pub fn can_read(&self) -> bool {
        !self.input_ended && self.queued_bytes < MAX_QUEUED_BYTES
    }

    /// Whether the last write returned `WouldBlock`.
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    pub fn is_finished(&self) -> bool {
        self.input_ended && self.queue.is_empty()
    }

    pub fn next_due(&self) -> Option<Instant> {
        let first = self.queue.front().filter(|_| !self.blocked);
        first.map(|chunk| chunk.due)
    }

    /// Reads from `source` into `buffer`. Returns `None` if no data is available or the queue is
    /// full, and an empty slice on EOF or a connection reset.
    pub fn read<'a>(&mut self, mut source: &TcpStream, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        if !self.can_read() {
            return None;
        }
        let length = match source.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            result => result.unwrap_or(0),
        };
        self.input_ended = length == 0;
        Some(&buffer[..length])
    }

    pub fn push(&mut self, bytes: &[u8], delay: Duration) {
        self.queued_bytes += bytes.len();
        self.queue.push_back(Chunk { due: Instant::now() + delay, bytes: bytes.to_vec(), sent: 0 });
    }

    /// Writes the chunks that are due until `sink` would block, and returns the byte count.
    pub fn write_due(&mut self, mut sink: &TcpStream) -> usize {
        let mut written = 0;
        self.blocked = false;
        while let Some(chunk) = self.queue.front_mut()
            && chunk.due <= Instant::now()
        {
            if chunk.bytes.is_empty() {
                let _ = sink.shutdown(Shutdown::Write);
                self.end();
                break;
            }
            match sink.write(&chunk.bytes[chunk.sent..]) {
                Ok(length) => {
                    written += length;
                    self.queued_bytes -= length;
                    chunk.sent += length;
                    if chunk.sent == chunk.bytes.len() {
                        self.queue.pop_front();
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.blocked = true;
                    break;
                }
                // The receiver closed its socket. The other direction still forwards its last data.
                Err(_) => self.end(),
            }
        }
        written
    }

    fn end(&mut self) {
        *self = Direction { input_ended: true, ..Direction::default() };
    }
}
