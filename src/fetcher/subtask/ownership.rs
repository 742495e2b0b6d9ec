//! Which shards a subtask owns, and when each may start. It joins the rules in the files beside it.

mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::absence::{AbsenceAction, Absences, Absent};
use super::assigner::ShardAssigner;
use super::carried::{CarriedCheckpoints, Cleanup};
use super::cycle::{StoreHealth, ViewNeed};
use super::handover::Peers;
use super::lineage::{Ancestry, Lineage, Positions};
use crate::fetcher::goal::Goal;
use crate::fetcher::shard::loss::{Loss, OnDataLoss};
use crate::record::{Activity, Checkpoint, Progress, Shard, ShardEntry, ShardKey, Snapshot, StreamStart};
use crate::source::{Listed, Topology};
use crate::state::{JobState, merge_into};
use crate::util::Result;
use crate::util::time::LogicalTime;

#[derive(Clone)]
pub(crate) struct Policy {
    pub assigner: Arc<dyn ShardAssigner>,
    pub lineage: Lineage,
    pub on_data_loss: OnDataLoss,
    pub goal: Goal,
}

/// The time, by each clock that the rules use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub service: i64,
    pub monotonic: Instant,
    pub logical: LogicalTime,
}

/// One load of the store.
pub(crate) struct View {
    pub state: JobState,
    pub asked: Now,
    pub store_health: StoreHealth,
    /// Set if the positions in `state` are those of a sink that keeps them itself.
    pub destination: Option<DestinationView>,
}

pub(crate) struct DestinationView {
    /// How often its positions have gone back since the process started.
    pub restores: u64,
    /// The shards that it has a position for, and no end.
    pub unended: BTreeSet<ShardKey>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Open(Box<Opening>),
    /// A shard that is being read is no longer listed.
    Vanished(ShardKey),
    Report(Loss),
    Relist {
        stream: Arc<str>,
    },
    Log(String),
}

#[derive(Debug)]
pub(crate) struct Opening {
    pub shard: Shard,
    pub generation: u64,
    pub checkpoint: Checkpoint,
    /// The arrival time to start at, if the checkpoint has no position.
    pub start: Option<i64>,
}

/// An owned shard that has no task.
pub(crate) struct Unread {
    pub checkpoint: Checkpoint,
    pub activity: Activity,
    /// A bounded run need not wait for it.
    pub is_done: bool,
}

struct KnownStream {
    start: StreamStart,
    listed: Arc<Listed>,
}

struct Waiting {
    found: LogicalTime,
    /// It was in the first listing, so its records may be older than this run.
    is_initial: bool,
    /// What it held before this time is no loss: the start of the job, or else the last listing that lacked it.
    known_since: i64,
}

/// Invariant: an owned shard is in one of `waiting`, `reading` and `ended`, and only moves in that order unless the
/// destination is restored. It is opened
/// at the furthest stored position, once the store was read after it was found, no peer holds it, and its ancestors
/// have ended.
pub(crate) struct Ownership {
    policy: Policy,
    streams: BTreeMap<Arc<str>, KnownStream>,
    /// The furthest stored entry of each shard of the job.
    stored: Positions,
    /// Shards that are unended in the destination, or in an import that subtask 0 has not taken on yet.
    unended_outside: BTreeSet<ShardKey>,
    viewed: LogicalTime,
    waiting: BTreeMap<ShardKey, Waiting>,
    reading: BTreeSet<ShardKey>,
    /// With the time of the end, if this process saw it.
    ended: BTreeMap<ShardKey, Option<Instant>>,
    peers: Peers,
    ancestry: Ancestry,
    carried_checkpoints: CarriedCheckpoints,
    absences: Absences,
    suspects_loss: bool,
    /// Nothing is decided before a view has the destination's positions.
    pub awaits_destination: bool,
    view_need: Option<ViewNeed>,
    waits_told: BTreeSet<String>,
}

