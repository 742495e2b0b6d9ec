//! What only the crate can reach: shard sinks, and several subtasks in one process.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::launcher::Launcher;
use super::*;
use crate::dmux::{Dmux, DmuxHandle, DmuxSettings, Failure, Sink};
use crate::emulator::Emulator;
use crate::fetcher::shard::ledger::AckToken;
use crate::memory::MemoryCost;
use crate::record::{CloseReason, Record, Subtask};
use crate::sideline::StoreSideline;
use crate::state::StateStore;
use crate::util::{ErrorKind, Watched};

type Calls = Arc<Watched<Vec<String>>>;

async fn until_noted(calls: &Calls, line: &str, times: usize) {
    let noted = calls.until(|lines| (lines.iter().filter(|noted| *noted == line).count() >= times).then_some(()));
    let outcome = tokio::time::timeout(Duration::from_secs(60), noted).await;
    assert!(outcome.is_ok(), "no {line:?} in {:?}", calls.read(Clone::clone));
}

/// Settles nothing until the shard closes, as an archive with one file for each shard would.
#[derive(Clone, Default)]
struct AckOnClose(Calls);

struct HeldShard {
    shard: OpenShard,
    accepted: Option<AckToken>,
}

impl AckOnClose {
    fn note(&self, shard: &OpenShard, what: &str) {
        self.0.update(|lines| lines.push(format!("{} {what}", shard.session.shard.number())));
    }
}

impl ShardSink for AckOnClose {
    type Shard = HeldShard;

    fn slice_bytes(&self) -> usize {
        1000
    }

    async fn open(&mut self, shard: OpenShard) -> Result<HeldShard, Failure> {
        self.note(&shard, "opened");
        Ok(HeldShard { shard, accepted: None })
    }

    async fn take(&mut self, held: &mut HeldShard, slice: &Slice) -> Result<(), Failure> {
        slice.records().for_each(|_| self.note(&held.shard, "record"));
        held.accepted = Some(slice.end());
        Ok(())
    }

    async fn close(&mut self, held: &mut HeldShard, why: CloseReason) -> Result<(), Failure> {
        held.accepted.iter().for_each(|token| held.shard.ack_through(token));
        self.note(&held.shard, &format!("{why:?}"));
        Ok(())
    }
}

struct Rig {
    kinesis: Emulator,
    store: StateStore,
}

impl Rig {
    async fn new(shards: usize) -> Self {
        let kinesis = Emulator::start().await.unwrap();
        kinesis.create_stream("orders", shards);
        Self { kinesis, store: StateStore::memory() }
    }

    fn put(&self, shard: usize, count: usize) {
        (0..count).for_each(|_| {
            drop(self.kinesis.put_in_shard("orders", shard, Some(&format!("k{shard}")), &[0; 1000], None))
        });
    }

    async fn open(&self, memory_cost: MemoryCost) -> (Fetcher, Launcher) {
        let brisk = Duration::from_millis(20);
        let source =
            SourceSettings { poll_interval: brisk, max_buffer: 64 << 10, ..SourceSettings::for_stream("orders") };
        let builder = Fetcher::builder(self.store.clone()).aws(&self.kinesis.sdk_config()).source(source);
        builder.snapshots(SnapshotSettings { interval: brisk, ..Default::default() }).open(memory_cost).await.unwrap()
    }

    async fn held(&self) -> (Calls, FetcherHandle, DmuxHandle) {
        let (fetcher, launcher) = self.open(MemoryCost::BY_SHARD).await;
        let sink = AckOnClose::default();
        let handle = fetcher.handle();
        let stage =
            fetcher.connect_by_shard(Dmux::new(DmuxSettings::with_size(2)), sink.clone(), None::<StoreSideline>);
        launcher.run_fixed(Subtask::default()).await.unwrap();
        (sink.0, handle, stage.unwrap())
    }

    async fn stored_offsets(&self) -> Vec<u64> {
        self.store.load().await.unwrap().shards().map(|shard| shard.next_offset).collect()
    }
}

#[tokio::test]
async fn a_shard_sink_takes_more_than_the_budget_and_sees_each_life_close() {
    let rig = Rig::new(1).await;
    rig.put(0, 500);
    let (calls, fetcher, stage) = rig.held().await;
    until_noted(&calls, "0 record", 500).await;
    fetcher.snapshot().await.unwrap();
    assert_eq!(rig.stored_offsets().await, [0]);

    rig.kinesis.roll_over("orders", 0);
    rig.put(1, 3);
    until_noted(&calls, "1 record", 3).await;
    stage.stop().await.unwrap();
    let mut lines = calls.read(Clone::clone);
    lines.dedup();
    assert_eq!(lines, ["0 opened", "0 record", "0 Ended", "1 opened", "1 record", "1 Stopped"]);
    assert_eq!(rig.stored_offsets().await, [500, 3]);
}

#[tokio::test]
async fn a_replaced_subtasks_shards_are_revoked_and_what_it_settles_then_is_not_stored() {
    let rig = Rig::new(1).await;
    rig.put(0, 3);
    let (calls, _, stage) = rig.held().await;
    until_noted(&calls, "0 record", 3).await;
    let (again, successor, _stage) = rig.held().await;
    assert_eq!(stage.join().await.unwrap_err().kind(), ErrorKind::Replaced);
    until_noted(&calls, "0 Revoked", 1).await;
    until_noted(&again, "0 record", 3).await;
    successor.snapshot().await.unwrap();
    assert_eq!(rig.stored_offsets().await, [0]);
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
    let rig = Rig::new(2).await;
    (0..2).for_each(|shard| rig.put(shard, 5));
    let (fetcher, launcher) = rig.open(MemoryCost::BY_KEY).await;
    let sink = Gated::default();
    let handle = fetcher.handle();
    let _stage = Dmux::new(DmuxSettings::with_size(2)).connect(fetcher, sink.clone()).unwrap();
    let owner = |shard: usize| {
        let listed = &handle.process.streams.listings()[0];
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
    assert_eq!(rig.stored_offsets().await[0], 1);
    assert_eq!(sink.calls.read(Vec::len), 6);

    let _again = tokio::spawn(launcher.take_over(owner(0)).await.unwrap().run(std::future::pending()));
    until_noted(&sink.calls, "k0", 5).await;
    assert_eq!(sink.calls.read(Vec::len), 10);
}

/// Takes nothing until three calls are in it at once.
#[derive(Clone)]
struct Crowd(Arc<tokio::sync::Barrier>, Calls);

impl ShardSink for Crowd {
    type Shard = ();

    fn slice_bytes(&self) -> usize {
        1000
    }

    async fn open(&mut self, _shard: OpenShard) -> Result<(), Failure> {
        self.0.wait().await;
        self.1.update(|lines| lines.push("opened".into()));
        Ok(())
    }

    async fn take(&mut self, (): &mut (), _slice: &Slice) -> Result<(), Failure> {
        Ok(())
    }
}

#[tokio::test]
async fn a_resize_gives_a_shard_sink_more_workers() {
    let rig = Rig::new(3).await;
    let (fetcher, launcher) = rig.open(MemoryCost::BY_SHARD).await;
    let sink = Crowd(Arc::new(tokio::sync::Barrier::new(3)), Calls::default());
    let stage =
        fetcher.connect_by_shard(Dmux::new(DmuxSettings::with_size(1)), sink.clone(), None::<StoreSideline>).unwrap();
    launcher.run_fixed(Subtask::default()).await.unwrap();
    stage.resize(3).await.unwrap();
    until_noted(&sink.1, "opened", 3).await;
}
