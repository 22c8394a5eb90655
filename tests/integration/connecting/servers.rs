//! Two shared servers that no test modifies, with a role for each authentication method.

use std::sync::LazyLock;

use test_support::{Certificates, Cluster};

/// The password of every role that has one.
pub const PASSWORD: &str = "open-sesame";

const ROLES: &str = "
    CREATE ROLE tls_only LOGIN;
    CREATE ROLE plain_only LOGIN;
    CREATE ROLE by_certificate LOGIN;
    CREATE ROLE by_scram LOGIN PASSWORD 'open-sesame';
    CREATE ROLE by_password LOGIN PASSWORD 'open-sesame';
    SET password_encryption = md5;
    CREATE ROLE by_md5 LOGIN PASSWORD 'open-sesame'";

const RULES: &str = "
    hostssl all tls_only all trust
    hostnossl all plain_only all trust
    host all tls_only,plain_only all reject
    host all by_password all password
    host all by_md5 all md5";

/// A server without TLS.
pub static PLAIN: LazyLock<Cluster> =
    LazyLock::new(|| with_roles(Cluster::builder().add_hba_rule(RULES).start()));

/// A server with TLS and a certificate for `localhost`.
pub static SECURE: LazyLock<Cluster> = LazyLock::new(|| {
    let Certificates { ca, server, .. } = &*CERTIFICATES;
    let builder = Cluster::builder()
        .set("listen_addresses", "localhost")
        .tls(&server.certificate_path, &server.key_path)
        .client_ca(&ca.certificate_path)
        .add_hba_rule(RULES)
        .add_hba_rule("hostssl all by_certificate all cert")
        .add_hba_rule("host all postgres ::1/128 trust");
    with_roles(builder.start())
});

pub static CERTIFICATES: LazyLock<Certificates> =
    LazyLock::new(|| Certificates::generate_in(PLAIN.socket_directory()));

fn with_roles(cluster: Cluster) -> Cluster {
    cluster.connect_admin().batch_execute(ROLES).unwrap();
    cluster
}

/// A connection string for the superuser over TCP. Parameters in `overrides` take precedence.
pub fn tcp_connection_string(cluster: &Cluster, overrides: &str) -> String {
    let port = cluster.port();
    format!(
        "host=localhost hostaddr=127.0.0.1 port={port} user=postgres dbname=postgres {overrides}"
    )
}

/// A connection string for the superuser over the Unix socket.
pub fn unix_connection_string(cluster: &Cluster, overrides: &str) -> String {
    tcp_connection_string(
        cluster,
        &format!("host={} hostaddr='' {overrides}", cluster.socket_directory().display()),
    )
}

/// The parameters that connect to [`SECURE`] with `sslmode=verify-full`.
pub fn verify_full_parameters() -> String {
    format!("sslmode=verify-full sslrootcert={}", CERTIFICATES.ca.certificate_path.display())
}
