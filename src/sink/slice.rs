//! The records of one call of a shard sink.

use std::ops::Range;
use std::sync::Arc;

use crate::fetcher::{AckToken, ShardHandle};
use crate::record::{Page, RawRecord, Shard};

/// What a record's line takes beside its data.
const LINE_BYTES: usize = 200;

/// Neighbouring records of one shard. A clone is cheap, but keeps the memory of their whole page.
#[derive(Clone, Debug)]
pub struct Slice {
    pub(super) page: Arc<Page>,
    /// Never empty.
    pub(super) indexes: Range<usize>,
    /// The records that the sink is not given, since it or the sideline has them. In ascending order.
    pub(super) skipped: Vec<usize>,
}

impl Slice {
    pub(super) fn new(page: Arc<Page>, indexes: Range<usize>) -> Self {
        Self { page, indexes, skipped: Vec::new() }
    }

    /// Cuts a page into slices of about `most_bytes`, with at most `most_records`.
    pub(super) fn cut(page: &Arc<Page>, most_bytes: usize, most_records: usize) -> Vec<Self> {
        let mut slices = Vec::new();
        let mut start = 0;
        let mut bytes = 0;
        for (index, entry) in page.records.entries.iter().enumerate() {
            bytes += LINE_BYTES + page.records.data(entry).len();
            let end = index + 1;
            if bytes >= most_bytes || end - start >= most_records || end == page.records.len() {
                slices.push(Self::new(page.clone(), start..end));
                start = end;
                bytes = 0;
            }
        }
        slices
    }

    /// The shard that the records are of.
    pub fn shard(&self) -> &Shard {
        &self.page.session.shard
    }

    /// The records to deliver, in order. There may be none, if all are filtered out or parked.
    pub fn records(&self) -> impl Iterator<Item = RawRecord<'_>> {
        let records = self.indexes.clone().map(|index| self.page.record(index));
        records.filter(|record| !record.entry().is_dropped && self.skipped.binary_search(&record.index).is_err())
    }

    /// The record with this [offset](RawRecord::offset).
    ///
    /// # Panics
    ///
    /// May panic unless one of [`records`](Self::records) has it.
    #[inline]
    pub fn record_at(&self, offset: u64) -> RawRecord<'_> {
        self.page.record((offset - self.page.first_offset) as usize)
    }

    /// Acknowledging through it settles the whole slice. It holds no memory, so a sink may keep it.
    pub fn end(&self) -> AckToken {
        AckToken::after(self.page.record(self.indexes.end - 1))
    }

    /// Whether these are known to be the last records of `shard`. Its end may also show only after them.
    pub fn is_end_of(&self, shard: &ShardHandle) -> bool {
        shard.read(|state| state.ledger.is_fetched_to_end && state.ledger.next_offset() == self.next_offset())
            == Some(true)
    }

    /// The part up to the record after the first `count`, and the rest if that has any record.
    pub(super) fn split_after(&self, count: usize) -> (Self, Option<Self>) {
        let Some(next) = self.records().nth(count) else { return (self.clone(), None) };
        let first = Self { indexes: self.indexes.start..next.index, ..self.clone() };
        (first, Some(Self { indexes: next.index..self.indexes.end, ..self.clone() }))
    }

    pub(super) fn next_offset(&self) -> u64 {
        self.page.first_offset + self.indexes.end as u64
    }

    pub(super) fn skip(&mut self, indexes: impl IntoIterator<Item = usize>) {
        self.skipped.extend(indexes);
        self.skipped.sort_unstable();
    }
}
