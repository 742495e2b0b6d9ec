use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::RwLock;
use serde_json::{Map, Value};

use crate::dmux::{Cause, Sideline, SidelineSettings};
use crate::memory::Allowance;
use crate::record::{RawRecord, Record};
use crate::state::StateStore;
use crate::state::parked::{Encoded, Entry, Head, Log, Place};
use crate::state::replays::give_way;
use crate::util::time::{self, LogicalTime};
use crate::util::{ErrorKind, Result};

const GROUP_BYTES: usize = 1 << 20;
/// What all writes in flight may take, beside the byte budget.
const WRITE_BYTES: usize = 16 << 20;
/// A record that is being parked exists as base64, in a body that doubles as it grows.
const WRITE_COPIES: usize = 4;
pub(super) const PARALLEL_READS: usize = 8;

/// Parks records in the state store, where they outlast restarts, reshards and rescales.
///
/// Give it the fetcher's store. Clones share what they know of parked keys.
///
/// ```
/// use shardmux::{Selection, StateStore, StoreSideline};
///
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let sideline = StoreSideline::new(StateStore::memory(), &Default::default());
/// sideline.list(&Selection::all(), |parked| println!("{:?}: {}", parked.record.key(), parked.error)).await?;
/// assert_eq!(sideline.discard(&Selection::key("order-17")).await?, 0);
/// # Ok::<(), shardmux::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct StoreSideline {
    pub(super) store: StateStore,
    labels: Arc<Map<String, Value>>,
    index: Arc<RwLock<Index>>,
    /// Lets a job with nothing parked skip the lock.
    known_logs: Arc<AtomicUsize>,
    writes: Allowance,
    /// It only holds back the followers of keys that earlier runs have parked.
    is_passive: bool,
}

#[derive(Debug, Default)]
struct Index {
    loaded_at: LogicalTime,
    /// Each log's head by its folder, and when that was true.
    logs: BTreeMap<String, (LogicalTime, Option<Arc<Head>>)>,
    by_key: HashMap<String, Vec<Arc<Head>>>,
    open: usize,
}

impl StoreSideline {
    /// The group, cluster, type and meta of `settings` are stored with each entry.
    pub fn new(store: StateStore, settings: &SidelineSettings) -> Self {
        let labels = [
            ("consumerGroupName", settings.consumer_group_name.clone().into()),
            ("clusterName", settings.cluster_name.clone().into()),
            ("type", settings.connection_type.clone().into()),
            ("sidelineMeta", settings.meta.clone()),
        ];
        let labels = labels
            .into_iter()
            .filter(|(_, value): &(_, Value)| !value.is_null())
            .map(|(name, value)| (name.into(), value));
        Self {
            store,
            labels: Arc::new(labels.collect()),
            index: Arc::default(),
            known_logs: Arc::default(),
            writes: Allowance::new(WRITE_BYTES),
            is_passive: false,
        }
    }

    /// For a job whose sideline is off. It must be [reloaded](Self::reload) once before its first record.
    pub(crate) fn passive(store: StateStore) -> Self {
        Self { is_passive: true, ..Self::new(store, &SidelineSettings::default()) }
    }

    /// Whether no key was parked, or lately handed back, as of the last refresh.
    pub(crate) fn is_empty(&self) -> bool {
        self.known_logs.load(Ordering::SeqCst) == 0
    }

    fn known(&self, log: &Log) -> Option<Arc<Head>> {
        self.index.read().logs.get(&log.folder)?.1.clone()
    }

    fn change_index(&self, change: impl FnOnce(&mut Index)) {
        let index = &mut *self.index.write();
        change(index);
        (index.by_key, index.open) = Default::default();
        for head in index.logs.values().filter_map(|(_, head)| head.as_ref()) {
            index.open += usize::from(head.open);
            if let Some(key) = head.key.clone()
                && !head.alone
            {
                index.by_key.entry(key).or_default().push(head.clone());
            }
        }
        self.known_logs.store(index.logs.len(), Ordering::SeqCst);
    }

    fn remember(&self, log: &Log, head: Option<Head>) {
        self.change_index(|index| {
            drop(index.logs.insert(log.folder.clone(), (LogicalTime::now(), head.map(Arc::new))))
        });
    }

    pub(crate) async fn reload(&self) -> Result<()> {
        let began = LogicalTime::now();
        let read = |(log, slot): (Log, u64)| async move {
            let head = match self.known(&log).filter(|known| known.slot == slot) {
                Some(known) => Some(known),
                None => log.listed_head(slot).await?.map(Arc::new),
            };
            Ok::<_, crate::util::Error>((log.folder, (began, head)))
        };
        let mut logs: BTreeMap<_, _> =
            stream::iter(Log::all(&self.store).await?).map(read).buffered(PARALLEL_READS).try_collect().await?;
        self.change_index(|index| {
            if index.loaded_at < began {
                // What was parked while the listing ran is newer than the listing.
                logs.extend(std::mem::take(&mut index.logs).into_iter().filter(|(_, (seen, _))| *seen > began));
                index.loaded_at = began;
                index.logs = logs;
            }
        });
        Ok(())
    }

