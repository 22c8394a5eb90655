//! Tests connectors with handshakes against an OpenSSL server over a socket pair.

use std::os::unix::net::UnixStream;
use std::thread;

use native_tls::TlsConnector;
use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::ssl::{self, AlpnError, NameType, SslAcceptor, SslMethod, SslVerifyMode};
use openssl::symm::Cipher;
use openssl::x509::{X509, X509Name};

use crate::config::tests::{TestEnvironment, assert_config_error, encode_variants};
use crate::config::{Config, SslMode};
use crate::error::Result;

/// A key and its self-signed certificate, which also serves as the root certificate.
struct TestIdentity {
    key: PKey<Private>,
    certificate: X509,
}

/// The handshake parameters that the server observed.
struct HandshakeInfo {
    certificate: Option<X509>,
    server_name: Option<String>,
    version: &'static str,
    alpn: Option<Vec<u8>>,
}

impl TestIdentity {
    fn new(name: &str) -> TestIdentity {
        let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
        TestIdentity::with_key(name, EcKey::generate(&curve).unwrap().try_into().unwrap())
    }

    fn with_key(name: &str, key: PKey<Private>) -> TestIdentity {
        let mut subject = X509Name::builder().unwrap();
        subject.append_entry_by_nid(Nid::COMMONNAME, name).unwrap();
        let subject = subject.build();
        let in_days = |days| Asn1Time::days_from_now(days).unwrap();
        let mut builder = X509::builder().unwrap();
        builder.set_subject_name(&subject).unwrap();
        builder.set_issuer_name(&subject).unwrap();
        builder.set_not_before(&in_days(0)).unwrap();
        builder.set_not_after(&in_days(1)).unwrap();
        builder.set_pubkey(&key).unwrap();
        builder.sign(&key, MessageDigest::sha256()).unwrap();
        let certificate = builder.build();
        TestIdentity { key, certificate }
    }

    fn pem(&self) -> String {
        String::from_utf8(self.certificate.to_pem().unwrap()).unwrap()
    }

    fn key_pem(&self) -> String {
        String::from_utf8(self.key.private_key_to_pem_pkcs8().unwrap()).unwrap()
    }

    /// Accepts one handshake from a client that connects to the host `name`.
    fn accept(&self, config: &Config, name: &str) -> Option<HandshakeInfo> {
        let connector = build_connector(config).unwrap();
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        acceptor.set_private_key(&self.key).unwrap();
        acceptor.set_certificate(&self.certificate).unwrap();
        acceptor.set_verify_callback(SslVerifyMode::PEER, |_, _| true);
        acceptor.set_alpn_select_callback(|_, offered| {
            ssl::select_next_proto(b"\x0apostgresql", offered).ok_or(AlpnError::NOACK)
        });
        let (client_socket, server_socket) = UnixStream::pair().unwrap();
        let server = thread::spawn(move || acceptor.build().accept(server_socket).ok());
        let _client = connector.connect(name, client_socket).ok();
        let stream = server.join().unwrap()?;
        let session = stream.ssl();
        Some(HandshakeInfo {
            certificate: session.peer_certificate(),
            server_name: session.servername(NameType::HOST_NAME).map(str::to_owned),
            version: session.version_str(),
            alpn: session.selected_alpn_protocol().map(<[u8]>::to_vec),
        })
    }
}

fn build_connector(config: &Config) -> Result<TlsConnector> {
    config.tls.connector(&config.tls.load()?)
}

#[test]
fn each_sslmode_verifies_as_libpq_does() {
    let (environment, server, other) =
        (TestEnvironment::new(), TestIdentity::new("db"), TestIdentity::new("other"));
    environment.write("bundle", other.pem() + &server.pem());
    environment.write("wrong", other.pem());
    for (text, name, connects) in [
        ("sslmode=require", "elsewhere", true),
        ("sslmode=require sslrootcert=~/wrong", "db", false),
        ("sslmode=prefer sslrootcert=~/wrong", "db", false),
        ("sslmode=verify-ca sslrootcert=~/bundle", "elsewhere", true),
        ("sslmode=verify-ca sslrootcert=~/wrong", "db", false),
        ("sslmode=verify-full sslrootcert=~/bundle", "db", true),
        ("sslmode=verify-full sslrootcert=~/bundle", "other", false),
        ("sslrootcert=system", "db", false),
    ] {
        let handshake = server.accept(&environment.config(text), name);
        assert_eq!(handshake.is_some(), connects, "{text} to {name}");
    }
}

#[test]
fn handshake_uses_sni_and_version_parameters() {
    let (environment, server) = (TestEnvironment::new(), TestIdentity::new("db"));
    let handshake = server.accept(&environment.config(""), "db").unwrap();
    assert_eq!(handshake.server_name.unwrap(), "db");
    assert_eq!(handshake.alpn.unwrap(), b"postgresql");
    assert_eq!(handshake.version, "TLSv1.3");

    let config = environment.config("sslsni=0 ssl_max_protocol_version=TLSv1.2");
    let handshake = server.accept(&config, "db").unwrap();
    assert_eq!((handshake.server_name, handshake.version), (None, "TLSv1.2"));
}

