//! An HTTP client for the `server` example, with a keep-alive connection.

use std::time::Duration;

use serde_json::json;
use ureq::http::Response;
use ureq::{Agent, Body, Error};

pub struct BankClient {
    agent: Agent,
    base_url: String,
    tenant: &'static str,
}

impl BankClient {
    pub fn new(base_url: &str, tenant: &'static str) -> BankClient {
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(60)));
        BankClient { agent: config.build().into(), base_url: base_url.to_owned(), tenant }
    }

    /// Returns the status and the body.
    pub fn get(&self, path: &str) -> Result<(u16, String), Error> {
        let request = self.agent.get(format!("{}{path}", self.base_url));
        read_response(request.header("X-Tenant", self.tenant).call()?)
    }

    pub fn transfer(&self, from: i64, to: i64, cents: i64) -> Result<(u16, String), Error> {
        let body = json!({ "from": from, "to": to, "cents": cents }).to_string();
        let request = self.agent.post(format!("{}/transfers", self.base_url));
        read_response(request.header("X-Tenant", self.tenant).send(body)?)
    }
}

fn read_response(mut response: Response<Body>) -> Result<(u16, String), Error> {
    Ok((response.status().as_u16(), response.body_mut().read_to_string()?.trim_end().to_owned()))
}
