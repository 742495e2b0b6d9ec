//! The job's status for a terminal.

use std::collections::BTreeMap;

use super::tables::{Row, headline, or_dash, paragraph, sequence_cell, span_cell, table, time_cell};
use crate::job::status::ShardStatus;
use crate::job::status::model::{JobStatus, MemberStatus, SubtaskStatus};
use crate::record::Reason;
use crate::state::StateStore;
use crate::util::text::counted;
use crate::util::time;

pub(crate) fn render(store: &StateStore, status: &JobStatus) -> String {
    let mut parts = vec![summary(store, status)];
    for problem in &status.problems {
        let lines = [
            format!("problem: {}", problem.cause),
            format!("to do: {}", problem.remedy),
            format!("with the job's --config or flags: {}", problem.command),
        ];
        parts.push(lines.map(paragraph).join("\n"));
    }
    if !status.members.is_empty() {
        parts.push(table(["MEMBER", "HOST", "SUBTASKS"], status.members.iter().map(member_row)));
    }
    let subtasks = status.subtasks.iter().map(subtask_row);
    parts.push(table(["SUBTASK", "STATE", "PARALLELISM", "SNAPSHOT AGE", "SHARDS", "WATERMARK"], subtasks));
    parts.push(table(["SHARD", "OWNER", "POSITION", "LAG", "EXPIRES IN", "REASON"], shard_rows(&status.shards)));
    parts.join("\n\n")
}

fn words(reason: Reason) -> String {
    reason.name().replace('_', " ")
}

fn summary(store: &StateStore, status: &JobStatus) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for shard in &status.shards {
        *counts.entry(shard.activity.reason).or_default() += 1;
    }
    let counts: Vec<_> = counts.iter().map(|(reason, count)| format!("{count} {}", words(*reason))).collect();
    let watermark = status.watermark.map_or_else(|| "none yet".into(), time::format);
    let mut lines = vec![
        headline(store, format_args!("generation {}, watermark {watermark}", status.generation)),
        paragraph(format_args!("{}: {}", counted(status.shards.len(), "shard"), counts.join(", "))),
    ];
    lines.extend(status.warnings.iter().map(|warning| paragraph(format_args!("warning: {warning}"))));
    lines.join("\n")
}

fn member_row(member: &MemberStatus) -> [String; 3] {
    let indexes: Vec<_> = member.subtasks.iter().map(u32::to_string).collect();
    [member.id.clone(), member.host.clone(), if indexes.is_empty() { "standing by".into() } else { indexes.join(" ") }]
}

fn subtask_row(subtask: &SubtaskStatus) -> [String; 6] {
    [
        subtask.subtask.to_string(),
        subtask.state.into(),
        subtask.parallelism.to_string(),
        span_cell(subtask.snapshot_age_ms),
        subtask.shards.to_string(),
        if subtask.idle { "idle".into() } else { time_cell(subtask.watermark) },
    ]
}

/// A detail stands below the first of the neighbours that share it.
fn shard_rows(shards: &[ShardStatus]) -> impl Iterator<Item = Row<6>> {
    let alike = shards.chunk_by(|left, right| left.activity == right.activity);
    alike.flat_map(|alike| alike.iter().enumerate()).map(|(place, shard)| {
        let reason = words(shard.activity.reason);
        let is_news = place == 0 && shard.activity.detail != reason;
        let cells = [
            shard.key.to_string(),
            or_dash(shard.owner),
            sequence_cell(shard.sequence.as_ref()),
            span_cell(shard.lag_ms),
            span_cell(shard.expires_in_ms),
            reason,
        ];
        Row { cells, notes: is_news.then(|| shard.activity.detail.clone()).into_iter().collect() }
    })
}
