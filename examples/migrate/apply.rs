//! Applies migrations with `run_script`, and keeps their history in refinery's format.

use std::error::Error;

use anyhow::{Result, anyhow};
use millpond::{Conn, postgres};
use refinery::{Migration, Runner, Target};

const NO_TRANSACTION_MARKER: &str = "-- no transaction";
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A migration that `pg_dump` wrote empties the search path, which hides the history table.
const RESTORE_SEARCH_PATH_SQL: &str = "SELECT set_config('search_path', $1, false)
    WHERE to_regclass('refinery_schema_history') IS NULL";

/// refinery can insert this row only in a transaction of its own. It expects an RFC 3339 timestamp.
const INSERT_HISTORY_SQL: &str = r#"
    INSERT INTO refinery_schema_history (version, name, checksum, applied_on)
    VALUES ($1, $2, $3, to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'))"#;

/// Returns the unapplied migrations in version order. Fails if an applied migration was modified or
/// is missing from `migrations`.
pub fn find_pending<'m>(
    conn: &mut Conn,
    migrations: &'m [Migration],
) -> Result<Vec<&'m Migration>> {
    // Target version -1 creates and validates the history table without applying anything.
    let runner = Runner::new(migrations).set_target(Target::Version(-1));
    runner.run(conn.client()).map_err(extract_server_error)?;
    let applied = runner.get_applied_migrations(conn.client()).map_err(extract_server_error)?;
    let mut pending: Vec<_> =
        migrations.iter().filter(|migration| !applied.contains(migration)).collect();
    pending.sort();
    Ok(pending)
}

/// Applies `migration`, and adds it to the history.
pub fn apply_migration(conn: &mut Conn, migration: &Migration) -> millpond::Result<()> {
    let sql = migration.sql().unwrap_or_default();
    if sql.trim_start_matches(BYTE_ORDER_MARK).starts_with(NO_TRANSACTION_MARKER) {
        return run_and_record(conn, migration, sql);
    }
    conn.batch_execute("BEGIN")?;
    run_and_record(conn, migration, sql).inspect_err(|_| _ = conn.batch_execute("ROLLBACK"))?;
    conn.batch_execute("COMMIT")
}

fn run_and_record(conn: &mut Conn, migration: &Migration, sql: &str) -> millpond::Result<()> {
    let search_path: String = conn.query_scalar("SHOW search_path", &[])?;
    conn.run_script(sql.as_bytes())?;
    conn.execute(RESTORE_SEARCH_PATH_SQL, &[&search_path])?;
    let checksum = migration.checksum().to_string();
    conn.execute(INSERT_HISTORY_SQL, &[&migration.version(), &migration.name(), &checksum])?;
    Ok(())
}

/// Returns the server's error message, because refinery and the driver both display only "db
/// error".
fn extract_server_error(error: refinery::Error) -> anyhow::Error {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<postgres::Error>());
    match cause.and_then(Error::source) {
        Some(cause) => anyhow!("{cause}"),
        None => error.into(),
    }
}
