use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use proptest::prelude::*;
use serde_json::Value;
use shardmux::{
    Event, Fetched, Progress, RawRecord, Record, Subtask, WatermarkAssigner, WatermarkTracker, async_trait,
};
use tokio::time::{Instant, sleep, timeout_at};

use super::Job;
use crate::support::{ms, proptest_config, seeded, until};

fn job(shards: u64) -> Job {
    let mut job = Job::new(shards);
    (job.watermarks.timestamp, job.watermarks.out_of_orderness, job.watermarks.interval) =
        ("/t".into(), ms(0), ms(100));
    job
}

impl Job {
    /// The watermarks so far, with none for each idle event.
    fn timeline(&self) -> Vec<Option<i64>> {
        let time = |event: &Event| match event {
            Event::Watermark { timestamp, .. } => Some(Some(*timestamp)),
            Event::Idle { .. } => Some(None),
            _ => None,
        };
        self.sink.0.lock().events.iter().filter_map(time).collect()
    }

    async fn until_latest(&self, news: Option<i64>) {
        until(&format!("watermark {news:?}"), || self.timeline().last() == Some(&news)).await;
    }
}

/// Each shard has its own skewed clock, which its children take on. A shard that rests wakes ahead of all others.
async fn produce(job: &Job, ends_at: Instant) -> i64 {
    let mut clocks: BTreeMap<usize, i64> =
        job.stream.open().into_iter().map(|shard| (shard, fastrand::i64(0..50_000))).collect();
    let mut resting = BTreeMap::<usize, Instant>::new();
    while Instant::now() < ends_at {
        let highest = *clocks.values().max().unwrap();
        for shard in job.stream.open() {
            let clock = clocks.entry(shard).or_insert(highest);
            match resting.get(&shard) {
                Some(wakes_at) if Instant::now() < *wakes_at => continue,
                Some(_) => *clock = highest + 10_000,
                None => {}
            }
            resting.remove(&shard);
            for _ in 0..fastrand::u8(1..4) {
                *clock += fastrand::i64(0..100);
                job.stream.put_in(shard, &format!("k{shard}"), *clock - fastrand::i64(0..=500));
            }
            if fastrand::u8(..60) == 0 {
                resting.insert(shard, Instant::now() + ms(fastrand::u64(..8000)));
            }
        }
        if fastrand::u8(..25) == 0 {
            job.stream.reshard_at_random();
        }
        sleep(ms(200)).await;
    }
    *clocks.values().max().unwrap()
}

