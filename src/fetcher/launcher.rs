//! Starts subtasks in a process. The order of a start: list, claim, restore, decide where each stream starts, then read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::WatermarkTracker;
use super::control::Phase;
use super::handle::FetcherHandle;
use super::preflight::propose_start;
use super::settings::FetcherSettings;
use super::source::Fetcher;
use crate::fetcher::shard::consumer::ShardConsumer;
use crate::fetcher::shard::context::ShardServices;
use crate::fetcher::shard::feed::FeedSender;
use crate::fetcher::shard::timestamps::Hooks;
use crate::fetcher::subtask::coordinator::Coordinator;
use crate::fetcher::subtask::cycle::StoreHealth;
use crate::fetcher::subtask::destination::DestinationPositions;
use crate::fetcher::subtask::handle::{SubtaskHandle, SubtaskRegistry};
use crate::fetcher::subtask::ownership::{Ownership, Policy, View};
use crate::fetcher::subtask::peer_poller::PeerPoller;
use crate::fetcher::subtask::readers::Readers;
use crate::fetcher::subtask::reset_watch::watch_for_reset;
use crate::fetcher::subtask::snapshotter::{SnapshotTarget, Snapshotter};
use crate::fetcher::subtask::tracker::{SharedTracker, share, through_store, track};
use crate::fetcher::subtask::watermark_emitter::WatermarkEmitter;
use crate::record::{Snapshot, StreamStart, Subtask};
use crate::sideline::StoreSideline;
use crate::source::Listed;
use crate::state::{Generation, Loader, Members, RunIdentity, StateStore, Writer};
use crate::util::{Result, retry_briefly, time};

/// While it exists the streams are listed. Dropping it closes the process, so it must outlive its subtasks.
pub(crate) struct Launcher<T = ()> {
    pub store: StateStore,
    /// Each part that reads the store takes a sibling of it.
    pub loader: Loader,
    pub services: Arc<ShardServices>,
    pub subtasks: Arc<SubtaskRegistry>,
    /// None with a keyed sink. It is set before a subtask starts.
    pub consumer: Option<Arc<dyn ShardConsumer>>,
    /// Set likewise, with a sink that keeps the positions itself.
    pub destination: Option<Arc<dyn DestinationPositions>>,
    identity: RunIdentity,
    passive_sideline: StoreSideline,
    policy: Policy,
    hooks: Arc<Hooks<T>>,
    feed: FeedSender<T>,
    tracker: Option<SharedTracker>,
    /// In a bounded run, the shards that every subtask of the process must read, whenever it starts.
    first_listings: Option<Vec<Arc<Listed>>>,
    _discovery: JoinSet<()>,
}

/// A subtask that has restored, and reads once it is run.
pub(crate) struct Launched<T = ()> {
    coordinator: Coordinator<T>,
    pub handle: Arc<SubtaskHandle>,
    subtasks: Arc<SubtaskRegistry>,
    /// Exchanges progress with the other subtasks. None without `watermarks.max_lookahead`.
    alignment: Option<BoxFuture<'static, Result<()>>>,
}

