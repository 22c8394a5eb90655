use std::time::Duration;
use std::{fs, thread};

use millpond::crossbeam_channel::{after, select};
use millpond::{Cancel, Db, Listener, ListenerEvent};
use test_support::{
    Certificates, Cluster, TestDb, measure_duration, process, run_in_subprocess, wait_until,
};

use super::{
    assert_notification, assert_subscribed, receive_event, send_notification, start_listener,
};
use crate::assertions::LONG_TIMEOUT;

/// Sends the payloads 1 to `count` on `jobs`, each padded to at least `length` bytes.
fn send_burst(server: &TestDb, count: usize, length: usize) {
    server.execute(&format!(
        "SELECT count(pg_notify('jobs', n || repeat(' ', {length}))) FROM generate_series(1, {count}) n"
    ));
}

/// The server sends pending notifications before it completes a command.
fn wait_until_delivered(listener: &Listener) {
    listener.listen("barrier").unwrap();
    listener.unlisten("barrier").unwrap();
}

#[test]
fn burst_is_delivered_in_order_over_tls() {
    let certificates = Certificates::generate();
    let identity = &certificates.server;
    let cluster = Cluster::builder().tls(&identity.certificate_path, &identity.key_path).start();
    let server = TestDb::on(&cluster);
    let listener =
        Db::open(&format!("{}?sslmode=require", server.url())).unwrap().listen(&["jobs"]).unwrap();
    send_burst(&server, 5000, 0);
    (1..=5000).for_each(|n| assert_notification(receive_event(&listener), "jobs", &n.to_string()));
}

#[test]
fn recv_timeout_without_event_returns_none_after_timeout() {
    let (server, _db, listener) = start_listener();
    let timeout = Duration::from_millis(50);
    let (event, elapsed) = measure_duration(|| listener.recv_timeout(timeout).unwrap());
    assert!(event.is_none() && elapsed >= timeout, "{event:?} after {elapsed:?}");

    send_notification(&server, "jobs", "");
    wait_until("a zero timeout returns the event", || {
        listener.recv_timeout(Duration::ZERO).unwrap().is_some()
    });
}

#[test]
fn receiver_works_in_select_after_recv() {
    let (server, _db, listener) = start_listener();
    assert_subscribed(&server, &listener, "jobs");
    send_notification(&server, "jobs", "selected");
    select! {
        recv(listener.receiver()) -> event => assert_notification(event.unwrap(), "jobs", "selected"),
        // Less than the ping interval, after which the socket would be read in any case.
        recv(after(Duration::from_secs(3))) -> _ => panic!("no event arrived"),
    }
}

#[test]
fn concurrent_receivers_each_get_one_event() {
    let (server, _db, listener) = start_listener();
    thread::scope(|scope| {
        let receivers = [(); 4].map(|()| scope.spawn(|| receive_event(&listener)));
        listener.listen("mail").unwrap();
        send_burst(&server, 4, 0);
        let events = receivers.map(|receiver| receiver.join().unwrap());
        assert!((1..4).all(|index| !events[..index].contains(&events[index])), "{events:?}");
    });
}

#[test]
fn full_queue_keeps_overflowed_and_reconnected_events() {
    let (server, _db, listener) = start_listener();
    let receiver = listener.receiver();
    send_burst(&server, 10_000, 0);
    wait_until_delivered(&listener);
    for _ in 0..3 {
        server.terminate_backends();
        wait_until("the listener subscribes again", || {
            server.count_backends_where("state = 'idle' AND query LIKE 'LISTEN%'") == 1
        });
        send_notification(&server, "jobs", "dropped");
        wait_until_delivered(&listener);
    }
    (1..=8192).for_each(|n| assert_notification(receiver.recv().unwrap(), "jobs", &n.to_string()));
    let gaps: Vec<_> = receiver.try_iter().collect();
    assert_eq!(gaps, [ListenerEvent::Overflowed, ListenerEvent::Reconnected]);
    assert_subscribed(&server, &listener, "jobs");
}

#[test]
fn every_gap_for_slow_consumer_has_overflowed_event() {
    let (server, _db, listener) = start_listener();
    let receiver = listener.receiver();
    thread::scope(|scope| {
        scope.spawn(|| send_burst(&server, 100_000, 0));
        wait_until("the queue overflows", || receiver.len() > 8192);
        let (mut previous, mut has_overflowed, mut overflow_count) = (0, false, 0);
        let mut check_event = |event| match event {
            ListenerEvent::Notification(notification) => {
                let number: usize = notification.payload().parse().unwrap();
                assert_eq!(number > previous + 1, has_overflowed, "{number} after {previous}");
                (previous, has_overflowed) = (number, false);
            }
            event => {
                assert_eq!(event, ListenerEvent::Overflowed);
                (has_overflowed, overflow_count) = (true, overflow_count + 1);
            }
        };
        let barrier = scope.spawn(|| wait_until_delivered(&listener));
        while !barrier.is_finished() || !receiver.is_empty() {
            receiver.try_iter().take(100).for_each(&mut check_event);
            thread::yield_now();
        }
        assert!(overflow_count > 0 && (has_overflowed || previous == 100_000));
    });
}

#[test]
fn flood_without_consumer_uses_bounded_memory() {
    run_in_subprocess(
        |_| {},
        || {
            let (server, _db, listener) = start_listener();
            let baseline = process::peak_resident_bytes();
            send_burst(&server, 10_000, 7900);
            wait_until_delivered(&listener);
            let growth = process::peak_resident_bytes() - baseline;
            assert!(growth < 16 << 20, "79 MB of notifications used {growth} bytes");
            assert_eq!(listener.receiver().try_iter().last(), Some(ListenerEvent::Overflowed));
        },
    );
}

fn count_context_switches() -> u64 {
    let count_for_thread = |status: String| -> u64 {
        let (_, rest) = status.split_once("\nvoluntary_ctxt_switches:").unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let statuses = threads.filter_map(|path| fs::read_to_string(path.join("status")).ok());
    statuses.map(count_for_thread).sum()
}

#[test]
fn idle_listener_with_cancel_token_does_not_poll() {
    run_in_subprocess(
        |_| {},
        || {
            let server = TestDb::new();
            let db = Db::open(&server.url())
                .unwrap()
                .with_cancel(&Cancel::new())
                .with_timeout(LONG_TIMEOUT);
            let listener = db.listen(&["jobs"]).unwrap();
            let (before, cpu_time) = (count_context_switches(), read_cpu_time());
            assert_eq!(listener.recv_timeout(Duration::from_secs(2)).unwrap(), None);
            let switch_count = count_context_switches().saturating_sub(before);
            assert!(switch_count < 15, "{switch_count} context switches");
            assert!(read_cpu_time() - cpu_time < Duration::from_millis(100));
        },
    );
}

fn read_cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}
