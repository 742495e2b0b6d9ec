//! Gives the [`CircuitBreaker`](crate::dmux::circuit_breaker::CircuitBreaker) its evidence, and picks the probes that it allows.
//!
//! A run of bad keys looks like an outage too, and only a success tells them apart. So probes go where one is likeliest:
//! to untried keys, at both ends of the queue, and to single items, which no bad neighbour can spoil.

use std::time::Instant;

use super::{Job, Scheduler};
use crate::dmux::circuit_breaker::{Evidence, PROBES_PER_ROUND};
use crate::dmux::failure::{Failure, FailureKind};
use crate::dmux::item::Item;
use crate::dmux::ready::Route;
use crate::dmux::retry::Delivery;
use crate::dmux::scheduler_host::{SchedulerEvent, SchedulerHost};

/// One bad record in a batch of many keys makes an outage that the first probes end. That is worth no word.
const SILENT_ROUNDS: u32 = 1;

struct Probe {
    delivery: Delivery,
    route: Route,
    worker: usize,
}

impl<T: Item, S: SchedulerHost<T>> Scheduler<T, S> {
    pub(super) fn note_success(&mut self, start: u64) {
        self.history.note_success(start);
        if std::mem::take(&mut self.is_reading_further) {
            self.host.report(SchedulerEvent::ReadFurther(false));
        }
        if let Some(breaker) = &mut self.breaker {
            if breaker.rounds() > SILENT_ROUNDS {
                self.host.report(SchedulerEvent::OutageOver);
            }
            breaker.note_success();
        }
    }

    pub(super) fn read_further_if_all_are_tried(&mut self) {
        if self.ready.len == 0 && !self.queues.has_arrivals() {
            self.is_reading_further = true;
            self.host.report(SchedulerEvent::ReadFurther(true));
        }
    }

    pub(super) fn weigh_for_outage(&mut self, delivery: &Delivery, failure: &Failure, now: Instant) {
        let Some(breaker) = &mut self.breaker else { return };
        // A sink that has a record parked has looked at it.
        let parks = failure.kind == FailureKind::Reject && self.settings.sideline.is_some();
        let evidence = Evidence {
            keys: delivery.slot_ids.iter().map(|slot_id| self.queues.key_hash(*slot_id)),
            is_at_fault: parks || delivery.is_at_fault(&self.history),
            asked_wait: failure.wait,
            first_wait: self.host.retry_delay(1),
        };
        breaker.note_failure(evidence, now);
        if breaker.rounds() > SILENT_ROUNDS {
            self.host.report(SchedulerEvent::Outage(failure));
        }
    }

    /// Starts a round if one is due. Gives the time of the next.
    pub(super) fn start_probes(&mut self, now: Instant, jobs: &mut Vec<Job<T>>) -> Option<Instant> {
        if let Some(until) = self.breaker.as_ref()?.closed_until(now).max(self.rate_closed_until(now)) {
            return Some(until);
        }
        let rounds = self.breaker.as_ref()?.rounds() as usize;
        let mut started = 0;
        while started < PROBES_PER_ROUND && self.rate_closed_until(now).is_none() {
            let turn = rounds + started;
            let untried = self
                .find_probe(|this, route| Some(Delivery::new(vec![this.ready.take_untried(route, turn % 2 == 1)?])));
            let Some(mut probe) = untried.or_else(|| self.find_probe(|this, route| this.ready.take_retry(route)))
            else {
                break;
            };
            if !turn.is_multiple_of(PROBES_PER_ROUND) {
                self.cut_to_first_item(&mut probe);
            }
            jobs.push(self.start(probe.delivery, probe.worker, now));
            started += 1;
        }
        // A round with nothing to send stays due, until a retry's timer rings or a worker is free.
        if started == 0 {
            return None;
        }
        self.read_further_if_all_are_tried();
        let breaker = self.breaker.as_mut()?;
        breaker.note_round(now, |failures| self.host.retry_delay(failures));
        breaker.closed_until(now).or(Some(now))
    }

    /// Asks each route that has a free worker, beginning after the one that gave the last probe.
    fn find_probe(&mut self, take: impl Fn(&mut Self, Route) -> Option<Delivery>) -> Option<Probe> {
        let routes = self.workers.size() + 1;
        for turn in (0..routes).map(|step| (self.next_worker + step) % routes).collect::<Vec<_>>() {
            let (route, worker) = if turn < self.workers.size() {
                (Route::Worker(turn), Some(turn).filter(|worker| self.workers.is_free(*worker)))
            } else {
                (Route::AnyWorker, self.workers.any_free())
            };
            if let Some(worker) = worker
                && let Some(delivery) = take(self, route)
            {
                self.next_worker = turn + 1;
                return Some(Probe { delivery, route, worker });
            }
        }
        None
    }

    fn cut_to_first_item(&mut self, probe: &mut Probe) {
        let rest = probe.delivery.slot_ids.split_off(1);
        if let Some(rest) = self.without_followers_of(&probe.delivery, probe.delivery.part(rest)) {
            self.ready.push_retry(probe.route, rest);
        }
    }
}
