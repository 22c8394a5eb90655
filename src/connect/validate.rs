//! Finding out what a new connection has reached, and whether the configuration can work there.

use std::time::Instant;

use socket2::SockAddr;

use super::Connector;
use super::error::{build_timeout_error, classify_error};
use crate::config::{Config, PoolMode, TargetSessionAttrs};
use crate::context;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::build_pooler_rejection;
use crate::session::{AccessMode, SERVER_PROFILE_SQL, ServerProfile, Session};

const PROBE_SQL: &str = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), \
    pg_catalog.current_setting('transaction_read_only')";

/// Every version of PgBouncer tracks these for each client, so they need no session.
const TRACKED_BY_POOLERS: [&str; 4] =
    ["timezone", "datestyle", "application_name", "client_encoding"];

/// A connection that has not been initialized yet.
pub(super) struct Candidate {
    session: Session,
    profile: ServerProfile,
    /// Whether the server matches `target_session_attrs`.
    pub(super) is_match: bool,
}

/// Opens a connection with `connect`, and probes it.
pub(super) fn validate_connection(
    connector: &Connector,
    address: &SockAddr,
    connect: impl Fn() -> Result<Session>,
    deadline: Option<Instant>,
) -> Result<Candidate> {
    let config = &connector.shared.config;
    let mut session = connect()?;
    session.connection().start_internal(deadline);
    let mut profile = ServerProfile::default();
    profile.address = format!("{:?}", (address.as_socket(), address.as_pathname()));
    let server_version = session.connection().protocol().parameter("server_version");
    if server_version.is_some_and(|version| version.ends_with("/bouncer")) {
        profile.is_admin_console = true;
        return Ok(Candidate { session, profile, is_match: true });
    }

    let mut values = Vec::new();
    let result =
        session.query_text_values(&format!("{PROBE_SQL}; {}", *SERVER_PROFILE_SQL), &mut values);
    let is_open = session.connection().check().is_ok();
    // Only the second statement is optional.
    if let Some(error) = result.err().filter(|_| values.is_empty() || !is_open) {
        return Err(classify_setup_error("the probe query", error, deadline));
    }
    let get_value = |index: usize| values.get(index).map_or("", String::as_str);
    let (is_standby, is_read_only) = (get_value(1) == "t", get_value(2) == "on");
    profile.update(values.get(3..).unwrap_or_default());
    // A pooler generates the process id that it sends during startup.
    let key = session.connection().protocol().backend_key();
    profile.has_own_backend_key = key.is_some_and(|key| get_value(0).parse() == Ok(key.process_id));

    let has_shared_backends = match config.pool_mode {
        PoolMode::Detect => !profile.has_own_backend_key,
        mode => mode == PoolMode::Transaction,
    };
    if has_shared_backends {
        reject_session_state(config)?;
        let allows_blocks = match connector.allows_transaction_blocks.get() {
            Some(&allows_blocks) => allows_blocks,
            None => {
                let allows_blocks = probe_transaction_blocks(&mut session, deadline)?;
                if !allows_blocks {
                    session = connect()?;
                }
                *connector.allows_transaction_blocks.get_or_init(|| allows_blocks)
            }
        };
        session.connection().protocol_mut().expect_shared_backends(allows_blocks);
    }
    let default_mode = if is_read_only { AccessMode::ReadOnly } else { AccessMode::ReadWrite };
    let is_match;
    (is_match, profile.access_mode) = match config.target_session_attrs {
        TargetSessionAttrs::Any => (true, default_mode),
        TargetSessionAttrs::Primary => (!is_standby, default_mode),
        TargetSessionAttrs::ReadWrite => (!is_read_only, AccessMode::ReadWrite),
        TargetSessionAttrs::ReadOnly => (is_read_only, AccessMode::RequestedReadOnly),
        TargetSessionAttrs::Standby | TargetSessionAttrs::PreferStandby => {
            (is_standby, AccessMode::RequestedReadOnly)
        }
    };
    Ok(Candidate { session, profile, is_match })
}

/// Returns whether the pooler allows a transaction block to stay open. In statement mode PgBouncer
/// closes the connection instead.
fn probe_transaction_blocks(session: &mut Session, deadline: Option<Instant>) -> Result<bool> {
    match session.execute_internal("BEGIN").and_then(|()| session.execute_internal("ROLLBACK")) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Usage => Ok(false),
        Err(error) => Err(classify_setup_error("the probe query", error, deadline)),
    }
}

impl Candidate {
    /// Applies the configured settings and hook, within `connect_timeout`.
    pub(super) fn initialize(mut self) -> Result<Session> {
        let deadline = self.session.shared.config.connect_timeout.and_then(context::after);
        self.session.connection().start_internal(deadline);
        self.session
            .initialize(self.profile)
            .map_err(|e| classify_setup_error("cannot connect", e, deadline))?;
        Ok(self.session)
    }
}

fn reject_session_state(config: &Config) -> Result<()> {
    let is_tracked =
        |name: &str| TRACKED_BY_POOLERS.iter().any(|tracked| tracked.eq_ignore_ascii_case(name));
    let error = match config.settings.iter().find(|(name, _)| !is_tracked(name)) {
        Some((name, _)) => build_pooler_rejection(&format!("the session setting `{name}`"))
            .with_hint(
                "only TimeZone, DateStyle and application_name are tracked by every version of \
             PgBouncer, and a client cannot detect the version",
            ),
        None if config.after_connect.is_some() => build_pooler_rejection("after_connect"),
        None => return Ok(()),
    };
    Err(error.with_kind(ErrorKind::Config))
}

/// A hook can wrap a timeout in any error type, so the clock decides whether one occurred.
fn classify_setup_error(stage: &str, error: Error, deadline: Option<Instant>) -> Error {
    if context::has_passed(deadline) {
        return build_timeout_error(&format!("{stage}: {error}"));
    }
    classify_error(stage, error)
}
