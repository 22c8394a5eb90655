//! An error has the right kind and names the real cause.

use std::error::Error as _;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use millpond::postgres::SimpleQueryMessage;
use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::r2d2::ManageConnection;
use millpond::{Cancel, Config, Db, Error, ErrorKind, Pool};
use openssl::asn1::Asn1Time;
use openssl::hash::MessageDigest;
use openssl::pkey::Id;
use openssl::pkey_ctx::PkeyCtx;
use openssl::x509::{X509, X509Name};
use test_support::{Certificates, Cluster, PgBouncer, PoolMode, TestDb, loopback_url};

use crate::assertions::{
    LONG_TIMEOUT, TIMING_TOLERANCE, assert_completes_within, assert_contains,
    assert_error_contains, assert_error_kind,
};

/// Starts a proxy for one plaintext connection, which replaces SQLSTATE 57P01 with 25P04.
fn start_sqlstate_proxy(server_port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let client = listener.accept().unwrap().0;
        let server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &server));
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = (&server).read(&mut buffer) {
                let bytes = &mut buffer[..length];
                if let Some(index) = bytes.array_windows().position(|each| each == b"C57P01") {
                    bytes[index..][..6].copy_from_slice(b"C25P04");
                }
                (&client).write_all(bytes)?;
            }
            client.shutdown(Shutdown::Both)
        })
    });
    port
}

#[test]
fn transaction_timeout_is_timeout_with_known_outcome() {
    let server = TestDb::new();
    // Servers before version 17 have no `transaction_timeout`, so a proxy produces its error.
    let has_setting = "SELECT current_setting('transaction_timeout', true) IS NOT NULL";
    let (port, statements) = if server.query_scalar(has_setting) {
        (server.port(), ["SET LOCAL transaction_timeout = '200ms'", "SELECT pg_sleep(20)"])
    } else {
        let terminate = "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(20)";
        (start_sqlstate_proxy(server.port()), ["SELECT 1", terminate])
    };
    let url = format!("{}?sslmode=disable", loopback_url("postgres", port, server.name()));
    let db = Db::open(&url).unwrap().with_timeout(LONG_TIMEOUT);
    let result =
        db.transaction(|tx| statements.iter().try_for_each(|sql| tx.execute(sql, &[]).map(drop)));
    assert!(!assert_error_contains(result, ErrorKind::Timeout, &["25P04"]).outcome_unknown());
}

#[test]
fn cancel_during_wait_for_notifications_is_immediate_with_known_outcome() {
    let (server, cancel) = (TestDb::new(), Cancel::new());
    let config = server.url().parse::<Config>().unwrap().cancel_grace(2 * TIMING_TOLERANCE);
    let mut conn = Db::open_with(config).unwrap().with_cancel(&cancel).conn().unwrap();
    conn.batch_execute("LISTEN jobs").unwrap();
    let delay = Duration::from_millis(100);
    let result = thread::scope(|scope| {
        // The server cannot observe the start of the wait, so there is no condition to poll.
        scope.spawn(|| {
            thread::sleep(delay);
            cancel.cancel();
        });
        assert_completes_within(delay, || conn.client().notifications().blocking_iter().next())
    });
    let error = assert_error_kind(result.map_err(Error::from), ErrorKind::Cancelled);
    assert!(!error.outcome_unknown() && !error.to_string().contains("did not stop"), "{error:?}");
}

#[test]
fn pgbouncer_admin_database_accepts_simple_queries() {
    let server = TestDb::new();
    let pgbouncer = PgBouncer::start(server.port(), PoolMode::Transaction);
    let db = Db::open(&format!("{}?pool_mode=direct", pgbouncer.url("pgbouncer"))).unwrap();
    db.set_max_open_conns(1);
    let db = db.with_timeout(LONG_TIMEOUT);
    for _ in 0..2 {
        db.batch_execute("SHOW POOLS").unwrap();
        let messages = db.conn().unwrap().client().simple_query("SHOW POOLS").unwrap();
        assert!(messages.iter().any(|message| {
            matches!(message, SimpleQueryMessage::Row(row) if row.get("database") == Some("pgbouncer"))
        }));
    }
}

#[test]
fn interval_style_behind_pgbouncer_is_rejected_because_tracking_depends_on_version() {
    let server = TestDb::new();
    let pgbouncer = PgBouncer::start(server.port(), PoolMode::Transaction);
    let config: Config = pgbouncer.url(server.name()).parse().unwrap();
    let result =
        Db::open_with(config.setting("IntervalStyle", "iso_8601")).and_then(|db| db.ping());
    assert_contains(&result.unwrap_err(), &["IntervalStyle", "version", "pool_mode=session"]);
}

