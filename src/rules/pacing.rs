//! When to poll a shard, and for how many records.

use std::time::Duration;

/// What a shard gives to all its polling consumers together.
const BYTES_PER_SECOND: f64 = 2.0 * 1024.0 * 1024.0;
/// Whoever polls faster than the service's five calls a second is not reading the service.
const QUOTA_INTERVAL: Duration = Duration::from_millis(200);
const SMALLEST_SHARE: f64 = 1.0 / 32.0;
const RECOVERY_PER_POLL: f64 = 0.02;

#[derive(Debug)]
pub(crate) struct Pacer {
    interval: Duration,
    max_records: usize,
    /// Halved by throttling and regained slowly, which leaves a neighbouring consumer its part.
    share: f64,
    record_bytes: Option<f64>,
}

impl Pacer {
    pub fn new(interval: Duration, max_records: usize) -> Self {
        Self { interval, max_records, share: 1.0, record_bytes: None }
    }

    /// From the start of one poll to the start of the next.
    pub fn gap(&self) -> Duration {
        self.interval.saturating_add(self.interval.min(Duration::from_secs(1)).mul_f64(2.0 * (1.0 - self.share)))
    }

    pub fn limit(&self) -> usize {
        let is_metered = self.interval >= QUOTA_INTERVAL || self.share < 1.0;
        let bytes = BYTES_PER_SECOND * self.interval.max(QUOTA_INTERVAL).as_secs_f64();
        let within_quota = self.record_bytes.filter(|_| is_metered).map_or(f64::MAX, |size| bytes / size);
        ((within_quota.min(self.max_records as f64) * self.share).ceil() as usize).max(1)
    }

    pub fn succeeded(&mut self, records: usize, bytes: usize) {
        self.share = (self.share + RECOVERY_PER_POLL).min(1.0);
        if records > 0 {
            self.record_bytes = Some((bytes as f64 / records as f64).max(1.0));
        }
    }

    pub fn throttled(&mut self) {
        self.share = (self.share / 2.0).max(SMALLEST_SHARE);
    }
}
