//! The shards that one subtask is reading: it opens their sessions, runs their tasks, and closes them.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::handle::SubtaskHandle;
use super::ownership::Opening;
use crate::fetcher::shard::consumer::{ShardConsumer, ShardInbox, StopCause, StopSignal};
use crate::fetcher::shard::context::{ShardContext, ShardServices};
use crate::fetcher::shard::feed::{FeedSender, ShardMessage};
use crate::fetcher::shard::handle::ShardHandle;
use crate::fetcher::shard::pacing::first_delay;
use crate::fetcher::shard::state::{ShardState, SinkError};
use crate::fetcher::shard::task::ShardTask;
use crate::fetcher::shard::timestamps::Hooks;
use crate::record::{Decoding, ShardKey, ShardSession};
use crate::source::Listed;
use crate::util::time::{self, LogicalTime};
use crate::util::{Error, ErrorKind, Result, backoff};

/// A session that has lasted this long was no part of a crash loop, so the wait before the next is short again.
const HEALTHY_SESSION: Duration = Duration::from_mins(1);

struct Reader {
    context: ShardContext,
    read_task: Option<AbortHandle>,
    /// None with a keyed sink.
    delivery: Option<DeliveryTask>,
    /// The arrival time to start at without a position.
    start: Option<i64>,
    opened_at: Instant,
    /// How often in a row the shard was rewound.
    rewinds: u32,
}

impl Reader {
    fn stop_reading(&self) {
        if let Some(task) = &self.read_task {
            task.abort();
        }
    }
}

/// Runs a [`ShardConsumer`] for one session.
struct DeliveryTask {
    stop: StopSignal,
    task: AbortOnDropHandle<Result<()>>,
}

pub(crate) struct Readers<T> {
    services: Arc<ShardServices>,
    subtask: Arc<SubtaskHandle>,
    feed: FeedSender<T>,
    hooks: Arc<Hooks<T>>,
    consumer: Option<Arc<dyn ShardConsumer>>,
    decoding: Decoding,
    /// As [`ShardInbox::restores`].
    pub restores: u64,
    open: BTreeMap<ShardKey, Reader>,
    read_tasks: JoinSet<Result<()>>,
}

fn span_of(key: &ShardKey) -> Span {
    tracing::info_span!("shard", stream = %key.stream.escape_debug(), shard = %key.shard.escape_debug())
}

impl<T: Send + 'static> Readers<T> {
    /// With `will_be_read` false the shards are only entered, for a last snapshot to find.
    pub fn open(&mut self, openings: Vec<Opening>, will_be_read: bool) {
        let interval = self.services.settings.source.poll_interval;
        let count = openings.len();
        for (place, mut opening) in openings.into_iter().enumerate() {
            opening.checkpoint.adapt_to(&self.decoding);
            let mut reader = self.begin_session(&opening, will_be_read);
            if will_be_read {
                reader.context.update(|state| state.send(ShardMessage::Open));
                let task = ShardTask::new(reader.context.clone(), &opening, self.feed.clone(), self.hooks.clone());
                let read = task.run(first_delay(interval, place, count));
                reader.read_task = Some(self.read_tasks.spawn(read.instrument(span_of(&opening.shard.key))));
            }
            self.open.insert(opening.shard.key, reader);
        }
    }

    /// Ends `session`, and after a wait reads the shard again from its position.
    pub fn rewind(&mut self, session: &ShardSession, message: String) {
        if !self.is_current(session) {
            return;
        }
        let key = &session.shard.key;
        let (Some(old), Some(state)) = (self.open.remove(key), self.services.table.remove(session)) else { return };
        old.stop_reading();

        let opening = Opening {
            shard: session.shard.clone(),
            generation: session.generation,
            checkpoint: state.checkpoint(),
            start: old.start,
        };
        let rewinds = if time::now() - old.opened_at < HEALTHY_SESSION { old.rewinds + 1 } else { 1 };
        let mut reader = Reader { rewinds, ..self.begin_session(&opening, true) };
        // If the shard was fetched to its end, the problem is over only with that end.
        let ends_at = Some(state.ledger.next_offset() + u64::from(state.ledger.is_fetched_to_end));
        reader.context.update(|fresh| {
            fresh.totals = state.totals;
            fresh.sink_error = Some(SinkError { message, ends_at });
        });
        let context = reader.context.clone();
        let task = ShardTask::new(context.clone(), &opening, self.feed.clone(), self.hooks.clone());
        let read = async move {
            // The sink must have dropped the old session before it opens the new one.
            if let Some(delivery) = old.delivery {
                delivery.task.abort();
                delivery.task.await.ok();
            }
            sleep(backoff::usual(rewinds)).await;
            context.update(|state| state.send(ShardMessage::Open));
            task.run(Duration::ZERO).await
        };
        reader.read_task = Some(self.read_tasks.spawn(read.instrument(span_of(key))));
        self.open.insert(key.clone(), reader);
    }
}

impl<T> Readers<T> {
    pub fn new(
        services: Arc<ShardServices>,
        subtask: Arc<SubtaskHandle>,
        feed: FeedSender<T>,
        hooks: Arc<Hooks<T>>,
        consumer: Option<Arc<dyn ShardConsumer>>,
        decoding: Decoding,
    ) -> Self {
        Self {
            services,
            subtask,
            feed,
            hooks,
            consumer,
            decoding,
            restores: 0,
            open: BTreeMap::new(),
            read_tasks: JoinSet::new(),
        }
    }

