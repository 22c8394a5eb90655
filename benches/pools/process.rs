//! Starts and controls the child process that runs one case.
//!
//! The child reads its job from the `BENCH_*` variables, connects, and prints its process id. It
//! then writes one response line for each command line, until its standard input is closed:
//!
//! | Command | Response |
//! |---|---|
//! | a sample duration in nanoseconds | the call count and the elapsed nanoseconds |
//! | `latencies` | the latency in nanoseconds of each call in the last sample |
//! | `subset-latencies` | the same for the calls in the workload's subset; sent only if it has one |
//! | `sharing` | the shared statements, batches and fallbacks since the last such command; sent only to this build's millpond client |
//!
//! The parent reads CPU time and memory from the kernel, so they are comparable across languages.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use hdrhistogram::Histogram;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::case::{Case, Implementation, Job, format_value_name, parse_value_name};
use crate::measurements::{Sample, SharingCounts};
use crate::options::Options;
use crate::workload;

#[derive(Debug)]
pub struct Process {
    pipes: Pipes,
    /// The process that runs the job. With `--wrap`, it can be a descendant of the child.
    pid: Pid,
    resident_at_start: u64,
}

impl Process {
    pub fn start(job: &Job, url: &str, options: &Options) -> Process {
        let wrapper = options.wrap.iter().flat_map(|command| command.split_whitespace());
        let arguments: Vec<_> = wrapper
            .map(OsString::from)
            .chain(build_arguments(job.case.implementation, options))
            .collect();
        let mut child = build_command(&arguments[0])
            .args(&arguments[1..])
            .envs(build_variables(job, url))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {arguments:?}: {error}"));
        let responses = BufReader::new(child.stdout.take().expect("the stream is piped"));
        let mut pipes = Pipes { job: *job, child, responses };
        let pid = Pid::from_raw(pipes.read_response()[0].try_into().expect("a process id"));
        Process { pipes, pid, resident_at_start: read_memory_bytes(pid, "VmRSS:") }
    }

    pub fn run_sample(&mut self, duration: Duration) -> Sample {
        let cpu_before = read_cpu_time(self.pid);
        let response = self.pipes.send_command(&duration.as_nanos().to_string());
        let cpu = read_cpu_time(self.pid) - cpu_before;

        let mut sample = Sample::new(response[0], Duration::from_nanos(response[1]), cpu);
        let peak = read_memory_bytes(self.pid, "VmHWM:");
        sample.memory_growth = Some(peak.saturating_sub(self.resident_at_start));
        self.pipes.read_latencies("latencies", &mut sample.latencies);
        if self.pipes.job.workload.get_subset_metric().is_some() {
            self.pipes.read_latencies("subset-latencies", &mut sample.subset_latencies);
        }
        if self.pipes.job.case.implementation == Implementation::Millpond
            && let [statements, batches, fallbacks] = self.pipes.send_command("sharing")[..]
        {
            sample.sharing = Some(SharingCounts { statements, batches, fallbacks });
        }
        sample
    }
}

/// Returns the job and the server URL if [`Process::start`] started this process.
///
/// Every parameter comes from the parent, so that a baseline build runs the parent's scenario even
/// if its own definition differs.
pub fn read_assigned_job() -> Option<(Job, String)> {
    let scenario = env::var("BENCH_SCENARIO").ok()?.leak();
    let job = Job {
        scenario,
        case: Case {
            implementation: parse_variable("BENCH_IMPLEMENTATION", parse_value_name),
            variant: parse_variable("BENCH_VARIANT", parse_value_name),
        },
        workload: parse_variable("BENCH_WORKLOAD", parse_value_name),
        threads: parse_variable("BENCH_THREADS", str::parse),
        connections: parse_variable("BENCH_CONNECTIONS", str::parse),
        size: parse_variable("BENCH_SIZE", str::parse),
    };
    Some((job, parse_variable("BENCH_URL", str::parse)))
}

fn parse_variable<T, E: Display>(name: &str, parse: impl Fn(&str) -> Result<T, E>) -> T {
    let text = env::var(name).unwrap_or_else(|error| panic!("cannot read {name}: {error}"));
    parse(&text).unwrap_or_else(|error| panic!("invalid {name} `{text}`: {error}"))
}

/// Builds a command without the `PG*` variables, which could redirect it to another server.
pub fn build_command(program: impl Into<OsString>) -> Command {
    let mut command = Command::new(program.into());
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
    command
}

/// Returns the user and system time of all threads of `pid`.
pub fn read_cpu_time(pid: Pid) -> Duration {
    clock_getcpuclockid(pid).and_then(|clock| clock.now()).expect("read a CPU clock").into()
}

fn read_memory_bytes(pid: Pid, label: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("read /proc");
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
    kibibytes.and_then(|number| number.trim().parse::<u64>().ok()).expect(label) * 1024
}

fn build_arguments(implementation: Implementation, options: &Options) -> Vec<OsString> {
    let built =
        |name| options.external_peers.as_ref().expect("--external-peers is set").join(name).into();
    match implementation {
        Implementation::DatabaseSql | Implementation::Pgxpool => vec![built("go-peer")],
        Implementation::Hikari => vec!["java".into(), "-jar".into(), built("java-peer.jar")],
        Implementation::Baseline => {
            let baseline = options.baseline.as_ref().expect("--baseline is set");
            vec![baseline.executable.clone().into()]
        }
        _ => vec![env::current_exe().expect("find this program").into()],
    }
}

fn build_variables(job: &Job, url: &str) -> [(&'static str, String); 12] {
    [
        ("BENCH_SCENARIO", job.scenario.into()),
        ("BENCH_URL", url.into()),
        ("BENCH_IMPLEMENTATION", format_value_name(&job.case.implementation)),
        ("BENCH_VARIANT", format_value_name(&job.case.variant)),
        ("BENCH_WORKLOAD", format_value_name(&job.workload)),
        ("BENCH_SQL", job.workload.statements().join(";")),
        ("BENCH_THREADS", job.threads.to_string()),
        ("BENCH_SIZE", job.size.to_string()),
        ("BENCH_CONNECTIONS", job.connections.to_string()),
        ("BENCH_ID_COUNT", workload::ID_COUNT.to_string()),
        ("BENCH_WRITE_INTERVAL", workload::WRITE_INTERVAL.to_string()),
        ("BENCH_NAME", workload::NAME.into()),
    ]
}

#[derive(Debug)]
struct Pipes {
    job: Job,
    child: Child,
    responses: BufReader<ChildStdout>,
}

impl Pipes {
    fn send_command(&mut self, command: &str) -> Vec<u64> {
        // `read_response` reports a child that has exited.
        let _ = writeln!(self.child.stdin.as_mut().expect("the stream is piped"), "{command}");
        self.read_response()
    }

    fn read_latencies(&mut self, command: &str, histogram: &mut Histogram<u64>) {
        for latency in self.send_command(command) {
            histogram.record(latency).expect("the histogram resizes automatically");
        }
    }

    fn read_response(&mut self) -> Vec<u64> {
        let mut line = String::new();
        let byte_count = self.responses.read_line(&mut line).expect("read a response");
        assert!(byte_count > 0, "{} failed in scenario {}", self.job.case, self.job.scenario);
        line.split_whitespace().map(|number| number.parse().expect(number)).collect()
    }
}

impl Drop for Pipes {
    fn drop(&mut self) {
        // `wait` first closes the child's standard input, which makes it exit.
        let _ = self.child.wait();
    }
}
