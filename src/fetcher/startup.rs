//! The order of a start: list, claim, restore, fix where each stream starts, and only then read.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::clock::Clock;
use super::coordinator::{Coordinator, Parts, Spawn};
use super::discovery::{self, Stream};
use super::event_time::Timeline;
use super::plan::Plan;
use super::shard_task::ShardTask;
use super::shared::{Phase, Shared};
use super::tracker::{self, StoreTracker};
use super::unpacker::Pricing;
use super::{Fetcher, FetcherBuilder, FetcherHandle};
use crate::model::time::{self, Moment};
use crate::model::{Error, ErrorKind, Generation, Result, Snapshot, StartFrom, StreamStart, backoff};
use crate::state::{Loader, StateStore, Writer};
use crate::stream::{Listing, RecordPublisher};

/// A store that fails at the start is more likely mistyped than down.
const STORE_PATIENCE: Duration = Duration::from_secs(3);
/// The service's clock is read to the second, and a record takes a moment to arrive.
const GOAL_SLACK_MS: i64 = 1500;

impl<T: Send + Sync + 'static> FetcherBuilder<T> {
    /// Lists the streams, takes the subtask's index over, restores, and starts to read.
    pub async fn start(mut self) -> Result<Fetcher<T>> {
        self.hooks.pointer = self.watermarks.check()?;
        self.snapshots.check()?;
        let publishers = self.all_publishers().await?;
        let (asked, listings) = (Moment::now(), discovery::first_listings(&publishers).await?);
        let clock = Clock::new(listings.iter().map(|listing| listing.time).max().unwrap_or_default());
        let goal = self.until_caught_up.then(|| clock.now() + GOAL_SLACK_MS);
        let propose = |(publisher, listing): (&Arc<dyn RecordPublisher>, &Listing)| {
            let start = listing.oldest_start(publisher.stream()).moved_to(self.source.from, &listing.shards);
            start.map(|start| StreamStart { from: Some(self.source.from.to_string()), ..start })
        };
        let proposals = publishers.iter().zip(&listings).map(propose).collect::<Result<Vec<_>, _>>();
        let proposals = proposals.map_err(|problem| Error::setting("source.from", problem))?;

        let assigner = self.assigner.unwrap_or_else(|| Arc::new(self.source.assigner));
        let me = Snapshot {
            assigner: assigner.name().into(),
            interval_ms: time::millis(self.snapshots.interval),
            stopped: false,
            ..Snapshot::empty(self.subtask, clock.now())
        };
        let store = &self.store;
        let (writer, mut claim) = patiently(|| Writer::claim(store, me.clone())).await?;
        let (loader, view) = patiently(|| async {
            let mut loader = Loader::new(store);
            loader.load().await.map(|view| (loader, view))
        })
        .await?;
        if claim.generation != view.generation() {
            (claim.generation, claim.watermark, claim.shards) = (view.generation(), None, Vec::new());
        }
        let mut streams = Vec::new();
        for ((publisher, listing), proposal) in publishers.into_iter().zip(listings).zip(proposals) {
            let start = fix_start(store, &view.origin, &proposal, self.source.from).await?;
            streams.push(((Arc::new(Stream { publisher, relist: Notify::new() }), asked, listing), start));
        }

        let shared = Arc::new(Shared::new(&claim, self.source, self.watermarks, self.store, clock, goal));
        let (mut tasks, (listed, listings)) = (JoinSet::new(), mpsc::channel(1));
        for ((stream, ..), _) in &streams {
            tasks.spawn(discovery::discover(stream.clone(), shared.clone(), listed.clone()));
        }
        if shared.watermarks.max_lookahead.is_some() {
            let (tracker, period) = match self.tracker {
                Some(tracker) => (tracker, shared.watermarks.interval),
                None => (
                    Box::new(StoreTracker { loader: Loader::new(&shared.store), shared: shared.clone() }) as _,
                    self.snapshots.interval / 2,
                ),
            };
            tasks.spawn(tracker::track(tracker, shared.clone(), period));
        }
        let (pages, prepared) = mpsc::unbounded_channel();
        let (hooks, pricing) = (
            Arc::new(self.hooks),
            Pricing { copies: self.copies, value_bytes: 3 * size_of::<T>(), in_runs: self.in_runs },
        );
        let for_tasks = shared.clone();
        let spawn: Spawn = Box::new(move |tasks, begin, delay| {
            tasks.spawn(ShardTask::new(for_tasks.clone(), begin, hooks.clone(), pricing, pages.clone()).run(delay))
        });
        let timeline = Timeline::new(self.subtask, claim.watermark);
        let plan = Plan::new(shared.clone(), claim, assigner, view, streams)?;
        let (requester, requests) = mpsc::unbounded_channel();
        let parts = Parts {
            shared: shared.clone(),
            plan,
            timeline,
            settings: self.snapshots,
            flush: self.flush,
            spawn,
            tasks,
            listings,
            requests,
        };
        let coordinator = tokio::spawn(Coordinator::new(parts, writer, loader).run());
        let handle = FetcherHandle { shared: shared.clone(), requests: requester };
        tokio::spawn(async move {
            if let Err(error) = coordinator.await.unwrap_or_else(|cause| Err(Error::panicked("the fetcher", cause))) {
                shared.fail(error);
            }
            shared.advance_to(Phase::Closed);
        });
        Ok(Fetcher::new(handle, prepared))
    }

    async fn all_publishers(&mut self) -> Result<Vec<Arc<dyn RecordPublisher>>> {
        let mut publishers = std::mem::take(&mut self.publishers);
        if !self.source.check()?.is_empty() {
            let aws = match self.aws.take() {
                Some(aws) => aws,
                None => aws_config::load_from_env().await,
            };
            publishers.extend(self.source.publishers(&aws).await?);
        }
        let names: BTreeSet<_> = publishers.iter().map(|publisher| publisher.stream()).collect();
        match names.len() {
            0 => Err(Error::setting("source.streams", "names no stream; set it, or pass --stream")),
            distinct if distinct < publishers.len() => {
                Err(Error::setting("source.streams", "two streams have the same name"))
            }
            _ => Ok(publishers),
        }
    }
}

async fn fix_start(
    store: &StateStore,
    origin: &Generation,
    proposal: &StreamStart,
    from: StartFrom,
) -> Result<StreamStart> {
    let start = patiently(|| store.fix_start(origin, proposal)).await?;
    if let Some(fixed) = start.from.as_ref().filter(|fixed| **fixed != from.to_string()) {
        let problem = format!(
            "source.from is {from}, but this job began stream {:?} from {}",
            start.stream,
            fixed.escape_debug()
        );
        tracing::warn!("{problem} and goes on from its snapshots; `shardmux state reset` moves it");
    }
    Ok(start)
}

async fn patiently<R, F: Future<Output = Result<R>>>(call: impl Fn() -> F) -> Result<R> {
    let (began, mut failures) = (Instant::now(), 0);
    loop {
        match call().await {
            Err(error) if error.kind() == ErrorKind::Store && began.elapsed() < STORE_PATIENCE => {
                failures += 1;
                sleep(backoff::delay(backoff::FIRST, STORE_PATIENCE / 4, failures)).await;
            }
            outcome => return outcome,
        }
    }
}
