//! The stage's one task. It feeds the scheduler, and runs each job that the scheduler starts on a task of its own.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::{JoinError, JoinSet};
use tokio::time::{sleep, timeout, timeout_at};

use super::parking::Parking;
use super::retry::Delivery;
use super::scheduler::{Job, Scheduler};
use super::scheduler_host::SchedulerHost;
use super::side_tasks::{self, Emitted, retry_forever};
use super::source_control::{PurgeRequest, SourceControl};
use super::stage_host::StageHost;
use super::{Distributor, DmuxSettings, Failure, Flow, Sink, Source};
use crate::util::{Error, ErrorKind, Result, duration, time};

/// How long the last events may take once the source is closed.
const LAST_EVENTS: Duration = Duration::from_secs(2);
/// Items that are still here this long after their batch came count as stragglers, and are offered for repacking.
const REPACK_AFTER: Duration = Duration::from_millis(100);
/// A call that blocks its thread cannot be aborted, so it is not waited for any longer.
const ABORTING: Duration = Duration::from_secs(1);
const ALLOWED_RECHECK: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) enum Command {
    Resize(usize),
    Pause(bool),
    Stop,
}

#[derive(Debug)]
pub(crate) struct Request {
    pub command: Command,
    pub applied: oneshot::Sender<()>,
}

/// A finished [`Job`].
enum Done<T, K> {
    Delivered {
        worker: usize,
        delivery: Delivery,
        items: Vec<T>,
        sink: K,
        outcome: Result<(), Failure>,
        took: Duration,
    },
    Parked {
        parking: Parking,
        items: Vec<T>,
        stored: Result<usize>,
    },
}

pub(super) struct Stage<S: Source, K> {
    scheduler: Scheduler<S::Item, StageHost<S, K>>,
    settings: DmuxSettings,
    drain_timeout: Duration,
    /// Each worker's clone of the sink, while it is not in a call. It is made when it is first needed.
    idle_sinks: Vec<Option<K>>,
    tasks: JoinSet<Done<S::Item, K>>,
    source_control: Option<Arc<dyn SourceControl<S::Item>>>,
    /// Purges that wait for deliveries in flight.
    purges: Vec<PurgeRequest>,
    repack_at: Option<Instant>,
    /// The source's `max_pending`, as last asked.
    pending_limit: usize,
    is_paused: bool,
}

impl<S: Source, K: Sink<S::Item>> Stage<S, K> {
    pub fn new(
        settings: DmuxSettings,
        distributor: Option<Box<dyn Distributor>>,
        drain_timeout: Duration,
        host: StageHost<S, K>,
    ) -> Self {
        host.stats.size.store(settings.size as u64, Relaxed);
        Self {
            source_control: host.source_control.clone(),
            scheduler: Scheduler::new(settings.clone(), distributor, host),
            idle_sinks: vec![None; settings.size],
            tasks: JoinSet::new(),
            purges: Vec::new(),
            repack_at: None,
            pending_limit: 0,
            is_paused: false,
            settings,
            drain_timeout,
        }
    }

    fn host(&self) -> &StageHost<S, K> {
        &self.scheduler.host
    }

