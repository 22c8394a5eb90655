//! A statement whose rows are read as they arrive. `Rows` and the row callbacks are built on it.

use bytes::Bytes;
use postgres::{Column, Statement};

use super::lease::LeaseRef;
use super::reporting::Call;
use super::span::Subject;
use crate::context::CallContext;
use crate::error::{Error, Result};
use crate::protocol::message::Message;
use crate::session::operations::{OnStop, Query, start_stream};

pub(super) struct RowStream<'a> {
    /// `None` once the statement has ended, so that a `Db`'s connection is released then.
    lease: Option<LeaseRef<'a>>,
    sql: Box<str>,
    call: Call,
    /// The number of rows that the caller has read, and at the end that of the command tag.
    pub(super) row_count: u64,
    context: CallContext,
    statement: Option<Statement>,
    /// `chunk[offset..]` holds the DataRow messages that have not been returned.
    chunk: Bytes,
    offset: usize,
}

impl<'a> RowStream<'a> {
    #[track_caller]
    pub(super) fn start(
        mut lease: LeaseRef<'a>,
        mut query: Query<'_, '_>,
        on_stop: OnStop,
    ) -> Result<RowStream<'a>> {
        let subject = Subject::Sql(query.sql);
        let call = lease.start_call(subject);
        let _entered = call.span.enter();
        let result =
            lease.run_from(call.started_at, |session| start_stream(session, &mut query, on_stop));
        let statement = result.map_err(|mut error| {
            lease.finish_call(&call, subject, Err(&mut error));
            error
        })?;
        let context = lease.session().context();
        let (sql, chunk) = (query.sql.into(), Bytes::new());
        Ok(RowStream {
            lease: Some(lease),
            sql,
            call,
            row_count: 0,
            context,
            statement,
            chunk,
            offset: 0,
        })
    }

    pub(super) fn statement(&self) -> Option<&Statement> {
        self.statement.as_ref()
    }

    #[inline]
    pub(super) fn columns(&self) -> &[Column] {
        self.statement.as_ref().map_or(&[], Statement::columns)
    }

    /// Returns the next run of DataRow messages, or `None` after the last.
    pub(super) fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        // Dropping the old chunk first lets the connection reuse its buffer.
        (self.chunk, self.offset) = (Bytes::new(), 0);
        let Some(lease) = &mut self.lease else { return Ok(None) };
        let _entered = self.call.span.enter();
        let mut result = lease.session().advance_stream(&mut self.row_count);
        if !matches!(result, Ok(Some(_))) {
            self.finish(result.as_mut().err());
        }
        result
    }

    /// Returns the columns and the body of the next DataRow, or `None` after the last.
    #[inline]
    pub(super) fn next_row(&mut self) -> Result<Option<(&[Column], &[u8])>> {
        if self.offset == self.chunk.len() {
            let Some(chunk) = self.next_chunk()? else { return Ok(None) };
            self.chunk = chunk;
        }
        self.check_context()?;
        let row =
            Message::iter(&self.chunk[self.offset..]).next().expect("a chunk has whole messages");
        self.offset += row.bytes().len();
        self.row_count += 1;
        Ok(Some((self.columns(), row.body())))
    }

    /// Fails the stream if the deadline has passed, which includes the caller's own time.
    #[inline]
    pub(super) fn check_context(&mut self) -> Result<()> {
        self.context.check().map_err(|error| self.fail(error))
    }

    /// Cancels the statement because of `error`, and returns it with the commit status.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        let Some(lease) = &mut self.lease else { return error };
        let _entered = self.call.span.enter();
        let mut error = lease.session().fail_stream(error);
        self.finish(Some(&mut error));
        error
    }

    /// Ends the stream without returning the remaining rows.
    pub(super) fn stop(&mut self) -> Result<()> {
        let Some(lease) = &mut self.lease else { return Ok(()) };
        let _entered = self.call.span.enter();
        let mut result = lease.session().stop_stream();
        self.finish(result.as_mut().err());
        result
    }

    fn finish(&mut self, error: Option<&mut Error>) {
        (self.chunk, self.offset) = (Bytes::new(), 0);
        if let Some(mut lease) = self.lease.take() {
            let result = error.map_or(Ok(Some(self.row_count)), Err);
            lease.finish_call(&self.call, Subject::Sql(&self.sql), result);
            // The span ends with the statement, even if the caller keeps its `Rows`.
            self.call.span = Default::default();
        }
    }
}

impl Drop for RowStream<'_> {
    fn drop(&mut self) {
        if self.lease.is_some() && std::thread::panicking() {
            self.fail(Error::usage("the caller panicked while reading rows"));
        } else if let Err(error) = self.stop() {
            log::warn!("a statement failed after its Rows was dropped: {error}");
        }
    }
}
