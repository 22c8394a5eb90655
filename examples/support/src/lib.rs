//! Code shared by the examples and their tests.

mod bank_client;
mod cli;
mod temporary_schema;

pub use bank_client::BankClient;
pub use cli::{load_config, run_main};
pub use temporary_schema::TemporarySchema;
