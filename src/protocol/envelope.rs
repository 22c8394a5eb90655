//! The commands that surround the caller's statements in a batch, and their responses.
//!
//! ```text
//! prefix   [BEGIN]   caller's statements   [BEGIN] COMMIT   trailer   Sync
//! ```
//!
//! The trailer, such as the session reset, must run after the commit because deferred triggers
//! read settings. `BEGIN; COMMIT` after an autocommit statement commits it without placing it in a
//! transaction block, so VACUUM and procedures that commit still work.
//!
//! A pooler takes the backend away when it sees an idle transaction status, and an error skips
//! the trailer. There the batch is *pinned* instead: BEGIN goes first and the commit is
//! `COMMIT AND CHAIN`, so that an error leaves a failed transaction, which keeps the backend until
//! the trailer has been sent again.

use std::sync::Arc;

use bytes::BytesMut;

use super::batch::{Batch, Command, Ending};
use super::message::{self, ErrorResponse, Message, backend, field, frontend};
use super::outcome::{Evidence, InternalFailure};
use super::{Protocol, TransactionStatus};

/// Follows a script, whose number of responses is not known in advance.
const END_MARKER_SQL: &str = "SELECT 1 AS \"millpond end of script\"";
const END_MARKER_COLUMN: &[u8] = b"millpond end of script";

const SCRIPT_BEGIN: &str = "BEGIN;";

/// Internal commands that run at the end of a batch.
#[derive(Debug)]
pub(crate) struct Trailer {
    pub(crate) commands: Vec<Command>,
    /// How many of the commands, counted from the first, have their results recorded.
    pub(crate) recorded_count: usize,
    /// Whether the commands reset the session.
    pub(crate) is_reset: bool,
    /// Whether the commands may be appended to a script, whose text the server logs on failure.
    pub(crate) allows_script: bool,
}

impl Trailer {
    /// Returns the commands as one script.
    fn to_script(&self) -> String {
        let commands: Vec<&str> = self.commands.iter().map(|command| &*command.sql).collect();
        commands.join(";")
    }
}

/// The part of the batch that the next response belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Section {
    /// The number of commands that have not completed.
    Prefix(usize),
    #[default]
    Caller,
    /// The number of commands up to and including the COMMIT that have not completed.
    Ending(usize),
    /// The number of commands that have completed.
    Trailer(usize),
    /// The trailer was skipped and has been sent again.
    Recovery,
}

/// The envelope of the batch in flight.
#[derive(Default)]
pub(super) struct Envelope {
    section: Section,
    /// Whether anything follows the caller's statements.
    has_suffix: bool,
    ending_count: usize,
    commits: bool,
    /// Whether the envelope's own BEGIN precedes the caller's statements.
    owns_transaction: bool,
    /// Whether a Query message was converted to the extended protocol.
    is_converted: bool,
    trailer: Option<Arc<Trailer>>,
    /// The column values that the recorded trailer commands returned.
    pub(super) recorded_values: Vec<String>,
    /// The number of prefix commands left when the one whose rows are recorded runs.
    recorded_prefix_count: Option<usize>,
    pub(super) recorded_rows: BytesMut,
}

impl Envelope {
    /// Adds the envelope to `batch`, and terminates it.
    pub(super) fn wrap(batch: &mut Batch, protocol: &Protocol) -> (Envelope, Evidence) {
        // A second statement in a Query would put the first in a transaction block.
        let is_convertible = batch.is_script && batch.statement_count == 1 && !batch.is_copy;
        let stays_script = batch.is_script && !is_convertible;
        let trailer = batch.trailer.take().filter(|trailer| trailer.allows_script || !stays_script);
        let is_pinned = protocol.pins_backend && trailer.as_ref().is_some_and(|t| t.is_reset);
        let owns_transaction =
            is_pinned && batch.ending == Ending::Autocommit { allows_block: true };
        let commit = if is_pinned { "COMMIT AND CHAIN" } else { "COMMIT" };
        let ending: &[&str] = match batch.ending {
            Ending::Autocommit { .. } if owns_transaction => &[commit],
            Ending::Autocommit { .. } if trailer.is_some() => &["BEGIN", commit],
            Ending::Commit => &[commit],
            _ => &[],
        };
        let has_suffix = trailer.is_some() || !ending.is_empty();
        let is_converted = has_suffix && is_convertible;
        if is_converted {
            convert_script(batch);
        }
        let mut evidence = Evidence {
            risk: batch.risk,
            is_script: batch.is_script,
            statement_count: batch.statement_count,
            ..Evidence::default()
        };
        let mut envelope = Envelope {
            has_suffix,
            ending_count: ending.len() + usize::from(batch.is_script),
            commits: !ending.is_empty(),
            owns_transaction,
            is_converted,
            trailer,
            ..Envelope::default()
        };
        let chain_end = (is_pinned && envelope.commits).then_some("COMMIT");
        if !batch.is_script {
            envelope.wrap_statements(batch, ending, chain_end, protocol);
        } else if has_suffix {
            envelope.wrap_script(batch, ending, chain_end);
        }
        let prefix_count = batch.prefix_count + usize::from(owns_transaction);
        envelope.section = Section::Prefix(prefix_count);
        envelope.recorded_prefix_count = batch.recorded_index.map(|index| prefix_count - index);
        envelope.skip_empty_sections(&mut evidence);
        (envelope, evidence)
    }

