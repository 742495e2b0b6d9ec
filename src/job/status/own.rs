//! The status of this process alone. It asks no store, so it is known during any outage.

use super::commands::Commands;
use super::problems::{self, Findings};
use super::shard::ShardStatus;
use crate::fetcher::SubtaskReport;

pub(crate) struct OwnStatus {
    /// The worst first.
    pub shards: Vec<ShardStatus>,
    pub problems: usize,
}

impl OwnStatus {
    pub fn new(reports: &[SubtaskReport], parked_keys: usize, now: i64) -> Self {
        let mut shards = Vec::new();
        for SubtaskReport { subtask, shards: owned } in reports {
            let owner = Some(subtask.subtask.index);
            shards.extend(
                owned
                    .iter()
                    .map(|shard| ShardStatus::new(&shard.checkpoint, owner, shard.holding(), shard.retention, now)),
            );
        }
        // What a shard waits for may lie with another process.
        let has_whole_job = reports.iter().all(|report| report.subtask.subtask.parallelism as usize == reports.len());
        ShardStatus::excuse_waiting(&mut shards, has_whole_job);
        ShardStatus::sort(&mut shards);
        let summaries: Vec<_> = reports.iter().map(|report| report.subtask.summary.lock().clone()).collect();
        let subtasks: Vec<_> = summaries.iter().collect();
        let findings = Findings { shards: &shards, live: &subtasks, latest: &subtasks, parked_keys, now };
        let problems = problems::find(&findings, Default::default(), &Commands::default()).len();
        Self { shards, problems }
    }
}
