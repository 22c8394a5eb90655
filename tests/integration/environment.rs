//! The environment variables that control the randomized tests.

use std::env;

/// Returns the number in the variable `name`, or `default` if it is not set.
pub fn read_env_number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}
