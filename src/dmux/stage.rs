//! The one task that owns the gate and the queues. Workers are sink clones, lent to a task for each delivery.

mod dispatch;
mod outcome;

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use self::dispatch::{Parking, Workers};
use self::outcome::Done;
use super::gate::{Gate, Ticket};
use super::outlets::{self, SharedSideline};
use super::ready::Ready;
use super::retry::{Delivery, History};
use super::{BatchId, Distributor, Dmux, DmuxSettings, Flow, Sink, Source, Stats};
use crate::model::backoff::WarningLimit;
use crate::model::{Error, ErrorKind, Result, duration, time};

/// How long the last events may take once the source is closed.
const LAST_EVENTS: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) enum Command {
    Resize(usize),
    Pause(bool),
    Stop,
}

type Inbox = mpsc::UnboundedReceiver<(Command, oneshot::Sender<()>)>;

enum Timer {
    Retry(Delivery),
    Follow(Ticket),
    Rested(usize),
}

pub(super) struct Stage<S: Source, K> {
    source: Arc<S>,
    sink: K,
    sideline: Option<SharedSideline<S::Item>>,
    settings: DmuxSettings,
    distributor: Option<Box<dyn Distributor>>,
    drain_timeout: Duration,
    gate: Gate<S::Item>,
    /// Items that the gate has let through and that are not yet routed.
    freed: Vec<Ticket>,
    ready: Ready,
    workers: Workers<K>,
    timers: BTreeMap<(Instant, u64), Timer>,
    timers_set: u64,
    to_park: VecDeque<Parking>,
    sideline_writes: usize,
    /// Keys on their way to the sideline, which count towards `max_keys`.
    keys_being_parked: usize,
    tasks: JoinSet<Done<S::Item, K>>,
    pending_room: Arc<Semaphore>,
    history: History,
    stats: Arc<Stats>,
    warnings: [WarningLimit; 3],
}

impl<S: Source, K: Sink<S::Item>> Stage<S, K> {
    pub fn new(
        dmux: Dmux,
        source: Arc<S>,
        sink: K,
        sideline: Option<SharedSideline<S::Item>>,
        stats: Arc<Stats>,
    ) -> Self {
        stats.size.store(dmux.settings.size as u64, Relaxed);
        Self {
            gate: Gate::new(dmux.distributor.as_ref().is_none_or(|distributor| distributor.keeps_key_order())),
            freed: Vec::new(),
            ready: Ready::new(dmux.settings.size),
            workers: Workers::new(dmux.settings.size),
            timers: BTreeMap::new(),
            timers_set: 0,
            to_park: VecDeque::new(),
            sideline_writes: 0,
            keys_being_parked: 0,
            tasks: JoinSet::new(),
            pending_room: Arc::new(Semaphore::new(source.max_pending().clamp(1, Semaphore::MAX_PERMITS))),
            history: History::default(),
            warnings: Default::default(),
            settings: dmux.settings,
            distributor: dmux.distributor,
            drain_timeout: dmux.drain_timeout,
            source,
            sink,
            sideline,
            stats,
        }
    }

    pub async fn run(mut self, mut inbox: Inbox) -> Result<()> {
        self.source.open().await?;
        let mut events = JoinSet::new();
        events.spawn(outlets::forward_events(self.source.clone(), self.sink.clone()));

        let delivered = self.deliver(&mut inbox, &mut events).await;
        drop(inbox);
        // A replaced process can store nothing more, so there is nothing to wait for.
        let is_replaced = delivered.as_ref().is_err_and(|error| error.kind() == ErrorKind::Replaced);
        let drained = if is_replaced { Ok(()) } else { self.drain().await };
        self.tasks.abort_all();
        let closed = self.source.close().await;
        let forwarded = match timeout(LAST_EVENTS, events.join_next()).await {
            Ok(Some(ended)) => flatten(ended),
            Ok(None) | Err(_) => Ok(()),
        };
        delivered.and(drained).and(closed).and(forwarded)
    }

