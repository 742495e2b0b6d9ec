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
use crate::fetcher::{FetcherHandle, ShardReport, SubtaskHandle, SubtaskReport};
use crate::job::status::OwnStatus;
use crate::sink::Metrics;
use crate::util::Result;

pub(crate) async fn render(running: &Running) -> Result<String> {
    let mut reports = running.fetcher.reports().await?;
    for report in reports.iter_mut() {
        report.shards.retain(|shard| !shard.checkpoint.ended);
    }
    let mut registry = Registry::with_prefix("shardmux");
    let mut text = String::new();
    registry.register_collector(Box::new(Scrape {
        fetcher: running.fetcher.clone(),
        stage: running.stage.stats.clone(),
        sink_metrics: running.sink_metrics.clone(),
        reports,
    }));
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    Ok(text)
}

#[derive(Debug)]
struct Scrape {
    fetcher: FetcherHandle,
    stage: Arc<Stats>,
    sink_metrics: Metrics,
    reports: Vec<SubtaskReport>,
}

type OfShard = fn(&ShardReport) -> Option<f64>;

const PER_SHARD: [(&str, MetricType, &str, OfShard); 6] = [
    ("shard_lag_seconds", Gauge, "How far delivery is behind the shard's newest record.", |shard| {
        Some(shard.lag?.as_secs_f64())
    }),
    ("shard_unsettled_seconds", Gauge, "The age of the oldest record that was read and is not settled.", |shard| {
        Some(shard.unsettled.as_secs_f64())
    }),
    ("shard_records", Counter, "Records fetched for delivery.", |shard| Some(shard.totals.records as f64)),
    ("shard_bytes", Counter, "Bytes of data fetched.", |shard| Some(shard.totals.bytes as f64)),
    ("shard_throttles", Counter, "Reads that the service throttled.", |shard| Some(shard.totals.throttles as f64)),
    ("shard_watermark_timestamp_seconds", Gauge, "The shard's watermark.", |shard| {
        Some(shard.checkpoint.watermark? as f64 / 1000.0)
    }),
];

type OfSubtask = fn(&SubtaskHandle) -> Option<f64>;

const PER_SUBTASK: [(&str, &str, OfSubtask); 3] = [
    ("parallelism", "How many subtasks the job should have.", |subtask| Some(subtask.subtask.parallelism.into())),
    ("watermark_timestamp_seconds", "The subtask's watermark.", |subtask| {
        Some((*subtask.watermark.lock())? as f64 / 1000.0)
    }),
    ("snapshot_age_seconds", "Time since the last stored snapshot.", |subtask| {
        Some(subtask.stored_at.lock().elapsed().as_secs_f64())
    }),
];

type Labels = Vec<(&'static str, String)>;

fn sample(encoder: &mut MetricEncoder<'_>, kind: MetricType, value: f64) -> fmt::Result {
    match kind {
        Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&(value as u64), None),
        _ => encoder.encode_gauge(&value),
    }
}

fn subtask_label(subtask: &SubtaskHandle) -> (&'static str, String) {
    ("subtask", subtask.subtask.index.to_string())
}

impl Scrape {
    fn shards(&self) -> impl Iterator<Item = (Labels, &ShardReport)> {
        self.reports.iter().flat_map(move |report| {
            report.shards.iter().map(move |shard| {
                let names = [("stream", shard.checkpoint.stream().into()), ("shard", shard.checkpoint.shard().into())];
                (names.into_iter().chain([subtask_label(&report.subtask)]).collect(), shard)
            })
        })
    }

    fn encode_subtasks(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        for (name, help, of_subtask) in PER_SUBTASK {
            let values: Vec<_> = self
                .reports
                .iter()
                .filter_map(|report| Some((&report.subtask, of_subtask(&report.subtask)?)))
                .collect();
            if values.is_empty() {
                continue;
            }
            let mut family = encoder.encode_descriptor(name, help, None, Gauge)?;
            for (subtask, value) in values {
                sample(&mut family.encode_family(&vec![subtask_label(subtask)])?, Gauge, value)?;
            }
        }
        Ok(())
    }

