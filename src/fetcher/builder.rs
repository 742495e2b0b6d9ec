use std::fmt;
use std::sync::Arc;

use aws_config::SdkConfig;

use super::coordinator::Flush;
use super::stamper::Hooks;
use super::{
    Deserializer, Fetcher, ShardAssigner, SnapshotSettings, SourceSettings, WatermarkAssigner, WatermarkSettings,
    WatermarkTracker,
};
use crate::model::{RawRecord, Shard, Subtask};
use crate::state::StateStore;
use crate::stream::RecordPublisher;

/// Sets up a [`Fetcher`].
#[must_use]
pub struct FetcherBuilder<T = ()> {
    pub(super) store: StateStore,
    pub(super) subtask: Subtask,
    pub(super) source: SourceSettings,
    pub(super) watermarks: WatermarkSettings,
    pub(super) snapshots: SnapshotSettings,
    pub(super) aws: Option<SdkConfig>,
    pub(crate) publishers: Vec<Arc<dyn RecordPublisher>>,
    pub(super) assigner: Option<Arc<dyn ShardAssigner>>,
    pub(super) tracker: Option<Box<dyn WatermarkTracker>>,
    pub(super) hooks: Hooks<T>,
    pub(super) until_caught_up: bool,
    pub(crate) flush: Option<Flush>,
    /// Copies of a record's data that are made before it is settled. They count against the budget.
    pub(crate) copies: usize,
    pub(crate) in_runs: bool,
}

impl Fetcher {
    /// A fetcher of records as they are, which keeps its state in `store`.
    pub fn builder(store: StateStore) -> FetcherBuilder {
        FetcherBuilder { copies: 0, ..Fetcher::typed(store, |_: RawRecord<'_>| Ok(Some(()))) }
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
            hooks: Hooks { deserializer: Box::new(deserializer), assigners: None, pointer: None },
            until_caught_up: false,
            flush: None,
            copies: 1,
            in_runs: false,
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

impl<T> fmt::Debug for FetcherBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetcherBuilder")
            .field("store", &self.store)
            .field("source", &self.source)
            .finish_non_exhaustive()
    }
}
