//! A database for one test, on a server that all tests share.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use postgres::types::FromSqlOwned;
use postgres::{Client, Config, NoTls};

use super::cluster::{ADMIN_APPLICATION, Cluster, loopback_url};
use super::fault_proxy::FaultProxy;
use super::timing::wait_until;

static SHARED_CLUSTER: LazyLock<Cluster> =
    LazyLock::new(|| Cluster::builder().set("max_connections", "1000").start());

/// The fixed width ensures that no name is a prefix of another, so a name can be a log marker.
fn generate_unique_name(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}_{:05}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// An unprivileged role that uses password authentication.
#[derive(Debug)]
pub struct Role {
    pub name: String,
    pub password: String,
}

/// A new, empty database. Each method opens a new connection, and panics on any error.
#[derive(Debug)]
pub struct TestDb {
    name: String,
    port: u16,
    server: Config,
    owns_database: bool,
}

impl TestDb {
    /// Creates a database on the shared server, which a test must not stop or reconfigure.
    pub fn new() -> TestDb {
        let mut db = TestDb::on(&SHARED_CLUSTER);
        db.owns_database = true;
        db
    }

    /// Creates a database on `cluster`.
    pub fn on(cluster: &Cluster) -> TestDb {
        let name = generate_unique_name("db");
        let create = format!("CREATE DATABASE {name}");
        cluster.connect_admin().batch_execute(&create).unwrap();
        TestDb { name, port: cluster.port(), server: cluster.admin_config(), owns_database: false }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The superuser's URL. No URL from this type has a query string, so a test can append one.
    pub fn url(&self) -> String {
        loopback_url("postgres", self.port, &self.name)
    }

    pub fn url_via_proxy(&self, proxy: &FaultProxy) -> String {
        loopback_url("postgres", proxy.port(), &self.name)
    }

    pub fn url_for_role(&self, role: &Role) -> String {
        let userinfo = format!("{}:{}", role.name, role.password);
        loopback_url(&userinfo, self.port, &self.name)
    }

    /// Opens a superuser connection, which `count_backends` and `terminate_backends` ignore.
    pub fn connect_admin(&self) -> Client {
        let client = self.server.clone().dbname(&self.name).connect(NoTls);
        client.expect("connect as the superuser")
    }

    /// Runs one or more statements.
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.connect_admin().batch_execute(sql).expect(sql);
    }

    /// Returns the first column of the only row of `sql`.
    #[track_caller]
    pub fn query_scalar<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.connect_admin().query_one(sql, &[]).expect(sql).get(0)
    }

    /// Counts the connections from the code under test to this database.
    pub fn count_backends(&self) -> usize {
        self.count_backends_where("true")
    }

    /// Counts the backends whose `pg_stat_activity` row satisfies `condition`, such as `state =
    /// 'active'`.
    pub fn count_backends_where(&self, condition: &str) -> usize {
        self.backend_pids(condition).len()
    }

    /// Terminates the backends of the code under test, waits until they exit, and returns their
    /// count.
    pub fn terminate_backends(&self) -> usize {
        let pids = self.backend_pids("true");
        let terminate = "SELECT pg_terminate_backend(pid) FROM unnest($1::int[]) pid";
        self.connect_admin().execute(terminate, &[&pids]).unwrap();
        wait_until("the terminated backends exit", || {
            let remaining = self.backend_pids("true");
            pids.iter().all(|pid| !remaining.contains(pid))
        });
        pids.len()
    }

    fn backend_pids(&self, condition: &str) -> Vec<i32> {
        self.query_scalar(&format!(
            "SELECT ARRAY(SELECT pid FROM pg_stat_activity
             WHERE datname = current_database() AND backend_type = 'client backend'
             AND application_name <> '{ADMIN_APPLICATION}' AND ({condition}))"
        ))
    }

    /// Creates a role that may create tables in this database.
    pub fn create_role(&self) -> Role {
        let (name, password) = (generate_unique_name("role"), generate_unique_name("secret"));
        self.execute(&format!(
            "CREATE ROLE {name} LOGIN PASSWORD '{password}';
             GRANT ALL ON SCHEMA public TO {name}"
        ));
        Role { name, password }
    }
}

impl Default for TestDb {
    fn default() -> TestDb {
        TestDb::new()
    }
}

impl Drop for TestDb {
    fn drop(&mut self) {
        if self.owns_database {
            let server = self.server.clone();
            let sql = format!("DROP DATABASE {} WITH (FORCE)", self.name);
            // Dropping the database only saves disk space. It waits for every backend of the
            // server, including one that another test has paused during startup, so the thread is
            // detached.
            thread::spawn(move || server.connect(NoTls)?.batch_execute(&sql));
        }
    }
}
