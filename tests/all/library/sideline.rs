use std::time::Duration;

use shardmux::dmux::{Failure, SidelineSettings};
use shardmux::{ErrorKind, Fetcher, RawRecord, Selection};
use tokio::time::sleep;

use super::Job;
use crate::support::orders::{Pair, number, pair};
use crate::support::{ms, seeded};

fn job(shards: u64, retries: u32) -> Job {
    let (mut job, mut sideline) = (Job::new(shards), SidelineSettings::default());
    sideline.retries = retries;
    job.dmux.sideline = Some(sideline);
    job
}

impl Job {
    fn reject(&self, is_bad: impl Fn(&str, u64) -> bool + Send + 'static) {
        self.sink.answer(move |(key, n)| (ms(2), if is_bad(key, *n) { Err(Failure::reject("bad")) } else { Ok(()) }));
    }

    async fn parked(&self) -> Vec<Pair> {
        let mut parked = Vec::new();
        self.sideline().list(&Selection::all(), |one| parked.push(pair(&one.record))).await.unwrap();
        parked
    }

    async fn replay_all(&self) {
        self.reject(|_, _| false);
        self.sideline().replay(&Selection::all(), self.sink.clone()).await.unwrap();
    }
}

fn of_key(key: &str, numbers: std::ops::Range<u64>) -> Vec<Pair> {
    numbers.map(|n| (key.into(), n)).collect()
}

#[tokio::test(start_paused = true)]
async fn later_records_follow_a_parked_key_across_restart_reshard_and_rescale() {
    let mut job = job(2, 0);
    job.dmux.batch_size = 8;
    job.reject(|key, n| (key, n) == ("k3", 2));
    for parallelism in [1, 3, 2] {
        job.stream.write(50, 10);
        job.stream.split(job.stream.shard_of("k3"));
        job.catch_up(parallelism).await.unwrap();
    }
    assert_eq!(job.parked().await, of_key("k3", 2..15));
    assert_eq!(job.sink.0.lock().tried.iter().filter(|(key, _)| key == "k3").count(), 3);
    job.replay_all().await;
    job.stream.write(10, 10);
    job.catch_up(1).await.unwrap();
    job.assert_once_in_order();
}

