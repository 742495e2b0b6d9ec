//! One shard's account of its records. A record is *fetched*, then *accepted*, then *settled*.
//!
//! Once it is accepted, the sink has it and its memory is free. Once it is settled, the position may pass it. A keyed sink
//! settles records as it takes them, in any order. A shard sink takes them in order, and settles them then or later.
//! Memory is freed by the page.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::memory::{Memory, MemoryCost};
use crate::record::{Checkpoint, OffsetRanges, Page, Position, RawRecord};

/// Where a shard stands once a record and all before it are settled. It holds no page.
#[derive(Clone, Debug)]
pub struct AckToken {
    next_offset: u64,
    position: Position,
    whole: bool,
    watermark: Option<i64>,
    /// No later record arrived before this.
    through: Option<i64>,
    /// Only the position is exact: `next_offset` may be too high, and `through` too early.
    is_estimated: bool,
}

impl AckToken {
    /// Acknowledging through it settles `record` and all before it.
    pub fn after(record: RawRecord<'_>) -> Self {
        let entry = record.entry();
        Self {
            next_offset: record.offset() + 1,
            position: record.position(),
            whole: entry.is_last_part,
            watermark: entry.watermark,
            through: Some(entry.arrival),
            is_estimated: false,
        }
    }

    pub(crate) fn position(&self) -> &Position {
        &self.position
    }

    /// For a record that was accepted long ago, and is known only by its position between two exact tokens.
    pub(crate) fn estimated(position: Position, earlier: Option<&Self>, later: &Self) -> Self {
        Self {
            next_offset: later.next_offset - 1,
            position,
            whole: false,
            watermark: earlier.and_then(|earlier| earlier.watermark),
            through: earlier.and_then(|earlier| earlier.through),
            is_estimated: true,
        }
    }

    pub(crate) fn apply(&self, checkpoint: &mut Checkpoint) {
        checkpoint.move_to(self.position.clone(), self.whole);
        checkpoint.next_offset = self.next_offset;
        checkpoint.through = self.through.or(checkpoint.through);
        checkpoint.first = None;
        checkpoint.watermark = checkpoint.watermark.max(self.watermark);
    }
}

/// A page with a record that is not accepted yet.
#[derive(Debug)]
struct OpenPage<M> {
    page: Arc<Page>,
    is_settled: Vec<bool>,
    unsettled: usize,
    first_unsettled: usize,
    /// The end of this page and of the settled records behind it, whose memory is already free.
    end: AckToken,
    memory: M,
}

impl<M> OpenPage<M> {
    /// Dropped records are settled from the start.
    fn new(page: Arc<Page>, end: AckToken, memory: M) -> Self {
        let is_settled: Vec<_> = page.records.entries.iter().map(|entry| entry.is_dropped).collect();
        let unsettled = is_settled.iter().filter(|settled| !**settled).count();
        Self { page, is_settled, unsettled, first_unsettled: 0, end, memory }
    }

    /// Gives how many of the newly settled records lie at or before `watermark`.
    fn settle(&mut self, indexes: impl Iterator<Item = usize>, watermark: Option<i64>) -> u64 {
        let mut late = 0;
        for index in indexes {
            if !std::mem::replace(&mut self.is_settled[index], true) {
                self.unsettled -= 1;
                late += u64::from(Some(self.page.records.entries[index].timestamp) <= watermark);
            }
        }
        late
    }

    /// The runs of neighbouring records that are settled, or of those that are not.
    fn runs(&self, is_settled: bool) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        self.is_settled.chunk_by(bool::eq).filter_map(move |run| {
            start += run.len();
            (run[0] == is_settled).then(|| start - run.len()..start)
        })
    }
}

/// The pages that a shard sink has accepted whole, and not yet settled.
#[derive(Debug)]
struct Accepted {
    /// The offset after the last record that the sink must settle.
    owed_until: u64,
    /// None of these records arrived earlier.
    oldest_arrival: i64,
    /// The offset of the position may be too high, so no settled range may be stored with it.
    is_offset_estimated: bool,
    /// As [`OpenPage::end`].
    end: AckToken,
}

