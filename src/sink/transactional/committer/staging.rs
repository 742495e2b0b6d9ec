//! The committer's loop for a sink that stages: records go to the sink as they come, and a later commit makes them count.
//!
//! Invariant: what is staged of a shard begins right after the position that the destination had then. Nothing is added
//! once a commit was tried, so a commit that lands late stores exactly what its moves say.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::{Committer, Input};
use crate::dmux::{Failure, FailureKind};
use crate::fetcher::{AckToken, SessionId, SinkWait};
use crate::record::{Reason, ShardKey};
use crate::sink::transactional::api::{Commit, Staged, Transaction, TransactionalSink};
use crate::sink::transactional::backlog::count;
use crate::sink::transactional::book::PositionBook;
use crate::sink::transactional::position::StoredPosition;
use crate::util::{Error, ErrorKind, Result, time};

/// Pages gather this long before they are staged. A shard that waits for a commit is looked at as often.
pub(super) const STAGE_INTERVAL: Duration = Duration::from_millis(100);
/// The longest that a shard's children, or an aligned shard, wait for other shards to join their commit.
const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_secs(5);
/// A stop does not wait out an outage. What it cannot commit is read again by the next run.
const TRIES_AT_A_STOP: u32 = 3;

struct StagedShard {
    key: ShardKey,
    /// The destination's position when the first record was staged.
    from: Option<String>,
    /// None if only the shard's end is staged.
    end: Option<AckToken>,
    is_end: bool,
    /// Where the commit moves it, once one was tried.
    to: Option<StoredPosition>,
}

pub(super) struct Staging {
    commit_interval: Duration,
    shards: BTreeMap<SessionId, StagedShard>,
    /// None while nothing is staged.
    due: Option<Instant>,
    /// Since when a shard has been waiting for the commit.
    awaited_since: Option<Instant>,
    /// Set once the sink has prepared.
    transaction: Option<Transaction>,
}

impl Staging {
    pub fn new(commit_interval: Duration) -> Self {
        Self { commit_interval, shards: BTreeMap::new(), due: None, awaited_since: None, transaction: None }
    }

    pub fn shards(&self) -> impl Iterator<Item = SessionId> {
        self.shards.keys().copied()
    }

    fn take(&mut self) -> BTreeMap<SessionId, StagedShard> {
        std::mem::replace(self, Self::new(self.commit_interval)).shards
    }
}

/// What an open shard means for the time of the next commit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// It is caught up, or has nothing more to give.
    Nothing,
    /// It has a backlog, whose records should share the commit's files.
    Time,
    /// It waits for the commit, at the goal of a bounded run.
    CommitAtGoal,
    /// It waits for the commit to read on, or to let its children start.
    Commit,
}

impl<K: TransactionalSink> Committer<K> {
    pub(super) async fn run_staging(mut self, mut inputs: mpsc::UnboundedReceiver<Input>) -> Result<()> {
        let gate = self.gate.clone();
        let mut look_at = time::now();
        loop {
            while let Ok(input) = inputs.try_recv() {
                self.take(input);
            }
            let now = time::now();
            self.release_stopping_shards(now).await;
            if now >= look_at {
                self.hurry_if_awaited(now);
                look_at = now + STAGE_INTERVAL;
            }
            let not_before = |due: Instant| due.max(self.retry_at.unwrap_or(due));
            let commit_at = self.staging.due.map(not_before);
            let stage_at =
                if self.staging.transaction.is_none() { self.backlog.due(now).map(not_before) } else { None };
            let may_commit = commit_at.is_some_and(|due| due <= now);
            // The gate is closed once the process stops.
            if may_commit && self.shards.values().any(|shard| shard.is_stopping) {
                self.commit_staged().await?;
                continue;
            }
            let may_stage = !may_commit && stage_at.is_some_and(|due| due <= now);
            let records = if may_stage && gate.has_rate_limit() { count(&self.backlog.plan(|_| true, now)) } else { 0 };
            let wake_at = [commit_at, stage_at, commit_at.and(Some(look_at))].into_iter().flatten();
            let wake_at = wake_at.filter(|time| *time > now).min();
            tokio::select! {
                biased;
                _worker = gate.enter(0), if may_commit => self.commit_staged().await?,
                () = time::reached(Some(self.read_at)) => self.read_positions().await?,
                _worker = gate.enter(records), if may_stage => self.stage().await?,
                Some(input) = inputs.recv() => self.take(input),
                () = time::reached(wake_at), if !may_stage => {}
            }
        }
    }

