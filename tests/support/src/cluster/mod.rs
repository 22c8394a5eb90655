//! A temporary PostgreSQL server.

pub mod script;

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use postgres::{Client, Config, NoTls};

use script::ServerProcess;

/// The `application_name` that distinguishes the harness's connections from those under test.
pub const ADMIN_APPLICATION: &str = "harness-admin";

/// An initialized data directory. Copying it takes a fifth of the time of `initdb`.
static TEMPLATE: LazyLock<ServerProcess> =
    LazyLock::new(|| ServerProcess::spawn(&mut script::build_command("template")));

/// The URL of `database` on a loopback `port`. `userinfo` is `user` or `user:password`.
pub fn loopback_url(userinfo: &str, port: u16, database: &str) -> String {
    format!("postgres://{userinfo}@127.0.0.1:{port}/{database}")
}

/// A dedicated server, which is stopped and deleted on drop.
///
/// The superuser `postgres` uses trust authentication; every other role uses SCRAM.
#[derive(Debug)]
pub struct Cluster {
    process: ServerProcess,
}

impl Cluster {
    pub fn start() -> Cluster {
        Cluster::builder().start()
    }

    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::from_source("--template", TEMPLATE.directory())
    }

    /// Starts a streaming standby, with this server's settings and certificates.
    pub fn start_standby(&self) -> Cluster {
        ClusterBuilder::from_source("--standby-of", self.process.directory()).start()
    }

    pub fn port(&self) -> u16 {
        self.process.port()
    }

    pub fn socket_directory(&self) -> &Path {
        self.process.directory()
    }

    /// The superuser's URL for the database `postgres`, over TCP.
    pub fn url(&self) -> String {
        loopback_url("postgres", self.port(), "postgres")
    }

    /// Opens a superuser connection to the database `postgres`.
    pub fn connect_admin(&self) -> Client {
        let config = self.admin_config();
        config.connect(NoTls).expect("connect as the superuser")
    }

    /// The superuser's configuration. It uses the Unix socket, so that a test's TLS settings and
    /// `pg_hba.conf` rules do not reject it.
    pub fn admin_config(&self) -> Config {
        let mut config = Config::new();
        config
            .host_path(self.socket_directory())
            .port(self.port())
            .user("postgres")
            .application_name(ADMIN_APPLICATION);
        config
    }

    /// Runs `sql` in `psql` and returns the output, or `None` if `psql` cannot connect.
    pub fn run_psql(connection_string: &str, sql: &str) -> Option<String> {
        const BAD_CONNECTION: i32 = 2;

        let output = script::build_command("psql").args([connection_string, sql]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        match output.status.code() {
            Some(0) => Some(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
            Some(BAD_CONNECTION) if stderr.starts_with("psql:") => None,
            _ => panic!("psql failed ({}):\n{stderr}", output.status),
        }
    }

    /// The contents of the server log.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// A fast shutdown: each client is sent a FATAL error.
    pub fn stop(&self) {
        script::run_command(self.build_control_command("stop").arg("fast"));
    }

    /// An immediate shutdown, which simulates a crash.
    pub fn stop_immediately(&self) {
        script::run_command(self.build_control_command("stop").arg("immediate"));
    }

    /// Starts a stopped server on its previous port.
    pub fn start_stopped(&self) {
        script::run_command(&mut self.build_control_command("start"));
    }

    pub fn restart(&self) {
        script::run_command(&mut self.build_control_command("restart"));
    }

    /// Signals the server to reload its configuration. The reload is asynchronous.
    pub fn reload(&self) {
        script::run_command(&mut self.build_control_command("reload"));
    }

    /// Makes this standby a primary, and returns once it accepts writes.
    pub fn promote(&self) {
        script::run_command(&mut self.build_control_command("promote"));
    }

    fn build_control_command(&self, action: &str) -> Command {
        let mut command = script::build_command(action);
        command.arg(self.process.directory());
        command
    }
}

#[derive(Debug)]
pub struct ClusterBuilder {
    command: Command,
}

impl ClusterBuilder {
    fn from_source(option: &str, source: &Path) -> ClusterBuilder {
        let mut command = script::build_command("postgres");
        command.arg(option).arg(source);
        ClusterBuilder { command }
    }

    /// Adds a setting to `postgresql.conf`.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        let line = format!("{name} = '{}'", value.replace('\'', "''"));
        self.command.args(["--set", &line]);
        self
    }

    /// Adds `line` to `pg_hba.conf`, before the default rules.
    pub fn add_hba_rule(mut self, line: &str) -> Self {
        self.command.args(["--hba", line]);
        self
    }

    /// Enables TLS. To require it, add the rule `hostnossl all all all reject`.
    pub fn tls(self, certificate: &Path, key: &Path) -> Self {
        self.set("ssl", "on").copy_file("ssl_cert_file", certificate).copy_file("ssl_key_file", key)
    }

    /// Trusts client certificates signed by the authority in `certificate`.
    pub fn client_ca(self, certificate: &Path) -> Self {
        self.copy_file("ssl_ca_file", certificate)
    }

    /// Copies `path` to a file that the server owns, and sets `setting` to that file.
    fn copy_file(mut self, setting: &str, path: &Path) -> Self {
        self.command.args(["--file", setting]).arg(path);
        self.set(setting, setting)
    }

    pub fn start(mut self) -> Cluster {
        Cluster { process: ServerProcess::spawn(&mut self.command) }
    }
}
