//! Counts a shard's pages that wait to be taken. Reading far ahead of them would only fill memory and cool the caches.

use std::sync::Arc;

use crate::model::Watched;

const MOST_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub(super) struct ReadAhead(Arc<Watched<usize>>);

impl ReadAhead {
    pub fn add(&self, bytes: usize) -> Queued {
        self.0.update(|queued| *queued += bytes);
        Queued(self.clone(), bytes)
    }

    pub fn is_full(&self) -> bool {
        self.0.read(|queued| *queued >= MOST_BYTES)
    }

    pub async fn room(self) {
        self.0.until(|queued| (*queued < MOST_BYTES).then_some(())).await;
    }
}

/// One page's bytes, counted until it is dropped.
#[derive(Debug)]
pub(in crate::fetcher) struct Queued(ReadAhead, usize);

impl Drop for Queued {
    fn drop(&mut self) {
        self.0.0.update(|queued| *queued -= self.1);
    }
}
