//! The statements that are prepared on one connection.

use lru::LruCache;

use crate::catalog::MAX_SQL_BYTES;
use crate::protocol::{Protocol, StatementName};

struct PreparedStatement {
    sql_length: usize,
    scope_id: u64,
}

pub(super) struct StatementCache {
    statements: LruCache<StatementName, PreparedStatement>,
    capacity: usize,
    sql_bytes: usize,
}

impl StatementCache {
    pub(super) fn new(capacity: usize) -> StatementCache {
        StatementCache { statements: LruCache::unbounded(), capacity, sql_bytes: 0 }
    }

    /// Returns whether the statement is prepared, and marks it as recently used.
    #[inline]
    pub(super) fn touch(&mut self, name: &StatementName) -> bool {
        self.statements.get(name).is_some()
    }

    pub(super) fn insert(&mut self, name: StatementName, sql_length: usize, scope_id: u64) {
        let replaced = self.statements.put(name, PreparedStatement { sql_length, scope_id });
        self.sql_bytes += if replaced.is_none() { sql_length } else { 0 };
        if sql_length > MAX_SQL_BYTES {
            // It will be evicted anyway, and must not displace all the others first.
            self.statements.demote(&name);
        }
    }

    pub(super) fn remove(&mut self, name: &StatementName, protocol: &mut Protocol) {
        if let Some(statement) = self.statements.pop(name) {
            self.sql_bytes -= statement.sql_length;
            protocol.close_later(b'S', name.as_bytes());
        }
    }

    /// Closes the statements of the scope `scope_id`, or of every scope.
    pub(super) fn remove_scope(&mut self, scope_id: Option<u64>, protocol: &mut Protocol) {
        let matching =
            self.statements.iter().filter(|(_, s)| scope_id.is_none_or(|id| s.scope_id == id));
        let names: Vec<StatementName> = matching.map(|(name, _)| *name).collect();
        names.iter().for_each(|name| self.remove(name, protocol));
    }

    /// Enforces the limits. It runs between calls, so that no statement is closed while in use.
    #[inline]
    pub(super) fn trim(&mut self, protocol: &mut Protocol) {
        while (self.statements.len() > self.capacity || self.sql_bytes > MAX_SQL_BYTES)
            && let Some((&name, _)) = self.statements.peek_lru()
        {
            self.remove(&name, protocol);
        }
    }
}
