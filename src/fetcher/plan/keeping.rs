//! What goes into a snapshot: no entry's only copy is dropped, and none is kept for ever.

use std::collections::{BTreeMap, BTreeSet};

use super::{Plan, Stage};
use crate::model::time::Moment;
use crate::model::{Activity, Checkpoint, Result, ShardEntry, ShardKey, Snapshot, merge_into};

impl Plan {
    pub fn snapshot(&self, overriding: Option<&Activity>) -> Snapshot {
        let owned = self
            .reports(overriding)
            .into_iter()
            .map(|report| ShardEntry { owned: Some(report.holding()), checkpoint: report.checkpoint });
        let carried = self.carried.iter().filter(|(key, _)| !self.owned.contains_key(key));
        let shards =
            owned.chain(carried.map(|(_, entry)| ShardEntry { checkpoint: entry.clone(), owned: None })).collect();
        Snapshot { time: self.shared.clock.now(), shards, ..self.me.clone() }
    }

    /// Drops the entries that a peer has taken on. Subtask 0 also takes on those of imports and of retired subtasks.
    pub(super) fn shed_and_adopt(&mut self) {
        let mut carried = std::mem::take(&mut self.carried);
        for peer in self.peers().filter(|peer| peer.generation == self.me.generation) {
            for entry in &peer.shards {
                // Two that merely carry equal copies would each drop theirs.
                let is_owner = entry.owned.is_some() && self.shares_layout_with(peer);
                let key = entry.checkpoint.key();
                let order = carried.get(&key).map(|ours| entry.checkpoint.compare(ours));
                if order.is_some_and(|order| order.is_gt() || (order.is_eq() && is_owner)) {
                    carried.remove(&key);
                }
            }
        }
        if self.me.subtask.index == 0 {
            let beyond = self.view.latest.range(self.me.subtask.parallelism..).map(|(_, peer)| peer);
            self.retired =
                beyond.filter(|peer| !peer.is_live_at(self.view_time) && !peer.shards.is_empty()).cloned().collect();
            let current = self.retired.iter().filter(|peer| peer.generation == self.me.generation);
            let inherited = current.flat_map(|peer| &peer.shards).map(|entry| &entry.checkpoint);
            inherited.chain(self.view.imported()).for_each(|entry| merge_into(&mut carried, entry));
        }
        carried.values().for_each(|entry| merge_into(&mut self.view.positions, entry));
        self.carried = carried;
    }

    fn is_ended(&self, key: &ShardKey) -> bool {
        self.view.positions.get(key).is_some_and(|stored| stored.ended)
    }

    /// An absence counts once a listing and a view that both came after it agree.
    fn is_confirmed(&self, key: &ShardKey, since: Moment) -> bool {
        self.viewed_at > since && self.streams[&*key.stream].listed_at > since
    }

    pub(super) fn suspects_loss(&self) -> bool {
        self.absent.iter().any(|(key, since)| !self.is_ended(key) && !self.is_confirmed(key, *since))
    }

    /// Forgets the shards that expired after their end, and reports those that expired before it. True while in doubt.
    pub(super) fn review_absent(&mut self) -> Result<bool> {
        let unended = self.view.positions.iter().filter(|(_, stored)| !stored.ended).map(|(key, _)| key);
        let known = unended.chain(self.owned.keys()).chain(self.carried.keys());
        let absent = known.filter(|key| !self.listed.contains_key(key) && self.streams.contains_key(&*key.stream));
        let absent: BTreeSet<ShardKey> = absent.cloned().collect();
        let before = std::mem::take(&mut self.absent);
        if absent.is_empty() {
            return Ok(false);
        }

        let now = self.shared.clock.now();
        let peers = || self.peers().filter(|peer| peer.generation == self.me.generation);
        let read_by_peers: BTreeSet<_> = peers()
            .filter(|peer| peer.is_live_at(self.view_time))
            .flat_map(Snapshot::shards)
            .map(Checkpoint::key)
            .collect();
        let entries = peers().flat_map(|peer| &peer.shards).map(|entry| &entry.checkpoint).chain(self.view.imported());
        let unended_elsewhere: BTreeSet<_> = entries.filter(|entry| !entry.ended).map(Checkpoint::key).collect();
        let mut still_absent = BTreeMap::new();
        for key in absent {
            let since = before.get(&key).copied().unwrap_or_else(|| {
                self.streams[&*key.stream].stream.relist.notify_one();
                Moment::now()
            });
            let is_read = self.owned.get(&key).is_some_and(|owned| matches!(owned.stage, Stage::Reading));
            if !self.is_confirmed(&key, since) {
                still_absent.insert(key, since);
                continue;
            }
            if is_read {
                if self.shared.shards.get(&key).is_some_and(|state| !state.ledger.is_fetched_to_end) {
                    self.shared.report_loss(&key, "the shard no longer exists, and was not read to its end")?;
                    self.shared.update(&key, |state| state.ledger.is_fetched_to_end = true);
                }
            } else if self.is_ended(&key) {
                // A peer's older entry would look like a loss once ours is gone.
                let stored = self.view.positions[&key].clone();
                self.owned.remove(&key);
                if unended_elsewhere.contains(&key) {
                    self.carried.insert(key.clone(), stored);
                } else {
                    self.carried.remove(&key);
                    self.view.positions.remove(&key);
                    continue;
                }
            } else if !read_by_peers.contains(&key) || self.owned.contains_key(&key) {
                self.shared.report_loss(&key, "the shard no longer exists, and was not read to its end")?;
                let mut given_up = self.view.positions.get(&key).cloned().unwrap_or_else(|| Checkpoint::unread(&key));
                (given_up.ended, given_up.through) = (true, Some(now));
                self.owned.remove(&key);
                self.view.positions.insert(key.clone(), given_up.clone());
                self.carried.insert(key.clone(), given_up);
            }
            still_absent.insert(key, since);
        }
        self.absent = still_absent;
        Ok(self.suspects_loss())
    }

    /// Whether something that is gone still waits for a peer to let go of it.
    pub fn keeps_absent(&self) -> bool {
        !self.absent.is_empty()
    }
}
