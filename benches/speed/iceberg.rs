//! The Iceberg sink: its CPU, the sizes of its files, and what a commit costs alone and in a fleet.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::Value;
use shardmux::emulator::Emulator;
use tokio::time::sleep;

use crate::common::{Running, shardmux};
use crate::contest::{Consumer, Program, settled_records, table, wait_for};
use crate::feeder::{Data, Feeder};
use crate::payloads::PARQUET;
use crate::percentile;
use crate::s3::{Fault, S3};
use crate::throughput::{LARGE, SMALL};

/// The archive's files always have the whole record, so the table gets it too.
const ICEBERG: Consumer = Consumer::new("Iceberg, the same columns", Program::Binary("iceberg:lake")).with(&[(
    "SHARDMUX_SINK__COLUMNS",
    r#"[{"name": "_data"}, {"name": "status", "pointer": "/status", "type": "string"}, {"name": "cents", "pointer": "/cents", "type": "int64"}]"#,
)]);
const HOUR: i64 = 3_600_000;

fn mebibytes_of_data_files(folder: &Path) -> Vec<f64> {
    let files = walkdir::WalkDir::new(folder.join("lake/data")).into_iter().flatten();
    let sizes = files.filter(|entry| entry.file_type().is_file()).filter_map(|file| file.metadata().ok());
    sizes.map(|file| file.len() as f64 / f64::from(1 << 20)).collect()
}

pub fn cpu_and_files() -> anyhow::Result<()> {
    for (title, data) in [("Into a folder, 100 B", SMALL), ("Into a folder, 1 KiB", LARGE)] {
        let seconds = table(title, data, &[PARQUET, ICEBERG])?;
        println!("  Iceberg takes {:.2} times the archive's CPU", seconds[1] / seconds[0]);
    }
    let data = Data { shards: 100, records: 1_000_000, ..LARGE };
    let (feeder, folder) = (Feeder::start(data)?, tempfile::tempdir()?);
    let peak = wait_for(&ICEBERG.command(&feeder.addresses, folder.path())?.spawn()?)?.peak_mebibytes;
    ensure!(settled_records(&folder.path().join("state"))? == data.records, "records are missing");
    let sizes = mebibytes_of_data_files(folder.path());
    println!("\n100 busy shards: {} files, median {:.0} MiB; peak {peak:.0} MiB", sizes.len(), percentile(&sizes, 0.5));
    Ok(())
}

