//! Which indexes of a fleet have reached one member's goal, in a bounded run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{JobState, Snapshot};

/// Invariant: only a snapshot that was stored during this run finishes an index. An earlier run may have had other
/// streams, or the same goal by a clock that is read to the second.
#[derive(Debug)]
pub(crate) struct Arrivals {
    goal: i64,
    generation: u64,
    /// The last snapshot of each index at the first look.
    inherited: Option<BTreeMap<u32, Arc<Snapshot>>>,
    /// An index stays here although a member with a later goal goes on with it. Only a reset takes it out.
    pub finished: BTreeSet<u32>,
}

impl Arrivals {
    pub fn new(goal: i64) -> Self {
        Self { goal, generation: 0, inherited: None, finished: BTreeSet::new() }
    }

    pub fn note(&mut self, state: &JobState, parallelism: u32) {
        if self.generation != state.generation() {
            self.generation = state.generation();
            self.finished.clear();
        }
        let inherited = self.inherited.get_or_insert_with(|| state.latest.clone());
        for (index, last) in &state.latest {
            let is_inherited =
                inherited.get(index).is_some_and(|old| old.generation == last.generation && old.id == last.id);
            let is_current = last.generation == self.generation && last.subtask.parallelism == parallelism;
            if is_current && !is_inherited && last.reached >= Some(self.goal) {
                self.finished.insert(*index);
            }
        }
    }
}
