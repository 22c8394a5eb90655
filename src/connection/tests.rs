//! The exact instants at which the watchdog cancels and aborts.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::connection::watchdog::{Clock, Watchdog, WatchdogAction};
use crate::context::{Cancel, CancelReason};

const DEADLINE_MS: u64 = 1_000;
const GRACE_MS: u64 = 250;

#[derive(Clone)]
struct ManualClock {
    start: Instant,
    elapsed_ms: Rc<Cell<u64>>,
}

impl Clock for ManualClock {
    fn now(&self) -> Instant {
        self.instant_at(self.elapsed_ms.get())
    }
}

impl ManualClock {
    fn instant_at(&self, elapsed_ms: u64) -> Instant {
        self.start + Duration::from_millis(elapsed_ms)
    }

    fn set(&self, elapsed_ms: u64) {
        self.elapsed_ms.set(elapsed_ms);
    }
}

fn start_call() -> (Watchdog<ManualClock>, ManualClock) {
    let clock = ManualClock { start: Instant::now(), elapsed_ms: Rc::default() };
    let mut watchdog = Watchdog::new(Duration::from_millis(GRACE_MS), clock.clone());
    watchdog.context.deadline = Some(clock.instant_at(DEADLINE_MS));
    watchdog.start_call();
    watchdog.start_batch(false).unwrap();
    (watchdog, clock)
}

fn start_cancelled_call() -> (Watchdog<ManualClock>, ManualClock) {
    let (mut watchdog, clock) = start_call();
    clock.set(DEADLINE_MS);
    assert_eq!(watchdog.next_action(), WatchdogAction::Cancel);
    (watchdog, clock)
}

#[track_caller]
fn assert_aborts_at(watchdog: &mut Watchdog<ManualClock>, clock: &ManualClock, elapsed_ms: u64) {
    assert_eq!(watchdog.next_wakeup(), Some(clock.instant_at(elapsed_ms)));
    clock.set(elapsed_ms - 1);
    assert_eq!(watchdog.next_action(), WatchdogAction::Wait);
    clock.set(elapsed_ms);
    assert_eq!(watchdog.next_action(), WatchdogAction::Abort);
}

#[test]
fn silent_server_is_cancelled_at_deadline_and_aborted_after_grace_period() {
    let (mut watchdog, clock) = start_call();
    assert_eq!(watchdog.next_wakeup(), Some(clock.instant_at(DEADLINE_MS)));
    clock.set(DEADLINE_MS - 1);
    assert_eq!(watchdog.next_action(), WatchdogAction::Wait);
    clock.set(DEADLINE_MS);
    assert_eq!(watchdog.next_action(), WatchdogAction::Cancel);
    assert_aborts_at(&mut watchdog, &clock, DEADLINE_MS + GRACE_MS);
}

#[test]
fn late_statement_rejected_commit_and_rollback_share_one_grace_period() {
    let (mut watchdog, clock) = start_cancelled_call();
    clock.set(DEADLINE_MS + 200);
    watchdog.record_response();
    watchdog.start_call();
    assert!(watchdog.start_batch(false).is_err());
    watchdog.start_cleanup();
    watchdog.start_batch(false).unwrap();
    assert_aborts_at(&mut watchdog, &clock, DEADLINE_MS + GRACE_MS);
}

#[test]
fn response_at_end_of_grace_period_leaves_no_time_for_rollback() {
    let (mut watchdog, clock) = start_cancelled_call();
    clock.set(DEADLINE_MS + GRACE_MS);
    watchdog.record_response();
    watchdog.start_call();
    assert!(watchdog.start_batch(false).is_err());
    watchdog.start_cleanup();
    assert_eq!(watchdog.next_action(), WatchdogAction::Abort);
}

#[test]
fn rollback_long_after_prompt_response_gets_unused_part_of_grace_period() {
    let (mut watchdog, clock) = start_cancelled_call();
    clock.set(DEADLINE_MS + 50);
    watchdog.record_response();
    clock.set(60_000);
    watchdog.start_cleanup();
    assert_aborts_at(&mut watchdog, &clock, 60_000 + GRACE_MS - 50);
}

#[test]
fn cleanup_that_reaches_deadline_is_aborted_after_grace_period() {
    let (mut watchdog, clock) = start_call();
    watchdog.start_cleanup();
    clock.set(DEADLINE_MS);
    assert_eq!(watchdog.next_action(), WatchdogAction::Wait);
    assert_aborts_at(&mut watchdog, &clock, DEADLINE_MS + GRACE_MS);
}

#[test]
fn cleanup_without_deadline_is_aborted_after_three_seconds() {
    let (mut watchdog, clock) = start_call();
    watchdog.context.deadline = None;
    watchdog.start_cleanup();
    assert_aborts_at(&mut watchdog, &clock, 3_000);
}

#[test]
fn call_after_deadline_is_removed_has_no_grace_period() {
    let (mut watchdog, _) = start_cancelled_call();
    watchdog.context.deadline = None;
    watchdog.start_call();
    assert_eq!(watchdog.next_wakeup(), None);
}

#[test]
fn cancel_token_is_polled_and_starts_grace_period() {
    let (mut watchdog, clock) = start_call();
    let cancel = Cancel::new();
    watchdog.context.cancels.push(cancel.clone());
    assert_eq!(watchdog.next_wakeup(), Some(clock.instant_at(10)));
    cancel.cancel();
    clock.set(10);
    assert_eq!(watchdog.next_action(), WatchdogAction::Cancel);
    assert_eq!(watchdog.cancel_reason(), Some(CancelReason::Cancelled));
    assert_aborts_at(&mut watchdog, &clock, 10 + GRACE_MS);
}
