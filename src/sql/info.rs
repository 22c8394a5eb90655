//! What the text of a statement or script shows about its effects.
//!
//! Functions, views and triggers can hide any effect, so the absence of a flag proves nothing.

use super::lexer::{StringSyntax, Token, tokenize};
use super::statements::StatementBoundary;

const SESSION_LOCK_FUNCTIONS: &[&str] = &[
    "pg_advisory_lock",
    "pg_advisory_lock_shared",
    "pg_try_advisory_lock",
    "pg_try_advisory_lock_shared",
];
const SESSION_UNLOCK_FUNCTIONS: &[&str] =
    &["pg_advisory_unlock", "pg_advisory_unlock_shared", "pg_advisory_unlock_all"];

/// The words that can directly precede the name of the object that CREATE makes.
const OBJECT_KEYWORDS: &[&str] = &[
    "table",
    "view",
    "sequence",
    "function",
    "procedure",
    "aggregate",
    "operator",
    "type",
    "domain",
    "collation",
    "exists",
];

/// Date and time inputs that the server evaluates when it parses a statement.
const RELATIVE_TIME_WORDS: &[&str] = &["now", "today", "tomorrow", "yesterday"];

const NO_TOKEN: Token<'static> = Token::Symbol(b';');

/// How a statement interacts with prepared statements. A script has the greatest of its kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StatementKind {
    /// Takes no snapshot and changes no setting, such as LOCK, SHOW or SAVEPOINT.
    #[default]
    Inert,
    /// Takes no snapshot but can change settings: SET, RESET and ROLLBACK.
    Setting,
    /// SELECT, INSERT, UPDATE, DELETE or MERGE, whose result columns the server revalidates.
    Plannable,
    /// Any other statement.
    Utility,
    /// FETCH or EXECUTE, whose result columns depend on another object of the session.
    Indirect,
}

/// The combined effects of all statements in a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StatementInfo {
    pub(crate) statement_count: usize,
    pub(crate) kind: StatementKind,
    /// The name of a change to the session that outlasts the transaction.
    pub(crate) session_change: Option<&'static str>,
    pub(crate) creates_temporary_object: bool,
    /// It is a single statement whose only purpose is to affect later statements.
    pub(crate) only_changes_session: bool,
    /// It changes a setting that can affect how statements are parsed or planned.
    pub(crate) changes_settings: bool,
    pub(crate) changes_client_encoding: bool,
    /// The text is the bytes of a file, which can select its own `client_encoding`.
    pub(crate) allows_any_encoding: bool,
    pub(crate) removes_prepared_statements: bool,
    pub(crate) begins_transaction: bool,
    pub(crate) ends_transaction: bool,
    pub(crate) commits_transaction: bool,
    pub(crate) starts_with_commit: bool,
    /// Whether a transaction block is open at the end, if the text contains transaction control.
    pub(crate) ends_in_transaction: Option<bool>,
    /// Outside a transaction block, it can commit part of its work and then fail.
    pub(crate) may_commit_partially: bool,
    /// It is not a query, or it modifies or locks rows.
    pub(crate) writes: bool,
    pub(crate) copies_in: bool,
    pub(crate) copies_out: bool,
    pub(crate) has_parameters: bool,
    /// It has a literal that may be read as `'now'`, `'today'` or the like.
    pub(crate) has_relative_time: bool,
    /// It has an identifier whose form in the catalog the lexer cannot determine.
    pub(crate) has_opaque_name: bool,
    pub(crate) is_unterminated: bool,
}

impl StatementInfo {
    /// Reads `sql` in one pass and in constant memory.
    pub(crate) fn parse(sql: &str, syntax: StringSyntax) -> StatementInfo {
        let mut info = StatementInfo::default();
        scan_statements(sql, syntax, false, &mut |statement| info.add_statement(statement));
        info.only_changes_session &= info.statement_count == 1;
        info
    }

