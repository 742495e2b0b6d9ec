//! Where a job starts a stream, and in which generation that stream's offsets count.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::position::StartFrom;
use super::shard::Shard;
use crate::util::{Error, ErrorKind, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StreamStart {
    pub stream: String,
    /// The value of `source.from` that was given, or none after a reset or import.
    pub from: Option<String>,
    /// The arrival time at which shards without a position start; none for their oldest record.
    #[serde(deserialize_with = "Option::deserialize")]
    pub start: Option<i64>,
    /// When this was decided, by the service's clock.
    pub decided: i64,
    /// Tells the stream from a later one of the same name.
    pub created: Option<i64>,
    /// The stream's generation, where that is older than the job's because later resets left the stream alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<u64>,
    /// At a start from `latest`: the open shards that had parents. Their ancestors hold nothing to deliver.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_shards: Vec<Arc<str>>,
}

impl StreamStart {
    /// A start at the oldest record, decided at the service's time `now`.
    pub fn oldest(stream: &str, now: i64, created: Option<i64>) -> Self {
        let stream = stream.into();
        Self { stream, from: None, start: None, decided: now, created, generation: None, first_shards: Vec::new() }
    }

    /// Turns `from` into one time. `shards` must have been listed before the service's time was `now`.
    pub fn moved_to(mut self, from: StartFrom, shards: &[Shard]) -> Result<Self, String> {
        self.start = from.resolve(self.decided)?;
        if from == StartFrom::Latest {
            let first_shards = shards.iter().filter(|shard| !shard.is_closed() && shard.parents().next().is_some());
            self.first_shards = first_shards.map(|shard| shard.key.shard.clone()).collect();
        }
        Ok(self)
    }

    pub fn check_same_stream(&self, created: Option<i64>) -> Result<()> {
        if self.created.zip(created).is_none_or(|(stored, now)| stored == now) {
            return Ok(());
        }
        let stream = &self.stream;
        let problem = format!("stream {stream:?} was recreated, so the stored positions belong to another stream");
        let advice = format!("run `shardmux state reset --stream {} --to trim-horizon`", stream.escape_debug());
        Err(Error::new(ErrorKind::StreamRecreated, format_args!("{problem}; {advice}")))
    }
}
