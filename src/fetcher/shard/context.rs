//! What a shard's task works with.

use std::sync::Arc;

use super::state::ShardState;
use super::table::ShardTable;
use crate::fetcher::control::Control;
use crate::fetcher::discovery::{StreamId, Streams};
use crate::fetcher::goal::Goal;
use crate::fetcher::health::Health;
use crate::fetcher::settings::FetcherSettings;
use crate::fetcher::subtask::handle::SubtaskHandle;
use crate::memory::MemoryPool;
use crate::record::{Activity, Reason, ShardSession};

/// The same for all shards of a process.
pub(crate) struct ShardServices {
    pub settings: Arc<FetcherSettings>,
    pub goal: Goal,
    pub streams: Arc<Streams>,
    pub pool: MemoryPool,
    pub table: Arc<ShardTable>,
    pub control: Control,
    pub health: Arc<Health>,
}

#[derive(Clone)]
pub(crate) struct ShardContext {
    pub services: Arc<ShardServices>,
    pub subtask: Arc<SubtaskHandle>,
    pub stream: StreamId,
    pub session: Arc<ShardSession>,
}

impl ShardContext {
    /// None once the shard's session is over.
    pub fn update<R>(&self, change: impl FnOnce(&mut ShardState) -> R) -> Option<R> {
        self.services.table.update(&self.session, change)
    }

    /// Tells `status` why the shard is not being read.
    pub fn set_blocked(&self, reason: Reason, message: impl std::fmt::Display) {
        self.update(|state| state.blocked_on = Some(Activity::new(reason, message)));
    }
}
