//! Builders of backend messages and of batches, and readers of the bytes that result.

use std::sync::Arc;

use test_support::messages::{build_data_row, build_error_response, build_message};

use crate::protocol::message::{Message, decode_text, frontend, split_string};
use crate::protocol::{Batch, Command, CommitRisk, Ending, Trailer};
use crate::sql::{StatementInfo, StringSyntax};

pub(super) type Messages = Vec<Vec<u8>>;

/// The responses to the query that the envelope appends to a script.
pub(super) const END_MARKER: &str = "T=millpond_end_of_script D=1 C=SELECT_1";

/// Builds backend messages from a space-separated `notation`. An underscore stands for a space.
///
/// | Token | Messages |
/// |---|---|
/// | `1`, `2`, `3`, `n` | ParseComplete, BindComplete, CloseComplete, NoData |
/// | `T=column`, `D=value` | RowDescription, DataRow |
/// | `C=tag`, `Z=status` | CommandComplete, ReadyForQuery |
/// | `run=tag` | `1 2 C=tag` |
/// | `E=code` | an ERROR from PostgreSQL |
/// | `terminate=code` | a FATAL from PostgreSQL's routine `ProcessInterrupts` |
/// | `FATAL=code` | a FATAL that names no routine |
/// | `pooler=severity/code` | an error without the unlocalized severity, as PgBouncer sends |
/// | `WARNING=routine` | a NoticeResponse |
pub(crate) fn build_responses(notation: &str) -> Messages {
    notation.split_whitespace().flat_map(build_token_messages).collect()
}

fn build_token_messages(token: &str) -> Messages {
    let (kind, argument) = token.split_once('=').unwrap_or((token, ""));
    let value = argument.replace('_', " ");
    let build_fields =
        |tag, fields: String| build_message(tag, format!("{fields}\0Mit failed\0\0").as_bytes());
    vec![match kind {
        "run" => return build_responses(&format!("1 2 C={argument}")),
        "1" | "2" | "3" | "n" | "Z" => build_message(kind.as_bytes()[0], value.as_bytes()),
        "C" => build_message(b'C', format!("{value}\0").as_bytes()),
        "T" => build_message(b'T', &[&[0, 1], value.as_bytes(), &[0; 19]].concat()),
        "D" => build_data_row(value.as_bytes()),
        "E" => build_error_response("ERROR", &value),
        "FATAL" => build_error_response("FATAL", &value),
        "terminate" => build_fields(b'E', format!("SFATAL\0VFATAL\0C{value}\0RProcessInterrupts")),
        "pooler" => build_fields(b'E', format!("S{}", value.replace('/', "\0C"))),
        "WARNING" => build_fields(b'N', format!("SWARNING\0VWARNING\0R{value}")),
        _ => panic!("unknown token {token:?}"),
    }]
}

/// Builds a startup without a password. The process ID is 1 and the secret key is 2.
pub(crate) fn build_startup_responses() -> Messages {
    vec![
        build_message(b'R', &[0; 4]),
        build_message(b'S', b"TimeZone\0UTC\0"),
        build_message(b'K', &[0, 0, 0, 1, 0, 0, 0, 2]),
        build_message(b'Z', b"I"),
    ]
}

/// Builds the messages that a server may send at any time.
pub(super) fn build_asynchronous_messages() -> Messages {
    vec![
        build_message(b'N', b"SNOTICE\0Ma notice\0\0"),
        build_message(b'S', b"TimeZone\0Asia/Tokyo\0"),
        build_message(b'A', b"\0\0\0\x01news\0\0"),
    ]
}

fn plan_batch(mut batch: Batch, sql: &str, is_in_transaction: bool) -> Batch {
    batch.plan_transaction(&StatementInfo::parse(sql, StringSyntax::Standard), is_in_transaction);
    batch
}

/// Builds an autocommit batch of the extended protocol.
pub(super) fn build_statement(sql: &str) -> Batch {
    build_pipeline(&[sql])
}

/// Builds an autocommit batch with one Execute for each of `statements`.
pub(super) fn build_pipeline(statements: &[&str]) -> Batch {
    let mut batch = Batch::default();
    statements.iter().for_each(|sql| batch.push_sql(sql).unwrap());
    plan_batch(batch, &statements.join(";"), false)
}

/// Builds a batch of the extended protocol for an open transaction block.
pub(super) fn build_transaction_statement(sql: &str) -> Batch {
    let mut batch = Batch::default();
    batch.push_sql(sql).unwrap();
    plan_batch(batch, sql, true)
}

/// Builds the last batch of a transaction: `statements`, to which the envelope appends COMMIT.
pub(super) fn build_commit(statements: &[&str]) -> Batch {
    Batch { risk: CommitRisk::Atomic, ending: Ending::Commit, ..build_pipeline(statements) }
}

pub(super) fn build_script(sql: &str) -> Batch {
    let mut batch = Batch::default();
    batch.push_script(sql).unwrap();
    plan_batch(batch, sql, false)
}

/// Builds a reset that consists of the command `RESET ALL`.
pub(super) fn build_reset() -> Trailer {
    let commands = vec![Command::new("RESET ALL")];
    Trailer { commands, recorded_count: 0, is_reset: true, allows_script: true }
}

pub(super) fn add_trailer(batch: Batch, trailer: Trailer) -> Batch {
    Batch { trailer: Some(Arc::new(trailer)), ..batch }
}

pub(super) fn add_reset(batch: Batch) -> Batch {
    add_trailer(batch, build_reset())
}

pub(crate) fn collect_tags(bytes: &[u8]) -> String {
    Message::iter(bytes).map(|message| char::from(message.tag())).collect()
}

/// Returns the SQL of each Parse and Query in `bytes`.
pub(super) fn collect_sql(bytes: &[u8]) -> Vec<&str> {
    Message::iter(bytes)
        .filter_map(|message| match message.tag() {
            frontend::PARSE => Some(split_string(message.body()).1),
            frontend::QUERY => Some(message.body()),
            _ => None,
        })
        .map(|text| decode_text(split_string(text).0))
        .collect()
}

pub(super) fn has_only_complete_messages(bytes: &[u8]) -> bool {
    Message::iter(bytes).map(|message| message.bytes().len()).sum::<usize>() == bytes.len()
}
