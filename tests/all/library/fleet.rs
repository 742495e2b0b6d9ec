//! Members of a fleet, on virtual time and at default heartbeats.

use std::collections::BTreeMap;

use serde_json::Value;
use shardmux::dmux::{Dmux, DmuxHandle};
use shardmux::{ErrorKind, Fetched, FetcherBuilder, FleetSettings};
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::memory::Collector;
use crate::support::{ms, seeded, until};

impl Job {
    pub(super) async fn join_with(
        &self,
        builder: FetcherBuilder,
        parallelism: u32,
        sink: Collector,
    ) -> shardmux::Result<DmuxHandle> {
        let mut settings = FleetSettings::default();
        settings.rebalance_interval = ms(10_000);
        Dmux::new(self.dmux.clone()).connect(builder.join_fleet(parallelism, settings).await?, sink)
    }

    pub(super) async fn join(&self, parallelism: u32) -> DmuxHandle {
        self.join_with(self.fetcher(0, 1), parallelism, self.sink.clone()).await.unwrap()
    }

    /// The member that each index's last snapshot names, unless it has stopped.
    fn holders(&self) -> BTreeMap<u64, String> {
        let objects = self.storage.0.lock();
        let snapshots =
            objects.by_name.iter().filter(|(name, _)| name.starts_with("subtasks/") && !name.contains("ends"));
        let snapshots = snapshots.map(|(_, body)| serde_json::from_slice::<Value>(body).unwrap());
        let last: BTreeMap<_, _> =
            snapshots.map(|snapshot| (snapshot["subtask"].as_u64().unwrap(), snapshot)).collect();
        let running = last.into_iter().filter(|(_, snapshot)| snapshot["stopped"] == false);
        running.filter_map(|(index, snapshot)| Some((index, snapshot["member"].as_str()?.into()))).collect()
    }

    fn shares(&self) -> Vec<usize> {
        let mut counts = BTreeMap::<_, usize>::new();
        for member in self.holders().into_values() {
            *counts.entry(member).or_default() += 1;
        }
        let mut shares: Vec<_> = counts.into_values().collect();
        shares.sort_unstable();
        shares
    }

    pub(super) async fn until_shares(&self, expected: &[usize], most_millis: u64) {
        let began = Instant::now();
        until(&format!("shares of {expected:?}"), || self.shares() == expected).await;
        assert!(began.elapsed() <= ms(most_millis), "shares of {expected:?} took {:?}", began.elapsed());
    }

    fn keep_writing(&self) -> tokio::task::JoinHandle<()> {
        let stream = self.stream.clone();
        tokio::spawn(async move {
            loop {
                stream.write(4, 4);
                sleep(ms(100)).await;
            }
        })
    }

    pub(super) async fn finish(&self) {
        self.sink.until_taken(self.stream.written().pairs.len()).await;
        self.assert_once_in_order();
    }
}

#[test]
fn a_rolling_deploy_through_reshards_repeats_nothing() {
    seeded(1, async {
        let job = Job::new(4);
        job.sink.answer(|_| (ms(40), Ok(())));
        let mut members = vec![job.join(6).await, job.join(6).await];
        job.until_shares(&[3, 3], 20_000).await;
        for _ in 0..3 {
            job.stream.write(300, 20);
            job.stream.reshard_at_random();
            job.stream.write(300, 20);
            members.push(job.join(6).await);
            job.until_shares(&[2, 2, 2], 20_000).await;
            job.stream.write(300, 20);
            members.remove(0).stop().await.unwrap();
            job.until_shares(&[3, 3], 6000).await;
        }
        job.finish().await;
    });
}

#[test]
fn an_outage_of_the_store_pauses_all_and_moves_nothing() {
    seeded(2, async {
        let job = Job::new(4);
        let _members = [job.join(4).await, job.join(4).await, job.join(4).await];
        job.until_shares(&[1, 1, 2], 20_000).await;
        let holders = job.holders();
        job.storage.0.lock().failing = Some("");
        sleep(ms(6000)).await;
        job.stream.write(100, 20);
        sleep(ms(60_000)).await;
        assert_eq!(job.sink.taken(), []);
        job.storage.0.lock().failing = None;
        job.finish().await;
        sleep(ms(20_000)).await;
        assert_eq!(job.holders(), holders);
    });
}

