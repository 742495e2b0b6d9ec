//! What status and metrics read of a running stage.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::util::LastError;

#[derive(Debug, Default)]
pub(crate) struct Stats {
    pub size: AtomicU64,
    pub busy: AtomicU64,
    pub retries: AtomicU64,
    pub parked_records: AtomicU64,
    pub parked_keys: AtomicU64,
    /// Calls of the sink by duration; the last counts those above every bound.
    pub latency_counts: [AtomicU64; Self::LATENCY_BOUNDS.len() + 1],
    pub latency_micros: AtomicU64,
    pub last_error: LastError,
}

impl Stats {
    /// In seconds.
    pub const LATENCY_BOUNDS: [f64; 11] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 10.0];

    pub fn observe(&self, latency: Duration) {
        let bucket = Self::LATENCY_BOUNDS.partition_point(|bound| *bound < latency.as_secs_f64());
        self.latency_counts[bucket].fetch_add(1, Ordering::Relaxed);
        self.latency_micros.fetch_add(latency.as_micros() as u64, Ordering::Relaxed);
    }
}
