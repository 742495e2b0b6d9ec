//! Key order: which items may go, and which wait for an earlier one of their key.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use slab::Slab;

use super::{BatchId, Item};
use crate::record::ShardSession;

/// A place in the queues's table, valid until its item is settled.
pub(super) type SlotId = u32;

struct Slot<T> {
    /// None while the item is with the sink or the sideline.
    item: Option<T>,
    age: u64,
    batch: u32,
    /// A hash of scope and key. Two keys with the same one merely wait for each other.
    key_hash: Option<NonZeroU64>,
    next: Option<SlotId>,
    /// An earlier item of its key is unsettled.
    is_behind: bool,
    /// It travels with the item before it, so settling that one does not free it.
    is_joined: bool,
}

struct Batch {
    id: BatchId,
    session: Option<Arc<ShardSession>>,
    admitted: Instant,
    /// Its unsettled items, and perhaps some that have been settled since.
    slot_ids: Vec<SlotId>,
    unsettled: usize,
    /// Some of its items were settled since it was last offered for repacking.
    has_shrunk: bool,
}

/// The items of a batch that have no slot yet.
struct Arrival<T> {
    batch: u32,
    items: std::vec::IntoIter<T>,
}

/// Holds every unsettled item. The items of one key form a chain, oldest first.
///
/// A batch joins the chains in runs, as workers need them. A page of 10,000 records at once would push the slots and
/// the table of keys out of the CPU's cache, and each record would pay for that several times.
///
/// Invariant: an item is *freed* only when it is the first of its chain. A later one leaves only *joined* to the one
/// before it. So no item goes ahead of an earlier one of its key, and a key is in one place at a time.
pub(super) struct KeyQueues<T> {
    arrivals: VecDeque<Arrival<T>>,
    slots: Slab<Slot<T>>,
    batches: Slab<Batch>,
    tails: HashMap<NonZeroU64, SlotId>,
    admitted: u64,
    keeps_order: bool,
    /// Items that may go, and that the scheduler has not routed yet.
    pub freed: Vec<SlotId>,
}

impl<T: Item> KeyQueues<T> {
    pub fn new(keeps_order: bool) -> Self {
        Self {
            arrivals: VecDeque::new(),
            slots: Slab::new(),
            batches: Slab::new(),
            tails: HashMap::default(),
            admitted: 0,
            keeps_order,
            freed: Vec::new(),
        }
    }

