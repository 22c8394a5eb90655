//! Replays the Go traces on a real pool, with one thread per waiter.
//!
//! Traces with sleeps run only in the state machine's replay test, which has a simulated clock.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use super::trace::{self, Caller, GO_DEFAULTS, Operation};
use super::{CountingManager, build_options};
use crate::context::CallContext;
use crate::{Cancel, ErrorKind, Pool, Pooled, Result};
use test_support::wait_until;

struct Waiter {
    cancel: Cancel,
    thread: JoinHandle<Result<Pooled<CountingManager>>>,
}

struct Replay {
    pool: Pool<CountingManager>,
    leases: HashMap<Caller, Pooled<CountingManager>>,
    waiters: HashMap<Caller, Waiter>,
}

impl Replay {
    fn new() -> Replay {
        let pool = Pool::new(CountingManager::default());
        let mut replay = Replay { pool, leases: HashMap::new(), waiters: HashMap::new() };
        GO_DEFAULTS.into_iter().for_each(|operation| replay.apply_operation(operation));
        replay
    }

    fn apply_operation(&mut self, operation: Operation) {
        match operation {
            Operation::MaxOpen(count) => self.pool.set_max_open_conns(count),
            Operation::MaxIdle(count) => self.pool.set_max_idle_conns(count),
            Operation::MaxLifetime(duration) => self.pool.set_conn_max_lifetime(duration),
            Operation::MaxIdleTime(duration) => self.pool.set_conn_max_idle_time(duration),
            Operation::Get(caller) => _ = self.leases.insert(caller, self.pool.get().unwrap()),
            Operation::Wait(caller) => self.wait(caller),
            Operation::Put(caller) => drop(self.leases.remove(&caller).unwrap()),
            Operation::Break(caller) => self.leases.remove(&caller).unwrap().broken = true,
            Operation::Cancel(caller) => {
                let waiter = self.waiters.remove(&caller).unwrap();
                waiter.cancel.cancel();
                assert_eq!(waiter.thread.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
            }
            Operation::Close => {
                self.pool.close();
                for (_, waiter) in self.waiters.drain() {
                    assert_eq!(
                        waiter.thread.join().unwrap().unwrap_err().kind(),
                        ErrorKind::Closed
                    );
                }
            }
            Operation::Sleep(_) => unreachable!("traces that sleep are not replayed in real time"),
        }
        wait_until("the pool is quiescent", || self.is_quiescent());
    }

    fn wait(&mut self, caller: Caller) {
        let (pool, cancel) = (self.pool.clone(), Cancel::new());
        let context = CallContext { deadline: None, cancels: vec![cancel.clone()] };
        let thread = thread::spawn(move || pool.acquire(build_options(&context, None)));
        self.waiters.insert(caller, Waiter { cancel, thread });
    }

    /// Independent of the expected statistics, so that a transient match cannot pass the test.
    fn is_quiescent(&mut self) -> bool {
        for (caller, waiter) in self.waiters.extract_if(|_, waiter| waiter.thread.is_finished()) {
            self.leases.insert(caller, waiter.thread.join().unwrap().unwrap());
        }
        self.pool.metrics().waiting == self.waiters.len()
            && self.pool.stats().in_use == self.leases.len()
    }

    fn format_stats(&self) -> String {
        let CountingManager { connects, closes } = self.pool.manager();
        trace::format_stats(self.pool.stats(), connects.load(SeqCst), closes.load(SeqCst))
    }
}

#[test]
fn threaded_pool_stats_match_go_traces_without_sleeps() {
    let mut traces = trace::load_traces();
    traces.retain(|trace| {
        !trace.steps.iter().any(|step| matches!(step.operation, Operation::Sleep(_)))
    });
    assert_eq!(traces.len(), 60);
    for trace in traces {
        let mut replay = Replay::new();
        for (index, step) in trace.steps.iter().enumerate() {
            replay.apply_operation(step.operation);
            assert_eq!(
                replay.format_stats(),
                step.expected_stats,
                "{}, step {index}: {}",
                trace.name,
                step.text
            );
        }
        replay.apply_operation(Operation::Close);
    }
}
