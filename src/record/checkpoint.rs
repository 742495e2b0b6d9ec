use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::position::{Position, SequenceNumber};
use super::shard::ShardKey;

/// How far one shard is settled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    stream: Arc<str>,
    shard: Arc<str>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub(crate) sequence: Option<SequenceNumber>,
    pub(crate) subsequence: u32,
    pub(crate) ended: bool,
    /// The offset of the record after the position.
    pub(crate) next_offset: u64,
    /// No part of an aggregate is known to follow the position.
    pub(crate) whole: bool,
    /// What is settled past the position.
    #[serde(default, skip_serializing_if = "OffsetRanges::is_empty")]
    pub(crate) settled: OffsetRanges,
    /// The record at `next_offset`, which ties `settled` to records while there is no position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) first: Option<Position>,
    /// Reading goes on at `first`, since all before it was settled under another decoding.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_first_required: bool,
    #[serde(default, skip_serializing_if = "Decoding::is_default")]
    pub(crate) decoding: Decoding,
    /// An imported start time that overrides the stream's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) start: Option<i64>,
    /// With a sink that keeps positions itself: the digest of the one that this builds on. Only filtered records lie between.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) committed: Option<Arc<str>>,
    pub(crate) watermark: Option<i64>,
    /// All that arrived before this time is settled.
    pub(crate) through: Option<i64>,
}

impl Checkpoint {
    pub(crate) fn unread(key: &ShardKey) -> Self {
        Self {
            stream: key.stream.clone(),
            shard: key.shard.clone(),
            sequence: None,
            subsequence: 0,
            ended: false,
            next_offset: 0,
            whole: false,
            settled: OffsetRanges::default(),
            first: None,
            is_first_required: false,
            decoding: Decoding::default(),
            start: None,
            committed: None,
            watermark: None,
            through: None,
        }
    }

    /// A shard that has ended with nothing to deliver.
    pub(crate) fn ended(key: &ShardKey, through: Option<i64>) -> Self {
        Self { ended: true, through, ..Self::unread(key) }
    }

    /// The stream's name.
    pub fn stream(&self) -> &str {
        &self.stream
    }

    /// The shard's id.
    pub fn shard(&self) -> &str {
        &self.shard
    }

    /// The last record up to which every record is settled, if any is.
    pub fn sequence(&self) -> Option<&SequenceNumber> {
        self.sequence.as_ref()
    }

    /// The last settled part of that record.
    pub fn subsequence(&self) -> u32 {
        self.subsequence
    }

    /// Whether the shard is closed and settled to its end.
    pub fn is_ended(&self) -> bool {
        self.ended
    }

    /// The shard's watermark at the position, in epoch milliseconds.
    pub fn watermark(&self) -> Option<i64> {
        self.watermark
    }

    /// All that arrived before this time, in epoch milliseconds, is settled.
    pub fn settled_before(&self) -> Option<i64> {
        self.through
    }

    /// Whether the position lies between two parts of one record.
    pub fn is_within_record(&self) -> bool {
        self.sequence.is_some() && !self.whole
    }

    pub(crate) fn key(&self) -> ShardKey {
        ShardKey { stream: self.stream.clone(), shard: self.shard.clone() }
    }

    pub(crate) fn position(&self) -> Option<Position> {
        self.sequence.clone().map(|sequence| Position { sequence, subsequence: self.subsequence })
    }

    /// The last part that must not come again. Of a whole record that is any part, however many it has now.
    pub fn last_passed(&self) -> Option<Position> {
        self.position().map(|position| Position {
            subsequence: if self.whole { u32::MAX } else { position.subsequence },
            ..position
        })
    }

    pub(crate) fn move_to(&mut self, position: Position, whole: bool) {
        self.sequence = Some(position.sequence);
        self.subsequence = position.subsequence;
        self.whole = whole;
        self.is_first_required = false;
    }

    /// Orders two checkpoints of one shard by how much they have settled.
    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        (self.ended, self.decoding.epoch, &self.sequence, self.subsequence)
            .cmp(&(other.ended, other.decoding.epoch, &other.sequence, other.subsequence))
            .then_with(|| (self.settled.count(), self.through).cmp(&(other.settled.count(), other.through)))
    }
}

/// Ascending, disjoint offsets, written as `"3-7,9"`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct OffsetRanges(Vec<Range<u64>>);

impl OffsetRanges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// Adds offsets above all present ones.
    pub fn push(&mut self, range: Range<u64>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.0.push(range),
        }
    }

    pub fn within(&self, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|range| range.end <= bounds.start);
        let overlapping = self.0[first..].iter().take_while(move |range| range.start < bounds.end);
        overlapping.map(move |range| range.start.max(bounds.start)..range.end.min(bounds.end))
    }
}

impl From<OffsetRanges> for String {
    fn from(ranges: OffsetRanges) -> Self {
        let print = |range: &Range<u64>| match range.end - 1 {
            last if last == range.start => last.to_string(),
            last => format!("{}-{last}", range.start),
        };
        ranges.0.iter().map(print).collect::<Vec<_>>().join(",")
    }
}

impl TryFrom<String> for OffsetRanges {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut ranges = Self::default();
        for part in text.split_terminator(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let floor = ranges.0.last().map_or(0, |range| range.end);
            match (first.parse::<u64>(), last.parse::<u64>()) {
                (Ok(first), Ok(last)) if floor <= first && first <= last && last < u64::MAX => {
                    ranges.push(first..last + 1)
                }
                _ => return Err(format!("{part:?} is not an ascending range of offsets")),
            }
        }
        Ok(ranges)
    }
}

/// The epoch of `source.decode`, which `decoding.rs` explains. The default is that of a job that has never decoded anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Decoding {
    pub epoch: u64,
    /// Their names, between commas.
    pub steps: Arc<str>,
}

impl Decoding {
    pub fn is_default(&self) -> bool {
        self.epoch == 0 && self.steps.is_empty()
    }
}
