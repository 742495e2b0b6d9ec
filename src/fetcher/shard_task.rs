//! One shard's task: wait for its turn, read, and hand pages on, until the shard ends or the task is aborted.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::feed::FeedSender;
use super::leases::Lease;
use super::pager::{Pager, end_shard};
use super::stamper::Hooks;
use super::waits::{Seat, Turnstile};
use crate::model::{Error, ErrorKind, Reason, RecordBuffer, Result, backoff, time};
use crate::rules::{FirstRecord, Loss, Opening, Pacer, Recovery, Remedy};
use crate::stream::{ReadError, ReadFrom, Reading};

/// How long a suspected loss waits for a listing that may show a longer retention.
const LISTING_PATIENCE: Duration = Duration::from_secs(5);

/// A record can be read a moment after the time that it arrived at.
const ARRIVAL_SLACK_MS: i64 = 500;

pub(super) struct ShardTask<T> {
    seat: Seat,
    feed: FeedSender<T>,
    turnstile: Turnstile,
    pager: Pager<T>,
    pacer: Pacer,
    recovery: Recovery,
}

/// What a read says beside its records.
struct ReadSummary {
    /// When its last record arrived.
    newest: Option<i64>,
    /// Without records: none that is unread arrived before this time.
    empty_until: i64,
    is_caught_up: bool,
    is_end: bool,
    /// The shard has nothing more from before `source.until`.
    is_past_until: bool,
}

