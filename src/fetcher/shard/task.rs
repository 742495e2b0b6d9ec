//! One shard's task: wait for its turn, read, and hand pages on, until the shard ends or the task is aborted.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::context::ShardContext;
use super::feed::FeedSender;
use super::loss::Loss;
use super::pacing::Pacer;
use super::page_builder::PageBuilder;
use super::recovery::{FirstRecord, Recovery, Remedy};
use super::state::ShardState;
use super::throttle::ReadThrottle;
use super::timestamps::Hooks;
use crate::fetcher::goal::{ARRIVAL_DISORDER_MS, Cut, Next, ReadSummary, UntilCutter};
use crate::fetcher::subtask::ownership::Opening;
use crate::memory::Reservation;
use crate::record::{Reason, RecordBuffer, Shard};
use crate::source::{Listed, ReadError, ReadFrom, Reading};
use crate::util::{Error, ErrorKind, Result, backoff, time};

/// How long a suspected loss waits for a listing that may show a longer retention.
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

/// A record can be read a moment after the time that it arrived at.
const ARRIVAL_SLACK_MS: i64 = 500;

/// An end that the listing does not bear out is reported from this many in a row.
const UNCONFIRMED_ENDS_TO_REPORT: u32 = 3;

pub(crate) struct ShardTask<T> {
    context: ShardContext,
    throttle: ReadThrottle,
    page_builder: PageBuilder<T>,
    pacer: Pacer,
    recovery: Recovery,
    /// None without `source.until`.
    cutter: Option<UntilCutter>,
    unconfirmed_ends: u32,
}

