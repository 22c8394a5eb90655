//! Conversions, row mapping, streams, cursors and deferred statements, directly and through PgBouncer.

mod cursor;
mod deferred;
mod errors;
mod executors;
mod fixture;
mod mapping;
mod memory;
mod parameters;
mod rows;
mod text;
