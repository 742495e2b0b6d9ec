//! The shards that one subtask is reading: it opens their sessions, runs their tasks, and closes them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, join_all};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::handle::SubtaskHandle;
use super::ownership::Opening;
use crate::fetcher::process::Process;
use crate::fetcher::shard::feed::{FeedSender, ShardNews};
use crate::fetcher::shard::pacing::first_delay;
use crate::fetcher::shard::page_builder::end_shard;
use crate::fetcher::shard::state::{ShardState, SinkError};
use crate::fetcher::shard::task::ShardTask;
use crate::fetcher::shard::throttle::ShardContext;
use crate::fetcher::shard::timestamps::Hooks;
use crate::record::{Decoding, ShardKey, ShardSession};
use crate::source::Listed;
use crate::util::time::{self, LogicalTime};
use crate::util::{Error, Result, backoff};

/// A session that has lasted this long was no part of a crash loop, so the wait before the next is short again.
const HEALTHY_SESSION: Duration = Duration::from_mins(1);

struct Reader {
    context: ShardContext,
    task: Option<AbortHandle>,
    /// The arrival time to start at without a position.
    start: Option<i64>,
    opened_at: Instant,
    /// How often in a row the shard was started over.
    restarts: u32,
}

pub(crate) struct Readers<T> {
    process: Arc<Process>,
    subtask: Arc<SubtaskHandle>,
    feed: FeedSender<T>,
    hooks: Arc<Hooks<T>>,
    decoding: Decoding,
    open: BTreeMap<ShardKey, Reader>,
    tasks: JoinSet<Result<()>>,
}

impl<T> Readers<T> {
    pub fn new(
        process: Arc<Process>,
        subtask: Arc<SubtaskHandle>,
        feed: FeedSender<T>,
        hooks: Arc<Hooks<T>>,
        decoding: Decoding,
    ) -> Self {
        Self { process, subtask, feed, hooks, decoding, open: BTreeMap::new(), tasks: JoinSet::new() }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// With `starts_tasks` false the shards are only entered, for a last snapshot to find.
    pub fn open(&mut self, openings: Vec<Opening>, starts_tasks: bool)
    where
        T: Send + 'static,
    {
        let interval = self.process.settings.source.poll_interval;
        let count = openings.len();
        for (mut opening, place) in openings.into_iter().zip(0..) {
            opening.checkpoint.adapt_to(&self.decoding);
            let mut reader = self.enter(&opening, starts_tasks);
            if starts_tasks {
                self.feed.send(ShardNews::Opened(reader.context.session.clone())).ok();
                let task = ShardTask::new(reader.context.clone(), &opening, self.feed.clone(), self.hooks.clone());
                reader.task = Some(self.tasks.spawn(task.run(first_delay(interval, place, count))));
            }
            self.open.insert(opening.shard.key, reader);
        }
    }

    /// Begins a session.
    fn enter(&self, opening: &Opening, will_be_read: bool) -> Reader {
        let session = Arc::new(
            ShardSession::new(opening.shard.clone(), opening.generation, LogicalTime::now())
                .in_epoch(opening.checkpoint.decoding.epoch),
        );
        let state =
            ShardState::new(opening.checkpoint.clone(), will_be_read && self.process.shard_sink.get().is_some());
        self.process.shards.insert(&session, state, self.subtask.clone());
        let stream = self.process.streams.id_of(session.shard.stream());
        let context = ShardContext { process: self.process.clone(), subtask: self.subtask.clone(), stream, session };
        Reader { context, task: None, start: opening.start, opened_at: time::now(), restarts: 0 }
    }

    /// Ends `session`, and after a wait reads the shard again from its position.
    pub fn rewind(&mut self, session: &ShardSession, message: String)
    where
        T: Send + 'static,
    {
        let key = &session.shard.key;
        let Some(old) = self.open.get(key).filter(|reader| reader.context.session.opened == session.opened) else {
            return;
        };
        let Some(state) = self.process.shards.remove(session) else { return };
        old.task.iter().for_each(AbortHandle::abort);
        self.process.shard_sink.get().iter().for_each(|outlet| outlet.forget(session));

        let opening = Opening {
            shard: session.shard.clone(),
            generation: session.generation,
            checkpoint: state.checkpoint(),
            start: old.start,
        };
        let restarts = if time::now() - old.opened_at < HEALTHY_SESSION { old.restarts + 1 } else { 1 };
        let mut reader = Reader { restarts, ..self.enter(&opening, true) };
        // If the shard was fetched to its end, the trouble is over only with that end.
        let ends_at = Some(state.ledger.next_offset() + u64::from(state.ledger.is_fetched_to_end));
        reader.context.update(|fresh| {
            fresh.totals = state.totals;
            fresh.sink_error = Some(SinkError { message, ends_at });
        });
        let task = ShardTask::new(reader.context.clone(), &opening, self.feed.clone(), self.hooks.clone());
        let opened = ShardNews::Opened(reader.context.session.clone());
        let feed = self.feed.clone();
        reader.task = Some(self.tasks.spawn(async move {
            sleep(backoff::usual(restarts)).await;
            feed.send(opened).ok();
            task.run(Duration::ZERO).await
        }));
        self.open.insert(key.clone(), reader);
    }

    /// Waits until a task fails. It is safe to cancel.
    pub async fn next_error(&mut self) -> Error {
        while let Some(ended) = self.tasks.join_next().await {
            match ended {
                Ok(Err(error)) => return error,
                Err(cause) if cause.is_panic() => return Error::panicked("a task of the fetcher", cause),
                Ok(Ok(())) | Err(_) => {}
            }
        }
        std::future::pending().await
    }

    pub fn read<R>(&self, key: &ShardKey, look: impl FnOnce(&ShardState) -> R) -> Option<R> {
        self.process.shards.read(&self.open.get(key)?.context.session, look)
    }

    /// What `look` makes of each shard, in the order of their keys.
    pub fn map<R>(&self, look: impl Fn(&ShardKey, &ShardState) -> R) -> impl Iterator<Item = R> {
        let shards = &self.process.shards;
        self.open.iter().filter_map(move |(key, reader)| shards.read(&reader.context.session, |state| look(key, state)))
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
            reader.task.iter().for_each(AbortHandle::abort);
            end_shard(&reader.context, &self.feed);
        }
    }

