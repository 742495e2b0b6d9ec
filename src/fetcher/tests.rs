//! What only the crate can reach: several subtasks in one process, without a fleet.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::launcher::Launcher;
use super::*;
use crate::dmux::{Dmux, DmuxSettings, Failure, Sink};
use crate::emulator::Emulator;
use crate::memory::MemoryCost;
use crate::record::{Record, Subtask};
use crate::state::StateStore;
use crate::util::Watched;

type Calls = Arc<Watched<Vec<String>>>;

async fn until_noted(calls: &Calls, line: &str, times: usize) {
    let noted = calls.until(|lines| (lines.iter().filter(|noted| *noted == line).count() >= times).then_some(()));
    let outcome = tokio::time::timeout(Duration::from_secs(60), noted).await;
    assert!(outcome.is_ok(), "no {line:?} in {:?}", calls.read(Clone::clone));
}

struct Fixture {
    kinesis: Emulator,
    store: StateStore,
}

impl Fixture {
    async fn new(shards: usize) -> Self {
        let kinesis = Emulator::start().await.unwrap();
        kinesis.create_stream("orders", shards);
        Self { kinesis, store: StateStore::memory() }
    }

    fn put(&self, shard: usize, count: usize) {
        for _ in 0..count {
            self.kinesis.put_in_shard("orders", shard, Some(&format!("k{shard}")), &[0; 1000], None);
        }
    }

    async fn open(&self, memory_cost: MemoryCost) -> (Fetcher, Launcher) {
        let brisk = Duration::from_millis(20);
        let source =
            SourceSettings { poll_interval: brisk, max_buffer: 64 << 10, ..SourceSettings::for_stream("orders") };
        let builder = Fetcher::builder(self.store.clone()).aws(&self.kinesis.sdk_config()).source(source);
        builder.snapshots(SnapshotSettings { interval: brisk, ..Default::default() }).open(memory_cost).await.unwrap()
    }

    async fn stored_offsets(&self) -> Vec<u64> {
        self.store.load().await.unwrap().shards().map(|shard| shard.next_offset).collect()
    }
}

/// Notes each record, and answers only when it is told to.
#[derive(Clone, Default)]
struct Gated {
    calls: Calls,
    is_open: Arc<Watched<bool>>,
}

impl Sink<Record> for Gated {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.calls.update(|lines| lines.push(record.key().unwrap().into()));
        self.is_open.until(|is_open| is_open.then_some(())).await;
        Ok(())
    }
}

#[tokio::test]
async fn a_released_subtask_finishes_what_is_in_flight_while_another_goes_on_with_the_same_stage() {
    let fixture = Fixture::new(2).await;
    for shard in 0..2 {
        fixture.put(shard, 5);
    }
    let (fetcher, launcher) = fixture.open(MemoryCost::BY_KEY).await;
    let sink = Gated::default();
    let handle = fetcher.handle();
    let _stage = Dmux::new(DmuxSettings::with_size(2)).connect(fetcher, sink.clone()).unwrap();
    let owner = |shard: usize| {
        let listed = &handle.streams.listings()[0];
        let index = <dyn crate::ShardAssigner>::owner(&crate::Assigner::Hash, &listed.topology.shards()[shard], 2);
        Subtask::new(index, 2).unwrap()
    };
    let (release, released) = oneshot::channel();
    let leaving = tokio::spawn(launcher.take_over(owner(0)).await.unwrap().run(async { released.await.unwrap() }));
    let _staying = tokio::spawn(launcher.take_over(owner(1)).await.unwrap().run(std::future::pending()));
    until_noted(&sink.calls, "k0", 1).await;
    until_noted(&sink.calls, "k1", 1).await;

    release.send(Duration::from_secs(60)).unwrap();
    // The answer to this shows that the subtask has taken the release up, and waits for its delivery.
    handle.subtasks()[owner(0).index as usize].snapshot().await.unwrap();
    sink.is_open.update(|is_open| *is_open = true);
    leaving.await.unwrap().unwrap();
    until_noted(&sink.calls, "k1", 5).await;
    assert_eq!(fixture.stored_offsets().await[0], 1);
    assert_eq!(sink.calls.read(Vec::len), 6);

    let _again = tokio::spawn(launcher.take_over(owner(0)).await.unwrap().run(std::future::pending()));
    until_noted(&sink.calls, "k0", 5).await;
    assert_eq!(sink.calls.read(Vec::len), 10);
}
