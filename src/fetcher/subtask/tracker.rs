//! Alignment across subtasks.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::handle::SubtaskHandle;
use crate::fetcher::clock::Clock;
use crate::fetcher::hooks::WatermarkTracker;
use crate::record::{Progress, Subtask};
use crate::state::Loader;
use crate::util::{Result, WarningLimit};

const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(20);
/// After so many failed exchanges the peers count as dead.
const FAILURES_TOLERATED: u32 = 3;

/// The subtasks of a member take turns with the caller's tracker.
pub(crate) type SharedTracker = Arc<Mutex<Box<dyn WatermarkTracker>>>;

pub(crate) fn share(tracker: Box<dyn WatermarkTracker>) -> SharedTracker {
    Arc::new(Mutex::new(tracker))
}

/// Publishes nothing itself: each snapshot carries the subtask's progress.
struct StoreTracker {
    loader: Loader,
    clock: Clock,
}

#[async_trait]
impl WatermarkTracker for StoreTracker {
    async fn exchange(&mut self, subtask: Subtask, _progress: Progress) -> anyhow::Result<Progress> {
        if subtask.parallelism == 1 {
            return Ok(Progress::Idle);
        }
        let now = self.clock.now();
        let state = self.loader.look().await?;
        let peers = state.latest.values().filter(|peer| peer.subtask.index != subtask.index && peer.is_live_at(now));
        Ok(peers.map(|peer| peer.alignment).min().unwrap_or(Progress::Idle))
    }
}

pub(crate) fn through_store(loader: Loader, clock: Clock) -> SharedTracker {
    share(Box::new(StoreTracker { loader, clock }))
}

/// Asks `tracker` for the slowest peer once in each `period`. It never ends.
pub(crate) async fn track(tracker: SharedTracker, period: Duration, handle: Arc<SubtaskHandle>) -> Result<()> {
    let warnings = WarningLimit::default();
    let mut failures = 0;
    loop {
        let own = handle.alignment.read(|alignment| alignment.own);
        let exchanged =
            timeout(EXCHANGE_TIMEOUT, async { tracker.lock().await.exchange(handle.subtask, own).await }).await;
        match exchanged.unwrap_or_else(|late| Err(late.into())) {
            Ok(peers) => {
                failures = 0;
                handle.alignment.update(|alignment| alignment.peers = peers);
            }
            Err(error) => {
                warnings.warn(format_args!("cannot align with the other subtasks: {error:#}"));
                failures += 1;
                if failures >= FAILURES_TOLERATED {
                    handle.alignment.update(|alignment| alignment.peers = Progress::Idle);
                }
            }
        }
        sleep(period).await;
    }
}
