//! One shard's account of what is fetched and what is settled. Only settling moves the position.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::budget::Lease;
use crate::model::{Checkpoint, OffsetRanges, Page, Position};

/// Where a shard stands once all before some point is settled.
#[derive(Debug)]
struct Mark {
    next_offset: u64,
    position: Position,
    whole: bool,
    watermark: i64,
    through: i64,
}

impl Mark {
    fn after(page: &Page, index: usize) -> Self {
        let (record, entry) = (page.record(index), &page.records.entries[index]);
        let (position, whole) = (record.position(), entry.is_last_part);
        Self { next_offset: record.offset() + 1, position, whole, watermark: entry.watermark, through: entry.arrival }
    }

    fn apply(&self, checkpoint: &mut Checkpoint) {
        checkpoint.move_to(self.position.clone(), self.whole);
        (checkpoint.next_offset, checkpoint.through, checkpoint.first) = (self.next_offset, Some(self.through), None);
        checkpoint.watermark = checkpoint.watermark.max(Some(self.watermark).filter(|watermark| *watermark > i64::MIN));
    }
}

#[derive(Debug)]
struct OpenPage {
    page: Arc<Page>,
    is_settled: Vec<bool>,
    unsettled: usize,
    first_unsettled: usize,
    /// The end of this page and of the settled ones behind it, whose memory is already free.
    end: Mark,
    _lease: Lease,
}

#[derive(Debug)]
pub(super) struct Ledger {
    /// Where the shard stood before the first open page.
    base: Checkpoint,
    /// What an earlier run settled past its position. It is skipped as it is fetched again.
    pub restored: OffsetRanges,
    pages: VecDeque<OpenPage>,
    pub next_offset: u64,
    pub is_fetched_to_end: bool,
}

impl Ledger {
    pub fn new(mut base: Checkpoint) -> Self {
        let (restored, next_offset) = (std::mem::take(&mut base.settled), base.next_offset);
        Self { is_fetched_to_end: base.ended, base, restored, pages: VecDeque::new(), next_offset }
    }

    /// Takes the next page, which is not empty. Its dropped records are settled from the start.
    pub fn open(&mut self, page: Arc<Page>, lease: Lease) {
        let is_settled: Vec<bool> = page.records.entries.iter().map(|entry| entry.is_dropped).collect();
        let (unsettled, end) =
            (is_settled.iter().filter(|settled| !**settled).count(), Mark::after(&page, is_settled.len() - 1));
        self.next_offset = end.next_offset;
        self.pages.push_back(OpenPage { page, is_settled, unsettled, first_unsettled: 0, end, _lease: lease });
        self.advance(self.pages.len() - 1);
    }

    /// A read found nothing that arrived before `through`.
    pub fn note_quiet(&mut self, through: i64) {
        match self.pages.back_mut() {
            Some(last) => last.end.through = last.end.through.max(through),
            None => self.base.through = self.base.through.max(Some(through)),
        }
    }

    /// Settles records of `page`, and gives how many of them lie at or before `watermark`. A second ack counts for nothing.
    pub fn settle(&mut self, page: &Arc<Page>, indexes: impl Iterator<Item = usize>, watermark: i64) -> u64 {
        let place = self.pages.partition_point(|open| open.page.first_offset < page.first_offset);
        let Some(open) = self.pages.get_mut(place).filter(|open| Arc::ptr_eq(&open.page, page)) else { return 0 };
        let mut late = 0;
        for index in indexes {
            if !std::mem::replace(&mut open.is_settled[index], true) {
                open.unsettled -= 1;
                late += u64::from(page.records.entries[index].timestamp <= watermark);
            }
        }
        self.advance(place);
        late
    }

    fn advance(&mut self, place: usize) {
        let open = &mut self.pages[place];
        if open.unsettled > 0 {
            open.first_unsettled +=
                open.is_settled[open.first_unsettled..].iter().take_while(|settled| **settled).count();
        } else if let Some(closed) = self.pages.remove(place) {
            match place.checked_sub(1) {
                Some(before) => self.pages[before].end = closed.end,
                None => closed.end.apply(&mut self.base),
            }
        }
    }

    pub fn is_settled(&self, offset: u64) -> bool {
        let place = self.pages.partition_point(|open| open.page.offsets().end <= offset);
        let open = self.pages.get(place).filter(|open| open.page.first_offset <= offset);
        open.is_none_or(|open| open.is_settled[(offset - open.page.first_offset) as usize])
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    pub fn is_ended(&self) -> bool {
        self.is_fetched_to_end && self.is_empty()
    }

    /// When the oldest unsettled record arrived.
    pub fn oldest_unsettled(&self) -> Option<i64> {
        self.pages.front().map(|open| open.page.records.entries[open.first_unsettled].arrival)
    }

    pub fn watermark(&self) -> Option<i64> {
        let within = self.pages.front().and_then(|open| open.page.records.entries[..open.first_unsettled].last());
        self.base.watermark.max(within.map(|entry| entry.watermark).filter(|watermark| *watermark > i64::MIN))
    }

    pub fn has_position(&self) -> bool {
        self.base.sequence.is_some()
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.base.clone();
        checkpoint.ended = self.is_ended();
        if let Some(open) = self.pages.front() {
            match open.first_unsettled.checked_sub(1) {
                Some(last) => Mark::after(&open.page, last).apply(&mut checkpoint),
                None if checkpoint.sequence.is_none() => checkpoint.first = Some(open.page.record(0).position()),
                None => {}
            }
            checkpoint.through = self.oldest_unsettled();
        }
        for open in &self.pages {
            for (offset, _) in open.page.offsets().zip(&open.is_settled).filter(|(_, settled)| **settled) {
                checkpoint.settled.push(offset.max(checkpoint.next_offset)..offset + 1);
            }
            checkpoint.settled.push(open.page.offsets().end..open.end.next_offset);
        }
        if !checkpoint.ended {
            self.restored.within(self.next_offset..u64::MAX).for_each(|range| checkpoint.settled.push(range));
        }
        checkpoint
    }

    /// The places in the next page, of `length` records, that an earlier run settled.
    pub fn restored_in_next(&self, length: usize) -> Vec<Range<usize>> {
        let (first, index) = (self.next_offset, |offset: u64| (offset - self.next_offset) as usize);
        self.restored.within(first..first + length as u64).map(|range| index(range.start)..index(range.end)).collect()
    }
}