    fn per_process(&self) -> Vec<(&'static str, MetricType, &'static str, f64)> {
        let fetcher = &self.fetcher;
        let stage = &self.stage;
        let read = |number: &AtomicU64| number.load(Relaxed) as f64;
        let counters = &fetcher.health.counters;
        let own = OwnStatus::new(&self.reports, read(&stage.parked_keys) as usize, fetcher.streams.clock.now());
        vec![
            ("problems", Gauge, "The problems in status that this process knows of.", own.problems as f64),
            ("snapshot_errors", Counter, "Snapshots that the store failed.", read(&counters.snapshot_errors)),
            ("buffer_used_bytes", Gauge, "The part of the byte budget that is in use.", fetcher.pool.used() as f64),
            ("buffer_limit_bytes", Gauge, "The byte budget.", fetcher.pool.total() as f64),
            ("workers", Gauge, "The number of workers.", read(&stage.size)),
            ("busy_workers", Gauge, "Workers in a call of the sink.", read(&stage.busy)),
            ("paused", Gauge, "1 while delivery is paused by request.", f64::from(self.fetcher.is_paused())),
            ("sink_retries", Counter, "Deliveries that failed and are tried again.", read(&stage.retries)),
            ("parked_keys", Gauge, "Keys that this subtask knows to be parked.", read(&stage.parked_keys)),
            ("parked_records", Counter, "Records settled by the sideline.", read(&stage.parked_records)),
            ("read_errors", Counter, "Reads that failed and are tried again.", read(&counters.read_errors)),
            ("late_records", Counter, "Records at or before the watermark.", read(&fetcher.table.late_records)),
            ("untimed_records", Counter, "Records without a usable event time.", read(&counters.without_time)),
            ("future_records", Counter, "Records with an event time beyond max_future.", read(&counters.in_future)),
            ("malformed_aggregates", Counter, "KPL aggregates that were delivered whole.", read(&counters.malformed)),
            (
                "out_of_range_records",
                Counter,
                "Records dropped with an aggregate of another shard.",
                read(&counters.out_of_range),
            ),
            ("undecodable_records", Counter, "Records that source.decode failed on.", read(&counters.undecodable)),
            ("filtered_records", Counter, "Records that matched no filter.", read(&counters.filtered)),
            ("possible_loss", Counter, "Times that records may have expired unread.", read(&counters.possible_loss)),
        ]
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, kind, help, of_shard) in PER_SHARD {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in self.shards().filter_map(|(labels, shard)| Some((labels, of_shard(shard)?))) {
                sample(&mut family.encode_family(&labels)?, kind, value)?;
            }
        }
        let mut family =
            encoder.encode_descriptor("shard_state", "1, with the reason that status gives.", None, Gauge)?;
        for (mut labels, shard) in self.shards() {
            labels.push(("reason", shard.activity.reason.name()));
            sample(&mut family.encode_family(&labels)?, Gauge, 1.0)?;
        }
        self.encode_subtasks(&mut encoder)?;
        for (name, kind, help, value) in self.per_process() {
            sample(&mut encoder.encode_descriptor(name, help, None, kind)?, kind, value)?;
        }
        for alike in self.sink_metrics.samples().chunk_by(|left, right| left.name == right.name) {
            let kind = if alike[0].is_counter { Counter } else { Gauge };
            let mut family = encoder.encode_descriptor(alike[0].name, alike[0].help, None, kind)?;
            for series in alike {
                match &series.label {
                    Some((name, value)) => {
                        sample(&mut family.encode_family(&vec![(*name, value.as_str())])?, kind, series.value)?;
                    }
                    None => sample(&mut family, kind, series.value)?,
                }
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
