//! The whole job's status, from its snapshots and the streams' listings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::terminal::counted;
use crate::model::{Activity, Checkpoint, Holding, JobState, Reason, SequenceNumber, Shard, ShardKey, Snapshot, time};
use crate::rules::{Assigner, ShardAssigner};
use crate::stream::Listing;

#[derive(Debug, Serialize)]
pub(super) struct JobStatus {
    pub generation: u64,
    pub watermark: Option<i64>,
    pub warnings: Vec<String>,
    pub subtasks: Vec<SubtaskStatus>,
    pub shards: Vec<ShardStatus>,
}

#[derive(Debug, Serialize)]
pub(super) struct SubtaskStatus {
    pub subtask: u32,
    pub state: &'static str,
    pub parallelism: u32,
    pub snapshot_age_ms: Option<i64>,
    pub shards: usize,
    pub watermark: Option<i64>,
    pub idle: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct ShardStatus {
    #[serde(flatten)]
    pub key: ShardKey,
    pub owner: Option<u32>,
    pub sequence: Option<SequenceNumber>,
    pub subsequence: u32,
    pub ended: bool,
    pub lag_ms: Option<i64>,
    pub watermark: Option<i64>,
    /// Until the oldest unsettled record expires.
    pub expires_in_ms: Option<i64>,
    #[serde(flatten)]
    pub activity: Activity,
}

impl ShardStatus {
    pub fn new(
        checkpoint: &Checkpoint,
        owner: Option<u32>,
        Holding { activity, lag_ms }: Holding,
        retention: Option<Duration>,
        now: i64,
    ) -> Self {
        let expires_in_ms = retention
            .zip(unsettled_for(checkpoint, now))
            .map(|(retention, age)| (time::millis(retention) - age).max(0));
        let Checkpoint { subsequence, ended, watermark, .. } = *checkpoint;
        Self {
            key: checkpoint.key(),
            owner,
            sequence: checkpoint.sequence.clone(),
            subsequence,
            ended,
            lag_ms,
            watermark,
            expires_in_ms,
            activity,
        }
    }

    /// Problems first, and among equals the one furthest behind.
    pub fn sort(shards: &mut [Self]) {
        let lag = |shard: &Self| {
            std::cmp::Reverse(shard.lag_ms.filter(|_| shard.activity.reason != Reason::CaughtUp).map(|lag| lag / 1000))
        };
        shards.sort_by(|left, right| {
            (left.activity.reason, lag(left), &left.key).cmp(&(right.activity.reason, lag(right), &right.key))
        });
    }
}

/// `fallback` is the parallelism and assigner of the settings, for a job that has stored nothing yet.
pub(super) fn assess(
    state: &JobState,
    listings: &[(String, Listing)],
    fallback: (u32, Assigner),
    now: i64,
) -> JobStatus {
    let live: Vec<_> = state.snapshots().filter(|snapshot| snapshot.is_live_at(now)).collect();
    // In a rolling change, those who defer are the newer ones.
    let leading =
        live.iter().copied().max_by_key(|snapshot| (snapshot.defers_to.len(), snapshot.time)).or(state.newest());
    let (parallelism, assigner) = leading.map_or((fallback.0, Some(fallback.1)), |newest| {
        (newest.subtask.parallelism, Assigner::named(&newest.assigner))
    });

    let mut holders = BTreeMap::<ShardKey, (u32, &Holding)>::new();
    for (snapshot, entry) in live.iter().flat_map(|snapshot| snapshot.shards.iter().map(move |entry| (snapshot, entry)))
    {
        let Some(holding) = &entry.owned else { continue };
        let held = holders.entry(entry.checkpoint.key()).or_insert((snapshot.subtask.index, holding));
        if held.1.activity.reason == Reason::WaitingForHandover {
            *held = (snapshot.subtask.index, holding);
        }
    }
    let listed: BTreeMap<&ShardKey, (&Shard, Option<Duration>)> = listings
        .iter()
        .flat_map(|(_, listing)| listing.shards.iter().map(|shard| (&shard.key, (shard, listing.retention))))
        .collect();
    let is_listed_stream = |key: &ShardKey| listings.iter().any(|(name, _)| **name == *key.stream);
    let stored =
        state.positions.iter().filter(|(key, stored)| !(stored.ended && is_listed_stream(key))).map(|(key, _)| key);
    let describe = |key: &ShardKey| {
        let checkpoint = state.positions.get(key).cloned().unwrap_or_else(|| Checkpoint::unread(key));
        let assigned = assigner
            .as_ref()
            .zip(listed.get(key))
            .map(|(assigner, (shard, _))| (assigner as &dyn ShardAssigner).owner(shard, parallelism));
        let last_owner = || {
            state
                .snapshots()
                .filter(|snapshot| snapshot.shards().any(|held| held.key() == *key))
                .max_by_key(|snapshot| snapshot.time)
        };
        let owner =
            holders.get(key).map(|(index, _)| *index).or(assigned).or_else(|| Some(last_owner()?.subtask.index));
        let behind = unsettled_for(&checkpoint, now);
        let holding = match holders.get(key) {
            _ if checkpoint.ended => Holding { activity: Activity::ended(), lag_ms: None },
            Some((_, holding)) => (*holding).clone(),
            None => Holding {
                activity: unheld(state, owner, parallelism, listed.contains_key(key) || !is_listed_stream(key), now),
                lag_ms: behind,
            },
        };
        let retention = listed.get(key).and_then(|(_, retention)| *retention);
        ShardStatus::new(&checkpoint, owner, holding, retention, now)
    };
    let mut shards: Vec<_> =
        listed.keys().copied().chain(stored).collect::<BTreeSet<_>>().into_iter().map(describe).collect();
    ShardStatus::sort(&mut shards);

    let indexes: BTreeSet<_> = (0..parallelism).chain(live.iter().map(|snapshot| snapshot.subtask.index)).collect();
    let subtask = |index: u32| {
        let last = state.latest.get(&index).filter(|last| last.generation == state.generation());
        SubtaskStatus {
            subtask: index,
            state: liveness(last.map(|last| &**last), now),
            parallelism: last.map_or(parallelism, |last| last.subtask.parallelism),
            snapshot_age_ms: last.map(|last| now.saturating_sub(last.time).max(0)),
            shards: shards.iter().filter(|shard| shard.owner == Some(index) && !shard.ended).count(),
            watermark: last.and_then(|last| last.watermark),
            idle: last.is_some_and(|last| last.idle),
        }
    };
    let subtasks = indexes.into_iter().map(subtask).collect();
    JobStatus {
        generation: state.generation(),
        watermark: state.watermark(),
        warnings: warnings(&live, &shards),
        subtasks,
        shards,
    }
}

fn unsettled_for(checkpoint: &Checkpoint, now: i64) -> Option<i64> {
    checkpoint.through.filter(|_| !checkpoint.ended).map(|through| now.saturating_sub(through).max(0))
}

fn liveness(last: Option<&Snapshot>, now: i64) -> &'static str {
    match last {
        None => "not started",
        Some(last) if last.stopped => "stopped",
        Some(last) if last.is_live_at(now) => "live",
        Some(_) => "silent",
    }
}

fn unheld(state: &JobState, owner: Option<u32>, parallelism: u32, exists: bool, now: i64) -> Activity {
    let last = owner.and_then(|owner| state.snapshots().find(|snapshot| snapshot.subtask.index == owner));
    let why = match (owner, liveness(last, now), last) {
        _ if !exists => "the shard has expired before its end".into(),
        (_, "live", Some(last)) if last.subtask.parallelism == parallelism => {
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
