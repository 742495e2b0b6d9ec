//! From the gate to a worker or the sideline.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::outcome::Done;
use super::{Stage, Timer};
use crate::dmux::gate::Ticket;
use crate::dmux::ready::{Queue, Ready};
use crate::dmux::retry::Delivery;
use crate::dmux::{Cause, Failure, Item, Sink, Source, outlets};
use crate::model::{Error, ErrorKind, Result};

/// Later items of a parked key gather this long. That groups their writes, and leaves a replay a gap to close the key in.
const GATHERING: Duration = Duration::from_millis(100);
const LARGEST_GROUP: usize = 10_000;
const MOST_SIDELINE_WRITES: usize = 8;

pub(super) enum Parking {
    Failed(Ticket, Cause),
    Follow(Ticket),
}

pub(super) struct Workers<K> {
    /// A worker's clone is made when it is first needed.
    sinks: Vec<Option<K>>,
    is_taken: Vec<bool>,
    /// May list a worker that has since been taken through its own route.
    free: Vec<usize>,
    is_listed: Vec<bool>,
    size: usize,
    taken: usize,
    pub busy: usize,
}

impl<K> Workers<K> {
    pub fn new(size: usize) -> Self {
        let mut workers = Self {
            sinks: Vec::new(),
            is_taken: Vec::new(),
            free: Vec::new(),
            is_listed: Vec::new(),
            size,
            taken: 0,
            busy: 0,
        };
        workers.resize(size);
        workers
    }

    fn resize(&mut self, size: usize) {
        let known = size.max(self.sinks.len());
        self.sinks.truncate(size);
        self.sinks.resize_with(known, || None);
        self.is_taken.resize(known, false);
        (self.size, self.free, self.is_listed) = (size, (0..size).rev().collect(), vec![true; size]);
    }

    /// After a shrink, the deliveries of workers that are gone still count.
    fn is_free(&self, worker: usize) -> bool {
        self.taken < self.size && !self.is_taken[worker]
    }

    fn any_free(&mut self) -> Option<usize> {
        while let Some(worker) = self.free.pop_if(|worker| self.is_taken[*worker]) {
            self.is_listed[worker] = false;
        }
        self.free.last().copied().filter(|worker| self.is_free(*worker))
    }

    pub fn keep(&mut self, worker: usize, sink: K) {
        self.sinks[worker] = (worker < self.size).then_some(sink);
    }
}

impl<S: Source, K: Sink<S::Item>> Stage<S, K> {
    pub(super) fn route_freed(&mut self) -> Result<()> {
        let mut freed = std::mem::take(&mut self.freed);
        for ticket in freed.drain(..) {
            let item = self.gate.item(ticket);
            if self.sideline.as_ref().is_some_and(|sideline| self.gate.is_ordered(ticket) && sideline.is_parked(item)) {
                let waited = self.gate.admitted_at(ticket).elapsed();
                self.set_timer(GATHERING.saturating_sub(waited), Timer::Follow(ticket));
            } else if let Some(fault) = item.fault() {
                if self.sideline.is_none() {
                    return Err(Error::new(ErrorKind::Hook, fault));
                }
                self.park(Delivery::new(vec![ticket]), &Failure::reject(fault));
            } else {
                self.enqueue(ticket);
            }
        }
        self.freed = freed;
        Ok(())
    }

    fn route_of(&mut self, ticket: Ticket) -> usize {
        let size = self.settings.size;
        let distributor = self.distributor.as_mut();
        distributor
            .and_then(|distributor| distributor.route(self.gate.item(ticket).key(), size))
            .map_or(0, |worker| worker % size + 1)
    }

    fn enqueue(&mut self, ticket: Ticket) {
        let group = if self.settings.batch_size > 1 { self.sink.batch_group(self.gate.item(ticket)) } else { 0 };
        let route = self.route_of(ticket);
        self.ready.push(route, group, self.gate.age(ticket), ticket);
    }

    fn enqueue_retry(&mut self, delivery: Delivery) {
        let first = delivery.tickets[0];
        if self.gate.item(first).fault().is_some() {
            return self.freed.push(first);
        }
        let route = self.route_of(first);
        self.ready.push_retry(route, delivery);
    }

    pub(super) fn resize(&mut self, size: usize) {
        tracing::info!("resizing from {} to {size} workers", self.settings.size);
        self.settings.size = size;
        self.stats.size.store(size as u64, Relaxed);
        self.workers.resize(size);
        let (tickets, retries) = std::mem::replace(&mut self.ready, Ready::new(size)).into_parts();
        tickets.into_iter().for_each(|(_, ticket)| self.enqueue(ticket));
        retries.into_iter().for_each(|delivery| self.enqueue_retry(delivery));
    }

