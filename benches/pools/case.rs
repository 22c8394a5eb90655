//! A benchmark case (an implementation and a variant), and the parameters that it runs with.

use std::fmt;

use clap::ValueEnum;

use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Implementation {
    Millpond,
    /// millpond in the build that `--baseline` names.
    Baseline,
    /// r2d2 with its default settings.
    R2d2,
    /// r2d2 with no ping at checkout, and `query_typed`.
    R2d2Best,
    /// zero-postgres with its own pool.
    ZeroPostgres,
    /// zero-postgres in r2d2, with no ping or reset, and with prepared statements.
    ZeroPostgresBest,
    Deadpool,
    DatabaseSql,
    Pgxpool,
    Hikari,
    Pgbench,
}

impl Implementation {
    pub const fn case(self, variant: Variant) -> Case {
        Case { implementation: self, variant }
    }

    pub const fn default_case(self) -> Case {
        self.case(Variant::Default)
    }

    /// Whether the driver needs protocol 3.2, which PostgreSQL implements from version 18.
    pub fn requires_protocol_3_2(self) -> bool {
        matches!(self, Implementation::ZeroPostgres | Implementation::ZeroPostgresBest)
    }

    /// Whether `scripts/bench` builds this implementation from `benches/peers`.
    pub fn is_external(self) -> bool {
        matches!(
            self,
            Implementation::DatabaseSql | Implementation::Pgxpool | Implementation::Hikari
        )
    }
}

/// The API or configuration with which an implementation runs a workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Variant {
    /// The implementation's fastest idiomatic API.
    Default,
    /// `Config::share_reads(false)`.
    Unshared,
    /// Rows are mapped to a struct by `#[derive(FromRow)]`.
    QueryAs,
    /// Rows are collected by `query`, and mapped to the same struct by hand.
    HandMapped,
    ForEachRow,
    Deadline,
    StatsPolled,
    Conn,
    Stmt,
    ResetAlways,
    /// The whole transaction in one round trip.
    Pipeline,
    OneByOne,
    Unnest,
    Copy,
    /// JDBC's `reWriteBatchedInserts`.
    Rewritten,
    /// All rows are collected by `query`.
    Collected,
    /// One tenth of the row count.
    Tenth,
    /// The client is configured with `PoolMode::Session`.
    SessionDeclared,
    /// PgBouncer is in transaction mode.
    TransactionMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub implementation: Implementation,
    pub variant: Variant,
}

impl Case {
    /// For a millpond case, returns the same variant in the baseline build.
    pub fn baseline_case(self) -> Option<Case> {
        let is_millpond = self.implementation == Implementation::Millpond;
        is_millpond.then_some(Implementation::Baseline.case(self.variant))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let implementation = format_value_name(&self.implementation);
        match self.variant {
            Variant::Default => write!(f, "{implementation}"),
            variant => write!(f, "{implementation}:{}", format_value_name(&variant)),
        }
    }
}

/// The network path from a client to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Loopback,
    Delayed,
    /// Loopback, to the database that has a schema for each tenant.
    Tenants,
    DelayedTenants,
    Tls,
    UnixSocket,
    SessionPooler,
    TransactionPooler,
}

impl Route {
    /// Whether the route has a proxy, which delays responses and counts round trips.
    pub fn is_delayed(self) -> bool {
        matches!(self, Route::Delayed | Route::DelayedTenants)
    }
}

/// The parameters of one case in one scenario.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub scenario: &'static str,
    pub case: Case,
    pub workload: Workload,
    pub threads: usize,
    /// The maximum size of the pool.
    pub connections: usize,
    /// The number of rows that one call reads, writes or counts.
    pub size: i32,
}

/// Returns the name of `value` on the command line, in reports and in `BENCH_*` variables.
pub fn format_value_name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}

/// The inverse of [`format_value_name`].
pub fn parse_value_name<T: ValueEnum>(name: &str) -> Result<T, String> {
    T::from_str(name, false)
}
