//! One subtask's task. It feeds listings, views, milestones and the time to the rules, and carries out what they decide.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::cycle::Write;
use super::handle::{Message, replaced_by_reset};
use super::ownership::{Action, Ownership, View};
use super::peer_poller::PeerPoller;
use super::readers::Readers;
use super::snapshotter::Snapshotter;
use super::watermark_emitter::WatermarkEmitter;
use crate::fetcher::control::{Control, Phase};
use crate::fetcher::discovery::Streams;
use crate::fetcher::goal::Goal;
use crate::fetcher::health::Health;
use crate::fetcher::settings::FetcherSettings;
use crate::fetcher::shard::consumer::{REVOCATION_GRACE, StopCause};
use crate::fetcher::shard::loss::Loss;
use crate::fetcher::shard::state::{Milestone, ShardReport, ShardState, Totals};
use crate::record::{Activity, Checkpoint, Progress, Reason, ShardEntry, ShardKey, Stall};
use crate::source::Listed;
use crate::state::StateStore;
use crate::util::time::{self, LogicalTime, reached};
use crate::util::{Error, ErrorKind, Result};

/// The least time that the last snapshot gets, also where deliveries have used up `drain_timeout`.
const LAST_SNAPSHOT: Duration = Duration::from_secs(10);
const LAST_SNAPSHOT_RETRY: Duration = Duration::from_millis(500);

/// Why a subtask stops reading.
#[derive(Clone, Copy)]
enum Stop {
    ProcessStops,
    /// The subtask is let go while its process goes on, so this subtask's records are called back from the stage.
    Released {
        drain_timeout: Duration,
    },
}

/// What wakes the coordinator.
enum Wake {
    TaskFailed(Error),
    Written(Result<Option<Vec<Checkpoint>>>),
    Loaded(Result<Option<View>>),
    Listed(Arc<Listed>),
    Message(Message),
    HoldDue,
    WatermarkDue,
    AlignmentDue,
    WriteDue,
    LoadDue,
}

pub(crate) struct Coordinator<T> {
    pub settings: Arc<FetcherSettings>,
    pub goal: Goal,
    pub streams: Arc<Streams>,
    pub store: StateStore,
    pub control: Control,
    pub health: Arc<Health>,
    /// The subtask is one of several in a member of a fleet.
    pub is_in_fleet: bool,
    pub messages: mpsc::UnboundedReceiver<Message>,
    pub ownership: Ownership,
    /// The last listing of each stream that `ownership` was given.
    pub listings: Vec<Arc<Listed>>,
    pub readers: Readers<T>,
    pub snapshotter: Snapshotter,
    pub peer_poller: PeerPoller,
    pub watermark_emitter: WatermarkEmitter,
    /// False from a stop or a failure on. Snapshots go on while the deliveries in flight finish.
    pub is_reading: bool,
    /// The goal that the last snapshot reports as reached.
    pub reached: Option<i64>,
    /// When a close was given up, and may have left a write of the sink on its way.
    pub abandoned_at: Option<i64>,
    /// When each shard that is owned and not open was first reported so.
    pub waiting_since: BTreeMap<ShardKey, Instant>,
}

