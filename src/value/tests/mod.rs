//! Tests of the value layer. The server is the oracle: a plain client carries the raw bytes.

mod columns;
mod copy;
mod derive;
mod fixture;
mod fuzz;
mod numbers;
mod parameters;
mod rows;
