//! What a shard's ancestors mean for it: whether it may start, and what it inherits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{Checkpoint, Progress, Shard, ShardKey};

/// The stream's graph as it is listed and stored at one time. Answers are kept, since merges make paths multiply.
pub(super) struct Family<'a> {
    listed: &'a BTreeMap<ShardKey, Arc<Shard>>,
    stored: &'a BTreeMap<ShardKey, Checkpoint>,
    blockers: BTreeMap<ShardKey, Option<ShardKey>>,
    watermarks: BTreeMap<ShardKey, Progress>,
}

impl<'a> Family<'a> {
    pub fn new(listed: &'a BTreeMap<ShardKey, Arc<Shard>>, stored: &'a BTreeMap<ShardKey, Checkpoint>) -> Self {
        Self { listed, stored, blockers: BTreeMap::new(), watermarks: BTreeMap::new() }
    }

    /// The parents that are listed or stored. One that is neither has expired, and blocks nothing.
    fn parents(&self, key: &ShardKey) -> Vec<ShardKey> {
        let parents = self.listed.get(key).into_iter().flat_map(|shard| shard.parent_keys());
        parents.filter(|parent| self.listed.contains_key(parent) || self.stored.contains_key(parent)).collect()
    }

    fn is_ended(&self, key: &ShardKey) -> bool {
        self.stored.get(key).is_some_and(|stored| stored.ended)
    }

    /// The nearest ancestor that has not ended in a stored snapshot.
    pub fn blocker(&mut self, key: &ShardKey) -> Option<ShardKey> {
        if let Some(known) = self.blockers.get(key) {
            return known.clone();
        }
        self.blockers.insert(key.clone(), None);
        let parents = self.parents(key);
        let unended = parents.iter().find(|parent| !self.is_ended(parent)).cloned();
        let blocker = unended.or_else(|| parents.iter().find_map(|parent| self.blocker(parent)));
        self.blockers.insert(key.clone(), blocker.clone());
        blocker
    }

    /// The shard's watermark, or else the lowest of its parents'. `live` knows the shards that this subtask reads.
    pub fn watermark(&mut self, key: &ShardKey, live: &impl Fn(&ShardKey) -> Option<i64>) -> Option<i64> {
        self.progress(key, live).time()
    }

    /// Idle stands for a line of shards that ended without a record.
    fn progress(&mut self, key: &ShardKey, live: &impl Fn(&ShardKey) -> Option<i64>) -> Progress {
        if let Some(own) = live(key).max(self.stored.get(key).and_then(|stored| stored.watermark)) {
            return Progress::At(own);
        }
        if let Some(known) = self.watermarks.get(key) {
            return *known;
        }
        self.watermarks.insert(key.clone(), Progress::Unknown);
        let progress = match self.parents(key).iter().map(|parent| self.progress(parent, live)).min() {
            None | Some(Progress::Idle) if self.is_ended(key) => Progress::Idle,
            None | Some(Progress::Idle) => Progress::Unknown,
            Some(inherited) => inherited,
        };
        self.watermarks.insert(key.clone(), progress);
        progress
    }

    /// No record of the shard arrived before the last of its parents had closed.
    pub fn inherited_through(&self, key: &ShardKey) -> Option<i64> {
        let mut pending = self.parents(key);
        let mut seen = BTreeSet::new();
        let mut latest = None;
        while let Some(ancestor) = pending.pop() {
            match self.stored.get(&ancestor).and_then(|stored| stored.through) {
                None if seen.insert(ancestor.clone()) => pending.extend(self.parents(&ancestor)),
                through => latest = latest.max(through),
            }
        }
        latest
    }
}