/// Invariant: the checkpoint's position and settled ranges name settled records only, and the position is the last
/// record up to which all are settled. In the shard's order come `base`, `accepted` and `pages`.
#[derive(Debug)]
pub(crate) struct Ledger<M> {
    base: Checkpoint,
    accepted: Option<Accepted>,
    pages: VecDeque<OpenPage<M>>,
    /// What an earlier run settled past its position. It is dropped as it is fetched again.
    restored: OffsetRanges,
    next_offset: u64,
    pub is_fetched_to_end: bool,
}

impl<M: Memory> Ledger<M> {
    pub fn new(mut base: Checkpoint) -> Self {
        Self {
            restored: std::mem::take(&mut base.settled),
            next_offset: base.next_offset,
            is_fetched_to_end: base.ended,
            accepted: None,
            pages: VecDeque::new(),
            base,
        }
    }

    /// The offset of the next record to be fetched.
    pub fn next_offset(&self) -> u64 {
        self.next_offset
    }

    /// The places in the next page, of `length` records, that an earlier run settled.
    pub fn restored_in_next(&self, length: usize) -> Vec<Range<usize>> {
        let index = |offset: u64| (offset - self.next_offset) as usize;
        let offsets = self.next_offset..self.next_offset + length as u64;
        self.restored.within(offsets).map(|range| index(range.start)..index(range.end)).collect()
    }

    /// The records that the restored ranges counted from have expired, so the ranges would now mean other records.
    pub fn forget_restored(&mut self) {
        self.restored = OffsetRanges::default();
    }

    /// Takes the next page, which is not empty.
    pub fn fetched(&mut self, page: Arc<Page>, memory: M) {
        if !self.has_position() && self.is_empty() {
            self.base.first = Some(page.record(0).position());
        }
        let end = AckToken::after(page.record(page.records.len() - 1));
        self.next_offset = end.next_offset;
        self.pages.push_back(OpenPage::new(page, end, memory));
        self.advance(self.pages.len() - 1);
    }

    /// A read found nothing that arrived before `through`.
    pub fn note_quiet(&mut self, through: i64) {
        let last_page = self.pages.back_mut().map(|last| &mut last.end);
        match last_page.or(self.accepted.as_mut().map(|accepted| &mut accepted.end)) {
            Some(end) => end.through = end.through.max(Some(through)),
            None => self.base.through = self.base.through.max(Some(through)),
        }
    }

    fn place_of(&self, offset: u64) -> Option<usize> {
        let place = self.pages.partition_point(|open| open.page.offsets().end <= offset);
        self.pages.get(place).filter(|open| open.page.first_offset <= offset).map(|_| place)
    }

    /// Settles records of `page`. Gives how many lie at or before `watermark`; a second time they count for nothing.
    pub fn settle(&mut self, page: &Arc<Page>, indexes: impl Iterator<Item = usize>, watermark: Option<i64>) -> u64 {
        let place = self.place_of(page.first_offset).filter(|place| Arc::ptr_eq(&self.pages[*place].page, page));
        let Some(place) = place else { return 0 };
        let late = self.pages[place].settle(indexes, watermark);
        self.advance(place);
        late
    }

    /// A shard sink has accepted all before `next_offset`. Frees those pages, and counts late records as `settle` does.
    pub fn accept_until(&mut self, next_offset: u64, watermark: Option<i64>) -> u64 {
        let mut late = 0;
        while let Some(mut open) = self.pages.pop_front_if(|open| open.page.offsets().end <= next_offset) {
            let owed = open.runs(false).last().map_or(0, |run| run.end);
            let arrival = open.page.record(open.first_unsettled).arrival();
            if let Some(last_settled) = open.first_unsettled.checked_sub(1)
                && self.accepted.is_none()
            {
                AckToken::after(open.page.record(last_settled)).apply(&mut self.base);
            }
            late += open.settle(0..owed, watermark);
            let oldest_arrival = self.accepted.as_ref().map_or(arrival, |earlier| earlier.oldest_arrival);
            let is_offset_estimated = self.accepted.as_ref().is_some_and(|earlier| earlier.is_offset_estimated);
            self.accepted = Some(Accepted {
                owed_until: open.page.first_offset + owed as u64,
                oldest_arrival,
                is_offset_estimated,
                end: open.end,
            });
        }
        late
    }

