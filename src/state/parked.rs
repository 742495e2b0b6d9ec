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
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny, Visitor};
use serde::{Deserialize, Serialize};

use super::StateStore;
use super::format::Stored;
use super::job_state::JobState;
use super::names::{NUMBERED, numbered, split_numbered};
use crate::record::{Page, Position, RawRecord, Record, RecordBuffer, Shard, ShardKey, ShardSession};
use crate::util::{Result, digest, time};

const FOLDER: &str = "sideline";
/// A head that is further behind is found by a listing.
const LONGEST_WALK: u64 = 4;
/// Repeats come from shards that have not ended, which are a key's latest.
const MARKS_KEPT: usize = 16;
/// A write that timed out can still land. In an empty folder it would revive its records.
const CLOSED_LOG_KEPT: Duration = Duration::from_mins(15);

/// A slot's head comes before its entries, and nearly always lies within so many bytes.
const HEAD_BYTES: usize = 16 << 10;
const ENTRIES_START: &[u8] = b",\n  \"entries\": [";
/// A multiple of three, so that the pieces of base64 join up.
const ENCODED_AT_ONCE: usize = 48 << 10;

/// A parked record. `D` holds its data, which can be large and is therefore never kept as text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry<D> {
    #[serde(flatten)]
    pub place: Place,
    pub offset: u64,
    pub arrival: i64,
    pub timestamp: i64,
    #[serde(rename = "data_base64")]
    pub data: D,
    pub error: String,
    pub attempts: u32,
    pub parked_at: i64,
    /// go-dmux's group, cluster, type and meta.
    #[serde(flatten)]
    pub labels: serde_json::Map<String, serde_json::Value>,
}

/// Data that is written as base64.
pub(crate) struct Encoded<'a>(pub &'a [u8]);

impl fmt::Display for Encoded<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chunks(ENCODED_AT_ONCE).try_for_each(|piece| f.write_str(&base64_simd::STANDARD.encode_to_string(piece)))
    }
}

impl Serialize for Encoded<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Data that is read from base64.
#[derive(Default)]
pub(crate) struct Decoded(Vec<u8>);

impl<'de> Deserialize<'de> for Decoded {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Base64;

        impl Visitor<'_> for Base64 {
            type Value = Decoded;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("base64")
            }

            fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Decoded, E> {
                base64_simd::STANDARD.decode_to_vec(text).map(Decoded).map_err(|_| E::custom("the data is not base64"))
            }
        }

        deserializer.deserialize_str(Base64)
    }
}

/// A parked record as it is read back. Its data has moved from `entry` into `record`.
pub(crate) struct Restored {
    /// The log's cursor once the record is delivered.
    pub next: Cursor,
    pub entry: Entry<Decoded>,
    pub record: Record,
}

/// What a read of a slot with a limit gives.
pub(crate) enum SlotRead {
    Records(Vec<Restored>),
    TooLarge { bytes: usize },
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
            epoch: record.page.session.epoch,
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
    pub read_for: time::LogicalTime,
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
            read_for: time::LogicalTime::default(),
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
                == (record.generation(), record.page.session.epoch, record.shard().id())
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

    fn restore(&self, entry: &mut Entry<Decoded>) -> Record {
        let mut records = RecordBuffer::default();
        let Place { generation, epoch, shard, position } = &entry.place;
        let Decoded(data) = std::mem::take(&mut entry.data);
        records.push_owned(position.sequence.as_str(), self.key.as_deref(), data, entry.arrival);
        records.entries[0].subsequence = position.subsequence;
        records.entries[0].timestamp = entry.timestamp;
        let session =
            Arc::new(ShardSession::new(Shard::new(&self.stream, shard), *generation, self.read_for).in_epoch(*epoch));
        let page = Page { session, first_offset: entry.offset, records };
        Record { page: Arc::new(page), index: 0, value: Ok(()) }
    }

    /// The entries of `slot` that lie at or past the cursor, each with the cursor that follows it.
    fn pending<D>(&self, slot: u64, entries: Vec<Entry<D>>) -> impl Iterator<Item = (Cursor, Entry<D>)> {
        let with_next = entries.into_iter().zip(1..).map(move |(entry, next)| (Cursor { slot, entry: next }, entry));
        with_next.filter(|(next, _)| *next > self.cursor)
    }

