//! A reset or import starts a generation, which outranks every position stored before it.

use std::collections::BTreeSet;

use super::job_state::Generation;
use super::names::{GENERATIONS, numbered};
use super::{Members, StateStore, Writer};
use crate::record::{Checkpoint, Snapshot, StreamStart};
use crate::util::{COMMAND_TIMEOUT, Error, ErrorKind, Result, retry_for};

impl StateStore {
    /// Gives `streams` the positions in `shards`, leaves other streams their positions and generations, and stops all
    /// running subtasks.
    pub(crate) async fn start_generation(&self, streams: Vec<StreamStart>, shards: Vec<Checkpoint>) -> Result<u64> {
        let prepare = || async {
            // Fenced first, so that the streams that are left alone keep their last stored positions.
            self.stop_subtasks(u64::MAX, i64::MIN).await?;
            self.next_generation(streams.clone(), shards.clone()).await
        };
        let content = retry_for(COMMAND_TIMEOUT, prepare).await?;
        let generation = content.generation;
        let commit = || async {
            let is_written = self.create(&numbered(GENERATIONS, generation), &content).await?;
            // Fenced again, for a subtask that started in between.
            self.stop_subtasks(generation, i64::MIN).await?;
            Ok(is_written && self.generation().await? == generation)
        };
        if !retry_for(COMMAND_TIMEOUT, commit).await? {
            let problem = "another reset or import ran at the same time; look at `shardmux state show`, then try again";
            return Err(Error::new(ErrorKind::Store, problem));
        }
        if let Err(error) = self.remove_generations_before(generation).await {
            tracing::warn!("the generation has started, but some objects of the last one stay: {error}");
        }
        Ok(generation)
    }

    async fn next_generation(&self, mut streams: Vec<StreamStart>, mut shards: Vec<Checkpoint>) -> Result<Generation> {
        let state = self.load().await?;
        let changed: BTreeSet<_> = streams.iter().map(|start| start.stream.clone()).collect();
        shards.extend(state.shards().filter(|entry| !changed.contains(entry.stream())).cloned());
        for start in self.starts(&state.origin).await?.into_values().filter(|start| !changed.contains(&start.stream)) {
            // The stream's offsets go on, so its repeats must keep the generation by which receivers know them.
            streams.push(StreamStart { generation: Some(state.origin.of_stream(&start.stream)), ..start });
        }
        Ok(Generation { generation: state.generation() + 1, streams, shards })
    }

    async fn remove_generations_before(&self, generation: u64) -> Result<()> {
        let mut numbers = self.numbers(GENERATIONS).await?;
        numbers.retain(|number| *number < generation);
        self.prune(GENERATIONS, &numbers).await?;
        for name in self.list(&format!("streams/{}", generation - 1)).await? {
            self.delete(&name).await?;
        }
        Ok(())
    }

    /// The number of resets and imports so far, in one request.
    pub(crate) async fn generation(&self) -> Result<u64> {
        Ok(self.numbers(GENERATIONS).await?.pop().unwrap_or(0))
    }

    /// Fences the running subtasks of earlier generations, at the time `now` if that is after their last snapshot.
    pub(super) async fn stop_subtasks(&self, below_generation: u64, now: i64) -> Result<()> {
        let state = self.load().await?;
        for last in state.latest.values().filter(|last| !last.stopped && last.generation < below_generation) {
            let stopped =
                Snapshot { assigner: last.assigner.clone(), ..Snapshot::empty(last.subtask, last.time.max(now)) };
            Writer::claim(self, stopped, Members::Replace).await?;
        }
        Ok(())
    }
}
