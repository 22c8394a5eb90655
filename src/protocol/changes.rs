//! What the statements of a lease have changed in the session and in the schema.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::message::ErrorResponse;
use crate::context::CancelReason;

/// The first words of the command tags that do not change the schema.
const NEUTRAL_COMMANDS: &[&str] = &[
    "SELECT",
    "INSERT",
    "UPDATE",
    "DELETE",
    "MERGE",
    "COPY",
    "FETCH",
    "MOVE",
    "SHOW",
    "BEGIN",
    "START",
    "COMMIT",
    "ROLLBACK",
    "SAVEPOINT",
    "RELEASE",
    "LOCK",
    "DECLARE",
    "CLOSE",
    "NOTIFY",
    "LISTEN",
    "UNLISTEN",
    "TRUNCATE",
    "ANALYZE",
    "VACUUM",
    "EXPLAIN",
    "CHECKPOINT",
    "REFRESH",
    "REINDEX",
    "CLUSTER",
    "COMMENT",
    "DO",
    "CALL",
    "SET",
    "RESET",
    "PREPARE",
    "",
];

/// Counts the schema changes that a pool's connections have committed.
#[derive(Debug, Default)]
pub(crate) struct SchemaVersion {
    confirmed_count: AtomicU64,
    suspected_count: AtomicU64,
}

impl SchemaVersion {
    /// The number of changes after which cached descriptions must be discarded.
    #[inline]
    pub(crate) fn confirmed_count(&self) -> u64 {
        self.confirmed_count.load(Ordering::Acquire)
    }

    /// The number of possible changes, after which cached descriptions must be checked.
    #[inline]
    pub(crate) fn suspected_count(&self) -> u64 {
        self.suspected_count.load(Ordering::Acquire)
    }

    pub(crate) fn record_confirmed_change(&self) {
        self.confirmed_count.fetch_add(1, Ordering::AcqRel);
    }

    fn record_suspected_change(&self) {
        self.suspected_count.fetch_add(1, Ordering::AcqRel);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    Suspected,
    Confirmed,
}

/// What has happened on a connection since the start of its lease.
#[derive(Debug, Default)]
pub(crate) struct SessionChanges {
    /// Whether anything but verified reads has run since the last reset.
    pub(crate) needs_reset: bool,
    /// Whether the SQL text showed a change that outlasts the transaction.
    pub(crate) has_visible_change: bool,
    /// Whether a setting that affects parsing or planning may have changed.
    pub(crate) has_changed_settings: bool,
    /// Whether DEALLOCATE or DISCARD ALL has run.
    pub(crate) has_removed_prepared_statements: bool,
    /// Whether LOAD has run. No reset unloads a library.
    pub(crate) has_loaded_library: bool,
    pub(crate) has_temporary_objects: bool,
    /// How many statements have changed the schema, temporary objects included.
    pub(crate) schema_change_count: u64,
    pub(crate) saw_read_only_error: bool,
    /// The last error other than 25P02, which only says that the transaction has already failed.
    pub(crate) last_error: Option<ErrorResponse>,
    /// Whether the caller's own SQL has ended the current transaction.
    pub(crate) has_ended_transaction: bool,
    /// Why the current transaction was rolled back while it was idle.
    pub(crate) idle_rollback_reason: Option<CancelReason>,
    /// Whether a statement of the current transaction returned other columns than expected.
    pub(crate) has_stale_statement: bool,
    /// The DDL that other connections have not been told about.
    unpublished_ddl: Option<Certainty>,
    /// The original values of the reported parameters that now differ.
    original_parameters: HashMap<String, String>,
}

impl SessionChanges {
    /// Whether a parameter that the server reports differs from its value at the start.
    #[inline]
    pub(crate) fn has_changed_parameters(&self) -> bool {
        !self.original_parameters.is_empty()
    }

    /// Whether a changed parameter affects which objects a statement's text refers to.
    pub(crate) fn has_changed_name_resolution(&self) -> bool {
        ["session_authorization", "standard_conforming_strings"]
            .into_iter()
            .any(|name| self.original_parameters.contains_key(name))
    }

    /// Forgets what belongs to the previous transaction.
    pub(crate) fn start_transaction(&mut self) {
        (self.has_ended_transaction, self.has_stale_statement) = (false, false);
        self.idle_rollback_reason = None;
    }

    /// Records DDL that no command tag showed.
    pub(crate) fn record_hidden_ddl(&mut self, is_certain: bool, may_be_temporary: bool) {
        self.schema_change_count += 1;
        self.has_temporary_objects |= may_be_temporary;
        let certainty = if is_certain { Certainty::Confirmed } else { Certainty::Suspected };
        self.unpublished_ddl = self.unpublished_ddl.max(Some(certainty));
    }

    pub(super) fn record_parameter(&mut self, name: &str, previous: String, value: &str) {
        // SET LOCAL is reported twice: when it is set, and when the transaction ends.
        if self.original_parameters.entry(name.to_owned()).or_insert(previous) == value {
            self.original_parameters.remove(name);
        }
    }

    pub(super) fn record_command_tag(&mut self, tag: &str) {
        match tag.split(' ').next().unwrap_or_default() {
            command if NEUTRAL_COMMANDS.contains(&command) => {}
            "DEALLOCATE" => self.has_removed_prepared_statements = true,
            "DISCARD" => {
                self.has_removed_prepared_statements |= tag == "DISCARD ALL";
                self.schema_change_count += 1;
            }
            "LOAD" => self.has_loaded_library = true,
            _ => {
                self.schema_change_count += 1;
                self.unpublished_ddl = Some(Certainty::Confirmed);
            }
        }
    }

    /// Tells the pool's other connections about DDL that may now be committed.
    pub(super) fn publish_ddl(&mut self, version: &SchemaVersion) {
        match self.unpublished_ddl.take() {
            None => {}
            // If the object may have been temporary, the catalog must decide.
            Some(Certainty::Confirmed) if !self.has_temporary_objects => {
                version.record_confirmed_change()
            }
            Some(_) => version.record_suspected_change(),
        }
    }
}
