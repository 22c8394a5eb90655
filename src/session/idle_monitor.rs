//! Rolls back a transaction whose call context ends while its owner is not using it.

use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use slab::Slab;

use super::Session;
use crate::connection::{Connection, TOKEN_POLL_INTERVAL};
use crate::driver::ConnectionHandle;
use crate::protocol::{Batch, ConnectionState, Trailer, TransactionStatus};

/// The monitor's thread exits after this many polls without a transaction.
const MAX_EMPTY_POLLS: usize = 50;

/// Polls the open transactions that have a deadline or a cancel token.
#[derive(Clone, Default)]
pub(super) struct IdleMonitor(Arc<Mutex<MonitorState>>);

#[derive(Default)]
struct MonitorState {
    transactions: Slab<MonitoredTransaction>,
    is_running: bool,
}

#[derive(Clone)]
struct MonitoredTransaction {
    connection: ConnectionHandle,
    reset: Option<Arc<Trailer>>,
}

/// Keeps a transaction monitored until it is dropped.
pub(super) struct Registration {
    monitor: IdleMonitor,
    key: usize,
}

impl IdleMonitor {
    fn register(&self, transaction: MonitoredTransaction) -> Registration {
        let mut state = self.0.lock();
        if !state.is_running {
            let monitor = self.clone();
            state.is_running = spawn_thread(move || monitor.run());
        }
        Registration { monitor: self.clone(), key: state.transactions.insert(transaction) }
    }

    fn run(&self) {
        let mut empty_poll_count = 0;
        loop {
            thread::sleep(TOKEN_POLL_INTERVAL);
            let mut state = self.0.lock();
            empty_poll_count = if state.transactions.is_empty() { empty_poll_count + 1 } else { 0 };
            if empty_poll_count == MAX_EMPTY_POLLS {
                state.is_running = false;
                return;
            }
            let transactions: Vec<_> = state.transactions.iter().map(|(_, t)| t.clone()).collect();
            drop(state);
            for MonitoredTransaction { connection, reset } in transactions {
                if connection.with_connection(|connection| is_expired(connection)) == Some(true) {
                    // A rollback can take the whole grace period, which must not delay the others.
                    spawn_thread(move || _ = connection.with_connection(|c| roll_back(c, reset)));
                }
            }
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.monitor.0.lock().transactions.remove(self.key);
    }
}

fn spawn_thread(run: impl FnOnce() + Send + 'static) -> bool {
    let result = thread::Builder::new().name("millpond-idle-tx".into()).spawn(run);
    result
        .inspect_err(|error| log::warn!("cannot start a thread for idle transactions: {error}"))
        .is_ok()
}

fn is_expired(connection: &Connection) -> bool {
    let protocol = connection.protocol();
    connection.check().is_ok()
        && protocol.state() == ConnectionState::Ready
        && protocol.status() != TransactionStatus::Idle
        && connection.context().cancel_reason().is_some()
}

fn roll_back(connection: &mut Connection, reset: Option<Arc<Trailer>>) {
    if !is_expired(connection) {
        return;
    }
    let reason = connection.context().cancel_reason();
    connection.protocol_mut().changes_mut().idle_rollback_reason = reason;
    let mut batch = Batch::default();
    batch.push_sql("ROLLBACK").expect("the SQL is a constant");
    batch.trailer = reset;
    connection.start_cleanup();
    let mut result = connection.send(&mut batch, true);
    while result.is_ok() && connection.protocol().state() != ConnectionState::Ready {
        result = connection.receive();
    }
    connection.responses().clear();
    connection.start_call();
}

impl Session {
    /// Hands the connection to the monitor until its next use, if a `Tx` needs that. Every method
    /// that returns to the user must do this last.
    #[inline]
    pub(super) fn monitor_idle_transaction(&mut self) {
        let context = self.connection().context();
        let can_expire = context.deadline.is_some() || !context.cancels.is_empty();
        if !can_expire || !self.has_begun() || self.lease.is_test {
            self.idle_registration = None;
            return;
        }
        if self.idle_registration.is_none() {
            let has_shared_backends = self.protocol().has_shared_backends();
            let reset = self.reset_plan.find_trailer(true).filter(|_| has_shared_backends);
            let transaction =
                MonitoredTransaction { connection: self.driver.create_handle(), reset };
            self.idle_registration = Some(self.shared.idle_monitor.register(transaction));
        }
        self.driver.share_connection();
    }
}
