//! How a sink that takes whole shards is tied to the fetcher. Each open shard has an inbox, and a task that empties it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::mpsc;

use super::feed::ShardMessage;
use super::handle::ShardHandle;
use crate::util::{Result, Watched};

/// The sink of a revoked shard can settle nothing more. So it gets this long to finish its calls, and as long to close.
pub(crate) const REVOCATION_GRACE: Duration = Duration::from_secs(2);

#[async_trait]
pub(crate) trait ShardConsumer: Send + Sync {
    /// Delivers one session of a shard. It returns once the shard has ended, or has been closed after a stop.
    ///
    /// An error says that the close has failed. `DrainTimeout` is for one that was given up with records unsettled.
    async fn consume(self: Arc<Self>, inbox: ShardInbox) -> Result<()>;

    /// Makes all that is settled outlast a power cut. It is called before positions are stored.
    async fn sync(&self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct ShardInbox {
    pub shard: ShardHandle,
    pub messages: mpsc::UnboundedReceiver<ShardMessage>,
    pub stop: StopSignal,
    /// With a sink that keeps the positions: how often they had gone back when this shard was opened.
    pub restores: u64,
}

/// Why a subtask closes a shard before its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StopCause {
    /// The process stops, or the subtask has reached its goal.
    Stop,
    /// The subtask goes to another member, while this process goes on.
    Handover,
    /// Another process has the shard already.
    Revocation,
}

/// It goes ahead of the messages in the inbox.
#[derive(Clone, Debug, Default)]
pub(crate) struct StopSignal(Arc<Watched<Option<StopCause>>>);

impl StopSignal {
    pub fn send(&self, cause: StopCause) {
        self.0.update(|sent| *sent = Some(cause));
    }

    pub async fn received(&self) -> StopCause {
        self.0.until(|sent| *sent).await
    }

    /// Runs `work` until it is done or the signal comes.
    pub async fn interrupt<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        tokio::select! {
            biased;
            _ = self.received() => None,
            outcome = work => Some(outcome),
        }
    }
}