    pub(super) fn release(&mut self, worker: usize) {
        let workers = &mut self.workers;
        (workers.is_taken[worker], workers.taken) = (false, workers.taken - 1);
        if worker < workers.size {
            self.ready.awake.insert(worker + 1);
            if !std::mem::replace(&mut workers.is_listed[worker], true) {
                workers.free.push(worker);
            }
        }
    }

    /// Starts all that can start, and gives the time at which more may.
    pub(super) fn dispatch(&mut self, is_exhausted: bool) -> Option<Instant> {
        let now = Instant::now();
        while let Some(due) = self.timers.first_entry().filter(|first| first.key().0 <= now) {
            match due.remove() {
                Timer::Retry(delivery) => self.enqueue_retry(delivery),
                Timer::Follow(ticket) => self.to_park.push_back(Parking::Follow(ticket)),
                Timer::Rested(worker) => self.release(worker),
            }
        }
        self.start_sideline_writes();

        let linger = if is_exhausted { Duration::ZERO } else { self.settings.batch_linger };
        let mut wake_at = self.timers.first_key_value().map(|((due, _), _)| *due);
        for route in std::mem::take(&mut self.ready.awake) {
            let worker = route - 1;
            let is_free = self.workers.is_free(worker);
            if is_free && self.start(route, worker, now, linger) {
                continue;
            }
            let lingers_until = self.lingers_until(route, linger).filter(|_| is_free);
            if lingers_until.is_some() || !(is_free || self.workers.is_taken[worker]) {
                self.ready.awake.insert(route);
            }
            wake_at = wake_at.into_iter().chain(lingers_until).min();
        }
        while let Some(worker) = self.workers.any_free() {
            if !self.start(0, worker, now, linger) {
                wake_at = wake_at.into_iter().chain(self.lingers_until(0, linger)).min();
                break;
            }
        }
        if self.freed.is_empty() { wake_at } else { Some(now) }
    }

    fn lingers_until(&self, route: usize, linger: Duration) -> Option<Instant> {
        let firsts = self.ready.queues(route).filter_map(Queue::oldest);
        firsts.filter_map(|(_, ticket)| self.gate.admitted_at(ticket).checked_add(linger)).min()
    }

    fn start(&mut self, route: usize, worker: usize, now: Instant, linger: Duration) -> bool {
        let (gate, sink, batch_size) = (&self.gate, &self.sink, self.settings.batch_size);
        let is_due = |queue: &Queue| {
            queue.len() >= batch_size
                || queue.oldest().is_some_and(|(_, first)| now - gate.admitted_at(first) >= linger)
        };
        let (mut count, mut filled) = (0, 0.0);
        let fits = |ticket| {
            count += 1;
            filled += if batch_size > 1 { sink.batch_share(gate.item(ticket)) } else { 0.0 };
            count == 1 || (count <= batch_size && filled <= 1.0)
        };
        let Some(mut delivery) = self.ready.take(route, is_due, fits) else { return false };

        self.history.starts += 1;
        delivery.start = self.history.starts;
        let items: Vec<_> = delivery.tickets.iter().map(|ticket| self.gate.take(*ticket)).collect();
        let mut sink = self.workers.sinks[worker].take().unwrap_or_else(|| self.sink.clone());
        self.workers.is_taken[worker] = true;
        self.workers.taken += 1;
        self.workers.busy += 1;
        self.tasks.spawn(async move {
            let outcome =
                if batch_size == 1 { sink.consume(&items[0]).await } else { sink.consume_batch(&items).await };
            Done::Delivered { worker, sink, delivery, items, outcome, took: now.elapsed() }
        });
        true
    }

    fn start_sideline_writes(&mut self) {
        while let Some(sideline) = self.sideline.clone().filter(|_| self.sideline_writes < MOST_SIDELINE_WRITES) {
            let (tickets, cause) = match self.to_park.pop_front() {
                None => return,
                Some(Parking::Failed(ticket, cause)) => (vec![ticket], Some(cause)),
                Some(Parking::Follow(first)) => (self.gate.chain(first).take(LARGEST_GROUP).collect(), None),
            };
            let items: Vec<_> = tickets.iter().map(|ticket| self.gate.take(*ticket)).collect();
            self.sideline_writes += 1;
            self.tasks.spawn(async move {
                let settled = match &cause {
                    Some(cause) => outlets::persist(|| sideline.park(&items[0], cause)).await.map(|()| 1),
                    None => outlets::persist(|| sideline.follow(&items)).await,
                };
                Done::Parked { tickets, items, is_new_key: cause.is_some(), settled }
            });
        }
    }
}