    /// A shard sink has settled all up to `token`. Counts late records as `settle` does.
    pub fn ack_through(&mut self, token: &AckToken, watermark: Option<i64>) -> u64 {
        if let Some(accepted) =
            self.accepted.take_if(|accepted| accepted.owed_until <= token.next_offset && !token.is_estimated)
        {
            accepted.end.apply(&mut self.base);
        }
        if let Some(accepted) = &mut self.accepted {
            if Some(&token.position) > self.base.position().as_ref() {
                token.apply(&mut self.base);
                accepted.oldest_arrival = token.through.unwrap_or(accepted.oldest_arrival);
                accepted.is_offset_estimated = token.is_estimated;
            }
            return 0;
        }
        if token.is_estimated {
            return 0;
        }
        let mut late = 0;
        // The first page may lie past `token`, or be settled up to it already.
        while let Some(open) = self.pages.front_mut()
            && open.page.first_offset + (open.first_unsettled as u64) < token.next_offset
        {
            let end = token.next_offset.min(open.page.offsets().end) - open.page.first_offset;
            late += open.settle(open.first_unsettled..end as usize, watermark);
            self.advance(0);
        }
        late
    }

    /// What is settled now builds on this position in the destination.
    pub fn note_committed(&mut self, digest: Arc<str>) {
        self.base.committed = Some(digest);
    }

    /// Frees the page at `place` if all of it is settled.
    fn advance(&mut self, place: usize) {
        let open = &mut self.pages[place];
        if open.unsettled > 0 {
            let rest = &open.is_settled[open.first_unsettled..];
            open.first_unsettled += rest.iter().take_while(|settled| **settled).count();
        } else if let Some(closed) = self.pages.remove(place) {
            self.extend_before(place, closed.end);
        }
    }

    /// All from the end of what lies before `place` up to `end` is settled.
    fn extend_before(&mut self, place: usize, end: AckToken) {
        match (place.checked_sub(1), &mut self.accepted) {
            (Some(before), _) => self.pages[before].end = end,
            (None, Some(accepted)) => accepted.end = end,
            (None, None) => end.apply(&mut self.base),
        }
    }

    /// Copies the unsettled records of `page` into small pages of their own, if that frees half of its memory.
    ///
    /// The caller has `in_hand` of them, and swaps each for its copy. Unless those are all, the page would live on.
    pub fn repack(&mut self, page: &Page, in_hand: usize, memory_cost: MemoryCost) -> Option<Vec<Arc<Page>>> {
        let place = self.place_of(page.first_offset).filter(|place| self.pages[*place].unsettled == in_hand)?;
        let runs: Vec<_> = self.pages[place].runs(false).collect();
        let record_cost = |index| {
            let record = page.record(index);
            memory_cost.record(record.sequence(), record.key(), record.data())
        };
        let run_cost = |run: &Range<usize>| MemoryCost::PAGE_OVERHEAD + run.clone().map(record_cost).sum::<usize>();
        let costs: Vec<_> = runs.iter().map(run_cost).collect();
        let cost: usize = costs.iter().sum();
        if cost > self.pages[place].memory.bytes() / 2 {
            return None;
        }

        let mut later_pages = self.pages.split_off(place);
        let OpenPage { end, mut memory, .. } = later_pages.pop_front()?;
        memory.shrink(cost);
        let mut copies = Vec::new();
        for (run, cost) in runs.into_iter().zip(costs) {
            if let Some(last_settled) = run.start.checked_sub(1) {
                self.extend_before(self.pages.len(), AckToken::after(page.record(last_settled)));
            }
            let copy = copies.push_mut(Arc::new(page.copy_of(run)));
            // The next run, if there is one, moves this end back to just before itself.
            self.pages.push_back(OpenPage::new(copy.clone(), end.clone(), memory.split_off(cost)));
        }
        self.pages.append(&mut later_pages);
        Some(copies)
    }

