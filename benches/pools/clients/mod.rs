//! The Rust implementations. Each runs in its own process, which exits on an error or wrong result.

mod deadpool;
mod load;
mod millpond;
mod r2d2;
mod zero_postgres;

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{iter, panic, process};

use native_tls::TlsConnector;
use postgres::Row;
use postgres_native_tls::MakeTlsConnector;

use crate::case::{Implementation, Job};
use crate::workload::{NAME, POINT, TENANT_COUNT};

type Result<T = (), E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

pub fn run_job(job: &Job, url: &str) -> ! {
    // Exit on a panic, because the other workers would wait for the failed one indefinitely.
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        process::exit(1);
    }));

    let Err(error) = match job.case.implementation {
        Implementation::Millpond | Implementation::Baseline => millpond::run_job(job, url),
        Implementation::R2d2 | Implementation::R2d2Best => r2d2::run_job(job, url),
        Implementation::ZeroPostgres | Implementation::ZeroPostgresBest => {
            zero_postgres::run_job(job, url)
        }
        Implementation::Deadpool => deadpool::run_job(job, url),
        _ => Err(build_unsupported_error(job)),
    };
    panic!("{} cannot start: {error:?}", job.case);
}

fn build_unsupported_error(job: &Job) -> Box<dyn std::error::Error + Send + Sync> {
    format!("unsupported job: {job:?}").into()
}

/// As with libpq, `sslmode=require` verifies nothing.
fn build_tls_connector() -> Result<MakeTlsConnector> {
    Ok(MakeTlsConnector::new(TlsConnector::builder().danger_accept_invalid_certs(true).build()?))
}

fn check_item(row: &Row, id: i32) {
    check_values((row.get(0), row.get(1)), id);
}

fn check_values(actual: (i32, &str), id: i32) {
    assert_eq!(actual, (id, NAME));
}

/// Checks that a stream has the ids from 1 to its size, in order.
#[derive(Default)]
struct SeriesChecker {
    row_count: i32,
}

impl SeriesChecker {
    fn check_next(&mut self, row: &Row) {
        self.check_next_values((row.get(0), row.get(1)));
    }

    fn check_next_values(&mut self, actual: (i32, &str)) {
        self.row_count += 1;
        check_values(actual, self.row_count);
    }

    fn check_end(self, size: i32) {
        assert_eq!(self.row_count, size);
    }

    fn check_all(rows: &[Row], size: i32) {
        let mut series = SeriesChecker::default();
        rows.iter().for_each(|row| series.check_next(row));
        series.check_end(size);
    }
}

/// Generates the rows that one call inserts.
fn generate_events(size: i32) -> impl Iterator<Item = (i32, &'static str)> {
    (1..=size).zip(iter::repeat(NAME))
}

/// Returns the point query with a unique comment, so that it misses every statement cache.
fn build_unique_point_query() -> String {
    format!("{POINT} /* {} */", generate_serial())
}

/// Like `build_unique_point_query`, with `id` as a literal instead of a parameter.
fn build_literal_point_query(id: i32) -> String {
    build_unique_point_query().replace("$1", &id.to_string())
}

/// Returns each tenant in turn, across all workers and samples.
fn select_next_tenant() -> i32 {
    (generate_serial() % TENANT_COUNT as u64) as i32
}

fn generate_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

fn generate_large_value() -> Vec<u8> {
    iter::repeat_with(|| fastrand::u8(..)).take(1_000_000).collect()
}

fn check_echo(row: &Row, sent: &[u8]) {
    assert!(row.get::<_, &[u8]>(0) == sent, "the returned value differs from the sent value");
}

/// A manager whose operations do nothing, so that only the pool is measured.
struct NoOpManager;

impl ::r2d2::ManageConnection for NoOpManager {
    type Connection = ();
    type Error = Infallible;

    fn connect(&self) -> Result<(), Infallible> {
        Ok(())
    }

    fn is_valid(&self, _: &mut ()) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut ()) -> bool {
        false
    }
}
