//! Where a job starts a stream. The first subtask to arrive decides for all.

use std::collections::BTreeMap;

use super::StateStore;
use super::names::digest;
use crate::model::{Error, ErrorKind, Generation, Result, StreamStart};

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
            starts.extend(self.read(&name).await?);
        }
        Ok(starts.into_iter().map(|start| (start.stream.clone(), start)).collect())
    }
}
