//! One hot key into a sink that takes 20 ms a request, and what a parked record costs the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use parking_lot::Mutex;
use shardmux::dmux::{Cause, Sideline};
use shardmux::emulator::Emulator;
use shardmux::{Fetched, Fetcher, Record, SourceSettings, StateStore, Storage, StoreSideline, async_trait};
use tokio::time::sleep;

use crate::common::{Running, serve, shardmux};

const WARM_UP: Duration = Duration::from_secs(2);
const WINDOW: Duration = Duration::from_secs(8);

pub async fn hot_key() -> anyhow::Result<()> {
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("orders", 1);
    for _ in 0..60_000 {
        kinesis.put("orders", "hot", &[b'x'; 100]);
    }
    for per_key in ["1", "0"] {
        let records = Arc::<AtomicU64>::default();
        let counted = records.clone();
        let take = move |body: Bytes| async move {
            sleep(Duration::from_millis(20)).await;
            counted.fetch_add(shardmux::codec::decode_v2(&body).map_or(0, |(_, batch)| batch.len() as u64), Relaxed);
        };
        let url = serve(Router::new().fallback(take)).await?;
        let state = tempfile::tempdir()?;
        let settings = [
            ("SHARDMUX_DMUX__BATCH_SIZE", "100"),
            ("SHARDMUX_DMUX__BATCH_PER_KEY", per_key),
            ("SHARDMUX_DMUX__VERSION", "2"),
        ];
        let _running = Running(shardmux(kinesis.url(), state.path()).args(["--sink", &url]).envs(settings).spawn()?);
        sleep(WARM_UP).await;
        records.store(0, Relaxed);
        sleep(WINDOW).await;
        let rate = records.load(Relaxed) as f64 / WINDOW.as_secs_f64();
        println!("one key, batch_per_key {per_key}: {rate:.0} records a second");
    }
    Ok(())
}

#[derive(Debug, Default)]
pub struct Cost {
    pub requests: usize,
    pub writes_and_lists: usize,
    pub reads: usize,
    /// Bodies in both directions, and listed names.
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct Metered {
    objects: Arc<Mutex<BTreeMap<String, Vec<u8>>>>,
    cost: Arc<Mutex<Cost>>,
}

impl Metered {
    pub fn take_cost(&self) -> Cost {
        std::mem::take(&mut *self.cost.lock())
    }

    fn charge(&self, bytes: usize) {
        let mut cost = self.cost.lock();
        cost.requests += 1;
        cost.bytes += bytes;
    }
}

#[async_trait]
impl Storage for Metered {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        self.charge(body.len());
        self.cost.lock().writes_and_lists += 1;
        let mut objects = self.objects.lock();
        Ok(!objects.contains_key(name) && objects.insert(name.into(), body).is_none())
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let body = self.objects.lock().get(name).cloned();
        self.charge(body.as_ref().map_or(0, Vec::len));
        self.cost.lock().reads += 1;
        Ok(body)
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let names: Vec<_> = self.objects.lock().keys().filter(|name| name.starts_with(folder)).cloned().collect();
        self.charge(names.iter().map(String::len).sum());
        self.cost.lock().writes_and_lists += 1;
        Ok(names)
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.charge(0);
        self.objects.lock().remove(name);
        Ok(())
    }
}

/// Each record is written by itself, which is the dearest case.
pub async fn parking_cost() -> anyhow::Result<()> {
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("orders", 1);
    for _ in 0..10_000 {
        kinesis.put("orders", "hot", &[b'x'; 100]);
    }
    let source = SourceSettings::for_stream("orders");
    let fetcher = Fetcher::builder(StateStore::memory()).aws(&kinesis.sdk_config()).source(source).start().await?;
    let mut records = Vec::<Record>::new();
    while records.len() < 10_000 {
        if let Some(Fetched::Records(page)) = fetcher.next().await? {
            records.extend(page);
        }
    }
    let storage = Metered::default();
    let sideline = StoreSideline::new(StateStore::new("metered", storage.clone()), &Default::default());
    sideline.park(&records[0], &Cause::new("bad")).await?;
    for (record, number) in records[1..].chunks(1).zip(2..) {
        sideline.follow(record).await?;
        let Cost { requests, bytes, .. } = storage.take_cost();
        if number == 100 || number == 10_000 {
            println!("parked record {number}: {requests} requests, {bytes} bytes");
        }
    }
    Ok(())
}
