//! Which thread reads the listener's socket, and the background thread that reconnects and pings.
//!
//! A thread that blocks in `recv` reads the socket itself, which saves a thread switch for each
//! notification. The background thread reads it whenever no such reader is keeping up.

use std::os::fd::OwnedFd;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::subscription::Subscription;
use crate::backoff::Backoff;
use crate::connection::Poller;
use crate::context::CallContext;
use crate::db::Db;
use crate::db::dedicated::{build_resource_error, lock_mutex};
use crate::error::{Error, ErrorKind, Result};

const INITIAL_RECONNECT_DELAY: Duration = Duration::from_millis(20);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);

pub(super) const FEATURE_NAME: &str = "LISTEN";

pub(super) struct ListenerDriver {
    /// Has no deadline. Its tokens end the listener.
    db: Db,
    location: &'static Location<'static>,
    /// `None` once the listener has ended. It is locked during a command, but not while idle.
    subscription: Mutex<Option<Subscription>>,
    /// The error that ended the listener, if no token did.
    failure: OnceLock<String>,
    background_poller: Poller,
    reader_poller: Poller,
    /// Held by the one thread that is reading in `recv`.
    reader_lock: Mutex<()>,
    /// Whether a reader has found the socket empty since the background thread last waited.
    has_reader_caught_up: AtomicBool,
    /// Whether a thread may be blocked on the channel, so that the background thread must read.
    uses_channel: AtomicBool,
}

impl ListenerDriver {
    pub(super) fn new(
        db: Db,
        location: &'static Location<'static>,
        subscription: Subscription,
    ) -> Result<ListenerDriver> {
        Ok(ListenerDriver {
            db,
            location,
            subscription: Mutex::new(Some(subscription)),
            failure: OnceLock::new(),
            background_poller: Poller::new().map_err(build_resource_error)?,
            reader_poller: Poller::new().map_err(build_resource_error)?,
            reader_lock: Mutex::new(()),
            has_reader_caught_up: AtomicBool::new(false),
            uses_channel: AtomicBool::new(false),
        })
    }

    /// Fails if a token has ended the listener.
    pub(super) fn check_context(&self) -> Result<()> {
        self.db.context.check().map_err(|error| self.db.map_close_error(error))
    }

    /// Returns the reason why the background thread has exited.
    pub(super) fn build_exit_error(&self) -> Error {
        self.check_context().err().unwrap_or_else(|| {
            let cause = self.failure.get().map_or("its thread panicked", String::as_str);
            Error::usage(format!("the listener has ended: {cause}"))
        })
    }

    /// Runs a caller's `command` under the timeout of the `Db`.
    pub(super) fn run_command(
        &self,
        command: impl FnOnce(&mut Subscription, &CallContext) -> Result<()>,
    ) -> Result<()> {
        let context = self.db.build_context();
        let result = lock_mutex(&self.subscription, &context).and_then(|mut subscription| {
            command(subscription.as_mut().ok_or_else(|| self.build_exit_error())?, &context)
        });
        // The command may have buffered input, queued events or closed the connection.
        self.background_poller.signal().notify();
        self.reader_poller.signal().notify();
        result.map_err(|error| self.db.map_close_error(error))
    }

    /// From now on, the background thread reads all input.
    pub(super) fn switch_to_channel(&self) {
        if !self.uses_channel.swap(true, Ordering::SeqCst) {
            self.background_poller.signal().notify();
            self.reader_poller.signal().notify();
        }
    }