impl Ownership {
    /// `listings` and `starts` go together. They must be older than `view`, and `claim` too.
    pub fn new(
        policy: Policy,
        mut claim: Snapshot,
        listings: &[Arc<Listed>],
        starts: Vec<StreamStart>,
        view: View,
    ) -> Result<Self> {
        let claimed = std::mem::take(&mut claim.shards).into_iter().map(|entry| entry.checkpoint);
        let known = |(listed, mut start): (&Arc<Listed>, StreamStart)| {
            start.generation = Some(view.state.origin.of_stream(&listed.stream));
            (listed.stream.clone(), KnownStream { start, listed: listed.clone() })
        };
        let mut ownership = Self {
            streams: listings.iter().zip(starts).map(known).collect(),
            stored: Positions::new(),
            unended_outside: BTreeSet::new(),
            awaits_destination: false,
            viewed: LogicalTime::default(),
            waiting: BTreeMap::new(),
            reading: BTreeSet::new(),
            ended: BTreeMap::new(),
            peers: Peers::meet(claim, policy.assigner.clone(), &view.state),
            ancestry: Ancestry::default(),
            carried_checkpoints: CarriedCheckpoints {
                carried: claimed.map(|entry| (entry.key(), entry)).collect(),
                ..CarriedCheckpoints::default()
            },
            absences: Absences::default(),
            suspects_loss: false,
            view_need: None,
            waits_told: BTreeSet::new(),
            policy,
        };
        for listed in listings {
            ownership.take_listing(listed.clone(), listed.asked)?;
        }
        for (key, waiting) in &mut ownership.waiting {
            waiting.is_initial = true;
            waiting.known_since = ownership.streams[&key.stream].start.decided;
        }
        ownership.take_view(view);
        Ok(ownership)
    }

    /// Call [`review`](Self::review) afterwards.
    pub fn take_listing(&mut self, listed: Arc<Listed>, now: LogicalTime) -> Result<()> {
        let known = self.streams.get_mut(&listed.stream).expect("only known streams are listed");
        known.start.check_same_stream(listed.created)?;
        let known_since = std::mem::replace(&mut known.listed, listed.clone()).time;
        for shard in listed.topology.shards() {
            if self.is_ours(shard) && !self.owns(&shard.key) {
                self.waiting.insert(shard.key.clone(), Waiting { found: now, is_initial: false, known_since });
            }
        }
        Ok(())
    }

    /// Call [`review`](Self::review) afterwards.
    pub fn take_view(&mut self, view: View) {
        self.peers.observe(&view.state, view.asked.service, view.store_health);
        self.carried_checkpoints.shed(&self.peers);
        self.carried_checkpoints.adopt(&self.peers, &view.state);
        self.unended_outside = view.state.imported().iter().filter(|entry| !entry.ended).map(Checkpoint::key).collect();
        self.viewed = view.asked.logical;
        let before = std::mem::replace(&mut self.stored, view.state.positions);
        // The load may be older than our own last write.
        let own_ends = self.ended.keys().filter_map(|key| before.get(key));
        for end in own_ends {
            merge_into(&mut self.stored, end);
        }
        for (key, entry) in &self.carried_checkpoints.carried {
            // What we carry may build on a position that the destination no longer has.
            let committed = self.stored.get(key).and_then(|stored| stored.committed.as_ref());
            if view.destination.is_none() || entry.committed.as_ref() == committed {
                merge_into(&mut self.stored, entry);
            }
        }
        if let Some(destination) = view.destination {
            self.unended_outside.extend(destination.unended);
            self.awaits_destination = false;
        }
        // A replaced process may have ended a shard that we read again. Its children must wait for our repeats too.
        for key in &self.reading {
            if let Some(entry) = self.stored.get_mut(key) {
                entry.ended = false;
            }
        }
    }

