//! Prometheus metrics. They are read from the running subtask at each scrape, so an ended shard leaves none behind.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

use super::Running;
use crate::dmux::Stats;
use crate::fetcher::{FetcherHandle, ShardReport, SubtaskHandle};
use crate::model::Result;

pub(super) async fn render(running: &Running) -> Result<String> {
    let subtask = running.fetcher.only_subtask()?;
    let mut shards = subtask.reports().await?;
    shards.retain(|shard| !shard.checkpoint.ended);
    let mut registry = Registry::with_prefix("shardmux");
    let mut text = String::new();
    registry.register_collector(Box::new(Scrape {
        fetcher: running.fetcher.clone(),
        subtask,
        stage: running.stage.stats.clone(),
        shards,
    }));
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    Ok(text)
}

#[derive(Debug)]
struct Scrape {
    fetcher: FetcherHandle,
    subtask: Arc<SubtaskHandle>,
    stage: Arc<Stats>,
    shards: Vec<ShardReport>,
}

type OfShard = fn(&ShardReport) -> Option<f64>;

const PER_SHARD: [(&str, MetricType, &str, OfShard); 5] = [
    ("shard_lag_seconds", Gauge, "How far delivery is behind the shard's newest record.", |shard| {
        Some(shard.lag?.as_secs_f64())
    }),
    ("shard_records", Counter, "Records fetched for delivery.", |shard| Some(shard.totals.records as f64)),
    ("shard_bytes", Counter, "Bytes of data fetched.", |shard| Some(shard.totals.bytes as f64)),
    ("shard_throttles", Counter, "Reads that the service throttled.", |shard| Some(shard.totals.throttles as f64)),
    ("shard_watermark_timestamp_seconds", Gauge, "The shard's watermark.", |shard| {
        Some(shard.checkpoint.watermark? as f64 / 1000.0)
    }),
];

fn sample(encoder: &mut MetricEncoder<'_>, kind: MetricType, value: f64) -> fmt::Result {
    match kind {
        Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&(value as u64), None),
        _ => encoder.encode_gauge(&value),
    }
}

fn labels(shard: &ShardReport) -> Vec<(&'static str, &str)> {
    vec![("stream", shard.checkpoint.stream()), ("shard", shard.checkpoint.shard())]
}

impl Scrape {
    fn per_subtask(&self) -> [(&'static str, MetricType, &'static str, Option<f64>); 18] {
        let process = &self.fetcher.process;
        let stage = &self.stage;
        let read = |number: &AtomicU64| Some(number.load(Relaxed) as f64);
        let counters = &process.health.counters;
        [
            (
                "watermark_timestamp_seconds",
                Gauge,
                "The subtask's watermark.",
                self.subtask.watermark.lock().map(|time| time as f64 / 1000.0),
            ),
            (
                "snapshot_age_seconds",
                Gauge,
                "Time since the last stored snapshot.",
                Some(self.subtask.stored_at.lock().elapsed().as_secs_f64()),
            ),
            ("snapshot_errors", Counter, "Snapshots that the store failed.", read(&counters.snapshot_errors)),
            (
                "buffer_used_bytes",
                Gauge,
                "The part of the byte budget that is in use.",
                Some(process.budget.used() as f64),
            ),
            ("buffer_limit_bytes", Gauge, "The byte budget.", Some(process.budget.total() as f64)),
            ("workers", Gauge, "The number of workers.", read(&stage.size)),
            ("busy_workers", Gauge, "Workers in a call of the sink.", read(&stage.busy)),
            ("paused", Gauge, "1 while delivery is paused by request.", Some(f64::from(self.fetcher.is_paused()))),
            ("sink_retries", Counter, "Deliveries that failed and are tried again.", read(&stage.retries)),
            ("parked_keys", Gauge, "Keys that this subtask knows to be parked.", read(&stage.parked_keys)),
            ("parked_records", Counter, "Records settled by the sideline.", read(&stage.parked_records)),
            ("read_errors", Counter, "Reads that failed and are tried again.", read(&counters.read_errors)),
            ("late_records", Counter, "Records at or before the watermark.", read(&process.shards.late_records)),
            ("untimed_records", Counter, "Records without a usable event time.", read(&counters.without_time)),
            ("future_records", Counter, "Records with an event time beyond max_future.", read(&counters.in_future)),
            ("malformed_aggregates", Counter, "KPL aggregates that were delivered whole.", read(&counters.malformed)),
            (
                "out_of_range_records",
                Counter,
                "Records dropped with an aggregate of another shard.",
                read(&counters.out_of_range),
            ),
            ("possible_loss", Counter, "Times that records may have expired unread.", read(&counters.possible_loss)),
        ]
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, kind, help, of_shard) in PER_SHARD {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (shard, value) in self.shards.iter().filter_map(|shard| Some((shard, of_shard(shard)?))) {
                sample(&mut family.encode_family(&labels(shard))?, kind, value)?;
            }
        }
        let mut family =
            encoder.encode_descriptor("shard_state", "1, with the reason that status gives.", None, Gauge)?;
        for shard in &self.shards {
            let reason = shard.activity.reason.name();
            sample(&mut family.encode_family(&[labels(shard), vec![("reason", &*reason)]].concat())?, Gauge, 1.0)?;
        }
        for (name, kind, help, value) in self.per_subtask() {
            if let Some(value) = value {
                sample(&mut encoder.encode_descriptor(name, help, None, kind)?, kind, value)?;
            }
        }
        let counts = self.stage.latency_counts.iter().map(|count| count.load(Relaxed));
        let buckets: Vec<_> = Stats::LATENCY_BOUNDS.into_iter().chain([f64::MAX]).zip(counts).collect();
        let sum = self.stage.latency_micros.load(Relaxed) as f64 / 1e6;
        let count = buckets.iter().map(|(_, count)| count).sum();
        let mut latency =
            encoder.encode_descriptor("sink_duration_seconds", "How long calls of the sink take.", None, Histogram)?;
        latency.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }
}
