//! The benchmark scenarios and their cases.

use crate::case::Implementation::{
    DatabaseSql, Deadpool, Hikari, Millpond, Pgbench, Pgxpool, R2d2, R2d2Best, ZeroPostgres,
    ZeroPostgresBest,
};
use crate::case::{Case, Implementation, Job, Route, Variant};
use crate::measurements::Metric;
use crate::workload::Workload;

const DEFAULT_CONNECTIONS: usize = 8;

/// The fastest configuration of each driver.
const BEST_PEERS: &[Implementation] = &[R2d2Best, ZeroPostgresBest, Deadpool, Pgxpool, Hikari];
/// The default pools of Rust and Go, which run only in the main scenarios.
const DEFAULT_PEERS: &[Implementation] = &[R2d2, DatabaseSql];

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    pub cases: Vec<Case>,
    /// The metric used for speedups and the chart.
    pub primary_metric: Metric,
    pub route: Route,
    /// Whether one call takes seconds and memory growth is reported.
    pub bulk: bool,
    pub workload: Workload,
    pub threads: usize,
    pub connections: usize,
    pub size: i32,
}

pub fn all() -> Vec<Scenario> {
    [
        build_main_scenarios(),
        build_point_scenarios(),
        build_mixed_scenarios(),
        build_write_scenarios(),
        build_bulk_scenarios(),
        build_cache_scenarios(),
        build_other_scenarios(),
    ]
    .concat()
}

fn build_main_scenarios() -> Vec<Scenario> {
    let checkout = |name, title| {
        Scenario::new(name, title, Workload::Checkout)
            .with_variants(Millpond, &[Variant::Conn])
            .with_peers(&[R2d2Best, Deadpool, Hikari])
    };
    vec![
        Scenario::new("point", "Point SELECT, 64 threads", Workload::Point)
            .with_variants(Millpond, &[Variant::Unshared, Variant::Deadline, Variant::StatsPolled])
            .with_peers(DEFAULT_PEERS)
            .with_peers(&[ZeroPostgres])
            .with_peers(BEST_PEERS)
            .with_peers(&[Pgbench]),
        checkout("checkout-1", "Empty checkout, 1 thread").with_threads(1),
        checkout("checkout-64", "Empty checkout, 64 threads"),
        Scenario::new_delayed(
            "transaction",
            "BEGIN, UPDATE, COMMIT at 1 ms",
            Workload::Transaction,
        )
        .with_variants(Millpond, &[Variant::Pipeline])
        .with_peers(DEFAULT_PEERS)
        .with_peers(BEST_PEERS)
        .with_variants(Pgxpool, &[Variant::Pipeline])
        .with_peers(&[Pgbench]),
        Scenario::new_delayed("page", "A page of 8 reads at 1 ms", Workload::Page)
            .with_variants(Millpond, &[Variant::OneByOne])
            .with_peers(DEFAULT_PEERS)
            .with_peers(BEST_PEERS)
            .with_peers(&[Pgbench]),
        Scenario::new_delayed("insert", "100 INSERTs at 1 ms", Workload::Insert)
            .with_size(100)
            .with_variants(Millpond, &[Variant::Unnest, Variant::Copy])
            .with_peers(DEFAULT_PEERS)
            .with_peers(&[ZeroPostgresBest, Deadpool, Pgxpool, Hikari])
            .with_variants(Pgxpool, &[Variant::Copy])
            .with_variants(Hikari, &[Variant::Rewritten]),
        Scenario::new("stream", "Streaming 10,000 rows", Workload::Stream)
            .with_threads(DEFAULT_CONNECTIONS)
            .with_size(10_000)
            .with_primary_metric(Metric::Cpu)
            .with_variants(
                Millpond,
                &[Variant::ForEachRow, Variant::Collected, Variant::HandMapped, Variant::QueryAs],
            )
            .with_peers(DEFAULT_PEERS)
            .with_peers(&[ZeroPostgresBest, Deadpool, Pgxpool, Hikari])
            .with_variants(R2d2, &[Variant::Collected]),
    ]
}

