//! Transactions and sessions, against a real server.

mod begin;
mod client;
mod commit_rollback;
mod locks;
mod retries;
mod savepoints;

/// Adds a unique constraint on `name` that is checked only at COMMIT.
pub const DEFERRED_UNIQUE_NAME: &str = "ALTER TABLE items ADD UNIQUE (name) INITIALLY DEFERRED";
