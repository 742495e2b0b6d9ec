//! The byte budget as tasks use it: they wait for a reservation, and it goes back when it is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::budget::{AccountId, Allocation, Budget};

/// What reads may keep, beside the budget, of records that did not fit yet.
const LEFTOVER_BYTES: usize = 12 << 20;

/// The right to decode a record that expands to much. Only one exists.
pub(crate) type DecodePermit = Arc<OwnedSemaphorePermit>;

/// A page's part of the byte budget, which goes back when it is dropped.
pub(crate) trait Memory {
    fn bytes(&self) -> usize;
    fn shrink(&mut self, bytes: usize);
    fn split_off(&mut self, bytes: usize) -> Self;
}

/// The budget and the shards that wait for it. Only a shard that has been served is woken, since hundreds may wait.
#[derive(Debug)]
struct PoolState {
    budget: Budget,
    /// By their tickets, which rise.
    waiters: BTreeMap<u64, Waiter>,
}

#[derive(Debug)]
struct Waiter {
    account: AccountId,
    least: usize,
    most: usize,
    grant: Option<Allocation>,
    served: Arc<Notify>,
}

impl PoolState {
    /// For a change that may make room.
    fn update<R>(&mut self, change: impl FnOnce(&mut Budget) -> R) -> R {
        let result = change(&mut self.budget);
        for waiter in self.waiters.values_mut() {
            waiter.try_serve(&mut self.budget);
        }
        result
    }

    /// Gives the waiter's ticket.
    fn enqueue(&mut self, mut waiter: Waiter) -> u64 {
        waiter.try_serve(&mut self.budget);
        let ticket = self.waiters.last_key_value().map_or(0, |(last, _)| last + 1);
        self.waiters.insert(ticket, waiter);
        ticket
    }
}

impl Waiter {
    fn try_serve(&mut self, budget: &mut Budget) {
        if self.grant.is_none()
            && let Some(grant) = budget.grant(self.account, self.least, self.most)
        {
            self.grant = Some(grant);
            self.served.notify_one();
        }
    }
}

/// A place among the waiters. If the wait is cancelled, what was granted meanwhile goes back.
struct QueuedWait {
    account: Arc<Account>,
    /// None once it has been left, since another waiter may then get the same.
    ticket: Option<u64>,
}

impl QueuedWait {
    fn leave(&mut self) -> Option<Reservation> {
        let ticket = self.ticket.take()?;
        let waiter = self.account.state.lock().waiters.remove(&ticket)?;
        Some(Reservation { account: self.account.clone(), grant: waiter.grant?, turn: None })
    }
}

impl Drop for QueuedWait {
    fn drop(&mut self) {
        self.leave();
    }
}

#[derive(Clone, Debug)]
pub(crate) struct MemoryPool {
    state: Arc<Mutex<PoolState>>,
    leftovers: Arc<Semaphore>,
    /// For records that expand to much. It has one permit.
    pub(crate) turns: Arc<Semaphore>,
}

impl MemoryPool {
    pub fn new(total: usize) -> Self {
        Self {
            state: Arc::new(Mutex::new(PoolState { budget: Budget::new(total), waiters: BTreeMap::new() })),
            leftovers: Arc::new(Semaphore::new(LEFTOVER_BYTES)),
            turns: Arc::new(Semaphore::new(1)),
        }
    }

    pub fn used(&self) -> usize {
        self.state.lock().budget.used()
    }

    pub fn total(&self) -> usize {
        self.state.lock().budget.total()
    }

    pub(crate) fn stretch(&self, is_needed: bool) {
        self.state.lock().update(|budget| budget.stretch(is_needed));
    }

    pub(crate) fn open(&self) -> Arc<Account> {
        let id = self.state.lock().update(Budget::open);
        Arc::new(Account { id, state: self.state.clone() })
    }

    /// Reserves memory for fetched records that do not fit the pool yet. Without it they are read again later.
    pub(crate) fn permit_leftover(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.leftovers.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}

/// One shard's part. It lasts as long as its reservations.
#[derive(Debug)]
pub(crate) struct Account {
    state: Arc<Mutex<PoolState>>,
    id: AccountId,
}

impl Account {
    pub fn try_reserve(self: &Arc<Self>, least: usize, most: usize) -> Option<Reservation> {
        let grant = self.state.lock().budget.grant(self.id, least, most)?;
        Some(Reservation { account: self.clone(), grant, turn: None })
    }

    pub async fn reserve(self: Arc<Self>, least: usize, most: usize) -> Reservation {
        let served = Arc::new(Notify::new());
        let waiter = Waiter { account: self.id, least, most, grant: None, served: served.clone() };
        let ticket = self.state.lock().enqueue(waiter);
        let mut queued = QueuedWait { account: self, ticket: Some(ticket) };
        served.notified().await;
        queued.leave().expect("a waiter is woken only with a grant")
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.state.lock().update(|budget| budget.close(self.id));
    }
}

#[derive(Debug)]
pub(crate) struct Reservation {
    account: Arc<Account>,
    grant: Allocation,
    pub turn: Option<DecodePermit>,
}

impl Reservation {
    /// Takes what room there is, up to `most` bytes in all.
    pub fn grow(&mut self, most: usize) {
        if most > self.bytes() {
            self.account.state.lock().budget.grow(&mut self.grant, most);
        }
    }

    pub fn affordable(&self, record_cost: Option<usize>) -> usize {
        self.account.state.lock().budget.affordable(&self.grant, record_cost)
    }
}

impl Memory for Reservation {
    fn bytes(&self) -> usize {
        self.grant.bytes()
    }

    fn shrink(&mut self, bytes: usize) {
        if bytes < self.bytes() {
            self.account.state.lock().update(|budget| budget.shrink(&mut self.grant, bytes));
        }
    }

    fn split_off(&mut self, bytes: usize) -> Self {
        Self { account: self.account.clone(), grant: self.grant.split_off(bytes), turn: self.turn.clone() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::task::{Context, Wake, Waker};

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn freed_room_wakes_only_the_shard_that_gets_it_and_a_cancelled_wait_keeps_nothing() {
        let budget = MemoryPool::new(64 << 20);
        let accounts: Vec<_> = (0..100).map(|_| budget.open()).collect();
        let mut reservations: Vec<_> =
            accounts.iter().filter_map(|account| account.try_reserve(1, usize::MAX)).collect();
        let wakes = Arc::<Wakes>::default();
        let waker = Waker::from(wakes.clone());
        let mut context = Context::from_waker(&waker);
        let mut waits: Vec<_> = accounts.iter().map(|account| Box::pin(account.clone().reserve(1000, 1000))).collect();
        assert!(waits.iter_mut().all(|wait| wait.as_mut().poll(&mut context).is_pending()));

        reservations.pop();
        assert_eq!(wakes.0.load(Relaxed), 1);
        assert!(waits[99].as_mut().poll(&mut context).is_ready());

        reservations.clear();
        assert_eq!(budget.used(), 99 * 1000);
        waits.clear();
        assert_eq!(budget.used(), 0);
    }
}
