//! A reset or import starts a generation, which outranks every position stored before it.

use std::collections::BTreeSet;

use super::names::{GENERATIONS, numbered};
use super::{Members, StateStore, Writer};
use crate::model::{Checkpoint, Error, ErrorKind, Generation, JobState, Result, Snapshot, StreamStart};

impl StateStore {
    /// Gives `streams` the positions in `shards`, leaves other streams their positions and generations,
    ///  and stops all running subtasks.
    pub(crate) async fn start_generation(
        &self,
        mut streams: Vec<StreamStart>,
        mut shards: Vec<Checkpoint>,
    ) -> Result<u64> {
        // Fenced first, so that the streams that are left alone keep their last stored positions.
        self.stop_subtasks(&self.load().await?, u64::MAX).await?;
        let state = self.load().await?;
        let changed: BTreeSet<_> = streams.iter().map(|start| start.stream.clone()).collect();
        shards.extend(state.shards().filter(|entry| !changed.contains(entry.stream())).cloned());
        for start in self.starts(&state.origin).await?.into_values().filter(|start| !changed.contains(&start.stream)) {
            // The stream's offsets go on, so its repeats must keep the generation by which receivers know them.
            streams.push(StreamStart { generation: Some(state.origin.of_stream(&start.stream)), ..start });
        }

        let generation = state.generation() + 1;
        let content = Generation { generation, streams, shards };
        let is_written = self.create(&numbered(GENERATIONS, generation), &content).await?;
        let numbers = self.numbers(GENERATIONS).await?;
        if !is_written || numbers.last() != Some(&generation) {
            let problem = "another reset or import ran at the same time; look at `shardmux state show`, then try again";
            return Err(Error::new(ErrorKind::Store, problem));
        }
        // Fenced again, for a subtask that started in between.
        self.stop_subtasks(&self.load().await?, generation).await?;

        self.prune(GENERATIONS, &numbers[..numbers.len() - 1]).await?;
        for name in self.list(&format!("streams/{}", state.generation())).await? {
            self.delete(&name).await?;
        }
        Ok(generation)
    }

    async fn stop_subtasks(&self, state: &JobState, below_generation: u64) -> Result<()> {
        for last in state.latest.values().filter(|last| !last.stopped && last.generation < below_generation) {
            Writer::claim(
                self,
                Snapshot { assigner: last.assigner.clone(), ..Snapshot::empty(last.subtask, last.time) },
                Members::Replace,
            )
            .await?;
        }
        Ok(())
    }
}
