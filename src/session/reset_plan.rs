//! The commands that reset a session.

use std::sync::Arc;

use postgres_protocol::escape::escape_literal;

use super::namespace::build_catalog_writes_sql;
use super::profile::ServerProfile;
use super::settings::build_set_config_command;
use crate::config::Config;
use crate::protocol::{Command, Protocol, Trailer};
use crate::sql::{self, StatementKind};

const SETTING_RESETS: [&str; 3] = ["SET SESSION AUTHORIZATION DEFAULT", "RESET ROLE", "RESET ALL"];

/// With [`SETTING_RESETS`] and [`UNLOCK_SQL`], this is `DISCARD ALL` without the removal of prepared
/// statements and their plans.
const OBJECT_RESETS: [&str; 4] = ["CLOSE ALL", "UNLISTEN *", "DISCARD TEMP", "DISCARD SEQUENCES"];

const UNLOCK_SQL: &str = "SELECT pg_catalog.pg_advisory_unlock_all()";

/// Nothing undoes `setseed`, so the generator gets a new random seed.
const RESEED_SQL: &str = ", pg_catalog.setseed(pg_catalog.uuid_hash_extended(\
    pg_catalog.gen_random_uuid(), 0) / 9223372036854775808::pg_catalog.float8)";

/// Returns the statements that remove what SQL's PREPARE has created.
const DEALLOCATE_SCRIPT_SQL: &str = "SELECT 'DEALLOCATE ' || pg_catalog.quote_ident(name) || ';' \
    FROM pg_catalog.pg_prepared_statement() WHERE from_sql";

/// A pooler tracks these for each client. RESET ALL would replace them by the server's defaults.
const TRACKED_PARAMETERS: &[&str] = &[
    "client_encoding",
    "DateStyle",
    "IntervalStyle",
    "TimeZone",
    "standard_conforming_strings",
    "application_name",
];

/// A pooler can be configured to track these too, if they are startup options.
const OPTIONALLY_TRACKED_PARAMETERS: &[&str] = &["search_path", "default_transaction_read_only"];

/// Returns the name and value of each setting that a pooler has made on its backend, as
/// PgBouncer's `connect_query` does.
pub(super) const POOLER_SETTINGS_SQL: &str = "SELECT name, pg_catalog.current_setting(name) \
    FROM pg_catalog.pg_settings WHERE source = 'session' \
    UNION ALL SELECT 'role', role FROM pg_catalog.current_setting('role') role WHERE role <> 'none'";

#[derive(Default)]
pub(super) struct ResetPlan {
    /// The reset after statements that ran only the server's own code.
    light: Option<Arc<Trailer>>,
    /// The reset that also looks for hidden DDL and PREPARE.
    thorough: Option<Arc<Trailer>>,
    /// Whether `after_connect` must run again afterwards, so that the reset cannot be pipelined.
    pub(super) reruns_hook: bool,
}

/// What a session has from the start, and must have again after each reset.
pub(super) struct InitialState<'a> {
    pub(super) config: &'a Config,
    pub(super) profile: &'a ServerProfile,
    pub(super) protocol: &'a Protocol,
    /// The result of [`POOLER_SETTINGS_SQL`].
    pub(super) pooler_settings: &'a [[String; 2]],
    /// The SQL that `after_connect` sent.
    pub(super) hook_sql: &'a [String],
}

impl ResetPlan {
    pub(super) fn new(state: &InitialState<'_>) -> ResetPlan {
        let InitialState { protocol, profile, .. } = *state;
        let split = |script| sql::split_statements(script, protocol.string_syntax());
        let mut hook_statements: Vec<&str> =
            state.hook_sql.iter().flat_map(|script| split(script)).collect();
        let reruns_hook = hook_statements.iter().any(|sql| {
            let info = protocol.inspect_sql(sql);
            info.kind != StatementKind::Setting || info.session_change.is_none()
        });
        if reruns_hook {
            hook_statements.clear();
        }
        let mut inspection = Vec::new();
        if profile.supports_inspection() {
            inspection.push(format!("SELECT {}", build_catalog_writes_sql(profile)));
            if !protocol.has_shared_backends() {
                inspection.push(DEALLOCATE_SCRIPT_SQL.to_owned());
            } else if profile.has_plpgsql {
                // The next batch may reach another backend, so the server must run the script.
                inspection.push(build_do_block(&format!(
                    "DECLARE sql text; BEGIN FOR sql IN {DEALLOCATE_SCRIPT_SQL} LOOP EXECUTE sql; END LOOP; END"
                )));
            }
        }
        ResetPlan {
            light: Some(state.build_trailer(Vec::new(), &hook_statements)),
            thorough: Some(state.build_trailer(inspection, &hook_statements)),
            reruns_hook,
        }
    }

