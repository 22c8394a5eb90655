//! millpond, with default settings unless the variant changes them.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use millpond::{Config, Db, Pool, PoolMode, Reset, TxOptions};
use millpond_derive::FromRow;
use postgres::Row;
use postgres::types::ToSql;

use super::load::{RunResult, SHARING_SOURCE, run_on_threads};
use super::{
    NoOpManager, Result, SeriesChecker, build_literal_point_query, build_unique_point_query,
    check_echo, check_item, check_values, generate_events, generate_large_value,
    select_next_tenant,
};
use crate::case::{Job, Variant};
use crate::workload::{
    self, COUNTING_POINT, ECHO, INSERT, POINT, TENANT_POINT, UNNEST, UPDATE, Workload,
};

/// Longer than any call, so that only the overhead of a deadline is measured.
const DEADLINE: Duration = Duration::from_secs(10);
const STATS_INTERVAL: Duration = Duration::from_millis(1);

#[derive(FromRow)]
struct Item {
    id: i32,
    name: String,
}

impl Item {
    fn map_by_hand(row: &Row) -> Result<Item> {
        Ok(Item { id: row.try_get("id")?, name: row.try_get("name")? })
    }

    fn get_values(&self) -> (i32, &str) {
        (self.id, &self.name)
    }
}

pub fn run_job(job: &Job, url: &str) -> RunResult {
    match (job.workload, job.case.variant) {
        (Workload::Checkout, Variant::Default) => {
            let pool = Pool::new(NoOpManager);
            pool.set_max_open_conns(job.connections);
            run_on_threads(job, |_| Ok(pool.get()?))
        }
        (Workload::ColdStart, _) => run_on_threads(job, |id| {
            let db = open_db(job, url)?;
            read_item(&db, POINT, id)?;
            Ok(db)
        }),
        _ => {
            let db = open_db(job, url)?;
            db.ping()?;
            export_sharing_metrics(db.clone());
            run_with_db(job, &db)
        }
    }
}

fn open_db(job: &Job, url: &str) -> Result<Db> {
    let config: Config = url.parse()?;
    let db = Db::open_with(match job.case.variant {
        Variant::Unshared => config.share_reads(false),
        Variant::ResetAlways => config.reset(Reset::Always),
        Variant::SessionDeclared => config.pool_mode(PoolMode::Session),
        _ => config,
    })?;
    db.set_max_open_conns(job.connections);
    Ok(db)
}

fn export_sharing_metrics(db: Db) {
    SHARING_SOURCE.get_or_init(|| {
        Box::new(move || {
            let metrics = db.metrics();
            [metrics.shared_statements, metrics.shared_batches, metrics.shared_fallbacks]
        })
    });
}

fn run_with_db(job: &Job, db: &Db) -> RunResult {
    let (page, stream, size) = (workload::page(), workload::stream(), job.size);
    match (job.workload, job.case.variant) {
        (Workload::Checkout, _) => run_on_threads(job, |_| Ok(db.conn()?)),
        (Workload::Point | Workload::ColdStart, _) => run_point(job, db),
        (Workload::CacheMiss, _) => {
            run_on_threads(job, |id| read_item(db, &build_unique_point_query(), id))
        }
        (Workload::LargeValue, _) => {
            let value = generate_large_value();
            run_on_threads(job, |_| {
                check_echo(&db.query_one(ECHO, &[&value])?, &value);
                Ok(())
            })
        }
        (Workload::Literal, _) => run_on_threads(job, |id| {
            check_item(&db.query_one(&build_literal_point_query(id), &[])?, id);
            Ok(())
        }),
        (Workload::NewConnection, variant) => {
            db.set_max_idle_conns(0);
            run_on_threads(job, |id| match variant {
                Variant::Conn => Ok(db.conn().map(drop)?),
                _ => read_item(db, POINT, id),
            })
        }
        (Workload::Mixed, _) => {
            let reads = workload::build_mixed_reads();
            run_on_threads(job, |id| {
                if workload::is_write(id) {
                    update_in_transaction(db, id)
                } else {
                    read_item(db, workload::select_read(&reads, id), id)
                }
            })
        }
        (Workload::SleepingRead, _) => {
            let sleeping_read = workload::build_sleeping_read();
            run_on_threads(job, |id| {
                read_item(db, if workload::is_slow_read(id) { &sleeping_read } else { POINT }, id)
            })
        }
        (Workload::ExpensiveRead, _) => run_on_threads(job, |id| {
            let row_count = if workload::is_slow_read(id) { size } else { 0 };
            check_item(&db.query_one(COUNTING_POINT, &[&id, &row_count])?, id);
            Ok(())
        }),
        (Workload::SelectUpdate, _) => run_on_threads(job, |id| read_then_update(db, id)),
        (Workload::TenantTransaction, _) => run_on_threads(job, |_| read_as_next_tenant(db)),
        (Workload::Write, _) => run_on_threads(job, |id| Ok(db.execute(UPDATE, &[&id])?)),
        (Workload::Transaction, Variant::Pipeline) => {
            run_on_threads(job, |id| Ok(db.pipeline(&[(UPDATE, &[&id])])?))
        }
        (Workload::Transaction, _) => run_on_threads(job, |id| update_in_transaction(db, id)),
        (Workload::Page, Variant::OneByOne) => {
            run_on_threads(job, |id| page.iter().try_for_each(|sql| read_item(db, sql, id)))
        }
        (Workload::Page, _) => run_on_threads(job, |id| read_page(db, &page, id)),
        (Workload::Insert, Variant::Unnest) => run_on_threads(job, |_| {
            let (ids, names): (Vec<_>, Vec<_>) = generate_events(size).unzip();
            Ok(db.execute(UNNEST, &[&ids, &names])?)
        }),
        (Workload::Insert, Variant::Copy) | (Workload::Copy, _) => run_on_threads(job, |_| {
            Ok(db.copy_rows("events", &["id", "name"], generate_events(size))?)
        }),
        (Workload::Insert, _) => {
            run_on_threads(job, |_| Ok(db.execute_many(INSERT, generate_events(size))?))
        }
        (Workload::Stream, Variant::Collected) => run_on_threads(job, |_| {
            SeriesChecker::check_all(&db.query(&stream, &[&size])?, size);
            Ok(())
        }),
        (Workload::Stream, Variant::QueryAs) => run_on_threads(job, |_| {
            check_series(&db.query_as(&stream, &[&size])?, size);
            Ok(())
        }),
        (Workload::Stream, Variant::HandMapped) => run_on_threads(job, |_| {
            let rows = db.query(&stream, &[&size])?;
            check_series(&rows.iter().map(Item::map_by_hand).collect::<Result<Vec<_>>>()?, size);
            Ok(())
        }),
        (Workload::Stream, Variant::ForEachRow) => {
            run_on_threads(job, |_| read_stream_by_callback(db, &stream, size))
        }
        (Workload::Stream, _) => run_on_threads(job, |_| read_stream(db, &stream, size)),
    }
}