impl<T: Send + 'static> ShardTask<T> {
    pub fn new(seat: Seat, opening: &Opening, feed: FeedSender<T>, hooks: Arc<Hooks<T>>) -> Self {
        let (recovery, from) = Recovery::resume(&opening.checkpoint, opening.start);
        let source = &seat.process.settings.source;
        Self {
            pacer: Pacer::new(source.poll_interval, source.max_records),
            turnstile: Turnstile::new(seat.clone()),
            pager: Pager::new(seat.clone(), feed.clone(), hooks, &opening.checkpoint, from),
            recovery,
            seat,
            feed,
        }
    }

    pub async fn run(mut self, first_delay: Duration) -> Result<()> {
        let mut due = Instant::now() + first_delay;
        loop {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let lease = self.wait_for_turn().await;
            self.check_retention().await?;
            let started = if due.elapsed() < self.pacer.slack() { due } else { Instant::now() };
            let asked_at = self.seat.process.streams.clock.now();
            let limit = self.pacer.limit(time::now()).min(lease.affordable(self.pager.last_cost.per_record));
            match self.turnstile.reader.read(&self.pager.unpacker.from, limit).await {
                Ok(reading) => {
                    self.turnstile.wait_for_tenure().await;
                    let is_crossing_gap = reading.is_crossing_gap;
                    if self.accept(reading, lease, asked_at).await?.is_break() {
                        return Ok(());
                    }
                    let gap = match (self.turnstile.reader.is_pushed(), is_crossing_gap) {
                        (true, _) => Duration::ZERO,
                        (false, true) => self.pacer.crossing_gap(),
                        (false, false) => self.pacer.gap(),
                    };
                    due = time::later(started.into_std(), gap).into();
                    tokio::task::coop::consume_budget().await;
                }
                Err(error) => {
                    drop(lease);
                    if self.recover(&error).await?.is_break() {
                        return Ok(());
                    }
                    let wait = backoff::usual(self.recovery.failures());
                    sleep(wait.max(self.pacer.gap().saturating_sub(started.elapsed()))).await;
                    due = Instant::now();
                }
            }
        }
    }

    async fn wait_for_turn(&mut self) -> Lease {
        self.turnstile.wait_for_consumer(&self.pager.read_ahead).await;
        self.turnstile.wait_for_alignment(self.pager.stamper.watermark).await;
        let last = self.pager.last_cost;
        // A shard whose last read was empty reads on without a lease, so a full budget delays no idle shard.
        let least = last.per_record.filter(|_| last.total > 0).unwrap_or(0);
        let lease = self.turnstile.wait_for_budget(least, last.total, || ()).await;
        self.turnstile.wait_for_tenure().await;
        lease
    }

    fn retention(&self) -> Option<Duration> {
        self.seat.process.streams.listing(self.seat.stream).retention
    }

    async fn check_retention(&mut self) -> Result<()> {
        let streams = &self.seat.process.streams;
        let now = streams.clock.now();
        let retention = self.retention();
        if self.seat.update(|state| state.retention.note_attempt(now, retention)) == Some(true) {
            timeout(LISTING_PATIENCE, streams.refresh(self.seat.stream)).await.ok();
            let retention = streams.listing(self.seat.stream).retention;
            self.seat.update(|state| state.retention.judge(now, retention));
        }
        match self.seat.update(|state| state.retention.take_evidence()).flatten() {
            Some(evidence) => self.report_loss(evidence),
            None => Ok(()),
        }
    }

    fn report_loss(&self, evidence: String) -> Result<()> {
        let process = &self.seat.process;
        let loss = Loss { shard: self.seat.life.shard.key.clone(), evidence };
        process.health.report_loss(&loss, process.settings.source.on_data_loss)
    }

    /// Breaks once the shard needs no more reads.
    async fn accept(&mut self, reading: Reading, lease: Lease, asked_at: i64) -> Result<ControlFlow<()>> {
        let Reading { mut records, lag, is_end, is_crossing_gap } = reading;
        let until = self.seat.process.settings.until;
        let cut_at = until.filter(|until| records.cut_from(*until));
        let is_at_tip = records.is_empty() && lag.is_zero() && !is_end && !self.seat.life.shard.is_closed();
        let summary = ReadSummary {
            newest: records.entries.last().map(|last| last.arrival),
            empty_until: cut_at.unwrap_or(asked_at.saturating_sub(time::millis(lag))),
            is_caught_up: lag.is_zero() && cut_at.is_none(),
            is_end: is_end && cut_at.is_none(),
            is_past_until: cut_at.is_some()
                || (is_at_tip && until.is_some_and(|until| asked_at - ARRIVAL_SLACK_MS > until)),
        };
        self.pacer.succeeded(records.len(), records.data_bytes(), time::now());
        self.check_first_record(&records)?;
        let empty_lag = (records.is_empty() && !is_crossing_gap).then_some(lag);
        if self.recovery.is_stuck(empty_lag, self.retention(), &self.pager.unpacker.from) {
            tracing::info!(
                "the position of {} has expired, so it is read from its oldest record",
                self.seat.life.shard.key
            );
            self.pager.unpacker.from = ReadFrom::Start;
        }
        self.seat.update(|state| {
            state.obstacle = None;
            state.read_lag = Some(lag);
            state.time.note_read(!records.is_empty(), summary.is_caught_up, time::now());
        });
        match self.pager.hand_on(records, lease, &mut self.turnstile).await {
            true => Ok(self.note_progress(&summary)),
            false => Ok(ControlFlow::Continue(())),
        }
    }

    fn check_first_record(&mut self, records: &RecordBuffer) -> Result<()> {
        match self.recovery.succeeded(records.entries.first().map(|first| records.sequence(first))) {
            FirstRecord::AsExpected => {}
            FirstRecord::OffsetsShifted => drop(self.seat.update(|state| state.ledger.forget_restored())),
            FirstRecord::ForeignPosition(position) => {
                let problem =
                    format!("the service refuses the stored position {position} of {}", self.seat.life.shard.key);
                let advice = "run `shardmux state reset` or `state import`";
                return Err(Error::new(
                    ErrorKind::Source,
                    format_args!("{problem}, which is not this shard's; {advice}"),
                ));
            }
        }
        Ok(())
    }

    /// Moves the shard's time on after a read that was handed on whole.
    fn note_progress(&self, read: &ReadSummary) -> ControlFlow<()> {
        let Seat { process, life, stream, .. } = &self.seat;
        let now = process.streams.clock.now();
        let listed = process.streams.listing(*stream);
        // A closed shard is read to its end, since its children wait for that.
        let goal = process.settings.caught_up_at.filter(|_| !life.shard.is_closed() && !read.is_end);
        // That a closed shard is empty says nothing of its children, for which it stands until it has ended.
        let is_closed = read.is_end || life.shard.is_closed() || listed.topology.has_children(life.shard.id());
        let proves_emptiness = (read.newest.is_none() && !is_closed) || read.is_past_until;
        let is_at_goal = self.seat.update(|state| {
            let through = state.retention.note_read(read.newest, read.empty_until, now, listed.retention);
            // Children inherit this time, and their records may have arrived before the read that ends the shard.
            if read.newest.is_none() && !read.is_end {
                state.ledger.note_quiet(through);
            }
            state.note_fetched(read.newest, proves_emptiness.then_some(read.empty_until));
            let is_quiet = read.newest.is_none() && read.is_caught_up;
            state.stopped_at = process.settings.until.filter(|_| read.is_past_until);
            state.is_fetched_to_goal = read.is_past_until || goal.is_some_and(|goal| is_quiet || through > goal);
            state.is_fetched_to_goal
        });
        if read.is_end {
            end_shard(&self.seat, &self.feed);
            if !listed.topology.has_children(life.shard.id()) {
                process.streams.relist(*stream);
            }
        }
        if read.is_end || is_at_goal != Some(false) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// An error if the failure cannot heal. Breaks if it ends the shard.
    async fn recover(&mut self, error: &ReadError) -> Result<ControlFlow<()>> {
        let Seat { process, life, stream, .. } = &self.seat;
        let key = &life.shard.key;
        match self.recovery.failed(error.kind, &self.pager.unpacker.from) {
            Remedy::RetryQuietly => return Ok(ControlFlow::Continue(())),
            Remedy::SlowDown => {
                self.pacer.throttled();
                self.seat.update(|state| state.totals.throttles += 1);
                process.health.throttled(key, error);
                self.seat.obstruct(Reason::Throttled, "throttled: other consumers share the shard's quota, or KMS's");
                return Ok(ControlFlow::Continue(()));
            }
            Remedy::GiveUp => return Err(Error::new(ErrorKind::Source, format_args!("cannot read {key}: {error}"))),
            Remedy::EndIfClosed if is_listed_as_closed(&self.seat).await => {
                // Time is the evidence for a shard that the job has not read, and the retention watch has seen to that.
                if self.pager.unpacker.last.is_some() {
                    self.report_loss(Loss::vanished(key).evidence)?;
                }
                tracing::info!("{key} is listed but has expired, so it counts as ended");
                end_shard(&self.seat, &self.feed);
                return Ok(ControlFlow::Break(()));
            }
            Remedy::Retry | Remedy::EndIfClosed => {}
            Remedy::Relist => process.streams.relist(*stream),
            Remedy::Rewind => self.pager.unpacker.from = ReadFrom::Start,
            Remedy::ReportLoss => {
                self.report_loss(error.to_string())?;
                self.pager.unpacker.from = ReadFrom::Start;
            }
        }
        process.health.read_failed(key, error);
        self.seat.obstruct(Reason::ReadFailing, format_args!("reads failing: {error}"));
        Ok(ControlFlow::Continue(()))
    }
}

/// Waits for a new listing, which also shows that the stream itself still exists.
async fn is_listed_as_closed(seat: &Seat) -> bool {
    seat.process.streams.refresh(seat.stream).await;
    let topology = &seat.process.streams.listing(seat.stream).topology;
    let id = seat.life.shard.id();
    topology.has_children(id) || topology.get(id).is_some_and(|shard| shard.is_closed())
}
