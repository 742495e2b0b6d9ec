//! Waits between retries, and how often to warn about them.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) const FIRST: Duration = Duration::from_millis(100);
pub(crate) const LONGEST: Duration = Duration::from_secs(5);
const WARNING_GAP: Duration = Duration::from_secs(10);

/// The wait after `failures` failures in a row: doubling, jittered, from `first` to `longest`.
pub(crate) fn delay(first: Duration, longest: Duration, failures: u32) -> Duration {
    let ceiling = first.saturating_mul(1 << failures.clamp(1, 30)).min(longest);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0).max(first)
}

/// Lets one warning of a kind through every few seconds.
#[derive(Debug, Default)]
pub(crate) struct WarningLimit(Mutex<(Option<Instant>, u64)>);

impl WarningLimit {
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let now = Instant::now();
        let mut state = self.0.lock();
        let (last, suppressed) = &mut *state;
        if last.is_some_and(|last| now < last + WARNING_GAP) {
            *suppressed += 1;
            return;
        }
        *last = Some(now);
        match std::mem::take(suppressed) {
            0 => tracing::warn!("{message}"),
            suppressed => tracing::warn!(suppressed, "{message}"),
        }
    }
}
