//! Where a shard's reading begins, and what a failed read or a refused position means for it.

use std::time::Duration;

use crate::record::{Checkpoint, SequenceNumber};
use crate::source::{ReadErrorKind, ReadFrom};

/// A place is refused for good once a listing has had time to show a recreated stream.
const REFUSALS: u32 = 4;
/// A shard is taken to be gone once the service has said so this often in a row.
const GONE_REFUSALS: u32 = 3;
/// So many empty pages in a row, all a whole retention behind, mean that the position has expired.
const STUCK_PAGES: u32 = 8;
/// A lag counts as the whole retention when it is this close to it.
const STUCK_MARGIN: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// The failure is routine, and worth no warning.
    RetryQuietly,
    Retry,
    SlowDown,
    /// Try again. A listing tells a deleted stream from an expired shard, and a recreated one from a trimmed position.
    Relist,
    /// Try again from the oldest record.
    Rewind,
    /// As `Rewind`, once the loss is reported.
    ReportLoss,
    /// The shard is listed, and the service does not know it. If it is closed, it has expired.
    EndIfClosed,
    GiveUp,
}

/// What the first record after a start or a rewind shows.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum FirstRecord {
    AsExpected,
    /// The record that the restored offsets count from has expired.
    OffsetsShifted,
    /// This position was refused although it lies within the shard's records, so it belongs to another shard.
    ForeignPosition(SequenceNumber),
}

#[derive(Debug)]
pub(crate) struct Recovery {
    /// The record that the first read must begin with for restored offsets to mean the same records.
    anchor: Option<SequenceNumber>,
    /// The position that the service refused, until the shard's first record proves to lie past it.
    refused: Option<SequenceNumber>,
    failures: u32,
    refusals: u32,
    stuck_pages: u32,
}

impl Recovery {
    /// Also gives the place of the first read. `start` is the arrival time for a shard without a position.
    pub fn resume(checkpoint: &Checkpoint, start: Option<i64>) -> (Self, ReadFrom) {
        let first = checkpoint.first.as_ref().map(|first| first.sequence.clone());
        let needs_anchor = !checkpoint.settled.is_empty() || checkpoint.is_first_required;
        let anchor = if needs_anchor { checkpoint.sequence.clone().or(first) } else { None };
        let from = match (anchor.clone(), checkpoint.sequence.clone()) {
            (None, Some(last)) if checkpoint.whole => ReadFrom::After(last),
            (Some(sequence), _) | (None, Some(sequence)) => ReadFrom::At(sequence),
            (None, None) => start.map_or(ReadFrom::Start, ReadFrom::Time),
        };
        (Self { anchor, refused: None, failures: 0, refusals: 0, stuck_pages: 0 }, from)
    }

    /// The failures in a row.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Takes a read that succeeded, with the sequence number of its first record.
    pub fn succeeded(&mut self, first: Option<&str>) -> FirstRecord {
        self.failures = 0;
        self.refusals = 0;
        if self.anchor.is_none() && self.refused.is_none() {
            return FirstRecord::AsExpected;
        }
        let Some(first) = first.map(SequenceNumber::from_checked) else {
            return FirstRecord::AsExpected;
        };
        match (self.refused.take(), self.anchor.take()) {
            (Some(refused), _) if first <= refused => FirstRecord::ForeignPosition(refused),
            (_, Some(anchor)) if anchor != first => FirstRecord::OffsetsShifted,
            _ => FirstRecord::AsExpected,
        }
    }

    /// Takes each read's lag if it was empty. True when reading must start again from the oldest record.
    ///
    /// An iterator from a record that has expired can give empty pages for ever. One from the oldest record does not, and
    /// passes nothing over.
    pub fn is_stuck(&mut self, empty_lag: Option<Duration>, retention: Option<Duration>, from: &ReadFrom) -> bool {
        let is_at_horizon = empty_lag
            .zip(retention)
            .is_some_and(|(lag, retention)| !lag.is_zero() && lag.saturating_add(STUCK_MARGIN) >= retention);
        let has_position = matches!(from, ReadFrom::At(_) | ReadFrom::After(_));
        self.stuck_pages = if is_at_horizon && has_position { self.stuck_pages + 1 } else { 0 };
        self.stuck_pages >= STUCK_PAGES
    }

    pub fn failed(&mut self, kind: ReadErrorKind, from: &ReadFrom) -> Remedy {
        self.failures += 1;
        self.refusals += u32::from(matches!(kind, ReadErrorKind::BadPlace | ReadErrorKind::ShardGone));
        match (kind, from) {
            (ReadErrorKind::Throttled, _) => Remedy::SlowDown,
            (ReadErrorKind::ExpiredIterator, _) if self.failures == 1 => Remedy::RetryQuietly,
            (ReadErrorKind::Trimmed, _) => Remedy::ReportLoss,
            (ReadErrorKind::NotFound, _) => Remedy::Relist,
            (ReadErrorKind::ShardGone, _) if self.refusals < GONE_REFUSALS => Remedy::RetryQuietly,
            (ReadErrorKind::ShardGone, _) => Remedy::EndIfClosed,
            (ReadErrorKind::BadPlace, _) if self.refusals < REFUSALS => Remedy::Relist,
            (ReadErrorKind::BadPlace, ReadFrom::At(position) | ReadFrom::After(position)) => {
                self.refused = Some(position.clone());
                self.refusals = 0;
                Remedy::Rewind
            }
            (ReadErrorKind::Fatal | ReadErrorKind::BadPlace, _) => Remedy::GiveUp,
            _ => Remedy::Retry,
        }
    }
}
