//! The generic `Pool`, through its public methods.
//!
//! Go's traces and the rules that depend on exact times are unit tests of the pool state.

mod closing;
mod connect;
mod faults;
mod limits;
mod mock;
mod observability;
mod r2d2_manager;
mod stress;
mod waiting;

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use millpond::{CloseReason, Event, Pool, Pooled, Result};

use mock::{ConnectError, MockManager};
use test_support::wait_until;

/// A timeout that the test expects to expire.
const SHORT_TIMEOUT: Duration = Duration::from_millis(30);

type Caller = JoinHandle<Result<Pooled<MockManager>>>;

fn default_pool() -> (Pool<MockManager>, MockManager) {
    let manager = MockManager::default();
    (Pool::with_server_full(manager.clone(), |error| *error == ConnectError::Full), manager)
}

fn pool_with_max_open(max_open: usize) -> (Pool<MockManager>, MockManager) {
    let (pool, manager) = default_pool();
    pool.set_max_open_conns(max_open);
    (pool, manager)
}

fn acquire_many(pool: &Pool<MockManager>, count: usize) -> Vec<Pooled<MockManager>> {
    (0..count).map(|_| pool.get().unwrap()).collect()
}

fn spawn_caller(pool: &Pool<MockManager>) -> Caller {
    let pool = pool.clone();
    thread::spawn(move || pool.get())
}

/// Spawns a caller and blocks until it is in the wait queue.
fn spawn_waiter(pool: &Pool<MockManager>) -> Caller {
    let before = pool.stats().wait_count;
    let caller = spawn_caller(pool);
    wait_until("the caller is queued", || pool.stats().wait_count > before);
    caller
}

/// Spawns a caller and blocks until its connection attempt has reached `manager`.
fn spawn_connecting_caller(pool: &Pool<MockManager>, manager: &MockManager) -> Caller {
    let before = manager.connect_count();
    let caller = spawn_caller(pool);
    wait_until("the connection attempt starts", || manager.connect_count() > before);
    caller
}

fn join_caller(caller: Caller) -> Result<Pooled<MockManager>> {
    caller.join().unwrap()
}

/// Sets the event hook, and returns a function that lists the close reasons recorded so far.
fn record_close_reasons(pool: &Pool<MockManager>) -> impl Fn() -> Vec<CloseReason> + use<> {
    let reasons = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&reasons);
    pool.set_event_hook(move |event| {
        if let Event::Closed { reason, .. } = event {
            sink.lock().unwrap().push(*reason);
        }
    });
    move || reasons.lock().unwrap().clone()
}