impl<T: Send + 'static> ShardTask<T> {
    pub fn new(context: ShardContext, opening: &Opening, feed: FeedSender<T>, hooks: Arc<Hooks<T>>) -> Self {
        let (recovery, from) = Recovery::resume(&opening.checkpoint, opening.start);
        let source = &context.services.settings.source;
        Self {
            pacer: Pacer::new(source.poll_interval, source.max_records),
            throttle: ReadThrottle::new(context.clone()),
            page_builder: PageBuilder::new(context.clone(), feed, hooks, &opening.checkpoint, from),
            recovery,
            cutter: context.services.goal.until.map(UntilCutter::new),
            unconfirmed_ends: 0,
            context,
        }
    }

    pub async fn run(mut self, first_delay: Duration) -> Result<()> {
        let mut due = Instant::now() + first_delay;
        loop {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let reservation = self.wait_for_turn().await;
            self.check_retention().await?;
            let started = if due.elapsed() < self.pacer.slack() { due } else { Instant::now() };
            let asked_at = self.context.services.streams.clock.now();
            let limit =
                self.pacer.limit(time::now()).min(reservation.affordable(self.page_builder.last_cost.per_record));
            // Records can be added until a shard closes, so only a listing from before the read can confirm its end.
            let listed_before = self.context.services.streams.listing(self.context.stream);
            let ahead = self.cutter.as_ref().and_then(UntilCutter::look_ahead_from);
            match self.throttle.reader.read(ahead.as_ref().unwrap_or(&self.page_builder.deaggregator.from), limit).await
            {
                Ok(mut reading) => {
                    reading.is_end |= reading.may_be_end && shows_closed(&listed_before, &self.context.session.shard);
                    drop(listed_before);
                    let is_end_unconfirmed = reading.may_be_end && !reading.is_end;
                    self.throttle.wait_for_lease().await;
                    let is_crossing_gap = reading.is_crossing_gap;
                    if self.accept(reading, reservation, asked_at).await?.is_break() {
                        return Ok(());
                    }
                    self.unconfirmed_ends = if is_end_unconfirmed { self.unconfirmed_ends + 1 } else { 0 };
                    if is_end_unconfirmed {
                        self.wait_for_listing().await;
                    }
                    let gap = match (self.throttle.reader.is_pushed(), is_crossing_gap) {
                        (true, _) => Duration::ZERO,
                        (false, true) => self.pacer.crossing_gap(),
                        (false, false) => self.pacer.gap(),
                    };
                    due = time::later(started.into_std(), gap).into();
                    tokio::task::coop::consume_budget().await;
                }
                Err(error) => {
                    drop(reservation);
                    self.context.update(|state| state.stall_watch.note_failure(time::now()));
                    if let Some(cutter) = &mut self.cutter {
                        cutter.rewind();
                    }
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

    /// After a reply that looks like the shard's end. The next read ends the shard if the listing shows it as closed.
    async fn wait_for_listing(&mut self) {
        let ShardContext { services, session, stream, .. } = &self.context;
        if self.unconfirmed_ends >= UNCONFIRMED_ENDS_TO_REPORT {
            let error = ReadError::transient("replies give no way to read on, although the shard is listed as open");
            services.health.read_failed(&session.shard.key, &error);
            self.context.set_blocked(Reason::ReadFailing, format_args!("reads failing: {error}"));
            sleep(backoff::usual(self.unconfirmed_ends)).await;
        }
        timeout(LISTING_TIMEOUT, services.streams.refresh(*stream)).await.ok();
    }

    async fn wait_for_turn(&mut self) -> Reservation {
        self.throttle.wait_for_consumer(&self.page_builder.read_ahead).await;
        self.throttle.wait_for_alignment(self.page_builder.timestamp_assigner.watermark).await;
        let last = self.page_builder.last_cost;
        // A shard whose last read was empty reads on without a reservation, so a full budget delays no idle shard.
        let least = if last.total > 0 { last.per_record.unwrap_or(0) } else { 0 };
        let reservation = self.throttle.wait_for_budget(least, last.total, || ()).await;
        self.throttle.wait_for_lease().await;
        reservation
    }

    fn retention(&self) -> Option<Duration> {
        self.context.services.streams.listing(self.context.stream).retention
    }

    async fn check_retention(&mut self) -> Result<()> {
        let streams = &self.context.services.streams;
        let now = streams.clock.now();
        let retention = self.retention();
        if self.context.update(|state| state.retention.note_attempt(now, retention)) == Some(true) {
            timeout(LISTING_TIMEOUT, streams.refresh(self.context.stream)).await.ok();
            let retention = streams.listing(self.context.stream).retention;
            self.context.update(|state| state.retention.judge(now, retention));
        }
        match self.context.update(|state| state.retention.take_evidence()).flatten() {
            Some(evidence) => self.report_loss(evidence),
            None => Ok(()),
        }
    }

    fn report_loss(&self, evidence: String) -> Result<()> {
        let services = &self.context.services;
        let loss = Loss { shard: self.context.session.shard.key.clone(), evidence };
        services.health.report_loss(&loss, services.settings.source.on_data_loss)
    }

    /// Breaks once the shard needs no more reads.
    async fn accept(&mut self, reading: Reading, reservation: Reservation, asked_at: i64) -> Result<ControlFlow<()>> {
        let Reading { mut records, lag, is_end, is_crossing_gap, may_be_end } = reading;
        self.pacer.succeeded(records.len(), records.data_bytes(), time::now());
        self.check_first_record(&records)?;
        let empty_lag = (records.is_empty() && !is_crossing_gap).then_some(lag);
        let until = self.context.services.goal.until;
        let may_be_closed = is_end || may_be_end || self.context.session.shard.is_closed();
        let is_at_tip = records.is_empty() && lag.is_zero() && !may_be_closed;
        let is_tip_past_until = is_at_tip && until.is_some_and(|until| asked_at - ARRIVAL_SLACK_MS > until);
        let cut = match &mut self.cutter {
            Some(cutter) => cutter.cut(&mut records, is_end || is_tip_past_until),
            None => Cut::Nothing,
        };
        let summary = ReadSummary {
            newest: records.entries.last().map(|last| last.arrival),
            empty_until: match until {
                Some(until) if cut != Cut::Nothing => until,
                _ => asked_at.saturating_sub(time::millis(lag)),
            },
            is_caught_up: lag.is_zero() && cut == Cut::Nothing && (is_end || !may_be_end),
            is_end: is_end && cut == Cut::Nothing,
            may_be_closed,
            is_past_until: cut == Cut::Final || (cut == Cut::Nothing && is_tip_past_until),
        };
        if self.recovery.is_stuck(empty_lag, self.retention(), &self.page_builder.deaggregator.from) {
            tracing::info!(
                "the position of {} has expired, so it is read from its oldest record",
                self.context.session.shard.key
            );
            self.page_builder.deaggregator.from = ReadFrom::Start;
        }
        self.context.update(|state| {
            state.blocked_on = None;
            state.read_lag = Some(lag);
            state.stall_watch.note_read(!records.is_empty(), time::now());
            state.time.note_read(!records.is_empty(), summary.is_caught_up, time::now());
        });
        if !self.page_builder.emit(records, reservation, &mut self.throttle).await {
            if let Some(cutter) = &mut self.cutter {
                cutter.rewind();
            }
            return Ok(ControlFlow::Continue(()));
        }
        // Such a read shows neither how far the shard is fetched nor that it is empty.
        let is_undecided = cut == Cut::LookingAhead || (may_be_end && !is_end);
        if is_undecided && summary.newest.is_none() && !summary.is_past_until {
            return Ok(ControlFlow::Continue(()));
        }
        Ok(self.note_progress(&summary))
    }

    fn check_first_record(&mut self, records: &RecordBuffer) -> Result<()> {
        match self.recovery.succeeded(records.entries.first().map(|first| records.sequence(first))) {
            FirstRecord::AsExpected => {}
            FirstRecord::OffsetsShifted => {
                self.context.update(|state| state.ledger.forget_restored());
            }
            FirstRecord::ForeignPosition(position) => {
                let problem =
                    format!("the service refuses the stored position {position} of {}", self.context.session.shard.key);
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
        let ShardContext { services, session, stream, .. } = &self.context;
        let now = services.streams.clock.now();
        let listed = services.streams.listing(*stream);
        // That a closed shard is empty says nothing of its children, for which it stands until it has ended.
        let is_closed = read.may_be_closed || listed.topology.has_children(session.shard.id());
        let proves_emptiness = (read.newest.is_none() && !is_closed) || read.is_past_until;
        let next = self.context.update(|state| {
            let through = state.retention.note_read(read.newest, read.empty_until, now, listed.retention);
            // Children inherit this time, and their records may have arrived before the read that ends the shard.
            if read.newest.is_none() && !read.is_end {
                state.ledger.note_quiet(through);
            }
            state.note_fetched(read.newest, proves_emptiness.then_some(read.empty_until));
            if read.is_past_until {
                state.stopped_at = services.goal.until;
                // Markers allow for arrival times that are out of order, and the look ahead has done so already.
                state.note_fetched(None, state.stopped_at.map(|until| until.saturating_add(ARRIVAL_DISORDER_MS)));
            }
            let next = services.goal.on_read(read, through, session.shard.is_closed());
            state.is_fetched_to_goal = next == Next::ReachedGoal;
            next
        });
        match next {
            Some(Next::ReadOn) => return ControlFlow::Continue(()),
            Some(Next::ShardEnded) => {
                self.context.update(ShardState::note_fetched_to_end);
                if !listed.topology.has_children(session.shard.id()) {
                    services.streams.relist(*stream);
                }
            }
            Some(Next::ReachedGoal) | None => {}
        }
        ControlFlow::Break(())
    }

    /// An error if the failure cannot heal. Breaks if it ends the shard.
    async fn recover(&mut self, error: &ReadError) -> Result<ControlFlow<()>> {
        let ShardContext { services, session, stream, .. } = &self.context;
        let key = &session.shard.key;
        match self.recovery.failed(error.kind, &self.page_builder.deaggregator.from) {
            Remedy::RetryQuietly => return Ok(ControlFlow::Continue(())),
            Remedy::SlowDown => {
                self.pacer.throttled();
                self.context.update(|state| state.totals.throttles += 1);
                services.health.throttled(key, error);
                self.context
                    .set_blocked(Reason::Throttled, "throttled: other consumers share the shard's quota, or KMS's");
                return Ok(ControlFlow::Continue(()));
            }
            Remedy::GiveUp => return Err(Error::new(ErrorKind::Source, format_args!("cannot read {key}: {error}"))),
            Remedy::EndIfClosed if is_listed_as_closed(&self.context).await => {
                // Time is the evidence for a shard that the job has not read, and the retention watch has seen to that.
                if self.page_builder.deaggregator.last.is_some() {
                    self.report_loss(Loss::vanished(key).evidence)?;
                }
                tracing::info!("{key} is listed but has expired, so it counts as ended");
                self.context.update(ShardState::note_fetched_to_end);
                return Ok(ControlFlow::Break(()));
            }
            Remedy::Retry | Remedy::EndIfClosed => {}
            Remedy::Relist => services.streams.relist(*stream),
            Remedy::Rewind => self.page_builder.deaggregator.from = ReadFrom::Start,
            Remedy::ReportLoss => {
                self.report_loss(error.to_string())?;
                self.page_builder.deaggregator.from = ReadFrom::Start;
            }
        }
        services.health.read_failed(key, error);
        self.context.set_blocked(Reason::ReadFailing, format_args!("reads failing: {error}"));
        Ok(ControlFlow::Continue(()))
    }
}

/// Waits for a new listing, which also shows that the stream itself still exists.
async fn is_listed_as_closed(context: &ShardContext) -> bool {
    context.services.streams.refresh(context.stream).await;
    shows_closed(&context.services.streams.listing(context.stream), &context.session.shard)
}

fn shows_closed(listed: &Listed, shard: &Shard) -> bool {
    let topology = &listed.topology;
    shard.is_closed() || topology.has_children(shard.id()) || topology.get(shard.id()).is_some_and(Shard::is_closed)
}
