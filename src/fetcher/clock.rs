use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::time;

/// The stream service's time. Subtasks compare their readings, and a local clock may be wrong.
#[derive(Debug)]
pub(crate) struct Clock(Mutex<(Instant, i64)>);

impl Clock {
    pub fn new(service_time: i64) -> Self {
        Self(Mutex::new((Instant::now(), service_time)))
    }

    pub fn now(&self) -> i64 {
        let (read_at, reading) = *self.0.lock();
        reading.saturating_add(time::millis(read_at.elapsed()))
    }

    /// Readings are rounded down and arrive late, so the highest is the best, unless it has drifted far ahead.
    pub fn observe(&self, service_time: i64) {
        const LARGEST_DELAY_MS: i64 = 60_000;
        if !(0..=LARGEST_DELAY_MS).contains(&self.now().saturating_sub(service_time)) {
            *self.0.lock() = (Instant::now(), service_time);
        }
    }
}
