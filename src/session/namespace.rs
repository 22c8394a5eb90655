//! Which objects the names in a statement refer to on this session, and so which cached
//! descriptions apply.
//!
//! Names depend on the search path, the role, temporary objects and uncommitted DDL. Any function
//! can change those, so a lease that continues after such a statement *probes* them in the same
//! batch. A session with temporary objects or uncommitted DDL uses a private scope.

use std::sync::{Arc, LazyLock};

use super::Session;
use super::profile::{PARSE_SETTINGS_SQL, ServerProfile};
use crate::catalog::{DescriptionCache, Freshness, MAX_AGE, Scope, SearchSchemas};
use crate::error::Result;
use crate::protocol::{Command, Trailer, TransactionStatus};
use crate::sql::{self, StatementKind};

/// Reads the search path and role without taking a snapshot.
static SETTINGS_PROBE: LazyLock<Arc<Trailer>> = LazyLock::new(|| {
    build_probe(vec![Command::new("SHOW search_path"), Command::new("SHOW role")])
});

/// The search path and role, where they differ from those of a new session.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NameSettings {
    pub(super) search_path: Option<Arc<str>>,
    pub(super) role: Option<Arc<str>>,
}

/// A scope that only this lease uses.
pub(super) struct PrivateScope {
    pub(super) scope: Arc<Scope>,
    pub(super) descriptions: DescriptionCache,
    schema_change_count: u64,
}

#[derive(Default)]
pub(super) struct Namespace {
    /// The pool's scope for a new session. It outlasts the lease.
    default_scope: Option<Arc<Scope>>,
    /// The scope and its type count when the driver's type cache was last cleared.
    pub(super) type_cache_version: (u64, usize),
    full_probe: Option<Arc<Trailer>>,
    /// Whether `after_connect` creates temporary objects.
    pub(super) is_always_private: bool,
    settings: NameSettings,
    /// Whether `settings` may be out of date.
    is_unknown: bool,
    /// The pool's scope for `settings`, if they are not the default.
    custom_scope: Option<Arc<Scope>>,
    pub(super) private: Option<PrivateScope>,
    /// Private scopes whose prepared statements are still to be closed.
    pub(super) discarded_scope_ids: Vec<u64>,
    /// Whether the pool's descriptions proved stale in this lease.
    pub(super) distrusts_pool: bool,
    /// `schema_change_count` when the session was last outside a transaction.
    committed_change_count: u64,
    /// The backend's count of catalog writes at the last probe of this transaction.
    catalog_write_count: u64,
}

impl Namespace {
    pub(super) fn new(profile: &ServerProfile, is_always_private: bool) -> Namespace {
        let sql = format!(
            "SELECT pg_catalog.current_setting('search_path'), pg_catalog.current_setting('role'), \
             {PARSE_SETTINGS_SQL}, {}",
            build_catalog_writes_sql(profile)
        );
        let full_probe =
            profile.supports_inspection().then(|| build_probe(vec![Command::new(sql)]));
        Namespace { full_probe, is_always_private, ..Namespace::default() }
    }

    pub(super) fn end_lease(&mut self) {
        self.set_settings(Some(NameSettings::default()));
        self.discard_private_scope();
        (self.distrusts_pool, self.committed_change_count) = (false, 0);
    }

    /// The id of the pool's scope that this connection last used at the start of a lease.
    pub(super) fn default_scope_id(&self) -> Option<u64> {
        self.default_scope.as_ref().map(|scope| scope.id)
    }

    /// The current settings, or `None` if they are unknown.
    pub(super) fn settings(&self) -> Option<NameSettings> {
        (!self.is_unknown).then(|| self.settings.clone())
    }

    pub(super) fn set_settings(&mut self, settings: Option<NameSettings>) {
        self.is_unknown = settings.is_none();
        if let Some(settings) = settings.filter(|settings| *settings != self.settings) {
            (self.settings, self.custom_scope) = (settings, None);
            self.discard_private_scope();
        }
    }

    /// Records that the settings must be probed before the next statement is resolved.
    pub(super) fn record_unknown_change(&mut self) {
        self.is_unknown = true;
    }

    pub(super) fn discard_private_scope(&mut self) {
        self.discarded_scope_ids.extend(self.private.take().map(|private| private.scope.id));
    }

    /// Returns the probe to send after a statement of `kind` that can run user code.
    pub(super) fn find_probe(&self, kind: StatementKind) -> Option<Arc<Trailer>> {
        let full_probe = self.full_probe.as_ref()?;
        Some(Arc::clone(if kind == StatementKind::Setting { &SETTINGS_PROBE } else { full_probe }))
    }
}

