//! An HTTP server on tiny_http, with one thread per request and graceful shutdown.
//!
//! tiny_http has no connection limit and no client timeouts, so put a public service behind a
//! reverse proxy.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use millpond::Cancel;
use serde_json::{Value, json};
use socket2::SockRef;
use tiny_http::{Header, Request, Response, Server};

/// The interval at which an idle server checks for shutdown.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct HttpResponse {
    pub status: u16,
    content_type: &'static str,
    pub body: String,
}

impl HttpResponse {
    pub fn new(status: u16, content_type: &'static str, body: String) -> HttpResponse {
        HttpResponse { status, content_type, body }
    }

    pub fn json(status: u16, body: &Value) -> HttpResponse {
        HttpResponse::new(status, "application/json", format!("{body}\n"))
    }

    pub fn error(status: u16, message: &str) -> HttpResponse {
        HttpResponse::json(status, &json!({ "error": message }))
    }

    fn send(self, request: Request) {
        let header = |name, value| Header::from_bytes(name, value).expect("a valid header");
        let mut response = Response::from_data(self.body).with_status_code(self.status);
        response.add_header(header("Content-Type", self.content_type));
        if self.status == 503 {
            response.add_header(header("Retry-After", "1"));
        }
        if let Err(error) = request.respond(response) {
            log::debug!("could not send the response: {error}");
        }
    }
}

pub fn listen(address: SocketAddr) -> Result<Server> {
    let listener = TcpListener::bind(address).with_context(|| format!("listening on {address}"))?;
    // tiny_http sends a response larger than 1 kB in two writes, and Nagle's algorithm would delay
    // the second by 40 ms on a keep-alive connection. Accepted sockets inherit TCP_NODELAY.
    SockRef::from(&listener).set_tcp_nodelay(true)?;
    // When the default backlog of 128 is full, a client retries only after one second.
    SockRef::from(&listener).listen(1024)?;
    Server::from_listener(listener, None).map_err(|error| anyhow!(error))
}

/// Serves requests until `stop` is cancelled, then waits up to `shutdown_timeout` for active
/// requests.
///
/// With a fixed thread pool, excess requests would wait in tiny_http's queue, which has no size
/// limit or deadline. With one thread per request, they wait only in the connection pool.
pub fn serve(
    server: &Server,
    stop: &Cancel,
    shutdown_timeout: Duration,
    handler: impl Fn(&mut Request) -> HttpResponse + Send + Sync + 'static,
) -> Result<()> {
    // Each active request holds a clone, so the reference count tracks active requests.
    let handler = Arc::new(handler);
    let mut result = Ok(());
    while result.is_ok() && !stop.is_cancelled() {
        let handler = Arc::clone(&handler);
        result =
            dispatch_next_request(server, move |mut request| handler(&mut request).send(request));
    }

    eprintln!("stopping; requests in progress: {}", Arc::strong_count(&handler) - 1);
    let shutdown_deadline = Instant::now() + shutdown_timeout;
    while Arc::strong_count(&handler) > 1 && Instant::now() < shutdown_deadline {
        dispatch_next_request(server, |request| {
            HttpResponse::error(503, "shutting down").send(request)
        })?;
    }
    result
}

/// Waits up to `POLL_INTERVAL` for a request, and passes it to `handle` on a new thread.
fn dispatch_next_request(
    server: &Server,
    handle: impl FnOnce(Request) + Send + 'static,
) -> Result<()> {
    // After an error, such as too many open files, tiny_http never accepts again.
    if let Some(request) = server.recv_timeout(POLL_INTERVAL).context("accepting connections")?
        && let Err(error) = thread::Builder::new().spawn(|| handle(request))
    {
        log::error!("could not spawn a request thread, responding with 500: {error}");
    }
    Ok(())
}
