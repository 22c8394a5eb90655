//! Generates the event sequences of the property test.

use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::simulator::ConnectOutcome;
use crate::pool::clock::{MILLISECOND, NEVER, Nanos, SECOND};
use crate::pool::state::Limits;
use crate::telemetry::CloseReason;

/// One input to the simulator. An index selects a lease, waiter, claim or task modulo their count,
/// so that a sequence remains valid when shrinking removes events.
#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    Acquire {
        may_queue: bool,
        has_payload: bool,
    },
    Release(usize, Option<CloseReason>),
    PollWaiter(usize),
    CancelWait(usize),
    ExpireDeadline(usize),
    ExpireWaitTimeout(usize),
    /// Accepts the callers whose bit, modulo 8, is set.
    Claim(u8),
    ServeClaim(usize),
    FinishClaim(usize),
    ReturnClaim(usize),
    FinishConnect {
        index: usize,
        outcome: ConnectOutcome,
        jitter: u8,
    },
    FinishCheck {
        index: usize,
        healthy: bool,
    },
    FinishClose,
    Advance(Nanos),
    /// Simulates a late timer thread.
    AdvanceWithoutTick(Nanos),
    Configure(LimitChange),
    Reset,
    Close,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum LimitChange {
    MaxOpen(usize),
    MaxIdle(usize),
    MinIdle(usize),
    MaxWaiters(usize),
    Lifetime(Nanos),
    IdleTime(Nanos),
    HealthCheckIdleThreshold(Nanos),
    LeakThreshold(Nanos),
}

impl LimitChange {
    pub(super) fn apply_to(self, limits: &mut Limits) {
        match self {
            Self::MaxOpen(count) => limits.max_open = count,
            Self::MaxIdle(count) => limits.max_idle = count,
            Self::MinIdle(count) => limits.min_idle = count,
            Self::MaxWaiters(count) => limits.max_waiters = count,
            Self::Lifetime(duration) => limits.lifetime = duration,
            Self::IdleTime(duration) => limits.idle_time = duration,
            Self::HealthCheckIdleThreshold(duration) => {
                limits.health_check_idle_threshold = duration
            }
            Self::LeakThreshold(duration) => limits.leak_threshold = duration,
        }
    }
}

/// Generates up to `max_events` events. Each event is derived from one seed, so shrinking removes
/// events but does not change them.
pub(super) fn generate_scenario(max_events: usize) -> impl Strategy<Value = Vec<Event>> {
    // Barging occurs only in long sequences with very small time steps.
    let max_time_step = select(&[2_000, 20 * MILLISECOND, 400 * MILLISECOND]);
    let seeds = vec(any::<u64>().no_shrink(), ..=max_events);
    (max_time_step, seeds).prop_map(|(max_time_step, seeds)| {
        seeds
            .into_iter()
            .map(|seed| generate_event(&mut Rng::with_seed(seed), max_time_step))
            .collect()
    })
}

fn generate_event(rng: &mut Rng, max_time_step: Nanos) -> Event {
    let index = rng.usize(..1_000);
    match rng.u32(0..1_150) {
        0..220 => Event::Acquire { may_queue: rng.u8(..8) > 0, has_payload: rng.bool() },
        220..380 => Event::Release(index, None),
        380..410 => {
            Event::Release(index, Some(pick(rng, [CloseReason::Broken, CloseReason::Retired])))
        }
        410..570 => Event::PollWaiter(index),
        570..580 => Event::CancelWait(index),
        580..590 => Event::ExpireDeadline(index),
        590..600 => Event::ExpireWaitTimeout(index),
        600..720 => {
            let failure = pick(rng, [ConnectOutcome::Failure, ConnectOutcome::ServerFull]);
            let outcome = if rng.u8(..4) == 0 { failure } else { ConnectOutcome::Success };
            Event::FinishConnect { index, outcome, jitter: rng.u8(..) }
        }
        720..770 => Event::FinishCheck { index, healthy: rng.u8(..3) > 0 },
        770..850 => Event::FinishClose,
        850..910 => Event::Advance(rng.u64(..max_time_step)),
        910..930 => Event::AdvanceWithoutTick(rng.u64(..max_time_step)),
        930..990 => Event::Configure(generate_limit_change(rng)),
        990..999 => Event::Reset,
        999 => Event::Close,
        1_000..1_080 => Event::Claim(rng.u8(..) | rng.u8(..)),
        1_080..1_090 => Event::ServeClaim(index),
        1_090..1_115 => Event::FinishClaim(index),
        _ => Event::ReturnClaim(index),
    }
}

fn generate_limit_change(rng: &mut Rng) -> LimitChange {
    let count = pick(rng, [1, 1, 2, 3, 5, 12, usize::MAX]);
    let duration = pick(rng, [50 * MILLISECOND, 500 * MILLISECOND, 3 * SECOND, NEVER]);
    match rng.u8(..10) {
        0..3 => LimitChange::MaxOpen(count),
        3 => LimitChange::MaxIdle(pick(rng, [0, count])),
        4 => LimitChange::MinIdle(rng.usize(..3)),
        5 => LimitChange::MaxWaiters(count),
        6 => LimitChange::Lifetime(duration),
        7 => LimitChange::IdleTime(duration),
        8 => LimitChange::HealthCheckIdleThreshold(pick(rng, [0, duration])),
        _ => LimitChange::LeakThreshold(duration),
    }
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}
