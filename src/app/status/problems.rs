//! What an operator must mend, and how. A job without problems passes `status --check`.

use serde::Serialize;

use super::model::ShardStatus;
use crate::app::terminal::counted;
use crate::model::Reason;

#[derive(Debug, Serialize)]
pub(in crate::app) struct Problem {
    pub cause: String,
    pub remedy: &'static str,
    /// What mends it, or else shows what will.
    pub command: &'static str,
}

struct Remedy {
    words: &'static str,
    command: &'static str,
}

fn remedy(reason: Reason) -> Option<Remedy> {
    let (words, command) = match reason {
        Reason::NoLiveOwner => ("start the missing subtask or a member, or finish the rollout", "shardmux run"),
        Reason::StoreFailing => ("mend the state store, or the access to it", "shardmux check"),
        Reason::SinkFailing => ("mend the sink, or let dmux.sideline park what it refuses", "shardmux check"),
        Reason::ReadFailing => ("mend the network, the credentials or the policy", "shardmux check"),
        Reason::Paused => ("resume delivery on the admin server", "curl -X POST http://ADDRESS/resume"),
        _ => return None,
    };
    Some(Remedy { words, command })
}

/// Worst first. `shards` must be sorted.
pub(super) fn find(shards: &[ShardStatus], parked_keys: usize) -> Vec<Problem> {
    let of_shards = |alike: &[ShardStatus]| {
        let ShardStatus { key, activity, .. } = &alike[0];
        let Remedy { words, command } = remedy(activity.reason)?;
        let others =
            if alike.len() > 1 { format!(" and {}", counted(alike.len() - 1, "other shard")) } else { String::new() };
        Some(Problem { cause: format!("{key}{others}: {}", activity.detail), remedy: words, command })
    };
    let parked = (parked_keys > 0).then(|| Problem {
        cause: format!("{} parked", counted(parked_keys, "key")),
        remedy: "see why with `shardmux sideline list`, mend that, and replay",
        command: "shardmux sideline replay --all",
    });
    shards
        .chunk_by(|left, right| left.activity.reason == right.activity.reason)
        .filter_map(of_shards)
        .chain(parked)
        .collect()
}
