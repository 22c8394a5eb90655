//! Replays every Go trace on the state machine.

use std::collections::BTreeMap;
use std::time::Duration;

use super::simulator::{ConnectOutcome, Simulator};
use crate::pool::clock::{self, MILLISECOND};
use crate::pool::tests::trace::{self, GO_DEFAULTS, Operation, Trace};
use crate::telemetry::CloseReason;

fn apply_operation(simulator: &mut Simulator, operation: Operation) {
    match operation {
        Operation::MaxOpen(0) => simulator.configure(|limits| limits.max_open = usize::MAX),
        Operation::MaxOpen(count) => simulator.configure(|limits| limits.max_open = count),
        Operation::MaxIdle(count) => simulator.configure(|limits| limits.max_idle = count),
        Operation::MaxLifetime(limit) => {
            simulator.configure(|limits| limits.lifetime = clock::to_timeout_nanos(limit))
        }
        Operation::MaxIdleTime(limit) => {
            simulator.configure(|limits| limits.idle_time = clock::to_timeout_nanos(limit))
        }
        Operation::Get(caller) | Operation::Wait(caller) => {
            simulator.request_connection(caller, true)
        }
        Operation::Put(caller) => simulator.release(caller, None),
        Operation::Break(caller) => simulator.release(caller, Some(CloseReason::Broken)),
        Operation::Cancel(caller) => simulator.cancel_wait(caller),
        Operation::Sleep(duration) => simulator.advance(clock::to_nanos(duration)),
        Operation::Close => simulator.update_state(|state, _, actions| state.close(actions)),
    }
}

/// The traces omit the wait duration. In Go it is the sum of all finished waits, whatever their
/// result. It includes a connection attempt made for a queued waiter, but not one made without
/// queueing.
fn replay(trace: &Trace, jitter: u8) {
    let mut simulator = Simulator::new(|_| ());
    simulator.jitter = jitter;
    GO_DEFAULTS.into_iter().for_each(|operation| apply_operation(&mut simulator, operation));
    let (mut waiting_since, mut waited) = (BTreeMap::new(), Duration::ZERO);

    for (index, step) in trace.steps.iter().enumerate() {
        if let Operation::Wait(caller) = step.operation {
            waiting_since.insert(caller, simulator.now);
        }
        apply_operation(&mut simulator, step.operation);
        let mut end_waits = |simulator: &Simulator| {
            let ended = waiting_since
                .extract_if(.., |caller, _| !simulator.blocked_callers.contains_key(caller));
            waited += ended.map(|(_, since)| clock::elapsed_between(since, simulator.now)).sum();
        };
        end_waits(&simulator);
        // Simulate the duration of closing and connecting.
        simulator.advance(MILLISECOND);
        simulator.run_until_idle();
        end_waits(&simulator);

        let label = format!("{}, step {index}: {}", trace.name, step.text);
        let stats = simulator.state.stats();
        let (connects, closes) = (
            simulator.count_connects(ConnectOutcome::Success),
            simulator.close_history.len() as u64,
        );
        assert_eq!(trace::format_stats(stats, connects, closes), step.expected_stats, "{label}");
        assert_eq!(stats.wait_duration, waited, "{label}");
        assert_eq!(stats.in_use, simulator.leases.len(), "{label}");
    }
}

#[test]
fn stats_match_go_traces_at_min_and_max_jitter() {
    let traces = trace::load_traces();
    let steps: usize = traces.iter().map(|trace| trace.steps.len()).sum();
    assert_eq!((traces.len(), steps), (66, 1_439));
    for trace in &traces {
        replay(trace, 0);
        replay(trace, u8::MAX);
    }
}
