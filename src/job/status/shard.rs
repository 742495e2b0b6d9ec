//! One shard in a job's status.

use std::time::Duration;

use serde::Serialize;

use crate::record::{Activity, Checkpoint, Holding, Reason, SequenceNumber, ShardKey};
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
        Holding { activity, lag_ms, .. }: Holding,
        retention: Option<Duration>,
        now: i64,
    ) -> Self {
        let expires_in_ms = retention
            .zip(unsettled_for(checkpoint, now))
            .map(|(retention, age)| (time::millis(retention) - age).max(0));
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
            watermark,
            expires_in_ms,
            activity,
        }
    }

    pub fn withhold_data(&mut self) {
        self.activity.detail = detail_without_data(&self.activity);
    }

    /// Problems first, and among equals the one furthest behind.
    pub fn sort(shards: &mut [Self]) {
        let lag = |shard: &Self| {
            let is_caught_up = shard.activity.reason == Reason::CaughtUp;
            std::cmp::Reverse(if is_caught_up { None } else { shard.lag_ms.map(|lag| lag / 1000) })
        };
        shards.sort_by(|left, right| {
            (left.activity.reason, lag(left), &left.key).cmp(&(right.activity.reason, lag(right), &right.key))
        });
    }
}

pub(super) fn unsettled_for(checkpoint: &Checkpoint, now: i64) -> Option<i64> {
    if checkpoint.ended { None } else { Some(now.saturating_sub(checkpoint.through?).max(0)) }
}
