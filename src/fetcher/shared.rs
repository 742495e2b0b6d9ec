//! What the coordinator, the shard tasks, the consumer and the handle all reach.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::time::Instant;

use super::budget::Budget;
use super::clock::Clock;
use super::event_time::{Alignment, Quiet};
use super::ledger::Ledger;
use super::{OnDataLoss, SourceSettings, WatermarkSettings};
use crate::model::WarningLimit;
use crate::model::{
    Activity, Checkpoint, Error, ErrorKind, Event, Holding, Page, Reason, Result, ShardKey, Snapshot, Subtask, Watched,
    time,
};
use crate::state::StateStore;

/// What reads may keep, beside the budget, of records that did not fit yet.
const LEFTOVER_BYTES: usize = 12 << 20;
/// A shard whose oldest unsettled record is younger counts as caught up.
const CAUGHT_UP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    #[default]
    Running,
    /// Nothing more is read; the consumer finishes what it has.
    Stopping,
    /// The consumer is done, and the last snapshot is due.
    Closing,
    Closed,
}

#[derive(Debug, Default)]
pub(super) struct Control {
    pub phase: Phase,
    pub first_error: Option<Error>,
    /// The store has failed for longer than `snapshots.max_age`.
    pub is_held: bool,
    pub is_paused: bool,
    pub events: VecDeque<Event>,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub late: AtomicU64,
    pub without_time: AtomicU64,
    pub in_future: AtomicU64,
    pub malformed: AtomicU64,
    pub out_of_range: AtomicU64,
    pub possible_loss: AtomicU64,
    pub read_errors: AtomicU64,
    pub snapshot_errors: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub records: u64,
    pub bytes: u64,
    pub throttles: u64,
}

#[derive(Debug)]
pub(super) struct ShardState {
    pub ledger: Ledger,
    /// Why the shard's task is not reading, if it is not.
    pub obstacle: Option<Activity>,
    /// The oldest record that the sink has failed on, and the failure in words.
    pub stall: Option<(u64, String)>,
    pub lag: Option<Duration>,
    pub quiet: Quiet,
    /// As `quiet`, but records without a usable event time do not end it.
    pub timeless: Quiet,
    pub has_reached_goal: bool,
    pub totals: Totals,
}

impl ShardState {
    pub fn new(checkpoint: Checkpoint) -> Self {
        let (ledger, quiet, totals) = (Ledger::new(checkpoint), Quiet::default(), Totals::default());
        Self { ledger, obstacle: None, stall: None, lag: None, quiet, timeless: quiet, has_reached_goal: false, totals }
    }

    /// How far behind delivery is, which may be further than reading.
    pub fn delivery_lag(&self, now: i64) -> Option<Duration> {
        self.lag.max(self.ledger.oldest_unsettled().map(|arrival| time::between(arrival, now)))
    }

    pub fn activity(&self, control: Option<&Activity>, now: i64) -> Activity {
        let stall = self.stall.as_ref().filter(|(offset, _)| !self.ledger.is_settled(*offset));
        match (control, stall, &self.obstacle) {
            _ if self.ledger.is_ended() => Activity::ended(),
            (Some(control), ..) => control.clone(),
            (_, Some((_, words)), _) => Activity::new(Reason::SinkFailing, words),
            (.., Some(obstacle)) => obstacle.clone(),
            _ if self.lag == Some(Duration::ZERO) && self.delivery_lag(now) < Some(CAUGHT_UP) => {
                Activity::new(Reason::CaughtUp, "caught up")
            }
            _ => Activity::new(Reason::CatchingUp, "catching up"),
        }
    }
}

/// One owned shard as it is now.
#[derive(Clone, Debug)]
pub(crate) struct ShardReport {
    pub checkpoint: Checkpoint,
    pub activity: Activity,
    pub lag: Option<Duration>,
    pub totals: Totals,
    pub is_done: bool,
    pub retention: Option<Duration>,
}

impl ShardReport {
    pub fn holding(&self) -> Holding {
        Holding { activity: self.activity.clone(), lag_ms: self.lag.map(time::millis) }
    }
}

