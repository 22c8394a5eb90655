//! From SQL text to a [`Description`]: validation, the caches, and the Describe round trip.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use bytes::BytesMut;
use postgres::error::SqlState;

use super::response::Response;
use super::{LeaseKind, Session};
use crate::catalog::query::Subjects;
use crate::catalog::{Description, RunRecord, Safety, Scope};
use crate::error::{Error, ErrorKind, Result, RetryPolicy};
use crate::protocol::StatementName;
use crate::protocol::message::{Message, backend};
use crate::sql::{StatementInfo, StatementKind};

/// The scope of statements such as SHOW and LOCK, whose description depends on no object.
const NO_SCOPE_ID: u64 = 0;

/// A statement that is about to run.
#[derive(Clone)]
pub(super) struct Statement {
    pub(super) description: Arc<Description>,
    /// Only a cached description can be stale.
    pub(super) was_cached: bool,
}

/// Whether a statement is the whole call, or part of an atomic bulk call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ExecutionMode {
    Single,
    Batch,
}

/// The result of a cache lookup.
pub(super) enum Lookup<'a> {
    Cached(Statement),
    Missing(PendingPrepare<'a>),
}

/// A statement that the server has not described yet.
pub(super) struct PendingPrepare<'a> {
    pub(super) sql: &'a str,
    pub(super) info: StatementInfo,
    name: StatementName,
    /// Whether Parse uses `name`, so that the connection keeps the statement.
    is_named: bool,
    /// The scope that will hold the description, and whether it is the pool's.
    scope: Option<(Arc<Scope>, bool)>,
    /// Its position in a pipeline.
    pub(super) index: Option<usize>,
}

/// The responses to the Describe of one statement.
pub(super) struct RawDescription {
    pub(super) parameters: BytesMut,
    pub(super) columns: BytesMut,
}

impl PendingPrepare<'_> {
    pub(super) fn statement_name(&self) -> Option<&StatementName> {
        self.is_named.then_some(&self.name)
    }

    /// Whether a description can be reused for later executions of the same text.
    pub(super) fn is_cacheable(&self) -> bool {
        self.info.kind != StatementKind::Indirect
    }

    pub(super) fn annotate_error(&self, mut error: Error) -> Error {
        if self.info.statement_count > 1 && error.code() == Some(&SqlState::SYNTAX_ERROR) {
            error = error.with_hint("for several statements, use batch_execute or pipeline");
        }
        match self.index {
            Some(index) => error.at("statement", index),
            None => error,
        }
    }
}

impl Session {
    /// Returns the description of `sql`, from a cache or from the server.
    pub(super) fn resolve_statement(
        &mut self,
        sql: &str,
        mode: ExecutionMode,
    ) -> Result<Statement> {
        match self.look_up_statement(sql, mode)? {
            Lookup::Cached(statement) => Ok(statement),
            Lookup::Missing(pending) => self.describe_statement(pending),
        }
    }

