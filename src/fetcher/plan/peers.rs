//! A rolling change: a subtask leaves a shard to a live peer of another layout that was there first.

use std::collections::BTreeMap;

use super::{Plan, Stage};
use crate::fetcher::{Assigner, ShardAssigner};
use crate::model::{Activity, Reason, ShardKey, Snapshot};

impl Plan {
    pub(super) fn peers(&self) -> impl Iterator<Item = &Snapshot> {
        self.view.latest.values().map(|peer| &**peer).filter(|peer| peer.subtask.index != self.me.subtask.index)
    }

    pub(super) fn shares_layout_with(&self, peer: &Snapshot) -> bool {
        (peer.subtask.parallelism, &peer.assigner) == (self.me.subtask.parallelism, &self.me.assigner)
    }

    /// Called once, with the first view after the claim: a peer that starts later sees us, and defers in turn.
    pub(super) fn meet_peers(&mut self) {
        let earlier = self.peers().filter(|peer| peer.is_live_at(self.view_time) && !self.shares_layout_with(peer));
        self.me.defers_to = earlier.map(|peer| peer.writer.clone()).collect();
    }

    /// The waiting shards that a peer still reads, or would.
    pub(super) fn handovers(&self) -> BTreeMap<ShardKey, Activity> {
        let mut handovers = BTreeMap::new();
        for peer in
            self.peers().filter(|peer| self.me.defers_to.contains(&peer.writer) && peer.is_live_at(self.view_time))
        {
            // Two that started together defer to each other, and the lower index goes first.
            if peer.defers_to.contains(&self.me.writer) && self.me.subtask.index < peer.subtask.index {
                continue;
            }
            let (index, parallelism) = (peer.subtask.index, peer.subtask.parallelism);
            let built_in = Assigner::named(&peer.assigner);
            let assigner = built_in.as_ref().map(|built_in| built_in as &dyn ShardAssigner);
            let assigner = assigner.or((peer.assigner == self.me.assigner).then_some(&*self.assigner));
            let difference = match parallelism == self.me.subtask.parallelism {
                true => format!("assigner {}", peer.assigner.escape_debug()),
                false => format!("parallelism {parallelism}"),
            };
            let why = format!("waiting for handover from subtask {index}, which runs with {difference}");
            for (key, owned) in self.owned.iter().filter(|(_, owned)| matches!(owned.stage, Stage::Waiting { .. })) {
                let is_held = || peer.shards().any(|held| (held.stream(), held.shard()) == (&*key.stream, &*key.shard));
                if assigner.map_or_else(is_held, |assigner| assigner.owner(&owned.shard, parallelism) == index) {
                    handovers.insert(key.clone(), Activity::new(Reason::WaitingForHandover, &why));
                }
            }
        }
        handovers
    }
}