    fn add_statement(&mut self, statement: &StatementScanner<'_>) {
        let [verb, second, third] = statement.first_tokens;
        let commits = (verb.is_any(&["commit", "end"]) && !second.is("prepared"))
            || statement.prepares_transaction();
        let rolls_back = verb.is_any(&["rollback", "abort"])
            && !second.is_any(&["to", "prepared"])
            && !third.is("to");
        let begins = verb.is_any(&["begin", "start"]);
        let is_chained = statement.last_tokens[0].is("chain") && statement.last_tokens[1].is("and");
        let only_selects =
            verb.is("select") || (statement.is_query() && !statement.has_write_keyword);
        let takes_lock = only_selects && statement.locks && !statement.unlocks;

        self.starts_with_commit |= self.statement_count == 0 && commits;
        self.statement_count += 1;
        self.kind = self.kind.max(statement.find_kind());
        self.session_change = self
            .session_change
            .or(statement.find_session_change())
            .or(statement.change_in_do_block);
        self.creates_temporary_object |= statement.is_temporary;
        self.only_changes_session = verb.is_any(&["set", "listen"]) || takes_lock;
        self.changes_settings |= statement.changes_settings();
        self.changes_client_encoding |= statement.changes_client_encoding();
        self.removes_prepared_statements |= statement.removes_prepared_statements();
        self.begins_transaction |= begins;
        self.ends_transaction |= commits || rolls_back;
        self.commits_transaction |= commits;
        if begins || commits || rolls_back {
            self.ends_in_transaction = Some(begins || is_chained);
        }
        self.may_commit_partially |= statement.is_concurrent
            || verb.is_any(&["do", "call", "vacuum", "cluster", "reindex", "analyze"]);
        self.writes |= statement.has_write_keyword || !statement.is_query();
        self.copies_in |= statement.copies_in;
        self.copies_out |= statement.copies_out;
        self.has_parameters |= statement.has_parameters;
        self.has_relative_time |= statement.has_relative_time;
        self.has_opaque_name |= statement.has_opaque_name;
        self.is_unterminated |=
            statement.last_tokens[0] == Token::Unterminated || statement.is_in_routine_body;
    }
}

