//! A TCP or Unix socket whose operations block only when asked to.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use postgres::tls::{ChannelBinding, TlsStream};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::{SockAddr, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::config::Keepalive;
use crate::context;

#[cfg(not(target_vendor = "apple"))]
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
/// Apple systems lack MSG_NOSIGNAL; socket2 sets SO_NOSIGPIPE there.
#[cfg(target_vendor = "apple")]
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT;

/// Linux honours MSG_DONTWAIT on both `send` and `recv`, so the descriptor can stay in blocking
/// mode, and a read without a deadline needs no `poll`.
const SUPPORTS_BLOCKING_READ: bool = cfg!(target_os = "linux");

/// Clones share one descriptor.
///
/// It implements tokio's I/O traits because postgres-native-tls requires them, but it never
/// stores a waker: after `Pending`, the caller must [`wait`](Socket::wait_until_readable).
#[derive(Clone)]
pub(super) struct Socket(Arc<SocketInner>);

struct SocketInner {
    socket: socket2::Socket,
    blocks_on_next_read: AtomicBool,
}

impl Socket {
    pub(super) fn connect(address: &SockAddr, deadline: Option<Instant>) -> io::Result<Socket> {
        let socket = socket2::Socket::new(address.domain(), Type::STREAM, None)?;
        match context::remaining(deadline) {
            Some(timeout) => socket.connect_timeout(address, timeout)?,
            None => socket.connect(address)?,
        }
        socket.set_nonblocking(!SUPPORTS_BLOCKING_READ)?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Socket(Arc::new(SocketInner { socket, blocks_on_next_read: AtomicBool::new(false) })))
    }

    pub(super) fn set_keepalive(&self, keepalive: Keepalive) -> io::Result<()> {
        let Keepalive { idle, interval, count } = keepalive;
        let options = TcpKeepalive::new().with_time(idle).with_interval(interval);
        self.0.socket.set_tcp_keepalive(&options.with_retries(count))
    }

    /// Limits how long sent data may stay unacknowledged, which keepalive does not cover. It has
    /// no effect outside Linux.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(super) fn set_user_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        self.0.socket.set_tcp_user_timeout(timeout)?;
        Ok(())
    }

    /// Ensures that input is available, or that `deadline` has passed, when the next read returns.
    pub(super) fn wait_until_readable(&self, deadline: Option<Instant>) -> io::Result<()> {
        if SUPPORTS_BLOCKING_READ && deadline.is_none() {
            self.0.blocks_on_next_read.store(true, Ordering::Relaxed);
            return Ok(());
        }
        self.poll(PollFlags::IN, deadline)
    }

    /// Blocks until the socket is readable or writable, or until `deadline`.
    pub(super) fn wait_until_ready(&self, deadline: Option<Instant>) -> io::Result<()> {
        self.poll(PollFlags::IN | PollFlags::OUT, deadline)
    }

    fn poll(&self, interest: PollFlags, deadline: Option<Instant>) -> io::Result<()> {
        let timeout =
            context::remaining(deadline).and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut [PollFd::new(&self.0.socket, interest)], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Withdraws a [`wait_until_readable`](Self::wait_until_readable) that no read has consumed.
    pub(super) fn cancel_wait(&self) {
        self.0.blocks_on_next_read.store(false, Ordering::Relaxed);
    }

    pub(super) fn duplicate(&self) -> io::Result<OwnedFd> {
        self.0.socket.try_clone().map(OwnedFd::from)
    }

    pub(super) fn shut_down(&self) {
        _ = self.0.socket.shutdown(std::net::Shutdown::Both);
    }
}

fn to_poll<T>(result: Result<T, Errno>) -> Poll<io::Result<T>> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Poll::Pending,
        result => Poll::Ready(result.map_err(io::Error::from)),
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let blocks = self.0.blocks_on_next_read.load(Ordering::Relaxed);
        self.cancel_wait();
        let flags = if blocks { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        let result = recv(&self.0.socket, buffer.initialize_unfilled(), flags);
        to_poll(result).map_ok(|(length, _)| buffer.advance(length))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        to_poll(send(&self.0.socket, bytes, SEND_FLAGS))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl TlsStream for Socket {
    fn channel_binding(&self) -> ChannelBinding {
        ChannelBinding::none()
    }
}
