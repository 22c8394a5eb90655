//! Runs `scripts/cluster`, which contains all logic for starting and stopping servers.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

/// Builds a command for `action`. The caller appends the action's arguments.
pub fn build_command(action: &str) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/cluster"));
    command.arg(action);
    command
}

/// Runs `command` to completion, and panics if it fails.
pub fn run_command(command: &mut Command) {
    let output = command.output().expect("run scripts/cluster");
    if !output.status.success() {
        panic_with_output(command, &output);
    }
}

fn panic_with_output(command: &Command, output: &Output) -> ! {
    let message = String::from_utf8_lossy(&output.stderr);
    panic!("{command:?} failed ({}):\n{message}", output.status);
}

/// A running `scripts/cluster`, which stops its server and deletes its directory on EOF on stdin.
///
/// The kernel closes the pipe when this process exits, so cleanup also happens if the value is in a
/// static or the process is killed.
#[derive(Debug)]
pub struct ServerProcess {
    script: Child,
    directory: PathBuf,
    port: Option<u16>,
}

impl ServerProcess {
    /// Returns once the server accepts connections.
    pub fn spawn(command: &mut Command) -> ServerProcess {
        let mut script = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("run scripts/cluster");
        let mut address = String::new();
        BufReader::new(script.stdout.as_mut().unwrap()).read_line(&mut address).unwrap();
        let Some((directory, port)) = address.split_once(' ') else {
            panic_with_output(command, &script.wait_with_output().unwrap());
        };
        ServerProcess { script, directory: directory.into(), port: port.trim().parse().ok() }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn port(&self) -> u16 {
        self.port.expect("a template has no port")
    }

    pub fn log(&self) -> String {
        let log = fs::read(self.directory.join("log")).expect("read the server's log");
        String::from_utf8_lossy(&log).into_owned()
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // `wait` closes the script's stdin first.
        let _ = self.script.wait();
    }
}
