//! Keeps the records of parked keys from a shard sink, so that they do not overtake what is parked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::shard_sink::Slice;
use crate::dmux::{Sideline, Stats, retry_forever, warn_of_followers};
use crate::record::Record;
use crate::sideline::StoreSideline;
use crate::util::{Result, WarningLimit};

pub(super) struct Diversion {
    sideline: StoreSideline,
    stats: Arc<Stats>,
    warnings: WarningLimit,
}

impl Diversion {
    pub fn new(sideline: StoreSideline, stats: Arc<Stats>) -> Self {
        Self { sideline, stats, warnings: WarningLimit::default() }
    }

    /// Parks the records of `slice` whose key is parked, and gives their places in ascending order.
    pub async fn park_followers(&self, slice: &Slice) -> Result<Vec<usize>> {
        let mut probe = Record { page: slice.page.clone(), index: slice.indexes.start, value: Ok(()) };
        retry_forever(|| self.sideline.refresh(std::slice::from_ref(&probe))).await?;
        if self.sideline.is_empty() {
            return Ok(Vec::new());
        }
        // Once a key has a parked record here, all its later ones are asked about again, in order.
        let mut by_key = BTreeMap::<&str, Vec<Record>>::new();
        for record in slice.records() {
            probe.index = record.index;
            if let Some(key) = record.key().filter(|key| by_key.contains_key(key) || self.sideline.is_parked(&probe)) {
                by_key.entry(key).or_default().push(probe.clone());
            }
        }
        let mut parked = Vec::new();
        for records in by_key.values() {
            let count = self.follow(records).await?;
            parked.extend(records[..count].iter().map(|record| record.index));
        }
        parked.sort_unstable();
        self.stats.parked_keys.store(Sideline::<Record>::parked_keys(&self.sideline) as u64, Relaxed);
        Ok(parked)
    }

    /// Gives how many records were parked before a replay handed their key back.
    async fn follow(&self, records: &[Record]) -> Result<usize> {
        let mut count = 0;
        while records.get(count).is_some_and(|next| self.sideline.is_parked(next)) {
            count += retry_forever(|| self.sideline.follow(&records[count..])).await?;
        }
        if count > 0 {
            self.stats.parked_records.fetch_add(count as u64, Relaxed);
            warn_of_followers(&self.warnings, &records[..count]);
        }
        Ok(count)
    }
}
