//! The job's status for a terminal.

use std::collections::BTreeMap;

use super::model::{JobStatus, MemberStatus, ShardStatus, SubtaskStatus};
use crate::app::terminal::{counted, or_dash, printable, span_cell, table, time_cell};
use crate::model::time;
use crate::state::StateStore;

/// Enough to see a position move. The JSON has all of it.
const POSITION_DIGITS: usize = 8;

pub(in crate::app) fn render(store: &StateStore, status: &JobStatus) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    status.shards.iter().for_each(|shard| *counts.entry(shard.activity.reason).or_default() += 1);
    let counts: Vec<_> =
        counts.iter().map(|(reason, count)| format!("{count} {}", reason.name().replace('_', " "))).collect();
    let mut lines = vec![
        format!(
            "{store}: generation {}, watermark {}",
            status.generation,
            status.watermark.map_or_else(|| "none yet".into(), time::format)
        ),
        format!("{}: {}", counted(status.shards.len(), "shard"), counts.join(", ")),
    ];
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {}", printable(warning))));

    let subtask = |subtask: &SubtaskStatus| {
        let watermark = if subtask.idle { "idle".into() } else { time_cell(subtask.watermark) };
        let index = subtask.subtask.to_string();
        let parallelism = subtask.parallelism.to_string();
        [
            index,
            subtask.state.into(),
            parallelism,
            span_cell(subtask.snapshot_age_ms),
            subtask.shards.to_string(),
            watermark,
        ]
    };
    let subtasks = table(
        ["SUBTASK", "STATE", "PARALLELISM", "SNAPSHOT AGE", "SHARDS", "WATERMARK"],
        status.subtasks.iter().map(subtask),
    );
    let shard = |shard: &ShardStatus| {
        let position = shard
            .sequence
            .as_ref()
            .map(|digits| format!("…{}", &digits.as_str()[digits.as_str().len().saturating_sub(POSITION_DIGITS)..]));
        let watermark = time_cell(shard.watermark.map(|watermark| watermark - watermark % 1000));
        [
            shard.key.to_string(),
            or_dash(shard.owner),
            or_dash(position),
            span_cell(shard.lag_ms),
            watermark,
            span_cell(shard.expires_in_ms),
            shard.activity.detail.clone(),
        ]
    };
    let shards = table(
        ["SHARD", "OWNER", "POSITION", "LAG", "WATERMARK", "EXPIRES IN", "REASON"],
        status.shards.iter().map(shard),
    );
    let member = |member: &MemberStatus| {
        let indexes: Vec<_> = member.subtasks.iter().map(u32::to_string).collect();
        [
            member.id.clone(),
            member.host.clone(),
            if indexes.is_empty() { "standing by".into() } else { indexes.join(" ") },
        ]
    };
    let members =
        (!status.members.is_empty()).then(|| table(["MEMBER", "HOST", "SUBTASKS"], status.members.iter().map(member)));
    [Some(lines.join("\n")), members, Some(subtasks), Some(shards)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("\n\n")
}
