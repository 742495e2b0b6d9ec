//! What a shard's ancestors mean for it: whether it may start, and what it inherits.

use std::collections::BTreeMap;

use crate::record::{Checkpoint, Progress, Shard, ShardKey};
use crate::source::Topology;
use crate::util::lenient::choice;

choice! {
    /// Whether a shard waits for its parents.
    pub enum Lineage {
        /// A shard is read once the ends of all its ancestors are stored.
        #[default]
        ParentsFirst = "parents-first",
        /// All shards are read at once, so a key's order can break at a reshard.
        Ignore = "ignore",
    }
}

pub(super) type Positions = BTreeMap<ShardKey, Checkpoint>;

/// What a shard passes on to its children.
#[derive(Clone, Copy, Debug)]
struct Inherited {
    /// The ends of the shard and of all its ancestors are stored.
    is_cleared: bool,
    /// `Idle` stands for a line of shards that ended without a record.
    progress: Progress,
    /// No record of a child arrived before this time.
    through: Option<i64>,
}

/// The inheritance of every listed shard.
///
/// Invariant: a shard is cleared only if each of its parents is, or is neither listed nor stored and so has expired.
/// Starting a shard only when its parents are cleared therefore keeps key order across any number of reshards.
#[derive(Debug, Default)]
pub(super) struct Ancestry {
    by_shard: BTreeMap<ShardKey, Inherited>,
}

impl Ancestry {
    pub fn new<'a>(topologies: impl Iterator<Item = &'a Topology>, stored: &Positions) -> Self {
        let mut ancestry = Self::default();
        for shard in topologies.flat_map(Topology::shards) {
            ancestry.update_shard(shard, stored);
        }
        ancestry
    }

    fn update_shard(&mut self, shard: &Shard, stored: &Positions) {
        let passed_on = passed_on(stored.get(&shard.key), self.inheritance(shard, stored));
        self.by_shard.insert(shard.key.clone(), passed_on);
    }

    fn passed_on_by(&self, key: &ShardKey, stored: &Positions) -> Option<Inherited> {
        let of_unlisted = || stored.get(key).map(|own| passed_on(Some(own), NO_PARENTS));
        self.by_shard.get(key).copied().or_else(of_unlisted)
    }

    fn inheritance(&self, shard: &Shard, stored: &Positions) -> Inherited {
        shard.parent_keys().filter_map(|parent| self.passed_on_by(&parent, stored)).fold(NO_PARENTS, combine)
    }

    /// Takes the stored end of one shard, and gives the shards whose last uncleared parent this has cleared.
    ///
    /// It visits only those, so a chain of reshards costs in step with its length.
    pub fn note_end(&mut self, ended: &Shard, topology: &Topology, stored: &Positions) -> Vec<ShardKey> {
        let mut unblocked = Vec::new();
        let mut pending = vec![ended];
        while let Some(shard) = pending.pop() {
            let was_cleared = self.is_cleared(&shard.key, stored);
            self.update_shard(shard, stored);
            if !was_cleared && self.is_cleared(&shard.key, stored) {
                for child in topology.children(shard.id()).filter(|child| self.may_start(child, stored)) {
                    unblocked.push(child.key.clone());
                    pending.push(child);
                }
            }
        }
        unblocked
    }

    pub fn is_cleared(&self, key: &ShardKey, stored: &Positions) -> bool {
        self.passed_on_by(key, stored).is_none_or(|passed_on| passed_on.is_cleared)
    }

    pub fn may_start(&self, shard: &Shard, stored: &Positions) -> bool {
        self.inheritance(shard, stored).is_cleared
    }

    /// The nearest ancestor whose end is not stored.
    pub fn blocker(&self, shard: &Shard, topology: &Topology, stored: &Positions) -> Option<ShardKey> {
        let is_ended = |key: &ShardKey| stored.get(key).is_some_and(|stored| stored.ended);
        let mut nearest = shard;
        for _ in topology.shards() {
            let parent =
                nearest.parent_keys().filter(|parent| !self.is_cleared(parent, stored)).min_by_key(is_ended)?;
            if !is_ended(&parent) {
                return Some(parent);
            }
            nearest = topology.get(&parent.shard)?;
        }
        None
    }

    /// The shard's own stored watermark, or else the lowest of its parents'.
    pub fn watermark(&self, shard: &Shard, stored: &Positions) -> Option<i64> {
        passed_on(stored.get(&shard.key), self.inheritance(shard, stored)).progress.time()
    }

    pub fn inherited_through(&self, shard: &Shard, stored: &Positions) -> Option<i64> {
        self.inheritance(shard, stored).through
    }

    /// As [`watermark`](Self::watermark) for every uncleared shard, where `live` knows those that are being read.
    pub fn live_watermarks<'a>(
        &self,
        topologies: impl Iterator<Item = &'a Topology>,
        stored: &Positions,
        live: impl Fn(&ShardKey) -> Option<i64>,
    ) -> BTreeMap<ShardKey, Progress> {
        let mut found = BTreeMap::new();
        for shard in topologies.flat_map(Topology::shards).filter(|shard| !self.is_cleared(&shard.key, stored)) {
            let of_parent =
                |key: ShardKey| found.get(&key).copied().or_else(|| Some(self.passed_on_by(&key, stored)?.progress));
            let inherited = shard.parent_keys().filter_map(of_parent).min().unwrap_or(Progress::Idle);
            let as_stored = passed_on(stored.get(&shard.key), Inherited { progress: inherited, ..NO_PARENTS }).progress;
            found.insert(shard.key.clone(), live(&shard.key).map_or(as_stored, Progress::At));
        }
        found
    }
}

const NO_PARENTS: Inherited = Inherited { is_cleared: true, progress: Progress::Idle, through: None };

fn combine(left: Inherited, right: Inherited) -> Inherited {
    Inherited {
        is_cleared: left.is_cleared && right.is_cleared,
        progress: left.progress.min(right.progress),
        through: left.through.max(right.through),
    }
}

fn passed_on(own: Option<&Checkpoint>, inherited: Inherited) -> Inherited {
    let is_ended = own.is_some_and(|own| own.ended);
    let progress = match (own.and_then(|own| own.watermark), inherited.progress) {
        (Some(watermark), _) => Progress::At(watermark),
        (None, Progress::Idle) if !is_ended => Progress::Unknown,
        (None, inherited) => inherited,
    };
    let through = own.and_then(|own| own.through).or(inherited.through);
    Inherited { is_cleared: is_ended && inherited.is_cleared, progress, through }
}
