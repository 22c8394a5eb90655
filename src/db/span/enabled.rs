//! Spans with the attributes of OpenTelemetry's semantic conventions for database clients.

use std::cell::LazyCell;
use std::panic::Location;
use std::time::Instant;

use tracing::Level;
use tracing::field::Empty;
use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::span::{EnteredSpan, Id};

use super::Subject;
use crate::config::{Config, Host, HostAddress};
use crate::error::Error;
use crate::sql::{replace_literals, summarize_statement};

const MAX_TEXT_LENGTH: usize = 2_000;

/// `None` unless a subscriber wants the span.
#[derive(Debug, Default)]
pub(in crate::db) struct Span(Option<Box<OpenSpan>>);

#[derive(Debug)]
struct OpenSpan {
    span: tracing::Span,
    opened_at: Instant,
}

impl Span {
    /// Opens a child of `parent` if that is enabled, and otherwise of the thread's current span.
    #[inline]
    pub(in crate::db) fn open(
        config: &Config,
        parent: &Span,
        subject: Subject<'_>,
        location: &Location<'_>,
    ) -> Span {
        if Level::INFO > STATIC_MAX_LEVEL || Level::INFO > LevelFilter::current() {
            return Span(None);
        }
        Span::open_for_subscriber(config, parent, subject, location)
    }

    #[inline(never)]
    fn open_for_subscriber(
        config: &Config,
        parent: &Span,
        subject: Subject<'_>,
        location: &Location<'_>,
    ) -> Span {
        let parent_id = parent.0.as_ref().and_then(|parent| parent.span.id());
        let span = create_span(config, parent_id, subject, location);
        Span((!span.is_disabled()).then(|| Box::new(OpenSpan { span, opened_at: Instant::now() })))
    }

    #[inline]
    pub(in crate::db) fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    /// Makes this the thread's current span until the result is dropped.
    #[inline]
    pub(in crate::db) fn enter(&self) -> Option<EnteredSpan> {
        self.0.as_ref().map(|open| open.span.clone().entered())
    }

    /// Records that the wait for a connection has just ended, with `error` if it failed.
    #[inline]
    pub(in crate::db) fn record_wait(&self, error: Option<&Error>) {
        if let Some(open) = &self.0 {
            open.record_wait(Instant::now());
            error.inspect(|error| open.record_error(error));
        }
    }

    /// Records that the wait ended at `sent_at`, when a shared batch took the statement.
    #[inline]
    pub(in crate::db) fn record_shared_batch(&self, sent_at: Instant) {
        if let Some(open) = &self.0 {
            open.record_wait(sent_at);
            open.span.record("millpond.shared", true);
        }
    }

    /// Records which of several hosts ran the call. A single host is recorded by `open`.
    #[inline]
    pub(in crate::db) fn record_host(&self, config: &Config, host_index: usize) {
        if let Some(open) = self.0.as_ref().filter(|_| config.hosts.len() > 1) {
            let (address, port) = split_host(&config.hosts[host_index]);
            open.span.record("server.address", address).record("server.port", port);
        }
    }

    /// Records the row count or the error.
    #[inline]
    pub(in crate::db) fn record_result(&self, result: Result<Option<u64>, &Error>) {
        let Some(open) = &self.0 else { return };
        match result {
            Ok(row_count) => {
                open.span.record("db.response.returned_rows", row_count.map(u64::cast_signed));
            }
            Err(error) => open.record_error(error),
        }
    }

    /// Records how a transaction ended.
    #[inline]
    pub(in crate::db) fn record_outcome(&self, outcome: &'static str) {
        if let Some(open) = &self.0 {
            open.span.record("millpond.transaction.outcome", outcome);
        }
    }
}

impl OpenSpan {
    fn record_wait(&self, ended_at: Instant) {
        let wait_time = ended_at.saturating_duration_since(self.opened_at);
        self.span.record("db.client.connection.wait_time", wait_time.as_secs_f64());
    }

    /// The message is omitted, because it can quote a parameter or a literal.
    fn record_error(&self, error: &Error) {
        let (code, kind) = (error.code().map(|code| code.code()), format!("{:?}", error.kind()));
        self.span
            .record("otel.status_code", "error")
            .record("error.type", code.unwrap_or(&kind))
            .record("db.response.status_code", code)
            .record("millpond.error.index", error.index().map(|index| index as i64));
    }
}

