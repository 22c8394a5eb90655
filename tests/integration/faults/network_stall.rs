//! Connections that stay open but transfer no data.

use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Cancel, Conn, Db, Error, ErrorKind};

use super::{
    ExecutionPath, FaultFixture, INSERT, MEDIUM_TIMEOUT, SHORT_TIMEOUT, SLEEP_QUERY,
    UNBOUNDED_QUERY,
};
use super::{for_each_path, open_idle_connections};
use crate::assertions::{
    LONG_TIMEOUT, assert_completes_within, assert_contains, assert_error_kind,
};
use test_support::wait_until;

/// The time limit of cleanup when there is no earlier deadline.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);

#[test]
fn stall_during_query_times_out_at_deadline() {
    for_each_path(|path| {
        let fixture = FaultFixture::with_idle_connection();
        fixture.proxy.pause_after("stalled");
        let db_with_timeout = fixture.db.with_timeout(MEDIUM_TIMEOUT);
        let result = assert_completes_within(MEDIUM_TIMEOUT, || {
            path.execute(&db_with_timeout, INSERT, &[&"stalled"])
        });

        let error = assert_error_kind(result, ErrorKind::Timeout);
        assert_eq!(error.outcome_unknown(), !path.commits_separately(), "{error}");
        assert_eq!(fixture.db.stats().open_connections, 0);
        fixture.assert_pool_usable();
    });
}

#[test]
fn stall_of_idle_connection_times_out_at_deadline() {
    for_each_path(|path| {
        let fixture = FaultFixture::with_idle_connection();
        fixture.proxy.pause();
        let db_with_timeout = fixture.db.with_timeout(MEDIUM_TIMEOUT);
        assert_error_kind(
            assert_completes_within(MEDIUM_TIMEOUT, || {
                path.execute(&db_with_timeout, INSERT, &[&"x"])
            }),
            ErrorKind::Timeout,
        );
        assert_eq!(fixture.db.stats().open_connections, 0);
        fixture.proxy.resume();
        fixture.assert_pool_usable();
    });
}

#[test]
fn cancel_ends_call_on_stalled_connection() {
    for_each_path(|path| {
        let (fixture, cancel) = (FaultFixture::with_idle_connection(), Cancel::new());
        let call = || path.execute(&fixture.db.with_cancel(&cancel), SLEEP_QUERY, &[]);
        let result = fixture.run_during_sleep(
            || {
                fixture.proxy.pause();
                cancel.cancel();
                assert_completes_within(Duration::ZERO, || {
                    wait_until("the connection is released", || fixture.db.stats().in_use == 0)
                });
            },
            call,
        );
        assert_error_kind(result, ErrorKind::Cancelled);
        fixture.proxy.resume();
        wait_until("the statement is cancelled", || fixture.count_sleeping_backends() == 0);
    });
}

#[test]
fn blocked_write_on_stalled_connection_times_out_at_deadline() {
    let value = "x".repeat(16 << 20);
    for path in [ExecutionPath::Db, ExecutionPath::Raw] {
        let fixture = FaultFixture::with_idle_connection();
        fixture.proxy.pause_after("xxxx");
        let db_with_timeout = fixture.db.with_timeout(MEDIUM_TIMEOUT);
        assert_error_kind(
            assert_completes_within(MEDIUM_TIMEOUT, || {
                path.execute(&db_with_timeout, INSERT, &[&value])
            }),
            ErrorKind::Timeout,
        );
        fixture.assert_pool_usable();
    }
}

#[test]
fn stalled_health_check_times_out_at_deadline() {
    let fixture = FaultFixture::with_idle_connection();
    fixture.db.set_health_check_after(Duration::ZERO);
    fixture.proxy.pause();
    assert_error_kind(
        assert_completes_within(SHORT_TIMEOUT, || fixture.db.with_timeout(SHORT_TIMEOUT).ping()),
        ErrorKind::WaitTimeout,
    );
    fixture.proxy.resume();
    fixture.assert_pool_usable();
}

#[test]
fn stalled_idle_connections_are_skipped_without_error() {
    let fixture = FaultFixture::new();
    open_idle_connections(&fixture.db, 5);
    fixture.db.set_health_check_after(Duration::ZERO);
    fixture.proxy.pause_existing();
    assert_completes_within(MEDIUM_TIMEOUT, || fixture.db.execute(INSERT, &[&"through"])).unwrap();
    wait_until("the stalled connections are closed", || {
        fixture.db.metrics().broken_connections == 5
    });
}

#[test]
fn stall_while_connecting_times_out_at_deadline() {
    let fixture = FaultFixture::new();
    fixture.proxy.pause();
    for path in ExecutionPath::ALL {
        let result = assert_completes_within(SHORT_TIMEOUT, || {
            path.execute(&fixture.db.with_timeout(SHORT_TIMEOUT), SLEEP_QUERY, &[])
        });
        assert!(!assert_error_kind(result, ErrorKind::WaitTimeout).outcome_unknown());
    }
    fixture.proxy.resume();
    fixture.assert_pool_usable();
}

#[test]
fn connect_timeout_applies_to_each_stage_and_error_names_stage() {
    for (marker, stage) in
        [("", "TLS"), ("client_encoding", "authentication"), ("hook", "after_connect")]
    {
        let fixture = FaultFixture::with_config(|config| {
            let config = config.connect_timeout(MEDIUM_TIMEOUT);
            config.after_connect(|client| Ok(client.batch_execute("SELECT 'hook'")?))
        });
        fixture.proxy.pause_after(marker);
        let error = assert_error_kind(
            assert_completes_within(MEDIUM_TIMEOUT, || fixture.db.ping()),
            ErrorKind::Connect,
        );
        assert_contains(&error, &[stage]);
        fixture.assert_pool_usable();
    }
}

