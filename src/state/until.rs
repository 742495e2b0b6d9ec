//! A relative `source.until`, such as `1h`, as one time for all subtasks.
//!
//! Subtasks start some seconds apart. With a time of its own, one could wait for ever for a parent shard that its peer
//! has stopped reading.

use serde::{Deserialize, Serialize};

use super::format::Stored;
use super::job_state::JobState;
use super::store::StateStore;
use crate::record::Snapshot;
use crate::util::Result;

const FOLDER: &str = "until";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SharedUntil {
    /// The value of `source.until`.
    pub given: String,
    pub parallelism: u32,
    /// When it was worked out, and what came of that.
    pub decided: i64,
    pub until: i64,
}

impl Stored for SharedUntil {
    const HIGHEST_FORMAT: u32 = 3;

    fn format(&self) -> u32 {
        3
    }
}

impl SharedUntil {
    /// A run without this goal may have passed it, too.
    fn is_reached_by(&self, last: &Snapshot) -> bool {
        let mut times = last.shards().filter(|shard| !shard.ended).map(|shard| shard.through).peekable();
        let is_passed = last.time > self.decided && times.peek().is_some() && times.all(|time| time > Some(self.until));
        last.reached == Some(self.until) || is_passed
    }

    /// Whether a process that runs these indexes would have nothing left to do.
    fn is_reached(&self, state: &JobState, mut indexes: impl Iterator<Item = u32>) -> bool {
        let last_of = |index| state.latest.get(&index).filter(|last| last.generation == state.generation());
        indexes.all(|index| last_of(index).is_some_and(|last| self.is_reached_by(last)))
    }
}

impl StateStore {
    /// The stored time, unless it is another setting's or `indexes` have reached it. Then `proposal` is stored.
    pub(crate) async fn share_until(&self, proposal: &SharedUntil, indexes: std::ops::Range<u32>) -> Result<i64> {
        let state = self.load().await?;
        let choose = |stored: Option<&SharedUntil>| {
            let is_open = |stored: &&SharedUntil| {
                let is_alike = stored.given == proposal.given && stored.parallelism == proposal.parallelism;
                is_alike && !stored.is_reached(&state, indexes.clone())
            };
            Ok(stored.filter(is_open).unwrap_or(proposal).clone())
        };
        Ok(self.update_highest(FOLDER, choose).await?.until)
    }
}
