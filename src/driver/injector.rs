//! Makes `postgres::Client` start up over a [`ProxyStream`] instead of its own socket.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Arc;

use parking_lot::Mutex;
use postgres::config::{SslMode, SslNegotiation};
use postgres::tls::{MakeTlsConnect, TlsConnect};
use postgres::{Client, Config};

use super::SharedState;
use super::stream::ProxyStream;
use crate::error::{Error, ErrorKind, Result};

/// The most descriptors that the client's runtime opens. It panics if it cannot open them.
const RUNTIME_DESCRIPTOR_COUNT: usize = 6;

const NO_CHANNEL_BINDING: &str = "channel_binding=require cannot be met, because the TLS library \
    cannot compute the channel binding for the signature algorithm of the server's certificate, \
    such as RSA-PSS or Ed25519; use a certificate with an RSA PKCS#1 or ECDSA signature, or \
    sslmode=verify-full without channel_binding=require";

/// Runs startup and authentication. The outer error means that it could not begin.
pub(super) fn start_client(
    mut config: Config,
    shared: &Arc<Mutex<SharedState>>,
) -> io::Result<Result<Client>> {
    // The client opens a TCP connection before it calls the TLS hook, so it needs an address.
    let placeholder_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .or_else(|_| TcpListener::bind((Ipv6Addr::LOCALHOST, 0)))?;
    let address = placeholder_listener.local_addr()?;
    let reserved_descriptors: io::Result<Vec<TcpListener>> =
        (0..RUNTIME_DESCRIPTOR_COUNT).map(|_| placeholder_listener.try_clone()).collect();
    drop(reserved_descriptors?);

    config.host("millpond").hostaddr(address.ip()).port(address.port()).keepalives(false);
    // With direct TLS, the client calls the hook before it sends anything.
    config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
    Ok(config.connect(StreamInjector(Arc::clone(shared))).map_err(|error| {
        let error = Error::from(error);
        // The client blames the server even if the server offered channel binding.
        let was_offered = shared.lock().proxy.was_channel_binding_offered;
        if was_offered && error.code().is_none() && error.to_string().contains("channel binding") {
            return Error::new(ErrorKind::Connect, NO_CHANNEL_BINDING);
        }
        error
    }))
}

/// Implements the driver's TLS hook, which may return any stream in place of the socket.
#[derive(Clone)]
struct StreamInjector(Arc<Mutex<SharedState>>);

impl<Socket> MakeTlsConnect<Socket> for StreamInjector {
    type Stream = ProxyStream;
    type TlsConnect = StreamInjector;
    type Error = Infallible;

    fn make_tls_connect(&mut self, _: &str) -> Result<StreamInjector, Infallible> {
        Ok(self.clone())
    }
}

impl<Socket> TlsConnect<Socket> for StreamInjector {
    type Stream = ProxyStream;
    type Error = Infallible;
    type Future = Ready<Result<ProxyStream, Infallible>>;

    fn connect(self, _: Socket) -> Self::Future {
        ready(Ok(ProxyStream::new(self.0)))
    }
}
