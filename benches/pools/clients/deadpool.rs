//! deadpool-postgres with its statement cache, on tokio's default runtime.

use std::pin::pin;

use deadpool_postgres::{Manager, Pool};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio::runtime::Runtime;

use super::load::{RunResult, run_on_tasks};
use super::{
    Result, SeriesChecker, build_tls_connector, build_unsupported_error, check_item,
    generate_events,
};
use crate::case::Job;
use crate::workload::{self, INSERT, POINT, UPDATE, Workload};

pub fn run_job(job: &Job, url: &str) -> RunResult {
    let runtime = Runtime::new()?;
    let pool = Pool::builder(Manager::new(url.parse()?, build_tls_connector()?))
        .max_size(job.connections)
        .build()?;
    // Tasks borrow the leaked values, which avoids a reference count update per call.
    let pool: &Pool = Box::leak(Box::new(pool));
    let (page, stream): (&[String], &str) = (workload::page().leak(), workload::stream().leak());
    let reads: &[String] = workload::build_mixed_reads().leak();
    let size = job.size;

    match job.workload {
        Workload::Checkout => run_on_tasks(job, &runtime, move |_| check_out(pool)),
        Workload::Point => run_on_tasks(job, &runtime, move |id| read_point(pool, id)),
        Workload::Page => run_on_tasks(job, &runtime, move |id| read_page(pool, page, id)),
        Workload::Write => run_on_tasks(job, &runtime, move |id| update(pool, id)),
        Workload::Transaction => {
            run_on_tasks(job, &runtime, move |id| update_in_transaction(pool, id))
        }
        Workload::Mixed => run_on_tasks(job, &runtime, move |id| read_or_update(pool, reads, id)),
        Workload::SelectUpdate => run_on_tasks(job, &runtime, move |id| read_then_update(pool, id)),
        Workload::Insert => run_on_tasks(job, &runtime, move |_| insert(pool, size)),
        Workload::Stream => run_on_tasks(job, &runtime, move |_| read_stream(pool, stream, size)),
        _ => Err(build_unsupported_error(job)),
    }
}

async fn check_out(pool: &Pool) -> Result {
    drop(pool.get().await?);
    Ok(())
}

async fn read_point(pool: &Pool, id: i32) -> Result {
    read_item(&pool.get().await?, POINT, id).await
}

/// The driver pipelines the futures that are polled together.
async fn read_page(pool: &Pool, page: &[String], id: i32) -> Result {
    let client = pool.get().await?;
    try_join_all(page.iter().map(|sql| read_item(&client, sql, id))).await?;
    Ok(())
}

async fn read_item(client: &deadpool_postgres::Client, sql: &str, id: i32) -> Result {
    let statement = client.prepare_cached(sql).await?;
    check_item(&client.query_one(&statement, &[&id]).await?, id);
    Ok(())
}

async fn update(pool: &Pool, id: i32) -> Result {
    let client = pool.get().await?;
    client.execute(&client.prepare_cached(UPDATE).await?, &[&id]).await?;
    Ok(())
}

async fn update_in_transaction(pool: &Pool, id: i32) -> Result {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
    tx.execute(&tx.prepare_cached(UPDATE).await?, &[&id]).await?;
    Ok(tx.commit().await?)
}

async fn read_or_update(pool: &Pool, reads: &[String], id: i32) -> Result {
    if workload::is_write(id) {
        update_in_transaction(pool, id).await
    } else {
        read_item(&pool.get().await?, workload::select_read(reads, id), id).await
    }
}

async fn read_then_update(pool: &Pool, id: i32) -> Result {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
    check_item(&tx.query_one(&tx.prepare_cached(POINT).await?, &[&id]).await?, id);
    tx.execute(&tx.prepare_cached(UPDATE).await?, &[&id]).await?;
    Ok(tx.commit().await?)
}

async fn insert(pool: &Pool, size: i32) -> Result {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
    let statement = tx.prepare_cached(INSERT).await?;
    let insert_one =
        async |(id, name): (i32, &'static str)| tx.execute(&statement, &[&id, &name]).await;
    let inserts: Vec<_> = generate_events(size).map(&insert_one).collect();
    try_join_all(inserts).await?;
    Ok(tx.commit().await?)
}

async fn read_stream(pool: &Pool, sql: &str, size: i32) -> Result {
    let client = pool.get().await?;
    let statement = client.prepare_cached(sql).await?;
    let mut rows = pin!(client.query_raw(&statement, [size]).await?);
    let mut series = SeriesChecker::default();
    while let Some(row) = rows.try_next().await? {
        series.check_next(&row);
    }
    series.check_end(size);
    Ok(())
}
