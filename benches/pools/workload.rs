//! The workloads: tables and SQL that all implementations share.

use std::time::Duration;

use clap::ValueEnum;

use crate::measurements::Metric;

/// The tables that are read or updated have ids from 1 to `ID_COUNT`.
pub const ID_COUNT: i32 = 10_000;
/// The `name` value of every row.
pub const NAME: &str = "sixteen letters.";
const READS_PER_PAGE: usize = 8;
/// The number of `items` tables, and of different reads in `Workload::Mixed`.
const ITEM_TABLE_COUNT: usize = 20;
/// In `Workload::Mixed`, a call is a write transaction if its id is a multiple of this value.
pub const WRITE_INTERVAL: i32 = 10;
/// A read is slow if its id is a multiple of this value. With 100, groups of workers would reach
/// their slow reads simultaneously, because the workers start at evenly spaced ids.
const SLOW_READ_INTERVAL: i32 = 101;
pub const SLOW_READ_DURATION: Duration = Duration::from_millis(50);
pub const TENANT_COUNT: i32 = 2_000;
const TABLES_PER_TENANT: usize = 20;

pub const POINT: &str = "SELECT id, name FROM items_0 WHERE id = $1";
pub const UPDATE: &str = "UPDATE counters SET hits = hits + 1 WHERE id = $1";
pub const INSERT: &str = "INSERT INTO events (id, name) VALUES ($1, $2)";
pub const UNNEST: &str =
    "INSERT INTO events (id, name) SELECT * FROM unnest($1::int[], $2::text[])";
pub const COPY: &str = "COPY events (id, name) FROM STDIN (FORMAT binary)";
/// The point query, which also counts `$2` generated rows.
pub const COUNTING_POINT: &str = "SELECT id, name FROM items_0 WHERE id = $1 \
    AND (SELECT count(*) FROM (SELECT generate_series(1, $2::int)) AS series) = $2::int";
/// Returns a row only if `search_path` names the schema of tenant `$1`.
pub const TENANT_POINT: &str = "SELECT id, name FROM table_0 WHERE id = $1";
pub const ECHO: &str = "SELECT $1::bytea";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    Point,
    Checkout,
    /// One UPDATE in autocommit mode.
    Write,
    Transaction,
    Page,
    Insert,
    Copy,
    Stream,
    CacheMiss,
    LargeValue,
    ColdStart,
    /// Different point reads, and write transactions.
    Mixed,
    /// Point reads, of which 1% are another statement that calls `pg_sleep`.
    SleepingRead,
    /// One statement, whose parameter makes 1% of the reads expensive.
    ExpensiveRead,
    /// SELECT, then UPDATE, in one transaction.
    SelectUpdate,
    /// A point read with new SQL text and no parameters.
    Literal,
    /// A point read on a connection that is opened for it.
    NewConnection,
    /// A transaction that sets `search_path` to the next tenant's schema, and reads one row.
    TenantTransaction,
}

impl Workload {
    /// Returns the SQL of one call, for the implementations that are not written in Rust.
    pub fn statements(self) -> Vec<String> {
        match self {
            Workload::Point => vec![POINT.into()],
            Workload::Write | Workload::Transaction => vec![UPDATE.into()],
            Workload::Page => page(),
            Workload::Mixed => [vec![UPDATE.into()], build_mixed_reads()].concat(),
            Workload::SelectUpdate => vec![POINT.into(), UPDATE.into()],
            Workload::Insert => vec![INSERT.into()],
            Workload::Stream => vec![stream()],
            _ => Vec::new(),
        }
    }

    /// Returns the metric for the subset of the calls whose latency is also reported separately.
    pub fn get_subset_metric(self) -> Option<Metric> {
        match self {
            Workload::Mixed => Some(Metric::TransactionP99),
            Workload::SleepingRead | Workload::ExpensiveRead => Some(Metric::FastReadP99),
            _ => None,
        }
    }

    /// Whether the call with `id` counts towards [`get_subset_metric`](Self::get_subset_metric).
    #[inline]
    pub fn is_in_subset(self, id: i32) -> bool {
        match self {
            Workload::Mixed => is_write(id),
            Workload::SleepingRead | Workload::ExpensiveRead => !is_slow_read(id),
            _ => false,
        }
    }

    /// For a workload that writes, returns a query that counts the rows written so far.
    pub fn row_count_query(self) -> Option<String> {
        match self {
            Workload::Write | Workload::Transaction | Workload::Mixed | Workload::SelectUpdate => {
                Some("SELECT sum(hits) FROM counters".into())
            }
            Workload::Insert | Workload::Copy => {
                Some(format!("SELECT count(*) FROM events WHERE id > 0 AND name = '{NAME}'"))
            }
            _ => None,
        }
    }
}

pub fn page() -> Vec<String> {
    build_point_reads(READS_PER_PAGE)
}

pub fn build_mixed_reads() -> Vec<String> {
    build_point_reads(ITEM_TABLE_COUNT)
}

fn build_point_reads(table_count: usize) -> Vec<String> {
    let read = |table| format!("SELECT id, name FROM items_{table} WHERE id = $1");
    (0..table_count).map(read).collect()
}

pub fn is_write(id: i32) -> bool {
    id % WRITE_INTERVAL == 0
}

/// Selects each of `reads` in turn as `id` increases, skipping the ids of the writes.
pub fn select_read(reads: &[String], id: i32) -> &str {
    &reads[(id - id / WRITE_INTERVAL) as usize % reads.len()]
}

pub fn is_slow_read(id: i32) -> bool {
    id % SLOW_READ_INTERVAL == 0
}

pub fn build_sleeping_read() -> String {
    let seconds = SLOW_READ_DURATION.as_secs_f64();
    format!("SELECT id, name FROM items_0, pg_sleep({seconds}) WHERE id = $1")
}

pub fn format_tenant_schema_name(tenant: i32) -> String {
    format!("tenant_{tenant}")
}

/// The tables have no index and no TOAST table, so that each is a single relation.
pub fn build_tenant_schema(tenant: i32) -> String {
    let schema = format_tenant_schema_name(tenant);
    let tables = (0..TABLES_PER_TENANT)
        .map(|table| format!("CREATE TABLE {schema}.table_{table} (id int, name varchar(16));"));
    format!(
        "CREATE SCHEMA {schema}; {} INSERT INTO {schema}.table_0 VALUES ({tenant}, '{NAME}')",
        tables.collect::<String>()
    )
}

/// The series is in the select list, because in FROM the server would materialize it first.
pub fn stream() -> String {
    format!("SELECT generate_series(1, $1::int) AS id, '{NAME}'::text AS name")
}

pub fn schema() -> String {
    let ids = format!("generate_series(1, {ID_COUNT})");
    let items = (0..ITEM_TABLE_COUNT).map(|table| {
        format!(
            "CREATE TABLE items_{table} (id int PRIMARY KEY, name text NOT NULL);
             INSERT INTO items_{table} SELECT {ids}, '{NAME}';"
        )
    });
    // The fillfactor keeps each update in its page, so the table does not grow during a run.
    format!(
        "{}
         CREATE TABLE counters (id int PRIMARY KEY, hits int NOT NULL) WITH (fillfactor = 50);
         INSERT INTO counters SELECT {ids}, 0;
         CREATE TABLE events (id int NOT NULL, name text NOT NULL);",
        items.collect::<String>()
    )
}
