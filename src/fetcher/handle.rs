use std::sync::Arc;

use super::control::Phase;
use super::process::Process;
use super::shard_state::ShardReport;
use super::subtask::{self, SubtaskHandle};
use crate::model::{Checkpoint, Result, Snapshot};

/// Watches and stops a [`Fetcher`](super::Fetcher) from elsewhere.
///
/// ```no_run
/// # async fn run(fetcher: shardmux::FetcherHandle) -> shardmux::Result<()> {
/// println!("stored snapshot {}", fetcher.snapshot().await?.id());
/// fetcher.shutdown();
/// fetcher.join().await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FetcherHandle {
    pub(crate) process: Arc<Process>,
}

impl FetcherHandle {
    /// The subtasks that run now, by index.
    pub(crate) fn subtasks(&self) -> Vec<Arc<SubtaskHandle>> {
        self.process.subtasks.lock().values().cloned().collect()
    }

    /// A fetcher from [`FetcherBuilder::start`](super::FetcherBuilder::start) has one subtask until it stops.
    pub(crate) fn only_subtask(&self) -> Result<Arc<SubtaskHandle>> {
        self.subtasks().into_iter().next().ok_or_else(subtask::stopped)
    }

    /// Stores a snapshot of all that is acknowledged by now, and gives it.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        self.only_subtask()?.snapshot().await
    }

    /// Where each shard of this subtask stands now, which may be past the last snapshot.
    pub async fn shards(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.reports().await?.into_iter().map(|report| report.checkpoint).collect())
    }

    pub(crate) async fn reports(&self) -> Result<Vec<ShardReport>> {
        self.only_subtask()?.reports().await
    }

    /// The watermark of the whole job, as [`JobState::watermark`](crate::JobState::watermark) reads it from the store.
    pub async fn job_watermark(&self) -> Result<Option<i64>> {
        Ok(self.process.store.load().await?.watermark())
    }

    /// Stops reading. The consumer then finishes what it has, and a last snapshot is stored.
    pub fn shutdown(&self) {
        self.process.control.advance_to(Phase::Stopping);
    }

    /// As [`shutdown`](Self::shutdown), and the run ends with this error unless another came first.
    pub fn stop_with_error(&self, error: impl Into<anyhow::Error>) {
        self.process.control.fail(error.into().into());
    }

    /// Waits until the fetcher is closed or dropped and its last snapshot is stored. Gives the first error.
    pub async fn join(&self) -> Result<()> {
        self.process.control.outcome().await
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.process.control.is_paused()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.control.phase() == Phase::Running
    }
}
