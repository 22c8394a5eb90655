//! The measurements of one sample, and the metrics computed from several samples.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::case::{Case, Job};
use crate::scenarios::Scenario;

#[derive(Debug)]
pub struct Sample {
    pub calls: u64,
    pub elapsed: Duration,
    pub cpu: Duration,
    /// In nanoseconds. Empty if the workload does not time individual calls.
    pub latencies: Histogram<u64>,
    /// The part of `latencies` that `Workload::is_in_subset` selects.
    pub subset_latencies: Histogram<u64>,
    /// Counted by the proxy, on the routes that have one.
    pub round_trips: Option<usize>,
    /// Reported only by this build's millpond client.
    pub sharing: Option<SharingCounts>,
    /// Peak resident bytes so far, minus resident bytes before the first call.
    pub memory_growth: Option<u64>,
    /// The fraction of one core used by the harness process, which runs the proxy.
    pub proxy_load: f64,
}

/// The increase of millpond's `shared_*` metrics in one sample.
#[derive(Clone, Copy, Debug)]
pub struct SharingCounts {
    pub statements: u64,
    pub batches: u64,
    pub fallbacks: u64,
}

impl Sample {
    pub fn new(calls: u64, elapsed: Duration, cpu: Duration) -> Sample {
        let latencies = Histogram::new(3).expect("3 significant digits is a valid precision");
        Sample {
            calls,
            elapsed,
            cpu,
            subset_latencies: latencies.clone(),
            latencies,
            round_trips: None,
            sharing: None,
            memory_growth: None,
            proxy_load: 0.0,
        }
    }

    /// Returns `None` if no statement was shared.
    fn get_sharing(&self) -> Option<SharingCounts> {
        self.sharing.filter(|counts| counts.batches > 0)
    }

    fn divide_by_calls(&self, count: u64) -> f64 {
        count as f64 / self.calls as f64
    }
}

/// Returns a quantile of `latencies` in seconds.
fn get_quantile(latencies: &Histogram<u64>, quantile: f64) -> Option<f64> {
    let nanoseconds = latencies.value_at_quantile(quantile);
    (!latencies.is_empty()).then(|| Duration::from_nanos(nanoseconds).as_secs_f64())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Rate,
    Spread,
    Median,
    P99,
    TransactionP99,
    FastReadP99,
    MaxLatency,
    Cpu,
    TimePerRow,
    MemoryGrowth,
    RoundTrips,
    ProxyLoad,
    SharedStatements,
    BatchSize,
    Fallbacks,
}

impl Metric {
    pub fn heading(self) -> &'static str {
        match self {
            Metric::Rate => "calls/s",
            Metric::Spread => "spread",
            Metric::Median => "median",
            Metric::P99 => "p99",
            Metric::TransactionP99 => "p99 of transactions",
            Metric::FastReadP99 => "p99 of fast reads",
            Metric::RoundTrips => "round trips",
            Metric::SharedStatements => "shared",
            Metric::BatchSize => "batch size",
            Metric::Fallbacks => "fallbacks",
            Metric::MaxLatency => "max latency",
            Metric::Cpu => "client CPU per call",
            Metric::TimePerRow => "time per row",
            Metric::MemoryGrowth => "memory growth",
            Metric::ProxyLoad => "proxy CPU",
        }
    }

    pub fn higher_is_better(self) -> bool {
        self == Metric::Rate
    }

    pub fn format_value(self, value: f64) -> String {
        match self {
            Metric::Rate => format_scaled(value, &[(1e6, "M"), (1e3, "k"), (1.0, "")]),
            Metric::Spread | Metric::ProxyLoad => format!("{:.0}%", value * 100.0),
            Metric::SharedStatements | Metric::Fallbacks => format!("{:.1}%", value * 100.0),
            Metric::RoundTrips | Metric::BatchSize => format!("{value:.2}"),
            Metric::MemoryGrowth => format!("{:.1} MB", value / 1e6),
            Metric::Median
            | Metric::P99
            | Metric::TransactionP99
            | Metric::FastReadP99
            | Metric::MaxLatency
            | Metric::Cpu
            | Metric::TimePerRow => format_seconds(value),
        }
    }
}

