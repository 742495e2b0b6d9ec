//! A stream's shards as a graph. A lineage can be thousands of shards deep, so nothing here recurses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::record::{Shard, ShardKey};
use crate::util::time::LogicalTime;

/// One listing of one stream. All subtasks of a process share it.
#[derive(Debug)]
pub(crate) struct Listed {
    pub stream: Arc<str>,
    /// When it was asked for. It shows all that happened before.
    pub asked: LogicalTime,
    /// The service's time.
    pub time: i64,
    pub created: Option<i64>,
    pub arn: Option<String>,
    pub retention: Option<Duration>,
    /// `retention` is that of an earlier listing.
    pub is_retention_stale: bool,
    pub is_disabled: bool,
    pub keeps_keys_together: bool,
    pub topology: Topology,
}

#[derive(Debug, Default)]
pub(crate) struct Topology {
    /// Parents come before their children.
    shards: Vec<Shard>,
    places: BTreeMap<Arc<str>, usize>,
    /// The ids of the listed children of each shard, whether that shard is listed or not.
    children: BTreeMap<Arc<str>, Vec<Arc<str>>>,
}

impl Topology {
    pub fn new(listed: Vec<Shard>) -> Self {
        let mut unplaced: BTreeMap<_, _> = listed.into_iter().map(|shard| (shard.key.shard.clone(), shard)).collect();
        let mut topology = Self::default();
        for (id, shard) in &unplaced {
            for parent in shard.parent_keys() {
                topology.children.entry(parent.shard).or_default().push(id.clone());
            }
        }
        // Each shard leaves `unplaced` when it is first met, which also ends a walk around a circle of parents.
        let mut path = Vec::new();
        while let Some(shard) = path.pop().or_else(|| unplaced.pop_first().map(|(_, shard)| shard)) {
            let unplaced_parent = shard.parents().find_map(|parent| unplaced.remove(parent));
            if let Some(parent) = unplaced_parent {
                path.extend([shard, parent]);
            } else {
                topology.places.insert(shard.key.shard.clone(), topology.shards.len());
                topology.shards.push(shard);
            }
        }
        topology
    }

    /// Parents before their children.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    pub fn get(&self, id: &str) -> Option<&Shard> {
        self.places.get(id).map(|place| &self.shards[*place])
    }

    pub fn children(&self, id: &str) -> impl Iterator<Item = &Shard> {
        self.children.get(id).into_iter().flatten().filter_map(|child| self.get(child))
    }

    pub fn has_children(&self, id: &str) -> bool {
        self.children.contains_key(id)
    }

    /// The listed descendants of the shards that `is_root`.
    pub fn descendants(&self, is_root: impl Fn(&ShardKey) -> bool) -> BTreeSet<&ShardKey> {
        let mut descendants = BTreeSet::new();
        for shard in &self.shards {
            if shard.parent_keys().any(|parent| descendants.contains(&parent) || is_root(&parent)) {
                descendants.insert(&shard.key);
            }
        }
        descendants
    }

    /// The listed ancestors of the shards with these ids.
    pub fn ancestors(&self, ids: &[Arc<str>]) -> Vec<&Shard> {
        let mut pending: Vec<_> = ids.iter().filter_map(|id| self.get(id)).collect();
        let mut seen = BTreeSet::new();
        let mut ancestors = Vec::new();
        while let Some(shard) = pending.pop() {
            for parent in shard.parents().filter(|parent| seen.insert(*parent)).filter_map(|parent| self.get(parent)) {
                pending.push(parent);
                ancestors.push(parent);
            }
        }
        ancestors
    }
}
