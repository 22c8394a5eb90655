//! One statement or one script, from start to end.

use std::sync::Arc;

use bytes::BytesMut;

use super::{Arguments, FormatSelector};
use crate::catalog::query::Subjects;
use crate::catalog::{Description, Safety};
use crate::error::{Error, ErrorKind, Result, RetryPolicy};
use crate::session::Session;
use crate::session::execution::{BINARY_RESULTS, QueryResult};
use crate::session::prepare::{
    ExecutionMode, Lookup, PendingPrepare, RawDescription, Statement, reject_copy,
};
use crate::session::response::Response;
use crate::sql::{StatementInfo, StatementKind};
use crate::value;

/// How many rows the caller expects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowLimit {
    /// The rows are discarded.
    CountOnly,
    ExactlyOne,
    AtMostOne,
    Unlimited,
}

impl RowLimit {
    /// The number of rows that must be kept.
    fn max_rows(self) -> usize {
        match self {
            RowLimit::CountOnly => 0,
            RowLimit::ExactlyOne | RowLimit::AtMostOne => 2,
            RowLimit::Unlimited => usize::MAX,
        }
    }

    pub(crate) fn check(self, result: QueryResult) -> Result<QueryResult> {
        let (kind, message) = match (self, result.row_bodies().take(2).count()) {
            (RowLimit::ExactlyOne, 0) => (ErrorKind::NoRows, "the query returned no rows"),
            (RowLimit::ExactlyOne | RowLimit::AtMostOne, 2) => {
                (ErrorKind::TooManyRows, "the query returned more than one row")
            }
            _ => return Ok(result),
        };
        Err(result.reject(Error::new(kind, message)))
    }
}

/// One statement to run.
pub(crate) struct Query<'a, 'f> {
    pub(crate) sql: &'a str,
    pub(crate) params: Arguments<'a>,
    /// Without one, all columns are in binary format.
    pub(crate) select_formats: Option<FormatSelector<'f>>,
}

impl Query<'_, '_> {
    /// Starts a batch with one execution of `statement`.
    #[inline]
    pub(super) fn push_to(&mut self, session: &mut Session, statement: &Statement) -> Result<()> {
        let formats =
            self.select_formats.as_mut().map(|select| select(statement.description.columns()));
        let formats =
            formats.transpose().map_err(|e| session.retry_with_current_types(statement, e))?;
        session.start_batch()?;
        session.push_fallback_timeout(&statement.description.info)?;
        session.push_execution(
            statement,
            self.params,
            formats.as_deref().unwrap_or(BINARY_RESULTS),
            false,
        )
    }
}

pub(crate) fn ping(session: &mut Session) -> Result<()> {
    session.execute_internal(if session.profile.is_admin_console { "SHOW VERSION" } else { "" })
}

/// Has the server describe `sql`. The cache is bypassed, because a table may have been dropped.
pub(crate) fn prepare(session: &mut Session, sql: &str) -> Result<Arc<Description>> {
    match session.look_up_description(sql, false)? {
        Lookup::Cached(statement) => Ok(statement.description),
        Lookup::Missing(pending) => Ok(session.describe_statement(pending)?.description),
    }
}

#[inline]
pub(crate) fn run_query(
    session: &mut Session,
    query: &mut Query<'_, '_>,
    limit: RowLimit,
) -> Result<QueryResult> {
    let statement = match session.look_up_statement(query.sql, ExecutionMode::Single)? {
        Lookup::Cached(statement) => statement,
        Lookup::Missing(pending) if can_run_undescribed(session, query, &pending) => {
            match run_undescribed(session, query, pending, limit)? {
                Ok(result) => return limit.check(result),
                Err(statement) => statement,
            }
        }
        Lookup::Missing(pending) => session.describe_statement(pending)?,
    };
    let Description { info, safety, .. } = &*statement.description;
    query.push_to(session, &statement)?;
    session.plan_batch(info, *safety);
    // A verified read on a `Db` is repeated if its connection turns out to be closed.
    let is_repeatable = *safety == Safety::Verified && session.lease.skips_socket_check;
    session.send_batch_checking_socket(!is_repeatable)?;
    let pending = session.read_result(&statement, limit.max_rows())?;
    session.finish_batch()?;
    session.reject_open_transaction()?;
    if *safety == Safety::Verified {
        let result_bytes = pending.result.measure_rows() + pending.discarded_bytes;
        statement.description.run_record.record_run(session.latency.last_excess(), result_bytes);
    }
    if pending.changed_columns.is_some() && query.select_formats.is_some() {
        return Err(session.reject_changed_columns(&statement));
    }
    let is_committed = session.last_commit_status.may_have_committed();
    limit.check(session.finish_result(pending, is_committed)?)
}

