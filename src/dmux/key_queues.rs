//! Key order: which items may go, and which wait for an earlier one of their key.

use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use slab::Slab;

use super::{BatchId, Item};
use crate::record::Life;

/// A place in the gate's table, valid until its item is settled.
pub(super) type Ticket = u32;

struct Slot<T> {
    /// None while the item is lent to the sink or the sideline.
    item: Option<T>,
    age: u64,
    batch: u32,
    /// A hash of scope and key. Two keys with the same one merely wait for each other.
    lane: Option<NonZeroU64>,
    next: Option<Ticket>,
    /// An earlier item of its lane is unsettled.
    is_behind: bool,
    /// It travels with the item before it, so settling that one does not free it.
    is_joined: bool,
}

struct Batch {
    id: BatchId,
    life: Option<Arc<Life>>,
    admitted: Instant,
    /// Its unsettled items, and perhaps some that have been settled since.
    tickets: Vec<Ticket>,
    unsettled: usize,
    /// Some of its items were settled since it was last offered for repacking.
    has_shrunk: bool,
}

/// Holds every unsettled item. The items of one key form a chain, oldest first.
///
/// Invariant: an item is *freed* only when it is the first of its chain. A later one leaves only *joined* to the one
/// before it. So no item goes ahead of an earlier one of its key, and a key is in one place at a time.
pub(super) struct Gate<T> {
    slots: Slab<Slot<T>>,
    batches: Slab<Batch>,
    tails: HashMap<NonZeroU64, Ticket>,
    admitted: u64,
    keeps_order: bool,
    /// Items that may go, and that the scheduler has not routed yet.
    pub freed: Vec<Ticket>,
}

impl<T: Item> Gate<T> {
    pub fn new(keeps_order: bool) -> Self {
        let tails = HashMap::default();
        Self { slots: Slab::new(), batches: Slab::new(), tails, admitted: 0, keeps_order, freed: Vec::new() }
    }

    /// Takes a batch that is not empty, and frees the items that wait for no other.
    pub fn admit(&mut self, id: BatchId, items: Vec<T>, life: Option<Arc<Life>>, now: Instant) {
        let batch = self.batches.vacant_key() as u32;
        let tickets: Vec<_> = items.into_iter().map(|item| self.admit_item(item, batch)).collect();
        self.batches.insert(Batch { id, life, admitted: now, unsettled: tickets.len(), tickets, has_shrunk: false });
    }

    fn admit_item(&mut self, item: T, batch: u32) -> Ticket {
        let key = item.key().filter(|_| self.keeps_order);
        let lane = key.map(|key| NonZeroU64::MIN | FixedState::default().hash_one((item.scope(), key)));
        let ticket = self.slots.vacant_key() as Ticket;
        let tail = lane.and_then(|lane| self.tails.insert(lane, ticket));
        match tail {
            Some(tail) => self.slot_mut(tail).next = Some(ticket),
            None => self.freed.push(ticket),
        }
        let is_behind = tail.is_some();
        let age = self.admitted;
        self.slots.insert(Slot { item: Some(item), age, batch, lane, next: None, is_behind, is_joined: false });
        self.admitted += 1;
        ticket
    }

    /// Removes the first item of a chain. Gives its batch's id if this was the batch's last unsettled item.
    pub fn settle(&mut self, ticket: Ticket) -> Option<BatchId> {
        let slot = self.slots.remove(ticket as usize);
        debug_assert!(!slot.is_behind, "items are settled in the order of their key");
        match (slot.next, slot.lane) {
            (Some(next), _) => self.move_to_front(next),
            (None, Some(lane)) => drop(self.tails.remove(&lane)),
            (None, None) => {}
        }
        let batch = &mut self.batches[slot.batch as usize];
        batch.unsettled -= 1;
        batch.has_shrunk = true;
        (batch.unsettled == 0).then(|| self.batches.remove(slot.batch as usize).id)
    }

