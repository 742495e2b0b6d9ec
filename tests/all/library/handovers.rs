//! A fleet's handovers while the sink or the store is slow or down.

use std::time::Duration;

use serde_json::json;
use shardmux::{Fetcher, FleetSettings, StateStore, Storage, async_trait};
use tokio::time::sleep;

use super::Job;
use super::archive::Lake;
use crate::support::memory::MemoryStorage;
use crate::support::{ms, seeded, until};

struct SlowStorage {
    storage: MemoryStorage,
    delay: fn() -> Duration,
}

#[async_trait]
impl Storage for SlowStorage {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        sleep((self.delay)()).await;
        self.storage.create(name, body).await
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        sleep((self.delay)()).await;
        self.storage.read(name).await
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        sleep((self.delay)()).await;
        self.storage.list(folder).await
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        sleep((self.delay)()).await;
        self.storage.delete(name).await
    }
}

impl Job {
    async fn join_on_slow_store(&self, parallelism: u32, delay: fn() -> Duration) -> shardmux::dmux::DmuxHandle {
        let store = StateStore::new("slow", SlowStorage { storage: self.storage.clone(), delay });
        self.join_with(self.configure(Fetcher::builder(store), 0, 1), parallelism, self.sink.clone()).await.unwrap()
    }

    /// One key on each of two shards, whose first call takes a minute.
    fn with_slow_first_calls() -> Self {
        let job = Self::new(2);
        for shard in [0, 1, 0, 1] {
            job.stream.put_in(shard, &format!("k{shard}"), 0);
        }
        let mut calls = 0;
        job.sink.answer(move |_| {
            calls += 1;
            (ms(if calls <= 2 { 60_000 } else { 0 }), Ok(()))
        });
        job
    }
}

#[test]
fn a_handover_waits_for_a_call_that_outlasts_the_drain_timeout() {
    seeded(1, async {
        let job = Job::with_slow_first_calls();
        let _first = job.join(2).await;
        until("both calls", || job.sink.0.lock().tried.len() == 2).await;
        let _second = job.join(2).await;
        job.until_shares(&[1, 1], 80_000).await;
        job.finish().await;
        assert_eq!(job.sink.0.lock().tried.len(), 4, "a record was sent by both members");
    });
}

#[test]
fn a_handover_that_ends_while_the_store_is_down_repeats_nothing() {
    seeded(1, async {
        let job = Job::with_slow_first_calls();
        let _first = job.join(2).await;
        let _second = job.join(2).await;
        sleep(ms(55_000)).await;
        job.storage.0.lock().failing = Some("");
        sleep(ms(25_000)).await;
        job.storage.0.lock().failing = None;
        job.until_shares(&[1, 1], 30_000).await;
        job.finish().await;
        sleep(ms(30_000)).await;
        job.assert_once_in_order();
    });
}

#[test]
fn a_handover_waits_for_an_archive_that_is_down() {
    seeded(1, async {
        let (job, lake) = (Job::new(2), Lake::default());
        let sink = json!({"path": "lake", "partition": "all", "compression": "none"});
        let join =
            || shardmux::test_support::archive(job.fetcher(0, 2), Some(FleetSettings::default()), &sink, lake.clone());
        job.stream.write(20, 10);
        let first = join().await.unwrap();
        job.until_shares(&[2], 10_000).await;
        lake.storage.0.lock().failing = Some("all/");
        let _second = join().await.unwrap();
        assert!(first.join_timeout(ms(120_000)).await.is_none(), "the first member has exited");
        lake.storage.0.lock().failing = None;
        job.until_shares(&[1, 1], 30_000).await;
    });
}

#[test]
fn eight_members_that_start_together_share_sixteen_indexes_evenly() {
    for seed in 0..10 {
        seeded(seed, async {
            let job = Job::new(16);
            let joins = (0..8).map(|_| job.join_on_slow_store(16, || ms(fastrand::u64(..60))));
            let _members = futures_util::future::join_all(joins).await;
            job.until_shares(&[2; 8], 40_000).await;
        });
    }
}

#[test]
fn a_fleet_delivers_on_a_store_that_takes_most_of_a_heartbeat_for_each_request() {
    seeded(1, async {
        let job = Job::new(4);
        job.stream.write(40, 8);
        let joins = (0..2).map(|_| job.join_on_slow_store(4, || ms(1600)));
        let _members = futures_util::future::join_all(joins).await;
        job.finish().await;
    });
}
