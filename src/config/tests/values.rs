//! Tests of value parsing and of the errors for invalid values.

use std::time::Duration;

use postgres::config::ChannelBinding;

use super::{TestEnvironment, get_password};
use crate::config::{AuthMethod, HostAddress, Login, PoolMode, SslMode, TargetSessionAttrs};

#[test]
fn hosts_are_paired_with_ports() {
    let environment = TestEnvironment::new().with_variable("PGUSER", "u");
    for (text, target) in [
        ("host=a,b port=1", "u@a:1,b:1/u"),
        ("postgres://a,[::1]:2,c:3/d", "u@a:5432,[::1]:2,c:3/d"),
        ("host=fe80::1%eth0", "u@[fe80::1%eth0]:5432/u"),
        ("host=/srv/pg/ port=7", "u@/srv/pg/.s.PGSQL.7/u"),
        ("host=a, hostaddr=,192.0.2.1", "u@a:5432,192.0.2.1:5432/u"),
    ] {
        assert_eq!(environment.config(text).to_string(), target);
    }
    let address = HostAddress::Tcp { name: "db".into(), hostaddr: Some([192, 0, 2, 1].into()) };
    let config = environment.config("host=db hostaddr=192.0.2.1");
    assert_eq!(config.hosts[0].address, address);
}

#[test]
fn unescaped_at_sign_is_accepted_when_unambiguous() {
    let environment = TestEnvironment::new();
    for (text, user, secret) in [
        ("postgres://a@b:c@d@db", "a@b", "c@d"),
        ("postgres://db:5432?user=a@b&password=c@d", "a@b", "c@d"),
        ("postgres://a:c?d@db?application_name=e@f", "a", "c?d"),
        ("postgres://a@db?password=Yw==", "a", "Yw=="),
        ("export DATABASE_URL='postgres://a:c@db'\r\n", "a", "c"),
        ("host=db user=a password=c\\ ", "a", "c "),
    ] {
        let config = environment.config(text);
        assert_eq!(config.to_string(), format!("{user}@db:5432/{user}"));
        assert_eq!(get_password(&config).unwrap(), secret);
    }
}

#[test]
fn invalid_key_or_value_is_named_in_error() {
    let environment = TestEnvironment::new();
    for (text, cause) in [
        ("hots=db", "unknown key `hots`"),
        ("postgres://a:b@db?hots=db", "unknown key `hots`"),
        ("password=x hots=db", "the key after `password` is unknown"),
        ("Host=db", "unknown key `Host`; use `host`"),
        ("port=65536", "`port` must be a number from 1 to 65535, not"),
        ("host=db:5432", "with no user or port"),
        ("host=@abstract", "abstract socket"),
        ("hostaddr=db", "`hostaddr` must be a numeric IP address"),
        ("host=a,b,c port=1,2", "`port` has length 2, but"),
        ("host=a hostaddr=::1,::2", "`host` has length 1, but"),
        ("postgres://[::1/shop", "an IPv6 `host` must have the form"),
        ("connect_timeout=5s", "without a unit, not `5s`"),
        ("sslmode=", "`sslmode` must be one of disable, allow"),
        ("password=${PASSWORD}", "`password` contains an unexpanded `${...}`"),
        ("$DATABASE_URL", "unexpanded `$` variable"),
        ("postgres://db/a&sslmode=require", "must follow a `?`"),
        ("postgres://db?password=a?sslmode=require", "a second `=`"),
        ("postgres://db/%ff", "`dbname` contains a `%`"),
        ("postgres://a:%00@db", "`password` contains a NUL byte"),
        ("user=a\0", "NUL byte"),
        (&" ".repeat(65_537), "longer than 64 kB"),
        ("require_auth=md5,!none", "cannot mix"),
        ("require_auth=scram", "not `scram`"),
        ("require_auth=gss", "allows no supported method"),
        ("sslrootcert=system sslmode=require", "requires `sslmode=verify"),
        ("sslnegotiation=direct", "requires `sslmode=require`"),
        ("ssl_max_protocol_version=TLSv1.1", "is below"),
    ] {
        environment.assert_rejects(text, cause);
    }
}

