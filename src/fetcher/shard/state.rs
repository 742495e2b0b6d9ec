//! All that is known of one shard while it is read: its ledger, and what status and event time need.

use std::time::Duration;
use tokio::sync::mpsc;

use super::feed::ShardMessage;
use super::ledger::Ledger;
use super::loss::RetentionWatch;
use super::stall::{Reading, StallLimits, StallWatch};
use crate::fetcher::subtask::watermarks::ShardTime;
use crate::memory::Reservation;
use crate::record::{Activity, Checkpoint, Completion, Holding, Progress, Reason, Stall};
use crate::util::time;

/// A shard whose oldest pending record is younger counts as caught up.
const CAUGHT_UP: Duration = Duration::from_secs(2);
/// A read that is this late adds to the lag. A quiet subscription gets an event every 5 s.
const LATE_READ: Duration = Duration::from_secs(7);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub records: u64,
    pub bytes: u64,
    pub throttles: u64,
}

/// The oldest record that the sink has failed on.
#[derive(Debug)]
struct BlockedRecord {
    offset: u64,
    message: String,
}

/// A shard sink's problem with this shard.
#[derive(Debug)]
pub(crate) struct SinkError {
    pub message: String,
    /// It is over once the sink has accepted all before this offset. None if the sink itself will say so.
    pub ends_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SinkWait {
    Acknowledgement,
    Memory,
}

/// What a shard's coordinator must hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Milestone {
    /// The sink has accepted all that a bounded run waits for.
    Goal,
    End,
}

#[derive(Debug)]
pub(crate) struct ShardState {
    pub ledger: Ledger<Reservation>,
    pub time: ShardTime,
    pub retention: RetentionWatch,
    pub stall_watch: StallWatch,
    /// Why the shard's task is not reading, if it is not.
    pub blocked_on: Option<Activity>,
    /// How far the last read was behind the shard's newest record.
    pub read_lag: Option<Duration>,
    pub is_fetched_to_goal: bool,
    /// `source.until`, once reading has stopped there.
    pub stopped_at: Option<i64>,
    /// None with a keyed sink. Messages are sent under the shard's lock, so they keep the order of its changes.
    inbox: Option<mpsc::UnboundedSender<ShardMessage>>,
    /// A shard sink has yet to close the shard. Until it has, the shard has not ended.
    pub is_open_in_sink: bool,
    /// The sink settles when it is asked to. So a bounded run waits for that, and snapshots tell how far it has got.
    pub can_flush: bool,
    /// The reads of this session have fetched all that arrived before this time.
    fetched_before: Option<i64>,
    /// When the last record arrived that this session has fetched.
    newest_arrival: Option<i64>,
    pub totals: Totals,
    pub is_revoked: bool,
    pub sink_error: Option<SinkError>,
    blocked: Option<BlockedRecord>,
}

/// One owned shard as it is now.
#[derive(Clone, Debug)]
pub(crate) struct ShardReport {
    pub checkpoint: Checkpoint,
    pub activity: Activity,
    pub lag: Option<Duration>,
    /// The age of the oldest record that was read and is not settled.
    pub unsettled: Duration,
    pub stall: Option<Stall>,
    pub totals: Totals,
    /// A bounded run need not wait for it.
    pub is_done: bool,
    pub stopped_at: Option<i64>,
    pub completion: Option<Completion>,
    pub retention: Option<Duration>,
}

impl ShardReport {
    pub fn holding(&self) -> Holding {
        Holding {
            activity: self.activity.clone(),
            lag_ms: self.lag.map(time::millis),
            unsettled_ms: (!self.unsettled.is_zero()).then(|| time::millis(self.unsettled)),
            stall: self.stall,
            retention_ms: self.retention.map(time::millis),
            stopped_at: self.stopped_at,
            completion: self.completion,
        }
    }
}

