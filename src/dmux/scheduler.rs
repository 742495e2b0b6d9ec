//! Decides which items go to which worker, or to the sideline, and when. It has no task, lock or clock of its own.

mod probes;
mod starts;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::circuit_breaker::{CircuitBreaker, KEYS_THAT_BLAME_THE_SINK};
use super::key_queues::{KeyQueues, SlotId};
use super::parking::{Parking, ParkingQueue};
use super::rate::RateLimit;
use super::ready::{Ready, Route, Waiting};
use super::retry::{Delivery, History, Next, Situation};
use super::scheduler_host::{SchedulerEvent, SchedulerHost};
use super::timers::Timers;
use super::workers::Workers;
use super::{BatchId, Cause, Distributor, DmuxSettings, Failure, FailureKind, Item};
use crate::record::ShardSession;
use crate::util::time::later;
use crate::util::{Error, ErrorKind, Result};

/// Later items of a parked key gather this long. That groups their writes, and leaves a replay a gap to close the key in.
const GATHERING: Duration = Duration::from_millis(100);
/// Keeps a sink that fails at once from being called faster than a healthy one. Longer, it would hold up healthy keys.
const REST: Duration = Duration::from_millis(10);

/// Work for a task of the stage. Its items leave the queues, and come back with the outcome.
pub(super) enum Job<T> {
    Deliver { worker: usize, delivery: Delivery, items: Vec<T> },
    Park { parking: Parking, items: Vec<T> },
}

enum Timer {
    Retry(Delivery),
    Follow(SlotId),
    Rested { worker: usize },
}

/// Invariant: an item is reported as settled only after the sink or the sideline has said that it has it.
pub(super) struct Scheduler<T, S> {
    pub host: S,
    pub queues: KeyQueues<T>,
    settings: DmuxSettings,
    /// None for `KeyOrdered`, which saves looking at each key a second time.
    distributor: Option<Box<dyn Distributor>>,
    ready: Ready,
    workers: Workers,
    timers: Timers<Timer>,
    parking: ParkingQueue,
    history: History,
    /// None in a replay.
    breaker: Option<CircuitBreaker>,
    /// The keys of the keys that have failed, and have neither succeeded nor been parked since.
    failing_keys: HashSet<u64>,
    /// The source was asked for more than its budget holds, and no request has succeeded since.
    is_reading_further: bool,
    /// Whose own route is served first, so that all have their turn.
    next_worker: usize,
    rate: Option<RateLimit>,
    /// The source has no more batches, so none is worth lingering for.
    pub is_exhausted: bool,
}

impl<T: Item, S: SchedulerHost<T>> Scheduler<T, S> {
    pub fn new(settings: DmuxSettings, distributor: Option<Box<dyn Distributor>>, host: S) -> Self {
        Self {
            breaker: host.has_outages().then(CircuitBreaker::default),
            failing_keys: HashSet::default(),
            is_reading_further: false,
            next_worker: 0,
            rate: settings.rate_limit.map(|rate| RateLimit::new(rate, settings.batch_size)),
            host,
            queues: KeyQueues::new(distributor.as_ref().is_none_or(|distributor| distributor.keeps_key_order())),
            distributor,
            ready: Ready::new(settings.size),
            workers: Workers::new(settings.size),
            timers: Timers::new(),
            parking: ParkingQueue::default(),
            history: History::default(),
            is_exhausted: false,
            settings,
        }
    }

    /// Whether another batch may enter. In an outage any may, since it could bring a key that the sink takes.
    pub fn has_room(&self) -> bool {
        self.is_sink_down() || (self.ready.len < self.capacity() && !self.queues.has_arrivals())
    }

    fn capacity(&self) -> usize {
        self.workers.size().saturating_mul(self.settings.sink_queue_size.max(self.settings.batch_size))
    }

