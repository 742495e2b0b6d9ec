//! What the store holds of a job, and how its parts merge into one position for each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::record::{Checkpoint, Decoding, ShardKey, Snapshot, StreamStart};

/// What a reset or import gave. It outranks every position that was stored before it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub generation: u64,
    pub streams: Vec<StreamStart>,
    pub shards: Vec<Checkpoint>,
}

impl Generation {
    /// The generation that the records of `stream` carry.
    pub fn of_stream(&self, stream: &str) -> u64 {
        let start = self.streams.iter().find(|start| start.stream == stream);
        start.and_then(|start| start.generation).unwrap_or(self.generation)
    }
}

/// Shards that have ended since their subtask's last snapshot.
///
/// Children wait until their parent's end is stored. A whole snapshot for each end would make the stored bytes grow
/// with the square of the reshards. An end is true whoever wrote it, so a notice needs no fencing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EndNotice {
    pub generation: u64,
    pub shards: Vec<Checkpoint>,
}

/// Names an [`EndNotice`] in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NoticeId {
    pub index: u32,
    pub number: u64,
}

/// The merged snapshots of a job: what a restore at any parallelism starts from.
///
/// ```
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let state = shardmux::StateStore::memory().load().await?;
/// assert_eq!((state.generation(), state.shards().count()), (0, 0));
/// # Ok::<(), shardmux::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug, Default)]
pub struct JobState {
    pub(crate) origin: Arc<Generation>,
    /// The latest snapshot of each index, whatever its generation.
    pub(crate) latest: BTreeMap<u32, Arc<Snapshot>>,
    pub(crate) notices: BTreeMap<NoticeId, Arc<EndNotice>>,
    pub(crate) positions: BTreeMap<ShardKey, Checkpoint>,
    /// The latest. None if the job has never decoded anything.
    pub(crate) decoding: Option<Decoding>,
}

impl JobState {
    /// The number of resets and imports so far.
    pub fn generation(&self) -> u64 {
        self.origin.generation
    }

    /// The furthest stored position of each shard, ordered by stream and shard.
    pub fn shards(&self) -> impl Iterator<Item = &Checkpoint> {
        self.positions.values()
    }

    /// The latest snapshot of each subtask index in this generation.
    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.latest.values().map(|snapshot| &**snapshot).filter(|snapshot| snapshot.generation == self.generation())
    }

    /// The lowest watermark of the subtasks that are not idle, or the highest if all are.
    ///
    /// There is none until every subtask has stored a watermark or is idle.
    pub fn watermark(&self) -> Option<i64> {
        let parallelism = self.newest()?.subtask.parallelism;
        let members: Vec<_> = self.snapshots().filter(|member| member.subtask.parallelism == parallelism).collect();
        if members.len() < parallelism as usize {
            return None;
        }
        let lowest = members.iter().filter(|member| !member.idle).map(|member| member.watermark).min();
        lowest.unwrap_or_else(|| members.iter().filter_map(|member| member.watermark).max())
    }

    /// The generation that the records of `stream` carry. A reset of other streams leaves it as it was.
    pub fn generation_of(&self, stream: &str) -> u64 {
        self.origin.of_stream(stream)
    }

    /// Why a process may still write to the job's sink, if one may.
    pub fn possible_writer(&self) -> Option<String> {
        let parallelism = self.newest().map_or(0, |newest| newest.subtask.parallelism);
        let mut current = self.snapshots().filter(|last| last.subtask.index < parallelism || !last.shards.is_empty());
        if let Some(last) = current.find(|last| !last.stopped) {
            return Some(format!("subtask {} runs or was killed", last.subtask.index));
        }
        // A write can be frozen for any time. It is harmless only once the job has stored its records too.
        let abandoned_at = self.snapshots().filter_map(|last| last.abandoned_at).max()?;
        let behind = self.snapshots().flat_map(|last| &last.shards).find_map(|entry| {
            let holding = entry.owned.as_ref()?;
            let shard = self.positions.get(&entry.checkpoint.key())?;
            (!shard.ended && !holding.is_settled_past(abandoned_at, shard.through)).then_some(shard)
        })?;
        Some(format!("a process that was replaced may still write records of {} that are unsettled", behind.key()))
    }

    pub(crate) fn newest(&self) -> Option<&Snapshot> {
        self.snapshots().max_by_key(|snapshot| snapshot.time)
    }

    /// The positions that a reset or import gave, until subtask 0 has taken them into its snapshots.
    pub(crate) fn imported(&self) -> &[Checkpoint] {
        let is_adopted = self.latest.get(&0).is_some_and(|first| first.generation == self.generation());
        if is_adopted { &[] } else { &self.origin.shards }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Checkpoint> {
        let in_snapshots = self.snapshots().flat_map(Snapshot::entries);
        let notices = self.notices.values().filter(|notice| notice.generation == self.generation());
        in_snapshots.chain(notices.flat_map(|notice| &notice.shards)).chain(self.imported())
    }
}

/// Keeps the further of two entries whole.
pub(crate) fn merge_into(positions: &mut BTreeMap<ShardKey, Checkpoint>, entry: &Checkpoint) {
    let key = entry.key();
    if positions.get(&key).is_none_or(|known| entry.compare(known).is_gt()) {
        positions.insert(key, entry.clone());
    }
}
