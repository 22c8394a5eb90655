//! Command-line options.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::baseline::Baseline;
use crate::case::{Case, Implementation, format_value_name};
use crate::scenarios::{self, Scenario};

/// Compares millpond with other pools on a temporary server.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo bench --bench pools --")]
pub struct Options {
    /// The scenarios to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(list_scenario_names()))]
    scenarios: Vec<String>,
    /// Runs only these implementations (millpond) or cases (millpond:default, millpond:conn)
    #[arg(long = "peer", value_name = "PEER,...", value_delimiter = ',')]
    peers: Vec<String>,
    /// The duration of one sample
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "0.3", value_parser = parse_seconds)]
    pub sample_duration: Duration,
    /// The number of samples per case, after its warm-up
    #[arg(long, default_value = "5")]
    pub rounds: NonZeroUsize,
    /// Runs each pool's process under this command, such as "perf record -g --"
    #[arg(long, value_name = "COMMAND")]
    pub wrap: Option<String>,
    /// Lists the scenarios and their cases, and exits
    #[arg(long)]
    pub list: bool,
    /// Also runs the millpond cases of this other build of the harness, as `baseline`
    #[arg(long, value_name = "PATH", value_parser = Baseline::load)]
    pub baseline: Option<Baseline>,
    /// Prints the millpond variants of this build, for the `--baseline` option of another build.
    #[arg(long, hide = true)]
    pub list_variants: bool,
    /// The directory in which scripts/bench has built the Go and Java peers
    #[arg(long, value_name = "DIRECTORY")]
    pub external_peers: Option<PathBuf>,
    /// Writes benchmark-results.md and benchmark.svg to this directory
    #[arg(long, value_name = "DIRECTORY")]
    pub output: Option<PathBuf>,
    /// Passed by `cargo bench`.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    /// Returns the scenarios and cases that match the filters. Exits if a `--peer` matches no case.
    pub fn select_scenarios(&self) -> Vec<Scenario> {
        let mut scenarios = scenarios::all();
        scenarios.retain(|scenario| {
            self.scenarios.is_empty() || self.scenarios.iter().any(|name| name == scenario.name)
        });
        for scenario in &mut scenarios {
            if let Some(baseline) = &self.baseline {
                baseline.add_cases(scenario);
            }
            scenario.cases.retain(|&case| self.is_selected(case));
        }
        scenarios.retain(|scenario| !scenario.cases.is_empty());

        for filter in &self.peers {
            if !scenarios
                .iter()
                .flat_map(|scenario| &scenario.cases)
                .any(|&case| matches_filter(filter, case))
            {
                let message = format!(
                    "--peer `{filter}` matches no case in the selected scenarios; see --list \
                     (the Go and Java peers need scripts/bench, and `baseline` needs --baseline)"
                );
                Options::command().error(ErrorKind::InvalidValue, message).exit();
            }
        }
        scenarios
    }

    fn is_selected(&self, case: Case) -> bool {
        let is_built = !case.implementation.is_external() || self.external_peers.is_some();
        let matches = |case| self.peers.iter().any(|filter| matches_filter(filter, case));
        // A filter that selects a millpond case also selects its baseline case.
        let is_selected_baseline = case.implementation == Implementation::Baseline
            && matches(Implementation::Millpond.case(case.variant));
        is_built && (self.peers.is_empty() || matches(case) || is_selected_baseline)
    }
}

fn list_scenario_names() -> Vec<&'static str> {
    scenarios::all().iter().map(|scenario| scenario.name).collect()
}

fn matches_filter(filter: &str, case: Case) -> bool {
    let implementation = format_value_name(&case.implementation);
    filter == implementation
        || filter == format!("{implementation}:{}", format_value_name(&case.variant))
}

fn parse_seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
