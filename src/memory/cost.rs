//! What records take of the byte budget.

use crate::codec::lines::escape_bytes;
use crate::record::RecordBuffer;

/// The bookkeeping of a record in its page and the ledger.
const IN_PAGE: usize = 80;
/// The bookkeeping of a record on its way through the queues and the retries.
const IN_STAGE: usize = 304;

/// What a record takes of `source.max_buffer` until its sink has it.
#[derive(Clone, Copy, Debug)]
pub struct MemoryCost {
    /// What each record takes whatever its size.
    fixed: usize,
    /// The copies of a record's key and data that are made before it is settled.
    copies: usize,
    /// One of the copies is JSON, where a control character takes six bytes.
    counts_escapes: bool,
    /// Larger data is sent in pieces, and so is not copied.
    largest_copied: usize,
}

impl MemoryCost {
    pub(crate) const PAGE_OVERHEAD: usize = 512;
    /// For a shard sink, which takes slices of pages. The stage keeps nothing for each record then.
    pub const BY_SHARD: Self = Self { fixed: IN_PAGE, copies: 0, counts_escapes: false, largest_copied: usize::MAX };
    /// For a keyed sink that makes no copy.
    pub const BY_KEY: Self =
        Self { fixed: IN_PAGE + IN_STAGE, copies: 0, counts_escapes: false, largest_copied: usize::MAX };

    /// For a sink that makes so many copies of a record's key and data.
    #[must_use]
    pub fn with_copies(self, copies: usize) -> Self {
        Self { copies: self.copies + copies, ..self }
    }

    /// For a sink that writes records as JSON. A second copy stands for base64, and for the names of the fields.
    #[must_use]
    pub fn with_json_copy(self) -> Self {
        Self { counts_escapes: true, ..self.with_copies(2) }
    }

    /// Data of more bytes than this is sent in pieces, and so is not copied.
    #[must_use]
    pub fn streaming_above(self, largest_copied: usize) -> Self {
        Self { largest_copied, ..self }
    }

    /// What the copies of `data` take.
    fn copies_of(self, data: &[u8]) -> usize {
        data.len() * self.copies + self.escapes(data)
    }

    fn escapes(self, data: &[u8]) -> usize {
        if self.counts_escapes { escape_bytes(data) } else { 0 }
    }

    /// For records that carry a deserialized `T`, which is taken to hold a copy of the data.
    pub(crate) fn with_value<T>(self) -> Self {
        Self { fixed: self.fixed + 3 * size_of::<T>(), ..self.with_copies(1) }
    }

    pub(crate) fn record(self, sequence: &str, key: Option<&str>, data: &[u8]) -> usize {
        let key = key.unwrap_or_default().as_bytes();
        let data_copies = if data.len() > self.largest_copied { 0 } else { self.copies_of(data) };
        self.fixed + (sequence.len() + key.len()) * (1 + self.copies) + self.escapes(key) + data.len() + data_copies
    }

    pub(crate) fn page(self, records: &RecordBuffer) -> usize {
        let escapes = self.escapes(records.all_data()) + self.escapes(records.all_text().as_bytes());
        let all_copied = records.buffer_bytes() * (1 + self.copies) + escapes;
        let mut spared = 0;
        if records.data_bytes() > self.largest_copied {
            let all_data = records.entries.iter().map(|entry| records.data(entry));
            spared = all_data.filter(|data| data.len() > self.largest_copied).map(|data| self.copies_of(data)).sum();
        }
        Self::PAGE_OVERHEAD + records.len() * self.fixed + all_copied - spared
    }
}