    /// Validates `sql` for execution, and looks for its description.
    #[inline]
    pub(super) fn look_up_statement<'a>(
        &mut self,
        sql: &'a str,
        mode: ExecutionMode,
    ) -> Result<Lookup<'a>> {
        let lookup = self.look_up_description(sql, true)?;
        let info = match &lookup {
            Lookup::Cached(statement) => &statement.description.info,
            Lookup::Missing(pending) => &pending.info,
        };
        reject_copy(info)?;
        self.validate_statement(info, mode)?;
        Ok(lookup)
    }

    pub(super) fn look_up_description<'a>(
        &mut self,
        sql: &'a str,
        uses_cache: bool,
    ) -> Result<Lookup<'a>> {
        let to_lookup = |description| Lookup::Cached(Statement { description, was_cached: true });
        // Resolving the scopes can need a probe, which a statement without names must not cause.
        let early_info =
            self.namespace.settings().is_none().then(|| self.protocol().inspect_sql(sql));
        let mut scope = None;
        if early_info.is_none_or(|info| uses_names(&info)) {
            let scopes = self.find_active_scopes()?;
            if let Some(shared) = scopes.shared.as_ref().filter(|_| uses_cache)
                && let Some(description) =
                    self.shared.catalog.descriptions.lock().get(shared.id, sql)
            {
                return Ok(to_lookup(description));
            }
            scope = scopes.shared.filter(|_| scopes.is_shared_writable).map(|scope| (scope, true));
            if scope.is_none() {
                let private = self.find_private_scope();
                if uses_cache
                    && let Some(description) = private.descriptions.get(private.scope.id, sql)
                {
                    return Ok(to_lookup(description));
                }
                scope = Some((Arc::clone(&private.scope), false));
            }
        }
        let info = early_info.unwrap_or_else(|| self.protocol().inspect_sql(sql));
        if !uses_names(&info) {
            scope = None;
            if uses_cache
                && let Some(description) =
                    self.shared.catalog.descriptions.lock().get(NO_SCOPE_ID, sql)
            {
                return Ok(to_lookup(description));
            }
        }
        let is_named = self.can_reuse_parse(&info);
        let name = StatementName::generate();
        Ok(Lookup::Missing(PendingPrepare { sql, info, name, is_named, scope, index: None }))
    }

    /// Whether a named statement would behave as a newly parsed one. The server evaluates literals
    /// when it parses, under the settings of that moment.
    #[inline]
    pub(super) fn can_reuse_parse(&mut self, info: &StatementInfo) -> bool {
        let protocol = self.protocol();
        let changes = protocol.changes();
        info.kind == StatementKind::Plannable
            && !info.has_relative_time
            && !protocol.has_shared_backends()
            && !changes.has_changed_settings
            && !changes.has_changed_parameters()
    }

    /// Rejects SQL that would break a guarantee or be silently undone.
    #[inline]
    pub(super) fn validate_statement(
        &mut self,
        info: &StatementInfo,
        mode: ExecutionMode,
    ) -> Result<()> {
        let is_batch = mode == ExecutionMode::Batch;
        if (info.begins_transaction || info.ends_transaction) && (self.depth() > 0 || is_batch) {
            return Err(Error::usage(
                "BEGIN, COMMIT and ROLLBACK cannot run inside a Tx, a pipeline or execute_many, which \
                 manage the transaction themselves; for SQL that manages its own, use conn() on a Db \
                 that is not from begin_test",
            ));
        }
        self.protocol().validate_statement(info)?;
        if info.creates_temporary_object && is_batch {
            return Err(Error::usage(
                "a temporary table cannot be created in a pipeline or execute_many, whose statements \
                 are all prepared before it exists; create it with execute first",
            ));
        }
        let is_db_call = self.lease.kind == LeaseKind::Call || self.lease.simulates_call;
        if info.only_changes_session && is_db_call && !is_batch {
            return Err(Error::usage(
                "a SET, LISTEN or session advisory lock on a Db would be undone as soon as the call \
                 returned; use conn() for a session, or begin() and SET LOCAL",
            ));
        }
        if info.removes_prepared_statements {
            let protocol = self.driver.connection().protocol_mut();
            self.statements.remove_scope(None, protocol);
        }
        Ok(())
    }

    pub(super) fn describe_statement(&mut self, pending: PendingPrepare<'_>) -> Result<Statement> {
        Ok(self.describe_statements(&[pending])?.remove(0))
    }

    /// Describes all of `pending` in one round trip, and caches the results.
    pub(super) fn describe_statements(
        &mut self,
        pending: &[PendingPrepare<'_>],
    ) -> Result<Vec<Statement>> {
        let subjects = self.start_describe_batch(pending, false)?;
        self.send_batch()?;
        let mut descriptions: Vec<RawDescription> = Vec::new();
        let mut parameters = BytesMut::new();
        loop {
            match self.next_response() {
                Ok(Some(Response::ParameterDescription(message))) => parameters = message,
                Ok(Some(Response::RowDescription(columns))) => {
                    descriptions.push(RawDescription { parameters: parameters.split(), columns });
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(error) => {
                    let failed =
                        pending.get(descriptions.len()).filter(|_| self.has_statement_failed());
                    return Err(match failed {
                        Some(statement) => statement.annotate_error(error),
                        None => error,
                    });
                }
            }
        }
        self.finish_describe(pending, &descriptions, subjects)
    }

    /// Starts a batch that parses and describes `pending`. Its prefix looks up the names that have
    /// no facts yet, which it returns.
    pub(super) fn start_describe_batch(
        &mut self,
        pending: &[PendingPrepare<'_>],
        will_execute: bool,
    ) -> Result<Subjects> {
        let mut subjects = Subjects::default();
        // A utility statement that runs immediately leaves no description that could become stale.
        let mut tracked =
            pending.iter().filter(|p| !will_execute || p.info.kind == StatementKind::Plannable);
        tracked.by_ref().for_each(|statement| _ = self.assess_statement(statement, &mut subjects));
        let scope = pending.iter().find_map(|statement| statement.scope.as_ref());
        let params = scope
            .filter(|_| !subjects.is_empty())
            .map(|(scope, _)| scope.build_lookup_params(&subjects));
        self.start_batch_with_lookup(params.as_deref())?;
        if will_execute {
            self.push_fallback_timeout(&pending[0].info)?;
        }
        for statement in pending {
            let name = statement.statement_name();
            self.batch
                .push_parse(name, statement.sql, [])
                .map_err(|error| statement.annotate_error(error))?;
            self.batch.push_describe_statement(name);
            if let Some(name) = name {
                let scope_id = statement.scope.as_ref().map_or(NO_SCOPE_ID, |(scope, _)| scope.id);
                self.statements.insert(*name, statement.sql.len(), scope_id);
                self.next_batch.parsed_names.push(*name);
            }
            self.shared.counters.cache_misses.increment();
        }
        Ok(subjects)
    }

    /// Returns what `statement` can do. Names without facts are added to `unknown`.
    pub(super) fn assess_statement(
        &mut self,
        statement: &PendingPrepare<'_>,
        unknown: &mut Subjects,
    ) -> Safety {
        match &statement.scope {
            // A COMMIT runs deferred triggers.
            None if statement.info.commits_transaction => Safety::UserCode,
            None => Safety::BuiltIn,
            Some(_) if !self.profile.supports_catalog_query() => Safety::UserCode,
            Some((scope, _)) => {
                let syntax = self.protocol().string_syntax();
                scope.assess_statement(statement.sql, &statement.info, syntax, unknown)
            }
        }
    }

    /// After the batch of [`start_describe_batch`](Self::start_describe_batch): completes the
    /// facts, resolves the types, and caches the descriptions.
    pub(super) fn finish_describe(
        &mut self,
        pending: &[PendingPrepare<'_>],
        descriptions: &[RawDescription],
        looked_up: Subjects,
    ) -> Result<Vec<Statement>> {
        if descriptions.len() != pending.len() {
            return Err(Error::new(ErrorKind::Database, "the server did not describe a statement"));
        }
        if let Some((scope, _)) = pending.iter().find_map(|statement| statement.scope.as_ref()) {
            let rows = self.protocol().take_recorded_rows();
            scope.record_facts(looked_up, &rows);
            self.complete_facts(scope, pending, descriptions)?;
        }
        pending
            .iter()
            .zip(descriptions)
            .map(|(statement, raw)| self.build_statement(statement, raw))
            .collect()
    }

    /// Looks up custom types, and the names in the definitions of views, policies and domains.
    fn complete_facts(
        &mut self,
        scope: &Scope,
        pending: &[PendingPrepare<'_>],
        descriptions: &[RawDescription],
    ) -> Result<()> {
        while self.profile.supports_catalog_query() {
            let mut unknown = Subjects::default();
            for (statement, raw) in pending.iter().zip(descriptions) {
                self.assess_statement(statement, &mut unknown);
                let parameters = Message::iter(&raw.parameters).flat_map(Message::parameter_oids);
                let columns = Message::iter(&raw.columns).flat_map(Message::columns);
                scope.find_unknown_types(
                    parameters.chain(columns.map(|(_, oid)| oid)),
                    &mut unknown,
                );
            }
            if unknown.is_empty() {
                break;
            }
            self.start_batch_with_lookup(Some(&scope.build_lookup_params(&unknown)))?;
            self.send_batch()?;
            self.finish_batch()?;
            let rows = self.protocol().take_recorded_rows();
            scope.record_facts(unknown, &rows);
        }
        // The driver's cached types must not be older than the facts that guard them.
        let version = (scope.id, scope.type_count());
        if std::mem::replace(&mut self.namespace.type_cache_version, version) != version {
            self.driver.clear_type_cache();
        }
        Ok(())
    }

    fn build_statement(
        &mut self,
        pending: &PendingPrepare<'_>,
        raw: &RawDescription,
    ) -> Result<Statement> {
        let parameters = match Message::iter(&raw.parameters).next() {
            Some(message) if message.parameter_oids().len() > usize::from(u16::MAX) => {
                return Err(pending.annotate_error(Error::usage(format!(
                    "the statement has {} parameters, and PostgreSQL allows 65535 parameters; use \
                     execute_many or an array",
                    message.parameter_oids().len()
                ))));
            }
            Some(message) => self.driver.resolve_parameters(message)?,
            None => Vec::new(),
        };
        let result = self.resolve_columns(&raw.columns)?;
        let mut safety = self.assess_statement(pending, &mut Subjects::default());
        if safety < Safety::BuiltIn && parameters.iter().any(can_have_constraint) {
            safety = Safety::UserCode;
        }
        let description = Arc::new(Description {
            name: pending.name,
            sql: pending.sql.into(),
            scope_id: pending.scope.as_ref().map_or(NO_SCOPE_ID, |(scope, _)| scope.id),
            info: pending.info,
            safety,
            parameters,
            result,
            reparse_count: AtomicU32::new(0),
            run_record: RunRecord::default(),
        });
        match (&pending.scope, &mut self.namespace.private) {
            _ if !pending.is_cacheable() => {}
            (Some((_, false)), Some(private)) => private.descriptions.insert(&description),
            (Some((_, false)), None) => {}
            _ => self.shared.catalog.descriptions.lock().insert(&description),
        }
        Ok(Statement { description, was_cached: false })
    }

    /// Returns the columns of a RowDescription, or `None` for NoData.
    pub(super) fn resolve_columns(
        &mut self,
        message: &[u8],
    ) -> Result<Option<postgres::Statement>> {
        let description = Message::iter(message).find(|m| m.tag() == backend::ROW_DESCRIPTION);
        description.map(|description| self.driver.resolve_columns(description)).transpose()
    }

    /// Whether the last batch failed at a statement of the caller, and not in its prefix.
    pub(super) fn has_statement_failed(&mut self) -> bool {
        let evidence = self.protocol().evidence();
        evidence.error().is_some() && evidence.statement_index().is_some()
    }

    /// Removes `statement` from the caches.
    pub(super) fn invalidate_statement(&mut self, statement: &Statement) {
        let description = &statement.description;
        self.shared.catalog.descriptions.lock().remove(description);
        self.namespace
            .private
            .iter_mut()
            .for_each(|private| private.descriptions.remove(description));
        self.statements.remove(&description.name, self.driver.connection().protocol_mut());
    }

    /// Handles an `error` in converting the parameters or columns of `statement`. Their types may
    /// have changed, so a cached statement is described again, with types from the server.
    #[cold]
    pub(super) fn retry_with_current_types(
        &mut self,
        statement: &Statement,
        error: Error,
    ) -> Error {
        if !statement.was_cached {
            return error;
        }
        self.invalidate_statement(statement);
        let Description { parameters, .. } = &*statement.description;
        let columns = statement.description.columns().iter().map(postgres::Column::type_);
        if parameters
            .iter()
            .chain(columns)
            .any(|t| postgres::types::Type::from_oid(t.oid()).is_none())
        {
            self.namespace.distrusts_pool = true;
            self.namespace.discard_private_scope();
        }
        error.with_retry(RetryPolicy::Reprepare)
    }

    /// Invalidates `statement` if the server's `error` for it can mean that it is stale.
    #[cold]
    pub(super) fn invalidate_if_stale(&mut self, statement: &Statement, error: Error) -> Error {
        let Some(db_error) = error.as_db_error().filter(|_| self.has_statement_failed()) else {
            return error;
        };
        let code = db_error.code();
        if !["42", "0A", "26", "XX"].iter().any(|class| code.code().starts_with(class)) {
            return error;
        }
        self.invalidate_statement(statement);
        if *code == SqlState::INVALID_SQL_STATEMENT_NAME {
            self.statements.remove_scope(None, self.driver.connection().protocol_mut());
        } else if db_error.routine() == Some("RevalidateCachedQuery") {
            // A schema change seldom affects only one statement.
            self.shared.catalog.version.record_confirmed_change();
        }
        if statement.was_cached && !self.protocol().evidence().has_statement_started() {
            error.with_retry(RetryPolicy::Reprepare)
        } else {
            error
        }
    }
}

/// Whether the description of a statement can depend on the objects that it names.
fn uses_names(info: &StatementInfo) -> bool {
    info.kind >= StatementKind::Plannable && !info.ends_transaction
}

/// Whether receiving a value of this type can run a domain's constraint.
fn can_have_constraint(sql_type: &postgres::types::Type) -> bool {
    use postgres::types::Kind;
    match sql_type.kind() {
        Kind::Array(inner) | Kind::Range(inner) | Kind::Multirange(inner) => {
            can_have_constraint(inner)
        }
        Kind::Domain(_) | Kind::Composite(_) => true,
        _ => false,
    }
}

pub(super) fn reject_copy(info: &StatementInfo) -> Result<()> {
    if info.copies_in {
        return Err(Error::usage("COPY FROM STDIN needs its data; use copy_in or copy_rows"));
    }
    if info.copies_out {
        return Err(Error::usage("COPY TO STDOUT needs a writer; use copy_out"));
    }
    Ok(())
}
