//! The job's status for a terminal.

use std::collections::BTreeMap;

use super::tables::{Row, headline, or_dash, paragraph, sequence_cell, span_cell, table, time_cell};
use crate::job::status::ShardStatus;
use crate::job::status::model::{JobStatus, MemberStatus, SubtaskStatus};
use crate::record::Reason;
use crate::state::StateStore;
use crate::util::text::{counted, printable};
use crate::util::time;

/// Of a larger job, only the worst subtasks and shards are shown.
const MOST_ROWS: usize = 20;
const LONGEST_COMMAND_LINE: usize = 76;

pub(crate) fn render(store: &StateStore, status: &JobStatus, shows_all: bool) -> String {
    let mut parts = vec![summary(store, status)];
    for problem in &status.problems {
        let cause = paragraph(format_args!("problem: {}", problem.cause));
        let remedy = paragraph(format_args!("to do: {}", problem.remedy));
        parts.push([cause, remedy, command_lines(&problem.command)].join("\n"));
    }
    if !status.members.is_empty() {
        parts.push(table(["MEMBER", "HOST", "SUBTASKS"], status.members.iter().map(member_row)));
    }
    let most = if shows_all { usize::MAX } else { MOST_ROWS };
    let mut subtasks: Vec<_> = status.subtasks.iter().collect();
    if subtasks.len() > most {
        subtasks.sort_by_key(|subtask| subtask.state == "live");
    }
    let subtask_rows = subtasks.iter().copied().take(most).map(subtask_row);
    parts.push(table(["SUBTASK", "STATE", "PARALLELISM", "SNAPSHOT AGE", "SHARDS", "WATERMARK"], subtask_rows));
    parts.extend(left_out(subtasks.len(), most, "more subtask"));
    let worst = &status.shards[..most.min(status.shards.len())];
    parts.push(table(["SHARD", "OWNER", "POSITION", "LAG", "EXPIRES IN", "REASON"], shard_rows(worst)));
    parts.extend(left_out(status.shards.len(), most, "more shard"));
    parts.join("\n\n")
}

fn left_out(count: usize, most: usize, noun: &str) -> Option<String> {
    (count > most).then(|| format!("And {}, none of them worse. Add --all to see them.", counted(count - most, noun)))
}

/// Breaks a long command in the way that a shell joins again: between words, or within one that fills a line.
fn command_lines(command: &str) -> String {
    let command = printable(command);
    let mut lines = String::from("    ");
    let mut width = lines.len();
    let mut quote = None;
    let mut is_escaped = false;
    for (at, character) in command.char_indices() {
        let is_gap = character == ' ' && quote.is_none();
        let next_word = || command[at + 1..].split(' ').next().map_or(0, |word| word.chars().count());
        if is_gap && width + next_word() >= LONGEST_COMMAND_LINE {
            lines.push_str(" \\\n     ");
            width = 5;
        } else if width >= LONGEST_COMMAND_LINE && !is_escaped {
            lines.push_str(if quote == Some('\'') { "'\\\n'" } else { "\\\n" });
            width = 1;
        }
        if matches!(character, '\'' | '"') && !is_escaped && quote.is_none_or(|open| open == character) {
            quote = quote.xor(Some(character));
        }
        is_escaped = character == '\\' && !is_escaped && quote != Some('\'');
        lines.push(character);
        width += 1;
    }
    lines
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
    lines.extend(status.notices.iter().take(MOST_ROWS).map(|notice| paragraph(format_args!("notice: {notice}"))));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    #[test]
    fn a_broken_command_has_the_same_words_and_fits_the_terminal() {
        for_seeds(200, |random| {
            let mut word =
                || Vec::from_iter((0..random.usize(1..120)).map(|_| b"aaaaaaaaaa/ '\"\\$"[random.usize(..16)]));
            let words = [word(), word(), word()].map(|word| String::from_utf8(word).unwrap());
            let lines = command_lines(&shlex::try_join(words.iter().map(String::as_str)).unwrap());
            assert!(lines.lines().all(|line| line.len() <= 80), "{lines}");
            assert_eq!(shlex::split(&lines.replace(" \\\n      ", " ")).unwrap(), words, "{lines}");
        });
    }
}
