//! Which members of a fleet are alive, as one observer can tell from their heartbeats and its own monotonic clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::heartbeat::Heartbeat;
use crate::util::time::later;

/// Orders one member's heartbeats. A peer reads a heartbeat's body only when its `revision` is new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HeartbeatNumber {
    pub revision: u32,
    pub count: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct PeerState {
    pub number: HeartbeatNumber,
    /// The first heartbeat of that revision that was read.
    pub beat: Arc<Heartbeat>,
    /// It has beaten since it was first seen, so it is not what a crash left behind.
    pub has_beaten: bool,
    silent_since: Instant,
    is_dead: bool,
}

impl PeerState {
    fn timeout_at(&self) -> Instant {
        later(self.silent_since, self.beat.presence.death_timeout())
    }
}

/// Invariant: a member is dead only if a listing that was *asked for* three of its heartbeats after one was *answered*
/// shows no newer heartbeat, and the observer had no failure of its own in between.
#[derive(Debug, Default)]
pub(crate) struct FailureDetector(BTreeMap<String, PeerState>);

impl FailureDetector {
    /// Takes the highest heartbeat of each member in a listing.
    pub fn observe(&mut self, listed: Vec<(HeartbeatNumber, Arc<Heartbeat>)>, asked: Instant, answered: Instant) {
        let mut before = std::mem::take(&mut self.0);
        for (number, beat) in listed {
            let id = beat.presence.id.clone();
            let peer = match before.remove(&id) {
                Some(known) if number <= known.number => {
                    PeerState { is_dead: known.is_dead || asked >= known.timeout_at(), ..known }
                }
                known => {
                    PeerState { number, beat, has_beaten: known.is_some(), silent_since: answered, is_dead: false }
                }
            };
            self.0.insert(id, peer);
        }
    }

    /// The observer was cut off or frozen, or the store was down for all. Silence until `now` proves nothing.
    pub fn excuse_all(&mut self, now: Instant) {
        for peer in self.0.values_mut() {
            peer.silent_since = now;
        }
    }

    pub fn get(&self, id: &str) -> Option<&PeerState> {
        self.0.get(id)
    }

    pub fn is_dead(&self, id: &str) -> bool {
        self.get(id).is_some_and(|peer| peer.is_dead)
    }

    /// In the order of their ids.
    pub fn live(&self) -> impl Iterator<Item = &PeerState> {
        self.0.values().filter(|peer| !peer.is_dead)
    }

    /// The earliest time at which a listing could show a death.
    pub fn next_timeout_at(&self) -> Option<Instant> {
        self.live().map(PeerState::timeout_at).min()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::state::heartbeat::Presence;

    fn listing(count: u64) -> Vec<(HeartbeatNumber, Arc<Heartbeat>)> {
        let presence = Presence { id: "a".into(), heartbeat_ms: 2000, ..Presence::default() };
        vec![(HeartbeatNumber { revision: 0, count }, Arc::new(Heartbeat { time: 0, presence }))]
    }

    #[test]
    fn only_a_silence_that_was_watched_for_three_heartbeats_is_a_death() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut detector = FailureDetector::default();
        detector.observe(listing(1), at(0), at(1));
        detector.observe(listing(1), at(6), at(30));
        assert!(!detector.is_dead("a"), "a slow listing shows the past");
        detector.excuse_all(at(30));
        detector.observe(listing(1), at(35), at(35));
        assert_eq!((detector.is_dead("a"), detector.next_timeout_at()), (false, Some(at(36))));
        detector.observe(listing(1), at(36), at(36));
        assert!(detector.is_dead("a") && detector.live().count() == 0);
        detector.observe(listing(2), at(37), at(37));
        assert!(detector.live().all(|peer| peer.has_beaten) && !detector.is_dead("a"));
    }
}
