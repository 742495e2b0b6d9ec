use std::sync::Arc;

use super::snapshot::Snapshot;
use super::subtask::Subtask;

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

    fn subtask(&self) -> Subtask {
        match self {
            Self::Watermark { subtask, .. } | Self::Idle { subtask } => *subtask,
            Self::Snapshot(snapshot) => snapshot.subtask,
        }
    }

    pub(crate) fn outdates(&self, earlier: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(earlier) && self.subtask() == earlier.subtask()
    }
}
