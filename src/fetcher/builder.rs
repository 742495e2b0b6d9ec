use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use aws_config::SdkConfig;

use super::control::Control;
use super::discovery::Streams;
use super::goal::resolve_goal;
use super::handle::FetcherHandle;
use super::health::Health;
use super::launcher::Launcher;
use super::preflight::Preflight;
use super::settings::FetcherSettings;
use super::{
    Deserializer, Fetcher, SnapshotSettings, SourceSettings, WatermarkAssigner, WatermarkSettings, WatermarkTracker,
};
use crate::fetcher::shard::feed::Feed;
use crate::fetcher::shard::stall::{Settling, StallLimits};
use crate::fetcher::shard::timestamps::Hooks;
use crate::fetcher::subtask::assigner::ShardAssigner;
use crate::fetcher::subtask::ownership::Policy;
use crate::memory::{MemoryCost, MemoryPool};
use crate::record::{RawRecord, Shard, Subtask};
use crate::sideline::StoreSideline;
use crate::source::RecordPublisher;
use crate::source::credentials::Chain;
use crate::state::{RunIdentity, StateStore, StreamIdentity};
use crate::util::{Error, Result};

/// Sets up a [`Fetcher`].
#[must_use]
pub struct FetcherBuilder<T = ()> {
    pub(crate) store: StateStore,
    pub(crate) subtask: Subtask,
    pub(crate) source: SourceSettings,
    pub(crate) watermarks: WatermarkSettings,
    snapshots: SnapshotSettings,
    aws: Option<SdkConfig>,
    pub(crate) publishers: Vec<Arc<dyn RecordPublisher>>,
    assigner: Option<Arc<dyn ShardAssigner>>,
    tracker: Option<Box<dyn WatermarkTracker>>,
    hooks: Hooks<T>,
    until_caught_up: bool,
    pub(crate) memory_cost: MemoryCost,
    pub(crate) settling: Settling,
    /// Its streams are filled in once they are listed.
    pub(crate) identity: RunIdentity,
    /// It may run any index of `subtask`'s parallelism.
    pub(crate) is_member: bool,
    /// A job makes it beforehand, for its sink.
    pub(crate) control: Control,
}

