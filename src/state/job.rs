//! Reads the snapshots of all subtasks, past and present, and merges them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::store::{numbered, split_numbered};
use super::writer::folder_of;
use super::{Generation, StateStore};
use crate::model::{Checkpoint, Error, ErrorKind, Result, ShardKey, Snapshot};

const PARALLEL_READS: usize = 16;
const ATTEMPTS: usize = 50;

/// The merged snapshots of a job: what a restore at any parallelism starts from.
///
/// ```
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let state = shardmux::StateStore::memory().load().await?;
/// assert_eq!((state.generation(), state.shards().count()), (0, 0));
/// # Ok::<(), shardmux::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug, Default)]
pub struct JobState {
    pub(crate) origin: Arc<Generation>,
    /// The latest snapshot of each index, whatever its generation.
    pub(crate) latest: BTreeMap<u32, Arc<Snapshot>>,
    pub(crate) positions: BTreeMap<ShardKey, Checkpoint>,
}

impl JobState {
    /// The number of resets and imports so far.
    pub fn generation(&self) -> u64 {
        self.origin.generation
    }

    /// The furthest stored position of each shard, ordered by stream and shard.
    pub fn shards(&self) -> impl Iterator<Item = &Checkpoint> {
        self.positions.values()
    }

    /// The latest snapshot of each subtask index in this generation.
    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.latest.values().map(|snapshot| &**snapshot).filter(|snapshot| snapshot.generation == self.generation())
    }

    /// The lowest watermark of the subtasks that are not idle, or the highest if all are.
    ///
    /// There is none until every subtask has stored a watermark or is idle.
    pub fn watermark(&self) -> Option<i64> {
        let parallelism = self.newest()?.subtask.parallelism;
        let members: Vec<_> = self.snapshots().filter(|member| member.subtask.parallelism == parallelism).collect();
        if members.len() < parallelism as usize {
            return None;
        }
        let lowest = members.iter().filter(|member| !member.idle).map(|member| member.watermark).min();
        lowest.unwrap_or_else(|| members.iter().filter_map(|member| member.watermark).max())
    }

    pub(crate) fn newest(&self) -> Option<&Snapshot> {
        self.snapshots().max_by_key(|snapshot| snapshot.time)
    }

    /// The positions that a reset or import gave, until subtask 0 has taken them into its snapshots.
    pub(crate) fn imported(&self) -> &[Checkpoint] {
        let is_adopted = self.latest.get(&0).is_some_and(|first| first.generation == self.generation());
        if is_adopted { &[] } else { &self.origin.shards }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Checkpoint> {
        self.snapshots().flat_map(|snapshot| &snapshot.shards).map(|entry| &entry.checkpoint).chain(self.imported())
    }
}

/// Keeps the further of two entries whole.
pub(crate) fn merge_into(positions: &mut BTreeMap<ShardKey, Checkpoint>, entry: &Checkpoint) {
    let key = entry.key();
    if positions.get(&key).is_none_or(|known| entry.compare(known).is_gt()) {
        positions.insert(key, entry.clone());
    }
}

impl StateStore {
    /// Reads and merges the latest snapshots. It is safe while the job runs.
    pub async fn load(&self) -> Result<JobState> {
        Loader::new(self).load().await
    }
}

/// Reads only the objects that are new since its last load.
#[derive(Debug)]
pub(crate) struct Loader {
    store: StateStore,
    known: JobState,
}

impl Loader {
    pub fn new(store: &StateStore) -> Self {
        Self { store: store.clone(), known: JobState::default() }
    }

    /// A listing is not one instant, so it can miss an entry that moves between two subtasks. Two cannot both miss it.
    pub async fn load(&mut self) -> Result<JobState> {
        let first = self.look().await?;
        let mut second = self.look().await?;
        if first.generation() == second.generation() {
            first.shards().for_each(|entry| merge_into(&mut second.positions, entry));
        }
        Ok(second)
    }

    /// One pass: enough to see what peers are doing, but not to start a shard from.
    pub async fn look(&mut self) -> Result<JobState> {
        for _ in 0..ATTEMPTS {
            // In this order no snapshot is of a later generation than the one found.
            if self.read_snapshots().await? && self.read_generation().await? {
                let mut state = self.known.clone();
                if let Some(orphan) = state.latest.values().find(|snapshot| snapshot.generation > state.generation()) {
                    return Err(self.store.damaged(&numbered(Generation::FOLDER, orphan.generation), "it is missing"));
                }
                self.known.entries().for_each(|entry| merge_into(&mut state.positions, entry));
                return Ok(state);
            }
        }
        Err(Error::new(ErrorKind::Store, format_args!("{} lists objects that cannot be read", self.store)))
    }

    /// False if a listed snapshot was pruned before it was read.
    async fn read_snapshots(&mut self) -> Result<bool> {
        let names = self.store.list("subtasks").await?;
        let numbered_names = names.iter().filter_map(|name| {
            let (folder, id) = split_numbered(name)?;
            Some((folder.strip_prefix("subtasks/")?.parse::<u32>().ok()?, id))
        });
        let mut highest: BTreeMap<u32, u64> = numbered_names.collect();
        highest.retain(|index, id| self.known.latest.get(index).is_none_or(|known| known.id < *id));
        let store = &self.store;
        let read = move |(index, id): (u32, u64)| async move {
            let name = numbered(&folder_of(index), id);
            match store.read::<Snapshot>(&name).await? {
                Some(found) if (found.subtask.index, found.id) != (index, id) => {
                    Err(store.damaged(&name, "it was renamed"))
                }
                found => Ok(found),
            }
        };
        let mut reads = stream::iter(highest).map(read).buffered(PARALLEL_READS);
        let mut is_complete = true;
        while let Some(snapshot) = reads.next().await {
            match snapshot? {
                Some(snapshot) => drop(self.known.latest.insert(snapshot.subtask.index, Arc::new(snapshot))),
                None => is_complete = false,
            }
        }
        Ok(is_complete)
    }

    async fn read_generation(&mut self) -> Result<bool> {
        let numbers = self.store.numbers(Generation::FOLDER).await?;
        let Some(&number) = numbers.last().filter(|number| **number > self.known.generation()) else { return Ok(true) };
        let found = self.store.read(&numbered(Generation::FOLDER, number)).await?;
        Ok(found.map(|generation| self.known.origin = Arc::new(generation)).is_some())
    }
}