    /// Whether the record at `offset` still waits for the sink to take it.
    pub fn is_pending(&self, offset: u64) -> bool {
        let open = self.place_of(offset).map(|place| &self.pages[place]);
        open.is_some_and(|open| !open.is_settled[(offset - open.page.first_offset) as usize])
    }

    pub fn is_all_accepted(&self) -> bool {
        self.pages.is_empty()
    }

    /// All that was fetched is settled.
    pub fn is_empty(&self) -> bool {
        self.is_all_accepted() && self.accepted.is_none()
    }

    pub fn is_ended(&self) -> bool {
        self.is_fetched_to_end && self.is_empty()
    }

    pub fn has_position(&self) -> bool {
        self.base.sequence.is_some()
    }

    /// The offset at which the position stands, while records wait behind it.
    pub fn waiting_at(&self) -> Option<u64> {
        match self.accepted {
            Some(_) => Some(self.base.next_offset),
            None => self.pages.front().map(|open| open.page.first_offset + open.first_unsettled as u64),
        }
    }

    /// When the oldest record arrived that the sink has not accepted.
    pub fn oldest_pending(&self) -> Option<i64> {
        self.pages.front().map(|open| open.page.record(open.first_unsettled).arrival())
    }

    /// No record that is fetched and not settled arrived earlier.
    pub fn oldest_unsettled(&self) -> Option<i64> {
        self.accepted.as_ref().map(|accepted| accepted.oldest_arrival).or(self.oldest_pending())
    }

    /// The record at the position, if it lies in an open page.
    fn last_settled_in_page(&self) -> Option<RawRecord<'_>> {
        if self.accepted.is_some() {
            return None;
        }
        let open = self.pages.front()?;
        Some(open.page.record(open.first_unsettled.checked_sub(1)?))
    }

    pub fn watermark(&self) -> Option<i64> {
        self.base.watermark.max(self.last_settled_in_page().and_then(|record| record.entry().watermark))
    }

    /// The watermark that holds once all that a shard sink has accepted is settled.
    pub fn accepted_watermark(&self) -> Option<i64> {
        self.watermark().max(self.accepted.as_ref().and_then(|accepted| accepted.end.watermark))
    }

    /// Decides the position: the last record before which all are settled. What is settled past it is listed as ranges.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.base.clone();
        checkpoint.ended = self.is_ended();
        if let Some(record) = self.last_settled_in_page() {
            AckToken::after(record).apply(&mut checkpoint);
        }
        checkpoint.through = self.oldest_unsettled().or(checkpoint.through);
        if self.accepted.as_ref().is_some_and(|accepted| accepted.is_offset_estimated) {
            return checkpoint;
        }

        let position = checkpoint.next_offset;
        let mut note = |settled: Range<u64>| checkpoint.settled.push(settled.start.max(position)..settled.end);
        if let Some(accepted) = &self.accepted {
            for range in self.restored.within(position..accepted.end.next_offset) {
                note(range);
            }
        }
        for open in &self.pages {
            let offset = |index: usize| open.page.first_offset + index as u64;
            for run in open.runs(true) {
                note(offset(run.start)..offset(run.end));
            }
            note(open.page.offsets().end..open.end.next_offset);
        }
        if !self.is_ended() {
            for range in self.restored.within(self.next_offset..u64::MAX) {
                note(range);
            }
        }
        checkpoint
    }
}

#[cfg(test)]
mod tests;
