//! A user's own shard sink, through the public interface and on virtual time.

use std::sync::Arc;

use parking_lot::Mutex;
use shardmux::sink::{AckToken, AnySink, CloseReason, Failure, ShardHandle, ShardSink, Slice};
use shardmux::{Ending, ErrorKind, JobBuilder};
use tokio::time::{Instant, sleep, timeout};

use super::Job;
use crate::support::orders::{Pair, number};
use crate::support::{ms, seeded, until};

type Answer = Box<dyn FnMut(&ShardHandle, &[Pair]) -> Result<(), Failure> + Send>;

/// Acknowledges only when it is flushed, as a sink with one file for each shard would.
#[derive(Clone, Default)]
struct Buffering(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    calls: Vec<String>,
    written: Vec<Pair>,
    answer: Option<Answer>,
    forgets_to_acknowledge: bool,
    writing: usize,
    most_writing: usize,
}

struct OpenFile {
    shard: ShardHandle,
    end: Option<AckToken>,
}

impl Buffering {
    fn answering(answer: impl FnMut(&ShardHandle, &[Pair]) -> Result<(), Failure> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Seen { answer: Some(Box::new(answer)), ..Seen::default() })))
    }

    fn note(&self, shard: &ShardHandle, call: &str) {
        let call = format!("{} {call}", shard.shard().number());
        let calls = &mut self.0.lock().calls;
        if calls.last() != Some(&call) {
            calls.push(call);
        }
    }

    async fn start(&self, builder: JobBuilder) -> shardmux::Job {
        builder.sink(AnySink::per_shard(self.clone())).start().await.unwrap()
    }

    async fn until_written(&self, count: usize) {
        until("the records", || self.0.lock().written.len() >= count).await;
    }
}

impl ShardSink for Buffering {
    type Shard = OpenFile;

    async fn open(&self, shard: ShardHandle) -> Result<OpenFile, Failure> {
        self.note(&shard, "open");
        Ok(OpenFile { shard, end: None })
    }

    async fn write(&self, file: &mut OpenFile, slice: &Slice) -> Result<(), Failure> {
        self.note(&file.shard, "write");
        self.0.lock().writing += 1;
        sleep(ms(500)).await;
        let seen = &mut *self.0.lock();
        seen.most_writing = seen.most_writing.max(seen.writing);
        seen.writing -= 1;
        let pairs: Vec<_> =
            slice.records().map(|record| (record.key().unwrap().into(), number(record.data()))).collect();
        if let Some(answer) = &mut seen.answer {
            answer(&file.shard, &pairs)?;
        }
        seen.written.extend(pairs);
        file.end = Some(slice.end());
        Ok(())
    }

    async fn flush(&self, file: &mut OpenFile) -> Result<(), Failure> {
        self.note(&file.shard, "flush");
        if !self.0.lock().forgets_to_acknowledge
            && let Some(end) = &file.end
        {
            file.shard.ack_through(end);
        }
        Ok(())
    }

    async fn close(&self, file: &mut OpenFile, reason: CloseReason) -> Result<(), Failure> {
        if reason == CloseReason::Revoked
            && let Some(end) = &file.end
        {
            file.shard.ack_through(end);
        }
        self.note(&file.shard, &format!("{reason:?}"));
        Ok(())
    }
}

#[test]
fn it_accepts_more_than_the_budget_and_is_flushed_before_a_shard_ends_or_stops() {
    seeded(1, async {
        let mut job = Job::new(1);
        job.source.max_buffer = 16 << 10;
        job.stream.write(500, 1);
        let sink = Buffering::default();
        let running = sink.start(job.builder(0, 1)).await;
        sink.until_written(500).await;
        running.fetcher().snapshot().await.unwrap();
        assert_eq!(job.stored_offsets().await, [0]);

        job.stream.split(0);
        job.stream.write(3, 1);
        sink.until_written(503).await;
        assert_eq!(running.stop().await.unwrap(), Ending::Stopped);
        let calls_of = |shard: usize| {
            let calls = sink.0.lock().calls.clone();
            let mut own: Vec<_> = calls.iter().filter_map(|call| call.strip_prefix(&format!("{shard} "))).collect();
            own.dedup();
            own.join(" ")
        };
        assert_eq!(calls_of(0), "open write flush Ended");
        assert_eq!(calls_of(job.stream.shard_of("k0")), "open write flush Stopped");
        assert_eq!(job.stored_offsets().await.iter().sum::<u64>(), 503);
    });
}