#[test]
fn timeouts_and_keepalives_use_libpq_units() {
    let environment = TestEnvironment::new();
    let config = environment
        .config("connect_timeout=3 tcp_user_timeout=1500 keepalives_idle=30 keepalives_count=0");
    assert_eq!(config.connect_timeout, Some(Duration::from_secs(3)));
    assert_eq!(config.tcp_user_timeout, Some(Duration::from_millis(1500)));
    let keepalive = config.keepalive.unwrap();
    assert_eq!((keepalive.idle.as_secs(), keepalive.count), (30, 6));
    assert_eq!(config.connect_timeout(Duration::ZERO).connect_timeout, None);

    let config = environment.config("connect_timeout=0 tcp_user_timeout=0 keepalives=0");
    assert_eq!((config.connect_timeout, config.keepalive), (None, None));
    assert_eq!(config.tcp_user_timeout, Some(Duration::ZERO));
}

#[test]
fn enum_parameters_parse_to_variants() {
    let environment = TestEnvironment::new();
    let config = environment.config(
        "target_session_attrs=prefer-standby load_balance_hosts=random channel_binding=require \
         sslnegotiation=direct sslrootcert=system fallback_application_name=fallback",
    );
    assert_eq!(config.target_session_attrs, TargetSessionAttrs::PreferStandby);
    assert_eq!(config.target_session_attrs.to_string(), "prefer-standby");
    assert_eq!(config.channel_binding, ChannelBinding::Require);
    assert_eq!(config.tls.mode, SslMode::VerifyFull);
    assert!(config.load_balance_hosts && config.tls.direct);
    assert_eq!(config.application_name.unwrap(), "fallback");

    for (text, mode) in [
        ("pgbouncer=true", PoolMode::Transaction),
        ("pgbouncer=false", PoolMode::Detect),
        ("pool_mode=statement", PoolMode::Transaction),
        ("pool_mode=session pgbouncer=true", PoolMode::Session),
    ] {
        assert_eq!(environment.config(text).pool_mode, mode);
    }
}

#[test]
fn ssl_true_does_not_weaken_verifying_mode() {
    let config = TestEnvironment::new().config("postgres://db?sslmode=verify-full&ssl=true");
    assert_eq!(config.tls.mode, SslMode::VerifyFull);
}

#[test]
fn require_auth_lists_allowed_or_forbidden_methods() {
    use AuthMethod::{Md5, None, Password, ScramSha256};
    let environment = TestEnvironment::new();
    for (list, expected) in [
        ("", "none password md5 scram-sha-256"),
        ("scram-sha-256", "scram-sha-256"),
        ("md5,gss,none", "none md5"),
        ("!password,!md5", "none scram-sha-256"),
        ("!none", "password md5 scram-sha-256"),
    ] {
        let methods = environment.config(&format!("require_auth={list}")).require_auth;
        let allowed: Vec<String> = [None, Password, Md5, ScramSha256]
            .iter()
            .filter(|&&method| methods.allows(method))
            .map(AuthMethod::to_string)
            .collect();
        assert_eq!(allowed.join(" "), expected);
    }
}

#[test]
fn statement_timeout_is_rounded_up_and_clamped() {
    let config = TestEnvironment::new().config("");
    for (timeout, milliseconds) in [
        (Duration::ZERO, "0"),
        (Duration::from_nanos(1), "1"),
        (Duration::from_secs(2), "2000"),
        (Duration::MAX, "2147483647"),
    ] {
        let settings = config.clone().statement_timeout(timeout).settings;
        assert_eq!(settings, [("statement_timeout".into(), milliseconds.into())]);
    }
}

#[test]
fn before_connect_reads_target_and_changes_credentials() {
    let config = TestEnvironment::new().config("host=/srv/pg port=7 user=app");
    let config = config.before_connect(|login| {
        login.set_password(format!("{}:{}:{}", login.host(), login.port(), login.user()));
        login.set_user("rotated");
        Ok(())
    });
    let mut login = Login::new(&config.hosts[0], &config.user);
    config.before_connect.unwrap()(&mut login).unwrap();
    assert_eq!(login.user, "rotated");
    assert_eq!(login.password.unwrap(), b"/srv/pg:7:app");
}