/// What has been seen of one statement so far.
struct StatementScanner<'a> {
    token_count: usize,
    first_tokens: [Token<'a>; 3],
    /// The most recent token first.
    last_tokens: [Token<'a>; 2],
    /// The setting that a SET or RESET names, and the token after it.
    setting_tokens: [Token<'a>; 2],
    is_in_routine_body: bool,
    /// The parenthesis depth inside the current call of `set_config`.
    set_config_depth: Option<usize>,
    sets_session_config: bool,
    locks: bool,
    unlocks: bool,
    is_temporary: bool,
    drops_on_commit: bool,
    holds_cursor: bool,
    is_concurrent: bool,
    has_write_keyword: bool,
    selects_into: bool,
    copies_in: bool,
    copies_out: bool,
    has_parameters: bool,
    has_relative_time: bool,
    has_opaque_name: bool,
    change_in_do_block: Option<&'static str>,
}

/// With `is_do_body`, the text is PL/pgSQL, in which statements also start after some keywords.
fn scan_statements(
    sql: &str,
    syntax: StringSyntax,
    is_do_body: bool,
    visit: &mut dyn FnMut(&StatementScanner<'_>),
) {
    let mut boundary = StatementBoundary::default();
    let mut statement = StatementScanner::new();
    for (token, _) in tokenize(sql, syntax) {
        let starts_block = is_do_body
            && boundary.parenthesis_depth == 0
            && token.is_any(&["begin", "then", "else", "loop"]);
        if boundary.push(token) || starts_block {
            let finished = std::mem::replace(&mut statement, StatementScanner::new());
            if finished.token_count > 0 {
                visit(&finished);
            }
            continue;
        }
        if let Token::Literal(body) = token
            && statement.first_tokens[0].is("do")
            && !is_do_body
        {
            scan_statements(body, syntax, true, &mut |inner| {
                statement.change_in_do_block =
                    statement.change_in_do_block.or(inner.find_session_change());
            });
        }
        statement.push_token(token, &boundary);
    }
    if statement.token_count > 0 {
        visit(&statement);
    }
}

impl<'a> StatementScanner<'a> {
    fn new() -> StatementScanner<'a> {
        StatementScanner {
            token_count: 0,
            first_tokens: [NO_TOKEN; 3],
            last_tokens: [NO_TOKEN; 2],
            setting_tokens: [NO_TOKEN; 2],
            is_in_routine_body: false,
            set_config_depth: None,
            sets_session_config: false,
            locks: false,
            unlocks: false,
            is_temporary: false,
            drops_on_commit: false,
            holds_cursor: false,
            is_concurrent: false,
            has_write_keyword: false,
            selects_into: false,
            copies_in: false,
            copies_out: false,
            has_parameters: false,
            has_relative_time: false,
            has_opaque_name: false,
            change_in_do_block: None,
        }
    }

    fn push_token(&mut self, token: Token<'a>, boundary: &StatementBoundary) {
        if let Some(slot) = self.first_tokens.get_mut(self.token_count) {
            *slot = token;
        }
        let name_index = 1 + usize::from(self.first_tokens[1].is_any(&["local", "session"]));
        if let Some(index @ 0..2) = self.token_count.checked_sub(name_index) {
            self.setting_tokens[index] = token;
        }
        self.is_in_routine_body = boundary.is_in_routine_body;
        let [last, before_last] = self.last_tokens;
        let has_unicode_escapes = last == Token::Symbol(b'&') && before_last.is("u");
        let depth = boundary.parenthesis_depth;
        match token {
            Token::Word(word) => {
                self.has_parameters |= last == Token::Symbol(b'$');
                // Whether the server folds these to lower case depends on its encoding and locale.
                self.has_opaque_name |=
                    !word.is_ascii() && word.chars().any(|c| !c.is_ascii() && c.is_uppercase());
                self.push_word(token, depth);
            }
            Token::QuotedName(_) => self.has_opaque_name |= has_unicode_escapes,
            Token::Literal(text) => {
                self.has_relative_time |= has_unicode_escapes || may_be_relative_time(text);
            }
            Token::Symbol(b'(') => self.open_parenthesis(depth),
            Token::Symbol(b')') => self.close_parenthesis(depth + 1),
            _ => {}
        }
        self.is_temporary |= token.is_name("pg_temp")
            && ((self.first_tokens[0].is("create") && last.is_any(OBJECT_KEYWORDS))
                || (self.selects_into && last.is_any(&["into", "table"])));
        self.token_count += 1;
        self.last_tokens = [token, last];
    }

    fn push_word(&mut self, word: Token<'a>, depth: usize) {
        let (verb, [last, before_last]) = (self.first_tokens[0], self.last_tokens);
        self.selects_into |=
            word.is("into") && self.is_query() && !last.is_any(&["insert", "merge"]);
        if word.is_any(&["temp", "temporary"]) {
            self.is_temporary |= (last.is("into") && !before_last.is_any(&["insert", "merge"]))
                || (verb.is("create") && last.is_any(&["create", "global", "local", "replace"]));
        }
        self.drops_on_commit |= word.is("drop") && last.is("commit");
        self.holds_cursor |= verb.is("declare") && word.is("hold") && last.is("with");
        self.is_concurrent |= word.is("concurrently");
        // Only WITH and COPY can nest an UPDATE or DELETE. Elsewhere these words are identifiers.
        let can_nest_write = !verb.is_any(&["select", "values", "table"]);
        self.has_write_keyword |= word.is("into")
            || (can_nest_write && word.is_any(&["update", "delete"]))
            || (last.is_any(&["for", "key"]) && word.is_any(&["update", "share"]));
        if verb.is("copy") && depth == 0 {
            // The server treats STDIN and STDOUT alike, and uses only the direction.
            let is_client = word.is_any(&["stdin", "stdout"]);
            self.copies_in |= is_client && last.is("from");
            self.copies_out |= is_client && last.is("to");
        }
    }

    fn open_parenthesis(&mut self, depth: usize) {
        let function = self.last_tokens[0];
        let is_call = !self.is_in_routine_body
            && !self.first_tokens[0].is_any(&["grant", "revoke", "comment", "alter", "drop"]);
        if !is_call {
            return;
        }
        self.locks |= SESSION_LOCK_FUNCTIONS.iter().any(|name| function.is_name(name));
        self.unlocks |= SESSION_UNLOCK_FUNCTIONS.iter().any(|name| function.is_name(name));
        if function.is_name("set_config") {
            // Nested calls are not tracked, so they count as a change.
            self.sets_session_config |= self.set_config_depth.replace(depth).is_some();
        }
    }

    fn close_parenthesis(&mut self, depth: usize) {
        if self.set_config_depth.take_if(|call_depth| *call_depth == depth).is_some() {
            let [last, before_last] = self.last_tokens;
            let is_true = last.is("true") || matches!(last, Token::Literal("t" | "true" | "on"));
            self.sets_session_config |= !(is_true && before_last == Token::Symbol(b','));
        }
    }

    fn is_query(&self) -> bool {
        let verb = self.first_tokens[0];
        verb.is_any(&["select", "with", "values", "table", "show"])
            || verb == Token::Symbol(b'(')
            || self.copies_out
    }

    fn find_kind(&self) -> StatementKind {
        let verb = self.first_tokens[0];
        let inert =
            ["lock", "show", "savepoint", "release", "begin", "start", "listen", "unlisten"];
        if verb.is_any(&inert) || verb.is_any(&["notify", "checkpoint", "close"]) {
            StatementKind::Inert
        } else if verb.is_any(&["set", "reset", "rollback", "abort"]) {
            StatementKind::Setting
        } else if verb.is_any(&["fetch", "execute"]) {
            StatementKind::Indirect
        } else if verb.is_any(&["insert", "update", "delete", "merge"])
            || (self.is_query() && !self.selects_into && !self.copies_out)
        {
            StatementKind::Plannable
        } else {
            StatementKind::Utility
        }
    }

    fn prepares_transaction(&self) -> bool {
        let [verb, second, third] = self.first_tokens;
        verb.is("prepare") && second.is("transaction") && matches!(third, Token::Literal(_))
    }

    fn removes_prepared_statements(&self) -> bool {
        let [verb, second, _] = self.first_tokens;
        verb.is("deallocate") || (verb.is("discard") && second.is("all"))
    }

    fn changes_settings(&self) -> bool {
        let [name, next] = self.setting_tokens;
        let is_neutral = next == Token::Symbol(b'.')
            || name.is_any(&["transaction", "constraints"])
            || matches!(name, Token::Word(name) if !setting_affects_parsing(name));
        self.first_tokens[0].is_any(&["set", "reset"]) && !is_neutral
    }

    fn changes_client_encoding(&self) -> bool {
        let name = self.setting_tokens[0];
        let is_utf8 = match self.last_tokens[0] {
            Token::Word(value) | Token::QuotedName(value) | Token::Literal(value) => {
                names_utf8(value) || self.last_tokens[0].is_any(&["default", "names"])
            }
            _ => false,
        };
        self.first_tokens[0].is("set")
            && (name.is_name("client_encoding") || name.is("names"))
            && !is_utf8
    }

    fn find_session_change(&self) -> Option<&'static str> {
        let [verb, second, third] = self.first_tokens;
        // `SET local.x` sets a custom parameter.
        let is_transaction_scoped =
            second.is_any(&["local", "transaction", "constraints"]) && third != Token::Symbol(b'.');
        let updates_settings =
            verb.is("update") && (second.is_name("pg_settings") || second.is_name("pg_catalog"));
        let names_setting = matches!(second, Token::Word(_) | Token::QuotedName(_));
        let prepares = verb.is("prepare") && !self.prepares_transaction();
        let changes = [
            (verb.is("set") && !is_transaction_scoped, "SET"),
            (verb.is("reset") && names_setting && !second.is("end"), "RESET"),
            (verb.is_any(&["listen", "unlisten"]), "LISTEN"),
            (verb.is("load") && matches!(second, Token::Literal(_)), "LOAD"),
            (verb.is("discard") && !second.is("plans"), "DISCARD"),
            (prepares || verb.is("deallocate"), "PREPARE or DEALLOCATE"),
            (self.holds_cursor, "a cursor WITH HOLD"),
            (self.is_temporary && !self.drops_on_commit, "a temporary table"),
            (self.locks, "a session advisory lock"),
            (self.sets_session_config || updates_settings, "a session-wide set_config"),
        ];
        changes.into_iter().find_map(|(is_present, name)| is_present.then_some(name))
    }
}

/// An escape, a continuation line or the quotes of a range could spell any word.
fn may_be_relative_time(literal: &str) -> bool {
    let is_relative = |word: &str| RELATIVE_TIME_WORDS.iter().any(|w| word.eq_ignore_ascii_case(w));
    literal.contains(['\\', '\n', '\r'])
        || (literal.contains('"') && may_be_relative_time(&literal.replace('"', "")))
        || literal.split(|character: char| !character.is_ascii_alphabetic()).any(is_relative)
}

/// Whether changing the setting `name` can invalidate a prepared statement or its plan. The server
/// itself replans after a change of `role` or `search_path`.
pub(crate) fn setting_affects_parsing(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    !(name.contains('.')
        || name.ends_with("_timeout")
        || matches!(&*name, "role" | "search_path" | "application_name" | "synchronous_commit"))
}

/// Whether the server reads the encoding name `name` as UTF8.
pub(crate) fn names_utf8(name: &str) -> bool {
    let name = name.replace(['-', '_'], "").to_ascii_lowercase();
    name == "utf8" || name == "unicode"
}
