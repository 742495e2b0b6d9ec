//! From what a read gave to pages that fit the budget: aggregates are unpacked, and what was already fetched is left out.

use std::ops::RangeInclusive;

use crate::codec::kpl::{self, Aggregate};
use crate::memory::{DecodePermit, MemoryCost};
use crate::record::{Entry, Position, RecordBuffer, SequenceNumber};
use crate::source::ReadFrom;

#[derive(Debug, Default)]
pub(crate) struct Unpacked {
    pub records: RecordBuffer,
    pub malformed: u64,
    pub out_of_range: u64,
    pub undecodable: u64,
    /// Which record that was, and why.
    pub first_undecodable: Option<String>,
    /// Only with a huge decoded part.
    pub turn: Option<DecodePermit>,
    /// The next record expands to much, and another shard has the turn for that.
    pub needs_turn: bool,
    /// What the next page costs at the least, if records are left.
    pub next_cost: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Deaggregator {
    /// Where the next read starts.
    pub from: ReadFrom,
    /// The last record that was taken.
    pub last: Option<Position>,
    pub memory_cost: MemoryCost,
    pub deaggregates: bool,
    /// Aggregates with a key outside it are dropped.
    pub required_range: Option<RangeInclusive<u128>>,
}

impl Deaggregator {
    pub fn should_unpack(&self, data: &[u8]) -> bool {
        self.deaggregates && kpl::has_magic(data)
    }

    /// What `take` needs for all of `read`, where that is known without unpacking.
    pub fn cost(&self, read: &RecordBuffer) -> usize {
        if read.entries.iter().any(|entry| self.should_unpack(read.data(entry))) {
            usize::MAX
        } else {
            self.memory_cost.page(read)
        }
    }

    pub fn is_out_of_range(&self, aggregate: &Aggregate<'_>) -> bool {
        self.required_range.as_ref().is_some_and(|range| !aggregate.lies_within(range))
    }

    pub fn is_new(&self, sequence: &str, subsequence: u32) -> bool {
        self.last.as_ref().is_none_or(|last| last.compare(sequence, subsequence).is_lt())
    }

    /// Takes records from the front of `read` while they fit into `room`. `cost` is what [`cost`](Self::cost) gave.
    pub fn take(&mut self, read: &mut RecordBuffer, cost: usize, room: usize) -> Unpacked {
        let Some(first) = read.entries.first() else { return Unpacked::default() };
        let mut page = Unpacked::default();
        if cost <= room && self.is_new(read.sequence(first), 0) {
            let last = last_position(read).expect("the read has records");
            self.from = ReadFrom::After(last.sequence.clone());
            self.last = Some(last);
            page.records = std::mem::take(read);
            return page;
        }
        let mut room = room.saturating_sub(MemoryCost::PAGE_OVERHEAD);
        let whole = read.entries.iter().take_while(|entry| self.copy(read, entry, &mut page, &mut room)).count();
        self.pass(read, whole, page)
    }

    /// Moves on past `page`, which ends the first `whole` records of `read`.
    pub fn pass(&mut self, read: &mut RecordBuffer, whole: usize, mut page: Unpacked) -> Unpacked {
        let number = |entry| SequenceNumber::from_checked(read.sequence(entry));
        self.from = match read.entries.get(whole) {
            Some(next) => ReadFrom::At(number(next)),
            None => ReadFrom::After(number(&read.entries[whole - 1])),
        };
        read.entries.drain(..whole);
        if page.turn.is_none() {
            page.records.shrink();
        }
        self.last = last_position(&page.records).or(self.last.take());
        page
    }

    /// False if the record, or some part of it, did not fit.
    fn copy(&self, read: &RecordBuffer, outer: &Entry, page: &mut Unpacked, room: &mut usize) -> bool {
        let sequence = read.sequence(outer);
        let data = read.data(outer);
        let aggregate = self.should_unpack(data).then(|| Aggregate::parse(data));
        let is_dropped = aggregate.iter().flatten().any(|aggregate| self.is_out_of_range(aggregate));
        let mut is_past_last = false;
        let mut push = |key: Option<&str>, data: &[u8], subsequence: u32, count: u32| {
            is_past_last = is_past_last || self.is_new(sequence, subsequence);
            if !is_past_last {
                return true;
            }
            let cost = self.memory_cost.record(sequence, key, data);
            let Some(left) = room.checked_sub(cost) else {
                page.next_cost = Some(MemoryCost::PAGE_OVERHEAD + cost);
                return false;
            };
            *room = left;
            let entry = page.records.push(sequence, key, data, outer.arrival);
            entry.subsequence = subsequence;
            entry.is_last_part = subsequence + 1 == count;
            entry.is_dropped = is_dropped;
            page.out_of_range += u64::from(is_dropped);
            page.malformed += u64::from(matches!(aggregate, Some(Err(_))));
            true
        };
        match &aggregate {
            Some(Ok(aggregate)) => {
                aggregate.parts().zip(0..).all(|(part, index)| push(Some(part.key), part.data, index, aggregate.len))
            }
            _ => push(read.key(outer), data, 0, 1),
        }
    }
}

fn last_position(records: &RecordBuffer) -> Option<Position> {
    let last = records.entries.last()?;
    Some(Position { sequence: SequenceNumber::from_checked(records.sequence(last)), subsequence: last.subsequence })
}
