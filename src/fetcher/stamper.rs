//! Gives each record of a shard its value, its event time, and the watermark that holds once it is settled.

use std::ops::Range;
use std::sync::Arc;

use super::{Deserializer, WatermarkAssigner, WatermarkSettings};
use crate::codec::pointer::TimePointer;
use crate::model::{Page, Shard, Value, time};

pub(super) type AssignerFactory<T> = Box<dyn Fn(&Shard) -> Box<dyn WatermarkAssigner<T>> + Send + Sync>;

pub(super) struct Hooks<T> {
    pub deserializer: Box<dyn Deserializer<T>>,
    pub assigners: Option<AssignerFactory<T>>,
    pub pointer: Option<TimePointer>,
}

pub(super) struct Stamper<T> {
    hooks: Arc<Hooks<T>>,
    assigner: Option<Box<dyn WatermarkAssigner<T>>>,
    delay: i64,
    max_future: i64,
    /// The watermark that holds once all that was stamped is settled.
    pub watermark: Option<i64>,
}

pub(super) struct Stamped<T> {
    /// One for each record that is not dropped.
    pub values: Vec<Value<T>>,
    /// Some record has a usable event time.
    pub has_time: bool,
    pub without_time: u64,
    pub in_future: u64,
}

impl<T: 'static> Stamper<T> {
    pub fn new(hooks: Arc<Hooks<T>>, shard: &Shard, settings: &WatermarkSettings, watermark: Option<i64>) -> Self {
        Self {
            assigner: hooks.assigners.as_ref().map(|make| make(shard)),
            hooks,
            delay: time::millis(settings.out_of_orderness).saturating_add(1),
            max_future: time::millis(settings.max_future),
            watermark,
        }
    }

    /// Records at `restored` were settled by an earlier run: they move the watermark, and are dropped.
    pub fn stamp(&mut self, page: &mut Page, restored: &[Range<usize>]) -> Stamped<T> {
        let mut stamped =
            Stamped { values: Vec::with_capacity(page.records.len()), has_time: false, without_time: 0, in_future: 0 };
        let mut restored = restored.iter().cloned().flatten().peekable();
        for index in 0..page.records.len() {
            let record = page.record(index);
            let is_restored = restored.next_if_eq(&index).is_some();
            let value =
                if record.entry().is_dropped { None } else { self.hooks.deserializer.deserialize(record).transpose() };
            let timestamp = match (&mut self.assigner, &self.hooks.pointer, &value) {
                _ if record.entry().is_dropped => None,
                (Some(assigner), _, Some(Ok(value))) => assigner.timestamp(record, value),
                (Some(_), _, _) => None,
                (None, Some(pointer), _) => pointer.find(record.data()),
                (None, None, _) => Some(record.arrival()),
            };
            let is_counted = u64::from(value.is_some() && !is_restored);
            match timestamp {
                None => stamped.without_time += is_counted,
                Some(timestamp) if timestamp > record.arrival().saturating_add(self.max_future) => {
                    stamped.in_future += is_counted
                }
                Some(timestamp) => {
                    stamped.has_time = true;
                    let usual = timestamp.saturating_sub(self.delay);
                    let watermark = self.assigner.as_mut().map_or(Some(usual), |assigner| assigner.watermark(usual));
                    self.watermark = self.watermark.max(watermark);
                }
            }
            let value = value.filter(|_| !is_restored).map(|value| {
                let place = || format!("record {} of {}", record.sequence(), record.shard().key);
                value.map_err(|cause| Arc::new(format!("cannot deserialize {}: {cause:#}", place())))
            });
            let entry = &mut page.records.entries[index];
            entry.timestamp = timestamp.unwrap_or(entry.arrival);
            entry.watermark = self.watermark;
            entry.is_dropped = value.is_none();
            stamped.values.extend(value);
        }
        stamped
    }
}