    /// Makes every owned shard wait again, as at a start, since the destination has gone back. A view must follow.
    pub fn forget_progress(&mut self) {
        for key in std::mem::take(&mut self.reading).into_iter().chain(std::mem::take(&mut self.ended).into_keys()) {
            let known_since = self.streams[&key.stream].start.decided;
            self.waiting.insert(key, Waiting { found: LogicalTime::default(), is_initial: true, known_since });
        }
    }

    /// Works everything out anew from the last listings and view.
    pub fn review(&mut self, now: Now) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.awaits_destination {
            self.view_need = Some(ViewNeed::Fresh);
            return actions;
        }
        self.pass_shards_before_start();
        let is_ended = |key: &ShardKey| self.stored.get(key).is_some_and(|stored| stored.ended);
        self.ended.extend(self.waiting.extract_if(.., |key, _| is_ended(key)).map(|(key, _)| (key, None)));
        self.judge_absences(now, &mut actions);
        self.ancestry = Ancestry::new(self.topologies(), &self.stored);
        for key in self.waiting.keys().cloned().collect::<Vec<_>>() {
            self.try_to_open(&key, now, &mut actions);
        }
        self.view_need = self.find_view_need();
        self.tell_waits(&mut actions);
        // A shard that appears or vanishes later waits for a fresh view. Kept by each of a member's subtasks, the
        // peers' snapshots would grow with the square of their number.
        if self.view_need.is_none() && self.waiting.is_empty() && self.policy.goal.until.is_none() {
            self.peers.forget();
        }
        actions
    }

    /// Takes the ends of our own shards that a write has stored.
    pub fn take_stored_ends(&mut self, ends: &[Checkpoint], now: Now) -> Vec<Action> {
        let mut actions = Vec::new();
        for end in ends {
            let key = end.key();
            merge_into(&mut self.stored, end);
            self.reading.remove(&key);
            self.ended.insert(key.clone(), Some(now.monotonic));
            let listed = self.streams[&key.stream].listed.clone();
            let Some(shard) = listed.topology.get(&key.shard) else {
                actions.extend(self.review(now));
                continue;
            };
            for child in self.ancestry.note_end(shard, &listed.topology, &self.stored) {
                self.try_to_open(&child, now, &mut actions);
            }
        }
        actions
    }

    fn topologies(&self) -> impl Iterator<Item = &Topology> {
        self.streams.values().map(|known| &known.listed.topology)
    }

    fn topology_of(&self, key: &ShardKey) -> &Topology {
        &self.streams[&key.stream].listed.topology
    }

    fn listed(&self, key: &ShardKey) -> Option<&Shard> {
        self.topology_of(key).get(&key.shard)
    }

    fn is_ours(&self, shard: &Shard) -> bool {
        self.peers.owner(shard) == self.peers.me.subtask.index
    }

    fn owns(&self, key: &ShardKey) -> bool {
        self.waiting.contains_key(key) || self.reading.contains(key) || self.ended.contains_key(key)
    }

    fn checkpoint(&self, key: &ShardKey) -> Checkpoint {
        self.stored.get(key).cloned().unwrap_or_else(|| Checkpoint::unread(key))
    }

    /// Shards that had closed before a start from `latest` count as ended for every subtask, without a read or a write.
    fn pass_shards_before_start(&mut self) {
        for KnownStream { start, listed } in self.streams.values() {
            for shard in listed.topology.ancestors(&start.first_shards) {
                let entry = self.stored.entry(shard.key.clone()).or_insert_with_key(Checkpoint::unread);
                if entry.sequence.is_none() && !entry.ended {
                    *entry = Checkpoint::ended(&shard.key, start.start);
                }
            }
        }
    }

    fn try_to_open(&mut self, key: &ShardKey, now: Now, actions: &mut Vec<Action>) {
        let (Some(waiting), Some(shard)) = (self.waiting.get(key), self.listed(key)) else { return };
        let follows_parents = self.policy.lineage == Lineage::ParentsFirst;
        let is_free = waiting.found < self.viewed
            && (waiting.is_initial || self.policy.goal.caught_up_at.is_none())
            && !self.suspects_loss
            && self.peers.holder_of(shard).is_none()
            && (!follows_parents || self.ancestry.may_start(shard, &self.stored));
        if !is_free {
            return;
        }
        let KnownStream { start, listed } = &self.streams[&key.stream];
        let mut checkpoint = self.checkpoint(key);
        if follows_parents {
            checkpoint.watermark = self.ancestry.watermark(shard, &self.stored);
        }
        let known_since = waiting.known_since;
        let inherited = self.ancestry.inherited_through(shard, &self.stored);
        let through = *checkpoint.through.get_or_insert(inherited.map_or(known_since, |time| time.max(known_since)));
        if let Some(loss) = listed.retention.and_then(|retention| Loss::at_start(key, through, retention, now.service))
        {
            actions.push(Action::Report(loss));
            if self.policy.on_data_loss == OnDataLoss::Fail {
                return;
            }
            checkpoint.through = Some(now.service);
        }
        actions.push(Action::Open(Box::new(Opening {
            shard: shard.clone(),
            generation: start.generation.unwrap_or_default(),
            start: checkpoint.start.or(start.start),
            checkpoint,
        })));
        self.waiting.remove(key);
        self.reading.insert(key.clone());
    }

    fn judge_absences(&mut self, now: Now, actions: &mut Vec<Action>) {
        let unended = self.stored.iter().filter(|(_, stored)| !stored.ended).map(|(key, _)| key);
        let owned = self.waiting.keys().chain(&self.reading).chain(self.ended.keys());
        let known = unended.chain(owned).chain(self.carried_checkpoints.carried.keys());
        let absent = known.filter(|key| self.streams.contains_key(&key.stream) && self.listed(key).is_none());
        let absent = absent.cloned().collect();
        let newly_absent = self.absences.update(absent, now.logical);
        actions.extend(newly_absent.into_iter().map(|key| Action::Relist { stream: key.stream }));
        self.suspects_loss = false;
        if self.absences.is_empty() {
            return;
        }
        let elsewhere = self.peers.unended_entries();
        for (key, since) in self.absences.all() {
            let absent = Absent {
                is_confirmed: self.viewed > since && self.streams[&key.stream].listed.asked > since,
                is_ended: self.stored.get(&key).is_some_and(|stored| stored.ended),
                is_read_here: self.reading.contains(&key),
                is_waiting_here: self.waiting.contains_key(&key),
                is_unended_elsewhere: elsewhere.contains_key(&key) || self.unended_outside.contains(&key),
                reader: elsewhere.get(&key).copied().flatten(),
            };
            self.apply_absence(key, absent.action(), now, actions);
        }
    }

    fn apply_absence(&mut self, key: ShardKey, action: AbsenceAction, now: Now, actions: &mut Vec<Action>) {
        match action {
            AbsenceAction::Unchanged => {}
            AbsenceAction::SuspectLoss => self.suspects_loss = true,
            AbsenceAction::AskReader => actions.push(Action::Vanished(key)),
            AbsenceAction::KeepEnd => {
                self.ended.remove(&key);
                self.carried_checkpoints.carried.insert(key.clone(), self.checkpoint(&key));
            }
            AbsenceAction::Forget => {
                self.ended.remove(&key);
                self.carried_checkpoints.carried.remove(&key);
                self.stored.remove(&key);
                self.absences.forget(&key);
            }
            // Under `Fail` the entry stays as it is, so that the next start reports the loss again.
            AbsenceAction::Lost if self.policy.on_data_loss == OnDataLoss::Fail => {
                self.suspects_loss = true;
                actions.push(Action::Report(Loss::vanished(&key)));
            }
            AbsenceAction::Lost => {
                actions.push(Action::Report(Loss::vanished(&key)));
                let mut given_up = self.checkpoint(&key);
                given_up.ended = true;
                given_up.through = Some(now.service);
                self.waiting.remove(&key);
                self.stored.insert(key.clone(), given_up.clone());
                self.carried_checkpoints.carried.insert(key, given_up);
            }
        }
    }

    /// Whether a bounded run has no shard left to open, and no loss left to rule out.
    ///
    /// `has_stopped` says of one of our shards whether its reading has stopped at `until`.
    pub fn has_opened_all(&self, has_stopped: impl Fn(&ShardKey) -> bool) -> bool {
        let Goal { caught_up_at, until } = self.policy.goal;
        let is_bounded = caught_up_at.is_some();
        let is_listing_late = until.is_some_and(|until| self.streams.values().all(|known| known.listed.time >= until));
        if self.suspects_loss || !(is_bounded || is_listing_late) {
            return false;
        }
        let elsewhere = until.map(|until| self.peers.stopped_at_or_after(until)).unwrap_or_default();
        let is_stopped = |key: &ShardKey| has_stopped(key) || elsewhere.contains(key);
        let too_late: BTreeSet<_> = self.topologies().flat_map(|topology| topology.descendants(is_stopped)).collect();
        self.waiting.iter().all(|(key, waiting)| too_late.contains(key) || (is_bounded && !waiting.is_initial))
    }

    pub fn has_children(&self, key: &ShardKey) -> bool {
        self.topology_of(key).has_children(&key.shard)
    }

    pub fn retention_of(&self, stream: &str) -> Option<Duration> {
        self.streams[stream].listed.retention
    }

    /// How far the shards without a task hold the watermark back. `live` gives the watermarks of those with one.
    ///
    /// A waiting shard holds it at its parents'. One that has ended since `recently` holds it until its children are
    /// listed, since they may be ours.
    pub fn unread_progress(
        &self,
        live: impl Fn(&ShardKey) -> Option<i64>,
        is_recent: impl Fn(Instant) -> bool,
    ) -> Progress {
        let is_awaiting_children =
            |(key, at): &(&ShardKey, &Option<Instant>)| at.is_some_and(&is_recent) && !self.has_children(key);
        let ended = self.ended.iter().filter(is_awaiting_children);
        let ended = ended.map(|(key, _)| Progress::at(self.stored.get(key).and_then(|stored| stored.watermark)));
        let lowest = ended.min().unwrap_or(Progress::Idle);
        if self.waiting.is_empty() {
            return lowest;
        }
        let inherited = self.ancestry.live_watermarks(self.topologies(), &self.stored, live);
        let waiting = self.waiting.keys().map(|key| Progress::at(inherited.get(key).and_then(|found| found.time())));
        waiting.fold(lowest, Progress::min)
    }

    pub fn unread(&self) -> impl Iterator<Item = Unread> {
        let waiting = self.waiting.iter().map(|(key, waiting)| Unread {
            checkpoint: self.checkpoint(key),
            activity: self.why_waiting(key),
            is_done: !waiting.is_initial,
        });
        let ended = |key| Unread { checkpoint: self.checkpoint(key), activity: Activity::ended(), is_done: true };
        waiting.chain(self.ended.keys().map(ended))
    }

    /// A snapshot of `owned` and of what we keep for others, and what may go once it is stored.
    pub fn snapshot(&mut self, owned: Vec<ShardEntry>, time: i64) -> (Snapshot, Cleanup) {
        let carried = self.carried_checkpoints.carried.iter().filter(|(key, _)| !self.owns(key));
        let mut shards = owned;
        shards.extend(carried.map(|(_, entry)| ShardEntry { checkpoint: entry.clone(), owned: None }));
        (Snapshot { time, shards, ..self.peers.me.clone() }, std::mem::take(&mut self.carried_checkpoints.cleanup))
    }
}

#[cfg(test)]
mod tests;
