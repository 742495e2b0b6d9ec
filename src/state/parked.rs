//! Parked records. Each key has a log of numbered, create-only slots, and the highest slot holds the log's state.
//!
//! Parking and closing both take the next number, so a replay cannot close a log behind a record that is being parked.
//!
//! Pruning frees numbers, so a writer that is behind can create a slot that nobody will read. A listing would show that,
//! at a cost that grows with the log. Instead:
//!
//! 1. Slots are pruned one by one, from the lowest.
//! 2. So while a true slot is still there, none above it has been pruned, and each of those is true as well.
//! 3. A writer that finds the slot before its own unchanged therefore knows that its write counts. Only otherwise does
//!    it list the log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::StateStore;
use super::format::Stored;
use super::names::{digest, numbered, split_numbered};
use crate::model::{JobState, Life, Page, Position, RawRecord, Record, RecordBuffer, Result, Shard, ShardKey, time};

const FOLDER: &str = "sideline";
/// A head that is further behind is found by a listing.
const LONGEST_WALK: u64 = 4;
/// Repeats come from shards that have not ended, which are a key's latest.
const MARKS_KEPT: usize = 16;
/// A write that timed out can still land. In an empty folder it would revive its records.
const CLOSED_LOG_KEPT: Duration = Duration::from_mins(15);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    #[serde(flatten)]
    pub place: Place,
    pub offset: u64,
    pub arrival: i64,
    pub timestamp: i64,
    pub data_base64: String,
    pub error: String,
    pub attempts: u32,
    pub parked_at: i64,
    /// go-dmux's group, cluster, type and meta.
    #[serde(flatten)]
    pub labels: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Place {
    pub generation: u64,
    /// Of the decoding. Under another, the same position is another record.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub epoch: u64,
    pub shard: Arc<str>,
    #[serde(flatten)]
    pub position: Position,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Place {
    pub fn of(record: RawRecord<'_>) -> Self {
        Self {
            generation: record.generation(),
            epoch: record.page.life.epoch,
            shard: record.shard().key.shard.clone(),
            position: record.position(),
        }
    }
}

/// The next entry to replay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub slot: u64,
    pub entry: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    pub stream: String,
    pub key: Option<String>,
    /// The log holds one record that no other follows.
    pub alone: bool,
    pub open: bool,
    pub cursor: Cursor,
    pub written_at: i64,
    /// Tells two writes of one slot apart, even within a millisecond.
    #[serde(default)]
    stamp: u32,
    /// The last record parked from each shard. It and all of the key before it are settled.
    pub marks: Vec<Place>,
    #[serde(skip)]
    pub slot: u64,
    /// Goes with each restored record, by which a replay knows its log.
    #[serde(skip)]
    pub read_for: time::Moment,
}

impl Head {
    pub fn new(record: RawRecord<'_>, alone: bool) -> Self {
        Self {
            stream: record.shard().stream().into(),
            key: record.key().map(Into::into),
            alone,
            open: false,
            cursor: Cursor::default(),
            written_at: 0,
            stamp: 0,
            read_for: time::Moment::default(),
            marks: Vec::new(),
            // A log that starts after an earlier one was swept outranks whatever a frozen writer of that one adds.
            slot: u64::try_from(record.arrival()).unwrap_or(0).saturating_mul(1000).min(u64::MAX / 2),
        }
    }

    fn is_new(&self) -> bool {
        self.written_at == 0 && self.stamp == 0
    }

    pub fn covers(&self, record: RawRecord<'_>) -> bool {
        self.marks.iter().any(|mark| {
            (mark.generation, mark.epoch, &*mark.shard)
                == (record.generation(), record.page.life.epoch, record.shard().id())
                && mark.position.compare(record.sequence(), record.subsequence()).is_ge()
        })
    }

    pub fn mark(&mut self, place: &Place) {
        self.marks.retain(|mark| mark.shard != place.shard);
        self.marks.push(place.clone());
        self.marks.drain(..self.marks.len().saturating_sub(MARKS_KEPT));
    }

    /// Whether a restore could still bring back one of the marked records.
    fn guards_repeats(&self, state: &JobState) -> bool {
        self.marks.iter().filter(|mark| mark.generation == state.origin.of_stream(&self.stream)).any(|mark| {
            let stored = state.positions.get(&ShardKey::new(&self.stream, &mark.shard));
            stored.is_none_or(|stored| !stored.ended && stored.position().as_ref() < Some(&mark.position))
        })
    }

    pub fn restore(&self, entry: &Entry) -> Option<Record> {
        let mut records = RecordBuffer::default();
        let Place { generation, epoch, shard, position } = &entry.place;
        records
            .push_base64(position.sequence.as_str(), self.key.as_deref(), entry.data_base64.as_bytes(), entry.arrival)
            .ok()?;
        records.entries[0].subsequence = position.subsequence;
        records.entries[0].timestamp = entry.timestamp;
        let life = Arc::new(Life::new(Shard::new(&self.stream, shard), *generation, self.read_for).in_epoch(*epoch));
        let page = Page { life, first_offset: entry.offset, records };
        Some(Record { page: Arc::new(page), index: 0, value: Ok(()) })
    }
}

#[derive(Serialize, Deserialize)]
struct Slot<H, E> {
    #[serde(flatten)]
    head: H,
    entries: E,
}

