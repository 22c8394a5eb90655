//! Both sides of a claim: the waiter that offers its work, and the lease owner that does it.

use std::sync::Arc;

use r2d2::ManageConnection;

use super::Pooled;
use super::acquire::AcquireOptions;
use super::inner::PoolInner;
use super::state::{AcquireResult, ClaimKey, Payload};
use crate::error::Result;

impl<M: ManageConnection> PoolInner<M> {
    /// Acquires a connection, or returns `None` if another caller has served the payload instead.
    /// `build_payload` is called only if the caller is about to queue.
    #[inline]
    pub(super) fn acquire_or_delegate(
        self: &Arc<Self>,
        options: &AcquireOptions<'_>,
        build_payload: impl FnOnce() -> Option<Arc<dyn Payload>>,
    ) -> Result<Option<Pooled<M>>> {
        if options.context.cancel_reason().is_some() || !options.may_queue() {
            return self.acquire(options).map(Some);
        }
        let site = options.get_call_site();
        let result = self.update_state(|state, now, actions| {
            (!state.is_saturated(now)).then(|| state.try_acquire(site, true, now, actions))
        });
        if let Some(result) = result {
            return self.acquire_slow(options, result).map(Some);
        }
        let Some(payload) = build_payload() else { return self.acquire(options).map(Some) };
        let result = self.update_state(|state, now, actions| {
            let result = state.try_acquire(site, true, now, actions);
            if let AcquireResult::Wait(handle) = &result {
                state.attach_payload(handle.waiter_id, Arc::clone(&payload));
            }
            result
        });
        let AcquireResult::Wait(handle) = result else {
            return self.acquire_slow(options, result).map(Some);
        };
        let outcome = options
            .context
            .with_waker(&handle.waker, || self.wait(options, &handle, Some(&*payload)));
        outcome.transpose().map(|outcome| self.emit_acquire_event(options, outcome)).transpose()
    }
}

/// Waiters whose work the owner of a lease has taken on. Dropping it returns them to the queue, so
/// that neither an error nor a panic strands them.
pub(crate) struct Claim<M: ManageConnection> {
    inner: Arc<PoolInner<M>>,
    key: Option<ClaimKey>,
}

impl<M: ManageConnection> Claim<M> {
    /// Claims the waiters whose payload `accepts`, which runs under the pool's lock.
    pub(super) fn start(
        inner: &Arc<PoolInner<M>>,
        accepts: impl FnMut(&Arc<dyn Payload>) -> bool,
    ) -> Option<Claim<M>> {
        let key = inner.update_state(|state, now, _| state.claim_waiters(accepts, now))?;
        Some(Claim { inner: Arc::clone(inner), key: Some(key) })
    }

    /// Wakes the waiters, whose payloads must all have been served.
    pub(crate) fn finish(mut self) {
        if let Some(key) = self.key.take() {
            self.inner.update_state(|state, _, actions| state.finish_claim(key, actions));
        }
    }
}

impl<M: ManageConnection> Drop for Claim<M> {
    fn drop(&mut self) {
        if let Some(key) = self.key.take() {
            self.inner.update_state(|state, now, actions| state.return_claim(key, now, actions));
        }
    }
}
