//! How many keys a replay holds at once. Each renews its claim every second, and too many would swamp a slow store.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

const FIRST_LIMIT: usize = 8;
/// A claim is lost if a renewal takes about 3 s.
const QUICK_CLAIM: Duration = Duration::from_millis(500);
const SLOW_CLAIM: Duration = Duration::from_secs(1);

pub(super) struct KeyLimit {
    permits: Semaphore,
    limit: AtomicUsize,
    most: usize,
}

impl KeyLimit {
    pub fn up_to(most: usize) -> Self {
        let limit = most.min(FIRST_LIMIT);
        Self { permits: Semaphore::new(limit), limit: limit.into(), most }
    }

    pub async fn acquire(&self) -> SemaphorePermit<'_> {
        self.permits.acquire().await.expect("it is never closed")
    }

    /// Lets one more key in after a quick claim, and one less after a slow one. Keep what it gives until the key is done.
    pub fn adapt<'a>(&self, permit: SemaphorePermit<'a>, claim_time: Duration) -> Turn<'a> {
        let change = |step: fn(usize, usize) -> Option<usize>| {
            self.limit.fetch_update(Relaxed, Relaxed, |limit| step(limit, self.most)).is_ok()
        };
        if claim_time < QUICK_CLAIM && change(|limit, most| (limit < most).then_some(limit + 1)) {
            self.permits.add_permits(1);
        }
        let is_last = claim_time > SLOW_CLAIM && change(|limit, _| (limit > 2).then_some(limit - 1));
        Turn { permit: Some(permit), is_last }
    }
}

pub(super) struct Turn<'a> {
    permit: Option<SemaphorePermit<'a>>,
    /// No other key takes its place.
    is_last: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(permit) = self.permit.take_if(|_| self.is_last) {
            permit.forget();
        }
    }
}
