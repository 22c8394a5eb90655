//! The temporary server, its tables, and the proxy and poolers in front of it.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use postgres::{Client, NoTls};

use crate::case::Route;
use crate::measurements::median;
use crate::workload;
use test_support::Certificates;
use test_support::FaultProxy;
use test_support::{Cluster, loopback_url};
use test_support::{PgBouncer, PoolMode};

const DELAY: Duration = Duration::from_millis(1);
const TENANT_DATABASE: &str = "tenants";

#[derive(Debug)]
pub struct Environment {
    session_pooler: OnceCell<PgBouncer>,
    transaction_pooler: OnceCell<PgBouncer>,
    tenant_database: OnceCell<()>,
    cluster: Cluster,
}

/// A server URL that is valid until this value is dropped.
#[derive(Debug)]
pub struct Endpoint {
    pub url: String,
    /// One proxy per case, because a shared proxy would also poll the idle cases' sockets.
    proxy: Option<FaultProxy>,
}

impl Endpoint {
    /// Returns the number of round trips so far, if the route has a proxy.
    pub fn count_round_trips(&self) -> Option<usize> {
        self.proxy.as_ref().map(FaultProxy::round_trip_count)
    }
}

impl Environment {
    pub fn start() -> Environment {
        let certificates = Certificates::generate();
        // Disable background work, which would affect only some cases' samples.
        let cluster = Cluster::builder()
            .set("autovacuum", "off")
            .set("checkpoint_timeout", "1h")
            .set("max_connections", "400")
            .set("max_wal_size", "4GB")
            .set("synchronous_commit", "off")
            .tls(&certificates.server.certificate_path, &certificates.server.key_path)
            .start();
        let mut admin = cluster.connect_admin();
        admin.batch_execute(&workload::schema()).expect("create the tables");
        admin.batch_execute("VACUUM ANALYZE").expect("analyse the tables");
        Environment {
            session_pooler: OnceCell::new(),
            transaction_pooler: OnceCell::new(),
            tenant_database: OnceCell::new(),
            cluster,
        }
    }

    pub fn connect_admin(&self) -> Client {
        self.cluster.connect_admin()
    }

    pub fn supports_protocol_3_2(&self) -> bool {
        let sql = "SELECT current_setting('server_version_num')::int >= 180000";
        self.connect_admin().query_one(sql, &[]).expect("query server_version_num").get(0)
    }

    pub fn open_endpoint(&self, route: Route) -> Endpoint {
        let mut proxy = None;
        let port = match route {
            Route::Loopback | Route::Tls | Route::UnixSocket | Route::Tenants => {
                self.cluster.port()
            }
            Route::Delayed | Route::DelayedTenants => {
                let proxy = proxy.insert(FaultProxy::start(self.cluster.port()));
                proxy.delay_responses(DELAY);
                proxy.port()
            }
            Route::SessionPooler => self.start_pooler(&self.session_pooler, PoolMode::Session),
            Route::TransactionPooler => {
                self.start_pooler(&self.transaction_pooler, PoolMode::Transaction)
            }
        };
        let database = if matches!(route, Route::Tenants | Route::DelayedTenants) {
            self.tenant_database.get_or_init(|| self.create_tenant_database());
            TENANT_DATABASE
        } else {
            "postgres"
        };
        let url = loopback_url("postgres", port, database);
        let url = match route {
            Route::UnixSocket => {
                let directory = self.cluster.socket_directory().display();
                format!("host={directory} port={port} user=postgres sslmode=disable")
            }
            Route::Tls => format!("{url}?sslmode=require"),
            _ => format!("{url}?sslmode=disable"),
        };
        Endpoint { url, proxy }
    }

    /// Returns the median latency of an empty request over `route`.
    pub fn measure_round_trip(&self, route: Route) -> Duration {
        let endpoint = self.open_endpoint(route);
        let mut client = Client::connect(&endpoint.url, NoTls).expect("connect");
        let times = (0..100).map(|_| {
            let started = Instant::now();
            client.check_connection().expect("reach the server");
            started.elapsed().as_secs_f64()
        });
        Duration::from_secs_f64(median(times).expect("there are samples"))
    }

    /// Returns the row count with which `COUNTING_POINT` takes `SLOW_READ_DURATION` on this server.
    pub fn calibrate_expensive_read(&self) -> i32 {
        const TRIAL_ROW_COUNT: i32 = 500_000;
        let mut admin = self.connect_admin();
        let times = (0..5).map(|_| {
            let started = Instant::now();
            admin.query_one(workload::COUNTING_POINT, &[&1, &TRIAL_ROW_COUNT]).expect("count rows");
            started.elapsed().as_secs_f64()
        });
        let seconds_per_row =
            median(times).expect("there are samples") / f64::from(TRIAL_ROW_COUNT);
        (workload::SLOW_READ_DURATION.as_secs_f64() / seconds_per_row) as i32
    }

    /// Uses a separate database, so that the large catalog does not affect the other scenarios.
    fn create_tenant_database(&self) {
        self.connect_admin()
            .batch_execute(&format!("CREATE DATABASE {TENANT_DATABASE} TEMPLATE template0"))
            .expect("create the tenant database");
        let url = loopback_url("postgres", self.cluster.port(), TENANT_DATABASE);
        let mut client = Client::connect(&url, NoTls).expect("connect");
        client.batch_execute(&workload::schema()).expect("create the tables");
        // One transaction for all tenants would overflow the server's lock table.
        for tenant in 0..workload::TENANT_COUNT {
            client.batch_execute(&workload::build_tenant_schema(tenant)).expect("create a schema");
        }
        client
            .batch_execute("VACUUM ANALYZE items_0, pg_class, pg_attribute, pg_namespace, pg_type")
            .expect("analyse the tables");
    }

    /// Returns the port of `pooler`. It starts on first use, so other scenarios need no PgBouncer.
    fn start_pooler(&self, pooler: &OnceCell<PgBouncer>, mode: PoolMode) -> u16 {
        // In session mode, the cases that are not being sampled keep their backends.
        let start = || {
            PgBouncer::builder(self.cluster.port(), mode)
                .set("default_pool_size", "128")
                .set("max_client_conn", "128")
                // The JDBC driver sends this parameter.
                .set("ignore_startup_parameters", "extra_float_digits")
        };
        pooler.get_or_init(|| start().start()).port()
    }
}