    /// Whether the session is ever reset.
    #[inline]
    pub(super) fn is_enabled(&self) -> bool {
        self.light.is_some()
    }

    /// Returns the reset for a lease that `has_run_user_code` or not.
    #[inline]
    pub(super) fn find_trailer(&self, has_run_user_code: bool) -> Option<Arc<Trailer>> {
        if has_run_user_code { &self.thorough } else { &self.light }.clone()
    }

    /// Like [`find_trailer`](Self::find_trailer), if nothing has to follow the reset.
    #[inline]
    pub(super) fn find_pipelined_trailer(&self, has_run_user_code: bool) -> Option<Arc<Trailer>> {
        self.find_trailer(has_run_user_code).filter(|_| !self.reruns_hook)
    }
}

impl InitialState<'_> {
    fn build_trailer(&self, inspection: Vec<String>, hook_statements: &[&str]) -> Arc<Trailer> {
        let recorded_count = inspection.len();
        let mut commands: Vec<Command> = inspection.into_iter().map(Command::new).collect();
        commands.extend(self.build_setting_resets());
        commands.extend(OBJECT_RESETS.map(Command::new));
        let reseed = if self.profile.supports_inspection() { RESEED_SQL } else { "" };
        commands.push(Command::new(format!(
            "{UNLOCK_SQL}{reseed}{}",
            self.build_tracked_parameter_calls()
        )));
        let fixed_count = commands.len();
        if !self.protocol.has_shared_backends() {
            commands.extend(build_set_config_command(&self.config.settings));
            commands.extend(hook_statements.iter().copied().map(Command::new));
        }
        // The configured values may be secret.
        let allows_script = commands.len() == fixed_count;
        Arc::new(Trailer { commands, recorded_count, is_reset: true, allows_script })
    }

    /// A pooler's own settings are kept on the backends that have them. They are not set elsewhere,
    /// because another client may have leaked them on just one backend.
    fn build_setting_resets(&self) -> Vec<Command> {
        let kept =
            self.pooler_settings.iter().filter(|[name, _]| !TRACKED_PARAMETERS.contains(&&**name));
        let (mut declarations, mut restores) = (String::new(), String::new());
        for (index, setting) in kept.enumerate() {
            let [name, value] = setting.each_ref().map(|text| escape_literal(text));
            declarations += &format!(
                "had_{index} bool := pg_catalog.current_setting({name}, true) = {value}; "
            );
            restores += &format!(
                "IF had_{index} THEN PERFORM pg_catalog.set_config({name}, {value}, false); END IF; "
            );
        }
        if restores.is_empty() {
            return SETTING_RESETS.map(Command::new).into();
        }
        let resets = SETTING_RESETS.join("; ");
        vec![Command::new(build_do_block(&format!(
            "DECLARE {declarations}BEGIN {resets}; {restores}END"
        )))]
    }

    /// Returns further select-list items that restore the parameters which a pooler tracks.
    fn build_tracked_parameter_calls(&self) -> String {
        if !self.protocol.has_shared_backends() {
            return String::new();
        }
        let options = self.config.options.as_deref().unwrap_or_default();
        let from_options =
            OPTIONALLY_TRACKED_PARAMETERS.iter().filter(|name| options.contains(*name));
        let build_call = |name: &&str| {
            let value = escape_literal(self.protocol.parameter(name)?);
            Some(format!(", pg_catalog.set_config('{name}', {value}, false)"))
        };
        TRACKED_PARAMETERS.iter().chain(from_options).filter_map(build_call).collect()
    }
}

fn build_do_block(body: &str) -> String {
    format!("DO {}", escape_literal(body))
}
