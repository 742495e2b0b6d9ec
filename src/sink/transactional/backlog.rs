//! The records that wait for a commit, and which of them go next. It has no task, lock or clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::api::TransactionalOptions;
use crate::record::RawRecord;
use crate::sink::slice::Slice;
use crate::util::time::later;

/// The first records of one shard's backlog, as a part of one transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part<Id> {
    pub shard: Id,
    pub records: usize,
}

#[derive(Debug, Default)]
struct Queue {
    /// Each has a record to deliver.
    slices: VecDeque<Slice>,
    records: usize,
    bytes: usize,
    /// When the next commit is due at the latest. None while nothing waits.
    due: Option<Instant>,
    /// The shard's end is to be stored after its last record.
    is_ending: bool,
    /// Its first record was refused so often, and is next tried alone at `due`.
    refusals: u32,
}

/// Invariant: a transaction takes only the first records of each shard, so that one position covers them.
#[derive(Debug)]
pub(super) struct Backlog<Id> {
    options: TransactionalOptions,
    /// Below `max_records` after a commit has timed out.
    most_records: usize,
    queues: BTreeMap<Id, Queue>,
    /// The records among which one was refused.
    suspects: Vec<Part<Id>>,
    /// A full transaction ended with this shard, so the next begins after it.
    last_served: Option<Id>,
}

impl<Id: Copy + Ord> Backlog<Id> {
    pub fn new(options: TransactionalOptions) -> Self {
        Self {
            options,
            most_records: options.max_records,
            queues: BTreeMap::new(),
            suspects: Vec::new(),
            last_served: None,
        }
    }

    pub fn add(&mut self, shard: Id, slice: Slice, now: Instant) {
        let queue = self.queues.entry(shard).or_default();
        for record in slice.records() {
            queue.records += 1;
            queue.bytes += record.data().len();
        }
        queue.slices.push_back(slice);
        queue.due.get_or_insert(later(now, self.options.commit_interval));
    }

    /// Something waits for the shard's records, so they wait for no others.
    pub fn hurry(&mut self, shard: Id, now: Instant) {
        if let Some(queue) = self.queues.get_mut(&shard)
            && queue.refusals == 0
            && queue.due.is_some()
        {
            queue.due = Some(now);
        }
    }

    pub fn end(&mut self, shard: Id, now: Instant) {
        let queue = self.queues.entry(shard).or_default();
        queue.is_ending = true;
        queue.due.get_or_insert(now);
        self.hurry(shard, now);
    }

    pub fn remove(&mut self, shard: Id) {
        self.queues.remove(&shard);
        self.suspects.retain(|part| part.shard != shard);
    }

    /// When the next commit should start. None if nothing waits.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let flowing = || self.queues.values().filter(|queue| queue.refusals == 0);
        let is_full = flowing().map(|queue| queue.records).sum::<usize>() >= self.most_records
            || flowing().map(|queue| queue.bytes).sum::<usize>() >= self.options.max_bytes;
        if is_full || !self.suspects.is_empty() {
            return Some(now);
        }
        self.queues.values().filter_map(|queue| queue.due).min()
    }

    /// What the next transaction should hold, of the shards that `is_wanted`.
    pub fn plan(&self, is_wanted: impl Fn(Id) -> bool, now: Instant) -> Vec<Part<Id>> {
        if !self.suspects.is_empty() && self.suspects.iter().all(|part| is_wanted(part.shard)) {
            return first_records(&self.suspects, count(&self.suspects).div_ceil(2));
        }
        let (earlier, next): (Vec<_>, Vec<_>) = self
            .queues
            .iter()
            .filter(|(shard, queue)| is_wanted(**shard) && queue.due.is_some())
            .partition(|(shard, _)| Some(**shard) <= self.last_served);
        let in_turn = || next.iter().chain(&earlier);
        if let Some((shard, _)) = in_turn().find(|(_, queue)| queue.refusals > 0 && queue.due <= Some(now)) {
            return vec![Part { shard: **shard, records: 1 }];
        }
        let mut parts = Vec::new();
        let mut records = 0;
        let mut bytes = 0;
        for (shard, queue) in in_turn().filter(|(_, queue)| queue.refusals == 0) {
            let before = records;
            for record in queue.slices.iter().flat_map(Slice::records) {
                if records >= self.most_records || bytes >= self.options.max_bytes {
                    break;
                }
                records += 1;
                bytes += record.data().len();
            }
            if records > before || queue.records == 0 {
                parts.push(Part { shard: **shard, records: records - before });
            }
        }
        parts
    }

    pub fn waiting_shards(&self) -> impl Iterator<Item = Id> {
        self.queues.iter().filter(|(_, queue)| queue.due.is_some()).map(|(shard, _)| *shard)
    }

    pub fn records(&self, shard: Id) -> impl Iterator<Item = RawRecord<'_>> {
        self.queues.get(&shard).into_iter().flat_map(|queue| &queue.slices).flat_map(Slice::records)
    }

    pub fn slices(&self, part: Part<Id>) -> Vec<Slice> {
        let mut slices = Vec::new();
        let mut left = part.records;
        for slice in &self.queues[&part.shard].slices {
            if left == 0 {
                break;
            }
            let (first, _) = slice.split_after(left);
            left -= first.records().count();
            slices.push(first);
        }
        slices
    }

    /// Whether the shard has ended once `part` is committed.
    pub fn is_end(&self, part: Part<Id>) -> bool {
        self.queues.get(&part.shard).is_some_and(|queue| queue.is_ending && queue.records == part.records)
    }

    /// A commit of `records` has timed out. One of the same size might do so for ever.
    pub fn note_timeout(&mut self, records: usize) {
        self.most_records = (records / 2).max(1);
    }

    pub fn note_commit(&mut self) {
        self.most_records =
            self.most_records.saturating_add(self.most_records.div_ceil(8)).min(self.options.max_records);
    }

    /// The destination has the records of `part`.
    pub fn note_stored(&mut self, part: Part<Id>, now: Instant) {
        if self.is_end(part) {
            return self.remove(part.shard);
        }
        let Some(queue) = self.queues.get_mut(&part.shard) else { return };
        let mut left = part.records;
        while left > 0
            && let Some(slice) = queue.slices.pop_front()
        {
            let (first, rest) = slice.split_after(left);
            for record in first.records() {
                left -= 1;
                queue.records -= 1;
                queue.bytes -= record.data().len();
            }
            if let Some(rest) = rest {
                queue.slices.push_front(rest);
            }
        }
        queue.refusals = 0;
        queue.due = (queue.records > 0).then_some(now);
        for suspect in self.suspects.iter_mut().filter(|suspect| suspect.shard == part.shard) {
            suspect.records = suspect.records.saturating_sub(part.records);
        }
        self.suspects.retain(|suspect| suspect.records > 0);
        self.last_served = Some(part.shard);
    }

    /// The sink has refused one of the records in `parts`. If that was the only one, gives its shard, which then waits
    /// for `delay(refusals)` while the others go on. Otherwise the next transactions bisect them.
    pub fn note_refused(
        &mut self,
        parts: &[Part<Id>],
        now: Instant,
        delay: impl FnOnce(u32) -> Duration,
    ) -> Option<Id> {
        self.suspects = parts.iter().copied().filter(|part| part.records > 0).collect();
        let [Part { shard, records: 1 }] = self.suspects[..] else { return None };
        self.suspects.clear();
        let queue = self.queues.get_mut(&shard)?;
        queue.refusals = queue.refusals.saturating_add(1);
        queue.due = Some(later(now, delay(queue.refusals)));
        Some(shard)
    }
}

