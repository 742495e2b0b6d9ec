//! Where a job starts a stream. The first subtask to arrive decides for all.

use std::collections::BTreeMap;

use super::StateStore;
use super::job_state::Generation;
use crate::record::StreamStart;
use crate::util::{Result, digest};

impl StateStore {
    /// Stores `proposal` unless the stream has a start already, and gives the one that holds.
    pub(crate) async fn get_or_create_start(&self, origin: &Generation, proposal: &StreamStart) -> Result<StreamStart> {
        if let Some(start) = origin.streams.iter().find(|start| start.stream == proposal.stream) {
            return Ok(start.clone());
        }
        let name = format!("streams/{}/{}.json", origin.generation, digest(&proposal.stream));
        self.get_or_create(&name, proposal.clone()).await
    }

    pub(crate) async fn starts(&self, origin: &Generation) -> Result<BTreeMap<String, StreamStart>> {
        let mut starts = origin.streams.clone();
        for name in self.list(&format!("streams/{}", origin.generation)).await? {
            starts.extend(self.read(&name).await?);
        }
        Ok(starts.into_iter().map(|start| (start.stream.clone(), start)).collect())
    }
}