fn build_point_scenarios() -> Vec<Scenario> {
    let point = |name, title| Scenario::new(name, title, Workload::Point);
    let queued = |name, title| point(name, title).with_variants(Millpond, &[Variant::Unshared]);
    let scenarios = [
        point("point-1", "Point SELECT, 1 thread").with_threads(1),
        point("point-8", "Point SELECT, 8 threads").with_threads(8),
        queued("point-1ms", "Point SELECT at 1 ms").with_route(Route::Delayed),
        queued("point-1ms-2", "Point SELECT at 1 ms, 2 connections")
            .with_route(Route::Delayed)
            .with_connections(2),
        queued("threads-1000", "Point SELECT, 1,000 threads").with_threads(1000),
    ];
    let mut scenarios = scenarios.map(|scenario| scenario.with_peers(BEST_PEERS)).to_vec();
    // zero-postgres needs protocol 3.2, which PgBouncer 1.18 lacks. With TLS it always verifies the
    // certificate, and has no option for a private root.
    let peers = [R2d2Best, Deadpool, Pgxpool, Hikari];
    scenarios.extend([
        queued("pgbouncer", "Point SELECT through PgBouncer in session mode")
            .with_route(Route::SessionPooler)
            .with_variants(Millpond, &[Variant::SessionDeclared, Variant::TransactionMode])
            .with_peers(&peers),
        queued("tls", "Point SELECT over TLS").with_route(Route::Tls).with_peers(&peers),
        point("handles", "Point SELECT by other calls and with a reset each time").with_variants(
            Millpond,
            &[
                Variant::HandMapped,
                Variant::QueryAs,
                Variant::Conn,
                Variant::Stmt,
                Variant::ResetAlways,
            ],
        ),
    ]);
    scenarios
}

fn build_mixed_scenarios() -> Vec<Scenario> {
    let slow = |name, title, workload| {
        Scenario::new(name, title, workload).with_primary_metric(Metric::FastReadP99)
    };
    let scenarios = [
        Scenario::new("mixed", "20 different reads and 10% transactions at 1 ms", Workload::Mixed)
            .with_route(Route::Delayed)
            .with_peers(BEST_PEERS),
        slow("slow-sleep", "1% of the reads sleep for 50 ms", Workload::SleepingRead),
        slow("slow-parameter", "1% of the reads compute for 50 ms", Workload::ExpensiveRead),
    ];
    scenarios.map(|scenario| scenario.with_variants(Millpond, &[Variant::Unshared])).into()
}

fn build_write_scenarios() -> Vec<Scenario> {
    let scenarios = [
        Scenario::new("write", "Autocommit UPDATE on loopback", Workload::Write),
        Scenario::new_delayed("write-1ms", "Autocommit UPDATE at 1 ms", Workload::Write),
        Scenario::new_delayed(
            "select-update",
            "SELECT, then UPDATE, in one transaction at 1 ms",
            Workload::SelectUpdate,
        ),
    ];
    scenarios.map(|scenario| scenario.with_peers(BEST_PEERS)).into()
}

fn build_bulk_scenarios() -> Vec<Scenario> {
    let bulk = |name, title, workload, size| {
        let scenario = Scenario { bulk: true, ..Scenario::new(name, title, workload) };
        scenario
            .with_threads(1)
            .with_size(size)
            .with_primary_metric(Metric::TimePerRow)
            .with_variants(Millpond, &[Variant::Tenth])
    };
    vec![
        bulk("bulk-insert", "1M rows through execute_many", Workload::Insert, 1_000_000),
        bulk("bulk-copy", "1M rows through COPY", Workload::Copy, 1_000_000).with_peers(&[R2d2]),
        bulk("bulk-stream", "3M rows through query_iter", Workload::Stream, 3_000_000)
            .with_peers(&[R2d2]),
    ]
}

