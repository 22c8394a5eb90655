//! Displays live pool statistics next to the server's `pg_stat_activity`, with a diagnosis.
//!
//! `sample` collects the statistics, `diagnosis` interprets them and `view` renders them. These
//! three work with any `Db`. `load` generates the workload.

mod diagnosis;
mod load;
mod sample;
mod view;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use example_support::{load_config, run_main};
use load::{Load, Scenario};
use millpond::{Cancel, Db};
use sample::Sampler;
use view::View;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// Generates load on a pool for the server in DATABASE_URL, and displays live statistics with a
/// diagnosis. Without arguments, runs each scenario for two seconds.
#[derive(Parser)]
struct Args {
    /// The scenarios to run, in order [default: all]
    #[arg(long, alias = "scene", value_delimiter = ',')]
    scenario: Vec<Scenario>,
    /// The duration of each scenario; 0 runs until Ctrl-C
    #[arg(long, default_value = "2")]
    seconds: u64,
    /// The limit on connections
    #[arg(long, default_value = "8")]
    connections: usize,
    #[command(flatten)]
    load: Load,
}

fn main() -> ExitCode {
    run_main(|interrupt| run_scenarios(&Args::parse(), interrupt))
}

fn run_scenarios(args: &Args, interrupt: &Cancel) -> Result<()> {
    // The application name identifies this pool's sessions in pg_stat_activity.
    let name = format!("millpond watch {:08x}", fastrand::u32(..));
    let config = load_config()?.application_name(&name);
    let db = Db::open_with(config.slow_statement_threshold(Duration::ZERO))?;
    db.set_max_open_conns(args.connections);
    // Disable the pool's warnings, which would repeat the diagnosis and corrupt the display.
    db.set_slow_wait_threshold(Duration::ZERO);
    db.set_leak_threshold(Duration::ZERO);
    db.with_cancel(interrupt).prepare(&args.load.query)?;

    let sampler = Sampler::new(&db, Db::open_with(load_config()?)?, name);
    let mut view = View::new();
    let duration = Some(Duration::from_secs(args.seconds)).filter(|duration| !duration.is_zero());
    let scenarios =
        if args.scenario.is_empty() { Scenario::value_variants() } else { &args.scenario };
    for scenario in scenarios.iter().take_while(|_| !interrupt.is_cancelled()) {
        let start = Instant::now();
        args.load.run_scenario(*scenario, &db, |has_failed| {
            let is_finished = || duration.is_some_and(|duration| start.elapsed() >= duration);
            while !is_finished() && !has_failed() && !interrupt.wait_timeout(SAMPLE_INTERVAL) {
                view.display_sample(&scenario.describe(), sampler.take_sample())?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