impl ShardState {
    pub fn new(checkpoint: Checkpoint) -> Self {
        Self {
            retention: RetentionWatch::new(checkpoint.through),
            ledger: Ledger::new(checkpoint),
            time: ShardTime::default(),
            stall_watch: StallWatch::new(time::now()),
            blocked_on: None,
            read_lag: None,
            is_fetched_to_goal: false,
            stopped_at: None,
            inbox: None,
            is_open_in_sink: false,
            can_flush: false,
            fetched_before: None,
            newest_arrival: None,
            totals: Totals::default(),
            is_revoked: false,
            sink_error: None,
            blocked: None,
        }
    }

    pub fn is_ended(&self) -> bool {
        self.ledger.is_ended() && !self.is_open_in_sink
    }

    pub fn milestone(&self) -> Option<Milestone> {
        if self.is_ended() {
            return Some(Milestone::End);
        }
        let is_done = if self.can_flush { self.ledger.is_empty() } else { self.ledger.is_all_accepted() };
        (self.is_fetched_to_goal && is_done).then_some(Milestone::Goal)
    }

    /// What reading waits for, where a sink that settles late can help.
    pub fn wait_for_sink(&self) -> Option<SinkWait> {
        if !self.can_flush || self.ledger.is_empty() {
            return None;
        }
        match self.blocked_on.as_ref().map(|activity| activity.reason) {
            _ if self.is_fetched_to_goal => Some(SinkWait::Acknowledgement),
            Some(Reason::Aligned) => Some(SinkWait::Acknowledgement),
            Some(Reason::BudgetFull) => Some(SinkWait::Memory),
            _ => None,
        }
    }