    /// Takes a batch that is not empty. Its items wait for [`chain_arrivals`](Self::chain_arrivals).
    pub fn admit(&mut self, id: BatchId, items: Vec<T>, session: Option<Arc<ShardSession>>, now: Instant) {
        let unsettled = items.len();
        let slot_ids = Vec::with_capacity(unsettled);
        let batch = self.batches.insert(Batch { id, session, admitted: now, slot_ids, unsettled, has_shrunk: false });
        self.arrivals.push_back(Arrival { batch: batch as u32, items: items.into_iter() });
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Puts up to `count` items of the oldest arrival into their chains, and frees those that wait for no other.
    pub fn chain_arrivals(&mut self, count: usize) {
        let Some(mut arrival) = self.arrivals.pop_front() else { return };
        for item in arrival.items.by_ref().take(count) {
            let slot_id = self.chain(item, arrival.batch);
            self.batches[arrival.batch as usize].slot_ids.push(slot_id);
        }
        if arrival.items.len() > 0 {
            self.arrivals.push_front(arrival);
        }
    }

    fn chain(&mut self, item: T, batch: u32) -> SlotId {
        let key = if self.keeps_order { item.key() } else { None };
        let key_hash = key.map(|key| NonZeroU64::MIN | FixedState::default().hash_one((item.scope(), key)));
        let slot_id = self.slots.vacant_key() as SlotId;
        let tail = key_hash.and_then(|key_hash| self.tails.insert(key_hash, slot_id));
        match tail {
            Some(tail) => self.slot_mut(tail).next = Some(slot_id),
            None => self.freed.push(slot_id),
        }
        let is_behind = tail.is_some();
        let age = self.admitted;
        self.slots.insert(Slot { item: Some(item), age, batch, key_hash, next: None, is_behind, is_joined: false });
        self.admitted += 1;
        slot_id
    }

    /// Removes the first item of a chain. Gives its batch's id if this was the batch's last unsettled item.
    pub fn settle(&mut self, slot_id: SlotId) -> Option<BatchId> {
        let slot = self.slots.remove(slot_id as usize);
        debug_assert!(!slot.is_behind, "items are settled in the order of their key");
        match (slot.next, slot.key_hash) {
            (Some(next), _) => self.move_to_front(next),
            (None, Some(key_hash)) => {
                self.tails.remove(&key_hash);
            }
            (None, None) => {}
        }
        let batch = &mut self.batches[slot.batch as usize];
        batch.unsettled -= 1;
        batch.has_shrunk = true;
        (batch.unsettled == 0).then(|| self.batches.remove(slot.batch as usize).id)
    }

    fn move_to_front(&mut self, slot_id: SlotId) {
        let slot = self.slot_mut(slot_id);
        slot.is_behind = false;
        if !std::mem::take(&mut slot.is_joined) {
            self.freed.push(slot_id);
        }
    }

    /// The next item of the same key. Both must be in the queues.
    pub fn follower(&self, slot_id: SlotId) -> Option<SlotId> {
        let next = self.slot(slot_id).next?;
        let leader = self.item(slot_id);
        let follower = self.item(next);
        (leader.key() == follower.key() && leader.scope() == follower.scope()).then_some(next)
    }

    /// Lets a [`follower`](Self::follower) travel with the item before it.
    pub fn join(&mut self, follower: SlotId) {
        self.slot_mut(follower).is_joined = true;
    }

    /// Takes back an item that was freed or joined and is not settled. It is freed again once it is first in its chain.
    pub fn give_back(&mut self, slot_id: SlotId) {
        let slot = self.slot_mut(slot_id);
        slot.is_joined = false;
        if !slot.is_behind {
            self.freed.push(slot_id);
        }
    }

    pub fn item(&self, slot_id: SlotId) -> &T {
        self.slot(slot_id).item.as_ref().expect("the item is queued")
    }

    pub fn take_items(&mut self, slot_ids: &[SlotId]) -> Vec<T> {
        slot_ids.iter().map(|slot_id| self.slot_mut(*slot_id).item.take().expect("the item is queued")).collect()
    }

    pub fn put_back(&mut self, slot_ids: &[SlotId], items: impl IntoIterator<Item = T>) {
        for (slot_id, item) in slot_ids.iter().zip(items) {
            self.slot_mut(*slot_id).item = Some(item);
        }
    }

    pub fn is_ordered(&self, slot_id: SlotId) -> bool {
        self.slot(slot_id).key_hash.is_some()
    }

    /// The same for all items of a key. One that is in no order has its own.
    pub fn key_hash(&self, slot_id: SlotId) -> u64 {
        let slot = self.slot(slot_id);
        slot.key_hash.map_or(slot.age << 1, NonZeroU64::get)
    }

    pub fn age(&self, slot_id: SlotId) -> u64 {
        self.slot(slot_id).age
    }

    pub fn admitted_at(&self, slot_id: SlotId) -> Instant {
        self.batch_of(slot_id).admitted
    }

    pub fn is_cancelled(&self, slot_id: SlotId) -> bool {
        self.batch_of(slot_id).session.as_ref().is_some_and(|session| session.is_cancelled())
    }

    /// Whether the sink or the sideline still has an item of a cancelled session.
    pub fn has_cancelled_in_flight(&self) -> bool {
        let mut in_flight = self.slots.iter().filter(|(_, slot)| slot.item.is_none());
        in_flight.any(|(slot_id, _)| self.is_cancelled(slot_id as SlotId))
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Shows `repack` what is left of each batch that has shrunk, and that `is_old` by its time of admission.
    ///
    /// A batch with an item in flight or in no chain is passed over, since that item holds the batch's memory anyway. Gives whether any
    /// batch was passed over.
    pub fn offer_leftovers(&mut self, is_old: impl Fn(Instant) -> bool, mut repack: impl FnMut(&mut [T])) -> bool {
        let shrunk: Vec<_> = self.batches.iter().filter(|(_, batch)| batch.has_shrunk).map(|(key, _)| key).collect();
        let mut is_any_left = false;
        for key in shrunk {
            let is_arriving = self.arrivals.front().is_some_and(|arrival| arrival.batch as usize == key);
            if is_arriving || !is_old(self.batches[key].admitted) {
                is_any_left = true;
                continue;
            }
            let mut slot_ids = std::mem::take(&mut self.batches[key].slot_ids);
            slot_ids.retain(|slot_id| self.slots.get(*slot_id as usize).is_some_and(|slot| slot.batch as usize == key));
            // A later run of the batch may have been given the slot of an earlier one.
            slot_ids.sort_unstable_by_key(|slot_id| self.age(*slot_id));
            slot_ids.dedup();
            if slot_ids.iter().all(|slot_id| self.slot(*slot_id).item.is_some()) {
                let mut items = self.take_items(&slot_ids);
                repack(&mut items);
                self.put_back(&slot_ids, items);
                slot_ids.shrink_to_fit();
                self.batches[key].has_shrunk = false;
            } else {
                is_any_left = true;
            }
            self.batches[key].slot_ids = slot_ids;
        }
        is_any_left
    }

    fn batch_of(&self, slot_id: SlotId) -> &Batch {
        &self.batches[self.slot(slot_id).batch as usize]
    }

    fn slot(&self, slot_id: SlotId) -> &Slot<T> {
        &self.slots[slot_id as usize]
    }

    fn slot_mut(&mut self, slot_id: SlotId) -> &mut Slot<T> {
        &mut self.slots[slot_id as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::testing::for_seeds;

    type Numbered = (String, u64);

    /// Admits, joins, gives back and settles at random, and compares the queues with a list of the unsettled items.
    #[test]
    fn a_key_leaves_in_order_and_is_in_one_place_at_a_time() {
        for_seeds(300, |random| {
            let mut queues = KeyQueues::<Numbered>::new(true);
            let mut unsettled = BTreeSet::<Numbered>::new();
            let mut out: Vec<Vec<SlotId>> = Vec::new();
            let mut acknowledged = Vec::new();
            let mut serial = 0;
            let mut batches = 0;
            while batches < 20 || !out.is_empty() {
                if batches < 20 && (out.is_empty() || random.bool()) {
                    let items: Vec<_> =
                        (serial..serial + random.u64(1..8)).map(|n| (format!("k{}", random.u8(..5)), n)).collect();
                    serial += items.len() as u64;
                    unsettled.extend(items.clone());
                    queues.admit(batches, items, None, Instant::now());
                    while queues.has_arrivals() {
                        queues.chain_arrivals(random.usize(1..4));
                    }
                    batches += 1;
                } else {
                    let group = out.swap_remove(random.usize(..out.len()));
                    let (settled, rest) = group.split_at(random.usize(..=group.len()));
                    for slot_id in settled {
                        assert!(unsettled.remove(queues.item(*slot_id)));
                        acknowledged.extend(queues.settle(*slot_id));
                    }
                    for slot_id in rest.iter() {
                        queues.give_back(*slot_id);
                    }
                }
                for first in std::mem::take(&mut queues.freed) {
                    let chain = std::iter::successors(Some(first), |slot_id| queues.follower(*slot_id));
                    let group: Vec<_> = chain.take(random.usize(1..4)).collect();
                    for slot_id in &group[1..] {
                        queues.join(*slot_id);
                    }
                    let key = &queues.item(first).0;
                    let oldest = unsettled.iter().filter(|item| item.0 == *key).take(group.len());
                    assert!(oldest.eq(group.iter().map(|slot_id| queues.item(*slot_id))));
                    out.push(group);
                }
                let keys_out: Vec<_> = out.iter().map(|group| &queues.item(group[0]).0).collect();
                let keys_unsettled: BTreeSet<_> = unsettled.iter().map(|item| &item.0).collect();
                assert_eq!(keys_out.len(), keys_unsettled.len(), "each key with an unsettled item is out once");
            }
            acknowledged.sort_unstable();
            assert!(acknowledged.into_iter().eq(0..20) && queues.is_empty());
        });
    }

    #[test]
    fn leftovers_are_offered_once_and_never_while_one_is_lent() {
        let mut queues = KeyQueues::<Numbered>::new(true);
        queues.admit(0, (0..4).map(|n| (format!("k{n}"), n)).collect(), None, Instant::now());
        queues.chain_arrivals(3);
        let slot_ids = std::mem::take(&mut queues.freed);
        let offered = |queues: &mut KeyQueues<Numbered>| {
            let mut numbers = Vec::new();
            queues.offer_leftovers(|_| true, |items| numbers.extend(items.iter().map(|item| item.1)));
            numbers
        };
        assert!(offered(&mut queues).is_empty());
        queues.settle(slot_ids[1]);
        assert!(offered(&mut queues).is_empty());
        queues.chain_arrivals(1);
        let in_flight = queues.take_items(&slot_ids[..1]);
        assert!(offered(&mut queues).is_empty());
        queues.put_back(&slot_ids[..1], in_flight);
        assert_eq!(offered(&mut queues), [0, 2, 3]);
        assert!(offered(&mut queues).is_empty());
    }
}
