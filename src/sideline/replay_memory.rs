//! What a replay's records may take, from when their slot is read until they are delivered.
//!
//! A slot's size is known only once its read has begun. So many reads run at once, but none past a small limit. A slot
//! that proves larger is read again, with room of its own.

use tokio::sync::OwnedSemaphorePermit;

use crate::memory::Allowance;

/// A slot that was filled with small records is under this size.
pub(super) const SMALL_SLOT_BYTES: usize = 3 << 19;
const ROOM_FOR_SMALL_SLOTS: usize = 48 << 20;
const ROOM_FOR_LARGE_SLOTS: usize = 32 << 20;
/// While a slot is read, its data exists as the stored object and decoded.
const COPIES_WHILE_READ: usize = 2;
/// A record that is being sent exists in its request as well.
const COPIES_WHILE_SENT: usize = 3;
/// What a restored record takes beside its data.
const RECORD_BYTES: usize = 1024;

/// Small slots are read ahead of their turn. If they shared their room with a large one before them, it could never start.
pub(super) struct ReplayMemory {
    small_slots: Allowance,
    large_slots: Allowance,
}

impl ReplayMemory {
    pub fn new() -> Self {
        Self { small_slots: Allowance::new(ROOM_FOR_SMALL_SLOTS), large_slots: Allowance::new(ROOM_FOR_LARGE_SLOTS) }
    }

    pub async fn reserve_small_read(&self) -> Option<OwnedSemaphorePermit> {
        self.small_slots.take(COPIES_WHILE_READ * SMALL_SLOT_BYTES).await
    }

    pub async fn reserve_large_read(&self, slot_bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.large_slots.take(COPIES_WHILE_READ.saturating_mul(slot_bytes)).await
    }
}

/// Cuts `reserved` down to what a slot's records need from now on.
pub(super) fn keep(mut reserved: OwnedSemaphorePermit, records: usize, data_bytes: usize) -> OwnedSemaphorePermit {
    reserved.split(records * RECORD_BYTES + COPIES_WHILE_SENT * data_bytes).unwrap_or(reserved)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_large_slot_is_read_alone_and_waits_for_no_small_one() {
        let memory = ReplayMemory::new();
        let small: Vec<_> = std::iter::from_fn(|| memory.reserve_small_read().now_or_never()).collect();
        assert_eq!(small.len(), 16);
        let large = keep(memory.reserve_large_read(84 << 20).now_or_never().flatten().unwrap(), 1, 63 << 20);
        assert!(memory.reserve_large_read(2 << 20).now_or_never().is_none());
        drop(large);
        assert!(memory.reserve_large_read(2 << 20).now_or_never().is_some());
    }
}
