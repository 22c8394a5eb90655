//! Host selection with a multi-host connection string.

use std::collections::HashSet;
use std::time::Duration;

use millpond::{Config, Db, ErrorKind};

use super::servers::{PLAIN, SECURE};
use super::{assert_permanent_connect_error, open_unpooled, parse_config};
use crate::assertions::assert_error_contains;
use test_support::{Cluster, FaultProxy, TestDb, measure_duration};

/// The superuser's URL for several loopback ports, in order.
fn build_url(ports: &[u16], query: &str) -> String {
    let hosts: Vec<String> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
    format!("postgres://postgres@{}/postgres?{query}", hosts.join(","))
}

pub fn build_multi_host_config(ports: &[u16], query: &str) -> Config {
    parse_config(&build_url(ports, query))
}

/// Returns the port of the server that executes a query, which is never a proxy's port.
pub fn get_server_port(db: &Db) -> millpond::Result<u16> {
    db.query_scalar::<i32>("SELECT inet_server_port()", &[]).map(|port| port as u16)
}

fn reserve_closed_port() -> FaultProxy {
    let proxy = FaultProxy::start(PLAIN.port());
    proxy.reject_connections();
    proxy
}

#[test]
fn target_session_attrs_selects_same_host_as_psql() {
    let primary = Cluster::start();
    let standby = primary.start_standby();
    let (p, s) = (primary.port(), standby.port());
    let orders: [&[u16]; 4] = [&[p, s], &[s, p], &[p], &[s]];
    for (attrs, expected) in [
        ("any", [Some(p), Some(s), Some(p), Some(s)]),
        ("read-write", [Some(p), Some(p), Some(p), None]),
        ("primary", [Some(p), Some(p), Some(p), None]),
        ("read-only", [Some(s), Some(s), None, Some(s)]),
        ("standby", [Some(s), Some(s), None, Some(s)]),
        ("prefer-standby", [Some(s), Some(s), Some(p), Some(s)]),
    ] {
        let query = format!("target_session_attrs={attrs}");
        for (ports, expected) in orders.into_iter().zip(expected) {
            let selected_port =
                get_server_port(&open_unpooled(build_multi_host_config(ports, &query)));
            match expected {
                Some(port) => assert_eq!(selected_port.unwrap(), port, "{attrs}"),
                None => _ = assert_error_contains(selected_port, ErrorKind::Connect, &[&query]),
            }
            let in_psql = Cluster::run_psql(&build_url(ports, &query), "SHOW port");
            assert_eq!(in_psql, expected.map(|port| port.to_string()), "psql differs on {attrs}");
        }
    }
}

#[test]
fn read_only_primary_does_not_match_standby() {
    let server = TestDb::new();
    server.execute(&format!(
        "ALTER DATABASE {} SET default_transaction_read_only = on",
        server.name()
    ));
    let matches = ["primary", "read-only", "read-write", "standby"].map(|attrs| {
        open_unpooled(parse_config(&format!("{}?target_session_attrs={attrs}", server.url())))
            .ping()
            .is_ok()
    });
    assert_eq!(matches, [true, true, false, false]);
}

#[test]
fn unreachable_host_is_skipped_and_final_error_names_all_hosts() {
    let (first, second) = (reserve_closed_port(), reserve_closed_port());
    let db = open_unpooled(build_multi_host_config(&[first.port(), PLAIN.port()], ""));
    assert_eq!(get_server_port(&db).unwrap(), PLAIN.port());

    let ports = [first.port(), second.port()];
    let [first, second] = ports.map(|port| format!("127.0.0.1:{port}"));
    let db = open_unpooled(build_multi_host_config(&ports, ""));
    assert_error_contains(db.ping(), ErrorKind::Connect, &[&first, &second, "refused"]);
}

#[test]
fn rejection_by_host_ends_search_as_in_psql() {
    let next = FaultProxy::start(SECURE.port());
    for (query, cause) in [
        ("user=by_scram&password=wrong", "password authentication failed"),
        ("sslmode=require", "does not offer TLS"),
    ] {
        let url = build_url(&[PLAIN.port(), next.port()], query);
        assert_permanent_connect_error(&open_unpooled(parse_config(&url)), &[cause]);
        assert_eq!(Cluster::run_psql(&url, "SELECT"), None);
        assert_eq!(next.connection_count(), 0);
    }
}

#[test]
fn unresponsive_host_times_out_once_then_is_tried_last() {
    let (first, second) = (FaultProxy::start(SECURE.port()), FaultProxy::start(PLAIN.port()));
    first.pause();
    let db =
        open_unpooled(build_multi_host_config(&[first.port(), second.port()], "connect_timeout=2"));
    let (server_port, elapsed) = measure_duration(|| get_server_port(&db).unwrap());
    assert_eq!(server_port, PLAIN.port());
    assert!(
        elapsed > Duration::from_millis(1900) && elapsed < Duration::from_secs(9),
        "{elapsed:?}"
    );

    first.resume();
    assert_eq!(get_server_port(&db).unwrap(), PLAIN.port());
    assert_eq!(first.connection_count(), 1);

    second.reject_connections();
    assert_eq!(get_server_port(&db).unwrap(), SECURE.port());
}

#[test]
fn connections_are_distributed_only_with_load_balance_hosts() {
    let closed = reserve_closed_port();
    let ports = [closed.port(), PLAIN.port(), SECURE.port()];
    for (balancing, hosts_used) in [("disable", 1), ("random", 2)] {
        let db = open_unpooled(build_multi_host_config(
            &ports,
            &format!("sslmode=disable&load_balance_hosts={balancing}"),
        ));
        let used: HashSet<u16> = (0..30).map(|_| get_server_port(&db).unwrap()).collect();
        assert_eq!(used.len(), hosts_used);
    }
}
