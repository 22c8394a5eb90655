//! Performance targets. They appear only in the console output, and a miss does not fail the run.

use crate::case::Implementation::{Baseline, Hikari, Millpond, Pgbench, Pgxpool};
use crate::case::{Case, Variant};
use crate::measurements::{Metric, ScenarioResult};
use crate::scenarios;

/// The relative difference within which two measurements count as equal.
const NOISE_TOLERANCE: f64 = 0.05;
/// The bound for "no worse" in a metric where higher is better.
const MIN_LEVEL: Bound = Bound::Ratio(1.0 - NOISE_TOLERANCE);
/// The bound for "no worse" in a metric where lower is better.
const MAX_LEVEL: Bound = Bound::Ratio(1.0 + NOISE_TOLERANCE);
/// Round trips per call that may go to background work, such as opening a connection.
const ROUND_TRIP_TOLERANCE: f64 = 0.05;

#[derive(Debug)]
pub struct Target {
    pub scenario: &'static str,
    pub subject: Case,
    pub metric: Metric,
    bound: Bound,
    references: Vec<Case>,
}

#[derive(Clone, Copy, Debug)]
enum Bound {
    /// A value of the metric.
    Absolute(f64),
    /// A multiple of the best reference's measurement.
    Ratio(f64),
    /// A difference from the best reference's measurement.
    Difference(f64),
}

/// What a target's subject is compared with.
enum Reference {
    None,
    /// The best of the scenario's pools other than millpond.
    BestPeer,
    /// The subject's variant in the build that `--baseline` names.
    SameVariant,
    One(Case),
}

#[derive(Debug)]
pub struct TargetResult {
    pub measured: String,
    pub met: bool,
    /// References that were not in the run and could have changed `met`.
    pub absent: Vec<Case>,
}

pub fn all() -> Vec<Target> {
    use Bound::{Absolute, Difference, Ratio};
    use Metric::{Cpu, FastReadP99, P99, Rate, RoundTrips, TransactionP99};
    use Reference::{BestPeer, One, SameVariant};
    use Variant::{Collected, Conn, Copy, Default, HandMapped, Pipeline, QueryAs, Unshared};

    let own = |variant| One(Millpond.case(variant));
    let round_trips = |count: f64| Absolute(count + ROUND_TRIP_TOLERANCE);
    let unchanged = Difference(ROUND_TRIP_TOLERANCE);
    let targets = [
        // Shared reads.
        ("point", Default, Rate, Ratio(2.0), BestPeer),
        ("point", Default, P99, MAX_LEVEL, SameVariant),
        ("point", Default, P99, MAX_LEVEL, BestPeer),
        ("point-1ms", Default, Rate, Ratio(5.0), BestPeer),
        ("point-1ms", Default, P99, Ratio(0.333), BestPeer),
        ("point-1ms-2", Default, Rate, Ratio(12.0), BestPeer),
        ("mixed", Default, Rate, Ratio(2.0), BestPeer),
        ("mixed", Default, TransactionP99, MAX_LEVEL, own(Unshared)),
        ("slow-sleep", Default, FastReadP99, MAX_LEVEL, own(Unshared)),
        ("slow-parameter", Default, FastReadP99, MAX_LEVEL, own(Unshared)),
        // The unshared path.
        ("point-1", Default, Rate, MIN_LEVEL, BestPeer),
        ("point-8", Default, Rate, MIN_LEVEL, BestPeer),
        ("point", Unshared, Rate, Ratio(0.85), BestPeer),
        ("select-update", Default, RoundTrips, round_trips(2.0), Reference::None),
        ("select-update", Default, Rate, Ratio(1.4), One(Hikari.default_case())),
        ("select-update", Default, Rate, Ratio(1.9), One(Pgxpool.default_case())),
        ("literal", Default, RoundTrips, round_trips(1.0), Reference::None),
        ("new-connection", Default, RoundTrips, Difference(1.0 + ROUND_TRIP_TOLERANCE), own(Conn)),
        ("insert", Copy, Rate, Ratio(1.0), One(Pgxpool.case(Copy))),
        ("checkout-1", Default, Rate, MIN_LEVEL, SameVariant),
        ("checkout-1", Conn, Rate, MIN_LEVEL, SameVariant),
        ("checkout-64", Default, Rate, MIN_LEVEL, SameVariant),
        ("checkout-64", Conn, Rate, MIN_LEVEL, SameVariant),
        // Rows and conversions. The last two rows have only exact type matches.
        ("stream", Default, Cpu, Ratio(0.5), BestPeer),
        ("stream", QueryAs, Cpu, MAX_LEVEL, own(HandMapped)),
        ("handles", QueryAs, Rate, MIN_LEVEL, own(HandMapped)),
        ("stream", Collected, Cpu, MAX_LEVEL, SameVariant),
        ("insert", Default, Cpu, MAX_LEVEL, SameVariant),
        // The cost of the session reset and the schema check.
        ("known-statement", Default, RoundTrips, unchanged, SameVariant),
        ("write-1ms", Default, RoundTrips, unchanged, SameVariant),
        ("transaction", Default, RoundTrips, unchanged, SameVariant),
        ("page", Default, RoundTrips, unchanged, SameVariant),
        ("insert", Default, RoundTrips, unchanged, SameVariant),
        ("point", Default, Rate, MIN_LEVEL, SameVariant),
        ("point", Unshared, Rate, MIN_LEVEL, One(Baseline.default_case())),
        ("point-1", Default, Rate, MIN_LEVEL, SameVariant),
        ("point-8", Default, Rate, MIN_LEVEL, SameVariant),
        ("write-1ms", Default, Rate, Ratio(0.95), SameVariant),
        ("transaction", Default, Rate, Ratio(0.95), SameVariant),
        ("transaction", Pipeline, Rate, Ratio(0.95), SameVariant),
        ("write", Default, Rate, Ratio(0.75), SameVariant),
        ("tx", Default, Rate, Ratio(0.75), SameVariant),
        ("handles", Conn, Rate, Ratio(1.0), SameVariant),
        ("schemas", Default, P99, MAX_LEVEL, SameVariant),
    ];
    let build_target = |(scenario, variant, metric, bound, reference)| {
        let references = match reference {
            Reference::None => Vec::new(),
            BestPeer => list_peers(scenario),
            SameVariant => vec![Baseline.case(variant)],
            One(case) => vec![case],
        };
        Target { scenario, subject: Millpond.case(variant), metric, bound, references }
    };
    targets.into_iter().map(build_target).collect()
}

