//! The steps of the self-test, on a stream and a state of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use aws_config::SdkConfig;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::types::StreamStatus;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::report::Report;
use crate::cli::arguments::Common;
use crate::state::StateStore;
use crate::state::files::FileStore;
use crate::util::chain;

const KEYS: u32 = 20;
const RECORDS_AT_A_TIME: u32 = 100;
const TIME_LIMIT: Duration = Duration::from_mins(4);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// The middle of the first of two shards.
const SPLIT_AT: u128 = 1 << 126;

fn failed(error: impl std::error::Error + 'static) -> anyhow::Error {
    anyhow!(chain(&error))
}

async fn until(mut is_done: impl AsyncFnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let wait = async {
        while !is_done().await? {
            sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    };
    timeout(TIME_LIMIT, wait).await.context("it took more than four minutes")?
}

pub(super) struct Trial {
    pub stream: String,
    pub state: String,
    aws: SdkConfig,
    kinesis: Client,
    aws_flags: Vec<String>,
    folder: TempDir,
    /// Each record's data is its number, and the number decides its key.
    written: u32,
    job: Option<Child>,
    may_have_stream: bool,
}

impl Trial {
    pub fn new(aws: &SdkConfig, common: &Common, place: &str) -> anyhow::Result<Self> {
        let stream = format!("shardmux-self-test-{:016x}", fastrand::u64(..));
        let flags = [("region", &common.region), ("profile", &common.profile), ("endpoint-url", &common.endpoint_url)];
        Ok(Self {
            state: format!("{}/{stream}", place.trim_end_matches('/')),
            aws: aws.clone(),
            kinesis: Client::new(aws),
            aws_flags: flags.iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?))).collect(),
            folder: tempfile::tempdir()?,
            written: 0,
            job: None,
            may_have_stream: false,
            stream,
        })
    }

    pub async fn run(&mut self, report: &mut Report) -> anyhow::Result<()> {
        report.step("write to S3 with conditions", self.probe_store()).await?;
        report.step("create a stream", self.create_stream()).await?;
        report.step("read by fan-out", self.read_by_fan_out()).await?;
        report.step("follow a split", self.follow_split()).await?;
        report.step("store the end of the parent on S3", self.until_parent_has_ended()).await?;
        report.step("kill the job, and merge two shards", self.kill_and_merge()).await?;
        report.step("restore from S3, and read the rest by polling", self.catch_up()).await?;
        let repeats = report.step("find every record, each key in order", async { self.verify() }).await?;
        report.note(format!("        {} records, of which {repeats} came again after the kill", self.written));
        Ok(())
    }

    async fn probe_store(&self) -> anyhow::Result<()> {
        Ok(StateStore::open(&self.state, &self.aws)?.probe().await?)
    }

    async fn create_stream(&mut self) -> anyhow::Result<()> {
        self.may_have_stream = true;
        self.kinesis.create_stream().stream_name(&self.stream).shard_count(2).send().await.map_err(failed)?;
        self.until_active().await
    }

    async fn until_active(&self) -> anyhow::Result<()> {
        until(async || {
            let reply =
                self.kinesis.describe_stream_summary().stream_name(&self.stream).send().await.map_err(failed)?;
            Ok(reply.stream_description_summary.is_some_and(|summary| summary.stream_status == StreamStatus::Active))
        })
        .await
    }

    /// One by one, since PutRecords keeps no order.
    async fn write(&mut self) -> anyhow::Result<()> {
        for _ in 0..RECORDS_AT_A_TIME {
            let put =
                self.kinesis.put_record().stream_name(&self.stream).data(self.written.to_string().into_bytes().into());
            put.partition_key(format!("key-{}", self.written % KEYS)).send().await.map_err(failed)?;
            self.written += 1;
        }
        Ok(())
    }

    fn start(&mut self, flag: &str) -> anyhow::Result<&mut Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["run", "--stream", &self.stream, "--state", &self.state, flag]).args(&self.aws_flags);
        command.arg(format!("--sink=file:{}", self.folder.path().join("records").display()));
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SHARDMUX_")) {
            command.env_remove(name);
        }
        command.stdin(Stdio::null()).stderr(File::create(self.folder.path().join("log"))?).kill_on_drop(true);
        Ok(self.job.insert(command.spawn()?))
    }

    fn last_log_line(&self) -> String {
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        format!("the job's log ends with: {}", log.lines().next_back().unwrap_or("nothing"))
    }

    fn delivered(&self) -> Vec<u32> {
        let lines = std::fs::read_to_string(self.folder.path().join("records")).unwrap_or_default();
        let number = |line| serde_json::from_str::<serde_json::Value>(line).ok()?["data"].as_str()?.parse().ok();
        lines.lines().filter_map(number).collect()
    }

    async fn write_and_await(&mut self) -> anyhow::Result<()> {
        self.write().await?;
        let waited = until(async || {
            ensure!(self.job.as_mut().context("no job")?.try_wait()?.is_none(), "the job has exited");
            Ok(BTreeSet::from_iter(self.delivered()).len() == self.written as usize)
        });
        waited.await.with_context(|| self.last_log_line())
    }

    async fn read_by_fan_out(&mut self) -> anyhow::Result<()> {
        self.start("--consumer=self-test")?;
        self.write_and_await().await
    }

    async fn follow_split(&mut self) -> anyhow::Result<()> {
        let split = self.kinesis.split_shard().stream_name(&self.stream).shard_to_split("shardId-000000000000");
        split.new_starting_hash_key(SPLIT_AT.to_string()).send().await.map_err(failed)?;
        self.until_active().await?;
        self.write_and_await().await
    }

    async fn until_parent_has_ended(&self) -> anyhow::Result<()> {
        let store = StateStore::open(&self.state, &self.aws)?;
        until(async || Ok(store.load().await?.shards().any(|shard| shard.is_ended()))).await
    }

    async fn kill_and_merge(&mut self) -> anyhow::Result<()> {
        self.write().await?;
        self.job.take().context("no job")?.kill().await?;
        let merge = self.kinesis.merge_shards().stream_name(&self.stream).shard_to_merge("shardId-000000000002");
        merge.adjacent_shard_to_merge("shardId-000000000003").send().await.map_err(failed)?;
        self.until_active().await?;
        self.write().await
    }

    async fn catch_up(&mut self) -> anyhow::Result<()> {
        let ended = timeout(TIME_LIMIT, self.start("--until-caught-up")?.wait()).await;
        ensure!(matches!(ended, Ok(Ok(status)) if status.success()), self.last_log_line());
        Ok(())
    }

    /// Gives the number of repeats.
    fn verify(&self) -> anyhow::Result<usize> {
        let delivered = self.delivered();
        let mut seen = BTreeSet::new();
        let mut last_of_key = BTreeMap::new();
        for number in delivered.iter().copied().filter(|number| seen.insert(*number)) {
            let earlier = last_of_key.insert(number % KEYS, number);
            ensure!(earlier < Some(number), "record {number} came after a later one of its key");
        }
        ensure!(seen.len() == self.written as usize, "only {} of {} records came", seen.len(), self.written);
        Ok(delivered.len() - seen.len())
    }

    /// Tries both parts, whichever fails.
    pub async fn remove(&mut self) -> anyhow::Result<()> {
        if let Some(mut job) = self.job.take() {
            job.kill().await.ok();
        }
        let stream = if self.may_have_stream { self.delete_stream().await } else { Ok(()) };
        stream.and(self.delete_state().await)
    }

    async fn delete_stream(&self) -> anyhow::Result<()> {
        until(async || {
            let delete = self.kinesis.delete_stream().stream_name(&self.stream).enforce_consumer_deletion(true);
            match delete.send().await.map_err(|error| error.into_service_error()) {
                // It is still being created or resharded.
                Err(error) if error.is_resource_in_use_exception() => Ok(false),
                Err(error) if !error.is_resource_not_found_exception() => Err(failed(error)),
                _ => Ok(true),
            }
        })
        .await
    }

    async fn delete_state(&self) -> anyhow::Result<()> {
        let files = FileStore::at_url(&self.state, &self.aws)?;
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            let entries = files.list(&folder).await?;
            folders.extend(entries.folders);
            for file in entries.files {
                files.delete(&file.path).await?;
            }
        }
        Ok(())
    }
}