    async fn deliver(&mut self, inbox: &mut Inbox, events: &mut JoinSet<Result<()>>) -> Result<()> {
        let (sender, mut batches) = mpsc::channel(self.settings.source_queue_size);
        let (mut pump, mut watcher) = (JoinSet::new(), JoinSet::new());
        pump.spawn(outlets::pump(self.source.clone(), self.sideline.clone(), sender, self.pending_room.clone()));
        if let Some((sideline, settings)) = self.sideline.clone().zip(self.settings.sideline.as_ref()) {
            watcher.spawn(outlets::watch_parked(sideline, settings.max_keys));
        }
        let source = self.source.clone();
        let (mut flow, mut is_paused, mut is_exhausted) = (Flow::Run, false, false);
        let mut next_flow = pin!(source.next_flow(flow));
        loop {
            if is_exhausted && pump.is_empty() && self.gate.pending_batches() == 0 {
                return Ok(());
            }
            self.route_freed()?;
            let wake_at = if flow == Flow::Run && !is_paused { self.dispatch(is_exhausted) } else { None };
            self.stats.busy.store(self.workers.busy as u64, Relaxed);
            if let Some(sideline) = &self.sideline {
                self.stats.parked_keys.store(sideline.parked_keys() as u64, Relaxed);
            }
            let room = self.settings.size.saturating_mul(self.settings.sink_queue_size.max(self.settings.batch_size));
            tokio::select! {
                biased;
                command = inbox.recv() => {
                    let Some((command, done)) = command else { return Ok(()) };
                    match command {
                        Command::Stop => return Ok(()),
                        Command::Resize(size) => self.resize(size),
                        Command::Pause(pause) => {
                            is_paused = pause;
                            source.paused(pause);
                        }
                    }
                    done.send(()).ok();
                }
                wanted = &mut next_flow => {
                    flow = wanted?;
                    if flow == Flow::Stop {
                        return Ok(());
                    }
                    next_flow.set(source.next_flow(flow));
                }
                Some(ended) = pump.join_next() => flatten(ended)?,
                Some(ended) = events.join_next() => flatten(ended)?,
                Some(ended) = watcher.join_next() => flatten(ended)?,
                Some(done) = self.tasks.join_next() => {
                    self.finish(done)?;
                    while let Some(done) = self.tasks.try_join_next() {
                        self.finish(done)?;
                    }
                    if self.ready.len < room && let Ok(batch) = batches.try_recv() {
                        self.admit(batch);
                    }
                }
                batch = batches.recv(), if !is_exhausted && self.ready.len < room => match batch {
                    Some(batch) => self.admit(batch),
                    None => is_exhausted = true,
                },
                () = async { sleep_until(wake_at.unwrap_or_else(Instant::now)).await }, if wake_at.is_some() => {}
            }
        }
    }

    fn admit(&mut self, (id, items): (BatchId, Vec<S::Item>)) {
        if items.is_empty() {
            return self.ack(id);
        }
        self.gate.admit(id, items, Instant::now(), &mut self.freed);
    }

    fn ack(&self, id: BatchId) {
        self.source.ack(id);
        self.pending_room.add_permits(1);
    }

    fn set_timer(&mut self, wait: Duration, timer: Timer) {
        self.timers_set += 1;
        self.timers.insert((time::after(wait), self.timers_set), timer);
    }

    /// The queues can hold minutes of a slow sink's work, so a stop finishes only what is in flight.
    async fn drain(&mut self) -> Result<()> {
        let (deadline, mut outcome) = (time::after(self.drain_timeout), Ok(()));
        while let Ok(done) = timeout_at(deadline, self.tasks.join_next()).await {
            let Some(done) = done else { return outcome };
            outcome = outcome.and(self.finish(done));
        }
        let (count, waited) = (self.tasks.len(), duration::format(self.drain_timeout));
        let problem = format!("drain_timeout ({waited}) passed with {count} deliveries in flight");
        outcome
            .and(Err(Error::new(ErrorKind::DrainTimeout, format_args!("{problem}; the next start sends them again"))))
    }
}

fn flatten(ended: Result<Result<()>, tokio::task::JoinError>) -> Result<()> {
    ended.unwrap_or_else(|cause| Err(Error::panicked("a task of the Dmux stage", cause)))
}
