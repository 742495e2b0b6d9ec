//! How much work an index is. Lag is no part of it, since a failing sink would send indexes round the fleet.

use std::time::{Duration, Instant};

/// Turns a rising total into a rate: the lower of the last two windows, so that one burst moves nothing.
#[derive(Debug)]
pub(crate) struct LoadMeter {
    window: Duration,
    window_began: Instant,
    total_before: u64,
    earlier_rate: Option<u64>,
    /// Weight for each second. None for the first `rebalance_interval`.
    pub load: Option<u64>,
}

impl LoadMeter {
    pub fn new(rebalance_interval: Duration, now: Instant) -> Self {
        Self { window: rebalance_interval / 2, window_began: now, total_before: 0, earlier_rate: None, load: None }
    }

    pub fn read(&mut self, total: u64, now: Instant) {
        let passed = now - self.window_began;
        if passed >= self.window {
            let rate = ((total - self.total_before) as f64 / passed.as_secs_f64()) as u64;
            self.load = self.earlier_rate.replace(rate).map(|earlier| earlier.min(rate));
            self.window_began = now;
            self.total_before = total;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_no_load_and_a_lasting_rise_is() {
        let start = Instant::now();
        let mut meter = LoadMeter::new(Duration::from_secs(20), start);
        let loads = [(5, 1), (10, 90_000), (20, 90_100), (30, 95_100), (40, 100_100)].map(|(seconds, total)| {
            meter.read(total, start + Duration::from_secs(seconds));
            meter.load
        });
        assert_eq!(loads, [None, None, Some(10), Some(10), Some(500)]);
    }
}
