//! The byte stream to a server, with or without TLS, and its read buffer.

use std::io;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use socket2::SockAddr;
use tokio::io::ReadBuf;

use super::noop_context;
use super::socket::Socket;
use crate::config::Config;
use crate::context;
use crate::protocol::message::frontend;

const INITIAL_READ_BUFFER_SIZE: usize = 64 * 1024;

/// TCP_USER_TIMEOUT if `tcp_user_timeout` is not configured.
const DEFAULT_USER_TIMEOUT: Duration = Duration::from_secs(120);

/// Less than any usual receive window. TCP_USER_TIMEOUT also fires when the peer's window stays
/// full, as it does while a COPY waits for a lock, so the default is suspended above this size.
const MAX_BYTES_FOR_USER_TIMEOUT: usize = 16 * 1024;

/// The address and TLS settings of a connection. Its cancel requests must use the same ones.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) address: SockAddr,
    pub(crate) tls: Option<TlsEndpoint>,
}

#[derive(Clone)]
pub(crate) struct TlsEndpoint {
    pub(crate) connector: native_tls::TlsConnector,
    pub(crate) host: String,
    /// Whether the handshake starts without an SSLRequest.
    pub(crate) is_direct: bool,
}

pub(crate) struct Transport {
    pub(super) socket: Socket,
    stream: Pin<Box<dyn TlsStream + Send>>,
    is_tls: bool,
    /// Whether the TLS layer may hold input that `poll(2)` does not report.
    may_have_buffered_input: bool,
    /// `read_buffer[start..end]` has been read and not consumed.
    read_buffer: Vec<u8>,
    start: usize,
    end: usize,
    uses_default_user_timeout: bool,
    /// The number of bytes sent since the last ReadyForQuery.
    unanswered_length: usize,
}

impl Transport {
    pub(crate) fn connect(address: &SockAddr, deadline: Option<Instant>) -> io::Result<Transport> {
        let socket = Socket::connect(address, deadline)?;
        Ok(Transport {
            stream: Box::pin(socket.clone()),
            socket,
            is_tls: false,
            may_have_buffered_input: false,
            read_buffer: vec![0; INITIAL_READ_BUFFER_SIZE],
            start: 0,
            end: 0,
            uses_default_user_timeout: false,
            unanswered_length: 0,
        })
    }

    /// Makes the kernel close a TCP connection whose peer has become unreachable.
    pub(crate) fn configure_tcp_timeouts(&mut self, config: &Config) -> io::Result<()> {
        if let Some(keepalive) = config.keepalive {
            self.socket.set_keepalive(keepalive)?;
        }
        self.uses_default_user_timeout = config.tcp_user_timeout.is_none();
        self.socket.set_user_timeout(config.tcp_user_timeout.or(Some(DEFAULT_USER_TIMEOUT)))
    }

    /// Sends an SSLRequest, and returns whether the server accepts TLS.
    pub(crate) fn send_ssl_request(&mut self, deadline: Option<Instant>) -> io::Result<bool> {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        self.write_all(&request, deadline)?;
        self.read_some(deadline)?;
        // Extra bytes would be unencrypted and unauthenticated, so they are an error.
        let is_accepted = match self.input() {
            b"S" => true,
            b"N" => false,
            [b'E', ..] => {
                return Err(io::Error::other("the server answered the TLS request with an error"));
            }
            _ => {
                let message = "protocol error: invalid response to the TLS request";
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
        };
        self.consume(1);
        Ok(is_accepted)
    }

    pub(crate) fn start_tls(
        &mut self,
        tls: &TlsEndpoint,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let connector = postgres_native_tls::TlsConnector::new(tls.connector.clone(), &tls.host);
        let mut handshake = connector.connect(self.socket.clone());
        loop {
            if let Poll::Ready(result) = handshake.as_mut().poll(&mut noop_context()) {
                let stream =
                    result.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
                self.stream = Box::pin(stream);
                (self.is_tls, self.may_have_buffered_input) = (true, true);
                return Ok(());
            }
            check_deadline(deadline)?;
            self.socket.wait_until_readable(deadline)?;
        }
    }

    pub(super) fn channel_binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
    }

    /// The bytes that have been read and not consumed.
    #[inline]
    pub(super) fn input(&self) -> &[u8] {
        &self.read_buffer[self.start..self.end]
    }

    #[inline]
    pub(super) fn consume(&mut self, length: usize) {
        self.start += length;
    }

    pub(super) fn read_buffer_size(&self) -> usize {
        self.read_buffer.len()
    }

    /// Reads without blocking, and returns whether any bytes arrived.
    pub(super) fn try_read(&mut self) -> io::Result<bool> {
        self.reserve_read_buffer();
        let mut buffer = ReadBuf::new(&mut self.read_buffer[self.end..]);
        let Poll::Ready(()) = self.stream.as_mut().poll_read(&mut noop_context(), &mut buffer)?
        else {
            self.may_have_buffered_input = false;
            return Ok(false);
        };
        if buffer.filled().is_empty() {
            let message = "the server closed the connection";
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        self.end += buffer.filled().len();
        self.may_have_buffered_input = self.is_tls;
        Ok(true)
    }

    fn reserve_read_buffer(&mut self) {
        if self.start > 0 {
            self.read_buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.read_buffer.len() {
            self.read_buffer.resize(self.end * 2, 0);
        }
    }

    /// Waits for input until `deadline`, and returns whether any bytes arrived.
    pub(super) fn read(&mut self, deadline: Option<Instant>) -> io::Result<bool> {
        if !self.may_have_buffered_input {
            self.socket.wait_until_readable(deadline)?;
        }
        let result = self.try_read();
        self.socket.cancel_wait();
        result
    }

    /// Writes without blocking, and returns the number of bytes written.
    pub(super) fn try_write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Poll::Ready(length) = self.stream.as_mut().poll_write(&mut noop_context(), bytes)?
        else {
            return Ok(0);
        };
        self.set_unanswered_length(self.unanswered_length + length)?;
        Ok(length)
    }

    /// Records that the server has read everything that was sent.
    pub(super) fn record_ready_for_query(&mut self) -> io::Result<()> {
        self.set_unanswered_length(0)
    }

    fn set_unanswered_length(&mut self, length: usize) -> io::Result<()> {
        let was_small = self.unanswered_length <= MAX_BYTES_FOR_USER_TIMEOUT;
        let is_small = length <= MAX_BYTES_FOR_USER_TIMEOUT;
        self.unanswered_length = length;
        if self.uses_default_user_timeout && was_small != is_small {
            self.socket.set_user_timeout(is_small.then_some(DEFAULT_USER_TIMEOUT))?;
        }
        Ok(())
    }

    /// Writes a short request without reading meanwhile.
    pub(super) fn write_all(
        &mut self,
        mut bytes: &[u8],
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        loop {
            bytes = &bytes[self.try_write(bytes)?..];
            if bytes.is_empty() {
                return Ok(());
            }
            check_deadline(deadline)?;
            self.socket.wait_until_ready(deadline)?;
        }
    }

    /// Reads at least one byte, or fails with `TimedOut` at `deadline`.
    pub(super) fn read_some(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        while !self.read(deadline)? {
            check_deadline(deadline)?;
        }
        Ok(())
    }
}

fn check_deadline(deadline: Option<Instant>) -> io::Result<()> {
    if context::has_passed(deadline) { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
}