    /// Forgets a shard whose end is stored.
    pub fn remove(&mut self, key: &ShardKey) {
        if let Some(reader) = self.open.remove(key) {
            self.process.shards.remove(&reader.context.session);
        }
    }

    pub fn stop_reading(&mut self) {
        self.tasks.abort_all();
    }

    /// Lets no further record of these shards start on its way to the sink.
    pub fn cancel(&self) {
        self.open.values().for_each(|reader| reader.context.session.cancel());
    }

    /// As `cancel`, where another process has the shards. Reading ends at once, since it takes that process's quota.
    pub fn revoke(&mut self) {
        self.tasks.abort_all();
        self.cancel();
        self.open.values().for_each(|reader| _ = reader.context.update(|state| state.is_revoked = true));
    }

    /// Ends the tasks, and gives the work of telling a shard sink that the sessions of these shards are over.
    pub async fn close(&mut self, reason: StopCause) -> CloseFuture {
        self.tasks.shutdown().await;
        let outlet = self.process.shard_sink.get().cloned();
        let sessions: Vec<_> = self.open.values().map(|reader| reader.context.session.clone()).collect();
        Box::pin(async move {
            let Some(outlet) = outlet else { return Ok(()) };
            let closing = sessions.iter().map(|session| match reason {
                StopCause::Stop => outlet.stop(session, false),
                StopCause::Handover => outlet.stop(session, true),
                StopCause::Revocation => outlet.revoke(session),
            });
            join_all(closing).await.into_iter().collect()
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StopCause {
    /// The process stops, or the subtask has reached its goal.
    Stop,
    Handover,
    Revocation,
}

pub(crate) type CloseFuture = BoxFuture<'static, Result<()>>;

impl<T> Drop for Readers<T> {
    fn drop(&mut self) {
        self.open.values().for_each(|reader| drop(self.process.shards.remove(&reader.context.session)));
    }
}
