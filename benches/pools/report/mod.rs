//! Formats results as Markdown, for the console and for the published page.

mod chart;
mod table;

use std::path::Path;
use std::{fs, iter, thread};

use crate::case::{Implementation, Route};
use crate::environment::Environment;
use crate::measurements::{CaseResult, Metric, ScenarioResult, format_seconds};
use crate::options::Options;
use crate::scenarios::Scenario;
use crate::targets::{self, Target};

const MISSING: &str = "-";

pub fn format_listing(scenarios: &[Scenario]) -> String {
    let line = |scenario: &Scenario| {
        format!(
            "{}: {}\n    {}\n",
            scenario.name,
            scenario.title,
            targets::format_cases(&scenario.cases)
        )
    };
    scenarios.iter().map(line).collect()
}

/// Describes the hardware, software versions and sampling parameters of the run.
pub fn describe_setup(environment: &Environment, options: &Options) -> String {
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let model = model.map_or("an unknown processor", |(_, model)| model.trim());
    let cores = thread::available_parallelism().expect("count the cores");
    let version = environment
        .connect_admin()
        .query_one("SHOW server_version", &[])
        .expect("query server_version");
    let version: &str = version.get(0);
    let [direct, delayed] = [Route::Loopback, Route::Delayed]
        .map(|route| format_seconds(environment.measure_round_trip(route).as_secs_f64()));

    let mut setup = format!(
        "- {cores} cores of {model}, shared by the client, the proxy and PostgreSQL {version}.\n\
         - Each measurement is the median of {} samples of {:?}.\n\
         - An empty round trip takes {direct} on loopback, and {delayed} through the proxy.\n",
        options.rounds, options.sample_duration
    );
    if let Some(directory) = &options.external_peers {
        let versions = fs::read_to_string(directory.join("versions")).expect("read the versions");
        setup += &format!("- Peers: {}.\n", versions.lines().collect::<Vec<_>>().join(", "));
    }
    if !environment.supports_protocol_3_2() {
        setup += "- zero-postgres is omitted, because it needs PostgreSQL 18 or later.\n";
    }
    if cfg!(debug_assertions) {
        setup += "- **This build is not optimised, so its measurements are not representative.**\n";
    }
    setup
}

pub fn format_scenario_table(result: &ScenarioResult) -> String {
    let scenario = &result.scenario;
    let mut metrics = if scenario.bulk {
        vec![Metric::TimePerRow, Metric::Spread, Metric::Cpu, Metric::MemoryGrowth]
    } else {
        vec![
            Metric::Rate,
            Metric::Spread,
            Metric::Median,
            Metric::P99,
            Metric::MaxLatency,
            Metric::Cpu,
        ]
    };
    metrics.extend(scenario.workload.get_subset_metric());
    if scenario.route.is_delayed() {
        metrics.extend([Metric::RoundTrips, Metric::ProxyLoad]);
    }
    metrics.extend([Metric::SharedStatements, Metric::BatchSize, Metric::Fallbacks]);
    metrics.retain(|&metric| {
        result.case_results.iter().any(|case_result| case_result.measure(metric).is_some())
    });

    let has_baseline =
        scenario.cases.iter().any(|case| case.implementation == Implementation::Baseline);
    let mut headings = vec!["case"];
    headings.extend(metrics.iter().map(|metric| metric.heading()));
    headings.push("millpond speedup");
    headings.extend(has_baseline.then_some("speedup over baseline"));

    let format_speedup =
        |subject, reference| Some(format!("{:.2}x", result.compute_speedup(subject, reference)?));
    let line = |case_result: &CaseResult| {
        let case = case_result.job.case;
        let cell =
            |&metric: &Metric| case_result.measure(metric).map(|value| metric.format_value(value));
        let mut cells: Vec<_> = metrics.iter().map(cell).collect();
        cells.push(format_speedup(Implementation::Millpond.default_case(), case));
        if has_baseline {
            cells.push(case.baseline_case().and_then(|baseline| format_speedup(case, baseline)));
        }
        let cells = cells.into_iter().map(|cell| cell.unwrap_or_else(|| MISSING.into()));
        iter::once(case.to_string()).chain(cells).collect()
    };
    let table = table::format_markdown(&headings, result.case_results.iter().map(line).collect());
    format!(
        "## {} (`{}`)\n\nThreads: {}. Connections: {}. Primary metric: {}.\n\n{table}",
        scenario.title,
        scenario.name,
        scenario.threads,
        scenario.connections,
        scenario.primary_metric.heading()
    )
}

pub fn format_target_table(results: &[ScenarioResult]) -> String {
    let line = |target: &Target| {
        let target_result = target.evaluate_target(
            results.iter().find(|result| result.scenario.name == target.scenario)?,
        )?;
        let outcome = match (target_result.met, target_result.absent.as_slice()) {
            (false, _) => "**missed**".into(),
            (true, []) => "met".into(),
            (true, absent) => format!("met, without {}", targets::format_cases(absent)),
        };
        let (subject, metric) = (target.subject.to_string(), target.metric.heading().into());
        Some(vec![
            target.scenario.into(),
            subject,
            metric,
            target.describe_target(),
            target_result.measured,
            outcome,
        ])
    };
    let targets = targets::all();
    let lines: Vec<_> = targets.iter().filter_map(line).collect();
    let coverage = format!("Evaluated {} of {} targets.", lines.len(), targets.len());
    let table = table::format_markdown(
        &["scenario", "case", "metric", "target", "measured", "result"],
        lines,
    );
    format!("## Targets\n\n{coverage}\n\n{table}")
}

pub fn write(directory: &Path, setup: &str, results: &[ScenarioResult]) {
    let introduction = "# Benchmark results\n\n\
        Written by `scripts/bench`. [The method](benchmark.md) explains the scenarios and cases.\n";
    let chart_link = "![The primary metric of each scenario](benchmark.svg)\n";
    let mut sections = vec![introduction.into(), setup.into(), chart_link.into()];
    sections.extend(results.iter().map(format_scenario_table));

    fs::create_dir_all(directory).expect("create the output directory");
    fs::write(directory.join("benchmark-results.md"), sections.join("\n"))
        .expect("write the tables");
    svg::save(directory.join("benchmark.svg"), &chart::draw(results)).expect("write the chart");
}