/// Whether the statement can be described and executed in one batch. If the caller must see the
/// columns first, it has to be a read that can be repeated in another format.
fn can_run_undescribed(
    session: &mut Session,
    query: &Query<'_, '_>,
    pending: &PendingPrepare<'_>,
) -> bool {
    query.params.is_empty()
        && !pending.info.has_parameters
        && (query.select_formats.is_none()
            || session.assess_statement(pending, &mut Subjects::default()) == Safety::Verified)
}

/// Returns the result, or the statement if it must run again with other result formats.
fn run_undescribed(
    session: &mut Session,
    query: &mut Query<'_, '_>,
    pending: PendingPrepare<'_>,
    limit: RowLimit,
) -> Result<Result<QueryResult, Statement>> {
    let safety = session.assess_statement(&pending, &mut Subjects::default());
    let pending = [pending];
    let subjects = session.start_describe_batch(&pending, true)?;
    let write_params = |out: &mut BytesMut| value::write_parameters(&(), &[], out);
    // Text is the only format that every type has.
    let is_text = limit == RowLimit::CountOnly && pending[0].info.kind != StatementKind::Plannable;
    let formats = if is_text { &[] } else { BINARY_RESULTS };
    session.batch.push_bind(pending[0].statement_name(), write_params, formats)?;
    session.batch.push_execute();
    session.plan_batch(&pending[0].info, safety);
    session.send_batch()?;

    let mut raw = RawDescription { parameters: BytesMut::new(), columns: BytesMut::new() };
    let mut result = QueryResult::default();
    loop {
        let response = session.next_response().map_err(|error| pending[0].annotate_error(error))?;
        match session.expect_statement_response(response)? {
            Response::RowDescription(columns) => raw.columns = columns,
            Response::Data(rows) if result.chunks.len() < limit.max_rows() => {
                result.chunks.push(rows.freeze())
            }
            Response::Complete(count) => break result.count = count,
            _ => {}
        }
    }
    session.finish_batch()?;
    session.reject_open_transaction()?;
    result.is_committed = session.last_commit_status.may_have_committed();
    if pending[0].info.kind != StatementKind::Plannable {
        if !result.chunks.is_empty() {
            session.driver.clear_type_cache();
            result.statement =
                session.resolve_columns(&raw.columns).map_err(|error| result.reject(error))?;
        }
        return Ok(Ok(result));
    }

    let statement = match session.finish_describe(&pending, &[raw], subjects) {
        Ok(mut statements) => statements.remove(0),
        Err(error) if safety == Safety::Verified => return Err(error),
        Err(_) if result.chunks.is_empty() => return Ok(Ok(result)),
        Err(error) => return Err(result.reject(error).with_retry(RetryPolicy::Never)),
    };
    result.is_committed &= statement.description.safety != Safety::Verified;
    result.statement = statement.description.result.clone();
    if let Some(select_formats) = &mut query.select_formats
        && select_formats(result.columns())?
            .iter()
            .any(|format| matches!(format, postgres::types::Format::Text))
    {
        return Ok(Err(statement));
    }
    Ok(Ok(result))
}

/// Runs any number of statements in the simple protocol.
pub(crate) fn run_script(session: &mut Session, sql: &str) -> Result<()> {
    let info = session.protocol().inspect_sql(sql);
    reject_copy(&info)?;
    session.validate_statement(&info, ExecutionMode::Single)?;
    plan_simple_query(session, sql.as_bytes(), info)?;
    session.send_batch()?;
    session.finish_batch()?;
    session.reject_open_transaction()
}

/// Builds a batch that is one Query message with the caller's `sql`.
pub(super) fn plan_simple_query(
    session: &mut Session,
    sql: &[u8],
    mut info: StatementInfo,
) -> Result<()> {
    match session.build_fallback_timeout_sql(&info) {
        Some(timeout_sql) => {
            info.statement_count += 1;
            session.start_script([timeout_sql.as_bytes(), b";", sql].concat())?;
            session.next_batch.sql_prefix_length = timeout_sql.len() + 1;
        }
        None => session.start_script(sql)?,
    }
    let safety =
        if info.kind >= StatementKind::Plannable { Safety::UserCode } else { Safety::BuiltIn };
    session.plan_batch(&info, safety);
    Ok(())
}
