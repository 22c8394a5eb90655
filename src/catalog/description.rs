//! Statement descriptions, and a least-recently-used cache of them.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use lru::LruCache;
use postgres::types::Type;
use postgres::{Column, Statement};

use super::{RunRecord, Safety};
use crate::protocol::StatementName;
use crate::protocol::message::Message;
use crate::sql::StatementInfo;

/// The server's memory for a statement is many times its text, so caches limit the text too.
pub(crate) const MAX_SQL_BYTES: usize = 4 << 20;

/// What the server reported about a statement. It is valid on every connection of its scope.
pub(crate) struct Description {
    /// The name under which connections prepare it.
    pub(crate) name: StatementName,
    pub(crate) sql: Box<str>,
    pub(crate) scope_id: u64,
    pub(crate) info: StatementInfo,
    pub(crate) safety: Safety,
    pub(crate) parameters: Vec<Type>,
    /// The result columns, in the form that the row decoder needs. `None` if it returns no rows.
    pub(crate) result: Option<Statement>,
    /// How many more executions must parse it again, to avoid a generic plan that was slow.
    pub(crate) reparse_count: AtomicU32,
    pub(crate) run_record: RunRecord,
}

impl Description {
    #[inline]
    pub(crate) fn columns(&self) -> &[Column] {
        self.result.as_ref().map_or(&[], Statement::columns)
    }

    /// Whether a RowDescription or NoData has the same column names and types.
    pub(crate) fn has_columns(&self, description: Message<'_>) -> bool {
        let columns = self.columns().iter();
        description.columns().eq(columns.map(|c| (c.name().as_bytes(), c.type_().oid())))
    }

    /// Returns whether this execution must parse the statement again, and counts it.
    #[inline]
    pub(crate) fn take_reparse(&self) -> bool {
        let decrement = |count: u32| count.checked_sub(1);
        self.reparse_count.try_update(Ordering::Relaxed, Ordering::Relaxed, decrement).is_ok()
    }
}

pub(crate) struct DescriptionCache {
    /// Keyed by a hash of scope and SQL, so that a lookup does not allocate. A collision is a miss.
    descriptions: LruCache<u64, Arc<Description>>,
    hasher: RandomState,
    capacity: usize,
    sql_bytes: usize,
}

impl DescriptionCache {
    pub(crate) fn new(capacity: usize) -> DescriptionCache {
        let (descriptions, hasher) = (LruCache::unbounded(), RandomState::new());
        DescriptionCache { descriptions, hasher, capacity, sql_bytes: 0 }
    }

    #[inline]
    pub(crate) fn get(&mut self, scope_id: u64, sql: &str) -> Option<Arc<Description>> {
        let description = self.descriptions.get(&self.hasher.hash_one((scope_id, sql)))?;
        (description.scope_id == scope_id && *description.sql == *sql)
            .then(|| Arc::clone(description))
    }

    pub(crate) fn insert(&mut self, description: &Arc<Description>) {
        if description.sql.len() > MAX_SQL_BYTES {
            return;
        }
        self.sql_bytes += description.sql.len();
        let replaced = self.descriptions.put(self.find_key(description), Arc::clone(description));
        self.sql_bytes -= replaced.map_or(0, |replaced| replaced.sql.len());
        while (self.descriptions.len() > self.capacity || self.sql_bytes > MAX_SQL_BYTES)
            && let Some((_, evicted)) = self.descriptions.pop_lru()
        {
            self.sql_bytes -= evicted.sql.len();
        }
    }

    pub(crate) fn remove(&mut self, description: &Description) {
        let removed = self.descriptions.pop(&self.find_key(description));
        self.sql_bytes -= removed.map_or(0, |removed| removed.sql.len());
    }

    fn find_key(&self, description: &Description) -> u64 {
        self.hasher.hash_one((description.scope_id, &*description.sql))
    }
}
