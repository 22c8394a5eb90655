//! Blocking sends and receives that end by their deadline, whatever the server or network does.
//!
//! A [`Connection`] joins the `transport` (socket and TLS), the [`Protocol`] state and the
//! `watchdog`, which decides when to send a `cancel_request` and when to abort.

mod cancel_request;
mod fork;
mod poller;
mod socket;
#[cfg(test)]
mod tests;
mod transport;
mod watchdog;

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres::error::SqlState;
use postgres::tls::ChannelBinding;

use cancel_request::{CancelRequest, CancelStatus};
pub(crate) use fork::ForkGuard;
pub(crate) use poller::Poller;
pub(crate) use transport::{Endpoint, TlsEndpoint, Transport};
pub(crate) use watchdog::TOKEN_POLL_INTERVAL;
use watchdog::{SystemClock, Watchdog, WatchdogAction};

use crate::context::{self, CallContext, CancelReason};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::message::{ErrorResponse, frontend};
use crate::protocol::{BackendKey, Batch, ConnectionState, Protocol};

/// The server ignores a cancel request that arrives between statements, so it is repeated.
const CANCEL_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Bounds the work that a stream of notifications can cause before a batch is sent.
const MAX_IDLE_READS: usize = 16;

/// Receives each notice as soon as it is read, on the thread that uses the connection.
pub(crate) type NoticeHandler = Box<dyn Fn(&ErrorResponse) + Send + Sync>;

pub(crate) struct Connection {
    protocol: Protocol,
    watchdog: Watchdog,
    transport: Transport,
    endpoint: Endpoint,
    /// Responses to the batch in flight that its owner has not consumed.
    responses: BytesMut,
    notice_handler: NoticeHandler,
    largest_write: usize,
    has_sent_cancel_request: bool,
    /// After `fork`, the child process must not use the socket.
    fork_guard: ForkGuard,
    /// Why the connection is closed. Responses that arrived earlier are still delivered.
    close_reason: Option<(ErrorKind, String)>,
}

impl Connection {
    pub(crate) fn new(
        transport: Transport,
        endpoint: Endpoint,
        protocol: Protocol,
        grace_period: Duration,
        notice_handler: NoticeHandler,
    ) -> Connection {
        Connection {
            protocol,
            watchdog: Watchdog::new(grace_period, SystemClock),
            transport,
            endpoint,
            responses: BytesMut::new(),
            notice_handler,
            largest_write: 0,
            has_sent_cancel_request: false,
            fork_guard: ForkGuard::default(),
            close_reason: None,
        }
    }

    #[inline]
    pub(crate) fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    #[inline]
    pub(crate) fn protocol_mut(&mut self) -> &mut Protocol {
        &mut self.protocol
    }

    /// The received responses. The batch's owner removes those that it has handled.
    #[inline]
    pub(crate) fn responses(&mut self) -> &mut BytesMut {
        &mut self.responses
    }

    pub(crate) fn largest_buffer_size(&self) -> usize {
        self.largest_write.max(self.transport.read_buffer_size())
    }

    pub(crate) fn has_sent_cancel_request(&self) -> bool {
        self.has_sent_cancel_request
    }

    /// Whether this process is a fork of the one that opened the connection.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.fork_guard.is_in_child()
    }

    pub(crate) fn channel_binding(&self) -> ChannelBinding {
        self.transport.channel_binding()
    }

    /// Returns a second descriptor for the socket, to be used only for readiness events.
    pub(crate) fn duplicate_socket(&self) -> io::Result<OwnedFd> {
        self.transport.socket.duplicate()
    }
}

/// Deadlines and cancellation.
impl Connection {
    #[inline]
    pub(crate) fn context(&self) -> &CallContext {
        &self.watchdog.context
    }

    #[inline]
    pub(crate) fn context_mut(&mut self) -> &mut CallContext {
        &mut self.watchdog.context
    }

    /// Applies the call context to the batches that follow.
    #[inline]
    pub(crate) fn start_call(&mut self) {
        self.watchdog.start_call();
        self.protocol.clear_parse_notices();
    }

    /// Applies the cleanup timeout, or the grace period, to the batches that follow.
    pub(crate) fn start_cleanup(&mut self) {
        self.watchdog.start_cleanup();
    }

    /// Applies only `deadline` to the batches that follow. No cancel request is sent.
    pub(crate) fn start_internal(&mut self, deadline: Option<Instant>) {
        self.watchdog.start_internal(deadline);
    }

    /// Cancels the batch in flight unless it ends within `delay`.
    pub(crate) fn cancel_after(&mut self, delay: Duration) {
        self.watchdog.cancel_after(delay);
    }

    /// Returns why the call was cancelled, if that explains an error with SQLSTATE `code`. The
    /// server's own message only says "due to user request".
    pub(crate) fn find_cancel_reason(&self, code: &str) -> Option<CancelReason> {
        self.watchdog.cancel_reason().filter(|_| code == SqlState::QUERY_CANCELED.code())
    }

