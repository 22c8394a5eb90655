//! Parses the traces recorded from Go's `database/sql`. The file headers describe the format.

use std::time::Duration;

use crate::telemetry::DbStats;

const NAMED: &str = include_str!("../../../tests/data/go-traces/named.txt");
const RANDOM: &str = include_str!("../../../tests/data/go-traces/random.txt");

pub(in crate::pool) type Caller = usize;

/// Changes millpond's default limits to Go's, which every trace assumes.
pub(in crate::pool) const GO_DEFAULTS: [Operation; 4] = [
    Operation::MaxOpen(0),
    Operation::MaxIdle(2),
    Operation::MaxLifetime(Duration::ZERO),
    Operation::MaxIdleTime(Duration::ZERO),
];

pub(in crate::pool) struct Trace {
    pub(in crate::pool) name: &'static str,
    pub(in crate::pool) steps: Vec<Step>,
}

pub(in crate::pool) struct Step {
    pub(in crate::pool) text: &'static str,
    pub(in crate::pool) operation: Operation,
    /// Go's statistics after the step, in the format of `format_stats`.
    pub(in crate::pool) expected_stats: &'static str,
}

#[derive(Clone, Copy)]
pub(in crate::pool) enum Operation {
    MaxOpen(usize),
    MaxIdle(usize),
    MaxLifetime(Duration),
    MaxIdleTime(Duration),
    Get(Caller),
    Wait(Caller),
    Put(Caller),
    Break(Caller),
    Cancel(Caller),
    Sleep(Duration),
    Close,
}

pub(in crate::pool) fn load_traces() -> Vec<Trace> {
    let mut traces: Vec<Trace> = Vec::new();
    let mut callers = Vec::new();
    let lines = NAMED.lines().chain(RANDOM.lines());
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(name) = line.strip_prefix("scenario ") {
            traces.push(Trace { name, steps: Vec::new() });
            continue;
        }
        let (text, expected_stats) = line.split_once(" => ").expect(line);
        let step = Step { text, operation: parse_operation(text, &mut callers), expected_stats };
        traces.last_mut().expect(line).steps.push(step);
    }
    traces
}

fn parse_operation(text: &'static str, callers: &mut Vec<&'static str>) -> Operation {
    let (verb, argument) = text.split_once(' ').unwrap_or((text, ""));
    let millis = || Duration::from_millis(argument.parse().expect(text));
    let mut caller = || {
        callers.iter().position(|&name| name == argument).unwrap_or_else(|| {
            callers.push(argument);
            callers.len() - 1
        })
    };
    match verb {
        "max_open" => Operation::MaxOpen(argument.parse().expect(text)),
        "max_idle" => Operation::MaxIdle(argument.parse().expect(text)),
        "max_lifetime" => Operation::MaxLifetime(millis()),
        "max_idle_time" => Operation::MaxIdleTime(millis()),
        "get" => Operation::Get(caller()),
        "wait" => Operation::Wait(caller()),
        "put" => Operation::Put(caller()),
        "break" => Operation::Break(caller()),
        "cancel" => Operation::Cancel(caller()),
        "sleep" => Operation::Sleep(millis()),
        "close" => Operation::Close,
        _ => panic!("unknown step: {text}"),
    }
}

/// Formats the statistics as the traces do, so that a string comparison covers every field.
pub(in crate::pool) fn format_stats(stats: DbStats, connects: u64, closes: u64) -> String {
    format!(
        "max_open={} open={} in_use={} idle={} wait_count={} max_idle_closed={} \
         max_idle_time_closed={} max_lifetime_closed={} dials={connects} closes={closes}",
        stats.max_open_connections,
        stats.open_connections,
        stats.in_use,
        stats.idle,
        stats.wait_count,
        stats.max_idle_closed,
        stats.max_idle_time_closed,
        stats.max_lifetime_closed,
    )
}
