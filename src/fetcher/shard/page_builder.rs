//! Turns what a read gave into pages that fit the budget, enters them in the ledger, and hands them to the consumer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::OwnedSemaphorePermit;

use super::context::ShardContext;
use super::deaggregator::{Deaggregator, Unpacked};
use super::feed::{FeedSender, FetchedPage, ReadAhead, ShardMessage};
use super::payload_decoder::PayloadDecoder;
use super::throttle::ReadThrottle;
use super::timestamps::{Hooks, TimestampAssigner};
use crate::fetcher::health::RecordAnomaly;
use crate::fetcher::settings::OutOfRange;
use crate::fetcher::subtask::handle::RECORD_WEIGHT;
use crate::memory::{Memory, Reservation};
use crate::record::{Checkpoint, Page, RecordBuffer};
use crate::source::ReadFrom;

/// What a record that needs the turn expands to at the least.
const LARGE_RECORD: usize = 1 << 20;

/// What the last read took of the budget. The next one reservations as much beforehand.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReadCost {
    pub total: usize,
    /// None until a read has given records.
    pub per_record: Option<usize>,
}

/// What is left of a read while it waits for the turn to decode, with the room that it takes.
struct WaitingRead {
    rest: RecordBuffer,
    _reservation: Option<Reservation>,
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct PageBuilder<T> {
    context: ShardContext,
    feed: FeedSender<T>,
    pub read_ahead: ReadAhead,
    pub deaggregator: Deaggregator,
    /// None without `source.decode`.
    decoder: Option<PayloadDecoder>,
    pub timestamp_assigner: TimestampAssigner<T>,
    pub last_cost: ReadCost,
}

impl<T: Send + 'static> PageBuilder<T> {
    pub fn new(
        context: ShardContext,
        feed: FeedSender<T>,
        hooks: Arc<Hooks<T>>,
        checkpoint: &Checkpoint,
        from: ReadFrom,
    ) -> Self {
        let settings = &context.services.settings;
        let shard = &context.session.shard;
        let keeps_keys_together = context.services.streams.listing(context.stream).keeps_keys_together;
        let drops_foreign_keys = settings.source.out_of_range == OutOfRange::Drop && keeps_keys_together;
        let steps = &settings.source.decode;
        let required_range = if drops_foreign_keys { shard.hash_range() } else { None };
        Self {
            deaggregator: Deaggregator {
                from,
                last: checkpoint.last_passed(),
                memory_cost: settings.memory_cost,
                deaggregates: settings.source.deaggregate,
                required_range,
            },
            decoder: (!steps.is_empty()).then(|| PayloadDecoder::new(steps, context.services.pool.turns.clone())),
            timestamp_assigner: TimestampAssigner::new(hooks, shard, settings, checkpoint.watermark),
            read_ahead: ReadAhead::default(),
            last_cost: ReadCost::default(),
            context,
            feed,
        }
    }

    /// Hands `read` on, in as many pages as the budget makes of it. False if the rest had to go, and must be read again.
    pub async fn emit(
        &mut self,
        mut read: RecordBuffer,
        mut reservation: Reservation,
        throttle: &mut ReadThrottle,
    ) -> bool {
        let count = read.len();
        self.last_cost.total = 0;
        while !read.is_empty() {
            let unpacked = self.unpack(&mut read, &mut reservation).await;
            let Unpacked { next_cost, needs_turn, .. } = unpacked;
            self.last_cost.total += reservation.bytes();
            self.last_cost.per_record = Some(self.last_cost.total / (count - read.len()).max(1));
            self.publish(unpacked, reservation);
            let Some(least) = next_cost else { break };
            if needs_turn {
                let Some(rest) = self.wait_for_turn(read, throttle).await else {
                    // Fewer records are asked for next time, so that they can be kept.
                    self.last_cost.total = LARGE_RECORD;
                    self.last_cost.per_record = Some(LARGE_RECORD);
                    return false;
                };
                read = rest;
            }
            let Some(leftover) = self.wait_with_leftover(read, least, throttle).await else {
                self.last_cost.total = self.last_cost.total.max(least);
                self.last_cost.per_record = self.last_cost.per_record.max(Some(least));
                return false;
            };
            (read, reservation) = leftover;
        }
        true
    }

