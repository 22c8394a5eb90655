//! The query methods of `Db`, `Conn` and `Tx`, against a real server.

mod cache;
mod errors;
pub mod fixture;
mod methods;
mod streaming;
mod types;
mod waiting;
