//! How far a whole job has got, for a sink that marks what is complete.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::fetcher::{ARRIVAL_DISORDER_MS, FetcherHandle, FetcherSettings, on_time_settled_before};
use crate::source::Listed;
use crate::state::{EarlierRecords, JobState, Loader};
use crate::util::{Result, time};

/// Reads the snapshots of all the job's subtasks.
pub struct JobProgress {
    pub(super) fetcher: FetcherHandle,
    pub(super) settings: Arc<FetcherSettings>,
    pub(super) loader: Loader,
}

/// The event times for which a destination has every record that was on time. Times are epoch milliseconds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Completeness {
    /// The job's generation. A reset begins a new one, and the times may then go back.
    pub generation: u64,
    /// All before this time is settled. None while some shard has not told its time.
    pub settled_before: Option<i64>,
    /// Records up to this time may have gone to another sink.
    pub last_missing: Option<i64>,
}

impl JobProgress {
    /// The stream service's time.
    pub fn now(&self) -> i64 {
        self.fetcher.streams.clock.now()
    }

    /// The job's generation, as this process knows it.
    pub fn generation(&self) -> u64 {
        self.fetcher.control.generation()
    }

    /// Asking more often than this shows nothing new.
    pub fn snapshot_interval(&self) -> Duration {
        self.settings.snapshots.interval
    }

    /// Asks the store. `earlier` is what the job had settled when the destination was begun, if the sink has noted that.
    pub async fn completeness(&mut self, earlier: Option<EarlierRecords>) -> Result<Completeness> {
        let state = self.loader.look().await?;
        let watermarks = &self.settings.watermarks;
        let out_of_orderness = watermarks.has_event_time().then_some(watermarks.out_of_orderness);
        let settled_before = on_time_settled_before(&state, &self.fetcher.streams.listings(), out_of_orderness);
        let before_switch = self.fetcher.store.job_identity().await?.earlier_records;
        let last_missing =
            before_switch.into_iter().chain(earlier).map(|earlier| self.last_missing(earlier, &state)).max();
        Ok(Completeness { generation: state.generation(), settled_before, last_missing })
    }

    fn last_missing(&self, earlier: EarlierRecords, state: &JobState) -> i64 {
        let of_stream = |listed: &Listed| {
            let is_imported = state.origin.shards.iter().any(|shard| *shard.stream() == *listed.stream);
            let is_reset = state.origin.of_stream(&listed.stream) > earlier.generation && !is_imported;
            match state.origin.streams.iter().find(|start| *start.stream == *listed.stream) {
                // A reset stores all from its start on.
                Some(reset) if is_reset => {
                    let oldest = listed.retention.map_or(i64::MIN, |kept| reset.decided - time::millis(kept));
                    earlier.until.min(reset.start.unwrap_or(oldest))
                }
                _ => earlier.until,
            }
        };
        let listings = self.fetcher.streams.listings();
        let arrival = listings.iter().map(|listed| of_stream(listed)).max().unwrap_or(earlier.until);
        let watermarks = &self.settings.watermarks;
        let lead = if watermarks.has_event_time() { time::millis(watermarks.max_future) } else { 0 };
        arrival.saturating_add(ARRIVAL_DISORDER_MS).saturating_add(lead)
    }
}

impl Clone for JobProgress {
    fn clone(&self) -> Self {
        Self { fetcher: self.fetcher.clone(), settings: self.settings.clone(), loader: self.loader.sibling() }
    }
}

impl fmt::Debug for JobProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobProgress").finish_non_exhaustive()
    }
}