/// All samples of one case in one scenario.
#[derive(Debug)]
pub struct CaseResult {
    pub job: Job,
    pub samples: Vec<Sample>,
}

impl CaseResult {
    /// Times are in seconds, memory is in bytes, and percentages are fractions.
    pub fn measure(&self, metric: Metric) -> Option<f64> {
        let samples = self.samples.iter();
        let rates =
            samples.clone().map(|sample| sample.calls as f64 / sample.elapsed.as_secs_f64());
        let median_latency = |select: fn(&Sample) -> &Histogram<u64>, quantile| {
            median(self.samples.iter().filter_map(|sample| get_quantile(select(sample), quantile)))
        };
        match metric {
            Metric::Rate => median(rates),
            Metric::Spread => {
                let range = rates.clone().reduce(f64::max)? - rates.clone().reduce(f64::min)?;
                Some(range / median(rates)?)
            }
            Metric::Median => median_latency(|sample| &sample.latencies, 0.5),
            Metric::P99 => median_latency(|sample| &sample.latencies, 0.99),
            Metric::MaxLatency => median_latency(|sample| &sample.latencies, 1.0),
            Metric::TransactionP99 | Metric::FastReadP99 => {
                median_latency(|sample| &sample.subset_latencies, 0.99)
            }
            Metric::RoundTrips => median(
                samples
                    .filter_map(|sample| Some(sample.divide_by_calls(sample.round_trips? as u64))),
            ),
            Metric::SharedStatements => median(samples.filter_map(|sample| {
                Some(sample.divide_by_calls(sample.get_sharing()?.statements))
            })),
            Metric::Fallbacks => median(samples.filter_map(|sample| {
                Some(sample.divide_by_calls(sample.get_sharing()?.fallbacks))
            })),
            Metric::BatchSize => median(
                samples
                    .filter_map(Sample::get_sharing)
                    .map(|counts| counts.statements as f64 / counts.batches as f64),
            ),
            Metric::Cpu => {
                median(samples.map(|sample| sample.cpu.as_secs_f64() / sample.calls as f64))
            }
            Metric::TimePerRow => Some(1.0 / (median(rates)? * f64::from(self.job.size))),
            Metric::MemoryGrowth => Some(self.samples.last()?.memory_growth? as f64),
            Metric::ProxyLoad => median(samples.map(|sample| sample.proxy_load)),
        }
    }
}

#[derive(Debug)]
pub struct ScenarioResult {
    pub scenario: Scenario,
    pub case_results: Vec<CaseResult>,
}

impl ScenarioResult {
    /// Returns the factor by which `subject` outperforms `reference` in the primary metric.
    pub fn compute_speedup(&self, subject: Case, reference: Case) -> Option<f64> {
        let metric = self.scenario.primary_metric;
        let ratio = self.measure(subject, metric)? / self.measure(reference, metric)?;
        Some(if metric.higher_is_better() { ratio } else { ratio.recip() })
    }

    pub fn measure(&self, case: Case, metric: Metric) -> Option<f64> {
        self.case_results.iter().find(|case_result| case_result.job.case == case)?.measure(metric)
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

pub fn format_seconds(seconds: f64) -> String {
    format_scaled(seconds, &[(1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")])
}

/// Formats `value` with three significant digits, in the largest of `units` that it reaches.
fn format_scaled(value: f64, units: &[(f64, &str)]) -> String {
    let smallest = &units[units.len() - 1];
    let (scale, unit) = units.iter().find(|(scale, _)| value >= *scale).unwrap_or(smallest);
    let value = value / scale;
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}{unit}")
}