impl Stored for Head {}

impl<H, E> Stored for Slot<H, E> {}

#[derive(Clone, Debug)]
pub(crate) struct Log {
    pub(super) store: StateStore,
    pub folder: String,
}

impl Log {
    pub fn of(store: &StateStore, record: RawRecord<'_>, alone: bool) -> Self {
        let place = alone.then(|| (record.generation(), record.shard().id(), record.sequence(), record.subsequence()));
        let identity = serde_json::json!([record.shard().stream(), record.key(), place]);
        Self { store: store.clone(), folder: format!("{FOLDER}/{}", digest(&identity.to_string())) }
    }

    /// Every log, with the number of its highest slot.
    pub async fn all(store: &StateStore) -> Result<Vec<(Self, u64)>> {
        let names = store.list(FOLDER).await?;
        let highest: BTreeMap<_, _> = names.iter().filter_map(|name| split_numbered(name)).collect();
        Ok(highest
            .into_iter()
            .map(|(folder, slot)| (Self { store: store.clone(), folder: folder.into() }, slot))
            .collect())
    }

    pub async fn slots(&self) -> Result<Vec<u64>> {
        self.store.numbers(&self.folder).await
    }

    /// The log's present state. With an earlier one that is `known`, the cost does not depend on the log's length.
    pub async fn head(&self, known: Option<&Head>) -> Result<Option<Head>> {
        if let Some(known) = known
            && let Some(head) = self.walk_from(known).await?
        {
            return Ok(Some(head));
        }
        loop {
            let Some(&slot) = self.slots().await?.last() else { return Ok(None) };
            if let Some(head) = self.head_at(slot).await? {
                return Ok(Some(head));
            }
        }
    }

    /// As [`head`](Self::head), where a listing has just shown `highest`. That saves listing the log again.
    pub async fn listed_head(&self, highest: u64) -> Result<Option<Head>> {
        match self.head_at(highest).await? {
            None => self.head(None).await,
            head => Ok(head),
        }
    }

    async fn walk_from(&self, known: &Head) -> Result<Option<Head>> {
        let mut head = known.clone();
        for _ in 0..LONGEST_WALK {
            match self.head_at(head.slot + 1).await? {
                Some(next) => head = next,
                None => return Ok(self.is_unchanged(known).await?.then_some(head)),
            }
        }
        Ok(None)
    }

    /// Step 2.
    async fn is_unchanged(&self, known: &Head) -> Result<bool> {
        let stored = self.head_at(known.slot).await?;
        Ok(stored.is_some_and(|stored| stored.written_at == known.written_at && stored.stamp == known.stamp))
    }

    pub async fn head_at(&self, slot: u64) -> Result<Option<Head>> {
        Ok(self.store.read::<Head>(&numbered(&self.folder, slot)).await?.map(|head| Head { slot, ..head }))
    }

    /// The records of one slot that lie at or past the cursor, each with the cursor that follows it.
    pub async fn entries(&self, head: &Head, slot: u64) -> Result<Vec<(Cursor, Entry, Record)>> {
        let name = numbered(&self.folder, slot);
        let stored = self.store.read::<Slot<Head, Vec<Entry>>>(&name).await?.map_or_else(Vec::new, |slot| slot.entries);
        let pending = stored.into_iter().enumerate().filter(|(entry, _)| Cursor { slot, entry: *entry } >= head.cursor);
        pending
            .map(|(index, entry)| {
                let record = head.restore(&entry).ok_or_else(|| self.store.damaged(&name, "the data is not base64"))?;
                Ok((Cursor { slot, entry: index + 1 }, entry, record))
            })
            .collect()
    }

    /// Writes `next` as the slot after the one that it was copied from, and gives it back as it is stored.
    ///
    /// None means that another writer came first, so the head must be read again.
    pub async fn append(&self, next: Head, entries: &[Entry]) -> Result<Option<Head>> {
        let head =
            Head { slot: next.slot + 1, written_at: time::local_now(), stamp: fastrand::u32(1..), ..next.clone() };
        if !self.store.create(&numbered(&self.folder, head.slot), &Slot { head: &head, entries }).await? {
            return Ok(None);
        }
        let counts =
            (!next.is_new() && self.is_unchanged(&next).await?) || self.slots().await?.last() == Some(&head.slot);
        Ok(counts.then_some(head))
    }

    /// Removes the slots that a replay has passed, until `is_stopped`.
    pub async fn prune(&self, head: &Head, is_stopped: impl Fn() -> bool) -> Result<()> {
        for slot in
            self.slots().await?.into_iter().take_while(|slot| *slot < head.cursor.slot.min(head.slot) && !is_stopped())
        {
            self.store.delete(&numbered(&self.folder, slot)).await?;
        }
        Ok(())
    }

    /// Removes a closed log once no repeat needs its marks.
    pub async fn sweep(&self, head: &Head, state: &JobState) -> Result<()> {
        if head.open
            || head.guards_repeats(state)
            || time::between(head.written_at, time::local_now()) < CLOSED_LOG_KEPT
        {
            return Ok(());
        }
        let slots = self.slots().await?;
        self.store.prune(&self.folder, &slots[..slots.partition_point(|slot| *slot <= head.slot)]).await
    }
}
