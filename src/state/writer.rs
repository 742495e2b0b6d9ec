//! One subtask's numbered, create-only snapshots. Whoever wrote the highest number holds the index.

use super::StateStore;
use super::store::numbered;
use crate::model::{Error, ErrorKind, Progress, Result, Snapshot};

/// A listing that runs beside a write and a pruning still finds one of two.
const KEPT: usize = 2;
const CLAIM_ATTEMPTS: usize = 100;

pub(super) fn folder_of(index: u32) -> String {
    format!("subtasks/{index}")
}

#[derive(Debug)]
pub(crate) struct Writer {
    store: StateStore,
    folder: String,
    /// A number whose write failed is tried again, since a claim could take it and then be outranked.
    next: u64,
}

impl Writer {
    /// Fences every earlier process of the index with a snapshot that keeps the last one's positions.
    pub async fn claim(store: &StateStore, mut claim: Snapshot) -> Result<(Self, Snapshot)> {
        let folder = folder_of(claim.subtask.index);
        for _ in 0..CLAIM_ATTEMPTS {
            if let Some(&id) = store.numbers(&folder).await?.last() {
                let Some(previous) = store.read::<Snapshot>(&numbered(&folder, id)).await? else { continue };
                claim.id = id + 1;
                claim.generation = previous.generation;
                claim.watermark = previous.watermark;
                claim.shards = previous.shards;
                claim.shards.iter_mut().for_each(|entry| entry.owned = None);
            }
            let mut writer = Self { store: store.clone(), folder: folder.clone(), next: claim.id };
            if store.create(&numbered(&folder, claim.id), &claim).await? && writer.confirm().await? {
                return Ok((writer, claim));
            }
        }
        let problem = format!("cannot claim {store}/{folder}: another process keeps writing there; stop it first");
        Err(Error::new(ErrorKind::Store, problem))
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
            // A write of ours whose answer was lost may hold the number.
            match self.store.read::<Snapshot>(&name).await? {
                Some(stored) if stored.writer == snapshot.writer && stored.stopped => return Ok(snapshot),
                Some(stored) if stored.writer == snapshot.writer => self.next += 1,
                Some(_) => return Err(self.replaced()),
                None if self.store.numbers(&self.folder).await?.last() > Some(&snapshot.id) => {
                    return Err(self.replaced());
                }
                None => {
                    return Err(Error::new(ErrorKind::Store, format_args!("{}/{name} is being written", self.store)));
                }
            }
        }
    }

    /// Pruning frees numbers that a frozen process can take, so a write counts only if it is the highest.
    async fn confirm(&mut self) -> Result<bool> {
        let written = self.next;
        self.next += 1;
        let numbers = self.store.numbers(&self.folder).await?;
        // Only a higher number is a takeover. A folder that is gone lists as empty.
        if numbers.last() < Some(&written) {
            let problem = format!("{}/{} does not show what was just written", self.store, self.folder);
            return Err(Error::new(ErrorKind::Store, problem));
        }
        if numbers.last() > Some(&written) {
            return Ok(false);
        }
        if let Err(error) = self.store.prune(&self.folder, &numbers[..numbers.len().saturating_sub(KEPT)]).await {
            tracing::debug!("old snapshots stay for now: {error}");
        }
        Ok(true)
    }

    /// Subtask 0 may take a last snapshot over before its writer has confirmed it.
    async fn is_retired(&self, last: &Snapshot) -> Result<bool> {
        let next = self.store.read::<Snapshot>(&numbered(&self.folder, last.id + 1)).await?;
        Ok(next.is_some_and(|next| next.writer == last.writer))
    }

    fn replaced(&self) -> Error {
        let cause = "a newer process with the same subtask index, or a reset, has taken over";
        let advice = "after a reset start it again, and else give each process its own subtask.index";
        Error::new(ErrorKind::Replaced, format_args!("replaced: {cause} {}/{}; {advice}", self.store, self.folder))
    }

    /// Empties the snapshot of a subtask that the job no longer has, once its positions are stored elsewhere.
    pub async fn retire(store: &StateStore, last: &Snapshot) -> Result<()> {
        let folder = folder_of(last.subtask.index);
        let empty = Snapshot {
            id: last.id + 1,
            // One that did not stop may only be frozen, and must find that it is replaced.
            writer: if last.stopped { last.writer.clone() } else { "retired".into() },
            stopped: true,
            alignment: Progress::Idle,
            shards: Vec::new(),
            ..last.clone()
        };
        if store.create(&numbered(&folder, empty.id), &empty).await? {
            let numbers = store.numbers(&folder).await?;
            store.prune(&folder, &numbers[..numbers.len().saturating_sub(KEPT)]).await?;
        }
        Ok(())
    }
}
