//! The sideline of a shard sink. It parks what the sink rejects, and keeps later records from overtaking what is parked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::slice::Slice;
use crate::dmux::{Cause, Failure, Item, Sideline, Stats, retry_forever, warn_of_followers, warn_of_parking};
use crate::record::Record;
use crate::sideline::StoreSideline;
use crate::util::{Result, WarningLimit};

pub(super) struct Diversion {
    sideline: StoreSideline,
    /// 0 where the sideline is off, so that only keys of earlier runs are parked.
    max_keys: usize,
    stats: Arc<Stats>,
    warnings: WarningLimit,
}

impl Diversion {
    pub fn new(sideline: StoreSideline, max_keys: usize, stats: Arc<Stats>) -> Self {
        Self { sideline, max_keys, stats, warnings: WarningLimit::default() }
    }

    fn parked_keys(&self) -> usize {
        Sideline::<Record>::parked_keys(&self.sideline)
    }

    /// Parks the record at `index` with its key, and takes it out of `slice`. False if the sideline is off or full.
    pub async fn park(&self, slice: &mut Slice, index: usize, failure: &Failure, attempts: u32) -> Result<bool> {
        if self.max_keys > 0 && self.parked_keys() >= self.max_keys {
            // A replay may have handed keys back.
            retry_forever(|| Sideline::<Record>::refresh(&self.sideline, &[])).await?;
        }
        if self.parked_keys() >= self.max_keys {
            return Ok(false);
        }
        let record = Record { page: slice.page.clone(), index, value: Ok(()) };
        warn_of_parking(&self.warnings, &record, failure);
        let cause = Cause { error: failure.to_string(), attempts, holds_key: Item::key(&record).is_some() };
        retry_forever(|| self.sideline.park(&record, &cause)).await?;
        self.stats.parked_records.fetch_add(1, Relaxed);
        slice.skip([index]);
        Ok(true)
    }

    /// Parks the records of `slice` whose key is parked, and takes them out of it.
    pub async fn park_followers(&self, slice: &mut Slice) -> Result<()> {
        let mut probe = Record { page: slice.page.clone(), index: slice.indexes.start, value: Ok(()) };
        retry_forever(|| self.sideline.refresh(std::slice::from_ref(&probe))).await?;
        if self.sideline.is_empty() {
            return Ok(());
        }
        // Once a key has a parked record here, all its later ones are asked about again, in order.
        let mut by_key = BTreeMap::<&str, Vec<Record>>::new();
        for record in slice.records() {
            probe.index = record.index;
            if let Some(key) = record.key()
                && (by_key.contains_key(key) || self.sideline.is_parked(&probe))
            {
                by_key.entry(key).or_default().push(probe.clone());
            }
        }
        let mut parked = Vec::new();
        for records in by_key.values() {
            let count = self.follow(records).await?;
            parked.extend(records[..count].iter().map(|record| record.index));
        }
        slice.skip(parked);
        self.stats.parked_keys.store(self.parked_keys() as u64, Relaxed);
        Ok(())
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
