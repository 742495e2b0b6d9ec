use serde::{Deserialize, Serialize};

use super::activity::{Activity, Stall};
use super::checkpoint::Checkpoint;
use super::progress::Progress;
use super::subtask::Subtask;

/// A death is remembered for this long.
const DEATHS_KEPT_MS: i64 = 600_000;
const MOST_DEATHS_KEPT: usize = 10;
const DEATHS_OF_A_CRASH_LOOP: usize = 3;

/// What one subtask had settled at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(flatten)]
    pub(crate) subtask: Subtask,
    pub(crate) assigner: String,
    pub(crate) generation: u64,
    pub(crate) id: u64,
    /// Names the claim under which it was written, and so tells processes with the same index apart.
    pub(crate) writer: String,
    /// By the stream service's clock.
    pub(crate) time: i64,
    pub(crate) interval_ms: i64,
    pub(crate) stopped: bool,
    /// The writers with another parallelism to whom this one leaves their shards.
    pub(crate) defers_to: Vec<String>,
    pub(crate) watermark: Option<i64>,
    pub(crate) idle: bool,
    pub(crate) alignment: Progress,
    /// The member of a fleet that wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) member: Option<String>,
    /// In a bounded run: the goal at which the subtask stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reached: Option<i64>,
    /// When a process of this index was last replaced without a stop, or gave a close up. A write of its sink may yet
    /// land, with records that arrived before this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) abandoned_at: Option<i64>,
    /// What `status` must show that belongs to no single shard.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) problems: Vec<ReportedProblem>,
    /// Of this index's recent processes, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) deaths: Vec<Death>,
    pub(crate) shards: Vec<ShardEntry>,
}

/// A process has ended with an error, or was replaced without a stop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Death {
    /// When it was noticed.
    pub at: i64,
    /// None with a fixed index.
    pub member: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReportedProblem {
    pub cause: String,
    pub remedy: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ShardEntry {
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
    /// None where the entry is only kept for the shard's next owner.
    pub owned: Option<Holding>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holding {
    #[serde(flatten)]
    pub activity: Activity,
    pub lag_ms: Option<i64>,
    /// The age of the oldest record that was read and is not settled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsettled_ms: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall: Option<Stall>,
    /// The stream's, for a `status` that cannot list it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention_ms: Option<i64>,
    /// The `source.until` at which its reading has stopped. Its descendants then hold nothing earlier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<i64>,
    /// Only with an archive, and once the shard has been read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completion: Option<Completion>,
}

/// What tells which of an archive's partitions a shard can still add to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Completion {
    /// All that arrived before this time is settled. Unlike `through`, it rests on reads alone.
    pub settled_before: i64,
    /// No record has come for `idle_after`, so its watermark holds nothing back.
    pub is_idle: bool,
}

impl Holding {
    pub fn new(activity: Activity, lag_ms: Option<i64>) -> Self {
        Self {
            activity,
            lag_ms,
            unsettled_ms: None,
            stall: None,
            retention_ms: None,
            stopped_at: None,
            completion: None,
        }
    }

    /// Whether all is settled that had arrived when the service's clock read `time`. That clock is read to the second,
    /// so within the next second only a read that has reached the shard's tip proves it.
    pub fn is_settled_past(&self, time: i64, through: Option<i64>) -> bool {
        let is_at_tip = self.lag_ms == Some(0) && self.unsettled_ms.is_none() && self.stopped_at.is_none();
        through >= Some(if is_at_tip { time } else { time.saturating_add(1000) })
    }
}

impl Snapshot {
    pub(crate) fn empty(subtask: Subtask, time: i64) -> Self {
        Self {
            subtask,
            assigner: String::new(),
            generation: 0,
            id: 0,
            writer: format!("{:032x}", fastrand::u128(..)),
            time,
            interval_ms: 0,
            stopped: true,
            defers_to: Vec::new(),
            watermark: None,
            idle: false,
            alignment: Progress::Unknown,
            member: None,
            reached: None,
            abandoned_at: None,
            problems: Vec::new(),
            deaths: Vec::new(),
            shards: Vec::new(),
        }
    }

    /// Who wrote it.
    pub fn subtask(&self) -> Subtask {
        self.subtask
    }

    /// The number of resets and imports before it.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Its number, which rises with each snapshot of the same index.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The subtask's watermark in epoch milliseconds.
    pub fn watermark(&self) -> Option<i64> {
        self.watermark
    }

    /// The positions of the subtask's shards.
    pub fn shards(&self) -> impl Iterator<Item = &Checkpoint> {
        self.shards.iter().filter(|entry| entry.owned.is_some()).map(|entry| &entry.checkpoint)
    }

    /// The positions of its shards, and those that it only keeps for others.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &Checkpoint> {
        self.shards.iter().map(|entry| &entry.checkpoint)
    }

    /// The member that runs the subtask, unless it has stopped or its index is fixed.
    pub(crate) fn running_member(&self) -> Option<&str> {
        if self.stopped { None } else { self.member.as_deref() }
    }

    pub(crate) fn recent_deaths(&self, now: i64) -> impl DoubleEndedIterator<Item = &Death> {
        self.deaths.iter().filter(move |death| now.saturating_sub(death.at) < DEATHS_KEPT_MS)
    }

    /// The recent deaths, and that of this snapshot's own writer at `now`.
    pub(crate) fn deaths_with_own(&self, now: i64) -> Vec<Death> {
        let mut deaths: Vec<_> = self.recent_deaths(now).cloned().collect();
        deaths.push(Death { at: now, member: self.member.clone() });
        deaths.split_off(deaths.len().saturating_sub(MOST_DEATHS_KEPT))
    }

    /// A supervisor starts a process again at once, so its snapshots alone would always look fresh.
    pub(crate) fn is_in_crash_loop(&self, now: i64) -> bool {
        self.recent_deaths(now).count() >= DEATHS_OF_A_CRASH_LOOP
    }

    /// How long its writer may go without a snapshot and still count as live.
    pub(crate) fn timeout_ms(&self) -> i64 {
        const SLOW_WRITE_MS: i64 = 1000;
        self.interval_ms.saturating_mul(3).saturating_add(SLOW_WRITE_MS)
    }

    pub(crate) fn is_live_at(&self, now: i64) -> bool {
        // The service's clock is read to the second.
        !self.stopped && now.saturating_sub(self.time) <= self.timeout_ms().saturating_add(1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn within_the_clocks_second_only_the_tip_proves_that_all_is_settled() {
        let at_tip = Holding::new(Activity::ended(), Some(0));
        let stopped_early = Holding { stopped_at: Some(0), ..at_tip.clone() };
        assert!(at_tip.is_settled_past(5000, Some(5300)) && !at_tip.is_settled_past(5000, Some(4999)));
        assert!(!stopped_early.is_settled_past(5000, Some(5300)) && stopped_early.is_settled_past(5000, Some(6000)));
    }
}
