//! What the waiting shards wait for, and so which view of the store a subtask needs next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Action, Ownership};
use crate::fetcher::subtask::carried::CarriedCheckpoints;
use crate::fetcher::subtask::cycle::ViewNeed;
use crate::fetcher::subtask::handover::Liveness;
use crate::fetcher::subtask::lineage::Lineage;
use crate::record::{Activity, Reason, Shard, ShardKey, Snapshot};

/// The log names at most so many of the shards that wait for peers.
const MOST_WAITS_TOLD: usize = 20;

impl Ownership {
    fn waiting_shards(&self) -> impl Iterator<Item = &Shard> {
        self.waiting.keys().filter_map(|key| self.listed(key))
    }

    /// Whether only a peer's write can let `shard` start, or clear it.
    fn depends_on_peer(&self, shard: &Shard) -> bool {
        let is_awaited = |parent: ShardKey| {
            !self.ancestry.is_cleared(&parent, &self.stored) && !self.listed(&parent).is_some_and(|at| self.is_ours(at))
        };
        self.policy.lineage == Lineage::ParentsFirst && shard.parent_keys().any(is_awaited)
    }

    pub(super) fn find_view_need(&self) -> Option<ViewNeed> {
        let is_any_new = self.waiting.values().any(|waiting| waiting.found > self.viewed);
        let is_handed_over = self.waiting_shards().any(|shard| self.peers.holder_of(shard).is_some());
        let unread = self.waiting.keys().chain(self.ended.keys()).filter_map(|key| self.listed(key));
        let waits_for_parent = !self.waiting.is_empty() && { unread }.any(|shard| self.depends_on_peer(shard));
        if is_any_new || self.absences.has_any_after(self.viewed) {
            Some(ViewNeed::Fresh)
        } else if !self.peers_to_fence().is_empty() {
            Some(ViewNeed::Fence)
        } else if is_handed_over
            || waits_for_parent
            || self.suspects_loss
            || CarriedCheckpoints::awaits_inheritance(&self.peers)
        {
            Some(ViewNeed::Waiting)
        } else {
            (!self.absences.is_empty()).then_some(ViewNeed::Tidying)
        }
    }

    pub fn view_need(&self) -> Option<ViewNeed> {
        self.view_need
    }

    /// The silent peers that hold one of our shards.
    pub fn peers_to_fence(&self) -> Vec<Arc<Snapshot>> {
        let holders = self.waiting_shards().filter_map(|shard| self.peers.holder_of(shard));
        let silent = holders.filter(|peer| self.peers.liveness(peer) == Liveness::Silent);
        silent.map(|peer| (peer.subtask.index, peer.clone())).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub(super) fn tell_waits(&mut self, actions: &mut Vec<Action>) {
        let on_peers =
            self.waiting_shards().filter(|shard| self.peers.holder_of(shard).is_some() || self.depends_on_peer(shard));
        let message = |shard: &Shard| format!("{} is {}", shard.key, self.why_waiting(&shard.key).detail);
        let waits: BTreeSet<_> = on_peers.take(MOST_WAITS_TOLD).map(message).collect();
        actions.extend(waits.difference(&self.waits_told).cloned().map(Action::Log));
        self.waits_told = waits;
    }

    pub(super) fn why_waiting(&self, key: &ShardKey) -> Activity {
        let shard = self.listed(key);
        if let Some(peer) = shard.and_then(|shard| self.peers.holder_of(shard)) {
            let holder = format!("subtask {}, which runs with {}", peer.subtask.index, self.peers.difference(peer));
            return Activity::new(Reason::WaitingForHandover, format_args!("waiting for handover from {holder}"));
        }
        let follower = if self.policy.lineage == Lineage::ParentsFirst { shard } else { None };
        let Some(parent) = follower.and_then(|shard| self.ancestry.blocker(shard, self.topology_of(key), &self.stored))
        else {
            return Activity::new(Reason::CatchingUp, "starting");
        };
        let is_down = |owner| self.peers.at_index(owner).is_some_and(|peer| self.peers.liveness(peer) > Liveness::Live);
        let place = match self.listed(&parent).map(|parent| self.peers.owner(parent)) {
            None => ", which is no longer listed".into(),
            Some(owner) if is_down(owner) => format!(" on subtask {owner}, which is not running"),
            Some(owner) => format!(" on subtask {owner}"),
        };
        Activity::new(Reason::WaitingForParent, format_args!("waiting for parent {}{place}", parent.shard))
    }
}
