//! What a shard waits for before it reads: its consumer, the slower shards, and the budget.

use std::time::Duration;

use tokio::time::timeout;

use super::{Leftover, ShardTask};
use crate::fetcher::budget::Lease;
use crate::model::{Activity, Reason};

/// A shard that is held for longer lets go of its subscription and of what it could not fit.
const PATIENCE: Duration = Duration::from_secs(5);
/// Every wait for alignment is cut short this often, since the shard's own progress wakes nobody.
const ALIGNMENT_RECHECK: Duration = Duration::from_millis(250);

impl<T: Send + 'static> ShardTask<T> {
    /// Waits for `wait`, saying why, and lets go of a subscription if it takes long.
    async fn held<R>(&mut self, why: Activity, wait: impl Future<Output = R>, let_go: impl FnOnce()) -> R {
        self.obstruct(Some(why));
        let mut wait = std::pin::pin!(wait);
        let outcome = match timeout(PATIENCE, &mut wait).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let_go();
                if self.reader.is_pushed() {
                    self.reader = self.stream.publisher.open(&self.shard);
                }
                wait.await
            }
        };
        self.obstruct(None);
        outcome
    }

    pub(super) async fn wait_for_consumer(&mut self) {
        if self.read_ahead.is_full() {
            let why = Activity::new(Reason::BudgetFull, "budget full: the sink is slower than the shard");
            self.held(why, self.read_ahead.clone().room(), || ()).await;
        }
    }

    pub(super) async fn wait_for_alignment(&mut self) {
        let Some(lookahead) = self.shared.watermarks.max_lookahead else { return };
        let (shared, key, fetched) = (self.shared.clone(), self.shard.key.clone(), self.stamper.watermark);
        let standing =
            || shared.shards.get(&key).map(|state| state.alignment(shared.watermarks.idle_after)).unwrap_or_default();
        let own = standing();
        if shared.alignment.read(|alignment| alignment.admits(own, fetched, lookahead)) {
            return;
        }
        let wait = async {
            loop {
                let own = standing();
                let admitted =
                    shared.alignment.until(|alignment| alignment.admits(own, fetched, lookahead).then_some(()));
                if timeout(ALIGNMENT_RECHECK, admitted).await.is_ok() {
                    return;
                }
            }
        };
        self.held(
            Activity::new(Reason::Aligned, "aligned: waiting for slower shards (watermarks.max_lookahead)"),
            wait,
            || (),
        )
        .await;
    }

    pub(super) async fn wait_for_budget(
        &mut self,
        least: usize,
        most: usize,
        leftover: &mut Option<Leftover>,
    ) -> Lease {
        let account = self.account.clone();
        if let Some(lease) = account.try_lease(least, most) {
            return lease;
        }
        let why =
            Activity::new(Reason::BudgetFull, "budget full: the sink is slower than the shard (source.max_buffer)");
        self.held(why, account.lease(least, most), || *leftover = None).await
    }
}
