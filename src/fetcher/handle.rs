use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;

use super::control::{Control, Phase};
use super::discovery::Streams;
use super::health::Health;
use crate::fetcher::shard::state::ShardReport;
use crate::fetcher::shard::table::ShardTable;
use crate::fetcher::subtask::handle::{SubtaskHandle, SubtaskRegistry, stopped};
use crate::memory::MemoryPool;
use crate::record::{Checkpoint, Snapshot};
use crate::state::StateStore;
use crate::util::Result;

const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct SubtaskReport {
    pub subtask: Arc<SubtaskHandle>,
    pub shards: Vec<ShardReport>,
}

/// Watches and stops a [`Fetcher`](super::Fetcher) from elsewhere.
///
/// ```no_run
/// # async fn run(fetcher: shardmux::FetcherHandle) -> shardmux::Result<()> {
/// println!("stored snapshot {}", fetcher.snapshot().await?.id());
/// fetcher.shutdown();
/// fetcher.join().await
/// # }
/// ```
#[derive(Clone)]
pub struct FetcherHandle {
    pub(crate) store: StateStore,
    pub(crate) control: Control,
    pub(crate) streams: Arc<Streams>,
    pub(crate) health: Arc<Health>,
    pub(crate) pool: MemoryPool,
    pub(crate) table: Arc<ShardTable>,
    pub(super) subtasks: Arc<SubtaskRegistry>,
}

impl fmt::Debug for FetcherHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetcherHandle").field("store", &self.store).finish_non_exhaustive()
    }
}

impl FetcherHandle {
    /// The process's id in a fleet. None with a fixed index.
    pub(crate) fn member(&self) -> Option<&str> {
        self.subtasks.member.get().map(String::as_str)
    }

    /// The subtasks that run now, by index.
    pub(crate) fn subtasks(&self) -> Vec<Arc<SubtaskHandle>> {
        self.subtasks.running.lock().values().cloned().collect()
    }

    /// The subtask of a process with a fixed index, until it stops. None for a member of a fleet.
    pub(crate) fn fixed_subtask(&self) -> Result<Option<Arc<SubtaskHandle>>> {
        match self.member() {
            Some(_) => Ok(None),
            None => self.subtasks().into_iter().next().ok_or_else(stopped).map(Some),
        }
    }

    /// Stores a snapshot of all that is acknowledged by now, and gives it.
    ///
    /// A member of a fleet stores one for each of its subtasks, and gives that of the lowest index. It fails if it has none.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let snapshots = try_join_all(self.subtasks().iter().map(|subtask| subtask.snapshot())).await?;
        snapshots.into_iter().next().ok_or_else(stopped)
    }

    /// Where each shard of this process stands now, which may be past the last snapshot.
    pub async fn shards(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.reports().await?.into_iter().flat_map(|report| report.shards).map(|shard| shard.checkpoint).collect())
    }

    pub(crate) async fn reports(&self) -> Result<Vec<SubtaskReport>> {
        if let Some(subtask) = self.fixed_subtask()? {
            return Ok(vec![SubtaskReport { shards: subtask.reports().await?, subtask }]);
        }
        // A subtask that is being handed over may not answer for a while.
        let report = |subtask: Arc<SubtaskHandle>| async move {
            Some(SubtaskReport { shards: timeout(REPORT_TIMEOUT, subtask.reports()).await.ok()?.ok()?, subtask })
        };
        Ok(join_all(self.subtasks().into_iter().map(report)).await.into_iter().flatten().collect())
    }

    /// The watermark of the whole job, as [`JobState::watermark`](crate::JobState::watermark) reads it from the store.
    pub async fn job_watermark(&self) -> Result<Option<i64>> {
        Ok(self.store.load().await?.watermark())
    }

    /// Stops reading. The consumer then finishes what it has, and a last snapshot is stored.
    pub fn shutdown(&self) {
        self.control.advance_to(Phase::Stopping);
    }

    /// As [`shutdown`](Self::shutdown), and the run ends with this error unless another came first.
    pub fn stop_with_error(&self, error: impl Into<anyhow::Error>) {
        self.control.fail(error.into().into());
    }

    /// Waits until the fetcher is closed or dropped and its last snapshot is stored. Gives the first error.
    pub async fn join(&self) -> Result<()> {
        self.control.outcome().await
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.control.is_paused()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.control.phase() == Phase::Running
    }
}