    /// How many of the items that have arrived should join their chains now.
    fn wanted_arrivals(&self) -> usize {
        if !self.queues.has_arrivals() {
            return 0;
        }
        // Any of them may be for an idle worker's own route, or be the probe that ends an outage.
        if self.distributor.is_some() || self.is_sink_down() {
            return usize::MAX;
        }
        self.capacity().saturating_mul(self.ready.groups().max(1)).saturating_sub(self.ready.len)
    }

    pub fn admit(&mut self, id: BatchId, items: Vec<T>, session: Option<Arc<ShardSession>>, now: Instant) {
        if items.is_empty() {
            self.host.report(SchedulerEvent::BatchDone(id));
        } else {
            self.queues.admit(id, items, session, now);
        }
    }

    /// Sends each freed item on its way: to a queue, to the sideline, or out of the stage if it is cancelled.
    pub fn route_freed(&mut self, now: Instant) -> Result<()> {
        loop {
            if self.queues.freed.is_empty() {
                match self.wanted_arrivals() {
                    0 => return Ok(()),
                    count => self.queues.chain_arrivals(count),
                }
            }
            for slot_id in std::mem::take(&mut self.queues.freed) {
                self.route(slot_id, now)?;
            }
        }
    }

    fn route(&mut self, slot_id: SlotId, now: Instant) -> Result<()> {
        let item = self.queues.item(slot_id);
        if self.queues.is_cancelled(slot_id) {
            self.remove(slot_id);
        } else if self.queues.is_ordered(slot_id) && self.host.is_parked(item) {
            self.timers.set(self.queues.admitted_at(slot_id) + GATHERING, Timer::Follow(slot_id));
        } else if let Some(fault) = item.fault() {
            if self.settings.sideline.is_none() {
                return Err(Error::new(ErrorKind::Hook, fault));
            }
            self.park(Delivery::new(vec![slot_id]), &Failure::reject(fault), now);
        } else {
            self.enqueue(slot_id);
        }
        Ok(())
    }

    fn route_of(&mut self, slot_id: SlotId) -> Route {
        let size = self.workers.size();
        let distributor = self.distributor.as_mut();
        let worker = distributor.and_then(|distributor| distributor.route(self.queues.item(slot_id).key(), size));
        worker.map_or(Route::AnyWorker, |worker| Route::Worker(worker % size))
    }

    fn enqueue(&mut self, slot_id: SlotId) {
        let is_batched = self.settings.batch_size > 1;
        let group = if is_batched { self.host.batch_group(self.queues.item(slot_id)) } else { 0 };
        let route = self.route_of(slot_id);
        self.ready.push(route, group, Waiting { age: self.queues.age(slot_id), slot_id });
    }

    fn enqueue_retry(&mut self, delivery: Delivery) {
        let first = delivery.slot_ids[0];
        if self.queues.item(first).fault().is_some() || has_cancelled(&self.queues, &delivery) {
            return self.give_back(&delivery.slot_ids);
        }
        let route = self.route_of(first);
        self.ready.push_retry(route, delivery);
    }

    fn give_back(&mut self, slot_ids: &[SlotId]) {
        for slot_id in slot_ids.iter() {
            self.queues.give_back(*slot_id);
        }
    }

    pub fn resize(&mut self, size: usize) {
        self.workers.resize(size);
        self.route_anew();
    }

    /// Takes the items of cancelled sessions out of every queue and timer. [`route_freed`](Self::route_freed) drops them.
    pub fn purge(&mut self) {
        while self.queues.has_arrivals() {
            self.queues.chain_arrivals(usize::MAX);
        }
        let queues = &self.queues;
        let cancelled = self.parking.cancel(|slot_id| queues.is_cancelled(slot_id));
        let timers = self.timers.extract(|timer| match timer {
            Timer::Retry(delivery) => has_cancelled(queues, delivery),
            Timer::Follow(slot_id) => queues.is_cancelled(*slot_id),
            Timer::Rested { .. } => false,
        });
        self.give_back(&cancelled);
        for timer in timers {
            self.ring(timer);
        }
        self.route_anew();
    }

