//! Whether records may have expired before they were read. Kinesis has no error for that, so time is the only evidence.

use std::fmt;
use std::time::Duration;

use crate::record::{ShardKey, StreamStart};
use crate::util::lenient::choice;
use crate::util::{Error, ErrorKind, Result, duration, time};

/// Trimming is not exact, and neither are arrival times.
const SLACK: Duration = Duration::from_secs(60);

choice! {
    /// What to do when records may have expired unread.
    pub enum OnDataLoss {
        /// Stop with [`ErrorKind::DataLoss`](crate::ErrorKind::DataLoss).
        #[default]
        Fail = "fail",
        /// Warn, count it, and read what is left.
        Continue = "continue",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Loss {
    pub shard: ShardKey,
    pub evidence: String,
}

impl Loss {
    pub fn vanished(shard: &ShardKey) -> Self {
        Self { shard: shard.clone(), evidence: "the shard no longer exists, and was not read to its end".into() }
    }

    /// The loss, if a shard that is settled `through` a time has been left alone for longer than the retention.
    pub fn at_start(shard: &ShardKey, through: i64, retention: Duration, now: i64) -> Option<Self> {
        (time::between(through, now) > retention).then(|| {
            let through = time::format(through);
            let kept = duration::format_rough(retention);
            let evidence = format!("it is settled through {through}, and the stream keeps records for {kept}");
            Self { shard: shard.clone(), evidence }
        })
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "records of {} may have expired unread: {}", self.shard, self.evidence)
    }
}

/// Holds a start against the stream's retention. An error if records from that start on have expired.
///
/// Within [`SLACK`] of the oldest record's time, or before it, the start becomes the oldest record.
pub(crate) fn fit_start_to_retention(start: &mut StreamStart, retention: Option<Duration>) -> Result<()> {
    let Some((time, retention)) = start.start.filter(|time| *time < start.decided).zip(retention) else {
        return Ok(());
    };
    let edge = start.decided.saturating_sub(time::millis(retention));
    if time::between(edge, time) <= SLACK {
        start.start = None;
    }
    if time::between(time.max(start.created.unwrap_or(i64::MIN)), edge) <= SLACK {
        return Ok(());
    }
    let (stream, kept) = (&start.stream, duration::format_rough(retention));
    let problem = format!("the records of stream {stream:?} from {} to {}", time::format(time), time::format(edge));
    Err(Error::new(ErrorKind::DataLoss, format_args!("{problem} have expired, since its retention is {kept}")))
}

impl OnDataLoss {
    /// What comes of the outcome of [`fit_start_to_retention`].
    pub(crate) fn judge_start(self, fitted: Result<()>) -> Result<()> {
        match fitted {
            Err(loss) if self == Self::Fail => {
                let advice = "start later or at trim-horizon, or set source.on_data_loss = \"continue\"";
                Err(Error::new(ErrorKind::DataLoss, format_args!("{loss}; {advice}")))
            }
            Err(loss) => {
                tracing::warn!("{loss}; starting at the oldest record");
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }
}

/// Watches how far the reader of one shard is behind.
///
/// Invariant: each listing's retention is held against the furthest that the reader was behind since the listing
/// before. So a retention that is lowered cannot hide a loss, and one that is raised in time raises no alarm.
#[derive(Debug)]
pub(crate) struct RetentionWatch {
    /// All that arrived before this time is fetched. Until a read succeeds, it is the stored `through`.
    through: Option<i64>,
    /// The least by which the records read so far were older than the retention. The service trims late, and what it
    /// still gives is not lost. None until a read succeeds.
    overstay: Option<Duration>,
    /// The longest retention that any read has relied on since the last judgement.
    relied_on: Duration,
    evidence: Option<String>,
}

impl RetentionWatch {
    pub fn new(stored_through: Option<i64>) -> Self {
        Self { through: stored_through, overstay: None, relied_on: Duration::ZERO, evidence: None }
    }

    /// The retention that the next unread record needs in order to be there still.
    fn needed(&self, now: i64) -> Duration {
        let age = self.through.map_or(Duration::ZERO, |through| time::between(through, now));
        age.saturating_sub(self.overstay.unwrap_or_default())
    }

    /// Notes that a read starts. Gives whether `retention`, as last listed, is too short for it.
    pub fn note_attempt(&mut self, now: i64, retention: Option<Duration>) -> bool {
        self.relied_on = self.relied_on.max(self.needed(now));
        retention.is_some_and(|retention| self.needed(now) > retention.saturating_add(SLACK))
    }

    /// Notes a read whose last record arrived at `newest`, or that found nothing before `empty_until`.
    ///
    /// Gives the time through which the shard is now fetched.
    pub fn note_read(&mut self, newest: Option<i64>, empty_until: i64, now: i64, retention: Option<Duration>) -> i64 {
        let is_first = self.overstay.is_none();
        // A new job's first records are older than its start, which is all that was stored.
        let before = if !is_first || newest.is_none() { self.through } else { None };
        let reached = newest.unwrap_or(empty_until);
        let through = before.map_or(reached, |before| before.max(reached));
        let overstay = time::between(through, now).saturating_sub(retention.unwrap_or(Duration::MAX));
        self.overstay = Some(self.overstay.map_or(overstay, |least| least.min(overstay)));
        self.through = Some(through);
        through
    }

    /// Takes the retention of a fresh listing.
    pub fn judge(&mut self, now: i64, retention: Option<Duration>) {
        let needed = std::mem::take(&mut self.relied_on).max(self.needed(now));
        if let Some(retention) = retention.filter(|retention| needed > retention.saturating_add(SLACK)) {
            let behind = duration::format_rough(needed);
            let kept = duration::format_rough(retention);
            self.evidence = Some(format!("reading is {behind} behind, and the stream keeps records for {kept}"));
        }
    }

    /// The evidence of a loss, once. The reader asks before each read, so what it holds in memory is delivered first.
    pub fn take_evidence(&mut self) -> Option<String> {
        let evidence = self.evidence.take()?;
        *self = Self::new(None);
        Some(evidence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    const HOUR: i64 = 3_600_000;

    fn hours(count: i64) -> Option<Duration> {
        Some(time::between(0, count * HOUR))
    }

    /// Each hour the retention may change, is listed, and the reader may get some way. The model trims as Kinesis does.
    #[test]
    fn an_alarm_comes_exactly_when_the_trim_point_passes_the_reader() {
        let mut alarms = 0;
        for_seeds(2000, |random| {
            let mut watch = RetentionWatch::new(Some(0));
            let mut read_through = 0;
            let mut retention = random.i64(24..100);
            for now in (1..200).map(|hour| hour * HOUR) {
                if random.u8(..20) == 0 {
                    retention = random.i64(24..100);
                }
                let is_overtaken = now - retention * HOUR > read_through;
                // The reader may get past the trim point before any listing has shown where that is.
                if random.bool() {
                    watch.judge(now, hours(retention));
                }
                if random.u8(..30) == 0 {
                    watch.note_attempt(now, None);
                    read_through = random.i64(read_through.max(now - retention * HOUR) / HOUR..=now / HOUR) * HOUR;
                    watch.note_read(Some(read_through), now, now, hours(retention));
                }
                watch.judge(now, hours(retention));
                assert_eq!(watch.take_evidence().is_some(), is_overtaken);
                if is_overtaken {
                    alarms += 1;
                    break;
                }
            }
        });
        assert!((500..2000).contains(&alarms), "both outcomes must be tried: {alarms}");
    }

    #[test]
    fn records_that_outstay_the_retention_are_no_loss() {
        let mut watch = RetentionWatch::new(Some(100 * HOUR));
        watch.note_read(Some(50 * HOUR), 0, 100 * HOUR, hours(24));
        assert!(!watch.note_attempt(100 * HOUR, hours(24)));
        watch.note_read(Some(99 * HOUR), 0, 100 * HOUR, hours(24));
        watch.judge(100 * HOUR, hours(24));
        assert_eq!(watch.take_evidence(), None);
    }

    #[test]
    fn a_loss_counts_although_the_retention_is_raised_afterwards() {
        let mut watch = RetentionWatch::new(Some(0));
        watch.judge(25 * HOUR, hours(24));
        watch.judge(26 * HOUR, hours(168));
        assert!(watch.take_evidence().is_some_and(|evidence| evidence.contains("25h")));
    }
}
