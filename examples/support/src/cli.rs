//! Configuration, signal handling and error output for the examples.

use std::process::{self, ExitCode};
use std::{env, io};

use anyhow::{Context, Result};
use millpond::{Cancel, Config};

/// The conventional exit code after SIGINT.
const INTERRUPTED_EXIT_CODE: u8 = 130;

/// Runs `program` with a token that Ctrl-C or SIGTERM cancels, and prints its error if it fails.
pub fn run_main(program: impl FnOnce(&Cancel) -> Result<()>) -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let interrupt = Cancel::new();
    let Err(error) = cancel_on_signal(interrupt.clone()).and_then(|()| program(&interrupt)) else {
        return ExitCode::SUCCESS;
    };
    // Standard output was closed by its reader, as with `| head`.
    if error.downcast_ref().is_some_and(|io: &io::Error| io.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", format_error_chain(&error));
    if interrupt.is_cancelled() { ExitCode::from(INTERRUPTED_EXIT_CODE) } else { ExitCode::FAILURE }
}

/// Cancels `interrupt` on the first signal. A second signal exits immediately, without cleanup.
fn cancel_on_signal(interrupt: Cancel) -> Result<()> {
    Ok(ctrlc::set_handler(move || {
        if interrupt.is_cancelled() {
            process::exit(INTERRUPTED_EXIT_CODE.into());
        }
        interrupt.cancel();
    })?)
}

/// Formats the cause chain on one line. It stops at a `millpond::Error`, whose message already
/// includes its causes.
fn format_error_chain(error: &anyhow::Error) -> String {
    let last_index = error.chain().position(|cause| cause.is::<millpond::Error>());
    let chain = error.chain().take(last_index.map_or(usize::MAX, |last_index| last_index + 1));
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Parses `DATABASE_URL`.
pub fn load_config() -> Result<Config> {
    let url = env::var("DATABASE_URL").ok().context(
        "DATABASE_URL is not set; set it, or run this under scripts/with-postgres for a temporary server",
    )?;
    url.parse().context("DATABASE_URL")
}
