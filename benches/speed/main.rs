//! `cargo bench --bench speed [-- SECTION]`. docs/performance.md has the method.
//!
//! The feeder and the consumers to compare with are this program again, started with a role.

mod allocator;
#[path = "../common/mod.rs"]
mod common;
mod consumers;
mod delivery;
mod feeder;
mod fleet;
mod latency;
mod throughput;
mod workers;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = common::arguments();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["as", "feeder", data] => return feeder::serve(serde_json::from_str(data)?).await,
        ["as", "library", state] => return consumers::library(state).await,
        ["as", role] => return consumers::bare(role == "floor").await,
        _ => {}
    }
    let wants = |section: &str| arguments.is_empty() || arguments.iter().any(|word| word == section);
    if wants("throughput") {
        throughput::compare()?;
    }
    if wants("scale") {
        throughput::scale()?;
        latency::idle_shards().await?;
    }
    if wants("latency") {
        latency::start_to_first_record().await?;
        latency::put_to_sink().await?;
    }
    if wants("delivery") {
        delivery::hot_key().await?;
        delivery::parking_cost().await?;
    }
    if wants("fleet") {
        fleet::failover().await?;
        fleet::requests().await?;
    }
    if wants("workers") {
        workers::busy_share().await?;
    }
    Ok(())
}

/// The value below which `share` of the samples lie.
fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
