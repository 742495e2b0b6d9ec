//! Alignment across subtasks.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{sleep, timeout};

use super::WatermarkTracker;
use super::shared::Shared;
use crate::model::WarningLimit;
use crate::model::{Progress, Result, Subtask};
use crate::state::Loader;

const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(20);
/// After so many failed exchanges the peers count as dead.
const FAILURES_TOLERATED: u32 = 3;

/// Publishes nothing itself: each snapshot carries the subtask's progress.
pub(super) struct StoreTracker {
    pub loader: Loader,
    pub shared: Arc<Shared>,
}

#[async_trait]
impl WatermarkTracker for StoreTracker {
    async fn exchange(&mut self, subtask: Subtask, _progress: Progress) -> anyhow::Result<Progress> {
        if subtask.parallelism == 1 {
            return Ok(Progress::Idle);
        }
        let now = self.shared.clock.now();
        let state = self.loader.look().await?;
        let peers = state.latest.values().filter(|peer| peer.subtask.index != subtask.index && peer.is_live_at(now));
        Ok(peers.map(|peer| peer.alignment).min().unwrap_or(Progress::Idle))
    }
}

pub(super) async fn track(mut tracker: Box<dyn WatermarkTracker>, shared: Arc<Shared>, period: Duration) -> Result<()> {
    let warnings = WarningLimit::default();
    let mut failures = 0;
    loop {
        let own = shared.alignment.read(|alignment| alignment.own);
        match timeout(EXCHANGE_TIMEOUT, tracker.exchange(shared.subtask, own))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(peers) => {
                failures = 0;
                shared.alignment.update(|alignment| alignment.peers = peers);
            }
            Err(error) => {
                warnings.warn(format_args!("cannot align with the other subtasks: {error:#}"));
                failures += 1;
                if failures >= FAILURES_TOLERATED {
                    shared.alignment.update(|alignment| alignment.peers = Progress::Idle);
                }
            }
        }
        sleep(period).await;
    }
}
