//! When to poll a shard, and for how many records.

use std::time::{Duration, Instant};

/// What a shard gives to all its polling consumers together.
const BYTES_PER_SECOND: f64 = 2.0 * 1024.0 * 1024.0;
/// Whoever polls faster than the service's five calls a second is not reading the service.
const QUOTA_INTERVAL: Duration = Duration::from_millis(200);
const SMALLEST_SHARE: f64 = 1.0 / 32.0;
const RECOVERY_PER_POLL: f64 = 0.02;
/// The part of the shard's bytes that a throttled reader leaves to its neighbours, at the most.
const BYTES_LEFT_TO_OTHERS: f64 = 0.25;
/// One poll makes up for no more time than this, which keeps it under the service's 10 MiB.
const LONGEST_ARREARS: Duration = Duration::from_secs(4);
/// The time between polls that cross empty pages on their way to a table's records.
const CROSSING_GAP: Duration = Duration::from_millis(50);

/// Shards that open together make their first reads this far apart, so that their polls do not all come at once.
const STAGGER: Duration = Duration::from_millis(2);
/// Waking up costs about as much as an empty poll. So where shards are many, this many poll together.
const GROUP: usize = 32;
/// A timer fires up to 1 ms late.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// When the shard at `place`, of `count` that open together, makes its first read.
pub(crate) fn first_delay(interval: Duration, place: usize, count: usize) -> Duration {
    let stagger = interval / count.max(1) as u32;
    if stagger >= STAGGER { STAGGER * place as u32 } else { stagger * (place - place % GROUP) as u32 }
}

/// A shard meters calls and bytes, and a refusal does not say which ran out. A throttled reader therefore calls less
/// often, and asks each time for the bytes of all the time since its last success. Smaller polls would fall behind
/// where only the calls are scarce.
#[derive(Debug)]
pub(crate) struct Pacer {
    interval: Duration,
    max_records: usize,
    /// Halved by throttling and regained slowly, which leaves a neighbouring consumer its part.
    share: f64,
    record_bytes: Option<f64>,
    last_success: Option<Instant>,
}

impl Pacer {
    pub fn new(interval: Duration, max_records: usize) -> Self {
        Self { interval, max_records, share: 1.0, record_bytes: None, last_success: None }
    }

    /// From the start of one poll to the start of the next.
    pub fn gap(&self) -> Duration {
        self.interval.saturating_add(self.interval.min(Duration::from_secs(1)).mul_f64(2.0 * (1.0 - self.share)))
    }

    /// A poll that starts so late still counts from when it was due. Then delays do not add up, and a group stays together.
    pub fn slack(&self) -> Duration {
        (self.interval.saturating_sub(QUOTA_INTERVAL) / 5).clamp(TIMER_SLACK, 5 * TIMER_SLACK)
    }

    /// The gap after an empty page that may precede records.
    pub fn crossing_gap(&self) -> Duration {
        if self.is_throttled() { self.gap() } else { self.interval.min(CROSSING_GAP) }
    }

    fn is_throttled(&self) -> bool {
        self.share < 1.0
    }

    pub fn limit(&self, now: Instant) -> usize {
        let is_metered = self.interval >= QUOTA_INTERVAL || self.is_throttled();
        let records = match self.record_bytes {
            None => self.max_records as f64 * self.share,
            Some(size) if is_metered => self.allowed_bytes(now) / size,
            Some(_) => f64::MAX,
        };
        (records.ceil() as usize).clamp(1, self.max_records)
    }

    fn allowed_bytes(&self, now: Instant) -> f64 {
        let arrears = match self.last_success {
            Some(last) if self.is_throttled() => now - last,
            _ => Duration::ZERO,
        };
        let covered = arrears.min(LONGEST_ARREARS).max(self.interval).max(QUOTA_INTERVAL);
        BYTES_PER_SECOND * covered.as_secs_f64() * (1.0 - BYTES_LEFT_TO_OTHERS * (1.0 - self.share))
    }

    pub fn succeeded(&mut self, records: usize, bytes: usize, now: Instant) {
        self.share = (self.share + RECOVERY_PER_POLL).min(1.0);
        self.last_success = Some(now);
        if records > 0 {
            self.record_bytes = Some((bytes as f64 / records as f64).max(1.0));
        }
    }

    pub fn throttled(&mut self) {
        self.share = (self.share / 2.0).max(SMALLEST_SHARE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_gets_one_call_a_second_still_gets_three_quarters_of_the_bytes() {
        let mut pacer = Pacer::new(Duration::from_millis(250), 10_000);
        let start = Instant::now();
        pacer.succeeded(1, 1024, start);
        for second in 1..60 {
            pacer.throttled();
            pacer.throttled();
            let now = start + Duration::from_secs(second);
            let limit = pacer.limit(now);
            assert!((1536..2048).contains(&limit), "{limit} KiB in second {second}");
            pacer.succeeded(limit, limit * 1024, now);
        }
        assert!(pacer.limit(start + Duration::from_hours(1)) < 10 * 1024);
    }
}
