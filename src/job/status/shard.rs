//! One shard in a job's status.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;

use crate::record::{Activity, Checkpoint, Holding, Reason, SequenceNumber, ShardKey, Stall};
use crate::util::time;

/// Stands for words that may hold a key, a payload or a reply.
pub(crate) const WITHHELD: &str = "the details need admin.token";

pub(crate) fn detail_without_data(activity: &Activity) -> String {
    match activity.reason {
        Reason::SinkFailing | Reason::Other => format!("{}; {WITHHELD}", activity.reason.name().replace('_', " ")),
        _ => activity.detail.clone(),
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct ShardStatus {
    #[serde(flatten)]
    pub key: ShardKey,
    pub parents: Vec<String>,
    pub owner: Option<u32>,
    /// The offset after the position. How it grows is the throughput.
    pub next_offset: u64,
    pub sequence: Option<SequenceNumber>,
    pub subsequence: u32,
    pub ended: bool,
    pub lag_ms: Option<i64>,
    /// The age of the oldest record that was read and is not settled.
    pub unsettled_seconds: f64,
    pub stall: Option<Stall>,
    pub watermark: Option<i64>,
    /// Until the oldest unsettled record expires.
    pub expires_in_ms: Option<i64>,
    /// That is less than a quarter of the retention.
    #[serde(skip)]
    pub is_expiring: bool,
    #[serde(flatten)]
    pub activity: Activity,
}

impl ShardStatus {
    pub fn new(
        checkpoint: &Checkpoint,
        owner: Option<u32>,
        Holding { activity, lag_ms, unsettled_ms, stall, retention_ms, .. }: Holding,
        retention: Option<Duration>,
        now: i64,
    ) -> Self {
        let retention = retention.map(time::millis).or(retention_ms);
        let expires_in_ms =
            retention.zip(unsettled_for(checkpoint, now)).map(|(retention, age)| (retention - age).max(0));
        // A read that crosses an empty stretch at the start of a shard is far behind too, with no record at stake.
        let may_have_records =
            unsettled_ms.is_some() || checkpoint.sequence.is_some() || activity.reason != Reason::CatchingUp;
        let is_expiring = may_have_records
            && activity.reason < Reason::CaughtUp
            && activity.reason != Reason::WaitingForParent
            && expires_in_ms.zip(retention).is_some_and(|(left, retention)| left < retention / 4);
        let Checkpoint { subsequence, ended, watermark, .. } = *checkpoint;
        Self {
            key: checkpoint.key(),
            parents: Vec::new(),
            owner,
            next_offset: checkpoint.next_offset,
            sequence: checkpoint.sequence.clone(),
            subsequence,
            ended,
            lag_ms,
            unsettled_seconds: unsettled_ms.unwrap_or(0) as f64 / 1000.0,
            stall,
            is_expiring,
            watermark,
            expires_in_ms,
            activity,
        }
    }

    pub fn withhold_data(&mut self) {
        self.activity.detail = detail_without_data(&self.activity);
    }

    /// A shard may wait for as long as what it waits for is at work. Without the whole job, that cannot be known.
    pub fn excuse_waiting(shards: &mut [Self], has_whole_job: bool) {
        let is_at_work = |shard: &Self| {
            let reason = shard.activity.reason;
            shard.unsettled_seconds > 0.0 || reason == Reason::CatchingUp || reason <= Reason::Throttled
        };
        let is_any_at_work = !has_whole_job || shards.iter().any(is_at_work);
        let is_busy_parent = |shard: &&Self| is_at_work(shard) || shard.stall.is_some();
        let busy: BTreeSet<_> = shards.iter().filter(is_busy_parent).map(|shard| shard.key.clone()).collect();
        for shard in shards.iter_mut().filter(|shard| shard.stall == Some(Stall::Waiting)) {
            let key_of = |parent: &String| ShardKey { stream: shard.key.stream.clone(), shard: parent.as_str().into() };
            let is_excused = match shard.activity.reason {
                Reason::WaitingForParent if !shard.parents.is_empty() => {
                    shard.parents.iter().any(|parent| busy.contains(&key_of(parent)))
                }
                Reason::WaitingForHandover => false,
                _ => is_any_at_work,
            };
            shard.stall.take_if(|_| is_excused);
        }
    }

    /// The highest lag. None while that may be a shard's whose lag is not known.
    pub fn highest_lag_seconds(shards: &[Self]) -> Option<f64> {
        let highest = shards.iter().filter_map(|shard| shard.lag_ms).max().unwrap_or(0);
        let is_unknown = |shard: &Self| !shard.ended && shard.lag_ms.is_none();
        (highest >= 1000 || !shards.iter().any(is_unknown)).then_some(highest as f64 / 1000.0)
    }

    pub fn oldest_unsettled_seconds(shards: &[Self]) -> f64 {
        shards.iter().map(|shard| shard.unsettled_seconds).fold(0.0, f64::max)
    }

    /// Problems first, and among equals the one furthest behind.
    pub fn sort(shards: &mut [Self]) {
        let lag = |shard: &Self| {
            let is_caught_up = shard.activity.reason == Reason::CaughtUp;
            std::cmp::Reverse(if is_caught_up { None } else { shard.lag_ms.map(|lag| lag / 1000) })
        };
        let rank = |shard: &Self| {
            let reason = shard.activity.reason;
            if shard.stall.is_some() { reason.min(Reason::Stalled) } else { reason }
        };
        shards.sort_by(|left, right| (rank(left), lag(left), &left.key).cmp(&(rank(right), lag(right), &right.key)));
    }
}

pub(super) fn unsettled_for(checkpoint: &Checkpoint, now: i64) -> Option<i64> {
    if checkpoint.ended { None } else { Some(now.saturating_sub(checkpoint.through?).max(0)) }
}
