//! One byte budget for all that a process has fetched and still holds.
//!
//! Half is guaranteed to the shards in equal parts. A shard that needs more borrows from the other half, but never more
//! than it leaves to others. With 256 MiB and 4 shards each is sure of 32 MiB, and a busy one can borrow 64 MiB more.

use std::collections::BTreeMap;

use slab::Slab;

const SMALLEST_OVERDRAFT: usize = 256 << 10;
/// What all overdrafts but the largest may take together.
const FURTHER_OVERDRAFTS: usize = 32 << 20;
const LARGE_RECORD: usize = 128 << 10;
/// A shard that is nearly full waits for this much room, or for a quarter of its guarantee if that is less.
const WORTH_READING: usize = 256 << 10;
/// What a busy shard's connection and task take. The memory beside the budget covers that for only so many shards.
const SHARD_OVERHEAD: usize = 128 << 10;
const SHARDS_BESIDE_BUDGET: usize = 128;
const FIRST_STRETCH: usize = 256 << 10;
const LONGEST_STRETCH: usize = 16 << 20;

/// One shard's part of the budget.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AccountId(usize);

/// Bytes that an account holds until they are shrunk away.
#[derive(Debug)]
pub(crate) struct Allocation {
    account: AccountId,
    bytes: usize,
    is_overdraft: bool,
}

impl Allocation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { bytes, ..*self }
    }
}

/// Invariant: the grants add up to at most the total, plus the *overdrafts* of records that fit nowhere, one for each
/// shard. A shard that never gives anything back cannot take another's guarantee.
#[derive(Debug)]
pub(crate) struct Budget {
    total: usize,
    held: Slab<usize>,
    used: usize,
    /// What the shards hold beyond their guarantees.
    borrowed: usize,
    /// How many accounts hold anything.
    holders: usize,
    /// By account.
    overdrafts: BTreeMap<usize, usize>,
    /// The part of `total` that is not in the settings.
    stretch: usize,
}

impl Budget {
    pub fn new(total: usize) -> Self {
        Self { total, held: Slab::new(), used: 0, borrowed: 0, holders: 0, overdrafts: BTreeMap::new(), stretch: 0 }
    }

    pub fn total(&self) -> usize {
        self.total - self.stretch
    }

    /// Adds more room with each call, or takes it all back. Records of bad keys can fill the budget, and only a healthy
    /// one behind them shows that the sink works.
    pub fn stretch(&mut self, is_needed: bool) {
        let stretch = if is_needed { (4 * self.stretch).clamp(FIRST_STRETCH, LONGEST_STRETCH) } else { 0 };
        let configured = self.total();
        self.total = configured.saturating_add(stretch);
        self.stretch = self.total - configured;
        self.recount_borrowed();
    }

    pub fn used(&self) -> usize {
        self.used + self.overdrafts.values().sum::<usize>()
    }

    pub fn open(&mut self) -> AccountId {
        let account = AccountId(self.held.insert(0));
        self.recount_borrowed();
        account
    }

    /// The account's grants must all be shrunk to nothing.
    pub fn close(&mut self, account: AccountId) {
        self.held.remove(account.0);
        self.recount_borrowed();
    }

    fn recount_borrowed(&mut self) {
        let guarantee = self.guarantee();
        self.borrowed = self.held.iter().map(|(_, held)| held.saturating_sub(guarantee)).sum();
    }

    /// What is left for records once the shards themselves are paid for.
    fn usable(&self) -> usize {
        let overhead = self.held.len().saturating_sub(SHARDS_BESIDE_BUDGET) * SHARD_OVERHEAD;
        self.total - overhead.min(self.total() / 2)
    }

    fn guarantee(&self) -> usize {
        self.usable() / 2 / self.held.len().max(1)
    }

    fn room(&self, account: AccountId) -> usize {
        self.room_among(account, 1)
    }

    /// The room of `account` if so many shards, it among them, borrow at once.
    fn room_among(&self, account: AccountId, borrowers: usize) -> usize {
        let held = self.held[account.0];
        let guarantee = self.guarantee();
        let unborrowed = (self.usable() / 2).saturating_sub(self.borrowed);
        let may_borrow = unborrowed.saturating_sub(held.saturating_sub(guarantee)) / 2 / borrowers;
        (guarantee.saturating_sub(held) + may_borrow).min(self.usable().saturating_sub(self.used))
    }

