//! The frontend messages of one round trip.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use bytes::{BufMut, BytesMut};
use postgres::types::Format;

use super::message::{self, Message, frontend};
use super::{CommitRisk, Protocol, Trailer};
use crate::error::{Error, Result};

/// PostgreSQL closes the connection of a client that sends a longer message.
const MAX_MESSAGE_LENGTH: usize = (1 << 30) - 2;

/// Leaves room in a message for a statement name, 65535 parameter types or a trailer.
const MAX_SQL_LENGTH: usize = MAX_MESSAGE_LENGTH - (1 << 20);

const SYNC_LENGTH: usize = 5;

/// The name of a prepared statement, unique within the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StatementName([u8; 25]);

impl StatementName {
    pub(crate) fn generate() -> StatementName {
        Self::with_prefix("millpond_")
    }

    fn with_prefix(prefix: &str) -> StatementName {
        // The random start keeps two processes from using one name for different SQL behind a
        // pooler that was not detected.
        static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| AtomicU64::new(fastrand::u64(..)));
        let name = format!("{prefix}{:016x}", NEXT.fetch_add(1, Ordering::Relaxed));
        StatementName(name.as_bytes().try_into().expect("the prefix has 9 bytes"))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// An internal statement that is prepared once on each connection that can keep it.
#[derive(Debug)]
pub(crate) struct Command {
    name: StatementName,
    pub(super) sql: String,
    /// The parameters that it has in a trailer.
    pub(super) params: Vec<String>,
}

impl Command {
    pub(crate) fn new(sql: impl Into<String>) -> Command {
        Command {
            name: StatementName::with_prefix("internal_"),
            sql: sql.into(),
            params: Vec::new(),
        }
    }

    pub(crate) fn with_params(self, params: Vec<String>) -> Command {
        Command { params, ..self }
    }
}

/// What happens to the transaction after the caller's statements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Nothing is added: the transaction stays open, or the caller's SQL ends it.
    #[default]
    Unchanged,
    /// The statements run outside a transaction block and commit by themselves.
    /// `allows_block` is false if running them inside one could change their behaviour.
    Autocommit { allows_block: bool },
    /// A COMMIT is appended.
    Commit,
}

/// A batch under construction: a prefix of internal commands, then the caller's statements.
///
/// The [`Protocol`] appends the ending, the trailer and the Sync when the batch is sent.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) risk: CommitRisk,
    pub(crate) ending: Ending,
    pub(crate) trailer: Option<Arc<Trailer>>,
    /// Whether notices are dropped, because the statements are not those of the connection's caller.
    pub(crate) mutes_notices: bool,
    pub(super) bytes: BytesMut,
    pub(super) prefix_length: usize,
    pub(super) prefix_count: usize,
    /// The number of Execute messages after the prefix, or of statements in a Query.
    pub(super) statement_count: usize,
    /// Whether the batch is a Query message of the simple protocol.
    pub(super) is_script: bool,
    pub(super) is_copy: bool,
    /// Whether the caller's first statement is a COMMIT, which must not roll back.
    pub(super) starts_with_commit: bool,
    pub(super) has_copy_data: bool,
    /// The index of the prefix command whose rows are recorded.
    pub(super) recorded_index: Option<usize>,
    /// Whether `postgres::Client` wrote the messages.
    pub(super) is_from_client: bool,
    /// The commands that this batch prepares.
    pub(super) parsed_commands: Vec<StatementName>,
}

impl Batch {
    /// Wraps the messages of a batch that `postgres::Client` wrote.
    pub(crate) fn from_client(mut bytes: BytesMut) -> Batch {
        let count_messages = |tag: u8| Message::iter(&bytes).filter(|m| m.tag() == tag).count();
        let statement_count = count_messages(frontend::EXECUTE);
        let is_script = count_messages(frontend::QUERY) > 0;
        if !is_script {
            bytes.truncate(bytes.len() - SYNC_LENGTH);
        }
        Batch { bytes, statement_count, is_script, is_from_client: true, ..Batch::default() }
    }

    /// Empties the batch and keeps its buffer.
    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        *self = Batch { bytes: std::mem::take(&mut self.bytes), ..Batch::default() };
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Makes all statements added so far part of the prefix, whose responses are not delivered.
    pub(crate) fn end_prefix(&mut self) {
        self.prefix_count += std::mem::take(&mut self.statement_count);
        self.prefix_length = self.bytes.len();
    }

    /// The index that the next command will have in the batch.
    pub(crate) fn next_index(&self) -> usize {
        self.prefix_count + self.statement_count
    }

    /// Has the rows of the next command recorded. It must become part of the prefix.
    pub(crate) fn record_next_rows(&mut self) {
        self.recorded_index = Some(self.next_index());
    }

    /// Adds the RELEASE of `savepoint`, also to a script.
    pub(crate) fn push_release(&mut self, savepoint: &str) -> Result<()> {
        if !self.is_script {
            return self.push_sql(&format!("RELEASE {savepoint}"));
        }
        self.bytes.truncate(self.bytes.len() - 1);
        self.bytes.put_slice(format!("\n;RELEASE {savepoint}\0").as_bytes());
        self.statement_count += 1;
        finish_message(&mut self.bytes, 0)
    }

