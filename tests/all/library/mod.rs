mod archive;
mod claims;
mod codec;
mod costs;
mod delivery;
mod dmux;
mod event_time;
mod fetcher;
mod fleet;
mod formats;
mod handovers;
mod jobs;
mod payloads;
mod reading;
mod replays;
mod retention;
mod settling;
mod shard_sinks;
mod sideline;
mod state;
mod transactions;

use shardmux::dmux::{Dmux, DmuxHandle, DmuxSettings};
use shardmux::{Fetcher, FetcherBuilder, JobBuilder, SnapshotSettings, SourceSettings, Subtask, WatermarkSettings};

use crate::support::memory::{Collector, MemoryStorage, MemoryStream};
use crate::support::ms;

/// A job on virtual time.
#[derive(Clone)]
struct Job {
    stream: MemoryStream,
    storage: MemoryStorage,
    sink: Collector,
    source: SourceSettings,
    watermarks: WatermarkSettings,
    snapshots: SnapshotSettings,
    dmux: DmuxSettings,
}

impl Job {
    fn new(shards: u64) -> Self {
        let (mut source, mut snapshots) = (SourceSettings::default(), SnapshotSettings::default());
        (source.discovery_interval, snapshots.interval) = (ms(1000), ms(1000));
        let (stream, storage, sink) = (MemoryStream::new(shards), MemoryStorage::default(), Collector::default());
        Self {
            stream,
            storage,
            sink,
            source,
            watermarks: WatermarkSettings::default(),
            snapshots,
            dmux: DmuxSettings::with_size(4),
        }
    }

    fn configure<T>(&self, builder: FetcherBuilder<T>, index: u32, parallelism: u32) -> FetcherBuilder<T> {
        let builder = builder.publisher(self.stream.clone()).subtask(Subtask::new(index, parallelism).unwrap());
        builder.source(self.source.clone()).watermarks(self.watermarks.clone()).snapshots(self.snapshots.clone())
    }

    fn fetcher(&self, index: u32, parallelism: u32) -> FetcherBuilder {
        self.configure(Fetcher::builder(self.storage.store()), index, parallelism)
    }

    /// The same job through the public builder. It still lacks its sink.
    fn builder(&self, index: u32, parallelism: u32) -> JobBuilder {
        let job = self.clone();
        let builder = shardmux::Job::builder().state_store(self.storage.store());
        let builder = builder.set("subtask.index", index).set("subtask.parallelism", parallelism);
        builder.fetcher(move |fetcher| job.configure(fetcher, index, parallelism))
    }

    async fn stored_offsets(&self) -> Vec<u64> {
        let state = self.storage.store().load().await.unwrap();
        state.shards().map(|shard| serde_json::to_value(shard).unwrap()["next_offset"].as_u64().unwrap()).collect()
    }

    fn sideline(&self) -> shardmux::StoreSideline {
        shardmux::StoreSideline::new(self.storage.store(), &self.dmux.sideline.clone().unwrap_or_default())
    }

    async fn connect<T: Send + Sync + 'static>(&self, fetcher: FetcherBuilder<T>) -> shardmux::Result<DmuxHandle> {
        let (dmux, fetcher) = (Dmux::new(self.dmux.clone()), fetcher.start().await?);
        match self.dmux.sideline {
            Some(_) => dmux.connect_with_sideline(fetcher, self.sink.clone(), self.sideline()),
            None => dmux.connect(fetcher, self.sink.clone()),
        }
    }

    async fn run(&self, index: u32, parallelism: u32) -> DmuxHandle {
        self.connect(self.fetcher(index, parallelism)).await.unwrap()
    }

    async fn catch_up(&self, parallelism: u32) -> shardmux::Result<()> {
        let run =
            async |index| self.connect(self.fetcher(index, parallelism).until_caught_up(true)).await?.join().await;
        let all = futures_util::future::try_join_all((0..parallelism).map(run));
        tokio::time::timeout(ms(3_600_000), all).await.expect("the job stalled").map(drop)
    }

    #[track_caller]
    fn assert_once_in_order(&self) {
        self.stream.written().assert_once_in_order(&self.sink.taken());
    }
}