fn run_point(job: &Job, db: &Db) -> RunResult {
    match job.case.variant {
        Variant::Deadline => {
            run_on_threads(job, |id| read_item(&db.with_timeout(DEADLINE), POINT, id))
        }
        Variant::Conn => run_on_threads(job, |id| {
            check_item(&db.conn()?.query_one(POINT, &[&id])?, id);
            Ok(())
        }),
        Variant::QueryAs => run_on_threads(job, |id| {
            check_values(db.query_one_as::<Item>(POINT, &[&id])?.get_values(), id);
            Ok(())
        }),
        Variant::HandMapped => run_on_threads(job, |id| {
            check_values(Item::map_by_hand(&db.query_one(POINT, &[&id])?)?.get_values(), id);
            Ok(())
        }),
        Variant::Stmt => {
            let stmt = db.prepare(POINT)?;
            run_on_threads(job, |id| read_item(db, &stmt, id))
        }
        variant => {
            if variant == Variant::StatsPolled {
                poll_stats(db.clone());
            }
            run_on_threads(job, |id| read_item(db, POINT, id))
        }
    }
}

/// Calls `stats` on a fixed schedule, so that a late wakeup does not lower the polling rate.
fn poll_stats(db: Db) {
    thread::spawn(move || {
        let mut due = Instant::now();
        loop {
            black_box(db.stats());
            due += STATS_INTERVAL;
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    });
}

fn read_item(db: &Db, sql: &str, id: i32) -> Result {
    check_item(&db.query_one(sql, &[&id])?, id);
    Ok(())
}

fn read_page(db: &Db, page: &[String], id: i32) -> Result {
    let parameters: &[&(dyn ToSql + Sync)] = &[&id];
    let reads: Vec<_> = page.iter().map(|sql| (sql.as_str(), parameters)).collect();
    let outcomes = db.pipeline(&reads)?;
    assert_eq!(outcomes.len(), page.len());
    for outcome in outcomes {
        assert_eq!(outcome.rows.len(), 1);
        check_item(&outcome.rows[0], id);
    }
    Ok(())
}

fn update_in_transaction(db: &Db, id: i32) -> Result {
    db.transaction(|tx| tx.execute(UPDATE, &[&id]))?;
    Ok(())
}

fn read_then_update(db: &Db, id: i32) -> Result {
    Ok(db.transaction(|tx| {
        check_item(&tx.query_one(POINT, &[&id])?, id);
        tx.execute_deferred(UPDATE, &[&id])
    })?)
}

fn read_as_next_tenant(db: &Db) -> Result {
    let tenant = select_next_tenant();
    let options =
        TxOptions::default().set_local("search_path", workload::format_tenant_schema_name(tenant));
    check_item(&db.transaction_with(options, |tx| tx.query_one(TENANT_POINT, &[&tenant]))?, tenant);
    Ok(())
}

fn check_series(items: &[Item], size: i32) {
    let mut series = SeriesChecker::default();
    items.iter().for_each(|item| series.check_next_values(item.get_values()));
    series.check_end(size);
}

fn read_stream(db: &Db, sql: &str, size: i32) -> Result {
    let mut series = SeriesChecker::default();
    let mut rows = db.query_iter(sql, &[&size])?;
    while let Some(row) = rows.next_row()? {
        series.check_next_values((row.get(0)?, row.get(1)?));
    }
    series.check_end(size);
    Ok(())
}

fn read_stream_by_callback(db: &Db, sql: &str, size: i32) -> Result {
    let mut series = SeriesChecker::default();
    db.for_each_row(sql, &[&size], |row| {
        series.check_next(&row);
        Ok::<_, millpond::Error>(())
    })?;
    series.check_end(size);
    Ok(())
}
