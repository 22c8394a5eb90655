//! The steps that several query methods share.

use std::ops::ControlFlow;

use postgres::{Column, Row};

use super::source::{LeaseRequest, LeaseSource};
use crate::db::lease::LeaseRef;
use crate::db::reporting::CountRows;
use crate::db::row_stream::RowStream;
use crate::db::span::{Span, Subject};
use crate::driver::decode_rows;
use crate::error::Result;
use crate::session::operations::{Arguments, OnStop, Query, RowLimit, run_query};
use crate::session::{LeaseKind, QueryResult, Session};
use crate::value::{FromRow, RowMapper};

/// Returns the lease of `source`, or one acquired for `subject`, whose span includes the wait.
#[track_caller]
#[inline]
pub(super) fn acquire_for<'a>(
    source: &'a mut (impl LeaseSource + ?Sized),
    subject: Subject<'_>,
) -> Result<LeaseRef<'a>> {
    let is_transaction = matches!(subject, Subject::Transaction);
    let kind = if is_transaction { LeaseKind::Transaction } else { LeaseKind::Call };
    let span = match source.as_db() {
        Some(db) => db.open_span(subject),
        None => Span::default(),
    };
    let _entered = span.enter();
    let result = source.acquire_lease(LeaseRequest(kind));
    span.record_wait(result.as_ref().err());
    let mut lease = result?.0;
    lease.next_span = span;
    Ok(lease)
}

/// Like [`run`], for any `subject`.
#[track_caller]
#[inline]
pub(super) fn run_as<T: CountRows>(
    source: &mut (impl LeaseSource + ?Sized),
    subject: Subject<'_>,
    operation: impl FnMut(&mut Session) -> Result<T>,
) -> Result<T> {
    acquire_for(source, subject)?.run_as(subject, operation)
}

/// Runs `operation` on the session of `source`, or on one acquired for the call.
#[track_caller]
#[inline]
pub(super) fn run<T: CountRows>(
    source: &mut (impl LeaseSource + ?Sized),
    sql: &str,
    operation: impl FnMut(&mut Session) -> Result<T>,
) -> Result<T> {
    run_as(source, Subject::Sql(sql), operation)
}

/// Runs one statement. A `Db` has released the connection before the caller decodes the result.
#[track_caller]
#[inline]
fn fetch(
    source: &mut (impl LeaseSource + ?Sized),
    mut query: Query<'_, '_>,
    limit: RowLimit,
) -> Result<QueryResult> {
    match source.as_db().filter(|db| db.test_transaction.is_none()) {
        Some(db) => db.fetch(query, limit),
        None => run(source, query.sql, |session| run_query(session, &mut query, limit)),
    }
}

/// Runs one statement with all columns in binary format.
#[track_caller]
#[inline]
pub(super) fn fetch_binary(
    source: &mut (impl LeaseSource + ?Sized),
    sql: &str,
    params: Arguments<'_>,
    limit: RowLimit,
) -> Result<QueryResult> {
    fetch(source, Query { sql, params, select_formats: None }, limit)
}

/// Runs one statement, and maps its rows. The columns are resolved before it runs.
#[track_caller]
pub(super) fn fetch_mapped<T: FromRow>(
    source: &mut (impl LeaseSource + ?Sized),
    sql: &str,
    params: Arguments<'_>,
    limit: RowLimit,
) -> Result<Vec<T>> {
    let mut mapper: Option<RowMapper<T>> = None;
    let mut select_formats =
        |columns: &[Column]| Ok(mapper.insert(RowMapper::new(columns)?).formats().to_vec());
    let result =
        fetch(source, Query { sql, params, select_formats: Some(&mut select_formats) }, limit)?;
    let Some(mut mapper) = mapper else { return Ok(Vec::new()) };
    let mut values = Vec::with_capacity(result.row_count());
    for body in result.row_bodies() {
        values.push(mapper.map(result.columns(), body).map_err(|error| result.reject(error))?);
    }
    Ok(values)
}

/// Passes each row to `visit` until it breaks. Returns the break value and how the stream ended.
#[track_caller]
pub(super) fn visit_rows<B>(
    source: &mut (impl LeaseSource + ?Sized),
    sql: &str,
    params: Arguments<'_>,
    on_stop: OnStop,
    mut visit: impl FnMut(Row) -> ControlFlow<B>,
) -> Result<Option<(B, Result<()>)>> {
    let lease = acquire_for(source, Subject::Sql(sql))?;
    let mut stream = RowStream::start(lease, Query { sql, params, select_formats: None }, on_stop)?;
    while let Some(chunk) = stream.next_chunk()? {
        for row in decode_rows(stream.statement(), chunk).map_err(|error| stream.fail(error))? {
            stream.check_context()?;
            stream.row_count += 1;
            if let ControlFlow::Break(value) = visit(row) {
                return Ok(Some((value, stream.stop())));
            }
        }
    }
    Ok(None)
}
