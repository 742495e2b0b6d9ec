//! What an operator must fix, and how. A job without problems passes `status --check`.

use serde::Serialize;

use super::commands::Commands;
use super::shard::{ShardStatus, detail_without_data};
use crate::record::{Reason, Snapshot, Stall};
use crate::util::text::counted;
use crate::util::{duration, time};

/// A sink may word its refusal anew for each shard. More causes than this are told as one.
const MOST_CAUSES: usize = 8;

#[derive(Debug, Serialize)]
pub(crate) struct Problem {
    pub cause: String,
    /// Set where `cause` quotes a shard's detail.
    #[serde(skip)]
    pub cause_without_data: Option<String>,
    pub remedy: String,
    /// What fixes it, or else shows what will.
    pub command: String,
}

impl Problem {
    fn new(cause: String, remedy: &str, command: String) -> Self {
        Self { cause, cause_without_data: None, remedy: remedy.into(), command }
    }
}

pub(super) struct Findings<'a> {
    /// The worst first.
    pub shards: &'a [ShardStatus],
    pub live: &'a [&'a Snapshot],
    /// The last snapshot of each index, live or not.
    pub latest: &'a [&'a Snapshot],
    pub parked_keys: usize,
    pub now: i64,
}

/// How the job's processes are started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Restart {
    pub parallelism: u32,
    pub is_fleet: bool,
}

impl Restart {
    fn words(self, owner: Option<u32>) -> String {
        let index = match owner {
            _ if self.is_fleet => "any".into(),
            Some(index) if self.parallelism > 1 => index.to_string(),
            _ => return "run".into(),
        };
        format!("run --subtask-index {index} --parallelism {}", self.parallelism)
    }
}

/// A shard's detail, without what only names the shard or its record.
fn cause_of(shard: &ShardStatus) -> String {
    let detail = &shard.activity.detail;
    let record = [" on key \"", " on a record without a key"].iter().filter_map(|words| detail.find(words)).min();
    detail[..record.unwrap_or(detail.len())].replace(&*shard.key.shard, "")
}

fn advice_on_reads(detail: &str) -> &'static str {
    if detail.contains("KMS") {
        "enable the stream's KMS key, and allow the job kms:Decrypt on it"
    } else if detail.contains("AccessDenied") || detail.contains("not authorized") {
        "allow the job the call that is named, in its IAM policy"
    } else if detail.contains("credentials") || detail.contains("Token") || detail.contains("Signature") {
        "renew the job's AWS credentials, and check its clock"
    } else {
        "check the network and the endpoint; reading resumes automatically"
    }
}

/// None if all is well with the shard.
fn remedy_for(shard: &ShardStatus, restart: Restart) -> Option<&'static str> {
    let detail = &shard.activity.detail;
    Some(match (shard.activity.reason, shard.stall) {
        (Reason::NoLiveOwner, _) if detail.contains("expired") => "start the job; it reports what may be lost",
        (Reason::NoLiveOwner, _) if detail.contains("parallelism") => "finish the rollout of the new parallelism",
        (Reason::NoLiveOwner, _) if restart.is_fleet => "start a member, if no live one takes over within seconds",
        (Reason::NoLiveOwner, _) => "start the missing subtask",
        (Reason::StoreFailing, _) => "fix the state store, or the access to it",
        (Reason::SinkFailing, _) if detail.contains("status 404") => {
            "the log has the URL that was requested; the default format adds to the path, and --format json does not"
        }
        (Reason::SinkFailing, _) => {
            "fix the sink, and delivery resumes automatically; if it refuses only this record, dmux.sideline can park its key"
        }
        (Reason::ReadFailing, _) => advice_on_reads(detail),
        (Reason::Paused, _) => "resume delivery on the admin server",
        (Reason::NotCheckpointing, _) => {
            "look for exceptions in the processor's log; if it checkpoints rarely on purpose, raise sink.checkpoint_timeout"
        }
        (_, None) => return None,
        (_, Some(Stall::Unsettled)) => {
            "find out why the sink hangs; if it is only slow, raise --workers or --batch-size"
        }
        (Reason::Throttled, _) => "give the job its own quota with --consumer, or have the other consumers poll less",
        (_, Some(Stall::Unread)) => advice_on_reads(detail),
        (Reason::Aligned, _) => "a quiet shard holds the others back; set watermarks.idle_after",
        (Reason::WaitingForHandover, _) => "finish the rollout, or stop the old processes",
        (_, Some(Stall::Waiting)) => "what it waits for does not move; look at the other shards, and restart the job",
    })
}

/// `alike` have one cause, and are not empty.
fn of_shards(alike: &[&ShardStatus], remedy: &str, restart: Restart, commands: &Commands) -> Problem {
    let ShardStatus { key, activity, owner, stall, .. } = alike[0];
    let others =
        if alike.len() > 1 { format!(" and {}", counted(alike.len() - 1, "other shard")) } else { String::new() };
    let how_long = match (activity.reason, stall) {
        (Reason::Throttled, Some(Stall::Unread)) => "; no read has succeeded for half a minute or more",
        (reason, Some(_)) if reason >= Reason::Throttled => "; its position has stood still for too long",
        _ => "",
    };
    let command = match activity.reason {
        Reason::NoLiveOwner => commands.with_all_flags(&restart.words(*owner)),
        Reason::Paused => commands.resume(),
        Reason::StoreFailing | Reason::SinkFailing | Reason::ReadFailing => commands.check(),
        _ => commands.status(),
    };
    Problem {
        cause_without_data: Some(format!("{key}{others}: {}{how_long}", detail_without_data(activity))),
        ..Problem::new(format!("{key}{others}: {}{how_long}", activity.detail), remedy, command)
    }
}