    /// The latest instant at which [`enforce_deadline`](Self::enforce_deadline) must be called.
    pub(crate) fn next_wakeup(&self) -> Option<Instant> {
        self.watchdog.next_wakeup()
    }

    /// Sends a cancel request or aborts the connection, if either is due.
    #[inline]
    pub(crate) fn enforce_deadline(&mut self) {
        let must_abort = match self.watchdog.next_action() {
            WatchdogAction::Wait => false,
            WatchdogAction::Cancel if !self.is_running() => false,
            WatchdogAction::Cancel => match self.protocol.backend_key() {
                Some(key) => !self.cancel_statement(key),
                // After a deadline, `statement_timeout` still ends the statement. Otherwise
                // nothing will, so waiting is pointless.
                None => self.watchdog.cancel_reason() != Some(CancelReason::Deadline),
            },
            WatchdogAction::Abort => true,
        };
        if must_abort {
            self.abort_after_timeout();
        }
    }

    #[cold]
    fn abort_after_timeout(&mut self) {
        let Some(reason) = self.watchdog.cancel_reason() else {
            let message = "connection closed because the server did not respond in time";
            return self.abort(ErrorKind::Timeout, message.into());
        };
        let message = format!(
            "{}; connection closed because the server did not complete the cancellation within \
             cancel_grace ({:?})",
            reason.reason(),
            self.watchdog.grace_period()
        );
        self.abort(reason.kind(), message);
    }

    /// Blocks all I/O on this connection until the server acknowledges the cancel request, so that
    /// the request cannot cancel a later statement. Returns `false` on timeout.
    #[cold]
    fn cancel_statement(&mut self, key: BackendKey) -> bool {
        self.has_sent_cancel_request = true;
        self.protocol.record_cancel_request();
        let request = CancelRequest::start(self.endpoint.clone(), key);
        loop {
            match request.wait(self.watchdog.next_wakeup()) {
                CancelStatus::Completed => break,
                CancelStatus::Pending if self.watchdog.next_action() != WatchdogAction::Abort => {}
                CancelStatus::Pending | CancelStatus::TimedOut => return false,
            }
        }
        self.watchdog.cancel_after(CANCEL_RETRY_INTERVAL);
        true
    }
}

/// Sending and receiving.
impl Connection {
    /// Fails if the connection is known to be closed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match &self.close_reason {
            Some((kind, message)) => Err(Error::new(*kind, message)),
            None => Ok(()),
        }
    }

    /// Fails if the server has closed an idle connection. This needs no round trip, because the
    /// FATAL or the EOF is already in the socket.
    pub(crate) fn check_socket(&mut self) -> Result<()> {
        for _ in 0..MAX_IDLE_READS {
            if !self.try_receive()? {
                break;
            }
        }
        self.check()
    }

    /// Sends `batch`. If this fails, nothing was written. A rollback is sent even after the
    /// deadline.
    #[inline]
    pub(crate) fn send(&mut self, batch: &mut Batch, is_rollback: bool) -> Result<()> {
        self.check_socket()?;
        self.send_unchecked(batch, is_rollback)
    }

    /// Like [`send`](Self::send), without the system call that detects a closed connection first.
    pub(crate) fn send_unchecked(&mut self, batch: &mut Batch, is_rollback: bool) -> Result<()> {
        debug_assert!(self.protocol.state() == ConnectionState::Ready || self.check().is_err());
        self.check_process();
        self.watchdog.start_batch(is_rollback)?;
        self.check()?;
        self.responses.clear();
        self.protocol.start_batch(batch);
        self.write_all(batch.bytes());
        Ok(())
    }

    /// Writes messages of the startup phase or of a COPY. A failure is reported by the next
    /// receive, after any error from the server.
    pub(crate) fn write(&mut self, messages: &[u8]) {
        self.protocol.record_output(messages);
        self.write_all(messages);
    }

    fn write_all(&mut self, mut bytes: &[u8]) {
        self.largest_write = self.largest_write.max(bytes.len());
        while !bytes.is_empty() && self.close_reason.is_none() {
            match self.transport.try_write(bytes) {
                Ok(0) => self.wait_until_writable(),
                Ok(length) => bytes = &bytes[length..],
                Err(error) => self.close_after_io_error(&error),
            }
        }
    }

    /// The server may stop reading until its own output is read, so input is processed meanwhile.
    fn wait_until_writable(&mut self) {
        self.enforce_deadline();
        let result = self.transport.socket.wait_until_ready(self.watchdog.next_wakeup());
        if let Err(error) = result.and_then(|()| self.transport.try_read()) {
            self.close_after_io_error(&error);
        }
        self.process_input();
    }

    /// Appends at least one message to [`responses`](Self::responses), waiting as long as the
    /// watchdog allows.
    #[inline]
    pub(crate) fn receive(&mut self) -> Result<()> {
        self.receive_until(None).map(drop)
    }

    /// Like [`receive`](Self::receive), but returns `false` at `wakeup` if nothing has arrived.
    pub(crate) fn receive_until(&mut self, wakeup: Option<Instant>) -> Result<bool> {
        self.check_process();
        while !self.process_input() {
            self.flush_pending_output();
            self.check()?;
            if context::has_passed(wakeup) {
                // This thread may have been descheduled while the response arrived.
                let previous_length = self.responses.len();
                return self.try_receive().map(|_| self.responses.len() > previous_length);
            }
            self.enforce_deadline();
            let deadline = context::earliest(self.watchdog.next_wakeup(), wakeup);
            if self.close_reason.is_none()
                && let Err(error) = self.transport.read(deadline)
            {
                self.close_after_io_error(&error);
            }
        }
        Ok(true)
    }

    /// Processes available input without blocking. Returns whether more may be available.
    pub(crate) fn try_receive(&mut self) -> Result<bool> {
        self.check_process();
        if !self.process_input() {
            self.flush_pending_output();
            self.check()?;
            match self.transport.try_read() {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) => self.close_after_io_error(&error),
            }
            self.process_input();
        }
        Ok(true)
    }

    /// Passes buffered input through the protocol. Returns whether that added any responses.
    #[inline]
    fn process_input(&mut self) -> bool {
        let input = self.transport.input();
        if input.is_empty() {
            return false;
        }
        let previous_length = self.responses.len();
        let (consumed, result) = self.protocol.process_input(input, &mut self.responses);
        // Input after a protocol error cannot be trusted.
        self.transport.consume(if result.is_ok() { consumed } else { input.len() });
        match result {
            Err(error) => self.shut_down(error.kind(), error.to_string()),
            Ok(()) if self.protocol.state() == ConnectionState::Ready => {
                _ = self.transport.record_ready_for_query();
            }
            Ok(()) => {}
        }
        if consumed > 0 {
            self.watchdog.record_response();
        }
        if self.protocol.has_notices() {
            self.protocol.take_notices().iter().for_each(&self.notice_handler);
        }
        self.responses.len() > previous_length
    }

    #[inline]
    fn flush_pending_output(&mut self) {
        if let Some(batch) = self.protocol.take_pending_output() {
            _ = self.watchdog.start_batch(true);
            self.write_all(&batch);
        }
    }
}

