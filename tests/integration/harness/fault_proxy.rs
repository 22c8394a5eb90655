//! `FaultProxy`, with the test acting as both client and server.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use postgres::NoTls;
use postgres::error::SqlState;

use super::connect;
use crate::assertions::LONG_TIMEOUT;
use test_support::{FaultProxy, TestDb, measure_duration, wait_until};

struct ProxyFixture {
    proxy: FaultProxy,
    listener: TcpListener,
}

impl ProxyFixture {
    fn new() -> ProxyFixture {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = FaultProxy::start(listener.local_addr().unwrap().port());
        ProxyFixture { proxy, listener }
    }

    fn connect_client(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect(("127.0.0.1", self.proxy.port()))
    }

    /// Opens a connection through the proxy, and returns its client and server sockets.
    fn connect_pair(&self) -> (TcpStream, TcpStream) {
        (self.connect_client().unwrap(), self.listener.accept().unwrap().0)
    }
}

fn send_text(mut socket: &TcpStream, text: &str) {
    socket.write_all(text.as_bytes()).unwrap();
}

/// Returns the next bytes, an empty string on EOF, or `None` if nothing arrives within `timeout`.
fn receive_within(mut socket: &TcpStream, timeout: Duration) -> Option<String> {
    socket.set_read_timeout(Some(timeout)).unwrap();
    let mut buffer = [0; 64];
    match socket.read(&mut buffer) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        result => Some(String::from_utf8_lossy(&buffer[..result.unwrap()]).into_owned()),
    }
}

fn receive_text(socket: &TcpStream) -> String {
    receive_within(socket, LONG_TIMEOUT).expect("no data or EOF within LONG_TIMEOUT")
}

fn is_silent(socket: &TcpStream) -> bool {
    receive_within(socket, Duration::from_millis(50)).is_none()
}

#[track_caller]
fn assert_forwarded(from: &TcpStream, to: &TcpStream, text: &str) {
    send_text(from, text);
    assert_eq!(receive_text(to), text);
}

#[test]
fn half_close_is_forwarded_and_other_direction_stays_open() {
    let fixture = ProxyFixture::new();
    let (client, server) = fixture.connect_pair();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(receive_text(&server), "");
    assert_forwarded(&server, &client, "late response");
    drop(server);
    assert_eq!(receive_text(&client), "");
}

#[test]
fn response_delay_adds_latency_without_limiting_throughput() {
    const DELAY: Duration = Duration::from_millis(100);
    let fixture = ProxyFixture::new();
    fixture.proxy.delay_responses(DELAY);
    let (mut client, mut server) = fixture.connect_pair();
    let ((), response_time) = measure_duration(|| assert_forwarded(&server, &client, "response"));
    assert!(response_time >= DELAY);

    // This size needs at least 64 reads in the proxy, and exceeds its queue limit.
    let sent: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(67_000);
    let mut received = Vec::new();
    let (_, stream) = measure_duration(|| {
        thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || server.write_all(sent).unwrap());
            client.read_to_end(&mut received).unwrap()
        })
    });
    assert!(received == sent);
    assert!(stream < 40 * DELAY, "{stream:?}");
}

#[test]
fn pause_buffers_data_and_eof_until_resume() {
    let fixture = ProxyFixture::new();
    let (old_client, old_server) = fixture.connect_pair();
    fixture.proxy.pause();
    let (new_client, new_server) = fixture.connect_pair();
    drop(old_server);
    send_text(&new_client, "held");
    assert!(is_silent(&old_client) && is_silent(&new_server));

    fixture.proxy.resume();
    assert_eq!(receive_text(&old_client), "");
    assert_eq!(receive_text(&new_server), "held");
}

#[test]
fn faults_on_existing_connections_do_not_affect_new_ones() {
    for fault in [FaultProxy::pause_existing, FaultProxy::drop_responses] {
        let fixture = ProxyFixture::new();
        let (old_client, old_server) = fixture.connect_pair();
        fault(&fixture.proxy);
        let (new_client, new_server) = fixture.connect_pair();
        send_text(&old_server, "response");
        assert_forwarded(&new_server, &new_client, "response");
        assert!(is_silent(&old_client));
    }
}

