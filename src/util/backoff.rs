//! Waits between retries.

use std::time::Duration;

pub(crate) const FIRST: Duration = Duration::from_millis(100);
pub(crate) const LONGEST: Duration = Duration::from_secs(5);

/// The wait after `failures` failures in a row: doubling, jittered, from `first` to `longest`.
pub(crate) fn delay(first: Duration, longest: Duration, failures: u32) -> Duration {
    let ceiling = first.saturating_mul(1 << failures.clamp(1, 30)).min(longest);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0).max(first)
}

/// As [`delay`], from [`FIRST`] to [`LONGEST`].
pub(crate) fn usual(failures: u32) -> Duration {
    delay(FIRST, LONGEST, failures)
}
