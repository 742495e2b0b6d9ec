use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::shared::{Phase, Request, ShardReport, Shared};
use crate::model::{Checkpoint, Error, ErrorKind, Result, Snapshot};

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
    pub(crate) shared: Arc<Shared>,
    pub(super) requests: mpsc::UnboundedSender<Request>,
}

impl FetcherHandle {
    async fn ask<R>(&self, request: impl FnOnce(oneshot::Sender<R>) -> Request) -> Result<R> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(request(reply)).ok();
        answer.await.map_err(|_| Error::new(ErrorKind::Stopped, "the fetcher has stopped"))
    }

    /// Stores a snapshot of all that is acknowledged by now, and gives it.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        self.ask(Request::Snapshot).await?
    }

    /// Where each shard of this subtask stands now, which may be past the last snapshot.
    pub async fn shards(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.reports().await?.into_iter().map(|report| report.checkpoint).collect())
    }

    pub(crate) async fn reports(&self) -> Result<Vec<ShardReport>> {
        self.ask(Request::Report).await
    }

    /// The watermark of the whole job, as [`JobState::watermark`](crate::JobState::watermark) reads it from the store.
    pub async fn job_watermark(&self) -> Result<Option<i64>> {
        Ok(self.shared.store.load().await?.watermark())
    }

    /// Stops reading. The consumer then finishes what it has, and a last snapshot is stored.
    pub fn shutdown(&self) {
        self.shared.advance_to(Phase::Stopping);
    }

    /// As [`shutdown`](Self::shutdown), and the run ends with this error unless another came first.
    pub fn stop_with_error(&self, error: impl Into<anyhow::Error>) {
        self.shared.fail(error.into().into());
    }

    /// Waits until the fetcher is closed or dropped and its last snapshot is stored. Gives the first error.
    pub async fn join(&self) -> Result<()> {
        self.shared
            .control
            .until(|control| (control.phase == Phase::Closed).then(|| control.first_error.clone()))
            .await
            .map_or(Ok(()), Err)
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.shared.control.read(|control| control.is_paused)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.shared.control.read(|control| control.phase == Phase::Running)
    }
}
