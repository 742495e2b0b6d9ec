//! Turns what a read gave into pages that fit the budget, enters them in the ledger, and hands them to the consumer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::OwnedSemaphorePermit;

use super::deaggregator::{Unpacked, Unpacker};
use super::feed::{FeedSender, FetchedPage, ReadAhead, ShardNews};
use super::payload_decoder::Expander;
use super::throttle::{Seat, Turnstile};
use super::timestamps::{Hooks, Stamper};
use crate::fetcher::health::Oddity;
use crate::fetcher::settings::OutOfRange;
use crate::fetcher::subtask::handle::RECORD_WEIGHT;
use crate::memory::{Lease, Memory};
use crate::record::{Checkpoint, Page, RecordBuffer};
use crate::source::ReadFrom;

/// What a record that needs the turn expands to at the least.
const LARGE_RECORD: usize = 1 << 20;

/// What the last read took of the budget. The next one leases as much beforehand.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReadCost {
    pub total: usize,
    /// None until a read has given records.
    pub per_record: Option<usize>,
}

/// What is left of a read while it waits for the turn to decode, with the room that it takes.
struct WaitingRead {
    rest: RecordBuffer,
    _lease: Option<Lease>,
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct Pager<T> {
    seat: Seat,
    feed: FeedSender<T>,
    pub read_ahead: ReadAhead,
    pub unpacker: Unpacker,
    /// None without `source.decode`.
    expander: Option<Expander>,
    pub stamper: Stamper<T>,
    pub last_cost: ReadCost,
}

impl<T: Send + 'static> Pager<T> {
    pub fn new(seat: Seat, feed: FeedSender<T>, hooks: Arc<Hooks<T>>, checkpoint: &Checkpoint, from: ReadFrom) -> Self {
        let settings = &seat.process.settings;
        let shard = &seat.life.shard;
        let keeps_keys_together = seat.process.streams.listing(seat.stream).keeps_keys_together;
        let drops_foreign_keys = settings.source.out_of_range == OutOfRange::Drop && keeps_keys_together;
        let steps = &settings.source.decode;
        let required_range = shard.hash_range().filter(|_| drops_foreign_keys);
        Self {
            unpacker: Unpacker {
                from,
                last: checkpoint.last_passed(),
                pricing: settings.pricing,
                deaggregates: settings.source.deaggregate,
                required_range,
            },
            expander: (!steps.is_empty()).then(|| Expander::new(steps, seat.process.budget.turns.clone())),
            stamper: Stamper::new(hooks, shard, settings, checkpoint.watermark),
            read_ahead: ReadAhead::default(),
            last_cost: ReadCost::default(),
            seat,
            feed,
        }
    }

    /// Hands `read` on, in as many pages as the budget makes of it. False if the rest had to go, and must be read again.
    pub async fn hand_on(&mut self, mut read: RecordBuffer, mut lease: Lease, turnstile: &mut Turnstile) -> bool {
        let count = read.len();
        self.last_cost.total = 0;
        while !read.is_empty() {
            let unpacked = self.unpack(&mut read, &mut lease).await;
            let Unpacked { next_cost, needs_turn, .. } = unpacked;
            self.last_cost.total += lease.bytes();
            self.last_cost.per_record = Some(self.last_cost.total / (count - read.len()).max(1));
            self.publish(unpacked, lease);
            let Some(least) = next_cost else { break };
            if needs_turn {
                let Some(rest) = self.wait_for_turn(read, turnstile).await else {
                    // Fewer records are asked for next time, so that they can be kept.
                    self.last_cost.total = LARGE_RECORD;
                    self.last_cost.per_record = Some(LARGE_RECORD);
                    return false;
                };
                read = rest;
            }
            let Some(leftover) = self.wait_with_leftover(read, least, turnstile).await else {
                self.last_cost.total = self.last_cost.total.max(least);
                self.last_cost.per_record = self.last_cost.per_record.max(Some(least));
                return false;
            };
            (read, lease) = leftover;
        }
        true
    }

    /// Takes what fits from the front of `read`, and sizes `lease` to it.
    async fn unpack(&mut self, read: &mut RecordBuffer, lease: &mut Lease) -> Unpacked {
        let cost = if self.expander.is_some() { usize::MAX } else { self.unpacker.cost(read) };
        lease.grow(cost);
        let unpacked = match &mut self.expander {
            None => self.unpacker.take(read, cost, lease.bytes()),
            Some(expander) => expander.take(&mut self.unpacker, read, lease.bytes()).await,
        };
        lease.shrink(self.unpacker.pricing.page(&unpacked.records));
        let budget = &self.seat.process.budget;
        lease.turn = unpacked.turn.clone().filter(|_| budget.used() > budget.total());
        unpacked
    }