impl<T: Send + 'static> Launcher<T> {
    pub(super) fn new(
        fetcher: &Fetcher<T>,
        feed: FeedSender<T>,
        settings: FetcherSettings,
        identity: RunIdentity,
        policy: Policy,
        hooks: Hooks<T>,
        tracker: Option<Box<dyn WatermarkTracker>>,
    ) -> Self {
        let FetcherHandle { store, control, streams, health, pool, table, subtasks } = fetcher.handle.clone();
        let mut discovery = JoinSet::new();
        for stream in streams.ids() {
            let interval = settings.source.discovery_interval;
            let (streams, health, stop) = (streams.clone(), health.clone(), control.clone());
            let discover = async move {
                tokio::select! {
                    biased;
                    () = stop.reached(Phase::Stopping) => Ok(()),
                    error = streams.discover(stream, interval, &health) => Err(error),
                }
            };
            discovery.spawn(control.supervise("discovery", discover));
        }
        let goal = policy.goal;
        Self {
            first_listings: goal.caught_up_at.is_some().then(|| streams.listings()),
            loader: Loader::new(&store),
            store,
            services: Arc::new(ShardServices {
                settings: settings.into(),
                goal,
                streams,
                pool,
                table,
                control,
                health,
            }),
            subtasks,
            consumer: None,
            destination: None,
            identity,
            passive_sideline: fetcher.passive_sideline.clone(),
            policy,
            hooks: Arc::new(hooks),
            feed,
            tracker: tracker.map(share),
            _discovery: discovery,
        }
    }

    /// Takes `subtask` over, and runs it as the only one of the process.
    pub async fn run_fixed(self, subtask: Subtask) -> Result<()> {
        let launched = self.take_over(subtask).await?;
        let run = self.services.control.supervise("the fetcher", launched.run(std::future::pending()));
        tokio::spawn(async move {
            run.await;
            // Only at its goal does a subtask end while its process runs.
            self.services.control.stop_at_goal();
            drop(self);
        });
        Ok(())
    }

    /// Claims the index of `subtask`, whoever has it, and restores.
    pub async fn take_over(&self, subtask: Subtask) -> Result<Launched<T>> {
        self.prepare().await?;
        let me = self.first_snapshot(subtask);
        let (writer, claim) = retry_briefly(|| Writer::claim(&self.store, me.clone(), Members::Spare)).await?;
        self.restore(writer, claim).await
    }

    /// Claims the index of `subtask` unless anybody has written since `previous`, and restores.
    pub async fn take_after(&self, subtask: Subtask, previous: Option<&Snapshot>) -> Result<Option<Launched<T>>> {
        match Writer::claim_after(&self.store, self.first_snapshot(subtask), previous).await? {
            Some((writer, claim)) => self.restore(writer, claim).await.map(Some),
            None => Ok(None),
        }
    }

    /// Comes before the first claim.
    pub async fn prepare(&self) -> Result<()> {
        retry_briefly(|| self.passive_sideline.reload()).await?;
        let steps = self.services.settings.source.decode_names();
        retry_briefly(|| self.store.begin_decoding(&steps)).await
    }

    pub fn assigner(&self) -> &str {
        self.policy.assigner.name()
    }

    fn first_snapshot(&self, subtask: Subtask) -> Snapshot {
        Snapshot {
            assigner: self.assigner().into(),
            member: self.subtasks.member.get().cloned(),
            interval_ms: time::millis(self.services.settings.snapshots.interval),
            stopped: false,
            ..Snapshot::empty(subtask, self.services.streams.clock.now())
        }
    }

    async fn restore(&self, mut writer: Writer, mut claim: Snapshot) -> Result<Launched<T>> {
        let ShardServices { settings, streams, control, health, .. } = &*self.services;
        let listings = self.first_listings.clone().unwrap_or_else(|| streams.listings());
        let asked = streams.clock.for_rules();
        let load = || async {
            let mut loader = self.loader.sibling();
            loader.load().await.map(|state| (loader, state))
        };
        let (loader, state) = retry_briefly(load).await?;
        // The sink may have been switched since this process began. A switch that comes after this look fences the claim.
        let mut admitted = retry_briefly(|| self.store.check_job(&self.identity)).await;
        if admitted.is_ok()
            && claim.member.is_none()
            && state.latest.values().any(|peer| peer.running_member().is_some())
        {
            admitted = retry_briefly(|| self.store.refuse_live_members()).await;
        }
        if let Err(refusal) = admitted {
            writer.save(Snapshot { stopped: true, ..claim }).await.ok();
            return Err(refusal);
        }
        if claim.generation != state.generation() {
            claim.generation = state.generation();
            claim.watermark = None;
            claim.abandoned_at = None;
            claim.shards.clear();
        }
        let mut starts = Vec::new();
        for listed in &listings {
            starts.push(self.get_or_create_start(&state.origin, listed).await?);
        }

        let steps = settings.source.decode_names();
        let decoding =
            retry_briefly(|| self.store.get_or_create_decoding(&steps, state.decoding.clone().unwrap_or_default()))
                .await?;

        if let Some(destination) = &self.destination {
            retry_briefly(|| destination.prepare(&state, &listings, &starts)).await?;
        }

        let (sender, messages) = mpsc::unbounded_channel();
        let handle = Arc::new(SubtaskHandle::new(&claim, sender));
        let view = View { state, asked, store_health: StoreHealth::SinceStart(Duration::ZERO), destination: None };
        let target =
            SnapshotTarget { store: self.store.clone(), clock: streams.clock.clone(), consumer: self.consumer.clone() };
        let interval = settings.snapshots.interval;
        let mut coordinator = Coordinator {
            is_in_fleet: claim.member.is_some(),
            ownership: Ownership::new(self.policy.clone(), claim, &listings, starts, view)?,
            readers: Readers::new(
                self.services.clone(),
                handle.clone(),
                self.feed.clone(),
                self.hooks.clone(),
                self.consumer.clone(),
                decoding,
            ),
            snapshotter: Snapshotter::new(
                target,
                writer,
                &settings.snapshots,
                handle.clone(),
                control.clone(),
                health.clone(),
            ),
            peer_poller: PeerPoller::new(loader, handle.generation, interval, streams.clock.clone(), health.clone()),
            watermark_emitter: WatermarkEmitter::new(settings.clone(), control.clone(), handle.clone()),
            settings: settings.clone(),
            goal: self.policy.goal,
            streams: streams.clone(),
            store: self.store.clone(),
            control: control.clone(),
            health: health.clone(),
            is_reading: true,
            reached: None,
            abandoned_at: None,
            waiting_since: BTreeMap::new(),
            messages,
            listings,
        };
        // A destination that is down must not end the run, so the coordinator asks for its positions.
        coordinator.ownership.awaits_destination = self.destination.is_some();
        coordinator.peer_poller.destination = self.destination.clone();
        let alignment = self.alignment_of(handle.clone());
        Ok(Launched { coordinator, handle, subtasks: self.subtasks.clone(), alignment })
    }

    fn alignment_of(&self, subtask: Arc<SubtaskHandle>) -> Option<BoxFuture<'static, Result<()>>> {
        let ShardServices { settings, streams, .. } = &*self.services;
        settings.watermarks.max_lookahead?;
        Some(Box::pin(match &self.tracker {
            Some(given) => track(given.clone(), settings.watermarks.interval, subtask),
            None => {
                let tracker = through_store(self.loader.sibling(), streams.clock.clone());
                track(tracker, settings.snapshots.interval / 2, subtask)
            }
        }))
    }

    async fn get_or_create_start(&self, origin: &Generation, listed: &Listed) -> Result<StreamStart> {
        let proposal = propose_start(self.services.settings.source.from, listed)?.start;
        let start = retry_briefly(|| self.store.get_or_create_start(origin, &proposal)).await?;
        if let Some(fixed) = &start.from
            && start.from != proposal.from
        {
            let from = self.services.settings.source.from;
            let began = format!("this job began stream {:?} from {}", start.stream, fixed.escape_debug());
            tracing::warn!(
                "source.from is {from}, but {began} and goes on from its snapshots; `shardmux state reset` moves it"
            );
        }
        Ok(start)
    }
}

impl<T> Drop for Launcher<T> {
    fn drop(&mut self) {
        self.services.control.advance_to(Phase::Closed);
    }
}

impl<T: Send + 'static> Launched<T> {
    /// Enters the subtask among those of the process at once. The future is [`Coordinator::run`].
    pub fn run<R: Future<Output = Duration>>(self, release: R) -> impl Future<Output = Result<()>> + use<T, R> {
        let Self { coordinator, handle, subtasks, alignment } = self;
        coordinator.control.set_generation(handle.generation);
        subtasks.running.lock().insert(handle.subtask.index, handle.clone());
        let span = tracing::info_span!("subtask", subtask = handle.subtask.index);
        let run = async move {
            let mut side_tasks = JoinSet::new();
            side_tasks.spawn(watch_for_reset(coordinator.store.clone(), handle.clone()));
            if let Some(alignment) = alignment {
                side_tasks.spawn(coordinator.control.supervise("alignment", alignment));
            }
            let outcome = coordinator.run(release).await;
            subtasks.running.lock().remove(&handle.subtask.index);
            outcome
        };
        run.instrument(span)
    }
}
