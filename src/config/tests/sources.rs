//! Tests of precedence: connection string, service file, environment variables, defaults.

use std::time::Duration;

use super::{TestEnvironment, encode_variants, get_password};
use crate::config::{HostAddress, Keepalive, PoolMode, Reset, SslMode, hosts};

#[test]
fn empty_string_gives_defaults() {
    let config = TestEnvironment::new().config("");
    assert!(matches!(&config.hosts[..], [host] if host.is_default_socket() && host.port == 5432));
    assert_eq!(config.user, whoami::username().unwrap());
    assert_eq!((get_password(&config), config.dbname), (None, None));
    assert_eq!(config.connect_timeout, Some(Duration::from_secs(10)));
    let keepalive =
        Keepalive { idle: Duration::from_secs(60), interval: Duration::from_secs(10), count: 6 };
    assert_eq!(config.keepalive, Some(keepalive));
    assert_eq!(config.tcp_user_timeout, None);
    assert_eq!(config.tls.mode, SslMode::Prefer);
    assert_eq!(config.pool_mode, PoolMode::Detect);
    assert_eq!(config.reset, Reset::WhenChanged);
    assert_eq!(config.statement_cache_capacity, 256);
    assert_eq!(config.cancel_grace, Duration::from_millis(250));
    assert_eq!(config.slow_statement, Duration::from_secs(1));
}

#[test]
fn default_socket_prefers_existing_socket_then_existing_directory() {
    let environment = TestEnvironment::new();
    environment.write("second/other", "");
    let existing = environment.write("third/.s.PGSQL.5432", "");
    let directories = ["~/first", "~/second", "~/third"].map(|path| environment.expand(path));
    let socket =
        |port| hosts::find_default_socket(directories.each_ref().map(String::as_str), port);
    assert_eq!(socket(5432), existing);
    assert!(socket(5433).ends_with("second/.s.PGSQL.5433"));
}

#[test]
fn string_overrides_service_file_which_overrides_variables() {
    let environment = TestEnvironment::new()
        .with_variable("PGSERVICE", "shop")
        .with_variable("PGUSER", "variable")
        .with_variable("PGHOST", "variable")
        .with_variable("PGDATABASE", "variable");
    environment.write(".pg_service.conf", "[shop]\nuser=service\nhost=service\n");
    for text in ["user=string", "postgres://string@"] {
        let config = environment.config(text);
        assert_eq!(config.to_string(), "string@service:5432/variable");
    }
}

#[test]
fn empty_value_overrides_variable_and_empty_variable_is_unset() {
    let environment =
        TestEnvironment::new().with_variable("PGHOST", "db").with_variable("PGSSLMODE", "");
    let config = environment.config("host=''");
    assert!(matches!(config.hosts[0].address, HostAddress::Unix(_)));
    assert_eq!(config.tls.mode, SslMode::Prefer);
}

#[test]
fn invalid_value_names_its_source_unless_overridden() {
    let environment = TestEnvironment::new().with_variable("PGPORT", "${PORT}");
    environment.assert_rejects("", "`port` (from PGPORT) contains an unexpanded `${...}` variable");
    assert_eq!(environment.config("port=1").hosts[0].port, 1);
}

#[test]
fn pgrequiressl_applies_only_without_sslmode() {
    let environment = TestEnvironment::new().with_variable("PGREQUIRESSL", "1");
    assert_eq!(environment.config("").tls.mode, SslMode::Require);
    let environment = environment.with_variable("PGSSLMODE", "disable");
    assert_eq!(environment.config("").tls.mode, SslMode::Disable);
}

#[test]
fn pgtz_setting_precedes_builder_settings() {
    let environment = TestEnvironment::new()
        .with_variable("PGTZ", "Asia/Tokyo")
        .with_variable("PGGEQO", "DEFAULT");
    let config = environment.config("").setting("work_mem", "8MB");
    let expected = [("TimeZone", "Asia/Tokyo"), ("work_mem", "8MB")];
    assert_eq!(config.settings, expected.map(|(k, v)| (k.into(), v.into())));
}

#[test]
fn unsupported_parameter_is_rejected_from_every_source() {
    let environment = TestEnvironment::new();
    for pair in [
        "sslcrl=list.pem",
        "sslcrldir=lists",
        "gssencmode=require",
        "requirepeer=postgres",
        "replication=database",
        "min_protocol_version=3.2",
        "oauth_issuer=https://login.example.com",
        "sslcertmode=require",
    ] {
        environment.assert_rejects(pair, "not supported");
        environment.write(".pg_service.conf", format!("[shop]\n{pair}"));
        environment.assert_rejects("service=shop", "(from the service file)");
    }
    for (name, value) in
        [("PGSSLCRL", "list.pem"), ("PGGSSENCMODE", "require"), ("PGREQUIREPEER", "postgres")]
    {
        TestEnvironment::new().with_variable(name, value).assert_rejects("", name);
    }
    environment.config("gssencmode=prefer replication=off client_encoding=LATIN1 sslcompression=1");
}

const SERVICES: &str = "[other]\nnonsense\n\n\
                        # The shop\n[shop]\nhost=db\n  user = app\nuser=second\npassword=a=b #ü\n\
                        [shop2]\ndbname=wrong\n";

#[test]
fn service_section_keeps_first_values_in_any_encoding() {
    let environment = TestEnvironment::new();
    for file in encode_variants(SERVICES).into_iter().chain([SERVICES.into()]) {
        environment.write(".pg_service.conf", file);
        let config = environment.config("service=shop");
        assert_eq!(config.to_string(), "app@db:5432/app");
        assert_eq!(get_password(&config).unwrap(), "a=b #ü");
    }
}

#[test]
fn system_service_file_is_fallback_for_user_file() {
    let environment = TestEnvironment::new().with_variable("PGSERVICEFILE", "~/named");
    environment.assert_rejects("service=a", "named: No such file");
    environment.write("named", "[a]\nport=1");
    environment.write("etc/pg_service.conf", "[a]\ndbname=x\n[b]\nport=2");
    let config = environment.config("service=a");
    assert_eq!((config.hosts[0].port, config.dbname), (1, None));
    assert_eq!(environment.config("service=b").hosts[0].port, 2);
    environment.assert_rejects("service=c", "service `c` is not defined in /");
}

#[test]
fn service_file_error_names_line_number() {
    let environment = TestEnvironment::new();
    environment.assert_rejects("service=shop", "service `shop` requires a service file");
    for (line, cause) in [
        (&b"hots=db"[..], "line 3: unknown key `hots`"),
        (b"host db", "line 3: expected `key=value`"),
        (b"service=other", "line 3: `service` is not allowed"),
        (b"ldap://directory/dc=shop", "line 3: LDAP"),
        (b"user=caf\xe9", "line 3: invalid UTF-8"),
        (b"user=a\0b", "contains a NUL byte, so it may be DER or UTF-16"),
        (&vec![b'#'; 5 << 20], "larger than 4 MB"),
    ] {
        environment.write(".pg_service.conf", [b"[shop]\n\n", line].concat());
        environment.assert_rejects("service=shop", cause);
    }
    let environment = environment.with_variable("PGSERVICEFILE", "~/");
    environment.assert_rejects("service=shop", "not a regular file");
}