impl Fetcher {
    /// A fetcher of records as they are, which keeps its state in `store`.
    pub fn builder(store: StateStore) -> FetcherBuilder {
        FetcherBuilder { memory_cost: MemoryCost::BY_KEY, ..Fetcher::typed(store, |_: RawRecord<'_>| Ok(Some(()))) }
    }

    /// A fetcher whose records also carry the value that `deserializer` makes of them.
    ///
    /// The byte budget takes a value to be as large as its record's data.
    pub fn typed<T>(store: StateStore, deserializer: impl Deserializer<T>) -> FetcherBuilder<T> {
        FetcherBuilder {
            store,
            subtask: Subtask::default(),
            source: SourceSettings::default(),
            watermarks: WatermarkSettings::default(),
            snapshots: SnapshotSettings::default(),
            aws: None,
            publishers: Vec::new(),
            assigner: None,
            tracker: None,
            hooks: Hooks { deserializer: Box::new(deserializer), assigners: None, pointer: None, filter: None },
            until_caught_up: false,
            identity: RunIdentity::default(),
            is_member: false,
            settling: Settling::default(),
            control: Control::default(),
            memory_cost: MemoryCost::BY_KEY.with_value::<T>(),
        }
    }
}

impl<T> FetcherBuilder<T> {
    /// Which of the job's subtasks this is. The default is the only one.
    pub fn subtask(self, subtask: Subtask) -> Self {
        Self { subtask, ..self }
    }

    /// What to read, and how.
    pub fn source(self, source: SourceSettings) -> Self {
        Self { source, ..self }
    }

    /// How event time is found and moves.
    pub fn watermarks(self, watermarks: WatermarkSettings) -> Self {
        Self { watermarks, ..self }
    }

    /// How often snapshots are stored.
    pub fn snapshots(self, snapshots: SnapshotSettings) -> Self {
        Self { snapshots, ..self }
    }

    /// The region, credentials and endpoint for the streams. The default is the standard AWS chain.
    pub fn aws(self, config: &SdkConfig) -> Self {
        Self { aws: Some(config.clone()), ..self }
    }

    /// Adds a stream of your own, beside those in the source settings.
    pub fn publisher(mut self, publisher: impl RecordPublisher) -> Self {
        self.publishers.push(Arc::new(publisher));
        self
    }

    /// Replaces the assigner that the source settings name.
    pub fn shard_assigner(self, assigner: impl ShardAssigner) -> Self {
        Self { assigner: Some(Arc::new(assigner)), ..self }
    }

    /// Replaces `watermarks.timestamp` with an assigner that `for_shard` makes for each shard.
    pub fn watermark_assigner<A: WatermarkAssigner<T>>(
        mut self,
        for_shard: impl Fn(&Shard) -> A + Send + Sync + 'static,
    ) -> Self {
        self.hooks.assigners = Some(Box::new(move |shard| Box::new(for_shard(shard))));
        self
    }

    /// Aligns subtasks through `tracker` instead of the state store.
    pub fn watermark_tracker(self, tracker: impl WatermarkTracker) -> Self {
        Self { tracker: Some(Box::new(tracker)), ..self }
    }

    /// Stops once each owned shard has ended or is settled up to the time of the start.
    pub fn until_caught_up(self, until_caught_up: bool) -> Self {
        Self { until_caught_up, ..self }
    }
}

impl<T: Send + Sync + 'static> FetcherBuilder<T> {
    /// Lists the streams, takes the subtask's index over, restores, and starts to read.
    pub async fn start(self) -> Result<Fetcher<T>> {
        let subtask = self.subtask;
        let memory_cost = self.memory_cost;
        let (fetcher, launcher) = self.open(memory_cost).await?;
        launcher.run_fixed(subtask).await?;
        Ok(fetcher)
    }

    /// For a member of a fleet, in place of [`subtask`](Self::subtask).
    pub(crate) fn member(self, parallelism: u32) -> Result<Self> {
        Ok(Self { subtask: Subtask::new(0, parallelism)?, is_member: true, ..self })
    }

    /// Lists the streams and sets up what a process's subtasks share. None runs yet.
    ///
    /// `memory_cost` says what the consumer makes of a record.
    pub(crate) async fn open(mut self, memory_cost: MemoryCost) -> Result<(Fetcher<T>, Launcher<T>)> {
        self.hooks.pointer = self.watermarks.check()?;
        self.snapshots.check()?;
        let publishers = self.all_publishers().await?;
        self.hooks.filter = self.source.filter_for(publishers.iter().map(|publisher| publisher.stream()))?;
        let streams = Arc::new(Streams::open(publishers).await?);
        let now = streams.clock.now();
        let listings = streams.listings();
        self.identity.streams =
            listings.iter().map(|listed| StreamIdentity::new(&listed.stream, listed.arn.as_deref())).collect();
        let health = Arc::new(Health::default());
        let preflight = Preflight { store: &self.store, source: &self.source, health: &health };
        preflight.admit(&self.identity, &listings).await?;
        let Subtask { index, parallelism } = self.subtask;
        let indexes = if self.is_member { 0..parallelism } else { index..index + 1 };
        let goal = resolve_goal(&self.store, &self.source, self.until_caught_up, indexes, parallelism, now).await?;
        let policy = Policy {
            assigner: self.assigner.unwrap_or_else(|| Arc::new(self.source.assigner)),
            lineage: self.source.lineage,
            on_data_loss: self.source.on_data_loss,
            goal,
        };
        let handle = FetcherHandle {
            store: self.store.clone(),
            control: self.control,
            streams,
            health,
            pool: MemoryPool::new(self.source.max_buffer),
            table: Arc::default(),
            subtasks: Arc::default(),
        };
        let settings = FetcherSettings {
            stall_limits: StallLimits::new(self.settling, self.source.poll_interval, self.snapshots.interval),
            source: self.source,
            watermarks: self.watermarks,
            snapshots: self.snapshots,
            memory_cost,
        };
        let (sender, feed) = Feed::new();
        let fetcher = Fetcher { handle, memory_cost, passive_sideline: StoreSideline::passive(self.store), feed };
        let launcher = Launcher::new(&fetcher, sender, settings, self.identity, policy, self.hooks, self.tracker);
        Ok((fetcher, launcher))
    }

    async fn all_publishers(&mut self) -> Result<Vec<Arc<dyn RecordPublisher>>> {
        let mut publishers = std::mem::take(&mut self.publishers);
        if !self.source.check()?.is_empty() {
            let aws = match self.aws.take() {
                Some(aws) => aws,
                None => Chain::default().load().await?,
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

impl<T> fmt::Debug for FetcherBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetcherBuilder")
            .field("store", &self.store)
            .field("source", &self.source)
            .finish_non_exhaustive()
    }
}
