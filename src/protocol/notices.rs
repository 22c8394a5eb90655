//! Selects the notices that the caller's SQL caused, and holds them until they are taken.

use super::Protocol;
use super::message::{ErrorResponse, field};
use super::outcome::InternalFailure;

/// The server's routines that warn about a redundant BEGIN, COMMIT or ROLLBACK.
const TRANSACTION_ROUTINES: [&str; 3] =
    ["BeginTransactionBlock", "EndTransactionBlock", "UserAbortTransactionBlock"];

const MAX_PARSE_NOTICE_COUNT: usize = 64;

#[derive(Default)]
pub(super) struct Notices {
    /// Taken after each read, so the size of the read buffer bounds it.
    pending: Vec<ErrorResponse>,
    /// The notices from describing the current call's statements. The server repeats them if it
    /// parses a statement again to execute it.
    from_parse: Vec<ErrorResponse>,
    is_muted: bool,
    first_muted_index: Option<usize>,
}

impl Notices {
    pub(super) fn start_batch(&mut self, is_muted: bool) {
        (self.is_muted, self.first_muted_index) = (is_muted, None);
    }
}

impl Protocol {
    pub(super) fn record_notice(&mut self, notice: ErrorResponse) {
        if notice.get(field::ROUTINE) == "SyncRepWaitForLSN" {
            self.evidence.failure = Some(InternalFailure::ReplicationWaitCancelled);
        }
        if self.is_internal_notice(&notice) {
            return;
        }
        let Notices { pending, from_parse, is_muted, first_muted_index } = &mut self.notices;
        if *is_muted {
            first_muted_index.get_or_insert(self.evidence.completed_count);
            return;
        }
        if self.evidence.statement_count == 0 && !self.evidence.is_script {
            if from_parse.len() < MAX_PARSE_NOTICE_COUNT {
                from_parse.push(notice.clone());
            }
        } else if let Some(index) = from_parse.iter().position(|earlier| *earlier == notice) {
            from_parse.swap_remove(index);
            return;
        }
        pending.push(notice);
    }

    /// Deferred statements run in the prefix and deferred triggers in the COMMIT, so most notices
    /// there are the caller's.
    fn is_internal_notice(&self, notice: &ErrorResponse) -> bool {
        if self.envelope.is_in_caller_section() {
            return false;
        }
        self.envelope.is_in_trailer()
            || TRANSACTION_ROUTINES.contains(&notice.get(field::ROUTINE))
            || (notice.is_server_log() && notice.get(field::CONTEXT).is_empty())
    }

    /// Makes notices count as new although an earlier call received them.
    #[inline]
    pub(crate) fn clear_parse_notices(&mut self) {
        if !self.notices.from_parse.is_empty() {
            self.notices.from_parse.clear();
        }
    }

    #[inline]
    pub(crate) fn has_notices(&self) -> bool {
        !self.notices.pending.is_empty()
    }

    pub(crate) fn take_notices(&mut self) -> Vec<ErrorResponse> {
        std::mem::take(&mut self.notices.pending)
    }

    /// The index of the first statement of the batch whose notice was dropped because of
    /// [`Batch::mutes_notices`](super::Batch::mutes_notices).
    pub(crate) fn first_muted_index(&self) -> Option<usize> {
        self.notices.first_muted_index
    }
}
