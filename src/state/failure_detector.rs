//! Which members of a fleet are alive, as one observer can tell from their beats and its own monotonic clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::heartbeat::Beat;
use crate::util::time::later;

/// Orders one member's beats. A peer reads a beat's body only when its `revision` is new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BeatNumber {
    pub revision: u32,
    pub count: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Sighting {
    pub number: BeatNumber,
    /// The first beat of that revision that was read.
    pub beat: Arc<Beat>,
    /// It has beaten since it was first seen, so it is not what a crash left behind.
    pub has_beaten: bool,
    silent_since: Instant,
    is_dead: bool,
}

impl Sighting {
    fn verdict_at(&self) -> Instant {
        later(self.silent_since, self.beat.presence.patience())
    }
}

/// Invariant: a member is dead only if a listing that was *asked for* three of its heartbeats after one was *answered*
/// shows no newer beat, and the observer had no trouble of its own in between.
#[derive(Debug, Default)]
pub(crate) struct Roster(BTreeMap<String, Sighting>);

impl Roster {
    /// Takes the highest beat of each member in a listing.
    pub fn observe(&mut self, listed: Vec<(BeatNumber, Arc<Beat>)>, asked: Instant, answered: Instant) {
        let mut before = std::mem::take(&mut self.0);
        for (number, beat) in listed {
            let id = beat.presence.id.clone();
            let sighting = match before.remove(&id) {
                Some(known) if number <= known.number => {
                    Sighting { is_dead: known.is_dead || asked >= known.verdict_at(), ..known }
                }
                known => Sighting { number, beat, has_beaten: known.is_some(), silent_since: answered, is_dead: false },
            };
            self.0.insert(id, sighting);
        }
    }

    /// The observer was cut off or frozen, or the store was down for all. Silence until `now` proves nothing.
    pub fn excuse_all(&mut self, now: Instant) {
        self.0.values_mut().for_each(|sighting| sighting.silent_since = now);
    }

    pub fn get(&self, id: &str) -> Option<&Sighting> {
        self.0.get(id)
    }

    pub fn is_dead(&self, id: &str) -> bool {
        self.get(id).is_some_and(|sighting| sighting.is_dead)
    }

    /// In the order of their ids.
    pub fn live(&self) -> impl Iterator<Item = &Sighting> {
        self.0.values().filter(|sighting| !sighting.is_dead)
    }

    /// The earliest time at which a listing could show a death.
    pub fn next_verdict_at(&self) -> Option<Instant> {
        self.live().map(Sighting::verdict_at).min()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::state::heartbeat::Presence;

    fn listing(count: u64) -> Vec<(BeatNumber, Arc<Beat>)> {
        let presence = Presence { id: "a".into(), heartbeat_ms: 2000, ..Presence::default() };
        vec![(BeatNumber { revision: 0, count }, Arc::new(Beat { time: 0, presence }))]
    }

    #[test]
    fn only_a_silence_that_was_watched_for_three_heartbeats_is_a_death() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut roster = Roster::default();
        roster.observe(listing(1), at(0), at(1));
        roster.observe(listing(1), at(6), at(30));
        assert!(!roster.is_dead("a"), "a slow listing shows the past");
        roster.excuse_all(at(30));
        roster.observe(listing(1), at(35), at(35));
        assert_eq!((roster.is_dead("a"), roster.next_verdict_at()), (false, Some(at(36))));
        roster.observe(listing(1), at(36), at(36));
        assert!(roster.is_dead("a") && roster.live().count() == 0);
        roster.observe(listing(2), at(37), at(37));
        assert!(roster.live().all(|sighting| sighting.has_beaten) && !roster.is_dead("a"));
    }
}
