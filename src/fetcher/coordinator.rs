//! The task that owns the plan. It never waits for I/O: saves and loads run beside it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::SnapshotSettings;
use super::discovery::Listed;
use super::event_time::Timeline;
use super::plan::{Begin, Plan};
use super::shared::{Phase, Request, Shared};
use crate::model::time::{Moment, after};
use crate::model::{Activity, Error, ErrorKind, Event, JobState, Progress, Reason, Result, ShardKey, Snapshot};
use crate::model::{WarningLimit, backoff};
use crate::state::{Loader, Writer};

const LAST_SNAPSHOT: Duration = Duration::from_secs(10);
const LONGEST_PEER_POLL: Duration = Duration::from_secs(5);
/// How often the peers are read while only an expired shard's entry waits for them.
const TIDYING: Duration = Duration::from_secs(60);
const ALIGNMENT_TICK: Duration = Duration::from_millis(20);
const STAGGER: Duration = Duration::from_millis(2);

/// Makes what the sink has taken durable, before a snapshot says that it is settled.
pub(super) type Flush = Arc<dyn Fn() -> std::io::Result<()> + Send + Sync>;
pub(super) type Spawn = Box<dyn Fn(&mut JoinSet<Result<()>>, Begin, Duration) -> AbortHandle + Send + Sync>;
type Loaded = (Loader, (Moment, i64), Result<JobState>);
type Waiter = oneshot::Sender<Result<Arc<Snapshot>>>;

pub(super) struct Parts {
    pub shared: Arc<Shared>,
    pub plan: Plan,
    pub timeline: Timeline,
    pub settings: SnapshotSettings,
    pub flush: Option<Flush>,
    pub spawn: Spawn,
    /// Discovery, alignment and the shards' tasks.
    pub tasks: JoinSet<Result<()>>,
    pub listings: mpsc::Receiver<Listed>,
    pub requests: mpsc::UnboundedReceiver<Request>,
}

pub(super) struct Coordinator {
    parts: Parts,
    readers: BTreeMap<ShardKey, AbortHandle>,
    /// None while it is lent to a save.
    writer: Option<Writer>,
    saves: JoinSet<(Writer, Vec<Waiter>, Result<Snapshot>)>,
    save_at: Instant,
    waiters: Vec<Waiter>,
    unstored_since: Option<Instant>,
    save_failures: u32,
    loader: Option<Loader>,
    loads: JoinSet<Loaded>,
    loaded_at: Instant,
    has_load_failed: bool,
    warnings: WarningLimit,
}

impl Coordinator {
    pub fn new(parts: Parts, writer: Writer, loader: Loader) -> Self {
        Self {
            parts,
            readers: BTreeMap::new(),
            writer: Some(writer),
            saves: JoinSet::new(),
            save_at: Instant::now(),
            waiters: Vec::new(),
            unstored_since: None,
            save_failures: 0,
            loader: Some(loader),
            loads: JoinSet::new(),
            loaded_at: Instant::now(),
            has_load_failed: false,
            warnings: WarningLimit::default(),
        }
    }

    pub async fn run(mut self) -> Result<()> {
        let shared = self.parts.shared.clone();
        let is_aligned = shared.watermarks.max_lookahead.is_some();
        let (mut phase, mut tick_at, mut align_at) =
            (Phase::Running, after(shared.watermarks.interval), Instant::now());
        let (mut outcome, mut load_at) = (Ok(()), None);
        let mut has_news = true;
        while phase < Phase::Closing {
            if has_news && phase == Phase::Running {
                outcome = outcome.and_then(|()| self.react());
                load_at = self.load_at();
            }
            if let Err(error) = std::mem::replace(&mut outcome, Ok(())) {
                shared.fail(error);
            }
            let hold_at = self.unstored_since.and_then(|since| since.checked_add(self.parts.settings.max_age));
            let hold_at = hold_at.filter(|_| !shared.control.read(|control| control.is_held));
            has_news = true;
            tokio::select! {
                biased;
                next = shared.control.until(|control| (control.phase != phase).then_some(control.phase)) => {
                    (phase, load_at) = (next, None);
                    self.parts.tasks.abort_all();
                }
                Some(ended) = self.parts.tasks.join_next() => {
                    outcome = ended.unwrap_or_else(|cause| if cause.is_cancelled() { Ok(()) } else { Err(Error::panicked("a task of the fetcher", cause)) });
                    has_news = false;
                }
                Some(saved) = self.saves.join_next() => outcome = self.saved(saved),
                Some(loaded) = self.loads.join_next() => outcome = self.loaded(loaded),
                Some(listed) = self.parts.listings.recv() => outcome = self.parts.plan.take_listing(listed),
                Some(request) = self.parts.requests.recv() => {
                    self.answer(request);
                    has_news = false;
                }
                () = at(hold_at) => {
                    tracing::error!("no snapshot was stored within snapshots.max_age, so delivery pauses until one is");
                    shared.control.update(|control| control.is_held = true);
                }
                () = sleep_until(tick_at) => {
                    self.advance_time();
                    (tick_at, has_news) = (after(shared.watermarks.interval), false);
                }
                () = at(is_aligned.then_some(align_at)) => {
                    self.align();
                    (align_at, has_news) = (after(ALIGNMENT_TICK * (1 + self.readers.len() as u32 / 100)), false);
                }
                () = shared.milestone.notified() => {}
                () = sleep_until(self.save_at), if self.writer.is_some() => self.save(false),
                () = at(load_at), if self.loader.is_some() => self.load(),
            }
        }
        self.close().await
    }

