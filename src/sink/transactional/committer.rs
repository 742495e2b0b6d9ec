//! The one task that commits the records of all shards in a process.

mod staging;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};

use self::staging::{STAGE_INTERVAL, Staging};
use super::api::{Commit, Transaction, TransactionalOptions, TransactionalSink};
use super::backlog::{Backlog, Part, count};
use super::book::PositionBook;
use super::destination::Destination;
use super::position::StoredPosition;
use crate::dmux::{Failure, FailureKind};
use crate::fetcher::{AckToken, SessionId, ShardHandle};
use crate::record::{Decoding, Page, Record};
use crate::sink::gate::DeliveryGate;
use crate::sink::slice::Slice;
use crate::util::{Error, ErrorKind, Result, backoff, time};

/// A restore shows as a conflict only on shards that commit. For quiet and ended ones the positions are read this often.
const READ_INTERVAL: Duration = Duration::from_secs(10);

/// What a shard's task tells the committer.
pub(super) enum Input {
    /// `restores` is the book's count as of the view that the session was opened from.
    Open {
        shard: ShardHandle,
        restores: u64,
        closed: oneshot::Sender<()>,
    },
    Page(SessionId, Arc<Page>),
    Hurry(SessionId),
    End(SessionId),
    /// The subtask stops, so the shard gets one last commit.
    Stop(SessionId),
}

struct OpenShard {
    handle: ShardHandle,
    decoding: Decoding,
    restores: u64,
    is_stopping: bool,
    /// The shard's task waits until this is dropped, or gives up at the stop's deadline.
    closed: oneshot::Sender<()>,
}

/// One shard's part of a transaction.
struct Advance {
    part: Part<SessionId>,
    /// None if it has no record.
    end: Option<AckToken>,
    position: StoredPosition,
}

pub(super) struct Committer<K> {
    destination: Arc<Destination<K>>,
    gate: Arc<DeliveryGate>,
    shards: BTreeMap<SessionId, OpenShard>,
    backlog: Backlog<SessionId>,
    /// It stays empty unless the sink stages.
    staging: Staging,
    stages: bool,
    /// Whether the job has a sideline.
    parks: bool,
    /// The commits in a row that have failed or met a conflict.
    failures: u32,
    /// Set after such a commit. The positions are read again before the next.
    retry_at: Option<Instant>,
    read_at: Instant,
}

impl<K: TransactionalSink> Committer<K> {
    pub fn new(
        destination: Arc<Destination<K>>,
        gate: Arc<DeliveryGate>,
        mut options: TransactionalOptions,
        parks: bool,
    ) -> Self {
        options.max_records = options.max_records.clamp(1, gate.largest_call);
        options.max_bytes = options.max_bytes.max(1);
        let staging = Staging::new(options.commit_interval);
        if options.stages {
            options.commit_interval = options.commit_interval.min(STAGE_INTERVAL);
        }
        Self {
            destination,
            gate,
            shards: BTreeMap::new(),
            backlog: Backlog::new(options),
            staging,
            stages: options.stages,
            parks,
            failures: 0,
            retry_at: None,
            read_at: time::now() + READ_INTERVAL,
        }
    }

    /// It ends only with a failure that is fatal.
    pub async fn run(mut self, mut inputs: mpsc::UnboundedReceiver<Input>) -> Result<()> {
        if self.stages {
            return self.run_staging(inputs).await;
        }
        let gate = self.gate.clone();
        loop {
            while let Ok(input) = inputs.try_recv() {
                self.take(input);
            }
            if self.shards.values().any(|shard| shard.is_stopping) {
                self.stop_shards().await?;
                continue;
            }
            let parked = self.destination.sink.parked();
            gate.stats.parked_keys.store(parked.keys, Relaxed);
            gate.stats.parked_records.store(parked.records, Relaxed);
            let now = time::now();
            let due = self.backlog.due(now).map(|due| due.max(self.retry_at.unwrap_or(due)));
            let is_due = due.is_some_and(|due| due <= now);
            // Only the rate limit needs the count, and planning walks every record.
            let records = if is_due && gate.has_rate_limit() { count(&self.backlog.plan(|_| true, now)) } else { 0 };
            tokio::select! {
                biased;
                _worker = gate.enter(records), if is_due => self.commit(|_| true).await?,
                () = time::reached(Some(self.read_at)) => self.read_positions().await?,
                Some(input) = inputs.recv() => self.take(input),
                () = time::reached(due), if !is_due => {}
            }
        }
    }

