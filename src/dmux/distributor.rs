use crate::record::fnv1a;

/// Chooses the worker for each item.
pub trait Distributor: Send + 'static {
    /// A worker below `size`, or none for whichever is free first. After a resize, waiting items are asked for again.
    fn route(&mut self, key: Option<&str>, size: usize) -> Option<usize>;

    /// Whether an item waits until the earlier items of its key are settled.
    fn keeps_key_order(&self) -> bool {
        true
    }
}

/// Hashes keys for the [`Hash`](struct@Hash) distributor.
pub trait Hasher: Send + 'static {
    /// The same key must always give the same value.
    fn hash(&self, key: &str) -> u64;
}

/// The 32-bit FNV-1a hash that go-dmux uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fnv1a;

impl Hasher for Fnv1a {
    fn hash(&self, key: &str) -> u64 {
        fnv1a(key.as_bytes()).into()
    }
}

/// Any free worker takes the oldest item whose key is free, so a slow key holds up only itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyOrdered;

impl Distributor for KeyOrdered {
    fn route(&mut self, _key: Option<&str>, _size: usize) -> Option<usize> {
        None
    }
}

/// A key always goes to the same worker: its hash modulo the size.
///
/// ```
/// use shardmux::dmux::{Distributor, Fnv1a, Hash};
///
/// assert_eq!(Hash(Fnv1a).route(Some("order-1"), 10), Some(9));
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Hash<H>(pub H);

impl<H: Hasher> Distributor for Hash<H> {
    fn route(&mut self, key: Option<&str>, size: usize) -> Option<usize> {
        key.map(|key| (self.0.hash(key) % size as u64) as usize)
    }
}

/// Workers take items in turn, and keys are in no order.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundRobin {
    turn: usize,
}

impl Distributor for RoundRobin {
    fn route(&mut self, _key: Option<&str>, size: usize) -> Option<usize> {
        let worker = self.turn % size;
        self.turn = worker + 1;
        Some(worker)
    }

    fn keeps_key_order(&self) -> bool {
        false
    }
}
