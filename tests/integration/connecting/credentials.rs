//! `before_connect`, which supplies the user and password of each new connection.

use std::error::Error as StdError;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond::{Db, ErrorKind, Login};

use super::servers::{PASSWORD, PLAIN, SECURE, tcp_connection_string};
use super::{assert_permanent_connect_error, get_current_user, open_unpooled, parse_config};
use crate::assertions::{assert_error_contains, assert_error_kind};
use test_support::{FaultProxy, TestDb, measure_duration};

type HookResult = Result<(), Box<dyn StdError + Send + Sync>>;

/// Opens a pool that connects for every call and passes the zero-based call index to `hook`. Also
/// returns a function that gives the number of hook calls.
fn open_with_counting_hook(
    connection_string: String,
    hook: impl Fn(usize, &mut Login) -> HookResult + Send + Sync + 'static,
) -> (Db, impl Fn() -> usize) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let config = parse_config(&connection_string)
        .before_connect(move |login| hook(counter.fetch_add(1, Ordering::SeqCst), login));
    (open_unpooled(config), move || calls.load(Ordering::SeqCst))
}

#[test]
fn rotated_password_applies_to_new_connections_and_open_ones_stay_usable() {
    let server = TestDb::new();
    let role = server.create_role();
    let secret = Arc::new(Mutex::new(role.password.clone()));
    let hook_secret = Arc::clone(&secret);
    let (db, calls) = open_with_counting_hook(server.url_for_role(&role), move |_, login| {
        login.set_password(&*hook_secret.lock().unwrap());
        Ok(())
    });
    let mut old = db.conn().unwrap();

    server.execute(&format!("ALTER ROLE {} PASSWORD 'rotated'", role.name));
    *secret.lock().unwrap() = "rotated".to_owned();
    db.ping().unwrap();
    old.ping().unwrap();
    assert_eq!(calls(), 2);
}

#[test]
fn hook_receives_target_and_can_change_only_user() {
    let (db, _) = open_with_counting_hook(
        tcp_connection_string(&SECURE, &format!("password={PASSWORD}")),
        |call, login| {
            assert_eq!(
                (login.host(), login.port(), login.user()),
                ("localhost", SECURE.port(), "postgres")
            );
            login.set_user(["by_scram", "by_md5"][call]);
            Ok(())
        },
    );
    assert_eq!([get_current_user(&db), get_current_user(&db)], ["by_scram", "by_md5"]);
}

#[test]
fn expired_password_is_requested_from_hook_again() {
    let (db, calls) =
        open_with_counting_hook(tcp_connection_string(&SECURE, "user=by_scram"), |call, login| {
            login.set_password(["expired", PASSWORD][call]);
            assert!(!format!("{login:?}").contains(PASSWORD));
            Ok(())
        });
    db.ping().unwrap();
    assert_eq!(calls(), 2);
}

#[test]
fn failed_authentication_is_retried_once_only_with_changed_credentials() {
    for (changes, attempt_count) in [(true, 2), (false, 1)] {
        let proxy = FaultProxy::start(PLAIN.port());
        let connection_string =
            tcp_connection_string(&PLAIN, &format!("user=by_scram port={}", proxy.port()));
        let (db, calls) = open_with_counting_hook(connection_string, move |call, login| {
            login.set_password(format!("wrong {}", call * usize::from(changes)));
            Ok(())
        });
        assert_permanent_connect_error(&db, &["password authentication failed"]);
        assert_eq!((calls(), proxy.connection_count()), (2, attempt_count));
    }
}

#[test]
fn hook_error_or_panic_fails_one_call_and_releases_slot() {
    let (db, _) =
        open_with_counting_hook(tcp_connection_string(&PLAIN, ""), |call, _| match call {
            0 => Err(io::Error::other("the secret store is sealed").into()),
            1 => panic!("simulated panic"),
            _ => Ok(()),
        });
    db.set_max_open_conns(1);
    let error = assert_error_contains(db.ping(), ErrorKind::Connect, &["before_connect", "sealed"]);
    assert!(error.source().is_none());
    assert_error_contains(
        db.ping(),
        ErrorKind::Connect,
        &["before_connect panicked", "simulated panic"],
    );
    db.ping().unwrap();
}

#[test]
fn blocked_hook_is_bounded_by_connect_timeout_and_deadline() {
    let (_release, released) = crossbeam_channel::bounded::<()>(0);
    let blocking_config = parse_config(&tcp_connection_string(&PLAIN, ""))
        .before_connect(move |_| Ok(released.recv()?));
    let timeout = Duration::from_millis(100);
    let by_timeout = open_unpooled(blocking_config.clone().connect_timeout(timeout));
    let by_deadline = open_unpooled(blocking_config).with_timeout(timeout);

    let (_, elapsed) = measure_duration(|| {
        assert_error_contains(
            by_timeout.ping(),
            ErrorKind::Connect,
            &["before_connect", "connect_timeout"],
        );
        assert_error_kind(by_deadline.ping(), ErrorKind::WaitTimeout);
    });
    assert!(elapsed < Duration::from_secs(5), "{elapsed:?}");
}

#[test]
fn missing_user_is_error_unless_hook_sets_one() {
    let without_user =
        parse_config(&tcp_connection_string(&SECURE, &format!("password={PASSWORD}"))).user("");
    let error = open_unpooled(without_user.clone()).ping().unwrap_err();
    assert!(error.to_string().contains("`user` is not set"), "{error}");

    let with_user = without_user.before_connect(|login| {
        login.set_user("by_scram");
        Ok(())
    });
    assert_eq!(get_current_user(&open_unpooled(with_user)), "by_scram");
}