fn build_cache_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(
            "cache-miss",
            "Point SELECT with new SQL text each time",
            Workload::CacheMiss,
        )
        .with_peers(&[R2d2Best]),
        Scenario::new_delayed(
            "literal",
            "New SQL text with no parameters at 1 ms",
            Workload::Literal,
        )
        .with_peers(&[R2d2Best, ZeroPostgresBest]),
        Scenario::new_delayed(
            "known-statement",
            "Point SELECT at 1 ms, 8 threads",
            Workload::Point,
        ),
        Scenario::new_delayed(
            "new-connection",
            "A known statement on a new connection at 1 ms",
            Workload::NewConnection,
        )
        .with_threads(1)
        .with_variants(Millpond, &[Variant::Conn]),
        Scenario::new("schemas", "Point SELECT with 2,000 schemas present", Workload::Point)
            .with_route(Route::Tenants)
            .with_threads(DEFAULT_CONNECTIONS)
            .with_primary_metric(Metric::P99),
        Scenario::new(
            "tenants",
            "Transactions that rotate over 2,000 schemas at 1 ms",
            Workload::TenantTransaction,
        )
        .with_route(Route::DelayedTenants)
        .with_threads(DEFAULT_CONNECTIONS)
        .with_peers(&[R2d2Best]),
    ]
}

fn build_other_scenarios() -> Vec<Scenario> {
    let scenarios = [
        Scenario::new("tx", "BEGIN, UPDATE, COMMIT on loopback", Workload::Transaction),
        Scenario::new("unix-socket", "Point SELECT over a Unix socket", Workload::Point)
            .with_route(Route::UnixSocket),
        Scenario::new("large-value", "A 1 MB value, sent and returned", Workload::LargeValue)
            .with_threads(DEFAULT_CONNECTIONS),
        Scenario::new("cold-start", "Opening a pool and reading one row", Workload::ColdStart)
            .with_threads(1)
            .with_primary_metric(Metric::Median),
    ];
    scenarios.map(|scenario| scenario.with_peers(&[R2d2Best])).into()
}

impl Scenario {
    pub fn build_job(&self, case: Case) -> Job {
        let Scenario { name, workload, threads, connections, .. } = *self;
        let size = if case.variant == Variant::Tenth { self.size / 10 } else { self.size };
        Job { scenario: name, case, workload, threads, connections, size }
    }

    pub fn select_route(&self, case: Case) -> Route {
        match case.variant {
            Variant::TransactionMode => Route::TransactionPooler,
            _ => self.route,
        }
    }

    fn new(name: &'static str, title: &'static str, workload: Workload) -> Scenario {
        Scenario {
            name,
            title,
            cases: vec![Millpond.default_case()],
            primary_metric: Metric::Rate,
            route: Route::Loopback,
            bulk: false,
            workload,
            threads: 64,
            connections: DEFAULT_CONNECTIONS,
            size: 1,
        }
    }

    /// A scenario at 1 ms in which no thread waits for a connection.
    fn new_delayed(name: &'static str, title: &'static str, workload: Workload) -> Scenario {
        Scenario::new(name, title, workload)
            .with_route(Route::Delayed)
            .with_threads(DEFAULT_CONNECTIONS)
    }

    fn with_peers(mut self, peers: &[Implementation]) -> Scenario {
        self.cases.extend(peers.iter().map(|implementation| implementation.default_case()));
        self
    }

    /// Inserts `variants` after the existing cases of `implementation`.
    fn with_variants(mut self, implementation: Implementation, variants: &[Variant]) -> Scenario {
        let last = self.cases.iter().rposition(|case| case.implementation == implementation);
        let next = last.expect("the default variant is added first") + 1;
        self.cases.splice(next..next, variants.iter().map(|&variant| implementation.case(variant)));
        self
    }

    fn with_primary_metric(self, primary_metric: Metric) -> Scenario {
        Scenario { primary_metric, ..self }
    }

    fn with_route(self, route: Route) -> Scenario {
        Scenario { route, ..self }
    }

    fn with_threads(self, threads: usize) -> Scenario {
        Scenario { threads, ..self }
    }

    fn with_connections(self, connections: usize) -> Scenario {
        Scenario { connections, ..self }
    }

    fn with_size(self, size: i32) -> Scenario {
        Scenario { size, ..self }
    }
}
