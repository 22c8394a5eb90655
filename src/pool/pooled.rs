//! The guard that owns an acquired connection and its slot.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use r2d2::ManageConnection;

use super::acquire::AcquireOptions;
use super::clock;
use super::clock::Nanos;
use super::delegation::Claim;
use super::inner::{ActionsOf, PoolInner, StateOf};
use super::state::{AcquiredEntry, Payload};
use crate::error::Result;
use crate::telemetry::{CloseReason, Event};

const ENTRY_PRESENT: &str = "the entry is present until the guard is dropped";

/// A connection acquired from a [`Pool`](crate::Pool). Dropping it releases the connection.
pub struct Pooled<M: ManageConnection> {
    inner: Arc<PoolInner<M>>,
    acquired: Option<AcquiredEntry<M::Connection>>,
    discard: bool,
}

impl<M: ManageConnection> Pooled<M> {
    #[inline]
    pub(super) fn new(
        inner: Arc<PoolInner<M>>,
        acquired: AcquiredEntry<M::Connection>,
    ) -> Pooled<M> {
        Pooled { inner, acquired: Some(acquired), discard: false }
    }

    /// Closes the connection instead of releasing it for reuse.
    pub fn discard(mut self) {
        self.discard = true;
    }

    /// Closes this broken connection and acquires another, ahead of all waiters.
    pub(crate) fn replace_connection(mut self, options: AcquireOptions<'_>) -> Result<Pooled<M>> {
        let acquired = self.acquired.take().expect(ENTRY_PRESENT);
        let result = self.release(acquired, Some(CloseReason::Broken), |state, now, actions| {
            state.reacquire(options.may_queue(), now, actions)
        });
        self.inner.acquire_slow(&options, result)
    }

    /// Ends the lease and runs `then` in the same critical section.
    #[inline]
    fn release<T>(
        &self,
        acquired: AcquiredEntry<M::Connection>,
        close_reason: Option<CloseReason>,
        then: impl FnOnce(&mut StateOf<M>, Nanos, &mut ActionsOf<M>) -> T,
    ) -> T {
        let ((location, since), outcome, now) = self.inner.update_state(|state, now, actions| {
            (state.release(acquired, close_reason, now, actions), then(state, now, actions), now)
        });
        self.inner
            .hook
            .emit(|| Event::Released { location, held: clock::elapsed_between(since, now) });
        outcome
    }

    /// Resets the pool, unless it has already been reset since this connection was created.
    pub(crate) fn invalidate_generation(&self) {
        let generation = self.acquired.as_ref().expect(ENTRY_PRESENT).entry.generation;
        self.inner.update_state(|state, _, actions| state.reset(Some(generation), actions));
    }

    /// Exempts this lease from the leak warning.
    pub(crate) fn disable_leak_warning(&self) {
        self.inner.state.lock().disable_leak_warning(self.acquired.as_ref().expect(ENTRY_PRESENT));
    }

    /// Claims the queued waiters whose payload `accepts`, which runs under the pool's lock.
    pub(crate) fn claim_waiters(
        &self,
        accepts: impl FnMut(&Arc<dyn Payload>) -> bool,
    ) -> Option<Claim<M>> {
        Claim::start(&self.inner, accepts)
    }
}

impl<M: ManageConnection> Drop for Pooled<M> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut acquired) = self.acquired.take() else { return };
        let has_broken =
            AssertUnwindSafe(|| self.inner.manager.has_broken(&mut acquired.entry.connection));
        let close_reason = if self.discard {
            Some(CloseReason::Retired)
        } else {
            catch_unwind(has_broken).unwrap_or(true).then_some(CloseReason::Broken)
        };
        self.release(acquired, close_reason, |_, _, _| ());
    }
}

impl<M: ManageConnection> Deref for Pooled<M> {
    type Target = M::Connection;

    #[inline]
    fn deref(&self) -> &M::Connection {
        &self.acquired.as_ref().expect(ENTRY_PRESENT).entry.connection
    }
}

impl<M: ManageConnection> DerefMut for Pooled<M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut M::Connection {
        &mut self.acquired.as_mut().expect(ENTRY_PRESENT).entry.connection
    }
}

impl<M: ManageConnection> fmt::Debug for Pooled<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pooled").finish_non_exhaustive()
    }
}
