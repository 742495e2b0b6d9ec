//! Which indexes of a fleet have reached one member's goal, in a bounded run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::record::Snapshot;
use crate::state::JobState;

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Subtask;
    use crate::state::Generation;

    fn store(state: &mut JobState, index: u32, reached: Option<i64>) {
        let id = state.latest.get(&index).map_or(0, |last| last.id + 1);
        let empty = Snapshot::empty(Subtask { index, parallelism: 3 }, 0);
        state.latest.insert(index, Arc::new(Snapshot { id, reached, ..empty }));
    }

    #[test]
    fn an_index_is_finished_by_a_snapshot_of_this_run_at_the_goal_and_until_a_reset() {
        let mut state = JobState::default();
        let mut arrivals = Arrivals::new(100);
        store(&mut state, 0, Some(100));
        arrivals.note(&state, 3);
        store(&mut state, 1, Some(99));
        store(&mut state, 2, Some(100));
        arrivals.note(&state, 3);
        assert_eq!(arrivals.finished, [2].into());

        store(&mut state, 2, None);
        store(&mut state, 0, Some(101));
        arrivals.note(&state, 3);
        assert_eq!(arrivals.finished, [0, 2].into());

        state.origin = Arc::new(Generation { generation: 1, ..Generation::default() });
        arrivals.note(&state, 3);
        assert!(arrivals.finished.is_empty());
    }
}