fn by_cause(shards: &[ShardStatus], restart: Restart, commands: &Commands) -> Vec<Problem> {
    struct Group<'a> {
        cause: String,
        remedy: &'static str,
        shards: Vec<&'a ShardStatus>,
    }
    let mut groups = Vec::<Group<'_>>::new();
    for shard in shards {
        let Some(remedy) = remedy_for(shard, restart) else { continue };
        // Any member takes any index, so it does not matter which one is missing.
        let is_for_any_member = restart.is_fleet && shard.activity.reason == Reason::NoLiveOwner;
        let cause = if is_for_any_member { String::new() } else { cause_of(shard) };
        match groups.iter_mut().find(|group| group.cause == cause && group.remedy == remedy) {
            Some(group) => group.shards.push(shard),
            None => groups.push(Group { cause, remedy, shards: vec![shard] }),
        }
    }
    let untold: usize = groups.iter().skip(MOST_CAUSES).map(|group| group.shards.len()).sum();
    let told = groups.iter().take(MOST_CAUSES).map(|group| of_shards(&group.shards, group.remedy, restart, commands));
    let rest = (untold > 0).then(|| {
        Problem::new(format!("{} with other causes", counted(untold, "more shard")), "see them all", commands.status())
    });
    told.chain(rest).collect()
}

/// One for each stream.
fn of_expiry(shards: &[ShardStatus], commands: &Commands) -> Vec<Problem> {
    let mut expiring: Vec<_> = shards.iter().filter(|shard| shard.is_expiring).collect();
    expiring.sort_by_key(|shard| (&shard.key.stream, shard.expires_in_ms));
    expiring.dedup_by_key(|shard| &shard.key.stream);
    let problem = |shard: &ShardStatus| {
        let left = duration::format(time::between(0, shard.expires_in_ms.unwrap_or(0) / 60_000 * 60_000));
        let cause = format!("{}: its oldest records expire in about {left}, and are not delivered yet", shard.key);
        Problem::new(cause, "raise the stream's retention now, and then speed the job up", commands.status())
    };
    expiring.into_iter().map(problem).collect()
}

fn of_subtasks(findings: &Findings<'_>, commands: &Commands) -> Vec<Problem> {
    let mut problems = Vec::<Problem>::new();
    let crashing = findings.latest.iter().filter(|last| last.is_in_crash_loop(findings.now));
    let crashing: Vec<_> = crashing.map(|last| last.subtask.index.to_string()).collect();
    if !crashing.is_empty() {
        let who = if crashing.len() == 1 { "subtask" } else { "subtasks" };
        let cause = format!("{who} {} died three or more times in ten minutes", crashing.join(", "));
        let remedy = "read the end of its log, and see whether it is killed for its memory or by a probe";
        problems.push(Problem::new(cause, remedy, commands.check()));
    }
    // Every subtask of a job tends to report the same, but for the particulars after the last colon.
    let gist = |cause: &str| cause.rsplit_once(": ").map_or(cause, |(gist, _)| gist).to_owned();
    for reported in findings.live.iter().flat_map(|snapshot| &snapshot.problems) {
        if problems.iter().all(|known| gist(&known.cause) != gist(&reported.cause)) {
            problems.push(Problem::new(reported.cause.clone(), &reported.remedy, commands.check()));
        }
    }
    problems
}

/// Worst first.
pub(super) fn find(findings: &Findings<'_>, restart: Restart, commands: &Commands) -> Vec<Problem> {
    let mut problems = by_cause(findings.shards, restart, commands);
    problems.extend(of_subtasks(findings, commands));
    problems.extend(of_expiry(findings.shards, commands));
    if findings.parked_keys > 0 {
        let remedy = "fix what made the sink refuse the first record, or discard only that one with `sideline skip`; then replay";
        problems.push(Problem::new(
            format!("{} parked", counted(findings.parked_keys, "key")),
            remedy,
            commands.replay(),
        ));
    }
    problems
}

/// What has happened lately, and needs nobody.
pub(super) fn notices(latest: &[&Snapshot], now: i64) -> Vec<String> {
    let notice = |last: &&Snapshot| {
        let death = last.recent_deaths(now).next_back()?;
        let ago = duration::format(time::between(0, (now - death.at) / 1000 * 1000));
        let index = last.subtask.index;
        Some(match (&death.member, last.running_member()) {
            (Some(dead), Some(heir)) => format!("member {dead} died, and {heir} took over subtask {index}, {ago} ago"),
            _ if last.stopped => format!("a process of subtask {index} died or failed {ago} ago"),
            _ => format!("a process of subtask {index} died or failed {ago} ago, and another has taken over"),
        })
    };
    latest.iter().filter_map(notice).collect()
}
