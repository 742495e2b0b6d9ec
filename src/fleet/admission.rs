//! Refuses a member beside live processes that it does not fit. What a crash has left behind is waited out.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::heartbeater::{MemberContext, MemberHandle};
use crate::record::Snapshot;
use crate::state::{Membership, Presence};
use crate::util::time::LogicalTime;
use crate::util::{Error, Result, retry_briefly};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// A fixed index whose snapshots are further apart than this cannot be told from a dead one in any useful time.
const LONGEST_WATCH: Duration = Duration::from_secs(20);

pub(super) async fn check(context: &MemberContext, member_handle: &MemberHandle) -> Result<()> {
    check_members(member_handle).await?;
    check_fixed_indexes(context).await
}

/// Our own heartbeat is stored before the first listing, so of two that join together at least one sees the other.
async fn check_members(member_handle: &MemberHandle) -> Result<()> {
    let me = member_handle.presence();
    let mut seen = LogicalTime::default();
    loop {
        let view = member_handle.view_after(seen).await;
        seen = view.asked;
        let misfits = || view.peers.iter().filter(|peer| !peer.beat.presence.shares_layout_with(&me));
        let came_first = |peer: &Presence| match (peer.membership, me.membership) {
            (Membership::Joining, Membership::Joining) => peer.id < me.id,
            (theirs, _) => theirs != Membership::Joining,
        };
        if let Some(peer) = misfits().find(|peer| peer.has_beaten && came_first(&peer.beat.presence)) {
            return Err(misfit(&me, &peer.beat.presence));
        }
        if misfits().next().is_none() {
            return Ok(());
        }
    }
}

fn misfit(me: &Presence, peer: &Presence) -> Error {
    let advice = "use the same, or stop all members before you change it";
    let host = &peer.host;
    if peer.parallelism == me.parallelism {
        let problem = format!("is {:?}, but the live member on {host:?} has {:?}", me.assigner, peer.assigner);
        return Error::setting("source.assigner", format_args!("{problem}; {advice}"));
    }
    let problem = format!("is {}, but the live member on {host:?} has {}", me.parallelism, peer.parallelism);
    Error::setting("subtask.parallelism", format_args!("{problem}; {advice}"))
}

async fn check_fixed_indexes(context: &MemberContext) -> Result<()> {
    let began = Instant::now();
    let mut first_seen = BTreeMap::new();
    loop {
        let state = retry_briefly(|| context.store.load()).await?;
        let now = context.clock.now();
        let fixed: Vec<_> =
            state.latest.values().filter(|last| last.member.is_none() && last.is_live_at(now)).collect();
        if fixed.is_empty() {
            return Ok(());
        }
        if first_seen.is_empty() {
            tracing::info!("the job's last subtasks had fixed indexes and did not stop; watching whether they live");
        }
        for last in fixed {
            let has_written = *first_seen.entry(last.subtask.index).or_insert(last.id) < last.id;
            if has_written || began.elapsed() > LONGEST_WATCH {
                return Err(beside_fixed(last));
            }
        }
        sleep(LOOK_INTERVAL).await;
    }
}

fn beside_fixed(last: &Snapshot) -> Error {
    let problem = format!("is \"any\", but subtask {} of this job runs with a fixed index", last.subtask.index);
    let advice = "stop all such subtasks first; one that was killed counts as live for three of its snapshots.interval";
    Error::setting("subtask.index", format_args!("{problem}; {advice}"))
}
