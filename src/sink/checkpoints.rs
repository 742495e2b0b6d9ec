//! Checkpoints as KCL has them: which ones a processor may ask for, and what each settles.
//!
//! A processor may name any record since its last checkpoint, hours after it was given. Only the ends of batches are
//! remembered, so that one that never checkpoints takes no more memory. For another record the position is exact, and
//! its offset, which a processor never sees, is an estimate.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::slice::Slice;
use crate::fetcher::AckToken;
use crate::record::{Page, Position};

const MOST_ENDS: usize = 256;

/// The checkpoint names a record before the last checkpoint, or after the last record that was given.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the checkpoint is out of range")]
pub struct OutOfRangeCheckpoint;

/// Turns the checkpoints of a program, which names records by their position, into tokens to acknowledge.
///
/// No token that it gives settles a record after the one that was asked for.
#[derive(Debug)]
pub struct CheckpointTracker {
    last: Option<Position>,
    /// The last records of batches after `last`, oldest first. The newest is never thinned out.
    ends: VecDeque<AckToken>,
    /// The page of the newest batch, for as long as it is in memory anyway.
    page: Weak<Page>,
}

impl CheckpointTracker {
    /// `stored` is the [position](super::ShardHandle::position) at which the shard was opened.
    pub fn new(stored: Option<Position>) -> Self {
        Self { last: stored, ends: VecDeque::new(), page: Weak::new() }
    }

    /// Call it before the program is given `slice`.
    pub fn note_batch(&mut self, slice: &Slice) {
        let Some(last) = slice.records().last() else { return };
        if self.ends.len() >= MOST_ENDS {
            self.ends = self.ends.drain(..).skip(1).step_by(2).collect();
        }
        self.ends.push_back(AckToken::after(last));
        self.page = Arc::downgrade(&slice.page);
    }

    /// Whether all that was given is checkpointed.
    pub fn is_complete(&self) -> bool {
        self.ends.is_empty()
    }

    /// Takes a checkpoint at `asked`, or at the last record given. Gives none for a repeat.
    pub fn accept(&mut self, asked: Option<Position>) -> Result<Option<AckToken>, OutOfRangeCheckpoint> {
        let asked = asked.or_else(|| self.ends.back().map(|end| end.position().clone()));
        let Some(asked) = asked.filter(|asked| Some(asked) != self.last.as_ref()) else { return Ok(None) };
        let passed = self.ends.partition_point(|end| *end.position() < asked);
        if Some(&asked) < self.last.as_ref() {
            return Err(OutOfRangeCheckpoint);
        }
        let following = self.ends.get(passed).ok_or(OutOfRangeCheckpoint)?;
        let is_end = *following.position() == asked;
        let earlier = passed.checked_sub(1).map(|place| &self.ends[place]);
        let estimate = || AckToken::estimated(asked.clone(), earlier, following);
        let token = if is_end { following.clone() } else { self.token_in_page(&asked).unwrap_or_else(estimate) };
        self.ends.drain(..passed + usize::from(is_end));
        self.last = Some(asked);
        Ok(Some(token))
    }

    fn token_in_page(&self, asked: &Position) -> Option<AckToken> {
        let page = self.page.upgrade()?;
        let records = &page.records;
        let count =
            records.entries.partition_point(|entry| asked.compare(records.sequence(entry), entry.subsequence).is_ge());
        Some(AckToken::after(page.record(count.checked_sub(1)?)))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::fetcher::shard::ledger::Ledger;
    use crate::memory::Memory;
    use crate::record::{Checkpoint, RecordBuffer, Shard, ShardSession};
    use crate::testing::for_seeds;
    use crate::util::time::LogicalTime;

    struct Free;

    impl Memory for Free {
        fn bytes(&self) -> usize {
            0
        }

        fn shrink(&mut self, _bytes: usize) {}

        fn split_off(&mut self, _bytes: usize) -> Self {
            Self
        }
    }

    /// The record at each offset has the sequence number of ten times that, plus ten.
    fn position(offset: u64) -> Position {
        Position { sequence: (offset * 10 + 10).to_string().parse().unwrap(), subsequence: 0 }
    }

    /// Each record arrives at the time that is its offset.
    fn page(session: &Arc<ShardSession>, offsets: Range<u64>) -> Arc<Page> {
        let mut records = RecordBuffer::default();
        for offset in offsets.clone() {
            records.push(position(offset).sequence.as_str(), None, b"", offset as i64);
        }
        Arc::new(Page { session: session.clone(), first_offset: offsets.start, records })
    }

    #[test]
    fn the_settled_time_follows_checkpoints_that_always_lie_inside_an_earlier_batch() {
        let session = Arc::new(ShardSession::new(Shard::new("s", "0"), 0, LogicalTime::now()));
        let mut ledger = Ledger::new(Checkpoint::unread(&session.shard.key));
        let mut checkpoints = CheckpointTracker::new(None);
        for first in (0..1000).step_by(10) {
            let page = page(&session, first..first + 10);
            ledger.fetched(page.clone(), Free);
            checkpoints.note_batch(&Slice::new(page.clone(), 0..page.records.len()));
            if let Some(offset) = first.checked_sub(5) {
                ledger.ack_through(&checkpoints.accept(Some(position(offset))).unwrap().unwrap(), None);
                let through = ledger.checkpoint().through.unwrap();
                assert!((offset as i64 - 10..=offset as i64 + 1).contains(&through), "{through} at {offset}");
            }
            ledger.accept_until(first + 10, None);
        }
    }

    #[test]
    fn the_position_is_always_the_last_checkpoint_however_old_its_record() {
        for_seeds(60, |random| {
            let session = Arc::new(ShardSession::new(Shard::new("s", "0"), 0, LogicalTime::now()));
            let mut ledger = Ledger::new(Checkpoint::unread(&session.shard.key));
            let mut checkpoints = CheckpointTracker::new(None);
            let mut unsettled = 0;
            let rarity = random.usize(1..600);
            for _ in 0..1200 {
                let first_offset = ledger.next_offset();
                let given = first_offset + random.u64(1..4);
                let page = page(&session, first_offset..given);
                ledger.fetched(page.clone(), Free);
                checkpoints.note_batch(&Slice::new(page.clone(), 0..page.records.len()));
                if random.usize(..rarity) == 0 {
                    let offset = random.u64(unsettled..given);
                    assert_eq!(checkpoints.accept(Some(position(given))).unwrap_err(), OutOfRangeCheckpoint);
                    ledger.ack_through(&checkpoints.accept(Some(position(offset))).unwrap().unwrap(), None);
                    assert!(checkpoints.accept(Some(position(offset))).unwrap().is_none());
                    assert!(offset == 0 || checkpoints.accept(Some(position(offset - 1))).is_err());
                    unsettled = offset + 1;
                }
                ledger.accept_until(given, None);
                let stored = ledger.checkpoint();
                assert_eq!(stored.position(), unsettled.checked_sub(1).map(position));
                assert!(
                    stored.settled.is_empty() && stored.next_offset >= unsettled && checkpoints.ends.len() <= MOST_ENDS
                );
            }
        });
    }
}