#[test]
fn client_key_loads_in_every_format() {
    let (environment, server) = (TestEnvironment::new(), TestIdentity::new("db"));
    let rsa = Rsa::generate(2048).unwrap();
    let by_rsa = TestIdentity::with_key("app", rsa.clone().try_into().unwrap());
    let by_curve = TestIdentity::new("app");
    let (key, curve) = (&by_rsa.key, by_curve.key.ec_key().unwrap());
    let (aes, passphrase) = (Cipher::aes_256_cbc(), b"sesame");
    let formats = [
        (&by_rsa, key.private_key_to_pem_pkcs8()),
        (&by_rsa, key.private_key_to_pem_pkcs8_passphrase(aes, passphrase)),
        (&by_rsa, key.private_key_to_pkcs8()),
        (&by_rsa, key.private_key_to_pkcs8_passphrase(aes, passphrase)),
        (&by_rsa, rsa.private_key_to_pem()),
        (&by_rsa, rsa.private_key_to_pem_passphrase(aes, passphrase)),
        (&by_rsa, rsa.private_key_to_der()),
        (&by_curve, curve.private_key_to_pem()),
        (&by_curve, curve.private_key_to_der()),
    ];
    // Reusing one config also verifies that rotated files are reloaded.
    let config = environment.config("sslcert=~/crt sslkey=~/key sslpassword=sesame");
    for (client, key) in formats {
        environment.write("crt", client.pem());
        environment.write("key", key.unwrap());
        let handshake = server.accept(&config, "db").unwrap();
        assert_eq!(handshake.certificate.unwrap(), client.certificate);
    }
}

#[test]
fn pem_files_load_with_any_line_ending_bom_or_leading_text() {
    let (environment, server, client) =
        (TestEnvironment::new(), TestIdentity::new("db"), TestIdentity::new("app"));
    let forms = |pem: String| {
        let with_text = format!("Bag Attributes\n    friendlyName: shop\n{pem}");
        encode_variants(&pem).into_iter().chain([with_text.into()])
    };
    let config = environment.config("sslmode=verify-full sslrootcert=~/root sslcert=~/both");
    for (root, both) in forms(server.pem()).zip(forms(client.pem() + &client.key_pem())) {
        environment.write("root", root);
        environment.write("both", both);
        let handshake = server.accept(&config, "db").unwrap();
        assert_eq!(handshake.certificate.unwrap(), client.certificate);
    }
}

#[test]
fn default_files_apply_when_present() {
    let (environment, server, client) =
        (TestEnvironment::new(), TestIdentity::new("db"), TestIdentity::new("app"));
    let config = environment.config("sslmode=verify-full");
    assert_config_error(config.tls.load(), "requires root certificates");
    environment.write(".postgresql/root.crt", server.pem());
    environment.write(".postgresql/postgresql.crt", client.pem());
    assert_config_error(config.tls.load(), "no private key found");
    environment.write(".postgresql/postgresql.key", client.key_pem());
    let handshake = server.accept(&config, "db").unwrap();
    assert_eq!(handshake.certificate.unwrap(), client.certificate);

    let anonymous = environment.config("sslcertmode=disable");
    assert_eq!(server.accept(&anonymous, "db").unwrap().certificate, None);

    environment.write(".postgresql/root.crl", "");
    assert_config_error(config.tls.load(), "root.crl, which is not supported");
}

#[test]
fn invalid_file_is_named_in_error() {
    let (environment, client) = (TestEnvironment::new(), TestIdentity::new("app"));
    let aes = Cipher::aes_256_cbc();
    let encrypted = client.key.private_key_to_pem_pkcs8_passphrase(aes, b"right");
    environment.write("crt", client.pem());
    environment.write("cut", &client.pem()[..100]);
    environment.write("locked", encrypted.unwrap());
    environment.write("foreign", TestIdentity::new("other").key_pem());
    environment.write("shared", client.key_pem());
    environment.chmod("shared", 0o644);
    for (text, cause) in [
        ("sslrootcert=~/absent", "absent: No such file"),
        ("sslrootcert=~/foreign", "contains no certificate"),
        ("sslrootcert=~/cut", "invalid PEM block"),
        ("sslcert=~/absent", "client certificate file (sslcert)"),
        ("sslcert=~/crt sslkey=~/absent", "client key file (sslkey)"),
        ("sslcert=~/crt sslkey=~/shared", "permissions (0644)"),
        ("sslcert=~/crt sslkey=~/foreign", "does not match"),
        ("sslcert=~/crt sslkey=~/locked", "requires `sslpassword`"),
        ("sslcert=~/crt sslkey=~/locked sslpassword=x", "is incorrect"),
    ] {
        assert_config_error(build_connector(&environment.config(text)), cause);
    }
}

#[test]
fn debug_output_of_loaded_files_shows_only_paths() {
    let (environment, client) = (TestEnvironment::new(), TestIdentity::new("app"));
    let path = environment.write("both", client.pem() + &client.key_pem());
    let files = environment.config("sslcert=~/both").tls.load().unwrap();
    assert_eq!(
        format!("{:?}", files.client.unwrap().key),
        format!("client key file (sslkey) {}", path.display())
    );
}

#[test]
fn clones_share_connector_while_files_are_unchanged() {
    let (environment, server) = (TestEnvironment::new(), TestIdentity::new("db"));
    let config = environment.config("");
    build_connector(&config.clone()).unwrap();
    // A cached connector that rejects the server shows whether the cache is used.
    config.tls.cache.lock().as_mut().unwrap().1 = TlsConnector::new().unwrap();
    assert!(server.accept(&config, "db").is_none());
    environment.write(".postgresql/root.crt", server.pem());
    assert!(server.accept(&config, "db").is_some());
}

#[test]
fn custom_connector_overrides_files_and_raises_only_default_sslmode() {
    let (environment, server) = (TestEnvironment::new(), TestIdentity::new("db"));
    let strict = TlsConnector::new().unwrap();
    let own = |text| environment.config(text).tls_connector(strict.clone());
    assert_eq!(own("").tls.mode, SslMode::Require);
    assert_eq!(own("sslmode=prefer").tls.mode, SslMode::Prefer);
    assert_eq!(own("sslrootcert=system").tls.mode, SslMode::VerifyFull);
    assert!(server.accept(&own("sslcert=~/absent"), "db").is_none());
}
