//! Helpers for tests of process-wide state: environment variables, limits and resource usage.

use std::process::Command;
use std::{env, fs, thread};

const CHILD_VARIABLE: &str = "MILLPOND_TEST_SUBPROCESS";
const BODY_FINISHED: &str = "subprocess test body completed";

/// Runs the calling test again, alone in a child process, and runs `body` only there.
///
/// Call it on the test's own thread: libtest names that thread after the test. `configure` runs
/// only in the parent, and any code outside the two closures runs in both processes.
#[track_caller]
pub fn run_in_subprocess(configure: impl FnOnce(&mut Command), body: impl FnOnce()) {
    let thread = thread::current();
    let test_path = thread.name().expect("`run_in_subprocess` must run on the test's thread");
    if let Ok(requested) = env::var(CHILD_VARIABLE) {
        assert_eq!(requested, test_path, "{CHILD_VARIABLE} names another test");
        body();
        println!("{BODY_FINISHED}");
        return;
    }

    let mut child = Command::new(env::current_exe().unwrap());
    child.args([test_path, "--exact", "--include-ignored", "--nocapture"]);
    configure(&mut child);
    let output = child.env(CHILD_VARIABLE, test_path).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{test_path} failed in the subprocess ({}):\n{stdout}\n{stderr}",
        output.status
    );
    assert!(
        stdout.contains(BODY_FINISHED),
        "{test_path} matches no test that calls `run_in_subprocess`:\n{stdout}"
    );
    // Forwards the measurements that some tests print, for `--nocapture`.
    print!("{stdout}");
}

pub fn thread_count() -> usize {
    read_status_field("Threads:")
}

pub fn descriptor_count() -> usize {
    let listing = fs::read_dir("/proc/self/fd").unwrap();
    // The listing includes the descriptor of the directory itself.
    listing.count() - 1
}

pub fn resident_bytes() -> usize {
    read_status_field("VmRSS:") * 1024
}

pub fn peak_resident_bytes() -> usize {
    read_status_field("VmHWM:") * 1024
}

fn read_status_field(label: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once(label).expect(label);
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