fn build_probe(commands: Vec<Command>) -> Arc<Trailer> {
    Arc::new(Trailer {
        recorded_count: commands.len(),
        commands,
        is_reset: false,
        allows_script: true,
    })
}

/// Returns two columns and a FROM clause: how many catalog rows this backend has written recently,
/// and whether it has ever had temporary objects. The counts reveal DDL that a function ran.
pub(super) fn build_catalog_writes_sql(profile: &ServerProfile) -> String {
    let counts = [
        ("inserted", "depend"),
        ("deleted", "depend"),
        ("inserted", "attribute"),
        ("updated", "attribute"),
        ("inserted", "enum"),
        ("updated", "enum"),
        ("updated", "proc"),
        ("updated", "type"),
    ]
    .map(|(verb, name)| {
        format!(
            "pg_catalog.pg_stat_get_xact_tuples_{verb}('pg_catalog.pg_{name}'::pg_catalog.regclass)"
        )
    });
    // The counts accumulate until the backend flushes them, which older servers cannot be told to do.
    let count = if profile.version >= 150_000 {
        "CASE WHEN n > 0 THEN pg_catalog.concat(n, pg_catalog.pg_stat_force_next_flush()) END"
    } else {
        "n"
    };
    format!(
        "{count}, pg_catalog.pg_my_temp_schema() <> 0 FROM (SELECT {} OFFSET 0) AS writes (n)",
        counts.join(" + ")
    )
}

/// The scopes in which a statement is looked up and described.
pub(super) struct ActiveScopes {
    /// The pool's scope, if its descriptions can be used.
    pub(super) shared: Option<Arc<Scope>>,
    /// Whether new descriptions may be added to it. An old snapshot may show an old catalog.
    pub(super) is_shared_writable: bool,
}

impl Session {
    /// Returns the scopes for the next batch, and schedules a schema check in it if one is due.
    #[inline]
    pub(super) fn find_active_scopes(&mut self) -> Result<ActiveScopes> {
        if self.namespace.is_unknown && self.status() != TransactionStatus::Failed {
            self.probe_namespace()?;
        }
        let now = self.call_started_at;
        let is_idle = self.status() == TransactionStatus::Idle;
        let changes = self.driver.connection().protocol().changes();
        if is_idle {
            self.namespace.committed_change_count = changes.schema_change_count;
        }
        if self.namespace.is_always_private
            || self.namespace.distrusts_pool
            || changes.has_temporary_objects
            || changes.schema_change_count != self.namespace.committed_change_count
            || (changes.has_changed_parameters() && changes.has_changed_name_resolution())
        {
            return Ok(ActiveScopes { shared: None, is_shared_writable: false });
        }
        let (mut scope, mut freshness) = self.find_shared_scope();
        if freshness == Freshness::Expired && !self.profile.supports_catalog_query() {
            scope.invalidate();
            (scope, freshness) = self.find_shared_scope();
        }
        if is_idle && freshness != Freshness::Fresh && self.profile.supports_catalog_query() {
            self.scheduled_check = Some(Arc::clone(&scope));
        }
        let is_snapshot_recent = scope.created_at <= self.transaction_started_at
            && now.saturating_duration_since(self.transaction_started_at) < MAX_AGE;
        let is_usable = is_idle || freshness != Freshness::Expired;
        Ok(ActiveScopes {
            shared: is_usable.then_some(scope),
            is_shared_writable: is_idle || is_snapshot_recent,
        })
    }

    #[inline]
    fn find_shared_scope(&mut self) -> (Arc<Scope>, Freshness) {
        let is_default = self.namespace.settings == NameSettings::default();
        let cached =
            if is_default { &self.namespace.default_scope } else { &self.namespace.custom_scope };
        let (version, now) = (&self.shared.catalog.version, self.call_started_at);
        if let Some(scope) = cached {
            match scope.freshness(version, now) {
                Freshness::Invalid => self.namespace.discarded_scope_ids.push(scope.id),
                freshness => return (Arc::clone(scope), freshness),
            }
        }
        self.replace_shared_scope(is_default)
    }

    #[cold]
    fn replace_shared_scope(&mut self, is_default: bool) -> (Arc<Scope>, Freshness) {
        let schemas = self.list_search_schemas(is_default);
        let syntax = self.protocol().string_syntax();
        let (profile, catalog) = (&self.profile, &self.shared.catalog);
        let NameSettings { search_path, role } = &self.namespace.settings;
        let key = format!(
            "{:?}",
            (&profile.address, &profile.search_path, search_path, role, &schemas.names, syntax)
        );
        let scope = catalog.find_scope(&key, || schemas, self.call_started_at);
        let freshness = scope.freshness(&catalog.version, self.call_started_at);
        if is_default {
            catalog.set_default_scope(&scope);
        }
        let namespace = &mut self.namespace;
        let slot =
            if is_default { &mut namespace.default_scope } else { &mut namespace.custom_scope };
        (Arc::clone(slot.insert(scope)), freshness)
    }

