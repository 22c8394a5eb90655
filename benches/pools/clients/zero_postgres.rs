//! zero-postgres's blocking client, in its own pool and tuned.

use std::collections::HashMap;
use std::sync::Arc;

use r2d2::ManageConnection;
use zero_postgres::conversion::FromRow;
use zero_postgres::handler::ExtendedHandler;
use zero_postgres::protocol::backend::{DataRow, RowDescription};
use zero_postgres::sync::{Conn, Pool};
use zero_postgres::{Error, Opts, PreparedStatement};

use super::load::{RunResult, run_on_threads};
use super::{
    Result, build_literal_point_query, build_unsupported_error, check_values, generate_events,
};
use crate::case::{Implementation, Job};
use crate::workload::{self, INSERT, POINT, UPDATE, Workload};

pub fn run_job(job: &Job, url: &str) -> RunResult {
    let options = Opts {
        // By default the driver reconnects over the server's Unix socket, which bypasses the route.
        upgrade_to_unix_socket: false,
        pool_max_concurrency: Some(job.connections),
        ..Opts::try_from(url)?
    };
    if job.case.implementation == Implementation::ZeroPostgresBest {
        return run_with_prepared_statements(job, options);
    }
    if job.workload != Workload::Point {
        return Err(build_unsupported_error(job));
    }
    // This pool runs DISCARD ALL after each lease, so a prepared statement cannot be reused.
    let pool = Arc::new(Pool::new(options));
    run_on_threads(job, |id| {
        let mut items = ItemChecker::starting_at(id);
        pool.get()?.exec(POINT, (id,), &mut items)?;
        items.check_row_count(1)
    })
}

fn run_with_prepared_statements(job: &Job, options: Opts) -> RunResult {
    let pool = r2d2::Pool::builder()
        .max_size(job.connections as u32)
        .test_on_check_out(false)
        .build(Manager(options))?;
    let (page, reads, stream) =
        (workload::page(), workload::build_mixed_reads(), workload::stream());
    run_on_threads(job, |id| {
        let client = &mut *pool.get()?;
        match job.workload {
            Workload::Point => client.read_items(POINT, id, id, 1),
            Workload::Stream => client.read_items(&stream, job.size, 1, job.size),
            Workload::Page => client.read_page(&page, id),
            Workload::Literal => {
                let mut items = ItemChecker::starting_at(id);
                client.conn.exec(build_literal_point_query(id).as_str(), (), &mut items)?;
                items.check_row_count(1)
            }
            Workload::Write => client.update(id),
            Workload::Mixed if !workload::is_write(id) => {
                client.read_items(workload::select_read(&reads, id), id, id, 1)
            }
            // The statements that `Conn::transaction` sends.
            Workload::Transaction | Workload::Mixed | Workload::SelectUpdate => {
                client.conn.query_drop("BEGIN")?;
                if job.workload == Workload::SelectUpdate {
                    client.read_items(POINT, id, id, 1)?;
                }
                client.update(id)?;
                client.conn.query_drop("COMMIT")?;
                Ok(())
            }
            Workload::Insert => {
                let events: Vec<_> = generate_events(job.size).collect();
                let statement = client.prepare_cached(INSERT)?;
                Ok(client.conn.exec_batch(&*statement, &events)?)
            }
            _ => Err(build_unsupported_error(job)),
        }
    })
}

/// A connection and its statement cache, which the driver does not provide.
struct CachingClient {
    conn: Conn,
    statements: HashMap<String, Arc<PreparedStatement>>,
}

impl CachingClient {
    fn prepare_cached(&mut self, sql: &str) -> Result<Arc<PreparedStatement>> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(Arc::clone(statement));
        }
        let statement = Arc::new(self.conn.prepare(sql)?);
        self.statements.insert(sql.into(), Arc::clone(&statement));
        Ok(statement)
    }

    fn read_items(&mut self, sql: &str, parameter: i32, first_id: i32, row_count: i32) -> Result {
        let statement = self.prepare_cached(sql)?;
        let mut items = ItemChecker::starting_at(first_id);
        self.conn.exec(&*statement, (parameter,), &mut items)?;
        items.check_row_count(row_count)
    }

    fn read_page(&mut self, page: &[String], id: i32) -> Result {
        let statements: Vec<_> =
            page.iter().map(|sql| self.prepare_cached(sql)).collect::<Result<_>>()?;
        let results = self.conn.pipeline(|pipeline| {
            let tickets: Vec<_> = statements
                .iter()
                .map(|statement| pipeline.exec(&**statement, (id,)))
                .collect::<Result<_, Error>>()?;
            pipeline.sync()?;
            let claim = |ticket| pipeline.claim_one::<(i32, String)>(ticket);
            tickets.into_iter().map(claim).collect::<Result<Vec<_>, Error>>()
        })?;
        for row in results {
            let (actual_id, name) = row.ok_or("the read returned no row")?;
            check_values((actual_id, &name), id);
        }
        Ok(())
    }

    fn update(&mut self, id: i32) -> Result {
        let statement = self.prepare_cached(UPDATE)?;
        self.conn.exec_drop(&*statement, (id,))?;
        Ok(())
    }
}

/// Checks that the rows have consecutive ids. It borrows each name from the receive buffer.
struct ItemChecker {
    first_id: i32,
    row_count: i32,
}

impl ItemChecker {
    fn starting_at(first_id: i32) -> ItemChecker {
        ItemChecker { first_id, row_count: 0 }
    }

    fn check_row_count(self, expected: i32) -> Result {
        assert_eq!(self.row_count, expected);
        Ok(())
    }
}

impl ExtendedHandler for ItemChecker {
    fn row(&mut self, columns: RowDescription<'_>, row: DataRow<'_>) -> Result<(), Error> {
        check_values(
            FromRow::from_row_binary(columns.fields(), row)?,
            self.first_id + self.row_count,
        );
        self.row_count += 1;
        Ok(())
    }
}

struct Manager(Opts);

impl ManageConnection for Manager {
    type Connection = CachingClient;
    type Error = Error;

    fn connect(&self) -> Result<CachingClient, Error> {
        Ok(CachingClient { conn: Conn::new(self.0.clone())?, statements: HashMap::new() })
    }

    fn is_valid(&self, client: &mut CachingClient) -> Result<(), Error> {
        client.conn.ping()
    }

    fn has_broken(&self, client: &mut CachingClient) -> bool {
        client.conn.is_broken() || client.conn.in_transaction()
    }
}
