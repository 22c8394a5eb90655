//! Passwords and authentication methods.

use std::error::Error as _;
use std::iter::successors;

use millpond::postgres::error::SqlState;
use millpond::{Db, ErrorKind};

use super::servers::{PASSWORD, PLAIN, SECURE, tcp_connection_string, unix_connection_string};
use super::{assert_permanent_connect_error, get_current_user, open, parse_config};
use crate::assertions::assert_error_contains;
use test_support::{FaultProxy, Role, TestDb, logs};

const METHODS: [(&str, &str); 4] = [
    ("postgres", "none"),
    ("by_password", "password"),
    ("by_md5", "md5"),
    ("by_scram", "scram-sha-256"),
];

#[test]
fn each_method_accepts_only_correct_password() {
    for server in [&*PLAIN, &*SECURE] {
        for (role, _) in &METHODS[1..] {
            let open_with_password = |password| {
                open(&tcp_connection_string(server, &format!("user={role} password={password}")))
            };
            assert_eq!(get_current_user(&open_with_password(PASSWORD)), *role);
            let error = assert_permanent_connect_error(
                &open_with_password("wrong"),
                &["password authentication failed"],
            );
            assert_eq!(error.code(), Some(&SqlState::INVALID_PASSWORD));
        }
    }
}

#[test]
fn missing_password_error_names_password_sources() {
    for (role, _) in &METHODS[1..] {
        let db = open(&tcp_connection_string(&PLAIN, &format!("user={role}")));
        assert_permanent_connect_error(&db, &["asks for a password", "PGPASSWORD"]);
    }
}

#[test]
fn missing_database_or_hba_rejection_reports_server_message() {
    let db = open(&tcp_connection_string(&SECURE, "dbname=missing"));
    assert_permanent_connect_error(
        &db,
        &["\"missing\" does not exist", &SECURE.port().to_string()],
    );
    assert_permanent_connect_error(
        &open(&tcp_connection_string(&PLAIN, "user=tls_only")),
        &["pg_hba.conf"],
    );
}

#[test]
fn password_with_special_characters_works_in_url_string_and_builder() {
    let server = TestDb::new();
    let Role { name, .. } = server.create_role();
    let password = r"p@s/s:w%ö rd'\#?";
    server.execute(&format!("ALTER ROLE {name} PASSWORD $${password}$$"));
    let encoded = "p%40s%2Fs%3Aw%25%C3%B6%20rd'%5C%23%3F".to_owned();
    let url = server.url_for_role(&Role { name: name.clone(), password: encoded });
    let parameters =
        format!("host=127.0.0.1 port={} dbname={} user={name}", server.port(), server.name());

    let quoted = format!(r"{parameters} password='p@s/s:w%ö rd\'\\#?'");
    for config in
        [parse_config(&url), parse_config(&quoted), parse_config(&parameters).password(password)]
    {
        assert_eq!(get_current_user(&Db::open_with(config).unwrap()), name);
    }
}

#[test]
fn unix_socket_accepts_password_and_ignores_sslmode() {
    let db = open(&unix_connection_string(
        &SECURE,
        &format!("user=by_scram password={PASSWORD} sslmode=verify-full"),
    ));
    assert!(db.query_scalar::<bool>("SELECT inet_server_addr() IS NULL", &[]).unwrap());

    let directory = PLAIN.socket_directory().display().to_string().replace('/', "%2F");
    open(&format!("postgres://postgres@{directory}:{}/postgres", PLAIN.port())).ping().unwrap();
}

#[test]
fn missing_socket_error_names_directory() {
    let empty = tempfile::tempdir().unwrap();
    let directory = empty.path().display().to_string();
    assert_error_contains(
        open(&format!("host={directory}")).ping(),
        ErrorKind::Connect,
        &[&directory],
    );
}

#[test]
fn require_auth_accepts_only_allowed_methods() {
    for (role, method) in METHODS {
        for (_, listed) in METHODS {
            for (list, is_allowed) in
                [(listed.to_owned(), listed == method), (format!("!{listed}"), listed != method)]
            {
                let parameters = format!("user={role} password={PASSWORD} require_auth={list}");
                let db = open(&tcp_connection_string(&PLAIN, &parameters));
                if is_allowed {
                    db.ping().expect(&parameters);
                } else {
                    assert_permanent_connect_error(&db, &["require_auth", method]);
                }
            }
        }
    }
}

#[test]
fn require_auth_rejects_before_sending_password() {
    let proxy = FaultProxy::start(PLAIN.port());
    let sends_password = |method: &str| {
        proxy.start_recording();
        let port = proxy.port();
        let parameters =
            format!("port={port} user=by_password password={PASSWORD} require_auth={method}");
        _ = open(&tcp_connection_string(&PLAIN, &parameters)).ping();
        String::from_utf8_lossy(&proxy.recorded_bytes()).contains(PASSWORD)
    };
    assert!(!sends_password("scram-sha-256"));
    assert!(sends_password("password"));
}

#[test]
fn errors_logs_and_debug_output_never_contain_password() {
    const SECRET: &str = "never-show-this";
    let logs = logs::capture();
    let closed = FaultProxy::start(PLAIN.port());
    closed.reject_connections();
    let failures = [
        "user=by_scram".to_owned(),
        "user=by_md5".to_owned(),
        "user=by_password".to_owned(),
        "user=by_password require_auth=md5".to_owned(),
        "dbname=missing".to_owned(),
        "sslmode=verify-full sslrootcert=missing.crt".to_owned(),
        "target_session_attrs=standby".to_owned(),
        format!("port={}", closed.port()),
    ];
    for parameters in failures {
        let config = parse_config(&tcp_connection_string(
            &SECURE,
            &format!("password={SECRET} sslpassword={SECRET} {parameters}"),
        ));
        let db = Db::open_with(config.clone()).unwrap();
        let error = db.ping().unwrap_err();
        let causes: Vec<_> = successors(error.source(), |&cause| cause.source()).collect();
        let output = format!("{config} {config:?} {db:?} {:?} {error:?} {causes:?}", db.metrics());
        assert!(!output.contains(SECRET), "{output}");
    }

    let db = open(&tcp_connection_string(&SECURE, &format!("password={SECRET}")));
    let output = format!("{:?} {:?}", db.conn().unwrap(), db.begin().unwrap());
    assert!(!output.contains(SECRET), "{output}");
    assert!(logs.find_lines(SECRET).is_empty());
}