    /// Whether the shards go to a sink one by one, and not into the keyed stage.
    pub fn has_consumer(&self) -> bool {
        self.consumer.is_some()
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_current(&self, session: &ShardSession) -> bool {
        self.open.get(&session.shard.key).is_some_and(|reader| reader.context.session.opened == session.opened)
    }

    fn begin_session(&self, opening: &Opening, will_be_read: bool) -> Reader {
        let session = ShardSession::new(opening.shard.clone(), opening.generation, LogicalTime::now());
        let session = Arc::new(session.in_epoch(opening.checkpoint.decoding.epoch));
        let mut state = ShardState::new(opening.checkpoint.clone());
        let mut delivery = None;
        if will_be_read && let Some(consumer) = &self.consumer {
            delivery = Some(self.start_delivery(consumer.clone(), session.clone(), state.open_inbox()));
        }
        self.services.table.insert(&session, state, self.subtask.clone());
        let stream = self.services.streams.id_of(session.shard.stream());
        let context = ShardContext { services: self.services.clone(), subtask: self.subtask.clone(), stream, session };
        Reader { context, read_task: None, delivery, start: opening.start, opened_at: time::now(), rewinds: 0 }
    }

    fn start_delivery(
        &self,
        consumer: Arc<dyn ShardConsumer>,
        session: Arc<ShardSession>,
        messages: mpsc::UnboundedReceiver<ShardMessage>,
    ) -> DeliveryTask {
        let span = span_of(&session.shard.key);
        let control = self.services.control.clone();
        let listed = self.services.streams.listing(self.services.streams.id_of(session.shard.stream()));
        let shard = ShardHandle {
            session,
            table: self.services.table.clone(),
            control: control.clone(),
            stream_arn: listed.arn.as_deref().map(Into::into),
            stream_created: listed.created,
        };
        let stop = StopSignal::default();
        let consume = consumer.consume(ShardInbox { shard, messages, stop: stop.clone(), restores: self.restores });
        let deliver = async move {
            // Nobody looks at this task until its shard closes, so a panic must stop the job from here.
            AssertUnwindSafe(consume).catch_unwind().await.unwrap_or_else(|_| {
                control.fail(Error::new(ErrorKind::Panic, "the sink has panicked"));
                Ok(())
            })
        };
        DeliveryTask { stop, task: AbortOnDropHandle::new(tokio::spawn(deliver.instrument(span))) }
    }

    /// Waits until a task that reads fails. It is safe to cancel.
    pub async fn next_error(&mut self) -> Error {
        while let Some(ended) = self.read_tasks.join_next().await {
            match ended {
                Ok(Err(error)) => return error,
                Err(cause) if cause.is_panic() => return Error::panicked("a task of the fetcher", cause),
                Ok(Ok(())) | Err(_) => {}
            }
        }
        std::future::pending().await
    }

    pub fn read<R>(&self, key: &ShardKey, look: impl FnOnce(&ShardState) -> R) -> Option<R> {
        self.services.table.read(&self.open.get(key)?.context.session, look)
    }

    /// What `look` makes of each shard, in the order of their keys.
    pub fn map<R>(&self, look: impl Fn(&ShardKey, &ShardState) -> R) -> impl Iterator<Item = R> {
        let table = &self.services.table;
        self.open.iter().filter_map(move |(key, reader)| table.read(&reader.context.session, |state| look(key, state)))
    }

    /// Holds a fresh listing's retention against each shard of its stream.
    pub fn judge_retention(&self, listed: &Listed) {
        if listed.is_retention_stale {
            return;
        }
        for (_, reader) in self.open.iter().filter(|(key, _)| key.stream == listed.stream) {
            reader.context.update(|state| state.retention.judge(listed.time, listed.retention));
        }
    }

    /// Ends a shard with what was fetched of it.
    pub fn abandon(&self, key: &ShardKey) {
        if let Some(reader) = self.open.get(key) {
            reader.stop_reading();
            reader.context.update(ShardState::note_fetched_to_end);
        }
    }

    /// Forgets a shard whose end is stored.
    pub fn remove(&mut self, key: &ShardKey) {
        if let Some(reader) = self.open.remove(key) {
            self.services.table.remove(&reader.context.session);
        }
    }

    /// Drops every session without a close, since the destination has lost what they built on.
    pub fn discard_all(&mut self) {
        self.stop_reading();
        self.cancel();
        for reader in std::mem::take(&mut self.open).into_values() {
            self.services.table.remove(&reader.context.session);
        }
    }

    pub fn stop_reading(&mut self) {
        self.read_tasks.abort_all();
    }

    /// Lets no further record of these shards start on its way to the sink.
    pub fn cancel(&self) {
        for reader in self.open.values() {
            reader.context.session.cancel();
        }
    }

    /// As `cancel`, where another process has the shards. Reading ends at once, since it takes that process's quota.
    pub fn revoke(&mut self) {
        self.stop_reading();
        self.cancel();
        for reader in self.open.values() {
            reader.context.update(|state| state.is_revoked = true);
        }
    }

    /// Ends the reading, and has a shard sink close each shard. The future waits until it has, and dropping it gives up.
    pub async fn close(&mut self, cause: StopCause) -> impl Future<Output = Result<()>> + use<T> {
        self.read_tasks.shutdown().await;
        let mut tasks = Vec::new();
        for delivery in self.open.values_mut().filter_map(|reader| reader.delivery.take()) {
            delivery.stop.send(cause);
            tasks.push(delivery.task);
        }
        async move { join_all(tasks).await.into_iter().flatten().collect() }
    }
}

impl<T> Drop for Readers<T> {
    fn drop(&mut self) {
        for reader in self.open.values() {
            self.services.table.remove(&reader.context.session);
        }
    }
}