    /// From now on the shard's pages go to a shard sink, which must also close it.
    pub fn open_inbox(&mut self) -> mpsc::UnboundedReceiver<ShardMessage> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.inbox = Some(sender);
        self.is_open_in_sink = true;
        receiver
    }

    pub fn has_inbox(&self) -> bool {
        self.inbox.is_some()
    }

    pub fn send(&self, message: ShardMessage) {
        if let Some(inbox) = &self.inbox {
            inbox.send(message).ok();
        }
    }

    /// The shard has no more records.
    pub fn note_fetched_to_end(&mut self) {
        if !std::mem::replace(&mut self.ledger.is_fetched_to_end, true) {
            self.send(ShardMessage::End);
        }
    }

    /// The ledger's, but a shard has ended only once its sink has closed it too.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.ledger.checkpoint();
        checkpoint.ended = self.is_ended();
        checkpoint
    }

    /// Takes a read's last arrival, and the time before which it proves that nothing else is unread.
    pub fn note_fetched(&mut self, newest: Option<i64>, empty_until: Option<i64>) {
        self.newest_arrival = self.newest_arrival.max(newest);
        self.fetched_before = self.fetched_before.max(newest).max(empty_until);
    }

    pub fn completion(&self, idle_after: Option<Duration>) -> Option<Completion> {
        if !self.can_flush {
            return None;
        }
        let settled_before = self.ledger.oldest_unsettled().or(self.fetched_before)?;
        // A bounded run does not stay to see a shard become idle, so arrival times must tell.
        let quiet_for = self.newest_arrival.map_or(Duration::MAX, |newest| time::between(newest, settled_before));
        let is_idle_at_goal =
            self.milestone().is_some() && idle_after.is_some_and(|idle_after| quiet_for >= idle_after);
        Some(Completion { settled_before, is_idle: is_idle_at_goal || self.progress(idle_after) == Progress::Idle })
    }

    pub fn note_blocked_record(&mut self, offset: u64, message: String) {
        if self.blocked_record().is_none_or(|older| offset <= older.offset) {
            self.blocked = Some(BlockedRecord { offset, message });
        }
    }

    pub fn note_accepted_until(&mut self, next_offset: u64) {
        self.sink_error.take_if(|sink_error| sink_error.ends_at.is_some_and(|ends_at| ends_at <= next_offset));
    }

    fn sink_problem(&self) -> Option<&String> {
        self.blocked_record()
            .map(|blocked| &blocked.message)
            .or(self.sink_error.as_ref().map(|sink_error| &sink_error.message))
    }

    fn blocked_record(&self) -> Option<&BlockedRecord> {
        self.blocked.as_ref().filter(|blocked| self.ledger.is_pending(blocked.offset))
    }

    pub fn progress(&self, idle_after: Option<Duration>) -> Progress {
        self.time.progress(&self.ledger, self.blocked_on.is_none(), idle_after)
    }

    pub fn alignment(&self, idle_after: Option<Duration>) -> Progress {
        // A sink that cannot be asked to settle, such as a KCL processor, may need more records before it does.
        let watermark = if self.can_flush { self.ledger.watermark() } else { self.ledger.accepted_watermark() };
        match self.milestone() {
            Some(_) => Progress::Idle,
            None => self.time.alignment(&self.ledger, watermark, self.blocked_on.is_none(), idle_after),
        }
    }

    /// Call it after each change.
    pub fn watch_position(&mut self) {
        // A sink that hangs in its close holds the shard's children back.
        let is_closing = self.ledger.is_ended() && self.is_open_in_sink;
        let waiting_at = if is_closing { Some(self.ledger.next_offset()) } else { self.ledger.waiting_at() };
        self.stall_watch.note_position(waiting_at, time::now);
    }

    fn reading(&self) -> Reading {
        match self.blocked_on.as_ref().map(|activity| activity.reason) {
            _ if self.ledger.is_fetched_to_end || self.is_fetched_to_goal => Reading::Done,
            None | Some(Reason::Throttled | Reason::ReadFailing) => Reading::Trying,
            Some(_) => Reading::HeldBack,
        }
    }

    /// While a shard is not read, nothing shows that its newest record is not as new as can be.
    fn lag_of_reading(&self, poll_interval: Duration) -> Option<Duration> {
        let unread_for = self.stall_watch.unread_for(time::now());
        let is_late = self.blocked_on.is_some() || unread_for > poll_interval.saturating_add(LATE_READ);
        let lag = self.read_lag?;
        Some(if is_late && self.reading() != Reading::Done { lag.saturating_add(unread_for) } else { lag })
    }

    fn activity(&self, lag: Option<Duration>, stall: Option<Stall>, limits: StallLimits) -> Activity {
        if let Some(message) = self.sink_problem() {
            return Activity::new(Reason::SinkFailing, message);
        }
        match (&self.blocked_on, stall) {
            (_, Some(Stall::Unsettled)) if limits.settling.by_checkpoints => Activity::new(
                Reason::NotCheckpointing,
                "not checkpointing: the processor has had records for longer than sink.checkpoint_timeout",
            ),
            (Some(blocked_on), _) => blocked_on.clone(),
            (None, Some(Stall::Unread)) => Activity::new(Reason::Stalled, "stalled: reads get no answer"),
            (None, Some(_)) => Activity::new(Reason::Stalled, "stalled: the sink has not settled its oldest record"),
            _ if self.read_lag == Some(Duration::ZERO) && lag < Some(CAUGHT_UP) => {
                Activity::new(Reason::CaughtUp, "caught up")
            }
            _ => Activity::new(Reason::CatchingUp, "catching up"),
        }
    }

    /// `overriding` is what holds every shard of the subtask, if anything does.
    pub fn report(&self, overriding: Option<&Activity>, limits: StallLimits, now: i64) -> ShardReport {
        let age = |arrival| time::between(arrival, now);
        // Delivery may be further behind than reading.
        let lag = self.lag_of_reading(limits.poll_interval).max(self.ledger.oldest_pending().map(age));
        let stall = self.stall_watch.stall(self.reading(), limits, time::now());
        let activity = match overriding {
            _ if self.is_ended() => Activity::ended(),
            Some(overriding) => overriding.clone(),
            None => self.activity(lag, stall, limits),
        };
        let is_done = self.milestone().is_some();
        ShardReport {
            checkpoint: self.checkpoint(),
            activity,
            lag,
            unsettled: self.ledger.oldest_unsettled().map(age).unwrap_or_default(),
            stall,
            totals: self.totals,
            is_done,
            stopped_at: self.stopped_at,
            completion: None,
            retention: None,
        }
    }
}