    fn route_anew(&mut self) {
        let contents = std::mem::replace(&mut self.ready, Ready::new(self.workers.size())).into_contents();
        for waiting in contents.untried {
            self.queues.give_back(waiting.slot_id);
        }
        for delivery in contents.retries {
            self.enqueue_retry(delivery);
        }
    }

    fn ring(&mut self, timer: Timer) {
        match timer {
            Timer::Retry(delivery) => self.enqueue_retry(delivery),
            Timer::Follow(slot_id) if self.queues.is_cancelled(slot_id) => self.queues.give_back(slot_id),
            Timer::Follow(slot_id) => self.parking.push(slot_id, None),
            Timer::Rested { worker } => self.release(worker),
        }
    }

    fn release(&mut self, worker: usize) {
        self.workers.release(worker);
        if worker < self.workers.size() {
            self.ready.awake.insert(worker);
        }
    }

    /// Adds all that can start to `jobs`, and gives the time at which more may.
    pub fn dispatch(&mut self, now: Instant, jobs: &mut Vec<Job<T>>) -> Option<Instant> {
        while let Some(timer) = self.timers.pop_due(now) {
            self.ring(timer);
        }
        while let Some(parking) = self.parking.start(&mut self.queues) {
            jobs.push(Job::Park { items: self.queues.take_items(&parking.slot_ids), parking });
        }
        let starts_at =
            if self.is_sink_down() { self.start_probes(now, jobs) } else { self.start_deliveries(now, jobs) };
        let needs_arrivals = self.wanted_arrivals() > 0 && self.workers.any_free().is_some();
        let unrouted = (needs_arrivals || !self.queues.freed.is_empty()).then_some(now);
        [self.timers.next_time(), starts_at, unrouted].into_iter().flatten().min()
    }

    fn is_sink_down(&self) -> bool {
        self.breaker.as_ref().is_some_and(CircuitBreaker::is_down)
    }

    /// Takes the sink's answer. Only a fatal failure is an error.
    pub fn delivered(
        &mut self,
        worker: usize,
        mut delivery: Delivery,
        items: Vec<T>,
        outcome: Result<(), Failure>,
        now: Instant,
    ) -> Result<()> {
        let named = outcome.as_ref().err().and_then(|failure| failure.suspects.clone());
        let suspects = named.filter(|suspects| suspects.end <= items.len()).unwrap_or(0..items.len());
        let taken = if outcome.is_ok() { items.len() } else { suspects.start };
        self.settle(&delivery.slot_ids, items, taken);
        if taken > 0 {
            self.note_success(delivery.start);
        }
        let Err(failure) = outcome else {
            self.release(worker);
            return Ok(());
        };
        if failure.kind == FailureKind::Fatal {
            return Err(Error::new(ErrorKind::Sink, failure));
        }
        self.give_back(&delivery.slot_ids[suspects.end..]);
        delivery.slot_ids = delivery.slot_ids[suspects].to_vec();
        self.fail(delivery, failure, now);
        if !self.is_sink_down() && self.history.sink_seems_down(self.workers.size()) {
            self.timers.set(now + REST, Timer::Rested { worker });
        } else {
            self.release(worker);
        }
        Ok(())
    }

    /// Takes the sideline's answer: it has the first `stored` items.
    pub fn parked(&mut self, parking: &Parking, items: Vec<T>, stored: usize) {
        self.parking.finish(parking);
        if parking.cause.is_none() && stored > 0 {
            self.host.report(SchedulerEvent::Followed(&items[..stored]));
        }
        self.settle(&parking.slot_ids, items, stored);
        self.give_back(&parking.slot_ids[stored..]);
    }

    /// Settles the first `count` of the items that were in flight, and puts the others back into the queues.
    fn settle(&mut self, slot_ids: &[SlotId], mut items: Vec<T>, count: usize) {
        self.queues.put_back(&slot_ids[count..], items.drain(count..));
        if count > 0 {
            self.host.report(SchedulerEvent::Settled(&items));
        }
        for slot_id in &slot_ids[..count] {
            self.remove(*slot_id);
        }
    }

