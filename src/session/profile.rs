//! What a session learns about its server when it connects.

/// The settings that affect parsing and that the server does not report when they change.
pub(super) const PARSE_SETTINGS_SQL: &str = "pg_catalog.concat(\
    pg_catalog.current_setting('array_nulls'), pg_catalog.current_setting('transform_null_equals'), \
    pg_catalog.current_setting('lc_monetary'), pg_catalog.current_setting('timezone_abbreviations'))";

/// Returns the values for [`ServerProfile::update`]. It may fail on a server that only speaks
/// PostgreSQL's protocol.
pub(crate) static SERVER_PROFILE_SQL: std::sync::LazyLock<String> = std::sync::LazyLock::new(
    || {
        let catalogs = "attrdef attribute aggregate cast class constraint enum foreign_table inherits \
        namespace operator policy proc range rewrite trigger type";
        let privileges: Vec<String> = catalogs
            .split(' ')
            .map(|name| {
                format!(
                    "pg_catalog.has_table_privilege('public', 'pg_catalog.pg_{name}', 'SELECT')"
                )
            })
            .collect();
        format!(
            "SELECT pg_catalog.current_setting('server_version_num'), {}, \
         pg_catalog.current_setting('track_counts'), pg_catalog.current_setting('search_path'), \
         pg_catalog.current_setting('role'), {PARSE_SETTINGS_SQL}, \
         pg_catalog.current_setting('statement_timeout'), \
         pg_catalog.current_setting('synchronous_standby_names') <> '', \
         pg_catalog.current_setting('transaction_read_only'), \
         (SELECT pg_catalog.has_language_privilege('public', oid, 'USAGE') \
          FROM pg_catalog.pg_language WHERE lanname = 'plpgsql')",
            privileges.join(" AND ")
        )
    },
);

/// Whether a connection could write when it was established.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AccessMode {
    #[default]
    ReadWrite,
    /// It was read-only, although the user did not ask for that.
    ReadOnly,
    /// The user asked for a standby or a read-only session.
    RequestedReadOnly,
}

#[derive(Debug, Default)]
pub(crate) struct ServerProfile {
    /// Identifies the server, since type OIDs differ between servers.
    pub(crate) address: String,
    pub(crate) access_mode: AccessMode,
    /// Whether BackendKeyData named the real backend. A proxy may acknowledge a cancel request
    /// before it forwards it.
    pub(crate) has_own_backend_key: bool,
    /// Whether this is PgBouncer's admin console, which has no session state and no SELECT.
    pub(crate) is_admin_console: bool,
    /// Zero if the profile query failed.
    pub(super) version: u32,
    can_read_catalog: bool,
    pub(super) counts_catalog_writes: bool,
    pub(super) search_path: String,
    pub(super) role: String,
    pub(super) parse_settings: String,
    /// The session's `statement_timeout` in milliseconds, if it has one.
    pub(super) statement_timeout: Option<u128>,
    pub(super) has_synchronous_standby: bool,
    pub(super) is_read_only: bool,
    pub(super) has_plpgsql: bool,
}

impl ServerProfile {
    /// Stores the result of [`SERVER_PROFILE_SQL`]. Any other `values` are ignored.
    pub(crate) fn update(&mut self, values: &[String]) {
        let [
            version,
            readable,
            counts,
            search_path,
            role,
            parse_settings,
            timeout,
            standby,
            read_only,
            plpgsql,
        ] = values
        else {
            return;
        };
        self.version = version.parse().unwrap_or(0);
        self.can_read_catalog = readable == "t";
        self.counts_catalog_writes = counts == "on";
        self.search_path = search_path.clone();
        self.role = role.clone();
        self.parse_settings = parse_settings.clone();
        self.statement_timeout = parse_milliseconds(timeout).filter(|&timeout| timeout > 0);
        self.has_synchronous_standby = standby == "t";
        self.is_read_only = read_only == "on";
        self.has_plpgsql = plpgsql == "t";
    }

    /// Whether the server has the functions that the reset and the probes call.
    pub(super) fn supports_inspection(&self) -> bool {
        self.version >= 130_000
    }

    /// Whether statements can be verified against the catalog.
    pub(super) fn supports_catalog_query(&self) -> bool {
        self.supports_inspection() && self.can_read_catalog
    }
}

/// Parses a time setting as the server prints it, such as `1500ms` or `2min`.
fn parse_milliseconds(text: &str) -> Option<u128> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units =
        [("", 1), ("ms", 1), ("s", 1_000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    let (_, factor) = units.into_iter().find(|(name, _)| *name == unit)?;
    Some(number.parse::<u128>().ok()? * factor)
}
