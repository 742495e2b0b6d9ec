//! Memory for short-lived copies, beside the byte budget.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Invariant: the copies that are made under its permits take at most its bytes, or there is only one.
#[derive(Clone, Debug)]
pub(crate) struct Allowance {
    free: Arc<Semaphore>,
    total: usize,
}

impl Allowance {
    pub fn new(total: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(total)), total }
    }

    /// Waits for room. The bytes come back when the permit is dropped.
    pub async fn take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().acquire_many_owned(bytes.min(self.total).try_into().ok()?).await.ok()
    }
}
