//! The byte budget as tasks use it: they wait for a lease, and it goes back when it is dropped.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::expander::Turn;
use crate::model::Watched;
use crate::rules::{AccountId, Budget, Grant, Memory};

/// What reads may keep, beside the budget, of records that did not fit yet.
const LEFTOVER_BYTES: usize = 12 << 20;

#[derive(Clone, Debug)]
pub(crate) struct SharedBudget {
    budget: Arc<Watched<Budget>>,
    leftovers: Arc<Semaphore>,
    /// For records that expand to much. It has one permit.
    pub(super) turns: Arc<Semaphore>,
}

impl SharedBudget {
    pub fn new(total: usize) -> Self {
        Self {
            budget: Arc::new(Watched::new(Budget::new(total))),
            leftovers: Arc::new(Semaphore::new(LEFTOVER_BYTES)),
            turns: Arc::new(Semaphore::new(1)),
        }
    }

    pub fn used(&self) -> usize {
        self.budget.read(Budget::used)
    }

    pub fn total(&self) -> usize {
        self.budget.read(Budget::total)
    }

    pub(super) fn stretch(&self, is_needed: bool) {
        self.budget.update(|budget| budget.stretch(is_needed));
    }

    pub(super) fn open(&self) -> Arc<Account> {
        Arc::new(Account { id: self.budget.update(Budget::open), budget: self.budget.clone() })
    }

    /// Leave to keep `bytes` that were read and do not fit yet. Without it they are read again instead.
    pub(super) fn permit_leftover(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.leftovers.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}

/// One shard's part. It lasts as long as its leases.
#[derive(Debug)]
pub(super) struct Account {
    budget: Arc<Watched<Budget>>,
    id: AccountId,
}

impl Account {
    pub fn try_lease(self: &Arc<Self>, least: usize, most: usize) -> Option<Lease> {
        let grant = self.budget.update_quietly(|budget| budget.grant(self.id, least, most))?;
        Some(Lease { account: self.clone(), grant, turn: None })
    }

    pub async fn lease(self: Arc<Self>, least: usize, most: usize) -> Lease {
        let grant = self.budget.until(|budget| budget.grant(self.id, least, most)).await;
        Lease { account: self, grant, turn: None }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.update(|budget| budget.close(self.id));
    }
}

#[derive(Debug)]
pub(super) struct Lease {
    account: Arc<Account>,
    grant: Grant,
    pub turn: Option<Turn>,
}

impl Lease {
    /// Takes what room there is, up to `most` bytes in all.
    pub fn grow(&mut self, most: usize) {
        if most > self.bytes() {
            self.account.budget.update_quietly(|budget| budget.grow(&mut self.grant, most));
        }
    }

    pub fn affordable(&self, record_cost: Option<usize>) -> usize {
        self.account.budget.read(|budget| budget.affordable(&self.grant, record_cost))
    }
}

impl Memory for Lease {
    fn bytes(&self) -> usize {
        self.grant.bytes()
    }

    fn shrink(&mut self, bytes: usize) {
        if bytes < self.bytes() {
            self.account.budget.update(|budget| budget.shrink(&mut self.grant, bytes));
        }
    }

    fn split_off(&mut self, bytes: usize) -> Self {
        Self { account: self.account.clone(), grant: self.grant.split_off(bytes), turn: self.turn.clone() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
