//! `Db::listen`.

mod channels;
mod delivery;
mod lifecycle;
mod reconnect;

use millpond::{Db, Listener, ListenerEvent};
use test_support::TestDb;

use crate::assertions::LONG_TIMEOUT;

/// Returns a new database, a pool on it, and a listener on the channel `jobs`.
fn start_listener() -> (TestDb, Db, Listener) {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    let listener = db.listen(&["jobs"]).unwrap();
    (server, db, listener)
}

fn send_notification(server: &TestDb, channel: &str, payload: &str) {
    server.connect_admin().execute("SELECT pg_notify($1, $2)", &[&channel, &payload]).unwrap();
}

#[track_caller]
fn receive_event(listener: &Listener) -> ListenerEvent {
    listener.recv_timeout(LONG_TIMEOUT).unwrap().expect("no event arrived")
}

#[track_caller]
fn assert_notification(event: ListenerEvent, channel: &str, payload: &str) {
    let ListenerEvent::Notification(notification) = event else { panic!("unexpected {event:?}") };
    assert_eq!((notification.channel(), notification.payload()), (channel, payload));
}

/// Asserts that a notification that is sent now on `channel` is the next event.
#[track_caller]
fn assert_subscribed(server: &TestDb, listener: &Listener, channel: &str) {
    send_notification(server, channel, "probe");
    assert_notification(receive_event(listener), channel, "probe");
}
