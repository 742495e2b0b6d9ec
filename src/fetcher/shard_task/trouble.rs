//! What a failed read, a refused position or falling behind the retention means for a shard.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ShardTask;
use crate::model::{Activity, Error, ErrorKind, OffsetRanges, Reason, Result, SequenceNumber, duration, time};
use crate::stream::{ReadError, ReadErrorKind, ReadFrom};

/// A place is refused for good once a listing has had time to show a recreated stream.
const REFUSALS: u32 = 4;
const LOSS_SLACK: Duration = Duration::from_secs(60);

impl<T: Send + 'static> ShardTask<T> {
    pub(super) fn check_first(&mut self, first: &str) -> Result<()> {
        let first = SequenceNumber::from_checked(first);
        if self.anchor.take().is_some_and(|anchor| anchor != first) {
            self.shared.update(&self.shard.key, |state| state.ledger.restored = OffsetRanges::default());
        }
        match self.refused.take() {
            Some(refused) if first <= refused => Err(self.foreign_position(&refused)),
            _ => Ok(()),
        }
    }

    fn foreign_position(&self, position: &SequenceNumber) -> Error {
        let problem = format!("the service refuses the stored position {position} of {}", self.shard.key);
        Error::new(
            ErrorKind::Source,
            format_args!("{problem}, which is not this shard's; run `shardmux state reset` or `state import`"),
        )
    }

    /// Kinesis has no error for a reader that the trimming overtakes.
    pub(super) fn check_retention(&mut self) -> Result<()> {
        let known = self.fetched_through.or(self.unread_since.map(|since| (since, Duration::ZERO)));
        let (Some((through, least_age)), Some(retention)) = (known, self.retention) else {
            return Ok(());
        };
        let age = time::between(through, self.shared.clock.now());
        if age > retention.max(least_age) + LOSS_SLACK {
            (self.fetched_through, self.unread_since) = (None, None);
            let (age, retention) = (duration::format_rough(age), duration::format_rough(retention));
            return self.shared.report_loss(
                &self.shard.key,
                &format!("reading is {age} behind, and the stream keeps records for {retention}"),
            );
        }
        Ok(())
    }

    /// An error if the failure cannot heal.
    pub(super) fn fail(&mut self, error: &ReadError) -> Result<()> {
        let (shared, key) = (&self.shared, &self.shard.key);
        self.failures += 1;
        self.refusals += u32::from(error.kind == ReadErrorKind::BadPlace);
        match (error.kind, &self.unpacker.from) {
            (ReadErrorKind::Throttled, _) => {
                self.pacer.throttled();
                shared.update(key, |state| state.totals.throttles += 1);
                shared.warn(&shared.throttle_warnings, format!("{key} is throttled, and is read more slowly: {error}"));
                self.obstruct(Some(Activity::new(
                    Reason::Throttled,
                    "throttled: other consumers share the shard's quota, or KMS's",
                )));
                return Ok(());
            }
            (ReadErrorKind::ExpiredIterator, _) if self.failures == 1 => return Ok(()),
            (ReadErrorKind::Trimmed, _) => {
                shared.report_loss(key, &error.to_string())?;
                self.unpacker.from = ReadFrom::Start;
            }
            // The listing tells a deleted stream from an expired shard, and a recreated stream from a trimmed position.
            (ReadErrorKind::NotFound, _) => self.stream.relist.notify_one(),
            (ReadErrorKind::BadPlace, _) if self.refusals < REFUSALS => self.stream.relist.notify_one(),
            (ReadErrorKind::BadPlace, ReadFrom::At(position) | ReadFrom::After(position)) => {
                (self.refused, self.refusals) = (Some(position.clone()), 0);
                self.unpacker.from = ReadFrom::Start;
            }
            (ReadErrorKind::Fatal | ReadErrorKind::BadPlace, _) => {
                return Err(Error::new(ErrorKind::Source, format_args!("cannot read {key}: {error}")));
            }
            _ => {}
        }
        shared.counters.read_errors.fetch_add(1, Relaxed);
        shared.warn(&shared.read_warnings, format!("cannot read {key} for now: {error}; trying again"));
        self.obstruct(Some(Activity::new(Reason::ReadFailing, format_args!("reads failing: {error}"))));
        Ok(())
    }
}
