//! Tells when a shard has stood still for too long. It goes by what has not moved, so it needs to know no cause.

use std::time::{Duration, Instant};

use crate::record::Stall;

/// `status` must show a stall this long after the settings' own waits are over.
const SHOWN_AFTER: Duration = Duration::from_secs(30);
const LEAST_GRACE: Duration = Duration::from_secs(20);

/// How long a sink may leave a shard's position where it is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settling {
    pub within: Duration,
    /// The user's own code moves it.
    pub by_checkpoints: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StallLimits {
    pub settling: Settling,
    pub poll_interval: Duration,
    pub grace: Duration,
}

impl StallLimits {
    /// A stall reaches `status` with the next snapshot, so the grace leaves time for that.
    pub fn new(settling: Settling, poll_interval: Duration, snapshot_interval: Duration) -> Self {
        Self { settling, poll_interval, grace: SHOWN_AFTER.saturating_sub(snapshot_interval).max(LEAST_GRACE) }
    }
}

/// What the shard's task is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reading {
    Trying,
    /// It waits for the budget, or for slower shards.
    HeldBack,
    /// It has fetched all that it is to.
    Done,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StallWatch {
    /// The offset at which records wait. None if all that was read is settled.
    waiting_at: Option<u64>,
    /// When that last changed.
    moved: Instant,
    read: Instant,
    /// When records were last read.
    fed: Instant,
    /// When the task last began to try, after a success or a wait.
    trying_since: Instant,
    /// The first of the failed reads since the last success, and how long after it the last came.
    first_failure: Option<Instant>,
    failing_for: Duration,
}

impl StallWatch {
    pub fn new(now: Instant) -> Self {
        Self {
            waiting_at: None,
            moved: now,
            read: now,
            fed: now,
            trying_since: now,
            first_failure: None,
            failing_for: Duration::ZERO,
        }
    }

    pub fn note_position(&mut self, waiting_at: Option<u64>, now: impl FnOnce() -> Instant) {
        if std::mem::replace(&mut self.waiting_at, waiting_at) != waiting_at {
            self.moved = now();
        }
    }

    pub fn note_read(&mut self, has_records: bool, now: Instant) {
        self.read = now;
        self.first_failure = None;
        self.failing_for = Duration::ZERO;
        self.trying_since = now;
        if has_records {
            self.fed = now;
        }
    }

    pub fn note_failure(&mut self, now: Instant) {
        self.failing_for = now - *self.first_failure.get_or_insert(now);
    }

    pub fn note_released(&mut self, now: Instant) {
        self.trying_since = now;
    }

    pub fn unread_for(&self, now: Instant) -> Duration {
        now - self.read
    }

    pub fn stall(&self, reading: Reading, limits: StallLimits, now: Instant) -> Option<Stall> {
        let StallLimits { settling, poll_interval, grace } = limits;
        let has_waiting_records = self.waiting_at.is_some();
        let stood_for = now - self.moved;
        // Many processors checkpoint only when they get records, so a lull earns them the grace.
        let is_fed_in_vain = settling.by_checkpoints && self.fed - self.moved >= settling.within;
        if has_waiting_records && (is_fed_in_vain || stood_for >= settling.within.saturating_add(grace)) {
            return Some(Stall::Unsettled);
        }
        let is_read_overdue = now - self.trying_since >= poll_interval.saturating_add(grace);
        match reading {
            // Short waits between the failures must not hide them.
            Reading::Trying | Reading::HeldBack if self.failing_for >= grace => Some(Stall::Unread),
            Reading::Trying if is_read_overdue => Some(Stall::Unread),
            Reading::HeldBack if is_read_overdue && !has_waiting_records && stood_for >= grace => Some(Stall::Waiting),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_mins(1);

    fn limits(within: Duration, by_checkpoints: bool) -> StallLimits {
        StallLimits::new(Settling { within, by_checkpoints }, Duration::ZERO, Duration::from_secs(5))
    }

    #[test]
    fn a_position_may_stand_for_the_sinks_own_wait_and_the_grace() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut watch = StallWatch::new(start);
        watch.note_position(Some(0), || at(100));
        watch.note_position(Some(0), || at(150));
        assert_eq!(watch.stall(Reading::Done, limits(MINUTE, false), at(184)), None);
        assert_eq!(watch.stall(Reading::Done, limits(MINUTE, false), at(185)), Some(Stall::Unsettled));
        watch.note_position(Some(1), || at(185));
        assert_eq!(watch.stall(Reading::HeldBack, limits(MINUTE, false), at(200)), None);
        watch.note_read(true, at(245));
        assert_eq!(watch.stall(Reading::Trying, limits(MINUTE, false), at(245)), None);
        assert_eq!(watch.stall(Reading::Trying, limits(MINUTE, true), at(245)), Some(Stall::Unsettled));
    }

    #[test]
    fn reads_are_overdue_even_while_the_sink_may_wait() {
        let start = Instant::now();
        let late = start + Duration::from_secs(25);
        let mut watch = StallWatch::new(start);
        assert_eq!(watch.stall(Reading::HeldBack, limits(MINUTE, false), late), Some(Stall::Waiting));
        assert_eq!(watch.stall(Reading::Done, limits(MINUTE, false), late), None);
        watch.note_position(Some(0), || start);
        assert_eq!(watch.stall(Reading::Trying, limits(MINUTE, false), late), Some(Stall::Unread));
        watch.note_released(late);
        assert_eq!(watch.stall(Reading::Trying, limits(MINUTE, false), late), None);
        watch.note_failure(start);
        watch.note_failure(late);
        assert_eq!(watch.stall(Reading::HeldBack, limits(MINUTE, false), late), Some(Stall::Unread));
    }
}
