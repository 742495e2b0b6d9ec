//! The archive on virtual time, where a request or a read can be made to fail at the right moment.

use serde_json::{Value, json};
use shardmux::dmux::DmuxHandle;
use shardmux::{StartFrom, Storage, async_trait};
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::memory::MemoryStorage;
use crate::support::{ms, seeded, until};

const MINUTE: i64 = 60_000;

#[derive(Clone, Default)]
pub(super) struct Lake {
    pub storage: MemoryStorage,
    /// The share of writes of data files that fail.
    flakiness: f64,
}

#[async_trait]
impl Storage for Lake {
    async fn create(&self, path: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        anyhow::ensure!(path.starts_with('_') || fastrand::f64() >= self.flakiness, "slow down");
        self.storage.create(path, body).await
    }

    async fn read(&self, path: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.storage.read(path).await
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        Ok(self.paths(|path| path.starts_with(folder)))
    }

    async fn delete(&self, path: &str) -> anyhow::Result<()> {
        self.storage.delete(path).await
    }
}

impl Lake {
    fn paths(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        self.storage.0.lock().by_name.keys().filter(|path| is_wanted(path)).cloned().collect()
    }

    fn is_marked(&self, time: i64, below: &str) -> bool {
        let minute = jiff::Timestamp::from_millisecond(time).unwrap().strftime("%Y%m%d%H%M").to_string();
        self.storage.0.lock().by_name.contains_key(&format!("{minute}/{below}_SUCCESS"))
    }

    async fn start(&self, job: &Job, is_bounded: bool, mut sink: Value) -> DmuxHandle {
        sink["path"] = "lake".into();
        let builder = job.fetcher(0, 1).until_caught_up(is_bounded);
        shardmux::test_support::archive(builder, None, &sink, self.clone()).await.unwrap()
    }
}

#[test]
fn a_file_that_fails_under_memory_pressure_is_tried_again_before_its_interval() {
    seeded(1, async {
        let mut job = Job::new(1);
        job.source.max_buffer = 1 << 20;
        let lake = Lake::default();
        let _stage =
            lake.start(&job, false, json!({"partition": "n={/n}", "compression": "none", "roll_interval": "1h"})).await;
        lake.storage.0.lock().failing = Some("n=");
        job.stream.write(1200, 1);
        until("a failure", || lake.storage.0.lock().requests.iter().any(|(_, path)| path.starts_with("n="))).await;
        lake.storage.0.lock().failing = None;
        let healed = Instant::now();
        until("files", || lake.paths(|path| path.starts_with("n=")).len() > 500).await;
        assert!(healed.elapsed() < ms(10_000));
    });
}

#[test]
fn a_stop_stores_hundreds_of_files_in_time_although_one_write_in_twenty_fails() {
    for seed in 0..5 {
        seeded(seed, async {
            let job = Job::new(1);
            let lake = Lake { flakiness: 0.05, ..Lake::default() };
            job.stream.write(600, 1);
            let stage = lake.start(&job, false, json!({"partition": "n={/n}", "compression": "none"})).await;
            // Long enough to read all, and well before the files are due.
            sleep(ms(60_000)).await;
            assert_eq!(lake.paths(|path| path.starts_with("n=")), [""; 0]);
            stage.stop().await.unwrap();
            assert_eq!(lake.paths(|path| path.starts_with("n=")).len(), 600);
        });
    }
}

#[test]
fn a_partition_is_marked_although_its_late_file_was_open_when_its_period_was() {
    seeded(1, async {
        let mut job = Job::new(2);
        job.watermarks.timestamp = "/t".into();
        let lake = Lake::default();
        let old = job.stream.now() - 10 * MINUTE;
        let _stage = lake.start(&job, false, json!({"partition": "%Y%m%d%H%M/n={/n}", "roll_interval": "20s"})).await;
        job.stream.put_in(0, "a", job.stream.now());
        sleep(ms(15_000)).await;
        job.stream.put_in(1, "b", job.stream.now());
        sleep(ms(7000)).await;
        job.stream.put_in(0, "a", old);
        until("the marker", || lake.is_marked(old, "n=1/")).await;
    });
}

#[test]
fn bounded_runs_mark_by_event_time_past_an_empty_shard_and_up_to_their_end() {
    for has_end in [false, true] {
        seeded(1, async {
            let mut job = Job::new(2);
            job.watermarks.timestamp = "/t".into();
            let lake = Lake::default();
            let first = job.stream.now();
            job.stream.put_in(0, "a", first);
            sleep(ms(300_000)).await;
            if has_end {
                job.stream.put_in(0, "a", job.stream.now());
                job.source.until = Some(StartFrom::At(first + 3 * MINUTE));
                job.watermarks.timestamp = "arrival".into();
            }
            lake.start(&job, !has_end, json!({"partition": "%Y%m%d%H%M"})).await.join().await.unwrap();
            until("the marker", || lake.is_marked(first, "")).await;
        });
    }
}

#[test]
fn a_record_with_a_wild_event_time_goes_into_the_partition_of_its_arrival() {
    seeded(1, async {
        let mut job = Job::new(1);
        job.watermarks.timestamp = "/t".into();
        let lake = Lake::default();
        job.stream.put_in(0, "in-no-unit", 99_000_000_000_000_000);
        job.stream.put_in(0, "before-year-1", -99_000_000_000_000);
        lake.start(&job, true, json!({"partition": "%Y"})).await.join().await.unwrap();
        let files = lake.paths(|path| !path.starts_with('_'));
        assert!(files.len() == 1 && files[0].starts_with("2027/"), "{files:?}");
    });
}
