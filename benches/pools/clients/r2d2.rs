//! r2d2_postgres, with default settings and tuned.

use postgres::binary_copy::BinaryCopyInWriter;
use postgres::fallible_iterator::FallibleIterator;
use postgres::types::{ToSql, Type};
use postgres::{Client, GenericClient, Row};
use r2d2::{ManageConnection, Pool};
use r2d2_postgres::PostgresConnectionManager;

use super::load::{RunResult, run_on_threads};
use super::{
    NoOpManager, Result, SeriesChecker, build_literal_point_query, build_tls_connector,
    build_unique_point_query, build_unsupported_error, check_echo, check_item, generate_events,
    generate_large_value, select_next_tenant,
};
use crate::case::{Implementation, Job, Variant};
use crate::workload::{self, COPY, ECHO, INSERT, POINT, TENANT_POINT, UPDATE, Workload};

pub fn run_job(job: &Job, url: &str) -> RunResult {
    let style = if job.case.implementation == Implementation::R2d2Best {
        Style::Best
    } else {
        Style::Defaults
    };
    let tls = build_tls_connector()?;
    let manager = || -> Result<_> { Ok(PostgresConnectionManager::new(url.parse()?, tls.clone())) };
    let size = job.size;

    match job.workload {
        Workload::Checkout => {
            let pool = style.builder(job).build(NoOpManager)?;
            run_on_threads(job, |_| Ok(pool.get()?))
        }
        Workload::ColdStart => run_on_threads(job, |id| {
            // By default, `build` waits until every connection is open.
            let min_idle = (style == Style::Best).then_some(0);
            let pool = style.builder(job).min_idle(min_idle).build(manager()?)?;
            style.read_item(&mut *pool.get()?, POINT, id)?;
            Ok(pool)
        }),
        _ => {
            let pool = style.builder(job).build(manager()?)?;
            let (page, stream, value) =
                (workload::page(), workload::stream(), generate_large_value());
            let reads = workload::build_mixed_reads();
            run_on_threads(job, |id| {
                let client = &mut *pool.get()?;
                match (job.workload, job.case.variant) {
                    (Workload::Point, _) => style.read_item(client, POINT, id),
                    (Workload::CacheMiss, _) => {
                        style.read_item(client, &build_unique_point_query(), id)
                    }
                    (Workload::Page, _) => {
                        page.iter().try_for_each(|sql| style.read_item(client, sql, id))
                    }
                    (Workload::LargeValue, _) => {
                        check_echo(&style.query_one(client, ECHO, &value, Type::BYTEA)?, &value);
                        Ok(())
                    }
                    (Workload::Write, _) => style.update(client, id),
                    (Workload::Mixed, _) if !workload::is_write(id) => {
                        style.read_item(client, workload::select_read(&reads, id), id)
                    }
                    (Workload::Transaction | Workload::Mixed | Workload::SelectUpdate, _) => {
                        let mut tx = client.transaction()?;
                        if job.workload == Workload::SelectUpdate {
                            style.read_item(&mut tx, POINT, id)?;
                        }
                        style.update(&mut tx, id)?;
                        Ok(tx.commit()?)
                    }
                    (Workload::Literal, _) => {
                        let sql = build_literal_point_query(id);
                        let row = match style {
                            Style::Defaults => client.query_one(&sql, &[])?,
                            Style::Best => client.query_typed_one(&sql, &[])?,
                        };
                        check_item(&row, id);
                        Ok(())
                    }
                    (Workload::TenantTransaction, _) => {
                        let tenant = select_next_tenant();
                        let schema = workload::format_tenant_schema_name(tenant);
                        let mut tx = client.transaction()?;
                        tx.batch_execute(&format!("SET LOCAL search_path = {schema}"))?;
                        style.read_item(&mut tx, TENANT_POINT, tenant)?;
                        Ok(tx.commit()?)
                    }
                    (Workload::Insert, _) => insert(client, size),
                    (Workload::Copy, _) => copy(client, size),
                    (Workload::Stream, Variant::Collected) => {
                        SeriesChecker::check_all(&client.query(&stream, &[&size])?, size);
                        Ok(())
                    }
                    (Workload::Stream, _) => read_stream(client, &stream, size),
                    _ => Err(build_unsupported_error(job)),
                }
            })
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    /// A ping at each checkout, and two round trips for each statement.
    Defaults,
    /// No ping, and one round trip, which requires each parameter's type.
    Best,
}

impl Style {
    fn builder<M: ManageConnection>(self, job: &Job) -> r2d2::Builder<M> {
        Pool::builder().max_size(job.connections as u32).test_on_check_out(self == Style::Defaults)
    }

    fn query_one(
        self,
        client: &mut impl GenericClient,
        sql: &str,
        value: &(dyn ToSql + Sync),
        value_type: Type,
    ) -> Result<Row> {
        Ok(match self {
            Style::Defaults => client.query_one(sql, &[value])?,
            Style::Best => client.query_typed_one(sql, &[(value, value_type)])?,
        })
    }

    fn read_item(self, client: &mut impl GenericClient, sql: &str, id: i32) -> Result {
        check_item(&self.query_one(client, sql, &id, Type::INT4)?, id);
        Ok(())
    }

    fn update(self, client: &mut impl GenericClient, id: i32) -> Result {
        match self {
            Style::Defaults => client.execute(UPDATE, &[&id])?,
            Style::Best => client.execute_typed(UPDATE, &[(&id, Type::INT4)])?,
        };
        Ok(())
    }
}

fn insert(client: &mut Client, size: i32) -> Result {
    let mut tx = client.transaction()?;
    let statement = tx.prepare(INSERT)?;
    for (id, name) in generate_events(size) {
        tx.execute(&statement, &[&id, &name])?;
    }
    Ok(tx.commit()?)
}

fn copy(client: &mut Client, size: i32) -> Result {
    let mut writer = BinaryCopyInWriter::new(client.copy_in(COPY)?, &[Type::INT4, Type::TEXT]);
    for (id, name) in generate_events(size) {
        writer.write(&[&id, &name])?;
    }
    writer.finish()?;
    Ok(())
}

fn read_stream(client: &mut Client, sql: &str, size: i32) -> Result {
    let mut series = SeriesChecker::default();
    let mut rows = client.query_raw(sql, [size])?;
    while let Some(row) = rows.next()? {
        series.check_next(&row);
    }
    series.check_end(size);
    Ok(())
}
