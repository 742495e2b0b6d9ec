//! Gives each record of a shard its value, its event time, and the watermark that holds once it is settled.
//!
//! A record that the filter refuses is dropped here. It keeps its offset and moves the watermark, so a change of the
//! filter changes neither.

use std::ops::Range;
use std::sync::Arc;

use crate::codec::event_time::TimePointer;
use crate::fetcher::hooks::{Deserializer, WatermarkAssigner};
use crate::fetcher::settings::FetcherSettings;
use crate::record::{Page, RawRecord, Shard, Value};
use crate::source::decode::{Filter, Subject};
use crate::util::time;

pub(crate) type AssignerFactory<T> = Box<dyn Fn(&Shard) -> Box<dyn WatermarkAssigner<T>> + Send + Sync>;

pub(crate) struct Hooks<T> {
    pub deserializer: Box<dyn Deserializer<T>>,
    pub assigners: Option<AssignerFactory<T>>,
    pub pointer: Option<TimePointer>,
    pub filter: Option<Filter>,
}

pub(crate) struct TimestampAssigner<T> {
    hooks: Arc<Hooks<T>>,
    subject: Subject,
    /// Some record of the shard has met the filter's conditions.
    has_matched: bool,
    assigner: Option<Box<dyn WatermarkAssigner<T>>>,
    delay: i64,
    max_future: i64,
    /// The watermark that holds once all that was stamped is settled.
    pub watermark: Option<i64>,
}

pub(crate) struct Stamped<T> {
    /// One for each record that is not dropped.
    pub values: Vec<Value<T>>,
    /// Some record has a usable event time.
    pub has_time: bool,
    pub counts: Counts,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub without_time: u64,
    pub in_future: u64,
    pub filtered: u64,
    /// Those that met the filter's conditions. One that could not be decoded is not among them.
    pub matched: u64,
    /// The page's first filtered record has no JSON for the filter to look into. Only asked while nothing matches.
    pub misses_json: bool,
}

impl<T: 'static> TimestampAssigner<T> {
    pub fn new(hooks: Arc<Hooks<T>>, shard: &Shard, settings: &FetcherSettings, watermark: Option<i64>) -> Self {
        Self {
            assigner: hooks.assigners.as_ref().map(|make| make(shard)),
            subject: settings.source.subject_of(shard.stream()),
            has_matched: false,
            hooks,
            delay: time::millis(settings.watermarks.out_of_orderness).saturating_add(1),
            max_future: time::millis(settings.watermarks.max_future),
            watermark,
        }
    }

    /// Records at `restored` were settled by an earlier run: they move the watermark, and are dropped.
    pub fn stamp(&mut self, page: &mut Page, restored: &[Range<usize>]) -> Stamped<T> {
        let mut stamped =
            Stamped { values: Vec::with_capacity(page.records.len()), has_time: false, counts: Counts::default() };
        let mut restored = restored.iter().cloned().flatten().peekable();
        for index in 0..page.records.len() {
            let record = page.record(index);
            let is_restored = restored.next_if_eq(&index).is_some();
            let delivered_before = stamped.values.len();
            let timestamp =
                if record.entry().is_dropped { None } else { self.examine(record, is_restored, &mut stamped) };

            let entry = &mut page.records.entries[index];
            entry.timestamp = timestamp.unwrap_or(entry.arrival);
            entry.watermark = self.watermark;
            entry.is_dropped = stamped.values.len() == delivered_before;
        }
        stamped
    }

    #[inline]
    fn is_filtered(&mut self, record: RawRecord<'_>, counts: &mut Counts) -> bool {
        let Some(filter) = &self.hooks.filter else { return false };
        if filter.passes(record, &self.subject) {
            counts.matched += u64::from(!record.entry().is_undecoded);
            self.has_matched |= counts.matched > 0;
            return false;
        }
        if counts.filtered == 0 && !self.has_matched && !record.entry().is_undecoded {
            counts.misses_json = filter.misses_json_in(record);
        }
        counts.filtered += 1;
        true
    }

    /// Adds the record's value if it is to be delivered, and gives its event time.
    #[inline]
    fn examine(&mut self, record: RawRecord<'_>, is_restored: bool, stamped: &mut Stamped<T>) -> Option<i64> {
        let is_filtered = !is_restored && self.is_filtered(record, &mut stamped.counts);
        let needs_value = !is_filtered || self.assigner.is_some();
        let value = needs_value.then(|| self.hooks.deserializer.deserialize(record).transpose()).flatten();
        let timestamp = match (&mut self.assigner, &self.hooks.pointer, &value) {
            (Some(assigner), _, Some(Ok(value))) => assigner.timestamp(record, value),
            (Some(_), _, _) => None,
            (None, Some(pointer), _) => pointer.find(record.data()),
            (None, None, _) => Some(record.arrival()),
        };

        let value = if !is_restored && !is_filtered { value } else { None };
        let is_counted = u64::from(value.is_some());
        match timestamp {
            None => stamped.counts.without_time += is_counted,
            Some(timestamp) if timestamp > record.arrival().saturating_add(self.max_future) => {
                stamped.counts.in_future += is_counted
            }
            Some(timestamp) => {
                stamped.has_time = true;
                let usual = timestamp.saturating_sub(self.delay);
                let watermark = self.assigner.as_mut().map_or(Some(usual), |assigner| assigner.watermark(usual));
                self.watermark = self.watermark.max(watermark);
            }
        }
        let describe = |cause| {
            Arc::new(format!("cannot deserialize record {} of {}: {cause:#}", record.sequence(), record.shard().key))
        };
        stamped.values.extend(value.map(|value| value.map_err(describe)));
        timestamp
    }
}
