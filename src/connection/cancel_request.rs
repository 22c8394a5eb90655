//! Sends a CancelRequest over a second connection.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};

use super::transport::{Endpoint, Transport};
use crate::context;
use crate::protocol::BackendKey;
use crate::protocol::message::frontend;

/// How long the request's connection stays open, even after its caller has returned.
const CANCEL_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A request in progress. It runs on a thread that may outlive the call, because closing its
/// connection early can lose the request and crashes PgBouncer before 1.19.1.
pub(super) struct CancelRequest(Receiver<()>);

pub(super) enum CancelStatus {
    Pending,
    /// The server acknowledged the request, or it was never sent.
    Completed,
    /// The request was sent but not acknowledged, so it can still cancel a later statement.
    TimedOut,
}

impl CancelRequest {
    pub(super) fn start(endpoint: Endpoint, key: BackendKey) -> CancelRequest {
        let (sender, receiver) = bounded(1);
        let thread_sender = sender.clone();
        let run = move || {
            let deadline = context::after(CANCEL_REQUEST_TIMEOUT);
            match send_request(&endpoint, key, deadline) {
                // The server acknowledges by closing the connection after signalling the backend.
                Ok(mut transport) => {
                    let result = transport.read_some(deadline);
                    if result.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
                        return;
                    }
                }
                Err(error) => log::warn!("cannot send a cancel request: {error}"),
            }
            _ = thread_sender.send(());
        };
        if let Err(error) = thread::Builder::new().name("millpond-cancel".into()).spawn(run) {
            log::warn!("cannot start a thread for a cancel request: {error}");
            _ = sender.send(());
        }
        CancelRequest(receiver)
    }

    pub(super) fn wait(&self, deadline: Option<Instant>) -> CancelStatus {
        match self.0.recv_timeout(context::remaining(deadline).unwrap_or(Duration::MAX)) {
            Ok(()) => CancelStatus::Completed,
            Err(RecvTimeoutError::Timeout) => CancelStatus::Pending,
            Err(RecvTimeoutError::Disconnected) => CancelStatus::TimedOut,
        }
    }
}

fn send_request(
    endpoint: &Endpoint,
    key: BackendKey,
    deadline: Option<Instant>,
) -> io::Result<Transport> {
    let mut transport = Transport::connect(&endpoint.address, deadline)?;
    if let Some(tls) = &endpoint.tls {
        if !tls.is_direct && !transport.send_ssl_request(deadline)? {
            return Err(io::Error::other("the server no longer offers TLS"));
        }
        transport.start_tls(tls, deadline)?;
    }
    let mut request = BytesMut::new();
    frontend::cancel_request(key.process_id, key.secret, &mut request);
    transport.write_all(&request, deadline)?;
    Ok(transport)
}