fn list_peers(scenario_name: &str) -> Vec<Case> {
    let scenario = scenarios::all().into_iter().find(|scenario| scenario.name == scenario_name);
    let mut cases = scenario.expect("a target names a scenario").cases;
    cases.retain(|case| !matches!(case.implementation, Millpond | Pgbench));
    cases
}

impl Target {
    pub fn describe_target(&self) -> String {
        let side = if self.metric.higher_is_better() { "at least" } else { "at most" };
        let reference = match self.references.as_slice() {
            [reference] => reference.to_string(),
            _ => "the best peer".into(),
        };
        match self.bound {
            Bound::Absolute(bound) => format!("{side} {}", self.metric.format_value(bound)),
            Bound::Ratio(bound) => format!("{side} {bound}x {reference}"),
            Bound::Difference(bound) => {
                format!("{side} {reference} + {}", self.metric.format_value(bound))
            }
        }
    }

    /// Returns `None` if the run omitted the subject or all of the references.
    pub fn evaluate_target(&self, result: &ScenarioResult) -> Option<TargetResult> {
        let measure_case = |case| result.measure(case, self.metric);
        let own = measure_case(self.subject)?;
        let best = self
            .references
            .iter()
            .filter_map(|&reference| Some((reference, measure_case(reference)?)))
            .reduce(|a, b| if self.meets_bound(a.1, b.1) { a } else { b });
        let (value, bound, measured) = match self.bound {
            Bound::Absolute(bound) => (own, bound, self.metric.format_value(own)),
            Bound::Ratio(bound) => {
                let (reference, best) = best?;
                (own / best, bound, format!("{:.3}x {reference}", own / best))
            }
            Bound::Difference(bound) => {
                let (reference, best) = best?;
                (own - best, bound, format!("{reference} {:+.2}", own - best))
            }
        };
        let absent =
            self.references.iter().copied().filter(|&reference| measure_case(reference).is_none());
        Some(TargetResult {
            measured,
            met: self.meets_bound(value, bound),
            absent: absent.collect(),
        })
    }

    fn meets_bound(&self, value: f64, bound: f64) -> bool {
        if self.metric.higher_is_better() { value >= bound } else { value <= bound }
    }
}

pub fn format_cases(cases: &[Case]) -> String {
    cases.iter().map(Case::to_string).collect::<Vec<_>>().join(", ")
}
