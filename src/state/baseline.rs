//! Where a job stood when it began with a destination that keeps the positions itself.
//!
//! If that destination is restored to a time before its first commit, the job goes back to here.

use serde::{Deserialize, Serialize};

use super::format::Stored;
use super::job_state::JobState;
use super::store::StateStore;
use crate::record::{Checkpoint, StreamStart};
use crate::util::{Result, digest};

#[derive(Serialize, Deserialize)]
struct Baseline {
    shards: Vec<Checkpoint>,
}

impl Stored for Baseline {
    const HIGHEST_FORMAT: u32 = 3;

    fn format(&self) -> u32 {
        3
    }
}

impl StateStore {
    /// Every subtask asks before it reads, so the first to ask has loaded a `state` that no commit has moved yet.
    pub(crate) async fn get_or_create_baseline(
        &self,
        state: &JobState,
        start: &StreamStart,
    ) -> Result<Vec<Checkpoint>> {
        let job = self.job_identity().await?;
        // A reset, an import and a switch of the sink each begin a new one.
        let sink = job.destination.map(|sink| (sink.sink_type, sink.place));
        let occasion = serde_json::json!([start.stream, state.generation_of(&start.stream), sink, job.earlier_records]);
        let shards = state.shards().filter(|shard| shard.stream() == start.stream).cloned().collect();
        let name = format!("baselines/{}.json", digest(&occasion.to_string()));
        Ok(self.get_or_create(&name, Baseline { shards }).await?.shards)
    }
}
