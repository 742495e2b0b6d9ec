//! `dmux.rate_limit`: a bucket that holds one second's records.

use std::time::{Duration, Instant};

/// Invariant: over any span of time, the calls that it lets start carry at most the span's records and one second's more.
#[derive(Debug)]
pub(crate) struct RateLimit {
    per_second: f64,
    /// No call carries more, and none starts with less in the bucket. So a retry fits whenever a new batch does.
    largest_call: usize,
    available: f64,
    counted_at: Option<Instant>,
}

/// Half the bucket, so that it does not overflow while a call waits for its timer.
pub(super) fn largest_call(per_second: f64) -> usize {
    ((per_second / 2.0) as usize).max(1)
}

impl RateLimit {
    pub fn new(per_second: f64, batch_size: usize) -> Self {
        let largest_call = largest_call(per_second).min(batch_size);
        Self { per_second, largest_call, available: per_second.max(1.0), counted_at: None }
    }

    fn available_at(&self, now: Instant) -> f64 {
        let passed = self.counted_at.map_or(Duration::ZERO, |counted| now - counted);
        (self.available + passed.as_secs_f64() * self.per_second).min(self.per_second.max(1.0))
    }

    /// When the next call may start, unless it may now.
    pub fn closed_until(&self, now: Instant) -> Option<Instant> {
        let missing = self.largest_call as f64 - self.available_at(now);
        (missing > 0.0).then(|| now + Duration::from_secs_f64(missing / self.per_second) + Duration::from_micros(1))
    }

    pub fn spend(&mut self, records: usize, now: Instant) {
        self.available = self.available_at(now) - records as f64;
        self.counted_at = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_span_exceeds_the_rate_by_more_than_a_second_and_a_backlog_gets_all_of_it() {
        for rate in [0.5, 1.0, 7.0, 200.0, 50_000.0] {
            let mut limit = RateLimit::new(rate, 100);
            let start = Instant::now();
            let mut now = start;
            let mut sent = 0;
            limit.spend(0, now);
            now += Duration::from_secs(30);
            let rested = now;
            while now - rested < Duration::from_secs(20) {
                now = limit.closed_until(now).unwrap_or(now);
                assert_eq!(limit.closed_until(now), None);
                limit.spend(limit.largest_call, now);
                sent += limit.largest_call;
                assert!(sent as f64 <= rate * (now - rested).as_secs_f64() + rate.max(1.0) + 1e-6, "{rate}");
            }
            assert!(sent as f64 >= rate * 20.0, "{rate}");
        }
    }
}
