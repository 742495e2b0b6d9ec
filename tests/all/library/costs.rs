//! What reshards and stuck records cost in bytes and virtual time.

use shardmux::StartFrom;
use shardmux::dmux::Failure;
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::ms;

/// One shard that is split and merged in turn, with a record before each step.
fn resharded(times: usize) -> Job {
    let job = Job::new(1);
    for _ in 0..times {
        job.stream.put("k");
        match job.stream.open()[..] {
            [lower, upper] => job.stream.merge(lower, upper),
            ref open => job.stream.split(open[0]),
        }
    }
    job
}

#[tokio::test(start_paused = true)]
async fn stored_bytes_grow_in_step_with_reshards_at_any_parallelism() {
    for parallelism in [1, 3] {
        let mut written = Vec::new();
        for times in [20, 200] {
            let mut job = resharded(times);
            // Snapshots by the clock cost what they cost. These are the bytes that the ends themselves cause.
            job.snapshots.interval = ms(3_600_000);
            job.catch_up(parallelism).await.unwrap();
            job.assert_once_in_order();
            let objects = job.storage.0.lock();
            assert!(
                !objects.by_name.keys().any(|name| name.contains("ends")),
                "the last snapshot replaces the notices"
            );
            written.push(objects.bytes_written);
        }
        assert!(written[1] < 11 * written[0], "{written:?} at parallelism {parallelism}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_from_latest_waits_for_no_past_reshard() {
    let mut job = resharded(40);
    job.source.from = StartFrom::Latest;
    sleep(ms(2000)).await;
    let began = Instant::now();
    let _stages = (job.run(0, 2).await, job.run(1, 2).await);
    job.stream.put("live");
    job.sink.until_taken(1).await;
    assert!(began.elapsed() < ms(500), "{:?}", began.elapsed());
    assert_eq!(job.sink.taken(), [("live".into(), 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_rare_stuck_key_stalls_neither_its_shard_nor_a_record_that_needs_the_overdraft() {
    let mut job = Job::new(1);
    job.source.max_buffer = 256 << 10;
    for n in 0..5000 {
        job.stream.put(&if n % 200 == 0 { "stuck".into() } else { format!("k{}", n % 50) });
    }
    job.stream.put("large");
    job.stream.amend(0, serde_json::json!({"padding": "x".repeat(300_000)}));
    job.sink.answer(|(key, _)| (ms(0), if key == "stuck" { Err(Failure::retry("no")) } else { Ok(()) }));
    let stage = job.run(0, 1).await;
    job.sink.until_taken(5001 - 25).await;

    // The copies are the same records at the same offsets, for this run and for the next.
    job.sink.answer(|(key, n)| (ms(0), if key == "stuck" && *n >= 10 { Err(Failure::retry("no")) } else { Ok(()) }));
    job.sink.until_taken(5001 - 15).await;
    stage.stop().await.unwrap();
    job.sink.answer(|_| (ms(0), Ok(())));
    job.catch_up(1).await.unwrap();
    job.assert_once_in_order();
}
