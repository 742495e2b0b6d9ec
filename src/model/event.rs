use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, Snapshot};

const MOST_SUBTASKS: u32 = 32_768;

/// One of the processes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subtask {
    #[serde(rename = "subtask")]
    pub(crate) index: u32,
    pub(crate) parallelism: u32,
}

impl Subtask {
    /// Subtask `index` of `parallelism`, counted from 0.
    pub fn new(index: u32, parallelism: u32) -> Result<Self, Error> {
        if !(1..=MOST_SUBTASKS).contains(&parallelism) {
            return Err(Error::setting("subtask.parallelism", format_args!("must be from 1 to {MOST_SUBTASKS}")));
        }
        if index >= parallelism {
            let problem =
                format!("{index} must be below subtask.parallelism, which is {parallelism}; indexes count from 0");
            return Err(Error::setting("subtask.index", problem));
        }
        Ok(Self { index, parallelism })
    }

    /// This subtask's index.
    pub fn index(self) -> u32 {
        self.index
    }

    /// The number of subtasks in the job.
    pub fn parallelism(self) -> u32 {
        self.parallelism
    }
}

impl Default for Subtask {
    fn default() -> Self {
        Self { index: 0, parallelism: 1 }
    }
}

/// News from a source that is not a record. It concerns settled records only.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// No later record of the subtask is expected at or before `timestamp`.
    #[non_exhaustive]
    Watermark {
        /// Whose watermark this is.
        subtask: Subtask,
        /// Event time in epoch milliseconds.
        timestamp: i64,
    },
    /// The subtask has nothing to read, and holds event time back no longer. A watermark ends this.
    #[non_exhaustive]
    Idle {
        /// Who is idle.
        subtask: Subtask,
    },
    /// This snapshot is durable.
    Snapshot(Arc<Snapshot>),
}

impl Event {
    /// A watermark, for a source or a test of your own.
    pub fn watermark(subtask: Subtask, timestamp: i64) -> Self {
        Self::Watermark { subtask, timestamp }
    }

    /// An idle event, for a source or a test of your own.
    pub fn idle(subtask: Subtask) -> Self {
        Self::Idle { subtask }
    }
}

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
