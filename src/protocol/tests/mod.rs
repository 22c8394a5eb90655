//! Tests of the protocol state, with scripted responses in place of a server.

mod envelope;
mod fixture;
mod fuzz;
pub(crate) mod messages;
mod outcome;
mod split_reads;
