//! The types that are an [`Executor`], and where each gets its lease.

use std::fmt;
use std::sync::Arc;

use super::QueryMethods;
use crate::db::lease::LeaseRef;
use crate::db::{AdvisoryLock, Conn, Db, LeaderLock, Tx};
use crate::error::Result;
use crate::session::LeaseKind;

/// Anything that runs queries: a [`Db`], [`Conn`] or [`Tx`], also through a reference, a `Box`, a
/// lock guard or an `Arc<Db>`.
///
/// A bound on it provides all the [query methods of `Db`](Db#queries), with `&mut self`. To store
/// an executor without a type parameter, use [`AnyExecutor`].
///
/// ```
/// use millpond::Executor;
///
/// fn greet(db: &mut impl Executor, name: &str) -> millpond::Result<String> {
///     db.query_scalar("SELECT 'hello, ' || $1", &[&name])
/// }
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// assert_eq!(greet(&mut &db, "pool")?, "hello, pool");
/// assert_eq!(db.transaction(|tx| greet(tx, "transaction"))?, "hello, transaction");
/// assert_eq!(greet(&mut std::sync::Arc::new(db), "arc")?, "hello, arc");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Executor: QueryMethods {}

impl<T: LeaseSource> QueryMethods for T {}
impl<T: LeaseSource> Executor for T {}

/// Any [`Executor`], for a struct that works with a `Db`, `Conn` or `Tx` without being generic.
///
/// ```
/// use millpond::AnyExecutor;
///
/// struct Clock<'a> {
///     db: AnyExecutor<'a>,
/// }
///
/// impl Clock<'_> {
///     fn read_year(&mut self) -> millpond::Result<i32> {
///         self.db.query_scalar("SELECT extract(year FROM now())", &[])
///     }
/// }
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let year = Clock { db: AnyExecutor::new(db.clone()) }.read_year()?;
/// assert!(db.transaction(|tx| Clock { db: AnyExecutor::new(tx) }.read_year())? >= year);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct AnyExecutor<'a>(Box<dyn LeaseSource + Send + 'a>);

impl<'a> AnyExecutor<'a> {
    /// Wraps an executor, or a mutable reference to one.
    pub fn new(executor: impl Executor + Send + 'a) -> AnyExecutor<'a> {
        AnyExecutor(Box::new(executor))
    }
}

impl fmt::Debug for AnyExecutor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyExecutor").finish_non_exhaustive()
    }
}

/// Other crates cannot name this trait, so they cannot implement [`Executor`].
pub trait LeaseSource {
    #[track_caller]
    #[doc(hidden)]
    fn acquire_lease(&mut self, request: LeaseRequest) -> Result<AcquiredLease<'_>>;

    /// The pool, if each call acquires a lease of its own.
    #[doc(hidden)]
    fn as_db(&self) -> Option<&Db>;
}

/// These wrappers keep private types out of the trait's signature.
#[derive(Debug)]
pub struct LeaseRequest(pub(super) LeaseKind);

#[derive(Debug)]
pub struct AcquiredLease<'a>(pub(super) LeaseRef<'a>);

/// Implements [`LeaseSource`] for each type, with the given method bodies.
macro_rules! impl_lease_source {
    ($([$($generics:tt)*] $type:ty),* => $methods:tt) => {
        $(impl<$($generics)*> LeaseSource for $type $methods)*
    };
}

impl_lease_source!([] Db, [] &Db, [] Arc<Db>, [] &Arc<Db> => {
    #[inline]
    fn acquire_lease(&mut self, request: LeaseRequest) -> Result<AcquiredLease<'_>> {
        Ok(AcquiredLease(LeaseRef::Owned(self.lease(request.0)?)))
    }

    #[inline]
    fn as_db(&self) -> Option<&Db> {
        Some(self)
    }
});

impl_lease_source!([] Conn, [] Tx<'_>, [] AdvisoryLock<'_> => {
    #[inline]
    fn acquire_lease(&mut self, _: LeaseRequest) -> Result<AcquiredLease<'_>> {
        Ok(AcquiredLease(LeaseRef::Borrowed(self.lease())))
    }

    #[inline]
    fn as_db(&self) -> Option<&Db> {
        None
    }
});

impl_lease_source!(
    [E: LeaseSource] &mut E,
    [E: LeaseSource] Box<E>,
    [E: LeaseSource] std::cell::RefMut<'_, E>,
    [E: LeaseSource] std::sync::MutexGuard<'_, E>,
    [E: LeaseSource] std::sync::RwLockWriteGuard<'_, E>,
    [R: parking_lot::lock_api::RawMutex, E: LeaseSource] parking_lot::lock_api::MutexGuard<'_, R, E>
=> {
    #[inline]
    fn acquire_lease(&mut self, request: LeaseRequest) -> Result<AcquiredLease<'_>> {
        (**self).acquire_lease(request)
    }

    #[inline]
    fn as_db(&self) -> Option<&Db> {
        (**self).as_db()
    }
});

impl LeaseSource for LeaderLock {
    fn acquire_lease(&mut self, _: LeaseRequest) -> Result<AcquiredLease<'_>> {
        self.borrow_lease().map(AcquiredLease)
    }

    fn as_db(&self) -> Option<&Db> {
        None
    }
}

impl LeaseSource for AnyExecutor<'_> {
    fn acquire_lease(&mut self, request: LeaseRequest) -> Result<AcquiredLease<'_>> {
        (*self.0).acquire_lease(request)
    }

    fn as_db(&self) -> Option<&Db> {
        (*self.0).as_db()
    }
}
