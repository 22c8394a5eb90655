//! What each `sslmode` checks, client certificates, and channel binding.

use std::fs;
use std::path::Path;

use millpond::native_tls::{Certificate, TlsConnector};
use millpond::{Db, ErrorKind};
use openssl::symm::Cipher;

use super::servers::{
    CERTIFICATES, PASSWORD, PLAIN, SECURE, tcp_connection_string, unix_connection_string,
    verify_full_parameters,
};
use super::{assert_permanent_connect_error, get_current_user, open, open_unpooled, parse_config};
use crate::assertions::assert_error_contains;
use test_support::{Cluster, FaultProxy, Identity};

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

const TRANSPORT: &str = "SELECT CASE WHEN ssl THEN 'tls' ELSE 'plain' END FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

/// Returns `tls` or `plain`, or `-` if connecting fails.
fn get_transport(db: &Db) -> String {
    db.query_scalar(TRANSPORT, &[]).unwrap_or_else(|error| {
        assert!(matches!(error.kind(), ErrorKind::Connect | ErrorKind::Config), "{error}");
        "-".to_owned()
    })
}

/// Asserts that each of `MODES` gives the `expected` transport, in both millpond and psql.
#[track_caller]
fn assert_modes(cluster: &Cluster, parameters: &str, expected: [&str; 6]) {
    let connection_strings =
        MODES.map(|mode| tcp_connection_string(cluster, &format!("{parameters} sslmode={mode}")));
    assert_eq!(
        connection_strings
            .each_ref()
            .map(|connection_string| get_transport(&open(connection_string))),
        expected
    );
    let in_psql = connection_strings.map(|connection_string| {
        Cluster::run_psql(&connection_string, TRANSPORT).unwrap_or("-".into())
    });
    assert_eq!(in_psql, expected, "psql differs");
}

fn root_certificate_parameter(authority: &Identity) -> String {
    format!("sslrootcert={}", authority.certificate_path.display())
}

#[test]
fn every_mode_connects_with_matching_authority_and_host() {
    assert_modes(
        &SECURE,
        &root_certificate_parameter(&CERTIFICATES.ca),
        ["plain", "plain", "tls", "tls", "tls", "tls"],
    );
}

#[test]
fn missing_root_certificate_fails_only_verify_modes() {
    assert_modes(&SECURE, "", ["plain", "plain", "tls", "tls", "-", "-"]);
}

#[test]
fn wrong_authority_prevents_tls_in_every_mode() {
    let parameters = root_certificate_parameter(&CERTIFICATES.other_ca);
    assert_modes(&SECURE, &parameters, ["plain", "plain", "plain", "-", "-", "-"]);
    for parameters in [parameters.as_str(), "sslrootcert=system"] {
        let db =
            open(&tcp_connection_string(&SECURE, &format!("{parameters} sslmode=verify-full")));
        assert_permanent_connect_error(&db, &["TLS handshake", "certificate verify failed"]);
    }
}

#[test]
fn host_name_mismatch_fails_only_verify_full() {
    let parameters = format!("{} host=127.0.0.1", verify_full_parameters());
    assert_modes(&SECURE, &parameters, ["plain", "plain", "tls", "tls", "tls", "-"]);
    for host in ["127.0.0.1", "''", "other.invalid"] {
        assert_permanent_connect_error(
            &open(&tcp_connection_string(&SECURE, &format!("{parameters} host={host}"))),
            &["mismatch"],
        );
    }
}

#[test]
fn allow_uses_tls_when_server_requires_it() {
    let parameters = format!("{} user=tls_only", verify_full_parameters());
    assert_modes(&SECURE, &parameters, ["-", "tls", "tls", "tls", "tls", "tls"]);
}

#[test]
fn prefer_uses_plaintext_when_server_rejects_tls() {
    let parameters = format!("{} user=plain_only", verify_full_parameters());
    assert_modes(&SECURE, &parameters, ["plain", "plain", "plain", "-", "-", "-"]);
}

#[test]
fn server_without_tls_fails_require_and_verify_modes() {
    assert_modes(&PLAIN, &verify_full_parameters(), ["plain", "plain", "plain", "-", "-", "-"]);
    assert_permanent_connect_error(
        &open(&tcp_connection_string(&PLAIN, "sslmode=require")),
        &["does not offer TLS"],
    );
}

