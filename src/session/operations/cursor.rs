//! Server-side cursors.
//!
//! DECLARE and FETCH contain the cursor's unique name, so they use the unnamed statement and are
//! never cached. Only the description of the caller's query is.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;
use postgres::error::SqlState;
use postgres::types::{Format, Type};

use super::{Arguments, FormatSelector};
use crate::error::{Error, Result};
use crate::session::Session;
use crate::session::execution::QueryResult;
use crate::session::prepare::{ExecutionMode, Statement};
use crate::value;

/// A cursor that the server has opened.
pub(crate) struct DeclaredCursor {
    /// Unique within the process, so that no other transaction has a cursor of this name.
    name: String,
    query: Statement,
    columns: Option<postgres::Statement>,
    formats: Vec<Format>,
}

impl DeclaredCursor {
    /// FETCH takes a 32-bit count.
    pub(crate) const MAX_FETCH_COUNT: usize = i32::MAX as usize;

    pub(crate) fn sql(&self) -> &str {
        &self.query.description.sql
    }

    /// Fails unless the cursor belongs to the transaction of `session`.
    pub(crate) fn check_transaction(&self, session: &Session) -> Result<()> {
        if session.has_cursor(&self.name) {
            return Ok(());
        }
        Err(Error::usage(
            "the cursor is not open in `tx`: it belongs to another transaction, or the transaction \
             or savepoint that opened it has ended",
        ))
    }

    /// Returns the next `max_rows` rows, or fewer at the end of the result.
    pub(crate) fn fetch(&self, session: &mut Session, max_rows: usize) -> Result<QueryResult> {
        let description = &self.query.description;
        session.start_batch()?;
        session.push_fallback_timeout(&description.info)?;
        push_fetch(session, &self.name, max_rows.min(Self::MAX_FETCH_COUNT), &self.formats)?;
        session.batch.push_execute();
        session.plan_batch(&description.info, description.safety);
        session.send_batch()?;
        let pending = session.read_result(&self.query, usize::MAX)?;
        session.finish_batch()?;
        Ok(QueryResult { statement: self.columns.clone(), ..pending.result })
    }

    /// Queues a CLOSE for the transaction's next batch.
    pub(crate) fn close(&self, session: &mut Session) {
        session.close_cursor_later(&self.name);
    }
}

/// Opens a cursor for `sql` in the innermost scope.
pub(crate) fn declare_cursor(
    session: &mut Session,
    sql: &str,
    params: Arguments<'_>,
    select_formats: FormatSelector<'_>,
) -> Result<DeclaredCursor> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let name = format!("millpond_cursor_{}", NEXT_ID.fetch_add(1, Ordering::Relaxed));
    let query = session.resolve_statement(sql, ExecutionMode::Single)?;
    let description = &query.description;
    if description.result.is_none() {
        return Err(Error::usage("`sql` returns no rows, so it cannot be the query of a cursor"));
    }
    let mut formats = select_formats(description.columns())
        .map_err(|error| session.retry_with_current_types(&query, error))?;

    session.start_batch()?;
    session.push_fallback_timeout(&description.info)?;
    let declare_sql = format!("DECLARE {name} NO SCROLL CURSOR FOR {sql}");
    session.next_batch.sql_prefix_length = declare_sql.len() - sql.len();
    session.batch.push_parse(None, &declare_sql, description.parameters.iter().map(Type::oid))?;
    let write_params =
        |out: &mut BytesMut| value::write_parameters(params, &description.parameters, out);
    let bound = session.batch.push_bind(None, write_params, &[]);
    bound.map_err(|error| session.retry_with_current_types(&query, error))?;
    session.batch.push_execute();
    // DECLARE parses the query again, so an empty FETCH reports the columns that it has now.
    push_fetch(session, &name, 0, &[])?;
    session.batch.push_describe_portal();
    session.batch.push_execute();
    session.plan_batch(&description.info, description.safety);
    session.send_batch()?;
    session.read_result(&query, 0).map_err(explain_declare_error)?;
    let changed_columns = session.read_result(&query, 0)?.changed_columns;
    session.finish_batch()?;

    session.register_cursor(name.clone());
    let mut columns = description.result.clone();
    if let Some(message) = changed_columns {
        session.driver.clear_type_cache();
        let resolved = session.resolve_columns(&message).and_then(|resolved| {
            formats = select_formats(resolved.as_ref().map_or(&[], postgres::Statement::columns))?;
            Ok(resolved)
        });
        columns = resolved.inspect_err(|_| session.close_cursor_later(&name))?;
    }
    Ok(DeclaredCursor { name, query, columns, formats })
}

/// Adds the Parse and Bind of a FETCH.
fn push_fetch(
    session: &mut Session,
    name: &str,
    row_count: usize,
    formats: &[Format],
) -> Result<()> {
    session.batch.push_parse(None, &format!("FETCH {row_count} FROM {name}"), [])?;
    let write_params = |out: &mut BytesMut| value::write_parameters(&(), &[], out);
    session.batch.push_bind(None, write_params, formats)
}

/// The server has already accepted the query, so a syntax error means that DECLARE does not take it.
fn explain_declare_error(error: Error) -> Error {
    if error.code() != Some(&SqlState::SYNTAX_ERROR) {
        return error;
    }
    error.with_hint("the query of a cursor must be a SELECT, VALUES or TABLE; use query_iter")
}
