//! The whole job's status, from its snapshots and the streams' listings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::commands::Commands;
use super::problems::{self, Findings, Problem, Restart};
use super::shard::{ShardStatus, unsettled_for};
use crate::fetcher::{Assigner, ShardAssigner};
use crate::record::{Activity, Checkpoint, Holding, Reason, Shard, ShardKey, Snapshot, Stall};
use crate::sideline::ParkedKey;
use crate::source::Listing;
use crate::state::{JobState, Presence};
use crate::util::text::counted;

#[derive(Debug, Serialize)]
pub(crate) struct JobStatus {
    /// When this was so, by the service's clock.
    pub time: i64,
    pub generation: u64,
    pub watermark: Option<i64>,
    /// The highest of all shards.
    pub lag_seconds: Option<f64>,
    pub unsettled_seconds: f64,
    pub parked_keys: usize,
    /// The first few of them.
    pub parked: Vec<ParkedKey>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
    /// Recent deaths and takeovers.
    pub notices: Vec<String>,
    pub members: Vec<MemberStatus>,
    pub subtasks: Vec<SubtaskStatus>,
    pub shards: Vec<ShardStatus>,
}

impl JobStatus {
    /// Takes out all that comes from records or from the sink.
    pub fn withhold_data(&mut self) {
        self.parked.clear();
        for shard in &mut self.shards {
            shard.withhold_data();
        }
        for problem in &mut self.problems {
            if let Some(cause) = problem.cause_without_data.take() {
                problem.cause = cause;
            }
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct MemberStatus {
    pub id: String,
    pub host: String,
    pub subtasks: Vec<u32>,
}

#[derive(Debug, Serialize)]
pub(crate) struct SubtaskStatus {
    pub subtask: u32,
    pub state: &'static str,
    /// The member of a fleet that runs it, or was the last to.
    pub member: Option<String>,
    pub parallelism: u32,
    pub snapshot_age_ms: Option<i64>,
    pub shards: usize,
    pub watermark: Option<i64>,
    pub idle: bool,
}

/// How shards are dealt out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub parallelism: u32,
    /// None for an assigner of a library's own.
    pub assigner: Option<Assigner>,
}

pub(crate) struct Evidence<'a> {
    pub state: &'a JobState,
    pub listings: &'a [(String, Listing)],
    /// The live ones.
    pub members: Vec<&'a Presence>,
    pub parked_keys: usize,
    pub parked: Vec<ParkedKey>,
    pub warnings: Vec<String>,
    pub now: i64,
}

/// The live subtask that has a shard.
#[derive(Clone, Copy)]
struct Holder<'a> {
    index: u32,
    holding: &'a Holding,
}

#[derive(Clone, Copy)]
struct ListedShard<'a> {
    shard: &'a Shard,
    retention: Option<Duration>,
}

