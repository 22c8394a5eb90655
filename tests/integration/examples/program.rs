//! Builds the examples, and runs one as a child process.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use test_support::wait_until;

/// The path of each example binary. They are built here, because `cargo test --test integration`
/// does not rebuild examples.
static BINARIES: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--examples", "--message-format=json-render-diagnostics"]);
    // Use this test's target directory, features and profile, so that the library is not rebuilt.
    cargo.arg("--target-dir").arg(Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    cargo.args(cfg!(feature = "derive").then_some("--features=derive"));
    cargo.args(cfg!(feature = "serde").then_some("--features=serde"));
    cargo.args(cfg!(feature = "prometheus").then_some("--features=prometheus"));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let binary = |message: Value| {
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    messages.map(Result::unwrap).filter_map(binary).collect()
});

/// A running example that is killed on drop. Standard output and standard error go to one file.
pub struct Program {
    child: Child,
    output: NamedTempFile,
}

impl Program {
    pub fn start(example: &str, url: &str, args: &[&str]) -> Program {
        let output = NamedTempFile::new().unwrap();
        let sink = || output.as_file().try_clone().unwrap();
        let mut command = Command::new(&BINARIES[example]);
        // `RUST_LOG=error` suppresses the slow-statement warnings that a loaded machine would
        // cause.
        command.args(args).env("DATABASE_URL", url).env("RUST_LOG", "error");
        let child = command.stdin(Stdio::null()).stdout(sink()).stderr(sink()).spawn().unwrap();
        Program { child, output }
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap()).into_owned()
    }

    /// Waits for a complete line that contains `text`, and returns the part after `text`.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) -> String {
        let mut rest = None;
        wait_until(&format!("the example prints {text:?}"), || {
            let has_exited = self.child.try_wait().unwrap().is_some();
            let output = self.output();
            let line = output.split_once(text).and_then(|(_, rest)| rest.split_once('\n'));
            rest = line.map(|(rest, _)| rest.to_owned());
            assert!(rest.is_some() || !has_exited, "the example exited without printing {text:?}");
            rest.is_some()
        });
        rest.unwrap()
    }

    pub fn send_signal(&self, send_signal: Signal) {
        kill_process(Pid::from_child(&self.child), send_signal).unwrap();
    }

    #[track_caller]
    pub fn wait_for_success(self) -> String {
        self.wait_for_exit_code(0)
    }

    /// Waits for the process to exit, asserts that its exit code is `code`, and returns its output.
    #[track_caller]
    pub fn wait_for_exit_code(mut self, code: i32) -> String {
        wait_until("the example exits", || self.child.try_wait().unwrap().is_some());
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        self.output()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        // The harness shows this only for a test that fails.
        println!("The example printed:\n{}", self.output());
    }
}
