//! The fetcher without the Dmux stage, and its hooks.

use shardmux::{ErrorKind, Fetched, Fetcher, RawRecord, Record, Shard, ShardAssigner};
use tokio::time::sleep;

use super::Job;
use crate::support::ms;
use crate::support::orders::{number, pair};

pub async fn next_records<T: Send + Sync + 'static>(fetcher: &Fetcher<T>) -> Vec<Record<T>> {
    loop {
        if let Fetched::Records(records) = fetcher.next().await.unwrap().unwrap() {
            return records;
        }
    }
}

async fn end_of(fetcher: &Fetcher) -> shardmux::Result<()> {
    while fetcher.next().await?.is_some() {}
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn only_acknowledged_records_move_the_position_and_the_rest_come_again() {
    let job = Job::new(1);
    job.stream.write(6, 6);
    let fetcher = job.fetcher(0, 1).start().await.unwrap();
    let (records, handle) = (next_records(&fetcher).await, fetcher.handle());
    for acknowledged in [&records[3..5], &records[..2], &records[..2]] {
        fetcher.acknowledge(acknowledged);
    }
    let snapshot = handle.snapshot().await.unwrap();
    assert_eq!(snapshot.shards().next().unwrap().sequence().unwrap().as_str(), records[1].raw().sequence());
    assert!(handle.shards().await.unwrap().iter().eq(snapshot.shards()));
    handle.shutdown();
    end_of(&fetcher).await.unwrap();
    handle.join().await.unwrap();
    assert_eq!(handle.snapshot().await.unwrap_err().kind(), ErrorKind::Stopped);

    let again = next_records(&job.fetcher(0, 1).start().await.unwrap()).await;
    assert_eq!(again.iter().map(|record| record.raw().offset()).collect::<Vec<_>>(), [2, 5]);
}

#[tokio::test(start_paused = true)]
async fn settled_ranges_are_not_applied_to_other_records_once_theirs_have_expired() {
    let job = Job::new(1);
    job.stream.write(6, 6);
    let fetcher = job.fetcher(0, 1).start().await.unwrap();
    let handle = fetcher.handle();
    fetcher.acknowledge(&next_records(&fetcher).await[1..3]);
    drop(fetcher);
    handle.join().await.unwrap();
    job.stream.contents.lock().shards[0].records.drain(..3);
    let again = next_records(&job.fetcher(0, 1).start().await.unwrap()).await;
    assert_eq!(again.iter().map(pair).collect::<Vec<_>>(), job.stream.written().pairs[3..]);
}

#[tokio::test(start_paused = true)]
async fn the_first_error_is_the_one_reported() {
    let fetcher = Job::new(1).fetcher(0, 1).start().await.unwrap();
    fetcher.handle().stop_with_error(anyhow::anyhow!("first"));
    fetcher.handle().stop_with_error(anyhow::anyhow!("second"));
    assert_eq!(end_of(&fetcher).await.unwrap_err().to_string(), "first");
    assert_eq!(fetcher.handle().join().await.unwrap_err().to_string(), "first");
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_shards_task_stops_everything() {
    let job = Job::new(3);
    job.stream.write(1, 1);
    let explosive = |_: RawRecord<'_>| -> anyhow::Result<Option<()>> { panic!("boom") };
    let stage = job.connect(job.configure(Fetcher::typed(job.storage.store(), explosive), 0, 1)).await.unwrap();
    let error = stage.join().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Panic && error.to_string().contains("boom"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn skipped_records_move_the_position_and_keep_the_others_offsets() {
    let job = Job::new(1);
    job.stream.write(6, 1);
    let even = |record: RawRecord<'_>| Ok(Some(number(record.data())).filter(|n| n % 2 == 0));
    let fetcher = job.configure(Fetcher::typed(job.storage.store(), even), 0, 1).start().await.unwrap();
    let records = next_records(&fetcher).await;
    assert_eq!(
        records.iter().map(|record| (*record.value(), record.raw().offset())).collect::<Vec<_>>(),
        [(0, 0), (2, 2), (4, 4)]
    );
    fetcher.acknowledge(&records);
    let last = job.stream.contents.lock().shards[0].records[5].sequence.to_string();
    assert_eq!(fetcher.handle().shards().await.unwrap()[0].sequence().unwrap().as_str(), last);
}

#[tokio::test(start_paused = true)]
async fn a_shard_assigner_of_ones_own_decides_ownership() {
    struct Pairs;
    impl ShardAssigner for Pairs {
        fn assign(&self, shard: &Shard, _parallelism: u32) -> u64 {
            shard.number() / 2
        }
    }
    let fetcher = Job::new(6).fetcher(0, 2).shard_assigner(Pairs).start().await.unwrap();
    let owned = fetcher.handle().shards().await.unwrap();
    assert_eq!(owned.iter().map(|shard| &shard.shard()[19..]).collect::<Vec<_>>(), ["0", "1", "4", "5"]);
}

#[tokio::test(start_paused = true)]
async fn stuck_shards_fill_only_their_share_of_the_budget() {
    let mut job = Job::new(4);
    job.source.max_buffer = 256 << 10;
    for index in 0..8000 {
        job.stream.put_in(index % 4, &format!("shard {}", index % 4), 0);
    }
    let (fetcher, mut held, mut flowed) = (job.fetcher(0, 1).start().await.unwrap(), 0, 0);
    while flowed < 2000 {
        let records =
            tokio::time::timeout(ms(60_000), next_records(&fetcher)).await.expect("the healthy shard stalled");
        if records[0].key() == Some("shard 3") {
            flowed += records.len();
            fetcher.acknowledge(&records);
        } else {
            held += records.len();
        }
    }
    assert!((100..(256 << 10) / 384).contains(&held), "{held} tiny records are held");
}

#[tokio::test(start_paused = true)]
async fn a_thousand_idle_shards_are_polled_on_time_beside_a_full_one() {
    let mut job = Job::new(1000);
    (job.source.max_buffer, job.snapshots.interval, job.source.discovery_interval) = (1 << 20, ms(60_000), ms(60_000));
    for _ in 0..5000 {
        job.stream.put_in(0, "stuck", 0);
    }
    job.sink.answer(|(key, _)| (ms(if key == "stuck" { 3_600_000 } else { 0 }), Ok(())));
    let _stage = job.run(0, 1).await;
    sleep(ms(2000)).await;
    for shard in 1..1000 {
        job.stream.put_in(shard, &format!("k{shard}"), 0);
    }
    sleep(ms(252)).await;
    assert_eq!(job.sink.taken().len(), 999);
}

#[tokio::test(start_paused = true)]
async fn a_small_stuck_record_leaves_the_overdraft_to_a_large_one() {
    let mut job = Job::new(2);
    (job.source.max_buffer, job.stream.contents.lock().page_records) = (64 << 10, 1);
    let put_large = |shard| {
        job.stream.put_in(shard, "large", 0);
        job.stream.amend(shard, serde_json::json!({"padding": "x".repeat(100_000)}));
    };
    put_large(0);
    job.stream.put_in(0, "stuck", 0);
    job.sink.answer(|(key, _)| (ms(if key == "stuck" { 3_600_000 } else { 0 }), Ok(())));
    let _stage = job.run(0, 1).await;
    sleep(ms(5000)).await;
    put_large(1);
    job.sink.until_taken(2).await;
}

#[tokio::test(start_paused = true)]
async fn a_shard_reads_on_only_when_its_waiting_pages_are_taken() {
    let job = Job::new(1);
    job.stream.write(10, 1);
    let fetcher = job.fetcher(0, 1).start().await.unwrap();
    sleep(ms(5000)).await;
    job.stream.write(9000, 1);
    sleep(ms(5000)).await;
    assert_eq!(next_records(&fetcher).await.len(), 10);
    job.stream.write(1, 1);
    sleep(ms(5000)).await;
    // Had the shard read on behind its large page, the next page would lack this record.
    job.stream.write(1, 1);
    assert_eq!((next_records(&fetcher).await.len(), next_records(&fetcher).await.len()), (9000, 2));
}