    fn react(&mut self) -> Result<()> {
        let Parts { shared, plan, spawn, tasks, .. } = &mut self.parts;
        let begins = plan.begin()?;
        let stagger = STAGGER.min(shared.source.poll_interval / begins.len().max(1) as u32);
        for (begin, place) in begins.into_iter().zip(0..) {
            self.readers.insert(begin.shard.key.clone(), spawn(tasks, begin, stagger * place));
        }
        self.readers.retain(|key, reader| {
            let is_wanted = shared.shards.get(key).is_some_and(|state| !state.ledger.is_fetched_to_end);
            is_wanted || {
                reader.abort();
                false
            }
        });
        if plan.has_reached_goal() {
            shared.advance_to(Phase::Stopping);
        } else if self.writer.is_some() && self.save_failures == 0 && plan.has_unstored_end() {
            // Children wait for it.
            self.save_at = Instant::now();
        }
        Ok(())
    }

    fn answer(&mut self, request: Request) {
        match request {
            Request::Report(reply) => drop(reply.send(self.parts.plan.reports(self.overriding().as_ref()))),
            Request::Snapshot(waiter) => {
                self.waiters.push(waiter);
                self.save_at = Instant::now();
            }
        }
    }

    /// What holds every shard, whatever else may.
    fn overriding(&self) -> Option<Activity> {
        match self.parts.shared.control.read(|control| (control.is_held, control.is_paused)) {
            (true, _) => {
                Some(Activity::new(Reason::StoreFailing, "paused: no snapshot was stored within snapshots.max_age"))
            }
            (_, true) => Some(Activity::new(Reason::Paused, "paused")),
            _ => None,
        }
    }

    fn advance_time(&mut self) {
        let Parts { shared, plan, timeline, .. } = &mut self.parts;
        if let Some(event) = timeline.advance(plan.progress().0) {
            shared.watermark.store(timeline.watermark.unwrap_or(i64::MIN), Relaxed);
            shared.emit(event);
        }
    }

    fn align(&self) {
        let (alignment, own) = (&self.parts.shared.alignment, self.parts.plan.progress().1);
        if alignment.read(|alignment| alignment.own != own) {
            alignment.update(|alignment| alignment.own = own);
        }
    }

    fn save(&mut self, stopped: bool) {
        let Some(mut writer) = self.writer.take() else { return };
        let overriding = self.overriding();
        let Parts { shared, plan, timeline, settings, flush, .. } = &mut self.parts;
        let alignment = if stopped { Progress::Idle } else { plan.progress().1 };
        let snapshot = Snapshot {
            stopped,
            watermark: timeline.watermark,
            idle: timeline.is_idle,
            alignment,
            ..plan.snapshot(overriding.as_ref())
        };
        let (retired, waiters) = (std::mem::take(&mut plan.retired), std::mem::take(&mut self.waiters));
        let (store, flush) = (shared.store.clone(), flush.clone());
        self.unstored_since.get_or_insert_with(Instant::now);
        self.save_at = after(settings.interval);
        self.saves.spawn(async move {
            let saved = async {
                if let Some(flush) = flush {
                    let flushed = tokio::task::spawn_blocking(move || flush())
                        .await
                        .map_err(|cause| Error::panicked("flushing", cause))?;
                    flushed.map_err(|cause| {
                        Error::new(ErrorKind::Sink, format_args!("cannot make the output durable: {cause}"))
                    })?;
                }
                let saved = writer.save(snapshot).await?;
                for last in retired {
                    if let Err(error) = store.retire(&last).await {
                        tracing::debug!("subtask {} stays in the state for now: {error}", last.subtask.index);
                    }
                }
                Ok(saved)
            };
            let saved = saved.await;
            (writer, waiters, saved)
        });
    }

