//! `connect_timeout` at each stage, against servers that stall or send invalid data.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use millpond::{Config, ErrorKind};
use socket2::{Domain, Socket, Type};

use super::servers::{PLAIN, tcp_connection_string};
use super::{open, open_unpooled, parse_config};
use crate::assertions::assert_error_contains;
use test_support::measure_duration;

const TIMEOUT: Duration = Duration::from_millis(500);

const PASSWORD_REQUEST: &[u8] = b"R\0\0\0\x08\0\0\0\x03";
const AUTHENTICATION_OK_AND_READY: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// Starts a server that sends `response` after its client's first message and then discards all
/// input. Returns its port.
fn start_stalling_server(response: &'static [u8]) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let (mut client, _) = listener.accept()?;
        _ = client.read(&mut [0; 1024])?;
        client.write_all(response)?;
        io::copy(&mut client, &mut io::sink())
    });
    port
}

fn build_connection_string(port: u16, overrides: &str) -> String {
    format!("host=127.0.0.1 port={port} user=app password=any {overrides}")
}

#[track_caller]
fn assert_times_out(config: Config, stage: &str) {
    let (result, elapsed) =
        measure_duration(|| open_unpooled(config.connect_timeout(TIMEOUT)).ping());
    assert_error_contains(result, ErrorKind::Connect, &[stage, "connect_timeout"]);
    assert!(elapsed > TIMEOUT * 9 / 10 && elapsed < TIMEOUT * 10, "{stage}: {elapsed:?}");
}

#[test]
fn connect_timeout_applies_to_tcp_connect() {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    listener.listen(1).unwrap();
    let address = listener.local_addr().unwrap().as_socket().unwrap();
    // Once the backlog is full, the kernel drops further SYN packets.
    let _backlog: Vec<TcpStream> =
        std::iter::from_fn(|| TcpStream::connect_timeout(&address, TIMEOUT / 2).ok()).collect();
    assert_times_out(
        parse_config(&build_connection_string(address.port(), "")),
        "opening the socket",
    );
}

#[test]
fn connect_timeout_applies_to_each_startup_stage() {
    let stages: [(&[u8], &str, &str); 5] = [
        (b"", "prefer", "the TLS request"),
        (b"S", "prefer", "the TLS handshake"),
        (b"", "disable", "authentication"),
        (PASSWORD_REQUEST, "disable", "authentication"),
        (AUTHENTICATION_OK_AND_READY, "disable", "the probe query"),
    ];
    thread::scope(|scope| {
        for (response, mode, stage) in stages {
            let connection_string = build_connection_string(
                start_stalling_server(response),
                &format!("sslmode={mode}"),
            );
            scope.spawn(move || assert_times_out(parse_config(&connection_string), stage));
        }
    });
}

#[test]
fn connect_timeout_applies_to_after_connect() {
    let config = parse_config(&tcp_connection_string(&PLAIN, "connect_timeout=2"))
        .after_connect(|client| Ok(client.batch_execute("SELECT pg_sleep(60)")?));
    let (result, elapsed) = measure_duration(|| open_unpooled(config).ping());
    assert_error_contains(result, ErrorKind::Connect, &["after_connect", "connect_timeout"]);
    assert!(elapsed < Duration::from_secs(20), "{elapsed:?}");
}

#[test]
fn non_postgres_server_is_rejected_without_timeout() {
    for (mode, stage) in [("prefer", "the TLS request"), ("disable", "authentication")] {
        let port = start_stalling_server(b"HTTP/1.1 400 Bad Request\r\n\r\n");
        let db = open(&build_connection_string(port, &format!("sslmode={mode}")));
        assert_error_contains(db.ping(), ErrorKind::Connect, &[stage, "protocol error"]);
    }
}

#[test]
fn plaintext_after_ssl_acceptance_is_rejected() {
    let db = open(&build_connection_string(
        start_stalling_server(b"SR\0\0\0\x08\0\0\0\0Z\0\0\0\x05I"),
        "sslmode=require",
    ));
    assert_error_contains(db.ping(), ErrorKind::Connect, &["the TLS request", "protocol error"]);
}
