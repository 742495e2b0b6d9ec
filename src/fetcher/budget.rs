//! One byte budget for all that is fetched and not settled.
//!
//! Half is guaranteed to the shards in equal parts. Of the other half a shard may hold as much as it leaves free, so
//! a stuck shard never takes it all. One overdraft lets a record pass that fits nowhere.

use std::sync::Arc;

use slab::Slab;

use crate::model::Watched;

const SMALLEST_OVERDRAFT: usize = 256 << 10;
const LARGE_RECORD: usize = 128 << 10;

#[derive(Debug)]
struct Pool {
    total: usize,
    held: Slab<usize>,
    used: usize,
    /// What the shards hold beyond their guarantees.
    borrowed: usize,
    overdraft: usize,
}

impl Pool {
    fn guarantee(&self) -> usize {
        self.total / 2 / self.held.len().max(1)
    }

    fn room(&self, account: usize) -> usize {
        let (held, guarantee) = (self.held[account], self.guarantee());
        let unborrowed = (self.total / 2).saturating_sub(self.borrowed);
        let may_borrow = unborrowed.saturating_sub(held.saturating_sub(guarantee)) / 2;
        (guarantee.saturating_sub(held) + may_borrow).min(self.total - self.used)
    }

    fn set(&mut self, account: usize, held: usize) {
        let (before, guarantee) = (std::mem::replace(&mut self.held[account], held), self.guarantee());
        self.used = self.used - before + held;
        self.borrowed = self.borrowed - before.saturating_sub(guarantee) + held.saturating_sub(guarantee);
    }

    fn recount(&mut self) {
        self.borrowed = self.held.iter().map(|(_, held)| held.saturating_sub(self.guarantee())).sum();
    }

    /// Between `least` and `most` bytes, and whether they are the overdraft.
    fn grant(&mut self, account: usize, least: usize, most: usize) -> Option<(usize, bool)> {
        let room = self.room(account);
        if room >= least {
            let bytes = most.clamp(least, room);
            self.set(account, self.held[account] + bytes);
            return Some((bytes, false));
        }
        (self.held[account] == 0 && self.overdraft == 0).then(|| {
            self.overdraft = least.max(most.min(SMALLEST_OVERDRAFT));
            (self.overdraft, true)
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Budget(Arc<Watched<Pool>>);

impl Budget {
    pub fn new(total: usize) -> Self {
        Self(Arc::new(Watched::new(Pool { total, held: Slab::new(), used: 0, borrowed: 0, overdraft: 0 })))
    }

    pub fn open(&self) -> Arc<Account> {
        let id = self.0.update(|pool| {
            let id = pool.held.insert(0);
            pool.recount();
            id
        });
        Arc::new(Account { budget: self.clone(), id })
    }

    /// The bytes in use, and the budget.
    pub fn usage(&self) -> (usize, usize) {
        self.0.read(|pool| (pool.used + pool.overdraft, pool.total))
    }
}

/// One shard's part. It lasts as long as its leases.
#[derive(Debug)]
pub(crate) struct Account {
    budget: Budget,
    id: usize,
}

impl Account {
    /// How many records to ask for, with `leased` bytes in hand. Until their cost is known they are taken to be large.
    pub fn affordable(&self, leased: usize, record_cost: usize) -> usize {
        self.budget.0.read(|pool| match (leased + pool.room(self.id)).checked_div(record_cost) {
            Some(records) => records.max(1),
            None => (pool.guarantee() / LARGE_RECORD).max(2),
        })
    }

    pub fn try_lease(self: &Arc<Self>, least: usize, most: usize) -> Option<Lease> {
        self.budget.0.try_take(|pool| pool.grant(self.id, least, most)).map(|grant| self.lease_of(grant))
    }

    pub async fn lease(self: &Arc<Self>, least: usize, most: usize) -> Lease {
        self.lease_of(self.budget.0.until(|pool| pool.grant(self.id, least, most)).await)
    }

    fn lease_of(self: &Arc<Self>, (bytes, is_overdraft): (usize, bool)) -> Lease {
        Lease { account: self.clone(), bytes, is_overdraft }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.0.update(|pool| {
            pool.held.remove(self.id);
            pool.recount();
        });
    }
}

#[derive(Debug)]
pub(crate) struct Lease {
    account: Arc<Account>,
    bytes: usize,
    is_overdraft: bool,
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes what room there is, up to `most` bytes in all.
    pub fn grow(&mut self, most: usize) {
        if !self.is_overdraft && most > self.bytes {
            let grant = self.account.budget.0.try_take(|pool| pool.grant(self.account.id, 0, most - self.bytes));
            self.bytes += grant.map_or(0, |(bytes, _)| bytes);
        }
    }

    pub fn shrink(&mut self, bytes: usize) {
        if bytes < self.bytes {
            let (id, freed) = (self.account.id, self.bytes - bytes);
            self.account.budget.0.update(|pool| match self.is_overdraft {
                // A page that fits after all leaves the overdraft to one that does not.
                true if bytes <= pool.room(id) => {
                    (pool.overdraft, self.is_overdraft) = (0, false);
                    pool.set(id, pool.held[id] + bytes);
                }
                true => pool.overdraft = bytes,
                false => pool.set(id, pool.held[id] - freed),
            });
            self.bytes = bytes;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
