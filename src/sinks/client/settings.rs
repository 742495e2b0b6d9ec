//! The client sink as settings name it.

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::by_key::ByKey;
use super::by_shard::ByShard;
use super::connection::Connection;
use super::processors::Processors;
use crate::Result;
use crate::sink::{AnySink, Location, MemoryCost, SinkContext, SinkFactory, SinkProfile, SinkSettings};
use crate::sinks::kcl::CHECKPOINT_TIMEOUT;
use crate::util::duration;
use crate::util::lenient::{Scalar, choice};

/// Each processor has a thread of its own, so in effect no shard waits for another.
const PROCESSORS_AT_ONCE: usize = 4096;
const HANDLERS_AT_ONCE: usize = 8;

choice! {
    enum Mode {
        #[default]
        Shard = "shard",
        Key = "key",
        Checkpoints = "checkpoints",
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct ClientSettings {
    mode: Mode,
    /// Tells two programs apart that meet in the default state folder.
    program: Option<String>,
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    #[schemars(with = "Scalar")]
    empty_batch_interval: Option<Duration>,
    /// How long a processor may get records without a checkpoint, before status calls that a problem.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    checkpoint_timeout: Duration,
}

impl Default for ClientSettings {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            program: None,
            empty_batch_interval: None,
            checkpoint_timeout: CHECKPOINT_TIMEOUT,
        }
    }
}

impl SinkSettings for ClientSettings {
    const TYPE: &'static str = "client";
    const FLAG_FORMS: &'static [&'static str] = &["client"];

    fn validate(&self) -> Result<()> {
        duration::require_period("sink.checkpoint_timeout", self.checkpoint_timeout)?;
        match self.empty_batch_interval {
            Some(interval) => duration::require_period("sink.empty_batch_interval", interval),
            None => Ok(()),
        }
    }

    /// `client`, `client:MODE` or `client:MODE:PROGRAM`.
    fn table_for_flag(flag: &str) -> Option<Value> {
        let mut parts = flag.splitn(3, ':');
        if parts.next()? != Self::TYPE {
            return None;
        }
        Some(Value::Object(
            ["mode", "program"].into_iter().zip(parts).map(|(key, text)| (key.into(), json!(text))).collect(),
        ))
    }
}

#[async_trait]
impl SinkFactory for ClientSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        let connection = Connection::open(context.signals.clone()).await?;
        // Each frame is a copy of its records.
        let by_shard = MemoryCost::BY_SHARD.with_copies(1);
        Ok(match self.mode {
            Mode::Shard => AnySink::per_shard(ByShard(connection)).with_memory_cost(by_shard),
            Mode::Key => AnySink::keyed(ByKey::in_job(connection)).with_memory_cost(MemoryCost::BY_KEY.with_copies(1)),
            Mode::Checkpoints => {
                let sink = Processors::new(connection, context.source, self.empty_batch_interval);
                AnySink::per_shard(sink).with_memory_cost(by_shard).checkpointing_within(self.checkpoint_timeout)
            }
        })
    }

    async fn build_for_replay(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::keyed(ByKey::in_replay(Connection::open(context.signals.clone()).await?)))
    }

    fn location(&self) -> Result<Location> {
        Ok(self.program.as_ref().map_or(Location::Unnamed, Location::address))
    }

    fn profile(&self) -> SinkProfile {
        match self.mode {
            Mode::Shard => SinkProfile::default(),
            Mode::Key => SinkProfile { workers: Some(HANDLERS_AT_ONCE), ..SinkProfile::default() },
            Mode::Checkpoints => SinkProfile {
                workers: Some(PROCESSORS_AT_ONCE),
                why_no_sideline: Some("a KCL processor takes its shard in order, and refuses no record"),
                ..SinkProfile::default()
            },
        }
    }
}
