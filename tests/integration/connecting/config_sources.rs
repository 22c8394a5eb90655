//! The `PG*` variables, the password file, the service file and the files in the home directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use millpond::{Db, ErrorKind};
use tempfile::TempDir;

use super::servers::{CERTIFICATES, PASSWORD, PLAIN, SECURE, tcp_connection_string};
use super::{
    assert_permanent_connect_error, get_current_user, get_setting, open, open_unpooled,
    parse_config,
};
use crate::assertions::assert_error_contains;
use test_support::{Cluster, logs, run_in_subprocess};

/// Sets the `PG*` variables of `child` for `cluster`, and `HOME` to a new directory, which is
/// returned.
fn set_child_environment<'a>(
    child: &'a mut Command,
    cluster: &Cluster,
) -> (&'a mut Command, PathBuf) {
    let home = TempDir::new_in(cluster.socket_directory()).unwrap().keep();
    child.env("HOME", &home).env("PGHOST", "127.0.0.1").env("PGPORT", cluster.port().to_string());
    (child.env("PGDATABASE", "postgres").env("PGUSER", "postgres"), home)
}

fn write_private(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn environment_variables_apply_unless_connection_string_overrides_them() {
    run_in_subprocess(
        |child| {
            set_child_environment(child, &PLAIN).0.envs([
                ("PGUSER", "by_scram"),
                ("PGPASSWORD", PASSWORD),
                ("PGAPPNAME", "from a variable"),
                ("PGOPTIONS", "-c work_mem=7MB"),
                ("PGTZ", "Asia/Tokyo"),
                ("PGDATESTYLE", "German"),
            ]);
        },
        || {
            let db = open("");
            db.conn().unwrap().batch_execute("SET work_mem = '1MB'; SET TIME ZONE 'UTC'").unwrap();
            assert_eq!(get_current_user(&db), "by_scram");
            assert_eq!(
                ["application_name", "work_mem", "TimeZone", "DateStyle"]
                    .map(|name| get_setting(&db, name)),
                ["from a variable", "7MB", "Asia/Tokyo", "German, DMY"]
            );
            assert_eq!(get_current_user(&open("user=by_md5")), "by_md5");
            assert_permanent_connect_error(&open("postgres://:wrong@"), &["authentication failed"]);
        },
    );
}

#[test]
fn default_files_are_read_from_home_directory() {
    run_in_subprocess(
        |child| {
            let (child, home) = set_child_environment(child, &SECURE);
            child.env("PGHOST", "localhost").env("PGSSLMODE", "verify-full");
            let client = CERTIFICATES.issue_client("by_certificate");
            for (name, source) in [
                ("root.crt", &CERTIFICATES.ca.certificate_path),
                ("postgresql.crt", &client.certificate_path),
                ("postgresql.key", &client.key_path),
            ] {
                write_private(&home.join(".postgresql").join(name), fs::read(source).unwrap());
            }
            write_private(&home.join(".pgpass"), format!("localhost:*:*:by_md5:{PASSWORD}\n"));
            write_private(&home.join(".pg_service.conf"), "[shop]\nuser=by_md5\n");
        },
        || {
            assert_eq!(get_current_user(&open("service=shop")), "by_md5");
            assert_eq!(get_current_user(&open("user=by_certificate")), "by_certificate");
            assert_permanent_connect_error(&open("host=127.0.0.1"), &["certificate"]);
        },
    );
}

#[test]
fn service_overrides_environment_but_not_connection_string() {
    run_in_subprocess(
        |child| {
            let (child, home) = set_child_environment(child, &PLAIN);
            let (services, passwords) = (home.join("services"), home.join("passwords"));
            write_private(&services, "[shop]\nuser=by_scram\napplication_name=till\n");
            write_private(&passwords, format!("*:*:*:*:{PASSWORD}\n"));
            child.env("PGSERVICEFILE", services).env("PGPASSFILE", passwords);
            child.env("PGSERVICE", "shop");
        },
        || {
            assert_eq!(get_current_user(&open("")), "by_scram");
            let db = open("user=by_md5");
            assert_eq!(
                [get_current_user(&db), get_setting(&db, "application_name")],
                ["by_md5", "till"]
            );
            assert_error_contains(Db::open("service=missing"), ErrorKind::Config, &["missing"]);
        },
    );
}

#[test]
fn system_roots_are_trusted_only_on_request() {
    run_in_subprocess(
        |child| {
            set_child_environment(child, &SECURE)
                .0
                .env("PGHOST", "localhost")
                .env("SSL_CERT_FILE", &CERTIFICATES.ca.certificate_path)
                .env("OTHER_CA", &CERTIFICATES.other_ca.certificate_path);
        },
        || {
            open("sslrootcert=system").ping().unwrap();
            assert_permanent_connect_error(
                &open("sslrootcert=system host=127.0.0.1"),
                &["mismatch"],
            );
            assert_error_contains(
                open("sslmode=verify-full").ping(),
                ErrorKind::Config,
                &["sslrootcert"],
            );

            let other = std::env::var("OTHER_CA").unwrap();
            let db = open(&format!("sslmode=verify-full sslrootcert={other}"));
            assert_permanent_connect_error(&db, &["certificate verify failed"]);
        },
    );
}

#[test]
fn password_file_is_read_per_connection_unless_readable_by_others() {
    let logs = logs::capture();
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("passwords");
    let db = open_unpooled(parse_config(&tcp_connection_string(
        &PLAIN,
        &format!("user=by_scram passfile={}", path.display()),
    )));

    write_private(&path, "*:*:*:*:outdated\n");
    assert_permanent_connect_error(&db, &["authentication failed"]);
    write_private(&path, format!("localhost:{}:postgres:by_scram:{PASSWORD}\n", PLAIN.port()));
    db.ping().unwrap();

    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    assert_permanent_connect_error(&db, &["asks for a password"]);
    let lines = logs.find_lines(path.to_str().unwrap());
    assert!(lines.iter().any(|line| line.text.contains("chmod 0600")), "{lines:?}");
}