    pub async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>) -> Result<()> {
        let source = self.host().source.clone();
        source.open().await?;
        self.raise_pending_limit();
        let mut events = JoinSet::new();
        events.spawn(side_tasks::forward_events(source.clone(), self.host().sink.clone()));

        let delivered = self.deliver(&mut requests, &mut events).await;
        drop(requests);
        // A replaced process can store nothing more, so there is nothing to wait for.
        let is_replaced = delivered.as_ref().is_err_and(|error| error.kind() == ErrorKind::Replaced);
        let drained = if is_replaced { Ok(()) } else { self.drain().await };
        // Dropping a call ends its child, which must come before another process may take the shards.
        timeout(ABORTING, self.tasks.shutdown()).await.ok();
        self.purges.clear();
        let closed = source.close().await;
        let forwarded = match timeout(LAST_EVENTS, events.join_next()).await {
            Ok(Some(ended)) => flatten(ended),
            Ok(None) | Err(_) => Ok(()),
        };
        delivered.and(drained).and(closed).and(forwarded)
    }

    /// Runs until a stop is asked for, the source is exhausted, or something fails for good.
    async fn deliver(
        &mut self,
        requests: &mut mpsc::UnboundedReceiver<Request>,
        events: &mut JoinSet<Result<()>>,
    ) -> Result<()> {
        let StageHost { source, sideline, pending_room, .. } = self.host();
        let source = source.clone();
        let (sender, mut batches) = mpsc::channel(self.settings.source_queue_size);
        let mut pump = JoinSet::new();
        pump.spawn(side_tasks::pump(source.clone(), sideline.clone(), sender, pending_room.clone()));
        let mut watcher = JoinSet::new();
        if let Some(sideline) = sideline.clone() {
            let max_keys = self.settings.sideline.as_ref().map_or(usize::MAX, |settings| settings.max_keys);
            watcher.spawn(side_tasks::watch_parked(sideline, max_keys));
        }
        let mut flow = Flow::Run;
        let mut next_flow = pin!(source.next_flow(flow));
        let mut purge = pin!(next_purge(self.source_control.clone()));
        let mut alarm = pin!(sleep(Duration::ZERO));
        let mut jobs = Vec::new();
        loop {
            let wake_at = self.advance(flow, &mut jobs)?;
            if self.scheduler.is_exhausted && pump.is_empty() && self.scheduler.queues.is_empty() {
                return Ok(());
            }
            if let Some(wake_at) = wake_at.map(Into::into).filter(|wake_at| *wake_at != alarm.deadline()) {
                alarm.as_mut().reset(wake_at);
            }
            tokio::select! {
                biased;
                request = requests.recv() => {
                    let Some(Request { command, applied }) = request else { return Ok(()) };
                    match command {
                        Command::Stop => return Ok(()),
                        Command::Resize(size) => self.resize(size),
                        Command::Pause(is_paused) => self.pause(is_paused),
                    }
                    applied.send(()).ok();
                }
                wanted = &mut next_flow => {
                    flow = wanted?;
                    if flow == Flow::Stop {
                        return Ok(());
                    }
                    next_flow.set(source.next_flow(flow));
                }
                asked = &mut purge => {
                    self.scheduler.purge();
                    self.purges.push(asked);
                    purge.set(next_purge(self.source_control.clone()));
                }
                Some(ended) = pump.join_next() => flatten(ended)?,
                Some(ended) = events.join_next() => flatten(ended)?,
                Some(ended) = watcher.join_next() => flatten(ended)?,
                Some(done) = self.tasks.join_next() => {
                    self.finish_all(done)?;
                    // A busy sink would otherwise keep the next branch from ever being tried.
                    if self.scheduler.has_room() && let Ok(batch) = batches.try_recv() {
                        self.admit(batch);
                    }
                }
                batch = batches.recv(), if !self.scheduler.is_exhausted && self.scheduler.has_room() => match batch {
                    Some(batch) => self.admit(batch),
                    None => self.scheduler.is_exhausted = true,
                },
                () = &mut alarm, if wake_at.is_some() => {}
            }
        }
    }

    /// Does all that is due, and gives the time at which more will be.
    fn advance(&mut self, flow: Flow, jobs: &mut Vec<Job<S::Item>>) -> Result<Option<Instant>> {
        let now = time::now();
        self.scheduler.route_freed(now)?;
        if !self.purges.is_empty() && !self.scheduler.queues.has_cancelled_in_flight() {
            self.purges.clear();
        }
        if self.repack_at.is_some_and(|due| due <= now) {
            self.repack(now);
        }
        let dispatch_at = if flow != Flow::Run || self.is_paused {
            None
        } else if self.source_control.as_ref().is_some_and(|source_control| !source_control.allows_delivery()) {
            Some(now + ALLOWED_RECHECK)
        } else {
            self.scheduler.dispatch(now, jobs)
        };
        for job in jobs.drain(..) {
            self.spawn(job, now);
        }
        if self.host().sideline.is_some() {
            self.host().stats.parked_keys.store(self.host().parked_keys() as u64, Relaxed);
        }
        Ok(dispatch_at.into_iter().chain(self.repack_at).min())
    }

    fn admit(&mut self, Emitted { id, items }: Emitted<S::Item>) {
        let session = self
            .source_control
            .as_ref()
            .zip(items.first())
            .map(|(source_control, first)| source_control.session_of(first));
        self.scheduler.admit(id, items, session, time::now());
    }

    fn repack(&mut self, now: Instant) {
        let Some(source_control) = &self.source_control else { return };
        let is_old = |admitted| now - admitted >= REPACK_AFTER;
        let is_any_left = self.scheduler.queues.offer_leftovers(is_old, |items| source_control.repack(items));
        self.repack_at = is_any_left.then(|| now + REPACK_AFTER);
    }

    fn resize(&mut self, size: usize) {
        tracing::info!("resizing from {} to {size} workers", self.idle_sinks.len());
        self.host().stats.size.store(size as u64, Relaxed);
        self.idle_sinks.resize(size, None);
        self.scheduler.resize(size);
        self.raise_pending_limit();
    }

    /// A source may let more batches be pending where there are more workers.
    fn raise_pending_limit(&mut self) {
        let limit = self.host().source.max_pending().clamp(1, Semaphore::MAX_PERMITS).max(self.pending_limit);
        self.host().pending_room.add_permits(limit - self.pending_limit);
        self.pending_limit = limit;
    }

    fn pause(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.host().source.paused(is_paused);
    }

    fn spawn(&mut self, job: Job<S::Item>, now: Instant) {
        match job {
            Job::Deliver { worker, delivery, items } => {
                let mut sink = self.idle_sinks[worker].take().unwrap_or_else(|| self.host().sink.clone());
                let is_batched = self.settings.batch_size > 1;
                self.host().stats.busy.fetch_add(1, Relaxed);
                self.tasks.spawn(async move {
                    let outcome =
                        if is_batched { sink.consume_batch(&items).await } else { sink.consume(&items[0]).await };
                    Done::Delivered { worker, delivery, items, sink, outcome, took: time::now() - now }
                });
            }
            Job::Park { parking, items } => {
                let sideline = self.host().sideline.clone().expect("only a stage with a sideline parks");
                self.tasks.spawn(async move {
                    let stored = match &parking.cause {
                        Some(cause) => retry_forever(|| sideline.park(&items[0], cause)).await.map(|()| 1),
                        None => retry_forever(|| sideline.follow(&items)).await,
                    };
                    Done::Parked { parking, items, stored }
                });
            }
        }
    }

    /// Takes `first`, and every other job that has finished meanwhile.
    fn finish_all(&mut self, first: Result<Done<S::Item, K>, JoinError>) -> Result<()> {
        let now = time::now();
        self.finish(first, now)?;
        while let Some(done) = self.tasks.try_join_next() {
            self.finish(done, now)?;
        }
        if self.source_control.is_some() && !self.scheduler.queues.is_empty() {
            self.repack_at.get_or_insert(now + REPACK_AFTER);
        }
        Ok(())
    }

    fn finish(&mut self, done: Result<Done<S::Item, K>, JoinError>, now: Instant) -> Result<()> {
        match done.map_err(|cause| Error::panicked("the sink", cause))? {
            Done::Delivered { worker, delivery, items, sink, outcome, took } => {
                self.host().stats.observe(took);
                self.host().stats.busy.fetch_sub(1, Relaxed);
                if let Some(place) = self.idle_sinks.get_mut(worker) {
                    *place = Some(sink);
                }
                self.scheduler.delivered(worker, delivery, items, outcome, now)
            }
            Done::Parked { parking, items, stored } => {
                let stored = stored?.min(items.len());
                self.host().stats.parked_records.fetch_add(stored as u64, Relaxed);
                self.scheduler.parked(&parking, items, stored);
                Ok(())
            }
        }
    }

    /// The queues can hold minutes of a slow sink's work, so a stop finishes only what is in flight.
    async fn drain(&mut self) -> Result<()> {
        let deadline = time::after(self.drain_timeout);
        if let Some(source_control) = &self.source_control {
            source_control.begin_stop(deadline.into_std());
        }
        let mut outcome = Ok(());
        while let Ok(done) = timeout_at(deadline, self.tasks.join_next()).await {
            let Some(done) = done else { return outcome };
            outcome = outcome.and(self.finish(done, time::now()));
        }
        let waited = duration::format(self.drain_timeout);
        let problem = format!("drain_timeout ({waited}) passed with {} deliveries in flight", self.tasks.len());
        outcome?;
        Err(Error::new(ErrorKind::DrainTimeout, format_args!("{problem}; the next start sends them again")))
    }
}

async fn next_purge<T: Sync>(source_control: Option<Arc<dyn SourceControl<T>>>) -> PurgeRequest {
    match source_control {
        Some(source_control) => source_control.next_purge().await,
        None => std::future::pending().await,
    }
}

fn flatten(ended: Result<Result<()>, JoinError>) -> Result<()> {
    ended.unwrap_or_else(|cause| Err(Error::panicked("a task of the Dmux stage", cause)))
}
