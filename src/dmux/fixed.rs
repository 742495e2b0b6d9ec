use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{BatchId, Item, Source};
use crate::util::Result;

/// A fixed list of items in batches, as Trident's `FixedBatchSpout` gives them. Clones share the count of acks.
#[derive(Clone, Debug)]
pub struct FixedBatchSource<T> {
    items: Arc<[T]>,
    max_batch_size: usize,
    cycles: bool,
    acked: Arc<AtomicU64>,
}

impl<T> FixedBatchSource<T> {
    /// Emits `items` once, in batches of `max_batch_size` (at least 1); the last may be shorter.
    pub fn new(max_batch_size: usize, items: impl IntoIterator<Item = T>) -> Self {
        let items = items.into_iter().collect();
        Self { items, max_batch_size: max_batch_size.max(1), cycles: false, acked: Arc::default() }
    }

    /// Starts again after the last item, until the stage is stopped.
    #[must_use]
    pub fn cycle(self, cycles: bool) -> Self {
        Self { cycles, ..self }
    }

    /// The number of batches acknowledged so far.
    pub fn acked(&self) -> u64 {
        self.acked.load(Ordering::Relaxed)
    }
}

impl<T: Item + Clone> Source for FixedBatchSource<T> {
    type Item = T;

    async fn emit_batch(&self, id: BatchId) -> Result<Option<Vec<T>>> {
        let mut batches = self.items.chunks(self.max_batch_size);
        let index = if self.cycles { id % batches.len().max(1) as u64 } else { id };
        Ok(batches.nth(index as usize).map(<[T]>::to_vec))
    }

    fn ack(&self, _id: BatchId) {
        self.acked.fetch_add(1, Ordering::Relaxed);
    }
}
