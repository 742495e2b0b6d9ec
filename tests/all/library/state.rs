//! Rescaling, lineage, takeover, the store's cost and failures, and loss.

use std::time::Duration;

use shardmux::{ErrorKind, Event, Lineage, OnDataLoss, Selection, StartFrom, StateStore};
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::memory::shard_id;
use crate::support::{ms, until};

#[tokio::test(start_paused = true)]
async fn any_parallelism_restores_from_any_other_in_any_order() {
    fastrand::seed(4);
    let job = Job::new(9);
    for parallelism in [3, 7, 1, 4, 2, 8, 5] {
        job.stream.write(200, 60);
        let mut order: Vec<_> = (0..parallelism).collect();
        fastrand::shuffle(&mut order);
        for index in order {
            job.connect(job.fetcher(index, parallelism).until_caught_up(true)).await.unwrap().join().await.unwrap();
        }
        job.assert_once_in_order();
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_change_hands_shards_over_without_repeats() {
    let job = Job::new(6);
    job.sink.answer(|_| (ms(20), Ok(())));
    let mut stages = vec![job.run(0, 2).await, job.run(1, 2).await];
    for index in [2, 1, 0] {
        job.stream.write(600, 60);
        sleep(ms(700)).await;
        if let Some(old) = stages.get(index) {
            old.stop().await.unwrap();
        }
        stages.push(job.run(index as u32, 3).await);
        sleep(ms(1500)).await;
    }
    job.sink.until_taken(1800).await;
    sleep(ms(10_000)).await;
    job.assert_once_in_order();
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_misses_three_snapshots_loses_its_shards() {
    let job = Job::new(4);
    let silent = job.fetcher(1, 2).start().await.unwrap();
    sleep(ms(100)).await;
    job.stream.write(100, 40);
    let frozen = job.storage.0.lock().by_name.clone();
    let job = Job { storage: Default::default(), ..job };
    job.storage.0.lock().by_name = frozen;
    let (_stage, began) = (job.run(0, 1).await, Instant::now());
    job.sink.until_taken(100).await;
    assert!((ms(3000)..ms(7000)).contains(&began.elapsed()), "{:?}", began.elapsed());
    drop(silent);
}

#[tokio::test(start_paused = true)]
async fn a_child_starts_within_a_snapshot_interval_of_its_last_parents_end() {
    let mut job = Job::new(2);
    job.snapshots.interval = ms(5000);
    job.stream.put_in(0, "a", 0);
    job.stream.merge(0, 1);
    job.stream.split(2);
    job.stream.put_in(3, "a", 0);
    job.sink.answer(|(_, n)| (ms(if *n == 0 { 20_000 } else { 0 }), Ok(())));
    let _stages = futures_util::future::join_all((0..5).map(|index| job.run(index, 5))).await;
    job.sink.until_taken(1).await;
    let parent_ended = Instant::now();
    job.sink.until_taken(2).await;
    job.assert_once_in_order();
    assert!(parent_ended.elapsed() <= ms(5500), "across an empty shard: {:?}", parent_ended.elapsed());
}

#[tokio::test(start_paused = true)]
async fn ignoring_lineage_reads_a_child_beside_its_parent() {
    let mut job = Job::new(1);
    job.source.lineage = Lineage::Ignore;
    job.stream.put_in(0, "parent", 0);
    job.stream.split(0);
    job.stream.put_in(1, "child", 0);
    job.sink.answer(|(key, _)| (ms(if key == "parent" { 9000 } else { 0 }), Ok(())));
    job.catch_up(1).await.unwrap();
    assert_eq!(job.sink.taken()[0].0, "child");
}

#[tokio::test(start_paused = true)]
async fn a_newer_process_replaces_an_older_one() {
    let job = Job::new(2);
    let (older, newer) = (job.run(0, 1).await, job.run(0, 1).await);
    assert_eq!(older.join_timeout(ms(1100)).await.unwrap().unwrap_err().kind(), ErrorKind::Replaced);
    newer.stop().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_steady_subtask_makes_three_requests_per_interval_at_any_parallelism() {
    for parallelism in [1, 2, 16] {
        let job = Job::new(20);
        let _stages = futures_util::future::join_all((0..parallelism).map(|index| job.run(index, parallelism))).await;
        // A subtask looks for resets while it is young, and for parked keys at each shard's first record.
        job.stream.write(500, 100);
        sleep(ms(640_500)).await;
        job.storage.0.lock().requests.clear();
        job.stream.write(500, 100);
        sleep(ms(20_000)).await;
        assert_eq!(job.storage.0.lock().requests.len() as u32, 3 * 20 * parallelism);
    }
}

#[tokio::test(start_paused = true)]
async fn delivery_outlasts_a_failing_store_up_to_max_age() {
    let mut job = Job::new(2);
    job.snapshots.max_age = ms(10_000);
    let _stage = job.run(0, 1).await;
    job.storage.0.lock().failing = Some("");
    sleep(ms(8000)).await;
    job.stream.write(50, 10);
    sleep(ms(4000)).await;
    job.stream.write(50, 10);
    sleep(ms(30_000)).await;
    assert_eq!(job.sink.taken().len(), 50);
    job.storage.0.lock().failing = None;
    job.sink.until_taken(100).await;
    job.assert_once_in_order();
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_that_vanishes_is_a_store_failure_and_no_takeover() {
    let job = Job::new(2);
    let fetcher = job.fetcher(0, 1).start().await.unwrap();
    job.storage.0.lock().lists_nothing = true;
    assert_eq!(fetcher.handle().snapshot().await.unwrap_err().kind(), ErrorKind::Store);
    job.storage.0.lock().lists_nothing = false;
    let stored = fetcher.handle().snapshot().await.unwrap();
    assert_eq!(job.storage.store().load().await.unwrap().snapshots().next().unwrap().id(), stored.id());
}

#[tokio::test(start_paused = true)]
async fn state_does_not_grow_with_reshards_and_rescales_and_raises_no_false_alarm() {
    let (job, mut sizes) = (Job::new(2), Vec::new());
    for parallelism in [5, 2, 4, 1].repeat(6) {
        let open = job.stream.open();
        job.stream.write(40, 20);
        job.stream.merge(open[0], open[1]);
        job.stream.split(job.stream.open()[0]);
        let closed = job.stream.open()[0];
        let stages = futures_util::future::join_all((0..parallelism).map(|index| job.run(index, parallelism))).await;
        sleep(ms(5000)).await;
        for shard in 0..closed {
            job.stream.expire(shard);
        }
        sleep(ms(130_000)).await;
        futures_util::future::try_join_all(stages.iter().map(|stage| stage.stop())).await.unwrap();
        assert_eq!(job.storage.store().load().await.unwrap().shards().count(), 2);
        sizes.push(job.storage.bytes());
    }
    job.assert_once_in_order();
    assert!(sizes[12..].iter().all(|size| *size <= sizes[..12].iter().max().unwrap() + 100), "{sizes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_quiet_shard_is_no_loss_but_a_long_absence_is() {
    let mut job = Job::new(1);
    job.stream.contents.lock().retention = ms(60_000);
    job.stream.write(5, 1);
    let stage = job.run(0, 1).await;
    sleep(ms(200_000)).await;
    stage.stop().await.unwrap();
    sleep(ms(50_000)).await;
    job.catch_up(1).await.unwrap();

    sleep(ms(70_000)).await;
    let error = job.catch_up(1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DataLoss);
    assert!(error.to_string().contains(&shard_id(0)) && error.to_string().contains("on_data_loss"), "{error}");
    job.source.on_data_loss = OnDataLoss::Continue;
    job.stream.write(5, 1);
    job.catch_up(1).await.unwrap();
    job.assert_once_in_order();
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_expires_while_it_is_read_is_a_loss() {
    for on_data_loss in [OnDataLoss::Fail, OnDataLoss::Continue] {
        let mut job = Job::new(1);
        job.source.on_data_loss = on_data_loss;
        let stage = job.run(0, 1).await;
        sleep(ms(2000)).await;
        job.stream.split(0);
        job.stream.expire(0);
        job.stream.write(10, 5);
        let outcome = stage.join_timeout(ms(20_000)).await.map(|outcome| outcome.unwrap_err().kind());
        let expected = if on_data_loss == OnDataLoss::Fail { (Some(ErrorKind::DataLoss), 0) } else { (None, 10) };
        assert_eq!((outcome, job.sink.taken().len()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_the_retention_overtakes_reports_it() {
    let mut job = Job::new(1);
    (job.source.max_buffer, job.stream.contents.lock().retention) = (4096, ms(60_000));
    job.stream.write(100, 1);
    job.sink.answer(|_| (ms(20_000), Ok(())));
    assert_eq!(job.run(0, 1).await.join().await.unwrap_err().kind(), ErrorKind::DataLoss);
}

#[tokio::test(start_paused = true)]
async fn every_start_position_is_fixed_once() {
    let ago = StartFrom::Ago(Duration::from_secs(15));
    for (from, earlier) in
        [(StartFrom::TrimHorizon, 3), (StartFrom::Latest, 0), (ago, 1), (StartFrom::At(1_800_000_005_000), 2)]
    {
        let mut job = Job::new(2);
        for _ in 0..3 {
            job.stream.put_in(1, "earlier", 0);
            sleep(ms(10_000)).await;
        }
        job.source.from = from;
        job.run(0, 2).await.stop().await.unwrap();
        job.stream.write(20, 20);
        sleep(ms(60_000)).await;
        job.source.from = StartFrom::Latest;
        job.catch_up(2).await.unwrap();
        assert_eq!(job.sink.taken().len(), 20 + earlier, "{from}");
    }
}

#[tokio::test(start_paused = true)]
async fn newer_and_damaged_state_is_refused_whichever_object_it_is() {
    let job = Job::new(2);
    job.catch_up(2).await.unwrap();
    let sound = job.storage.0.lock().by_name.clone();
    let highest = |folder: &str| sound.keys().rfind(|name| name.starts_with(folder)).unwrap();
    for name in ["subtasks/0/", "subtasks/1/", "streams/"].map(highest) {
        let text = String::from_utf8(sound[name].clone()).unwrap();
        for (body, words) in [
            (text.replace("\"format\": 1", "\"format\": 2"), "newer"),
            (String::new(), "unreadable"),
            (r#"{"format": 1}"#.into(), "unreadable"),
        ] {
            job.storage.0.lock().by_name = sound.clone().into_iter().chain([(name.clone(), body.into())]).collect();
            let error = job.fetcher(0, 2).start().await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::State
                    && error.to_string().contains(name)
                    && error.to_string().contains(words),
                "{error}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_event_follows_its_write() {
    let job = Job::new(1);
    job.stream.write(3, 1);
    let _stage = job.run(0, 1).await;
    let last = || {
        job.sink
            .0
            .lock()
            .events
            .iter()
            .rev()
            .find_map(|event| if let Event::Snapshot(last) = event { Some(last.clone()) } else { None })
    };
    until("a position", || last().is_some_and(|last| last.shards().all(|shard| shard.sequence().is_some()))).await;
    assert!(job.storage.store().load().await.unwrap().shards().eq(last().unwrap().shards()));
}

#[tokio::test]
async fn the_state_of_format_1_opens_whole() {
    let store = StateStore::folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-format-1")).unwrap();
    let state = store.load().await.unwrap();
    let shards: Vec<_> = state
        .shards()
        .map(|shard| format!("{} {:?} {}", shard.shard(), shard.sequence().map(ToString::to_string), shard.is_ended()))
        .collect();
    let mut parked = Vec::new();
    let sideline = shardmux::StoreSideline::new(store, &Default::default());
    sideline
        .list(&Selection::all(), |one| {
            parked.push(format!("{:?} {} {}", one.record.key(), String::from_utf8_lossy(one.record.data()), one.error))
        })
        .await
        .unwrap();
    let found = format!(
        "generation {}\nwatermark {:?}\n{}\n{}\n",
        state.generation(),
        state.watermark(),
        shards.join("\n"),
        parked.join("\n")
    );
    assert_eq!(found, include_str!("../../fixtures/state-format-1.txt"));
}

#[tokio::test(start_paused = true)]
async fn loss_is_reported_where_no_read_has_ever_succeeded() {
    let job = Job::new(1);
    job.stream.contents.lock().retention = ms(60_000);
    job.stream.contents.lock().is_unreadable = true;
    let outcome = job.run(0, 1).await.join_timeout(ms(200_000)).await;
    assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::DataLoss);
}

#[tokio::test(start_paused = true)]
async fn a_child_raises_no_alarm_for_what_its_ancestors_hold() {
    let mut job = Job::new(1);
    job.stream.contents.lock().retention = ms(60_000);
    job.stream.put("nearly expired");
    sleep(ms(58_000)).await;
    job.stream.split(0);
    job.sink.answer(|_| (ms(4000), Ok(())));
    let stage = job.run(0, 1).await;
    sleep(ms(100_000)).await;
    stage.stop().await.unwrap();

    job.stream.merge(1, 2);
    job.stream.split(3);
    job.source.lineage = Lineage::Ignore;
    job.catch_up(1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_view_that_cannot_be_renewed_ends_no_handover() {
    let job = Job::new(2);
    let _stages = (job.run(1, 2).await, job.run(0, 1).await);
    job.storage.0.lock().failing = Some("generations");
    sleep(ms(30_000)).await;
    job.stream.write(80, 40);
    job.sink.until_taken(80).await;
    sleep(ms(5000)).await;
    job.assert_once_in_order();
}
