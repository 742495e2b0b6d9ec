//! Each kind of problem that the fetcher goes on from, with its log line and its metric in one place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::fetcher::shard::loss::{Loss, OnDataLoss};
use crate::fetcher::shard::timestamps::Counts;
use crate::record::{ReportedProblem, ShardKey};
use crate::source::ReadError;
use crate::util::{Error, ErrorKind, LastError, Result, WarningLimit};

#[derive(Debug, Default)]
pub(crate) struct Counters {
    /// Fetched for delivery, by all shards that the process has ever read.
    pub records: AtomicU64,
    pub without_time: AtomicU64,
    pub in_future: AtomicU64,
    pub malformed: AtomicU64,
    pub out_of_range: AtomicU64,
    pub undecodable: AtomicU64,
    pub filtered: AtomicU64,
    pub possible_loss: AtomicU64,
    pub read_errors: AtomicU64,
    pub snapshot_errors: AtomicU64,
}

/// What can be amiss with a record that is handled all the same.
#[derive(Clone, Copy, Debug)]
pub(super) enum RecordAnomaly {
    MalformedAggregate,
    OutOfRange,
    WithoutTime,
    InFuture,
}

/// What the filter has made of one stream's pages.
#[derive(Debug, Default)]
struct FilterTally {
    has_matched: bool,
    pages_with_json: u64,
    pages_without_json: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    pub counters: Counters,
    pub last_error: LastError,
    listing_warnings: WarningLimit,
    read_warnings: WarningLimit,
    throttle_warnings: WarningLimit,
    /// One for each [`RecordAnomaly`], so that a frequent one hides no other.
    data_warnings: [WarningLimit; RecordAnomaly::InFuture as usize + 1],
    decode_warnings: WarningLimit,
    store_warnings: WarningLimit,
    filter_warnings: WarningLimit,
    /// By stream.
    filter_tallies: Mutex<BTreeMap<Arc<str>, FilterTally>>,
}

impl Health {
    fn warn(&self, limit: &WarningLimit, problem: String) {
        limit.warn(format_args!("{problem}"));
        self.last_error.set(problem);
    }

    pub(super) fn listing_failed(&self, error: &Error) {
        self.warn(&self.listing_warnings, format!("{error}; trying again"));
    }

    pub(super) fn read_failed(&self, shard: &ShardKey, error: &ReadError) {
        self.counters.read_errors.fetch_add(1, Relaxed);
        self.warn(&self.read_warnings, format!("cannot read {shard} for now: {error}; trying again"));
    }

    pub(super) fn throttled(&self, shard: &ShardKey, error: &ReadError) {
        self.warn(&self.throttle_warnings, format!("{shard} is throttled, and is read more slowly: {error}"));
    }

    pub(super) fn write_failed(&self, error: &Error) {
        self.counters.snapshot_errors.fetch_add(1, Relaxed);
        self.warn(&self.store_warnings, format!("the snapshot is not stored: {error}"));
    }

    pub(super) fn load_failed(&self, error: &Error) {
        self.warn(&self.store_warnings, format!("the job's positions cannot be read: {error}"));
    }

    pub(super) fn report_anomaly(&self, shard: &ShardKey, anomaly: RecordAnomaly, count: u64) {
        if count == 0 {
            return;
        }
        let (counter, message) = match anomaly {
            RecordAnomaly::MalformedAggregate => {
                (&self.counters.malformed, "look like KPL aggregates but are malformed, and are delivered whole")
            }
            RecordAnomaly::OutOfRange => (
                &self.counters.out_of_range,
                "are dropped, since their aggregate has a key of another shard (source.out_of_range)",
            ),
            RecordAnomaly::WithoutTime => (
                &self.counters.without_time,
                "have no usable event time (watermarks.timestamp), and take their arrival time",
            ),
            RecordAnomaly::InFuture => (&self.counters.in_future, "have an event time beyond watermarks.max_future"),
        };
        counter.fetch_add(count, Relaxed);
        self.data_warnings[anomaly as usize].warn(format_args!("{count} records of {shard} {message}"));
    }

    pub(super) fn undecodable(&self, shard: &ShardKey, count: u64, first: &str) {
        self.counters.undecodable.fetch_add(count, Relaxed);
        self.warn(
            &self.decode_warnings,
            format!("{count} records of {shard} fail source.decode, and are delivered as they are; {first}"),
        );
    }

    pub(super) fn filtered(&self, shard: &ShardKey, counts: &Counts) {
        if counts.filtered == 0 && counts.matched == 0 {
            return;
        }
        self.counters.filtered.fetch_add(counts.filtered, Relaxed);
        let mut tallies = self.filter_tallies.lock();
        let tally = tallies.entry(shard.stream.clone()).or_default();
        tally.has_matched |= counts.matched > 0;
        tally.pages_without_json += u64::from(counts.misses_json);
        tally.pages_with_json += u64::from(!counts.misses_json);
        drop(tallies);
        if counts.misses_json
            && let Some(problem) = self.filter_problem()
        {
            self.warn(&self.filter_warnings, format!("{}; {}", problem.cause, problem.remedy));
        }
    }

    /// Set while the filter has passed nothing of a stream whose data is mostly not JSON.
    pub(super) fn filter_problem(&self) -> Option<ReportedProblem> {
        let tallies = self.filter_tallies.lock();
        let (stream, _) =
            tallies.iter().find(|(_, tally)| !tally.has_matched && tally.pages_without_json > tally.pages_with_json)?;
        Some(ReportedProblem {
            cause: format!("source.filter has passed no record of stream {stream:?}, since its data is not JSON"),
            remedy: "set source.decode if the data is compressed, and use `state reset` to read those records again"
                .into(),
        })
    }

    /// An error, unless `policy` says to go on.
    pub(super) fn report_loss(&self, loss: &Loss, policy: OnDataLoss) -> Result<()> {
        if policy == OnDataLoss::Fail {
            let advice =
                "set source.on_data_loss = \"continue\" to go on with what is left, or run `shardmux state reset`";
            return Err(Error::new(ErrorKind::DataLoss, format_args!("{loss}; {advice}")));
        }
        self.counters.possible_loss.fetch_add(1, Relaxed);
        tracing::warn!("{loss}; going on, since source.on_data_loss is \"continue\"");
        self.last_error.set(loss.to_string());
        Ok(())
    }
}
