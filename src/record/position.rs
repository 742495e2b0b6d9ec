use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::util::{Error, ErrorKind, duration, time};

const MOST_DIGITS: usize = 129;

#[inline]
pub(crate) fn is_sequence(text: &str) -> bool {
    // A block of fixed size without an early exit becomes a few vector instructions. The last block overlaps.
    let are_digits = |block: &[u8; 16]| block.iter().fold(true, |digits, byte| digits & (byte.wrapping_sub(b'0') < 10));
    match text.as_bytes().last_chunk() {
        Some(last) => {
            text.len() <= MOST_DIGITS && are_digits(last) && text.as_bytes().as_chunks().0.iter().all(are_digits)
        }
        None => !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

pub(crate) fn compare_sequences(left: &str, right: &str) -> Ordering {
    let left = left.trim_start_matches('0');
    let right = right.trim_start_matches('0');
    left.len().cmp(&right.len()).then_with(|| left.cmp(right))
}

/// A record's place in its shard: a decimal of up to 129 digits, ordered by value.
///
/// ```
/// use shardmux::SequenceNumber;
///
/// assert!("99".parse::<SequenceNumber>()? < "100".parse()?);
/// # Ok::<(), shardmux::Error>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SequenceNumber(Arc<str>);

impl SequenceNumber {
    /// The digits, as the service gave them.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn from_checked(digits: &str) -> Self {
        Self(digits.into())
    }
}

impl FromStr for SequenceNumber {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if !is_sequence(text) {
            return Err(Error::new(ErrorKind::Settings, format_args!("{text:?} is not a sequence number")));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for SequenceNumber {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for SequenceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Ord for SequenceNumber {
    fn cmp(&self, other: &Self) -> Ordering {
        compare_sequences(&self.0, &other.0)
    }
}

impl PartialOrd for SequenceNumber {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for SequenceNumber {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for SequenceNumber {}

/// A record, or one part of an aggregate.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// The record's sequence number.
    pub sequence: SequenceNumber,
    /// The part's place within the record, from 0.
    pub subsequence: u32,
}

impl Position {
    /// How this compares with the position of another record.
    pub fn compare(&self, sequence: &str, subsequence: u32) -> Ordering {
        compare_sequences(self.sequence.as_str(), sequence).then(self.subsequence.cmp(&subsequence))
    }
}

/// Where a new job starts to read a stream.
///
/// ```
/// use shardmux::StartFrom;
///
/// assert_eq!("90m".parse::<StartFrom>()?, StartFrom::Ago(std::time::Duration::from_secs(5400)));
/// # Ok::<(), shardmux::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", description = "trim-horizon, latest, a date, a time, or a duration ago.")]
#[non_exhaustive]
pub enum StartFrom {
    /// The oldest record that the stream still has.
    #[default]
    TrimHorizon,
    /// The service's time when the job first starts.
    Latest,
    /// A time in epoch milliseconds.
    At(i64),
    /// This long before the job first starts.
    Ago(Duration),
}

impl StartFrom {
    /// The arrival time to start at, or none for the oldest record.
    pub(crate) fn resolve(self, now: i64) -> Result<Option<i64>, String> {
        match self {
            Self::TrimHorizon => Ok(None),
            Self::Latest => Ok(Some(now)),
            // The service's time is known to the second only.
            Self::At(at) if at > now + 1000 => {
                Err(format!("{self} is in the future (the service's time is {}); use latest", time::format(now)))
            }
            Self::At(at) => Ok(Some(at.clamp(0, now))),
            Self::Ago(ago) => Ok(Some(now.saturating_sub(time::millis(ago)).max(0))),
        }
    }
}

impl FromStr for StartFrom {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        match text.to_ascii_lowercase().replace('_', "-").as_str() {
            "trim-horizon" => Some(Self::TrimHorizon),
            "latest" => Some(Self::Latest),
            _ => time::parse(text)
                .or_else(|| time::parse_date(text))
                .map(Self::At)
                .or_else(|| parse_ago(text).map(Self::Ago)),
        }
        .ok_or_else(|| {
            let forms =
                "trim-horizon, latest, a date, a time such as 2026-01-31T12:00:00Z, or a duration ago such as 2h or 1d";
            Error::new(ErrorKind::Settings, format_args!("{text:?} is not a position; use {forms}"))
        })
    }
}

/// A duration, which here may begin with days.
fn parse_ago(text: &str) -> Option<Duration> {
    let text = text.strip_suffix(" ago").unwrap_or(text);
    let Some((days, rest)) = text.split_once('d') else { return duration::parse(text).ok() };
    let rest = if rest.is_empty() { Duration::ZERO } else { duration::parse(rest).ok()? };
    duration::parse(&format!("{days}h")).ok()?.checked_mul(24)?.checked_add(rest)
}

impl TryFrom<String> for StartFrom {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for StartFrom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::TrimHorizon => f.write_str("trim-horizon"),
            Self::Latest => f.write_str("latest"),
            Self::At(at) => f.write_str(&time::format(at)),
            Self::Ago(ago) => write!(f, "{} ago", duration::format(ago)),
        }
    }
}
