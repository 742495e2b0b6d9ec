//! What belongs to the process, and is shared by however many subtasks it runs.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::control::Control;
use super::discovery::Streams;
use super::health::Health;
use super::shard_sink::ShardOutlet;
use super::{SnapshotSettings, SourceSettings, WatermarkSettings};
use crate::fetcher::shard::table::ShardTable;
use crate::fetcher::subtask::handle::SubtaskHandle;
use crate::memory::{MemoryCost, MemoryPool};
use crate::sideline::StoreSideline;
use crate::state::{Loader, RunIdentity, StateStore};

/// Fixed from the start.
#[derive(Debug)]
pub(crate) struct FetcherSettings {
    pub source: SourceSettings,
    pub watermarks: WatermarkSettings,
    pub snapshots: SnapshotSettings,
    pub memory_cost: MemoryCost,
    pub identity: RunIdentity,
    /// With `until_caught_up`: what arrives after this time is not waited for.
    pub caught_up_at: Option<i64>,
    /// `source.until`: what arrives from this time on is not delivered.
    pub until: Option<i64>,
}

impl FetcherSettings {
    /// The time up to which a bounded run delivers.
    pub fn goal(&self) -> Option<i64> {
        self.caught_up_at.into_iter().chain(self.until).min()
    }
}

/// It only holds the parts together. Each has its own file, and none knows of the whole.
pub(crate) struct Process {
    pub settings: FetcherSettings,
    pub store: StateStore,
    /// Each part that reads the store takes a sibling of it.
    pub loader: Loader,
    /// Serves where the sideline is off.
    pub passive_sideline: StoreSideline,
    pub streams: Streams,
    pub budget: MemoryPool,
    pub shards: Arc<ShardTable>,
    pub control: Control,
    pub health: Health,
    /// The job's generation, as the subtask that started last found it.
    pub generation: Arc<AtomicU64>,
    /// Its id in a fleet. Unset with a fixed index.
    pub member: OnceLock<String>,
    /// The running subtasks, by index.
    pub(super) subtasks: Mutex<BTreeMap<u32, Arc<SubtaskHandle>>>,
    /// Unset where the consumer is keyed.
    pub(super) shard_sink: OnceLock<Arc<dyn ShardOutlet>>,
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("store", &self.store).finish_non_exhaustive()
    }
}
