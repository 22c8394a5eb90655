//! Runs one scenario. Samples are interleaved, so that machine noise affects all cases equally.

use std::time::Duration;

use nix::unistd::Pid;
use postgres::Client;

use crate::case::{Case, Implementation};
use crate::environment::{Endpoint, Environment};
use crate::measurements::{CaseResult, Sample, ScenarioResult};
use crate::options::Options;
use crate::pgbench::Pgbench;
use crate::process::{Process, read_cpu_time};
use crate::scenarios::Scenario;
use crate::workload::Workload;

/// The JVM needs seconds to compile its hot code.
const JVM_WARM_UP_SAMPLES: u32 = 14;
const MAX_BULK_ROUNDS: usize = 3;

pub fn run_scenario(
    mut scenario: Scenario,
    environment: &Environment,
    options: &Options,
) -> ScenarioResult {
    if scenario.workload == Workload::ExpensiveRead {
        scenario.size = environment.calibrate_expensive_read();
    }
    if !environment.supports_protocol_3_2() {
        scenario.cases.retain(|case| !case.implementation.requires_protocol_3_2());
    }
    let mut admin = environment.connect_admin();
    let start = |&case| CaseRunner::start(&scenario, case, environment, options);
    let mut case_runners: Vec<CaseRunner> = scenario.cases.iter().map(start).collect();

    let mut rounds = options.rounds.get();
    if scenario.bulk {
        // A sample is one call here, which is long enough to need no warm-up.
        rounds = rounds.min(MAX_BULK_ROUNDS);
    } else {
        case_runners
            .iter_mut()
            .for_each(|case_runner| case_runner.warm_up(options.sample_duration));
    }
    let count = case_runners.len();
    for round in 0..rounds {
        // Rotate the first case of each round.
        for index in round..round + count {
            case_runners[index % count].run_verified_sample(options.sample_duration, &mut admin);
        }
    }
    ScenarioResult {
        scenario,
        case_results: case_runners.into_iter().map(|case_runner| case_runner.case_result).collect(),
    }
}

struct CaseRunner {
    driver: Driver,
    case_result: CaseResult,
    endpoint: Endpoint,
}

enum Driver {
    Pool(Process),
    Pgbench(Pgbench),
}

impl CaseRunner {
    fn start(
        scenario: &Scenario,
        case: Case,
        environment: &Environment,
        options: &Options,
    ) -> CaseRunner {
        let job = scenario.build_job(case);
        let endpoint = environment.open_endpoint(scenario.select_route(case));
        let driver = match job.case.implementation {
            Implementation::Pgbench => Driver::Pgbench(Pgbench::new(&job, &endpoint.url)),
            _ => Driver::Pool(Process::start(&job, &endpoint.url, options)),
        };
        CaseRunner { driver, case_result: CaseResult { job, samples: Vec::new() }, endpoint }
    }

    fn warm_up(&mut self, duration: Duration) {
        let samples = match self.case_result.job.case.implementation {
            Implementation::Hikari => JVM_WARM_UP_SAMPLES,
            // Each sample starts a new pgbench process.
            Implementation::Pgbench => 0,
            _ => 1,
        };
        for _ in 0..samples {
            self.run_sample(duration);
        }
    }

    /// Runs a sample, and checks on the server that it wrote the number of rows that it reports.
    fn run_verified_sample(&mut self, duration: Duration, admin: &mut Client) {
        let job = self.case_result.job;
        admin.batch_execute("TRUNCATE events").expect("empty the table");
        let query = job.workload.row_count_query();
        let mut count_written_rows = || -> Option<i64> {
            Some(admin.query_one(query.as_ref()?, &[]).expect("count the written rows").get(0))
        };
        let before = count_written_rows();
        let sample = self.run_sample(duration);
        if let Some((before, after)) = before.zip(count_written_rows()) {
            let write_count = match job.workload {
                Workload::Mixed => sample.subset_latencies.len(),
                _ => sample.calls,
            };
            let expected = write_count as i64 * i64::from(job.size);
            assert_eq!(
                after - before,
                expected,
                "rows written by {} in {}",
                job.case,
                job.scenario
            );
        }
        self.case_result.samples.push(sample);
    }

    fn run_sample(&mut self, duration: Duration) -> Sample {
        let round_trips_before = self.endpoint.count_round_trips();
        let own_cpu_before = read_cpu_time(Pid::this());
        let sample = match &mut self.driver {
            Driver::Pool(process) => process.run_sample(duration),
            Driver::Pgbench(pgbench) => pgbench.run_sample(duration),
        };
        let own_cpu = read_cpu_time(Pid::this()) - own_cpu_before;
        let round_trips = self.endpoint.count_round_trips().zip(round_trips_before);
        let round_trips = round_trips.map(|(after, before)| after - before);
        Sample { round_trips, proxy_load: own_cpu.div_duration_f64(sample.elapsed), ..sample }
    }
}
