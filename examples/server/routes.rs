//! Maps requests to bank operations, and their results and errors to HTTP responses.

use std::io::Read;
use std::time::{Duration, Instant};

use millpond::{Db, ErrorKind};
use serde_json::{Value, json};
use tiny_http::{Method, Request};

use crate::bank::{self, Account, Bank, TransferResult};
use crate::http::HttpResponse;

const MAX_BODY_BYTES: u64 = 1024;

#[derive(Clone)]
pub struct App {
    pub db: Db,
    pub bank: Bank,
    pub request_timeout: Duration,
}

impl App {
    pub fn handle_request(&self, request: &mut Request) -> HttpResponse {
        // One deadline covers the wait for a connection and every statement of the request.
        let db = self.db.with_deadline(Instant::now() + self.request_timeout);
        self.route(&db, request).unwrap_or_else(|error_response| error_response)
    }

    fn route(&self, db: &Db, request: &mut Request) -> Result<HttpResponse, HttpResponse> {
        let url = request.url().to_owned();
        let path = url.split_once('?').map_or(&*url, |(path, _)| path);
        match (request.method(), &path.split('/').collect::<Vec<_>>()[..]) {
            // This route acquires no connection, so it responds even when the pool is exhausted.
            (Method::Get, ["", "metrics"]) => Ok(render_metrics(db)),
            (Method::Get, ["", "accounts"]) => {
                let accounts =
                    self.bank.run_as_tenant(db, get_tenant(request)?, bank::list_accounts)?;
                Ok(HttpResponse::json(200, &accounts.iter().map(to_json).collect()))
            }
            (Method::Get, ["", "accounts", id]) => {
                let id = id.parse().map_err(|_| no_such_account())?;
                let account = self
                    .bank
                    .run_as_tenant(db, get_tenant(request)?, |tx| bank::get_account(tx, id));
                Ok(HttpResponse::json(200, &to_json(&account?)))
            }
            (Method::Post, ["", "transfers"]) => self.transfer(db, request),
            _ => Err(HttpResponse::error(404, "no such route")),
        }
    }

    fn transfer(&self, db: &Db, request: &mut Request) -> Result<HttpResponse, HttpResponse> {
        // Read the body before acquiring a connection, so that a slow client does not hold one.
        let body: Value = serde_json::from_reader(request.as_reader().take(MAX_BODY_BYTES))
            .map_err(|error| HttpResponse::error(400, &format!("the body is not JSON: {error}")))?;
        let field = |name: &str| {
            let number = body[name].as_i64().filter(|&number| number > 0);
            number.ok_or_else(|| {
                HttpResponse::error(
                    400,
                    &format!("{name} must be a positive integer, not {}", body[name]),
                )
            })
        };
        let (from, to, cents) = (field("from")?, field("to")?, field("cents")?);
        if from == to {
            return Err(HttpResponse::error(
                400,
                &format!("from and to must differ, but both are {from}"),
            ));
        }
        match self
            .bank
            .run_as_tenant(db, get_tenant(request)?, |tx| bank::transfer(tx, from, to, cents))?
        {
            TransferResult::Done => Ok(HttpResponse::json(200, &json!({ "moved": cents }))),
            TransferResult::NoSuchAccount => Err(no_such_account()),
            TransferResult::InsufficientFunds => {
                Err(HttpResponse::error(409, "insufficient funds"))
            }
        }
    }
}

#[cfg(feature = "prometheus")]
fn render_metrics(db: &Db) -> HttpResponse {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    HttpResponse::new(200, content_type, db.collector("bank").render())
}

#[cfg(not(feature = "prometheus"))]
fn render_metrics(_: &Db) -> HttpResponse {
    HttpResponse::error(501, "/metrics requires a build with --features prometheus")
}

/// Returns the `X-Tenant` header, unauthenticated. A production service must derive the tenant from
/// the caller's credentials.
fn get_tenant(request: &Request) -> Result<&str, HttpResponse> {
    let header = request.headers().iter().find(|header| header.field.equiv("X-Tenant"));
    header
        .map(|header| header.value.as_str())
        .ok_or_else(|| HttpResponse::error(400, "X-Tenant is missing"))
}

fn to_json(account: &Account) -> Value {
    json!({ "id": account.id, "cents": account.cents })
}

fn no_such_account() -> HttpResponse {
    HttpResponse::error(404, "no such account")
}

impl From<millpond::Error> for HttpResponse {
    /// Maps `error` to a status. Its message can name hosts and tables, so it is never sent to the
    /// client.
    fn from(error: millpond::Error) -> HttpResponse {
        let (status, message) = match error.kind() {
            ErrorKind::NoRows => return no_such_account(),
            ErrorKind::Conflict => (409, "conflict with a concurrent request"),
            ErrorKind::Overloaded | ErrorKind::WaitTimeout => (503, "overloaded"),
            ErrorKind::Timeout => (504, "deadline exceeded"),
            ErrorKind::Closed | ErrorKind::Connect | ErrorKind::ConnectionLost => {
                log::warn!("{error}");
                (503, "the database is unavailable")
            }
            _ => {
                log::error!("{error}");
                (500, "internal error")
            }
        };
        if error.outcome_unknown() {
            // A 503 would tell the client to retry a transfer that may have committed.
            return HttpResponse::error(504, "the outcome is unknown; check before trying again");
        }
        HttpResponse::error(status, message)
    }
}

#[cfg(all(test, not(feature = "prometheus")))]
mod tests {
    use millpond::TxOptions;
    use tiny_http::TestRequest;

    use super::*;

    #[test]
    fn metrics_without_prometheus_feature_returns_501_naming_feature() {
        // `Db::open` does not connect, and this route acquires no connection.
        let db = Db::open("host=127.0.0.1").unwrap();
        let app = App { db, bank: Bank::new(TxOptions::new()), request_timeout: Duration::ZERO };
        let response = app.handle_request(&mut TestRequest::new().with_path("/metrics").into());
        assert_eq!(response.status, 501);
        assert!(response.body.contains("--features prometheus"), "{}", response.body);
    }
}
