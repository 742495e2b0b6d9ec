//! What an operator must fix, and how. A job without problems passes `status --check`.

use serde::Serialize;

use super::shard::{ShardStatus, detail_without_data};
use crate::record::{Reason, ReportedProblem, Snapshot};
use crate::util::text::counted;

#[derive(Debug, Serialize)]
pub(crate) struct Problem {
    pub cause: String,
    /// Set where `cause` quotes a shard's detail.
    #[serde(skip)]
    pub cause_without_data: Option<String>,
    pub remedy: String,
    /// What fixes it, or else shows what will. It needs the job's own `--config` or flags too.
    pub command: String,
}

/// How the job's processes are started.
#[derive(Clone, Copy)]
pub(crate) struct Restart {
    pub parallelism: u32,
    pub is_fleet: bool,
}

impl Restart {
    fn command(self, owner: Option<u32>) -> String {
        let index = match owner {
            _ if self.is_fleet => "any".into(),
            Some(index) if self.parallelism > 1 => index.to_string(),
            _ => return "shardmux run".into(),
        };
        format!("shardmux run --subtask-index {index} --parallelism {}", self.parallelism)
    }
}

/// `alike` are all the shards that have one reason.
fn of_shards(alike: &[ShardStatus], restart: Restart) -> Option<Problem> {
    let ShardStatus { key, activity, owner, .. } = &alike[0];
    let others =
        if alike.len() > 1 { format!(" and {}", counted(alike.len() - 1, "other shard")) } else { String::new() };
    let problem = |remedy: &str, command: &str| {
        let cause = format!("{key}{others}: {}", activity.detail);
        let cause_without_data = Some(format!("{key}{others}: {}", detail_without_data(activity)));
        Some(Problem { cause, cause_without_data, remedy: remedy.into(), command: command.into() })
    };
    match activity.reason {
        Reason::NoLiveOwner if restart.is_fleet => {
            problem("start a member, if no live one takes over within seconds", &restart.command(None))
        }
        Reason::NoLiveOwner => problem("start the missing subtask, or finish the rollout", &restart.command(*owner)),
        Reason::StoreFailing => problem("fix the state store, or the access to it", "shardmux check"),
        Reason::SinkFailing => problem("fix the sink; delivery resumes automatically", "shardmux check"),
        Reason::ReadFailing => problem("fix the network, the credentials or the policy", "shardmux check"),
        Reason::Paused => problem("resume delivery on the admin server", "curl -X POST http://ADDRESS/resume"),
        _ => None,
    }
}

/// One for each remedy, since every subtask of a job tends to report the same.
fn of_subtasks(live: &[&Snapshot]) -> Vec<Problem> {
    let mut problems = Vec::<Problem>::new();
    for reported in live.iter().flat_map(|snapshot| &snapshot.problems) {
        if problems.iter().all(|known| known.remedy != reported.remedy) {
            let ReportedProblem { cause, remedy } = reported.clone();
            problems.push(Problem { cause, cause_without_data: None, remedy, command: "shardmux check".into() });
        }
    }
    problems
}

/// Worst first. `shards` must be sorted.
pub(crate) fn find(shards: &[ShardStatus], live: &[&Snapshot], parked_keys: usize, restart: Restart) -> Vec<Problem> {
    let parked = (parked_keys > 0).then(|| Problem {
        cause: format!("{} parked", counted(parked_keys, "key")),
        cause_without_data: None,
        remedy: "fix what made the sink refuse the first record, and then replay".into(),
        command: "shardmux sideline replay --all".into(),
    });
    shards
        .chunk_by(|left, right| left.activity.reason == right.activity.reason)
        .filter_map(|alike| of_shards(alike, restart))
        .chain(of_subtasks(live))
        .chain(parked)
        .collect()
}
