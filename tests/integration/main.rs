//! Every integration test, in one binary, so that they link once and share one server.

mod assertions;
mod bulk;
mod caching;
mod connecting;
mod differential;
mod dynamic_values;
mod endpoint;
mod environment;
mod error_reporting;
mod examples;
mod faults;
mod harness;
mod leader_lock;
mod listener;
mod observability;
mod pgbouncer;
mod pool;
mod queries;
mod scripts;
mod settings;
mod sharing;
mod telemetry;
mod test_transaction;
mod transactions;
mod values;