/// Closing.
impl Connection {
    /// Closes the connection for the given reason. Closing a socket does not stop a running
    /// statement, so this also sends a cancel request unless the watchdog already has.
    pub(crate) fn abort(&mut self, kind: ErrorKind, message: String) {
        self.check_process();
        if self.is_running()
            && self.watchdog.cancel_reason().is_none()
            && self.protocol.evidence().error().is_none()
            && let Some(key) = self.protocol.backend_key()
        {
            CancelRequest::start(self.endpoint.clone(), key);
        }
        self.read_pending_input();
        self.shut_down(kind, message);
    }

    /// Sends Terminate if that does not block, and closes the connection.
    pub(crate) fn close(&mut self) {
        self.check_process();
        if self.close_reason.is_none() && self.protocol.state() == ConnectionState::Ready {
            let mut terminate_message = BytesMut::new();
            frontend::terminate(&mut terminate_message);
            _ = self.transport.try_write(&terminate_message);
        }
        self.abort(ErrorKind::ConnectionLost, "the connection is closed".into());
    }

    fn is_running(&self) -> bool {
        let state = self.protocol.state();
        self.close_reason.is_none()
            && matches!(state, ConnectionState::Busy | ConnectionState::CopyIn)
    }

    /// In a forked child, marks the connection closed without touching the parent's socket.
    #[inline]
    fn check_process(&mut self) {
        if self.is_inherited() {
            let error = ForkGuard::build_error();
            self.transport.consume(self.transport.input().len());
            self.close_reason = Some((error.kind(), error.to_string()));
        }
    }

    #[cold]
    fn close_after_io_error(&mut self, error: &io::Error) {
        self.read_pending_input();
        self.shut_down(ErrorKind::ConnectionLost, format!("the connection was lost: {error}"));
    }

    /// Reads a response that has already arrived, which may show how the statement ended.
    fn read_pending_input(&mut self) {
        if self.close_reason.is_none() {
            _ = self.transport.try_read();
        }
    }

    fn shut_down(&mut self, kind: ErrorKind, message: String) {
        // A FATAL that is processed after the EOF was seen is the more specific reason.
        if self.close_reason.as_ref().is_none_or(|(kind, _)| *kind == ErrorKind::ConnectionLost) {
            self.close_reason = Some((kind, message));
        }
        if !self.is_inherited() {
            self.transport.socket.shut_down();
            self.protocol.publish_ddl();
        }
    }
}

/// A task context for futures that are polled in a loop and need no wake-up.
pub(crate) fn noop_context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}
