//! Tests of the `test-support` crate. A defect in it could make other tests pass incorrectly.

mod fault_proxy;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::{env, fs, hint, thread};

use native_tls::{Certificate, TlsConnector};
use postgres::error::SqlState;
use postgres::{Client, NoTls};
use postgres_native_tls::MakeTlsConnector;
use rustix::process::{Pid, Signal, kill_process_group};

use test_support::{
    Certificates, Cluster, Identity, PgBouncer, PoolMode, Role, TestDb, logs, process,
    run_in_subprocess, wait_until,
};

const WITH_POSTGRES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-postgres");

fn connect(url: &str) -> Client {
    Client::connect(url, NoTls).unwrap()
}

fn is_listening(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

fn get_setting(client: &mut Client, setting: &str) -> String {
    let row = client.query_one("SELECT current_setting($1)", &[&setting]);
    row.unwrap().get(0)
}

#[test]
fn cluster_keeps_port_and_data_until_dropped() {
    let cluster = Cluster::builder().set("work_mem", "7MB").start();
    let (port, directory) = (cluster.port(), cluster.socket_directory().to_owned());
    let db = TestDb::on(&cluster);
    db.execute("CREATE TABLE t AS SELECT 1 AS n");
    assert_eq!(get_setting(&mut db.connect_admin(), "work_mem"), "7MB");

    cluster.stop_immediately();
    assert!(!is_listening(port));
    cluster.start_stopped();
    assert!(cluster.log().contains("automatic recovery"));

    let mut before_restart = connect(&cluster.url());
    cluster.restart();
    assert!(before_restart.batch_execute("SELECT 1").is_err());
    assert_eq!(db.query_scalar::<i32>("SELECT n FROM t"), 1);

    db.execute("ALTER SYSTEM SET work_mem = '9MB'");
    cluster.reload();
    wait_until("the new setting is applied", || {
        get_setting(&mut db.connect_admin(), "work_mem") == "9MB"
    });

    drop(cluster);
    assert!(!is_listening(port) && !directory.exists());
}

#[test]
#[should_panic(expected = "no_such_setting")]
fn cluster_startup_failure_panics_with_server_log() {
    Cluster::builder().set("no_such_setting", "1").start();
}

#[test]
fn standby_replicates_and_accepts_writes_after_promotion() {
    let primary = Cluster::start();
    let standby = primary.start_standby();
    primary.connect_admin().batch_execute("CREATE TABLE t ()").unwrap();
    let mut client = connect(&standby.url());
    wait_until("the table is replicated", || client.batch_execute("TABLE t").is_ok());
    let insert = "INSERT INTO t DEFAULT VALUES";
    assert!(client.batch_execute(insert).is_err());

    primary.stop();
    standby.promote();
    client.batch_execute(insert).unwrap();
}

#[test]
fn with_postgres_cleans_up_when_process_group_is_killed() {
    let mut script = Command::new(WITH_POSTGRES)
        .args(["sh", "-c", "echo $DATABASE_URL; read _"])
        .env_remove("DATABASE_URL")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()
        .unwrap();
    let mut output = BufReader::new(script.stdout.take().unwrap()).lines();
    let mut client = connect(&output.next().unwrap().unwrap());
    let directory = get_setting(&mut client, "unix_socket_directories");
    assert!(Path::new(&directory).exists());

    kill_process_group(Pid::from_child(&script), Signal::KILL).unwrap();
    script.wait().unwrap();
    wait_until("the directory is removed", || !Path::new(&directory).exists());
    assert!(client.batch_execute("SELECT 1").is_err());
}

#[test]
fn test_db_counts_and_terminates_only_its_own_backends() {
    let (db, other) = (TestDb::new(), TestDb::new());
    let mut terminated_client = connect(&db.url());
    let mut unaffected_clients = [db.connect_admin(), connect(&other.url())];
    assert_eq!(db.count_backends(), 1);
    assert_eq!(db.count_backends_where("state = 'active'"), 0);

    assert_eq!(db.terminate_backends(), 1);
    assert_eq!(db.count_backends(), 0);
    assert!(terminated_client.batch_execute("SELECT 1").is_err());
    for client in &mut unaffected_clients {
        client.batch_execute("SELECT 1").unwrap();
    }
}

#[test]
fn created_role_requires_its_password() {
    let db = TestDb::new();
    let role = db.create_role();
    let mut client = connect(&db.url_for_role(&role));
    client.batch_execute("CREATE TABLE t ()").unwrap();

    let password = "wrong".to_owned();
    let result = Client::connect(&db.url_for_role(&Role { password, ..role }), NoTls);
    let error = result.err().unwrap();
    assert_eq!(error.code(), Some(&SqlState::INVALID_PASSWORD));
}

#[test]
fn pgbouncer_uses_requested_pool_mode() {
    let db = TestDb::new();
    for (mode, shares_a_backend, allows_transactions) in [
        (PoolMode::Session, false, true),
        (PoolMode::Transaction, true, true),
        (PoolMode::Statement, true, false),
    ] {
        let pgbouncer = PgBouncer::start(db.port(), mode);
        let [mut first, mut second] = [(); 2].map(|()| connect(&pgbouncer.url(db.name())));
        first.batch_execute("SET app.marker = 'first'").unwrap();
        let leaked = second.batch_execute("SHOW app.marker").is_ok();
        assert_eq!(leaked, shares_a_backend, "{mode:?}");
        let began = first.batch_execute("BEGIN").is_ok();
        assert_eq!(began, allows_transactions, "{mode:?}");

        let port = pgbouncer.port();
        drop(pgbouncer);
        assert!(!is_listening(port));
    }
}

#[test]
fn pgbouncer_applies_extra_users_and_settings() {
    let db = TestDb::new();
    let role = db.create_role();
    let pgbouncer = PgBouncer::builder(db.port(), PoolMode::Session)
        .user(&role.name, &role.password)
        .set("max_client_conn", "1")
        .start();
    let url = format!("{}?user={}", pgbouncer.url(db.name()), role.name);
    let mut only_client = connect(&url);
    assert_eq!(get_setting(&mut only_client, "session_authorization"), role.name);
    assert!(Client::connect(&url, NoTls).is_err());
    wait_until("the rejection is logged", || pgbouncer.log().contains("max_client_conn"));
}

#[test]
fn certificates_verify_only_with_matching_authority_host_and_role() {
    for certificates in [Certificates::generate(), Certificates::generate_rsa()] {
        let Certificates { ca, server, .. } = &certificates;
        let cluster = Cluster::builder()
            .tls(&server.certificate_path, &server.key_path)
            .client_ca(&ca.certificate_path)
            .add_hba_rule("hostssl all all all cert")
            .start();
        let connects = |host: &str, root: &Identity, role: &str| {
            let client = certificates.issue_client(role);
            let [root, certificate, key] =
                [&root.certificate_path, &client.certificate_path, &client.key_path]
                    .map(|path| fs::read(path).unwrap());
            let tls = TlsConnector::builder()
                .add_root_certificate(Certificate::from_pem(&root).unwrap())
                .identity(native_tls::Identity::from_pkcs8(&certificate, &key).unwrap())
                .build();
            let url = cluster.url().replace("127.0.0.1", host) + "?sslmode=require";
            Client::connect(&url, MakeTlsConnector::new(tls.unwrap())).is_ok()
        };
        assert!(connects("localhost", ca, "postgres"));
        assert!(!connects("localhost", &certificates.other_ca, "postgres"));
        assert!(!connects("127.0.0.1", ca, "postgres"));
        assert!(!connects("localhost", ca, "unknown_user"));
    }
}

#[test]
fn captured_log_lines_are_filtered_by_marker() {
    let logs = logs::capture();
    log::warn!("harness-marker one");
    log::warn!("something else");
    let lines = logs.find_lines("harness-marker");
    assert_eq!(lines.len(), 1);
    assert_eq!(lines[0].text, "harness-marker one");
    assert_eq!(lines[0].level, log::Level::Warn);
}

#[test]
fn subprocess_has_separate_environment_and_resource_counts() {
    run_in_subprocess(
        |child| _ = child.env("HARNESS_MARKER", "set"),
        || {
            assert_eq!(env::var("HARNESS_MARKER").unwrap(), "set");
            let threads = process::thread_count();
            let descriptors = process::descriptor_count();
            let resident = process::resident_bytes();

            let (_keep_waiting, signal) = mpsc::channel::<()>();
            thread::spawn(move || signal.recv());
            let _file = File::open("/dev/null").unwrap();
            let _memory = hint::black_box(vec![1_u8; 32 << 20]);

            assert_eq!(process::thread_count(), threads + 1);
            assert_eq!(process::descriptor_count(), descriptors + 1);
            assert!(process::resident_bytes() > resident + (30 << 20));
            assert!(process::peak_resident_bytes() > resident + (30 << 20));
        },
    );
}

#[test]
#[should_panic(expected = "failed in the subprocess")]
fn subprocess_failure_fails_parent_test() {
    // The child exits instead of panicking, because a panic would satisfy `should_panic` there.
    run_in_subprocess(|_| {}, || std::process::exit(1));
}

#[test]
#[should_panic(expected = "matches no test that calls `run_in_subprocess`")]
fn run_in_subprocess_panics_if_thread_name_matches_no_test() {
    let builder = thread::Builder::new().name("no_such_test".to_owned());
    let handle = builder.spawn(|| run_in_subprocess(|_| {}, || {})).unwrap();
    if let Err(payload) = handle.join() {
        std::panic::resume_unwind(payload);
    }
}
