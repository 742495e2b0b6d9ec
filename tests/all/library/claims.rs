//! Claims of an index that do not go through at the first try.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use shardmux::{Fetcher, StateStore, Storage, async_trait};
use tokio::time::{Instant, sleep, sleep_until};

use super::Job;
use crate::support::memory::MemoryStorage;
use crate::support::{ms, until};

/// The first claim lands but its answer is lost, and the process then freezes.
struct FrozenAfterClaim {
    storage: MemoryStorage,
    has_claimed: AtomicBool,
    thaw: Instant,
}

#[async_trait]
impl Storage for FrozenAfterClaim {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        let is_created = self.storage.create(name, body).await?;
        let is_first_claim = name.starts_with("subtasks/") && !self.has_claimed.swap(true, Relaxed);
        anyhow::ensure!(!is_first_claim, "the answer was lost");
        Ok(is_created)
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.storage.read(name).await
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        if self.has_claimed.load(Relaxed) {
            sleep_until(self.thaw).await;
        }
        self.storage.list(folder).await
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.storage.delete(name).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_process_that_claims_again_defers_to_the_peer_that_fenced_its_first_claim() {
    let job = Job::new(8);
    let thaw = Instant::now() + ms(12_000);
    let storage = FrozenAfterClaim { storage: job.storage.clone(), has_claimed: false.into(), thaw };
    let frozen = job.connect(job.configure(Fetcher::builder(StateStore::new("frozen", storage)), 0, 1));
    let peer = async {
        let has_snapshot = || job.storage.0.lock().by_name.keys().any(|name| name.starts_with("subtasks/"));
        until("the first claim", has_snapshot).await;
        job.run(1, 2).await
    };
    let (frozen, _peer) = tokio::join!(frozen, peer);
    let _thawed = frozen.unwrap();

    job.stream.write(80, 40);
    job.sink.until_taken(80).await;
    sleep(ms(5000)).await;
    job.assert_once_in_order();
}
