//! Applies the session's rules to the SQL that the user sends through `postgres::Client`.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::BytesMut;

use crate::error::{Error, Result};
use crate::protocol::message::{Message, decode_text, frontend, split_string};
use crate::protocol::{Batch, Protocol, Trailer, TransactionStatus};
use crate::sql::StatementInfo;

const SAVEPOINT: &str = "SAVEPOINT millpond_client";
const RELEASE: &str = "RELEASE millpond_client";
const ROLLBACK_TO: &str = "ROLLBACK TO millpond_client; RELEASE millpond_client";

/// The rules for the client's next calls.
#[derive(Clone, Default)]
pub(crate) struct ClientRules {
    /// Whether a `Tx` is open, whose transaction the client must not end.
    pub(crate) is_in_managed_transaction: bool,
    /// The reset for each batch that leaves the session outside a transaction.
    pub(crate) reset: Option<Arc<Trailer>>,
}

#[derive(Default)]
pub(super) struct ClientRequests {
    pub(super) rules: ClientRules,
    /// While this is `Some`, it collects the SQL of each Query and Parse.
    pub(super) recorded_sql: Option<Vec<String>>,
    /// The client's prepared statements, by name.
    statements: HashMap<Vec<u8>, StatementInfo>,
    /// Whether the client's `transaction()` is open as a savepoint of the managed transaction.
    has_savepoint: bool,
}

impl ClientRequests {
    pub(super) fn record_close(&mut self, kind: u8, name: &[u8]) {
        if kind == b'S' {
            self.statements.remove(name);
        }
    }

    /// Returns the batch to send for the client's messages, and whether it is a rollback.
    pub(super) fn build_batch(
        &mut self,
        mut bytes: BytesMut,
        protocol: &mut Protocol,
    ) -> Result<(Batch, bool)> {
        let (mut executed, mut is_rollback, mut replacement) = (None, false, None);
        for message in Message::iter(&bytes) {
            let (first, rest) = split_string(message.body());
            match message.tag() {
                frontend::QUERY => {
                    let sql = decode_text(first);
                    is_rollback = sql.starts_with("ROLLBACK") && !sql.contains(';');
                    replacement = self.translate_transaction_control(sql);
                    executed = Some(self.inspect_sql(replacement.unwrap_or(sql), protocol));
                }
                frontend::PARSE => {
                    let info = self.inspect_sql(decode_text(split_string(rest).0), protocol);
                    self.statements.insert(first.to_vec(), info);
                }
                frontend::BIND => executed = self.statements.get(split_string(rest).0).copied(),
                // A portal that was bound by an earlier batch.
                frontend::EXECUTE => _ = executed.get_or_insert_default(),
                _ => {}
            }
        }
        if let Some(sql) = replacement {
            bytes.clear();
            frontend::query(sql, &mut bytes).expect("the SQL is a constant");
        }
        let mut batch = Batch::from_client(bytes);
        if let Some(info) = executed {
            if self.rules.is_in_managed_transaction && info.ends_transaction {
                return Err(Error::usage(
                    "COMMIT or ROLLBACK on postgres::Client would end the enclosing transaction; use \
                     Tx::commit or Tx::rollback",
                ));
            }
            protocol.validate_statement(&info)?;
            let is_in_transaction = protocol.status() != TransactionStatus::Idle;
            // A trailer cannot be placed between the Execute of a COPY and its data.
            if batch.plan_transaction(&info, is_in_transaction) && !info.copies_in {
                batch.trailer = self.rules.reset.clone();
            }
        }
        Ok((batch, is_rollback))
    }

    fn inspect_sql(&mut self, sql: &str, protocol: &Protocol) -> StatementInfo {
        if let Some(recorded_sql) = &mut self.recorded_sql {
            recorded_sql.push(sql.to_owned());
        }
        protocol.inspect_sql(sql)
    }

    /// Inside a `Tx`, turns the client's `transaction()` into a savepoint.
    fn translate_transaction_control(&mut self, sql: &str) -> Option<&'static str> {
        self.has_savepoint &= self.rules.is_in_managed_transaction;
        let replacement = match (sql, self.has_savepoint) {
            _ if !self.rules.is_in_managed_transaction => return None,
            ("BEGIN" | "START TRANSACTION", false) => SAVEPOINT,
            ("COMMIT", true) => RELEASE,
            ("ROLLBACK", true) => ROLLBACK_TO,
            _ => return None,
        };
        self.has_savepoint = !self.has_savepoint;
        Some(replacement)
    }

    /// Discards the state that belongs to a transaction that has ended.
    pub(super) fn end_managed_transaction(&mut self) {
        self.has_savepoint = false;
    }
}
