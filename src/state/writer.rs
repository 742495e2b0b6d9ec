//! One index's snapshots, and how a process that should no longer write them is fenced.
//!
//! 1. Snapshots are numbered, and the store creates a name only once. Whoever wrote the highest holds the index.
//! 2. A process *claims* an index by writing the next number, with the positions of the snapshot before it.
//! 3. The earlier process finds its next number taken by another `writer`, and ends as replaced.
//! 4. Old numbers are pruned, so a process that was frozen for long can find its next number free again. Hence every
//!    write is *confirmed* by a listing, and counts only if it is the highest.
//! 5. A write whose answer was lost is tried again under the same number, and recognised by its `writer`.
//! 6. A claim fences an index, not a shard. To take a shard from a silent peer with another parallelism, a subtask
//!    *fences* it: it writes a stopped snapshot under the number after the one that it saw. If the peer is alive and was
//!    faster, that write fails or is outranked. If not, the peer meets step 3 when it wakes.
//!
//! No step trusts a clock. Clocks only decide when a fence is worth trying.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::StateStore;
use super::job_state::{EndNotice, NoticeId};
use super::names::{notice_name, numbered, snapshot_folder};
use crate::record::{Progress, Snapshot};
use crate::util::{Error, ErrorKind, Result};

/// A listing that runs beside a write and a pruning still finds one of two.
const KEPT: usize = 2;
const CLAIM_ATTEMPTS: usize = 100;

const PARALLEL_DELETES: usize = 16;

/// Holds an index until a write finds that it is replaced. Only a confirmed snapshot is reported as stored.
#[derive(Debug)]
pub(crate) struct Writer {
    store: StateStore,
    folder: String,
    /// A number whose write failed is tried again, since a claim could take it and then be outranked.
    next: u64,
}

/// What a claim does where a member of a fleet has the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Members {
    /// It is refused while any member is alive.
    Spare,
    Replace,
}

impl Writer {
    /// Step 2. It tries until it wins, so the newest process of an index always takes over.
    pub async fn claim(store: &StateStore, claim: Snapshot, members: Members) -> Result<(Self, Snapshot)> {
        let folder = snapshot_folder(claim.subtask.index);
        for _ in 0..CLAIM_ATTEMPTS {
            let previous = match store.end_numbers(&folder).await?.last() {
                None => None,
                Some(&id) => match store.read::<Snapshot>(&numbered(&folder, id)).await? {
                    None => continue,
                    previous => previous,
                },
            };
            if members == Members::Spare && previous.as_ref().is_some_and(|previous| previous.member.is_some()) {
                store.refuse_live_members().await?;
            }
            if let Some(won) = Self::claim_after(store, claim.clone(), previous.as_ref()).await? {
                return Ok(won);
            }
        }
        let problem = format!("cannot claim {store}/{folder}: another process keeps writing there; stop it first");
        Err(Error::new(ErrorKind::Store, problem))
    }

    /// Step 2, tried once. It loses if anybody has written since `previous`, so two members never evict each other.
    pub async fn claim_after(
        store: &StateStore,
        mut claim: Snapshot,
        previous: Option<&Snapshot>,
    ) -> Result<Option<(Self, Snapshot)>> {
        if let Some(previous) = previous {
            claim.id = previous.id + 1;
            claim.generation = previous.generation;
            claim.watermark = previous.watermark;
            claim.abandoned_at = if previous.stopped { previous.abandoned_at } else { Some(claim.time) };
            // An earlier try of this very claim may have landed.
            let has_died = !previous.stopped && !previous.writer.starts_with(&claim.writer);
            claim.deaths = if has_died {
                previous.deaths_with_own(claim.time)
            } else {
                previous.recent_deaths(claim.time).cloned().collect()
            };
            claim.shards = previous.shards.clone();
            for entry in &mut claim.shards {
                entry.owned = None;
            }
        }
        // Each claim has its own `writer`. An earlier try may have landed, and a peer may have deferred to that one,
        // fenced it and taken its shards. Under the same name, this one would believe that the peer still defers.
        claim.writer = format!("{}-{}", claim.writer, claim.id);
        let folder = snapshot_folder(claim.subtask.index);
        let name = numbered(&folder, claim.id);
        let mut writer = Self { store: store.clone(), folder, next: claim.id };
        let is_won = store.create(&name, &claim).await? && writer.confirm().await?;
        Ok(is_won.then_some((writer, claim)))
    }

    /// Stores the snapshot under the next number, and gives it back with that number.
    pub async fn save(&mut self, mut snapshot: Snapshot) -> Result<Snapshot> {
        loop {
            snapshot.id = self.next;
            let name = numbered(&self.folder, snapshot.id);
            if self.store.create(&name, &snapshot).await? {
                let counts = self.confirm().await? || (snapshot.stopped && self.is_retired(&snapshot).await?);
                return if counts { Ok(snapshot) } else { Err(self.replaced()) };
            }
            // Steps 3 and 5.
            match self.store.read::<Snapshot>(&name).await? {
                Some(stored) if stored.writer == snapshot.writer && stored.stopped => return Ok(snapshot),
                Some(stored) if stored.writer == snapshot.writer => self.next += 1,
                // Only a process that has written higher numbers prunes this one.
                Some(_) | None => return Err(self.replaced()),
            }
        }
    }

