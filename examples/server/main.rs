//! A thread-per-request HTTP service on one `Db`.
//!
//! `routes` maps requests to `bank` operations and errors to HTTP statuses. `http` accepts requests
//! and handles shutdown. `schema` creates the table and its row-level security policy.

mod bank;
mod demo;
mod http;
mod routes;
mod schema;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bank::Bank;
use clap::Parser;
use example_support::{TemporarySchema, load_config, run_main};
use millpond::{Cancel, Db};
use routes::App;
use schema::Schema;

/// The time that shutdown waits beyond the deadline of the last request.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(2);

const ROUTES_HELP: &str = r#"Routes (the tenants are acme, with accounts 1 to 100, and globex, with 101 to 200):
  curl -H 'X-Tenant: acme' localhost:8080/accounts
  curl -H 'X-Tenant: acme' localhost:8080/accounts/1
  curl -H 'X-Tenant: acme' localhost:8080/transfers -d '{"from": 1, "to": 2, "cents": 500}'
  curl localhost:8080/metrics  # requires a build with --features prometheus"#;

/// Serves bank accounts from the server in DATABASE_URL until Ctrl-C or SIGTERM. Without arguments,
/// runs a load test against itself and prints a report.
#[derive(Parser)]
#[command(after_help = ROUTES_HELP)]
struct Args {
    /// The address to serve on
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Keep the accounts in this schema [default: a new one, dropped at the end]
    #[arg(long)]
    schema: Option<String>,
    /// The limit on database connections
    #[arg(long, default_value = "8")]
    connections: usize,
    /// The maximum number of requests waiting for a connection; further requests get a 503
    #[arg(long, default_value = "32")]
    max_waiters: usize,
    /// The timeout for a whole request, including the wait for a connection
    #[arg(long, default_value = "1000")]
    deadline_ms: u32,
    /// The number of instances of this service that share the database, for the connection budget
    #[arg(long, default_value = "1")]
    instances: usize,
}

fn main() -> ExitCode {
    run_main(|interrupt| {
        let args = Args::parse();
        let temporary_schema;
        let name = match &args.schema {
            Some(name) => name,
            None => {
                temporary_schema = TemporarySchema::create("server")?;
                &temporary_schema.name
            }
        };
        let schema = Schema::set_up(Db::open_with(load_config()?)?, name)?;
        let app = create_app(&args, &schema)?;
        if std::env::args_os().len() == 1 {
            demo::run(&app, interrupt)
        } else {
            let server = http::listen(args.listen)?;
            println!("listening on http://{}", server.server_addr());
            serve(&server, &app, interrupt)
        }
    })
}

fn create_app(args: &Args, schema: &Schema) -> Result<App> {
    let db = Db::open_with(load_config()?.application_name("millpond server"))?;
    db.set_max_open_conns(args.connections);
    // Open the connections in advance, so that the first requests do not wait for them.
    db.set_min_idle_conns(args.connections);
    // A short wait queue immediately rejects requests that would otherwise time out in it.
    db.set_max_waiters(args.max_waiters);
    println!("connection budget: {}", db.connection_budget(args.instances)?);
    let request_timeout = Duration::from_millis(args.deadline_ms.into());
    Ok(App { db, bank: Bank::new(schema.tx_options()), request_timeout })
}

/// Serves until `stop`, lets the requests in progress finish, and then closes the pool.
fn serve(server: &tiny_http::Server, app: &App, stop: &Cancel) -> Result<()> {
    let handler = app.clone();
    http::serve(server, stop, app.request_timeout + SHUTDOWN_GRACE_PERIOD, move |request| {
        handler.handle_request(request)
    })?;
    app.db.close_and_wait(SHUTDOWN_GRACE_PERIOD)?;
    println!("stopped: {}", app.db.stats());
    Ok(())
}
