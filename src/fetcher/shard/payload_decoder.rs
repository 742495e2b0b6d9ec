//! Fills pages with what `source.decode` makes of a read. One record may fill many pages, so it keeps its place in it.
//!
//! Most records expand to under 1 MiB, and are decoded in passing. The others take turns, one in the whole process at a
//! time, and so need 64 MiB beside the budget however many shards there are.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::deaggregator::{Deaggregator, Unpacked};
use crate::codec::kpl::Aggregate;
use crate::memory::{DecodePermit, MemoryCost};
use crate::record::{Entry, RecordBuffer};
use crate::source::decode::{DecodeStep, Expansion, Room, Undecodable, decode};

/// A page grows by doubling and is then copied to size, so it is kept small.
const PAGE_BYTES: usize = 2 << 20;
/// A larger part has a page to itself, which keeps the turn until it is taken if it overdraws the budget.
const HUGE_PART: usize = 8 << 20;

/// A plain record, or one part of an aggregate.
struct Member<'a> {
    key: Option<&'a str>,
    data: &'a [u8],
    is_last: bool,
}

/// What the members of one Kinesis record share.
struct Outer<'a> {
    sequence: &'a str,
    arrival: i64,
    is_dropped: bool,
}

struct Decoded {
    outcome: Result<Expansion, Undecodable>,
    next_part: usize,
    turn: Option<DecodePermit>,
}

/// How far the record at the front of the read is in pages.
#[derive(Default)]
struct Cursor {
    member: usize,
    subsequence: u32,
    decoded: Option<Decoded>,
    /// The turn that was waited for, until the member that needs it is decoded.
    turn: Option<DecodePermit>,
    /// The last member so far has given a part.
    ends_with_part: bool,
}

struct Filling<'a> {
    deaggregator: &'a Deaggregator,
    page: Unpacked,
    room: usize,
}

impl Filling<'_> {
    /// Takes `cost` from the room, or notes that the next page must begin with it.
    fn make_room(&mut self, cost: usize) -> bool {
        let is_full = !self.page.records.is_empty() && self.page.records.memory() + cost > PAGE_BYTES;
        match self.room.checked_sub(cost) {
            Some(left) if !is_full => self.room = left,
            _ => self.page.next_cost = Some(MemoryCost::PAGE_OVERHEAD + cost),
        }
        self.page.next_cost.is_none()
    }
}

pub(crate) struct PayloadDecoder {
    steps: Arc<[DecodeStep]>,
    turns: Arc<Semaphore>,
    cursor: Cursor,
}

impl PayloadDecoder {
    pub fn new(steps: &[DecodeStep], turns: Arc<Semaphore>) -> Self {
        Self { steps: steps.into(), turns, cursor: Cursor::default() }
    }

    /// The memory that it holds without a turn.
    pub fn small_bytes(&self) -> usize {
        let small = self.cursor.decoded.as_ref().filter(|decoded| decoded.turn.is_none());
        small.and_then(|decoded| decoded.outcome.as_ref().ok()).map_or(0, |expansion| expansion.bytes.capacity())
    }

    /// For a read whose last page has said that it `needs_turn`.
    pub fn give_turn(&mut self, turn: DecodePermit) {
        self.cursor.turn = Some(turn);
    }

    /// For when the rest of the read is dropped.
    pub fn forget(&mut self) {
        self.cursor = Cursor::default();
    }

    /// As [`Deaggregator::take`].
    pub async fn take(&mut self, deaggregator: &mut Deaggregator, read: &mut RecordBuffer, room: usize) -> Unpacked {
        let mut filling =
            Filling { deaggregator, page: Unpacked::default(), room: room.saturating_sub(MemoryCost::PAGE_OVERHEAD) };
        let mut whole = 0;
        while let Some(entry) = read.entries.get(whole)
            && self.expand(read, entry, &mut filling).await
        {
            self.forget();
            whole += 1;
        }
        let page = filling.page;
        deaggregator.pass(read, whole, page)
    }

