//! A rolling change of the parallelism or the assigner: who reads a shard that two layouts give to two subtasks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::assigner::{Assigner, ShardAssigner};
use super::cycle::StoreHealth;
use crate::record::{Shard, ShardKey, Snapshot};
use crate::state::JobState;
use crate::util::{backoff, time};

/// What a peer's last snapshot says of it, liveliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Liveness {
    Live,
    /// It has missed its snapshots, but that may be the store's fault.
    Overdue,
    /// It has missed its snapshots while the store took ours. It may be dead, frozen or cut off.
    Silent,
    /// It has stopped, or is fenced.
    Stopped,
}

/// The other subtasks, as of the last view.
///
/// Invariant: a subtask leaves a shard to each peer of another layout that was there first, until that peer's snapshot
/// says *stopped*. Silence alone hands nothing over: it only leads to a fence, which the peer finds if it is alive.
pub(super) struct Peers {
    /// What every snapshot of this process has in common.
    pub me: Snapshot,
    assigner: Arc<dyn ShardAssigner>,
    latest: Vec<Arc<Snapshot>>,
    /// The service's time of the view. Peers are judged at it, since an old view makes all look dead.
    view_time: i64,
    store_health: StoreHealth,
}

impl Peers {
    /// `view` is the first after the claim. So of two that start together, at least one sees the other.
    pub fn meet(me: Snapshot, assigner: Arc<dyn ShardAssigner>, view: &JobState) -> Self {
        let mut peers = Self { me, assigner, latest: Vec::new(), view_time: 0, store_health: StoreHealth::Failing };
        peers.observe(view, 0, StoreHealth::Failing);
        let earlier = peers.all().filter(|peer| !peer.stopped && !peers.shares_layout_with(peer));
        peers.me.defers_to = earlier.map(|peer| peer.writer.clone()).collect();
        peers
    }

    pub fn observe(&mut self, view: &JobState, view_time: i64, store_health: StoreHealth) {
        let own_index = self.me.subtask.index;
        self.latest = view.latest.values().filter(|peer| peer.subtask.index != own_index).cloned().collect();
        self.view_time = view_time;
        self.store_health = store_health;
    }

    /// Frees the view. Nothing may be decided by the peers until the next one.
    pub fn forget(&mut self) {
        self.latest = Vec::new();
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.latest.iter()
    }

    /// Those whose positions count.
    pub fn of_this_generation(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.all().filter(|peer| peer.generation == self.me.generation)
    }

    pub fn at_index(&self, index: u32) -> Option<&Arc<Snapshot>> {
        self.all().find(|peer| peer.subtask.index == index)
    }

    pub fn owner(&self, shard: &Shard) -> u32 {
        self.assigner.owner(shard, self.me.subtask.parallelism)
    }

    pub fn shares_layout_with(&self, peer: &Snapshot) -> bool {
        peer.subtask.parallelism == self.me.subtask.parallelism && peer.assigner == self.me.assigner
    }

    pub fn liveness(&self, peer: &Snapshot) -> Liveness {
        let has_had_its_chance = match self.store_health {
            StoreHealth::Failing => false,
            // An outage may have ended just before our start. A live peer tries its snapshot again within this time.
            StoreHealth::SinceStart(steady) => {
                steady >= time::between(0, peer.interval_ms).min(backoff::LONGEST) + Duration::from_secs(1)
            }
            StoreHealth::SinceOutage(steady) => steady >= time::between(0, peer.timeout_ms()),
        };
        match peer {
            _ if peer.stopped => Liveness::Stopped,
            _ if peer.is_live_at(self.view_time) => Liveness::Live,
            _ if has_had_its_chance => Liveness::Silent,
            _ => Liveness::Overdue,
        }
    }

    /// The shards that a peer's snapshot has unended, each with the liveliest peer that has it as its own.
    pub fn unended_entries(&self) -> BTreeMap<ShardKey, Option<Liveness>> {
        let mut unended = BTreeMap::<_, Option<Liveness>>::new();
        for peer in self.of_this_generation() {
            for entry in peer.shards.iter().filter(|entry| !entry.checkpoint.ended) {
                let reader = unended.entry(entry.checkpoint.key()).or_default();
                *reader = reader.iter().copied().chain(entry.owned.as_ref().map(|_| self.liveness(peer))).min();
            }
        }
        unended
    }

    /// The shards that a peer has read up to `until` or further, without their ending.
    pub fn stopped_at_or_after(&self, until: i64) -> BTreeSet<ShardKey> {
        let entries = self.of_this_generation().flat_map(|peer| &peer.shards);
        let stopped =
            entries.filter(|entry| entry.owned.as_ref().is_some_and(|holding| holding.stopped_at >= Some(until)));
        stopped.map(|entry| entry.checkpoint.key()).collect()
    }

    /// The peer that reads one of our shards, or would.
    pub fn holder_of(&self, shard: &Shard) -> Option<&Arc<Snapshot>> {
        self.all().find(|peer| self.defers_to(peer) && self.is_theirs(shard, peer))
    }

    fn defers_to(&self, peer: &Snapshot) -> bool {
        // Two that started together defer to each other, and the lower index goes first.
        let goes_first = || peer.defers_to.contains(&self.me.writer) && self.me.subtask.index < peer.subtask.index;
        !peer.stopped && self.me.defers_to.contains(&peer.writer) && !goes_first()
    }

    fn is_theirs(&self, shard: &Shard, peer: &Snapshot) -> bool {
        let built_in = Assigner::named(&peer.assigner);
        let assigner = built_in.as_ref().map(|built_in| built_in as &dyn ShardAssigner);
        match assigner.or((peer.assigner == self.me.assigner).then_some(&*self.assigner)) {
            Some(assigner) => assigner.owner(shard, peer.subtask.parallelism) == peer.subtask.index,
            // An assigner that we lack may give the peer any shard, such as one that its snapshot does not show yet.
            None => true,
        }
    }

    /// How `peer`'s layout differs from ours, in words.
    pub fn difference(&self, peer: &Snapshot) -> String {
        match peer.subtask.parallelism {
            same if same == self.me.subtask.parallelism => format!("assigner {}", peer.assigner.escape_debug()),
            other => format!("parallelism {other}"),
        }
    }
}