    fn set_held(&mut self, account: AccountId, held: usize) {
        let before = std::mem::replace(&mut self.held[account.0], held);
        let guarantee = self.guarantee();
        self.used = self.used - before + held;
        self.holders = self.holders - usize::from(before > 0) + usize::from(held > 0);
        self.borrowed = self.borrowed - before.saturating_sub(guarantee) + held.saturating_sub(guarantee);
    }

    /// From `least` to `most` bytes, if there is room or the overdraft is free.
    pub fn grant(&mut self, account: AccountId, least: usize, most: usize) -> Option<Allocation> {
        let room = self.room(account);
        let held = self.held[account.0];
        // If a full shard took each scrap that it frees, its pages would shrink to single records and never grow again.
        let worth_reading = WORTH_READING.min(self.guarantee() / 4);
        if least > 0 && room < worth_reading && held + worth_reading > self.guarantee() {
            return None;
        }
        if room >= least {
            let bytes = most.clamp(least, room);
            self.set_held(account, held + bytes);
            return Some(Allocation { account, bytes, is_overdraft: false });
        }
        // A shard that is merely full must wait, but a few stuck records must not keep a large one out for ever.
        let holds_little = held <= self.guarantee() / 4;
        let bytes = least.max(most.min(SMALLEST_OVERDRAFT));
        if !holds_little || !self.may_overdraw(account, least) {
            return None;
        }
        self.overdrafts.insert(account.0, bytes);
        Some(Allocation { account, bytes, is_overdraft: true })
    }

    /// One stuck record must not stop the other shards' large ones, so a few may overdraw at once.
    fn may_overdraw(&self, account: AccountId, bytes: usize) -> bool {
        let Some(largest) = self.overdrafts.values().max() else { return true };
        let beside_largest = self.overdrafts.values().sum::<usize>() + bytes - bytes.max(*largest);
        bytes > self.guarantee() && !self.overdrafts.contains_key(&account.0) && beside_largest <= FURTHER_OVERDRAFTS
    }

    fn repay_overdraft(&mut self, account: AccountId, bytes: usize) {
        if let Some(left) = self.overdrafts.remove(&account.0).map(|owed| owed - bytes).filter(|left| *left > 0) {
            self.overdrafts.insert(account.0, left);
        }
    }

    /// Adds what room there is, up to `most` bytes in all.
    pub fn grow(&mut self, grant: &mut Allocation, most: usize) {
        if !grant.is_overdraft {
            let more = most.saturating_sub(grant.bytes).min(self.room(grant.account));
            self.set_held(grant.account, self.held[grant.account.0] + more);
            grant.bytes += more;
        }
    }

    pub fn shrink(&mut self, grant: &mut Allocation, bytes: usize) {
        let held = self.held[grant.account.0];
        let freed = grant.bytes.saturating_sub(bytes);
        grant.bytes -= freed;
        if !grant.is_overdraft {
            return self.set_held(grant.account, held - freed);
        }
        self.repay_overdraft(grant.account, freed);
        // A page that fits after all leaves the overdraft to one that does not.
        if grant.bytes <= self.room(grant.account) {
            self.repay_overdraft(grant.account, grant.bytes);
            grant.is_overdraft = false;
            self.set_held(grant.account, held + grant.bytes);
        }
    }

