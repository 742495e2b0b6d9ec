//! `cargo bench --bench soak [-- [postgres|iceberg] MINUTES]`: the real binary as processes, under SIGKILL, resharding and rescaling.
//!
//! A second job of one subtask is never killed, to show whether memory and file handles stay flat. A third is a fleet
//! that writes an archive.

mod archive;
#[path = "../common/mod.rs"]
mod common;
mod fleet;
#[cfg(feature = "iceberg")]
mod iceberg;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
#[path = "../../tests/all/support/postgres.rs"]
mod postgres_server;
mod stream;
#[cfg(feature = "iceberg")]
#[path = "../../tests/all/support"]
#[allow(dead_code, reason = "the tests use the rest")]
mod support {
    pub mod iceberg;
    pub mod orders;
}

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use axum::Router;
use http::{StatusCode, Uri};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use shardmux::StateStore;
use shardmux::emulator::Emulator;
use tokio::time::sleep;

use crate::archive::ArchivingFleet;
use crate::common::{Running, serve, shardmux};
use crate::stream::{KEYS, RECORDS_PER_TICK, Shards, TICK, TICKS_PER_DISTURBANCE};

const SAMPLES: u64 = 10;

/// What one job's sink has seen. A record's data is its number within its key.
#[derive(Debug, Default)]
struct Tally {
    due: HashMap<String, u64>,
    distinct: u64,
    repeated: u64,
    out_of_order: u64,
}

struct Job {
    endpoint: String,
    sink: String,
    state: PathBuf,
    tally: Arc<Mutex<Tally>>,
    parallelism: u32,
    /// Each with the parallelism that it was started with.
    processes: BTreeMap<u32, (u32, Running)>,
}

impl Job {
    async fn new(kinesis: &Emulator, state: PathBuf, parallelism: u32) -> anyhow::Result<Self> {
        let tally = Arc::<Mutex<Tally>>::default();
        let counted = tally.clone();
        let receive = move |uri: Uri, data: String| async move {
            let (Some(key), Ok(n), 1..) = (uri.path().split('/').nth(3), data.parse::<u64>(), fastrand::u8(..100))
            else {
                return StatusCode::INTERNAL_SERVER_ERROR;
            };
            let Tally { due, distinct, repeated, out_of_order } = &mut *counted.lock();
            let due = due.entry(key.into()).or_default();
            *[repeated, distinct, out_of_order][(n.cmp(due) as i8 + 1) as usize] += 1;
            *due += u64::from(n == *due);
            StatusCode::OK
        };
        let sink = serve(Router::new().fallback(receive)).await?;
        Ok(Self { endpoint: kinesis.url().into(), sink, state, tally, parallelism, processes: BTreeMap::new() })
    }

    /// Starts what is not running, as a supervisor would.
    fn supervise(&mut self) -> anyhow::Result<()> {
        for index in self.processes.keys().copied().collect::<Vec<_>>() {
            match self.processes.get_mut(&index).context("no such subtask")?.1.0.try_wait()? {
                Some(status) if status.success() => {
                    self.processes.remove(&index);
                }
                Some(status) => bail!("subtask {index} ended with {status}"),
                None => {}
            }
        }
        for index in (0..self.parallelism).filter(|index| !self.processes.contains_key(index)).collect::<Vec<_>>() {
            let mut command = shardmux(&self.endpoint, &self.state);
            command.args([
                "--sink",
                &self.sink,
                "--subtask-index",
                &index.to_string(),
                "--parallelism",
                &self.parallelism.to_string(),
            ]);
            command.envs([
                ("RUST_LOG", "error"),
                ("SHARDMUX_SNAPSHOTS__INTERVAL", "1s"),
                ("SHARDMUX_SOURCE__DISCOVERY_INTERVAL", "1s"),
            ]);
            self.processes.insert(index, (self.parallelism, Running(command.spawn()?)));
        }
        Ok(())
    }

    /// Stops one subtask that still has an earlier parallelism.
    fn roll(&self) -> anyhow::Result<()> {
        let outdated = self.processes.values().rfind(|(parallelism, _)| *parallelism != self.parallelism);
        Ok(outdated.map_or(Ok(()), |(_, process)| kill(Pid::from_raw(process.0.id() as i32), Signal::SIGTERM))?)
    }
}

async fn has_ended(state: &Path, shard: usize) -> anyhow::Result<bool> {
    let state = StateStore::folder(state)?.load().await?;
    Ok(state.shards().any(|stored| stored.is_ended() && stored.shard() == format!("shardId-{shard:012}")))
}