#[test]
fn stalled_connection_attempt_blocks_no_other_and_releases_slot() {
    let fixture = FaultFixture::with_config(|config| config.connect_timeout(MEDIUM_TIMEOUT));
    fixture.proxy.stall_next_connection();
    assert_error_kind(fixture.db.with_timeout(SHORT_TIMEOUT).ping(), ErrorKind::WaitTimeout);
    wait_until("the proxy accepts the stalled connection", || {
        fixture.proxy.connection_count() == 1
    });
    fixture.db.ping().unwrap();
    fixture.assert_pool_usable();
    assert_eq!(fixture.db.metrics().failed_dials, 1);
}

/// Returns leases whose drop needs a round trip to the server.
fn create_leases_needing_cleanup(db: &Db) -> Vec<Box<dyn Send>> {
    let mut tx = db.begin().unwrap();
    tx.execute(INSERT, &[&"undone"]).unwrap();
    let [mut used, mut in_transaction, mut unread] = [(); 3].map(|()| db.conn().unwrap());
    used.batch_execute("SET search_path = elsewhere").unwrap();
    in_transaction.client().batch_execute("BEGIN").unwrap();
    unread.client().query_raw(UNBOUNDED_QUERY, [0; 0]).unwrap().next().unwrap();
    vec![Box::new(tx), Box::new(used), Box::new(in_transaction), Box::new(unread)]
}

fn drop_all_within(
    timeout: Duration,
    lease_owners: Vec<Box<dyn Send>>,
    concurrent_action: impl FnOnce(),
) {
    thread::scope(|scope| {
        for lease_owner in lease_owners {
            scope.spawn(move || assert_completes_within(timeout, || drop(lease_owner)));
        }
        concurrent_action();
    });
}

#[test]
fn drop_on_stalled_connection_returns_by_deadline() {
    let fixture = FaultFixture::new();
    let mut tx = fixture.db.begin().unwrap();
    tx.execute(INSERT, &[&"undone"]).unwrap();
    let mut conn = fixture.db.conn().unwrap();
    conn.client().batch_execute("BEGIN").unwrap();
    fixture.proxy.pause_existing();
    tx.set_deadline(Some(Instant::now() + SHORT_TIMEOUT));
    conn.set_deadline(Some(Instant::now()));
    drop_all_within(SHORT_TIMEOUT, vec![Box::new(tx), Box::new(conn)], || {});
    fixture.assert_pool_usable();
}

#[test]
fn drop_on_stalled_connection_without_deadline_returns_by_cleanup_timeout() {
    let fixture = FaultFixture::new();
    let lease_owners = create_leases_needing_cleanup(&fixture.db);
    fixture.proxy.pause();
    drop_all_within(CLEANUP_TIMEOUT, lease_owners, || {});
    assert_eq!(fixture.db.metrics().broken_connections, 4);
    fixture.proxy.resume();
    fixture.assert_pool_usable();
    wait_until("the old backends exit", || fixture.server.count_backends() == 1);
    assert_eq!(fixture.count_notes("undone"), 0);
}

#[test]
fn cancel_ends_drop_on_stalled_connection() {
    let (fixture, cancel) = (FaultFixture::new(), Cancel::new());
    let lease_owners = create_leases_needing_cleanup(&fixture.db.with_cancel(&cancel));
    fixture.proxy.drop_responses();
    fixture.proxy.start_recording();
    drop_all_within(Duration::ZERO, lease_owners, || {
        wait_until("a drop sends its cleanup request", || {
            !fixture.proxy.recorded_bytes().is_empty()
        });
        cancel.cancel();
    });
    fixture.assert_pool_usable();
}

#[test]
fn discard_and_pool_drop_do_not_block_on_stalled_connection() {
    let FaultFixture { db, proxy, server: _server } = FaultFixture::new();
    open_idle_connections(&db, 3);
    let mut conn = db.conn().unwrap();
    proxy.pause();
    assert!(conn.client().is_valid(SHORT_TIMEOUT).is_err());
    assert_completes_within(Duration::ZERO, || {
        conn.discard();
        drop(db);
    });
}

#[test]
fn notification_wait_on_driver_client_times_out_at_deadline() {
    let fixture = FaultFixture::new();
    let mut conn: Conn = fixture.db.with_timeout(LONG_TIMEOUT).conn().unwrap();
    conn.batch_execute("LISTEN news").unwrap();
    conn.set_deadline(Some(Instant::now() + SHORT_TIMEOUT));
    let waited = assert_completes_within(SHORT_TIMEOUT, || {
        conn.client().notifications().blocking_iter().next()
    });
    assert_error_kind(waited.map_err(Error::from), ErrorKind::Timeout);
    drop(conn);
    fixture.assert_pool_usable();
}

#[test]
fn break_with_delayed_cancel_request_times_out_at_deadline() {
    let fixture = FaultFixture::with_idle_connection();
    fixture.proxy.delay_cancel_requests(LONG_TIMEOUT);
    let db_with_timeout = fixture.db.with_timeout(SHORT_TIMEOUT * 5);
    let stop =
        || db_with_timeout.for_each_row_while(UNBOUNDED_QUERY, &[], |_| ControlFlow::Break(()));
    assert_error_kind(assert_completes_within(SHORT_TIMEOUT * 5, stop), ErrorKind::Timeout);
    fixture.assert_pool_usable();
}