    /// Returns the right to call `read_input`, or `None` if the caller must wait on the channel.
    pub(super) fn lock_reader(&self) -> Option<MutexGuard<'_, ()>> {
        let guard = self.reader_lock.try_lock();
        if guard.is_none() {
            self.switch_to_channel();
        }
        guard.filter(|_| !self.uses_channel.load(Ordering::SeqCst))
    }

    /// Blocks until an event may have been queued, or until `deadline`.
    pub(super) fn read_input(&self, deadline: Option<Instant>) {
        let Some(socket) = self.receive_as_reader(deadline) else { return };
        self.has_reader_caught_up.store(true, Ordering::Relaxed);
        self.reader_poller.wait_for_input(socket.as_deref(), deadline);
        self.receive_as_reader(deadline);
    }

    /// Reads once. If there was no input, returns the socket to wait on, which is `None` during a
    /// reconnect.
    fn receive_as_reader(&self, deadline: Option<Instant>) -> Option<Option<Arc<OwnedFd>>> {
        let mut guard = match deadline {
            Some(deadline) => self.subscription.try_lock_until(deadline)?,
            None => self.subscription.lock(),
        };
        let subscription = guard.as_mut()?;
        let (has_progressed, socket) = (subscription.receive(), subscription.socket());
        if has_progressed && socket.is_none() {
            self.background_poller.signal().notify();
        }
        (!has_progressed).then_some(socket)
    }
}

/// The background thread.
impl ListenerDriver {
    pub(super) fn run(&self) {
        let _exit_guard = ExitGuard(self);
        let serve = || self.serve();
        if let Err(error) = self.db.context.with_waker(self.background_poller.signal(), serve) {
            _ = self.failure.set(error.to_string());
        }
    }

    /// Runs until a token is cancelled, or until no connection could ever subscribe.
    fn serve(&self) -> Result<()> {
        let context = &self.db.context;
        while context.check().is_ok() {
            let (has_progressed, socket, ping_at) = self.update_subscription(|subscription| {
                subscription.ping_if_due(context);
                (subscription.receive(), subscription.socket(), subscription.ping_at())
            });
            match socket {
                None => self.reconnect()?,
                Some(_) if has_progressed => {}
                Some(socket) if self.has_active_reader() => {
                    self.background_poller.wait_for_hangup(&socket, Some(ping_at));
                }
                Some(socket) => self.background_poller.wait_for_input(Some(&socket), Some(ping_at)),
            }
        }
        Ok(())
    }

    /// Whether the socket can be left to `recv` until the next ping is due.
    fn has_active_reader(&self) -> bool {
        let has_caught_up = self.has_reader_caught_up.swap(false, Ordering::Relaxed);
        (has_caught_up || self.reader_lock.is_locked()) && !self.uses_channel.load(Ordering::SeqCst)
    }

    fn reconnect(&self) -> Result<()> {
        let context = &self.db.context;
        let mut backoff = Backoff::new(INITIAL_RECONNECT_DELAY, MAX_RECONNECT_DELAY);
        loop {
            context.sleep(backoff.next_delay())?;
            let lease = self.db.acquire_dedicated(FEATURE_NAME, context.clone(), self.location);
            let result = lease.and_then(|lease| {
                self.update_subscription(|subscription| subscription.reconnect(lease, context))
            });
            let Err(error) = result else { return Ok(()) };
            context.check()?;
            // Class 22 means that the server's encoding cannot represent a channel's name.
            let is_data_error = error.code().is_some_and(|code| code.code().starts_with("22"));
            if error.kind() == ErrorKind::Usage || is_data_error {
                return Err(error);
            }
            log::warn!("the listener cannot reconnect yet: {error}");
        }
    }

    fn update_subscription<T>(&self, update: impl FnOnce(&mut Subscription) -> T) -> T {
        let mut guard = self.subscription.lock();
        let result = update(guard.as_mut().expect("only this thread removes the subscription"));
        drop(guard);
        if !self.uses_channel.load(Ordering::SeqCst) {
            self.reader_poller.signal().notify();
        }
        result
    }
}

/// Closes the connection and the channel when the background thread exits, also by a panic.
struct ExitGuard<'a>(&'a ListenerDriver);

impl Drop for ExitGuard<'_> {
    fn drop(&mut self) {
        let subscription = self.0.subscription.lock().take();
        drop(subscription);
        self.0.reader_poller.signal().notify();
    }
}
