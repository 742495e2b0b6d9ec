//! One record into many: decompression, JSON values, CloudWatch Logs, and filters. Nothing here does I/O.

mod cloudwatch;
mod compression;
mod filter;
mod values;

use std::borrow::Cow;
use std::ops::Range;

use self::compression::{Codec, decompress};
pub(crate) use self::filter::{Filter, Subject};
use crate::util::lenient::choice;

choice! {
    /// One step of `source.decode`.
    pub enum DecodeStep {
        /// One or more gzip members.
        #[default]
        Gzip = "gzip",
        /// One or more zlib streams.
        Zlib = "zlib",
        /// One or more Zstandard frames.
        Zstd = "zstd",
        /// A record for each value of JSON lines, of values back to back, or of one top-level array.
        JsonValues = "json-values",
        /// A record for each log event of a CloudWatch Logs subscription.
        CloudwatchLogs = "cloudwatch-logs",
    }
}

/// How far a record may expand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    /// Any number of shards may use this much at once.
    Small,
    /// The stated limit.
    Large,
}

impl Room {
    fn bytes(self) -> usize {
        match self {
            Self::Small => 1 << 20,
            Self::Large => 64 << 20,
        }
    }

    /// The places of tiny parts would take more memory than their text.
    fn parts(self) -> usize {
        self.bytes() / 32
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Undecodable {
    #[error("it expands past 64 MiB or 2 million parts")]
    TooLarge,
    /// The words never quote the record.
    #[error("{0}")]
    Malformed(String),
}

/// The parts of one record.
#[derive(Debug, Default)]
pub(crate) struct Expansion {
    pub bytes: Vec<u8>,
    parts: Vec<Range<u32>>,
}

impl Expansion {
    pub fn len(&self) -> usize {
        self.parts.len()
    }

    pub fn part(&self, index: usize) -> &[u8] {
        slice(&self.bytes, &self.parts[index])
    }

    /// Gives the last part the memory of the whole, so that a huge one is not copied.
    pub fn take_last(&mut self) -> Vec<u8> {
        let place = self.parts.last().cloned().unwrap_or_default();
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.truncate(place.end as usize);
        bytes.drain(..place.start as usize);
        bytes
    }
}

fn slice<'a>(bytes: &'a [u8], place: &Range<u32>) -> &'a [u8] {
    &bytes[place.start as usize..place.end as usize]
}

fn whole(bytes: &[u8]) -> Vec<Range<u32>> {
    std::iter::once(0..bytes.len() as u32).collect()
}

/// Applies all `steps`. It gives every part of the record or none.
pub(crate) fn decode(steps: &[DecodeStep], data: &[u8], room: Room) -> Result<Expansion, Undecodable> {
    let mut bytes = Cow::Borrowed(data);
    // None until a step has split the record.
    let mut parts = None::<Vec<Range<u32>>>;
    for step in steps {
        let codec = match step {
            DecodeStep::Gzip => Some(Codec::Gzip),
            DecodeStep::Zlib => Some(Codec::Zlib),
            DecodeStep::Zstd => Some(Codec::Zstd),
            DecodeStep::CloudwatchLogs => compression::is_gzip(&bytes).then_some(Codec::Gzip),
            DecodeStep::JsonValues => None,
        };
        if let Some(codec) = codec {
            if parts.is_some() {
                return Err(Undecodable::Malformed(format!("a JSON value is not {step}")));
            }
            bytes = decompress(codec, &bytes, room)?.into();
        }
        let places = || parts.clone().unwrap_or_else(|| whole(&bytes));
        match step {
            DecodeStep::JsonValues => parts = Some(values::split(&bytes, &places(), room)?),
            DecodeStep::CloudwatchLogs => {
                let events = cloudwatch::open(&bytes, &places(), room)?;
                bytes = events.bytes.into();
                parts = Some(events.parts);
            }
            DecodeStep::Gzip | DecodeStep::Zlib | DecodeStep::Zstd => {}
        }
    }
    if bytes.len() > room.bytes() {
        return Err(Undecodable::TooLarge);
    }
    Ok(Expansion { parts: parts.unwrap_or_else(|| whole(&bytes)), bytes: bytes.into_owned() })
}

#[cfg(test)]
mod tests;
