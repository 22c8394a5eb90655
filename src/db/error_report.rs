//! The multi-line report of an error, with the line of SQL that the server points at.

use postgres::error::ErrorPosition;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::error::{Error, StatementOrigin};
use crate::sql::{mask_passwords, redact_sql};

/// A longer line is cut to this many characters around the error.
const MAX_LINE_LENGTH: usize = 100;

impl Error {
    /// Returns a multi-line report for an operator: the message, the line of SQL with a caret under
    /// the error, and the server's `DETAIL`, `HINT` and `CONTEXT`.
    ///
    /// Unlike `Display`, it can contain row values and literals, so do not show it to end users.
    /// Passwords are masked. An error from `postgres::Client` or from a deferred statement has no
    /// line of SQL.
    ///
    /// ```
    /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
    /// let error = db.query("SELECT oid,\n  relnames FROM pg_class", &[]).unwrap_err();
    /// let expected = r#"ERROR: column "relnames" does not exist (SQLSTATE 42703)
    /// LINE 2:   relnames FROM pg_class
    ///           ^
    /// HINT: Perhaps you meant to reference the column "pg_class.relname"."#;
    /// assert_eq!(error.report(), expected);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn report(&self) -> String {
        let server_error = self.as_db_error();
        let severity = server_error.map_or("ERROR", |error| error.severity());
        let mut lines = vec![format!("{severity}: {self}")];
        lines.extend(self.sql_excerpt().map(str::to_owned));
        if let Some(error) = server_error {
            let format_field = |label: &str, text: Option<&str>| {
                let lines: Vec<String> = mask_passwords(text?).lines().map(clean_line).collect();
                Some(format!("{label}: {}", lines.join("\n  ")))
            };
            lines.extend(format_field("DETAIL", error.detail()));
            lines.extend(format_field("HINT", error.hint()));
            if let Some(ErrorPosition::Internal { position, query }) = error.position() {
                lines.push(format_excerpt(
                    "QUERY LINE",
                    &mask_passwords(query),
                    to_index(*position),
                ));
            }
            lines.extend(format_field("CONTEXT", error.where_()));
        }
        if self.outcome_unknown() {
            lines.push("OUTCOME: the work may have been committed".to_owned());
        }
        lines.join("\n")
    }

    /// Keeps the part of `sql` that the report shows, if the server rejected that statement.
    #[cold]
    pub(super) fn attach_sql(&mut self, sql: &str) {
        let Some(origin) = self.statement_origin() else { return };
        let (excerpt, is_in_password) = match self.as_db_error().and_then(|error| error.position())
        {
            Some(ErrorPosition::Original(position)) => {
                let (masked, index) = (mask_passwords(sql), find_index(sql, *position, origin));
                (format_excerpt("LINE", &masked, index), is_masked(sql, &masked, index))
            }
            position => {
                let is_in_password = matches!(position,
                    Some(ErrorPosition::Internal { position, query })
                        if is_masked(query, &mask_passwords(query), to_index(*position)));
                (format!("STATEMENT: {}", redact_sql(sql)), is_in_password)
            }
        };
        if is_in_password {
            self.redact_quoted_token();
        }
        self.set_sql_excerpt(excerpt);
    }
}

fn to_index(position: u32) -> usize {
    position.saturating_sub(1) as usize
}

/// Converts the server's one-based `position` to the index of a character of `sql`.
fn find_index(sql: &str, position: u32, origin: StatementOrigin) -> usize {
    let index = to_index(position).saturating_sub(origin.prefix_length);
    if origin.counts_bytes { sql[..sql.floor_char_boundary(index)].chars().count() } else { index }
}

fn is_masked(sql: &str, masked: &str, index: usize) -> bool {
    sql.chars().nth(index) != masked.chars().nth(index)
}

/// Replaces tabs and other control characters, whose width depends on the terminal, with spaces.
fn clean_line(line: &str) -> String {
    line.chars().map(|character| character.width().map_or(' ', |_| character)).collect()
}

/// Returns the line of `sql` that has the character at `index`, and a line with a caret under it.
fn format_excerpt(label: &str, sql: &str, index: usize) -> String {
    // An error at the end of the input belongs after the last token.
    let sql = sql.trim_end();
    let offset = sql.char_indices().nth(index).map_or(sql.len(), |(offset, _)| offset);
    let (before, after) = sql.split_at(offset);
    let line_number = 1 + before.matches('\n').count();
    let before = before.rsplit(['\n', '\r']).next().unwrap_or_default();
    let after = after.split(['\n', '\r']).next().unwrap_or_default();

    let after_count = after.chars().take(MAX_LINE_LENGTH).count();
    let max_before_count = MAX_LINE_LENGTH - after_count.min(MAX_LINE_LENGTH / 2);
    let start = before.char_indices().nth_back(max_before_count - 1).map_or(0, |(start, _)| start);
    let max_after_count = MAX_LINE_LENGTH - before[start..].chars().count();
    let end = after.char_indices().nth(max_after_count).map_or(after.len(), |(end, _)| end);

    let mark_cut = |is_cut: bool| if is_cut { "..." } else { "" };
    let head =
        format!("{label} {line_number}: {}{}", mark_cut(start > 0), clean_line(&before[start..]));
    let (tail, indent) = (clean_line(&after[..end]), " ".repeat(head.width()));
    format!("{head}{tail}{}\n{indent}^", mark_cut(end < after.len()))
}
