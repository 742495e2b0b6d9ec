use serde::{Deserialize, Serialize};

/// Where a shard or subtask stands in event time. The lowest of several is that of the whole.
///
/// A tracker must handle every case, so no case will be added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    /// It may hold records of any time.
    #[default]
    Unknown,
    /// It has reached this watermark.
    At(i64),
    /// It holds nothing back.
    Idle,
}

impl Progress {
    pub(crate) fn at(watermark: Option<i64>) -> Self {
        watermark.map_or(Self::Unknown, Self::At)
    }

    pub(crate) fn time(self) -> Option<i64> {
        match self {
            Self::At(time) => Some(time),
            Self::Unknown | Self::Idle => None,
        }
    }
}
