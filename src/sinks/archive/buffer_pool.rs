//! The memory of all open files. When it runs short, the shard that holds most gives some up.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::sink::SessionId;
use crate::sinks::blocks::HUGE_RECORD;
use crate::util::Watched;

#[derive(Debug)]
struct Account<H> {
    holder: H,
    bytes: usize,
    /// Its files are being packed or stored.
    is_leaving: bool,
}

/// What a shard must do before it may add records.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Advice<Id, H> {
    GoOn,
    FreeMemory(Id, H),
}

/// Invariant: nothing is admitted while `used` is above `limit`. So it passes the limit by at most one slice.
#[derive(Debug)]
pub(super) struct Accounts<Id, H> {
    limit: usize,
    used: usize,
    by_id: BTreeMap<Id, Account<H>>,
}

impl<Id: Copy + Ord, H: Clone> Accounts<Id, H> {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, by_id: BTreeMap::new() }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn open(&mut self, id: Id, holder: H) {
        self.by_id.insert(id, Account { holder, bytes: 0, is_leaving: false });
    }

    pub fn close(&mut self, id: Id) {
        self.used -= self.by_id.remove(&id).map_or(0, |account| account.bytes);
    }

    pub fn set(&mut self, id: Id, bytes: usize) {
        if let Some(account) = self.by_id.get_mut(&id) {
            self.used = self.used - std::mem::replace(&mut account.bytes, bytes) + bytes;
        }
    }

    pub fn set_leaving(&mut self, id: Id, is_leaving: bool) {
        if let Some(account) = self.by_id.get_mut(&id) {
            account.is_leaving = is_leaving;
        }
    }

    /// Reserves `bytes`, or names a shard that must free memory first. None means to wait for those that are doing so.
    ///
    /// Freeing begins at three quarters of the limit, so that the other shards go on meanwhile.
    pub fn admit(&mut self, bytes: usize) -> Option<Advice<Id, H>> {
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

pub(super) type BufferPool<H> = Arc<Watched<Accounts<SessionId, H>>>;

/// Undoes a step of [`Accounts::admit`] when it is dropped, also if a call is cancelled.
pub(super) enum BufferPermit<H: Clone> {
    Reserved(BufferPool<H>, usize),
    Freeing(BufferPool<H>, SessionId),
}

impl<H: Clone> Drop for BufferPermit<H> {
    fn drop(&mut self) {
        match self {
            Self::Reserved(pool, bytes) => pool.update(|accounts| accounts.release(*bytes)),
            Self::Freeing(pool, id) => pool.update(|accounts| accounts.set_leaving(*id, false)),
        }
    }
}
