//! Running a SQL file, and locating its errors.

use std::io::Read;

use postgres::error::{DbError, ErrorPosition, SqlState};

use super::lease::Lease;
use super::{Conn, Db, LeaderLock};
use crate::error::{Error, Result};
use crate::session::operations::ScriptRun;
use crate::sql::{self, ScriptReader, ScriptStatement};

/// # Scripts
impl Db {
    /// Runs a SQL file as `psql -f` does with `ON_ERROR_STOP`: one statement at a time on one
    /// session, up to the first error. An unedited plain `pg_dump` file restores.
    ///
    /// Each statement commits by itself, unless the script has `BEGIN` and `COMMIT`. A transaction
    /// that it leaves open is rolled back, which is an error. The data of a `COPY ... FROM stdin`
    /// follows the statement, up to the line `\.`. Results are discarded. `\restrict` and
    /// `\unrestrict` are skipped, and any other meta-command is an error. Memory use depends only
    /// on the longest statement. A timeout applies to the whole script.
    ///
    /// An error gives the line, and the statement without its literals. [`Error::index`] is the
    /// number of statements that had run, and [`Error::outcome_unknown`] is true if any may have
    /// committed.
    ///
    /// Behind a transaction pooler, a statement that needs a session, such as `SET`, is an error.
    ///
    /// ```
    /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
    /// let script = "CREATE TEMP TABLE fruit (name text);\n\
    ///               COPY fruit FROM stdin;\napple\n\\.\n\
    ///               SELECT color FROM fruit;";
    /// let error = db.run_script(script.as_bytes()).unwrap_err();
    /// assert!(error.to_string().starts_with("line 5: column \"color\" does not exist"));
    /// assert_eq!(error.index(), Some(2));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn run_script(&self, reader: impl Read) -> Result<()> {
        self.conn()?.run_script(reader)
    }
}

impl Conn {
    /// See [`Db::run_script`]. The script's settings and temporary tables stay on this connection,
    /// except that `client_encoding` returns to UTF8.
    ///
    /// After `batch_execute("BEGIN")`, the script runs in that transaction, which the caller must
    /// end, also after an error.
    #[track_caller]
    pub fn run_script(&mut self, mut reader: impl Read) -> Result<()> {
        run_script(self.lease(), &mut reader)
    }
}

impl LeaderLock {
    /// See [`Conn::run_script`]. The lock is confirmed once, before the first statement.
    #[track_caller]
    pub fn run_script(&mut self, mut reader: impl Read) -> Result<()> {
        let mut lease = self.borrow_lease()?;
        run_script(&mut lease, &mut reader)
    }
}

/// Cleans up on drop, so that a panic of the caller's reader also ends the script's transaction.
struct ActiveScript<'a> {
    lease: &'a mut Lease,
    run: ScriptRun,
}

impl Drop for ActiveScript<'_> {
    fn drop(&mut self) {
        self.run.clean_up(self.lease.session());
    }
}

#[track_caller]
fn run_script(lease: &mut Lease, reader: &mut dyn Read) -> Result<()> {
    let mut reader = ScriptReader::new(reader, lease.session().context());
    let run = lease.run_unreported(ScriptRun::start)?;
    let ActiveScript { lease, run } = &mut ActiveScript { lease, run };
    loop {
        let statement = match reader.read_statement(run.syntax) {
            Ok(Some(statement)) => statement,
            result => {
                let result = result.and_then(|_| run.check_end(lease.session()));
                return result.map_err(|error| add_progress(error, run, reader.line_number()));
            }
        };
        let text = String::from_utf8_lossy(&statement.sql);
        lease
            .run(&text, |session| run.run_statement(session, &statement.sql, &text, &mut reader))
            .map_err(|error| add_statement(error, run, &statement, &text))?;
    }
}

fn add_progress(error: Error, run: &ScriptRun, line_number: u64) -> Error {
    let count = run.completed_count;
    let noun = if count == 1 { "statement" } else { "statements" };
    run.apply_commit_status(error)
        .with_index(count)
        .context(format_args!("line {line_number}"))
        .with_hint(format_args!("{count} {noun} had run"))
}

/// Locates the `error` of `statement`, whose lossy decoding is `text`.
fn add_statement(error: Error, run: &ScriptRun, statement: &ScriptStatement, text: &str) -> Error {
    let (mut line_number, mut secret) = (statement.line_number, None);
    if let Some(db_error) = error.as_db_error() {
        if let Some(row_number) = find_copy_line_number(db_error) {
            line_number = statement.find_line_number(text).saturating_add(row_number);
        }
        let location = db_error.position().map(|position| match position {
            ErrorPosition::Original(position) => {
                let offset = find_byte_offset(text, *position);
                line_number = statement.find_line_number(&text[..offset]);
                (text, offset)
            }
            ErrorPosition::Internal { position, query } => {
                (query.as_str(), find_byte_offset(query, *position))
            }
        });
        secret = location
            .filter(|_| db_error.code() == &SqlState::SYNTAX_ERROR)
            .and_then(|(sql, offset)| sql::find_secret_at(sql, offset, run.syntax))
            .map(str::to_owned);
    }
    let error = secret.iter().fold(error, |error, secret| error.redact(secret));
    add_progress(error, run, line_number).with_hint(format_args!(
        "the failed statement starts at line {}: {}",
        statement.line_number,
        sql::redact_statement(text, run.syntax)
    ))
}

/// Converts the server's one-based character `position`.
fn find_byte_offset(text: &str, position: u32) -> usize {
    let index = position.saturating_sub(1) as usize;
    text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset)
}

/// Returns the one-based line of the COPY data, from a context such as `COPY t, line 3: "..."`.
fn find_copy_line_number(error: &DbError) -> Option<u64> {
    let context = error.where_()?.lines().find(|line| line.starts_with("COPY "))?;
    context.split_once(", line ")?.1.split([',', ':']).next()?.parse().ok()
}
