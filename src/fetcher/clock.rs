use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::fetcher::subtask::ownership::Now;
use crate::util::time::{self, LogicalTime};

const LARGEST_DELAY_MS: i64 = 60_000;

/// The stream service's time. Subtasks compare their readings, and a local clock may be wrong.
#[derive(Clone, Debug)]
pub(crate) struct Clock(Arc<Mutex<Reading>>);

#[derive(Clone, Copy, Debug)]
struct Reading {
    service_time: i64,
    taken_at: Instant,
}

impl Clock {
    pub fn new(service_time: i64) -> Self {
        Self(Arc::new(Mutex::new(Reading { service_time, taken_at: time::now() })))
    }

    pub fn now(&self) -> i64 {
        let Reading { service_time, taken_at } = *self.0.lock();
        service_time.saturating_add(time::millis(time::now() - taken_at))
    }

    pub fn for_rules(&self) -> Now {
        Now { service: self.now(), monotonic: time::now(), logical: LogicalTime::now() }
    }

    /// Readings are rounded down and arrive late, so the highest is the best, unless it has drifted far ahead.
    pub fn observe(&self, service_time: i64) {
        if !(0..=LARGEST_DELAY_MS).contains(&self.now().saturating_sub(service_time)) {
            *self.0.lock() = Reading { service_time, taken_at: time::now() };
        }
    }
}