    /// Gives `rest` back with the turn to decode it, unless there is no room to keep it or the wait is long.
    async fn wait_for_turn(&mut self, rest: RecordBuffer, turnstile: &mut Turnstile) -> Option<RecordBuffer> {
        // The room for leftovers is small, and a shard that never got any would read the same records again and again.
        let lease = turnstile.spare_budget(rest.memory());
        let unpaid = rest.memory() - lease.as_ref().map_or(0, Lease::bytes);
        let permit = self.seat.process.budget.permit_leftover(unpaid);
        let mut kept = permit.map(|_permit| WaitingRead { rest, _lease: lease, _permit });
        let turn = turnstile.wait_for_decoding(|| kept = None).await;
        let expander = self.expander.as_mut()?;
        match kept {
            Some(_) => expander.give_turn(turn),
            None => expander.forget(),
        }
        kept.map(|kept| kept.rest)
    }

    /// Keeps `rest` while it waits for `least` bytes, unless too many shards do that or the wait is long.
    async fn wait_with_leftover(
        &mut self,
        rest: RecordBuffer,
        least: usize,
        turnstile: &mut Turnstile,
    ) -> Option<(RecordBuffer, Lease)> {
        if let Some(lease) = turnstile.try_budget(least) {
            return Some((rest, lease));
        }
        let mut expander = self.expander.as_mut();
        let decoded_bytes = expander.as_ref().map_or(0, |expander| expander.small_bytes());
        let Some(permit) = self.seat.process.budget.permit_leftover(rest.memory() + decoded_bytes) else {
            expander.into_iter().for_each(Expander::forget);
            return None;
        };
        let mut kept = Some((rest, permit));
        let let_go = || {
            kept = None;
            expander.take().into_iter().for_each(Expander::forget);
        };
        let lease = turnstile.wait_for_budget(least, usize::MAX, let_go).await;
        kept.map(|(rest, _permit)| (rest, lease))
    }

    fn publish(&mut self, unpacked: Unpacked, lease: Lease) {
        let Unpacked { records, malformed, out_of_range, undecodable, first_undecodable, .. } = unpacked;
        let length = records.len();
        let next = self.seat.update(|state| (state.ledger.next_offset(), state.ledger.restored_in_next(length)));
        let Some((first_offset, restored)) = next.filter(|_| length > 0) else { return };
        let mut page = Page { life: self.seat.life.clone(), first_offset, records };
        let stamped = self.stamper.stamp(&mut page, &restored);

        let health = &self.seat.process.health;
        let key = &self.seat.life.shard.key;
        health.odd_records(key, Oddity::MalformedAggregate, malformed);
        health.odd_records(key, Oddity::OutOfRange, out_of_range);
        health.odd_records(key, Oddity::WithoutTime, stamped.counts.without_time);
        health.odd_records(key, Oddity::InFuture, stamped.counts.in_future);
        first_undecodable.iter().for_each(|first| health.undecodable(key, undecodable, first));
        health.filtered(key, &stamped.counts);

        let weight = page.records.data_bytes() as u64 + length as u64 * RECORD_WEIGHT;
        self.seat.subtask.fetched.fetch_add(weight, Relaxed);

        let page = Arc::new(page);
        let queued = self.read_ahead.add(lease.bytes());
        self.seat.update(|state| {
            // The shard was given up as expired while this read ran.
            if state.ledger.is_fetched_to_end {
                return;
            }
            if stamped.has_time {
                state.time.note_event_time();
            }
            state.totals.records += stamped.values.len() as u64;
            state.totals.bytes += page.records.data_bytes() as u64;
            state.ledger.fetched(page.clone(), lease);
            if !stamped.values.is_empty() {
                self.feed.send(ShardNews::Page(FetchedPage { page, values: stamped.values, _queued: queued })).ok();
            }
        });
    }
}

/// Notes that a shard has no more records, once. News is sent under the shard's lock, so no page can follow it.
pub(crate) fn end_shard<T>(seat: &Seat, feed: &FeedSender<T>) {
    seat.update(|state| {
        if !std::mem::replace(&mut state.ledger.is_fetched_to_end, true) {
            feed.send(ShardNews::Ended(seat.life.clone())).ok();
        }
    });
}
