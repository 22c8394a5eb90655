//! A server that becomes read-only, and pools that are read-only by configuration.

use millpond::{Config, Db, ErrorKind, TxOptions};

use super::{ExecutionPath, FaultFixture, INSERT, open_idle_connections};
use crate::assertions::{assert_contains, assert_error_contains};
use test_support::{Cluster, TestDb, wait_until};

#[track_caller]
fn assert_write_is_rejected(path: ExecutionPath, db: &Db) {
    assert_error_contains(path.execute(db, INSERT, &[&"refused"]), ErrorKind::Database, &["25006"]);
}

#[test]
fn first_rejected_write_after_failover_closes_all_old_connections() {
    let old = Cluster::start();
    let fixture = FaultFixture::on_server(TestDb::on(&old), |config| config);
    let new = old.start_standby();
    new.promote();
    let pools = ExecutionPath::ALL
        .map(|path| (path, Db::open(&fixture.server.url_via_proxy(&fixture.proxy)).unwrap()));
    pools.iter().for_each(|(_, db)| open_idle_connections(db, 4));

    fixture.server.execute("ALTER SYSTEM SET default_transaction_read_only = on");
    old.reload();
    wait_until("the old server is read-only", || {
        fixture.server.query_scalar::<String>("SHOW transaction_read_only") == "on"
    });
    fixture.proxy.set_target_port(new.port());

    for (path, db) in pools {
        let busy = db.conn().unwrap();
        assert_write_is_rejected(path, &db);
        assert_eq!(db.stats().open_connections, 1, "{path:?}");
        drop(busy);
        assert_eq!(db.stats().open_connections, 0, "{path:?}");
        assert_eq!(path.execute(&db, INSERT, &[&"accepted"]).unwrap(), 1);
    }
}

#[test]
fn pool_reconnected_to_read_only_server_later_finds_primary() {
    let fixture = FaultFixture::with_idle_connection();
    let set_read_only = |value: &str| {
        let name = fixture.server.name();
        let alter = format!("ALTER DATABASE {name} SET default_transaction_read_only = {value}");
        fixture.server.execute(&format!("BEGIN READ WRITE; {alter}; COMMIT"));
    };
    set_read_only("on");
    fixture.db.reset();
    assert_write_is_rejected(ExecutionPath::Db, &fixture.db);
    set_read_only("off");
    wait_until("a write succeeds", || fixture.db.execute(INSERT, &[&"accepted"]).is_ok());
}

#[test]
fn read_only_transaction_or_session_causes_no_reconnect() {
    let fixture = FaultFixture::new();
    open_idle_connections(&fixture.db, 3);
    let read_only = TxOptions::new().read_only(true);
    let rejected = fixture.db.transaction_with(read_only, |tx| tx.execute(INSERT, &[&"refused"]));
    assert_contains(&rejected.unwrap_err(), &["25006"]);
    for first in ["BEGIN READ ONLY", "SET default_transaction_read_only = on"] {
        let mut conn = fixture.db.conn().unwrap();
        conn.batch_execute(first).unwrap();
        assert_contains(&conn.execute(INSERT, &[&"refused"]).unwrap_err(), &["25006"]);
    }
    assert_eq!((fixture.db.stats().idle, fixture.db.metrics().dials), (3, 3));
}

#[test]
fn read_only_pool_causes_no_reconnect() {
    let primary = Cluster::start();
    let fixture = FaultFixture::on_server(TestDb::on(&primary), |config| config);
    let standby = primary.start_standby();
    fixture.proxy.set_target_port(standby.port());
    let url = fixture.server.url();
    let by_setting = url.parse::<Config>().unwrap().setting("default_transaction_read_only", "on");
    let by_option = format!("{url}?options=-cdefault_transaction_read_only%3Don");
    let pools = [fixture.db, Db::open_with(by_setting).unwrap(), Db::open(&by_option).unwrap()];
    pools.iter().for_each(|db| open_idle_connections(db, 2));

    // A newly created connection is never closed for a rejected write, so these must age first.
    std::thread::sleep(super::MEDIUM_TIMEOUT + super::SHORT_TIMEOUT);
    for db in pools {
        ExecutionPath::ALL.into_iter().for_each(|path| assert_write_is_rejected(path, &db));
        assert_eq!((db.stats().idle, db.metrics().dials), (2, 2));
    }
}
