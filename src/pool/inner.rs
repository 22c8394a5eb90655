//! Drives the state machine: owns its lock, the background threads and the manager.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use r2d2::ManageConnection;

use super::clock::{self, Nanos};
use super::state::{Action, Actions, BoxedEntry, ConnectFailure, PoolState, TaskHandle};
use super::timer::Timer;
use super::workers::Workers;
use crate::context::{Cancel, Signal};
use crate::error::{BoxError, Error, ErrorKind};
use crate::telemetry::{CloseReason, Event, Hook};

pub(super) type StateOf<M> = PoolState<<M as ManageConnection>::Connection, Signal>;
pub(super) type ActionsOf<M> = Actions<<M as ManageConnection>::Connection, Signal>;

/// Converts a manager's error to an [`Error`] and determines whether the server is full.
pub(super) type ErrorClassifier<M> =
    Box<dyn Fn(<M as ManageConnection>::Error) -> ConnectFailure + Send + Sync>;

/// The state shared by a pool's handles, leases and background threads.
pub(super) struct PoolInner<M: ManageConnection> {
    /// No I/O, logging or user callback runs while this lock is held.
    pub(super) state: Mutex<StateOf<M>>,
    /// Notified when a slot is freed. `close_and_wait` waits on it.
    pub(super) slot_freed: Condvar,
    pub(super) manager: M,
    pub(super) hook: Arc<Hook>,
    pub(super) close_token: Cancel,
    classify_error: ErrorClassifier<M>,
    workers: Workers<WorkerJob<M>>,
    timer: Timer,
}

/// A health check of `to_check`, or a connection attempt if that is `None`.
struct WorkerJob<M: ManageConnection> {
    inner: Arc<PoolInner<M>>,
    task: TaskHandle,
    to_check: Option<BoxedEntry<M::Connection>>,
}

impl<M: ManageConnection> PoolInner<M> {
    pub(super) fn new(
        manager: M,
        classify_error: ErrorClassifier<M>,
        hook: Arc<Hook>,
    ) -> PoolInner<M> {
        PoolInner {
            state: Mutex::new(PoolState::new()),
            slot_freed: Condvar::new(),
            manager,
            hook,
            close_token: Cancel::new(),
            classify_error,
            workers: Workers::new(WorkerJob::run),
            timer: Timer::default(),
        }
    }

    /// Applies `event` to the locked state, then unlocks it and executes the resulting actions.
    #[inline]
    pub(super) fn update_state<T>(
        self: &Arc<Self>,
        event: impl FnOnce(&mut StateOf<M>, Nanos, &mut ActionsOf<M>) -> T,
    ) -> T {
        let mut actions = Vec::new();
        let now = clock::now();
        let outcome = event(&mut self.state.lock(), now, &mut actions);
        if !actions.is_empty() {
            self.execute_actions(actions);
        }
        outcome
    }

    fn execute_actions(self: &Arc<Self>, mut actions: ActionsOf<M>) {
        // Closing a connection can be slow, so those actions run last.
        actions.sort_by_key(|action| matches!(action, Action::Close(..)));
        for action in actions {
            match action {
                Action::Wake(signal) => signal.notify(),
                Action::Connect(task) => self.spawn_task(task, None),
                Action::Check(task, entry) => self.spawn_task(task, Some(entry)),
                Action::Close(entry, reason) => self.close_connection(entry, reason),
                Action::Reschedule => self.wake_timer(),
                Action::ReportLeak(lease) => {
                    log::warn!("possible connection leak: held by {lease}")
                }
            }
        }
    }

    fn wake_timer(self: &Arc<Self>) {
        let inner = Arc::clone(self);
        let tick = move || {
            let next = inner.update_state(PoolState::tick);
            clock::elapsed_between(clock::now(), next)
        };
        if let Err(error) = self.timer.wake(tick) {
            log::error!("cannot start the pool's timer thread: {error}");
            self.state.lock().clear_next_tick();
        }
    }

    fn spawn_task(self: &Arc<Self>, task: TaskHandle, to_check: Option<BoxedEntry<M::Connection>>) {
        let job = WorkerJob { inner: Arc::clone(self), task, to_check };
        if let Err((job, error)) = self.workers.start(job) {
            // Without a worker, the job runs on this thread and may exceed the caller's deadline.
            log::warn!(
                "cannot spawn a worker thread; running the task on the calling thread: {error}"
            );
            job.run();
        }
    }

    fn run_connect(self: &Arc<Self>, task: TaskHandle) {
        let started = clock::now();
        let connect = AssertUnwindSafe(|| self.manager.connect().map_err(&self.classify_error));
        let result = catch_unwind(connect).unwrap_or_else(|panic| {
            let error = Error::panicked(ErrorKind::Connect, "connecting", &*panic);
            Err(ConnectFailure { error, server_full: false })
        });
        let took = clock::elapsed_between(started, clock::now());
        let error = result.as_ref().err().map(|failure| &failure.error);
        match error {
            Some(error) => log::warn!("connection attempt failed after {took:.1?}: {error}"),
            None => log::debug!("connected in {took:.1?}"),
        }
        self.hook.emit(|| Event::Dialled { took, error });
        let jitter = fastrand::u8(..);
        self.update_state(|state, now, actions| {
            state.finish_connect(task, result, jitter, now, actions)
        });
        self.slot_freed.notify_all();
    }

    fn run_health_check(self: &Arc<Self>, task: TaskHandle, mut entry: BoxedEntry<M::Connection>) {
        let check =
            || self.manager.is_valid(&mut entry.connection).map_err(|error| error.to_string());
        let result = catch_unwind(AssertUnwindSafe(check))
            .unwrap_or_else(|_| Err("is_valid panicked".into()));
        if let Err(message) = &result {
            log::warn!("health check of an idle connection failed: {message}");
        }
        self.update_state(|state, now, actions| {
            state.finish_health_check(task, entry, result.is_ok(), now, actions)
        });
    }

    fn close_connection(self: &Arc<Self>, entry: BoxedEntry<M::Connection>, reason: CloseReason) {
        if catch_unwind(AssertUnwindSafe(|| drop(entry))).is_err() {
            log::error!("dropping a connection panicked");
        }
        log::debug!("closed a connection: {reason}");
        self.hook.emit(|| Event::Closed { reason });
        self.update_state(PoolState::finish_close);
        self.slot_freed.notify_all();
    }

    pub(super) fn close(self: &Arc<Self>) {
        self.timer.stop();
        self.workers.stop();
        self.update_state(|state, _, actions| state.close(actions));
        self.close_token.cancel();
    }
}

impl<M: ManageConnection> WorkerJob<M> {
    fn run(self) {
        match self.to_check {
            Some(entry) => self.inner.run_health_check(self.task, entry),
            None => self.inner.run_connect(self.task),
        }
    }
}

/// Wraps a manager's error, unless it is already an [`Error`], as it is for `Db`.
pub(super) fn to_connect_error(error: BoxError) -> Error {
    match error.downcast::<Error>() {
        Ok(error) => *error,
        Err(source) => Error::with_source(ErrorKind::Connect, source).context("cannot connect"),
    }
}