proptest! {
    #![proptest_config(proptest_config(48))]

    #[test]
    fn watermarks_are_never_early_never_go_back_and_never_stall(seed: u64, shards in 1u64..5, is_aligned: bool, budget in 12u32..20) {
        seeded(seed, async {
            let mut job = job(shards);
            (job.watermarks.out_of_orderness, job.watermarks.idle_after) = (ms(500), Some(ms(2000)));
            (job.watermarks.max_lookahead, job.source.max_buffer) = (is_aligned.then(|| ms(3000)), 1 << budget);
            job.stream.contents.lock().page_records = 10;
            let fetcher = job.fetcher(0, 1).start().await.unwrap();
            let (mut unacknowledged, mut watermark, mut seen) = (Vec::<Record>::new(), i64::MIN, 0);
            let mut consume = async |ends_at: Instant| {
                while Instant::now() < ends_at {
                    match timeout_at(Instant::now() + ms(30), fetcher.next()).await.map(|next| next.unwrap().unwrap()) {
                        Ok(Fetched::Records(records)) => {
                            assert!(records.iter().all(|record| record.timestamp() > watermark), "a record came after watermark {watermark}");
                            seen += records.len();
                            unacknowledged.extend(records);
                        }
                        Ok(Fetched::Event(Event::Watermark { timestamp, .. })) => {
                            assert!(timestamp >= watermark, "{timestamp} after {watermark}");
                            assert!(unacknowledged.iter().all(|record| record.timestamp() > timestamp), "{timestamp} covers an unsettled record");
                            watermark = timestamp;
                        }
                        _ => {}
                    }
                    fastrand::shuffle(&mut unacknowledged);
                    fetcher.acknowledge(&unacknowledged.split_off(fastrand::usize(..=unacknowledged.len())));
                }
                (watermark, seen)
            };
            let ends_at = Instant::now() + ms(20_000);
            let (highest, _) = tokio::join!(produce(&job, ends_at), consume(ends_at));
            for round in 0.. {
                assert!(round < 600, "the watermark stalled");
                for shard in job.stream.open() { job.stream.put_in(shard, "last", highest + 20_000); }
                let written = job.stream.written().pairs.len();
                if consume(Instant::now() + ms(1000)).await == (highest + 20_000 - 501, written) {
                    break;
                }
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_subtask_without_shards_is_idle_and_takes_up_later_ones() {
    let job = job(1);
    job.stream.put_in(0, "a", 500);
    let other = Job { sink: Default::default(), ..job.clone() };
    let _stages = (other.run(0, 2).await, job.run(1, 2).await);
    job.until_latest(None).await;
    job.stream.split(0);
    job.stream.put_in(1, "a", 700);
    job.until_latest(Some(699)).await;
    assert_eq!(job.sink.taken().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_shard_held_by_its_sink_is_not_idle() {
    let mut job = job(2);
    job.watermarks.idle_after = Some(ms(500));
    job.stream.put_in(0, "slow", 100);
    job.stream.put_in(1, "quick", 900);
    job.sink.answer(|(key, _)| (ms(if key == "slow" { 20_000 } else { 0 }), Ok(())));
    let _stage = job.run(0, 1).await;
    sleep(ms(19_000)).await;
    assert_eq!(job.timeline(), []);
    job.until_latest(None).await;
}

#[tokio::test(start_paused = true)]
async fn a_time_far_in_the_future_does_not_move_the_watermark() {
    let job = job(1);
    for time in [1000, job.stream.now() + 3_600_001, 2000] {
        job.stream.put_in(0, "a", time);
    }
    job.catch_up(1).await.unwrap();
    assert_eq!((job.timeline().last(), job.sink.taken().len()), (Some(&Some(1999)), 3));
}

#[tokio::test(start_paused = true)]
async fn the_job_watermark_is_the_lowest_of_its_subtasks() {
    let job = job(2);
    job.stream.put_in(0, "a", 5000);
    job.stream.put_in(1, "b", 3000);
    let fetcher = job.fetcher(0, 2).start().await.unwrap();
    assert_eq!(fetcher.handle().job_watermark().await.unwrap(), None);
    job.catch_up(2).await.unwrap();
    assert_eq!(fetcher.handle().job_watermark().await.unwrap(), Some(2999));
}

#[tokio::test(start_paused = true)]
async fn alignment_waits_for_a_live_peer_but_not_for_one_that_is_gone() {
    let mut job = job(2);
    job.watermarks.max_lookahead = Some(ms(10_000));
    job.stream.contents.lock().page_records = 1;
    for time in (0..100).map(|second| second * 1000) {
        job.stream.put_in(0, "fast", time);
        job.stream.put_in(1, "slow", time);
    }
    let slow = job.fetcher(1, 2).start().await.unwrap();
    slow.acknowledge(&super::fetcher::next_records(&slow).await);
    let _fast = job.run(0, 2).await;
    sleep(ms(60_000)).await;
    assert_eq!(job.sink.taken().len(), 12);
    job.storage.0.lock().failing = Some("subtasks/1/0");
    job.sink.until_taken(100).await;
}

#[derive(Clone)]
struct Dial(Arc<Mutex<(Progress, Progress)>>);

#[async_trait]
impl WatermarkTracker for Dial {
    async fn exchange(&mut self, _: Subtask, progress: Progress) -> anyhow::Result<Progress> {
        self.0.lock().0 = progress;
        Ok(self.0.lock().1)
    }
}

/// Takes `n` as seconds, and moves the watermark at every tenth record only.
struct Punctuated(i64);

impl WatermarkAssigner<()> for Punctuated {
    fn timestamp(&mut self, record: RawRecord<'_>, (): &()) -> Option<i64> {
        self.0 = serde_json::from_slice::<Value>(record.data()).ok()?["n"].as_i64()?;
        Some(self.0 * 1000)
    }

    fn watermark(&mut self, usual: i64) -> Option<i64> {
        (self.0 % 10 == 0).then_some(usual)
    }
}

#[tokio::test(start_paused = true)]
async fn a_tracker_and_an_assigner_of_ones_own_steer_the_fetcher() {
    let (mut job, dial) = (job(1), Dial(Arc::new(Mutex::new((Progress::Unknown, Progress::At(20_000))))));
    job.watermarks.max_lookahead = Some(ms(5000));
    job.stream.contents.lock().page_records = 1;
    job.stream.write(55, 1);
    let _stage = job
        .connect(job.fetcher(0, 1).watermark_tracker(dial.clone()).watermark_assigner(|_| Punctuated(0)))
        .await
        .unwrap();
    sleep(ms(60_000)).await;
    assert_eq!((job.sink.taken().len(), dial.0.lock().0), (31, Progress::At(29_999)));
    dial.0.lock().1 = Progress::Idle;
    job.until_latest(Some(49_999)).await;
    assert_eq!(job.timeline(), [-1, 9999, 19_999, 29_999, 39_999, 49_999].map(Some));
}

#[tokio::test(start_paused = true)]
async fn a_busy_shard_without_event_times_holds_no_other_for_good() {
    let mut job = job(2);
    (job.watermarks.max_lookahead, job.stream.contents.lock().page_records) = (Some(ms(1000)), 5);
    job.stream.put_in(0, "untimed", 0);
    for second in 0..50 {
        job.stream.put_in(1, "timed", second * 1000);
    }
    let _stage = job.run(0, 1).await;
    for _ in 0..400 {
        job.stream.put_in(0, "untimed", 0);
        job.stream.amend(0, serde_json::json!({"t": null}));
        sleep(ms(100)).await;
    }
    assert_eq!(job.sink.taken().iter().filter(|(key, _)| key == "timed").count(), 50);
}
