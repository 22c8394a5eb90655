//! Which executions `LatencyTracker` counts as slow.

use std::time::Duration;

use crate::session::latency::LatencyTracker;

/// Records `latencies_ms` on a new tracker, and returns the reparse count for the last one.
fn record_latencies(latencies_ms: &[u64]) -> u32 {
    let mut tracker = LatencyTracker::default();
    latencies_ms.iter().fold(0, |_, &latency| tracker.record(Duration::from_millis(latency)))
}

#[test]
fn constant_network_latency_is_not_slow() {
    assert_eq!(record_latencies(&[200]), 0);
    assert_eq!(record_latencies(&[200; 50]), 0);
}

#[test]
fn execution_is_slow_only_beyond_two_milliseconds_over_minimum() {
    assert_eq!(record_latencies(&[50, 52]), 0);
    assert!(record_latencies(&[50, 53]) > 0);
    assert!(record_latencies(&[50, 1, 50]) > 0);
}

#[test]
fn reparse_count_is_proportional_to_excess_latency_up_to_limit() {
    // The count is truncated from a floating-point quotient.
    assert!(record_latencies(&[1, 21]).abs_diff(1_000) <= 1);
    assert!(record_latencies(&[1, 41]).abs_diff(2_000) <= 1);
    assert_eq!(record_latencies(&[1, 3_600_000]), 10_000);
}

#[test]
fn jitter_raises_threshold_to_at_most_ten_milliseconds() {
    let record_after_jitter = |ms| record_latencies(&[&[1][..], &[6; 100], &[ms]].concat());
    assert_eq!(record_after_jitter(11), 0);
    assert!(record_after_jitter(12) > 0);
}

#[test]
fn threshold_returns_to_minimum_after_jitter_ends() {
    assert!(record_latencies(&[&[1][..], &[6; 100], &[1; 100], &[4]].concat()) > 0);
}

#[test]
fn single_outlier_does_not_hide_next_slow_execution() {
    assert!(record_latencies(&[1, 60_000, 4]) > 0);
}