    /// A shard that stops waits for the commit of what it has staged. The rest of it is read again by the next run.
    async fn release_stopping_shards(&mut self, now: Instant) {
        let stopping: Vec<_> = self.shards.iter().filter(|(_, shard)| shard.is_stopping).map(|(id, _)| *id).collect();
        for id in stopping {
            let Some(shard) = self.shards.get(&id) else { continue };
            if !self.staging.shards.contains_key(&id) {
                self.close(id);
            } else if self.failures >= TRIES_AT_A_STOP || shard.closed.is_closed() || self.gate.control.is_held() {
                self.discard_staged("a shard has stopped before its commit").await;
            } else {
                self.staging.due = Some(now);
            }
        }
    }

    /// Each commit makes new files. So a shard that waits for one also waits for those that are still catching up.
    fn hurry_if_awaited(&mut self, now: Instant) {
        if self.staging.shards.is_empty() {
            return;
        }
        let needs: Vec<_> = self.shards.keys().map(|id| self.need_of(*id)).collect();
        let has_waited_enough = needs.contains(&Need::Commit)
            && now >= *self.staging.awaited_since.get_or_insert(now) + LONGEST_WAIT_FOR_OTHERS;
        let is_awaited = needs.contains(&Need::Commit) || needs.contains(&Need::CommitAtGoal);
        if has_waited_enough || (is_awaited && !needs.contains(&Need::Time)) {
            self.staging.due = Some(now);
        }
    }

    fn need_of(&self, id: SessionId) -> Need {
        if self.staging.shards.get(&id).is_some_and(|staged| staged.is_end) {
            return Need::Commit;
        }
        let need = self.shards[&id].handle.read(|state| {
            let is_aligned = state.blocked_on.as_ref().is_some_and(|activity| activity.reason == Reason::Aligned);
            let is_waiting = state.wait_for_sink() == Some(SinkWait::Acknowledgement);
            if (is_waiting || state.ledger.is_fetched_to_end) && !state.ledger.is_all_accepted() {
                Need::Time
            } else if is_waiting && state.is_fetched_to_goal {
                Need::CommitAtGoal
            } else if is_waiting {
                Need::Commit
            } else if is_aligned || state.is_fetched_to_goal || state.read_lag == Some(Duration::ZERO) {
                Need::Nothing
            } else {
                Need::Time
            }
        });
        need.unwrap_or(Need::Nothing)
    }

    async fn stage(&mut self) -> Result<()> {
        let destination = self.destination.clone();
        let mut book = destination.book.lock().await;
        if !self.read_after_failure(&mut book).await? {
            return Ok(());
        }
        self.review_staged(&book).await;
        self.catch_up_with(&book);
        let now = time::now();
        let mut slices = Vec::new();
        let mut accepted = Vec::new();
        for part in self.backlog.plan(|_| true, now) {
            let handle = &self.shards[&part.shard].handle;
            let key = &handle.shard().key;
            let staged = self.staging.shards.entry(part.shard).or_insert_with(|| {
                let from = book.stored(key).map(|position| position.text.clone());
                StagedShard { key: key.clone(), from, end: None, is_end: false, to: None }
            });
            let of_shard = self.backlog.slices(part);
            if let Some(last) = of_shard.last() {
                staged.end = Some(last.end());
                accepted.push((handle.clone(), last.next_offset()));
            }
            staged.is_end = self.backlog.is_end(part);
            slices.extend(of_shard);
            self.backlog.note_stored(part, now);
            // The records may have waited for `STAGE_INTERVAL` already.
            let wait = self.staging.commit_interval.saturating_sub(STAGE_INTERVAL);
            self.staging.due.get_or_insert(time::later(now, wait));
        }
        if slices.is_empty() {
            return Ok(());
        }
        match destination.sink.stage(slices).await {
            Ok(Staged::HasRoom) => {}
            Ok(Staged::Full) => self.staging.due = Some(now),
            Err(failure) => return self.give_up_staged(failure).await,
        }
        for (handle, next_offset) in accepted {
            handle.accept_until(next_offset);
        }
        Ok(())
    }

