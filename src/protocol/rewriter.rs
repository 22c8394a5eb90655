//! Replaces the named statements of `postgres::Client` by the unnamed statement, behind a pooler.
//!
//! In transaction mode each batch may reach a different backend, where a name is undefined or
//! refers to another client's SQL. Names therefore stay on the client, and each batch carries the
//! SQL that it needs:
//!
//! ```text
//! Parse(name)  Describe(name)  ->  Parse("")  Describe("")
//! Bind(name)                   ->  Parse("", parameter types)  Bind("")  Describe(portal)
//! ```
//!
//! The parameter types and the added Describe protect against an altered table, for which the
//! same bytes could represent different values.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::BytesMut;

use super::message::{self, Message, backend, frontend, split_string};

/// The name and type OID of each result column.
type Columns = Arc<[(Vec<u8>, u32)]>;

#[derive(Default)]
struct StatementDescription {
    sql: Vec<u8>,
    /// The body of a ParameterDescription, which has the same layout as the end of a Parse.
    parameter_types: Vec<u8>,
    columns: Columns,
}

/// How to handle the response to a Describe.
enum PendingDescribe {
    Forward,
    Store { name: Vec<u8>, description: StatementDescription },
    Compare(Columns),
}

/// How to handle one response.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum FilterAction {
    Forward,
    /// It answers a message that the rewriter added.
    Hide,
    ColumnsChanged,
}

#[derive(Default)]
pub(super) struct StatementRewriter {
    statements: HashMap<Vec<u8>, StatementDescription>,
    /// For each Parse in flight, whether the rewriter added it.
    pending_parses: VecDeque<bool>,
    pending_describes: VecDeque<PendingDescribe>,
}

impl StatementRewriter {
    /// Starts a batch. If the client wrote it, `client_messages` are rewritten in place.
    pub(super) fn start_batch(&mut self, client_messages: Option<&mut BytesMut>) {
        // An error skips the rest of a batch, so entries from the last one may remain.
        self.pending_parses.clear();
        self.pending_describes.clear();
        let Some(out) = client_messages else { return };
        let messages = out.split();
        let mut last_parsed_sql: &[u8] = b"";
        for message in Message::iter(&messages) {
            match (message.tag(), message.body()) {
                (frontend::PARSE, body) => {
                    let (_name, rest) = split_string(body);
                    last_parsed_sql = split_string(rest).0;
                    self.pending_parses.push_back(false);
                    message::write(frontend::PARSE, &[b"\0", rest], out);
                }
                (frontend::DESCRIBE, [b'S', name @ ..]) if name != b"\0" => {
                    let (name, sql) = (split_string(name).0.to_vec(), last_parsed_sql.to_vec());
                    let description = StatementDescription { sql, ..Default::default() };
                    self.pending_describes.push_back(PendingDescribe::Store { name, description });
                    message::write(frontend::DESCRIBE, &[b"S\0"], out);
                }
                (frontend::DESCRIBE, _) => {
                    self.pending_describes.push_back(PendingDescribe::Forward);
                    out.extend_from_slice(message.bytes());
                }
                (frontend::BIND, _) => self.rewrite_bind(message, out),
                _ => out.extend_from_slice(message.bytes()),
            }
        }
    }

    fn rewrite_bind(&mut self, bind: Message<'_>, out: &mut BytesMut) {
        let (portal, rest) = split_string(bind.body());
        let (name, values) = split_string(rest);
        let Some(StatementDescription { sql, parameter_types, columns }) =
            self.statements.get(name)
        else {
            return out.extend_from_slice(bind.bytes());
        };
        self.pending_parses.push_back(true);
        self.pending_describes.push_back(PendingDescribe::Compare(Arc::clone(columns)));
        message::write(frontend::PARSE, &[b"\0", sql, b"\0", parameter_types], out);
        message::write(frontend::BIND, &[portal, b"\0\0", values], out);
        message::write(frontend::DESCRIBE, &[b"P", portal, b"\0"], out);
    }

    pub(super) fn remove_statement(&mut self, name: &[u8]) {
        self.statements.remove(name);
    }

    pub(super) fn filter_response(&mut self, response: Message<'_>) -> FilterAction {
        match response.tag() {
            backend::PARSE_COMPLETE if self.pending_parses.pop_front() == Some(true) => {
                return FilterAction::Hide;
            }
            backend::PARAMETER_DESCRIPTION => {
                if let Some(PendingDescribe::Store { description, .. }) =
                    self.pending_describes.front_mut()
                {
                    description.parameter_types = response.body().to_vec();
                }
            }
            backend::ROW_DESCRIPTION | backend::NO_DATA => match self.pending_describes.pop_front()
            {
                Some(PendingDescribe::Store { name, mut description }) => {
                    description.columns =
                        response.columns().map(|(name, oid)| (name.to_vec(), oid)).collect();
                    self.statements.insert(name, description);
                }
                Some(PendingDescribe::Compare(expected)) => {
                    let expected = expected.iter().map(|(name, oid)| (name.as_slice(), *oid));
                    let is_same = response.columns().eq(expected);
                    return if is_same { FilterAction::Hide } else { FilterAction::ColumnsChanged };
                }
                Some(PendingDescribe::Forward) | None => {}
            },
            _ => {}
        }
        FilterAction::Forward
    }
}
