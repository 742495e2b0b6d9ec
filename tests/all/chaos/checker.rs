//! The promises, stated from outside: it sees only what was written, what sinks were given, and what was parked.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::support::memory::MemoryStream;
use crate::support::orders::{Pair, number};
use crate::support::table::Row;

/// Three snapshot intervals.
const TIME_TO_FIND_OUT: i64 = 3000;

#[derive(Default)]
pub struct Checker {
    pub allows_repeats: bool,
    /// For bugs that a lesser promise would catch first.
    pub checks_only_loss: bool,
    /// Until this time, subtasks that a command has fenced may not know it.
    pub fenced_until: i64,
    /// What any sink has got.
    accepted: BTreeSet<Pair>,
    /// For each record in the archive, the generations in which it is there.
    archived: BTreeMap<Pair, BTreeSet<u64>>,
    /// What the transactional sink holds now.
    rows: BTreeSet<Row>,
    named: BTreeMap<Identity, Pair>,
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

/// What a receiver drops repeats by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub generation: u64,
    pub shard: u64,
    pub offset: u64,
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
        let calm_from = self.troubled_until.max(self.fenced_until).saturating_add(TIME_TO_FIND_OUT);
        let reads = self.reads.entry(shard).or_default();
        let Some(before) = reads.insert(reader, now).filter(|before| *before > calm_from) else { return };
        let is_alone = reads.iter().all(|(other, at)| *other == reader || *at <= before);
        self.require(is_alone, || format!("two readers: shard {shard} at {now}, with the store working for all"));
    }

    /// A member starts a delivery for an index whose last snapshot names `holder`.
    pub fn started(&mut self, member: &str, holder: Option<String>, now: i64) {
        let is_allowed = holder.as_deref() == Some(member) || now <= self.fenced_until;
        self.require(is_allowed, || format!("not the holder: {member} delivers for {holder:?}"));
    }

    pub fn named(&mut self, identity: Identity, pair: Pair) {
        let first = self.named.entry(identity).or_insert_with(|| pair.clone()).clone();
        self.require(first == pair, || format!("two records: {identity:?} names {first:?} and {pair:?}"));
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

    /// A file has landed in the archive. No crash excuses a repeat there, and only a reset does.
    pub fn archived(&mut self, path: &str, records: &[(Identity, Pair)], replaces_another: bool, now: i64) {
        self.require(!replaces_another, || format!("changed: {path}"));
        for (identity, pair) in records {
            self.trace.push(format!("{now} {pair:?}"));
            self.accepted.insert(pair.clone());
            self.named(*identity, pair.clone());
            let is_first = self.archived.entry(pair.clone()).or_default().insert(identity.generation);
            self.require(is_first, || format!("twice: {pair:?} is in {path} and in another file"));
        }
    }

    /// The transactional sink has stored a row. No crash excuses a repeat there, and only a reset does.
    pub fn committed(&mut self, row: &Row, now: i64) {
        self.trace.push(format!("{now} {:?}", row.pair));
        let is_first = self.rows.insert(row.clone());
        self.require(is_first, || format!("twice: {row:?} is in the table again"));
        self.sent(&row.pair, &[]);
        self.accepted.insert(row.pair.clone());
    }

    /// All rows but these are owed again.
    pub fn restored(&mut self, rows: &[Row]) {
        self.rows = rows.iter().cloned().collect();
        self.accepted = rows.iter().map(|row| row.pair.clone()).collect();
    }

    pub fn marked(&mut self, marker: &str, due: &Pair) {
        self.require(self.archived.contains_key(due), || format!("early marker: {marker} lacks {due:?}"));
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

    /// The earliest arrival of a record that no sink has got, or with `in_archive` that the archive lacks.
    pub fn first_owed(&self, stream: &MemoryStream, in_archive: bool) -> Option<i64> {
        let contents = stream.contents.lock();
        let records = contents.shards.iter().flat_map(|shard| &shard.records);
        let owed = records.filter(|record| {
            let pair = (record.key.clone(), number(&record.data));
            if in_archive { !self.archived.contains_key(&pair) } else { !self.accepted.contains(&pair) }
        });
        owed.map(|record| record.arrival).min()
    }

    pub fn missing(&self, stream: &MemoryStream) -> Option<Pair> {
        stream.contents.lock().written.pairs.iter().find(|pair| !self.accepted.contains(*pair)).cloned()
    }
}
