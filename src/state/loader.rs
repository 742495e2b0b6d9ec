//! Reads what all subtasks have stored, past and present, and merges it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::StateStore;
use super::job_state::{EndNotice, JobState, NoticeId, merge_into};
use super::names::{
    DECODINGS, GENERATIONS, SNAPSHOTS, SUBTASKS, SubtaskObject, notice_name, numbered, snapshot_folder,
};
use crate::record::Snapshot;
use crate::util::{Error, ErrorKind, Result};

const PARALLEL_READS: usize = 16;
const ATTEMPTS: usize = 50;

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
    /// The newest snapshot of each index that this loader or a sibling has read.
    snapshots: Arc<Mutex<BTreeMap<u32, Arc<Snapshot>>>>,
    /// Between loads it has no snapshots, so a loader that is at rest keeps no old ones alive.
    known: JobState,
}

impl Loader {
    pub fn store(&self) -> &StateStore {
        &self.store
    }

    pub fn new(store: &StateStore) -> Self {
        Self { store: store.clone(), snapshots: Arc::default(), known: JobState::default() }
    }

    /// A loader that shares the snapshots that are read. A copy for each subtask would grow with their square.
    pub fn sibling(&self) -> Self {
        Self { snapshots: self.snapshots.clone(), ..Self::new(&self.store) }
    }

    /// A listing is not one instant, so it can miss an entry that moves between two objects. Two cannot both miss it.
    pub async fn load(&mut self) -> Result<JobState> {
        let first = self.look().await?;
        let mut second = self.look().await?;
        if first.generation() == second.generation() {
            for entry in first.shards() {
                merge_into(&mut second.positions, entry);
            }
        }
        Ok(second)
    }

    /// One pass: enough to see what peers are doing, but not to start a shard from.
    pub async fn look(&mut self) -> Result<JobState> {
        for _ in 0..ATTEMPTS {
            // In this order no snapshot is of a later generation than the one found.
            if !self.read_subtasks().await? {
                continue;
            }
            let latest = self.snapshots.lock().clone();
            if self.read_generation().await? {
                let mut state = JobState { latest, ..self.known.clone() };
                if let Some(orphan) = state.latest.values().find(|snapshot| snapshot.generation > state.generation()) {
                    return Err(self.store.damaged(&numbered(GENERATIONS, orphan.generation), "it is missing"));
                }
                let mut positions = BTreeMap::new();
                for entry in state.entries() {
                    merge_into(&mut positions, entry);
                }
                state.positions = positions;
                return Ok(state);
            }
        }
        Err(Error::new(ErrorKind::Store, format_args!("{} lists objects that cannot be read", self.store)))
    }

    /// False if a listed object was pruned before it was read.
    async fn read_subtasks(&mut self) -> Result<bool> {
        let mut highest = BTreeMap::new();
        let mut notices = BTreeSet::new();
        let mut latest_epoch = None;
        let names = self.store.list_ends(SUBTASKS, SNAPSHOTS).await?;
        for object in names.iter().filter_map(|name| SubtaskObject::parse(name)) {
            match object {
                SubtaskObject::Snapshot { index, id } => {
                    highest.insert(index, id);
                }
                SubtaskObject::Notice(id) => {
                    notices.insert(id);
                }
                SubtaskObject::Decoding { epoch } => latest_epoch = Some(epoch),
            }
        }
        if let Some(epoch) =
            latest_epoch.filter(|epoch| self.known.decoding.as_ref().is_none_or(|known| known.epoch < *epoch))
        {
            self.known.decoding = self.store.read(&numbered(DECODINGS, epoch)).await?;
        }
        Ok(self.read_snapshots(highest).await? && self.read_notices(notices).await?)
    }

    async fn read_snapshots(&self, highest: BTreeMap<u32, u64>) -> Result<bool> {
        let read = |(index, id): (u32, u64)| self.read_snapshot(index, id);
        let mut reads = stream::iter(highest).map(read).buffered(PARALLEL_READS);
        let mut is_complete = true;
        while let Some(is_there) = reads.next().await {
            is_complete &= is_there?;
        }
        Ok(is_complete)
    }

    async fn read_snapshot(&self, index: u32, id: u64) -> Result<bool> {
        if self.snapshots.lock().get(&index).is_some_and(|known| known.id >= id) {
            return Ok(true);
        }
        let name = numbered(&snapshot_folder(index), id);
        let Some(found) = self.store.read::<Snapshot>(&name).await? else { return Ok(false) };
        if found.subtask.index != index || found.id != id {
            return Err(self.store.damaged(&name, "it was renamed"));
        }
        let mut snapshots = self.snapshots.lock();
        if snapshots.get(&index).is_none_or(|known| known.id < id) {
            snapshots.insert(index, Arc::new(found));
        }
        Ok(true)
    }

    async fn read_notices(&mut self, mut listed: BTreeSet<NoticeId>) -> Result<bool> {
        self.known.notices.retain(|id, _| listed.remove(id));
        let store = &self.store;
        let read = move |id: NoticeId| async move { (id, store.read::<EndNotice>(&notice_name(id)).await) };
        let mut reads = stream::iter(listed).map(read).buffered(PARALLEL_READS);
        let mut is_complete = true;
        while let Some((id, notice)) = reads.next().await {
            match notice? {
                Some(notice) => {
                    self.known.notices.insert(id, Arc::new(notice));
                }
                None => is_complete = false,
            }
        }
        Ok(is_complete)
    }

    async fn read_generation(&mut self) -> Result<bool> {
        let numbers = self.store.numbers(GENERATIONS).await?;
        let Some(&number) = numbers.last().filter(|number| **number > self.known.generation()) else { return Ok(true) };
        let Some(generation) = self.store.read(&numbered(GENERATIONS, number)).await? else { return Ok(false) };
        self.known.origin = Arc::new(generation);
        Ok(true)
    }
}
