//! One shard's task: wait for its turn, read, and hand pages on.

mod read_ahead;
mod trouble;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

pub(super) use self::read_ahead::Queued;
use self::read_ahead::ReadAhead;
use super::OutOfRange;
use super::budget::{Account, Lease};
use super::discovery::Stream;
use super::pacer::Pacer;
use super::plan::Begin;
use super::shared::Shared;
use super::source::Prepared;
use super::stamper::{Hooks, Stamper};
use super::unpacker::{Pricing, Unpacked, Unpacker};
use crate::model::time::{self, Moment};
use crate::model::{Activity, Page, RecordBuffer, Result, SequenceNumber, Shard, backoff};
use crate::stream::{ReadFrom, Reading, ShardReader};

pub(super) struct ShardTask<T> {
    shared: Arc<Shared>,
    stream: Arc<Stream>,
    shard: Arc<Shard>,
    pages: mpsc::UnboundedSender<Prepared<T>>,
    reader: Box<dyn ShardReader>,
    account: Arc<Account>,
    read_ahead: ReadAhead,
    pacer: Pacer,
    unpacker: Unpacker,
    stamper: Stamper<T>,
    read_since: Moment,
    retention: Option<Duration>,
    /// The record that the next read must begin with for restored offsets to mean the same records.
    anchor: Option<SequenceNumber>,
    /// The position that the service refused, until the shard's start proves to lie past it.
    refused: Option<SequenceNumber>,
    /// The time through which the shard is fetched, and the least age that this time has had.
    fetched_through: Option<(i64, Duration)>,
    /// Stands in for it until a read has succeeded.
    unread_since: Option<i64>,
    /// What the last read cost in all, and for each of its records.
    last_cost: (usize, usize),
    failures: u32,
    refusals: u32,
}