/// `fallback` is the layout of the settings, for a job that has stored nothing yet.
pub(crate) fn assess(evidence: Evidence<'_>, fallback: Layout, commands: &Commands) -> JobStatus {
    let state = evidence.state;
    let live: Vec<_> = state.snapshots().filter(|snapshot| evidence.is_live(snapshot)).collect();
    // In a rolling change, those who defer are the newer ones.
    let leading =
        live.iter().copied().max_by_key(|snapshot| (snapshot.defers_to.len(), snapshot.time)).or(state.newest());
    let layout = leading.map_or(fallback, |newest| Layout {
        parallelism: newest.subtask.parallelism,
        assigner: Assigner::named(&newest.assigner),
    });
    let shards = evidence.shards(&live, layout);
    let indexes: BTreeSet<_> =
        (0..layout.parallelism).chain(live.iter().map(|snapshot| snapshot.subtask.index)).collect();
    let member = |presence: &&Presence| MemberStatus {
        id: presence.id.clone(),
        host: presence.host.clone(),
        subtasks: presence.subtasks.iter().map(|held| held.index).collect(),
    };
    let parked = (evidence.parked_keys > 0)
        .then(|| format!("{} parked; see `shardmux sideline list`", counted(evidence.parked_keys, "key")));
    let restart =
        Restart { parallelism: layout.parallelism, is_fleet: leading.is_some_and(|last| last.member.is_some()) };
    let latest: Vec<_> = indexes.iter().filter_map(|index| evidence.last_of(*index)).collect();
    let now = evidence.now;
    let findings = Findings { shards: &shards, live: &live, latest: &latest, parked_keys: evidence.parked_keys, now };
    JobStatus {
        time: evidence.now,
        generation: state.generation(),
        watermark: state.watermark(),
        lag_seconds: ShardStatus::highest_lag_seconds(&shards),
        unsettled_seconds: ShardStatus::oldest_unsettled_seconds(&shards),
        parked_keys: evidence.parked_keys,
        problems: problems::find(&findings, restart, commands),
        notices: problems::notices(&latest, now),
        members: evidence.members.iter().map(member).collect(),
        subtasks: indexes.into_iter().map(|index| evidence.subtask(index, layout, &shards)).collect(),
        warnings: warnings(&live, &shards).into_iter().chain(evidence.warnings).chain(parked).collect(),
        parked: evidence.parked,
        shards,
    }
}

fn holders<'a>(live: &[&'a Snapshot]) -> BTreeMap<ShardKey, Holder<'a>> {
    let mut holders = BTreeMap::new();
    for snapshot in live {
        for entry in &snapshot.shards {
            let Some(holding) = &entry.owned else { continue };
            let holder = Holder { index: snapshot.subtask.index, holding };
            let known = holders.entry(entry.checkpoint.key()).or_insert(holder);
            if known.holding.activity.reason == Reason::WaitingForHandover {
                *known = holder;
            }
        }
    }
    holders
}