    /// Adds all the data of the COPY FROM STDIN that was just added. If the COPY fails, the server
    /// skips the data with the rest of the batch.
    pub(crate) fn push_copy_data(&mut self, data: &[u8]) -> Result<()> {
        let start = self.bytes.len();
        message::write(frontend::COPY_DATA, &[data], &mut self.bytes);
        finish_message(&mut self.bytes, start)?;
        frontend::copy_done(&mut self.bytes);
        self.has_copy_data = true;
        Ok(())
    }

    /// Adds a Query message. It must be the only content of the batch.
    pub(crate) fn push_script(&mut self, sql: impl AsRef<[u8]>) -> Result<()> {
        validate_sql(sql.as_ref())?;
        self.is_script = true;
        message::write(frontend::QUERY, &[sql.as_ref(), b"\0"], &mut self.bytes);
        Ok(())
    }

    /// Adds one execution of `sql`, which has no parameters, as the unnamed statement.
    pub(crate) fn push_sql(&mut self, sql: &str) -> Result<()> {
        self.push_parse(None, sql, [])?;
        self.push_text_execution(None, &[])
    }

    /// Adds one execution of `command`. Its parameters and results are in text format.
    pub(crate) fn push_command(
        &mut self,
        command: &Command,
        params: &[String],
        protocol: &Protocol,
    ) -> Result<()> {
        let name = protocol.keeps_commands.then_some(&command.name);
        if !name.is_some_and(|name| protocol.prepared_commands.contains(name)) {
            // An earlier batch may have prepared it and then failed.
            name.inspect(|name| self.push_close(name));
            self.push_parse(name, &command.sql, [])?;
            self.parsed_commands.extend(name);
        }
        self.push_text_execution(name, params)
    }

    /// Adds a Parse. `None` is the unnamed statement, here and in the other methods.
    pub(crate) fn push_parse(
        &mut self,
        name: Option<&StatementName>,
        sql: &str,
        parameter_oids: impl IntoIterator<Item = u32>,
    ) -> Result<()> {
        validate_sql(sql.as_bytes())?;
        let name = message::decode_text(name_bytes(name));
        frontend::parse(name, sql, parameter_oids, &mut self.bytes)
            .map_err(|error| Error::usage(format!("cannot encode the Parse message: {error}")))
    }

    pub(crate) fn push_describe_statement(&mut self, name: Option<&StatementName>) {
        message::write(frontend::DESCRIBE, &[b"S", name_bytes(name), b"\0"], &mut self.bytes);
    }

    pub(crate) fn push_describe_portal(&mut self) {
        message::write(frontend::DESCRIBE, &[b"P\0"], &mut self.bytes);
    }

    /// Adds a Bind to the unnamed portal. `write_parameters` appends the format codes and values.
    /// `result_formats` has one entry for all columns, or one for each.
    #[inline]
    pub(crate) fn push_bind(
        &mut self,
        name: Option<&StatementName>,
        write_parameters: impl FnOnce(&mut BytesMut) -> Result<()>,
        result_formats: &[Format],
    ) -> Result<()> {
        let out = &mut self.bytes;
        let start = out.len();
        message::write(frontend::BIND, &[b"\0", name_bytes(name), b"\0"], out);
        write_parameters(out)?;
        out.put_u16(result_formats.len() as u16);
        result_formats.iter().for_each(|format| out.put_i16(*format as i16));
        finish_message(out, start)
    }

    /// Adds an Execute for all rows of the unnamed portal.
    #[inline]
    pub(crate) fn push_execute(&mut self) {
        self.statement_count += 1;
        message::write(frontend::EXECUTE, &[&[0; 5]], &mut self.bytes);
    }

    fn push_close(&mut self, name: &StatementName) {
        message::write(frontend::CLOSE, &[b"S", name.as_bytes(), b"\0"], &mut self.bytes);
    }

    fn push_text_execution(
        &mut self,
        name: Option<&StatementName>,
        params: &[String],
    ) -> Result<()> {
        let write_parameters = |out: &mut BytesMut| {
            out.put_u16(0);
            out.put_u16(params.len() as u16);
            for value in params {
                out.put_u32(value.len() as u32);
                out.put_slice(value.as_bytes());
            }
            Ok(())
        };
        self.push_bind(name, write_parameters, &[])?;
        self.push_execute();
        Ok(())
    }
}

#[inline]
fn name_bytes(name: Option<&StatementName>) -> &[u8] {
    name.map_or(b"", StatementName::as_bytes)
}

/// Sets the length field of the message that starts at `start` and ends at the end of `out`.
#[inline]
pub(crate) fn finish_message(out: &mut BytesMut, start: usize) -> Result<()> {
    let length = out.len() - start - 1;
    if length > MAX_MESSAGE_LENGTH {
        return Err(Error::usage(format!(
            "the values need a message of {length} bytes; PostgreSQL's limit is 1 GB"
        )));
    }
    out[start + 1..start + 5].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(())
}

fn validate_sql(sql: &[u8]) -> Result<()> {
    if sql.len() > MAX_SQL_LENGTH {
        let length = sql.len();
        return Err(Error::usage(format!("the SQL is {length} bytes; PostgreSQL's limit is 1 GB")));
    }
    match memchr::memchr(0, sql) {
        Some(offset) => Err(Error::usage(format!(
            "the SQL, or a name or setting in it, has a NUL character at byte {offset}, which \
             PostgreSQL does not accept"
        ))),
        None => Ok(()),
    }
}
