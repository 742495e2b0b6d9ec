//! From the shards' watermarks to the subtask's, with idleness and alignment.

use std::time::Duration;

use tokio::time::Instant;

use super::shared::ShardState;
use crate::model::{Event, Progress, Subtask, time};

/// With idleness off, a shard that gives no event time for this long stops holding others back all the same.
const QUIET_FOR_ALIGNMENT: Duration = Duration::from_secs(30);

/// For how long reads have shown a shard to be caught up and empty. Time without a read proves nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Quiet(Option<(Instant, Duration)>);

impl Quiet {
    pub fn note_read(&mut self, is_quiet: bool, now: Instant) {
        let since = self.0.map_or(now, |(since, _)| since);
        self.0 = is_quiet.then(|| (since, now - since));
    }
}

impl ShardState {
    fn quiet_for(&self) -> Option<Duration> {
        self.quiet.0.filter(|_| self.obstacle.is_none() && self.ledger.is_empty()).map(|(_, length)| length)
    }

    pub fn progress(&self, idle_after: Option<Duration>) -> Progress {
        let is_idle = idle_after.is_some() && self.quiet_for() >= idle_after;
        if is_idle { Progress::Idle } else { Progress::at(self.ledger.watermark()) }
    }

    /// What the shard holds others to. One that cannot move by being waited for holds nobody.
    pub fn alignment(&self, idle_after: Option<Duration>) -> Progress {
        let is_finished = self.ledger.is_empty() && (self.ledger.is_fetched_to_end || self.has_reached_goal);
        let is_timeless =
            self.timeless.0.is_some_and(|(_, length)| length >= idle_after.unwrap_or(QUIET_FOR_ALIGNMENT));
        match Progress::at(self.ledger.watermark()) {
            _ if is_finished || is_timeless => Progress::Idle,
            Progress::Unknown if self.quiet_for().is_some() || self.ledger.has_position() => Progress::Idle,
            progress => progress,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Alignment {
    pub own: Progress,
    pub peers: Progress,
}

impl Alignment {
    /// Whether a shard may fetch. The slowest waits at most for its own records to settle, since it is the floor.
    pub fn admits(self, shard: Progress, fetched: i64, lookahead: Duration) -> bool {
        match (self.own.min(self.peers), shard) {
            (_, Progress::Idle) | (Progress::Idle, _) => true,
            (_, Progress::Unknown) if fetched == i64::MIN => true,
            (Progress::At(floor), _) => fetched <= floor.saturating_add(time::millis(lookahead)),
            (Progress::Unknown, _) => false,
        }
    }
}

/// Turns the lowest of the shards' progress into events.
#[derive(Debug)]
pub(super) struct Timeline {
    subtask: Subtask,
    /// It starts at the stored one, so it never goes back.
    pub watermark: Option<i64>,
    pub is_idle: bool,
    /// Whether the sink knows `watermark` to be the latest news.
    is_announced: bool,
}

impl Timeline {
    pub fn new(subtask: Subtask, stored: Option<i64>) -> Self {
        Self { subtask, watermark: stored, is_idle: false, is_announced: false }
    }

    pub fn advance(&mut self, lowest: Progress) -> Option<Event> {
        let subtask = self.subtask;
        let was_idle = std::mem::replace(&mut self.is_idle, lowest == Progress::Idle);
        if self.is_idle {
            self.is_announced = false;
            return (!was_idle).then_some(Event::Idle { subtask });
        }
        let timestamp = match (lowest.time(), self.watermark) {
            (Some(time), last) if Some(time) > last || (Some(time) == last && !self.is_announced) => time,
            // Waking is news even where the shard that woke is behind.
            (_, Some(last)) if was_idle => last,
            _ => return None,
        };
        self.watermark = Some(timestamp);
        self.is_announced = true;
        Some(Event::Watermark { subtask, timestamp })
    }
}
