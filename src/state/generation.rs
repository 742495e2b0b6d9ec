//! A reset or import starts a generation, which outranks every position stored before it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::store::numbered;
use super::{JobState, StateStore, StreamStart, Writer};
use crate::model::{Checkpoint, Error, ErrorKind, Result, Snapshot};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub generation: u64,
    pub streams: Vec<StreamStart>,
    pub shards: Vec<Checkpoint>,
}

impl Generation {
    pub const FOLDER: &str = "generations";
}

impl StateStore {
    /// Gives `streams` the positions in `shards`, leaves other streams as they are, and stops all running subtasks.
    pub(crate) async fn start_generation(
        &self,
        mut streams: Vec<StreamStart>,
        mut shards: Vec<Checkpoint>,
    ) -> Result<u64> {
        // Fenced first, so that the streams that are left alone keep their last stored positions.
        self.fence(&self.load().await?, u64::MAX).await?;
        let state = self.load().await?;
        let changed: BTreeSet<_> = streams.iter().map(|start| start.stream.clone()).collect();
        shards.extend(state.shards().filter(|entry| !changed.contains(entry.stream())).cloned());
        streams
            .extend(self.starts(&state.origin).await?.into_values().filter(|start| !changed.contains(&start.stream)));

        let generation = state.generation() + 1;
        let content = Generation { generation, streams, shards };
        let is_written = self.create(&numbered(Generation::FOLDER, generation), &content).await?;
        let numbers = self.numbers(Generation::FOLDER).await?;
        if !is_written || numbers.last() != Some(&generation) {
            let problem = "another reset or import ran at the same time; look at `shardmux state show`, then try again";
            return Err(Error::new(ErrorKind::Store, problem));
        }
        // Fenced again, for a subtask that started in between.
        self.fence(&self.load().await?, generation).await?;

        self.prune(Generation::FOLDER, &numbers[..numbers.len() - 1]).await?;
        for name in self.list(&format!("streams/{}", state.generation())).await? {
            self.delete(&name).await?;
        }
        Ok(generation)
    }

    async fn fence(&self, state: &JobState, below_generation: u64) -> Result<()> {
        for last in state.latest.values().filter(|last| !last.stopped && last.generation < below_generation) {
            Writer::claim(
                self,
                Snapshot { assigner: last.assigner.clone(), ..Snapshot::empty(last.subtask, last.time) },
            )
            .await?;
        }
        Ok(())
    }
}