    /// Step 4.
    async fn confirm(&mut self) -> Result<bool> {
        let written = self.next;
        self.next += 1;
        let numbers = self.store.end_numbers(&self.folder).await?;
        // Only a higher number is a takeover. A folder that is gone lists as empty.
        if numbers.last() < Some(&written) {
            let problem = format!("{}/{} does not show what was just written", self.store, self.folder);
            return Err(Error::new(ErrorKind::Store, problem));
        }
        if numbers.last() > Some(&written) {
            return Ok(false);
        }
        self.store.prune_snapshots(&self.folder, &numbers).await;
        Ok(true)
    }

    /// Subtask 0 may take a last snapshot over before its writer has confirmed it.
    async fn is_retired(&self, last: &Snapshot) -> Result<bool> {
        let next = self.store.read::<Snapshot>(&numbered(&self.folder, last.id + 1)).await?;
        Ok(next.is_some_and(|next| next.writer == last.writer))
    }

    fn replaced(&self) -> Error {
        let cause =
            "a newer process with the same subtask index, a peer that found this one silent, or a reset has taken over";
        let advice = "start it again, and if this recurs give each process its own subtask.index";
        Error::new(ErrorKind::Replaced, format_args!("replaced: {cause} {}/{}; {advice}", self.store, self.folder))
    }
}

impl StateStore {
    /// Whether the highest snapshot of `index` is `writer`'s. `stored_id` is that of one which `writer` has stored.
    pub(crate) async fn is_held_by(&self, index: u32, writer: &str, stored_id: u64) -> Result<bool> {
        let folder = snapshot_folder(index);
        if self.end_numbers(&folder).await?.last() == Some(&stored_id) {
            return Ok(true);
        }
        match self.read_highest::<Snapshot>(&folder).await? {
            Some((_, highest)) => Ok(highest.writer == writer),
            None => Err(Error::new(ErrorKind::Store, format_args!("{self}/{folder} has no snapshot any more"))),
        }
    }

    /// Step 6. Whether it held shows in the next load, as a stopped snapshot.
    pub(crate) async fn fence(&self, last: &Snapshot, now: i64) -> Result<()> {
        let mut stopped = successor(last, now);
        for entry in &mut stopped.shards {
            entry.owned = None;
        }
        self.supersede(&stopped).await
    }

    /// Empties the snapshot of a subtask that the job no longer has, once its positions are stored elsewhere.
    pub(crate) async fn retire(&self, last: &Snapshot, now: i64) -> Result<()> {
        self.supersede(&Snapshot { shards: Vec::new(), ..successor(last, now) }).await
    }

    async fn supersede(&self, snapshot: &Snapshot) -> Result<()> {
        let folder = snapshot_folder(snapshot.subtask.index);
        if self.create(&numbered(&folder, snapshot.id), snapshot).await? {
            let numbers = self.end_numbers(&folder).await?;
            self.prune_snapshots(&folder, &numbers).await;
        }
        Ok(())
    }

    /// Deletes a few of the oldest, so that a pile of them holds up no snapshot. What stays goes with a later one.
    async fn prune_snapshots(&self, folder: &str, numbers: &[u64]) {
        let old = numbers[..numbers.len().saturating_sub(KEPT)].iter().take(PARALLEL_DELETES);
        let names: Vec<_> = old.map(|number| numbered(folder, *number)).collect();
        join_all(names.iter().map(|name| self.delete(name))).await;
    }

    pub(crate) async fn announce_ends(&self, id: NoticeId, notice: &EndNotice) -> Result<()> {
        self.create_own(&notice_name(id), notice).await
    }

    /// Deletes notices whose ends are in a confirmed snapshot. One that stays does no harm, and goes after a later load.
    pub(crate) async fn delete_notices(&self, ids: Vec<NoticeId>) {
        let delete = |id| async move {
            if let Err(error) = self.delete(&notice_name(id)).await {
                tracing::debug!("a notice of ended shards stays for now: {error}");
            }
        };
        stream::iter(ids).for_each_concurrent(PARALLEL_DELETES, delete).await;
    }
}

/// A stopped snapshot under the number after `last`.
fn successor(last: &Snapshot, now: i64) -> Snapshot {
    // A writer that did not stop may only be frozen, and must find that it is replaced.
    let writer = if last.stopped { last.writer.clone() } else { "retired".into() };
    let abandoned_at = if last.stopped { last.abandoned_at } else { Some(now) };
    Snapshot { id: last.id + 1, writer, abandoned_at, stopped: true, alignment: Progress::Idle, ..last.clone() }
}
