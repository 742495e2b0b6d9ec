//! `cargo bench --bench speed [-- SECTION]`. docs/performance.md has the method.
//!
//! The feeder and the consumers to compare with are this program again, started with a role.

mod bucket;
#[path = "../common/mod.rs"]
mod common;
mod consumers;
mod contest;
mod delivery;
mod feeder;
mod fleet;
mod handlers;
#[cfg(feature = "iceberg")]
mod iceberg;
mod latency;
mod payloads;
mod peers;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
#[path = "../../tests/all/support/postgres.rs"]
mod postgres_server;
#[cfg(feature = "iceberg")]
#[path = "../../tests/all/support/s3.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod s3;
mod throughput;
mod tls;
mod workers;

/// The binary's, so that the consumers compare like with like.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = common::arguments();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["as", "feeder", data] => return feeder::serve(serde_json::from_str(data)?).await,
        ["as", "library"] => return consumers::library().await,
        ["as", role] => return consumers::bare(role == "floor").await,
        _ => {}
    }
    let wants = |section: &str| arguments.is_empty() || arguments.iter().any(|word| word == section);
    if wants("live") {
        throughput::live()?;
    }
    if wants("tls") {
        throughput::live_over_tls()?;
    }
    if wants("backlog") {
        throughput::backlog()?;
    }
    if wants("others") {
        throughput::others()?;
    }
    if wants("payloads") {
        payloads::decoding()?;
    }
    if wants("archive") {
        payloads::archiving()?;
        bucket::files_and_requests().await?;
    }
    if wants("handlers") {
        handlers::python_children()?;
    }
    #[cfg(feature = "postgres")]
    if wants("postgres") {
        postgres::backlog()?;
        postgres::visibility().await?;
    }
    #[cfg(feature = "iceberg")]
    if wants("iceberg") {
        iceberg::cpu_and_files()?;
        iceberg::quiet_backfill().await?;
        iceberg::commit_cost().await?;
        iceberg::contention().await?;
    }
    if wants("peers") {
        peers::side_by_side()?;
    }
    if wants("memory") {
        peers::memory()?;
    }
    if wants("scale") {
        throughput::scale()?;
    }
    if wants("idle") {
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