#[test]
fn a_clear_imbalance_is_mended_and_then_nothing_moves() {
    seeded(3, async {
        let job = Job::new(4);
        let sinks = [Collector::default(), Collector::default()];
        let mut members = Vec::new();
        for sink in &sinks {
            members.push(job.join_with(job.fetcher(0, 1), 4, sink.clone()).await.unwrap());
        }
        job.until_shares(&[2, 2], 20_000).await;
        for shard in 0..4 {
            job.stream.put_in(shard, &shard.to_string(), 0);
        }
        sinks[0].until_taken(2).await;
        let hot: Vec<usize> = sinks[0].taken().iter().map(|(key, _)| key.parse().unwrap()).collect();
        let stream = job.stream.clone();
        tokio::spawn(async move {
            loop {
                for shard in hot.iter() {
                    (0..5).for_each(|_| stream.put_in(*shard, &format!("s{shard}"), 0));
                }
                sleep(ms(100)).await;
            }
        });
        job.until_shares(&[1, 3], 60_000).await;
        let holders = job.holders();
        for _ in 0..200 {
            sleep(ms(1000)).await;
            assert_eq!(job.holders(), holders);
        }
    });
}

#[test]
fn bounded_members_end_once_every_index_has_got_there() {
    seeded(4, async {
        let job = Job::new(3);
        job.sink.answer(|_| (ms(100), Ok(())));
        job.stream.write(600, 30);
        job.stream.split(0);
        job.stream.write(600, 30);
        let run = async |delay| {
            sleep(ms(delay)).await;
            job.join_with(job.fetcher(0, 1).until_caught_up(true), 4, job.sink.clone()).await?.join().await?;
            job.assert_once_in_order();
            Ok::<_, shardmux::Error>(())
        };
        futures_util::future::try_join_all([0, 0, 3000].map(run)).await.unwrap();
    });
}

#[test]
fn a_bounded_member_ends_beside_one_that_goes_on() {
    seeded(7, async {
        let job = Job::new(4);
        let writer = job.keep_writing();
        let _unbounded = job.join(4).await;
        job.until_shares(&[4], 1000).await;
        let bounded = job.join_with(job.fetcher(0, 1).until_caught_up(true), 4, job.sink.clone()).await.unwrap();
        tokio::time::timeout(ms(120_000), bounded.join()).await.unwrap().unwrap();
        writer.abort();
        job.finish().await;
    });
}

#[test]
fn whoever_comes_later_and_does_not_fit_is_refused() {
    seeded(5, async {
        let job = Job::new(2);
        let writer = job.keep_writing();
        let member = job.join(2).await;
        job.until_shares(&[2], 1000).await;
        let refusal = job.join_with(job.fetcher(0, 1), 3, job.sink.clone()).await.unwrap_err();
        assert!(refusal.to_string().starts_with("subtask.parallelism"), "{refusal}");
        for (index, parallelism) in [(1, 2), (3, 4)] {
            assert_eq!(job.fetcher(index, parallelism).start().await.unwrap_err().kind(), ErrorKind::Settings);
        }
        member.stop().await.unwrap();

        let fixed = job.run(0, 1).await;
        let refusal = job.join_with(job.fetcher(0, 1), 1, job.sink.clone()).await.unwrap_err();
        assert!(refusal.to_string().starts_with("subtask.index"), "{refusal}");
        fixed.stop().await.unwrap();
        let _member = job.join(3).await;
        writer.abort();
        job.finish().await;
    });
}

#[test]
fn a_caller_that_acknowledges_by_itself_hands_over_at_once() {
    seeded(6, async {
        let job = Job::new(2);
        let fetcher = job.fetcher(0, 1).join_fleet(2, FleetSettings::default()).await.unwrap();
        tokio::spawn(async move {
            while let Ok(Some(fetched)) = fetcher.next().await {
                if let Fetched::Records(records) = fetched {
                    fetcher.acknowledge(&records);
                }
            }
        });
        job.until_shares(&[2], 1000).await;
        let _second = job.join(2).await;
        job.until_shares(&[1, 1], 6000).await;
    });
}