    /// How many records to ask for, with `grant` in hand. Until their cost is known they are taken to be large.
    ///
    /// Room beyond the allocation is not reserved. If each busy shard counted on all of it, most of what they read would be
    /// dropped and read again, and would take memory meanwhile.
    pub fn affordable(&self, grant: &Allocation, record_cost: Option<usize>) -> usize {
        let room = self.room_among(grant.account, self.holders.max(1));
        match record_cost {
            Some(cost) => ((grant.bytes + room) / cost.max(1)).max(1),
            None => (self.guarantee() / LARGE_RECORD).max(2),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    #[test]
    fn grants_keep_to_the_total_and_leave_each_shard_its_guarantee() {
        for_seeds(300, |random| {
            let total = random.usize(1 << 10..1 << 24);
            let mut budget = Budget::new(total);
            let accounts: Vec<_> = (0..random.usize(1..9)).map(|_| budget.open()).collect();
            let mut grants = Vec::<Allocation>::new();
            for _ in 0..200 {
                let size = random.usize(..total * 2) >> random.u8(..8);
                let place = random.usize(..grants.len().max(1));
                match (random.u8(..5), grants.get_mut(place)) {
                    (0, Some(grant)) => budget.grow(grant, size),
                    (1, Some(grant)) => budget.shrink(grant, size / 8),
                    (2, Some(grant)) => {
                        let piece = grant.split_off(size);
                        grants.push(piece);
                    }
                    _ => grants.extend(budget.grant(accounts[random.usize(..accounts.len())], size / 2, size)),
                }
                let within = || grants.iter().filter(|grant| !grant.is_overdraft);
                assert!(within().map(Allocation::bytes).sum::<usize>() <= total);
                assert_eq!(grants.iter().map(Allocation::bytes).sum::<usize>(), budget.used());
                for account in &accounts {
                    let held: usize =
                        within().filter(|grant| grant.account.0 == account.0).map(Allocation::bytes).sum();
                    assert!(held + budget.room(*account) >= total / 2 / accounts.len());
                }
            }
            for grant in grants.iter_mut() {
                budget.shrink(grant, 0);
            }
            assert_eq!((budget.used(), budget.borrowed, budget.holders), (0, 0, 0));
        });
    }

    #[test]
    fn busy_shards_together_ask_for_no_more_than_fits() {
        for_seeds(100, |random| {
            let total = random.usize(8 << 20..256 << 20);
            let mut budget = Budget::new(total);
            let accounts: Vec<_> = (0..random.usize(1..300)).map(|_| budget.open()).collect();
            let usable = budget.usable();
            let guarantee = budget.guarantee();
            let reservation = |account: &AccountId| budget.grant(*account, 1, random.usize(1..=guarantee));
            let grants: Vec<_> = accounts.iter().filter_map(reservation).collect();
            let asked: usize = grants.iter().map(|grant| budget.affordable(grant, Some(1000))).sum();
            assert!((usable / 3..=usable).contains(&(asked * 1000)), "{asked} records for {total} bytes");
        });
    }

    #[test]
    fn a_full_shard_waits_until_a_page_fits_and_not_only_a_record() {
        let mut budget = Budget::new(256 << 20);
        let accounts: Vec<_> = (0..400).map(|_| budget.open()).collect();
        let mut grants: Vec<_> = accounts.iter().filter_map(|account| budget.grant(*account, 1, usize::MAX)).collect();
        let last = grants.last_mut().unwrap();
        budget.shrink(last, last.bytes() - 2000);
        assert!(budget.grant(last.account, 1000, usize::MAX).is_none());
        assert!(budget.grant(last.account, 0, 0).is_some(), "an idle shard reads on");
        budget.shrink(last, last.bytes() / 2);
        assert!(budget.grant(last.account, 1000, usize::MAX).unwrap().bytes() > 100_000);
    }

    #[test]
    fn a_burst_among_idle_shards_may_ask_for_all_that_it_can_borrow() {
        let mut budget = Budget::new(256 << 20);
        let accounts: Vec<_> = (0..1000).map(|_| budget.open()).collect();
        let grant = budget.grant(accounts[0], 0, 0).unwrap();
        assert_eq!(budget.affordable(&grant, Some(1 << 20)), budget.usable() >> 22);
    }

    #[test]
    fn many_shards_pay_for_their_connections_with_up_to_half_of_the_budget() {
        for (shards, mebibytes) in [(100, 256), (1000, 147), (10_000, 128)] {
            let mut budget = Budget::new(256 << 20);
            let accounts: Vec<_> = (0..shards).map(|_| AccountId(budget.held.insert(0))).collect();
            let grants = accounts.iter().filter_map(|account| budget.grant(*account, 1, usize::MAX));
            assert_eq!(grants.map(|grant| grant.bytes()).sum::<usize>().div_ceil(1 << 20), mebibytes);
        }
    }

    #[test]
    fn a_stuck_overdraft_leaves_room_for_other_shards_up_to_a_limit() {
        let mut budget = Budget::new(1 << 20);
        let accounts = [budget.open(), budget.open(), budget.open()];
        let _stuck = budget.grant(accounts[0], 1000, 1000).unwrap();
        let _stuck_and_large = budget.grant(accounts[0], 7 << 20, usize::MAX).unwrap();
        assert!(budget.grant(accounts[0], 7 << 20, usize::MAX).is_none(), "a shard has one overdraft");
        let mut huge = budget.grant(accounts[1], 60 << 20, usize::MAX).unwrap();
        assert!(budget.grant(accounts[2], 30 << 20, usize::MAX).is_none());
        budget.shrink(&mut huge, 0);
        assert!(budget.grant(accounts[2], 30 << 20, usize::MAX).is_some());
    }
}
