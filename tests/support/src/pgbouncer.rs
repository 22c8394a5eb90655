//! A PgBouncer process with a minimal configuration.

use std::path::Path;
use std::process::Command;

use super::cluster::loopback_url;
use super::cluster::script::{self, ServerProcess};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolMode {
    Session,
    Transaction,
    Statement,
}

/// A PgBouncer for all databases of one server, which is stopped and deleted on drop.
///
/// Configured users have trust authentication. The database `pgbouncer` is the admin console.
#[derive(Debug)]
pub struct PgBouncer {
    process: ServerProcess,
}

impl PgBouncer {
    /// `server_port` is the port of a `Cluster`, or of a `FaultProxy` that forwards to one.
    pub fn start(server_port: u16, mode: PoolMode) -> PgBouncer {
        PgBouncer::builder(server_port, mode).start()
    }

    pub fn builder(server_port: u16, mode: PoolMode) -> PgBouncerBuilder {
        let mut command = script::build_command("pgbouncer");
        command.arg(server_port.to_string()).arg(match mode {
            PoolMode::Session => "session",
            PoolMode::Transaction => "transaction",
            PoolMode::Statement => "statement",
        });
        PgBouncerBuilder { command }
    }

    pub fn port(&self) -> u16 {
        self.process.port()
    }

    /// The superuser's URL for a database.
    pub fn url(&self, database: &str) -> String {
        loopback_url("postgres", self.port(), database)
    }

    /// The contents of the PgBouncer log.
    pub fn log(&self) -> String {
        self.process.log()
    }
}

#[derive(Debug)]
pub struct PgBouncerBuilder {
    command: Command,
}

impl PgBouncerBuilder {
    /// Adds a setting to the `[pgbouncer]` section.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.command.args(["--set", &format!("{name} = {value}")]);
        self
    }

    /// Adds an entry to the `[databases]` section.
    pub fn database(mut self, name: &str, parameters: &str) -> Self {
        self.command.args(["--database", &format!("{name} = {parameters}")]);
        self
    }

    /// Adds a user in addition to `postgres`.
    pub fn user(mut self, name: &str, password: &str) -> Self {
        self.command.args(["--user", name, password]);
        self
    }

    /// Requires TLS on client connections.
    pub fn tls(mut self, certificate: &Path, key: &Path) -> Self {
        self.command.args(["--file", "client_tls_cert_file"]).arg(certificate);
        self.command.args(["--file", "client_tls_key_file"]).arg(key);
        self.set("client_tls_sslmode", "require")
    }

    pub fn start(mut self) -> PgBouncer {
        PgBouncer { process: ServerProcess::spawn(&mut self.command) }
    }
}
