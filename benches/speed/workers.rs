//! How busy the workers stay on one shard, with a sink that takes 40 ms, and 1 s for 2% of records.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use shardmux::dmux::{DistributorType, Dmux, DmuxSettings, Failure, Sink};
use shardmux::emulator::Emulator;
use shardmux::{Fetcher, Record, SourceSettings, StateStore};
use tokio::time::{sleep, sleep_until};

use crate::common::{Running, serve, shardmux};

const WARM_UP: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(12);

/// Adds up the time that deliveries spend inside the sink during the window.
#[derive(Clone)]
struct Meter {
    opens: Instant,
    busy_micros: Arc<AtomicU64>,
    records: Arc<AtomicU64>,
}

impl Meter {
    async fn work(&self, data: &[u8]) {
        let began = Instant::now();
        sleep(Duration::from_millis(if data == b"slow" { 1000 } else { 40 })).await;
        let inside = Instant::now().min(self.opens + WINDOW).saturating_duration_since(began.max(self.opens));
        self.busy_micros.fetch_add(inside.as_micros() as u64, Relaxed);
        self.records.fetch_add((self.opens..self.opens + WINDOW).contains(&began).into(), Relaxed);
    }

    async fn finish(&self) {
        sleep_until((self.opens + WINDOW + Duration::from_millis(1100)).into()).await;
    }
}

impl Sink<Record> for Meter {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.work(record.data()).await;
        Ok(())
    }
}

pub async fn busy_share() -> anyhow::Result<()> {
    println!();
    for (workers, keys, is_http) in [(64, 3000, true), (1024, 3000, false), (1024, 50_000, false)] {
        let (kinesis, mut random) = (Emulator::start().await?, fastrand::Rng::with_seed(1));
        kinesis.create_stream("orders", 1);
        for _ in 0..workers * 400 {
            kinesis.put(
                "orders",
                &random.usize(..keys).to_string(),
                if random.u8(..50) == 0 { b"slow" } else { b"fast" },
            );
        }
        for distributor in [DistributorType::KeyOrdered, DistributorType::Hash] {
            let meter = Meter { opens: Instant::now() + WARM_UP, busy_micros: Arc::default(), records: Arc::default() };
            if is_http {
                let (sink, state) = (meter.clone(), tempfile::tempdir()?);
                let url =
                    serve(Router::new().fallback(move |data: Bytes| async move { sink.work(&data).await })).await?;
                let settings = [
                    ("SHARDMUX_DMUX__SIZE", workers.to_string()),
                    ("SHARDMUX_DMUX__DISTRIBUTOR_TYPE", distributor.to_string()),
                ];
                let _running =
                    Running(shardmux(kinesis.url(), state.path()).args(["--sink", &url]).envs(settings).spawn()?);
                meter.finish().await;
            } else {
                let mut settings = DmuxSettings::with_size(workers);
                settings.distributor_type = distributor;
                let fetcher = Fetcher::builder(StateStore::memory())
                    .aws(&kinesis.sdk_config())
                    .source(SourceSettings::for_stream("orders"));
                let stage = Dmux::new(settings).connect(fetcher.start().await?, meter.clone())?;
                meter.finish().await;
                stage.stop().await?;
            }
            let busy = meter.busy_micros.load(Relaxed) as f64 / 1e4 / WINDOW.as_secs_f64() / workers as f64;
            let (rate, sink) = (
                meter.records.load(Relaxed) as f64 / WINDOW.as_secs_f64(),
                if is_http { "HTTP" } else { "in process" },
            );
            println!(
                "{workers} workers, {keys} keys, {sink}, {distributor}: {busy:.1}% busy, {rate:.0} records a second"
            );
        }
    }
    Ok(())
}