    /// As many of `followers` as make one write.
    fn group<'a>(&self, followers: &'a [Record<impl Sized>]) -> Vec<Entry<Encoded<'a>>> {
        let mut entries = Vec::new();
        let mut bytes = 0;
        for record in followers {
            entries.push(self.entry(record.raw(), "an earlier record of its key is parked", 0));
            bytes += 512 + base64_simd::STANDARD.encoded_length(record.data().len());
            if bytes >= GROUP_BYTES {
                break;
            }
        }
        entries
    }

    fn entry<'a>(&self, record: RawRecord<'a>, error: &str, attempts: u32) -> Entry<Encoded<'a>> {
        Entry {
            place: Place::of(record),
            offset: record.offset(),
            arrival: record.arrival(),
            timestamp: record.entry().timestamp,
            data: Encoded(record.data()),
            error: error.into(),
            attempts,
            parked_at: time::local_now(),
            labels: (*self.labels).clone(),
        }
    }
}

#[async_trait]
impl<T: Send + Sync + 'static> Sideline<Record<T>> for StoreSideline {
    fn is_parked(&self, record: &Record<T>) -> bool {
        if self.is_empty() {
            return false;
        }
        let index = self.index.read();
        let record = record.raw();
        let mut heads = record.key().and_then(|key| index.by_key.get(key)).into_iter().flatten();
        // A repeat of what was replayed or dropped comes here too, and is settled unsent.
        heads.any(|head| head.stream == record.shard().stream() && (head.open || head.covers(record)))
    }

    fn parked_keys(&self) -> usize {
        self.index.read().open
    }

    async fn park(&self, record: &Record<T>, cause: &Cause) -> Result<()> {
        let record = record.raw();
        let alone = !cause.holds_key;
        let log = Log::of(&self.store, record, alone);
        let _room = self.writes.take(WRITE_COPIES * record.data().len()).await;
        let entry = self.entry(record, &cause.error, cause.attempts);
        loop {
            let known = self.known(&log);
            let mut head = log.head(known.as_deref()).await?.unwrap_or_else(|| Head::new(record, alone));
            let stored = if head.covers(record) {
                Some(head)
            } else {
                head.open = true;
                head.mark(&entry.place);
                log.append(head, std::slice::from_ref(&entry)).await?
            };
            if stored.is_some() {
                self.remember(&log, stored);
                return Ok(());
            }
        }
    }

    async fn follow(&self, records: &[Record<T>]) -> Result<usize> {
        let Some(first) = records.first() else { return Ok(0) };
        let log = Log::of(&self.store, first.raw(), false);
        let sizes = records.iter().map(|record| record.data().len());
        let group = sizes.clone().sum::<usize>().min(GROUP_BYTES + sizes.max().unwrap_or(0));
        let room = self.writes.take(WRITE_COPIES * group).await;
        let known = self.known(&log);
        // A write on a head that is out of date fails, so an open one is tried without a look at the store.
        let mut guess = known.as_deref().filter(|known| known.open).cloned();
        loop {
            let current = match guess.take() {
                Some(head) => Some(head),
                None => log.head(known.as_deref()).await?,
            };
            let Some(mut head) = current else {
                self.remember(&log, None);
                return Ok(0);
            };
            let repeats = records.iter().take_while(|record| head.covers(record.raw())).count();
            let entries = if head.open { self.group(&records[repeats..]) } else { Vec::new() };
            if entries.is_empty() {
                self.remember(&log, Some(head));
                return Ok(repeats);
            }
            for entry in entries.iter() {
                head.mark(&entry.place);
            }
            if let Some(stored) = log.append(head, &entries).await? {
                self.remember(&log, Some(stored));
                let count = repeats + entries.len();
                drop((entries, room));
                give_way(&log).await;
                return Ok(count);
            }
        }
    }

    async fn refresh(&self, batch: &[Record<T>]) -> Result<()> {
        // Another subtask may have parked a key in a shard's parent, or in the shard itself, before we began to read it.
        let loaded_at = self.index.read().loaded_at;
        if batch.first().is_some_and(|record| record.page.session.opened <= loaded_at) {
            return Ok(());
        }
        match self.reload().await {
            // A job that parks nothing delivers through an outage of its store.
            Err(error) if error.kind() == ErrorKind::Store && self.is_passive && self.is_empty() => {
                self.change_index(|index| index.loaded_at = LogicalTime::now());
                Ok(())
            }
            outcome => outcome,
        }
    }
}
