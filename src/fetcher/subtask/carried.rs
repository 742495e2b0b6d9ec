//! The entries that a subtask's snapshots keep for shards that are not its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::handover::{Liveness, Peers};
use super::lineage::Positions;
use crate::record::{Checkpoint, Snapshot};
use crate::state::{JobState, NoticeId, merge_into};

/// What may go from the store once the snapshot that was taken with it is stored.
#[derive(Debug, Default)]
pub(crate) struct Cleanup {
    /// The last snapshots of subtasks that the job no longer has.
    pub retired: Vec<Arc<Snapshot>>,
    pub notices: BTreeSet<NoticeId>,
}

/// Invariant: no entry's only copy is dropped. One leaves only when a peer's snapshot has the same or a further one,
/// and another object is emptied only after a snapshot of ours has its entries.
#[derive(Debug, Default)]
pub(super) struct CarriedCheckpoints {
    pub carried: Positions,
    pub cleanup: Cleanup,
}

impl CarriedCheckpoints {
    /// Drops the entries that a peer has taken on.
    pub fn shed(&mut self, peers: &Peers) {
        for peer in peers.of_this_generation() {
            for entry in &peer.shards {
                // Two that merely carry equal copies would each drop theirs.
                let is_owner = entry.owned.is_some() && peers.shares_layout_with(peer);
                let key = entry.checkpoint.key();
                let order = self.carried.get(&key).map(|ours| entry.checkpoint.compare(ours));
                if order.is_some_and(|order| order.is_gt() || (order.is_eq() && is_owner)) {
                    self.carried.remove(&key);
                }
            }
        }
    }

    /// Takes on what earlier processes of this index announced. Subtask 0 also inherits from imports and from subtasks that
    /// the job no longer has.
    pub fn adopt(&mut self, peers: &Peers, view: &JobState) {
        let me = &peers.me;
        let is_inherited = |peer: &Snapshot| inherits_from(peers, peer) && peers.liveness(peer) >= Liveness::Silent;
        self.cleanup.retired =
            peers.all().filter(|peer| is_inherited(peer) && !peer.shards.is_empty()).cloned().collect();
        let retired = self.cleanup.retired.iter().filter(|peer| peer.generation == me.generation);
        let mut adopted: Vec<&Checkpoint> = retired.flat_map(|peer| peer.entries()).collect();
        if me.subtask.index == 0 {
            adopted.extend(view.imported());
        }
        for (id, notice) in &view.notices {
            if id.index == me.subtask.index || peers.at_index(id.index).is_some_and(|peer| is_inherited(peer)) {
                self.cleanup.notices.insert(*id);
                if notice.generation == me.generation {
                    adopted.extend(&notice.shards);
                }
            }
        }
        for entry in adopted {
            merge_into(&mut self.carried, entry);
        }
    }

    /// Whether there is a peer to inherit from, once it is known to be gone.
    pub fn awaits_inheritance(peers: &Peers) -> bool {
        let is_awaited = |peer: &Snapshot| inherits_from(peers, peer) && peers.liveness(peer) == Liveness::Overdue;
        peers.all().any(|peer| is_awaited(peer) && !peer.shards.is_empty())
    }
}

fn inherits_from(peers: &Peers, peer: &Snapshot) -> bool {
    peers.me.subtask.index == 0 && peer.subtask.index >= peers.me.subtask.parallelism
}