impl<T: Send + 'static> Coordinator<T> {
    /// Runs the subtask until the process stops, the goal is reached, or `release` gives a time for draining.
    ///
    /// It fails if the subtask is replaced or its last snapshot is not stored. Other failures stop the whole process.
    pub async fn run(mut self, release: impl Future<Output = Duration>) -> Result<()> {
        let outcome = self.read_and_close(release).await;
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Replaced) {
            self.readers.revoke();
            if self.readers.has_consumer() {
                self.readers.close(StopCause::Revocation).await.await.ok();
            } else {
                timeout(REVOCATION_GRACE, self.control.purge()).await.ok();
            }
        }
        outcome
    }

    async fn read_and_close(&mut self, release: impl Future<Output = Duration>) -> Result<()> {
        let control = self.control.clone();
        let reviewed = self.review();
        self.go_on_after(reviewed)?;
        let stop = async {
            tokio::select! {
                biased;
                () = control.reached(Phase::Stopping) => Stop::ProcessStops,
                drain_timeout = release => Stop::Released { drain_timeout },
            }
        };
        let stop = self.work_until(stop).await?;
        self.stop_reading();
        if stop.is_none() {
            self.reached = self.goal.time();
        }
        // A sink may take long to close, and without snapshots meanwhile a peer would take this subtask for dead.
        let finishing = self.finish_deliveries(stop).await;
        if let Some(Err(error)) = self.work_until(finishing).await? {
            self.reached = None;
            self.abandoned_at = Some(self.streams.clock.now());
            // The next member reads those records again, which is no reason for this one to stop.
            if error.kind() == ErrorKind::DrainTimeout && matches!(stop, Some(Stop::Released { .. })) {
                tracing::warn!("{error}");
            } else {
                self.go_on_after(Err(error))?;
            }
        }
        self.watermark_emitter.advance_watermark(&self.readers, &self.ownership);
        // After a handover the process goes on, so it waits for the store rather than have the next member repeat.
        let goes_on = matches!(stop, Some(Stop::Released { .. })) || self.is_in_fleet;
        let time_limit = async {
            sleep(LAST_SNAPSHOT).await;
            if goes_on || stop.is_some() {
                control.stop_deadline_passed().await;
            }
        };
        tokio::select! {
            biased;
            stored = self.store_last_snapshot() => stored,
            () = time_limit => Err(self.last_snapshot_missing()),
        }
    }

    /// Gives the work of waiting for the calls in flight, and of closing each shard in a shard sink. None is the goal.
    async fn finish_deliveries(&mut self, stop: Option<Stop>) -> BoxFuture<'static, Result<()>> {
        let is_handover = matches!(stop, Some(Stop::Released { .. }));
        let control = self.control.clone();
        if is_handover || self.readers.has_consumer() {
            self.readers.cancel();
        }
        let closing = self.readers.close(if is_handover { StopCause::Handover } else { StopCause::Stop }).await;
        let work: BoxFuture<'static, Result<()>> = match stop {
            _ if self.readers.has_consumer() => Box::pin(closing),
            // At the goal a keyed sink has settled everything.
            None => Box::pin(async { Ok(()) }),
            Some(_) => {
                let purged = is_handover.then(|| control.purge());
                Box::pin(async move {
                    tokio::select! {
                        biased;
                        Some(_) = OptionFuture::from(purged) => {}
                        () = control.reached(Phase::Closing) => {}
                    }
                    Ok(())
                })
            }
        };
        match stop {
            Some(Stop::Released { drain_timeout }) => Box::pin(warn_if_slow(work, drain_timeout)),
            Some(Stop::ProcessStops) | None => work,
        }
    }

    /// Handles what comes until `done` gives something. None if the goal is reached first.
    async fn work_until<R>(&mut self, done: impl Future<Output = R>) -> Result<Option<R>> {
        let mut done = pin!(done);
        while !self.has_reached_goal() {
            let wake = tokio::select! {
                biased;
                outcome = &mut done => return Ok(Some(outcome)),
                wake = self.next_wake() => wake,
            };
            let handled = self.handle(wake);
            self.go_on_after(handled)?;
        }
        Ok(None)
    }

    /// Being replaced ends the subtask at once. Any other failure stops the process in good order.
    fn go_on_after(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if error.kind() != ErrorKind::Replaced => {
                self.stop_reading();
                self.control.fail(error);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn stop_reading(&mut self) {
        self.is_reading = false;
        self.readers.stop_reading();
    }

    fn has_reached_goal(&self) -> bool {
        let is_done = |_: &ShardKey, state: &ShardState| state.milestone().is_some();
        let has_stopped = |key: &ShardKey| self.readers.read(key, |state| state.stopped_at.is_some()) == Some(true);
        self.is_reading
            && self.goal.time().is_some()
            && self.readers.map(is_done).all(|done| done)
            && self.ownership.has_opened_all(has_stopped)
    }

    /// It is safe to cancel.
    async fn next_wake(&mut self) -> Wake {
        let hold_at = self.snapshotter.hold_at();
        let write_at = self.snapshotter.write_at();
        let load_at = self.peer_poller.load_at(self.ownership.view_need());
        tokio::select! {
            biased;
            error = self.readers.next_error() => Wake::TaskFailed(error),
            ends = self.snapshotter.finished() => Wake::Written(ends),
            view = self.peer_poller.finished(), if self.is_reading => Wake::Loaded(view),
            listed = self.streams.next_listing(&mut self.listings), if self.is_reading => Wake::Listed(listed),
            Some(message) = self.messages.recv() => Wake::Message(message),
            () = reached(hold_at) => Wake::HoldDue,
            () = reached(write_at) => Wake::WriteDue,
            () = reached(load_at), if self.is_reading => Wake::LoadDue,
            () = reached(Some(self.watermark_emitter.watermark_at)) => Wake::WatermarkDue,
            () = reached(self.watermark_emitter.alignment_at) => Wake::AlignmentDue,
        }
    }

    fn handle(&mut self, wake: Wake) -> Result<()> {
        match wake {
            Wake::TaskFailed(error) => return Err(error),
            Wake::Written(ends) => self.take_stored_ends(&ends?.unwrap_or_default())?,
            Wake::Loaded(view) => {
                if let Some(view) = view? {
                    self.take_view(view)?;
                }
            }
            Wake::Listed(listed) => {
                self.ownership.take_listing(listed.clone(), LogicalTime::now())?;
                self.readers.judge_retention(&listed);
                self.review()?;
            }
            Wake::Message(message) => self.answer(message)?,
            Wake::HoldDue => self.snapshotter.hold_delivery(),
            Wake::WatermarkDue => self.watermark_emitter.advance_watermark(&self.readers, &self.ownership),
            Wake::AlignmentDue => self.watermark_emitter.align(&self.readers),
            Wake::WriteDue => match self.snapshotter.next_write() {
                Write::Snapshot => self.start_snapshot(false),
                Write::Ends => self.snapshotter.start_notice(),
            },
            Wake::LoadDue => self.peer_poller.start(self.ownership.peers_to_fence(), self.snapshotter.store_health()),
        }
        Ok(())
    }

    fn answer(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Reset => return Err(replaced_by_reset()),
            Message::Report(reply) => {
                reply.send(self.reports()).ok();
            }
            Message::Snapshot(reply) => self.snapshotter.ask_for_snapshot(reply),
            Message::Rewind(session, cause) if self.is_reading => self.readers.rewind(&session, cause),
            Message::Rewind(..) => {}
            Message::Reached(session, _) if !self.readers.is_current(&session) => {}
            Message::Reached(session, Milestone::End) => {
                if let Some(end) = self.readers.read(&session.shard.key, ShardState::checkpoint) {
                    self.snapshotter.note_end(end);
                }
            }
            // Other subtasks may wait to hear that a shard stops at `source.until`, and we for a listing from after it.
            Message::Reached(session, Milestone::Goal) if self.goal.until.is_some() => {
                self.snapshotter.hurry();
                self.streams.relist(self.streams.id_of(session.shard.stream()));
            }
            // It only wakes the loop, which asks `has_reached_goal`.
            Message::Reached(_, Milestone::Goal) => {}
        }
        Ok(())
    }

    fn take_view(&mut self, view: View) -> Result<()> {
        if let Some(destination) = &view.destination
            && destination.restores != self.readers.restores
        {
            self.readers.restores = destination.restores;
            self.readers.discard_all();
            self.snapshotter.forget_ends();
            self.ownership.forget_progress();
        }
        self.ownership.take_view(view);
        self.review()
    }

    fn review(&mut self) -> Result<()> {
        let actions = self.ownership.review(self.streams.clock.for_rules());
        self.carry_out(actions)
    }

    fn take_stored_ends(&mut self, ends: &[Checkpoint]) -> Result<()> {
        for key in ends.iter().map(Checkpoint::key) {
            tracing::info!(stream = &*key.stream, shard = &*key.shard, "{key} has ended");
            self.readers.remove(&key);
        }
        let actions = self.ownership.take_stored_ends(ends, self.streams.clock.for_rules());
        self.carry_out(actions)
    }

    fn carry_out(&mut self, actions: Vec<Action>) -> Result<()> {
        let mut openings = Vec::new();
        let mut outcome = Ok(());
        for action in actions {
            match action {
                Action::Open(opening) => openings.push(*opening),
                Action::Vanished(key) => outcome = outcome.and_then(|()| self.give_up(&key)),
                Action::Report(loss) => outcome = outcome.and_then(|()| self.report(&loss)),
                Action::Relist { stream } => self.streams.relist(self.streams.id_of(&stream)),
                Action::Log(message) => tracing::info!("{message}"),
            }
        }
        // The rules count these shards as open, so the last snapshot must find them even if they are never read.
        self.readers.open(openings, self.is_reading && outcome.is_ok());
        outcome
    }

    fn give_up(&self, vanished: &ShardKey) -> Result<()> {
        if self.readers.read(vanished, |state| state.ledger.is_fetched_to_end) == Some(false) {
            self.report(&Loss::vanished(vanished))?;
            self.readers.abandon(vanished);
        }
        Ok(())
    }

    fn report(&self, loss: &Loss) -> Result<()> {
        self.health.report_loss(loss, self.settings.source.on_data_loss)
    }

    /// What holds every shard, whatever else may.
    fn overriding_activity(&self) -> Option<Activity> {
        if self.snapshotter.is_holding() {
            return Some(Activity::new(
                Reason::StoreFailing,
                "paused: no snapshot was stored within snapshots.max_age",
            ));
        }
        self.control.is_paused().then(|| Activity::new(Reason::Paused, "paused"))
    }

    /// Every owned shard, in the order of their keys.
    fn reports(&mut self) -> Vec<ShardReport> {
        let limits = self.settings.stall_limits;
        let waiting = self.ownership.unread().filter(|unread| !unread.checkpoint.ended);
        let since = |key: &ShardKey| self.waiting_since.get(key).copied().unwrap_or_else(time::now);
        self.waiting_since =
            waiting.map(|unread| unread.checkpoint.key()).map(|key| (key.clone(), since(&key))).collect();
        let has_waited = |key| self.waiting_since.get(&key).is_some_and(|since| time::now() - *since >= limits.grace);
        let now = self.streams.clock.now();
        let overriding = self.overriding_activity();
        let idle_after = self.settings.watermarks.idle_after;
        let retention_of = |stream: &str| self.ownership.retention_of(stream);
        let read = self.readers.map(|key, state| ShardReport {
            completion: state.completion(idle_after),
            retention: retention_of(&key.stream),
            ..state.report(overriding.as_ref(), limits, now)
        });
        let unread = self.ownership.unread().map(|unread| ShardReport {
            retention: retention_of(unread.checkpoint.stream()),
            stall: has_waited(unread.checkpoint.key()).then_some(Stall::Waiting),
            checkpoint: unread.checkpoint,
            activity: match &self.peer_poller.failure {
                Some(error) if self.peer_poller.destination.is_some() && !unread.is_done => {
                    Activity::new(Reason::SinkFailing, format_args!("cannot start: {error}"))
                }
                _ => unread.activity,
            },
            lag: None,
            unsettled: Duration::ZERO,
            totals: Totals::default(),
            is_done: unread.is_done,
            stopped_at: None,
            completion: None,
        });
        let mut reports: Vec<_> = read.chain(unread).collect();
        reports.sort_by_cached_key(|report| report.checkpoint.key());
        reports
    }

    fn start_snapshot(&mut self, is_last: bool) {
        let entry = |report: ShardReport| ShardEntry { owned: Some(report.holding()), checkpoint: report.checkpoint };
        let owned = self.reports().into_iter().map(entry).collect();
        let (mut snapshot, cleanup) = self.ownership.snapshot(owned, self.streams.clock.now());
        snapshot.stopped = is_last;
        snapshot.problems.extend(self.health.filter_problem());
        snapshot.problems.extend(self.store.delete_problem());
        snapshot.problems.extend(self.control.sink_problems());
        if self.is_reading {
            snapshot.problems.extend(self.streams.problems(self.settings.source.discovery_interval));
        }
        if is_last && self.control.has_failed() {
            snapshot.deaths = snapshot.deaths_with_own(snapshot.time);
        }
        snapshot.reached = if is_last { self.reached } else { None };
        snapshot.abandoned_at = snapshot.abandoned_at.max(self.abandoned_at);
        snapshot.watermark = self.watermark_emitter.timeline.watermark;
        snapshot.idle = self.watermark_emitter.timeline.is_idle;
        snapshot.alignment = if is_last { Progress::Idle } else { self.watermark_emitter.alignment(&self.readers) };
        self.snapshotter.start_snapshot(snapshot, cleanup);
    }

    async fn store_last_snapshot(&mut self) -> Result<()> {
        if self.snapshotter.is_writing() {
            self.snapshotter.finished().await?;
        }
        while !self.snapshotter.is_broken() {
            self.start_snapshot(true);
            if self.snapshotter.finished().await?.is_some() {
                break;
            }
            sleep(LAST_SNAPSHOT_RETRY).await;
        }
        Ok(())
    }

    fn last_snapshot_missing(&self) -> Error {
        let cause = self.health.last_error.get().map_or_else(String::new, |last| format!(" ({})", last.message));
        let problem = format!("the last snapshot could not be stored in {}{cause}", self.store);
        Error::new(ErrorKind::Store, format_args!("{problem}; the next start repeats what came after the one before"))
    }
}

/// A handover has no deadline, since the next member would run beside a call that is still in flight.
async fn warn_if_slow(mut handover: BoxFuture<'static, Result<()>>, drain_timeout: Duration) -> Result<()> {
    if let Ok(outcome) = timeout(drain_timeout, &mut handover).await {
        return outcome;
    }
    tracing::warn!("a handover has waited for drain_timeout, and waits on until the sink has finished its calls");
    handover.await
}
