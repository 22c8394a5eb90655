//! Compares millpond with other pools on a temporary server. `docs/benchmark.md` gives the method.
//!
//! Each of the `scenarios` is a `workload` and a list of cases. The `runner` samples the cases in
//! rotation in one `environment`. Each case runs in its own `process`: this program again, running
//! one of the Rust `clients`, or a program from `benches/peers`. The `report` formats the
//! `measurements` and compares them with the `targets`.

mod baseline;
mod case;
mod clients;
mod environment;
mod measurements;
mod options;
mod pgbench;
mod process;
mod report;
mod runner;
mod scenarios;
mod targets;
mod workload;

use std::env;

use clap::Parser;

use environment::Environment;
use options::Options;

fn main() {
    if let Some((job, url)) = process::read_assigned_job() {
        clients::run_job(&job, &url);
    }
    // `cargo test --all-targets` runs this program too, but only `cargo bench` passes the flag.
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }

    let options = Options::parse();
    if options.list_variants {
        return baseline::list_variants().iter().for_each(|variant| println!("{variant}"));
    }
    let scenarios = options.select_scenarios();
    if options.list {
        return print!("{}", report::format_listing(&scenarios));
    }

    let environment = Environment::start();
    let setup = report::describe_setup(&environment, &options);
    println!("{setup}");
    let mut results = Vec::new();
    for scenario in scenarios {
        let result = runner::run_scenario(scenario, &environment, &options);
        println!("{}", report::format_scenario_table(&result));
        results.push(result);
    }
    println!("{}", report::format_target_table(&results));
    if let Some(directory) = &options.output {
        report::write(directory, &setup, &results);
    }
}
