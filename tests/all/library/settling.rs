//! Only a real answer moves a position, on virtual time.

use std::time::Duration;

use shardmux::dmux::{Failure, Sink};
use shardmux::test_support;
use shardmux::{ErrorKind, OnDataLoss, Record, Selection, StartFrom};
use tokio::time::{Instant, sleep};

use super::Job;
use super::delivery::Service;
use crate::support::{ms, until_async};

#[tokio::test(start_paused = true)]
async fn one_lucky_success_in_an_outage_parks_nothing() {
    for lucky_request in [5, 40, 150] {
        let mut job = Job::parking_after(2);
        job.dmux.size = 32;
        for n in 0..300 {
            job.stream.put(&format!("key{n}"));
        }
        let (start, mut requests) = (Instant::now(), 0);
        let service = Service::new(move |_| {
            requests += 1;
            if requests == lucky_request || start.elapsed().as_secs() > 300 {
                Ok(())
            } else {
                Err(Failure::retry("500"))
            }
        });
        let _stage = job.deliver_to(&service).await;
        sleep(Duration::from_secs(330)).await;
        assert_eq!(job.parked_pairs().await, []);
        job.stream.written().assert_once_in_order(&service.taken());
    }
}

#[tokio::test(start_paused = true)]
async fn parked_keys_hold_their_later_records_back_without_a_sideline() {
    let mut job = Job::parking_after(0);
    job.sink.answer(|_| (ms(0), Err(Failure::reject("bad"))));
    job.stream.put("bad");
    job.catch_up(1).await.unwrap();
    job.dmux.sideline = None;
    job.sink.answer(|_| (ms(0), Ok(())));
    job.stream.put("bad");
    job.stream.put("good");
    job.catch_up(1).await.unwrap();
    assert_eq!(job.sink.taken(), [("good".into(), 0)]);
    assert_eq!(job.parked_pairs().await.len(), 2);
}

#[derive(Clone)]
struct OneGenerationAtATime;

impl Sink<Record> for OneGenerationAtATime {
    async fn consume(&mut self, _record: &Record) -> Result<(), Failure> {
        Ok(())
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let is_uniform = records.iter().all(|record| record.raw().generation() == records[0].raw().generation());
        if is_uniform { Ok(()) } else { Err(Failure::fatal("a batch of two generations")) }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replayed_batch_holds_one_generation() {
    let mut job = Job::parking_after(0);
    job.sink.answer(|_| (ms(0), Err(Failure::reject("bad"))));
    job.stream.write(6, 2);
    job.catch_up(1).await.unwrap();
    test_support::reset(&job.storage.store(), "orders", &job.stream.listing(), StartFrom::TrimHorizon).await.unwrap();
    job.catch_up(1).await.unwrap();
    job.dmux.batch_size = 100;
    job.dmux.batch_per_key = 0;
    assert_eq!(job.sideline().replay_with(&Selection::all(), OneGenerationAtATime, &job.dmux).await.unwrap(), 12);
}

#[tokio::test(start_paused = true)]
async fn a_start_before_the_retention_is_a_loss_except_at_its_very_edge() {
    let day = 24 * 3_600_000;
    for (ago, policy, expected) in [
        (2 * day, OnDataLoss::Fail, Some(ErrorKind::DataLoss)),
        (2 * day, OnDataLoss::Continue, None),
        (day + 30_000, OnDataLoss::Fail, None),
    ] {
        let mut job = Job::new(1);
        job.stream.put("k");
        job.source.from = StartFrom::At(job.stream.now() - ago);
        job.source.on_data_loss = policy;
        assert_eq!(job.catch_up(1).await.err().map(|error| error.kind()), expected);
        assert_eq!(job.sink.taken().len(), usize::from(expected.is_none()));
        assert_eq!(job.storage.bytes() == 0, expected.is_some(), "a refused run stores nothing");
    }
}

#[tokio::test(start_paused = true)]
async fn subtasks_share_a_relative_until_and_one_that_has_reached_it_starts_a_new_one() {
    let mut job = Job::new(2);
    job.source.until = Some("1m".parse().unwrap());
    job.stream.put_in(0, "early0", 0);
    job.stream.put_in(1, "early1", 0);
    sleep(ms(70_000)).await;
    job.stream.put_in(0, "late0", 0);
    job.stream.put_in(1, "late1", 0);
    job.run(0, 2).await.join().await.unwrap();
    sleep(ms(70_000)).await;
    job.run(1, 2).await.join().await.unwrap();
    assert_eq!(job.sink.taken().len(), 2);
    let _stages = [job.run(0, 2).await, job.run(1, 2).await];
    until_async("the later records", async || job.sink.taken().len() == 4).await;
}
