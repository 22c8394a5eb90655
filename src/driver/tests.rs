//! What the proxy passes to `postgres::Client`.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;

use super::proxy::ClientProxy;
use crate::config::Config;
use crate::connection::{Connection, Endpoint, Transport};
use crate::context;
use crate::protocol::tests::messages::{build_startup_responses, collect_tags};
use crate::protocol::{BackendKey, Protocol};

/// `Client::cancel_token` copies the key from this message, and offers no way to read it back.
#[test]
fn backend_key_data_is_kept_by_protocol_and_withheld_from_client() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = SockAddr::from(listener.local_addr().unwrap());
    let transport = Transport::connect(&address, None).unwrap();
    let (mut server, _) = listener.accept().unwrap();
    let config: Config = "host=unused user=unused".parse().unwrap();
    let protocol = Protocol::new(config.require_auth, Arc::default());
    let endpoint = Endpoint { address, tls: None };
    let mut connection =
        Connection::new(transport, endpoint, protocol, config.cancel_grace, Box::new(|_| ()));
    let deadline = context::after(Duration::from_secs(30));
    connection.start_internal(deadline);

    server.write_all(&build_startup_responses().concat()).unwrap();
    let mut proxy = ClientProxy::default();
    while !collect_tags(&proxy.to_client).ends_with('Z') {
        assert!(!context::has_passed(deadline), "the proxy forwarded no ReadyForQuery");
        proxy.forward_responses(&mut connection).unwrap();
    }
    assert_eq!(collect_tags(&proxy.to_client), "RZ");
    assert_eq!(connection.protocol().backend_key(), Some(BackendKey { process_id: 1, secret: 2 }));
}