#[test]
fn requests_are_forwarded_while_responses_are_dropped() {
    let fixture = ProxyFixture::new();
    let (client, server) = fixture.connect_pair();
    fixture.proxy.drop_responses();
    assert_forwarded(&client, &server, "request");
}

#[test]
fn close_all_and_drop_close_both_sockets() {
    let fixture = ProxyFixture::new();
    let first = fixture.connect_pair();
    fixture.proxy.close_all();
    assert_eq!([receive_text(&first.0), receive_text(&first.1)], ["", ""]);
    let second = fixture.connect_pair();
    drop(fixture);
    assert_eq!([receive_text(&second.0), receive_text(&second.1)], ["", ""]);
}

#[test]
fn new_connections_can_be_stalled_rejected_or_redirected() {
    let fixture = ProxyFixture::new();
    fixture.proxy.stall_next_connection();
    let stalled = fixture.connect_client().unwrap();
    let (client, server) = fixture.connect_pair();
    assert_forwarded(&server, &client, "hello");
    assert!(is_silent(&stalled));

    fixture.proxy.reject_connections();
    let error = fixture.connect_client().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    fixture.proxy.accept_connections();

    let other_fixture = ProxyFixture::new();
    fixture.proxy.set_target_port(other_fixture.proxy.port());
    let moved = fixture.connect_client().unwrap();
    assert_forwarded(&moved, &other_fixture.listener.accept().unwrap().0, "moved");
    assert_forwarded(&client, &server, "stayed");
    assert_eq!(fixture.proxy.connection_count(), 3);
}

#[test]
fn write_commits_when_connection_closes_on_response() {
    let db = TestDb::new();
    db.execute("CREATE TABLE t ()");
    let proxy = FaultProxy::start(db.port());
    let [mut first, mut second] = [(); 2].map(|()| connect(&db.url_via_proxy(&proxy)));
    let insert = "INSERT INTO t DEFAULT VALUES";

    proxy.close_on_next_response();
    assert!(first.batch_execute(insert).is_err());
    proxy.close_on_response_to("INSERT");
    second.batch_execute("SELECT 1").unwrap();
    assert!(second.batch_execute(insert).is_err());
    assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM t"), 2);
}

#[test]
fn round_trips_are_counted_and_requests_are_recorded() {
    let fixture = ProxyFixture::new();
    let (client, server) = fixture.connect_pair();
    assert_forwarded(&client, &server, "startup");
    assert_forwarded(&server, &client, "ready");
    fixture.proxy.start_recording();
    for _ in 0..2 {
        assert_forwarded(&client, &server, "a");
        assert_forwarded(&client, &server, "b");
        assert_forwarded(&server, &client, "response");
    }
    assert_eq!(fixture.proxy.round_trip_count(), 2);
    assert_eq!(fixture.proxy.recorded_bytes(), b"abab");
}

#[test]
fn delayed_cancel_request_arrives_after_delay() {
    const CANCEL_DELAY: Duration = Duration::from_millis(200);
    let db = TestDb::new();
    let proxy = FaultProxy::start(db.port());
    proxy.delay_cancel_requests(CANCEL_DELAY);
    let mut client = connect(&db.url_via_proxy(&proxy));
    let token = client.cancel_token();
    let sleeper = thread::spawn(move || client.batch_execute("SELECT pg_sleep(30)"));
    wait_until("the statement runs", || db.count_backends_where("wait_event = 'PgSleep'") == 1);

    let (result, elapsed) = measure_duration(|| {
        token.cancel_query(NoTls).unwrap();
        sleeper.join().unwrap()
    });
    assert_eq!(result.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    assert!(elapsed >= CANCEL_DELAY);
    assert_eq!(proxy.cancel_request_count(), 1);
}
