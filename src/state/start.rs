//! Where a job starts a stream. The first subtask to arrive decides for all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::store::digest;
use super::{Generation, StateStore};
use crate::model::{Error, ErrorKind, Result, StartFrom};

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
}

impl StreamStart {
    pub fn new(stream: &str, from: StartFrom, now: i64, created: Option<i64>) -> Result<Self, String> {
        Ok(Self {
            stream: stream.into(),
            from: Some(from.to_string()),
            start: from.resolve(now)?,
            decided: now,
            created,
        })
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

impl StateStore {
    /// Stores `proposal` unless the stream has a start already, and gives the one that holds.
    pub(crate) async fn fix_start(&self, origin: &Generation, proposal: &StreamStart) -> Result<StreamStart> {
        if let Some(start) = origin.streams.iter().find(|start| start.stream == proposal.stream) {
            return Ok(start.clone());
        }
        let name = format!("streams/{}/{}.json", origin.generation, digest(&proposal.stream));
        if let Some(start) = self.read(&name).await? {
            return Ok(start);
        }
        if self.create(&name, proposal).await? {
            return Ok(proposal.clone());
        }
        let vanished = || Error::new(ErrorKind::Store, format_args!("{self}/{name} is being written"));
        self.read(&name).await?.ok_or_else(vanished)
    }

    pub(crate) async fn starts(&self, origin: &Generation) -> Result<BTreeMap<String, StreamStart>> {
        let mut starts = origin.streams.clone();
        for name in self.list(&format!("streams/{}", origin.generation)).await? {
            if name.ends_with(".json") {
                starts.extend(self.read(&name).await?);
            }
        }
        Ok(starts.into_iter().map(|start| (start.stream.clone(), start)).collect())
    }
}
