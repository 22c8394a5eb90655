//! Runs refinery migrations on a `Conn` under an advisory lock, so that several application
//! instances can start concurrently.

mod apply;

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use example_support::{TemporarySchema, load_config, run_main};
use millpond::{Cancel, Db};
use postgres_protocol::escape::escape_identifier;
use refinery::Migration;

mod bundled {
    refinery::embed_migrations!("examples/migrate/migrations");
}

/// The advisory lock key. The value is arbitrary, but all instances must use the same one.
const LOCK_KEY: i64 = 4_316_902;

/// Applies SQL migrations to the server in DATABASE_URL. Without arguments, runs a demo in which
/// two instances concurrently migrate a temporary schema.
///
/// Each file runs in a transaction, unless its first line is "-- no transaction", which CREATE
/// INDEX CONCURRENTLY requires. Such a file must be safe to rerun after a partial failure.
#[derive(Parser)]
struct Args {
    /// A directory of files with names such as V1__create_orders.sql
    directory: PathBuf,
    /// The schema to migrate, created if it is missing [default: the search path]
    #[arg(long)]
    schema: Option<String>,
    /// How many seconds to wait for a database that is starting, down or full
    #[arg(long, default_value = "60")]
    wait: u64,
}

fn main() -> ExitCode {
    run_main(|interrupt| {
        if std::env::args_os().len() == 1 {
            return run_demo(interrupt);
        }
        let args = Args::parse();
        let migrations = refinery::load_sql_migrations(&args.directory)?;
        let directory = args.directory.display();
        ensure!(!migrations.is_empty(), "{directory} has no files with names such as V1__name.sql");
        let db = connect(Duration::from_secs(args.wait), interrupt)?;
        migrate(&db, args.schema.as_deref(), &migrations, &|message| println!("{message}"))
    })
}

fn run_demo(interrupt: &Cancel) -> Result<()> {
    let db = connect(Duration::from_secs(10), interrupt)?;
    let schema = TemporarySchema::create("migrate")?;
    let runner = bundled::migrations::runner();
    let run_instance = |name: &str| {
        let report_progress = |message: &str| println!("instance {name}: {message}");
        migrate(&db, Some(&schema.name), runner.get_migrations(), &report_progress)
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| run_instance("A"));
        run_instance("B").and(other.join().expect("an instance panicked"))
    })
}

fn connect(timeout: Duration, interrupt: &Cancel) -> Result<Db> {
    // Migrations are expected to be slow, so disable the slow-statement and leak warnings.
    let config = load_config()?.slow_statement_threshold(Duration::ZERO);
    let db = Db::open_with(config.application_name("millpond migrate"))?.with_cancel(interrupt);
    db.set_leak_threshold(Duration::ZERO);
    db.wait_until_ready(timeout)?;
    Ok(db)
}

fn migrate(
    db: &Db,
    schema: Option<&str>,
    migrations: &[Migration],
    report_progress: &dyn Fn(&str),
) -> Result<()> {
    let mut conn = db.conn()?;
    // `advisory_lock` polls. An instance blocked in pg_advisory_lock would hold a snapshot, and
    // deadlock with the other instance's CREATE INDEX CONCURRENTLY, which waits for that snapshot.
    report_progress("waiting for the migration lock");
    let mut lock = conn.advisory_lock(LOCK_KEY)?;

    if let Some(schema) = schema.map(escape_identifier) {
        if lock.query_scalar("SELECT to_regnamespace($1) IS NULL", &[&schema])? {
            lock.batch_execute(&format!("CREATE SCHEMA {schema}"))?;
        }
        lock.batch_execute(&format!("SET search_path = {schema}"))?;
    }
    let pending = apply::find_pending(&mut lock, migrations)?;
    for migration in &pending {
        report_progress(&format!("applying {migration}"));
        apply::apply_migration(&mut lock, migration).with_context(|| migration.to_string())?;
    }
    report_progress(&format!("up to date; {} applied", pending.len()));
    Ok(lock.unlock()?)
}
