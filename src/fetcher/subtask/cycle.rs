//! When a subtask writes to the store and reads its peers, and what a failing store means for delivery.

use std::time::{Duration, Instant};

use crate::util::time::later;

const LONGEST_PEER_POLL: Duration = Duration::from_secs(5);
/// How often the peers are read while only an expired shard's entry waits for them.
const TIDYING: Duration = Duration::from_secs(60);
/// Keeps a fence that has no effect from being tried in a tight loop.
const BETWEEN_FENCES: Duration = Duration::from_millis(100);
const SLOW_WRITE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Write {
    Snapshot,
    /// A notice of the shards that have ended since the last write.
    Ends,
}

/// For how long the store has taken this subtask's snapshots. Only over such a time does a peer's silence mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreHealth {
    Failing,
    SinceStart(Duration),
    SinceOutage(Duration),
}

/// Invariant: one write runs at a time, so a snapshot holds every end that a notice before it has announced.
#[derive(Debug)]
pub(crate) struct SnapshotCycle {
    interval: Duration,
    max_age: Duration,
    snapshot_at: Instant,
    is_writing: bool,
    has_ends: bool,
    failures: u32,
    /// When the first snapshot was tried that is still not stored.
    unstored_since: Option<Instant>,
    stored_at: Instant,
    steady_since: Instant,
    has_had_outage: bool,
}

impl SnapshotCycle {
    /// The claim was stored just before `now`, and the first snapshot is due at once.
    pub fn new(interval: Duration, max_age: Duration, now: Instant) -> Self {
        Self {
            interval,
            max_age,
            snapshot_at: now,
            is_writing: false,
            has_ends: false,
            failures: 0,
            unstored_since: None,
            stored_at: now,
            steady_since: now,
            has_had_outage: false,
        }
    }

    pub fn ask_for_snapshot(&mut self, now: Instant) {
        self.snapshot_at = self.snapshot_at.min(now);
    }

    /// A shard has ended, and its children wait until that is stored.
    pub fn note_end(&mut self) {
        self.has_ends = true;
    }

    pub fn next_write_at(&self) -> Option<Instant> {
        let is_notice_due = self.has_ends && self.failures == 0;
        (!self.is_writing).then_some(if is_notice_due { self.stored_at } else { self.snapshot_at })
    }

    pub fn start_write(&mut self, now: Instant) -> Write {
        self.is_writing = true;
        self.has_ends = false;
        if now < self.snapshot_at {
            return Write::Ends;
        }
        self.snapshot_at = later(now, self.interval);
        self.unstored_since.get_or_insert(now);
        Write::Snapshot
    }

    pub fn succeeded(&mut self, write: Write, now: Instant) {
        self.is_writing = false;
        if write == Write::Snapshot {
            if self.store_health(now) == StoreHealth::Failing {
                self.steady_since = now;
                self.has_had_outage = true;
            }
            self.failures = 0;
            self.unstored_since = None;
            self.stored_at = now;
        }
    }

    /// Whatever failed, the next write is a snapshot, after `backoff` of the failures in a row.
    pub fn failed(&mut self, now: Instant, backoff: impl FnOnce(u32) -> Duration) {
        self.is_writing = false;
        self.failures += 1;
        self.snapshot_at = self.snapshot_at.min(later(now, backoff(self.failures)));
    }

    /// When delivery must pause, unless a snapshot is stored by then.
    pub fn hold_at(&self) -> Option<Instant> {
        self.unstored_since.map(|since| later(since, self.max_age))
    }

    pub fn store_health(&self, now: Instant) -> StoreHealth {
        // A store that hangs, or a freeze of this process, fails no write.
        let looks_dead_itself = now > later(self.stored_at, self.interval.saturating_mul(3)) + SLOW_WRITE;
        match (self.failures > 0 || looks_dead_itself, self.has_had_outage) {
            (true, _) => StoreHealth::Failing,
            (false, false) => StoreHealth::SinceStart(now - self.steady_since),
            (false, true) => StoreHealth::SinceOutage(now - self.steady_since),
        }
    }
}

/// Why the peers' snapshots must be read again, most urgent first. A steady subtask never reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ViewNeed {
    /// Something was found after the last view, and cannot go on before the next.
    Fresh,
    /// A silent peer is to be fenced, which the next view then shows.
    Fence,
    /// A shard waits for a peer.
    Waiting,
    /// The entry of an expired shard waits for a peer to let go of it.
    Tidying,
}

#[derive(Debug)]
pub(crate) struct ViewSchedule {
    poll: Duration,
    /// None while a load runs.
    loaded_at: Option<Instant>,
    has_failed: bool,
}

impl ViewSchedule {
    pub fn new(snapshot_interval: Duration, now: Instant) -> Self {
        Self { poll: snapshot_interval.min(LONGEST_PEER_POLL) / 2, loaded_at: Some(now), has_failed: false }
    }

    pub fn next_load_at(&self, need: Option<ViewNeed>) -> Option<Instant> {
        let wait = match need? {
            ViewNeed::Fresh if !self.has_failed => Duration::ZERO,
            ViewNeed::Fence if !self.has_failed => BETWEEN_FENCES,
            ViewNeed::Fresh | ViewNeed::Fence | ViewNeed::Waiting => self.poll,
            ViewNeed::Tidying => TIDYING,
        };
        Some(self.loaded_at? + wait)
    }

    pub fn start_load(&mut self) {
        self.loaded_at = None;
    }

    pub fn finish_load(&mut self, has_failed: bool, now: Instant) {
        self.loaded_at = Some(now);
        self.has_failed = has_failed;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn running() -> (SnapshotCycle, Instant) {
        let start = Instant::now();
        let mut cycle = SnapshotCycle::new(5 * SECOND, 60 * SECOND, start);
        assert_eq!(cycle.start_write(start), Write::Snapshot);
        cycle.succeeded(Write::Snapshot, start);
        (cycle, start)
    }

    #[test]
    fn an_end_is_announced_at_once_and_a_failed_notice_becomes_a_snapshot() {
        let (mut cycle, start) = running();
        cycle.note_end();
        assert_eq!(cycle.next_write_at(), Some(start));
        assert_eq!(cycle.start_write(start + SECOND), Write::Ends);
        assert_eq!(cycle.next_write_at(), None);
        cycle.failed(start + SECOND, |_| SECOND);
        cycle.note_end();
        assert_eq!(cycle.next_write_at(), Some(start + 2 * SECOND));
        assert_eq!(cycle.start_write(start + 2 * SECOND), Write::Snapshot);
    }

    #[test]
    fn delivery_is_held_from_the_first_unstored_snapshot_and_trust_starts_over_after_it() {
        let (mut cycle, start) = running();
        assert_eq!(cycle.store_health(start + SECOND), StoreHealth::SinceStart(SECOND));
        assert_eq!(cycle.store_health(start + 17 * SECOND), StoreHealth::Failing);
        for seconds in [5, 10] {
            cycle.start_write(start + seconds * SECOND);
            cycle.failed(start + seconds * SECOND, |_| 5 * SECOND);
            assert_eq!(cycle.hold_at(), Some(start + 65 * SECOND));
        }
        cycle.start_write(start + 15 * SECOND);
        cycle.succeeded(Write::Snapshot, start + 15 * SECOND);
        assert_eq!(cycle.hold_at(), None);
        assert_eq!(cycle.store_health(start + 16 * SECOND), StoreHealth::SinceOutage(SECOND));
    }
}