    /// False if some part of the record did not fit.
    async fn expand(&mut self, read: &RecordBuffer, entry: &Entry, filling: &mut Filling<'_>) -> bool {
        let data = read.data(entry);
        let aggregate = filling.deaggregator.should_unpack(data).then(|| Aggregate::parse(data));
        let outer = Outer {
            sequence: read.sequence(entry),
            arrival: entry.arrival,
            is_dropped: aggregate.iter().flatten().any(|aggregate| filling.deaggregator.is_out_of_range(aggregate)),
        };
        if let Some(Ok(aggregate)) = &aggregate {
            for (index, part) in aggregate.parts().enumerate().skip(self.cursor.member) {
                let member =
                    Member { key: Some(part.key), data: part.data, is_last: index + 1 == aggregate.len as usize };
                if !self.expand_member(&outer, &member, filling).await {
                    return false;
                }
            }
        } else if self.cursor.member == 0
            && !self.expand_member(&outer, &Member { key: read.key(entry), data, is_last: true }, filling).await
        {
            return false;
        }
        // A record that does not end with a part still moves the position to its end.
        if !self.cursor.ends_with_part && filling.deaggregator.is_new(outer.sequence, self.cursor.subsequence) {
            if !filling.make_room(filling.deaggregator.memory_cost.record(outer.sequence, None, &[])) {
                return false;
            }
            let end = filling.page.records.push(outer.sequence, None, &[], outer.arrival);
            end.subsequence = self.cursor.subsequence;
            end.is_dropped = true;
        }
        filling.page.malformed += u64::from(matches!(aggregate, Some(Err(_))));
        true
    }

    async fn expand_member(&mut self, outer: &Outer<'_>, member: &Member<'_>, filling: &mut Filling<'_>) -> bool {
        let mut decoded = match self.cursor.decoded.take() {
            Some(decoded) => decoded,
            None => match decode(&self.steps, member.data, Room::Small) {
                Err(Undecodable::TooLarge) => {
                    // The member begins a page, since the page before may hold the turn itself.
                    let is_first = filling.page.records.is_empty();
                    let Some(turn) = is_first.then(|| self.free_turn()).flatten() else {
                        filling.page.needs_turn = is_first;
                        filling.page.next_cost = Some(MemoryCost::PAGE_OVERHEAD);
                        return false;
                    };
                    self.decode_in_turn(member.data, turn).await
                }
                outcome => Decoded { outcome, next_part: 0, turn: None },
            },
        };
        while decoded.next_part < decoded.count() {
            if filling.deaggregator.is_new(outer.sequence, self.cursor.subsequence) {
                let Some(entry) = decoded.add_next(outer, member, filling) else {
                    self.cursor.decoded = Some(decoded);
                    return false;
                };
                entry.subsequence = self.cursor.subsequence;
            }
            decoded.next_part += 1;
            self.cursor.subsequence = self.cursor.subsequence.saturating_add(1);
        }
        self.cursor.member += 1;
        self.cursor.ends_with_part = decoded.count() > 0;
        true
    }

    fn free_turn(&mut self) -> Option<DecodePermit> {
        self.cursor.turn.take().or_else(|| self.turns.clone().try_acquire_owned().ok().map(Arc::new))
    }

    async fn decode_in_turn(&self, data: &[u8], turn: DecodePermit) -> Decoded {
        let steps = self.steps.clone();
        let data = data.to_vec();
        let work = tokio::task::spawn_blocking(move || {
            let outcome = decode(&steps, &data, Room::Large);
            Decoded { turn: outcome.is_ok().then_some(turn), outcome, next_part: 0 }
        });
        match work.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(decoded) => decoded,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}

impl Decoded {
    /// A member that cannot be decoded is its own only part.
    fn count(&self) -> usize {
        self.outcome.as_ref().map_or(1, Expansion::len)
    }

    /// None if the part does not fit.
    fn add_next<'p>(
        &mut self,
        outer: &Outer<'_>,
        member: &Member<'_>,
        filling: &'p mut Filling<'_>,
    ) -> Option<&'p mut Entry> {
        let is_last = self.next_part + 1 == self.count();
        let data = self.outcome.as_ref().map_or(member.data, |expansion| expansion.part(self.next_part));
        let is_huge = data.len() > HUGE_PART;
        if !filling.make_room(filling.deaggregator.memory_cost.record(outer.sequence, member.key, data)) {
            return None;
        }
        let page = &mut filling.page;
        page.out_of_range += u64::from(outer.is_dropped);
        if is_huge {
            page.turn = self.turn.clone();
        }
        let entry = match &mut self.outcome {
            Ok(expansion) if is_huge && is_last => {
                page.records.push_owned(outer.sequence, member.key, expansion.take_last(), outer.arrival)
            }
            Ok(expansion) => {
                page.records.push(outer.sequence, member.key, expansion.part(self.next_part), outer.arrival)
            }
            Err(cause) => {
                page.undecodable += 1;
                page.first_undecodable.get_or_insert_with(|| format!("record {}: {cause}", outer.sequence));
                page.records.push(outer.sequence, member.key, member.data, outer.arrival)
            }
        };
        entry.is_undecoded = self.outcome.is_err();
        entry.is_last_part = is_last && member.is_last;
        entry.is_dropped = outer.is_dropped;
        Some(entry)
    }
}