    async fn commit_staged(&mut self) -> Result<()> {
        let destination = self.destination.clone();
        let mut book = destination.book.lock().await;
        if !self.read_after_failure(&mut book).await? {
            return Ok(());
        }
        self.review_staged(&book).await;
        if self.staging.transaction.is_none() && !self.staging.shards.is_empty() {
            if let Err(failure) = destination.sink.prepare().await {
                return self.give_up_staged(failure).await;
            }
            self.staging.transaction = self.plan_moves(&book);
            if self.staging.transaction.is_none() {
                self.discard_staged("a shard was closed before its commit").await;
            }
        }
        let Some(transaction) = &self.staging.transaction else { return Ok(()) };
        match destination.sink.commit(transaction).await {
            Ok(Commit::Done) => {
                for position in self.staging.shards.values().filter_map(|staged| staged.to.clone()) {
                    book.note_committed(position);
                }
                self.settle_staged();
            }
            // An earlier try of our own may be what has moved the positions.
            Ok(Commit::Conflict) => {
                self.retry_at = Some(time::now());
                if self.read_after_failure(&mut book).await? {
                    self.review_staged(&book).await;
                    self.discard_staged("another writer has moved the positions").await;
                }
            }
            Err(failure) if failure.kind == FailureKind::Fatal => return Err(Error::new(ErrorKind::Sink, failure)),
            Err(failure) => self.retry_later(&failure),
        }
        Ok(())
    }

    /// None if the session of a staged shard has just ended.
    fn plan_moves(&mut self, book: &PositionBook) -> Option<Transaction> {
        let mut transaction = Transaction::default();
        let mut positions = Vec::new();
        for (id, staged) in &self.staging.shards {
            positions.push(self.add_move(*id, staged.end.as_ref(), staged.is_end, book, &mut transaction)?);
        }
        for (staged, position) in self.staging.shards.values_mut().zip(positions) {
            staged.to = Some(position);
        }
        self.complete(&mut transaction, book);
        Some(transaction)
    }

    /// Settles what is staged if its commit has landed after all, and discards it if it can no longer land.
    pub(super) async fn review_staged(&mut self, book: &PositionBook) {
        let staged = &self.staging.shards;
        if staged.is_empty() {
            return;
        }
        let stored = |shard: &StagedShard| book.stored(&shard.key).map(|position| &position.text);
        let open = || staged.keys().map(|id| self.shards.get(id));
        if open().any(|shard| shard.is_some_and(|shard| shard.restores != book.restores)) {
            // The subtasks open all their shards again by themselves.
            self.staging.take();
            self.destination.sink.discard().await;
        } else if open().any(|shard| shard.is_none_or(|shard| !shard.handle.is_owned())) {
            self.discard_staged("another process has taken over a shard of the same commit").await;
        } else if staged.values().all(|shard| shard.to.as_ref().is_some_and(|to| stored(shard) == Some(&to.text))) {
            self.settle_staged();
            self.destination.sink.discard().await;
        } else if staged.values().any(|shard| stored(shard) != shard.from.as_ref()) {
            self.discard_staged("another writer has moved the positions").await;
        }
    }

    fn settle_staged(&mut self) {
        self.failures = 0;
        for (id, staged) in self.staging.take() {
            let (Some(shard), Some(position)) = (self.shards.get(&id), staged.to) else { continue };
            shard.handle.note_committed(staged.end.as_ref(), position.digest());
            if staged.is_end {
                shard.handle.update(|state| state.is_open_in_sink = false);
                self.close(id);
            }
        }
    }

    async fn give_up_staged(&mut self, failure: Failure) -> Result<()> {
        if failure.kind == FailureKind::Fatal {
            return Err(Error::new(ErrorKind::Sink, failure));
        }
        self.gate.note_retry(&failure, "staged records");
        self.discard_staged(&failure.to_string()).await;
        Ok(())
    }

    /// The sink had the only copy of the staged records, so their shards are read again.
    async fn discard_staged(&mut self, cause: &str) {
        let staged = self.staging.take();
        if staged.is_empty() {
            return;
        }
        self.failures = 0;
        // The files go first, since a process may exit as soon as its last shard is closed.
        self.destination.sink.discard().await;
        for id in staged.into_keys() {
            if let Some(shard) = self.shards.get(&id)
                && !shard.is_stopping
                && shard.handle.is_owned()
            {
                shard.handle.rewind(cause);
            }
            self.close(id);
        }
    }
}