#[test]
fn a_replay_racing_live_traffic_keeps_order_and_hands_the_key_back() {
    for seed in 0..30 {
        seeded(seed, async {
            let mut job = job(1, 0);
            job.source.poll_interval = ms(fastrand::u64(1..40));
            job.reject(|_, n| n == 3);
            let (stream, _stage) = (job.stream.clone(), job.run(0, 1).await);
            let traffic = tokio::spawn(async move {
                for _ in 0..600 {
                    stream.put("hot");
                    sleep(ms(fastrand::u64(..12))).await;
                }
            });
            sleep(ms(fastrand::u64(300..1500))).await;
            job.replay_all().await;
            assert!(!traffic.is_finished(), "seed {seed}: the replay only caught up when the traffic ended");
            job.sink.until_taken(600).await;
            job.assert_once_in_order();
            assert_eq!(job.parked().await, []);
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_between_parking_and_the_snapshot_neither_doubles_nor_revives() {
    for is_replayed_before_restart in [false, true] {
        let mut job = job(1, 0);
        job.snapshots.interval = Duration::from_hours(1);
        job.reject(|_, n| n == 2);
        let killed = job.run(0, 1).await;
        sleep(ms(100)).await;
        job.stream.write(6, 1);
        sleep(ms(2000)).await;
        killed.pause().await.unwrap();
        if is_replayed_before_restart {
            job.replay_all().await;
        }
        job.stream.write(2, 1);
        job.catch_up(1).await.unwrap();
        assert_eq!(job.parked().await, if is_replayed_before_restart { Vec::new() } else { of_key("k0", 2..8) });
        job.replay_all().await;
        job.assert_once_in_order();
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_fails_says_where_and_keeps_the_rest() {
    let job = job(1, 0);
    job.stream.write(10, 1);
    job.reject(|_, n| n == 1);
    job.catch_up(1).await.unwrap();
    job.reject(|_, n| n == 6);
    let error = job.sideline().replay(&Selection::key("k0"), job.sink.clone()).await.unwrap_err();
    assert!(error.to_string().contains("key \"k0\", offset 6"), "{error}");
    assert_eq!(job.parked().await, of_key("k0", 6..10));
    for others in [Selection::key("k1"), Selection::all().in_stream("payments")] {
        assert_eq!(job.sideline().discard(&others).await.unwrap(), 0);
    }
    assert_eq!(job.sideline().discard(&Selection::key("k0")).await.unwrap(), 4);
    assert_eq!((job.parked().await, job.sink.taken()), (Vec::new(), of_key("k0", 0..6)));
}

#[tokio::test(start_paused = true)]
async fn a_hot_parked_key_is_written_in_groups_and_healthy_keys_cost_nothing() {
    let job = job(1, 0);
    job.reject(|key, _| key == "k0");
    job.stream.write(4000, 2);
    job.catch_up(1).await.unwrap();
    assert!(job.storage.0.lock().requests.iter().filter(|(_, name)| name.starts_with("sideline")).count() < 25);
    assert_eq!(job.parked().await, of_key("k0", 0..2000));
}

#[tokio::test(start_paused = true)]
async fn only_a_records_own_failures_count() {
    let job = job(1, 2);
    job.stream.write(2, 2);
    let _stage = job.run(0, 1).await;
    for failure in [Failure::outage("down"), Failure::timeout("slow")] {
        job.sink.answer(move |_| (ms(1), Err(failure.clone())));
        sleep(ms(60_000)).await;
        assert_eq!(job.parked().await, []);
    }
    job.sink.answer(|(key, _)| (ms(1), if key == "k0" { Err(Failure::timeout("slow")) } else { Ok(()) }));
    for _ in 0..30 {
        job.stream.put("k1");
        sleep(ms(1000)).await;
    }
    assert_eq!(job.parked().await, of_key("k0", 0..1));

    job.sink.answer(|_| (ms(1), Err(Failure::retry("500"))));
    job.stream.put("k2");
    sleep(ms(10_000)).await;
    let mut attempts = Vec::new();
    job.sideline().list(&Selection::key("k2"), |one| attempts.push((one.attempts, one.error))).await.unwrap();
    assert_eq!(attempts, [(3, "500".into())]);
}

#[tokio::test(start_paused = true)]
async fn max_keys_holds_until_keys_are_released() {
    let mut job = job(1, 0);
    job.dmux.sideline.as_mut().unwrap().max_keys = 3;
    job.reject(|_, _| true);
    job.stream.write(5, 5);
    let _stage = job.run(0, 1).await;
    sleep(ms(30_000)).await;
    assert_eq!(job.sideline().discard(&Selection::all()).await.unwrap(), 3);
    sleep(ms(30_000)).await;
    assert_eq!(job.parked().await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_record_that_cannot_be_parked_stays_unsettled() {
    let job = job(1, 0);
    job.reject(|_, _| true);
    job.storage.0.lock().failing = Some("sideline/");
    job.stream.write(1, 1);
    let _stage = job.run(0, 1).await;
    let has_position =
        async || job.storage.store().load().await.unwrap().shards().all(|shard| shard.sequence().is_some());
    sleep(ms(20_000)).await;
    assert!(!has_position().await);
    job.storage.0.lock().failing = None;
    sleep(ms(7000)).await;
    assert!(has_position().await && job.parked().await.len() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_deserializer_error_parks_in_key_order_or_stops() {
    let picky = |record: RawRecord<'_>| match (record.key(), number(record.data())) {
        (Some("k1"), 3) => anyhow::bail!("no such product"),
        (_, n) => Ok(Some(n)),
    };
    let mut job = job(1, 0);
    job.stream.write(12, 2);
    let typed = |job: &Job| job.configure(Fetcher::typed(job.storage.store(), picky), 0, 1).until_caught_up(true);
    let sideline = job.dmux.sideline.take();
    let error = job.connect(typed(&job)).await.unwrap().join().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Hook && error.to_string().contains("no such product"), "{error}");
    job.dmux.sideline = sideline;
    job.connect(typed(&job)).await.unwrap().join().await.unwrap();
    assert_eq!(job.parked().await, of_key("k1", 3..6));
    job.replay_all().await;
    job.assert_once_in_order();
}

#[tokio::test(start_paused = true)]
async fn a_closed_log_is_swept_only_once_it_is_old() {
    let job = job(1, 0);
    job.reject(|_, _| true);
    job.stream.write(3, 1);
    job.catch_up(1).await.unwrap();
    job.replay_all().await;
    let logs = || {
        job.storage
            .0
            .lock()
            .by_name
            .clone()
            .into_iter()
            .filter(|(name, _)| name.starts_with("sideline"))
            .collect::<Vec<_>>()
    };
    let [(name, body)] = &logs()[..] else { panic!("only the closing slot should be left") };
    let mut head: serde_json::Value = serde_json::from_slice(body).unwrap();
    head["written_at"] = 0.into();
    job.storage.0.lock().by_name.insert(name.clone(), head.to_string().into());
    job.replay_all().await;
    assert_eq!(logs(), []);
}