    /// A failure of the store is tried again; any other is an error, after which nothing more is written.
    fn saved(&mut self, ended: Result<(Writer, Vec<Waiter>, Result<Snapshot>), tokio::task::JoinError>) -> Result<()> {
        let (writer, waiters, saved) = ended.map_err(|cause| Error::panicked("storing a snapshot", cause))?;
        let (shared, saved) = (&self.parts.shared, saved.map(Arc::new));
        waiters.into_iter().for_each(|waiter| drop(waiter.send(saved.clone())));
        match saved {
            Ok(snapshot) => {
                (self.unstored_since, self.save_failures) = (None, 0);
                *shared.stored_at.lock() = Instant::now();
                if shared.control.update(|control| std::mem::take(&mut control.is_held)) {
                    tracing::info!("a snapshot is stored again, so delivery goes on");
                }
                self.parts.plan.take_stored(snapshot.clone());
                shared.emit(Event::Snapshot(snapshot));
            }
            Err(error) if error.kind() == ErrorKind::Store => {
                self.save_failures += 1;
                shared.counters.snapshot_errors.fetch_add(1, Relaxed);
                shared.warn(&self.warnings, format!("the snapshot is not stored: {error}"));
                self.save_at = self.save_at.min(after(backoff::usual(self.save_failures)));
            }
            Err(error) => return Err(error),
        }
        self.writer = Some(writer);
        Ok(())
    }

    /// A steady subtask never reads its peers.
    fn load_at(&self) -> Option<Instant> {
        let (plan, poll) = (&self.parts.plan, self.parts.settings.interval.min(LONGEST_PEER_POLL) / 2);
        let wait = match plan.needs_fresh_view() {
            true if !self.has_load_failed => Duration::ZERO,
            true => poll,
            false if plan.waits_on_peers() => poll,
            false if plan.keeps_absent() => TIDYING,
            false => return None,
        };
        Some(self.loaded_at + wait)
    }

    fn load(&mut self) {
        let Some(mut loader) = self.loader.take() else { return };
        let asked = (Moment::now(), self.parts.shared.clock.now());
        self.loads.spawn(async move {
            let state = loader.load().await;
            (loader, asked, state)
        });
    }

    fn loaded(&mut self, ended: Result<Loaded, tokio::task::JoinError>) -> Result<()> {
        let (loader, asked, state) = ended.map_err(|cause| Error::panicked("reading the state", cause))?;
        (self.loader, self.loaded_at, self.has_load_failed) = (Some(loader), Instant::now(), state.is_err());
        let shared = &self.parts.shared;
        match state {
            Ok(state) if state.generation() != shared.generation => Err(Error::new(
                ErrorKind::Replaced,
                "replaced: the state was reset or imported; start this subtask again",
            )),
            Ok(state) => {
                self.parts.plan.take_view(state, asked);
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::Store => {
                shared.warn(&self.warnings, format!("the other subtasks' snapshots cannot be read: {error}"));
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    async fn close(mut self) -> Result<()> {
        let deadline = after(LAST_SNAPSHOT);
        self.parts.tasks.shutdown().await;
        self.advance_time();
        let store_last = async {
            if let Some(running) = self.saves.join_next().await {
                self.saved(running)?;
            }
            while self.writer.is_some() {
                self.save(true);
                let saved = self.saves.join_next().await.expect("a save was just started");
                self.saved(saved)?;
                if self.save_failures == 0 {
                    break;
                }
                sleep(backoff::FIRST * 5).await;
            }
            Ok(())
        };
        timeout_at(deadline, store_last).await.unwrap_or_else(|_| {
            let cause =
                self.parts.shared.last_error.lock().take().map_or_else(String::new, |(_, cause)| format!(" ({cause})"));
            let problem = format!("the last snapshot could not be stored in {}{cause}", self.parts.shared.store);
            Err(Error::new(
                ErrorKind::Store,
                format_args!("{problem}; the next start repeats what came after the one before"),
            ))
        })
    }
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