#[test]
fn prefer_reports_both_causes_when_both_attempts_fail() {
    let parameters =
        format!("{} user=tls_only", root_certificate_parameter(&CERTIFICATES.other_ca));
    assert_permanent_connect_error(
        &open(&tcp_connection_string(&SECURE, &parameters)),
        &["pg_hba.conf", "verify failed"],
    );
}

#[test]
fn nonexistent_sslrootcert_is_config_error() {
    for mode in &MODES[2..] {
        let db = open(&tcp_connection_string(
            &SECURE,
            &format!("sslmode={mode} sslrootcert=missing.crt"),
        ));
        assert_error_contains(db.ping(), ErrorKind::Config, &["sslrootcert", "missing.crt"]);
    }
}

#[test]
fn any_root_in_bundle_is_trusted_and_bundle_is_reloaded() {
    let [valid, other] =
        [&CERTIFICATES.ca, &CERTIFICATES.other_ca].map(|ca| ca.certificate.to_pem().unwrap());
    let bundle = CERTIFICATES.write_file(&other);
    let parameters = format!("sslmode=verify-full sslrootcert={}", bundle.display());
    let db = open_unpooled(parse_config(&tcp_connection_string(&SECURE, &parameters)));
    assert_eq!(get_transport(&db), "-");

    fs::write(&bundle, [&other[..], b"# The next one\n", &valid, &other].concat()).unwrap();
    assert_eq!(get_transport(&db), "tls");
}

#[test]
fn protocol_version_bounds_are_applied() {
    for (key, version) in [("max", "TLSv1.2"), ("min", "TLSv1.3")] {
        let db =
            open(&tcp_connection_string(&SECURE, &format!("ssl_{key}_protocol_version={version}")));
        let sql = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        assert_eq!(db.query_scalar::<String>(sql, &[]).unwrap(), version);
    }
}

#[test]
fn sni_is_sent_unless_sslsni_is_off() {
    let proxy = FaultProxy::start(SECURE.port());
    for (sni, is_sent) in [(1, true), (0, false)] {
        proxy.start_recording();
        let parameters = format!("{} port={} sslsni={sni}", verify_full_parameters(), proxy.port());
        open(&tcp_connection_string(&SECURE, &parameters)).ping().unwrap();
        assert_eq!(String::from_utf8_lossy(&proxy.recorded_bytes()).contains("localhost"), is_sent);
    }
}

#[test]
fn direct_negotiation_succeeds_only_on_supporting_server() {
    let sql = "SELECT current_setting('server_version_num')::int >= 170000";
    let is_supported: bool = SECURE.connect_admin().query_one(sql, &[]).unwrap().get(0);
    let db = open(&tcp_connection_string(
        &SECURE,
        &format!("{} sslnegotiation=direct", verify_full_parameters()),
    ));
    if is_supported {
        assert_eq!(get_transport(&db), "tls");
    } else {
        assert_error_contains(db.ping(), ErrorKind::Connect, &["sslnegotiation=direct", "17"]);
    }
}

fn open_with_certificate(certificate: &Path, overrides: &str) -> Db {
    let parameters = format!(
        "{} user=by_certificate sslcert={}",
        verify_full_parameters(),
        certificate.display()
    );
    open(&tcp_connection_string(&SECURE, &format!("{parameters} {overrides}")))
}

fn write_key_file(contents: &[u8]) -> String {
    format!("sslkey={}", CERTIFICATES.write_file(contents).display())
}

#[test]
fn client_key_authenticates_in_every_format() {
    let (ec, rsa) = (
        CERTIFICATES.issue_client("by_certificate"),
        CERTIFICATES.issue_rsa_client("by_certificate"),
    );
    let (sec1, pkcs1) = (ec.key.ec_key().unwrap(), rsa.key.rsa().unwrap());
    let (cipher, passphrase) = (Cipher::aes_256_cbc(), PASSWORD.as_bytes());
    let formats = [
        ("PKCS#8", &ec, ec.key.private_key_to_pem_pkcs8()),
        ("PKCS#8 DER", &rsa, rsa.key.private_key_to_pkcs8()),
        ("PKCS#8 encrypted", &rsa, rsa.key.private_key_to_pem_pkcs8_passphrase(cipher, passphrase)),
        ("PKCS#8 encrypted DER", &ec, ec.key.private_key_to_pkcs8_passphrase(cipher, passphrase)),
        ("PKCS#1", &rsa, pkcs1.private_key_to_pem()),
        ("PKCS#1 DER", &rsa, pkcs1.private_key_to_der()),
        ("PKCS#1 encrypted", &rsa, pkcs1.private_key_to_pem_passphrase(cipher, passphrase)),
        ("SEC1", &ec, sec1.private_key_to_pem()),
        ("SEC1 DER", &ec, sec1.private_key_to_der()),
        ("SEC1 encrypted", &ec, sec1.private_key_to_pem_passphrase(cipher, passphrase)),
    ];
    for (format, client, key) in formats {
        let parameters = format!("{} sslpassword={PASSWORD}", write_key_file(&key.unwrap()));
        open_with_certificate(&client.certificate_path, &parameters).ping().expect(format);
    }

    let both = [ec.certificate.to_pem().unwrap(), sec1.private_key_to_pem().unwrap()].concat();
    assert_eq!(
        get_current_user(&open_with_certificate(&CERTIFICATES.write_file(&both), "")),
        "by_certificate"
    );
}

