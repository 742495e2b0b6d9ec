//! What a shard's task waits for before it reads: its consumer, the slower shards, and the budget.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::context::ShardContext;
use super::feed::ReadAhead;
use crate::memory::{Account, DecodePermit, Reservation};
use crate::record::Reason;
use crate::source::ShardReader;
use crate::util::time;

/// A shard that is held for longer lets go of its subscription and of what it could not fit.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Every wait for alignment is cut short this often, since the shard's own progress wakes nobody.
const ALIGNMENT_RECHECK: Duration = Duration::from_millis(250);

const LEASE_EXPIRED: &str = "paused: the member's heartbeat was not stored in time";

impl ShardContext {
    fn open_reader(&self) -> Box<dyn ShardReader> {
        self.services.streams.publisher(self.stream).open(&self.session.shard)
    }

    async fn admitted(&self, fetched: Option<i64>, lookahead: Duration) {
        let idle_after = self.services.settings.watermarks.idle_after;
        loop {
            let own = self.services.table.read(&self.session, |state| state.alignment(idle_after)).unwrap_or_default();
            let admitted = self.subtask.alignment.until(|all| all.admits(own, fetched, lookahead).then_some(()));
            if timeout(ALIGNMENT_RECHECK, admitted).await.is_ok() {
                return;
            }
        }
    }
}

/// The shard's reader, behind the waits that say when it may be used.
pub(crate) struct ReadThrottle {
    context: ShardContext,
    pub reader: Box<dyn ShardReader>,
    account: Arc<Account>,
}

impl ReadThrottle {
    pub fn new(context: ShardContext) -> Self {
        Self { reader: context.open_reader(), account: context.services.pool.open(), context }
    }

    /// Waits for `wait`. If that takes any time the status says why, and if it takes long `release` is called.
    async fn wait_blocked<R>(
        &mut self,
        reason: Reason,
        message: &str,
        wait: impl Future<Output = R>,
        release: impl FnOnce(),
    ) -> R {
        let mut wait = std::pin::pin!(wait);
        if let Some(outcome) = futures_util::FutureExt::now_or_never(&mut wait) {
            return outcome;
        }
        self.context.set_blocked(reason, message);
        let outcome = match timeout(TIME_LIMIT, &mut wait).await {
            Ok(outcome) => outcome,
            Err(_) => {
                release();
                if self.reader.is_pushed() {
                    self.reader = self.context.open_reader();
                }
                wait.await
            }
        };
        self.context.update(|state| {
            state.blocked_on = None;
            state.stall_watch.note_released(time::now());
        });
        outcome
    }

    pub async fn wait_for_consumer(&mut self, read_ahead: &ReadAhead) {
        if read_ahead.is_full() {
            let message = "budget full: the sink is slower than the shard";
            self.wait_blocked(Reason::BudgetFull, message, read_ahead.clone().room(), || ()).await;
        }
    }

    /// A member that may have lost the shard must not take its quota, or evict its successor's subscription.
    pub async fn wait_for_lease(&mut self) {
        if self.context.services.control.is_lease_expired() {
            let control = self.context.services.control.clone();
            self.wait_blocked(Reason::StoreFailing, LEASE_EXPIRED, control.lease_renewed(), || ()).await;
        }
    }

    /// `fetched` is the watermark of the last record that was fetched.
    pub async fn wait_for_alignment(&mut self, fetched: Option<i64>) {
        if let Some(lookahead) = self.context.services.settings.watermarks.max_lookahead {
            let context = self.context.clone();
            let message = "aligned: waiting for slower shards (watermarks.max_lookahead)";
            self.wait_blocked(Reason::Aligned, message, context.admitted(fetched, lookahead), || ()).await;
        }
    }

    pub async fn wait_for_decoding(&mut self, release: impl FnOnce()) -> DecodePermit {
        let message = "budget full: another shard's large record is still on its way to the sink (source.max_buffer)";
        let turns = self.context.services.pool.turns.clone();
        let turn = self.wait_blocked(Reason::BudgetFull, message, turns.acquire_owned(), release).await;
        Arc::new(turn.expect("the turns are never closed"))
    }

    pub fn try_budget(&self, least: usize) -> Option<Reservation> {
        self.account.try_reserve(least, usize::MAX)
    }

    /// Up to `most` bytes that are free now. It leaves the overdraft to a record that needs it.
    pub fn spare_budget(&self, most: usize) -> Option<Reservation> {
        self.account.try_reserve(0, most)
    }

    pub async fn wait_for_budget(&mut self, least: usize, most: usize, release: impl FnOnce()) -> Reservation {
        if let Some(reservation) = self.account.try_reserve(least, most) {
            return reservation;
        }
        let message = "budget full: the sink is slower than the shard (source.max_buffer)";
        self.wait_blocked(Reason::BudgetFull, message, self.account.clone().reserve(least, most), release).await
    }
}