#[test]
fn verify_full_to_ip_address_in_common_name_names_missing_extension() {
    let certificates = Certificates::generate();
    // The address is the common name and a DNS name, but not an IP address, of this certificate.
    let identity = certificates.issue_client("127.0.0.1");
    let cluster = Cluster::builder().tls(&identity.certificate_path, &identity.key_path).start();
    let root = certificates.ca.certificate_path.display();
    let url = format!("{}?sslmode=verify-full&sslrootcert={root}", cluster.url());
    assert_eq!(Cluster::run_psql(&url, "SELECT 1").as_deref(), Some("1"));
    let result = Db::open(&url).unwrap().ping();
    assert_error_contains(result, ErrorKind::Connect, &["127.0.0.1", "subjectAltName"]);
}

/// Returns a self-signed certificate with an RSA-PSS signature, and its key, as PEM.
fn generate_rsa_pss_certificate() -> anyhow::Result<[Vec<u8>; 2]> {
    let mut context = PkeyCtx::new_id(Id::RSA_PSS)?;
    context.keygen_init()?;
    let key = context.keygen()?;
    let mut name = X509Name::builder()?;
    name.append_entry_by_text("CN", "localhost")?;
    let name = name.build();
    let mut builder = X509::builder()?;
    builder.set_subject_name(&name)?;
    builder.set_issuer_name(&name)?;
    builder.set_pubkey(&key)?;
    builder.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(1)?)?;
    builder.sign(&key, MessageDigest::sha256())?;
    Ok([builder.build().to_pem()?, key.private_key_to_pem_pkcs8()?])
}

#[test]
fn channel_binding_with_rsa_pss_certificate_names_signature_algorithm() {
    let certificates = Certificates::generate();
    let [certificate, key] =
        generate_rsa_pss_certificate().unwrap().map(|pem| certificates.write_file(&pem));
    let cluster = Cluster::builder().tls(&certificate, &key).start();
    let server = TestDb::on(&cluster);
    let url =
        server.url_for_role(&server.create_role()) + "?sslmode=require&channel_binding=require";
    assert_eq!(Cluster::run_psql(&url, "SELECT 1").as_deref(), Some("1"));
    let result = Db::open(&url).unwrap().ping();
    assert_error_contains(result, ErrorKind::Connect, &["channel_binding", "RSA-PSS"]);
}

/// Asserts that anyhow's `{:#}`, which prints the chain of sources, has `cause` exactly once.
#[track_caller]
fn assert_chain_contains_once(error: Error, cause: &str) {
    let chain = format!("{:#}", anyhow::Error::from(error));
    assert_eq!(chain.matches(cause).count(), 1, "{chain}");
}

#[test]
fn server_connect_or_conversion_error_has_cause_only_in_display() {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    let missing_database = Db::open(&loopback_url("postgres", server.port(), "missing")).unwrap();
    let mut tx = db.begin().unwrap();
    tx.execute("SELECT 1 / 0", &[]).unwrap_err();
    let client_error = db.conn().unwrap().client().batch_execute("SELECT 1 / 0").unwrap_err();
    let failing_map = db.query_map("SELECT 1", &[], |_| Err::<(), _>("injected failure"));
    for (error, cause, code) in [
        (db.execute("SELECT 1 / 0", &[]).unwrap_err(), "division by zero", Some("22012")),
        (tx.commit().unwrap_err(), "division by zero", Some("22012")),
        (client_error.into(), "division by zero", Some("22012")),
        (missing_database.ping().unwrap_err(), "does not exist", Some("3D000")),
        (db.query_scalar::<bool>("SELECT point(1, 2)", &[]).unwrap_err(), "`point`", None),
        (failing_map.unwrap_err(), "injected failure", None),
    ] {
        assert_contains(&error, &[cause]);
        assert!(error.source().is_none(), "{error:?}");
        assert_eq!(error.as_db_error().map(|each| each.code().code()), code, "{error:?}");
        assert_chain_contains_once(error, cause);
    }
}

/// Asserts that the injected `io::Error` is the source of `error`, and part of its text.
#[track_caller]
fn assert_cause_in_display_and_source(error: Error) {
    assert!(error.source().is_some_and(|source| source.is::<io::Error>()), "{error:?}");
    assert_contains(&error, &["injected failure"]);
}

#[test]
fn stream_error_has_cause_in_display_and_source() {
    let server = TestDb::new();
    let rows = [Err::<[i32; 1], _>(io::Error::other("injected failure"))];
    let result = Db::open(&server.url()).unwrap().try_execute_many("SELECT $1::int", rows);
    assert_cause_in_display_and_source(assert_error_kind(result, ErrorKind::Stream));
}

struct FailingManager;

impl ManageConnection for FailingManager {
    type Connection = ();
    type Error = io::Error;

    fn connect(&self) -> io::Result<()> {
        Err(io::Error::other("injected failure"))
    }

    fn is_valid(&self, _: &mut ()) -> io::Result<()> {
        Ok(())
    }

    fn has_broken(&self, _: &mut ()) -> bool {
        false
    }
}

#[test]
fn pool_manager_error_has_cause_in_display_and_source() {
    let result = Pool::new(FailingManager).get();
    assert_cause_in_display_and_source(assert_error_kind(result, ErrorKind::Connect));
}
