//! Failures and settings of one PgBouncer client do not affect other clients.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use millpond::postgres::error::SqlState;

use super::PgBouncerFixture;
use crate::assertions::{LONG_TIMEOUT, assert_sqlstate};
use crate::faults::calls::check_cases;
use crate::faults::routes::{Route, RouteFixture};
use test_support::PoolMode;

#[test]
fn copy_in_that_fails_on_first_row_does_not_affect_other_clients() {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute("CREATE TABLE items (id int)");
    let [db, other_db] = [(); 2].map(|()| fixture.open_db().with_timeout(LONG_TIMEOUT / 3));
    let data = format!("invalid\n{}", "12345\n".repeat(1_000_000));
    let is_finished = AtomicBool::new(false);
    let results = thread::scope(|scope| {
        scope.spawn(|| {
            for value in (0_i32..).take_while(|_| !is_finished.load(Ordering::Relaxed)) {
                assert_eq!(
                    other_db.query_scalar::<i32>("SELECT $1::int", &[&value]).unwrap(),
                    value
                );
            }
        });
        let results = [(); 20].map(|()| db.copy_in("COPY items FROM STDIN", data.as_bytes()));
        is_finished.store(true, Ordering::Relaxed);
        results
    });
    for result in results {
        assert_sqlstate(result, SqlState::INVALID_TEXT_REPRESENTATION);
    }
    assert_eq!(other_db.query_scalar::<i64>("SELECT count(*) FROM items", &[]).unwrap(), 0);
    assert_eq!(other_db.metrics().retries, 0);
}

#[test]
fn failing_write_in_statement_mode_returns_server_error() {
    let fixture = PgBouncerFixture::new(PoolMode::Statement);
    fixture.server.execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)");
    let db = fixture.open_db().with_timeout(LONG_TIMEOUT);
    let insert = "INSERT INTO items VALUES (1)";
    check_cases(["execute", "batch_execute", "pipeline", "execute_many", "copy_in"], |method| {
        let result = match method {
            "execute" => db.execute(insert, &[]).map(drop),
            "batch_execute" => db.batch_execute(insert),
            "pipeline" => db.pipeline(&[("SELECT 1", &[]), (insert, &[])]).map(drop),
            "execute_many" => db.execute_many(insert, [()]).map(drop),
            _ => db.copy_in("COPY items FROM STDIN", &b"1\n"[..]).map(drop),
        };
        assert_sqlstate(result, SqlState::UNIQUE_VIOLATION);
        assert_eq!(db.execute("UPDATE items SET id = 1", &[]).unwrap(), 1);
    });
}

#[test]
fn two_pools_on_one_backend_keep_their_time_zones_after_writes() {
    let fixture = RouteFixture::new(Route::PgBouncer);
    let pools = ["Asia/Tokyo", "America/New_York"]
        .map(|zone| (zone, fixture.open_db_with(|config| config.setting("TimeZone", zone))));
    let insert = "INSERT INTO notes VALUES (current_setting('TimeZone')) RETURNING note";
    for (zone, db) in pools.iter().cycle().take(6) {
        assert_eq!(db.query_scalar::<String>(insert, &[]).unwrap(), *zone);
    }
    let default_zone: String = fixture.server.query_scalar("SHOW TimeZone");
    assert_eq!(fixture.open_db().query_scalar::<String>(insert, &[]).unwrap(), default_zone);
}

/// Some poolers track only these two forms, and not `set_config`.
#[test]
fn time_zone_is_sent_as_startup_parameter_or_separate_set() {
    let fixture = RouteFixture::new(Route::PgBouncer);
    fixture.proxy.start_recording();
    let db = fixture.open_db_with(|config| config.setting("TimeZone", "Asia/Tokyo"));
    assert_eq!(db.query_scalar::<String>("SHOW TimeZone", &[]).unwrap(), "Asia/Tokyo");
    let requests = String::from_utf8_lossy(&fixture.proxy.recorded_bytes()).to_lowercase();
    let is_startup_parameter = requests.contains("timezone\0asia/tokyo\0");
    let is_separate_set = requests.split('\0').any(|sql| {
        sql.contains("set ") && sql.contains("asia/tokyo") && !sql.contains("set_config")
    });
    assert!(is_startup_parameter || is_separate_set, "{requests:?}");
}