/// Integers are `i64`, because OpenTelemetry has no unsigned type and would export a string.
fn create_span(
    config: &Config,
    parent: Option<Id>,
    subject: Subject<'_>,
    location: &Location<'_>,
) -> tracing::Span {
    // The macro evaluates its fields only if the span passes the subscriber's filter.
    let query = LazyCell::new(|| QueryAttributes::new(subject));
    let only_host = config.hosts.first().filter(|_| config.hosts.len() == 1).map(split_host);
    macro_rules! create {
        ($name:literal, $($parent:tt)*) => {
            tracing::info_span!(
                target: "millpond",
                $($parent)*
                $name,
                otel.name = query.summary.as_deref().unwrap_or("postgresql"),
                otel.kind = "client",
                otel.status_code = Empty,
                db.system.name = "postgresql",
                db.namespace = config.dbname.as_ref().unwrap_or(&config.user).as_str(),
                db.operation.name = query.operation.as_deref(),
                db.operation.batch.size = query.batch_size,
                db.query.summary = query.summary.as_deref(),
                db.query.text = query.text.as_deref(),
                db.response.status_code = Empty,
                db.response.returned_rows = Empty,
                db.client.connection.wait_time = Empty,
                "error.type" = Empty,
                server.address = only_host.map(|(address, _)| address),
                server.port = only_host.and_then(|(_, port)| port),
                code.file.path = location.file(),
                code.line.number = i64::from(location.line()),
                millpond.shared = Empty,
                millpond.error.index = Empty,
                millpond.transaction.outcome = Empty,
            )
        };
    }
    match (matches!(subject, Subject::Transaction | Subject::Savepoint), parent) {
        (true, Some(parent)) => create!("db.transaction", parent: parent,),
        (true, None) => create!("db.transaction",),
        (false, Some(parent)) => create!("db.call", parent: parent,),
        (false, None) => create!("db.call",),
    }
}

/// Returns `server.address` and `server.port`.
fn split_host(host: &Host) -> (&str, Option<i64>) {
    match &host.address {
        HostAddress::Tcp { name, .. } => (name, Some(host.port.into())),
        HostAddress::Unix(path) => (path.to_str().unwrap_or_default(), None),
    }
}

/// The attributes that derive from the SQL.
#[derive(Default)]
struct QueryAttributes {
    operation: Option<String>,
    summary: Option<String>,
    text: Option<String>,
    batch_size: Option<i64>,
}

impl QueryAttributes {
    fn new(subject: Subject<'_>) -> QueryAttributes {
        match subject {
            Subject::Sql(sql) | Subject::Pipeline(&[(sql, _)]) => QueryAttributes::from_sql(sql),
            Subject::Prepare(sql) => QueryAttributes {
                text: Some(sanitize_sql(sql)),
                ..QueryAttributes::from_name("PREPARE")
            },
            Subject::Pipeline(steps) => {
                let mut text = String::new();
                for (sql, _) in steps {
                    let separator = if text.is_empty() { "" } else { "; " };
                    text.extend([separator, &sanitize_sql(sql)]);
                    if text.len() > MAX_TEXT_LENGTH {
                        text.replace_range(text.floor_char_boundary(MAX_TEXT_LENGTH).., "…");
                        break;
                    }
                }
                let (text, batch_size) = (Some(text), Some(steps.len() as i64));
                QueryAttributes { text, batch_size, ..QueryAttributes::from_name("BATCH") }
            }
            Subject::Operation(name) => QueryAttributes::from_name(name),
            Subject::Transaction => QueryAttributes::from_name("TRANSACTION"),
            Subject::Savepoint => QueryAttributes::from_name("SAVEPOINT"),
        }
    }

    fn from_name(name: &str) -> QueryAttributes {
        let name = Some(name.to_owned());
        QueryAttributes { operation: name.clone(), summary: name, ..QueryAttributes::default() }
    }

    fn from_sql(sql: &str) -> QueryAttributes {
        let text = sanitize_sql(sql);
        let summary = Some(summarize_statement(&text)).filter(|summary| !summary.is_empty());
        let operation = summary.as_ref().and_then(|summary| summary.split(' ').next());
        let operation = operation.map(str::to_owned);
        QueryAttributes { operation, summary, text: Some(text), batch_size: None }
    }
}

fn sanitize_sql(sql: &str) -> String {
    replace_literals(sql, "?", true, MAX_TEXT_LENGTH)
}
