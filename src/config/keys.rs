//! The known connection parameters, and hints for parameters of other tools.

/// Each known key with its environment variable, if any: libpq 18's keys, then the extensions.
pub(super) const KEYS: &[(&str, Option<&str>)] = &[
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("dbname", Some("PGDATABASE")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("service", Some("PGSERVICE")),
    ("options", Some("PGOPTIONS")),
    ("application_name", Some("PGAPPNAME")),
    ("fallback_application_name", None),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("tcp_user_timeout", None),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslpassword", None),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslsni", Some("PGSSLSNI")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    // Legacy forms of sslmode. PGREQUIRESSL is listed after PGSSLMODE, which takes precedence.
    ("ssl", None),
    ("requiressl", Some("PGREQUIRESSL")),
    // Rejected if the value requests an unsupported feature.
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("replication", None),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("oauth_issuer", None),
    ("oauth_client_id", None),
    ("oauth_client_secret", None),
    ("oauth_scope", None),
    // Ignored, which affects neither data nor security.
    ("client_encoding", None),
    ("sslcompression", None),
    ("sslkeylogfile", None),
    ("krbsrvname", None),
    ("gsslib", None),
    ("gssdelegation", None),
    ("max_protocol_version", None),
    // Extensions to libpq. `keepalives_retries` is the driver's name for `keepalives_count`.
    ("pool_mode", None),
    ("pgbouncer", None),
    ("keepalives_retries", None),
];

/// Returns the `'static` copy of `key` from `KEYS`, if it is known.
pub(super) fn find(key: &str) -> Option<&'static str> {
    KEYS.iter().map(|(name, _)| *name).find(|name| *name == key)
}

/// Whether the value of `key` must be omitted from errors and logs.
pub(super) fn is_secret(key: &str) -> bool {
    matches!(
        key,
        "password"
            | "sslpassword"
            | "oauth_client_secret"
            | "scram_client_key"
            | "scram_server_key"
    )
}

/// Whether `text` starts with a known key followed by `=`.
pub(super) fn starts_with_key(text: &str) -> bool {
    KEYS.iter().any(|(name, _)| text.strip_prefix(name).is_some_and(|rest| rest.starts_with('=')))
}

/// Returns a hint that names the replacement for `key`, if it is a parameter of another tool.
pub(super) fn find_hint(key: &str) -> Option<String> {
    let key = key.to_ascii_lowercase();
    let rename = |name: &str| format!("use `{name}`");
    let setter = |name: &str| format!("this is a pool setting: call `Db::{name}`");
    let setting = |name: &str| {
        format!(
            "this is a server setting: use `options='-c {name}=...'` \
             (in a URL, `options=-c%20{name}%3D...`) or call `Config::setting`"
        )
    };
    Some(match key.as_str() {
        "database" | "db" => rename("dbname"),
        "username" | "uid" => rename("user"),
        "pwd" | "pass" | "passwd" => rename("password"),
        "server" | "hostname" => rename("host"),
        "ssl_mode" | "ssl-mode" => rename("sslmode"),
        "applicationname" => rename("application_name"),
        "connecttimeout" => rename("connect_timeout"),
        "schema" | "currentschema" => setting("search_path"),
        "search_path"
        | "statement_timeout"
        | "lock_timeout"
        | "idle_in_transaction_session_timeout"
        | "default_transaction_isolation"
        | "default_transaction_read_only"
        | "timezone"
        | "datestyle"
        | "extra_float_digits"
        | "work_mem" => setting(&key),
        "pool_max_conns" | "connection_limit" | "pool_size" | "pool" => {
            setter("set_max_open_conns")
        }
        "pool_min_conns" => setter("set_min_idle_conns"),
        "pool_max_conn_lifetime" => setter("set_conn_max_lifetime"),
        "pool_max_conn_idle_time" => setter("set_conn_max_idle_time"),
        "pool_timeout" => setter("set_wait_timeout"),
        "statement_cache_capacity" | "statement-cache-capacity" | "statement_cache_size" => {
            "call `Config::statement_cache_capacity`".to_owned()
        }
        _ => rename(find(&key)?),
    })
}
