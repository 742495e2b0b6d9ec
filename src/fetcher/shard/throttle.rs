//! What a shard's task waits for before it reads: its consumer, the slower shards, and the budget.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::feed::ReadAhead;
use super::state::ShardState;
use crate::fetcher::discovery::StreamId;
use crate::fetcher::process::Process;
use crate::fetcher::subtask::handle::SubtaskHandle;
use crate::memory::{Account, Lease, Turn};
use crate::record::{Activity, Life, Reason};
use crate::source::ShardReader;

/// A shard that is held for longer lets go of its subscription and of what it could not fit.
const PATIENCE: Duration = Duration::from_secs(5);
/// Every wait for alignment is cut short this often, since the shard's own progress wakes nobody.
const ALIGNMENT_RECHECK: Duration = Duration::from_millis(250);

const IN_DOUBT: &str = "paused: the member's heartbeat was not stored in time";

/// One shard's place in the process.
#[derive(Clone)]
pub(crate) struct Seat {
    pub process: Arc<Process>,
    pub subtask: Arc<SubtaskHandle>,
    pub stream: StreamId,
    pub life: Arc<Life>,
}

impl Seat {
    /// None once the shard's life is over.
    pub fn update<R>(&self, change: impl FnOnce(&mut ShardState) -> R) -> Option<R> {
        self.process.shards.update(&self.life, change)
    }

    pub fn obstruct(&self, reason: Reason, words: impl std::fmt::Display) {
        self.update(|state| state.obstacle = Some(Activity::new(reason, words)));
    }

    fn open_reader(&self) -> Box<dyn ShardReader> {
        self.process.streams.publisher(self.stream).open(&self.life.shard)
    }

    async fn admitted(&self, fetched: Option<i64>, lookahead: Duration) {
        let idle_after = self.process.settings.watermarks.idle_after;
        loop {
            let own = self.process.shards.read(&self.life, |state| state.alignment(idle_after)).unwrap_or_default();
            let admitted = self.subtask.alignment.until(|all| all.admits(own, fetched, lookahead).then_some(()));
            if timeout(ALIGNMENT_RECHECK, admitted).await.is_ok() {
                return;
            }
        }
    }
}

/// The shard's reader, behind the waits that say when it may be used.
pub(crate) struct Turnstile {
    seat: Seat,
    pub reader: Box<dyn ShardReader>,
    account: Arc<Account>,
}

impl Turnstile {
    pub fn new(seat: Seat) -> Self {
        Self { reader: seat.open_reader(), account: seat.process.budget.open(), seat }
    }

    /// Waits for `wait`. If that takes any time the status says why, and if it takes long `let_go` is called.
    async fn held<R>(
        &mut self,
        reason: Reason,
        words: &str,
        wait: impl Future<Output = R>,
        let_go: impl FnOnce(),
    ) -> R {
        let mut wait = std::pin::pin!(wait);
        if let Some(outcome) = futures_util::FutureExt::now_or_never(&mut wait) {
            return outcome;
        }
        self.seat.obstruct(reason, words);
        let outcome = match timeout(PATIENCE, &mut wait).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let_go();
                if self.reader.is_pushed() {
                    self.reader = self.seat.open_reader();
                }
                wait.await
            }
        };
        self.seat.update(|state| state.obstacle = None);
        outcome
    }

    pub async fn wait_for_consumer(&mut self, read_ahead: &ReadAhead) {
        if read_ahead.is_full() {
            let words = "budget full: the sink is slower than the shard";
            self.held(Reason::BudgetFull, words, read_ahead.clone().room(), || ()).await;
        }
    }

    /// A member that may have lost the shard must not take its quota, or evict its successor's subscription.
    pub async fn wait_for_tenure(&mut self) {
        if self.seat.process.control.is_in_doubt() {
            let control = self.seat.process.control.clone();
            self.held(Reason::StoreFailing, IN_DOUBT, control.out_of_doubt(), || ()).await;
        }
    }

    /// `fetched` is the watermark of the last record that was fetched.
    pub async fn wait_for_alignment(&mut self, fetched: Option<i64>) {
        if let Some(lookahead) = self.seat.process.settings.watermarks.max_lookahead {
            let seat = self.seat.clone();
            let words = "aligned: waiting for slower shards (watermarks.max_lookahead)";
            self.held(Reason::Aligned, words, seat.admitted(fetched, lookahead), || ()).await;
        }
    }

    pub async fn wait_for_decoding(&mut self, let_go: impl FnOnce()) -> Turn {
        let words = "budget full: another shard's large record is still on its way to the sink (source.max_buffer)";
        let turns = self.seat.process.budget.turns.clone();
        let turn = self.held(Reason::BudgetFull, words, turns.acquire_owned(), let_go).await;
        Arc::new(turn.expect("the turns are never closed"))
    }

    pub fn try_budget(&self, least: usize) -> Option<Lease> {
        self.account.try_lease(least, usize::MAX)
    }

    /// Up to `most` bytes that are free now. It leaves the overdraft to a record that needs it.
    pub fn spare_budget(&self, most: usize) -> Option<Lease> {
        self.account.try_lease(0, most)
    }

    pub async fn wait_for_budget(&mut self, least: usize, most: usize, let_go: impl FnOnce()) -> Lease {
        if let Some(lease) = self.account.try_lease(least, most) {
            return lease;
        }
        let words = "budget full: the sink is slower than the shard (source.max_buffer)";
        self.held(Reason::BudgetFull, words, self.account.clone().lease(least, most), let_go).await
    }
}
