//! What waits for a time.

use std::collections::BTreeMap;
use std::time::Instant;

/// Of two with the same time, the one that was set first is due first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    at: Instant,
    serial: u64,
}

pub(super) struct Timers<T> {
    waiting: BTreeMap<Turn, T>,
    serial: u64,
}

impl<T> Timers<T> {
    pub fn new() -> Self {
        Self { waiting: BTreeMap::new(), serial: 0 }
    }

    pub fn set(&mut self, at: Instant, what: T) {
        self.serial += 1;
        self.waiting.insert(Turn { at, serial: self.serial }, what);
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.waiting.first_key_value().map(|(turn, _)| turn.at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        self.waiting.first_entry().filter(|first| first.key().at <= now).map(|first| first.remove())
    }

    pub fn extract(&mut self, mut is_wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        self.waiting.extract_if(.., |_, what| is_wanted(what)).map(|(_, what)| what).collect()
    }
}