    fn move_to_front(&mut self, ticket: Ticket) {
        let slot = self.slot_mut(ticket);
        slot.is_behind = false;
        if !std::mem::take(&mut slot.is_joined) {
            self.freed.push(ticket);
        }
    }

    /// The next item of the same key. Both must be in the gate.
    pub fn follower(&self, ticket: Ticket) -> Option<Ticket> {
        let next = self.slot(ticket).next?;
        let leader = self.item(ticket);
        let follower = self.item(next);
        (leader.key() == follower.key() && leader.scope() == follower.scope()).then_some(next)
    }

    /// Lets a [`follower`](Self::follower) travel with the item before it.
    pub fn join(&mut self, follower: Ticket) {
        self.slot_mut(follower).is_joined = true;
    }

    /// Takes back an item that was freed or joined and is not settled. It is freed again once it is first in its chain.
    pub fn give_back(&mut self, ticket: Ticket) {
        let slot = self.slot_mut(ticket);
        slot.is_joined = false;
        if !slot.is_behind {
            self.freed.push(ticket);
        }
    }

    pub fn item(&self, ticket: Ticket) -> &T {
        self.slot(ticket).item.as_ref().expect("the item is in the gate")
    }

    pub fn lend(&mut self, tickets: &[Ticket]) -> Vec<T> {
        tickets.iter().map(|ticket| self.slot_mut(*ticket).item.take().expect("the item is in the gate")).collect()
    }

    pub fn put_back(&mut self, tickets: &[Ticket], items: impl IntoIterator<Item = T>) {
        for (ticket, item) in tickets.iter().zip(items) {
            self.slot_mut(*ticket).item = Some(item);
        }
    }

    pub fn is_ordered(&self, ticket: Ticket) -> bool {
        self.slot(ticket).lane.is_some()
    }

    /// The same for all items of a key. One that is in no order has its own.
    pub fn lane(&self, ticket: Ticket) -> u64 {
        let slot = self.slot(ticket);
        slot.lane.map_or(slot.age << 1, NonZeroU64::get)
    }

    pub fn age(&self, ticket: Ticket) -> u64 {
        self.slot(ticket).age
    }

    pub fn admitted_at(&self, ticket: Ticket) -> Instant {
        self.batch_of(ticket).admitted
    }

    pub fn is_withdrawn(&self, ticket: Ticket) -> bool {
        self.batch_of(ticket).life.as_ref().is_some_and(|life| life.is_withdrawn())
    }

