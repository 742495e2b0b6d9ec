//! Works out one subtask's watermark and alignment at their intervals, and publishes them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handle::SubtaskHandle;
use super::ownership::Ownership;
use super::readers::Readers;
use super::watermarks::Timeline;
use crate::fetcher::control::Control;
use crate::fetcher::settings::FetcherSettings;
use crate::record::Progress;
use crate::util::time;

const ALIGNMENT_TICK: Duration = Duration::from_millis(20);
/// An ended shard holds the watermark until its children are listed, for at most so many discovery intervals.
const LISTINGS_FOR_CHILDREN: u32 = 3;

pub(crate) struct WatermarkEmitter {
    settings: Arc<FetcherSettings>,
    control: Control,
    subtask: Arc<SubtaskHandle>,
    pub timeline: Timeline,
    pub watermark_at: Instant,
    /// None without `watermarks.max_lookahead`.
    pub alignment_at: Option<Instant>,
}

impl WatermarkEmitter {
    pub fn new(settings: Arc<FetcherSettings>, control: Control, subtask: Arc<SubtaskHandle>) -> Self {
        let watermarks = &settings.watermarks;
        let stored = *subtask.watermark.lock();
        Self {
            timeline: Timeline::new(subtask.subtask, stored),
            watermark_at: time::later(time::now(), watermarks.interval),
            alignment_at: watermarks.max_lookahead.map(|_| time::now()),
            settings,
            control,
            subtask,
        }
    }

    pub fn advance_watermark<T>(&mut self, readers: &Readers<T>, ownership: &Ownership) {
        let now = time::now();
        let settings = &self.settings;
        let grace = settings.source.discovery_interval.saturating_mul(LISTINGS_FOR_CHILDREN);
        let live = |key: &_| readers.read(key, |state| state.ledger.watermark()).flatten();
        let unread = ownership.unread_progress(live, |ended_at| now - ended_at <= grace);
        let read = readers.map(|key, state| {
            if state.is_ended() && ownership.has_children(key) {
                Progress::Idle
            } else {
                state.progress(settings.watermarks.idle_after)
            }
        });
        if let Some(event) = self.timeline.advance(read.fold(unread, Progress::min)) {
            *self.subtask.watermark.lock() = self.timeline.watermark;
            self.control.emit(event);
        }
        self.watermark_at = time::later(now, settings.watermarks.interval);
    }

    /// What this subtask holds the shards of the whole job to.
    pub fn alignment<T>(&self, readers: &Readers<T>) -> Progress {
        let idle_after = self.settings.watermarks.idle_after;
        readers.map(|_, state| state.alignment(idle_after)).min().unwrap_or(Progress::Idle)
    }

    pub fn align<T>(&mut self, readers: &Readers<T>) {
        let own = self.alignment(readers);
        if self.subtask.alignment.read(|alignment| alignment.own != own) {
            self.subtask.alignment.update(|alignment| alignment.own = own);
        }
        // Each tick looks at every shard, so many shards get fewer ticks.
        self.alignment_at = Some(time::now() + ALIGNMENT_TICK * (1 + readers.len() as u32 / 100));
    }
}
