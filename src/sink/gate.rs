//! What a call of a shard sink or a transactional sink waits for: a free worker, the rate limit, and leave to deliver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::dmux::{DmuxSettings, Failure, RateLimit, Stats};
use crate::fetcher::Control;
use crate::util::{WarningLimit, time};

pub(super) struct DeliveryGate {
    pub control: Control,
    pub stats: Arc<Stats>,
    /// The most records in one call that the rate limit allows.
    pub largest_call: usize,
    workers: Semaphore,
    /// Workers that a resize has taken away while they were busy.
    retiring: Mutex<usize>,
    rate: Option<tokio::sync::Mutex<RateLimit>>,
    warnings: WarningLimit,
}

/// One worker, busy until this is dropped.
pub(super) struct Worker<'a> {
    gate: &'a DeliveryGate,
    permit: Option<SemaphorePermit<'a>>,
    began: Instant,
}

impl DeliveryGate {
    pub fn new(settings: &DmuxSettings, control: Control) -> Self {
        let stats = Arc::<Stats>::default();
        stats.size.store(settings.size as u64, Relaxed);
        Self {
            control,
            stats,
            largest_call: settings.largest_call(),
            workers: Semaphore::new(settings.size),
            retiring: Mutex::new(0),
            rate: settings.rate_limit.map(|rate| RateLimit::new(rate, usize::MAX).into()),
            warnings: WarningLimit::default(),
        }
    }

    /// Waits until a call with so many records may start. Callers are served in turn.
    pub async fn enter(&self, records: usize) -> Worker<'_> {
        self.control.delivery_allowed().await;
        let permit = self.workers.acquire().await.expect("the semaphore is never closed");
        match &self.rate {
            Some(rate) if records > 0 => {
                let mut rate = rate.lock().await;
                while let Some(until) = rate.closed_until(time::now()) {
                    time::reached(Some(until)).await;
                }
                self.control.delivery_allowed().await;
                rate.spend(records, time::now());
            }
            _ => self.control.delivery_allowed().await,
        }
        self.stats.busy.fetch_add(1, Relaxed);
        Worker { gate: self, permit: Some(permit), began: time::now() }
    }

    pub fn has_rate_limit(&self) -> bool {
        self.rate.is_some()
    }

    pub fn resize(&self, size: usize) {
        let mut retiring = self.retiring.lock();
        let old_size = self.stats.size.swap(size as u64, Relaxed) as usize;
        tracing::info!("resizing from {old_size} to {size} workers");
        if size >= old_size {
            let staying = (size - old_size).min(*retiring);
            *retiring -= staying;
            self.workers.add_permits(size - old_size - staying);
        } else {
            *retiring += old_size - size - self.workers.forget_permits(old_size - size);
        }
    }

    /// Logs and counts a failure that is tried again, and gives its words for `status`.
    pub fn note_retry(&self, failure: &Failure, subject: impl std::fmt::Display) -> String {
        let problem = format!("sink failing with {failure} on {subject}");
        self.warnings.warn(format_args!("{problem}; trying again"));
        self.stats.last_error.set(problem);
        self.stats.retries.fetch_add(1, Relaxed);
        format!("sink failing with {failure}")
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        self.gate.stats.observe(time::now() - self.began);
        self.gate.stats.busy.fetch_sub(1, Relaxed);
        let mut retiring = self.gate.retiring.lock();
        if *retiring > 0
            && let Some(permit) = self.permit.take()
        {
            *retiring -= 1;
            permit.forget();
        }
    }
}
