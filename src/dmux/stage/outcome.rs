//! From a worker's or the sideline's answer to settling, retrying or parking.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinError;
use tokio::time::Instant;

use super::dispatch::Parking;
use super::{Stage, Timer};
use crate::dmux::gate::Ticket;
use crate::dmux::retry::{Delivery, Next};
use crate::dmux::source::describe;
use crate::dmux::{Cause, Failure, Sink, Source, Verdict};
use crate::model::{Error, ErrorKind, Result};

/// Keeps a sink that fails at once from being called faster than a healthy one. Longer, it would hold up healthy keys.
const REST: Duration = Duration::from_millis(10);

pub(super) enum Done<T, K> {
    Delivered {
        worker: usize,
        sink: K,
        delivery: Delivery,
        items: Vec<T>,
        outcome: Result<(), Failure>,
        took: Duration,
    },
    Parked {
        tickets: Vec<Ticket>,
        items: Vec<T>,
        is_new_key: bool,
        settled: Result<usize>,
    },
}

impl<S: Source, K: Sink<S::Item>> Stage<S, K> {
    pub(super) fn finish(&mut self, done: Result<Done<S::Item, K>, JoinError>) -> Result<()> {
        match done.map_err(|cause| Error::panicked("the sink", cause))? {
            Done::Delivered { worker, sink, mut delivery, items, outcome, took } => {
                self.stats.observe(took);
                self.workers.keep(worker, sink);
                self.workers.busy -= 1;
                let culprit =
                    outcome.as_ref().err().and_then(|failure| failure.index).filter(|index| *index < items.len());
                let settled = if outcome.is_ok() { items.len() } else { culprit.unwrap_or(0) };
                self.settle(&delivery.tickets, items, settled);
                if settled > 0 {
                    self.history.note_success(delivery.start);
                }
                let Err(failure) = outcome else {
                    self.release(worker);
                    return Ok(());
                };
                if failure.verdict == Verdict::Fatal {
                    return Err(Error::new(ErrorKind::Sink, failure));
                }
                if let Some(culprit) = culprit {
                    let untried = delivery.split_off(culprit + 1);
                    self.freed.extend(untried.tickets);
                    delivery.tickets.drain(..culprit);
                }
                self.fail(delivery, &failure);
                if self.history.sink_seems_down(self.settings.size) {
                    self.set_timer(REST, Timer::Rested(worker));
                } else {
                    self.release(worker);
                }
            }
            Done::Parked { tickets, items, is_new_key, settled } => {
                self.sideline_writes -= 1;
                self.keys_being_parked -= usize::from(is_new_key);
                let settled = settled?.min(items.len());
                self.stats.parked_records.fetch_add(settled as u64, Relaxed);
                if !is_new_key && settled > 0 {
                    let key = describe(&items[0]);
                    self.warnings[2].warn(format_args!(
                        "{key} is parked, and {settled} more follow it; see `shardmux sideline list`"
                    ));
                }
                let freed_before = self.freed.len();
                self.settle(&tickets, items, settled);
                // Each item of the group freed the next; only what follows the last settled one is still to be routed.
                self.freed.drain(freed_before..freed_before + settled.saturating_sub(1));
                if settled == 0 {
                    self.freed.push(tickets[0]);
                }
            }
        }
        Ok(())
    }

    /// Settles the first `count` items, and puts the others back.
    fn settle(&mut self, tickets: &[Ticket], mut items: Vec<S::Item>, count: usize) {
        for (ticket, item) in tickets[count..].iter().zip(items.drain(count..)) {
            self.gate.put_back(*ticket, item);
        }
        if count > 0 {
            self.source.settled(&items);
        }
        for ticket in &tickets[..count] {
            if let Some(id) = self.gate.settle(*ticket, &mut self.freed) {
                self.ack(id);
            }
        }
    }

    fn fail(&mut self, mut delivery: Delivery, failure: &Failure) {
        self.history.fresh_failures += usize::from(delivery.attempts == 0);
        match delivery.judge(
            failure,
            self.settings.sideline.as_ref().map(|sideline| sideline.retries),
            &mut self.history,
        ) {
            Next::Park => self.park(delivery, failure),
            Next::Retry => self.retry(delivery, failure),
            Next::Split => {
                // The search for a record at fault starts over with short waits, but an outage keeps its backoff.
                let failures = if failure.verdict == Verdict::Outage { delivery.failures } else { 0 };
                let halves = [delivery.split_off(delivery.tickets.len() / 2), delivery.split_off(0)];
                for mut half in halves.into_iter().rev() {
                    half.failures = failures;
                    self.retry(half, failure);
                }
            }
        }
    }

    fn retry(&mut self, delivery: Delivery, failure: &Failure) {
        let first = self.gate.item(delivery.tickets[0]);
        let problem = failure.on(first);
        let advice = match &self.settings.sideline {
            _ if failure.verdict != Verdict::Retry => "",
            None => "; dmux.sideline can park a record that never passes",
            Some(sideline) if sideline.retries == 0 => "; dmux.sideline.retries is 0, so this failure never parks it",
            Some(_) => "",
        };
        self.warnings[0].warn(format_args!("{problem}; trying again{advice}"));
        *self.stats.last_error.lock() = Some((Instant::now(), problem));
        self.stats.retries.fetch_add(1, Relaxed);
        self.source.stalled(first, failure);
        self.set_timer(self.sink.retry_delay(delivery.failures.max(1)).max(failure.wait), Timer::Retry(delivery));
    }

    pub(super) fn park(&mut self, delivery: Delivery, failure: &Failure) {
        let (ticket, limit) =
            (delivery.tickets[0], self.settings.sideline.as_ref().map_or(0, |sideline| sideline.max_keys));
        if self.sideline.as_ref().map_or(0, |sideline| sideline.parked_keys()) + self.keys_being_parked >= limit {
            let advice = "mend the sink and run `shardmux sideline replay`, or raise the limit";
            self.warnings[1]
                .warn(format_args!("dmux.sideline.max_keys ({limit}) is reached, so failures are retried; {advice}"));
            return self.retry(delivery, failure);
        }
        let key = describe(self.gate.item(ticket));
        self.warnings[2].warn(format_args!("parking {key} after {failure}; see `shardmux sideline list`"));
        self.keys_being_parked += 1;
        self.history.fresh_failures = 0;
        let cause =
            Cause { error: failure.to_string(), attempts: delivery.attempts, holds_key: self.gate.is_ordered(ticket) };
        self.to_park.push_back(Parking::Failed(ticket, cause));
    }
}