    /// Whether the sink or the sideline still has an item of a withdrawn life.
    pub fn has_lent_withdrawn(&self) -> bool {
        let mut lent = self.slots.iter().filter(|(_, slot)| slot.item.is_none());
        lent.any(|(ticket, _)| self.is_withdrawn(ticket as Ticket))
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Shows `repack` what is left of each batch that has shrunk, and that `is_old` by its time of admission.
    ///
    /// A batch with a lent item is passed over, since that item holds the batch's memory anyway. Gives whether any
    /// batch was passed over.
    pub fn offer_leftovers(&mut self, is_old: impl Fn(Instant) -> bool, mut repack: impl FnMut(&mut [T])) -> bool {
        let shrunk: Vec<_> = self.batches.iter().filter(|(_, batch)| batch.has_shrunk).map(|(key, _)| key).collect();
        let mut is_any_left = false;
        for key in shrunk {
            if !is_old(self.batches[key].admitted) {
                is_any_left = true;
                continue;
            }
            let mut tickets = std::mem::take(&mut self.batches[key].tickets);
            tickets.retain(|ticket| self.slots.get(*ticket as usize).is_some_and(|slot| slot.batch as usize == key));
            if tickets.iter().all(|ticket| self.slot(*ticket).item.is_some()) {
                let mut items = self.lend(&tickets);
                repack(&mut items);
                self.put_back(&tickets, items);
                tickets.shrink_to_fit();
                self.batches[key].has_shrunk = false;
            } else {
                is_any_left = true;
            }
            self.batches[key].tickets = tickets;
        }
        is_any_left
    }

    fn batch_of(&self, ticket: Ticket) -> &Batch {
        &self.batches[self.slot(ticket).batch as usize]
    }

    fn slot(&self, ticket: Ticket) -> &Slot<T> {
        &self.slots[ticket as usize]
    }

    fn slot_mut(&mut self, ticket: Ticket) -> &mut Slot<T> {
        &mut self.slots[ticket as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::testing::for_seeds;

    type Numbered = (String, u64);

    /// Admits, joins, gives back and settles at random, and compares the gate with a list of the unsettled items.
    #[test]
    fn a_key_leaves_in_order_and_is_in_one_place_at_a_time() {
        for_seeds(300, |random| {
            let mut gate = Gate::<Numbered>::new(true);
            let mut unsettled = BTreeSet::<Numbered>::new();
            let mut out: Vec<Vec<Ticket>> = Vec::new();
            let mut acknowledged = Vec::new();
            let mut serial = 0;
            let mut batches = 0;
            while batches < 20 || !out.is_empty() {
                if batches < 20 && (out.is_empty() || random.bool()) {
                    let items: Vec<_> =
                        (serial..serial + random.u64(1..8)).map(|n| (format!("k{}", random.u8(..5)), n)).collect();
                    serial += items.len() as u64;
                    unsettled.extend(items.clone());
                    gate.admit(batches, items, None, Instant::now());
                    batches += 1;
                } else {
                    let group = out.swap_remove(random.usize(..out.len()));
                    let (settled, rest) = group.split_at(random.usize(..=group.len()));
                    for ticket in settled {
                        assert!(unsettled.remove(gate.item(*ticket)));
                        acknowledged.extend(gate.settle(*ticket));
                    }
                    rest.iter().for_each(|ticket| gate.give_back(*ticket));
                }
                for first in std::mem::take(&mut gate.freed) {
                    let chain = std::iter::successors(Some(first), |ticket| gate.follower(*ticket));
                    let group: Vec<_> = chain.take(random.usize(1..4)).collect();
                    group[1..].iter().for_each(|ticket| gate.join(*ticket));
                    let key = &gate.item(first).0;
                    let oldest = unsettled.iter().filter(|item| item.0 == *key).take(group.len());
                    assert!(oldest.eq(group.iter().map(|ticket| gate.item(*ticket))));
                    out.push(group);
                }
                let keys_out: Vec<_> = out.iter().map(|group| &gate.item(group[0]).0).collect();
                let keys_unsettled: BTreeSet<_> = unsettled.iter().map(|item| &item.0).collect();
                assert_eq!(keys_out.len(), keys_unsettled.len(), "each key with an unsettled item is out once");
            }
            acknowledged.sort_unstable();
            assert!(acknowledged.into_iter().eq(0..20) && gate.is_empty());
        });
    }

    #[test]
    fn leftovers_are_offered_once_and_never_while_one_is_lent() {
        let mut gate = Gate::<Numbered>::new(true);
        gate.admit(0, (0..4).map(|n| (format!("k{n}"), n)).collect(), None, Instant::now());
        let tickets = std::mem::take(&mut gate.freed);
        let offered = |gate: &mut Gate<Numbered>| {
            let mut numbers = Vec::new();
            gate.offer_leftovers(|_| true, |items| numbers.extend(items.iter().map(|item| item.1)));
            numbers
        };
        assert!(offered(&mut gate).is_empty());
        gate.settle(tickets[1]);
        let lent = gate.lend(&tickets[..1]);
        assert!(offered(&mut gate).is_empty());
        gate.put_back(&tickets[..1], lent);
        assert_eq!(offered(&mut gate), [0, 2, 3]);
        assert!(offered(&mut gate).is_empty());
    }
}