    fn wrap_statements(
        &self,
        batch: &mut Batch,
        ending: &[&str],
        chain_end: Option<&str>,
        protocol: &Protocol,
    ) {
        const VALID: &str = "internal SQL is validated when it is built";
        if self.owns_transaction {
            let statements = batch.bytes.split_off(batch.prefix_length);
            batch.push_sql("BEGIN").expect(VALID);
            batch.bytes.extend_from_slice(&statements);
        }
        // These are unnamed, so that DEALLOCATE in the caller's code cannot prevent the commit.
        ending.iter().for_each(|sql| batch.push_sql(sql).expect(VALID));
        for command in self.trailer.iter().flat_map(|trailer| &trailer.commands) {
            batch.push_command(command, &command.params, protocol).expect(VALID);
        }
        chain_end.inspect(|sql| batch.push_sql(sql).expect(VALID));
        frontend::sync(&mut batch.bytes);
    }

    fn wrap_script(&self, batch: &mut Batch, ending: &[&str], chain_end: Option<&str>) {
        let trailer = self.trailer.as_ref().map(|trailer| trailer.to_script());
        let suffix: Vec<&str> = [END_MARKER_SQL]
            .into_iter()
            .chain(ending.iter().copied())
            .chain(trailer.as_deref())
            .chain(chain_end)
            .collect();
        let begin = if self.owns_transaction { SCRIPT_BEGIN } else { "" };
        let query = batch.bytes.split();
        // The line break ends a comment on the script's last line.
        let parts =
            [begin.as_bytes(), script_text(&query), b"\n;", &suffix.join(";").into_bytes(), b"\0"];
        message::write(frontend::QUERY, &parts, &mut batch.bytes);
    }

    /// Whether the next DataRow belongs to the caller.
    #[inline]
    pub(super) fn is_in_caller_section(&self) -> bool {
        self.section == Section::Caller
    }

    /// Whether the next response belongs to the trailer, or to its repetition.
    pub(super) fn is_in_trailer(&self) -> bool {
        self.trailer.is_some() && matches!(self.section, Section::Trailer(_) | Section::Recovery)
    }

    /// Records `message` in `evidence`. Returns whether it answers one of the caller's statements.
    pub(super) fn record_response(
        &mut self,
        message: Message<'_>,
        evidence: &mut Evidence,
    ) -> bool {
        let is_complete = message.completes_statement();
        match &mut self.section {
            Section::Caller => return self.record_caller_response(message, evidence),
            Section::Prefix(count) if is_complete => {
                *count -= 1;
                evidence.completed_prefix_count += 1;
            }
            Section::Prefix(count)
                if message.tag() == backend::DATA_ROW
                    && Some(*count) == self.recorded_prefix_count =>
            {
                self.recorded_rows.extend_from_slice(message.bytes());
            }
            Section::Ending(_) if message.tag() == backend::BIND_COMPLETE => {
                evidence.has_commit_started = true;
            }
            Section::Ending(count) if is_complete => {
                *count -= 1;
                if *count == 0 && self.commits {
                    match message.command_tag() {
                        "COMMIT" => evidence.saw_final_commit = true,
                        _ => evidence.failure = Some(InternalFailure::CommitRolledBack),
                    }
                }
            }
            Section::Trailer(index) if is_complete => *index += 1,
            Section::Trailer(index)
                if message.tag() == backend::DATA_ROW
                    && self.trailer.as_ref().is_some_and(|t| *index < t.recorded_count) =>
            {
                let values = message.values().map(|value| message::decode_text(value).to_owned());
                self.recorded_values.extend(values);
            }
            _ => {}
        }
        self.skip_empty_sections(evidence);
        false
    }

