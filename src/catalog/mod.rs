//! What a pool knows about statements and the schema. This layer performs no I/O.
//!
//! A [`Description`] belongs to a [`Scope`], which holds the catalog's facts about the names and
//! types that its statements use. DDL on the pool's own connections invalidates every scope through
//! the [`SchemaVersion`]. For other sessions' DDL, a check compares the facts with the catalog.

mod description;
pub(crate) mod query;
mod run_record;
mod scope;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use lru::LruCache;
use parking_lot::Mutex;

pub(crate) use description::{Description, DescriptionCache, MAX_SQL_BYTES};
pub(crate) use run_record::RunRecord;
pub(crate) use scope::{Freshness, MAX_AGE, SchemaCheck, Scope, SearchSchemas};

use crate::protocol::SchemaVersion;

/// The number of search paths and roles whose facts are kept.
const MAX_SCOPE_COUNT: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// The pool keeps this many descriptions for each statement that one connection keeps prepared.
const DESCRIPTIONS_PER_STATEMENT: usize = 16;

/// The most that a statement can do, according to the catalog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Safety {
    /// A verified read: it has no side effects, so it needs no reset and can be repeated.
    #[default]
    Verified,
    /// A read with a volatile function, such as `random`, that a rollback would not affect.
    Cancellable,
    /// It can write or take locks, but runs only the server's own code.
    BuiltIn,
    /// It can run arbitrary code, or the catalog has not been asked.
    UserCode,
}

pub(crate) struct Catalog {
    pub(crate) version: Arc<SchemaVersion>,
    pub(crate) descriptions: Mutex<DescriptionCache>,
    scopes: Mutex<LruCache<Box<str>, Arc<Scope>>>,
    /// The scope that a new session last used. A queued caller has no session to ask.
    default_scope_id: AtomicU64,
}

impl Catalog {
    pub(crate) fn new(statement_cache_capacity: usize) -> Catalog {
        let capacity = statement_cache_capacity.saturating_mul(DESCRIPTIONS_PER_STATEMENT);
        Catalog {
            version: Arc::default(),
            descriptions: Mutex::new(DescriptionCache::new(capacity)),
            scopes: Mutex::new(LruCache::sparse(MAX_SCOPE_COUNT)),
            default_scope_id: AtomicU64::new(u64::MAX),
        }
    }

    pub(crate) fn set_default_scope(&self, scope: &Scope) {
        self.default_scope_id.store(scope.id, Ordering::Relaxed);
    }

    /// Returns the description of `sql` for a new session. Whoever sends it must check its scope.
    pub(crate) fn find_default_description(&self, sql: &str) -> Option<Arc<Description>> {
        self.descriptions.lock().get(self.default_scope_id.load(Ordering::Relaxed), sql)
    }

    /// Returns the valid scope for `key`, which identifies a server, user, role and search path.
    pub(crate) fn find_scope(
        &self,
        key: &str,
        list_schemas: impl FnOnce() -> SearchSchemas,
        now: Instant,
    ) -> Arc<Scope> {
        let mut scopes = self.scopes.lock();
        if let Some(scope) = scopes.get(key)
            && scope.freshness(&self.version, now) != Freshness::Invalid
        {
            return Arc::clone(scope);
        }
        let scope = Arc::new(Scope::new(&list_schemas(), &self.version, now));
        scopes.put(key.into(), Arc::clone(&scope));
        scope
    }
}