    /// Lists the schemas of both the default and the current search path. The catalog query can
    /// then run under either, and a change of path does not force the server to plan it again.
    fn list_search_schemas(&mut self, includes_session_path: bool) -> SearchSchemas {
        let user =
            self.protocol().parameter("session_authorization").unwrap_or_default().to_owned();
        let NameSettings { search_path, role } = &self.namespace.settings;
        let paths = [Some(&*self.profile.search_path), search_path.as_deref()];
        let mut names: Vec<String> =
            paths.into_iter().flatten().filter_map(sql::split_identifier_list).flatten().collect();
        // These stand in for "$user".
        names.extend([user, self.profile.role.clone()]);
        names.extend(role.as_deref().map(str::to_owned));
        names.push("pg_catalog".into());
        SearchSchemas { names, includes_session_path }
    }

    /// Returns this lease's own scope. It is replaced when it expires or the schema changes.
    pub(super) fn find_private_scope(&mut self) -> &mut PrivateScope {
        let schema_change_count = self.protocol().changes().schema_change_count;
        let (shared, now) = (Arc::clone(&self.shared), self.call_started_at);
        let is_valid = |private: &PrivateScope| {
            let freshness = private.scope.freshness(&shared.catalog.version, now);
            private.schema_change_count == schema_change_count
                && !matches!(freshness, Freshness::Expired | Freshness::Invalid)
        };
        if !self.namespace.private.as_ref().is_some_and(is_valid) {
            self.namespace.discard_private_scope();
            let scope = Scope::new(&self.list_search_schemas(true), &shared.catalog.version, now);
            let descriptions = DescriptionCache::new(shared.config.statement_cache_capacity);
            self.namespace.private =
                Some(PrivateScope { scope: Arc::new(scope), descriptions, schema_change_count });
        }
        self.namespace.private.as_mut().expect("it was just created")
    }

    /// Probes in a round trip of its own, after SQL that could not carry a probe.
    #[cold]
    fn probe_namespace(&mut self) -> Result<()> {
        let probe = self.namespace.find_probe(StatementKind::Utility);
        let is_idle_on_shared_backend =
            self.protocol().has_shared_backends() && !self.is_in_transaction();
        if probe.is_none() || is_idle_on_shared_backend {
            self.namespace.set_settings(Some(NameSettings::default()));
            self.namespace.distrusts_pool |= probe.is_none();
            return Ok(());
        }
        self.start_batch()?;
        self.batch.trailer = probe;
        self.send_batch()?;
        self.finish_batch().map(drop)
    }

    /// Applies the values that a probe returned.
    pub(super) fn record_probe(&mut self, values: &[String]) {
        let [search_path, role, rest @ ..] = values else { return };
        let find_difference = |value: &str, default: &str| (value != default).then(|| value.into());
        self.namespace.set_settings(Some(NameSettings {
            search_path: find_difference(search_path, &self.profile.search_path),
            role: find_difference(role, &self.profile.role),
        }));
        if let [parse_settings, write_count, has_temp_schema] = rest {
            let has_changed_settings = *parse_settings != self.profile.parse_settings;
            self.protocol().changes_mut().has_changed_settings |= has_changed_settings;
            self.record_catalog_writes(write_count, has_temp_schema);
        }
    }

    /// Applies the values of [`build_catalog_writes_sql`].
    pub(super) fn record_catalog_writes(&mut self, write_count: &str, has_temp_schema: &str) {
        let write_count: u64 = write_count.parse().unwrap_or(0);
        let has_new_writes = write_count > 0 && write_count != self.namespace.catalog_write_count;
        self.namespace.catalog_write_count = write_count;
        if has_new_writes || !self.profile.counts_catalog_writes {
            let has_temp_schema = has_temp_schema == "t";
            let is_certain = has_new_writes && !has_temp_schema && self.profile.version >= 150_000;
            self.protocol().changes_mut().record_hidden_ddl(is_certain, has_temp_schema);
        }
    }

    /// Must be called when a batch ends outside a transaction.
    #[inline]
    pub(super) fn record_transaction_end(&mut self) {
        self.protocol().publish_ddl();
        self.namespace.catalog_write_count = 0;
    }
}