pub async fn quiet_backfill() -> anyhow::Result<()> {
    let (kinesis, folder) = (Emulator::start().await?, tempfile::tempdir()?);
    kinesis.create_stream("orders", 64);
    let first_hour = jiff::Timestamp::now().as_millisecond() / HOUR - 23;
    for arrival in (first_hour * HOUR..(first_hour + 23) * HOUR).step_by(60_000) {
        for shard in 0..64 {
            kinesis.put_in_shard("orders", shard, Some("key"), br#"{"cents": 250}"#, Some(arrival));
        }
    }
    kinesis.limit(|limits| limits.page_records = 100);
    let mut run = shardmux(kinesis.url(), &folder.path().join("state"));
    let child = run.args(["--until-caught-up", "--sink", "iceberg:lake"]).current_dir(&folder).spawn()?;
    tokio::task::block_in_place(|| wait_for(&child))?;
    println!("a backfill of 23 hours from 64 quiet shards: {} files", mebibytes_of_data_files(folder.path()).len());
    Ok(())
}

fn run_on_s3(kinesis: &Emulator, s3: &S3, state: &Path, commit_interval: &str) -> Command {
    let mut run = shardmux(kinesis.url(), state);
    run.args(["--sink", "iceberg:s3://lake/orders"]).env("AWS_ENDPOINT_URL_S3", &s3.url);
    run.env("SHARDMUX_SINK__COMMIT_INTERVAL", commit_interval);
    run
}

fn version(s3: &S3) -> usize {
    let hint = s3.buckets.lock().objects.get("lake/orders/metadata/version-hint.text").cloned();
    hint.and_then(|hint| str::from_utf8(&hint).ok()?.parse().ok()).unwrap_or(0)
}

fn metadata_file(s3: &S3) -> bytes::Bytes {
    let path = format!("lake/orders/metadata/v{}.metadata.json", version(s3));
    s3.buckets.lock().objects.get(&path).cloned().unwrap_or_default()
}

/// Each figure is the mean of 100 commits, which include one merge.
pub async fn commit_cost() -> anyhow::Result<()> {
    let (kinesis, s3, state) = (Emulator::start().await?, S3::start().await, tempfile::tempdir()?);
    kinesis.create_stream("orders", 1);
    let run =
        Running(run_on_s3(&kinesis, &s3, state.path(), "0s").env("SHARDMUX_SOURCE__POLL_INTERVAL", "10ms").spawn()?);
    println!("\nA commit of one record, at an age of so many commits");
    let mut cpu_before = 0.0;
    for commit in 1..=2100 {
        kinesis.put("orders", "key", b"{}");
        while version(&s3) <= commit {
            sleep(Duration::from_millis(2)).await;
        }
        if commit % 100 == 0 {
            let requests = std::mem::take(&mut s3.buckets.lock().requests).len() as f64 / 100.0;
            let cpu = run.cpu_seconds()?;
            if [200, 1100, 2100].contains(&commit) {
                let (age, kibibytes) = (commit - 100, metadata_file(&s3).len() >> 10);
                println!(
                    "  {age:5}: {:.1} ms of CPU, {requests:.1} requests, {kibibytes} KiB of metadata",
                    (cpu - cpu_before) * 10.0
                );
            }
            cpu_before = cpu;
        }
    }
    Ok(())
}

/// The members start together, so their commits meet. The interval is shortened, which only makes that likelier.
pub async fn contention() -> anyhow::Result<()> {
    const MEMBERS: usize = 8;

    let (kinesis, s3, state) = (Emulator::start().await?, S3::start().await, tempfile::tempdir()?);
    kinesis.create_stream("orders", MEMBERS);
    s3.on_request(|_| Some(Fault::Delay(Duration::from_millis(30))));
    let member = |index: usize| {
        let mut run = run_on_s3(&kinesis, &s3, state.path(), "5s");
        run.args(["--parallelism", "8", "--subtask-index", &index.to_string()]).spawn().map(Running)
    };
    let _members = (0..MEMBERS).map(member).collect::<Result<Vec<_>, _>>()?;
    let mut last_moves = BTreeMap::<String, (Value, Instant)>::new();
    let mut gaps = Vec::new();
    let began = Instant::now();
    while began.elapsed() < Duration::from_mins(1) {
        for shard in 0..MEMBERS {
            kinesis.put_in_shard("orders", shard, Some("key"), b"{}", None);
        }
        sleep(Duration::from_millis(100)).await;
        let metadata: Value = serde_json::from_slice(&metadata_file(&s3)).unwrap_or_default();
        for (name, position) in metadata["properties"].as_object().into_iter().flatten() {
            if name.contains(".position.") && last_moves.get(name).is_none_or(|(known, _)| known != position) {
                let earlier = last_moves.insert(name.clone(), (position.clone(), Instant::now()));
                gaps.push(earlier.map_or(began, |(_, time)| time).elapsed().as_secs_f64());
            }
        }
    }
    ensure!(last_moves.len() == MEMBERS, "a member has never committed");
    let open_gaps = last_moves.values().map(|(_, time)| time.elapsed().as_secs_f64());
    let longest = open_gaps.fold(percentile(&gaps, 1.0), f64::max);
    println!(
        "\n8 members, each due every 5 s, with 30 ms for each request: {} commits, {:.1} s apart at the median and {longest:.1} s at most",
        gaps.len(),
        percentile(&gaps, 0.5),
    );
    Ok(())
}
