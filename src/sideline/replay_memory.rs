//! What a replay's records may take, from when their slot is read until they are delivered.
//!
//! A slot's size is known only once it is read, so each read reserves what the recent ones have needed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{Mutex, OwnedSemaphorePermit};

use crate::model::Allowance;

const TOTAL_BYTES: usize = 80 << 20;
/// Enough for a slot of small records.
const LEAST_FOR_READ: usize = 3 << 20;
/// While a slot is read, its data exists as the stored object, as base64 and decoded.
const COPIES_WHILE_READ: usize = 4;
/// A record that is being sent exists in its request as well.
const COPIES_WHILE_SENT: usize = 3;
/// What a restored record takes beside its data.
const RECORD_BYTES: usize = 1024;

pub(super) struct ReplayMemory {
    allowance: Allowance,
    next_read: AtomicUsize,
    /// Reads line up here, so that each is sized only when its turn has come.
    line: Mutex<()>,
}

impl ReplayMemory {
    pub fn new() -> Self {
        Self { allowance: Allowance::new(TOTAL_BYTES), next_read: (TOTAL_BYTES / 2).into(), line: Mutex::new(()) }
    }

    pub async fn reserve_read(&self) -> Option<OwnedSemaphorePermit> {
        let _first_in_line = self.line.lock().await;
        self.allowance.take(self.next_read.load(Relaxed)).await
    }

    /// Cuts `reserved` down to what the slot's records need from now on.
    pub fn keep(&self, mut reserved: OwnedSemaphorePermit, records: usize, data_bytes: usize) -> OwnedSemaphorePermit {
        let needed = (COPIES_WHILE_READ * data_bytes).max(LEAST_FOR_READ);
        self.next_read.store(needed.max(self.next_read.load(Relaxed) / 2), Relaxed);
        reserved.split(records * RECORD_BYTES + COPIES_WHILE_SENT * data_bytes).unwrap_or(reserved)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn reads_at_once(memory: &ReplayMemory) -> usize {
        let reserved: Vec<_> = std::iter::from_fn(|| memory.reserve_read().now_or_never()).collect();
        reserved.len()
    }

    fn read_slot(memory: &ReplayMemory, data_bytes: usize) {
        let reserved = memory.reserve_read().now_or_never().flatten().unwrap();
        drop(memory.keep(reserved, 1, data_bytes));
    }

    #[test]
    fn few_slots_are_read_at_once_until_they_prove_small_and_again_after_a_large_one() {
        let memory = ReplayMemory::new();
        assert_eq!(reads_at_once(&memory), 2);
        (0..4).for_each(|_| read_slot(&memory, 1000));
        assert!(reads_at_once(&memory) >= 24);
        read_slot(&memory, 10 << 20);
        assert_eq!(reads_at_once(&memory), 2);
        read_slot(&memory, 60 << 20);
        assert_eq!(reads_at_once(&memory), 1);
    }
}
