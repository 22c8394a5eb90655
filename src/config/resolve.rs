//! Merges the parameters from all sources in libpq's order of precedence and builds a `Config`.

use std::path::PathBuf;
use std::time::Duration;

use postgres::config::ChannelBinding;

use super::environment::Environment;
use super::parameters::Parameters;
use super::{
    AuthMethods, Config, Keepalive, PoolMode, Reset, TargetSessionAttrs, TlsSettings, hosts,
    service, syntax,
};
use crate::error::Result;

const CHANNEL_BINDINGS: &[(&str, ChannelBinding)] = &[
    ("disable", ChannelBinding::Disable),
    ("prefer", ChannelBinding::Prefer),
    ("require", ChannelBinding::Require),
];

pub(super) fn resolve(text: &str, environment: &Environment) -> Result<Config> {
    let mut parameters =
        syntax::parse(text).map_err(|error| error.context("invalid connection string"))?;
    service::apply_defaults(&mut parameters, environment)?;
    environment.apply_defaults(&mut parameters)?;
    reject_unsupported(&parameters)?;
    build(&parameters, environment)
}

fn build(parameters: &Parameters, environment: &Environment) -> Result<Config> {
    let connect_timeout = parameters.parse_number("connect_timeout")?.unwrap_or(10);
    let require_auth = parameters.get("require_auth");
    let passfile = parameters.get_string("passfile").map(PathBuf::from);
    Ok(Config {
        hosts: hosts::resolve(parameters)?,
        // A container's UID often has no user name; `Config::user` or a hook can still set one.
        user: parameters.get_string("user").or_else(|| whoami::username().ok()).unwrap_or_default(),
        dbname: parameters.get_string("dbname"),
        options: parameters.get_string("options"),
        application_name: parameters
            .get_string("application_name")
            .or_else(|| parameters.get_string("fallback_application_name")),
        connect_timeout: (connect_timeout > 0).then(|| seconds(connect_timeout)),
        keepalive: resolve_keepalive(parameters)?,
        tcp_user_timeout: parameters
            .parse_number("tcp_user_timeout")?
            .map(|milliseconds| Duration::from_millis(milliseconds.into())),
        target_session_attrs: parameters
            .parse_enum("target_session_attrs", TargetSessionAttrs::VARIANTS)?
            .unwrap_or(TargetSessionAttrs::Any),
        load_balance_hosts: parameters
            .parse_enum("load_balance_hosts", &[("disable", false), ("random", true)])?
            .unwrap_or(false),
        channel_binding: parameters
            .parse_enum("channel_binding", CHANNEL_BINDINGS)?
            .unwrap_or(ChannelBinding::Prefer),
        require_auth: require_auth.map_or(Ok(AuthMethods::ALL), AuthMethods::parse)?,
        tls: TlsSettings::resolve(parameters, environment)?,
        pool_mode: resolve_pool_mode(parameters)?,
        settings: environment.collect_settings()?,
        after_connect: None,
        before_connect: None,
        reset: Reset::default(),
        statement_cache_capacity: 256,
        cancel_grace: Duration::from_millis(250),
        slow_statement: Duration::from_secs(1),
        shares_reads: true,
        password: parameters.get_string("password").map(String::into_bytes),
        passfile: passfile.or_else(|| environment.join_home(".pgpass")),
    })
}

/// Rejects parameters that request an unsupported feature, instead of silently ignoring them.
fn reject_unsupported(parameters: &Parameters) -> Result<()> {
    // (key, values that do not request the feature, feature name)
    const UNSUPPORTED: &[(&str, &[&str], &str)] = &[
        ("sslcrl", &[], "a certificate revocation list"),
        ("sslcrldir", &[], "a certificate revocation list"),
        ("requirepeer", &[], "verification of the server's operating system user"),
        ("gssencmode", &["disable", "prefer"], "GSSAPI encryption"),
        ("replication", &["0", "false", "off", "no"], "replication"),
        ("min_protocol_version", &["3.0"], "a protocol version above 3.0"),
        ("scram_client_key", &[], "SCRAM key authentication"),
        ("scram_server_key", &[], "SCRAM key authentication"),
        ("oauth_issuer", &[], "OAuth"),
        ("oauth_client_id", &[], "OAuth"),
        ("oauth_client_secret", &[], "OAuth"),
        ("oauth_scope", &[], "OAuth"),
    ];
    for &(key, allowed_values, feature) in UNSUPPORTED {
        if let Some(value) = parameters.get(key)
            && !allowed_values.contains(&value.text.to_ascii_lowercase().as_str())
        {
            return Err(
                value.build_error(format_args!("requests {feature}, which is not supported"))
            );
        }
    }
    Ok(())
}

fn resolve_keepalive(parameters: &Parameters) -> Result<Option<Keepalive>> {
    // In libpq, zero selects the system default, which needs over two hours to detect a lost peer.
    let number_or = |key: &'static str, default: u32| -> Result<u32> {
        let number = parameters.parse_number(key)?;
        Ok(number.filter(|&number| number > 0).unwrap_or(default))
    };
    let keepalive = Keepalive {
        idle: seconds(number_or("keepalives_idle", 60)?),
        interval: seconds(number_or("keepalives_interval", 10)?),
        count: number_or("keepalives_count", 6)?,
    };
    Ok((parameters.parse_number("keepalives")? != Some(0)).then_some(keepalive))
}

fn resolve_pool_mode(parameters: &Parameters) -> Result<PoolMode> {
    let implied = match parameters.parse_bool("pgbouncer")? {
        Some(true) => PoolMode::Transaction,
        _ => PoolMode::Detect,
    };
    let explicit = parameters.parse_enum("pool_mode", PoolMode::VARIANTS)?;
    Ok(explicit.unwrap_or(implied))
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
