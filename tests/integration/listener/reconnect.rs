use std::time::Duration;

use millpond::{Db, ErrorKind, Listener, ListenerEvent};
use test_support::{Cluster, FaultProxy, TestDb, wait_until};

use super::{assert_subscribed, receive_event};
use crate::assertions::{LONG_TIMEOUT, assert_completes_within, assert_error_kind};

fn start_proxied_listener() -> (TestDb, FaultProxy, Db, Listener) {
    let server = TestDb::new();
    let proxy = FaultProxy::start(server.port());
    let db = Db::open(&server.url_via_proxy(&proxy)).unwrap();
    let listener = db.listen(&["jobs"]).unwrap();
    (server, proxy, db, listener)
}

#[track_caller]
fn assert_reconnects(server: &TestDb, listener: &Listener) {
    assert_eq!(receive_event(listener), ListenerEvent::Reconnected);
    assert_subscribed(server, listener, "jobs");
}

#[test]
fn fatal_error_and_eof_are_reported_as_reconnected() {
    let (server, proxy, _db, listener) = start_proxied_listener();
    server.terminate_backends();
    assert_reconnects(&server, &listener);
    proxy.close_all();
    assert_reconnects(&server, &listener);
}

#[test]
fn connection_reset_is_reported_as_reconnected() {
    use std::net::{TcpListener, TcpStream};
    use std::{io, sync::mpsc, thread};

    let server = TestDb::new();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let url =
        test_support::loopback_url("postgres", relay.local_addr().unwrap().port(), server.name());
    let (client_sender, clients) = mpsc::channel();
    let server_port = server.port();
    thread::spawn(move || {
        for client in relay.incoming().take(2).map(Result::unwrap) {
            let backend = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
            for (reader, writer) in [(&client, &backend), (&backend, &client)] {
                let (mut reader, mut writer) =
                    (reader.try_clone().unwrap(), writer.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut reader, &mut writer));
            }
            client_sender.send(client).unwrap();
        }
    });
    let listener = Db::open(&url).unwrap().listen(&["jobs"]).unwrap();
    // On Linux, connecting a TCP socket to AF_UNSPEC sends RST.
    rustix::net::connect_unspec(clients.recv().unwrap()).unwrap();
    assert_reconnects(&server, &listener);
}

#[test]
fn shutdown_and_crash_are_reported_as_reconnected() {
    let cluster = Cluster::start();
    let server = TestDb::on(&cluster);
    let listener = Db::open(&server.url()).unwrap().listen(&["jobs"]).unwrap();
    cluster.restart();
    assert_reconnects(&server, &listener);
    cluster.stop_immediately();
    cluster.start_stopped();
    assert_reconnects(&server, &listener);
}

#[test]
fn reconnected_is_reported_only_after_listen_is_acknowledged() {
    let (server, proxy, db, listener) = start_proxied_listener();
    proxy.pause_after("LISTEN");
    server.terminate_backends();
    wait_until("LISTEN is sent again", || server.count_backends_where("query LIKE 'LISTEN%'") == 1);
    assert_eq!(listener.recv_timeout(Duration::from_millis(100)).unwrap(), None);
    proxy.resume();
    assert_reconnects(&server, &listener);
    assert_eq!(db.stats().open_connections, 1);
}

#[test]
fn failure_during_resubscription_leaks_no_connection() {
    let (server, proxy, db, listener) = start_proxied_listener();
    db.set_max_open_conns(1);
    proxy.close_on_response_to("LISTEN");
    server.terminate_backends();
    assert_reconnects(&server, &listener);
    assert_eq!((db.metrics().dials, db.stats().open_connections), (3, 1));
}

#[test]
fn ping_detects_silent_network_after_timeout_of_db_has_passed() {
    let server = TestDb::new();
    let proxy = FaultProxy::start(server.port());
    let db = Db::open(&server.url_via_proxy(&proxy)).unwrap();
    let listener = db.with_timeout(Duration::from_secs(3)).listen(&["jobs"]).unwrap();
    proxy.start_recording();
    wait_until("a ping is sent", || proxy.recorded_bytes() == b"Q\0\0\0\x05\0");
    assert_subscribed(&server, &listener, "jobs");

    proxy.pause_existing();
    let event =
        assert_completes_within(Duration::from_secs(10), || listener.recv_timeout(LONG_TIMEOUT));
    assert_eq!(event.unwrap(), Some(ListenerEvent::Reconnected));
    assert_subscribed(&server, &listener, "jobs");
}

#[test]
fn listen_during_outage_returns_immediately_and_attempts_back_off() {
    let (server, proxy, db, listener) = start_proxied_listener();
    proxy.reject_connections();
    proxy.close_all();
    wait_until("the connection is closed", || db.loans().is_empty());
    assert_completes_within(Duration::ZERO, || listener.listen("mail")).unwrap();
    assert_eq!(listener.recv_timeout(Duration::from_secs(1)).unwrap(), None);
    let failure_count = db.metrics().failed_dials;
    assert!((1..12).contains(&failure_count), "{failure_count} attempts");

    proxy.accept_connections();
    assert_completes_within(Duration::from_secs(2), || assert_reconnects(&server, &listener));
    assert_subscribed(&server, &listener, "mail");
}

#[test]
fn listen_on_silent_network_ends_at_timeout_of_db() {
    let (server, proxy, db, _first) = start_proxied_listener();
    let timeout = Duration::from_secs(1);
    let listener = db.with_timeout(timeout).listen(&["jobs"]).unwrap();
    proxy.pause_existing();
    assert_error_kind(
        assert_completes_within(timeout, || listener.listen("mail")),
        ErrorKind::Timeout,
    );
    assert_reconnects(&server, &listener);
}
