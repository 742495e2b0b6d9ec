//! Fills batches, and gives them to free workers as fast as the rate limit lets it.

use std::time::{Duration, Instant};

use super::{Job, Scheduler};
use crate::dmux::item::Item;
use crate::dmux::key_queues::{KeyQueues, SlotId};
use crate::dmux::ready::{Queue, Route, Waiting};
use crate::dmux::retry::Delivery;
use crate::dmux::scheduler_host::SchedulerHost;
use crate::util::time::later;

const USUAL_BATCH: usize = 128;

/// The room that is left in one batch.
struct Filling<'a, T, S> {
    queues: &'a KeyQueues<T>,
    host: &'a S,
    batch_size: usize,
    per_key: usize,
    /// The sum of the items' shares. A batch is full at 1.
    filled: f32,
    /// The items that travel with an earlier one of their key.
    followers: Vec<SlotId>,
}

impl<T: Item, S: SchedulerHost<T>> Filling<'_, T, S> {
    fn add(&mut self, slot_id: SlotId, batch: &mut Vec<SlotId>) -> bool {
        if batch.len() >= self.batch_size {
            return false;
        }
        let share = if self.batch_size > 1 { self.host.batch_share(self.queues.item(slot_id)) } else { 0.0 };
        if batch.is_empty() {
            batch.reserve_exact(self.batch_size.min(USUAL_BATCH));
        }
        let fits = batch.is_empty() || self.filled + share <= 1.0;
        if fits {
            self.filled += share;
            batch.push(slot_id);
        }
        fits
    }

    /// Adds a key's first item, and as many of its later ones as may go with it.
    fn add_key(&mut self, first: SlotId, batch: &mut Vec<SlotId>) -> bool {
        if !self.add(first, batch) {
            return false;
        }
        for follower in followers(self.queues, self.host, first).take(self.per_key - 1) {
            if !self.add(follower, batch) {
                break;
            }
            self.followers.push(follower);
        }
        true
    }
}

/// The later items of a key, for as long as each could go to the sink in the batch of `first`.
fn followers<T: Item>(
    queues: &KeyQueues<T>,
    host: &impl SchedulerHost<T>,
    first: SlotId,
) -> impl Iterator<Item = SlotId> {
    let may_join = move |slot_id: &SlotId| {
        let item = queues.item(*slot_id);
        !queues.is_cancelled(*slot_id)
            && item.fault().is_none()
            && !host.is_parked(item)
            && host.batch_group(item) == host.batch_group(queues.item(first))
    };
    let mut last = first;
    std::iter::from_fn(move || {
        last = queues.follower(last).filter(may_join)?;
        Some(last)
    })
}

impl<T: Item, S: SchedulerHost<T>> Scheduler<T, S> {
    /// Gives the time at which more may start.
    pub(super) fn start_deliveries(&mut self, now: Instant, jobs: &mut Vec<Job<T>>) -> Option<Instant> {
        let own_routes = self.serve_own_routes(now, jobs);
        let common_route = self.serve_common_route(now, jobs);
        self.rate_closed_until(now).or(own_routes.into_iter().chain(common_route).min())
    }

    pub(super) fn rate_closed_until(&self, now: Instant) -> Option<Instant> {
        self.rate.as_ref()?.closed_until(now)
    }

    fn serve_own_routes(&mut self, now: Instant, jobs: &mut Vec<Job<T>>) -> Option<Instant> {
        if self.ready.awake.is_empty() || self.rate_closed_until(now).is_some() {
            return None;
        }
        // Under a rate limit the workers must take turns, or the first ones would have it all.
        let mut earlier = std::mem::take(&mut self.ready.awake);
        let mut wake_at = None;
        for worker in earlier.split_off(&self.next_worker).into_iter().chain(earlier) {
            if self.workers.is_taken(worker) {
                // Its release wakes it again.
            } else if !self.workers.is_free(worker) || self.rate_closed_until(now).is_some() {
                self.ready.awake.insert(worker);
            } else if let Some(delivery) = self.next_delivery(Route::Worker(worker), now) {
                jobs.push(self.start(delivery, worker, now));
                self.next_worker = worker + 1;
            } else if let Some(due) = self.lingers_until(Route::Worker(worker)) {
                self.ready.awake.insert(worker);
                wake_at = wake_at.into_iter().chain([due]).min();
            }
        }
        wake_at
    }

    fn serve_common_route(&mut self, now: Instant, jobs: &mut Vec<Job<T>>) -> Option<Instant> {
        while self.rate_closed_until(now).is_none() {
            let worker = self.workers.any_free()?;
            match self.next_delivery(Route::AnyWorker, now) {
                Some(delivery) => jobs.push(self.start(delivery, worker, now)),
                None => return self.lingers_until(Route::AnyWorker),
            }
        }
        None
    }

    fn linger(&self) -> Duration {
        if self.is_exhausted { Duration::ZERO } else { self.settings.batch_linger }
    }

    fn lingers_until(&mut self, route: Route) -> Option<Instant> {
        let linger = self.linger();
        self.ready.firsts(route).map(|slot_id| later(self.queues.admitted_at(slot_id), linger)).min()
    }

    fn next_delivery(&mut self, route: Route, now: Instant) -> Option<Delivery> {
        let queues = &self.queues;
        let host = &self.host;
        let batch_size = self.settings.largest_batch();
        let per_key = self.settings.largest_run();
        let linger = self.linger();
        let has_lingered = |first: Waiting| now - queues.admitted_at(first.slot_id) >= linger;
        let fills_with_followers = |queue: &Queue| {
            let waiting = queue.slot_ids().flat_map(|first| followers(queues, host, first).take(per_key - 1));
            per_key > 1 && waiting.take(batch_size).count() + queue.len() >= batch_size
        };
        let is_due = |queue: &Queue| {
            queue.len() >= batch_size || queue.oldest().is_some_and(has_lingered) || fills_with_followers(queue)
        };
        let mut filling = Filling { queues, host, batch_size, per_key, filled: 0.0, followers: Vec::new() };
        let mut delivery = self.ready.take(route, is_due, |first, batch| filling.add_key(first, batch))?;
        let followers = filling.followers;
        if !followers.is_empty() {
            for follower in followers {
                self.queues.join(follower);
            }
            delivery.slot_ids.sort_unstable_by_key(|slot_id| self.queues.age(*slot_id));
        }
        Some(delivery)
    }

    pub(super) fn start(&mut self, mut delivery: Delivery, worker: usize, now: Instant) -> Job<T> {
        delivery.start = self.history.note_start();
        self.workers.take(worker);
        let items = self.queues.take_items(&delivery.slot_ids);
        if let Some(rate) = &mut self.rate {
            rate.spend(items.len(), now);
        }
        Job::Deliver { worker, items, delivery }
    }
}