    fn restore_pending(&self, slot: u64, entries: Vec<Entry<Decoded>>) -> Vec<Restored> {
        let restore = |(next, mut entry)| Restored { next, record: self.restore(&mut entry), entry };
        self.pending(slot, entries).map(restore).collect()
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
        let names = store.list_ends(FOLDER, NUMBERED).await?;
        let highest: BTreeMap<_, _> = names.iter().filter_map(|name| split_numbered(name)).collect();
        Ok(highest
            .into_iter()
            .map(|(folder, slot)| (Self { store: store.clone(), folder: folder.into() }, slot))
            .collect())
    }

    pub async fn slots(&self) -> Result<Vec<u64>> {
        self.store.numbers(&self.folder).await
    }

    async fn highest_slot(&self) -> Result<Option<u64>> {
        Ok(self.store.end_numbers(&self.folder).await?.pop())
    }

    /// The log's present state. With an earlier one that is `known`, the cost does not depend on the log's length.
    pub async fn head(&self, known: Option<&Head>) -> Result<Option<Head>> {
        if let Some(known) = known
            && let Some(head) = self.walk_from(known).await?
        {
            return Ok(Some(head));
        }
        loop {
            let Some(slot) = self.highest_slot().await? else { return Ok(None) };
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

    /// It leaves the slot's records unread, since they can be large.
    pub async fn head_at(&self, slot: u64) -> Result<Option<Head>> {
        let name = numbered(&self.folder, slot);
        let Some(start) = self.store.read_start(&name, HEAD_BYTES).await? else { return Ok(None) };
        let head = if start.is_whole() {
            Some(self.store.decode::<Head>(&name, &start.bytes)?)
        } else if let Some(end) = memchr::memmem::find(&start.bytes, ENTRIES_START) {
            Some(self.store.decode(&name, &[&start.bytes[..end], b"}"].concat())?)
        } else {
            self.store.read(&name).await?
        };
        Ok(head.map(|head| Head { slot, ..head }))
    }

    async fn entries<D: DeserializeOwned>(&self, slot: u64) -> Result<Vec<Entry<D>>> {
        let stored = self.store.read::<Slot<Head, Vec<Entry<D>>>>(&numbered(&self.folder, slot)).await?;
        Ok(stored.map_or_else(Vec::new, |slot| slot.entries))
    }

    /// The records of one slot that lie at or past the cursor.
    pub async fn records(&self, head: &Head, slot: u64) -> Result<Vec<Restored>> {
        Ok(head.restore_pending(slot, self.entries(slot).await?))
    }

    /// As [`records`](Self::records), if the slot has at most `limit` bytes.
    pub async fn records_within(&self, head: &Head, slot: u64, limit: usize) -> Result<SlotRead> {
        let name = numbered(&self.folder, slot);
        Ok(match self.store.read_start(&name, limit).await? {
            None => SlotRead::Records(Vec::new()),
            Some(start) if start.size > limit => SlotRead::TooLarge { bytes: start.size },
            Some(start) => {
                let stored: Slot<Head, _> = self.store.decode(&name, &start.bytes)?;
                SlotRead::Records(head.restore_pending(slot, stored.entries))
            }
        })
    }

    /// The oldest entry that is still parked, without its data. None if a replay has just taken the last.
    pub async fn oldest_entry(&self, head: &Head) -> Result<Option<Entry<IgnoredAny>>> {
        let mut slots = self.store.end_numbers(&self.folder).await?;
        slots.retain(|slot| *slot > head.cursor.slot);
        for slot in [head.cursor.slot].into_iter().chain(slots) {
            if let Some((_, entry)) = head.pending(slot, self.entries(slot).await?).next() {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Writes `next` as the slot after the one that it was copied from, and gives it back as it is stored.
    ///
    /// None means that another writer came first, so the head must be read again.
    pub async fn append(&self, next: Head, entries: &[Entry<Encoded<'_>>]) -> Result<Option<Head>> {
        let head =
            Head { slot: next.slot + 1, written_at: time::local_now(), stamp: fastrand::u32(1..), ..next.clone() };
        if !self.store.create(&numbered(&self.folder, head.slot), &Slot { head: &head, entries }).await? {
            return Ok(None);
        }
        let counts =
            (!next.is_new() && self.is_unchanged(&next).await?) || self.highest_slot().await? == Some(head.slot);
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
