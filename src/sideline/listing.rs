//! What is parked.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::parking::PARALLEL_READS;
use super::{Selection, StoreSideline};
use crate::record::{Position, Record};
use crate::state::parked::{Entry, Head, Log, Place, Restored};
use crate::util::{Error, Result};

/// A record in the sideline.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParkedRecord {
    /// The record as it was read.
    pub record: Record,
    /// Why it was parked.
    pub error: String,
    /// How often the sink was tried; 0 for one that followed its key.
    pub attempts: u32,
    /// When it was parked, in epoch milliseconds.
    pub parked_at: i64,
    pub(crate) labels: serde_json::Map<String, serde_json::Value>,
}

impl ParkedRecord {
    /// For a sink that keeps a sideline of its own.
    pub fn new(record: Record, error: String, attempts: u32, parked_at: i64) -> Self {
        Self { record, error, attempts, parked_at, labels: Default::default() }
    }
}

impl From<Restored> for ParkedRecord {
    fn from(Restored { entry, record, .. }: Restored) -> Self {
        let Entry { error, attempts, parked_at, labels, .. } = entry;
        Self { record, error, attempts, parked_at, labels }
    }
}

/// A parked key, and why its oldest record is parked.
#[derive(Clone, Debug, Serialize)]
pub struct ParkedKey {
    /// The stream's name.
    pub stream: String,
    /// None for records without a key.
    pub key: Option<String>,
    /// The sink's words.
    pub error: String,
    /// In epoch milliseconds.
    pub parked_at: i64,
}

/// Tells of the first few parked keys again and again, and reads each one's oldest record only once.
#[derive(Default)]
pub(crate) struct ParkedSample {
    /// By the folder of the log and the place of the record in it.
    known: BTreeMap<(String, u64, usize), ParkedKey>,
    pub all_keys: usize,
    pub keys: Vec<ParkedKey>,
}

impl ParkedSample {
    const MOST_KEYS: usize = 20;

    /// Adds the keys of another sideline, until the next refresh.
    pub fn add(&mut self, keys: Vec<ParkedKey>) {
        self.all_keys += keys.len();
        self.keys.extend(keys);
        self.keys.truncate(Self::MOST_KEYS);
    }

    pub async fn refresh(&mut self, sideline: &StoreSideline) -> Result<()> {
        let logs = sideline.selected(&Selection::all()).await?;
        let mut known = BTreeMap::new();
        self.all_keys = logs.len();
        self.keys.clear();
        for (log, head) in logs.into_iter().take(Self::MOST_KEYS) {
            let place = (log.folder.clone(), head.cursor.slot, head.cursor.entry);
            let key = match self.known.remove(&place) {
                Some(key) => Some(key),
                None => oldest_of(&log, &head).await?,
            };
            self.keys.extend(key.clone());
            known.extend(key.map(|key| (place, key)));
        }
        self.known = known;
        Ok(())
    }
}

/// None if a replay has just taken the last record.
async fn oldest_of(log: &Log, head: &Head) -> Result<Option<ParkedKey>> {
    let as_key = |Entry { error, parked_at, .. }| ParkedKey {
        stream: head.stream.clone(),
        key: head.key.clone(),
        error,
        parked_at,
    };
    Ok(log.oldest_entry(head).await?.map(as_key))
}

/// Two processes that hold one shard for a moment can both write a record. Only its first copy counts.
#[derive(Default)]
pub(super) struct Seen(BTreeMap<(u64, u64, Arc<str>), Position>);

impl Seen {
    pub fn is_new(&mut self, place: &Place) -> bool {
        let shard = (place.generation, place.epoch, place.shard.clone());
        self.0.get(&shard).is_none_or(|last| *last < place.position) && {
            self.0.insert(shard, place.position.clone());
            true
        }
    }
}

impl StoreSideline {
    pub(super) async fn heads(&self) -> Result<Vec<(Log, Head)>> {
        let read = |(log, slot): (Log, u64)| async move {
            Ok::<_, Error>(log.listed_head(slot).await?.map(|head| (log, head)))
        };
        let heads: Vec<_> =
            stream::iter(Log::all(&self.store).await?).map(read).buffered(PARALLEL_READS).try_collect().await?;
        let mut heads: Vec<_> = heads.into_iter().flatten().collect();
        let order = |head: &Head| {
            (head.stream.clone(), head.key.clone(), head.slot, head.marks.last().map(|mark| mark.position.clone()))
        };
        heads.sort_by_cached_key(|(_, head)| order(head));
        Ok(heads)
    }

    pub(super) async fn selected(&self, selection: &Selection) -> Result<Vec<(Log, Head)>> {
        let mut heads = self.heads().await?;
        heads.retain(|(_, head)| head.open && selection.covers(head));
        Ok(heads)
    }

    pub(crate) async fn count_parked_keys(&self) -> Result<usize> {
        Ok(self.selected(&Selection::all()).await?.len())
    }

    /// Holds `selection` to the keys that are parked now. It reads none of their records.
    pub(crate) async fn narrow(&self, mut selection: Selection) -> Result<Selection> {
        let heads = self.selected(&selection).await?;
        selection.among = Some(heads.into_iter().map(|(_, head)| (head.stream, head.key)).collect());
        Ok(selection)
    }

    /// The oldest record of the first key that is selected.
    pub(crate) async fn first_record(&self, selection: &Selection) -> Result<Option<ParkedRecord>> {
        for (log, head) in self.selected(selection).await? {
            for slot in log.slots().await?.into_iter().filter(|slot| *slot >= head.cursor.slot) {
                if let Some(first) = log.records(&head, slot).await?.into_iter().next() {
                    return Ok(Some(first.into()));
                }
            }
        }
        Ok(None)
    }

    /// Each selected key, with the error of its oldest record. It reads no later one.
    pub(crate) async fn keys(&self, selection: &Selection) -> Result<Vec<ParkedKey>> {
        let oldest = |(log, head)| async move { oldest_of(&log, &head).await };
        let keys = stream::iter(self.selected(selection).await?).map(oldest).buffered(PARALLEL_READS);
        Ok(keys.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// Calls `visit` with the selected keys' records, oldest first for each key.
    pub async fn list(&self, selection: &Selection, mut visit: impl FnMut(ParkedRecord)) -> Result<()> {
        for (log, head) in self.selected(selection).await? {
            let mut seen = Seen::default();
            for slot in log.slots().await?.into_iter().filter(|slot| *slot >= head.cursor.slot) {
                let records = log.records(&head, slot).await?.into_iter();
                for restored in records.filter(|restored| seen.is_new(&restored.entry.place)) {
                    visit(restored.into());
                }
            }
        }
        Ok(())
    }
}