#[test]
fn client_certificate_failure_reports_cause() {
    let (client, other_client) =
        (CERTIFICATES.issue_client("by_certificate"), CERTIFICATES.issue_client("other"));
    let open_as = |identity: &Identity, overrides: &str| {
        let parameters = format!("sslkey={} {overrides}", identity.key_path.display());
        open_with_certificate(&identity.certificate_path, &parameters)
    };
    assert_permanent_connect_error(
        &open_as(&other_client, ""),
        &["certificate authentication failed"],
    );
    assert_permanent_connect_error(
        &open_as(&client, "sslcertmode=disable"),
        &["valid client certificate"],
    );
    for version in ["TLSv1.2", "TLSv1.3"] {
        let db = open_as(&CERTIFICATES.other_ca, &format!("ssl_max_protocol_version={version}"));
        assert_permanent_connect_error(&db, &["unknown ca"]);
    }

    let encrypted_key =
        client.key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_256_cbc(), b"right");
    let encrypted_key = write_key_file(&encrypted_key.unwrap());
    for password in ["", "sslpassword=wrong"] {
        let db = open_as(&client, &format!("{encrypted_key} {password}"));
        assert_error_contains(db.ping(), ErrorKind::Config, &["sslpassword"]);
    }
}

#[test]
fn required_channel_binding_needs_tls_and_scram() {
    let binding = format!("user=by_scram password={PASSWORD} channel_binding=require");
    for mode in ["prefer", "require"] {
        assert_eq!(
            get_transport(&open(&tcp_connection_string(
                &SECURE,
                &format!("{binding} sslmode={mode}")
            ))),
            "tls"
        );
    }
    let unbound = [
        tcp_connection_string(&PLAIN, &binding),
        unix_connection_string(&SECURE, &binding),
        tcp_connection_string(&SECURE, &format!("{binding} sslmode=disable")),
        tcp_connection_string(&SECURE, &format!("{binding} user=by_md5")),
        tcp_connection_string(&SECURE, &format!("{binding} user=by_password")),
        tcp_connection_string(&SECURE, &format!("{binding} user=postgres")),
    ];
    for connection_string in unbound {
        assert_permanent_connect_error(&open(&connection_string), &["channel binding"]);
        assert_eq!(Cluster::run_psql(&connection_string, TRANSPORT), None);
    }
    let db = open(&tcp_connection_string(&SECURE, &format!("{binding} channel_binding=disable")));
    assert_eq!(get_transport(&db), "tls");
}

#[test]
fn custom_connector_controls_trust_and_requires_tls() {
    let open_with_connector = |cluster: &Cluster, parameters: &str, authority: &Identity| {
        let root = Certificate::from_der(&authority.certificate.to_der().unwrap()).unwrap();
        let connector = TlsConnector::builder().add_root_certificate(root).build().unwrap();
        Db::open_with(
            parse_config(&tcp_connection_string(cluster, parameters)).tls_connector(connector),
        )
        .unwrap()
    };
    let (valid, other) = (&CERTIFICATES.ca, &CERTIFICATES.other_ca);
    assert_eq!(
        get_transport(&open_with_connector(&SECURE, &root_certificate_parameter(other), valid)),
        "tls"
    );
    assert_eq!(get_transport(&open_with_connector(&SECURE, "sslmode=disable", valid)), "plain");
    assert_permanent_connect_error(
        &open_with_connector(&SECURE, &root_certificate_parameter(valid), other),
        &["verify failed"],
    );
    assert_permanent_connect_error(
        &open_with_connector(&SECURE, "host=127.0.0.1", valid),
        &["mismatch"],
    );
    assert_permanent_connect_error(
        &open_with_connector(&PLAIN, "", valid),
        &["does not offer TLS"],
    );
}
