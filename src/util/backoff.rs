//! Waits between retries.

use std::time::Duration;

/// The shortest usual wait.
pub const FIRST: Duration = Duration::from_millis(100);
/// The longest usual wait.
pub const LONGEST: Duration = Duration::from_secs(5);

/// The wait after `failures` failures in a row: doubling, jittered, from `first` to `longest`.
pub fn delay(first: Duration, longest: Duration, failures: u32) -> Duration {
    let ceiling = first.saturating_mul(1 << failures.clamp(1, 30)).min(longest);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0).max(first)
}

/// As [`delay`], from [`FIRST`] to [`LONGEST`].
pub fn usual(failures: u32) -> Duration {
    delay(FIRST, LONGEST, failures)
}

/// The [`usual`] waits without an end, as `backon` takes them. Their jitter follows `fastrand`'s seed.
pub fn waits() -> impl Iterator<Item = Duration> + Send + Sync + Unpin {
    waits_up_to(LONGEST)
}

/// As [`waits`], with another ceiling.
pub fn waits_up_to(longest: Duration) -> impl Iterator<Item = Duration> + Send + Sync + Unpin {
    (1..).map(move |failures| delay(FIRST, longest, failures))
}