    fn take(&mut self, input: Input) {
        let now = time::now();
        match input {
            Input::Open { shard: handle, restores, closed } => {
                let Some(decoding) = handle.read(|state| state.checkpoint().decoding) else { return };
                let shard = OpenShard { handle, decoding, restores, is_stopping: false, closed };
                self.shards.insert(shard.handle.session_id(), shard);
            }
            Input::Page(id, page) if self.shards.contains_key(&id) => {
                let indexes = 0..page.records.len();
                self.backlog.add(id, Slice::new(page, indexes), now);
            }
            Input::End(id) if self.shards.contains_key(&id) => self.backlog.end(id, now),
            Input::Page(..) | Input::End(_) => {}
            Input::Hurry(id) => self.backlog.hurry(id, now),
            Input::Stop(id) => {
                if let Some(shard) = self.shards.get_mut(&id) {
                    shard.is_stopping = true;
                }
            }
        }
    }

    /// What one commit does not take is read again by the next run. That is no repeat, since it was never stored.
    async fn stop_shards(&mut self) -> Result<()> {
        let stopping: Vec<_> = self.shards.iter().filter(|(_, shard)| shard.is_stopping).map(|(id, _)| *id).collect();
        if self.retry_at.is_none() && !self.gate.has_rate_limit() && !self.gate.control.is_held() {
            self.commit(|id| stopping.contains(&id)).await?;
        }
        for id in stopping {
            self.close(id);
        }
        Ok(())
    }

    fn close(&mut self, id: SessionId) {
        self.shards.remove(&id);
        self.backlog.remove(id);
    }

    async fn read_positions(&mut self) -> Result<()> {
        self.read_at = time::now() + READ_INTERVAL;
        let destination = self.destination.clone();
        let mut book = destination.book.lock().await;
        match destination.read(&mut book).await {
            // The next commit reports a destination that is down, if any record waits for it.
            Err(error) if error.kind() == ErrorKind::Store => tracing::debug!("{error}"),
            outcome => outcome?,
        }
        self.review_staged(&book).await;
        self.catch_up_with(&book);
        Ok(())
    }

    /// After a failure the positions are read before anything else is tried. False if that has failed too.
    async fn read_after_failure(&mut self, book: &mut PositionBook) -> Result<bool> {
        if self.retry_at.is_some() {
            match self.destination.read(book).await {
                Ok(()) => self.retry_at = None,
                Err(error) if error.kind() == ErrorKind::Store => self.retry_later(&Failure::outage(error)),
                Err(error) => return Err(error),
            }
        }
        Ok(self.retry_at.is_none())
    }

    /// Drops the sessions that must not commit any more, and settles the records that the destination already has.
    fn catch_up_with(&mut self, book: &PositionBook) {
        for id in self.shards.keys().copied().collect::<Vec<_>>() {
            let shard = &self.shards[&id];
            if shard.restores != book.restores || !shard.handle.is_owned() {
                self.close(id);
            } else if let Some(position) = book.position(&shard.handle.shard().key) {
                let covered = self.backlog.records(id).take_while(|record| position.covers(*record, &shard.decoding));
                let (records, last) = covered.fold((0, None), |(count, _), record| (count + 1, Some(record)));
                let part = Part { shard: id, records };
                if records > 0 || (position.checkpoint.ended && self.backlog.is_end(part)) {
                    self.settle(Advance { part, end: last.map(AckToken::after), position: position.clone() });
                }
            }
        }
    }

    async fn commit(&mut self, is_wanted: impl Fn(SessionId) -> bool) -> Result<()> {
        let destination = self.destination.clone();
        let mut book = destination.book.lock().await;
        if !self.read_after_failure(&mut book).await? {
            return Ok(());
        }
        self.catch_up_with(&book);
        let parts = self.backlog.plan(is_wanted, time::now());
        if parts.is_empty() {
            return Ok(());
        }
        let mut transaction = Transaction::default();
        let advances: Vec<_> = parts.iter().filter_map(|part| self.add(*part, &book, &mut transaction)).collect();
        self.complete(&mut transaction, &book);

        let mut outcome = destination.sink.commit(&transaction).await;
        if let Err(failure) = &outcome
            && failure.kind == FailureKind::Reject
            && self.parks
            && count(&parts) == 1
        {
            transaction.refusal = Some(failure.to_string());
            outcome = destination.sink.commit(&transaction).await;
        }
        match outcome {
            Ok(Commit::Done) => {
                self.failures = 0;
                self.backlog.note_commit();
                for advance in advances {
                    book.note_committed(advance.position.clone());
                    self.settle(advance);
                }
            }
            // One conflict is usual after a takeover. More in a row mean a second writer, or a sink that is wrong.
            Ok(Commit::Conflict) if self.failures == 0 => {
                self.failures = 1;
                self.retry_at = Some(time::now());
            }
            Ok(Commit::Conflict) => self.retry_later(&Failure::retry("positions that another writer keeps moving")),
            Err(failure) if failure.kind == FailureKind::Fatal => return Err(Error::new(ErrorKind::Sink, failure)),
            Err(failure) if failure.kind == FailureKind::Reject && count(&parts) > 0 => {
                self.note_refusal(&parts, &transaction, &failure);
            }
            Err(failure) => {
                if failure.kind == FailureKind::Ambiguous {
                    self.backlog.note_timeout(count(&parts));
                }
                self.retry_later(&failure);
            }
        }
        Ok(())
    }

