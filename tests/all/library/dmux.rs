//! The stage alone, on virtual time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use proptest::prelude::*;
use shardmux::dmux::{
    BatchId, Distributor, DistributorType, Dmux, DmuxSettings, Failure, FixedBatchSource, Hash, Hasher, KeyOrdered,
    Sink, Source,
};
use shardmux::{ErrorKind, Event, Subtask};
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::memory::Collector;
use crate::support::orders::{Pair, Written, assert_key_order};
use crate::support::{ms, proptest_config, seeded, until};

fn source(count: usize, keys: usize) -> (FixedBatchSource<Pair>, Written) {
    let mut written = Written::default();
    written.batch(count, keys);
    (FixedBatchSource::new(7, written.pairs.clone()), written)
}

fn flaky(sink: &Collector) {
    sink.answer(|_| {
        (
            ms(fastrand::u64(..40)),
            [Err(Failure::retry("no")), Err(Failure::outage("down"))]
                .get(fastrand::usize(..12))
                .cloned()
                .unwrap_or(Ok(())),
        )
    });
}

proptest! {
    #![proptest_config(proptest_config(64))]

    #[test]
    fn keys_keep_their_order_through_retries_and_resizes(seed: u64, by_hash: bool, batch_size in 1usize..6, keys in 1usize..40, sizes in prop::collection::vec(1usize..20, 1..8)) {
        seeded(seed, async {
            let ((source, written), sink, mut settings) = (source(300, keys), Collector::default(), DmuxSettings::with_size(3));
            (settings.batch_size, settings.sink_queue_size) = (batch_size, 2);
            settings.distributor_type = if by_hash { DistributorType::Hash } else { DistributorType::KeyOrdered };
            flaky(&sink);
            let stage = Dmux::new(settings).connect(source.clone(), sink.clone()).unwrap();
            for size in sizes {
                sleep(ms(fastrand::u64(..300))).await;
                stage.resize(size).await.ok();
            }
            stage.join_timeout(ms(600_000)).await.expect("the stage stalled").unwrap();
            written.assert_once_in_order(&sink.taken());
            assert_key_order(&sink.0.lock().tried);
            assert_eq!(source.acked(), 300u64.div_ceil(7));
        });
    }

    #[test]
    fn no_position_passes_an_unsettled_record_and_no_stop_repeats_one(seed: u64, keys in 1usize..30, page in 1usize..80, stops in prop::collection::vec(0u64..900, 1..6)) {
        seeded(seed, async {
            let job = Job::new(1);
            job.stream.write(250, keys);
            job.stream.contents.lock().page_records = page;
            flaky(&job.sink);
            let records = job.stream.contents.lock().shards[0].records.clone();
            for wait in stops {
                let stage = job.run(0, 1).await;
                sleep(ms(wait)).await;
                stage.resize(fastrand::usize(1..9)).await.unwrap();
                sleep(ms(wait / 3)).await;
                stage.stop().await.unwrap();
                let (taken, state) = (job.sink.taken(), job.storage.store().load().await.unwrap());
                let settled = job.stream.written().pairs.iter().take_while(|pair| taken.contains(pair)).count();
                let position = state.shards().next().and_then(|shard| shard.sequence()?.as_str().parse().ok());
assert!(position <= records[..settled].last().map(|last| last.sequence));
            }
            job.catch_up(1).await.unwrap();
            job.assert_once_in_order();
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_occupies_no_worker_and_holds_up_no_other() {
    let ((source, _), sink) = (source(200, 10), Collector::default());
    sink.answer(|(key, _)| (ms(1), if key == "k0" { Err(Failure::retry("no").after(ms(60_000))) } else { Ok(()) }));
    let (stage, began) = (Dmux::new(DmuxSettings::with_size(1)).connect(source, sink.clone()).unwrap(), Instant::now());
    sink.until_taken(180).await;
    assert!(began.elapsed() < ms(1000));
    assert_eq!((sink.0.lock().tried.len(), stage.busy_workers()), (181, 0));
}

#[tokio::test(start_paused = true)]
async fn older_items_go_first() {
    let ((source, written), sink) = (source(100, 3), Collector::default());
    sink.answer(|_| (ms(5), Ok(())));
    Dmux::new(DmuxSettings::with_size(1)).connect(source, sink.clone()).unwrap().join().await.unwrap();
    assert_eq!(sink.taken(), written.pairs);
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_is_down_is_not_tried_with_every_key_at_once() {
    let ((source, written), sink) = (source(5000, 5000), Collector::default());
    sink.answer(|_| (Duration::ZERO, Err(Failure::outage("down"))));
    let stage = Dmux::new(DmuxSettings::with_size(4)).connect(source, sink.clone()).unwrap();
    sleep(ms(10_000)).await;
    assert!(sink.0.lock().tried.len() < 4100);
    sink.answer(|_| (Duration::ZERO, Ok(())));
    stage.join().await.unwrap();
    written.assert_once_each(&sink.taken());
}

#[derive(Clone, Default)]
struct Batches(Arc<Mutex<Vec<(Duration, usize)>>>, Option<Instant>);

impl Sink<Pair> for Batches {
    async fn consume(&mut self, _: &Pair) -> Result<(), Failure> {
        panic!("this sink takes only batches")
    }

    async fn consume_batch(&mut self, items: &[Pair]) -> Result<(), Failure> {
        self.0.lock().push((self.1.unwrap().elapsed(), items.len()));
        Ok(())
    }
}

/// One batch, and then silence.
struct Quiet(Vec<Pair>);

impl Source for Quiet {
    type Item = Pair;

    async fn emit_batch(&self, id: BatchId) -> shardmux::Result<Option<Vec<Pair>>> {
        if id == 0 { Ok(Some(self.0.clone())) } else { std::future::pending().await }
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_leaves_when_full_or_after_its_linger() {
    let (sink, mut settings) = (Batches(Arc::default(), Some(Instant::now())), DmuxSettings::with_size(1));
    (settings.batch_size, settings.batch_linger) = (4, ms(50));
    let _stage = Dmux::new(settings).connect(Quiet(source(6, 6).1.pairs), sink.clone()).unwrap();
    until("two batches", || sink.0.lock().len() == 2).await;
    assert_eq!(*sink.0.lock(), [(ms(0), 4), (ms(50), 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_panicking_sink_acknowledges_nothing() {
    let (source, _) = source(20, 20);
    let outcome =
        Dmux::new(DmuxSettings::with_size(2)).connect(source.clone(), Batches::default()).unwrap().join().await;
    assert_eq!((outcome.unwrap_err().kind(), source.acked()), (ErrorKind::Panic, 0));
}

#[tokio::test(start_paused = true)]
async fn a_fatal_failure_is_the_stages_error() {
    let sink = Collector::default();
    sink.answer(|(_, n)| (ms(1), if *n == 2 { Err(Failure::fatal("disk on fire")) } else { Ok(()) }));
    let error =
        Dmux::new(DmuxSettings::default()).connect(source(9, 1).0, sink.clone()).unwrap().join().await.unwrap_err();
    assert_eq!((error.kind(), error.to_string(), sink.taken().len()), (ErrorKind::Sink, "disk on fire".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn a_stop_takes_one_delivery_or_the_drain_timeout() {
    for (delivery, expected, outcome) in [(2000, 1500, None), (60_000, 5000, Some(ErrorKind::DrainTimeout))] {
        let sink = Collector::default();
        sink.answer(move |_| (ms(delivery), Ok(())));
        let stage = Dmux::new(DmuxSettings::with_size(4))
            .drain_timeout(ms(5000))
            .connect(source(1000, 50).0.cycle(true), sink)
            .unwrap();
        assert!(stage.join_timeout(ms(500)).await.is_none());
        let began = Instant::now();
        assert_eq!(stage.stop().await.err().map(|error| error.kind()), outcome);
        assert_eq!(began.elapsed(), ms(expected));
        assert_eq!(stage.resize(2).await.unwrap_err().kind(), ErrorKind::Stopped);
    }
}

#[tokio::test(start_paused = true)]
async fn resize_and_pause_set_the_number_of_busy_workers() {
    for distributor_type in [DistributorType::KeyOrdered, DistributorType::Hash, DistributorType::RoundRobin] {
        let (sink, mut settings) = (Collector::default(), DmuxSettings::with_size(8));
        settings.distributor_type = distributor_type;
        sink.answer(|_| (ms(100), Ok(())));
        let stage = Dmux::new(settings).connect(source(2000, 2000).0.cycle(true), sink).unwrap();
        for size in [8, 2, 16] {
            stage.resize(size).await.unwrap();
            sleep(ms(250)).await;
            assert_eq!((stage.size(), stage.busy_workers()), (size, size), "{distributor_type}");
        }
        stage.pause().await.unwrap();
        until("the pause", || stage.busy_workers() == 0).await;
        stage.resume().await.unwrap();
        until("the resumption", || stage.busy_workers() == 16).await;
        assert_eq!(stage.resize(0).await.unwrap_err().kind(), ErrorKind::Settings);
    }
}

#[tokio::test(start_paused = true)]
async fn many_stuck_keys_do_not_hold_up_healthy_ones() {
    let (stuck, healthy) = ((0..300).map(|key| (format!("stuck {key}"), 0)), (0..20).map(|key| (key.to_string(), 0)));
    let (sink, began) = (Collector::default(), Instant::now());
    sink.answer(|(key, _)| (ms(1), if key.starts_with("stuck") { Err(Failure::outage("429")) } else { Ok(()) }));
    let _stage = Dmux::new(DmuxSettings::with_size(4))
        .connect(FixedBatchSource::new(1000, stuck.chain(healthy)), sink.clone())
        .unwrap();
    sink.until_taken(20).await;
    assert!(began.elapsed() < ms(5000), "{:?}", began.elapsed());
}

/// Answers for a whole batch, and notes the sizes of those that it takes.
#[derive(Clone)]
struct Gateway(fn(&[Pair], Duration) -> bool, Instant, Arc<Mutex<Vec<usize>>>);

impl Sink<Pair> for Gateway {
    async fn consume(&mut self, item: &Pair) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(item)).await
    }

    async fn consume_batch(&mut self, items: &[Pair]) -> Result<(), Failure> {
        self.0(items, self.1.elapsed()).then(|| self.2.lock().push(items.len())).ok_or(Failure::outage("503"))
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_or_one_record_that_causes_it_leaves_most_records_in_batches() {
    let down_for_a_minute: fn(&[Pair], Duration) -> bool = |_, elapsed| elapsed > ms(60_000);
    let choking: fn(&[Pair], Duration) -> bool = |items, _| items.iter().all(|(key, _)| key != "k7");
    for (takes, count, expected, most_requests) in [(down_for_a_minute, 400, 400, 80), (choking, 100, 99, 20)] {
        let (sink, mut settings) = (Gateway(takes, Instant::now(), Arc::default()), DmuxSettings::with_size(4));
        settings.batch_size = 100;
        let _stage = Dmux::new(settings).connect(Quiet(source(count, count).1.pairs), sink.clone()).unwrap();
        until("the healthy records", || sink.2.lock().iter().sum::<usize>() == expected).await;
        assert!(sink.2.lock().len() <= most_requests, "{:?}", sink.2.lock());
    }
}

struct SameForAll;

impl Hasher for SameForAll {
    fn hash(&self, _key: &str) -> u64 {
        7
    }
}

struct FirstThreeWorkers;

impl Distributor for FirstThreeWorkers {
    fn route(&mut self, key: Option<&str>, _size: usize) -> Option<usize> {
        Some(key?[1..].parse::<usize>().unwrap() % 3)
    }
}

#[tokio::test(start_paused = true)]
async fn a_distributor_or_hasher_of_ones_own_picks_the_workers() {
    let dmux = || Dmux::new(DmuxSettings::with_size(8));
    let stages = [
        (dmux().distributor(Hash(SameForAll)), 1),
        (dmux().distributor(FirstThreeWorkers), 3),
        (dmux().distributor(KeyOrdered), 8),
    ];
    for (dmux, busy) in stages {
        let ((source, written), sink) = (source(90, 30), Collector::default());
        sink.answer(|_| (ms(100), Ok(())));
        let stage = dmux.connect(source, sink.clone()).unwrap();
        sleep(ms(250)).await;
        assert_eq!(stage.busy_workers(), busy);
        stage.join().await.unwrap();
        written.assert_once_in_order(&sink.taken());
    }
}

/// Five batches of one item, at most two of them pending, and the events that it is given.
struct Cautious(Mutex<Vec<Event>>);

impl Source for Cautious {
    type Item = Pair;

    async fn emit_batch(&self, id: BatchId) -> shardmux::Result<Option<Vec<Pair>>> {
        Ok((id < 5).then(|| vec![(format!("k{id}"), 0)]))
    }

    fn max_pending(&self) -> usize {
        2
    }

    async fn next_event(&self) -> Option<Event> {
        self.0.lock().pop()
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_of_ones_own_limits_its_pending_batches_and_sends_events() {
    let (sink, began) = (Collector::default(), Instant::now());
    sink.answer(|_| (ms(100), Ok(())));
    let source = Cautious(vec![Event::idle(Subtask::default()), Event::watermark(Subtask::default(), 9)].into());
    Dmux::new(DmuxSettings::with_size(8)).connect(source, sink.clone()).unwrap().join().await.unwrap();
    assert_eq!((began.elapsed(), sink.taken().len()), (ms(300), 5));
    assert!(matches!(sink.0.lock().events[..], [Event::Watermark { timestamp: 9, .. }, Event::Idle { .. }]));
}