    /// Takes what fits from the front of `read`, and sizes `reservation` to it.
    async fn unpack(&mut self, read: &mut RecordBuffer, reservation: &mut Reservation) -> Unpacked {
        let cost = if self.decoder.is_some() { usize::MAX } else { self.deaggregator.cost(read) };
        reservation.grow(cost);
        let unpacked = match &mut self.decoder {
            None => self.deaggregator.take(read, cost, reservation.bytes()),
            Some(decoder) => decoder.take(&mut self.deaggregator, read, reservation.bytes()).await,
        };
        reservation.shrink(self.deaggregator.memory_cost.page(&unpacked.records));
        let pool = &self.context.services.pool;
        reservation.turn = if pool.used() > pool.total() { unpacked.turn.clone() } else { None };
        unpacked
    }

    /// Gives `rest` back with the turn to decode it, unless there is no room to keep it or the wait is long.
    async fn wait_for_turn(&mut self, rest: RecordBuffer, throttle: &mut ReadThrottle) -> Option<RecordBuffer> {
        // The room for leftovers is small, and a shard that never got any would read the same records again and again.
        let reservation = throttle.spare_budget(rest.memory());
        let unpaid = rest.memory() - reservation.as_ref().map_or(0, Reservation::bytes);
        let permit = self.context.services.pool.permit_leftover(unpaid);
        let mut kept = permit.map(|_permit| WaitingRead { rest, _reservation: reservation, _permit });
        let turn = throttle.wait_for_decoding(|| kept = None).await;
        let decoder = self.decoder.as_mut()?;
        match kept {
            Some(_) => decoder.give_turn(turn),
            None => decoder.forget(),
        }
        kept.map(|kept| kept.rest)
    }

    /// Keeps `rest` while it waits for `least` bytes, unless too many shards do that or the wait is long.
    async fn wait_with_leftover(
        &mut self,
        rest: RecordBuffer,
        least: usize,
        throttle: &mut ReadThrottle,
    ) -> Option<(RecordBuffer, Reservation)> {
        if let Some(reservation) = throttle.try_budget(least) {
            return Some((rest, reservation));
        }
        let mut decoder = self.decoder.as_mut();
        let decoded_bytes = decoder.as_ref().map_or(0, |decoder| decoder.small_bytes());
        let Some(permit) = self.context.services.pool.permit_leftover(rest.memory() + decoded_bytes) else {
            if let Some(decoder) = decoder {
                decoder.forget();
            }
            return None;
        };
        let mut kept = Some((rest, permit));
        let release = || {
            kept = None;
            if let Some(decoder) = decoder.take() {
                decoder.forget();
            }
        };
        let reservation = throttle.wait_for_budget(least, usize::MAX, release).await;
        kept.map(|(rest, _permit)| (rest, reservation))
    }

    fn publish(&mut self, unpacked: Unpacked, reservation: Reservation) {
        let Unpacked { records, malformed, out_of_range, undecodable, first_undecodable, .. } = unpacked;
        let length = records.len();
        let next = self.context.update(|state| (state.ledger.next_offset(), state.ledger.restored_in_next(length)));
        let Some((first_offset, restored)) = next else { return };
        if length == 0 {
            return;
        }
        let mut page = Page { session: self.context.session.clone(), first_offset, records };
        let stamped = self.timestamp_assigner.stamp(&mut page, &restored);

        let health = &self.context.services.health;
        let key = &self.context.session.shard.key;
        health.report_anomaly(key, RecordAnomaly::MalformedAggregate, malformed);
        health.report_anomaly(key, RecordAnomaly::OutOfRange, out_of_range);
        health.report_anomaly(key, RecordAnomaly::WithoutTime, stamped.counts.without_time);
        health.report_anomaly(key, RecordAnomaly::InFuture, stamped.counts.in_future);
        for first in first_undecodable.iter() {
            health.undecodable(key, undecodable, first);
        }
        health.filtered(key, &stamped.counts);
        health.counters.records.fetch_add(stamped.values.len() as u64, Relaxed);

        let weight = page.records.data_bytes() as u64 + length as u64 * RECORD_WEIGHT;
        self.context.subtask.fetched.fetch_add(weight, Relaxed);

        let page = Arc::new(page);
        let queued = self.read_ahead.add(reservation.bytes());
        self.context.update(|state| {
            // The shard was given up as expired while this read ran.
            if state.ledger.is_fetched_to_end {
                return;
            }
            if stamped.has_time {
                state.time.note_event_time();
            }
            state.totals.records += stamped.values.len() as u64;
            state.totals.bytes += page.records.data_bytes() as u64;
            state.ledger.fetched(page.clone(), reservation);
            if stamped.values.is_empty() {
                return;
            }
            if state.has_inbox() {
                state.send(ShardMessage::Page { page, queued });
            } else {
                self.feed.send(FetchedPage { page, values: stamped.values, _queued: queued }).ok();
            }
        });
    }
}
