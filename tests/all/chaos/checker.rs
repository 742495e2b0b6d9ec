//! The promises, stated from outside: it sees only what was written, what sinks were given, and what was parked.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::support::memory::MemoryStream;
use crate::support::orders::{Pair, number};

/// Three snapshot intervals.
const TIME_TO_FIND_OUT: i64 = 3000;

#[derive(Default)]
pub struct Checker {
    pub allows_repeats: bool,
    /// For bugs that a lesser promise would catch first.
    pub checks_only_loss: bool,
    accepted: BTreeSet<Pair>,
    parked: BTreeSet<Pair>,
    /// The highest watermark that each index has stored or emitted.
    watermarks: BTreeMap<u32, i64>,
    /// The last time at which the store failed anyone, or a process was frozen or started.
    troubled_until: i64,
    /// For each shard, when each of its readers last read.
    reads: BTreeMap<usize, BTreeMap<u64, i64>>,
    pub trace: Vec<String>,
    broken: Option<String>,
}

/// What the checker knows of one process.
#[derive(Default)]
pub struct Witness {
    watermark: Option<i64>,
    /// For each owned shard, the watermark from before it was this subtask's.
    pub adopted_at: BTreeMap<usize, i64>,
}

impl Checker {
    fn require(&mut self, holds: bool, broken: impl FnOnce() -> String) {
        if !holds && !self.checks_only_loss {
            self.broken.get_or_insert_with(broken);
        }
    }

    pub fn verdict(&self) -> Result<(), String> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    pub fn trouble(&mut self, until: i64) {
        self.troubled_until = self.troubled_until.max(until);
    }

    /// Two readers take turns on a shard if another has read since this one last did.
    pub fn read(&mut self, shard: usize, reader: u64, now: i64) {
        let reads = self.reads.entry(shard).or_default();
        let Some(before) = reads.insert(reader, now).filter(|before| *before > self.troubled_until + TIME_TO_FIND_OUT)
        else {
            return;
        };
        let is_alone = reads.iter().all(|(other, at)| *other == reader || *at <= before);
        self.require(is_alone, || format!("two readers: shard {shard} at {now}, with the store working for all"));
    }

    /// A member starts a delivery for an index whose last snapshot names `holder`.
    pub fn started(&mut self, member: &str, holder: Option<String>) {
        self.require(holder.as_deref() == Some(member), || format!("not the holder: {member} delivers for {holder:?}"));
    }

    /// `before` goes before it in the same batch.
    pub fn sent(&mut self, (key, n): &Pair, before: &[Pair]) {
        let earlier = (key.clone(), n.wrapping_sub(1));
        let is_in_order = *n == 0 || self.accepted.contains(&earlier) || before.contains(&earlier);
        self.require(is_in_order, || format!("order: {key} {n} was sent before {key} {} was accepted", n - 1));
    }

    pub fn accepted(&mut self, pair: &Pair, now: i64) {
        self.trace.push(format!("{now} {pair:?}"));
        let is_first = self.accepted.insert(pair.clone());
        self.require(is_first || self.allows_repeats, || format!("repeat: {pair:?} came again without a crash"));
    }

    /// A file has landed in the archive. No crash excuses a repeat there.
    pub fn archived(&mut self, path: &str, pairs: &[Pair], replaces_another: bool, now: i64) {
        self.require(!replaces_another, || format!("changed: {path}"));
        for pair in pairs {
            self.trace.push(format!("{now} {pair:?}"));
            let is_first = self.accepted.insert(pair.clone());
            self.require(is_first, || format!("twice: {pair:?} is in {path} and in another file"));
        }
    }

    pub fn marked(&mut self, marker: &str, due: &Pair) {
        self.require(self.accepted.contains(due), || format!("early marker: {marker} lacks {due:?}"));
    }

    pub fn parked(&mut self, pair: Pair) {
        self.parked.insert(pair);
    }

    pub fn stored(&mut self, body: &[u8]) {
        let snapshot: Value = serde_json::from_slice(body).unwrap();
        if let (Some(index), Some(watermark)) = (snapshot["subtask"].as_u64(), snapshot["watermark"].as_i64()) {
            self.raise(index as u32, watermark);
        }
    }

    fn raise(&mut self, index: u32, watermark: i64) {
        self.watermarks.insert(index, self.highest_watermark(index).max(watermark));
    }

    pub fn highest_watermark(&self, index: u32) -> i64 {
        self.watermarks.get(&index).copied().unwrap_or(i64::MIN)
    }

    pub fn watermark(&mut self, index: u32, witness: &mut Witness, watermark: i64, stream: &MemoryStream) {
        let floor =
            if self.allows_repeats { witness.watermark.unwrap_or(i64::MIN) } else { self.highest_watermark(index) };
        self.require(watermark >= floor, || format!("regression: subtask {index} went from {floor} to {watermark}"));
        let contents = stream.contents.lock();
        for (shard, adopted_at) in &witness.adopted_at {
            for record in contents.shards[*shard]
                .records
                .iter()
                .filter(|record| *adopted_at < record.arrival && record.arrival <= watermark)
            {
                let pair = (record.key.clone(), number(&record.data));
                let is_settled = self.accepted.contains(&pair) || self.parked.contains(&pair);
                self.require(is_settled, || {
                    format!(
                        "early watermark: {watermark} on subtask {index} covers unsettled {pair:?} of shard {shard}"
                    )
                });
            }
        }
        witness.watermark = Some(watermark);
        self.raise(index, watermark);
    }

    pub fn missing(&self, stream: &MemoryStream) -> Option<Pair> {
        stream.contents.lock().written.pairs.iter().find(|pair| !self.accepted.contains(*pair)).cloned()
    }
}
