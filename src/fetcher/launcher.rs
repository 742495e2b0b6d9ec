//! Starts subtasks in a process. The order of a start: list, claim, restore, fix where each stream starts, then read.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::WatermarkTracker;
use super::control::Phase;
use super::preflight::{propose_start, retry_briefly};
use super::process::Process;
use crate::fetcher::shard::feed::FeedSender;
use crate::fetcher::shard::timestamps::Hooks;
use crate::fetcher::subtask::coordinator::Coordinator;
use crate::fetcher::subtask::cycle::StoreHealth;
use crate::fetcher::subtask::handle::SubtaskHandle;
use crate::fetcher::subtask::ownership::{Ownership, Policy, View};
use crate::fetcher::subtask::peer_poller::PeerPoller;
use crate::fetcher::subtask::readers::Readers;
use crate::fetcher::subtask::reset_watch::watch_for_reset;
use crate::fetcher::subtask::snapshotter::Snapshotter;
use crate::fetcher::subtask::tracker::{SharedTracker, share, track};
use crate::fetcher::subtask::watermark_emitter::WatermarkEmitter;
use crate::record::{Snapshot, StreamStart, Subtask};
use crate::source::Listed;
use crate::state::{Generation, Members, Writer};
use crate::util::{Result, time};

/// While it exists the streams are listed. Dropping it closes the process, so it must outlive its subtasks.
pub(crate) struct Launcher<T = ()> {
    pub process: Arc<Process>,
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
    tracker: Option<SharedTracker>,
}

impl<T: Send + 'static> Launcher<T> {
    pub(super) fn new(
        process: Arc<Process>,
        policy: Policy,
        hooks: Hooks<T>,
        feed: FeedSender<T>,
        tracker: Option<Box<dyn WatermarkTracker>>,
    ) -> Self {
        let mut discovery = JoinSet::new();
        for stream in process.streams.ids() {
            let lister = process.clone();
            let discover = async move {
                let interval = lister.settings.source.discovery_interval;
                tokio::select! {
                    biased;
                    () = lister.control.reached(Phase::Stopping) => Ok(()),
                    error = lister.streams.discover(stream, interval, &lister.health) => Err(error),
                }
            };
            discovery.spawn(process.control.supervise("discovery", discover));
        }
        Self {
            first_listings: policy.is_bounded.then(|| process.streams.listings()),
            process,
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
        let run = self.process.control.supervise("the fetcher", launched.run(std::future::pending()));
        tokio::spawn(async move {
            run.await;
            drop(self);
        });
        Ok(())
    }

    /// Claims the index of `subtask`, whoever has it, and restores.
    pub async fn take_over(&self, subtask: Subtask) -> Result<Launched<T>> {
        self.prepare().await?;
        let me = self.first_snapshot(subtask);
        let (writer, claim) = retry_briefly(|| Writer::claim(&self.process.store, me.clone(), Members::Spare)).await?;
        self.restore(writer, claim).await
    }

    /// Claims the index of `subtask` unless anybody has written since `previous`, and restores.
    pub async fn take_after(&self, subtask: Subtask, previous: Option<&Snapshot>) -> Result<Option<Launched<T>>> {
        match Writer::claim_after(&self.process.store, self.first_snapshot(subtask), previous).await? {
            Some((writer, claim)) => self.restore(writer, claim).await.map(Some),
            None => Ok(None),
        }
    }

    /// Comes before the first claim.
    pub async fn prepare(&self) -> Result<()> {
        retry_briefly(|| self.process.passive_sideline.reload()).await?;
        let steps = self.process.settings.source.decode_names();
        retry_briefly(|| self.process.store.begin_decoding(&steps)).await
    }

    pub fn assigner(&self) -> &str {
        self.policy.assigner.name()
    }

    fn first_snapshot(&self, subtask: Subtask) -> Snapshot {
        Snapshot {
            assigner: self.assigner().into(),
            member: self.process.member.get().cloned(),
            interval_ms: time::millis(self.process.settings.snapshots.interval),
            stopped: false,
            ..Snapshot::empty(subtask, self.process.streams.clock.now())
        }
    }

    async fn restore(&self, mut writer: Writer, mut claim: Snapshot) -> Result<Launched<T>> {
        let process = &self.process;
        let listings = self.first_listings.clone().unwrap_or_else(|| process.streams.listings());
        let asked = process.streams.clock.for_rules();
        let load = || async {
            let mut loader = process.loader.sibling();
            loader.load().await.map(|state| (loader, state))
        };
        let (loader, state) = retry_briefly(load).await?;
        // The sink may have been switched since this process began. A switch that comes after this look fences the claim.
        let mut admitted = retry_briefly(|| process.store.check_job(&process.settings.identity)).await;
        if admitted.is_ok()
            && claim.member.is_none()
            && state.latest.values().any(|peer| peer.running_member().is_some())
        {
            admitted = retry_briefly(|| process.store.refuse_live_members()).await;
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

        let steps = process.settings.source.decode_names();
        let decoding =
            retry_briefly(|| process.store.get_or_create_decoding(&steps, state.decoding.clone().unwrap_or_default()))
                .await?;

        let (sender, messages) = mpsc::unbounded_channel();
        let handle = Arc::new(SubtaskHandle::new(&claim, sender));
        let view = View { state, asked, store_health: StoreHealth::SinceStart(Duration::ZERO) };
        let coordinator = Coordinator {
            ownership: Ownership::new(self.policy.clone(), claim, &listings, starts, view)?,
            readers: Readers::new(process.clone(), handle.clone(), self.feed.clone(), self.hooks.clone(), decoding),
            snapshotter: Snapshotter::new(process.clone(), handle.clone(), writer),
            peer_poller: PeerPoller::new(process.clone(), handle.generation, loader),
            watermark_emitter: WatermarkEmitter::new(process.clone(), handle.clone()),
            process: process.clone(),
            is_reading: true,
            reached: None,
            abandoned_at: None,
            messages,
            listings,
        };
        Ok(Launched { coordinator, handle, tracker: self.tracker.clone() })
    }

    async fn get_or_create_start(&self, origin: &Generation, listed: &Listed) -> Result<StreamStart> {
        let proposal = propose_start(self.process.settings.source.from, listed)?.start;
        let start = retry_briefly(|| self.process.store.get_or_create_start(origin, &proposal)).await?;
        if let Some(fixed) = start.from.as_ref().filter(|_| start.from != proposal.from) {
            let from = self.process.settings.source.from;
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
        self.process.control.advance_to(Phase::Closed);
    }
}

impl<T: Send + 'static> Launched<T> {
    /// Enters the subtask among those of the process at once. The future is [`Coordinator::run`].
    pub fn run<R: Future<Output = Duration>>(self, release: R) -> impl Future<Output = Result<()>> + use<T, R> {
        let Self { coordinator, handle, tracker } = self;
        let process = coordinator.process.clone();
        process.generation.store(handle.generation, std::sync::atomic::Ordering::Relaxed);
        process.subtasks.lock().insert(handle.subtask.index, handle.clone());
        async move {
            let mut side_tasks = JoinSet::new();
            side_tasks.spawn(watch_for_reset(process.store.clone(), handle.clone()));
            if process.settings.watermarks.max_lookahead.is_some() {
                side_tasks
                    .spawn(process.control.supervise("alignment", track(tracker, process.clone(), handle.clone())));
            }
            let outcome = coordinator.run(release).await;
            process.subtasks.lock().remove(&handle.subtask.index);
            outcome
        }
    }
}
