//! A notification for one blocked thread.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// An auto-reset event that one thread waits on and any thread can notify.
///
/// Each waiter has its own signal, so that a release wakes only the next waiter.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signal(Arc<Flag>);

#[derive(Debug, Default)]
struct Flag {
    is_set: Mutex<bool>,
    changed: Condvar,
    /// Present if the waiter blocks in `poll(2)` instead of on `changed`.
    writer: Option<UnixStream>,
}

impl Signal {
    /// Creates a signal that is notified by a write to `writer`, which must be non-blocking.
    pub(crate) fn with_writer(writer: UnixStream) -> Signal {
        Signal(Arc::new(Flag { writer: Some(writer), ..Flag::default() }))
    }

    pub(crate) fn notify(&self) {
        if let Some(mut writer) = self.0.writer.as_ref() {
            // If the buffer is full, the waiter is already notified.
            _ = writer.write(&[0]);
            return;
        }
        *self.0.is_set.lock() = true;
        self.0.changed.notify_one();
    }

    /// Blocks until the signal is notified or `deadline` passes, and then clears the signal.
    pub(crate) fn wait(&self, deadline: Option<Instant>) {
        let mut is_set = self.0.is_set.lock();
        if !*is_set {
            match deadline {
                Some(deadline) => _ = self.0.changed.wait_until(&mut is_set, deadline),
                None => self.0.changed.wait(&mut is_set),
            }
        }
        *is_set = false;
    }
}
