//! Runs pgbench, which measures the server's throughput for a C client without a pool.

use std::io::Write;
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tempfile::NamedTempFile;

use crate::case::Job;
use crate::measurements::Sample;
use crate::process;
use crate::workload::{ID_COUNT, Workload};

#[derive(Debug)]
pub struct Pgbench {
    program: String,
    script: NamedTempFile,
    url: String,
    client_count: usize,
}

impl Pgbench {
    pub fn new(job: &Job, url: &str) -> Pgbench {
        let statements = job.workload.statements().join(";\n").replace("$1", ":id") + ";";
        let call = match job.workload {
            Workload::Transaction => format!("BEGIN;\n{statements}\nCOMMIT;"),
            Workload::Page => format!("\\startpipeline\n{statements}\n\\endpipeline"),
            _ => statements,
        };
        let mut script = NamedTempFile::new().expect("create a script");
        writeln!(script, "\\set id random(1, {ID_COUNT})\n{call}").expect("write the script");

        let find = ["-c", "source scripts/common.sh && find_postgres"];
        let directory =
            capture_output(Command::new("bash").args(find).current_dir(env!("CARGO_MANIFEST_DIR")));
        // A pgbench client owns its connection, so there are never more clients than connections.
        let client_count = job.threads.min(job.connections);
        Pgbench {
            program: format!("{}/pgbench", directory.trim()),
            script,
            url: url.into(),
            client_count,
        }
    }

    /// Rounds `duration` up to whole seconds, which pgbench requires.
    pub fn run_sample(&self, duration: Duration) -> Sample {
        let cpu_before = read_children_cpu_time();
        let report = capture_output(
            process::build_command(&self.program)
                .args(["--no-vacuum", "--protocol=prepared"])
                .arg(format!("--client={}", self.client_count))
                .arg(format!("--time={}", duration.as_secs_f64().ceil().max(1.0)))
                .arg("--file")
                .arg(self.script.path())
                .arg(&self.url)
                .env("LC_ALL", "C"),
        );
        let cpu = read_children_cpu_time() - cpu_before;
        let calls: u64 = parse_number_after(&report, "transactions actually processed: ");
        let rate: f64 = parse_number_after(&report, "tps = ");
        Sample::new(calls, Duration::from_secs_f64(calls as f64 / rate), cpu)
    }
}

fn capture_output(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn parse_number_after<T: FromStr>(report: &str, label: &str) -> T {
    let number = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    let number = number.and_then(|number| number.parse().ok());
    number.unwrap_or_else(|| panic!("pgbench did not report `{label}`:\n{report}"))
}

fn read_children_cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).expect("read the children's CPU time");
    let total = usage.user_time() + usage.system_time();
    Duration::from_micros(total.num_microseconds().unsigned_abs())
}