/// What the handle asks of the coordinator.
#[derive(Debug)]
pub(super) enum Request {
    Snapshot(oneshot::Sender<Result<Arc<Snapshot>>>),
    Report(oneshot::Sender<Vec<ShardReport>>),
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub subtask: Subtask,
    pub generation: u64,
    pub(super) source: SourceSettings,
    pub(super) watermarks: WatermarkSettings,
    pub(super) store: StateStore,
    /// With `until_caught_up`: what arrives after this time is not waited for.
    pub(super) goal: Option<i64>,
    pub clock: Clock,
    pub budget: Budget,
    pub(super) leftovers: Arc<Semaphore>,
    pub(super) shards: DashMap<ShardKey, ShardState>,
    pub(super) control: Watched<Control>,
    pub(super) alignment: Watched<Alignment>,
    /// A shard has ended or reached the goal.
    pub(super) milestone: Notify,
    /// The last one emitted, or `i64::MIN`.
    pub watermark: AtomicI64,
    pub counters: Counters,
    pub stored_at: Mutex<Instant>,
    pub last_error: Mutex<Option<(Instant, String)>>,
    pub(super) read_warnings: WarningLimit,
    pub(super) throttle_warnings: WarningLimit,
    pub(super) data_warnings: WarningLimit,
}

impl Shared {
    pub(super) fn new(
        claim: &Snapshot,
        source: SourceSettings,
        watermarks: WatermarkSettings,
        store: StateStore,
        clock: Clock,
        goal: Option<i64>,
    ) -> Self {
        Self {
            subtask: claim.subtask,
            generation: claim.generation,
            budget: Budget::new(source.max_buffer),
            leftovers: Arc::new(Semaphore::new(LEFTOVER_BYTES)),
            shards: DashMap::new(),
            control: Watched::default(),
            alignment: Watched::default(),
            milestone: Notify::new(),
            watermark: AtomicI64::new(claim.watermark.unwrap_or(i64::MIN)),
            counters: Counters::default(),
            stored_at: Mutex::new(Instant::now()),
            last_error: Mutex::default(),
            read_warnings: WarningLimit::default(),
            throttle_warnings: WarningLimit::default(),
            data_warnings: WarningLimit::default(),
            source,
            watermarks,
            store,
            goal,
            clock,
        }
    }

    pub fn emitted_watermark(&self) -> Option<i64> {
        Some(self.watermark.load(Relaxed)).filter(|watermark| *watermark > i64::MIN)
    }

    pub(super) fn advance_to(&self, phase: Phase) {
        self.control.update(|control| control.phase = control.phase.max(phase));
    }

    /// The first error stops everything, and is the one reported.
    pub(super) fn fail(&self, error: Error) {
        self.control.update(|control| {
            if control.phase < Phase::Closed {
                control.first_error.get_or_insert(error);
                control.phase = control.phase.max(Phase::Stopping);
            }
        });
    }

    pub(super) fn warn(&self, limit: &WarningLimit, problem: String) {
        limit.warn(format_args!("{problem}"));
        *self.last_error.lock() = Some((Instant::now(), problem));
    }

    /// An event that still waits is outdated by a newer one of its kind.
    pub(super) fn emit(&self, event: Event) {
        self.control.update(|control| {
            control.events.retain(|waiting| std::mem::discriminant(waiting) != std::mem::discriminant(&event));
            control.events.push_back(event);
        });
    }

    pub(super) fn update<R>(&self, key: &ShardKey, change: impl FnOnce(&mut ShardState) -> R) -> Option<R> {
        let mut state = self.shards.get_mut(key)?;
        let result = change(&mut state);
        if state.ledger.is_empty() && (state.ledger.is_fetched_to_end || state.has_reached_goal) {
            self.milestone.notify_one();
        }
        Some(result)
    }

    pub(super) fn settle(&self, page: &Arc<Page>, indexes: impl Iterator<Item = usize>) {
        let watermark = self.watermark.load(Relaxed);
        if let Some(late @ 1..) = self.update(&page.shard.key, |state| state.ledger.settle(page, indexes, watermark)) {
            self.counters.late.fetch_add(late, Relaxed);
        }
    }

    pub(super) fn stall(&self, page: &Page, offset: u64, words: String) {
        self.update(&page.shard.key, |state| {
            if state.stall.as_ref().is_none_or(|(older, _)| offset <= *older || state.ledger.is_settled(*older)) {
                state.stall = Some((offset, words));
            }
        });
    }

    /// An error, unless the settings say to go on.
    pub(super) fn report_loss(&self, shard: &ShardKey, evidence: &str) -> Result<()> {
        let problem = format!("records of {shard} may have expired unread: {evidence}");
        if self.source.on_data_loss == OnDataLoss::Fail {
            let advice =
                "set source.on_data_loss = \"continue\" to go on with what is left, or run `shardmux state reset`";
            return Err(Error::new(ErrorKind::DataLoss, format_args!("{problem}; {advice}")));
        }
        self.counters.possible_loss.fetch_add(1, Relaxed);
        tracing::warn!("{problem}; going on, since source.on_data_loss is \"continue\"");
        *self.last_error.lock() = Some((Instant::now(), problem));
        Ok(())
    }
}
