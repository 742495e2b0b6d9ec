//! Parked records. Each key has a log of numbered, create-only slots, and the highest slot holds the log's state.
//!
//! Parking and closing both take the next number, so a replay cannot close a log behind a record that is being parked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::StateStore;
use super::format::Stored;
use super::names::{digest, numbered, split_numbered};
use crate::model::{JobState, Life, Page, Position, RawRecord, Record, RecordBuffer, Result, Shard, ShardKey, time};

const FOLDER: &str = "sideline";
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
    pub shard: Arc<str>,
    #[serde(flatten)]
    pub position: Position,
}

impl Place {
    pub fn of(record: RawRecord<'_>) -> Self {
        Self { generation: record.generation(), shard: record.shard().key.shard.clone(), position: record.position() }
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
    /// The last record parked from each shard. It and all of the key before it are settled.
    pub marks: Vec<Place>,
    #[serde(skip)]
    pub slot: u64,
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
            marks: Vec::new(),
            // A log that starts after an earlier one was swept outranks whatever a frozen writer of that one adds.
            slot: u64::try_from(record.arrival()).unwrap_or(0).saturating_mul(1000).min(u64::MAX / 2),
        }
    }

    pub fn covers(&self, record: RawRecord<'_>) -> bool {
        self.marks.iter().any(|mark| {
            (mark.generation, &*mark.shard) == (record.generation(), record.shard().id())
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
        let Place { generation, shard, position } = &entry.place;
        records
            .push_base64(position.sequence.as_str(), self.key.as_deref(), entry.data_base64.as_bytes(), entry.arrival)
            .ok()?;
        records.entries[0].subsequence = position.subsequence;
        records.entries[0].timestamp = entry.timestamp;
        let life = Arc::new(Life::new(Shard::new(&self.stream, shard), *generation, time::Moment::default()));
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
    store: StateStore,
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

    /// The log's present state. `known` saves a read where it is still the highest slot.
    pub async fn head(&self, known: Option<&Head>) -> Result<Option<Head>> {
        loop {
            let Some(&slot) = self.slots().await?.last() else { return Ok(None) };
            if let Some(known) = known.filter(|known| known.slot == slot) {
                return Ok(Some(known.clone()));
            }
            if let Some(head) = self.head_at(slot).await? {
                return Ok(Some(head));
            }
        }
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

    /// Writes the slot after `head`. False means that another writer came first, so the head must be read again.
    pub async fn append(&self, head: &mut Head, entries: &[Entry]) -> Result<bool> {
        head.slot += 1;
        head.written_at = time::local_now();
        if !self.store.create(&numbered(&self.folder, head.slot), &Slot { head: &*head, entries }).await? {
            return Ok(false);
        }
        let slots = self.slots().await?;
        if slots.last() != Some(&head.slot) {
            return Ok(false);
        }
        self.store.prune(&self.folder, &slots[..slots.partition_point(|slot| *slot < head.cursor.slot)]).await?;
        Ok(true)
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
