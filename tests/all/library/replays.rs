//! What the sideline costs, and replays beside each other and beside traffic.

use shardmux::dmux::{DmuxSettings, Failure, SidelineSettings};
use shardmux::{Selection, StateStore, Storage, StoreSideline, async_trait};
use tokio::time::{Instant, sleep};

use super::Job;
use super::delivery::Service;
use crate::support::memory::MemoryStorage;
use crate::support::{ms, until};

/// Takes 60 ms for a request.
struct Slow(MemoryStorage);

async fn slowly<R>(request: impl Future<Output = R>) -> R {
    sleep(ms(30)).await;
    let answer = request.await;
    sleep(ms(30)).await;
    answer
}

#[async_trait]
impl Storage for Slow {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        slowly(self.0.create(name, body)).await
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        slowly(self.0.read(name)).await
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        slowly(self.0.list(folder)).await
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        slowly(self.0.delete(name)).await
    }
}

fn rejecting() -> Service {
    Service::new(|_| Err(Failure::reject("bad")))
}

fn batches(size: usize, per_key: usize) -> DmuxSettings {
    let mut settings = DmuxSettings::with_size(2);
    settings.batch_size = size;
    settings.batch_per_key = per_key;
    settings
}

impl Job {
    async fn with_parked(count: usize, keys: usize) -> Self {
        let job = Self::parking_after(0);
        job.stream.write(count, keys);
        let stage = job.deliver_to(&rejecting()).await;
        crate::support::until_async("the parking", async || job.parked_pairs().await.len() == count).await;
        stage.stop().await.unwrap();
        job
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_behind_a_parked_key_lists_nothing() {
    let job = Job::with_parked(1, 1).await;
    let _stage = job.deliver_to(&rejecting()).await;
    job.storage.0.lock().requests.clear();
    for _ in 0..50 {
        job.stream.put("k0");
        sleep(ms(500)).await;
    }
    let requests = job.storage.0.lock().requests.clone();
    let count =
        |wanted: &str| requests.iter().filter(|(verb, name)| *verb == wanted && name.starts_with("sideline/")).count();
    assert!(count("create") == 50 && count("read") <= 51 && count("list") <= 1, "{requests:?}");
}

#[tokio::test(start_paused = true)]
async fn a_replay_fills_batches_with_one_key_or_with_many() {
    for (keys, per_key) in [(1, 0), (40, 1)] {
        let job = Job::with_parked(200, keys).await;
        let service = Service::new(|_| Ok(()));
        job.sideline().replay_with(&Selection::all(), service.clone(), &batches(20, per_key)).await.unwrap();
        job.stream.written().assert_once_in_order(&service.taken());
        assert_eq!(service.requests().len(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn replays_at_once_repeat_nothing_and_a_killed_one_is_taken_over() {
    let job = Job::with_parked(400, 1).await;
    let service = Service::new(|_| Ok(()));
    let replay = || {
        let sideline = job.sideline();
        let service = service.clone();
        tokio::spawn(async move { sideline.replay(&Selection::all(), service).await.unwrap() })
    };
    let counts = futures_util::future::try_join_all([replay(), replay(), replay()]).await.unwrap();
    assert_eq!(counts.iter().sum::<u64>(), 400);
    job.stream.written().assert_once_in_order(&service.taken());

    let job = Job::with_parked(400, 1).await;
    let all = Selection::all();
    let killed = tokio::time::timeout(ms(4500), job.sideline().replay(&all, Service::new(|_| Ok(())))).await.is_err();
    let rest = job.sideline().replay(&all, Service::new(|_| Ok(()))).await.unwrap();
    assert!(killed && (170..250).contains(&rest), "{rest}");
    assert!(job.storage.0.lock().by_name.keys().all(|name| !name.starts_with("replays")));
}

#[tokio::test(start_paused = true)]
async fn a_busy_key_is_handed_back_on_a_slow_store() {
    let mut job = Job::with_parked(10, 1).await;
    job.source.poll_interval = ms(10);
    job.dmux = batches(100, 0);
    let sideline =
        || StoreSideline::new(StateStore::new("slow", Slow(job.storage.clone())), &SidelineSettings::default());
    let service = Service::new(|_| Ok(()));
    let fetcher = job.fetcher(0, 1).start().await.unwrap();
    let _stage = shardmux::dmux::Dmux::new(job.dmux.clone())
        .connect_with_sideline(fetcher, service.clone(), sideline())
        .unwrap();
    let stream = job.stream.clone();
    let traffic = tokio::spawn(async move {
        for _ in 0..3000 {
            stream.put("k0");
            sleep(ms(5)).await;
        }
    });
    sleep(ms(3000)).await;
    let start = Instant::now();
    sideline().replay_with(&Selection::all(), service.clone(), &job.dmux).await.unwrap();
    assert!(!traffic.is_finished(), "the replay took {:?}", start.elapsed());
    until("all records", || service.taken().len() >= 3010).await;
    job.stream.written().assert_once_in_order(&service.taken());
}

/// Answers one request at a time, in 60 ms.
struct Narrow(MemoryStorage, tokio::sync::Mutex<()>);

impl Narrow {
    async fn in_turn<R>(&self, request: impl Future<Output = R>) -> R {
        let _turn = self.1.lock().await;
        slowly(request).await
    }
}

#[async_trait]
impl Storage for Narrow {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        self.in_turn(self.0.create(name, body)).await
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.in_turn(self.0.read(name)).await
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        self.in_turn(self.0.list(folder)).await
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.in_turn(self.0.delete(name)).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_of_many_keys_finishes_on_a_slow_store_and_repeats_nothing() {
    let job = Job::with_parked(300, 100).await;
    let store = StateStore::new("narrow", Narrow(job.storage.clone(), Default::default()));
    let sideline = StoreSideline::new(store, &SidelineSettings::default());
    let replayed =
        sideline.replay_with(&Selection::all(), Service::new(|_| Ok(())), &DmuxSettings::with_size(256)).await;
    assert_eq!(replayed.unwrap(), 300);
    assert!(job.parked_pairs().await.is_empty());
}
