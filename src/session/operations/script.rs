//! The statements of a SQL file, one round trip each.

use super::copy::run_copy_in;
use super::query::plan_simple_query;
use crate::error::{Error, Result, RetryPolicy};
use crate::protocol::{CommitStatus, TransactionStatus};
use crate::session::Session;
use crate::session::prepare::ExecutionMode;
use crate::sql::{ScriptReader, StatementInfo, StringSyntax};

/// In these, a byte of a multibyte character can look like a backslash. No database can have one.
const CLIENT_ONLY_ENCODINGS: &[&str] =
    &["BIG5", "GB18030", "GBK", "JOHAB", "SHIFT_JIS_2004", "SJIS", "UHC"];

/// The progress of one script on one session.
pub(crate) struct ScriptRun {
    pub(crate) completed_count: usize,
    /// How the next statement must be split.
    pub(crate) syntax: StringSyntax,
    /// Whether the caller had opened a transaction before the script, and so must end it.
    is_in_caller_transaction: bool,
    may_have_committed: bool,
}

impl ScriptRun {
    pub(crate) fn start(session: &mut Session) -> Result<ScriptRun> {
        // This rejects a session whose `client_encoding` is not UTF8.
        session.validate_statement(&StatementInfo::default(), ExecutionMode::Single)?;
        Ok(ScriptRun {
            completed_count: 0,
            syntax: session.protocol().string_syntax(),
            is_in_caller_transaction: session.is_in_transaction(),
            may_have_committed: false,
        })
    }

    /// Runs `sql`, whose lossy decoding is `text`. The data of a COPY comes from `reader`.
    pub(crate) fn run_statement(
        &mut self,
        session: &mut Session,
        sql: &[u8],
        text: &str,
        reader: &mut ScriptReader<'_>,
    ) -> Result<()> {
        let result = execute_statement(session, sql, text, reader);
        self.may_have_committed |= session.last_commit_status.may_have_committed();
        result.map_err(|error| error.with_retry(RetryPolicy::Never))?;
        if let Some(encoding) = session.protocol().parameter("client_encoding")
            && CLIENT_ONLY_ENCODINGS.contains(&encoding)
        {
            return Err(Error::usage(format!(
                "a script cannot use client_encoding {encoding}; convert it to UTF-8, or run \
                 pg_dump with --encoding=UTF8"
            )));
        }
        self.completed_count += 1;
        self.syntax = session.protocol().string_syntax();
        Ok(())
    }

    /// Fails if the script has left a transaction of its own open.
    pub(crate) fn check_end(&self, session: &mut Session) -> Result<()> {
        if self.has_open_transaction(session) {
            return Err(Error::usage(
                "the script ends inside a transaction, which has been rolled back; add COMMIT",
            ));
        }
        Ok(())
    }

    /// Makes the session usable for other calls, however the script ended. If that fails, the
    /// connection is closed.
    pub(crate) fn clean_up(&self, session: &mut Session) {
        if self.has_open_transaction(session) {
            session.connection().start_cleanup();
            _ = session.send_rollback(None).inspect_err(|error| session.abort(error));
        }
        // A failed transaction has already undone its own SET.
        if session.protocol().has_foreign_encoding()
            && session.status() != TransactionStatus::Failed
        {
            _ = session.execute_cleanup("SET client_encoding TO 'UTF8'");
        }
        // No probe has looked for the DDL that a function may have run.
        session.protocol().changes_mut().record_hidden_ddl(false, true);
        if session.status() == TransactionStatus::Idle {
            session.record_transaction_end();
        }
        session.monitor_idle_transaction();
    }

    /// Makes the outcome of `error` unknown if any statement may have committed.
    pub(crate) fn apply_commit_status(&self, error: Error) -> Error {
        if self.may_have_committed { CommitStatus::Unknown.apply(error) } else { error }
    }

    fn has_open_transaction(&self, session: &mut Session) -> bool {
        !self.is_in_caller_transaction && session.status() != TransactionStatus::Idle
    }
}

fn execute_statement(
    session: &mut Session,
    sql: &[u8],
    text: &str,
    reader: &mut ScriptReader<'_>,
) -> Result<()> {
    let mut info = session.protocol().inspect_sql(text);
    info.allows_any_encoding = true;
    session.validate_statement(&info, ExecutionMode::Single)?;
    if info.copies_in {
        reader.start_copy_data()?;
    }
    plan_simple_query(session, sql, info)?;
    // No statement of a script uses a cached description. The next call that does will probe.
    session.batch.trailer.take_if(|trailer| !trailer.is_reset);
    if info.copies_in {
        return run_copy_in(session, |out| reader.read_copy_data(out)).map(drop);
    }
    session.send_batch()?;
    session.finish_batch().map(drop)
}