    fn record_caller_response(&mut self, message: Message<'_>, evidence: &mut Evidence) -> bool {
        match message.tag() {
            backend::BIND_COMPLETE => evidence.started_count += 1,
            backend::ROW_DESCRIPTION
                if evidence.is_script
                    && self.has_suffix
                    && message.columns().map(|(name, _)| name).eq([END_MARKER_COLUMN]) =>
            {
                // The script has not committed yet, unlike one without a suffix.
                evidence.statement_count = evidence.completed_count;
                (evidence.started_count, evidence.has_commit_started) =
                    (evidence.completed_count, true);
                evidence.is_script = false;
                self.section = Section::Ending(self.ending_count);
                return false;
            }
            _ if message.completes_statement() => {
                evidence.completed_count += 1;
                if matches!(
                    message.command_tag(),
                    "COMMIT" | "COMMIT PREPARED" | "PREPARE TRANSACTION"
                ) {
                    evidence.saw_commit_tag = true;
                    evidence.saw_final_commit =
                        !evidence.is_script && evidence.completed_count == evidence.statement_count;
                }
                self.skip_empty_sections(evidence);
            }
            _ => {}
        }
        let is_extended_only = matches!(
            message.tag(),
            backend::PARSE_COMPLETE | backend::BIND_COMPLETE | backend::NO_DATA
        );
        !(self.is_converted && is_extended_only)
    }

    fn skip_empty_sections(&mut self, evidence: &mut Evidence) {
        if self.section == Section::Prefix(0) {
            evidence.is_prefix_complete = true;
            self.section = Section::Caller;
        }
        if self.section == Section::Caller
            && self.has_suffix
            && !evidence.is_script
            && evidence.completed_count == evidence.statement_count
        {
            self.section = Section::Ending(self.ending_count);
        }
        if self.section == Section::Ending(0) {
            self.section = Section::Trailer(0);
        }
    }

    /// Makes the position in `error` relative to the caller's script.
    pub(super) fn adjust_position(&self, error: &mut ErrorResponse, evidence: &Evidence) {
        if self.owns_transaction
            && evidence.is_script
            && let Ok(position) = error.get(field::POSITION).parse::<usize>()
        {
            error.set(field::POSITION, &position.saturating_sub(SCRIPT_BEGIN.len()).to_string());
        }
    }

    pub(super) fn trailer(&self) -> Option<&Trailer> {
        self.trailer.as_deref()
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.section == Section::Recovery
    }

    /// After a failed batch on a shared backend, appends a Query that repeats the skipped reset.
    /// Returns `false` if there is nothing to reset, or the caller's transaction is still open.
    pub(super) fn start_recovery(
        &mut self,
        status: TransactionStatus,
        evidence: &Evidence,
        out: &mut BytesMut,
    ) -> bool {
        let Some(trailer) = self.trailer().filter(|trailer| trailer.is_reset) else { return false };
        let is_past_caller = matches!(self.section, Section::Ending(_) | Section::Trailer(_));
        let rollback: &[u8] = match status {
            _ if self.is_recovering() => return false,
            TransactionStatus::Idle if evidence.may_have_executed() || is_past_caller => b"",
            TransactionStatus::Failed if self.owns_transaction || is_past_caller => b"ROLLBACK;",
            _ => return false,
        };
        message::write(frontend::QUERY, &[rollback, trailer.to_script().as_bytes(), b"\0"], out);
        self.section = Section::Recovery;
        true
    }
}

fn script_text(query: &[u8]) -> &[u8] {
    Message::iter(query).next().map_or(b"", |query| message::split_string(query.body()).0)
}

/// Replaces a Query of one statement by the equivalent messages of the extended protocol.
fn convert_script(batch: &mut Batch) {
    let query = batch.bytes.split();
    message::write(frontend::PARSE, &[b"\0", script_text(&query), &[0; 3]], &mut batch.bytes);
    message::write(frontend::BIND, &[&[0; 8]], &mut batch.bytes);
    batch.push_describe_portal();
    (batch.is_script, batch.statement_count) = (false, 0);
    batch.push_execute();
}
