//! Which checkpoints a processor may ask for, and what each settles.
//!
//! A processor may name any record since its last checkpoint, hours after it was given. Only the ends of batches are
//! remembered, so that one that never checkpoints takes no more memory. For another record the position is exact, and
//! its offset, which a processor never sees, is an estimate.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::messages::{CheckpointRequest, Refusal};
use crate::fetcher::AckToken;
use crate::record::{Page, Position};

const MOST_ENDS: usize = 256;

#[derive(Debug, PartialEq)]
pub(super) enum CheckpointTarget {
    AllGiven,
    ShardEnd,
    At(Position),
}

impl CheckpointTarget {
    pub fn parse(request: &CheckpointRequest) -> Result<Self, Refusal> {
        let Some(digits) = &request.sequence_number else { return Ok(Self::AllGiven) };
        if digits == "SHARD_END" {
            return Ok(Self::ShardEnd);
        }
        let subsequence = request.sub_sequence_number.as_deref().unwrap_or("0").parse().ok();
        let position =
            digits.parse().ok().zip(subsequence).map(|(sequence, subsequence)| Position { sequence, subsequence });
        position.map(Self::At).ok_or(Refusal::IllegalArgument)
    }
}

/// Invariant: no token that it gives settles a record after the one that was asked for.
#[derive(Debug)]
pub(super) struct Checkpoints {
    last: Option<Position>,
    /// The last records of batches after `last`, oldest first. The newest is never thinned out.
    ends: VecDeque<AckToken>,
    /// The page of the newest batch, for as long as it is in memory anyway.
    page: Weak<Page>,
}

impl Checkpoints {
    pub fn new(stored: Option<Position>) -> Self {
        Self { last: stored, ends: VecDeque::new(), page: Weak::new() }
    }

    pub fn note_batch(&mut self, page: &Arc<Page>, end: AckToken) {
        if self.ends.len() >= MOST_ENDS {
            self.ends = self.ends.drain(..).skip(1).step_by(2).collect();
        }
        self.ends.push_back(end);
        self.page = Arc::downgrade(page);
    }

    /// Whether all that was given is checkpointed.
    pub fn is_complete(&self) -> bool {
        self.ends.is_empty()
    }

    /// Takes a checkpoint at `asked`, or at the last record given. Gives none for a repeat.
    pub fn accept(&mut self, asked: Option<Position>) -> Result<Option<AckToken>, Refusal> {
        let asked = asked.or_else(|| self.ends.back().map(|end| end.position().clone()));
        let Some(asked) = asked.filter(|asked| Some(asked) != self.last.as_ref()) else { return Ok(None) };
        let passed = self.ends.partition_point(|end| *end.position() < asked);
        let following =
            self.ends.get(passed).filter(|_| Some(&asked) > self.last.as_ref()).ok_or(Refusal::IllegalArgument)?;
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
        let mut checkpoints = Checkpoints::new(None);
        for first in (0..1000).step_by(10) {
            let page = page(&session, first..first + 10);
            ledger.fetched(page.clone(), Free);
            checkpoints.note_batch(&page, AckToken::after(page.record(9)));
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
            let mut checkpoints = Checkpoints::new(None);
            let mut unsettled = 0;
            let rarity = random.usize(1..600);
            for _ in 0..1200 {
                let first_offset = ledger.next_offset();
                let given = first_offset + random.u64(1..4);
                let page = page(&session, first_offset..given);
                ledger.fetched(page.clone(), Free);
                checkpoints.note_batch(&page, AckToken::after(page.record(page.records.len() - 1)));
                if random.usize(..rarity) == 0 {
                    let offset = random.u64(unsettled..given);
                    assert_eq!(checkpoints.accept(Some(position(given))).unwrap_err(), Refusal::IllegalArgument);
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