impl<T: Send + 'static> ShardTask<T> {
    pub fn new(
        shared: Arc<Shared>,
        begin: Begin,
        hooks: Arc<Hooks<T>>,
        pricing: Pricing,
        pages: mpsc::UnboundedSender<Prepared<T>>,
    ) -> Self {
        let Begin { shard, stream, checkpoint, start, retention, keeps_keys_together } = begin;
        let first = checkpoint.first.as_ref().map(|first| first.sequence.clone());
        let anchor = checkpoint.sequence.clone().or(first).filter(|_| !checkpoint.settled.is_empty());
        let from = match (anchor.clone(), checkpoint.sequence.clone()) {
            (None, Some(last)) if checkpoint.whole => ReadFrom::After(last),
            (Some(sequence), _) | (None, Some(sequence)) => ReadFrom::At(sequence),
            (None, None) => start.map_or(ReadFrom::Start, ReadFrom::Time),
        };
        let drops = shared.source.out_of_range == OutOfRange::Drop && keeps_keys_together;
        Self {
            reader: stream.publisher.open(&shard),
            account: shared.budget.open(),
            read_ahead: ReadAhead::default(),
            pacer: Pacer::new(shared.source.poll_interval, shared.source.max_records),
            unpacker: Unpacker {
                from,
                last: checkpoint.position(),
                pricing,
                required_range: shard.hash_range().filter(|_| drops),
            },
            stamper: Stamper::new(hooks, &shard, &shared.watermarks, checkpoint.watermark),
            read_since: Moment::now(),
            refused: None,
            fetched_through: None,
            unread_since: checkpoint.through,
            last_cost: (0, 0),
            failures: 0,
            refusals: 0,
            shared,
            stream,
            shard,
            pages,
            retention,
            anchor,
        }
    }

    pub async fn run(mut self, first_delay: Duration) -> Result<()> {
        let mut due = Instant::now() + first_delay;
        loop {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            self.wait_for_consumer().await;
            self.wait_for_alignment().await;
            let (cost, record_cost) = self.last_cost;
            let lease = self.wait_for_budget(if cost > 0 { record_cost } else { 0 }, cost, &mut None).await;
            let affordable = self.account.affordable(lease.bytes(), record_cost);
            self.check_retention()?;

            // A timer fires up to 1 ms late. Counting from when it was due keeps that from adding up.
            let started = if due.elapsed() < Duration::from_millis(2) { due } else { Instant::now() };
            let asked_at = self.shared.clock.now();
            match self.reader.read(&self.unpacker.from, self.pacer.limit().min(affordable)).await {
                Ok(reading) => {
                    if self.accept(reading, lease, asked_at).await? {
                        return Ok(());
                    }
                    due = if self.reader.is_pushed() {
                        started
                    } else {
                        started.checked_add(self.pacer.gap()).unwrap_or(started)
                    };
                    tokio::task::coop::consume_budget().await;
                }
                Err(error) => {
                    drop(lease);
                    self.fail(&error)?;
                    let wait = backoff::usual(self.failures);
                    sleep(wait.max(self.pacer.gap().saturating_sub(started.elapsed()))).await;
                    due = Instant::now();
                }
            }
        }
    }

    fn obstruct(&self, obstacle: Option<Activity>) {
        self.shared.update(&self.shard.key, |state| state.obstacle = obstacle);
    }

    /// Gives whether the shard needs no more reads.
    async fn accept(&mut self, reading: Reading, mut lease: Lease, asked_at: i64) -> Result<bool> {
        let Reading { mut records, lag, is_end } = reading;
        let (count, newest) = (records.len(), records.entries.last().map(|last| last.arrival));
        (self.failures, self.refusals) = (0, 0);
        self.pacer.succeeded(count, records.data_bytes());
        if let Some(first) = records.entries.first() {
            self.check_first(records.sequence(first))?;
        }
        let is_quiet = count == 0 && lag.is_zero();
        self.shared.update(&self.shard.key, |state| {
            (state.obstacle, state.lag) = (None, Some(lag));
            state.quiet.note_read(is_quiet, Instant::now());
            state.timeless.note_read(is_quiet || count > 0, Instant::now());
        });

        let (mut spent, mut taken) = (0, 0);
        let mut is_complete = true;
        while !records.is_empty() {
            let (cost, before) = (self.unpacker.cost(&records), records.len());
            lease.grow(cost);
            let unpacked = self.unpacker.take(&mut records, cost, lease.bytes());
            let (next_cost, page_cost) = (unpacked.next_cost, self.unpacker.pricing.page(&unpacked.records));
            (spent, taken) = (spent + page_cost, taken + before - records.len());
            lease.shrink(page_cost);
            self.hand_on(unpacked, lease);
            let Some(least) = next_cost else { break };
            let permit = u32::try_from(records.memory())
                .ok()
                .and_then(|bytes| self.shared.leftovers.clone().try_acquire_many_owned(bytes).ok());
            let mut leftover = permit.map(|permit| (records, permit));
            let Some(more) = self.lease_for_leftover(least, &mut leftover).await.zip(leftover) else {
                (spent, taken, is_complete) = (spent.max(least), taken.min(spent / least), false);
                break;
            };
            (lease, (records, _)) = more;
        }
        self.last_cost = (spent, if count == 0 { self.last_cost.1 } else { spent / taken.max(1) });
        if !is_complete {
            return Ok(false);
        }

        let through = newest
            .unwrap_or_else(|| asked_at.saturating_sub(time::millis(lag)).max(self.unread_since.unwrap_or(i64::MIN)));
        let through = self.fetched_through.map_or(through, |(before, _)| before.max(through));
        let age = time::between(through, self.shared.clock.now());
        self.fetched_through = Some((through, self.fetched_through.map_or(age, |(_, least)| least.min(age))));
        let has_reached_goal =
            !self.shard.is_closed() && self.shared.goal.is_some_and(|goal| is_quiet || through > goal);
        self.shared.update(&self.shard.key, |state| {
            // Children inherit this time, and their records may have arrived before the read that ends the shard.
            if count == 0 && !is_end {
                state.ledger.note_quiet(through);
            }
            (state.ledger.is_fetched_to_end, state.has_reached_goal) = (is_end, has_reached_goal);
        });
        if is_end {
            self.stream.relist.notify_one();
        }
        Ok(is_end || has_reached_goal)
    }

    async fn lease_for_leftover(&mut self, least: usize, leftover: &mut Option<Leftover>) -> Option<Lease> {
        leftover.as_ref()?;
        Some(self.wait_for_budget(least, usize::MAX, leftover).await)
    }

    fn hand_on(&mut self, unpacked: Unpacked, lease: Lease) {
        let Unpacked { records, malformed, out_of_range, .. } = unpacked;
        let (shared, key, length) = (&self.shared, &self.shard.key, records.len());
        let next = shared.update(key, |state| (state.ledger.next_offset, state.ledger.restored_in_next(length)));
        let Some((first_offset, restored)) = next.filter(|_| length > 0) else { return };
        let mut page = Page {
            shard: self.shard.clone(),
            generation: shared.generation,
            first_offset,
            read_since: self.read_since,
            records,
        };
        let stamped = self.stamper.stamp(&mut page, &restored);
        let counters = &shared.counters;
        for (counter, count, what) in [
            (&counters.malformed, malformed, "look like KPL aggregates but are malformed, and are delivered whole"),
            (
                &counters.out_of_range,
                out_of_range,
                "are dropped, since their aggregate has a key of another shard (source.out_of_range)",
            ),
            (
                &counters.without_time,
                stamped.without_time,
                "have no usable event time (watermarks.timestamp), and take their arrival time",
            ),
            (&counters.in_future, stamped.in_future, "have an event time beyond watermarks.max_future"),
        ] {
            if count > 0 {
                counter.fetch_add(count, Relaxed);
                shared.data_warnings.warn(format_args!("{count} records of {key} {what}"));
            }
        }
        let (page, queued_bytes) = (Arc::new(page), lease.bytes());
        let is_open = shared.update(key, |state| {
            if stamped.has_time {
                state.timeless.note_read(false, Instant::now());
            }
            state.totals.records += stamped.values.len() as u64;
            state.totals.bytes += page.records.data_bytes() as u64;
            // The shard may have been given up as expired meanwhile.
            !state.ledger.is_fetched_to_end && {
                state.ledger.open(page.clone(), lease);
                true
            }
        });
        if is_open == Some(true) && !stamped.values.is_empty() {
            let _queued = self.read_ahead.add(queued_bytes);
            self.pages.send(Prepared { page, values: stamped.values, _queued }).ok();
        }
    }
}

/// Records that were read and did not fit yet. Without a permit they are read again instead.
type Leftover = (RecordBuffer, OwnedSemaphorePermit);