#[test]
fn a_bounded_run_flushes_at_its_goal_and_waits_for_a_sink_that_forgets_to_acknowledge() {
    seeded(1, async {
        let job = Job::new(1);
        job.stream.write(10, 2);
        let sink = Buffering::default();
        sink.0.lock().forgets_to_acknowledge = true;
        let running = sink.start(job.builder(0, 1).until_caught_up(true)).await;
        let fetcher = running.fetcher();
        let mut ending = Box::pin(running.join());
        assert!(timeout(ms(60_000), &mut ending).await.is_err());
        let snapshot = serde_json::to_string(&*fetcher.snapshot().await.unwrap()).unwrap();
        assert!(snapshot.contains("a flush that has not acknowledged"), "{snapshot}");

        sink.0.lock().forgets_to_acknowledge = false;
        assert_eq!(ending.await.unwrap(), Ending::ReachedGoal);
        assert_eq!(job.stored_offsets().await, [10]);
    });
}

#[test]
fn a_replaced_subtasks_shards_are_revoked_and_what_it_acknowledges_then_is_not_stored() {
    seeded(1, async {
        let job = Job::new(1);
        job.stream.write(3, 1);
        let (old, new) = (Buffering::default(), Buffering::default());
        let replaced = old.start(job.builder(0, 1)).await;
        old.until_written(3).await;
        let successor = new.start(job.builder(0, 1)).await;
        assert_eq!(replaced.join().await.unwrap_err().kind(), ErrorKind::Replaced);
        assert_eq!(old.0.lock().calls, ["0 open", "0 write", "0 Revoked"]);
        new.until_written(3).await;
        successor.fetcher().snapshot().await.unwrap();
        assert_eq!(job.stored_offsets().await, [0]);
    });
}

#[test]
fn it_is_under_the_jobs_workers_pause_and_rate_limit() {
    seeded(1, async {
        let job = Job::new(4);
        let sink = Buffering::default();
        let running = sink.start(job.builder(0, 1).set("dmux.size", 3).set("dmux.rate_limit", 20)).await;
        for size in [1, 2] {
            running.delivery().pause().await.unwrap();
            running.delivery().resize(size).await.unwrap();
            let before = sink.0.lock().written.len();
            job.stream.write(200, 40);
            sleep(ms(5000)).await;
            assert_eq!(sink.0.lock().written.len(), before);

            let resumed = Instant::now();
            running.delivery().resume().await.unwrap();
            sink.until_written(before + 200).await;
            assert!(resumed.elapsed() >= ms(9000));
            assert_eq!(sink.0.lock().most_writing, size);
        }
    });
}

#[test]
fn a_rejected_record_parks_its_key_and_the_records_before_it_do_not_come_again() {
    seeded(1, async {
        let job = Job::new(1);
        job.stream.write(12, 3);
        let done = Arc::<Mutex<Vec<Pair>>>::default();
        let before_failure = done.clone();
        let sink =
            Buffering::answering(move |_, pairs| match pairs.iter().position(|pair| *pair == ("k1".into(), 1)) {
                Some(place) => {
                    before_failure.lock().extend_from_slice(&pairs[..place]);
                    Err(Failure::reject("too large").at(place))
                }
                None => Ok(()),
            });
        let running = sink.start(job.builder(0, 1).set("dmux.sideline.max_keys", 5).until_caught_up(true)).await;
        assert_eq!(running.join().await.unwrap(), Ending::ReachedGoal);
        let parked = job.parked_pairs().await;
        assert_eq!(parked, [1, 2, 3].map(|n| ("k1".to_owned(), n)));
        job.stream
            .written()
            .assert_once_in_order(&[done.lock().clone(), sink.0.lock().written.clone(), parked].concat());
    });
}

#[test]
fn a_rewound_shard_is_opened_again_at_its_position_without_a_close() {
    seeded(1, async {
        let job = Job::new(1);
        job.stream.write(5, 1);
        let mut has_crashed = false;
        let sink = Buffering::answering(move |shard, pairs| {
            if pairs.len() == 2 && !std::mem::replace(&mut has_crashed, true) {
                shard.rewind("the buffer is lost");
                return Err(Failure::retry("crashed"));
            }
            Ok(())
        });
        let running = sink.start(job.builder(0, 1)).await;
        sink.until_written(5).await;
        job.stream.write(2, 1);
        sink.until_written(12).await;
        running.stop().await.unwrap();
        assert_eq!(sink.0.lock().calls, ["0 open", "0 write", "0 open", "0 write", "0 flush", "0 Stopped"]);
        assert_eq!(job.stored_offsets().await, [7]);
    });
}

#[test]
fn a_panic_or_a_fatal_failure_stops_the_job_and_settles_nothing() {
    for (sink, kind) in [
        (Buffering::answering(|_, _| panic!("on purpose")), ErrorKind::Panic),
        (Buffering::answering(|_, _| Err(Failure::fatal("the disk is gone"))), ErrorKind::Sink),
    ] {
        seeded(1, async {
            let job = Job::new(1);
            job.stream.write(5, 1);
            assert_eq!(sink.start(job.builder(0, 1)).await.join().await.unwrap_err().kind(), kind);
            assert_eq!(job.stored_offsets().await, [0]);
        });
    }
}