    fn remove(&mut self, slot_id: SlotId) {
        if !self.failing_keys.is_empty() {
            self.failing_keys.remove(&self.queues.key_hash(slot_id));
        }
        if let Some(id) = self.queues.settle(slot_id) {
            self.host.report(SchedulerEvent::BatchDone(id));
        }
    }

    fn fail(&mut self, mut delivery: Delivery, mut failure: Failure, now: Instant) {
        if has_cancelled(&self.queues, &delivery) {
            return self.give_back(&delivery.slot_ids);
        }
        if self.host.has_outages() {
            self.failing_keys.extend(delivery.slot_ids.iter().map(|slot_id| self.queues.key_hash(*slot_id)));
        }
        self.weigh_for_outage(&delivery, &failure, now);
        let situation = Situation {
            retries: self.settings.sideline.as_ref().map(|sideline| sideline.retries),
            are_many_keys_failing: self.failing_keys.len() >= KEYS_THAT_BLAME_THE_SINK,
            is_sink_down: self.is_sink_down(),
        };
        if situation.are_many_keys_failing && situation.retries.is_some_and(|retries| retries > 0) {
            failure.failing_keys = Some(self.failing_keys.len());
            // Only another key's success can get these parked, and they may fill the budget.
            if !situation.is_sink_down {
                self.read_further_if_all_are_tried();
            }
        }
        let failure = &failure;
        match delivery.judge(failure, situation, &mut self.history) {
            Next::Park => self.park(delivery, failure, now),
            Next::Retry => self.retry(delivery, failure, now),
            Next::Split => {
                let [first, second] = delivery.bisect(failure);
                let second = self.without_followers_of(&first, second);
                for half in [Some(first), second].into_iter().flatten() {
                    self.retry(half, failure, now);
                }
            }
        }
    }

    /// Parts two pieces of one delivery. Items of `later` whose key is in `earlier` go back to wait behind it.
    fn without_followers_of(&mut self, earlier: &Delivery, mut later: Delivery) -> Option<Delivery> {
        let key_hashes: HashSet<_> = earlier.slot_ids.iter().map(|slot_id| self.queues.key_hash(*slot_id)).collect();
        let followers: Vec<_> =
            later.slot_ids.extract_if(.., |slot_id| key_hashes.contains(&self.queues.key_hash(*slot_id))).collect();
        self.give_back(&followers);
        (!later.slot_ids.is_empty()).then_some(later)
    }

    fn retry(&mut self, delivery: Delivery, failure: &Failure, now: Instant) {
        self.host.report(SchedulerEvent::Retrying { first: self.queues.item(delivery.slot_ids[0]), failure });
        let wait = self.host.retry_delay(delivery.failures.max(1)).max(failure.wait);
        self.timers.set(later(now, wait), Timer::Retry(delivery));
    }

    fn park(&mut self, delivery: Delivery, failure: &Failure, now: Instant) {
        let max_keys = self.settings.sideline.as_ref().map_or(0, |sideline| sideline.max_keys);
        if self.host.parked_keys() + self.parking.new_keys >= max_keys {
            self.host.report(SchedulerEvent::SidelineFull);
            return self.retry(delivery, failure, now);
        }
        let slot_id = delivery.slot_ids[0];
        self.host.report(SchedulerEvent::Parking { item: self.queues.item(slot_id), failure });
        self.history.note_parking();
        self.failing_keys.remove(&self.queues.key_hash(slot_id));
        let holds_key = self.queues.is_ordered(slot_id);
        self.parking.push(slot_id, Some(Cause { error: failure.to_string(), attempts: delivery.attempts, holds_key }));
    }
}

fn has_cancelled<T: Item>(queues: &KeyQueues<T>, delivery: &Delivery) -> bool {
    delivery.slot_ids.iter().any(|slot_id| queues.is_cancelled(*slot_id))
}