    /// None if the shard's session has just ended.
    fn add(&self, part: Part<SessionId>, book: &PositionBook, transaction: &mut Transaction) -> Option<Advance> {
        let slices = self.backlog.slices(part);
        let end = slices.last().map(Slice::end);
        let position = self.add_move(part.shard, end.as_ref(), self.backlog.is_end(part), book, transaction)?;
        transaction.slices.extend(slices);
        Some(Advance { part, end, position })
    }

    /// Moves the shard up to `end`, and gives its new position. None if its session has just ended.
    fn add_move(
        &self,
        id: SessionId,
        end: Option<&AckToken>,
        is_end: bool,
        book: &PositionBook,
        transaction: &mut Transaction,
    ) -> Option<StoredPosition> {
        let handle = &self.shards.get(&id)?.handle;
        let mut checkpoint = handle.read(|state| state.checkpoint())?;
        match (end, book.position(&handle.shard().key)) {
            (Some(end), _) => end.apply(&mut checkpoint),
            (None, Some(stored)) if stored.checkpoint.compare(&checkpoint).is_gt() => {
                checkpoint = stored.checkpoint.clone()
            }
            (None, _) => {}
        }
        checkpoint.ended = is_end;
        let position = book.next_position(&self.destination.definition, checkpoint);
        transaction.moves.extend(book.moves(handle.shard(), &position));
        Some(position)
    }

    fn complete(&self, transaction: &mut Transaction, book: &PositionBook) {
        transaction.moves.sort_by(|left, right| left.key.cmp(&right.key));
        transaction.moves.dedup_by(|left, right| left.key == right.key);
        transaction.obsolete_keys = book.obsolete_keys(&self.destination.listings(), &transaction.moves);
    }

    fn settle(&mut self, Advance { part, end, position }: Advance) {
        let handle = self.shards[&part.shard].handle.clone();
        let is_ending = self.backlog.is_end(part);
        handle.note_committed(end.as_ref(), position.digest());
        self.backlog.note_stored(part, time::now());
        if is_ending && position.checkpoint.ended {
            handle.update(|state| state.is_open_in_sink = false);
            self.close(part.shard);
        } else if is_ending {
            // Another writer has stored the last records, but not the end.
            self.backlog.end(part.shard, time::now());
        }
    }

    fn retry_later(&mut self, failure: &Failure) {
        self.failures = self.failures.saturating_add(1);
        self.retry_at = Some(time::later(time::now(), backoff::usual(self.failures).max(failure.wait)));
        let message = self.gate.note_retry(failure, "a commit");
        for id in self.backlog.waiting_shards().chain(self.staging.shards()) {
            if let Some(shard) = self.shards.get(&id) {
                shard.handle.note_failure(message.clone());
            }
        }
    }

    fn note_refusal(&mut self, parts: &[Part<SessionId>], transaction: &Transaction, failure: &Failure) {
        let delay = |refusals| backoff::usual(refusals).max(failure.wait);
        let Some(id) = self.backlog.note_refused(parts, time::now(), delay) else { return };
        let Some(slice) = transaction.slices.iter().find(|slice| slice.records().next().is_some()) else { return };
        let Some(refused) = slice.records().next() else { return };
        let record = Record { page: slice.page.clone(), index: refused.index, value: Ok(()) };
        let handle = &self.shards[&id].handle;
        self.gate.note_retry(failure, format_args!("record {} of {handle}", refused.sequence()));
        let message = format!("{}, at sequence {}", failure.on(&record), refused.sequence());
        handle.update(|state| state.note_blocked_record(refused.offset(), message));
    }
}
