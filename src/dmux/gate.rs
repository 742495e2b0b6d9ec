//! Key order: of each key's items only the oldest unsettled one is out; the others wait here in a chain.

use std::hash::BuildHasher;
use std::num::NonZeroU64;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use slab::Slab;
use tokio::time::Instant;

use super::{BatchId, Item};

/// A place in the gate's table, valid until its item is settled.
pub(super) type Ticket = u32;

struct Slot<T> {
    item: Option<T>,
    age: u64,
    batch: u32,
    /// A hash of scope and key. Two keys with the same one merely wait for each other.
    lane: Option<NonZeroU64>,
    next: Option<Ticket>,
}

struct Batch {
    id: BatchId,
    unsettled: usize,
    admitted: Instant,
}

pub(super) struct Gate<T> {
    slots: Slab<Slot<T>>,
    batches: Slab<Batch>,
    tails: HashMap<NonZeroU64, Ticket>,
    admitted: u64,
    keeps_order: bool,
}

impl<T: Item> Gate<T> {
    pub fn new(keeps_order: bool) -> Self {
        Self { slots: Slab::new(), batches: Slab::new(), tails: HashMap::default(), admitted: 0, keeps_order }
    }

    /// Takes a batch that is not empty, and adds to `freed` the items that wait for no other.
    pub fn admit(&mut self, id: BatchId, items: Vec<T>, now: Instant, freed: &mut Vec<Ticket>) {
        let batch = self.batches.insert(Batch { id, unsettled: items.len(), admitted: now }) as u32;
        for item in items {
            let key = item.key().filter(|_| self.keeps_order);
            let lane = key.map(|key| NonZeroU64::MIN | FixedState::default().hash_one((item.scope(), key)));
            let ticket =
                self.slots.insert(Slot { item: Some(item), age: self.admitted, batch, lane, next: None }) as Ticket;
            self.admitted += 1;
            match lane.and_then(|lane| self.tails.insert(lane, ticket)) {
                Some(tail) => self.slot_mut(tail).next = Some(ticket),
                None => freed.push(ticket),
            }
        }
    }

    /// Adds the key's next item to `freed`, and gives the batch's id if this was its last unsettled item.
    pub fn settle(&mut self, ticket: Ticket, freed: &mut Vec<Ticket>) -> Option<BatchId> {
        let Slot { batch, lane, next, .. } = self.slots.remove(ticket as usize);
        match (next, lane) {
            (Some(next), _) => freed.push(next),
            (None, Some(lane)) => drop(self.tails.remove(&lane)),
            (None, None) => {}
        }
        let unsettled = &mut self.batches[batch as usize].unsettled;
        *unsettled -= 1;
        (*unsettled == 0).then(|| self.batches.remove(batch as usize).id)
    }

    pub fn item(&self, ticket: Ticket) -> &T {
        self.slot(ticket).item.as_ref().expect("the item is in the gate")
    }

    pub fn take(&mut self, ticket: Ticket) -> T {
        self.slot_mut(ticket).item.take().expect("the item is in the gate")
    }

    pub fn put_back(&mut self, ticket: Ticket, item: T) {
        self.slot_mut(ticket).item = Some(item);
    }

    /// The item, and the later ones of its key.
    pub fn chain(&self, first: Ticket) -> impl Iterator<Item = Ticket> {
        let same_key = move |ticket: &Ticket| {
            let left = self.item(first);
            let right = self.item(*ticket);
            (left.scope(), left.key()) == (right.scope(), right.key())
        };
        std::iter::successors(Some(first), |ticket| self.slot(*ticket).next).take_while(same_key)
    }

    pub fn is_ordered(&self, ticket: Ticket) -> bool {
        self.slot(ticket).lane.is_some()
    }

    pub fn age(&self, ticket: Ticket) -> u64 {
        self.slot(ticket).age
    }

    pub fn admitted_at(&self, ticket: Ticket) -> Instant {
        self.batches[self.slot(ticket).batch as usize].admitted
    }

    pub fn pending_batches(&self) -> usize {
        self.batches.len()
    }

    fn slot(&self, ticket: Ticket) -> &Slot<T> {
        &self.slots[ticket as usize]
    }

    fn slot_mut(&mut self, ticket: Ticket) -> &mut Slot<T> {
        &mut self.slots[ticket as usize]
    }
}
