//! A fleet at default settings: the time from SIGKILL to delivery, and what a member asks of the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::Router;
use futures_util::future::try_join_all;
use http::Uri;
use parking_lot::Mutex;
use shardmux::emulator::Emulator;
use shardmux::{Fetcher, FleetSettings, SourceSettings, StateStore};
use tokio::time::{sleep, timeout};

use crate::common::{Running, serve, shardmux};
use crate::delivery::Metered;
use crate::percentile;

const KILLS: usize = 20;
const PATIENCE: Duration = Duration::from_mins(1);
/// S3 Standard in us-east-1, for 1,000 requests. A DELETE is free.
const DOLLARS_FOR_WRITES_AND_LISTS: f64 = 0.005;
const DOLLARS_FOR_READS: f64 = 0.0004;
const HOURS_IN_A_MONTH: f64 = 730.0;

/// The member that last delivered each shard.
type Readers = Arc<Mutex<BTreeMap<String, String>>>;

/// Writes to both shards until each of `expected` is a reader, and no other.
async fn write_until(kinesis: &Emulator, readers: &Readers, expected: &[&str]) -> anyhow::Result<()> {
    let is_done = || {
        let readers = readers.lock();
        readers.len() == 2
            && readers.values().all(|reader| expected.contains(&reader.as_str()))
            && expected.iter().all(|member| readers.values().any(|reader| reader == member))
    };
    let write = async {
        while !is_done() {
            for _ in 0..4 {
                kinesis.put("orders", &fastrand::u32(..).to_string(), b"order");
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(PATIENCE, write).await.context("the shards did not get their readers")
}

async fn kill_one_of_two(delay: Duration) -> anyhow::Result<f64> {
    sleep(delay).await;
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("orders", 2);
    let state = tempfile::tempdir()?;
    let readers = Readers::default();
    let noted = readers.clone();
    let note = move |uri: Uri| async move {
        if let [_, member, _, shard, ..] = uri.path().split('/').collect::<Vec<_>>()[..] {
            noted.lock().insert(shard.into(), member.into());
        }
    };
    let url = serve(Router::new().fallback(note)).await?;
    let member = |name: &str| {
        let flags = ["--subtask-index", "any", "--parallelism", "2", "--sink", &format!("{url}/{name}")];
        shardmux(kinesis.url(), state.path()).args(flags).spawn().map(Running)
    };
    let victim = member("victim")?;
    let _heir = member("heir")?;
    write_until(&kinesis, &readers, &["victim", "heir"]).await?;
    // The kill must fall anywhere between two beats.
    sleep(Duration::from_millis(fastrand::u64(2000..4000))).await;
    let killed_at = Instant::now();
    drop(victim);
    write_until(&kinesis, &readers, &["heir"]).await?;
    Ok(killed_at.elapsed().as_secs_f64())
}

pub async fn failover() -> anyhow::Result<()> {
    let times = try_join_all((0..KILLS as u64).map(|turn| kill_one_of_two(Duration::from_secs(turn)))).await?;
    println!(
        "\nSIGKILL to delivery: median {:.1} s, worst {:.1} s of {KILLS}",
        percentile(&times, 0.5),
        percentile(&times, 1.0)
    );
    Ok(())
}

async fn requests_with(indexes_each: u32) -> anyhow::Result<()> {
    const MEMBERS: u32 = 2;
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("orders", 8);
    let storage = Metered::default();
    let mut members = Vec::new();
    for _ in 0..MEMBERS {
        let builder = Fetcher::builder(StateStore::new("metered", storage.clone())).aws(&kinesis.sdk_config());
        let builder = builder.source(SourceSettings::for_stream("orders"));
        members.push(builder.join_fleet(MEMBERS * indexes_each, FleetSettings::default()).await?);
    }
    sleep(Duration::from_secs(20)).await;
    storage.take_cost();
    sleep(Duration::from_mins(1)).await;
    let cost = storage.take_cost();
    let hourly = |count: usize| count as f64 * 60.0 / f64::from(MEMBERS);
    let dollars = (hourly(cost.writes_and_lists) * DOLLARS_FOR_WRITES_AND_LISTS
        + hourly(cost.reads) * DOLLARS_FOR_READS)
        / 1000.0;
    println!(
        "a member with {indexes_each} indexes: {:.0} requests an hour, {:.0} of them PUT or LIST, ${:.0} a month",
        hourly(cost.requests),
        hourly(cost.writes_and_lists),
        dollars * HOURS_IN_A_MONTH
    );
    Ok(())
}

pub async fn requests() -> anyhow::Result<()> {
    try_join_all([1, 4].map(requests_with)).await.map(drop)
}
