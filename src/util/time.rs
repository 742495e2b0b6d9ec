//! Times are epoch milliseconds throughout.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;

/// Whole milliseconds, up to the largest that fits.
pub fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// The time from `earlier` to `later`, or zero.
pub fn between(earlier: i64, later: i64) -> Duration {
    Duration::from_millis(later.saturating_sub(earlier).try_into().unwrap_or(0))
}

/// Rounds, since half of all millisecond times lie just below their value as floats.
pub fn from_seconds(seconds: f64) -> i64 {
    (seconds * 1000.0).round() as i64
}

/// Reads a time in RFC 3339.
pub fn parse(rfc3339: &str) -> Option<i64> {
    rfc3339.parse::<Timestamp>().ok().map(Timestamp::as_millisecond)
}

/// The start of a day such as `2026-12-26`, in UTC.
pub(crate) fn parse_date(date: &str) -> Option<i64> {
    if date.contains('-') { parse(&format!("{date}T00:00:00Z")) } else { None }
}

pub(crate) fn format(time: i64) -> String {
    Timestamp::from_millisecond(time).map_or_else(|_| time.to_string(), |time| time.to_string())
}

/// The time by this machine's clock.
pub fn local_now() -> i64 {
    Timestamp::now().as_millisecond()
}

/// Orders happenings within the process, where two clock readings could be equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LogicalTime(u64);

impl LogicalTime {
    pub fn now() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(1);
        Self(LAST.fetch_add(1, Ordering::SeqCst))
    }
}

/// The monotonic time, which tests can pause. Rules take it as an argument.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// A wait too long for the clock ends in some decades instead.
pub fn later(start: Instant, wait: Duration) -> Instant {
    start + wait.min(Duration::from_secs(1 << 30))
}

/// The time after `wait`, for tokio's timers.
pub fn after(wait: Duration) -> tokio::time::Instant {
    later(now(), wait).into()
}

/// Waits until `time`, or for ever.
pub async fn reached(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}