pub(super) fn count<Id>(parts: &[Part<Id>]) -> usize {
    parts.iter().map(|part| part.records).sum()
}

fn first_records<Id: Copy>(parts: &[Part<Id>], mut count: usize) -> Vec<Part<Id>> {
    let mut first = Vec::new();
    for part in parts {
        let records = part.records.min(count);
        if records > 0 {
            first.push(Part { shard: part.shard, records });
        }
        count -= records;
    }
    first
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::record::{Page, RecordBuffer, Shard, ShardSession};
    use crate::testing::for_seeds;
    use crate::util::time::LogicalTime;

    /// Each record's data is one byte, which says whether the sink refuses it.
    fn slice(first_offset: u64, is_bad: &[bool]) -> Slice {
        let mut records = RecordBuffer::default();
        for is_bad in is_bad {
            records.push("1", None, &[u8::from(*is_bad)], 0);
        }
        let session = Arc::new(ShardSession::new(Shard::new("orders", "0"), 0, LogicalTime::now()));
        Slice::new(Arc::new(Page { session, first_offset, records }), 0..is_bad.len())
    }

    #[test]
    fn every_record_before_a_shards_first_bad_one_is_committed_once_in_order_and_in_few_tries() {
        for_seeds(200, |random| {
            let options = TransactionalOptions { max_records: random.usize(1..200), ..TransactionalOptions::default() };
            let mut backlog = Backlog::new(options);
            let now = Instant::now();
            let mut shards = Vec::new();
            for shard in 0..random.usize(1..5) {
                let is_bad: Vec<_> = (0..random.usize(1..100)).map(|_| random.u8(..80) == 0).collect();
                let size = random.usize(1..30);
                for (page, chunk) in is_bad.chunks(size).enumerate() {
                    backlog.add(shard, slice((page * size) as u64, chunk), now);
                }
                shards.push(is_bad);
            }

            let now = now + options.commit_interval;
            let mut committed = vec![Vec::new(); shards.len()];
            let mut refusals = 0;
            while backlog.due(now).is_some_and(|due| due <= now) {
                let parts = backlog.plan(|_| true, now);
                assert!((1..=options.max_records).contains(&count(&parts)));
                let slices: Vec<_> = parts.iter().map(|part| backlog.slices(*part)).collect();
                if slices.iter().flatten().flat_map(Slice::records).any(|record| record.data() == [1]) {
                    refusals += 1;
                    backlog.note_refused(&parts, now, |_| Duration::from_secs(1));
                    continue;
                }
                for (part, slices) in parts.into_iter().zip(slices) {
                    committed[part.shard].extend(slices.iter().flat_map(Slice::records).map(|record| record.offset()));
                    backlog.note_stored(part, now);
                }
            }
            for (is_bad, committed) in shards.iter().zip(committed) {
                assert_eq!(committed, Vec::from_iter(0..is_bad.iter().take_while(|is_bad| !**is_bad).count() as u64));
            }
            assert!(refusals <= 9 * shards.iter().filter(|is_bad| is_bad.contains(&true)).count());
        });
    }

    #[test]
    fn records_wait_for_the_interval_unless_something_waits_for_them() {
        let options = TransactionalOptions { max_records: 4, ..TransactionalOptions::default() };
        let mut backlog = Backlog::new(options);
        let now = Instant::now();
        backlog.add(0, slice(0, &[false; 2]), now);
        assert_eq!(backlog.due(now), Some(now + options.commit_interval));
        backlog.add(1, slice(0, &[false; 2]), now);
        assert_eq!(backlog.due(now), Some(now));
        backlog.remove(1);
        backlog.end(0, now);
        assert_eq!(backlog.due(now), Some(now));
        assert!(backlog.is_end(backlog.plan(|_| true, now)[0]));
    }
}
