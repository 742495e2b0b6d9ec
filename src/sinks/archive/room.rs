//! The memory of all open files. When it runs short, the shard that holds most gives some up.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::body::HUGE_RECORD;
use crate::util::Watched;
use crate::util::time::LogicalTime;

#[derive(Debug)]
struct Account<H> {
    holder: H,
    bytes: usize,
    /// Its files are being packed or stored.
    is_leaving: bool,
}

/// What a shard must do before it may add records.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Advice<H> {
    GoOn,
    FreeMemory(LogicalTime, H),
}

/// Invariant: nothing is admitted while `used` is above `limit`. So it passes the limit by at most one slice.
#[derive(Debug)]
pub(super) struct Accounts<H> {
    limit: usize,
    used: usize,
    by_id: BTreeMap<LogicalTime, Account<H>>,
}

impl<H: Clone> Accounts<H> {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, by_id: BTreeMap::new() }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn open(&mut self, id: LogicalTime, holder: H) {
        self.by_id.insert(id, Account { holder, bytes: 0, is_leaving: false });
    }

    pub fn close(&mut self, id: LogicalTime) {
        self.used -= self.by_id.remove(&id).map_or(0, |account| account.bytes);
    }

    pub fn set(&mut self, id: LogicalTime, bytes: usize) {
        if let Some(account) = self.by_id.get_mut(&id) {
            self.used = self.used - std::mem::replace(&mut account.bytes, bytes) + bytes;
        }
    }

    pub fn set_leaving(&mut self, id: LogicalTime, is_leaving: bool) {
        if let Some(account) = self.by_id.get_mut(&id) {
            account.is_leaving = is_leaving;
        }
    }

    /// Reserves `bytes`, or names a shard to relieve first. None means to wait for those that are being relieved.
    ///
    /// Relief begins at three quarters of the limit, so that the other shards go on meanwhile.
    pub fn admit(&mut self, bytes: usize) -> Option<Advice<H>> {
        // Encoding a huge record takes most of the room by itself.
        let limit = if bytes > HUGE_RECORD { self.limit / 8 } else { self.limit };
        let is_short = |bytes: usize| bytes > limit / 4 * 3;
        let staying = || self.by_id.iter().filter(|(_, account)| !account.is_leaving);
        if is_short(self.used) && is_short(staying().map(|(_, account)| account.bytes).sum()) {
            let (id, holder) = staying()
                .max_by_key(|(_, account)| account.bytes)
                .map(|(id, account)| (*id, account.holder.clone()))?;
            self.set_leaving(id, true);
            return Some(Advice::FreeMemory(id, holder));
        }
        (self.used <= limit).then(|| {
            self.used += bytes;
            Advice::GoOn
        })
    }

    /// Gives back what `admit` has reserved.
    pub fn release(&mut self, bytes: usize) {
        self.used -= bytes;
    }
}

pub(super) type BufferPool<H> = Arc<Watched<Accounts<H>>>;

/// Undoes a step of [`Accounts::admit`] when it is dropped, also if a call is cancelled.
pub(super) enum BufferPermit<H: Clone> {
    Reserved(BufferPool<H>, usize),
    Freeing(BufferPool<H>, LogicalTime),
}

impl<H: Clone> Drop for BufferPermit<H> {
    fn drop(&mut self) {
        match self {
            Self::Reserved(room, bytes) => room.update(|accounts| accounts.release(*bytes)),
            Self::Freeing(room, id) => room.update(|accounts| accounts.set_leaving(*id, false)),
        }
    }
}
