//! The reads of the chaos test, which share batches while the pool is saturated.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use millpond::Db;

use super::bank::assert_caused_by_fault;
use crate::assertions::assert_completes_within;

/// Migrations lock the table of the second statement, which makes its batches fall back.
const STATEMENTS: [&str; 2] = ["SELECT $1::int8", "SELECT $1::int8 FROM accounts WHERE id = 1"];

/// Asserts that each read until `end` returns its own random value or an injected fault, in time.
pub fn read_until(db: &Db, mut rng: Rng, end: Instant) {
    while Instant::now() < end {
        let (sql, expected) = (rng.choice(STATEMENTS).unwrap(), rng.i64(..));
        let timeout = Duration::from_millis(rng.u64(1..600));
        let read = || db.with_timeout(timeout).query_scalar::<i64>(sql, &[&expected]);
        match assert_completes_within(timeout, read) {
            Ok(value) => assert_eq!(value, expected),
            Err(error) => {
                assert_caused_by_fault(&error);
                // A loop of immediate failures would take the CPU from a restarting server.
                thread::sleep(Duration::from_millis(20));
            }
        }
    }
}
