//! The archive's files as one process sees them, and the checker's view of each file that lands.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde_json::{Value, json};
use shardmux::{Storage, async_trait};
use tokio::time::sleep;

use super::checker::Identity;
use super::faults::{Wiring, World};
use super::job::Bug;
use crate::support::ms;
use crate::support::orders::Pair;
use crate::support::process::pair_of_line;

const BY_MINUTE: &str = "%Y%m%d/%H%M";

pub struct Lake {
    pub sink: Value,
    files: Mutex<BTreeMap<String, Vec<u8>>>,
}

impl Lake {
    pub fn at_random() -> Self {
        let partition = [BY_MINUTE.into(), format!("{BY_MINUTE}/n={{/n}}")][fastrand::usize(..2)].clone();
        let roll_size = ["2KiB", "1MiB"][fastrand::usize(..2)];
        let roll_interval = ["300ms", "4s"][fastrand::usize(..2)];
        let sink = json!({
            "path": "lake", "compression": "none", "partition": partition, "roll_size": roll_size, "roll_interval": roll_interval,
        });
        Self { sink, files: Mutex::default() }
    }

    /// The folder of a minute that has a record and no marker, and lies well after the last switch of the sink.
    pub fn unmarked(&self, world: &World, switched_at: Option<i64>) -> Option<String> {
        let mut minutes: BTreeSet<_> = arrivals(world).into_iter().map(|(minute, _)| minute).collect();
        if let Some(time) = switched_at {
            minutes.retain(|minute| *minute > minute_of(time + 6000));
        }
        minutes.into_iter().find(|minute| !self.files.lock().contains_key(&format!("{minute}/_SUCCESS")))
    }
}

fn minute_of(time: i64) -> String {
    jiff::Timestamp::from_millisecond(time).unwrap().strftime(BY_MINUTE).to_string()
}

fn record_of(path: &str, line: &[u8]) -> (Identity, Pair) {
    let line: Value = serde_json::from_slice(line).unwrap();
    let number_after =
        |text: &str, start: &str| text.split_once(start).unwrap().1.split('-').next().unwrap().parse::<u64>().unwrap();
    let identity = Identity {
        generation: number_after(path, "-g"),
        shard: number_after(line["shard"].as_str().unwrap(), "shardId-"),
        offset: line["offset"].as_u64().unwrap(),
    };
    (identity, pair_of_line(&line))
}

fn arrivals(world: &World) -> Vec<(String, Pair)> {
    let contents = world.stream.contents.lock();
    let records = contents.shards.iter().flat_map(|shard| &shard.records);
    records
        .map(|record| (minute_of(record.arrival), (record.key.clone(), crate::support::orders::number(&record.data))))
        .collect()
}

fn land(world: &World, path: &str, body: Vec<u8>) -> bool {
    let mut files = world.lake.files.lock();
    let is_data = !path.starts_with('_') && !path.ends_with("_SUCCESS");
    if files.contains_key(path) && !(is_data && world.bug == Some(Bug::OverwritesFiles)) {
        return false;
    }
    if path.ends_with("_SUCCESS") {
        let due = arrivals(world).into_iter().filter(|(minute, _)| path.starts_with(minute));
        for (_, pair) in due {
            world.checker.lock().marked(path, &pair);
        }
    } else if is_data {
        let lines = body.strip_suffix(b"\n").expect("a file is whole").split(|byte| *byte == b'\n');
        let records: Vec<_> = lines.map(|line| record_of(path, line)).collect();
        world.checker.lock().archived(path, &records, files.contains_key(path), world.stream.now());
    }
    files.insert(path.into(), body);
    true
}

#[derive(Clone)]
pub struct Files(pub Wiring);

#[async_trait]
impl Storage for Files {
    async fn create(&self, path: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        let Wiring { world, power, .. } = &self.0;
        let body = world.as_stored(body);
        power.pass(100).await;
        if world.chance(3) {
            let (world, path) = (world.clone(), path.to_owned());
            let delay = ms(fastrand::u64(..8000));
            tokio::spawn(async move {
                sleep(delay).await;
                land(&world, &path, body);
            });
            anyhow::bail!("the write timed out, and will land later");
        }
        // S3 refuses a name while another request for it is on its way, even if that one then fails.
        if path.ends_with(".jsonl") && world.chance(3) {
            return Ok(world.bug == Some(Bug::TrustsATakenName));
        }
        self.0.request_to_sink(|| land(world, path, body)).await
    }

    async fn read(&self, path: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let world = &self.0.world;
        let mut body = self.0.request_to_sink(|| world.lake.files.lock().get(path).cloned()).await?;
        if let Some(body) = body.as_mut()
            && world.bug == Some(Bug::MisreadsEnds)
            && path.ends_with(".jsonl")
        {
            body.truncate(body.iter().position(|byte| *byte == b'\n').unwrap() + 1);
        }
        Ok(body)
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let files = &self.0.world.lake.files;
        self.0.request_to_sink(|| files.lock().keys().filter(|path| path.starts_with(folder)).cloned().collect()).await
    }

    async fn delete(&self, path: &str) -> anyhow::Result<()> {
        panic!("an archive deletes nothing, but {path} was to go")
    }
}
