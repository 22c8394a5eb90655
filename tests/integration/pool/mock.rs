//! A mock connection manager with scripted connect results and connection faults.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, mem};

use millpond::r2d2::ManageConnection;

#[derive(Clone, Default)]
pub struct MockManager(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    script: VecDeque<Receiver<ConnectResult>>,
    capacity: Option<usize>,
    connect_count: usize,
    health_check_count: usize,
    open_count: usize,
    peak_open_count: usize,
}

/// The scripted result of a connection attempt.
pub enum ConnectResult {
    Success,
    Failure,
    Panic,
}

#[derive(Debug, PartialEq)]
pub enum ConnectError {
    Refused,
    Full,
}

pub struct Connection {
    /// The 1-based number of the connection attempt that created this connection.
    pub serial: usize,
    pub fault: Fault,
    manager: MockManager,
}

#[derive(Default)]
pub enum Fault {
    #[default]
    None,
    Broken,
    /// `is_valid` fails, but `has_broken` returns `false`.
    FailsHealthCheck,
    /// `is_valid` blocks until the sender is dropped.
    BlocksInCheck(Receiver<()>),
    PanicsInCheck,
    PanicsOnRelease,
    PanicsOnClose,
}

impl MockManager {
    /// Blocks the next unscripted `connect` until a result is sent, or the sender is dropped,
    /// which means success.
    pub fn block_next_connect(&self) -> Sender<ConnectResult> {
        let (sender, result) = mpsc::channel();
        self.state().script.push_back(result);
        sender
    }

    pub fn script_next_connect(&self, result: ConnectResult) {
        self.block_next_connect().send(result).unwrap();
    }

    pub fn has_script(&self) -> bool {
        !self.state().script.is_empty()
    }

    pub fn set_capacity(&self, connections: usize) {
        self.state().capacity = Some(connections);
    }

    /// The number of connection attempts that have started.
    pub fn connect_count(&self) -> usize {
        self.state().connect_count
    }

    pub fn health_check_count(&self) -> usize {
        self.state().health_check_count
    }

    pub fn open_count(&self) -> usize {
        self.state().open_count
    }

    /// The maximum number of connections that were open concurrently.
    pub fn peak_open_count(&self) -> usize {
        self.state().peak_open_count
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl ManageConnection for MockManager {
    type Connection = Connection;
    type Error = ConnectError;

    fn connect(&self) -> Result<Connection, ConnectError> {
        let (serial, result) = {
            let mut state = self.state();
            state.connect_count += 1;
            (state.connect_count, state.script.pop_front())
        };
        match result.and_then(|result| result.recv().ok()).unwrap_or(ConnectResult::Success) {
            ConnectResult::Success => {}
            ConnectResult::Failure => return Err(ConnectError::Refused),
            ConnectResult::Panic => panic!("injected connect panic"),
        }
        let mut state = self.state();
        if state.capacity.is_some_and(|capacity| state.open_count >= capacity) {
            return Err(ConnectError::Full);
        }
        state.open_count += 1;
        state.peak_open_count = state.peak_open_count.max(state.open_count);
        Ok(Connection { serial, fault: Fault::None, manager: self.clone() })
    }

    fn is_valid(&self, connection: &mut Connection) -> Result<(), ConnectError> {
        self.state().health_check_count += 1;
        match mem::take(&mut connection.fault) {
            Fault::FailsHealthCheck => return Err(ConnectError::Refused),
            Fault::BlocksInCheck(receiver) => _ = receiver.recv(),
            Fault::PanicsInCheck => panic!("injected health check panic"),
            _ => {}
        }
        Ok(())
    }

    fn has_broken(&self, connection: &mut Connection) -> bool {
        assert!(!matches!(connection.fault, Fault::PanicsOnRelease), "injected release panic");
        matches!(connection.fault, Fault::Broken)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.manager.state().open_count -= 1;
        assert!(!matches!(self.fault, Fault::PanicsOnClose), "injected close panic");
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ConnectError::Refused => "the server refused",
            ConnectError::Full => "too many clients",
        })
    }
}

impl std::error::Error for ConnectError {}
