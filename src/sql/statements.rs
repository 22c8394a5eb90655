//! Finds the semicolons that separate statements.

use std::ops::Range;

use super::lexer::{StringSyntax, Token, tokenize};

/// Follows the tokens of a script. A semicolon does not end a statement inside parentheses, as in
/// CREATE RULE, or inside the `BEGIN ATOMIC ... END` body of a routine.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StatementBoundary {
    pub(super) parenthesis_depth: usize,
    pub(super) is_in_routine_body: bool,
    head: Head,
    follows_begin: bool,
    is_at_body_statement_start: bool,
}

/// How much of `CREATE [OR REPLACE] FUNCTION` or `PROCEDURE` the statement starts with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Head {
    #[default]
    Empty,
    Create,
    Routine,
    Other,
}

impl StatementBoundary {
    /// Returns whether `token` is the semicolon that ends the current statement.
    pub(super) fn push(&mut self, token: Token<'_>) -> bool {
        let is_semicolon = token == Token::Symbol(b';') && self.parenthesis_depth == 0;
        if is_semicolon && !self.is_in_routine_body {
            *self = StatementBoundary::default();
            return true;
        }
        self.head = match self.head {
            Head::Empty if token.is("create") => Head::Create,
            Head::Create if token.is_any(&["or", "replace"]) => Head::Create,
            Head::Create if token.is_any(&["function", "procedure"]) => Head::Routine,
            Head::Routine => Head::Routine,
            _ => Head::Other,
        };
        match token {
            Token::Symbol(b'(') => self.parenthesis_depth += 1,
            Token::Symbol(b')') => {
                self.parenthesis_depth = self.parenthesis_depth.saturating_sub(1)
            }
            _ => {}
        }
        let opens_body = self.follows_begin && token.is("atomic") && !self.is_in_routine_body;
        // Anywhere else in the body, END closes a CASE or is a column label.
        let closes_body = self.is_at_body_statement_start && token.is("end");
        self.is_in_routine_body = (self.is_in_routine_body || opens_body) && !closes_body;
        self.is_at_body_statement_start = opens_body || is_semicolon;
        self.follows_begin =
            self.head == Head::Routine && self.parenthesis_depth == 0 && token.is("begin");
        false
    }
}

/// Returns the statements of `sql`, without their semicolons and surrounding comments.
pub(crate) fn split_statements(sql: &str, syntax: StringSyntax) -> Vec<&str> {
    let mut boundary = StatementBoundary::default();
    let mut current: Option<Range<usize>> = None;
    let mut ranges = Vec::new();
    for (token, range) in tokenize(sql, syntax) {
        if boundary.push(token) {
            ranges.extend(current.take());
        } else {
            current.get_or_insert(range.clone()).end = range.end;
        }
    }
    ranges.into_iter().chain(current).map(|range| &sql[range]).collect()
}
