//! The heartbeats of a fleet's members. A name says whose heartbeat it is and how new, so one listing shows who is alive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::StateStore;
use super::failure_detector::{FailureDetector, HeartbeatNumber};
use super::heartbeat::{Heartbeat, Membership};
use super::series::Naming;
use crate::util::{Error, ErrorKind, Result, time};

const MEMBERS: &str = "members";
const ID_DIGITS: usize = 12;
const REVISION_DIGITS: usize = 8;
const COUNT_DIGITS: usize = 12;
/// A listing that runs beside a heartbeat and a pruning still finds one of two.
const KEPT: usize = 2;
const ATTEMPTS: usize = 5;
const PARALLEL_DELETES: usize = 16;
/// How often a process that is no member looks whether the members' heartbeats go on.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) fn new_member_id() -> String {
    format!("{:0ID_DIGITS$x}", fastrand::u64(..1 << (4 * ID_DIGITS)))
}

fn beat_name(id: &str, HeartbeatNumber { revision, count }: HeartbeatNumber) -> String {
    format!("{MEMBERS}/{id}{revision:0REVISION_DIGITS$x}{count:0COUNT_DIGITS$x}.json")
}

fn parse_beat_name(name: &str) -> Option<(&str, HeartbeatNumber)> {
    let stem = name.strip_prefix(MEMBERS)?.strip_prefix('/')?.strip_suffix(".json")?;
    let (id, number) = stem.split_at_checked(ID_DIGITS)?;
    let (revision, count) =
        number.split_at_checked(REVISION_DIGITS).filter(|(_, count)| count.len() == COUNT_DIGITS)?;
    Some((
        id,
        HeartbeatNumber {
            revision: u32::from_str_radix(revision, 16).ok()?,
            count: u64::from_str_radix(count, 16).ok()?,
        },
    ))
}

/// Each member's heartbeats, as a series. The revision and the count together are its number.
const HEARTBEATS: Naming = Naming {
    split: |name| {
        let (member, digits) = name.strip_suffix(".json")?.split_at_checked(MEMBERS.len() + 1 + ID_DIGITS)?;
        Some((member, u128::from_str_radix(digits, 16).ok()?))
    },
    join: |member, number| format!("{member}{number:0width$x}", width = REVISION_DIGITS + COUNT_DIGITS),
};

/// Lists the members again and again, and keeps a [`FailureDetector`] of them.
#[derive(Debug)]
pub(crate) struct HeartbeatReader {
    store: StateStore,
    pub detector: FailureDetector,
    /// The heartbeats of each member in the last listing, oldest first. Of very many, some are left out.
    listed: BTreeMap<String, Vec<HeartbeatNumber>>,
}

impl HeartbeatReader {
    pub fn new(store: &StateStore) -> Self {
        Self { store: store.clone(), detector: FailureDetector::default(), listed: BTreeMap::new() }
    }

    pub async fn take(&mut self) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let asked = time::now();
            self.list().await?;
            let highest = self.listed.iter().filter_map(|(id, numbers)| Some(self.read(id, *numbers.last()?)));
            // A heartbeat that was pruned before it was read means a newer one, or a member that has left.
            if let Some(heartbeats) = try_join_all(highest).await?.into_iter().collect() {
                self.detector.observe(heartbeats, asked, time::now());
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Store, format_args!("{}/{MEMBERS} lists objects that cannot be read", self.store)))
    }

    async fn list(&mut self) -> Result<()> {
        let names = self.store.list_ends(MEMBERS, HEARTBEATS).await?;
        self.listed.clear();
        for (id, number) in names.iter().filter_map(|name| parse_beat_name(name)) {
            self.listed.entry(id.into()).or_default().push(number);
        }
        Ok(())
    }

    async fn read(&self, id: &str, number: HeartbeatNumber) -> Result<Option<(HeartbeatNumber, Arc<Heartbeat>)>> {
        let beat = match self.detector.get(id).filter(|known| known.number.revision == number.revision) {
            Some(known) => Some(known.beat.clone()),
            None => self.store.read(&beat_name(id, number)).await?.map(Arc::new),
        };
        Ok(beat.map(|beat| (number, beat)))
    }

    /// The names of the old heartbeats of `own_id`, and of the heartbeats of the dead.
    pub fn outdated_heartbeats(&self, own_id: Option<&str>) -> Vec<String> {
        let mut names = Vec::new();
        for (id, numbers) in &self.listed {
            let is_dead = self.detector.is_dead(id);
            let kept = if Some(id.as_str()) == own_id {
                KEPT
            } else if is_dead && numbers.len() > PARALLEL_DELETES {
                // Its newest goes last, or an older one would take its place and look like a member.
                1
            } else if is_dead {
                0
            } else {
                continue;
            };
            names.extend(numbers[..numbers.len().saturating_sub(kept)].iter().map(|number| beat_name(id, *number)));
        }
        names
    }

    /// Deletes all heartbeats of a member that has stopped, so that nobody waits for it.
    pub async fn deregister(&mut self, id: &str) -> Result<()> {
        self.list().await?;
        let names = self.listed.get(id).into_iter().flatten().map(|number| beat_name(id, *number));
        self.store.delete_heartbeats(names.collect()).await
    }
}

impl StateStore {
    /// It stops at the first failure.
    pub(crate) async fn delete_heartbeats(&self, names: Vec<String>) -> Result<()> {
        let deletes = stream::iter(names).map(|name| async move { self.delete(&name).await });
        deletes.buffered(PARALLEL_DELETES).try_collect().await
    }

    pub(crate) async fn store_beat(&self, number: HeartbeatNumber, beat: &Heartbeat) -> Result<()> {
        self.create_own(&beat_name(&beat.presence.id, number), beat).await
    }

    /// The last heartbeat of each member that has not left, whether or not it is alive.
    pub(crate) async fn last_heartbeats(&self) -> Result<Vec<Arc<Heartbeat>>> {
        let mut heartbeat_reader = HeartbeatReader::new(self);
        heartbeat_reader.take().await?;
        Ok(heartbeat_reader.detector.live().map(|peer| peer.beat.clone()).collect())
    }

    /// For a process with a fixed index. It watches until each member has beaten, left or died.
    pub(crate) async fn refuse_live_members(&self) -> Result<()> {
        let mut heartbeat_reader = HeartbeatReader::new(self);
        loop {
            heartbeat_reader.take().await?;
            let admitted =
                || heartbeat_reader.detector.live().filter(|seen| seen.beat.presence.membership != Membership::Joining);
            if let Some(live) = admitted().find(|seen| seen.has_beaten) {
                let parallelism = live.beat.presence.parallelism;
                let problem = format!("is a fixed index, but a fleet runs this job, on {:?}", live.beat.presence.host);
                let advice =
                    format!("join it with \"any\" and subtask.parallelism = {parallelism}, or stop all members first");
                return Err(Error::setting("subtask.index", format_args!("{problem}; {advice}")));
            }
            if admitted().next().is_none() {
                // Heartbeats that stay cost the next start one more wait, and a lasting failure is reported by the store.
                self.delete_heartbeats(heartbeat_reader.outdated_heartbeats(None)).await.ok();
                return Ok(());
            }
            sleep(LOOK_INTERVAL).await;
        }
    }
}
