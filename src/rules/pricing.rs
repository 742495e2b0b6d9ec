//! What records take of the byte budget.

use crate::model::RecordBuffer;

/// The bookkeeping of a record in its page and the ledger.
const IN_PAGE: usize = 80;
/// The bookkeeping of a record on its way through the gate, the queues and the retries.
const IN_STAGE: usize = 304;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pricing {
    /// What each record takes whatever its size.
    fixed: usize,
    /// The copies of a record's key and data that are made before it is settled.
    copies: usize,
}

impl Pricing {
    pub const PAGE_OVERHEAD: usize = 512;
    /// For a shard sink, which takes slices of pages. The stage keeps nothing for each record then.
    pub const BY_SHARD: Self = Self { fixed: IN_PAGE, copies: 0 };
    /// For a keyed sink that makes no copy.
    pub const BY_KEY: Self = Self { fixed: IN_PAGE + IN_STAGE, copies: 0 };

    pub fn with_copies(self, copies: usize) -> Self {
        Self { copies: self.copies + copies, ..self }
    }

    /// For records that carry a deserialized `T`, which is taken to hold a copy of the data.
    pub fn with_value<T>(self) -> Self {
        Self { fixed: self.fixed + 3 * size_of::<T>(), ..self.with_copies(1) }
    }

    pub fn record(self, text_bytes: usize, data: &[u8]) -> usize {
        self.fixed + (text_bytes + data.len()) * (1 + self.copies)
    }

    pub fn page(self, records: &RecordBuffer) -> usize {
        Self::PAGE_OVERHEAD + records.len() * self.fixed + records.buffer_bytes() * (1 + self.copies)
    }
}
