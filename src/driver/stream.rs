//! The asynchronous stream that `postgres::Client` uses in place of a socket.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use parking_lot::Mutex;
use postgres::tls::{ChannelBinding, TlsStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::Receiver;
use tokio::time::Sleep;

use super::SharedState;
use super::proxy::ClientProxy;
use crate::connection::Connection;
use crate::context;
use crate::error::{Error, ErrorKind};

pub(super) struct ProxyStream {
    shared: Arc<Mutex<SharedState>>,
    wakers: Wakers,
    /// The client reads until `Pending`, and reports a read error ahead of the responses that it
    /// has buffered. Each successful read is therefore followed by one `Pending`.
    has_just_delivered: bool,
    has_delivered_since_flush: bool,
    /// After the deadline, an idle client is polled once more so that it can write a pending
    /// request. If it writes none, it is waiting for notifications and the deadline is enforced.
    has_yielded: bool,
}

/// The event sources that wake the client's runtime while it waits for the server.
#[derive(Default)]
struct Wakers {
    /// A duplicate of the socket. A pipe is the one safe type that accepts a blocking descriptor.
    socket: Option<Receiver>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl ProxyStream {
    pub(super) fn new(shared: Arc<Mutex<SharedState>>) -> ProxyStream {
        let wakers = Wakers::default();
        ProxyStream {
            shared,
            wakers,
            has_just_delivered: false,
            has_delivered_since_flush: false,
            has_yielded: false,
        }
    }
}

impl Wakers {
    /// Returns `Ready` if the socket may have become readable since the last call.
    fn poll_socket(
        &mut self,
        connection: &Connection,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => none.insert(Receiver::from_owned_fd_unchecked(connection.duplicate_socket()?)?),
        };
        ready!(socket.poll_read_ready(cx))?;
        // This clears the readiness.
        _ = socket.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        Poll::Ready(Ok(()))
    }

    fn schedule_wakeup(&mut self, connection: &Connection, cx: &mut Context<'_>) {
        let Some(wakeup) = connection.next_wakeup().map(Into::into) else { return };
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(wakeup)));
        if timer.deadline() != wakeup {
            timer.as_mut().reset(wakeup);
        }
        if timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}

impl SharedState {
    /// Fails if the client has been moved out of its `Conn` or `Tx`.
    fn split(&mut self) -> io::Result<(&mut ClientProxy, &mut Connection)> {
        let connection = self.connection.as_deref_mut().ok_or(io::ErrorKind::NotConnected)?;
        Ok((&mut self.proxy, connection))
    }
}

/// Wraps `error`, which `From<postgres::Error>` later unwraps.
fn to_io_error(error: Error, proxy: &ClientProxy, connection: &Connection) -> io::Error {
    io::Error::other(proxy.find_commit_status(connection).apply(error))
}

impl AsyncRead for ProxyStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let ProxyStream { shared, wakers, has_just_delivered, has_delivered_since_flush, .. } =
            self.get_mut();
        let mut shared = shared.lock();
        let (proxy, connection) = shared.split()?;
        if proxy.to_client.is_empty() && std::mem::take(has_just_delivered) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if proxy.to_client.is_empty() {
            proxy.forward_requests(connection).map_err(|e| to_io_error(e, proxy, connection))?;
        }
        if proxy.to_client.is_empty() {
            if proxy.is_offline() {
                // The client's next request wakes it.
                *wakers = Wakers::default();
                return Poll::Pending;
            }
            if proxy.suppresses_eof() {
                return Poll::Pending;
            }
            let may_have_more = proxy
                .forward_responses(connection)
                .map_err(|e| to_io_error(e, proxy, connection))?;
            if proxy.to_client.is_empty() {
                if may_have_more || wakers.poll_socket(connection, cx)?.is_ready() {
                    cx.waker().wake_by_ref();
                }
                wakers.schedule_wakeup(connection, cx);
                return Poll::Pending;
            }
        }
        let length = proxy.to_client.len().min(buffer.remaining());
        buffer.put_slice(&proxy.to_client[..length]);
        proxy.to_client.advance(length);
        (*has_just_delivered, *has_delivered_since_flush) = (true, true);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ProxyStream {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.shared.lock().split()?.0.from_client.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    /// The client flushes on every poll, even while it has stopped reading, so the deadline of a
    /// slow row consumer is enforced here.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let ProxyStream { shared, wakers, has_yielded, has_delivered_since_flush, .. } =
            self.get_mut();
        let mut shared = shared.lock();
        let (proxy, connection) = shared.split()?;
        let unsent_length = proxy.from_client.len();
        proxy.forward_requests(connection).map_err(|e| to_io_error(e, proxy, connection))?;
        if proxy.from_client.len() < unsent_length {
            cx.waker().wake_by_ref();
        }
        if proxy.is_offline() {
            return Poll::Ready(Ok(()));
        }
        let is_idle = !proxy.has_request_in_flight;
        let idle_cancel_reason = connection.context().cancel_reason().filter(|_| is_idle);
        let is_overdue = idle_cancel_reason.is_some()
            || (is_idle && context::has_passed(connection.next_wakeup()));
        // A response that the client has not handled yet may complete its call.
        let is_delivering =
            std::mem::take(has_delivered_since_flush) || !proxy.to_client.is_empty();
        let is_waiting = std::mem::replace(has_yielded, is_overdue && !is_delivering);
        if is_overdue && (is_delivering || !is_waiting) {
            cx.waker().wake_by_ref();
            return Poll::Ready(Ok(()));
        }
        *has_yielded = false;
        if let Some(reason) = idle_cancel_reason {
            // Nothing is running, so the connection stays open.
            return Poll::Ready(Err(io::Error::other(reason.error())));
        }
        connection.enforce_deadline();
        // A lost connection is reported by the read, which first delivers the server's FATAL.
        if let Err(error) = connection.check()
            && error.kind() != ErrorKind::ConnectionLost
        {
            return Poll::Ready(Err(to_io_error(error, proxy, connection)));
        }
        wakers.schedule_wakeup(connection, cx);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl TlsStream for ProxyStream {
    fn channel_binding(&self) -> ChannelBinding {
        let shared = self.shared.lock();
        shared.connection.as_ref().map_or_else(ChannelBinding::none, |c| c.channel_binding())
    }
}
