//! Decoding, filters and time ranges, on virtual time.

use std::collections::BTreeMap;

use shardmux::{DecodeStep, Fetched, StartFrom};
use tokio::time::sleep;

use super::Job;
use crate::support::{ms, seeded};

/// Each run decodes at random, settles a random part of what it is given, and then stops or crashes.
#[test]
fn a_change_of_decoding_skips_no_record_and_reuses_no_offset() {
    for seed in 0..150 {
        seeded(seed, async {
            let mut job = Job::new(1);
            job.source.max_buffer = 4 << 10;
            job.snapshots.interval = ms(3_600_000);
            for record in 0..12 {
                job.stream.put("k");
                let rows: Vec<_> =
                    (0..3).map(|row| (0..2).map(|cell| record * 6 + row * 2 + cell).collect::<Vec<u64>>()).collect();
                job.stream.contents.lock().shards[0].records.last_mut().unwrap().data =
                    serde_json::to_vec(&rows).unwrap();
            }
            let mut by_offset = BTreeMap::new();
            let mut settled = String::new();
            for is_last in [false, false, false, false, true] {
                job.source.decode = vec![DecodeStep::JsonValues; fastrand::usize(..3)];
                let fetcher = job.fetcher(0, 1).until_caught_up(true).start().await.unwrap();
                let mut left = if is_last { usize::MAX } else { fastrand::usize(..12) };
                // A record that is left unsettled keeps the run from ending.
                let give_up_at = tokio::time::Instant::now() + ms(60_000);
                while left > 0
                    && let Ok(next) = tokio::time::timeout_at(give_up_at, fetcher.next()).await
                    && let Some(fetched) = next.unwrap()
                {
                    let Fetched::Records(records) = fetched else { continue };
                    for record in records {
                        let data = String::from_utf8(record.data().into()).unwrap();
                        assert_eq!(
                            *by_offset.entry(record.raw().offset()).or_insert(data.clone()),
                            data,
                            "seed {seed}"
                        );
                        if is_last || (left > 0 && fastrand::u8(..5) > 0) {
                            settled += &format!(" {data}");
                            fetcher.acknowledge(&[record]);
                            left -= 1;
                        } else {
                            left = left.min(2).saturating_sub(1);
                        }
                    }
                }
                job.storage.0.lock().failing = fastrand::bool().then_some("");
                let handle = fetcher.handle();
                drop(fetcher);
                handle.join().await.ok();
                job.storage.0.lock().failing = None;
            }
            let numbers: Vec<u64> = settled.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect();
            assert!((0..72).all(|number| numbers.contains(&number)), "seed {seed}");
        });
    }
}

#[test]
fn filtered_records_are_settled_and_move_the_watermark() {
    seeded(1, async {
        let mut job = Job::new(1);
        job.source.filter = vec![r#"{"data": {"n": [0]}}"#.into()];
        job.stream.write(2, 1);
        sleep(ms(60_000)).await;
        job.stream.write(2, 1);
        let last_arrival = job.stream.now();
        job.catch_up(1).await.unwrap();
        assert_eq!(job.sink.taken(), [("k0".into(), 0)]);
        let state = job.storage.store().load().await.unwrap();
        assert_eq!(state.shards().next().unwrap().watermark(), Some(last_arrival - 1001));
    });
}

#[test]
fn until_ends_at_its_time_at_any_parallelism_through_reshards_and_the_next_run_goes_on() {
    for seed in 0..40 {
        seeded(seed, async {
            let mut job = Job::new(2);
            let start = job.stream.now();
            let stream = job.stream.clone();
            let writer = tokio::spawn(async move {
                for _ in 0..12 {
                    stream.write(20, 10);
                    if fastrand::bool() {
                        stream.reshard_at_random();
                    }
                    sleep(ms(5000)).await;
                }
            });
            // The time lies in the past or in the future.
            sleep(ms(fastrand::u64(..60_000))).await;
            let rounds = fastrand::usize(..12);
            job.source.until = Some(StartFrom::At(start + 5000 * rounds as i64));
            let parallelism = fastrand::u32(1..4);
            let runs = (0..parallelism).map(async |index| job.run(index, parallelism).await.join().await);
            let all = tokio::time::timeout(ms(600_000), futures_util::future::try_join_all(runs));
            all.await.unwrap_or_else(|_| panic!("seed {seed} never ended")).unwrap();
            assert_eq!(job.sink.taken().len(), 20 * rounds, "seed {seed}");

            writer.await.unwrap();
            job.source.until = None;
            job.catch_up(2).await.unwrap();
            job.assert_once_in_order();
        });
    }
}

#[test]
fn a_time_may_be_a_date_or_days_ago() {
    assert_eq!("1970-01-02".parse::<StartFrom>().unwrap(), StartFrom::At(86_400_000));
    assert_eq!("1d12h ago".parse::<StartFrom>().unwrap(), "1.5d".parse().unwrap());
    assert!(
        ["d", "1d1d", "2026-13-01", "20261226", "2026-12-26T10:00"]
            .iter()
            .all(|text| text.parse::<StartFrom>().is_err())
    );
}

fn put_packed(job: &Job, shard: usize, key: &str, data: &[u8]) {
    job.stream.put_in(shard, key, 0);
    job.stream.contents.lock().shards[shard].records.last_mut().unwrap().data = zstd::encode_all(data, 1).unwrap();
}

#[test]
fn behind_a_slow_consumer_shards_take_turns_with_their_large_records() {
    seeded(1, async {
        let mut job = Job::new(2);
        job.source.max_buffer = 512 << 10;
        job.source.decode = vec![DecodeStep::Zstd, DecodeStep::JsonValues];
        let parts = serde_json::to_vec(&vec!["x".repeat(32 << 10); 40]).unwrap();
        for _ in 0..8 {
            put_packed(&job, 0, "first", &parts);
            put_packed(&job, 1, "second", &parts);
        }
        let fetcher = job.fetcher(0, 1).start().await.unwrap();
        let mut keys = Vec::new();
        while keys.len() < 6 * 40 {
            let Some(Fetched::Records(records)) = fetcher.next().await.unwrap() else { continue };
            for record in records {
                sleep(ms(500)).await;
                keys.push(record.key().unwrap().to_owned());
                fetcher.acknowledge(&[record]);
            }
        }
        let firsts = keys.iter().filter(|key| *key == "first").count();
        assert!((2 * 40..=4 * 40).contains(&firsts), "{firsts} of {}", keys.len());
    });
}

#[test]
fn shards_that_wait_to_decode_keep_their_reads_while_the_budget_has_room() {
    seeded(1, async {
        let mut job = Job::new(25);
        job.source.max_buffer = 48 << 20;
        job.source.decode = vec![DecodeStep::Zstd];
        put_packed(&job, 0, "past the budget", &vec![0; 50 << 20]);
        let mut large: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(900_000).collect();
        large.resize(1_100_000, 0);
        let fetcher = job.fetcher(0, 1).start().await.unwrap();
        let mut taken = 0;
        while taken < 25 {
            let Some(Fetched::Records(records)) = fetcher.next().await.unwrap() else { continue };
            if taken == 0 {
                for shard in 1..25 {
                    put_packed(&job, shard, "large", &large);
                }
                sleep(ms(2000)).await;
            }
            let records: Vec<_> = records.into_iter().collect();
            taken += records.len();
            fetcher.acknowledge(&records);
        }
        assert_eq!(job.stream.contents.lock().records_served, 25);
    });
}