fn folder_bytes(path: &Path) -> u64 {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .map(|entry| {
            if entry.path().is_dir() {
                folder_bytes(&entry.path())
            } else {
                entry.metadata().map_or(0, |file| file.len())
            }
        })
        .sum()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = common::arguments();
    let minutes: u64 = arguments
        .iter()
        .find(|word| !["postgres", "iceberg"].contains(&word.as_str()))
        .map_or(Ok(10), |minutes| minutes.parse())?;
    #[cfg(feature = "postgres")]
    if arguments.iter().any(|word| word == "postgres") {
        return postgres::soak(minutes * 600).await;
    }
    #[cfg(feature = "iceberg")]
    if arguments.iter().any(|word| word == "iceberg") {
        return iceberg::soak(minutes * 600).await;
    }
    let (kinesis, folder, ticks) = (Emulator::start().await?, tempfile::tempdir()?, minutes * 600);
    let mut shards = Shards::create(&kinesis);
    let (mut churned, mut steady) = (
        Job::new(&kinesis, folder.path().join("churned"), 2).await?,
        Job::new(&kinesis, folder.path().join("steady"), 1).await?,
    );
    let mut archiving = ArchivingFleet::new(&kinesis, folder.path());
    let (mut kills, mut rescales, mut samples) = (0, 0, Vec::new());
    println!("seconds  resident MiB  file handles  state KiB");
    for tick in 1..=ticks {
        churned.supervise().and(steady.supervise()).and(archiving.fleet.supervise())?;
        for serial in (tick - 1) * RECORDS_PER_TICK..tick * RECORDS_PER_TICK {
            kinesis.put("orders", &(serial % KEYS).to_string(), (serial / KEYS).to_string().as_bytes());
        }
        sleep(TICK).await;
        if tick % (ticks / SAMPLES) == 0 {
            let process = &steady.processes[&0].1;
            let handles = std::fs::read_dir(format!("/proc/{}/fd", process.0.id()))?.count() as f64;
            let [resident, handles, state] =
                *samples.push_mut([process.mebibytes("VmRSS")?, handles, folder_bytes(&churned.state) as f64 / 1024.0]);
            println!("{:7}  {resident:12.1}  {handles:12}  {state:9.1}", tick / 10);
        }
        if tick % TICKS_PER_DISTURBANCE > 0 {
            continue;
        }
        churned.roll()?;
        archiving.fleet.disturb()?;
        match fastrand::u8(..10) {
            0..4 => kills += churned.processes.remove(&fastrand::u32(..churned.parallelism)).iter().count(),
            4 => (churned.parallelism, rescales) = ((churned.parallelism + fastrand::u32(..3)) % 4 + 1, rescales + 1),
            5..7 => shards.reshard(&kinesis),
            _ => {}
        }
        // A shard expires some time after all jobs have read it.
        let closed = &mut shards.closed;
        if closed.len() > 4
            && has_ended(&churned.state, closed[0]).await?
            && has_ended(&steady.state, closed[0]).await?
            && has_ended(&archiving.state, closed[0]).await?
        {
            kinesis.set_listed("orders", closed.remove(0), false);
        }
    }

    let (written, began) = (ticks * RECORDS_PER_TICK, Instant::now());
    while [&churned, &steady].iter().any(|job| job.tally.lock().distinct < written)
        && began.elapsed() < Duration::from_mins(2)
    {
        churned.supervise()?;
        sleep(Duration::from_secs(2)).await;
        churned.roll()?;
    }
    println!("{written} records, {kills} kills, {} reshards, {rescales} rescales", shards.reshards);
    for (name, job) in [("killed and rescaled", &churned), ("never killed", &steady)] {
        let Tally { distinct, repeated, out_of_order, .. } = *job.tally.lock();
        println!("{name}: {} lost, {out_of_order} out of order, {repeated} repeated", written - distinct);
        ensure!(distinct == written && out_of_order == 0, "a promise was broken");
    }
    tokio::task::block_in_place(|| archiving.finish(written))?;
    ensure!(steady.tally.lock().repeated == 0, "records came again without a crash");
    for (column, (name, growth)) in
        [("memory", 1.25), ("the number of file handles", 1.5), ("the state", 2.0)].into_iter().enumerate()
    {
        let highest = |half: &[[f64; 3]]| half.iter().map(|sample| sample[column]).fold(0.0, f64::max);
        ensure!(highest(&samples[5..]) <= highest(&samples[..5]) * growth, "{name} grew");
    }
    Ok(())
}
