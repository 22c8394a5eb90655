//! The TCP timeouts of a connection. A relay cannot trigger them, so the tests read the options.
#![cfg(target_os = "linux")]

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use socket2::Socket;

use super::startup::{Target, connect_to_address};
use crate::driver::Driver;
use crate::protocol::Batch;
use crate::protocol::tests::messages::{build_responses, build_startup_responses};
use crate::session::Shared;

const MAX_DETECTION_TIME: Duration = Duration::from_secs(180);

/// Connects to a server that discards its input. Also returns the server's and the client's socket.
fn connect_to_mock_server(options: &str) -> (Driver, TcpStream, Socket) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap().into();
    let server = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.peek(&mut [0]).unwrap();
        stream.write_all(&build_startup_responses().concat()).unwrap();
        let mut reader = stream.try_clone().unwrap();
        thread::spawn(move || io::copy(&mut reader, &mut io::sink()));
        stream
    });
    let config = format!("host=127.0.0.1 user=u sslmode=disable {options}").parse().unwrap();
    let target = Target { address, host_name: Some("127.0.0.1"), user: "u", password: None };
    let mut driver = connect_to_address(&Shared::new(config), &target, None).unwrap();
    let socket = driver.connection().duplicate_socket().unwrap().into();
    (driver, server.join().unwrap(), socket)
}

/// Sends a batch that can exceed the receive window of a server that has stopped reading.
fn send_large_batch(driver: &mut Driver) {
    let mut batch = Batch::default();
    batch.push_script(" ".repeat(64 * 1024)).unwrap();
    driver.connection().send(&mut batch, false).unwrap();
}

#[test]
fn default_options_detect_unresponsive_peer_within_three_minutes() {
    let (_driver, _server, socket) = connect_to_mock_server("");
    let probe_time =
        socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
    assert!(socket.keepalive().unwrap());
    assert!(socket.tcp_keepalive_time().unwrap() + probe_time <= MAX_DETECTION_TIME);
    assert!(
        socket.tcp_user_timeout().unwrap().is_some_and(|timeout| timeout <= MAX_DETECTION_TIME)
    );
}

#[test]
fn large_write_suspends_default_user_timeout_until_response() {
    let (mut driver, mut server, socket) = connect_to_mock_server("");
    let default_timeout = socket.tcp_user_timeout().unwrap();
    send_large_batch(&mut driver);
    assert_eq!((socket.tcp_user_timeout().unwrap(), socket.keepalive().unwrap()), (None, true));

    server.write_all(&build_responses("Z=I").concat()).unwrap();
    driver.connection().receive().unwrap();
    assert_eq!(socket.tcp_user_timeout().unwrap(), default_timeout);
}

#[test]
fn large_write_keeps_explicit_user_timeout_and_keepalives() {
    let (mut driver, _server, socket) =
        connect_to_mock_server("tcp_user_timeout=7000 keepalives=0");
    send_large_batch(&mut driver);
    assert_eq!(socket.tcp_user_timeout().unwrap(), Some(Duration::from_secs(7)));
    assert!(!socket.keepalive().unwrap());
}
