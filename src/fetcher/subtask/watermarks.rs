//! From the shards' watermarks to the subtask's, with idleness and alignment.

use std::time::{Duration, Instant};

use crate::fetcher::shard::ledger::Ledger;
use crate::memory::Memory;
use crate::record::{Event, Progress, Subtask};
use crate::util::time;

/// With idleness off, a shard that gives no event time for this long stops holding others back all the same.
const QUIET_FOR_ALIGNMENT: Duration = Duration::from_secs(30);

/// Reads in a row that all showed the same. Time without a read proves nothing, so it ends at the last of them.
#[derive(Clone, Copy, Debug)]
struct Period {
    first_read: Instant,
    last_read: Instant,
}

impl Period {
    fn extended(period: Option<Self>, now: Instant) -> Self {
        Self { first_read: period.map_or(now, |period| period.first_read), last_read: now }
    }

    fn length(self) -> Duration {
        self.last_read - self.first_read
    }
}

/// What the reads of one shard have shown of its event time.
#[derive(Debug, Default)]
pub(crate) struct ShardTime {
    /// The shard was caught up and empty.
    quiet: Option<Period>,
    /// The shard was quiet, or gave only records without a usable event time.
    timeless: Option<Period>,
}

impl ShardTime {
    pub fn note_read(&mut self, has_records: bool, is_caught_up: bool, now: Instant) {
        self.quiet = (is_caught_up && !has_records).then(|| Period::extended(self.quiet, now));
        self.timeless = (is_caught_up || has_records).then(|| Period::extended(self.timeless, now));
    }

    pub fn note_event_time(&mut self) {
        self.timeless = None;
    }

    fn quiet_for(&self, ledger: &Ledger<impl Memory>, is_reading: bool) -> Option<Duration> {
        if is_reading && ledger.is_empty() { self.quiet.map(Period::length) } else { None }
    }

    /// How the shard bounds the subtask's watermark. One that is held up or failing, not `is_reading`, is never idle.
    pub fn progress(&self, ledger: &Ledger<impl Memory>, is_reading: bool, idle_after: Option<Duration>) -> Progress {
        let is_idle = idle_after.is_some() && self.quiet_for(ledger, is_reading) >= idle_after;
        if is_idle { Progress::Idle } else { Progress::at(ledger.watermark()) }
    }

    /// What the shard holds others to. One that cannot move by being waited for holds nobody.
    pub fn alignment(
        &self,
        ledger: &Ledger<impl Memory>,
        watermark: Option<i64>,
        is_reading: bool,
        idle_after: Option<Duration>,
    ) -> Progress {
        let is_timeless =
            self.timeless.is_some_and(|period| period.length() >= idle_after.unwrap_or(QUIET_FOR_ALIGNMENT));
        match Progress::at(watermark) {
            _ if is_timeless => Progress::Idle,
            Progress::Unknown if self.quiet_for(ledger, is_reading).is_some() || ledger.has_position() => {
                Progress::Idle
            }
            progress => progress,
        }
    }
}

/// The slowest shard of this subtask, and of the others.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Alignment {
    pub own: Progress,
    pub peers: Progress,
}

impl Alignment {
    /// Whether a shard that has fetched up to the watermark `fetched` may fetch more.
    ///
    /// The slowest shard waits at most for its own records to settle, since it is the floor.
    pub fn admits(self, shard: Progress, fetched: Option<i64>, lookahead: Duration) -> bool {
        match (self.own.min(self.peers), shard) {
            (_, Progress::Idle) | (Progress::Idle, _) => true,
            (_, Progress::Unknown) if fetched.is_none() => true,
            (Progress::At(floor), _) => fetched <= Some(floor.saturating_add(time::millis(lookahead))),
            (Progress::Unknown, _) => false,
        }
    }
}

/// Turns the lowest of the shards' progress into events.
///
/// Invariant: the watermark never goes back, also across a restart.
#[derive(Debug)]
pub(crate) struct Timeline {
    subtask: Subtask,
    /// It starts at the stored one.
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