impl Evidence<'_> {
    /// A member's heartbeats show its death sooner than its snapshots do.
    fn is_live(&self, snapshot: &Snapshot) -> bool {
        let is_listed = |id: &str| self.members.iter().any(|member| member.id == id);
        snapshot.is_live_at(self.now) && snapshot.running_member().is_none_or(is_listed)
    }

    fn liveness(&self, last: Option<&Snapshot>) -> &'static str {
        match last {
            None => "not started",
            Some(last) if last.stopped => "stopped",
            Some(last) if self.is_live(last) => "live",
            Some(_) => "silent",
        }
    }

    fn last_of(&self, index: u32) -> Option<&Snapshot> {
        self.state.latest.get(&index).map(|last| &**last).filter(|last| last.generation == self.state.generation())
    }

    fn is_listed_stream(&self, key: &ShardKey) -> bool {
        self.listings.iter().any(|(name, _)| **name == *key.stream)
    }

    fn shards(&self, live: &[&Snapshot], layout: Layout) -> Vec<ShardStatus> {
        let holders = holders(live);
        let mut listed = BTreeMap::new();
        for (_, listing) in self.listings {
            let retention = listing.retention;
            listed.extend(listing.shards.iter().map(|shard| (&shard.key, ListedShard { shard, retention })));
        }
        let stored = self.state.positions.iter().filter(|(key, stored)| !(stored.ended && self.is_listed_stream(key)));
        let keys: BTreeSet<_> = listed.keys().copied().chain(stored.map(|(key, _)| key)).collect();
        let describe = |key| self.shard(key, holders.get(key).copied(), listed.get(key).copied(), layout);
        let mut shards: Vec<_> = keys.into_iter().map(describe).collect();
        ShardStatus::excuse_waiting(&mut shards, true);
        ShardStatus::sort(&mut shards);
        shards
    }

    fn shard(
        &self,
        key: &ShardKey,
        holder: Option<Holder<'_>>,
        listed: Option<ListedShard<'_>>,
        layout: Layout,
    ) -> ShardStatus {
        let checkpoint = self.state.positions.get(key).cloned().unwrap_or_else(|| Checkpoint::unread(key));
        let assigned = || Some((&layout.assigner? as &dyn ShardAssigner).owner(listed?.shard, layout.parallelism));
        let last_owner = || {
            let owners = self.state.snapshots().filter(|snapshot| snapshot.shards().any(|held| held.key() == *key));
            Some(owners.max_by_key(|snapshot| snapshot.time)?.subtask.index)
        };
        let owner = holder.map(|holder| holder.index).or_else(assigned).or_else(last_owner);
        let holding = match holder {
            _ if checkpoint.ended => Holding::new(Activity::ended(), None),
            Some(Holder { holding, .. }) if holding.lag_ms.is_none() && holding.stall == Some(Stall::Unread) => {
                Holding { lag_ms: unsettled_for(&checkpoint, self.now), ..holding.clone() }
            }
            Some(holder) => holder.holding.clone(),
            None => Holding::new(
                self.unheld(owner, layout, listed.is_some() || !self.is_listed_stream(key)),
                unsettled_for(&checkpoint, self.now),
            ),
        };
        ShardStatus {
            parents: listed.iter().flat_map(|listed| listed.shard.parents()).map(Into::into).collect(),
            ..ShardStatus::new(&checkpoint, owner, holding, listed.and_then(|listed| listed.retention), self.now)
        }
    }

    fn unheld(&self, owner: Option<u32>, layout: Layout, exists: bool) -> Activity {
        let last = owner.and_then(|owner| self.last_of(owner));
        let why = match (owner, self.liveness(last), last) {
            _ if !exists => "the shard has expired before its end".into(),
            (_, "live", Some(last)) if last.subtask.parallelism == layout.parallelism => {
                return Activity::new(Reason::CatchingUp, "catching up: its owner has yet to discover it");
            }
            (Some(owner), "live", Some(last)) => {
                format!("subtask {owner} runs with parallelism {}", last.subtask.parallelism)
            }
            (Some(owner), state, _) => format!("subtask {owner} is {state}"),
            (None, ..) => "no subtask has it".into(),
        };
        Activity::new(Reason::NoLiveOwner, format_args!("no live owner: {why}"))
    }

    fn subtask(&self, index: u32, layout: Layout, shards: &[ShardStatus]) -> SubtaskStatus {
        let last = self.last_of(index);
        SubtaskStatus {
            subtask: index,
            state: self.liveness(last),
            member: last.and_then(|last| last.member.clone()),
            parallelism: last.map_or(layout.parallelism, |last| last.subtask.parallelism),
            snapshot_age_ms: last.map(|last| self.now.saturating_sub(last.time).max(0)),
            shards: shards.iter().filter(|shard| shard.owner == Some(index) && !shard.ended).count(),
            watermark: last.and_then(|last| last.watermark),
            idle: last.is_some_and(|last| last.idle),
        }
    }
}

fn warnings(live: &[&Snapshot], shards: &[ShardStatus]) -> Vec<String> {
    let mut layouts = BTreeMap::<_, Vec<_>>::new();
    for snapshot in live {
        layouts
            .entry((snapshot.subtask.parallelism, &snapshot.assigner))
            .or_default()
            .push(snapshot.subtask.index.to_string());
    }
    let layouts: Vec<_> = layouts
        .iter()
        .map(|((parallelism, assigner), who)| {
            format!("parallelism {parallelism} and assigner {assigner} on {}", who.join(", "))
        })
        .collect();
    let disagreement =
        (layouts.len() > 1).then(|| format!("the live subtasks disagree: {}; finish the rollout", layouts.join("; ")));
    let orphans = shards.iter().filter(|shard| shard.activity.reason == Reason::NoLiveOwner).count();
    disagreement
        .into_iter()
        .chain((orphans > 0).then(|| format!("{} with no live owner", counted(orphans, "shard"))))
        .collect()
}
